"""Tikhonov-regularized least squares by a Householder QR factorization that grows one block at a time.

Each unknown has a regularization equation, `regularization` · unknown = 0. Those equations are the pivots,
so they never fill in, and the factorization is equivalent to block modified Gram–Schmidt (Björck and
Paige, 1992): the remainder of a vector is its residual at the original equations.

All arrays stay on the device. Each kernel works on one block, so it compiles once for every number of
unknowns. Matrices have one row for each unknown, since XLA's CPU matrix product is faster in that layout.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular

from fnm_jax.runtime.arrays import Array
from fnm_jax.runtime.compiled import jit_linear_algebra

# Each unknown is regularized by at least this many machine epsilons times the norm of its row.
MIN_REGULARIZATION = 4.0


class BlockReflector(NamedTuple):
    """The product I − VᵀTV of one block's reflections, with V = [I, `vectors`] and T = `factor`."""

    vectors: Array
    factor: Array


class ProjectedRows(NamedTuple):
    """Rows, split along the first blocks of a factorization.

    Attributes:
        coordinates: for each of those blocks, an array of shape (rows, block size).
        remainders: shape (rows, equations).
    """

    coordinates: tuple[Array, ...]
    remainders: Array


class _Block(NamedTuple):
    reflector: BlockReflector
    diagonal: Array  # its diagonal block of Rᵀ
    pool_coordinates: tuple[Array, ...]  # the blocks of Rᵀ before that are rows `indices` of these
    indices: Array
    target_coordinates: Array


class IncrementalQR(NamedTuple):
    """An immutable factorization with one right-hand side, or a block of them.

    Attributes:
        residual: what the span of the blocks leaves of them, of shape (equations,) or (targets, equations).
    """

    residual: Array
    blocks: tuple[_Block, ...] = ()

    def project(self, rows: ProjectedRows) -> ProjectedRows:
        """Split `rows` further, along the blocks that they have not met yet."""
        coordinates, remainders = list(rows.coordinates), rows.remainders
        for block in self.blocks[len(coordinates) :]:
            block_coordinates, remainders = _apply_block_reflector(block.reflector, remainders)
            coordinates.append(block_coordinates)
        return ProjectedRows(tuple(coordinates), remainders)

    def append(self, pool: ProjectedRows, indices: Array, regularization: Array) -> "IncrementalQR":
        """Return the factorization with one more block of unknowns.

        Args:
            pool: rows that are projected along every block.
            indices: the rows of `pool` that make the block. An index past its end is padding, whose unknown
                comes out as zero.
            regularization: the positive Tikhonov parameter of each row of `pool`.
        """
        assert len(pool.coordinates) == len(self.blocks)
        reflector, diagonal, target_coordinates, residual = _factorize_block(
            pool.remainders, indices, regularization, self.residual
        )
        block = _Block(reflector, diagonal, pool.coordinates, indices, target_coordinates)
        return IncrementalQR(residual, (*self.blocks, block))

    def replace_targets(self, targets: Array) -> "IncrementalQR":
        """Return the same factorization with right-hand sides of shape (targets, equations)."""
        rows = self.project(ProjectedRows((), targets))
        pairs = zip(self.blocks, rows.coordinates, strict=True)
        blocks = (block._replace(target_coordinates=coordinates) for block, coordinates in pairs)
        return IncrementalQR(rows.remainders, tuple(blocks))

    def build_factor(self) -> np.ndarray:
        """Return the lower triangular Rᵀ on the host, with a row and a column for each unknown."""
        rows = []
        for index, block in enumerate(self.blocks):
            earlier = [_gather_rows_compiled(pool, block.indices) for pool in block.pool_coordinates]
            later = [np.zeros(block.diagonal.shape)] * (len(self.blocks) - index - 1)
            rows.append([*earlier, block.diagonal, *later])
        return np.tril(np.block(jax.device_get(rows))).astype(float)

    def solve(self) -> list[Array]:
        """Return the unknowns of each block, by back substitution."""
        right_sides = [block.target_coordinates for block in self.blocks]
        for index, block in reversed(list(enumerate(self.blocks))):
            right_sides[index] = unknowns = _solve_diagonal_block(block.diagonal, right_sides[index])
            for earlier, coordinates in enumerate(block.pool_coordinates):
                right_sides[earlier] = _eliminate(right_sides[earlier], unknowns, coordinates, block.indices)
        return right_sides


def _gather_rows(matrix: Array, indices: Array) -> Array:
    return jnp.take(matrix, indices, axis=0, mode="fill", fill_value=0)


_gather_rows_compiled = jit_linear_algebra(_gather_rows)


@jit_linear_algebra
def _apply_block_reflector(reflector: BlockReflector, rows: Array) -> tuple[Array, Array]:
    along = rows @ reflector.vectors.T @ reflector.factor
    return -along, rows - along @ reflector.vectors


@jit_linear_algebra
def _factorize_block(
    remainders: Array, indices: Array, regularization: Array, residual: Array
) -> tuple[BlockReflector, Array, Array, Array]:
    size, pivots = len(indices), jnp.take(regularization, indices, mode="clip")
    packed = jnp.linalg.qr(jnp.hstack([jnp.diag(pivots), _gather_rows(remainders, indices)]).T, mode="raw")[0]
    diagonal, vectors = packed[:, :size], packed[:, size:]
    identity = jnp.eye(size)
    factor = solve_triangular(vectors @ vectors.T * (1 - identity / 2) + identity / 2, identity)
    along = (vectors @ residual.T).T @ factor
    return BlockReflector(vectors, factor), diagonal, -along, residual - along @ vectors


@jit_linear_algebra
def _solve_diagonal_block(diagonal: Array, right_side: Array) -> Array:
    return solve_triangular(diagonal.T, right_side.T).T


@jit_linear_algebra
def _eliminate(right_side: Array, unknowns: Array, coordinates: Array, indices: Array) -> Array:
    return right_side - unknowns @ _gather_rows(coordinates, indices)
