"""Several functions that share their neurons, and tables of their derivatives on the host."""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import numpy as np

from fnm_jax.dictionaries.elements import Elements
from fnm_jax.domains.domain import Domain
from fnm_jax.networks.network import CHUNK_SIZE, Network, iterate_chunks, join_networks
from fnm_jax.runtime.arrays import Array
from fnm_jax.runtime.compiled import jit_arrays

# The number of points per call of the compiled kernel.
POINT_CHUNK_SIZE = 1024


@dataclasses.dataclass(frozen=True)
class NetworkBlock:
    """Linear combinations of the neurons of several families.

    Attributes:
        networks: the neurons, as one network for each family. Their own coefficients are not used.
        coefficients: shape (functions, neurons). None stands for the identity.
        check_deadline: is called between kernels, and may raise.
    """

    networks: Sequence[Network]
    coefficients: np.ndarray | None = None
    check_deadline: Callable[[], None] = lambda: None

    def get_coefficients(self) -> np.ndarray:
        """Return the coefficients of a block that has them."""
        assert self.coefficients is not None
        return self.coefficients

    def replace_coefficients(self, coefficients: np.ndarray) -> "NetworkBlock":
        return dataclasses.replace(self, coefficients=coefficients)

    def build_network(self, coefficients: np.ndarray, domain: Domain) -> Network:
        """Return the combination with these `coefficients`, of shape (neurons,), as one network."""
        bounds = np.cumsum([len(network.parameters) for network in self.networks])[:-1]
        pairs = zip(self.networks, np.split(coefficients, bounds), strict=True)
        return join_networks([dataclasses.replace(network, coefficients=c) for network, c in pairs], domain)

    def evaluate_partials(self, points: Array, order: int = 0, laplacians: int = 0) -> np.ndarray:
        """Return the partials of one order of Δ^laplacians, of shape (functions, partials, points).

        `points` has shape (d, points), with a last row of labels if the neurons have labels.
        """
        neuron_chunks = [
            (network.elements, parameters, min(CHUNK_SIZE, len(network.parameters) - index * CHUNK_SIZE))
            for network in self.networks
            for index, (parameters,) in enumerate(iterate_chunks(CHUNK_SIZE, network.parameters))
        ]
        tables = []
        for (chunk,) in iterate_chunks(POINT_CHUNK_SIZE, np.asarray(points).T):
            self.check_deadline()
            device_points = jax.device_put(chunk.T)
            parts = [
                _evaluate_partials(elements, parameters, device_points, order, laplacians)
                for elements, parameters, _ in neuron_chunks
            ]
            rows = [np.asarray(part)[:count] for part, (*_, count) in zip(parts, neuron_chunks, strict=True)]
            table = np.concatenate(rows, dtype=float)
            tables.append(table if self.coefficients is None else np.tensordot(self.coefficients, table, 1))
        return np.concatenate(tables, axis=-1)[..., : points.shape[1]]


class DerivativeTables:
    """Memoizes `evaluate_partials` of a block, for each set of points.

    Args:
        block: the functions.
        transform: a linear map that is applied to each table, as a matrix with one row for each function.
    """

    def __init__(
        self, block: NetworkBlock, transform: Callable[[np.ndarray], np.ndarray] | None = None
    ) -> None:
        self.block, self._transform = block, transform
        self._tables = dict[tuple[bytes, int, int], np.ndarray]()

    def evaluate_partials(self, points: Array, order: int = 0, laplacians: int = 0) -> np.ndarray:
        """Return the table of shape (functions, partials, points). It must not be modified."""
        key = np.asarray(points).tobytes(), order, laplacians
        if key not in self._tables:
            table = self.block.evaluate_partials(points, order, laplacians)
            if self._transform is not None:
                table = self._transform(table.reshape(len(table), -1)).reshape(-1, *table.shape[1:])
            self._tables[key] = np.ascontiguousarray(table)
        return self._tables[key]


@jit_arrays(static_argnames=("order", "laplacians"))
def _evaluate_partials(
    elements: Elements, parameters: Array, points: Array, order: int, laplacians: int
) -> Array:
    return elements.partials(parameters, points, order, laplacians)
