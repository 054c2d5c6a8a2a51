"""Collocation equations sorted by subdomain, so that each neuron is evaluated on its own subdomain alone."""

import collections
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import scipy.sparse

from fnm_jax.dictionaries.elements import Elements
from fnm_jax.forms.equations import Equations, Tile
from fnm_jax.networks.network import CHUNK_SIZE, SUBDOMAIN_TILE_POINTS, iterate_chunks
from fnm_jax.runtime.arrays import Array
from fnm_jax.runtime.compiled import jit_arrays


class SubdomainEquations(NamedTuple):
    """The terms of the equations that are evaluated in one subdomain.

    Attributes:
        indices: the sorted indices of those equations.
        tiles: the terms, at SUBDOMAIN_TILE_POINTS points each.
        summation: adds the values at the points of all tiles to their equations. Padding has no entry.
    """

    indices: np.ndarray
    tiles: list[Equations]
    summation: scipy.sparse.csr_array

    def evaluate_rows(self, elements: Elements, parameters: np.ndarray) -> np.ndarray:
        """Return the left-hand sides for neurons of this subdomain, of shape (neurons, equations)."""
        if not (self.tiles and len(parameters)):
            return np.zeros((len(parameters), len(self.indices)))
        chunks = iterate_chunks(CHUNK_SIZE, parameters)
        blocks = [[_evaluate_columns(tile, elements, chunk) for tile in self.tiles] for (chunk,) in chunks]
        columns = np.hstack([self.summation @ np.concatenate(tiles, dtype=float) for tiles in blocks])
        return columns.T[: len(parameters)]


def split_by_subdomain(
    tiles: Sequence[Tile], subdomain_count: int, component_count: int
) -> list[SubdomainEquations]:
    """Return the terms of each subdomain. Equations are numbered through all `tiles`, in NumPy."""
    parts: list[list[Equations]] = [[] for _ in range(subdomain_count)]
    point_equations = [[np.zeros(0, int)] for _ in range(subdomain_count)]
    for terms, equation_indices in _merge_alike(_iterate_terms(tiles)):
        is_used = np.any([term.weights.any(axis=0) for term in terms.terms], axis=0)
        labels = np.where(is_used, terms.points[-1].astype(int) // component_count, subdomain_count)
        order = np.argsort(labels, kind="stable")
        leaves, structure = jax.tree.flatten(terms)
        for label, points in enumerate(
            np.split(order, np.searchsorted(labels[order], 1 + np.arange(subdomain_count)))[:-1]
        ):
            for (chunk,) in iterate_chunks(SUBDOMAIN_TILE_POINTS, points):
                parts[label].append(structure.unflatten([leaf.take(chunk, axis=-1) for leaf in leaves]))
            padding = 0, -len(points) % SUBDOMAIN_TILE_POINTS
            point_equations[label].append(np.pad(equation_indices[points], padding, constant_values=-1))
    return [
        _build_subdomain(part, np.concatenate(indices))
        for part, indices in zip(parts, point_equations, strict=True)
    ]


def _iterate_terms(tiles: Sequence[Tile]) -> Iterator[tuple[Equations, np.ndarray]]:
    """Yield uncoupled terms, with the index of the equation that each of their points belongs to."""
    start = 0
    for equations in (equations for tile in tiles for equations in tile if len(equations)):
        indices, side = start + np.arange(len(equations)), equations
        start += len(equations)
        while side is not None:
            point_count = side.points.shape[1]
            if side.terms:
                terms = Equations(side.points, side.terms, np.zeros(point_count))
                yield terms, np.repeat(indices, point_count // len(indices))
            side = side.coupled_equations


def _merge_alike(parts: Iterator[tuple[Equations, np.ndarray]]) -> list[tuple[Equations, np.ndarray]]:
    """Concatenate the parts whose terms have the same derivatives."""
    groups = collections.defaultdict[Any, list[Any]](list)
    for part in parts:
        groups[tuple((term.order, term.laplacians, len(term.weights)) for term in part[0].terms)].append(part)
    return [
        jax.tree.map(lambda *leaves: np.concatenate(leaves, axis=-1), *group) for group in groups.values()
    ]


def _build_subdomain(tiles: list[Equations], point_equations: np.ndarray) -> SubdomainEquations:
    points = np.flatnonzero(point_equations >= 0)
    indices, positions = np.unique(point_equations[points], return_inverse=True)
    shape = len(indices), len(point_equations)
    return SubdomainEquations(
        indices, tiles, scipy.sparse.csr_array((np.ones(len(points)), (positions, points)), shape)
    )


@jit_arrays
def _evaluate_columns(equations: Equations, elements: Elements, parameters: Array) -> Array:
    return equations.rows(elements, parameters).T
