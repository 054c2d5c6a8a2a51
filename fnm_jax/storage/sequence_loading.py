"""Loading of eigenpairs and trajectories."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fnm_jax.solution.eigenpairs import Eigenpairs
from fnm_jax.solution.solution import Solution
from fnm_jax.solution.trajectory import DenseOutput, Trajectory
from fnm_jax.storage.archive import Record, decode_array


def decode_sequence(
    content: Record, decode_solution: Callable[[Record], Solution]
) -> Eigenpairs | Trajectory:
    """Rebuild what `save_eigenpairs` or `save_trajectory` wrote, or raise a `ValueError` or a `KeyError`."""
    solutions = tuple(map(decode_solution, content["solutions"]))
    estimate, result = float(content["error_estimate"]), solutions[-1].result
    if content["kind"] == "eigenpairs":
        return Eigenpairs(decode_array(content["values"], len(solutions)), solutions, estimate, result)
    if content["kind"] != "trajectory":
        raise KeyError(content["kind"])
    times, steps, dense = _decode_increasing(content["times"], len(solutions)), content["steps"], None
    if steps is not None:
        breakpoints, nodes = _decode_increasing(steps["breakpoints"]), _decode_increasing(steps["nodes"])
        coefficients = decode_array(
            steps["coefficients"], len(breakpoints) - 1, len(nodes), solutions[0].neurons
        )
        dense = DenseOutput(solutions[0].network, breakpoints, nodes, coefficients)
    return Trajectory(times, solutions, estimate, result, dense)


def _decode_increasing(value: Any, length: int | None = None) -> np.ndarray:
    array = decode_array(value, length)
    if len(array) < 2 or not (np.diff(array) > 0).all():
        raise ValueError("expected two or more increasing times")
    return array
