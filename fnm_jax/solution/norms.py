"""This module measures the error of a solution against a user's exact solution."""

import re
from typing import Any

import numpy as np

from fnm_jax import jets
from fnm_jax.forms.form import Form, compute_squared_energy_norm
from fnm_jax.inputs.data import Data, JetProvider, evaluate_jets, validate_complex_data, validate_data
from fnm_jax.networks.labels import count_components
from fnm_jax.networks.network import Network
from fnm_jax.problems.systems.complex_elliptic import split_complex_data
from fnm_jax.problems.systems.conditions import sample_vector
from fnm_jax.problems.systems.partition import ComponentPartition, describe_values
from fnm_jax.quadrature.rule import Nodes
from fnm_jax.runtime.arrays import xp
from fnm_jax.strong_form.system import JetFunction

# At most this many jet entries (partials times points) are in memory at once.
MAX_CHUNK_ENTRIES = 2**22


def parse_norm_order(norm: Any) -> int | None:
    """Return the highest derivative order in the norm of this name, or None for "energy"."""
    match = re.fullmatch(r"L2|H(\d)|energy", norm) if isinstance(norm, str) else None
    if match is None:
        raise ValueError(f"`norm` must be 'L2', 'H1', 'H2', ... or 'energy', not {norm!r}.")
    return None if norm == "energy" else int(match[1] or 0)


def compute_sobolev_error(
    exact: Data, evaluate_solution_jets: JetFunction, nodes: Nodes, order: int, partition: Any = None
) -> float:
    """Return ‖u − exact‖ in the full Sobolev norm of this `order`, by quadrature on `nodes`."""
    dimension = nodes.points.shape[1]
    multiplicities = np.concatenate([jets.get_multiplicities(dimension, rank) for rank in range(order + 1)])
    chunk_count = -(-len(nodes.weights) * len(multiplicities) // MAX_CHUNK_ENTRIES)
    squared_error = 0.0
    for indices in np.array_split(np.arange(len(nodes.weights)), chunk_count):
        points = nodes.points[indices].T
        error_jets = evaluate_solution_jets(points, order) - evaluate_exact_jets(
            exact, points, order, partition
        )
        squared_error += np.sum(multiplicities @ error_jets**2 @ nodes.weights[indices])
    return float(np.sqrt(squared_error))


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


def compute_energy_error(exact: Data, evaluate_solution_jets: JetFunction, form: Form) -> float:
    """Return ‖u − exact‖ in the energy norm of `form`, linearized at `exact`."""
    points = np.asarray(form.points)
    exact_jets = evaluate_jets("exact", exact, points, form.order)
    error_jets = evaluate_solution_jets(points, form.order) - exact_jets
    return abs(float(compute_squared_energy_norm(form, exact_jets, error_jets))) ** 0.5
