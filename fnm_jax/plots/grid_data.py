"""The image of a `GridField` in the plot of a problem."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from fnm_jax.display.canvas import PLAIN_TEXT
from fnm_jax.display.formatting import collect_coefficients
from fnm_jax.display.sections import Section
from fnm_jax.inputs import data
from fnm_jax.plots import drawing
from fnm_jax.problems.grid_analysis import analyze_data, calls_interpolation
from fnm_jax.quadrature.cells import build_tensor_points

if TYPE_CHECKING:
    from fnm_jax.problems.problem import Problem

# The least number of pixels along each axis. A finer grid gets one pixel per cell.
MIN_RESOLUTION = 400
# Positive values get a logarithmic scale if they span more than this ratio.
MIN_LOGARITHMIC_RATIO = 100.0
# The image is translucent, so that annotations and materials stay visible.
IMAGE_OPACITY = 0.6
# The half height of the strip that shows a field in 1D, on axes from −1 to 1.
STRIP_HALF_HEIGHT = 0.2


def draw_grid_data(ax: Any, section: Section, problem: Problem) -> None:
    """Draw the first coefficient that reads a `GridField`, with a colorbar. A vector shows its norm."""
    domain = section.domain
    candidates = sorted(collect_coefficients(problem), key=lambda pair: pair[0] in ("source", "load"))
    for name, value in candidates:
        if name != "density" and calls_interpolation(value, domain.dimension):
            analysis = analyze_data(value, domain)
            if analysis.has_grid:
                resolution = max([MIN_RESOLUTION, *(len(planes.positions) for planes in analysis.planes)])
                _draw_image(ax, section, name, value, resolution)
                return


def _draw_image(ax: Any, section: Section, name: str, value: Any, resolution: int) -> None:
    domain, d = section.domain, section.domain.dimension
    bounds = [(domain.lower[axis], domain.upper[axis]) for axis in section.axes]
    centers = [np.linspace(*pair, 2 * resolution + 1)[1::2] for pair in bounds]
    coordinates = np.asarray(build_tensor_points(centers))
    is_inside = section.contains(coordinates)
    if not is_inside.any():
        return
    samples = data.sample(name, value, section.embed_coordinates(coordinates[is_inside]), (), (d,), (d, d))
    if samples.ndim > 1:
        name, samples = f"|{name}|", np.linalg.norm(samples.reshape(len(samples), -1), axis=1)
    image = np.full(len(coordinates), np.nan)
    image[is_inside] = samples
    is_logarithmic = samples.max() > MIN_LOGARITHMIC_RATIO * samples.min() > 0
    x_limits, y_limits = ax.get_xlim(), ax.get_ylim()
    artist = ax.imshow(
        image.reshape(resolution, -1).T,
        extent=(*bounds[0], *(bounds[1] if d > 1 else (-STRIP_HALF_HEIGHT, STRIP_HALF_HEIGHT))),
        origin="lower",
        aspect=ax.get_aspect(),
        cmap="bone",
        norm="log" if is_logarithmic else "linear",
        alpha=IMAGE_OPACITY,
        zorder=1,
    )
    if d > 1:
        ax.set(xlim=x_limits, ylim=y_limits)
    location = "bottom" if d > 1 and drawing.is_wide(ax) else "left" if d > 1 else "right"
    ax.figure.colorbar(artist, ax=ax, location=location).set_label(name, **PLAIN_TEXT)
