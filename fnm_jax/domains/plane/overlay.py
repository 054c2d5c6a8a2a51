"""Union, intersection and difference of 2D outlines."""

import dataclasses

import numpy as np

from fnm_jax.domains.curves import Curves, as_points
from fnm_jax.domains.loops import is_closed
from fnm_jax.domains.proximity import RectangleTree, merge_close_points


def overlay_outlines(first: Curves, operator: str, second: Curves, tolerance: float) -> tuple[Curves, float]:
    """Compute the outline of a Boolean operation on two regions.

    Args:
        first: The closed outline of the first operand.
        operator: "-", "|" or "&".
        second: The closed outline of the second operand.
        tolerance: The initial distance within which points coincide.

    Returns:
        The outline of the result, which may be empty, and the tolerance at which it is closed.
    """
    # A gap close to `tolerance` can be classified inconsistently, which leaves the outline open. Retry with
    # larger tolerances, at which the gap is closed.
    for trial_tolerance in tolerance * 8.0 ** np.arange(5):
        outline = _select_boundary_curves(first, operator, second, trial_tolerance)
        if is_closed(outline):
            return outline, trial_tolerance
    raise ValueError(
        f"The operands of `{operator}` have boundaries that nearly coincide, to about {trial_tolerance:.1g}. "
        "Make the boundaries coincide exactly, or increase the gap between them."
    )


def _select_boundary_curves(first: Curves, operator: str, second: Curves, tolerance: float) -> Curves:
    """Return the subcurves of both outlines that bound the result of `operator`."""
    oriented_second = second.reversed() if operator == "-" else second
    intersections = find_intersections(first, oriented_second, tolerance)
    subcurves, parent_indices = split_at_points(first + oriented_second, intersections, tolerance)
    is_from_second = parent_indices >= len(first)
    midpoints = subcurves.evaluate(0.5)[0]
    in_first = first.encloses(midpoints)
    in_second = second.encloses(midpoints)
    is_selected = np.where(is_from_second, in_first == (operator != "|"), in_second == (operator == "&"))
    # Keep one copy of a curve that both outlines contain, if they traverse it in the same direction.
    representatives = merge_close_points(as_points(midpoints), 2 * tolerance)
    duplicates = np.flatnonzero(is_from_second & ~is_from_second[representatives])
    is_selected[duplicates] = False
    originals = representatives[duplicates]
    is_selected[originals] = subcurves.starts[duplicates] == subcurves.starts[originals]
    subcurves.names[originals] |= subcurves.names[duplicates]
    return subcurves[is_selected]


def find_intersections(first: Curves, second: Curves, tolerance: float) -> np.ndarray:
    """Return the distinct points, as complex numbers, at which a curve of `first` meets one of `second`."""
    i, j = RectangleTree(*second.compute_bounds()).query_overlaps(*first.compute_bounds(tolerance))
    a = first[i]
    b = second[j]
    candidates = np.array(
        [a.starts, a.ends, b.starts, b.ends, *_find_intersection_candidates(a, b, tolerance)]
    )
    distances = np.maximum(a.compute_distances(candidates), b.compute_distances(candidates))
    return np.unique(candidates[distances <= tolerance])


def split_at_points(
    all_curves: Curves, intersections: np.ndarray, tolerance: float
) -> tuple[Curves, np.ndarray]:
    """Split `all_curves` at `intersections`. Return the subcurves and the index of each one's parent."""
    # An outline can touch itself, so find every curve through each intersection point.
    tree = RectangleTree(*all_curves.compute_bounds(tolerance))
    point_indices, curve_indices = tree.query_overlaps(as_points(intersections), as_points(intersections))
    is_incident = all_curves[curve_indices].compute_distances(intersections[point_indices]) <= tolerance
    parent_indices = np.concatenate([np.repeat(np.arange(len(all_curves)), 2), curve_indices[is_incident]])
    endpoints = np.column_stack([all_curves.starts, all_curves.ends]).ravel()
    split_points = np.concatenate([endpoints, intersections[point_indices[is_incident]]])
    split_points = split_points[merge_close_points(as_points(split_points), 2 * tolerance)]
    order = np.lexsort([all_curves[parent_indices].to_chord_frame(split_points).real, parent_indices])
    parent_indices = parent_indices[order]
    split_points = split_points[order]
    starts = np.flatnonzero(
        (parent_indices[:-1] == parent_indices[1:]) & (split_points[:-1] != split_points[1:])
    )
    subcurves = dataclasses.replace(
        all_curves[parent_indices[starts]], starts=split_points[starts], ends=split_points[starts + 1]
    )
    return subcurves, parent_indices[starts]


def _find_intersection_candidates(a: Curves, b: Curves, tolerance: float) -> np.ndarray:
    """Return points, shape (2, pairs), that include all intersections of the lines or circles of a pair."""
    candidates = np.array([a.starts, a.starts])
    a_is_arc = a.radii != 0
    b_is_arc = b.radii != 0
    is_line_pair = ~a_is_arc & ~b_is_arc & (abs((b.chords * np.sign(a.chords).conj()).imag) > tolerance / 4)
    a_lines = a[is_line_pair]
    b_lines = b[is_line_pair]
    start_offsets = a_lines.to_chord_frame(b_lines.starts).imag
    end_offsets = a_lines.to_chord_frame(b_lines.ends).imag
    displacements = b_lines.chords * start_offsets / (start_offsets - end_offsets)
    candidates[:, is_line_pair] = b_lines.starts + displacements
    for line, arc, mask in (a, b, ~a_is_arc & b_is_arc), (b, a, a_is_arc & ~b_is_arc):
        candidates[:, mask] = _intersect_line_and_circle(line[mask], arc[mask], tolerance)
    is_circle_pair = a_is_arc & b_is_arc & (abs(a.centers - b.centers) > tolerance)
    candidates[:, is_circle_pair] = _intersect_circles(a[is_circle_pair], b[is_circle_pair], tolerance)
    return candidates


def _intersect_line_and_circle(line: Curves, arc: Curves, tolerance: float) -> np.ndarray:
    projections = line.starts + line.chords * line.to_chord_frame(arc.centers).real
    radii = abs(arc.radii)
    distances = abs(projections - arc.centers)
    half_chords = np.sqrt(_zero_small_overlaps(radii - distances, tolerance) * (radii + distances))
    return projections + np.outer([-1, 1], half_chords * np.sign(line.chords))


def _intersect_circles(a: Curves, b: Curves, tolerance: float) -> np.ndarray:
    a_radii = abs(a.radii)
    b_radii = abs(b.radii)
    center_distances = abs(b.centers - a.centers)
    axial_offsets = (center_distances + (a_radii - b_radii) * (a_radii + b_radii) / center_distances) / 2
    # Use Heron's formula, whose factors include the overlaps that vanish at tangency.
    radius_sums = a_radii + b_radii
    radius_differences = abs(a_radii - b_radii)
    outer_overlaps = _zero_small_overlaps(radius_sums - center_distances, tolerance)
    inner_overlaps = _zero_small_overlaps(center_distances - radius_differences, tolerance)
    heron_products = (
        outer_overlaps
        * inner_overlaps
        * (radius_sums + center_distances)
        * (center_distances + radius_differences)
    )
    half_chords = np.sqrt(heron_products) / (2 * center_distances)
    return a.centers + np.sign(b.centers - a.centers) * (axial_offsets + np.outer([-1j, 1j], half_chords))


def _zero_small_overlaps(overlaps: np.ndarray, tolerance: float) -> np.ndarray:
    """Treat an overlap within `tolerance` as tangency, since a square root would amplify its error."""
    return np.where(overlaps > tolerance, overlaps, 0)
