"""Conforming refinement of a mesh, so that no cell crosses a given hyperplane."""

import itertools

import numpy as np

from fnm_jax.domains.meshes.topology import Topology


def slice_topology(topology: Topology, heights: np.ndarray) -> tuple[Topology, np.ndarray]:
    """Split the cells and the named facets of `topology` where an affine function changes its sign.

    Args:
        topology: The mesh.
        heights: The function's value at each point, which is exactly zero for a point on the hyperplane.

    Returns:
        The refined topology, without regions, and the index of the parent of each of its cells.
    """
    points = topology.points
    edges = np.unique(_list_edges(topology.cells).reshape(-1, 2), axis=0)
    edges = edges[np.sign(heights[edges]).prod(axis=1) < 0]
    starts, ends = edges.T
    fractions = heights[starts] / (heights[starts] - heights[ends])
    crossings = points[starts] + fractions[:, None] * (points[ends] - points[starts])
    signs = np.pad(np.sign(heights), (0, len(edges)))
    cells, parents = _bisect_edges(topology.cells, edges, signs)
    boundaries = {
        name: _bisect_edges(facets, edges, signs)[0] for name, facets in topology.boundaries.items()
    }
    return Topology(np.vstack([points, crossings]), cells, topology.name, boundaries, None), parents


def _list_edges(simplices: np.ndarray) -> np.ndarray:
    """Return the sorted endpoints of each edge, of shape (simplex_count, edges per simplex, 2)."""
    return np.sort(simplices[:, list(itertools.combinations(range(simplices.shape[1]), 2))], axis=2)


def _bisect_edges(
    simplices: np.ndarray, edges: np.ndarray, signs: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Split `simplices` at each of the sorted `edges`, whose new points are the last entries of `signs`.

    Every simplex splits its edges in the order of `edges`, so neighbors split a common facet identically.

    Returns:
        The new simplices, and the index of the parent of each.
    """
    key_factors = np.array([len(signs), 1])
    parents = np.arange(len(simplices))
    while True:
        local_edges = _list_edges(simplices)
        is_crossing = signs[local_edges].prod(axis=2) < 0
        is_split = is_crossing.any(axis=1)
        if not is_split.any():
            return simplices, parents
        keys = np.where(is_crossing, local_edges @ key_factors, len(signs) ** 2)[is_split].min(axis=1)
        indices = np.searchsorted(edges @ key_factors, keys)
        new_points = len(signs) - len(edges) + indices[:, None]
        split = simplices[is_split]
        halves = [np.where(split == ends[:, None], new_points, split) for ends in edges[indices].T]
        simplices = np.vstack([simplices[~is_split], *halves])
        parents = np.concatenate([parents[~is_split], parents[is_split], parents[is_split]])
