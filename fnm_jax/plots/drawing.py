"""Drawing primitives that the plots share: axis setup, polylines, filled regions and legends."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fnm_jax.display import canvas
from fnm_jax.display.formatting import MAX_LIST_ITEMS
from fnm_jax.display.outlines import BoundarySegments
from fnm_jax.display.sections import Section
from fnm_jax.domains.samples import Samples

# Above these aspect ratios the axes are scaled independently, and the title says "not to scale".
MAX_ASPECT_RATIO = 100.0
MAX_SAMPLES_ASPECT_RATIO = 10.0
# Above this ratio of width to height, legends and colorbars go below the axes.
WIDE_ASPECT_RATIO = 2.5
MAX_SCATTER_POINTS = 20_000
# The number of a slice's fixed coordinates that the title lists.
MAX_TITLE_COORDINATES = 3
MAX_LEGEND_ENTRIES = 2 * MAX_LIST_ITEMS
SUBSCRIPTS = str.maketrans("0123456789", "₀₁₂₃₄₅₆₇₈₉")
DOMAIN_FILL_COLOR = "0.92"


def configure_axes(ax: Any, section: Section, coordinates: np.ndarray) -> Any:
    """Set the axis labels, title, aspect ratio and limits for a section.

    Args:
        ax: matplotlib axes, or None for a new figure.
        section: the section, with one or two axes.
        coordinates: an array of shape (n, axis) that the limits must enclose.

    Returns:
        The axes.
    """
    is_new_figure = ax is None
    ax = canvas.get_or_create_axes(ax)
    domain = section.domain
    axis_labels = ["x"] if domain.dimension == 1 else list(map(_format_axis_name, section.axes))
    ax.set(**dict(zip(["xlabel", "ylabel"], axis_labels, strict=False)))
    title_parts = []
    if len(section.fixed_axes):
        title_parts.append(
            "projected samples" if isinstance(domain, Samples) else _format_slice_position(section)
        )
    if len(section.axes) == 2:
        widths = np.ptp(coordinates, axis=0)
        max_aspect_ratio = MAX_SAMPLES_ASPECT_RATIO if isinstance(domain, Samples) else MAX_ASPECT_RATIO
        is_to_scale = 0 < widths.max() <= max_aspect_ratio * widths.min()
        if is_to_scale:
            ax.set_aspect("equal")
            if is_new_figure:
                # This layout engine gives a colorbar the length of the axes.
                ax.figure.set_layout_engine("compressed", w_pad=0.15, h_pad=0.15)
        else:
            title_parts.append("not to scale")
        ax.update_datalim([coordinates.min(axis=0), coordinates.max(axis=0)])
        ax.use_sticky_edges = False
        ax.margins(*(0.03 * np.minimum(widths.max() / widths, 5) if is_to_scale else (0.03, 0.03)))
    if title_parts:
        ax.set_title(", ".join(title_parts), fontsize="medium")
    return ax


def validate_colormap(cmap: Any) -> Any:
    """Return the matplotlib colormap that `cmap` is or names, or None if `cmap` is None."""
    if cmap is None:
        return None
    from matplotlib import colormaps

    try:
        return colormaps.get_cmap(cmap)
    except (TypeError, ValueError):
        raise ValueError(f"`cmap` must be a matplotlib colormap or its name, not {cmap!r}.") from None


def is_wide(ax: Any) -> bool:
    """Return whether a legend or colorbar fits better below `ax` than beside it."""
    return ax.get_aspect() == 1 and ax.dataLim.width > WIDE_ASPECT_RATIO * ax.dataLim.height


def _format_axis_name(axis: int) -> str:
    return f"x{axis}".translate(SUBSCRIPTS)


def _format_slice_position(section: Section) -> str:
    fixed_axes = section.fixed_axes
    at = section.at + 0.0  # Adding zero converts -0.0 to 0.0.
    is_truncated = len(fixed_axes) > MAX_TITLE_COORDINATES
    if is_truncated and not np.ptp(at[fixed_axes]):
        return f"the other {len(fixed_axes)} coordinates at {at[fixed_axes[0]]:.8g}"
    texts = [f"{_format_axis_name(axis)} = {at[axis]:.8g}" for axis in fixed_axes[:MAX_TITLE_COORDINATES]]
    return ", ".join([*texts, "…"] if is_truncated else texts)


def subsample_points(samples: Samples) -> np.ndarray:
    """Return a reproducible random subset of at most `MAX_SCATTER_POINTS` points, of shape (n, d)."""
    order = np.random.default_rng(0).permutation(len(samples.points))
    return samples.points[order[:MAX_SCATTER_POINTS]]


def get_scatter_style(point_count: int) -> dict[str, Any]:
    """Return keywords for `Axes.scatter`, with a marker size that decreases with `point_count`."""
    return {"s": np.clip(2e4 / point_count, 2, 25), "linewidths": 0, "rasterized": True}


def draw_polyline(ax: Any, endpoints: np.ndarray, **style: Any) -> Any:
    """Draw segments of shape (n, 2, 2) as one `Line2D`, with gaps where consecutive ones do not join."""
    gaps = np.flatnonzero((endpoints[1:, 0] != endpoints[:-1, 1]).any(axis=1))
    points = np.insert(endpoints.reshape(-1, 2), 2 * gaps + 2, np.nan, axis=0)
    return ax.plot(*points.T, **{"solid_capstyle": "butt", **style})[0]


def draw_outline(ax: Any, boundary: BoundarySegments) -> None:
    """Draw `boundary` as a thin black line."""
    draw_polyline(ax, boundary.endpoints, color="black", linewidth=0.8, solid_capstyle="round")


def fill_triangles(ax: Any, triangles: np.ndarray, color: Any) -> Any:
    """Fill triangles of shape (n, 3, 2) as one `PathPatch`, so that their shared edges are invisible."""
    from matplotlib.patches import PathPatch
    from matplotlib.path import Path

    patch = PathPatch(Path.make_compound_path_from_polys(triangles), facecolor=color, linewidth=0, zorder=0)
    # Pixel snapping would open gaps between triangles, and `add_patch` would loop over every edge in Python.
    patch.set(snap=False, in_layout=False)
    return ax.add_artist(patch)


def draw_legend(ax: Any, entries: Sequence[tuple[Any, str]], *, below: bool = False) -> None:
    """Draw a legend of (artist, label) pairs outside `ax`. An artist of None gives a text-only entry."""
    from matplotlib.lines import Line2D
    from matplotlib.transforms import offset_copy

    if len(entries) > MAX_LEGEND_ENTRIES:
        kept_count = MAX_LEGEND_ENTRIES - 1
        entries = [*entries[:kept_count], (None, f"and {len(entries) - kept_count} more")]
    if not entries:
        return
    position: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1, 1)}
    if below or is_wide(ax):
        transform = offset_copy(ax.transAxes, ax.figure.figure, y=-30, units="points")
        position = {
            "loc": "upper center",
            "bbox_to_anchor": (0.5, 0),
            "bbox_transform": transform,
            "ncols": 2,
        }
    handles = [Line2D([], [], linestyle="") if artist is None else artist for artist, _ in entries]
    legend = ax.legend(handles, [label for _, label in entries], frameon=False, fontsize="small", **position)
    for text in legend.get_texts():
        text.set(**canvas.PLAIN_TEXT)
