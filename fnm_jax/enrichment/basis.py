"""An orthonormal basis of the span of the selected neurons, by block Gram–Schmidt with regularization."""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular

from fnm_jax.networks.network import CHUNK_SIZE
from fnm_jax.runtime.arrays import Array
from fnm_jax.runtime.compiled import get_machine_epsilon

# A basis vector with more of its squared norm in the regularization belongs to a dependent neuron.
MAX_REGULARIZED_FRACTION = 0.1


def get_relative_regularization() -> float:
    """Return the Tikhonov weight of a coefficient per norm of its neuron. It is above the rounding error."""
    epsilon = get_machine_epsilon()
    return 50 * epsilon if epsilon < 1e-10 else 4 * epsilon


class Decomposition(NamedTuple):
    """Rows split into their parts in a span and orthogonal to it.

    Attributes:
        coordinates: those in the orthonormal basis, of shape (count, capacity).
        remainders: the orthogonal parts, of shape (count, row length + capacity).
    """

    coordinates: Array
    remainders: Array


class Basis(eqx.Module):
    """An orthonormal basis in arrays of a fixed capacity.

    A neuron is represented by its row: a vector whose dot products approximate the energy inner product.
    No Gram matrix is formed, since that would lose half the digits.

    Attributes:
        parameters: shape (capacity, q). Those past `size` are valid placeholders.
        vectors: shape (capacity, row length + capacity), orthonormal up to `size` and zero after it.
            Vector i is the row of Σⱼ expansion[i, j] · neuron j, followed by expansion[i] · regularization.
        regularization: the Tikhonov weight of each neuron's coefficient, of shape (capacity,).
        size: the number of neurons, as a scalar array.
        segment_count: products take `vectors` in this many equal segments, and skip the unused ones. It
            divides the capacity.
    """

    parameters: Array
    vectors: Array
    regularization: Array
    size: Array
    segment_count: int = eqx.field(static=True, default=1)

    @staticmethod
    def build_empty(parameters: Array, row_length: int, segment_count: int = 1) -> "Basis":
        """Return a basis of no neurons, with placeholder `parameters` of shape (capacity, q)."""
        capacity = len(parameters)
        vectors = jnp.zeros((capacity, row_length + capacity))
        return Basis(parameters, vectors, jnp.ones(capacity), jnp.zeros((), int), segment_count)

    @property
    def capacity(self) -> int:
        """The largest number of neurons."""
        return len(self.regularization)

    @property
    def expansion(self) -> Array:
        """Row i holds the neurons' coefficients in basis function i, or zeros if neuron i is dependent."""
        regularized = self.vectors[:, -self.capacity :]
        is_independent = (regularized**2).sum(axis=1, keepdims=True) < MAX_REGULARIZED_FRACTION
        return jnp.where(is_independent, regularized / self.regularization[None], 0.0)

    def decompose_rows(self, rows: Array) -> Decomposition:
        """Split `rows`, of shape (count, row length), into their parts in the span and orthogonal to it."""
        return self.decompose_vectors(jnp.pad(rows, [(0, 0), (0, self.capacity)]))

    def decompose_vectors(self, vectors: Array) -> Decomposition:
        """Split `vectors` as `decompose_rows` does. They have shape (count, row length + capacity)."""
        if self.segment_count == 1:
            coordinates = vectors @ self.vectors.T
            return Decomposition(coordinates, vectors - coordinates @ self.vectors)
        segment_size = self.capacity // self.segment_count

        def subtract_segment(index: Array, parts: Decomposition) -> Decomposition:
            offset = index * segment_size
            segment = jax.lax.dynamic_slice_in_dim(self.vectors, offset, segment_size)
            coordinates = parts.remainders @ segment.T
            return Decomposition(
                jax.lax.dynamic_update_slice_in_dim(parts.coordinates, coordinates, offset, axis=1),
                parts.remainders - coordinates @ segment,
            )

        initial = Decomposition(jnp.zeros((len(vectors), self.capacity)), vectors)
        return jax.lax.fori_loop(0, -(-self.size // segment_size), subtract_segment, initial)

    def append_placeholders(self, compute_rows: Callable[[Array], Array], size: Array) -> "Basis":
        """Return the basis of the first `size` rows of `parameters`, which `compute_rows` sketches."""

        def append_chunk(basis: Basis) -> Basis:
            indices = jnp.minimum(basis.size + jnp.arange(CHUNK_SIZE), self.capacity - 1)
            parameters = jnp.asarray(self.parameters)[indices]
            count = jnp.minimum(CHUNK_SIZE, size - basis.size)
            return basis.append_neurons(parameters, basis.decompose_rows(compute_rows(parameters)), count)

        return jax.lax.while_loop(lambda basis: basis.size < size, append_chunk, self)

    def append_neurons(self, parameters: Array, decomposition: Decomposition, count: Array) -> "Basis":
        """Return the basis with the first `count` neurons of a block, by Gram–Schmidt applied twice.

        Args:
            parameters: shape (block, q).
            decomposition: that of the neurons' rows in this basis, which is the first of the two passes.
            count: a scalar, at most the block size and the remaining capacity.
        """
        import chex  # it imports pytest, which is slow

        block_size = len(parameters)
        chex.assert_shape(decomposition.remainders, (block_size, self.vectors.shape[1]))
        is_used = jnp.arange(block_size) < count
        indices = jnp.where(is_used, self.size + jnp.arange(block_size), self.capacity)
        norms = jnp.linalg.norm(jnp.hstack(decomposition), axis=1)
        regularization = get_relative_regularization() * jnp.where(norms > 0, norms, 1.0)
        # The earlier vectors are zero in the new neurons' regularized columns, so those need no projection.
        regularized = jax.nn.one_hot(indices, self.capacity) * regularization[:, None]
        block = jnp.asarray(decomposition.remainders).at[:, -self.capacity :].add(regularized)
        block = jnp.where(is_used[:, None], block, 0.0)

        def orthonormalize_block(pass_index: Array, block: Array) -> Array:
            block = jax.lax.cond(
                pass_index > 0, lambda: self.decompose_vectors(block).remainders, lambda: block
            )
            # Applying R⁻¹, instead of taking Q, keeps the relative accuracy of the regularized columns.
            r_factor = jnp.linalg.qr(block.T, mode="r") + jnp.diag(~is_used)
            return solve_triangular(r_factor, jnp.eye(block_size), trans="T") @ block

        def insert_rows(array: Array, new_rows: Array) -> Array:
            return jnp.asarray(array).at[indices].set(new_rows, mode="drop")

        block = jax.lax.fori_loop(0, 2, orthonormalize_block, block)
        return Basis(
            insert_rows(self.parameters, parameters),
            insert_rows(self.vectors, block),
            insert_rows(self.regularization, regularization),
            self.size + count,
            self.segment_count,
        )
