"""Plots of a solution, of fields derived from it, and of its error."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import numpy as np

from fnm_jax.display import sampling
from fnm_jax.display.canvas import PLAIN_TEXT
from fnm_jax.display.cells import SectionMesh
from fnm_jax.display.components import has_components, is_complex
from fnm_jax.display.outlines import discretize_boundary
from fnm_jax.display.protocols import is_solution
from fnm_jax.display.sampling import ScalarField
from fnm_jax.domains.samples import Samples
from fnm_jax.inputs import arguments
from fnm_jax.networks.labels import count_components
from fnm_jax.plots import drawing
from fnm_jax.runtime.compiled import get_machine_epsilon
from fnm_jax.solution.exact import evaluate_exact_jets

if TYPE_CHECKING:
    from fnm_jax.solution.solution import Solution

# The number of contour levels strictly between the color limits.
CONTOUR_LEVEL_COUNT = 20
# A peak is singular if this many vertices at least double the range of the values.
PEAK_VERTEX_COUNT = 8
# The fraction of the vertices that is clipped from the color range at a singular peak.
CLIPPED_FRACTION = 0.004
# An automatic `deformation` moves a point by at most this fraction of half the domain's diagonal.
DEFORMATION_FRACTION = 0.15
# Matplotlib's `extend` option, by whether there are values (below, above) the color limits.
COLORBAR_EXTENSIONS = {
    (False, False): "neither",
    (True, False): "min",
    (False, True): "max",
    (True, True): "both",
}


def solution(
    u: Solution,
    ax: Any = None,
    *,
    field: Any = "u",
    label: str | None = None,
    axes: Any = None,
    at: Any = None,
    resolution: int | None = None,
    limits: Any = None,
    cmap: Any = None,
    deformation: float | bool = False,
) -> Any:
    """Plot a field of `u` as a curve over one axis, or as filled contours over two.

    Args:
        u: the solution.
        ax: matplotlib axes, or None for a new figure.
        field: "u", "gradient" for |∇u|, a plate's "Mxx", "Myy" or "Mxy", or a function of (x, u, du, ...).
            For a vector, "u" is |u|, and an index selects a component. `Elasticity` adds "von_mises" and the
            stresses "Sxx", "Sxy" and so on. A complex u has "real", "imag" and "magnitude".
        label: the label of the colorbar or of the vertical axis.
        axes: the one or two axes of a slice. `Samples` are projected on them instead.
        at: a point of shape (d,) on the slice.
        resolution: the approximate number of cells along each axis.
        limits: the range (low, high) of the colors or of the vertical axis.
        cmap: a matplotlib colormap or its name.
        deformation: for a displacement, a factor by which it moves the plotted points. True chooses one.

    Returns:
        The axes.
    """
    scalar_field = sampling.build_field(sampling.validate_solution(u), field)
    if label is not None:
        scalar_field = scalar_field._replace(
            label=arguments.validate_instance("label", label, str, "a string")
        )
    return _plot_field(
        u, scalar_field, ax, axes, at, resolution, limits, cmap, symmetric=False, deformation=deformation
    )


def error(
    u: Solution,
    exact: Any,
    ax: Any = None,
    *,
    axes: Any = None,
    at: Any = None,
    resolution: int | None = None,
    limits: Any = None,
    cmap: Any = None,
) -> Any:
    """Plot u − exact, by default with a color range that is symmetric about zero, or its magnitude.

    Args:
        u: the solution.
        exact: a number, a function of x, or another solution.
        ax, axes, at, resolution, limits, cmap: as in `solution`.

    Returns:
        The axes.
    """
    is_scalar = not has_components(sampling.validate_solution(u))
    if is_solution(exact) and exact.domain.dimension != u.domain.dimension:
        raise ValueError(
            f"`exact` must have the dimension of `u`, {u.domain.dimension}, not {exact.domain.dimension}."
        )

    def evaluate_chunk(points: np.ndarray) -> np.ndarray:
        errors = u.jets(points.T, 0) - evaluate_exact_jets(exact, points.T, 0, u.network.subdomains)
        return errors[0] if is_scalar else np.linalg.norm(errors[:, 0], axis=0)

    label = "u − exact" if is_scalar else "|u − exact|"
    difference = ScalarField(label, 0, functools.partial(sampling.evaluate_in_chunks, evaluate_chunk))
    return _plot_field(u, difference, ax, axes, at, resolution, limits, cmap, symmetric=is_scalar)


def _plot_field(
    u: Solution,
    field: ScalarField,
    ax: Any,
    axes: Any,
    at: Any,
    resolution: Any,
    limits: Any,
    cmap: Any,
    symmetric: bool,
    deformation: float | bool = False,
) -> Any:
    """Sample and plot `field`. All validation precedes the creation of a figure."""
    if limits is not None:
        limits = arguments.validate_vector("limits", limits)
        if len(limits) != 2 or np.diff(limits) <= 0:
            raise ValueError(f"`limits` must be a pair (low, high) with low < high, not {limits.tolist()}.")
    cmap = drawing.validate_colormap(cmap) or ("RdBu_r" if symmetric else None)
    section = sampling.select_section(u, axes, at)
    if isinstance(section.domain, Samples):
        mesh = None
        points = drawing.subsample_points(section.domain)
        coordinates = points[:, section.axes]
    else:
        mesh = sampling.build_solution_mesh(u, section, resolution, field.derivative_order)
        points = section.embed_coordinates(mesh.perturb_vertices())
        coordinates = mesh.vertices
    values = field.evaluate(points)
    if not np.isfinite(values).any():
        raise ValueError(f"`u` is NaN or infinite at all {len(values)} points of the plot.")
    if deformation is not False:
        coordinates = coordinates + _compute_displacements(u, points, section.axes, deformation)
    ax = drawing.configure_axes(ax, section, coordinates)
    if len(section.axes) == 1:
        _draw_curve(ax, coordinates[:, 0], mesh, values, limits)
        ax.set_ylabel(field.label, **PLAIN_TEXT)
        return ax
    if limits is None:
        limits = _compute_limits(values, symmetric)
    colorbar = _draw_color_plot(ax, coordinates, mesh, values, limits, cmap)
    if mesh is not None:
        drawing.draw_outline(ax, discretize_boundary(section))
    colorbar.set_label(field.label, **PLAIN_TEXT)
    return ax


def _compute_displacements(u: Solution, points: np.ndarray, axes: Any, deformation: Any) -> np.ndarray:
    """Return the scaled components of `u` along the two plotted `axes`, of shape (points, 2)."""
    factor = None if deformation is True else arguments.validate_number("deformation", deformation)
    if is_complex(u) or count_components(u.network.subdomains) != u.domain.dimension or len(axes) != 2:
        raise ValueError("`deformation` needs a plot over two axes of a vector with one component per axis.")
    displacements = sampling.evaluate_jets(u, points, 0)[:, 0, axes]
    if factor is None:
        factor = DEFORMATION_FRACTION * u.domain.half_diagonal / (abs(displacements).max() or 1)
    return factor * displacements


def _draw_curve(ax: Any, x: np.ndarray, mesh: SectionMesh | None, values: np.ndarray, limits: Any) -> None:
    """Draw `values` against `x`, as a polyline on `mesh` or as a scatter plot if `mesh` is None."""
    if mesh is None:
        ax.scatter(x, values, **drawing.get_scatter_style(len(x)))
    else:
        drawing.draw_polyline(ax, np.column_stack([x, values])[mesh.cells])
    if limits is not None:
        ax.set_ylim(limits)
    elif _is_constant(values[np.isfinite(values)]):
        # A fixed range would hide other curves on the same axes.
        ax.update_datalim([(x[0], limit) for limit in _compute_limits(values, symmetric=False)])
        ax.autoscale_view()


def _draw_color_plot(
    ax: Any, coordinates: np.ndarray, mesh: SectionMesh | None, values: Any, limits: Any, cmap: Any
) -> Any:
    """Draw filled contours on `mesh`, or a scatter plot if `mesh` is None, and return the colorbar."""
    from matplotlib.ticker import MaxNLocator

    low, high = limits
    # A small overshoot, as near a homogeneous Dirichlet boundary, does not extend the colorbar.
    tolerance = (high - low) / 1000
    exceeds_limits = bool(np.nanmin(values) < low - tolerance), bool(np.nanmax(values) > high + tolerance)
    # NaN marks a singular point, which gets the limit farther from the mean.
    singular_value = high if np.nanmean(values) < (low + high) / 2 else low
    values = np.where(np.isnan(values), singular_value, values)
    # Without an extension, matplotlib leaves values outside the levels unfilled, so clip them to the inside.
    lower_margin, upper_margin = np.where(exceeds_limits, tolerance, -tolerance / 1000)
    values = np.clip(values, low - lower_margin, high + upper_margin)
    extend = COLORBAR_EXTENSIONS[exceeds_limits]
    location = "bottom" if drawing.is_wide(ax) else "right"
    if mesh is None:
        style = drawing.get_scatter_style(len(values))
        markers = ax.scatter(*coordinates.T, c=values, vmin=low, vmax=high, cmap=cmap, **style)
        return ax.figure.colorbar(markers, ax=ax, location=location, extend=extend)
    levels = np.linspace(low, high, CONTOUR_LEVEL_COUNT + 2)
    contours = ax.tricontourf(*coordinates.T, mesh.cells, values, levels=levels, cmap=cmap, extend=extend)
    ticks = np.asarray(MaxNLocator(6, steps=[1, 2, 5, 10]).tick_values(low, high))
    ticks = ticks[(low - tolerance <= ticks) & (ticks <= high + tolerance)]
    aspect = 40 if location == "bottom" else 20
    colorbar = ax.figure.colorbar(contours, ax=ax, location=location, ticks=ticks, aspect=aspect)
    colorbar.formatter.set_powerlimits((-3, 4))
    return colorbar


def _is_constant(values: np.ndarray) -> bool:
    """Return whether `values` are equal up to rounding error."""
    return bool(np.ptp(values) <= get_machine_epsilon() ** 0.8 * abs(values).max())


def _compute_limits(values: np.ndarray, symmetric: bool) -> tuple[float, float]:
    """Compute default limits that exclude singular peaks and do not magnify a constant's rounding error."""
    values = np.sort(values[np.isfinite(values)])
    low, high = values[[0, -1]]
    trimmed = values[PEAK_VERTEX_COUNT:-PEAK_VERTEX_COUNT]
    if len(values) * CLIPPED_FRACTION > PEAK_VERTEX_COUNT and not _is_constant(trimmed):
        quantiles = np.quantile(values, [CLIPPED_FRACTION, 1 - CLIPPED_FRACTION])
        if trimmed[0] - low > np.ptp(trimmed):
            low = quantiles[0]
        if high - trimmed[-1] > np.ptp(trimmed):
            high = quantiles[1]
    if symmetric:
        high = max(-low, high)
        low = -high
    if _is_constant(np.array([low, high])):
        margin = abs(high) / 20 or 1.0
        return low - margin, high + margin
    # A limit that differs from zero only by the solution's error is set to zero, so that it gets a tick.
    tolerance = (high - low) / 1000
    return low if abs(low) > tolerance else 0.0, high if abs(high) > tolerance else 0.0
