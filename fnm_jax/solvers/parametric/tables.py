"""Tables of a basis at collocation points, with which a member's operator is a few matrix products.

A member's operator is a reference operator plus a perturbation. The perturbation has one table for each term
whose weights depend on the member, and all members share those tables.
"""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from fnm_jax.dictionaries.elements import Elements
from fnm_jax.forms.equations import Equations, Tile
from fnm_jax.networks.chunked import NeuronSet
from fnm_jax.networks.network import CHUNK_SIZE, iterate_chunks
from fnm_jax.runtime import threads
from fnm_jax.runtime.arrays import Array, xp
from fnm_jax.runtime.compiled import get_machine_epsilon, jit_arrays
from fnm_jax.solvers.parametric.sampling import iterate_member_terms

# Partials are tabulated on so many points at a time, so that their kernel compiles once.
POINTS_PER_CALL = 256
# Weights that differ by at most so many machine epsilons are equal.
CONSTANT_WEIGHT_EPSILONS = 16


class TermLayout(NamedTuple):
    """The table of one term has shape (partials, equations, points per equation), flattened."""

    partial_count: int
    equation_count: int
    points_per_equation: int

    @property
    def size(self) -> int:
        return self.partial_count * self.equation_count * self.points_per_equation


class GroupLayout(NamedTuple):
    """One group of equations, and its tabulated terms."""

    equation_count: int
    terms: tuple[TermLayout, ...]


# An `eqx.Module` would build a module for each method call, which the iteration on the host would notice.
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class OperatorTables:
    """The operators of all members on one set of equations. The first axis of a table runs over functions.

    Attributes:
        reference: the rows of the reference operator, of shape (functions, equations).
        partials: the derivatives that the tabulated terms weight, of shape (functions, entries).
        reference_weights: the weight of each entry in the reference operator.
        constant_weights: the reference's weights in the terms that are not tabulated, since they were equal
            in all sample members.
        is_tabulated: for each term whose weights are traced, whether it has a table.
        layout: for each tile, how its entries add up to equations.
    """

    reference: Array
    partials: Array
    reference_weights: Array
    constant_weights: Array
    is_tabulated: tuple[bool, ...] = dataclasses.field(metadata={"static": True})
    layout: tuple[tuple[GroupLayout, ...], ...] = dataclasses.field(metadata={"static": True})

    def compute_deviations(self, tiles: Sequence[Tile], member_count: int) -> Array:
        """Return the members' weights minus the reference's, of shape (members, entries)."""
        return _stack_weights(tiles, self.is_tabulated, member_count) - self.reference_weights[None]

    def covers(self, tiles: Sequence[Tile], member_count: int) -> Array:
        """Return for each member whether it equals the reference in all terms that have no table."""
        weights = _stack_weights(tiles, [not flag for flag in self.is_tabulated], member_count)
        return ~_is_varying(weights, self.constant_weights).any(axis=1)

    def apply(self, deviations: Array, coordinates: Array) -> Array:
        """Return the left-hand sides of functions with `coordinates`, of shape (members, equations)."""
        rows = coordinates @ self.reference
        return rows + self.apply_perturbation(deviations, coordinates) if deviations.size else rows

    def apply_perturbation(self, deviations: Array, coordinates: Array) -> Array:
        """Return what the members' `deviations` add to those left-hand sides."""
        entries = (coordinates @ self.partials) * deviations
        start, runs = 0, []
        # Equal tiles are summed together, so that the number of operations does not grow with their count.
        for groups, tiles in itertools.groupby(self.layout):
            tile_count, tile_size = len([*tiles]), sum(term.size for group in groups for term in group.terms)
            run = entries[:, start : start + tile_count * tile_size].reshape(
                len(entries), tile_count, tile_size
            )
            runs.append(_sum_terms(groups, run).reshape(len(entries), -1))
            start += tile_count * tile_size
        return xp.hstack(runs) if len(runs) > 1 else runs[0]

    def select_functions(self, functions: slice) -> Self:
        """Return the tables of some of the functions."""
        return dataclasses.replace(
            self, reference=self.reference[functions], partials=self.partials[functions]
        )

    def convert(self, dtype: Any) -> Self:
        """Return the tables in another floating-point type."""
        return dataclasses.replace(
            self, reference=self.reference.astype(dtype), partials=self.partials.astype(dtype)
        )

    def select_varying_terms(self, deviations: Array, *, keeps_all_terms: bool) -> tuple[Self, np.ndarray]:
        """Keep the terms that have `deviations`, and their equations. Also return their entries' indices."""
        sizes = [term.size for tile in self.layout for group in tile for term in group.terms]
        is_varying = _is_varying(deviations + self.reference_weights, self.reference_weights).any(axis=0)
        parts = np.split(is_varying | keeps_all_terms, np.cumsum(sizes, dtype=int))[:-1]
        is_kept = [bool(part.any()) for part in parts]
        flags = iter(is_kept)
        keep_terms = lambda group: group._replace(terms=tuple(term for term in group.terms if next(flags)))
        tiles = [[*map(keep_terms, tile)] for tile in self.layout]
        layout = tuple(tuple(group for group in tile if group.terms) for tile in tiles)
        groups = [group for tile in tiles for group in tile]
        has_terms = np.repeat(
            [bool(group.terms) for group in groups], [group.equation_count for group in groups]
        )
        entries = np.flatnonzero(np.repeat(is_kept, sizes))
        reference = np.compress(has_terms, self.reference, axis=1)
        partials = np.take(self.partials, entries, axis=1)
        return dataclasses.replace(self, reference=reference, partials=partials, layout=layout), entries

    def combine_functions(self, coefficients: np.ndarray) -> Self:
        """Return the tables of linear combinations, with one row of `coefficients` for each."""
        reference, partials = (
            threads.multiply(coefficients, table) for table in (self.reference, self.partials)
        )
        return dataclasses.replace(self, reference=reference, partials=partials)


def _stack_weights(tiles: Sequence[Tile], is_selected: Sequence[bool], member_count: int) -> Array:
    terms = [term for tile in tiles for group in tile for _, term in iterate_member_terms(group)]
    weights = [term.weights.reshape(member_count, -1) for term in itertools.compress(terms, is_selected)]
    return xp.hstack([np.zeros((member_count, 0)), *weights])


def _is_varying(weights: Any, reference_weights: Any) -> Array:
    bounds = CONSTANT_WEIGHT_EPSILONS * get_machine_epsilon() * abs(reference_weights[None])
    return abs(weights - reference_weights[None]) > bounds


def _sum_terms(groups: Sequence[GroupLayout], entries: Array) -> Array:
    """Add up the `entries` of tiles, from shape (members, tiles, entries) to (members, tiles, equations)."""
    batch_shape, start, totals = entries.shape[:2], 0, [entries[..., :0]]
    for group in groups:
        summands = []
        for term in group.terms:
            block = entries[..., start : start + term.size].reshape(*batch_shape, *term)
            summands.append(
                block[:, :, 0, :, 0] if term.size == term.equation_count else xp.einsum("mtpek->mte", block)
            )
            start += term.size
        zeros = np.broadcast_to(np.zeros((), entries.dtype), (*batch_shape, group.equation_count))
        totals.append(functools.reduce(operator.add, summands) if summands else zeros)
    return xp.concatenate(totals, axis=2)


def tabulate_operators(
    neurons: Sequence[NeuronSet],
    reference_rows: np.ndarray,
    tiles: Sequence[Tile],
    is_valid: np.ndarray,
    *,
    keeps_constant_terms: bool,
) -> OperatorTables:
    """Tabulate `neurons` for the members' `tiles`, whose mean over the valid members is the reference.

    A term that is equal in all of them gets a table only if `keeps_constant_terms` is set.
    """
    partials: list[Any] = [np.zeros((len(reference_rows), 0))]
    weights: dict[bool, list[Any]] = {True: [np.zeros(0)], False: [np.zeros(0)]}
    is_tabulated = list[bool]()

    def tabulate_group(equations: Equations) -> GroupLayout:
        equation_count, terms = equations.target.shape[-1], []
        for points, term in iterate_member_terms(equations):
            member_weights = term.weights[is_valid].reshape(is_valid.sum(), -1)
            mean_weights = member_weights.mean(axis=0)
            is_tabulated.append(keeps_constant_terms or bool(_is_varying(member_weights, mean_weights).any()))
            weights[is_tabulated[-1]].append(mean_weights)
            if is_tabulated[-1]:
                partials.append(tabulate_partials(neurons, points, term.order, term.laplacians))
                terms.append(
                    TermLayout(term.weights.shape[1], equation_count, points.shape[1] // equation_count)
                )
        return GroupLayout(equation_count, tuple(terms))

    layout = tuple(tuple(map(tabulate_group, tile)) for tile in tiles)
    arrays = np.hstack(partials), np.hstack(weights[True]), np.hstack(weights[False])
    return OperatorTables(reference_rows, *arrays, tuple(is_tabulated), layout)


def tabulate_partials(
    neurons: Sequence[NeuronSet], points: np.ndarray, order: int, laplacians: int = 0
) -> np.ndarray:
    """Return the partials of one order of Δ^laplacians of each neuron, of shape (neurons, partials · points).

    `points` has shape (d, points), with a last row of labels if there are subdomains.
    """
    point_chunks = [np.ascontiguousarray(chunk.T) for (chunk,) in iterate_chunks(POINTS_PER_CALL, points.T)]
    tables = []
    for elements, parameters in neurons:
        for index, (chunk,) in enumerate(iterate_chunks(CHUNK_SIZE, parameters)):
            blocks = [_evaluate_partials(elements, chunk, part, order, laplacians) for part in point_chunks]
            table = np.concatenate(jax.device_get(blocks), axis=2)
            tables.append(table[: len(parameters) - index * CHUNK_SIZE, :, : points.shape[1]])
    return np.concatenate(tables).reshape(sum(map(len, tables)), -1)


@jit_arrays(static_argnames=("order", "laplacians"))
def _evaluate_partials(
    elements: Elements, parameters: Array, points: Array, order: int, laplacians: int
) -> Array:
    return elements.partials(parameters, points, order, laplacians)
