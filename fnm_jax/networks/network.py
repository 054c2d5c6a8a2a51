"""Shallow networks and linear functionals: the two basic sums over neurons and points."""

from collections.abc import Iterator, Sequence
from typing import Protocol

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from fnm_jax.dictionaries.components import get_mode_count
from fnm_jax.dictionaries.elements import Elements
from fnm_jax.dictionaries.union import UnionElements, build_union
from fnm_jax.domains.domain import Domain
from fnm_jax.jets import get_order_slice
from fnm_jax.networks.labels import count_components, label_points, split_components
from fnm_jax.runtime.arrays import Array
from fnm_jax.runtime.compiled import jit_arrays, map_tiles, put_on_accelerator, sum_tiles

# The number of neurons per call of a compiled kernel.
CHUNK_SIZE = 64
# From this many subdomains on, a neuron is evaluated only at its own points, so many at a time.
MIN_SPARSE_SUBDOMAINS = 5
SUBDOMAIN_TILE_POINTS = 256
# The largest width of a network on so many subdomains.
MAX_SUBDOMAIN_NEURONS = 2**16


class Subdomains(Protocol):
    """A partition of a domain, which labels each point with the index of its subdomain."""

    subdomains: Sequence[Domain]
    component_count: int | None  # None for a real scalar function

    def labels(self, points: np.ndarray) -> np.ndarray: ...


class Network(eqx.Module):
    """The function Σ coefficients[i] · element(parameters[i], x).

    If `subdomains` is given, each element is supported on one subdomain (see `SubdomainElements`).
    """

    elements: Elements
    parameters: Array
    coefficients: Array
    subdomains: Subdomains | None = None

    def jets(self, points: Array, order: int) -> Array:
        """Return the jets up to `order`, of shape (jet, points).

        `points` has shape (d, points), with an additional last row of labels if there are `subdomains`.
        """
        evaluate_tile = lambda tile: self.elements.combine(self.parameters, self.coefficients, tile, order)
        return map_tiles(evaluate_tile, points, len(self.parameters))


def iterate_chunks(size: int, *arrays: Array) -> Iterator[list[np.ndarray]]:
    """Yield `arrays` in chunks of `size` rows, so that one compiled kernel suffices. Padding repeats the
    last row.
    """
    for start in range(0, len(arrays[0]), size):
        indices = np.minimum(np.arange(start, start + size), len(arrays[0]) - 1)
        yield [np.asarray(array)[indices] for array in arrays]


def iterate_network_chunks(network: Network) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield parameters and coefficients in chunks of `CHUNK_SIZE` neurons, padded with zero coefficients."""
    padding_count = -len(network.parameters) % CHUNK_SIZE
    coefficients = np.pad(network.coefficients, (0, padding_count)).reshape(-1, CHUNK_SIZE)
    parameters = (chunk for (chunk,) in iterate_chunks(CHUNK_SIZE, network.parameters))
    return zip(parameters, coefficients, strict=True)


def split_by_family(network: Network) -> list[Network]:
    """Split `network` into one network per family, since a union evaluates every family for each neuron."""
    union = network.elements
    if not isinstance(union, UnionElements):
        return [network]
    parameters = np.asarray(network.parameters)
    coefficients = np.asarray(network.coefficients)
    families = zip(
        union.families,
        union.manifold.columns,
        parameters[:, 0] == np.arange(len(union.families))[:, None],
        strict=True,
    )
    return [
        Network(family, parameters[mask, columns], coefficients[mask], network.subdomains)
        for family, columns, mask in families
        if mask.any()
    ]


def join_networks(networks: Sequence[Network], domain: Domain) -> Network:
    """Return the sum of `networks` as one network, whose elements are a union if necessary."""
    if not any(len(network.coefficients) for network in networks[1:]):
        return networks[0]
    union = build_union([network.elements for network in networks], domain)
    parameters = [union.embed_parameters(index, network.parameters) for index, network in enumerate(networks)]
    coefficients = np.concatenate([network.coefficients for network in networks])
    return Network(union, np.vstack(parameters), coefficients, networks[0].subdomains)


def evaluate_network_jets(network: Network, points: Array, order: int) -> np.ndarray:
    """Return `network.jets` at `points` of shape (d, points), with one compiled kernel for all widths."""
    return sum_network_jets([network], points, order)


def sum_network_jets(networks: Sequence[Network], points: Array, order: int) -> np.ndarray:
    """Return the jets of the sum of `networks`, which share their subdomains: ([components,] jet, points)."""
    partition = networks[0].subdomains if networks else None
    points = points if partition is None else label_points(partition, np.asarray(points))
    parts = [part for network in networks for part in split_by_family(network)]
    return split_components(partition, sum_labeled_jets(parts, partition, points, order))


def has_many_subdomains(partition: Subdomains | None) -> bool:
    """Return whether each neuron is evaluated only at the points of its subdomain."""
    return partition is not None and len(partition.subdomains) >= MIN_SPARSE_SUBDOMAINS


def sum_labeled_jets(
    parts: Sequence[Network], partition: Subdomains | None, points: Array, order: int
) -> np.ndarray:
    """Return the jets of the sum of `parts`, of one family each, at `points` that have their labels."""
    jet_size = get_order_slice(len(points) - (partition is not None), order).stop
    if not has_many_subdomains(partition):
        return np.array(_sum_jets(parts, points, order, jet_size), float)
    jets, labels = np.zeros((jet_size, points.shape[1])), points[-1] // count_components(partition)
    tables = [(part.elements, np.asarray(part.parameters), np.asarray(part.coefficients)) for part in parts]
    point_order = np.argsort(labels, kind="stable")
    distinct_labels, starts = np.unique(labels[point_order], return_index=True)
    for label, local_indices in zip(distinct_labels, np.split(point_order, starts[1:]), strict=False):
        local_parts = []
        for elements, parameters, coefficients in tables:
            is_local = parameters[:, -1] // get_mode_count(elements) == label
            local_parts.append(Network(elements, parameters[is_local], coefficients[is_local]))
        for (indices,) in iterate_chunks(SUBDOMAIN_TILE_POINTS, local_indices):
            jets[:, indices] = _sum_jets(local_parts, points[:, indices], order, jet_size)
    return jets


def _sum_jets(parts: Sequence[Network], points: Array, order: int, jet_size: int) -> Array:
    total: Array = np.zeros((jet_size, points.shape[1]))
    points = put_on_accelerator(points) if isinstance(points, np.ndarray) else points
    for part in parts:
        for chunk in iterate_network_chunks(part):
            total = _add_chunk_jets(total, part.elements, *chunk, points, order)
    return total


@jit_arrays(static_argnames="order")
def _add_chunk_jets(
    total: Array, elements: Elements, parameters: Array, coefficients: Array, points: Array, order: int
) -> Array:
    return total + Network(elements, parameters, coefficients).jets(points, order)


class Functional(eqx.Module):
    """The linear map v ↦ Σ weights · (the jets of v at `points`)."""

    points: Array
    weights: Array
    order: int = eqx.field(static=True)

    def __call__(self, elements: Elements, parameters: Array) -> Array:
        """Return the value on each element, of shape (neurons,). This is the transpose of `Network.jets`."""

        # Recomputing a tile for the gradient is cheaper than storing every tile.
        @jax.checkpoint
        def apply_to_tile(points: Array, weights: Array) -> Array:
            combine = lambda coefficients: elements.combine(parameters, coefficients, points, self.order)
            return jax.linear_transpose(combine, jnp.zeros(len(parameters)))(weights)[0]

        return sum_tiles(apply_to_tile, self.points, self.weights, len(parameters))
