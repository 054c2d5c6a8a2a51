"""What the stages of one `solve_batch` call share."""

import dataclasses
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from fnm_jax.inputs import arguments
from fnm_jax.inputs.programs import UNTRACEABLE
from fnm_jax.problems.problem import Problem
from fnm_jax.runtime.mappings import evict_kernels_near_map_limit
from fnm_jax.solution.batch import Batch
from fnm_jax.solution.solution import Result, Solution
from fnm_jax.solution.traced import TracedSolution
from fnm_jax.solvers.eager import solve_eagerly
from fnm_jax.solvers.options import SolveOptions
from fnm_jax.solvers.parametric.family import ProblemFamily, count_members, select_members

# A later stage would not improve on these results.
FINAL_RESULTS = Result.successful, Result.rounding_reached
# `output` raises these if it needs a concrete solution.
OUTPUT_TRACING_ERRORS = (*UNTRACEABLE, TypeError)


class BatchJob:
    """The arguments of `solve_batch`, its deadline, and the results so far.

    Attributes:
        options: those of one member's solve.
        solver: the user's replacement for `solve`, with their options bound, or None.
        mesh: the devices that the members are distributed over, if any.
        time_limit: seconds for the whole batch, or infinity.
    """

    def __init__(
        self,
        family: ProblemFamily,
        parameters: Any,
        output: Callable[[Any], Any] | None,
        options: SolveOptions,
        max_chunk_size: int | None,
        solver: Callable[..., Any] | None,
    ) -> None:
        self.family = family
        self.parameters = parameters
        self.output = output
        self.solver = solver
        self.max_chunk_size = max_chunk_size
        self.mesh = options.mesh
        self.options = dataclasses.replace(options, mesh=None, time_limit=None, progress=False, throw=False)
        self.time_limit = options.time_limit or np.inf
        self._deadline = time.monotonic() + self.time_limit
        self.batch = Batch(
            count_members(parameters), self.build_problem, self.solve_member, throw=options.throw
        )

    @property
    def remaining_seconds(self) -> float:
        return self._deadline - time.monotonic()

    def list_unfinished(self, members: np.ndarray) -> np.ndarray:
        """Return those of `members` that a later stage may improve."""
        return members[~np.isin(self.batch.result[members], FINAL_RESULTS)]

    def build_problem(self, member: int) -> Problem:
        return self.family.build_problem(select_members(self.parameters, member))

    def solve_member(self, member: int, time_limit: float | None = None) -> Solution:
        """Solve one member adaptively, with its own key."""
        if self.solver is not None:
            problem = self.family.make_problem(select_members(self.parameters, member))
            return self.solver(problem, time_limit=time_limit, progress=False, throw=False)
        key = int(arguments.build_generator("key", self.options.key).integers(2**62)) + member
        evict_kernels_near_map_limit()
        options = dataclasses.replace(self.options, key=key, time_limit=time_limit)
        return solve_eagerly(self.build_problem(member), options)

    def record_solution(self, member: int, u: Solution) -> None:
        """Store one member's solution, or its output."""
        payload = jax.tree.map(lambda leaf: np.asarray(leaf)[None], self.output(u)) if self.output else u
        diagnostics = u.error_estimate, u.result, u.neurons
        self.batch.record(np.array([member]), diagnostics, payload, is_output=self.output is not None)

    def record_concretely(self, members: np.ndarray, solutions: TracedSolution) -> None:
        """Store stacked solutions one by one, for an `output` that JAX cannot trace."""
        for position, member in enumerate(members.tolist()):
            u = solutions[position]
            if u.result != Result.invalid_data:
                self.record_solution(member, u.as_solution(self.build_problem(member)))
