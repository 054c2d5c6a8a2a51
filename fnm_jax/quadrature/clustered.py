"""Collocation points that cluster near the boundary and near given centers."""

import dataclasses

import numpy as np

from fnm_jax.domains.cell_chart import locate_intervals
from fnm_jax.domains.domain import Chart, Domain
from fnm_jax.quadrature.monte_carlo import draw_shifted_sobol_points
from fnm_jax.quadrature.rule import Nodes, Rule

# The spacing at the boundary shrinks by the fraction min(MAX_CLUSTERING, CLUSTERING_TIMES_DIMENSION / d).
# It decreases with d, because in high dimensions most points are near the boundary already.
MAX_CLUSTERING = 0.9
CLUSTERING_TIMES_DIMENSION = 2.5
# The largest ratio of the point density at a center to the density far from it.
MAX_DENSITY_RATIO = 256
# The limit on candidate points times dimension, which can lower that ratio.
MAX_CANDIDATE_ENTRIES = 2**20


@dataclasses.dataclass(frozen=True)
class ClusteredSobolRule(Rule):
    """This rule clusters Sobol points near the boundary, where a fit of high degree would oscillate.

    The points keep the order of the sequence, so any contiguous slice covers the whole domain.

    Attributes:
        points: The number of interior points.
        boundary_points: The number of boundary points.
        cluster_centers: Points of shape (d,) near which about half of the nodes lie, with equally many at
            each scale of distance.
    """

    points: int
    boundary_points: int
    cluster_centers: tuple[np.ndarray, ...] = ()

    def interior(self, domain: Domain, rng: np.random.Generator) -> Nodes:
        return self._sample_near_centers(domain.interior_charts(), domain, self.points, rng)

    def boundary(self, domain: Domain, rng: np.random.Generator) -> Nodes:
        return self._sample_near_centers(domain.boundary_charts(), domain, self.boundary_points, rng)

    def _sample_near_centers(
        self, charts: list[Chart], domain: Domain, point_count: int, rng: np.random.Generator
    ) -> Nodes:
        """Draw candidates, and keep `point_count` of them by priority sampling with the center density."""
        if not (self.cluster_centers and point_count and charts[0].uniform_dimension):
            return _sample_charts(charts, domain.dimension, point_count, rng)[0]
        oversampling = min(MAX_DENSITY_RATIO, MAX_CANDIDATE_ENTRIES // (point_count * domain.dimension))
        nodes, uniform_variates = _sample_charts(charts, domain.dimension, oversampling * point_count, rng)
        squared_distances = (
            (((nodes.points - center) / domain.half_widths) ** 2).sum(axis=1)
            for center in self.cluster_centers
        )
        focus_density = sum(
            (squared_distance + 1e-12) ** (-len(charts[0].lengths) / 2)
            for squared_distance in squared_distances
        )
        # Normalize the truncated density to a mean of 1, by fixed-point iteration.
        for _ in range(6):
            focus_density /= np.minimum(oversampling, focus_density).mean()
        density = 1 + np.minimum(oversampling, focus_density)
        selected = np.sort(np.argpartition(uniform_variates / density, point_count)[:point_count])
        nodes = nodes._replace(weights=nodes.weights * oversampling * density.mean() / density)
        return nodes.select(selected)


def _sample_charts(
    charts: list[Chart], dimension: int, point_count: int, rng: np.random.Generator
) -> tuple[Nodes, np.ndarray]:
    """Return the nodes, and one unused coordinate of the sequence as a uniform variate for each node."""
    strength = min(MAX_CLUSTERING, CLUSTERING_TIMES_DIMENSION / dimension)
    sequence_dimension = 1 + max(1, *(chart.uniform_dimension for chart in charts))
    reference_points = draw_shifted_sobol_points(max(1, point_count), sequence_dimension, rng)[:point_count]
    # The first coordinate selects the chart, and its remainder is reused as a coordinate in that chart.
    allocation_weights = np.array([chart.allocation_weight for chart in charts])
    chart_indices, reference_points[:, 0] = locate_intervals(
        np.concatenate([[0], allocation_weights.cumsum()]), reference_points[:, 0]
    )
    points, normals = np.empty((2, point_count, dimension))
    nodes = Nodes(points, np.empty(point_count), normals, chart_indices, np.empty(point_count))
    for index, chart in enumerate(charts):
        is_in_chart = chart_indices == index
        reference, clustering_jacobian = chart.cluster_near_boundary(
            reference_points[is_in_chart, : chart.uniform_dimension], strength
        )
        points[is_in_chart], jacobian, normals[is_in_chart], nodes.curvatures[is_in_chart] = (
            chart.map_uniform(reference)
        )
        nodes.weights[is_in_chart] = (
            jacobian
            * clustering_jacobian
            * (allocation_weights.sum() / chart.allocation_weight)
            / max(1, point_count)
        )
    return nodes, reference_points[:, -1]
