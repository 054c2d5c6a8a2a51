"""The plot of a problem: its domain, named parts, boundary conditions, materials and point loads."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fnm_jax.display.canvas import PLAIN_TEXT
from fnm_jax.display.cells import build_section_mesh
from fnm_jax.display.formatting import (
    MAX_PRINTED_ARRAY_SIZE,
    collect_coefficients,
    format_condition,
    format_list,
    format_value,
    quote_name,
)
from fnm_jax.display.outlines import BoundarySegments, discretize_boundary
from fnm_jax.display.protocols import is_plate, is_problem
from fnm_jax.display.sections import Section, build_section, contains_points
from fnm_jax.domains.domain import Domain
from fnm_jax.domains.mesh import Mesh
from fnm_jax.domains.meshes.simplices import compute_outward_normals
from fnm_jax.domains.names import format_face_name, group_by_name
from fnm_jax.domains.samples import Samples
from fnm_jax.domains.shape import Shape
from fnm_jax.domains.slit_mesh import SlitMesh
from fnm_jax.inputs import arguments, data
from fnm_jax.plots import drawing
from fnm_jax.plots.grid_data import draw_grid_data
from fnm_jax.problems.piecewise import Piecewise

if TYPE_CHECKING:
    from fnm_jax.problems.problem import Problem

# Pairs of a matplotlib artist, or None, and a label.
LegendEntries = list[tuple[Any, str]]
# Maps the index and label of each condition to the mask of the boundary segments where it applies.
ConditionMasks = dict[tuple[int, str], np.ndarray]

# The resolution of the mesh on which materials are filled.
MESH_RESOLUTION = 8
# With more boundary parts or point loads than this, none of them is annotated.
MAX_ANNOTATIONS = 24
# A point load lies on a slice if its distance is at most this fraction of the domain's half width.
SLICE_TOLERANCE = 1e-7
# Consecutive boundary segments meet at a corner if the cosine between their normals is below this.
MIN_SMOOTH_COSINE = 0.9
MATERIAL_COLORS = ["#fbe3c1", "#cfe3f3", "#d5ecce", "#e6dcef", "#f8d3d3", "#fbf8c4", "#e5d8bd", "#c9ece6"]
# Matplotlib's default cycle without gray, which marks segments that have no condition.
BOUNDARY_COLORS = ["C3", "C0", "C2", "C1", "C4", "C9", "C5", "C6", "C8"]


class _BoundaryGroup(NamedTuple):
    """The boundary segments that share a legend entry."""

    label: str
    segment_indices: np.ndarray
    is_highlighted: bool  # whether they have a condition or, in the plot of a domain, a name


def problem(problem: Problem | Domain, ax: Any = None, *, axes: Any = None, at: Any = None) -> Any:
    """Plot a problem or a domain, without solving.

    Args:
        problem: a problem or a domain.
        ax: matplotlib axes, or None for a new figure.
        axes: the two axes of a slice.
        at: a point of shape (d,) on the slice.

    Returns:
        The axes.
    """
    if is_problem(problem):
        return _plot_section(ax, build_section(problem.domain, axes, at), problem)
    domain: Domain = arguments.validate_instance("problem", problem, Domain, "a problem or a domain")
    return _plot_section(ax, build_section(domain, axes, at), None)


def _plot_section(ax: Any, section: Section, problem: Problem | None) -> Any:
    """Plot `problem` on `section`, or only the domain if `problem` is None."""
    domain = section.domain
    if len(section.axes) == 1 < domain.dimension:
        raise ValueError(f"`axes` must be two axes in the plot of a problem, not {section.axes}.")
    if isinstance(domain, Samples):
        # Any sample can have a condition, so each is treated as the midpoint of an unnamed segment.
        points = drawing.subsample_points(domain)
        names = np.full(len(points), frozenset())
        boundary = BoundarySegments(points[:0], points[:, section.axes], points[:0], names)
    else:
        boundary = discretize_boundary(section) if domain.dimension > 1 else _build_1d_boundary(domain)
        points = section.embed_coordinates(boundary.midpoints)
    condition_masks = _locate_conditions(problem, points, boundary.names) if problem else {}
    if problem and isinstance(domain, SlitMesh):
        slits = _discretize_slits(section, domain)
        slit_masks = _locate_conditions(problem, None, slits.names)
        condition_masks = {key: np.append(mask, slit_masks[key]) for key, mask in condition_masks.items()}
        boundary = BoundarySegments(*map(np.concatenate, zip(boundary, slits, strict=True)))
    coordinates = np.vstack([boundary.midpoints, *(boundary.endpoints if isinstance(domain, Shape) else ())])
    ax = drawing.configure_axes(ax, section, coordinates)
    material_entries = [] if isinstance(domain, Samples) else _draw_materials(ax, section, problem)
    if problem is not None and not isinstance(domain, Samples):
        draw_grid_data(ax, section, problem)
    entries = _draw_boundary(ax, section, boundary, _group_segments(problem, condition_masks, boundary))
    note = "not in this slice" if len(section.fixed_axes) and isinstance(domain, Shape) else "not seen"
    entries += [(None, f"{label}: {note}") for (_, label), mask in condition_masks.items() if not mask.any()]
    if problem is not None:
        _annotate_part_names(ax, boundary)
        entries += _draw_point_loads(ax, section, problem)
    if domain.dimension == 1:
        ax.set(yticks=[], ylim=(-1, 1), box_aspect=0.25)
    drawing.draw_legend(ax, entries + material_entries, below=domain.dimension == 1)
    return ax


def _build_1d_boundary(domain: Domain) -> BoundarySegments:
    """Represent the boundary points of a 1D domain as segments of zero length."""
    assert isinstance(domain, Shape)
    images = [chart.map_uniform(np.zeros((1, 0))) for chart in domain.boundary_charts()]
    points, normals = (np.vstack([image[field] for image in images]) for field in (0, 2))
    endpoints = np.stack([points, points], axis=1)
    return BoundarySegments(endpoints, points, normals, np.array(domain.chart_names, object))


def _discretize_slits(section: Section, domain: SlitMesh) -> BoundarySegments:
    """Return one segment for each facet of a slit that lies in `section` or crosses it."""
    corners, names = domain.points[domain.slit_facets], domain.slit_facet_names
    if domain.dimension == 3:
        origin = section.embed_coordinates(np.zeros((1, 2)))
        heights = (corners - origin[None])[..., section.fixed_axes[0]]
        next_corners, next_heights = np.roll(corners, 1, axis=1), np.roll(heights, 1, axis=1)
        is_crossing = (heights > 0) != (next_heights > 0)
        fractions = heights[is_crossing] / (heights - next_heights)[is_crossing]
        crossings = corners[is_crossing] + fractions[:, None] * (next_corners - corners)[is_crossing]
        corners, names = crossings.reshape(-1, 2, 3), names[is_crossing.any(axis=1)]
    endpoints = corners[..., section.axes]
    has_length = np.diff(endpoints, axis=1).any(axis=(1, 2))
    endpoints = endpoints[has_length]
    return BoundarySegments(
        endpoints, endpoints.mean(axis=1), compute_outward_normals(endpoints), names[has_length]
    )


def _locate_conditions(
    problem: Problem, points: np.ndarray | None, point_names: np.ndarray
) -> ConditionMasks:
    """Find where each condition applies, among boundary `points` (n, d) with the name sets `point_names`.

    `points` is None on a slit, which only names select.
    """

    def select_by_name(selected_names: Any) -> np.ndarray:
        return np.array([not names.isdisjoint(selected_names) for names in point_names], bool)

    labeled_masks = [
        (f"Periodic({axis})", select_by_name([format_face_name(axis, 0), format_face_name(axis, 1)]))
        for axis in problem.periodic_axes
    ]
    periodic = np.any([mask for _, mask in labeled_masks], axis=0)
    for condition in *problem.boundary, *problem.boundary_energies:
        condition.get_named_charts(problem.domain)  # This raises for an unknown name.
        if points is None:
            mask = select_by_name(condition.part_names)
        elif callable(condition.where):
            mask = data.sample("where", condition.where, points) != 0
        elif condition.where is None:
            mask = np.ones(len(points), bool)
        else:
            mask = select_by_name(condition.where)
        labeled_masks.append((format_condition(condition), mask & ~periodic))
    return {(index, label): mask for index, (label, mask) in enumerate(labeled_masks)}


def _group_segments(
    problem: Problem | None, condition_masks: ConditionMasks, boundary: BoundarySegments
) -> list[_BoundaryGroup]:
    """Group the boundary segments by their conditions, or by their names if `problem` is None."""
    if problem is None:
        return [
            _BoundaryGroup(_format_names(names), indices, bool(names))
            for names, indices in group_by_name(boundary.names).items()
        ]
    if isinstance(problem.domain, Samples):
        default_label = "samples"
    elif is_plate(problem):
        default_label = "free"
    else:
        default_label = "natural" if problem.half_order else ""
    segment_conditions = [
        frozenset(key for key, mask in condition_masks.items() if mask[index])
        for index in range(len(boundary.names))
    ]
    indices_by_conditions = group_by_name(segment_conditions)
    groups = []
    for keys in sorted(indices_by_conditions, key=lambda keys: (not keys, sorted(keys))):
        label = " + ".join(key[1] for key in sorted(keys)) or default_label
        groups.append(_BoundaryGroup(label, indices_by_conditions[keys], bool(keys)))
    return groups


def _draw_boundary(
    ax: Any, section: Section, boundary: BoundarySegments, groups: list[_BoundaryGroup]
) -> LegendEntries:
    """Draw each group of boundary segments in its color."""
    entries = []
    for index, (label, segment_indices, is_highlighted) in enumerate(groups):
        color = BOUNDARY_COLORS[index % len(BOUNDARY_COLORS)] if is_highlighted else "0.45"
        style = {"color": color, "zorder": 2 + is_highlighted}
        midpoints = _pad_to_2d(boundary.midpoints[segment_indices])
        if isinstance(section.domain, Samples):
            artist = ax.scatter(*midpoints.T, **style, **drawing.get_scatter_style(len(boundary.midpoints)))
        elif len(section.axes) == 1:
            (artist,) = ax.plot(*midpoints.T, "s", markersize=8, **style)
        else:
            endpoints = boundary.endpoints[segment_indices]
            width = 3 if is_highlighted else 1
            artist = drawing.draw_polyline(ax, endpoints, linewidth=width, solid_capstyle="round", **style)
        if label:
            entries.append((artist, label))
    return entries


def _draw_materials(ax: Any, section: Section, problem: Problem | None) -> LegendEntries:
    """Fill the regions of the `Piecewise` coefficients of `problem`, or those of a `Mesh` if it is None."""
    from matplotlib.patches import Patch

    domain = section.domain
    coefficients = collect_coefficients(problem) if problem else []
    piecewise_data = [(name, value) for name, value in coefficients if isinstance(value, Piecewise)]
    mesh_regions = {}
    if isinstance(domain, Mesh) and problem is None:
        mesh_regions = {name: domain.region(name) for name in domain.regions}
    # A material is a distinct tuple of descriptions, with one for each coefficient or mesh region.
    material_indices: dict[tuple[str, ...], int] = {}

    def label_points(points: np.ndarray) -> np.ndarray:
        columns = []
        for name, piecewise in piecewise_data:
            descriptions = [
                _format_piecewise_value(name, piecewise, index) for index in range(len(piecewise.values))
            ]
            columns.append(np.array(descriptions)[piecewise.compute_value_indices(name, points)])
        for name, region in mesh_regions.items():
            columns.append(np.where(contains_points(region, points), quote_name(name), ""))
        materials = zip(*columns, strict=True)
        return np.array(
            [material_indices.setdefault(material, len(material_indices)) for material in materials]
        )

    regions = [
        *mesh_regions.values(),
        *(region for _, piecewise in piecewise_data for region in piecewise.regions),
    ]
    if any(region.dimension != domain.dimension for region in regions):
        label_points(domain.center[None])  # This raises an error that names the coefficient.
    mesh = build_section_mesh(section, MESH_RESOLUTION, regions, label_points if regions else None)
    labels = [format_list(filter(None, material)) for material in material_indices] or [""]
    entries: LegendEntries = []
    for color_index, material_index in enumerate(
        sorted(np.unique(mesh.labels), key=lambda index: labels[index])
    ):
        label = labels[material_index]
        color = MATERIAL_COLORS[color_index % len(MATERIAL_COLORS)] if label else drawing.DOMAIN_FILL_COLOR
        corners = mesh.vertices[mesh.cells[mesh.labels == material_index]]
        if len(section.axes) == 1:
            drawing.draw_polyline(ax, _pad_to_2d(corners), color=color, linewidth=16, zorder=0)
        else:
            drawing.fill_triangles(ax, corners, color)
        if label:
            entries.append((Patch(facecolor=color, edgecolor="0.6"), label))
    return entries


def _format_piecewise_value(name: str, piecewise: Piecewise, index: int) -> str:
    """Format one value, with `index` for functions and large arrays, whose descriptions may coincide."""
    value = piecewise.values[index]
    text = f"{name} = {format_value(value)}"
    if callable(value) or np.size(value) > MAX_PRINTED_ARRAY_SIZE:
        return f"{text} (region {index})"
    return text


def _annotate_part_names(ax: Any, boundary: BoundarySegments) -> None:
    """Annotate each named part at the middle of its longest smooth curve, or in 1D at each of its points."""
    annotated_indices = []
    for names, indices in group_by_name(boundary.names).items():
        if not names:
            continue
        endpoints = boundary.endpoints[indices]
        if endpoints.shape[2] == 1:
            annotated_indices.extend(indices)
            continue
        normals = boundary.normals[indices]
        gaps = (endpoints[1:, 0] != endpoints[:-1, 1]).any(axis=1)
        corners = np.vecdot(normals[1:], normals[:-1]) < MIN_SMOOTH_COSINE
        longest_curve = max(np.split(indices, np.flatnonzero(gaps | corners) + 1), key=len)
        annotated_indices.append(longest_curve[len(longest_curve) // 2])
    if len(annotated_indices) > MAX_ANNOTATIONS:
        return
    style = {"textcoords": "offset points", "fontsize": "small", "color": "0.2", "in_layout": False}
    for index in annotated_indices:
        position = _pad_to_2d(boundary.midpoints[index])
        inward_normal = -_pad_to_2d(boundary.normals[index])
        x_sign, y_sign = np.round(inward_normal).astype(int)
        alignment = {"ha": ["center", "left", "right"][x_sign], "va": ["center", "bottom", "top"][y_sign]}
        text = _format_names(boundary.names[index])
        ax.annotate(text, position, 6 * inward_normal, **alignment, **style, **PLAIN_TEXT)


def _draw_point_loads(ax: Any, section: Section, problem: Problem) -> LegendEntries:
    """Mark the point loads, with hollow markers for those off the slice, and annotate their strengths."""
    entries = []
    positions = np.array([load.position for load in problem.point_loads]).reshape(-1, len(section.at))
    is_close = abs(positions - section.at) <= SLICE_TOLERANCE * section.domain.half_widths
    on_slice = is_close[:, section.fixed_axes].all(axis=1)
    for mask, fill, label in (
        (on_slice, "full", "point load"),
        (~on_slice, "none", "point load off this slice"),
    ):
        if mask.any():
            coordinates = _pad_to_2d(positions[mask][:, section.axes])
            (markers,) = ax.plot(*coordinates.T, "kv", fillstyle=fill, zorder=4)
            entries.append((markers, label))
    if len(positions) <= MAX_ANNOTATIONS:
        style = {"textcoords": "offset points", "ha": "center", "fontsize": "small"}
        for load in problem.point_loads:
            ax.annotate(format_value(load.strength), _pad_to_2d(load.position[section.axes]), (0, 9), **style)
    return entries


def _format_names(names: Sequence[str] | frozenset[str]) -> str:
    """Format part names, omitting implied ones: "duct.x0-" implies "duct" and "x0-"."""
    implied = {component for name in names for component in name.rpartition(".")[::2] if "." in name}
    return format_list(quote_name(name) for name in sorted(set(names) - implied))


def _pad_to_2d(coordinates: np.ndarray) -> np.ndarray:
    """Pad the last axis with zeros to length 2, so that a 1D domain is drawn at y = 0."""
    return np.pad(coordinates, [(0, 0)] * (coordinates.ndim - 1) + [(0, 2 - coordinates.shape[-1])])
