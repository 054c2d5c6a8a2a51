"""The union of several element families.

The parameters of a neuron are the index of its family, followed by one block of parameters for each
family. Only the block of its family affects its value.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np

from fnm_jax.dictionaries.elements import Elements
from fnm_jax.dictionaries.manifolds import Manifold
from fnm_jax.domains.domain import Domain
from fnm_jax.runtime.arrays import Array


def build_union(families: Sequence[Elements], domain: Domain) -> "UnionElements":
    placeholder_parameters = tuple(
        family.manifold.sample_parameters(np.random.default_rng(0), domain.center[None], 1)[0]
        for family in families
    )
    return UnionElements(
        _UnionManifold(tuple(family.manifold for family in families), placeholder_parameters), tuple(families)
    )


class _UnionManifold(Manifold):
    manifolds: tuple[Manifold, ...]
    placeholder_parameters: tuple[np.ndarray, ...]  # arbitrary valid parameters of each family

    @property
    def columns(self) -> list[slice]:
        ends = 1 + np.cumsum([0, *map(len, self.placeholder_parameters)])
        return list(map(slice, ends[:-1].tolist(), ends[1:].tolist()))

    def sample_parameters(self, rng: np.random.Generator, points: np.ndarray, width: int) -> np.ndarray:
        return self._assign_random_families(
            rng, [manifold.sample_parameters(rng, points, width) for manifold in self.manifolds]
        )

    def sample_globally(self, rng: np.random.Generator, points: np.ndarray) -> np.ndarray:
        return self._assign_random_families(
            rng, [manifold.sample_globally(rng, points) for manifold in self.manifolds]
        )

    def _assign_random_families(self, rng: np.random.Generator, blocks: list[np.ndarray]) -> np.ndarray:
        return np.column_stack([rng.integers(len(blocks), size=len(blocks[0])), *blocks])

    def project(self, parameters: Array) -> Array:
        parts = (
            manifold.project(parameters[:, columns])
            for manifold, columns in zip(self.manifolds, self.columns, strict=True)
        )
        return jnp.hstack([parameters[:, :1], *parts])

    def is_resolved(self, parameters: Array, others: Array, point_count: int) -> Array:
        # The unused parameter blocks of a neuron are effectively random, so they do not fail this test.
        pairs = zip(self.manifolds, self.columns, strict=True)
        return jnp.all(
            jnp.stack(
                [
                    manifold.is_resolved(parameters[:, columns], others[:, columns], point_count)
                    for manifold, columns in pairs
                ]
            ),
            axis=0,
        )

    def separate_knots(self, parameters: np.ndarray, point_count: int) -> np.ndarray:
        separated = parameters.copy()
        for family_index, (manifold, columns) in enumerate(zip(self.manifolds, self.columns, strict=True)):
            rows = parameters[:, 0] == family_index
            separated[rows, columns] = manifold.separate_knots(parameters[rows, columns], point_count)
        return separated

    def tangent(self, parameters: Array, vectors: Array) -> Array:
        pairs = zip(self.manifolds, self.columns, strict=True)
        return jnp.hstack(
            [
                0 * vectors[:, :1],
                *(
                    manifold.tangent(parameters[:, columns], vectors[:, columns])
                    for manifold, columns in pairs
                ),
            ]
        )

    def get_tangent_bases(self, parameters: Array) -> Array:
        parts = [
            manifold.get_tangent_bases(parameters[:, columns])
            for manifold, columns in zip(self.manifolds, self.columns, strict=True)
        ]
        max_dimension = max(map(len, parts))
        padded = (jnp.pad(part, [(0, max_dimension - len(part)), (0, 0), (0, 0)]) for part in parts)
        return jnp.concatenate([jnp.zeros((max_dimension, len(parameters), 1)), *padded], axis=2)

    def get_step_scales(self, width: int) -> np.ndarray:
        return np.concatenate([[0], *(manifold.get_step_scales(width) for manifold in self.manifolds)])


class UnionElements(Elements):
    manifold: _UnionManifold = eqx.field()  # ty: ignore[incompatible-mutable-override]
    families: tuple[Elements, ...]

    def embed_parameters(self, family_index: int, parameters: Array) -> np.ndarray:
        """Return the union parameters of neurons of the family with index `family_index`."""
        rows = np.tile(
            np.concatenate([[family_index], *self.manifold.placeholder_parameters]), (len(parameters), 1)
        )
        rows[:, self.manifold.columns[family_index]] = parameters
        return rows

    def element(self, theta: Array, x: Array) -> Array:
        return self.partials(theta[None], x[:, None], 0).reshape(())

    def partials(self, parameters: Array, points: Array, order: int, laplacians: int = 0) -> Array:
        return self._sum_over_families(
            parameters,
            lambda family, block, mask: (
                family.partials(block, points, order, laplacians) * mask[:, None, None]
            ),
        )

    def combine(self, parameters: Array, coefficients: Array, points: Array, order: int) -> Array:
        return self._sum_over_families(
            parameters, lambda family, block, mask: family.combine(block, coefficients * mask, points, order)
        )

    def contract(
        self, parameters: Array, points: Array, weights: Array, order: int, laplacians: int = 0
    ) -> Array:
        return self._sum_over_families(
            parameters,
            lambda family, block, mask: (
                family.contract(block, points, weights, order, laplacians) * mask[:, None]
            ),
        )

    def smooth_parameter_gradient(self, smoothing_width: Array) -> Self:
        return dataclasses.replace(
            self,
            families=tuple(family.smooth_parameter_gradient(smoothing_width) for family in self.families),
        )

    def _sum_over_families(
        self, parameters: Array, evaluate_family: Callable[[Elements, Array, Array], Array]
    ) -> Array:
        pairs = enumerate(zip(self.families, self.manifold.columns, strict=True))
        first, *others = (
            evaluate_family(family, parameters[:, columns], parameters[:, 0] == index)
            for index, (family, columns) in pairs
        )
        return sum(others, first)
