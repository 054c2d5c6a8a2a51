"""The trial spaces of all refinement levels, packed so that one flat array holds their coefficients."""

import dataclasses
from collections.abc import Sequence
from typing import Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np

from fnm_jax.networks.chunked import ChunkedNetwork, NeuronSet
from fnm_jax.networks.network import CHUNK_SIZE
from fnm_jax.runtime.arrays import Array

# The index of a family, and the start and stop of one level's neurons within that family.
type Span = tuple[int, int, int]


class PackedTrialSpaces(eqx.Module):
    """The neurons of all levels, grouped by family.

    Attributes:
        families: each level's neurons in a family are padded to whole chunks by repeating the last one.
        spans: for each level, the location of its neurons in each family that it uses.
    """

    families: tuple[NeuronSet, ...]
    spans: tuple[tuple[Span, ...], ...] = eqx.field(static=True)

    @classmethod
    def pack(cls, levels: Sequence[Sequence[NeuronSet]]) -> Self:
        """Pack the neurons of each level. Sets with the same `elements` object form one family."""
        elements = {id(neurons.elements): neurons.elements for level in levels for neurons in level}
        blocks = [list[np.ndarray]() for _ in elements]
        spans = list[tuple[Span, ...]]()
        for level in levels:
            level_spans = list[Span]()
            for neurons in level:
                family_index = [*elements].index(id(neurons.elements))
                count = len(neurons.parameters)
                start = sum(map(len, blocks[family_index]))
                level_spans.append((family_index, start, start + count))
                padding = [(0, -count % CHUNK_SIZE), (0, 0)]
                blocks[family_index].append(np.pad(neurons.parameters, padding, mode="edge"))
            spans.append(tuple(level_spans))
        return cls(tuple(map(NeuronSet, elements.values(), map(np.vstack, blocks))), tuple(spans))

    @property
    def _family_offsets(self) -> np.ndarray:
        return np.cumsum([0, *(len(family.parameters) for family in self.families)])

    @property
    def level_indices(self) -> np.ndarray:
        """The level of each entry of the flat coefficient array, or −1 for padding."""
        indices = np.full(self._family_offsets[-1], -1)
        for level in range(len(self.spans)):
            indices[self.get_coefficient_indices(level)] = level
        return indices

    def get_coefficient_indices(self, level: int) -> np.ndarray:
        """Return the indices of one level's coefficients in the flat array."""
        offsets = self._family_offsets
        return np.concatenate([offsets[family] + np.arange(*bounds) for family, *bounds in self.spans[level]])

    def get_neurons(self, level: int) -> tuple[NeuronSet, ...]:
        """Return one level's neurons, without padding."""
        return tuple(
            NeuronSet(self.families[family].elements, self.families[family].parameters[start:stop])
            for family, start, stop in self.spans[level]
        )

    def replace_parameters(self, parameters: Array | None) -> Self:
        """Return a copy whose first family has these `parameters`. None changes nothing."""
        if parameters is None:
            return self
        first, *others = self.families
        return dataclasses.replace(self, families=(NeuronSet(first.elements, parameters), *others))

    def build_networks(self, coefficients: Array, levels: Array) -> list[ChunkedNetwork]:
        """Return one network for each family, in which only the chunks of `levels` are active."""
        offsets = self._family_offsets
        is_active = jnp.isin(self.level_indices[::CHUNK_SIZE], levels)
        return [
            ChunkedNetwork(
                family.elements,
                family.parameters.reshape(-1, CHUNK_SIZE, family.parameters.shape[1]),
                coefficients[start:stop].reshape(-1, CHUNK_SIZE),
                is_active[start // CHUNK_SIZE : stop // CHUNK_SIZE],
            )
            for family, start, stop in zip(self.families, offsets[:-1], offsets[1:], strict=True)
        ]
