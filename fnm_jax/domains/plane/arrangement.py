"""The faces into which the outlines of many 2D regions divide a domain, computed in one pass."""

import functools
import operator
from collections.abc import Sequence

import numpy as np

from fnm_jax.domains.curves import Curves, as_points
from fnm_jax.domains.loops import is_closed
from fnm_jax.domains.names import Names
from fnm_jax.domains.plane.overlay import find_intersections, split_at_points
from fnm_jax.domains.proximity import label_memberships, merge_close_points


def split_outline(
    outline: Curves, region_outlines: Sequence[Curves], tolerance: float
) -> list[Curves] | None:
    """Split the interior of `outline` into the sets of points that lie in the same regions.

    Returns:
        The unnamed outline of each set, in the order of `label_memberships`. None if one of them is not
        closed, because two boundaries have a gap of about `tolerance`.
    """
    outlines = [outline, *region_outlines]
    curves = functools.reduce(operator.add, outlines)
    subcurves, parents, representatives, edge_indices = _find_edges(curves, tolerance)
    owners = np.repeat(np.arange(len(outlines)), [*map(len, outlines)])[parents]
    # Half-edge i + len(edges) is the reverse of half-edge i.
    edges = subcurves[representatives]
    edges.names[:] = Names()
    midpoints = edges.evaluate(0.5)[0]
    is_forward = subcurves.starts == edges.starts[edge_indices]

    def contains_left_sides(owner: int) -> np.ndarray:
        """Return whether the left side of each half-edge is inside `outlines[owner]`."""
        is_inside = np.tile(outlines[owner].encloses(midpoints), (2, 1))
        is_owned = owners == owner
        is_inside[:, edge_indices[is_owned]] = is_forward[is_owned], ~is_forward[is_owned]
        return is_inside.ravel()

    is_in_domain = contains_left_sides(0)
    labels = label_memberships(map(contains_left_sides, range(1, len(outlines))), len(is_in_domain))
    half_edges = edges + edges.reversed()
    faces = [half_edges[is_in_domain & (labels == label)] for label in np.unique(labels[is_in_domain])]
    return faces if all(map(is_closed, faces)) else None


def insert_cuts(outline: Curves, cuts: Curves, tolerance: float) -> Curves:
    """Return `outline` together with both directions of the parts of `cuts` that it encloses.

    Coincident curves are merged into one that has the names of all.
    """
    subcurves, parents, representatives, edge_indices = _find_edges(outline + cuts, tolerance)
    edges = subcurves[representatives]
    np.bitwise_or.at(edges.names, edge_indices, subcurves.names)
    is_cut = parents[representatives] >= len(outline)
    enclosed_cuts = edges[is_cut & outline.encloses(edges.evaluate(0.5)[0])]
    return edges[~is_cut] + enclosed_cuts + enclosed_cuts.reversed()


def _find_edges(curves: Curves, tolerance: float) -> tuple[Curves, np.ndarray, np.ndarray, np.ndarray]:
    """Split `curves` at their intersections, and group coincident subcurves into edges.

    Returns:
        The subcurves, the index of each one's parent, the index of the first subcurve of each edge, and the
        index of each subcurve's edge.
    """
    subcurves, parents = split_at_points(curves, find_intersections(curves, curves, tolerance), tolerance)
    first_indices = merge_close_points(as_points(subcurves.evaluate(0.5)[0]), 2 * tolerance)
    representatives, edge_indices = np.unique(first_indices, return_inverse=True)
    return subcurves, parents, representatives, edge_indices
