"""A family of problems as a pure, differentiable function of one row of parameters."""

import dataclasses
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import numpy as np

from fnm_jax.runtime.arrays import Array, is_traced
from fnm_jax.runtime.compiled import jit_arrays
from fnm_jax.solution.solution import Result
from fnm_jax.solution.traced import TracedSolution
from fnm_jax.solvers.grid import MIN_LEVEL_REDUCTION, list_level_sizes, solve_on_grid
from fnm_jax.solvers.options import SolveOptions
from fnm_jax.solvers.parametric.basis import SharedBasis
from fnm_jax.solvers.parametric.derivatives import TangentProbe, compute_coefficients
from fnm_jax.solvers.parametric.family import ProblemFamily, convert_to_arrays, count_members, select_members
from fnm_jax.solvers.parametric.samples import fit_samples
from fnm_jax.solvers.traced.partitioning import PartitionedProblem
from fnm_jax.solvers.traced.solver import TracedSolver


class ParametricSolver(eqx.Module):
    """`build_solver` returns this. `solver(p)` solves the problem of one row of parameters.

    It works under `jax.jit`, `vmap` and `grad`. It is a pytree: pass it to a jitted function as an argument,
    so that its tables are not compiled in as constants.

    Attributes:
        neurons: the width of its shared basis, or None if it has none.
    """

    _tables: Any
    _solve: Callable[[Any, Any], Any] = eqx.field(static=True)
    _structure: Any = eqx.field(static=True)
    _row_types: tuple[jax.ShapeDtypeStruct, ...] = eqx.field(static=True)
    neurons: int | None = eqx.field(static=True)

    def __call__(self, p: Any) -> Any:
        """Solve for `p`, which is shaped like one row of the sample parameters.

        Returns:
            A `TracedSolution`, or the result of the user's `solver`. It has its own `error_estimate` and
            `result`. If the basis cannot serve `p`, it evaluates to NaN, unless `throw` was False.
        """
        leaves, structure = jax.tree.flatten(convert_to_arrays("p", p))
        shapes = [leaf.shape for leaf in leaves]
        expected_shapes = [row.shape for row in self._row_types]
        if structure != self._structure or shapes != expected_shapes:
            expected, actual = self._structure.unflatten(expected_shapes), structure.unflatten(shapes)
            raise ValueError(f"`p` must be one row of `parameters`, of shape {expected}; got {actual}.")
        pairs = [*zip(leaves, self._row_types, strict=True)]
        for leaf, row in pairs:
            if not np.can_cast(leaf.dtype, row.dtype, "same_kind"):
                raise TypeError(f"`p` must have the type {row.dtype} of `parameters`; got {leaf.dtype}.")
        return self._solve(self._tables, structure.unflatten([leaf.astype(row.dtype) for leaf, row in pairs]))

    def __repr__(self) -> str:
        return f"ParametricSolver({self.neurons} neurons)" if self.neurons else "ParametricSolver()"


def build_parametric_solver(
    family: ProblemFamily, parameters: Any, options: SolveOptions, solver: Callable[..., Any] | None
) -> ParametricSolver:
    """Return the solver on a grid's splines, on a shared basis, or else on the levels of a traced solve."""
    example = select_members(parameters, 0)
    leaves, structure = jax.tree.flatten(example)
    row_types = tuple(
        jax.ShapeDtypeStruct(leaf.shape, jax.dtypes.canonicalize_dtype(leaf.dtype)) for leaf in leaves
    )
    if solver is not None:
        return ParametricSolver(
            None, lambda _, row: solver(family.make_problem(row)), structure, row_types, None
        )
    member_options = dataclasses.replace(options, time_limit=None)
    level_count = len(family.inspect(example, lambda problem: list_level_sizes(problem, member_options)))
    if level_count:
        level = _select_grid_level(family, parameters, member_options, level_count)
        solve_row = lambda _, row: solve_on_grid(family.build_problem(row), member_options, level)
        return ParametricSolver(None, solve_row, structure, row_types, None)
    fit = fit_samples(family, parameters, options)
    if fit is not None:
        space = fit.trial_space

        def solve_on_basis(tables: Any, row: Any) -> TracedSolution:
            problem = family.partition(row).traced_problem if is_traced(row) else family.build_problem(row)
            return space.build_solution(*_solve_row(*tables, row), problem)

        tables = jax.device_put((fit.basis, fit.probe))
        return ParametricSolver(tables, solve_on_basis, structure, row_types, space.neuron_count)
    options = member_options
    plan = family.inspect(example, lambda problem: TracedSolver(PartitionedProblem(problem), options).plan)
    solve_traced = lambda row: TracedSolver(family.partition(row), options, plan).solve()
    # The plan is for traced data, so concrete parameters are traced too.
    solve_compiled = jax.jit(solve_traced)
    solve_on_levels = lambda _, row: solve_traced(row) if is_traced(row) else solve_compiled(row)
    return ParametricSolver(None, solve_on_levels, structure, row_types, None)


def _select_grid_level(
    family: ProblemFamily, parameters: Any, options: SolveOptions, level_count: int
) -> int:
    """Return the first level that serves every valid sample, or after which the estimates stop falling."""
    members, previous_estimate = range(count_members(parameters)), np.inf
    for level in range(level_count):
        solve = jax.jit(lambda row, level=level: solve_on_grid(family.build_problem(row), options, level))
        solutions = {member: solve(select_members(parameters, member)) for member in members}
        members = [
            member
            for member, u in solutions.items()
            if u.result not in (Result.successful, Result.invalid_data)
        ]
        estimate = max((float(solutions[member].error_estimate) for member in members), default=0.0)
        if not members or estimate > MIN_LEVEL_REDUCTION * previous_estimate:
            return level
        previous_estimate = estimate
    return level_count - 1


@jit_arrays
def _solve_row(basis: SharedBasis, probe: TangentProbe | None, row: Any) -> tuple[Array, Array, Array]:
    """Return the coefficients, the error estimate and the result of one member."""
    basis, parameters = jax.lax.stop_gradient((basis, jax.tree.map(lambda leaf: leaf[None], row)))
    solutions = select_members(basis.solve(parameters), 0)
    coefficients = compute_coefficients(basis, probe, row, solutions.coordinates)
    return coefficients, solutions.error_estimate, solutions.result
