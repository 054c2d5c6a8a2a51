"""The plot of the hyperplanes and centers of a network's neurons."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from fnm_jax.dictionaries.components import get_mode_count
from fnm_jax.dictionaries.elements import CustomElements, RidgeElements
from fnm_jax.dictionaries.line_sources import LineSourcePotentials
from fnm_jax.dictionaries.splines import SplineElements
from fnm_jax.dictionaries.subdomain import SubdomainElements
from fnm_jax.display import canvas, sampling
from fnm_jax.display.cells import SectionMesh
from fnm_jax.display.formatting import get_family_label
from fnm_jax.display.outlines import discretize_boundary
from fnm_jax.display.sections import Section, build_section
from fnm_jax.domains.samples import Samples
from fnm_jax.linalg.trains.networks import extract_function
from fnm_jax.networks.network import Network, split_by_family
from fnm_jax.plots import drawing
from fnm_jax.plots.products import draw_factors

if TYPE_CHECKING:
    from fnm_jax.solution.solution import Solution

# Neurons are drawn up to this fraction of the section's width outside its bounding box.
WINDOW_MARGIN_FRACTION = 0.3
# The resolution of the mesh that clips hyperplanes to their subdomains.
MESH_RESOLUTION = 16


def neurons(u: Solution, ax: Any = None, *, axes: Any = None, at: Any = None) -> Any:
    """Plot the hyperplanes ω·x + b = 0 of ridge neurons, and the centers of other neurons.

    Hyperplanes are intersected with a slice, and centers are projected on it. Over one axis, the ordinate
    is the coefficient. The elements of a `Dictionary` have no center, so their first parameters are plotted.
    Products are plotted as their leading factors along `axes`.

    Args:
        u: the solution.
        ax: matplotlib axes, or None for a new figure.
        axes: the one or two axes of a slice.
        at: a point of shape (d,) on the slice.

    Returns:
        The axes.
    """
    section = build_section(sampling.validate_solution(u).domain, axes, at)
    products = extract_function(u.network)
    if products is not None:
        return draw_factors(canvas.get_or_create_axes(ax), products, section.axes)
    subnetworks = [subnetwork for subnetwork in split_by_family(u.network) if len(subnetwork.coefficients)]
    if len(subnetworks) == 1 and isinstance(subnetworks[0].elements, CustomElements):
        return _plot_parameters(canvas.get_or_create_axes(ax), subnetworks[0])
    if isinstance(section.domain, Samples):
        mesh = None
        coordinates = drawing.subsample_points(section.domain)[:, section.axes]
        section = section._replace(at=section.domain.weights @ section.domain.points)
    else:
        mesh = sampling.build_solution_mesh(u, section, MESH_RESOLUTION, 0)
        coordinates = mesh.vertices
    ax = drawing.configure_axes(ax, section, coordinates)
    margin = WINDOW_MARGIN_FRACTION * np.ptp(coordinates, axis=0)
    window = np.array([coordinates.min(axis=0) - margin, coordinates.max(axis=0) + margin])
    if len(section.axes) == 1:
        if mesh is not None:
            for lower, upper in _find_connected_intervals(mesh):
                ax.axvspan(lower, upper, color=drawing.DOMAIN_FILL_COLOR, linewidth=0, zorder=0)
        ax.set_ylabel("coefficient")
    elif mesh is None:
        ax.scatter(*coordinates.T, color="0.8", **drawing.get_scatter_style(len(coordinates)))
    else:
        drawing.draw_outline(ax, discretize_boundary(section))
    legend_entries = []
    for index, subnetwork in enumerate(subnetworks):
        artist, visible_count = _draw_family(ax, subnetwork, section, mesh, window, f"C{index}")
        label = f"{get_family_label(subnetwork.elements)}: {visible_count}"
        if visible_count < len(subnetwork.coefficients):
            label += f" of {len(subnetwork.coefficients)}"
        legend_entries.append((artist, label))
    drawing.draw_legend(ax, legend_entries, below=True)
    return ax


def _find_connected_intervals(mesh: SectionMesh) -> np.ndarray:
    """Return the endpoints of the connected components of a 1D mesh, of shape (n, 2)."""
    return mesh.vertices[np.bincount(mesh.cells.ravel()) == 1].reshape(-1, 2)


def _draw_family(
    ax: Any, subnetwork: Network, section: Section, mesh: SectionMesh | None, window: np.ndarray, color: str
) -> tuple[Any, int]:
    """Draw the neurons of one family inside `window`, whose two rows are its lower and upper corners.

    Returns:
        The artist for the legend, and the number of visible neurons.
    """
    elements: Any = subnetwork.elements
    parameters = np.asarray(subnetwork.parameters, float)
    subdomain_indices = np.zeros(len(parameters))
    if isinstance(elements, SubdomainElements):
        subdomain_indices = parameters[:, -1] // get_mode_count(elements)
        elements = elements.base_elements
        parameters = parameters[:, :-1]
    if isinstance(elements, CustomElements | SplineElements):
        return None, 0
    d = section.domain.dimension
    axes = section.axes
    center = np.asarray(elements.center, float)
    if isinstance(elements, RidgeElements):
        normals = parameters[:, :-1] / np.asarray(elements.scale, float)
        window_center = window.mean(axis=0)
        phases = normals @ (section.embed_coordinates(window_center[None])[0] - center) + parameters[:, -1]
        normals = normals[:, axes]
        # Project the window's center on each hyperplane. One that is parallel to the slice gives NaN.
        with np.errstate(all="ignore"):
            positions = window_center - normals * (phases / (normals**2).sum(axis=1))[:, None]
        if len(axes) == 2:
            return _draw_hyperplanes(ax, positions, normals, subdomain_indices, mesh, window, color)
    else:
        points_per_neuron = 2 if isinstance(elements, LineSourcePotentials) else 1
        scaled_points = parameters[:, : points_per_neuron * d].reshape(-1, points_per_neuron, d)
        endpoints = (center + float(elements.radius) * scaled_points)[..., axes]
        positions = endpoints.mean(axis=1)
    visible = ((window[0] <= positions) & (positions <= window[1])).all(axis=1)
    if isinstance(elements, LineSourcePotentials) and len(axes) == 2 and visible.any():
        _draw_segments(ax, endpoints[visible], color=color, linewidth=0.5)
    ordinates = positions[:, 1] if len(axes) == 2 else np.asarray(subnetwork.coefficients)
    (markers,) = ax.plot(positions[visible, 0], ordinates[visible], ".", markersize=4, color=color)
    return markers, int(visible.sum())


def _draw_hyperplanes(
    ax: Any,
    points: Any,
    normals: Any,
    subdomain_indices: Any,
    mesh: SectionMesh | None,
    window: np.ndarray,
    color: str,
) -> tuple[Any, int]:
    """Draw the lines through `points` with `normals`, both of shape (n, 2), clipped to their subdomains.

    Returns:
        The artist for the legend, and the number of visible lines.
    """
    from matplotlib.lines import Line2D

    style = {"color": color, "linewidth": 0.7, "alpha": np.clip(8 / len(points) ** 0.5, 0.2, 1)}
    visible_count = 0
    for subdomain in np.unique(subdomain_indices if mesh is None else mesh.labels):
        if mesh is None:
            corners = np.stack(np.meshgrid(*window.T), axis=-1)
        else:
            corners = mesh.vertices[mesh.cells[mesh.labels == subdomain]]
        (indices,) = np.nonzero((subdomain_indices == subdomain) & np.isfinite(points).all(axis=1))
        vertices = np.unique(corners.reshape(-1, 2), axis=0)
        signed_offsets = normals[indices] @ vertices.T - np.vecdot(normals[indices], points[indices])[:, None]
        indices = indices[(signed_offsets.min(axis=1) < 0) & (signed_offsets.max(axis=1) > 0)]
        tangents = normals[indices, ::-1] * [1, -1] / np.linalg.norm(normals[indices], axis=1, keepdims=True)
        tangents *= np.linalg.norm(window[1] - window[0])
        endpoints = np.stack([points[indices] - tangents, points[indices] + tangents], axis=1)
        lines = _draw_segments(ax, endpoints, **style)
        if mesh is not None:
            lines.set_clip_path(drawing.fill_triangles(ax, corners, "none"))
        visible_count += len(indices)
    return Line2D([], [], color=color, linewidth=1), visible_count


def _draw_segments(ax: Any, endpoints: np.ndarray, **style: Any) -> Any:
    """Draw segments of shape (n, 2, 2) as a `LineCollection`, without changing the axis limits."""
    from matplotlib.collections import LineCollection

    return ax.add_collection(LineCollection(list(endpoints), in_layout=False, **style), autolim=False)


def _plot_parameters(ax: Any, network: Network) -> Any:
    """Plot the coefficients of `network` against its first one or two parameters, and return `ax`."""
    parameters = np.asarray(network.parameters)
    coefficients = np.asarray(network.coefficients)
    if parameters.shape[1] == 1:
        ax.plot(parameters[:, 0], coefficients, ".")
    else:
        limit = abs(coefficients).max() or 1.0
        style = {"cmap": "RdBu_r", "vmin": -limit, "vmax": limit, "edgecolors": "0.3", "linewidths": 0.5}
        markers = ax.scatter(*parameters.T[:2], c=coefficients, **style)
        ax.figure.colorbar(markers, ax=ax, label="coefficient")
    ax.set(xlabel="θ₀", ylabel="coefficient" if parameters.shape[1] == 1 else "θ₁")
    return ax
