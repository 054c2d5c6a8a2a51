"""The enrichment that needs no structure in the solution: block greedy steps on pools of candidates."""

import dataclasses
import math
from collections.abc import Callable

import numpy as np

from fnm_jax.context.rounding_error import compute_residual_floor
from fnm_jax.context.stagnation import is_tolerance_unreachable
from fnm_jax.discretization.collocation.enrichment import Enrichment
from fnm_jax.discretization.collocation.fit import Candidates, CollocationFit, split_into_chunks
from fnm_jax.discretization.collocation.newton_fit import LinearFit, NewtonFit, NewtonIterate
from fnm_jax.discretization.collocation.refinement import LocalRefinement
from fnm_jax.discretization.collocation.schedule import GreedySchedule
from fnm_jax.discretization.collocation.trial_space import TrialSpace
from fnm_jax.forms.equations import Tile
from fnm_jax.networks.network import CHUNK_SIZE
from fnm_jax.quadrature.graded import MAX_SUBDIVISION_DIMENSION
from fnm_jax.runtime.arrays import Array
from fnm_jax.runtime.device_profile import get_device_profile
from fnm_jax.strong_form.sampling import ErrorIndicator, count_equations


@dataclasses.dataclass
class GreedyEnrichment(Enrichment):
    """Each step selects more neurons from the proposals, by their drop in the residual.

    On a box or a ball it starts with the broad family alone: on an entire function, local neurons would win
    the first selections and then slow the convergence.

    Attributes:
        space: the neurons so far.
        build_refinement: adds the local families to `space`, if the problem has any.
        refinement: what that returned, once they are admitted.
        regularization: the least relative Tikhonov parameter. For 0, it is at the level of rounding.
        candidates_per_neuron: the ratio of a pool to a block, for the broad family alone.
        local_density_factor: local neurons overfit sooner, so they get this many times the equations.
        min_family_fraction: the least part of the pool that a family gets, whatever was selected before.
        early_stop_fraction: a step ends once its training residual is this fraction of the target.
        stagnation_min_neurons: from this width on, the observed rate may show the tolerance unreachable.
        stops_at_plateau: whether a plateau in spite of local families ends the enrichment,
        plateau_min_neurons: from this width on.
        unresolved_fraction: above this relative residual, an oscillation may only lack resolution so far.
        min_step_count: a low `max_neurons` is approached in about so many steps, for the estimate's sake.
        min_stall_gain: the residual has stalled if two steps have divided it by less than this.
        stalled_floor_factor: a stalled residual is attributed to rounding within this factor of the floor.
        cheap_floor_factor: within this factor of the rounding floor, no further step counts as cheap.
    """

    space: TrialSpace
    build_refinement: Callable[[], LocalRefinement] | None
    refinement: LocalRefinement | None = None
    regularization: float = 0.0
    candidates_per_neuron: int = 2
    local_density_factor: float = 1.33
    min_family_fraction: float = 0.08
    early_stop_fraction: float = 0.5
    stagnation_min_neurons: int = 1024
    stops_at_plateau: bool = False
    plateau_min_neurons: int = 384
    unresolved_fraction: float = 0.03
    min_step_count: int = 4
    min_stall_gain: float = 1.5
    stalled_floor_factor: float = 1e3
    cheap_floor_factor: float = 1e6
    newton_fit: NewtonFit = dataclasses.field(default_factory=NewtonFit)

    def __post_init__(self) -> None:
        granularity = min(CHUNK_SIZE, math.ceil(self.max_neurons / self.min_step_count))
        self.schedule = GreedySchedule(self.context.problem.domain.dimension, granularity)
        self._equation_count = 0
        self._fit: CollocationFit | None = None
        self._indicator: ErrorIndicator | None = None
        self._family_fractions = dict[int, float]()

    @property
    def neuron_count(self) -> int:
        """The width after the last step, or 0 before the first."""
        return self.schedule.neuron_counts[-1] if self.schedule.neuron_counts else 0

    @property
    def has_plateau(self) -> bool:
        """Whether the last tripling of the width has hardly lowered the residual."""
        norms, counts = np.array(self.schedule.residual_norms), np.array(self.schedule.neuron_counts)
        return bool(
            norms.min() > norms[3 * counts <= self.neuron_count].min(initial=np.inf) / self.min_stall_gain
        )

    def forecast_flops(self) -> float:
        """Return about the work that reaching the tolerance takes."""
        schedule = self.schedule
        width = schedule.forecast_neurons(self.estimator.target_residual_norm)
        return 2 * self.candidates_per_neuron * schedule.equations_per_neuron * width**3

    def step(self) -> None:
        """Add neurons, fit them, and pass the validated iterate to the estimator."""
        space, schedule, estimator = self.space, self.schedule, self.estimator
        local_chunks, width = self._propose_step()
        iterate = self._solve(local_chunks, width)
        networks = space.build_networks(space.coefficients)
        estimator.record(networks, iterate.residual_norm, self._equation_count)
        self._indicator = estimator.get_indicator()
        self.context.update_progress(space.neuron_count)
        self.is_finished = not self.neuron_count < space.neuron_count < self.max_neurons
        # The linearization of a degenerate energy at zero is the zero operator, which no neuron changes.
        self.is_finished |= not any(coefficients.any() for coefficients in space.coefficients)
        schedule.record(space.neuron_count, iterate.residual_norm, iterate.training_norm)
        # Close to rounding, a further step could not be clearly better.
        floor = compute_residual_floor(estimator.initial_residual_norm)
        is_narrow = space.neuron_count < schedule.narrow_neurons * (2 if self.refinement else 1)
        self.is_step_cheap = is_narrow and iterate.residual_norm > self.cheap_floor_factor * floor

    def extend(self, compute_targets: Callable[[list[Tile]], Array]) -> CollocationFit:
        """Add the neurons that best fit a block of right-hand sides. Call `record_block` before each call.

        Args:
            compute_targets: takes the training tiles, after they have been refined for the new neurons.
                Returns right-hand sides or residuals on them, of shape (targets, equations), in the scale of
                `record_block`. Each number of targets compiles its own kernels.

        Returns:
            The fit of those targets by all neurons.
        """
        chunks, width = self._propose_step()
        fit = self._factorize(self._count_tiles(width))
        fit.replace_targets(compute_targets(fit.tiles))
        self._select(fit, chunks, width)
        self.context.update_progress(self.space.neuron_count)
        self.is_finished = not self.neuron_count < self.space.neuron_count < self.max_neurons
        return fit

    def refactorize(self) -> CollocationFit:
        """Return the fit of the present neurons on the stream's present equations."""
        return self._factorize(self._count_tiles(self.space.neuron_count))

    def record_block(
        self, indicator: ErrorIndicator, residual_norm: float, training_norm: float, target_norm: float
    ) -> None:
        """Note how well the present neurons fit a block of right-hand sides, which sizes the next `extend`.

        Args:
            indicator: locates the block's validation residuals.
            residual_norm, training_norm: the largest residual norm on validation and on training points.
            target_norm: the residual norm at which the tolerance would be met.
        """
        self._indicator = indicator
        self.estimator.target_residual_norm = target_norm
        self.schedule.record(self.space.neuron_count, residual_norm, training_norm)

    def fit_reference(self) -> None:
        """Go beyond `max_neurons` once, so that the estimator can measure the error of the last iterate."""
        space = self.space
        added_count = math.ceil((self.schedule.max_wide_growth - 1) * space.neuron_count)
        iterate = self._solve(self._propose_local_candidates(added_count), space.neuron_count + added_count)
        self.estimator.compare_with_reference(space.build_networks(space.coefficients), iterate.residual_norm)

    def check_stagnation(self) -> None:
        """Finish if rounding, or the observed rate, puts the estimator's target out of reach."""
        estimator = self.estimator
        norms = np.array(self.schedule.residual_norms)
        is_stalled = len(norms) > 2 and not norms[-2:].min() < norms[:-2].min() / self.min_stall_gain
        floor_factor = self.stalled_floor_factor if is_stalled else 1
        floor = compute_residual_floor(estimator.initial_residual_norm) * floor_factor
        self.is_finished |= not floor < norms.min() < np.inf or self.newton_fit.has_diverged
        if self.stops_at_plateau and self.refinement and self.neuron_count >= self.plateau_min_neurons:
            self.is_finished |= self._is_resolved and self.has_plateau
        if self.neuron_count < self.stagnation_min_neurons or not estimator.target_residual_norm:
            return
        if not self._is_resolved and self.schedule.dimension <= MAX_SUBDIVISION_DIMENSION:
            return
        history = self.schedule.neuron_counts, norms, estimator.target_residual_norm
        self.is_finished |= is_tolerance_unreachable(*history, self.max_neurons)

    @property
    def _is_resolved(self) -> bool:
        if self.neuron_count < self.space.broad_proposal.count_resolving_neurons():
            return False
        max_residual_norm = self.unresolved_fraction * self.estimator.initial_residual_norm
        return min(self.schedule.residual_norms) <= max_residual_norm

    def _needs_local_families(self) -> bool:
        """Return whether the broad family alone converges too slowly, once it resolves the waves."""
        if self._indicator is None or self.neuron_count < self.space.broad_proposal.count_resolving_neurons():
            return False
        target = self.estimator.target_residual_norm
        return self.schedule.needs_local_families(self._indicator, target, is_resolved=self._is_resolved)

    @property
    def _pool_ratio(self) -> int:
        return self.refinement.candidates_per_neuron if self.refinement else self.candidates_per_neuron

    def _propose_step(self) -> tuple[list[Candidates | None], int]:
        """Admit the local families if they are needed. Return the next step's candidates and its width."""
        max_width = math.inf
        if self.refinement is None and self.build_refinement and self._needs_local_families():
            self.refinement = self.build_refinement()
            if self.neuron_count < self.schedule.narrow_neurons:
                # The rate so far says nothing about the local families, and a few of them may suffice.
                max_width = self.neuron_count + self.schedule.granularity
        width = int(min(self._choose_width(), max_width))
        return self._propose_local_candidates(width - self.space.neuron_count), width

    def _count_tiles(self, width: int) -> int:
        refinement = self.refinement
        if refinement is None:
            return self.schedule.count_tiles(width, 1)
        tile_count = self.schedule.count_tiles(width, self.local_density_factor * refinement.density_factor)
        return max(tile_count, refinement.min_tile_count)

    def _choose_width(self) -> int:
        count = self.space.neuron_count
        if self.neuron_count:
            width = self.schedule.choose_width(count, self.estimator.target_residual_norm)
        elif self.context.start:
            width = count  # the first step only fits a warm start to this problem's data
        else:
            unit = self.schedule.granularity
            width = unit * (count // unit + (2 if self.refinement and self.schedule.dimension > 1 else 1))
        return max(count, min(width, self.max_neurons))

    def _propose_local_candidates(self, added_count: int) -> list[Candidates | None]:
        """Return the chunks of all pools of one step, and refine the points for them.

        None stands for a chunk of the broad family, which is drawn when its block is selected.
        """
        space, rng, ratio = self.space, self.context.rng, self._pool_ratio
        chunk_count = ratio * math.ceil(added_count / CHUNK_SIZE)
        if self.refinement is None:
            return [None] * chunk_count
        self._indicator = self._indicator or self.refinement.build_initial_indicator()
        self.refinement.admit_families(self._indicator)
        fractions = [self._family_fractions.get(index, 1 / len(space.proposals)) for index in space.proposals]
        fractions = np.maximum(fractions, self.min_family_fraction)
        # Systematic sampling: one random offset rounds each family's fraction to whole chunks.
        exact_bounds = np.cumsum([0, *fractions]) / fractions.sum() * chunk_count
        bounds = np.floor(exact_bounds + rng.random()).astype(int)
        chunks: list[Candidates | None] = []
        drawn: dict[int, np.ndarray] = {}
        for (index, proposal), count in zip(space.proposals.items(), np.diff(bounds), strict=True):
            if proposal is not space.broad_proposal and count:
                candidates = proposal.draw(rng, count * CHUNK_SIZE, self._indicator, space.parameters[index])
                drawn[index] = rng.permutation(candidates)
                chunks += split_into_chunks(index, drawn[index], proposal.min_support)
        return chunks + self._propose_broad_candidates(chunk_count - len(chunks), drawn, added_count)

    def _propose_broad_candidates(
        self, chunk_count: int, drawn: dict[int, np.ndarray], added_count: int
    ) -> list[Candidates | None]:
        """Return the chunks of the broad family, and refine the points for them and the `drawn` others."""
        assert self.refinement and self._indicator
        subdomain_count = len(self.space.broad_proposal.point_clouds)
        counts = np.full(subdomain_count, chunk_count * CHUNK_SIZE / self._pool_ratio / subdomain_count)
        if self.refinement.adapt_points(drawn, counts, self._indicator):
            self._fit = None
        return [None] * chunk_count

    def _solve(self, chunks: list[Candidates | None], width: int) -> NewtonIterate:
        """Select neurons up to `width` on the first linearization, and take Newton steps on the result."""
        tile_count = self._count_tiles(width)
        pools = iter([chunks])

        def fit_linearization() -> LinearFit:
            self._equation_count = count_equations(self.stream.get_training_tiles(tile_count))
            return self._fit_step(tile_count, next(pools, []), width)

        return self.newton_fit.solve(
            self.space, self.estimator, fit_linearization, tile_count // 2, self.schedule.narrow_neurons
        )

    def _fit_step(self, tile_count: int, chunks: list[Candidates | None], width: int) -> LinearFit:
        """Select from `chunks` up to `width`. Return the fitted coefficients and their training residual."""
        fit = self._factorize(tile_count)
        if chunks:
            self._select(fit, chunks, width)
        return fit.solve()

    def _factorize(self, tile_count: int) -> CollocationFit:
        """Return the fit of the present neurons, which is reused while the training equations stay."""
        space = self.space
        tiles = self.stream.get_training_tiles(tile_count)
        if self._fit is None or len(self._fit.tiles) < len(tiles) or self._fit.tiles[0] is not tiles[0]:
            self._fit = None  # frees its memory first
            preferred_block_size = CHUNK_SIZE * 2 ** (tile_count // 4).bit_length()
            block_size = min(get_device_profile().max_block_size, preferred_block_size)
            fit = CollocationFit(
                self.stream, space.families, tile_count, block_size, self._pool_ratio, space.loads
            )
            chunks: list[Candidates] = []
            for family_index, parameters in enumerate(space.parameters):
                chunks += split_into_chunks(family_index, parameters)
            fit.append(chunks, self.regularization)
            self._fit = fit
        return self._fit

    def _select(self, fit: CollocationFit, chunks: list[Candidates | None], width: int) -> None:
        """Select neurons one block at a time, up to `width` or until the residual meets the target.

        Args:
            fit: the fit of the present neurons. It is extended in place, and so is the trial space.
            chunks: the candidates of all blocks, from `_propose_local_candidates`.
            width: the largest neuron count after the selection.
        """
        space, broad, estimator = self.space, self.space.broad_proposal, self.estimator
        indicator = self._indicator or estimator.get_indicator()
        added_count = width - space.neuron_count
        block_count = math.ceil(added_count / fit.block_size)
        for block_index in range(block_count):
            pool = chunks[block_index::block_count]
            pool_chunks = [chunk for chunk in pool if chunk is not None]
            if len(pool_chunks) < len(pool):
                count = (len(pool) - len(pool_chunks)) * CHUNK_SIZE
                broad_candidates = broad.draw(self.context.rng, count, indicator, fit.parameters[0])
                pool_chunks += split_into_chunks(0, broad_candidates)
            fit.select(
                pool_chunks,
                min(fit.block_size, added_count - block_index * fit.block_size),
                self.regularization,
            )
            early_stop_norm = self.early_stop_fraction * estimator.target_residual_norm
            if self.stream.system.analysis.linear and fit.residual_norm < early_stop_norm:
                break
        self._adopt(fit.parameters)

    def _adopt(self, parameters: list[np.ndarray]) -> None:
        """Replace the neurons by those of a fit that has selected more."""
        space = self.space
        counts_before = np.array([*map(len, space.parameters)])
        space.set_parameters(parameters)
        added_counts = np.array([*map(len, space.parameters)]) - counts_before
        if self.refinement and added_counts.any():
            # A family's fraction of the next pools is a moving average of its fraction of the selections.
            for index in space.proposals:
                fraction = added_counts[index] / added_counts.sum()
                self._family_fractions[index] = (fraction + self._family_fractions.get(index, fraction)) / 2
