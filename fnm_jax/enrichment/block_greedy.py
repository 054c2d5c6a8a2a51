"""The block orthogonal greedy step: select candidates by their drop in the residual, and append them."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fnm_jax.enrichment.support import has_min_support
from fnm_jax.linalg.incremental_qr import IncrementalQR, ProjectedRows
from fnm_jax.runtime.arrays import Array
from fnm_jax.runtime.compiled import get_machine_epsilon, jit_linear_algebra


class Pool(NamedTuple):
    """Candidates' rows, and the Tikhonov parameter that each would get."""

    rows: ProjectedRows
    regularization: Array


def build_pool(
    row_blocks: Sequence[Sequence[Array]], relative_regularization: float, min_row_norm: float
) -> Pool:
    """Join a block matrix of rows. A row that is not finite becomes zero.

    Each regularization is relative to the norm of its row, or to `min_row_norm` if that is larger. So a row
    near zero gets no huge coefficient.
    """
    rows, regularization = _join_rows(row_blocks, relative_regularization, min_row_norm)
    return Pool(ProjectedRows((), rows), regularization)


def take_greedy_step(
    qr: IncrementalQR, pool: Pool, min_support: np.ndarray, count: int, block_size: int
) -> tuple[IncrementalQR, Array]:
    """Append the `count` ≤ `block_size` candidates of `pool` that lower the residual most.

    Args:
        min_support: for each candidate, the least number of equations that its remainder must be spread
            over. A more concentrated one could take any size between the points. Infinity excludes it.

    Returns:
        The extended factorization, and the pool index of each new unknown. The pool size marks padding.
    """
    rows = qr.project(pool.rows)
    gram, correlations, is_open = _build_normal_equations(rows.remainders, qr.residual, min_support)
    indices = select_pivots(gram, correlations, pool.regularization, is_open, count, block_size)
    return qr.append(rows, indices, pool.regularization), indices


@functools.partial(jit_linear_algebra, static_argnames="block_size")
def select_pivots(
    gram: Array,
    correlations: Array,
    regularization: Array,
    is_open: Array,
    count: Array | int,
    block_size: int,
) -> Array:
    """Select candidates one after another by pivoted Cholesky, each for the largest drop in the residual.

    Args:
        gram: the Gram matrix of the candidates' remainders.
        correlations: the inner product of each remainder with the residual, of shape (candidates,). With a
            second axis for a block of residuals, the drop is that in their sum of squares.
        regularization: each candidate's Tikhonov parameter.
        is_open: which candidates may be selected.
        count: the number of candidates to select.
        block_size: the length of the result.

    Returns:
        Their indices, padded with the number of candidates.
    """
    size = len(gram)
    correlations = correlations.reshape(size, -1)
    diagonal = jnp.diagonal(gram) + regularization**2
    # A Gram matrix resolves a remainder only down to this squared norm.
    noise = 1e3 * get_machine_epsilon() * diagonal

    def take_pivot(carry: tuple[Array, ...], step: Array) -> tuple[tuple[Array, ...], Array]:
        gram, diagonal, correlations, is_open = carry
        scales = jnp.where(diagonal > noise, jax.lax.rsqrt(diagonal), 0.0)
        index = jnp.where(is_open, jnp.linalg.norm(correlations, axis=1) * scales, -1.0).argmax()
        column = gram[index] * scales[index]
        correlations = correlations - jnp.outer(column, correlations[index] * scales[index])
        carry = (
            gram - jnp.outer(column, column),
            diagonal - column**2,
            correlations,
            is_open & (jnp.arange(size) != index),
        )
        return carry, jnp.where(is_open.any() & (step < count), index, size)

    _, indices = jax.lax.scan(take_pivot, (gram, diagonal, correlations, is_open), np.arange(block_size))
    return indices.astype(jnp.int32)


@jit_linear_algebra
def _join_rows(
    row_blocks: Sequence[Sequence[Array]], relative_regularization: float, min_row_norm: float
) -> tuple[Array, Array]:
    rows = jnp.block([list(blocks) for blocks in row_blocks])
    norms = jnp.linalg.norm(rows, axis=1)
    is_usable = (norms > 0) & (norms < jnp.inf)
    regularization = jnp.where(is_usable, relative_regularization * jnp.maximum(min_row_norm, norms), 1.0)
    return jnp.where(is_usable[:, None], rows, 0.0), regularization


@jit_linear_algebra
def _build_normal_equations(
    remainders: Array, residual: Array, min_support: Array
) -> tuple[Array, Array, Array]:
    return remainders @ remainders.T, remainders @ residual.T, has_min_support(remainders, min_support)
