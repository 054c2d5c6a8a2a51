"""Trial spaces from the geometry alone, for a traced solve, whose residual is unknown when it is planned."""

import dataclasses
import math

import numpy as np

from fnm_jax.dictionaries.components import get_mode_count
from fnm_jax.dictionaries.elements import Elements
from fnm_jax.enrichment.proposals import RandomFeatureProposal
from fnm_jax.enrichment.singular.analysis import SingularityAnalysis
from fnm_jax.enrichment.singular.proposals import LocalProposals, Sources, concatenate_sources
from fnm_jax.quadrature.graded import RefinementCenters


@dataclasses.dataclass
class GeometricLayout:
    """A sequence of successively finer trial spaces, which contain every proposed neuron.

    Attributes:
        cosine_proposal: draws the cosines.
        cosine_counts: the number of cosines in each subdomain.
        bandwidth_factor: their bandwidth is at most this times the d-th root of that number.
        max_convex_corners: in 2D, convex corners get sources only if there are at most so many corners.
        taper: n pairs of sources come closer to their corner by exp(`taper` · √n).
        deflection: the two sources of a pair leave the ray by this fraction of the angle to the boundary.
        min_added_count: each refinement adds so many neurons to each local family, plus half its size.
    """

    analysis: SingularityAnalysis
    cosine_proposal: RandomFeatureProposal
    cosine_counts: np.ndarray
    rng: np.random.Generator
    bandwidth_factor: float = 0.45
    max_convex_corners: int = 32
    taper: float = 2.8
    deflection: float = 0.15
    min_added_count: int = 24

    def __post_init__(self) -> None:
        analysis = self.analysis
        self.proposals = LocalProposals(analysis, candidates_per_neuron=1)
        self.cosine_counts = self.cosine_counts * analysis.problem.component_count
        self.min_added_count *= analysis.problem.component_count
        self._random_parameters = [proposal.build_empty() for proposal in self.proposals.active]
        self._pair_count = 4
        has_few_corners = analysis.dimension == 2 and len(analysis.corners) <= self.max_convex_corners
        self._is_marked = np.zeros(len(analysis.corner_spacings), bool)
        for index in np.argsort(-analysis.corner_spacings)[: 4 * self.max_convex_corners].tolist():
            self._is_marked[index] = has_few_corners or any(
                ray.is_reentrant for ray in analysis.get_rays(index)
            )
        self._add_local_neurons(include_exterior=False)

    @property
    def families(self) -> list[Elements]:
        return [self.cosine_proposal.elements, *(proposal.elements for proposal in self.proposals.active)]

    @property
    def neuron_count(self) -> int:
        return int(self.cosine_counts.sum()) + sum(map(len, self._collect_local_neurons()))

    def refine(self) -> None:
        """Add neurons to every family."""
        self.cosine_counts = self.cosine_counts + self.cosine_counts // 2
        self._pair_count += math.ceil(2.2 * math.sqrt(self._pair_count))
        self._add_local_neurons(include_exterior=True)

    def locate_neurons(self) -> RefinementCenters:
        """Return the centers and length scales toward which the collocation points are graded."""
        return self.proposals.locate(self._collect_local_neurons())

    def build_parameters(self, max_neurons: int) -> list[np.ndarray]:
        """Return the parameters of each family, thinned in proportion to `max_neurons` in all."""
        local_parameters, cosine_counts = self._collect_local_neurons(), self.cosine_counts
        fraction = max_neurons / self.neuron_count
        if fraction < 1:
            local_parameters = [
                self.rng.permutation(rows)[: int(fraction * len(rows))] for rows in local_parameters
            ]
            remaining_count = max(len(cosine_counts), max_neurons - sum(map(len, local_parameters)))
            cosine_counts = np.maximum(1, cosine_counts * remaining_count // cosine_counts.sum())
        return [
            self.cosine_proposal.sample_features(self.rng, cosine_counts, self.bandwidth_factor),
            *local_parameters,
        ]

    def _collect_local_neurons(self) -> list[np.ndarray]:
        if not (len(self.analysis.corners) and self._is_marked.any()):
            return self._random_parameters
        return [
            np.vstack([self._random_parameters[0], self._build_corner_sources()]),
            *self._random_parameters[1:],
        ]

    def _build_corner_sources(self) -> np.ndarray:
        analysis, proposal, parts = self.analysis, self.proposals.sources, []
        rays = [ray for index in np.flatnonzero(self._is_marked).tolist() for ray in analysis.get_rays(index)]
        for ray in rays:
            for power, weight in enumerate(proposal.power_weights):
                count = round(weight * self._pair_count)
                quantiles = np.repeat(np.arange(1, count + 1) / count, 2)
                deflections = np.tile([-1, 1], count)
                positions, distances = ray.place_sources(
                    self.taper * math.sqrt(count), quantiles, self.deflection * deflections
                )
                positions = positions[distances > analysis.min_length]
                positions = np.repeat(positions, get_mode_count(proposal.elements), axis=0)
                zeros = np.zeros(len(positions))
                parts.append(
                    Sources(0 * positions + ray.origin, positions, zeros, power + zeros, ray.label + zeros)
                )
        return proposal.encode(concatenate_sources(parts)) if parts else proposal.build_empty()

    def _add_local_neurons(self, *, include_exterior: bool) -> None:
        analysis, proposals, rng = self.analysis, self.proposals, self.rng
        nodes, min_count = analysis.boundary_nodes, self.min_added_count * max(1, analysis.dimension - 1)
        for index, proposal in enumerate(proposals.active):
            existing = added = self._random_parameters[index]
            count = min_count + len(existing) // 2
            if proposal is proposals.layers:
                count = count if len(existing) else 16 * analysis.dimension**3
                added = proposal.draw(rng, count, analysis.build_uniform_indicator(), existing)
            elif proposal is proposals.line_sources and self._is_marked.any():
                count += 2 * min_count * int(self._is_marked.sum())
                added = proposals.line_sources.draw_at_edges(rng, count, 1.0 * self._is_marked, existing)
            elif proposal is proposals.sources and include_exterior and (nodes.curvatures < 0).any():
                # Cosines alone converge slowly around holes and on curved interfaces.
                points = rng.choice(
                    nodes.points[nodes.curvatures < 0], count * max(1, analysis.problem.half_order)
                )
                added = proposals.sources.encode(proposals.sources.draw_exterior(rng, points, existing))
            else:
                continue
            self._random_parameters[index] = np.vstack([existing, added])
