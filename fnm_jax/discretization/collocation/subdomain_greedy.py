"""Greedy enrichment on many subdomains, which are fitted by block elimination."""

import dataclasses
import math

import numpy as np

from fnm_jax.discretization.collocation.fit import Candidates, split_into_chunks
from fnm_jax.discretization.collocation.graded_refinement import GradedRefinement
from fnm_jax.discretization.collocation.greedy import GreedyEnrichment
from fnm_jax.discretization.collocation.newton_fit import LinearFit
from fnm_jax.discretization.collocation.subdomain_fit import SubdomainFit, SubdomainStream
from fnm_jax.enrichment.proposals import detach_labels
from fnm_jax.networks.network import CHUNK_SIZE
from fnm_jax.runtime.compiled import get_machine_epsilon
from fnm_jax.strong_form.sampling import TILE_ROWS, TILES_PER_BATCH


@dataclasses.dataclass
class SubdomainEnrichment(GreedyEnrichment):
    """Each subdomain starts with cosines that span the low polynomials. All then compete for new neurons.

    Attributes:
        initial_degree: the degree of those polynomials.
        max_initial_cosines: the largest number of those cosines, for each subdomain and component.
        initial_neurons: the width of the first step for each of those, beyond the cosines.
        stagnation_neurons: `stagnation_min_neurons` for each subdomain.
        bandwidth_memory, max_bandwidth_factor: those of the cosine proposal. A subdomain has few points at
            first, so these are lower than on a whole domain.
        max_harmonic_cosine_fraction: the cosines' fraction of the pool where sources solve the equation. They
            win more selections than they merit, by trading the interior residual for that on interfaces.
    """

    local_density_factor: float = 1.6
    initial_degree: int = 4
    max_initial_cosines: int = 36
    initial_neurons: int = 9
    stagnation_neurons: int = 128
    bandwidth_memory: int = 16
    max_bandwidth_factor: float = 0.4
    max_harmonic_cosine_fraction: float = 0.12

    def __post_init__(self) -> None:
        super().__post_init__()
        broad, problem = self.space.broad_proposal, self.context.problem
        broad.memory, broad.max_bandwidth_factor = self.bandwidth_memory, self.max_bandwidth_factor
        self._subdomain_count = count = len(broad.point_clouds)
        self.stagnation_min_neurons = max(self.stagnation_min_neurons, self.stagnation_neurons * count)
        self._min_width = 0
        if not self.context.start:
            polynomial_count = math.comb(problem.domain.dimension + self.initial_degree, self.initial_degree)
            counts = [min(polynomial_count, self.max_initial_cosines) * problem.component_count] * count
            # At this bandwidth, rounding hides the terms above three times that degree.
            bandwidth_factor = get_machine_epsilon() ** (1 / (3 * self.initial_degree))
            self.space.set_parameters([broad.sample_features(self.context.rng, counts, bandwidth_factor)])
            self._min_width = sum(counts) + self.initial_neurons * count * problem.component_count

    def _choose_width(self) -> int:
        return max(super()._choose_width(), min(self._min_width, self.max_neurons))

    def _count_tiles(self, width: int) -> int:
        equation_count = self.local_density_factor * self.schedule.equations_per_neuron * width
        return TILES_PER_BATCH * math.ceil(equation_count / TILE_ROWS / TILES_PER_BATCH)

    def _propose_local_candidates(self, added_count: int) -> list[Candidates | None]:
        assert isinstance(self.refinement, GradedRefinement)
        if not self.refinement.analysis.needs_interior_sources.any():
            fraction = self._family_fractions.get(0, 1.0)
            self._family_fractions[0] = min(fraction, self.max_harmonic_cosine_fraction)
        return super()._propose_local_candidates(added_count)

    def _propose_broad_candidates(
        self, chunk_count: int, drawn: dict[int, np.ndarray], added_count: int
    ) -> list[Candidates | None]:
        space, refinement, indicator = self.space, self.refinement, self._indicator
        assert isinstance(refinement, GradedRefinement) and indicator
        count = max(chunk_count, 1) * CHUNK_SIZE
        candidates = space.broad_proposal.draw(self.context.rng, count, indicator, space.parameters[0])
        counts = np.bincount(detach_labels(space.families[0], candidates)[2], minlength=self._subdomain_count)
        # Sampling has a fixed cost for each subdomain, so all training equations are one batch.
        refinement.batch_tile_count = self._count_tiles(space.neuron_count + added_count)
        self.estimator.min_tile_count = refinement.batch_tile_count // 2
        refinement.adapt_points(drawn, counts / self._pool_ratio, indicator)
        return [*split_into_chunks(0, candidates)]

    def _fit_step(self, tile_count: int, chunks: list[Candidates | None], width: int) -> LinearFit:
        space, stream = self.space, self.stream
        assert isinstance(stream, SubdomainStream)
        tiles = stream.get_training_tiles(tile_count)
        targets = stream.compute_residual(space.loads, tiles)
        fit = SubdomainFit(stream, space.families, space.parameters, tiles, targets)
        if chunks and width > space.neuron_count:
            fit.select([chunk for chunk in chunks if chunk], width - space.neuron_count)
            self._adopt(fit.parameters)
        return fit.solve()
