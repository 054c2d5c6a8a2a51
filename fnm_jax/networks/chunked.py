"""Networks of static size for traced solves, with storage for every neuron that may be selected."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from fnm_jax.dictionaries.elements import Elements
from fnm_jax.networks.network import CHUNK_SIZE, Network
from fnm_jax.runtime.arrays import Array, apply_optimization_barrier, xp
from fnm_jax.runtime.batching import reduce_any_over_batch
from fnm_jax.runtime.compiled import map_tiles


class NeuronSet(NamedTuple):
    """The parameters of neurons of one family."""

    elements: Elements
    parameters: Array


class ChunkedNetwork(eqx.Module):
    """A network split along the first axis into chunks of `CHUNK_SIZE` neurons.

    A chunk is skipped if it is inactive in every batch member.
    """

    elements: Elements
    parameters: Array
    coefficients: Array
    is_active: Array

    @staticmethod
    def from_parameters(elements: Elements, parameters: Array, coefficients: Array) -> "ChunkedNetwork":
        """Split one network into chunks, all of which are active. `coefficients` may be stacked."""
        padding_count = -len(parameters) % CHUNK_SIZE
        parameters = xp.pad(parameters, [(0, padding_count), (0, 0)], mode="edge")
        stack_shape, chunk_count = coefficients.shape[:-1], len(parameters) // CHUNK_SIZE
        coefficients = xp.pad(coefficients, [(0, 0)] * len(stack_shape) + [(0, padding_count)])
        return ChunkedNetwork(
            elements,
            parameters.reshape(chunk_count, CHUNK_SIZE, -1),
            coefficients.reshape(*stack_shape, chunk_count, CHUNK_SIZE),
            np.ones(chunk_count, bool),
        )

    def sum_chunks(self, function: Callable[[Network], Array], *, differentiable: bool = True) -> Array:
        """Return the sum of `function` over the active chunks.

        With `differentiable=False` the loop visits only the active chunks, and has no reverse-mode
        derivative.
        """
        parameters = apply_optimization_barrier(self.parameters)
        is_active = reduce_any_over_batch(self.is_active)
        coefficients = jnp.asarray(self.coefficients)
        chunk_order = jnp.argsort(~is_active)
        evaluate_chunk = jax.jit(
            lambda chunk: function(Network(self.elements, parameters[chunk], coefficients[chunk]))
        )
        zero = jnp.zeros_like(jax.eval_shape(evaluate_chunk, chunk_order[0]))
        if not differentiable:
            return jax.lax.fori_loop(
                0, is_active.sum(), lambda index, total: total + evaluate_chunk(chunk_order[index]), zero
            )

        @jax.checkpoint
        def accumulate(total: Array, chunk: Array) -> tuple[Array, None]:
            add_chunk = lambda total: total + evaluate_chunk(chunk)
            return jax.lax.cond(is_active[chunk], add_chunk, lambda total: total, total), None

        return jax.lax.scan(accumulate, zero, chunk_order)[0]

    def jets(self, points: Array, order: int) -> Array:
        return self.sum_chunks(lambda network: network.jets(points, order))


def evaluate_partials(
    parts: Sequence[Network | ChunkedNetwork], points: Array, order: int, laplacians: int
) -> Array:
    """Return the partials of one order of Δ^laplacians of the sum of `parts`, of shape (partials, points)."""

    def evaluate_network(network: Network) -> Array:
        evaluate_elements = lambda tile: network.elements.partials(
            network.parameters, tile, order, laplacians
        )
        cost = len(network.parameters) * len(points) ** order
        return map_tiles(
            lambda tile: jnp.tensordot(network.coefficients, evaluate_elements(tile), 1), points, cost
        )

    return functools.reduce(
        jnp.add,
        (
            part.sum_chunks(evaluate_network, differentiable=False)
            if isinstance(part, ChunkedNetwork)
            else evaluate_network(part)
            for part in parts
        ),
    )
