"""Evaluation of dictionary elements, and L² errors of networks against a target function."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fnm_jax.dictionaries.elements import Elements
from fnm_jax.domains.domain import Domain
from fnm_jax.inputs.data import evaluate_jets
from fnm_jax.networks.network import CHUNK_SIZE, Network, evaluate_network_jets, iterate_chunks
from fnm_jax.problems.fit import Fit
from fnm_jax.quadrature.automatic import AutomaticRule
from fnm_jax.runtime.arrays import Array
from fnm_jax.runtime.compiled import get_machine_epsilon, jit_with_full_precision
from fnm_jax.solution.solution import History, HistoryEntry, Result
from fnm_jax.theory.networks import get_function

VALIDATION_POINT_COUNT = 2**12


def evaluate_elements(elements: Elements, parameters: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Evaluate elements in chunks of fixed size, so that every neuron count uses one compiled kernel.

    Args:
        elements: the family of elements.
        parameters: shape (neurons, parameters per neuron).
        points: shape (d, points).

    Returns:
        The values, of shape (neurons, points).
    """
    chunk_values = [
        np.asarray(_evaluate_chunk(elements, chunk, points), float)
        for (chunk,) in iterate_chunks(CHUNK_SIZE, parameters)
    ]
    return np.vstack([np.zeros((0, points.shape[1])), *chunk_values])[: len(parameters)]


@jit_with_full_precision
def _evaluate_chunk(elements: Elements, parameters: Array, points: Array) -> Array:
    return elements.partials(parameters, points, 0)[:, 0]


class Target:
    """A function sampled on a quadrature rule, against which L² errors are computed.

    Attributes:
        points: the quadrature points, of shape (d, points).
        weights: the quadrature weights, of shape (points,).
        values: the function's values, of shape (points,).
    """

    def __init__(
        self,
        f: Any,
        domain: Domain,
        rng: np.random.Generator | None = None,
        point_count: int = VALIDATION_POINT_COUNT,
    ) -> None:
        nodes = AutomaticRule(point_count).interior(domain, rng or np.random.default_rng([0, 0, 2]))
        self.function = get_function(f)
        self.domain = domain
        self.points = nodes.points.T
        self.weights = nodes.weights
        self.values = evaluate_jets("f", self.function, self.points, 0)[0]

    def compute_l2_norm(self, values: np.ndarray) -> Any:
        """Compute the L² norm along the last axis of `values`, of shape (..., points)."""
        return np.sqrt(values**2 @ self.weights)

    def compute_l2_error(self, network: Network) -> float:
        """Compute the absolute L² error of `network`."""
        return float(self.compute_l2_norm(evaluate_network_jets(network, self.points, 0)[0] - self.values))

    def build_history(self, networks: Sequence[Network]) -> History:
        """Build the history of a fit whose iterates are `networks`, with errors relative to ‖f − mean f‖."""
        norm = self.compute_l2_norm(self.values)
        centered_norm = self.compute_l2_norm(self.values - np.average(self.values, weights=self.weights))
        is_nonconstant = centered_norm > np.sqrt(get_machine_epsilon()) * norm
        error_scale = float(centered_norm if is_nonconstant else norm or 1.0)
        errors = map(self.compute_l2_error, networks)
        entries = [
            HistoryEntry(network, error**2 / 2, error / error_scale)
            for network, error in zip(networks, errors, strict=True)
        ]
        return History(Fit(self.domain, self.function), entries, Result.successful)
