"""Saving and loading of eigenpairs and trajectories, which are sequences of solutions."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fnm_jax.solution.eigenpairs import Eigenpairs
from fnm_jax.solution.solution import Solution
from fnm_jax.solution.trajectory import DenseOutput, Trajectory
from fnm_jax.storage import archive
from fnm_jax.storage.archive import Record, decode_array
from fnm_jax.storage.files import validate_path
from fnm_jax.storage.saving import encode_solution


def save_eigenpairs(eigenpairs: Eigenpairs, path: Any) -> None:
    """Write `eigenpairs` in the format of docs/saving.md."""
    fields = {"kind": "eigenpairs", "values": np.asarray(eigenpairs.values, float)}
    _write_sequence(path, eigenpairs.functions, eigenpairs.error_estimate, fields)


def save_trajectory(trajectory: Trajectory, path: Any) -> None:
    """Write `trajectory` in the format of docs/saving.md. Its dense output has the first snapshot's neurons."""
    dense = trajectory.dense_output
    names = "breakpoints", "nodes", "coefficients"
    steps = None if dense is None else {name: np.asarray(getattr(dense, name), float) for name in names}
    fields = {"kind": "trajectory", "times": np.asarray(trajectory.times, float), "steps": steps}
    _write_sequence(path, trajectory.snapshots, trajectory.error_estimate, fields)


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


def _write_sequence(path: Any, solutions: Sequence[Solution], error_estimate: float, fields: Record) -> None:
    path = validate_path(path)
    records = [*map(encode_solution, solutions)]
    archive.write_archive(
        path, {"version": 2, **fields, "error_estimate": float(error_estimate), "solutions": records}
    )


def _decode_increasing(value: Any, length: int | None = None) -> np.ndarray:
    array = decode_array(value, length)
    if len(array) < 2 or not (np.diff(array) > 0).all():
        raise ValueError("expected two or more increasing times")
    return array
