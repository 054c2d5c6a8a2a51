"""Gauss rules on a box that is divided into cells by given planes."""

import functools
from collections.abc import Sequence

import numpy as np
from numpy.polynomial import legendre

from fnm_jax.domains.domain import Domain
from fnm_jax.quadrature.rule import Nodes, Rule, concatenate_nodes
from fnm_jax.runtime.arrays import Array, xp


def build_axis_rule(breakpoints: np.ndarray, node_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the coordinates and weights of `node_count` Gauss nodes between each two `breakpoints`."""
    roots, weights = legendre.leggauss(node_count)
    half_widths = np.diff(breakpoints)[:, None] / 2
    return (breakpoints[:-1, None] + half_widths * (1 + roots)).ravel(), (half_widths * weights).ravel()


def build_tensor_points(axes: Sequence[Array]) -> Array:
    """Return the tensor product of the coordinates `axes` in row-major order, of shape (points, d)."""
    return xp.stack(xp.meshgrid(*axes, indexing="ij"), axis=-1).reshape(-1, len(axes))


class CellRule(Rule):
    """The rule has `node_count` Gauss nodes per axis in each cell of a box.

    Args:
        breakpoints: for each axis, the increasing coordinates of the cell faces, the box's own included.
        node_count: the number of nodes per axis in each cell.
    """

    def __init__(self, breakpoints: Sequence[np.ndarray], node_count: int) -> None:
        self._breakpoints = breakpoints
        self._axis_rules = [build_axis_rule(positions, node_count) for positions in breakpoints]

    def estimate_point_count(self, dimension: int) -> int:
        return int(np.prod([len(weights) for _, weights in self._axis_rules]))

    def interior(self, domain: Domain, rng: np.random.Generator) -> Nodes:
        return _build_nodes(self._axis_rules, np.zeros(domain.dimension), 0)

    def boundary(self, domain: Domain, rng: np.random.Generator) -> Nodes:
        faces = []
        for chart in range(2 * domain.dimension):
            axis, side = divmod(chart, 2)
            axis_rules = list(self._axis_rules)
            axis_rules[axis] = self._breakpoints[axis][[-side]], np.ones(1)
            faces.append(_build_nodes(axis_rules, (2 * side - 1) * np.eye(domain.dimension)[axis], chart))
        return concatenate_nodes(faces)


def _build_nodes(axis_rules: Sequence[tuple[np.ndarray, ...]], normal: np.ndarray, chart: int) -> Nodes:
    points = np.asarray(build_tensor_points([coordinates for coordinates, _ in axis_rules]))
    weights = functools.reduce(np.multiply.outer, [weights for _, weights in axis_rules]).ravel()
    count = len(points)
    return Nodes(
        points, weights, np.broadcast_to(normal, points.shape), np.full(count, chart), np.zeros(count)
    )
