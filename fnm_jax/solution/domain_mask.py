"""This module detects points that lie well outside a domain, in pure JAX and without a host callback.

The test is conservative: it never rejects a point of the domain, nor one within a margin of it.
"""

import itertools
import weakref
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fnm_jax.domains.ball import Ball
from fnm_jax.domains.box import Box
from fnm_jax.domains.domain import Domain
from fnm_jax.domains.mesh import Mesh
from fnm_jax.domains.samples import Samples
from fnm_jax.domains.shape import Shape
from fnm_jax.domains.solids.solid import CsgSolid
from fnm_jax.domains.traced import get_reference_domain
from fnm_jax.runtime.arrays import Array

# A point may exceed the bounding box by this fraction of the box's width along each axis.
BOX_MARGIN = 0.01
# A point may be this fraction of the longest side away from the shape. It covers a circle's 12-gon.
SHAPE_MARGIN = 0.02
# The occupancy grid has this many cells per axis, by dimension. Higher dimensions have no grid.
GRID_RESOLUTIONS = {1: 256, 2: 96, 3: 32}

_occupancy_grids = weakref.WeakKeyDictionary[Domain, np.ndarray | None]()


class DomainMask(NamedTuple):
    """The mask describes a neighborhood of a domain. It is an argument of compiled kernels."""

    bounds: Array  # the lower and upper corners of the bounding box, of shape (2, d)
    is_ball: bool
    occupancy: np.ndarray | None  # whether each cell of a grid on the bounding box is near the domain

    def is_outside(self, points: Array, input_epsilon: float) -> Array:
        """Test points of shape (points, d), whose coordinates have a relative rounding of `input_epsilon`."""
        points, bounds = jax.lax.stop_gradient((points, jnp.asarray(self.bounds, float)))
        widths = bounds[1:] - bounds[:1]
        fractions = (points - bounds[:1]) / widths
        rounding = 4 * input_epsilon * jnp.abs(bounds).max(axis=0, keepdims=True) / widths
        is_outside = (jnp.abs(fractions - 0.5) > 0.5 + BOX_MARGIN + rounding).any(axis=1)
        if self.is_ball:
            is_outside |= jnp.linalg.norm(fractions - 0.5, axis=1) > 0.5 + SHAPE_MARGIN + rounding.sum()
        if self.occupancy is not None:
            resolution = len(self.occupancy)
            indices = jnp.clip(fractions * resolution, 0, resolution - 1).astype(int)
            is_resolved = rounding.sum() < SHAPE_MARGIN
            is_outside |= is_resolved & ~jnp.asarray(self.occupancy)[tuple(indices.T)]
        return is_outside


def build_domain_mask(domain: Domain, extrapolate: bool) -> DomainMask | None:
    """Validate `extrapolate`, and return the mask of `domain`, or None if no point is to be rejected."""
    if not isinstance(extrapolate, bool | np.bool_):
        raise TypeError(f"`extrapolate` must be True or False, not {extrapolate!r}.")
    if extrapolate or isinstance(domain, Samples):
        return None
    shape = get_reference_domain(domain)
    if shape not in _occupancy_grids:
        _occupancy_grids[shape] = _build_occupancy_grid(shape)
    stack = np.array if shape is domain else jnp.array
    return DomainMask(stack([domain.lower, domain.upper]), isinstance(shape, Ball), _occupancy_grids[shape])


def _build_occupancy_grid(domain: Domain) -> np.ndarray | None:
    """Mark every grid cell that may have a point within SHAPE_MARGIN of the domain."""
    dimension = domain.dimension
    if isinstance(domain, Box | Ball) or not isinstance(domain, Shape) or dimension not in GRID_RESOLUTIONS:
        return None
    grid_shape = (GRID_RESOLUTIONS[dimension],) * dimension
    spacing = (domain.upper - domain.lower) / grid_shape
    margin = SHAPE_MARGIN * (domain.upper - domain.lower).max()
    if isinstance(domain, Mesh) and dimension == 3:
        vertices = domain.points[domain.cells] - domain.lower
        lower = (vertices.min(axis=1) - margin) / spacing
        upper = (vertices.max(axis=1) + margin) / spacing
        return _rasterize_boxes(lower, upper, grid_shape)
    centers = domain.lower + spacing * (np.indices(grid_shape).reshape(dimension, -1).T + 0.5)
    max_distance = margin + float(np.linalg.norm(spacing)) / 2
    if dimension == 2:
        return domain.contains_with_tolerance(centers, max_distance).reshape(grid_shape)
    return (_bound_signed_distance(domain, centers)[0] <= max_distance).reshape(grid_shape)


def _rasterize_boxes(lower: np.ndarray, upper: np.ndarray, grid_shape: tuple[int, ...]) -> np.ndarray:
    """Mark the grid cells that meet any box. The corners have shape (boxes, d) and are in grid units."""
    index_ranges = np.clip(np.floor([lower, upper + 1]), 0, grid_shape[0]).astype(int)
    # The cumulative sums of these signed corner counts are the number of boxes over each cell.
    counts = np.zeros(np.add(grid_shape, 1), int)
    for corner in itertools.product((0, 1), repeat=len(grid_shape)):
        indices = tuple(index_ranges[side, :, axis] for axis, side in enumerate(corner))
        np.add.at(counts, indices, (-1) ** sum(corner))
    for axis in range(len(grid_shape)):
        counts = counts.cumsum(axis)
    return counts[tuple(map(slice, grid_shape))] > 0


def _bound_signed_distance(shape: Domain, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Bracket a 1-Lipschitz function that is negative inside `shape` and positive outside it.

    Returns:
        Its lower and upper bounds, of shape (points,). The distance to `shape` is at least the lower one.
    """
    # The chain of first operands may be too long for recursion.
    operations = []
    while isinstance(shape, CsgSolid):
        shape, operator, operand = shape.operation
        operations.append((operator, operand))
    if isinstance(shape, Ball):
        lower = np.linalg.norm(points - shape.center, axis=1) - shape.radius
    else:
        lower = np.maximum(shape.lower - points, points - shape.upper).max(axis=1)
    upper = lower if isinstance(shape, Box | Ball) else np.full(len(points), np.inf)
    for operator, operand in reversed(operations):
        operand_lower, operand_upper = _bound_signed_distance(operand, points)
        if operator == "-":
            operand_lower, operand_upper = -operand_upper, -operand_lower
        combine = np.minimum if operator == "|" else np.maximum
        lower = combine(lower, operand_lower)
        upper = combine(upper, operand_upper)
    return lower, upper
