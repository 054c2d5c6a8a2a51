"""The intersection of domain boundaries with a 2D section."""

import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fnm_jax.display.sections import Section, collect_all_leaves
from fnm_jax.domains.ball import Ball
from fnm_jax.domains.box import Box
from fnm_jax.domains.curves import Curves, as_complex, as_points, build_circle, build_segments
from fnm_jax.domains.domain import Domain
from fnm_jax.domains.mesh import Mesh
from fnm_jax.domains.proximity import RectangleTree, expand_ranges
from fnm_jax.domains.shape import Shape
from fnm_jax.domains.solids.solid import CsgLeaf

# The maximum length of a boundary segment, as a fraction of the section's width.
MAX_SEGMENT_FRACTION = 1 / 512
# The maximum angle of an arc that one segment approximates.
MAX_TURNING_ANGLE = np.pi / 24
# The normal offset at which the two sides of a segment are tested, in units of the domain's tolerance.
NORMAL_OFFSET_FACTOR = 16


class BoundarySegments(NamedTuple):
    """A section's boundary, discretized into short segments."""

    endpoints: np.ndarray  # (segment, 2, axis)
    midpoints: np.ndarray  # (segment, axis), on the exact curves
    normals: np.ndarray  # (segment, axis), outward
    names: np.ndarray  # (segment,): sets of boundary part names


def discretize_boundary(section: Section) -> BoundarySegments:
    """Discretize the boundary of a 2D section of a shape."""
    domain = section.domain
    assert isinstance(domain, Shape)
    curves = compute_outlines(section, [domain])
    max_length = MAX_SEGMENT_FRACTION * (2 * domain.half_widths[section.axes].max())
    min_counts = np.maximum(curves.lengths / max_length, abs(curves.turning_angles) / MAX_TURNING_ANGLE)
    segment_counts = np.ceil(min_counts).astype(int)
    curve_indices, offsets = expand_ranges(segment_counts)

    def evaluate_curves(fraction: float) -> tuple[np.ndarray, np.ndarray]:
        return curves[curve_indices].evaluate((offsets + fraction) / segment_counts[curve_indices])

    endpoints = np.stack([evaluate_curves(0)[0], evaluate_curves(1)[0]], axis=1)
    midpoints, tangents = evaluate_curves(0.5)
    boundary = BoundarySegments(
        as_points(endpoints), as_points(midpoints), as_points(-1j * tangents), curves.names[curve_indices]
    )
    if domain.dimension == 2:
        return boundary
    # Set operations remove parts of their operands' boundaries. Keep segments with the domain on one side.
    distance = NORMAL_OFFSET_FACTOR * domain.tolerance
    inner_side_inside = section.contains(boundary.midpoints - distance * boundary.normals)
    outer_side_inside = section.contains(boundary.midpoints + distance * boundary.normals)
    boundary = BoundarySegments(*(field[inner_side_inside & ~outer_side_inside] for field in boundary))
    if not len(boundary.midpoints):
        raise section.build_empty_slice_error()
    # Where the boundaries of several operands coincide, a segment has the names of all of them.
    segment_indices, nearby_curves = RectangleTree(*curves.compute_bounds()).query_overlaps(
        boundary.midpoints - distance, boundary.midpoints + distance
    )
    on_curve = (
        curves[nearby_curves].compute_distances(as_complex(boundary.midpoints[segment_indices])) <= distance
    )
    np.bitwise_or.at(boundary.names, segment_indices[on_curve], curves.names[nearby_curves[on_curve]])
    return boundary


def compute_outlines(section: Section, shapes: Sequence[Domain]) -> Curves:
    """Compute the outlines of all primitive operands of `shapes`: a superset of the shapes' boundaries."""
    outlines = []
    for leaf in collect_all_leaves(shapes):
        outline = _compute_leaf_outline(section, leaf)
        outlines.append(outline if leaf.sign > 0 else outline.reversed())
    return functools.reduce(operator.add, outlines)


def swap_coordinates(curves: Curves) -> Curves:
    """Swap x and y, and reverse the curves so that the domain remains on their left."""
    ends, starts, centers = (1j * z.conj() for z in (curves.starts, curves.ends, curves.centers))
    return Curves(starts, ends, centers, curves.radii, curves.names)


def _compute_leaf_outline(section: Section, leaf: CsgLeaf) -> Curves:
    """Intersect the boundary of a 2D shape, a mesh, a ball or a box with the section's plane."""
    shape = leaf.shape
    axes = section.axes
    empty = build_segments(np.empty((0, 2)), np.empty((0, 2)), [])
    if shape.dimension == 2:
        return shape.outline if axes == [0, 1] else swap_coordinates(shape.outline)
    box_distances = np.maximum(shape.lower - section.at, section.at - shape.upper)
    if (box_distances[section.fixed_axes] > 2 * shape.tolerance).any():
        return empty
    if isinstance(shape, Mesh):
        return _intersect_facets(section, leaf)
    if isinstance(shape, Ball):
        squared_radius = shape.radius**2 - ((section.at - shape.center)[section.fixed_axes] ** 2).sum()
        if squared_radius > 0:
            return build_circle(shape.center[axes], np.sqrt(squared_radius), *leaf.chart_names)
        return empty
    names = np.array([leaf.chart_names[2 * axis + side] for axis in axes for side in (0, 1)], object)
    return dataclasses.replace(Box(shape.lower[axes], shape.upper[axes]).outline, names=names)


def _intersect_facets(section: Section, leaf: CsgLeaf) -> Curves:
    """Intersect the boundary facets of a 3D mesh with the section's plane.

    The plane may contain facets, so the result has the limits of the outline from both of its sides.
    """
    mesh = leaf.shape
    assert isinstance(mesh, Mesh)
    facets, facet_names = mesh.topology.find_boundary_facets(mesh.cell_mask)
    leaf_names = dict(zip(mesh.chart_names, leaf.chart_names, strict=True))
    heights = (facets - section.at)[..., section.fixed_axes[0]]
    heights[abs(heights) <= 2 * mesh.tolerance] = 0
    normals = np.cross(facets[:, 1] - facets[:, 0], facets[:, 2] - facets[:, 0])[:, section.axes]
    outlines = []
    for above in heights > 0, heights >= 0:
        facet_indices, edge_starts = np.nonzero(above != np.roll(above, -1, axis=1))
        # Both facets of an edge interpolate from its lower vertex, so they compute identical points.
        starts_above = above[facet_indices, edge_starts]
        lower_vertices = (edge_starts + starts_above) % 3
        upper_vertices = (edge_starts + ~starts_above) % 3
        lower_heights = heights[facet_indices, lower_vertices]
        fractions = (lower_heights / (lower_heights - heights[facet_indices, upper_vertices]))[:, None]
        start = facets[facet_indices, lower_vertices]
        end = facets[facet_indices, upper_vertices]
        crossings = np.where(fractions == 1, end, start + fractions * (end - start))[:, section.axes]
        endpoints = crossings.reshape(-1, 2, 2)
        cut_facets = facet_indices[::2]
        directions = as_complex(endpoints[:, 1] - endpoints[:, 0])
        is_oriented = (directions * as_complex(normals[cut_facets]).conj()).imag > 0
        endpoints = np.where(is_oriented[:, None, None], endpoints, endpoints[:, ::-1])
        segment_names = [leaf_names[names] for names in facet_names[cut_facets]]
        outlines.append(build_segments(endpoints[:, 0], endpoints[:, 1], segment_names))
    combined = outlines[0] + outlines[1]
    return combined[combined.lengths > 0]
