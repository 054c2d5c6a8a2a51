"""The search for a few exceptional cells in data on a grid, which random samples may miss."""

from typing import NamedTuple

import numpy as np

from fnm_jax.domains.domain import Domain
from fnm_jax.inputs.breakpoints import Breakpoints, Planes
from fnm_jax.inputs.data import Data
from fnm_jax.inputs.pointwise import evaluate_at_points
from fnm_jax.quadrature.cells import build_tensor_points
from fnm_jax.runtime.compiled import get_machine_epsilon

# Differences over this many neighbors on each side nearly cancel a smooth background.
STENCIL_RADIUS = 2
# A difference below this many roundings of the largest value is noise.
NOISE_ROUNDING_COUNT = 1e3
# A feature is isolated if its own stencil has this fraction of the squared differences.
MIN_ISOLATED_FRACTION = 1 - 1e-6


class RoughCell(NamedTuple):
    """The cell in which gridded data is roughest. The attributes are those of a `SmallFeature`."""

    center: np.ndarray
    widths: np.ndarray
    fraction: float
    is_jump: bool
    is_isolated: bool


def find_rough_cells(data: Data, analysis: Breakpoints, domain: Domain) -> list[RoughCell]:
    """Return the roughest cell of concrete `data` that reads a `GridField`, or none if it is smooth."""
    d = domain.dimension
    axes = [_list_sample_coordinates(analysis.planes, axis, domain) for axis in range(d)]
    shape = tuple(map(len, axes))
    points = np.asarray(build_tensor_points(axes))
    values = evaluate_at_points(data, points).astype(float).reshape(*shape, -1)
    values /= np.abs(np.nan_to_num(values)).max() or 1
    squares = np.nan_to_num(sum(_compute_differences(values, axis) ** 2 for axis in range(d))).sum(axis=-1)
    squares *= domain.inside(points).reshape(shape)
    if squares.max() <= (NOISE_ROUNDING_COUNT * get_machine_epsilon()) ** 2:
        return []
    peak = np.unravel_index(squares.argmax(), shape)
    radius = STENCIL_RADIUS
    stencil = tuple(slice(max(0, index - radius), index + radius + 1) for index in peak)
    effective_cell_count = squares.sum() ** 2 / (squares**2).sum()
    cell = RoughCell(
        center=points[squares.argmax()],
        widths=(domain.upper - domain.lower) / shape,
        fraction=float(effective_cell_count / squares.size),
        is_jump=any(planes.continuity < 0 for planes in analysis.planes),
        is_isolated=bool(squares[stencil].sum() >= MIN_ISOLATED_FRACTION * squares.sum()),
    )
    return [cell]


def _list_sample_coordinates(all_planes: list[Planes], axis: int, domain: Domain) -> np.ndarray:
    """Return the coordinates along `axis` of the cell centers or the nodes of the finest grid."""
    lower, upper = domain.lower[axis], domain.upper[axis]
    grids = [planes for planes in all_planes if planes.axis == axis and len(planes.positions) > 2]
    if not grids:
        return domain.center[[axis]]
    _, positions, continuity = min(grids, key=lambda planes: abs(np.diff(planes.positions)).min())
    spacing = abs(np.diff(positions)).min()
    coordinates = np.arange(positions.min() + spacing / 2 * (continuity < 0), upper, spacing)
    coordinates = coordinates[coordinates > lower]
    return coordinates if len(coordinates) else domain.center[[axis]]


def _compute_differences(values: np.ndarray, axis: int) -> np.ndarray:
    """Return the central differences along `axis`. Entries near an end repeat the nearest complete one."""
    radius = STENCIL_RADIUS
    if values.shape[axis] <= 2 * radius:
        return np.zeros_like(values)
    padding = [(radius, radius) if other == axis else (0, 0) for other in range(values.ndim)]
    return np.pad(np.diff(values, 2 * radius, axis), padding, mode="edge")
