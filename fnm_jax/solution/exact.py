"""This module evaluates a user's exact solution in the shape of a solution's jets."""

from typing import Any

import numpy as np

from fnm_jax import jets
from fnm_jax.inputs.data import Data, JetProvider, evaluate_jets, validate_complex_data, validate_data
from fnm_jax.networks.labels import count_components
from fnm_jax.networks.network import Network
from fnm_jax.problems.systems.complex_data import split_complex_data
from fnm_jax.problems.systems.conditions import sample_vector
from fnm_jax.problems.systems.partition import ComponentPartition, describe_values
from fnm_jax.runtime.arrays import xp


def evaluate_exact_jets(exact: Data, points: np.ndarray, order: int, partition: Any) -> np.ndarray:
    """Return the jets of `exact` at `points` of shape (d, points), in the shape of a solution's jets.

    `partition` is that of the solution, and tells whether it is a scalar, a vector or complex.
    """
    network = getattr(exact, "network", None)
    if isinstance(network, Network):
        expected, actual = describe_values(partition), describe_values(network.subdomains)
        if actual != expected:
            raise ValueError(f"`exact` must be {expected}, as the solution is, but is {actual}.")
    if isinstance(exact, JetProvider) or not isinstance(partition, ComponentPartition):
        return evaluate_jets("exact", exact, points, order)
    if partition.is_complex:
        parts = split_complex_data(validate_complex_data("exact", exact))
        return np.array([evaluate_jets("exact", part, points, order) for part in parts])
    exact, count = validate_data("exact", exact), count_components(partition)
    values = sample_vector("exact", exact, points.T, count, repeats_numbers=True).T[:, None]
    if not order or not callable(exact):
        return np.pad(values, [(0, 0), (0, jets.get_order_slice(len(points), order).stop - 1), (0, 0)])
    select_component = lambda index: lambda x: xp.reshape(xp.asarray(exact(x)), count)[index]
    return np.array(
        [evaluate_jets("exact", select_component(index), points, order) for index in range(count)]
    )
