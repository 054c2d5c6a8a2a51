"""The search for the dictionary element that maximizes the absolute value of a linear functional."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fnm_jax.dictionaries.elements import Elements
from fnm_jax.enrichment.ascent import ascend
from fnm_jax.networks.network import Functional
from fnm_jax.runtime.arrays import Array

# The number of random candidates that callers draw for one search.
POOL_SIZE = 128
# The number of candidates that the ascent starts from.
START_COUNT = 8
ASCENT_STEP_COUNT = 16
# The number of local maxima that are compared on the full rule.
FINALIST_COUNT = 2


class PointClusters(NamedTuple):
    """A partition of a rule's points into clusters of neighbors, which makes a search cheaper.

    Attributes:
        centers: the weighted mean of each cluster, of shape (d, clusters).
        point_indices: shape (clusters, max cluster size), padded with an index past the last point.
    """

    centers: Array
    point_indices: Array

    def coarsen_functional(self, functional: Functional) -> Functional:
        """Return the functional whose weights are summed over each cluster, at its center."""
        weights = jnp.take(functional.weights, self.point_indices, axis=1, mode="fill", fill_value=0)
        return Functional(self.centers, weights.sum(axis=2), functional.order)


def build_clusters(points: np.ndarray, weights: np.ndarray, interior_count: int, depth: int) -> PointClusters:
    """Cluster interior and boundary points separately, by recursive bisection along the longest axis.

    Args:
        points: shape (d, points), with the interior points first.
        weights: positive, of shape (points,).
        interior_count: the number of interior points.
        depth: the number of bisections, which gives up to 2^`depth` clusters of each of the two sets.
    """
    clusters = [indices for indices in np.split(np.arange(len(weights)), [interior_count]) if len(indices)]

    def bisect_cluster(indices: np.ndarray) -> list[np.ndarray]:
        axis = np.ptp(points[:, indices], axis=1).argmax()
        return np.array_split(indices[points[axis, indices].argsort()], 2)

    for _ in range(depth):
        clusters = [half for indices in clusters for half in bisect_cluster(indices) if len(half)]
    point_indices = np.full((len(clusters), max(map(len, clusters))), len(weights))
    for row, indices in zip(point_indices, clusters, strict=True):
        row[: len(indices)] = indices
    centers = [np.average(points[:, indices], axis=1, weights=weights[indices]) for indices in clusters]
    return PointClusters(np.column_stack(centers), point_indices)


def maximize_correlation(
    functional: Functional,
    clusters: PointClusters | None,
    elements: Elements,
    pool: Array,
    step_scales: Array,
) -> tuple[Array, Array]:
    """Find the element g that maximizes |`functional`(g)|, by multistart ascent.

    Args:
        functional: the linear functional.
        clusters: if given, the ascent runs on the functional that is coarsened on them.
        elements: the dictionary.
        pool: the parameters of random candidates, of shape (candidates, q).
        step_scales: the length of the ascent's first step along each parameter, of shape (q,).

    Returns:
        The parameters of g, of shape (q,), and the signed value of `functional` on g.
    """
    coarse_functional = functional if clusters is None else clusters.coarsen_functional(functional)
    smoothed_elements = elements.smooth_parameter_gradient(step_scales[-1] / 2)

    def compute_scores(parameters: Array) -> tuple[Array, None]:
        return jnp.abs(coarse_functional(smoothed_elements, parameters)), None

    pool_scores, _ = compute_scores(pool)
    _, start_indices = jax.lax.top_k(jnp.nan_to_num(pool_scores), START_COUNT)
    maxima, scores, _ = ascend(
        compute_scores, pool[start_indices], elements.manifold, step_scales, ASCENT_STEP_COUNT
    )
    _, finalist_indices = jax.lax.top_k(scores, FINALIST_COUNT)
    finalists = maxima[finalist_indices]
    correlations = functional(elements, finalists)
    best_index = jnp.abs(correlations).argmax()
    return finalists[best_index], correlations[best_index]
