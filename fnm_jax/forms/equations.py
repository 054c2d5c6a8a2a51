"""The residual form: collocation equations that are solved in the least-squares sense."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fnm_jax.dictionaries.elements import Elements
from fnm_jax.runtime.arrays import Array, is_traced, stop_gradient_if_traced, xp


# These are dataclasses because an Equinox module takes ten times as long to construct, and a solve constructs
# hundreds.
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Derivative:
    """The operator Σ weights[α] ∂^α Δ^laplacians, summed over the partials α of one order.

    `weights` has shape (partials, points). Keeping the Laplacians separate makes the cost of the common
    operators linear in the dimension.
    """

    weights: Array
    order: int = dataclasses.field(metadata={"static": True})
    laplacians: int = dataclasses.field(default=0, metadata={"static": True})

    def scale_by(self, factor: np.ndarray | float) -> "Derivative":
        return Derivative(self.weights * xp.atleast_2d(factor), self.order, self.laplacians)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Equations:
    """One equation Σ terms = target at each point. The last axis of each array runs over points.

    Attributes:
        points: The collocation points, of shape (d, points), with a last row of labels if there are
            subdomains or components.
        terms: The differential operators that are summed on the left-hand side.
        target: The right-hand side, of shape (points,).
        coupled_equations: Terms at other points. Each equation adds a consecutive group of equal size.
        row_scales: The weight that each equation has been multiplied by, if it is known.
    """

    points: Array
    terms: tuple[Derivative, ...]
    target: Array
    coupled_equations: "Equations | None" = None
    row_scales: Array | None = None

    def __len__(self) -> int:
        return self.target.shape[-1]

    def replace_target(self, target: Array) -> "Equations":
        return dataclasses.replace(self, target=target)

    def scale_by(self, factor: float) -> "Equations":
        terms = tuple(term.scale_by(factor) for term in self.terms)
        coupled_equations = self.coupled_equations
        return Equations(
            self.points, terms, self.target * factor, coupled_equations and coupled_equations.scale_by(factor)
        )

    def rows(self, elements: Elements, parameters: Array) -> Array:
        """Return the left-hand side for each element, of shape (neurons, points)."""
        term_rows = (
            elements.contract(parameters, self.points, term.weights, term.order, term.laplacians)
            for term in self.terms
        )
        rows = functools.reduce(jnp.add, term_rows, jnp.zeros((len(parameters), len(self.target))))
        if self.coupled_equations is None:
            return rows
        return rows + self.coupled_equations.rows(elements, parameters).reshape(*rows.shape, -1).sum(axis=2)


Tile = list[Equations]


def build_scaled_equations(
    points: np.ndarray,
    terms: Sequence[Derivative],
    target: np.ndarray | float,
    scales: np.ndarray,
    coupled_equations: Equations | None = None,
) -> Equations:
    """Multiply each equation by its scale, merge like terms, and drop those that are zero.

    Args:
        points: The collocation points, of shape (points, d).
        terms: The operators on the left-hand side.
        target: The right-hand side, a scalar or of shape (points,).
        scales: The row weights, of shape (points,).
        coupled_equations: Terms at other points, which are already scaled.
    """
    merged: dict[tuple[int, int], Array] = {}
    scales = stop_gradient_if_traced(scales)  # the exact solution does not depend on them
    for term in filter(_may_be_nonzero, terms):
        key = term.order, term.laplacians
        merged[key] = merged.get(key, 0) + term.scale_by(scales).weights
    summed = (Derivative(weights, *key) for key, weights in sorted(merged.items()))
    nonzero_terms = tuple(filter(_may_be_nonzero, summed))
    row_scales = None if is_traced(scales, nonzero_terms, target) else scales
    return Equations(points.T, nonzero_terms, target * scales, coupled_equations, row_scales)


def _may_be_nonzero(term: Derivative) -> bool:
    return is_traced(term) or bool(term.weights.any())


def get_targets(tile: Tile) -> list[Array]:
    return [equations.target for equations in tile]


def replace_targets(tile: Tile, targets: Sequence[Array]) -> Tile:
    return [equations.replace_target(target) for equations, target in zip(tile, targets, strict=True)]


def pad_equations(equations: Equations, multiple: int) -> Equations:
    """Append equations 0 = 0 until their count is divisible by `multiple`."""
    padding_count = -len(equations) % multiple
    if not padding_count:
        return equations

    def append_padding(unpadded: Equations) -> Equations:
        padding = 0, unpadded.points.shape[1] // len(equations) * padding_count
        terms = jax.tree.map(lambda weights: xp.pad(weights, [(0, 0), padding]), unpadded.terms)
        points = xp.pad(unpadded.points, [(0, 0), padding], mode="edge")
        return Equations(
            points,
            terms,
            xp.pad(unpadded.target, padding),
            unpadded.coupled_equations and append_padding(unpadded.coupled_equations),
        )

    return append_padding(equations)


def slice_equations[Parts](tile: Parts, start: float, stop: float) -> Parts:
    """Return the equations between the fractions `start` and `stop` of each group."""
    slice_array = lambda array: array[..., round(array.shape[-1] * start) : round(array.shape[-1] * stop)]

    def slice_part(part: Any) -> Any:
        if not isinstance(part, Equations):
            return slice_array(part)
        first, last = round(len(part) * start), round(len(part) * stop)
        # Coupled equations hold a whole group of entries for each equation.
        get_group_size = lambda array: array.shape[-1] // max(1, len(part))
        return jax.tree.map(
            lambda array: array[..., first * get_group_size(array) : last * get_group_size(array)], part
        )

    return jax.tree.map(slice_part, tile, is_leaf=lambda node: isinstance(node, Equations))


def assemble_rows(tile: Sequence[Equations], elements: Elements, parameters: Array) -> Array:
    """Return the transposed collocation matrix of `tile`, of shape (neurons, equations)."""
    return jnp.hstack([equations.rows(elements, parameters) for equations in tile])
