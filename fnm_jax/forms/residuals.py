"""Residuals of collocation equations, in two steps: evaluate the derivatives, then form weighted sums."""

from collections.abc import Callable, Iterator, Sequence

import jax.numpy as jnp
import numpy as np

from fnm_jax.forms.equations import Equations, Tile
from fnm_jax.runtime.arrays import Array

DerivativeKey = tuple[int, int]  # an order, and a power of the Laplacian
Field = Callable[[Array, int, int], Array]  # maps points and a DerivativeKey to those partials


def evaluate_term_fields(tiles: Sequence[Tile], field: Field) -> list[Array]:
    """Return the partials for each term, with one call of `field` per distinct derivative."""
    requests = [
        ((term.order, term.laplacians), equations.points)
        for equations in _iterate_equations(tiles)
        for term in equations.terms
    ]
    fields: dict[DerivativeKey, Iterator[Array]] = {}
    for key in dict(requests):
        point_sets = [points for request_key, points in requests if request_key == key]
        ends = np.cumsum([points.shape[1] for points in point_sets])[:-1]
        fields[key] = iter(jnp.split(field(jnp.hstack(point_sets), *key), ends, axis=1))
    return [next(fields[key]) for key, _ in requests]


def combine_term_fields(tiles: Sequence[Tile], fields: list[Array]) -> list[list[Array]]:
    """Return target minus left-hand side for each group of each tile, given `evaluate_term_fields`."""
    remaining = iter(fields)

    def sum_terms(equations: Equations) -> Array:
        term_values = ((term.weights * next(remaining)).sum(axis=0) for term in equations.terms)
        total = sum(term_values, jnp.zeros(len(equations)))
        if equations.coupled_equations is None:
            return total
        return total + sum_terms(equations.coupled_equations).reshape(len(total), -1).sum(1)

    return [[equations.target - sum_terms(equations) for equations in tile] for tile in tiles]


def compute_residuals(tiles: Sequence[Tile], field: Field) -> list[list[Array]]:
    """Return the residuals of the function whose partials `field` evaluates, for each group of each tile."""
    return combine_term_fields(tiles, evaluate_term_fields(tiles, field))


def apply_to_constant(tile: Tile) -> Array:
    """Return the left-hand side of each equation for u = 1."""
    constant = lambda points, order, laplacians: jnp.full((1, points.shape[1]), float(not order + laplacians))
    homogeneous = [equations.replace_target(np.zeros(len(equations))) for equations in tile]
    return -jnp.concatenate(compute_residuals([homogeneous], constant)[0])


def _iterate_equations(tiles: Sequence[Tile]) -> Iterator[Equations]:
    for tile in tiles:
        for equations in tile:
            yield equations
            yield from _iterate_equations(
                [[equations.coupled_equations]] if equations.coupled_equations else []
            )
