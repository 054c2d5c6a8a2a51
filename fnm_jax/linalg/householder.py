"""Blocked Householder QR from matrix products alone, for a batch of matrices.

The GPU libraries factorize a batch one matrix at a time. On a CPU, LAPACK's threads make each small
factorization many times slower while other work is running.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular

from fnm_jax.runtime.arrays import Array


def triangularize(rows: Array, target: Array, panel_size: int = 16) -> tuple[Array, Array]:
    """Reduce the least-squares problem `rows`ᵀ c ≈ `target` to a square triangular one.

    Args:
        rows: the transposed matrix, of shape (unknowns, equations), with at least as many equations.
        target: the right-hand side, of shape (equations,).
        panel_size: the number of reflections that are applied together.

    Returns:
        Rᵀ, of shape (unknowns, unknowns), and Qᵀ `target`, of shape (unknowns,).
    """
    row_count = len(rows)
    columns = jnp.arange(rows.shape[1])

    def reduce_panel(system: tuple[Any, Any], start: Array) -> tuple[tuple[Any, Any], None]:
        def reflect_row(index: Array, state: tuple[Any, Any]) -> tuple[Array, Array]:
            panel, vectors = state
            tail = jnp.where(columns >= start + index, panel[index], 0.0)
            vector = _compute_householder_vector(tail, columns == start + index)
            return panel - jnp.outer(panel @ vector, vector), vectors.at[index].set(vector)

        panel = jax.lax.dynamic_slice_in_dim(system[0], start, panel_size)
        vectors = jax.lax.fori_loop(0, panel_size, reflect_row, (panel, jnp.zeros_like(panel)))[1]
        # The compact WY form: the product of the reflections is I − vectorsᵀ coupling vectors.
        coupling = solve_triangular(vectors @ vectors.T, jnp.eye(panel_size), unit_diagonal=True)
        return jax.tree.map(lambda array: array - array @ vectors.T @ coupling @ vectors, system), None

    padded_rows = jnp.pad(rows, [(0, -row_count % panel_size), (0, 0)])
    rows, target = jax.lax.scan(reduce_panel, (padded_rows, target), jnp.arange(0, row_count, panel_size))[0]
    return jnp.tril(rows[:row_count, :row_count]), target[:row_count]


def _compute_householder_vector(row: jax.Array, axis: jax.Array) -> jax.Array:
    """Return the v for which I − vvᵀ maps `row` to a multiple of the unit vector `axis`, or 0 for 0."""
    norm = jnp.linalg.norm(row)
    component = row @ axis
    squared_scale = norm * (norm + abs(component))
    direction = row + axis * jnp.where(component < 0, -norm, norm)
    return direction * jnp.where(squared_scale > 0, squared_scale**-0.5, 0.0)
