"""The least-squares fit of a growing set of neurons to fixed collocation equations, on the device."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
import scipy.linalg

from fnm_jax.dictionaries.elements import Elements
from fnm_jax.enrichment.block_greedy import Pool, build_pool, take_greedy_step
from fnm_jax.linalg.incremental_qr import MIN_REGULARIZATION, IncrementalQR
from fnm_jax.networks.network import CHUNK_SIZE, Network
from fnm_jax.runtime.arrays import Array
from fnm_jax.runtime.compiled import get_machine_epsilon, jit_arrays
from fnm_jax.strong_form.sampling import EquationStream, count_equations, join_tiles

# An orthonormal basis is reordered at most this often.
MAX_REORDERINGS = 3


class Candidates(NamedTuple):
    """At most CHUNK_SIZE neurons of one family. For `min_support`, see `take_greedy_step`."""

    family_index: int
    parameters: np.ndarray
    min_support: float = 0.0


def split_into_chunks(
    family_index: int, parameters: np.ndarray, min_support: float = 0.0
) -> list[Candidates]:
    """Return these neurons of one family as chunks of at most CHUNK_SIZE."""
    starts = range(0, len(parameters), CHUNK_SIZE)
    return [Candidates(family_index, parameters[start : start + CHUNK_SIZE], min_support) for start in starts]


class CollocationFit:
    """Neurons of several families, and the factorization of their rows.

    Attributes:
        tiles: the training equations.
        parameters: for each family, one row for each of its neurons.
        block_size: the number of neurons that are selected and factorized together.
    """

    def __init__(
        self,
        stream: EquationStream,
        families: Sequence[Elements],
        tile_count: int,
        block_size: int = CHUNK_SIZE,
        candidates_per_neuron: int = 1,
        base: Sequence[Network] = (),
    ) -> None:
        """Create a fit without any neuron.

        Args:
            stream: provides the training tiles.
            families: the elements that `Candidates.family_index` refers to.
            tile_count: the number of training tiles.
            block_size: a multiple of CHUNK_SIZE.
            candidates_per_neuron: the ratio of a pool to a block.
            base: fixed networks. The neurons are fitted to their residual.
        """
        self._stream = stream
        self._families = families
        self.block_size = block_size
        self._pool_chunk_count = candidates_per_neuron * block_size // CHUNK_SIZE
        self.tiles = stream.get_training_tiles(tile_count)
        self.parameters = [np.zeros((0, len(family.manifold.get_step_scales(1)))) for family in families]
        self._unknown_indices = [np.zeros(0, int) for _ in families]
        self._qr = IncrementalQR(join_tiles(stream.compute_residual(base, self.tiles)))
        # The row norm of a neuron whose values are about 1. Elements of a fixed scale may be of any size.
        volume = stream.system.problem.domain.volume
        self._min_row_norm = math.sqrt(len(self.tiles) * volume) * families[0].manifold.is_multiscale

    @property
    def residual_norm(self) -> float:
        """The norm of the training residual. For a block of targets, it is the largest of theirs."""
        norms = np.linalg.norm(np.asarray(self._qr.residual, float), axis=-1)
        return float(norms.max()) / math.sqrt(len(self.tiles))

    def replace_targets(self, targets: Array) -> None:
        """Fit right-hand sides of shape (targets, equations) from now on, with the same factorization."""
        self._qr = self._qr.replace_targets(targets)

    def append(self, chunks: Sequence[Candidates], regularization: float = 0.0) -> None:
        """Append all of these neurons, with at least this relative Tikhonov parameter."""
        for start in range(0, len(chunks), self._pool_chunk_count):
            pool_chunks = chunks[start : start + self._pool_chunk_count]
            pool = self._build_pool(pool_chunks, regularization)
            rows = pool.rows
            positions = np.flatnonzero(self._list_min_supports(pool_chunks) < np.inf)
            padding = 0, -len(positions) % self.block_size
            positions = np.pad(positions.astype(np.int32), padding, constant_values=len(rows.remainders))
            for indices in positions.reshape(-1, self.block_size):
                self._register(pool_chunks, indices)
                rows = self._qr.project(rows)
                self._qr = self._qr.append(rows, indices, pool.regularization)

    def select(self, chunks: Sequence[Candidates], count: int, regularization: float = 0.0) -> None:
        """Append the `count` ≤ `block_size` candidates of one pool that lower the residual most."""
        pool = self._build_pool(chunks, regularization)
        min_supports = self._list_min_supports(chunks)
        qr, indices = take_greedy_step(self._qr, pool, min_supports, count, self.block_size)
        self._register(chunks, np.asarray(indices))
        self._qr = qr

    def solve(self) -> tuple[list[np.ndarray], float]:
        """Return each family's coefficients, of shape ([targets,] neurons), and `residual_norm`."""
        empty = np.zeros((*self._qr.residual.shape[:-1], 0))
        unknowns = np.concatenate([empty, *jax.device_get(self._qr.solve())], axis=-1)
        return [unknowns[..., indices] for indices in self._unknown_indices], self.residual_norm

    def build_factor(self) -> np.ndarray:
        """Return a square F for which FFᵀ is the regularized Gram matrix of the rows, in order of family."""
        unknown_indices = np.concatenate(self._unknown_indices)
        return self._qr.build_factor()[np.ix_(unknown_indices, np.sort(unknown_indices))]

    def build_orthonormal_basis(self, min_pivot_ratio: float) -> np.ndarray:
        """Return combinations of the neurons whose regularized rows are orthonormal on the training tiles.

        Args:
            min_pivot_ratio: a neuron moves to the end if its remainder is below this fraction of a later
                one's. It would amplify the rounding error of the later functions by the reciprocal.

        Returns:
            Shape (functions, neurons), with the neurons in order of family. The leading functions span about
            the same fraction of each family, in the order of selection, so they form nested trial spaces.
        """
        unknown_indices = np.concatenate(self._unknown_indices)
        ranks = np.concatenate([np.arange(len(rows)) / max(len(rows), 1) for rows in self.parameters])
        order = np.argsort(ranks, kind="stable")
        rows = self.build_factor()
        for is_last in [False] * MAX_REORDERINGS + [True]:
            is_triangular = (np.diff(unknown_indices[order]) > 0).all()
            factor = rows[order] if is_triangular else np.linalg.qr(rows[order].T, mode="r").T
            pivots = np.abs(factor.diagonal()) / np.linalg.norm(factor, axis=1)
            is_deferred = pivots < min_pivot_ratio * np.maximum.accumulate(pivots[::-1])[::-1]
            if is_last or not is_deferred.any():
                break
            order = order[np.argsort(is_deferred, kind="stable")]
        # Only a left inverse gives rows that are orthonormal up to the condition number times rounding.
        inverse = scipy.linalg.solve_triangular(factor.T, np.eye(len(factor)), check_finite=False).T
        return inverse[:, np.argsort(order)]

    def compute_normal_equations(
        self, row_chunks: Sequence[Sequence[Array]]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Project other rows, given for each tile, off the span of the neurons.

        Returns:
            The Gram matrix of the remainders, and their inner products with the residual.
        """
        remainders = [self._qr.project(build_pool([rows], 0.0, 0.0).rows).remainders for rows in row_chunks]
        lower = [
            [_multiply(left, right) for right in remainders[: i + 1]] for i, left in enumerate(remainders)
        ]
        correlations = [_multiply(rows, self._qr.residual) for rows in remainders]
        lower, correlations = jax.device_get((lower, correlations))
        indices = range(len(lower))
        gram = np.block([[lower[i][j] if j <= i else lower[j][i].T for j in indices] for i in indices])
        self._count_flops(len(gram), len(gram) // 4)
        return gram.astype(float), np.concatenate(correlations, dtype=float)

    def _build_pool(self, chunks: Sequence[Candidates], regularization: float) -> Pool:
        rows = []
        for chunk in chunks:
            padded = np.resize(chunk.parameters, (CHUNK_SIZE, chunk.parameters.shape[1]))
            rows.append(self._stream.evaluate_rows(self._families[chunk.family_index], padded, self.tiles))
        rows += [rows[0]] * (self._pool_chunk_count - len(rows))
        self._count_flops(CHUNK_SIZE * len(rows), CHUNK_SIZE * len(rows))
        regularization = max(regularization, MIN_REGULARIZATION * get_machine_epsilon())
        return build_pool(rows, regularization, self._min_row_norm)

    def _list_min_supports(self, chunks: Sequence[Candidates]) -> np.ndarray:
        """Return the minimum support of each row of a pool. It is infinite for padding."""
        min_supports = np.full((self._pool_chunk_count, CHUNK_SIZE), np.inf)
        for row, chunk in zip(min_supports, chunks, strict=False):
            row[: len(chunk.parameters)] = chunk.min_support
        return min_supports.ravel()

    def _register(self, chunks: Sequence[Candidates], pool_indices: np.ndarray) -> None:
        """Note the neurons of the next block, which are these rows of the pool of `chunks`."""
        chunk_indices, row_indices = np.divmod(pool_indices, CHUNK_SIZE)
        for chunk_index, (family, parameters, _) in enumerate(chunks):
            positions = np.flatnonzero(chunk_indices == chunk_index)
            unknown_indices = self.block_size * len(self._qr.blocks) + positions
            self.parameters[family] = np.vstack([self.parameters[family], parameters[row_indices[positions]]])
            self._unknown_indices[family] = np.append(self._unknown_indices[family], unknown_indices)

    def _count_flops(self, row_count: int, extra_column_count: int) -> None:
        column_count = self.block_size * len(self._qr.blocks) + extra_column_count
        self._stream.flop_count += 4 * row_count * column_count * count_equations(self.tiles)


@jit_arrays
def _multiply(left: Array, right: Array) -> Array:
    return left @ right.T
