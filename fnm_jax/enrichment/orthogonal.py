"""The compiled rounds of the block orthogonal greedy algorithm in the weak form."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fnm_jax.dictionaries.elements import Elements
from fnm_jax.enrichment.basis import Basis
from fnm_jax.enrichment.projection import GalerkinIterate, Span, take_descent_step
from fnm_jax.enrichment.selection import BlockSelector, SearchOptions
from fnm_jax.forms.energy_sketch import EnergySketch
from fnm_jax.forms.form import Form
from fnm_jax.runtime.arrays import Array
from fnm_jax.runtime.compiled import jit_with_donation, jit_with_full_precision


class RoundInput(NamedTuple):
    """The inputs of one round, or of several along a leading axis.

    Attributes:
        pool: the parameters of random candidates, of shape (pool size, q).
        step_scales: the length of the ascent's first step along each parameter, of shape (q,).
        max_new_neurons: the largest number of neurons to append, or zero in padding after the last round.
    """

    pool: Array
    step_scales: Array
    max_new_neurons: Array | int


class RoundResult(NamedTuple):
    """The iterate after one round, or after each of several along a leading axis.

    Attributes:
        size: the number of neurons.
        coefficients: shape (capacity,).
        energy_decrease: the decrease in the sampled energy during the round.
    """

    size: Array
    coefficients: Array
    energy_decrease: Array


class _RoundState(NamedTuple):
    basis: Basis
    iterate: GalerkinIterate
    complement: Array | None


@jit_with_donation
def run_rounds(
    inputs: tuple[Form, EnergySketch, Elements, SearchOptions, GalerkinIterate, RoundInput, Array | None],
    basis: Basis,
) -> tuple[Basis, GalerkinIterate, RoundResult]:
    """Run greedy rounds, each of which appends one block of neurons and takes one descent step.

    That step is preconditioned by the basis, and misses the projection by a few percent of the round's
    decrease in energy. The next round recovers the difference.

    Args:
        inputs: the convex form, its sketch, the dictionary, the search options, the current iterate, the
            stacked inputs of the rounds, and the result of `draw_random_signs`.
        basis: the basis of the current neurons. Its memory is donated to the result.

    Returns:
        The basis and the iterate after the last round, and the stacked results of all rounds.
    """
    form, sketch, elements, options, iterate, round_inputs, random_signs = inputs

    def run_round(state: _RoundState, round_input: RoundInput) -> tuple[_RoundState, Array]:
        basis, iterate, complement = state
        residual_coordinates = basis.expansion @ iterate.residual
        residual = form.residual(iterate.jets)
        selector = BlockSelector(elements, sketch, basis, residual, residual_coordinates, options, complement)
        block = selector.select_block(round_input.pool, round_input.step_scales)
        indices = basis.size + jnp.arange(options.block_size)
        residuals = jnp.asarray(iterate.residual).at[indices].set(block.residuals, mode="drop")
        count = jnp.minimum(block.useful_count, round_input.max_new_neurons)
        basis = basis.append_neurons(block.parameters, block.decomposition, count)
        if complement is not None:
            new_vectors = jnp.take(basis.vectors, indices, axis=0, mode="fill", fill_value=0)
            complement -= (complement @ new_vectors.T) @ new_vectors
        direction = basis.expansion @ residuals
        span = Span(elements, basis.parameters, basis.expansion)
        iterate, step_length = take_descent_step(form, span, iterate, direction)
        return _RoundState(basis, iterate, complement), step_length * (direction @ direction) / 2

    def run_and_record_round(
        index: Array, carry: tuple[_RoundState, RoundResult]
    ) -> tuple[_RoundState, RoundResult]:
        state, results = carry
        state, energy_decrease = run_round(state, jax.tree.map(lambda array: array[index], round_inputs))
        result = RoundResult(state.basis.size, state.iterate.coefficients, energy_decrease)
        return state, jax.tree.map(lambda stack, row: stack.at[index].set(row), results, result)

    complement = None
    if random_signs is not None:
        random_vectors = random_signs.astype(basis.vectors.dtype) / len(random_signs) ** 0.5
        complement = basis.decompose_vectors(random_vectors).remainders
    max_rounds = len(round_inputs.pool)
    results = RoundResult(
        jnp.zeros(max_rounds, int), jnp.zeros((max_rounds, basis.capacity)), jnp.zeros(max_rounds)
    )
    round_count = jnp.count_nonzero(round_inputs.max_new_neurons)
    initial = _RoundState(basis, iterate, complement), results
    final, results = jax.lax.fori_loop(0, round_count, run_and_record_round, initial)
    return final.basis, final.iterate, results


def draw_random_signs(options: SearchOptions, basis: Basis, rng: np.random.Generator) -> np.ndarray | None:
    """Return the entries ±1 that `run_rounds` builds `BlockSelector.complement` from, if it needs one."""
    if not options.complement_rank:
        return None
    return 2 * rng.integers(2, size=(options.complement_rank, basis.vectors.shape[1]), dtype=np.int8) - 1


@jit_with_full_precision
def build_basis(
    sketch: EnergySketch, elements: Elements, parameters: Array, size: Array, segment_count: int
) -> Basis:
    """Return the basis of the first `size` neurons of `parameters`, which has shape (capacity, q)."""
    empty = Basis.build_empty(parameters, sketch.buckets, segment_count)
    return empty.append_placeholders(lambda parameters: sketch.rows(elements, parameters), size)
