"""Proximity queries, clustering and index utilities that avoid comparing all pairs."""

from collections.abc import Callable, Iterable

import numpy as np

# The number of points per call of a predicate, which bounds the memory for candidate pairs.
CHUNK_SIZE = 2**14


def expand_ranges(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return all pairs (i, k) with 0 ≤ k < `counts[i]`, as an array of i and an array of k."""
    range_indices = np.repeat(np.arange(len(counts)), counts)
    return range_indices, np.arange(len(range_indices)) - (np.cumsum(counts) - counts)[range_indices]


def find_runs(keys: np.ndarray, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Find the maximal runs of entries that have equal keys and consecutive positions.

    Args:
        keys: One column of nonnegative integers per entry, shape (k, n).
        positions: Nonnegative integers, shape (n,).

    Returns:
        The indices of the first entry and of the last entry of each run.
    """
    order = np.lexsort([positions, *keys[::-1]])
    has_position_gap = np.diff(positions[order], prepend=-2) != 1
    has_new_key = np.diff(keys[:, order], prepend=-1).any(axis=0)
    is_run_start = has_position_gap | has_new_key
    return order[is_run_start], order[np.roll(is_run_start, -1)]


def label_rows(rows: np.ndarray) -> np.ndarray:
    """Return labels from 0 that are equal for equal `rows`. This is faster than `np.unique(axis=0)`."""
    order = np.lexsort(rows.T)
    labels = np.zeros(len(rows), int)
    labels[order[1:]] = np.diff(rows[order], axis=0).any(axis=1).cumsum()
    return labels


def label_memberships(masks: Iterable[np.ndarray], entry_count: int) -> np.ndarray:
    """Return labels from 0 that are equal for the entries that the same Boolean `masks` select.

    Labels are ordered by the first mask on which two entries differ, with the selected entry first.
    """
    labels = np.zeros(entry_count, int)
    for mask in masks:
        keys = 2 * labels + ~mask
        labels = (np.cumsum(np.bincount(keys) > 0) - 1)[keys]
    return labels


class SortedPoints:
    """This index finds the `points`, of shape (n, d), that lie in a box, by bisection of one coordinate."""

    def __init__(self, points: np.ndarray) -> None:
        self._order = points[:, 0].argsort()
        self._coordinates = np.ascontiguousarray(points[self._order].T)

    def find_in_box(self, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
        """Return the indices of the points in the closed box from `lower` to `upper`."""
        first_coordinates = self._coordinates[0]
        slab = slice(
            first_coordinates.searchsorted(lower[0]), first_coordinates.searchsorted(upper[0], "right")
        )
        others = self._coordinates[1:, slab]
        return self._order[slab][((lower[1:, None] <= others) & (others <= upper[1:, None])).all(axis=0)]


def find_unique(values: np.ndarray, tolerance: float) -> np.ndarray:
    """Return the sorted minima of the clusters of `values`. A gap above `tolerance` separates clusters."""
    values = np.sort(values, axis=None)
    return values[np.diff(values, prepend=-np.inf) > tolerance]


def find_cluster_indices(values: np.ndarray, cluster_minima: np.ndarray) -> np.ndarray:
    """Return the cluster index of each value, given the `cluster_minima` from `find_unique`."""
    return np.searchsorted(cluster_minima, values, side="right") - 1


def evaluate_predicate_in_chunks(
    predicate: Callable[[np.ndarray], np.ndarray], points: np.ndarray
) -> np.ndarray:
    """Evaluate `predicate` on `points` in chunks of CHUNK_SIZE. Non-finite points give False."""
    results = np.zeros(len(points), bool)
    finite_indices = np.flatnonzero(np.isfinite(points).all(axis=1))
    for start in range(0, len(finite_indices), CHUNK_SIZE):
        chunk = finite_indices[start : start + CHUNK_SIZE]
        results[chunk] = predicate(points[chunk])
    return results


def find_close_pairs(points: np.ndarray, tolerance: float) -> np.ndarray:
    """Return the index pairs of `points` within `tolerance` of each other, shape (2, pairs)."""
    from scipy.spatial import KDTree  # slow to import, and not always needed

    return KDTree(points).query_pairs(tolerance, output_type="ndarray").T


def label_connected_components(first: np.ndarray, second: np.ndarray, vertex_count: int) -> np.ndarray:
    """Return the component label, from 0, of each vertex of the graph with edges (first[i], second[i])."""
    from scipy.sparse import coo_array, csgraph  # slow to import, and not always needed

    adjacency = coo_array((np.ones(len(first)), (first, second)), shape=(vertex_count, vertex_count))
    return csgraph.connected_components(adjacency, directed=False)[1]


def merge_close_points(points: np.ndarray, tolerance: float) -> np.ndarray:
    """Return for each point the first index of its single-linkage cluster at distance `tolerance`."""
    first, second = find_close_pairs(points, tolerance)
    clusters = label_connected_components(first, second, len(points))
    return np.unique(clusters, return_index=True)[1][clusters]


class RectangleTree:
    """This R-tree indexes axis-aligned rectangles, whose corners `lower` and `upper` have shape (n, 2)."""

    def __init__(self, lower: np.ndarray, upper: np.ndarray) -> None:
        import shapely

        self._tree = shapely.STRtree(shapely.box(*lower.T, *upper.T))

    def query_overlaps(self, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
        """Return the pairs (query index, tree index) of overlapping rectangles, shape (2, pairs)."""
        import shapely

        return self._tree.query(shapely.linestrings(np.stack([lower, upper], axis=1)))
