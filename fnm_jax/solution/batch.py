"""This module holds the result of `solve_batch`."""

import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fnm_jax.problems.problem import Problem
from fnm_jax.runtime.arrays import Array
from fnm_jax.runtime.compiled import get_working_dtype
from fnm_jax.solution.solution import Result, Solution
from fnm_jax.solution.traced import TracedSolution


class Batch:
    """A batch holds the solutions of many problems, and `batch[i]` is one member's `Solution`.

    Attributes:
        error_estimate, result, neurons: arrays of shape (members,).
        outputs: the stacked values of `output=`, or None. With `output=`, no solutions are kept.
    """

    def __init__(
        self,
        size: int,
        build_problem: Callable[[int], Problem],
        solve_member: Callable[[int], Solution],
        *,
        throw: bool,
    ) -> None:
        self.error_estimate = np.full(size, np.nan)
        self.neurons = np.zeros(size, int)
        self.result = np.full(size, int(Result.interrupted))
        self.outputs: Any = None
        self._build_problem = build_problem
        self._solve_member = solve_member
        self._throw = throw
        # Each chunk pairs its member indices with their stacked solutions. A later one overrides an earlier.
        self._chunks = list[tuple[np.ndarray, TracedSolution]]()
        # A member that was solved eagerly overrides its entry in a chunk.
        self._eager_solutions = dict[int, Solution]()

    def __len__(self) -> int:
        return len(self.result)

    def __repr__(self) -> str:
        codes, counts = np.unique(self.result, return_counts=True)
        summary = ", ".join(f"{count} {Result(code).name}" for code, count in zip(codes, counts, strict=True))
        return f"Batch({summary}, largest error estimate {np.fmax.reduce(self.error_estimate):.1e})"

    def __call__(self, x: Any, extrapolate: bool = False) -> Array:
        """Evaluate every member at points of shape (..., d). The result has shape (members, ...)."""
        return self.derivative(x, 0, extrapolate)

    def derivative(self, x: Any, order: int = 1, extrapolate: bool = False) -> Array:
        """Evaluate `Solution.derivative` for every member, along a new first axis."""
        self._require_solutions()
        if not all(isinstance(u, Solution) for u in self._eager_solutions.values()):
            raise TypeError(
                "The members of this batch are not functions of x alone. Read `batch[i]`, or pass `output`."
            )
        dtype = get_working_dtype()

        def evaluate(u: Solution | TracedSolution) -> Array:
            with jax.enable_x64(dtype == np.float64 or _is_promoted(u)):
                values = u.derivative(x, order, extrapolate)
                return values.astype(
                    np.result_type(dtype, np.complex64) if jnp.iscomplexobj(values) else dtype
                )

        indexed_values = [(members, evaluate(u)[: len(members)]) for members, u in self._chunks]
        if self._eager_solutions:
            eager_values = jnp.stack([evaluate(u) for u in self._eager_solutions.values()])
            indexed_values.append((np.array([*self._eager_solutions]), eager_values))
        values = jnp.full((len(self), *indexed_values[0][1].shape[1:]), jnp.nan, indexed_values[0][1].dtype)
        for members, member_values in indexed_values:
            values = values.at[members].set(member_values)
        return values.at[np.flatnonzero(self.spoilt)].set(jnp.nan)

    def __getitem__(self, member: int) -> Solution:
        member = range(len(self))[operator.index(member)]
        self._require_solutions()
        if member in self._eager_solutions:
            return self._eager_solutions[member]
        for members, u in reversed(self._chunks):
            if member in members and self.result[member] != Result.invalid_data:
                if _is_promoted(u):
                    # Its coefficients cancel too much for a `Solution`, which evaluates in float32.
                    return self._solve_member(member)
                return u[int(np.searchsorted(members, member))].as_solution(self._build_problem(member))
        raise ValueError(
            f"Member {member} has no solution: its `result` is {Result(self.result[member]).name}."
        )

    @property
    def spoilt(self) -> np.ndarray:
        """Return the mask of the members whose values are NaN, of shape (members,)."""
        return self.result != Result.successful if self._throw else np.isnan(self.error_estimate)

    def record(self, members: np.ndarray, diagnostics: Any, payload: Any, *, is_output: bool) -> None:
        """Store the results of some members. Entries beyond `len(members)` are padding.

        Args:
            members: the sorted member indices.
            diagnostics: their error estimates, result codes and neuron counts.
            payload: their stacked outputs, their stacked `TracedSolution`, or the result of one eager solve.
            is_output: whether `payload` holds outputs.
        """
        fields = self.error_estimate, self.result, self.neurons
        for field, member_values in zip(fields, diagnostics, strict=True):
            field[members] = np.atleast_1d(member_values)[: len(members)]
        if is_output:
            self._record_outputs(members, payload)
        elif isinstance(payload, TracedSolution):
            self._chunks.append((members, payload))
        else:
            self._eager_solutions[int(members[0])] = payload

    def _record_outputs(self, members: np.ndarray, outputs: Any) -> None:
        def allocate_leaf(leaf: np.ndarray) -> np.ndarray:
            return np.full((len(self), *leaf.shape[1:]), np.nan, np.result_type(leaf, np.float32))

        outputs = jax.tree.map(np.asarray, outputs)
        is_spoilt = self.spoilt[members]
        if self.outputs is None:
            self.outputs = jax.tree.map(allocate_leaf, outputs)
        for leaf, member_values in zip(jax.tree.leaves(self.outputs), jax.tree.leaves(outputs), strict=True):
            leaf[members] = member_values[: len(members)]
            leaf[members[is_spoilt]] = np.nan

    def _require_solutions(self) -> None:
        if self.outputs is not None:
            raise TypeError("A batch that was solved with `output` stores no solutions. Read its `outputs`.")
        if not (self._chunks or self._eager_solutions):
            raise ValueError("No member of the batch has a solution. See its `result`.")


def _is_promoted(u: Solution | TracedSolution) -> bool:
    """Return whether `u` was solved in float64 although `jax_enable_x64` is off."""
    return isinstance(u, TracedSolution) and u.error_estimate.dtype != get_working_dtype()
