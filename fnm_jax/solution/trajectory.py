"""This module holds the result of `solve_transient`."""

import dataclasses
import os
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fnm_jax.inputs import arguments
from fnm_jax.networks.chunked import ChunkedNetwork
from fnm_jax.networks.network import Network, split_by_family
from fnm_jax.runtime.arrays import Array, is_traced, xp
from fnm_jax.runtime.compiled import get_machine_epsilon
from fnm_jax.solution.evaluation import evaluate_derivative
from fnm_jax.solution.records import Result
from fnm_jax.solution.solution import Solution
from fnm_jax.solution.traced import TracedSolution, TracedSolutionState


class DenseOutput(NamedTuple):
    """Fixed neurons, whose coefficients are a polynomial in time on each step.

    Attributes:
        network: the neurons. Its coefficients are not used.
        breakpoints: the ends of the steps, of shape (steps + 1,).
        nodes: the interpolation nodes of a step, as fractions of its length, of shape (nodes,).
        coefficients: shape (steps, nodes, neurons).
    """

    network: Network
    breakpoints: np.ndarray
    nodes: np.ndarray
    coefficients: Array

    def interpolate(self, t: Any) -> Array:
        """Return the coefficients at the time `t`, which may be traced."""
        index = xp.searchsorted(self.breakpoints[1:-1], t)
        start, end = (xp.take(self.breakpoints, index + offset) for offset in (0, 1))
        is_diagonal = np.eye(len(self.nodes), dtype=bool)
        spacings = self.nodes[:, None] - self.nodes[None] + is_diagonal
        factors = ((t - start) / (end - start) - self.nodes[None]) / spacings
        weights = xp.where(is_diagonal, 1.0, factors).prod(axis=1)
        return xp.sum(weights[:, None] * xp.take(self.coefficients, index, 0), axis=0)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Trajectory:
    """A time-dependent solution, callable as u(t, x).

    Attributes:
        times: the times that were passed to the solver, of shape (times,).
        snapshots: the solution at each of them, with its own error estimate.
        error_estimate: the largest estimated relative error at `times[1:]`.
        result: why the solve ended.
        dense_output: gives the solution between `times`. Without it, only `times` can be evaluated.
    """

    times: np.ndarray
    snapshots: tuple[Solution, ...]
    error_estimate: float
    result: Result = Result.successful
    dense_output: DenseOutput | None = None
    _concrete: "Trajectory | None" = None  # the same trajectory without derivatives

    @property
    def neurons(self) -> int:
        """The largest neuron count of a snapshot."""
        return max(snapshot.neurons for snapshot in (self._concrete or self).snapshots)

    def __repr__(self) -> str:
        return (
            f"Trajectory(t from {self.times[0]:g} to {self.times[-1]:g}, {self.neurons} neurons, "
            f"error estimate {self.error_estimate:.1e}, {self.result.name})"
        )

    def __call__(self, t: Any, x: Any, extrapolate: bool = False) -> Array:
        """Evaluate u at one time `t`, and at points of shape (..., d). See `Solution.derivative`.

        `t` may be traced, and then gives NaN outside the range of `times`.
        """
        if not is_traced(t):
            return self.at(t)(x, extrapolate)
        t = arguments.validate_traceable("t", t, arguments.validate_number)
        dense = self._get_dense_output("a traced time")
        coefficients = dense.interpolate(t) * jnp.where(self._is_in_range(t), 1.0, jnp.nan)
        parts = _split_with_coefficients(dense.network, coefficients)
        return evaluate_derivative(
            parts, dense.network.subdomains, (self._concrete or self).snapshots[0].domain, x, 0, extrapolate
        )

    def at(self, t: float) -> Solution:
        """Return the solution at the time `t`. Between `times` its `error_estimate` is NaN."""
        t = arguments.validate_number("t", t)
        if not self._is_in_range(t):
            raise ValueError(f"`t` must lie between {self.times[0]:g} and {self.times[-1]:g}, not {t:g}.")
        index = int(np.abs(self.times - t).argmin())
        if abs(self.times[index] - t) <= self._time_resolution:
            return self.snapshots[index]
        dense = self._get_dense_output(f"{t:g}")
        return self._build_solution(dense.network, dense.interpolate(t), np.nan)

    def attach_derivatives(self, coefficients: Array) -> "Trajectory":
        """Return the trajectory with traced `coefficients` in place of the equal ones of its dense output."""
        dense = self._get_dense_output("a traced trajectory")._replace(coefficients=coefficients)
        snapshots = tuple(
            self._build_solution(dense.network, dense.interpolate(t), snapshot.error_estimate)
            for t, snapshot in zip(self.times, self.snapshots, strict=True)
        )
        return dataclasses.replace(self, snapshots=snapshots, dense_output=dense, _concrete=self)

    def plot(self, axs: Any = None, **options: Any) -> Any:
        """Plot the snapshots, and return the axes. In 1D they share one. See `Solution.plot` for `options`."""
        from fnm_jax.plots.sequences import plot_snapshots  # a higher layer, which also loads matplotlib

        return plot_snapshots(self, axs, **options)

    def export(self, path: Any, **options: Any) -> None:
        """Write a ParaView collection (.pvd) with a VTK file for each snapshot. See `Solution.export`."""
        from fnm_jax.display.collections import export_collection

        export_collection(self.snapshots, self.times, path, **options)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the trajectory to one .npz file at exactly `path`. See `load`."""
        from fnm_jax.storage.sequences import save_trajectory

        save_trajectory(self, path)

    def _build_solution(self, network: Network, coefficients: Array, error_estimate: float) -> Any:
        """Return a `Solution`, or a `TracedSolution` if `coefficients` are traced."""
        last = (self._concrete or self).snapshots[-1]
        if not is_traced(coefficients):
            network = dataclasses.replace(network, coefficients=coefficients)
            return Solution(last.problem or last.domain, network, error_estimate, self.result)
        parts = _split_with_coefficients(network, coefficients)
        chunked = [ChunkedNetwork.from_parameters(p.elements, p.parameters, p.coefficients) for p in parts]
        numbers = (
            error_estimate,
            int(self.result),
            len(coefficients),
            last.stats["points"],
            last.stats["steps"],
        )
        state = TracedSolutionState(chunked, *map(jnp.asarray, numbers))
        # Without the problem `flux` is refused, whose derivative would miss that of the coefficients.
        no_problem: Any = None
        return TracedSolution.of(state, last.domain, network.subdomains, no_problem, throw=False)

    @property
    def _time_resolution(self) -> float:
        return min(4 * get_machine_epsilon() * np.abs(self.times).max(), np.diff(self.times).min() / 4)

    def _is_in_range(self, t: Any) -> Any:
        return (t >= self.times[0] - self._time_resolution) & (t <= self.times[-1] + self._time_resolution)

    def _get_dense_output(self, description: str) -> DenseOutput:
        if self.dense_output is None:
            raise ValueError(f"`t` must be one of the `times` of this trajectory, not {description}.")
        return self.dense_output


def _split_with_coefficients(network: Network, coefficients: Array) -> list[Network]:
    """Return one network for each family, without subdomains, with `coefficients` that may be traced."""
    network = jax.tree.map(np.asarray, dataclasses.replace(network, subdomains=None))
    indexed = dataclasses.replace(network, coefficients=np.arange(len(network.coefficients)))
    return [
        Network(part.elements, part.parameters, coefficients[part.coefficients])
        for part in split_by_family(indexed)
    ]
