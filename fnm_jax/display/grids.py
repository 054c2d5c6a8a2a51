"""Segments, triangles and hexahedra that conform to boundaries, as arrays of shape (cell, corner, axis)."""

from collections.abc import Callable, Sequence

import numpy as np

from fnm_jax.display.outlines import MAX_TURNING_ANGLE, compute_outlines, swap_coordinates
from fnm_jax.display.sections import Section, collect_all_leaves, contains_points
from fnm_jax.domains.curves import Curves, as_points
from fnm_jax.domains.domain import Chart, Domain
from fnm_jax.domains.proximity import expand_ranges, find_unique

# Maps n points to their n integer labels.
LabelFunction = Callable[[np.ndarray], np.ndarray]

BISECTION_STEPS = 50
# Vertices closer than this fraction of a cell's width are merged.
SNAP_TOLERANCE = 2.0**-36
# At any aspect ratio, the cell counts along the axes stay within this factor of their geometric mean.
MAX_CELL_COUNT_RATIO = 4.0
# The corners of the unit cube, in VTK's order.
HEXAHEDRON_CORNERS = np.array(
    [[0, 0, 0], [1, 0, 0], [1, 1, 0], [0, 1, 0], [0, 0, 1], [1, 0, 1], [1, 1, 1], [0, 1, 1]]
)


def build_line_segments(
    section: Section, regions: Sequence[Domain], label_coordinates: LabelFunction, resolution: int
) -> np.ndarray:
    """Cover the bounding interval of a 1D section with segments on which the label is constant.

    Args:
        section: a section with one axis.
        regions: shapes whose bounds become nodes.
        label_coordinates: maps coordinates of shape (n, 1) to labels. Changes are located by bisection.
        resolution: the number of segments before subdivision.

    Returns:
        The endpoints, of shape (segment, 2, 1).
    """
    domain = section.domain
    (axis,) = section.axes
    lower, upper = domain.lower[axis], domain.upper[axis]
    leaves = collect_all_leaves([domain, *regions])
    leaf_bounds = [[leaf.shape.lower[axis], leaf.shape.upper[axis]] for leaf in leaves]
    nodes = np.append(np.linspace(lower, upper, resolution + 1), np.clip(leaf_bounds, lower, upper))
    min_spacing = 1e-10 * (upper - lower) + 64 * np.spacing(abs(nodes).max())
    nodes = find_unique(nodes, min_spacing)
    left = nodes[:-1] + min_spacing / 2
    right = nodes[1:] - min_spacing / 2
    left_labels = label_coordinates(left[:, None])
    changes = left_labels != label_coordinates(right[:, None])
    left, right, left_labels = left[changes], right[changes], left_labels[changes]
    for _ in range(BISECTION_STEPS if changes.any() else 0):
        midpoints = (left + right) / 2
        matches_left = label_coordinates(midpoints[:, None]) == left_labels
        left = np.where(matches_left, midpoints, left)
        right = np.where(matches_left, right, midpoints)
    nodes = np.union1d(nodes, left)
    return np.column_stack([nodes[:-1], nodes[1:]])[..., None]


def build_triangles(section: Section, regions: Sequence[Domain], resolution: int) -> np.ndarray:
    """Triangulate a grid on the bounding box of a 2D section, constrained by all boundaries.

    Args:
        section: a section with two axes.
        regions: shapes whose boundaries, like the domain's, no triangle crosses.
        resolution: the approximate number of grid cells along each axis.

    Returns:
        The corners in counterclockwise order, of shape (triangle, 3, 2).
    """
    import shapely

    domain = section.domain
    curves = compute_outlines(section, [domain])
    if not len(curves):
        raise section.build_empty_slice_error()
    curve_lowers, curve_uppers = curves.compute_bounds()
    outline_bounds = [curve_lowers.min(axis=0), curve_uppers.max(axis=0)]
    lower, upper = np.clip(outline_bounds, domain.lower[section.axes], domain.upper[section.axes])
    if (lower >= upper).any():
        raise section.build_empty_slice_error()
    cell_counts = _compute_cell_counts((upper - lower)[None], resolution)[0]
    grid_nodes = [np.linspace(*axis) for axis in zip(lower, upper, cell_counts + 1, strict=True)]
    chords = _approximate_by_chords(compute_outlines(section, [domain, *regions]), grid_nodes)
    # Shapely works in index coordinates, in which the grid cells are unit squares.
    boundaries = shapely.multilinestrings((chords - lower) / (upper - lower) * cell_counts)
    grid_lines = [[[i, 0], [i, cell_counts[1]]] for i in range(cell_counts[0] + 1)]
    grid_lines += [[[0, j], [cell_counts[0], j]] for j in range(cell_counts[1] + 1)]
    lines = [
        shapely.clip_by_rect(boundaries, -1, -1, *(cell_counts + 1)),
        shapely.multilinestrings(grid_lines),
    ]
    faces = shapely.polygonize([shapely.union_all(lines, grid_size=SNAP_TOLERANCE)])
    triangles = shapely.constrained_delaunay_triangles(faces)
    corners = shapely.get_coordinates(triangles).reshape(-1, 4, 2)[:, :3]
    clockwise = np.linalg.det(np.diff(corners, axis=1)) < 0
    corners[clockwise] = corners[clockwise, ::-1]
    return np.where(corners == cell_counts, upper, lower + corners / cell_counts * (upper - lower))


def _approximate_by_chords(curves: Curves, grid_nodes: list[np.ndarray]) -> np.ndarray:
    """Return chords of shape (n, 2, 2). Arcs are split at grid lines, so that vertices lie on the arcs."""
    segments = curves[curves.radii == 0]
    arcs = curves[curves.radii != 0]
    chords_per_arc = round(np.pi / 2 / MAX_TURNING_ANGLE)
    arc_indices, offsets = expand_ranges(np.full(len(arcs), chords_per_arc + 1))
    points = arcs[arc_indices].evaluate(offsets / chords_per_arc)[0]
    for axis, oriented_arcs in enumerate([arcs, swap_coordinates(arcs)]):
        nodes = grid_nodes[axis]
        lower, upper = (bound[:, 0] for bound in oriented_arcs.compute_bounds())
        # An arc may be tangent to a grid line at its endpoint, where the intersection is ill-conditioned.
        margin = SNAP_TOLERANCE * (nodes[1] - nodes[0])
        start, stop = np.searchsorted(nodes, [lower + margin, upper - margin])
        crossing_arcs, offsets = expand_ranges(np.maximum(stop - start, 0))
        x = nodes[start[crossing_arcs] + offsets]
        y = oriented_arcs[crossing_arcs].compute_heights(x)
        arc_indices = np.append(arc_indices, crossing_arcs)
        points = np.append(points, y + 1j * x if axis else x + 1j * y)
    order = np.lexsort([arcs[arc_indices].to_chord_frame(points).real, arc_indices])
    same_arc = np.diff(arc_indices[order]) == 0
    chords = np.column_stack([points[order[:-1]], points[order[1:]]])[same_arc]
    return as_points(np.vstack([chords, np.column_stack([segments.starts, segments.ends])]))


def build_hexahedra(shapes: Sequence[Domain], resolution: int) -> list[np.ndarray]:
    """Mesh 3D shapes by mapping tensor grids through their interior charts.

    Args:
        shapes: the shapes.
        resolution: the approximate number of cells along each axis of all shapes together.

    Returns:
        For each shape, the corners, of shape (hexahedron, 8, 3).
    """
    charts = [(index, chart) for index, shape in enumerate(shapes) for chart in shape.interior_charts()]
    side_lengths = [
        chart.lengths * chart.get_cell_spans() / chart.get_cell_spans().max(axis=0) for _, chart in charts
    ]
    all_cell_counts = _compute_cell_counts(np.vstack(side_lengths), resolution)
    chart_cell_counts = np.split(all_cell_counts, np.cumsum(list(map(len, side_lengths)))[:-1])
    hexahedra: list[list[np.ndarray]] = [[] for _ in shapes]
    for (index, chart), cell_counts in zip(charts, chart_cell_counts, strict=True):
        hexahedra[index].append(_build_chart_hexahedra(chart, cell_counts, shapes[index]))
    return list(map(np.concatenate, hexahedra))


def _build_chart_hexahedra(chart: Chart, cell_counts: np.ndarray, shape: Domain) -> np.ndarray:
    """Subdivide cell i of `chart` into `cell_counts[i]` positively oriented hexahedra along its axes."""
    chart_cells, offsets = expand_ranges(cell_counts.prod(axis=1))
    cell_counts = cell_counts[chart_cells]
    strides = cell_counts.cumprod(axis=1) // cell_counts
    grid_indices = offsets[:, None] // strides % cell_counts
    reference = (grid_indices[:, None] + HEXAHEDRON_CORNERS) / cell_counts[:, None]
    image = chart.map_cells(reference.reshape(-1, 3), np.repeat(chart_cells, len(HEXAHEDRON_CORNERS)))
    corners = image.points.reshape(-1, 8, 3)
    if chart.masked:
        corners_inside = contains_points(shape, corners.reshape(-1, 3)).reshape(-1, 8).all(axis=1)
        center_inside = chart.map_cells(reference.mean(axis=1), chart_cells).jacobian > 0
        corners = corners[corners_inside & center_inside]
    inverted = np.linalg.det((HEXAHEDRON_CORNERS - 0.5).T @ (corners - corners[:, :1])) < 0
    corners[inverted] = np.roll(corners[inverted], 4, axis=1)
    return corners


def _compute_cell_counts(side_lengths: np.ndarray, resolution: int) -> np.ndarray:
    """Return counts of shape (box, d) that divide boxes into about `resolution`ᵈ cells of similar size."""
    d = side_lengths.shape[1]
    longest = side_lengths.max(axis=0)
    scaled = side_lengths / longest * np.maximum(longest / longest.max(), MAX_CELL_COUNT_RATIO**-2)
    return np.maximum(1, np.round(resolution * scaled / scaled.prod(axis=1).sum() ** (1 / d))).astype(int)
