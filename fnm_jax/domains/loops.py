"""The connectivity of curves that form closed loops."""

import dataclasses

import numpy as np

from fnm_jax.domains.curves import Curves
from fnm_jax.domains.proximity import label_connected_components


def is_closed(curves: Curves) -> bool:
    """Return whether as many curves start as end at every vertex."""
    return np.array_equal(np.sort(curves.starts), np.sort(curves.ends))


def find_successors(curves: Curves) -> np.ndarray:
    """Return the index of the curve that follows each curve.

    Where loops share a vertex, the successor is the curve that bounds the same sector of the domain.
    """
    curve_count = len(curves)
    vertices = np.unique(np.concatenate([curves.starts, curves.ends]), return_inverse=True)[1]
    # At a cusp the tangents are equal, so rotate each slightly by its curvature to order them.
    # The smaller constant rotation keeps the reverse of a segment, across a cut, from being its successor.
    rotations = np.exp(1e-7j * np.arcsinh(curves.curvatures * curves.lengths.max()) + 1e-14j)
    rays = np.concatenate(
        [
            curves.compute_tangents(curves.starts) * rotations,
            -curves.compute_tangents(curves.ends) / rotations,
        ]
    )
    order = np.lexsort([np.angle(rays), vertices])
    clockwise_neighbors = np.roll(order, 1)
    first_indices = np.flatnonzero(np.diff(vertices[order], prepend=-1))
    clockwise_neighbors[first_indices] = order[np.roll(first_indices, -1) - 1]
    return clockwise_neighbors[order.argsort()[curve_count:]] % curve_count


def label_loops(curves: Curves) -> np.ndarray:
    """Return the index of the loop that each curve belongs to."""
    return label_connected_components(np.arange(len(curves)), find_successors(curves), len(curves))


def is_continued_by_successor(curves: Curves, successors: np.ndarray, tolerance: float) -> np.ndarray:
    """Return whether each curve's successor lies on the same line or circle and has the same names."""
    next_curves = curves[successors]
    min_lengths = np.minimum(abs(curves.chords), abs(next_curves.chords))
    is_collinear = abs(np.angle(next_curves.chords / curves.chords)) <= np.minimum(
        1e-6, tolerance / min_lengths
    )
    is_compatible = (abs(curves.radii - next_curves.radii) <= tolerance) & (curves.names == next_curves.names)
    return is_compatible & np.where(
        curves.radii == 0, is_collinear, abs(curves.centers - next_curves.centers) <= tolerance
    )


def merge_collinear_segments(curves: Curves, tolerance: float) -> Curves:
    """Return the same loops with consecutive collinear segments merged."""
    successors = find_successors(curves)
    is_merged = is_continued_by_successor(curves, successors, tolerance) & (curves.radii == 0)
    last_indices = np.where(is_merged, successors, np.arange(len(curves)))
    # Pointer jumping finds the last segment of each collinear run.
    for _ in range(len(curves).bit_length()):
        last_indices = last_indices[last_indices]
    first_indices = np.setdiff1d(np.arange(len(curves)), successors[is_merged])
    return dataclasses.replace(curves, ends=curves.ends[last_indices])[first_indices]
