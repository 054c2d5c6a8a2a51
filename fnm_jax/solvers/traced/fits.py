"""The least-squares fit on one refinement level, for the active members of a `vmap`."""

import dataclasses
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from fnm_jax.enrichment import tsqr
from fnm_jax.enrichment.pursuit import GreedySearch, select_neurons_greedily
from fnm_jax.forms.equations import Tile, get_targets, replace_targets
from fnm_jax.networks.chunked import NeuronSet
from fnm_jax.runtime.arrays import Array
from fnm_jax.runtime.batching import BatchMode, map_active_members
from fnm_jax.runtime.compiled import get_machine_epsilon

# The right-hand sides of the collocation equations, and of the zero-mean constraint.
type Targets = tuple[list[Array], list[Array]]


class CollocationMatrix(eqx.Module):
    """A least-squares problem without its right-hand side, so that `vmap` sees which members share it.

    The attributes are the arguments of `tsqr.factorize_equations`, with zero targets.
    """

    neurons: tuple[NeuronSet, ...]
    tile: Tile
    constraints: Tile
    min_row_norm: Array
    mesh: Mesh | None = eqx.field(static=True)

    @classmethod
    def build(
        cls,
        neurons: tuple[NeuronSet, ...],
        tile: Tile,
        constraints: Tile,
        min_row_norm: Array,
        mesh: Mesh | None,
    ) -> Self:
        """Build the matrix of these equations, and discard their targets."""
        clear_targets = lambda tile: replace_targets(tile, [jnp.zeros(len(equations)) for equations in tile])
        tile, constraints = clear_targets(tile), clear_targets(constraints)
        return cls(neurons, tile, constraints, jnp.maximum(min_row_norm, get_machine_epsilon()), mesh)

    @property
    def entry_count(self) -> int:
        """The number of matrix entries that the factorization holds at a time."""
        width = sum(len(family.parameters) for family in self.neurons)
        return width * (width + min(sum(map(len, self.tile)), tsqr.get_equations_per_tile(width)))

    def factorize(self, targets: Targets, batch_mode: BatchMode) -> tsqr.LinearSystem:
        """Return the triangular system for `targets`."""
        tile = replace_targets(self.tile, targets[0])
        constraints = replace_targets(self.constraints, targets[1])
        return tsqr.factorize_equations(
            self.neurons, tile, constraints, self.min_row_norm, self.mesh, batch_mode
        )

    def solve(self, targets: Targets, batch_mode: BatchMode) -> Array:
        """Return the least-squares coefficients, of shape (neurons,)."""
        return tsqr.back_substitute(self.factorize(targets, batch_mode))


def fit_coefficients(is_active: Array, matrix: CollocationMatrix, targets: Targets) -> Array:
    """Return the least-squares coefficients. They are unspecified where `is_active` is False."""
    return map_active_members(CollocationMatrix.solve, matrix.entry_count)(is_active, matrix, targets)


def transpose_fit(is_active: Array, matrix: CollocationMatrix, cotangent: Array) -> Targets:
    """Return the gradient of `cotangent` · `fit_coefficients` with respect to the targets."""

    def solve_adjoint(matrix: CollocationMatrix, cotangent: Array, batch_mode: BatchMode) -> Targets:
        batch_mode = max(batch_mode, BatchMode.SHARED_MATRIX)
        zero_targets = get_targets(matrix.tile), get_targets(matrix.constraints)
        return jax.vjp(lambda targets: matrix.solve(targets, batch_mode), zero_targets)[1](cotangent)[0]

    return map_active_members(solve_adjoint, matrix.entry_count)(is_active, matrix, cotangent)


def fit_greedily(
    is_active: Array, matrix: CollocationMatrix, targets: Targets, search: GreedySearch
) -> tuple[Array, Array]:
    """Replace the neurons of `matrix` by greedily selected ones. Return their parameters and coefficients."""

    def select_and_fit(inputs: Any, _: None, batch_mode: BatchMode) -> tuple[Array, Array]:
        matrix, targets, search = inputs
        (placeholders,) = matrix.neurons
        parameters = select_neurons_greedily(placeholders, search, replace_targets(matrix.tile, targets[0]))
        matrix = dataclasses.replace(matrix, neurons=(NeuronSet(placeholders.elements, parameters),))
        return parameters, matrix.solve(targets, batch_mode)

    # The neurons depend on the targets, so members with different targets share no matrix.
    return map_active_members(select_and_fit, matrix.entry_count)(is_active, (matrix, targets, search), None)
