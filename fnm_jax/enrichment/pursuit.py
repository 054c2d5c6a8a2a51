"""The block orthogonal greedy algorithm on collocation equations, in one `lax.scan`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from fnm_jax.dictionaries.elements import Elements
from fnm_jax.dictionaries.manifolds import Manifold
from fnm_jax.enrichment.basis import Basis
from fnm_jax.enrichment.selection import BlockSelector, SearchOptions
from fnm_jax.forms.equations import Equations, assemble_rows
from fnm_jax.networks.chunked import NeuronSet
from fnm_jax.runtime.arrays import Array

MIN_ROUND_COUNT = 8
MAX_BLOCK_SIZE = 16
# The search runs on a random subset of about this many equations per neuron.
MAX_ROWS_PER_NEURON = 32
# That subset keeps at least this many equations of each set.
MIN_ROWS_PER_EQUATION_SET = 64


class GreedySearch(eqx.Module):
    """The random inputs of every round of a greedy search.

    Attributes:
        pools: the parameters of the candidates, of shape (rounds, pool size, q).
        step_scales: the length of the ascent's first step along each parameter, of shape (rounds, q).
        options: the settings of each round.
    """

    pools: Array
    step_scales: Array
    options: SearchOptions = eqx.field(static=True)

    @staticmethod
    def build_random(
        manifold: Manifold,
        rng: np.random.Generator,
        sample_points: Callable[[int], np.ndarray],
        width: int,
        *,
        by_energy: bool,
    ) -> "GreedySearch":
        """Draw the search for `width` neurons. `sample_points(n)` returns n points of the domain, as rows."""
        block_size = int(np.clip(width // MIN_ROUND_COUNT, 1, MAX_BLOCK_SIZE))
        options = SearchOptions(
            block_size,
            start_count=4 + 3 * block_size // 2,
            pool_size=32 + 4 * block_size,
            by_energy=by_energy,
        )
        sizes = range(block_size, width + block_size, block_size)
        pools = [manifold.sample_parameters(rng, sample_points(options.pool_size), size) for size in sizes]
        step_scales = [manifold.get_step_scales(size) for size in sizes]
        return GreedySearch(np.array(pools), np.array(step_scales), options)


class _CollocationAdapter(NamedTuple):
    """Collocation equations with the interfaces of both `EnergySketch` and `Functional`.

    Attributes:
        equation_sets: the equations.
        residual: the residual of each equation.
    """

    equation_sets: list[Equations]
    residual: Array

    @property
    def interior_count(self) -> int:
        return len(self.residual)

    @property
    def points(self) -> Array:
        return self.equation_sets[0].points

    def rows(self, elements: Elements, parameters: Array) -> Array:
        return assemble_rows(self.equation_sets, elements, parameters)

    def __call__(self, elements: Elements, parameters: Array) -> Array:
        return self.rows(elements, parameters) @ self.residual


def select_neurons_greedily(
    placeholders: NeuronSet, search: GreedySearch, equation_sets: list[Equations]
) -> Array:
    """Select neurons greedily, to minimize the least-squares residual of the equations.

    Args:
        placeholders: the dictionary, and one valid neuron for each that is to be selected.
        search: the candidates of each round.
        equation_sets: the equations, with their right-hand sides.

    Returns:
        Parameters of shape (neurons, q). Placeholders remain where no candidate reduced the residual.
    """
    elements = placeholders.elements
    width = len(placeholders.parameters)
    equation_sets = _subsample_equations(equation_sets, MAX_ROWS_PER_NEURON * width)
    target = jnp.concatenate([equations.target for equations in equation_sets])

    def run_round(basis: Basis, round_input: tuple[Array, Array]) -> tuple[Basis, None]:
        _, remainders = basis.decompose_rows(target[None])
        adapter: Any = _CollocationAdapter(equation_sets, remainders[0, : len(target)])
        selector = BlockSelector(elements, adapter, basis, adapter, jnp.zeros(width), search.options)
        block = selector.select_block(*round_input)
        count = jnp.minimum(block.useful_count, width - basis.size)
        return basis.append_neurons(block.parameters, block.decomposition, count), None

    empty = Basis.build_empty(placeholders.parameters, len(target))
    basis, _ = jax.lax.scan(run_round, empty, (search.pools, search.step_scales))
    return basis.parameters


def _subsample_equations(equation_sets: list[Equations], max_rows: int) -> list[Equations]:
    """Return a random subset of about `max_rows` equations, in which each set keeps its total weight."""
    stride = sum(len(equations.target) for equations in equation_sets) // max_rows

    def subsample_set(equations: Equations) -> Equations:
        count = len(equations.target)
        subset_size = max(min(count, MIN_ROWS_PER_EQUATION_SET), count // stride)
        indices = np.random.default_rng(0).choice(count, subset_size, replace=False)
        return jax.tree.map(lambda array: array[..., indices], equations).scale_by(
            np.sqrt(count / subset_size)
        )

    return equation_sets if stride < 2 else [subsample_set(equations) for equations in equation_sets]
