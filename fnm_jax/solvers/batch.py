"""Entry points `solve_batch` and `build_solver`, which validate their arguments."""

import contextlib
import functools
from collections.abc import Callable, Collection
from typing import Any

from fnm_jax.inputs import arguments
from fnm_jax.problems.problem import Problem
from fnm_jax.runtime.arrays import is_traced
from fnm_jax.solution.batch import Batch
from fnm_jax.solution.failure import Interrupted
from fnm_jax.solvers.batches.job import BatchJob
from fnm_jax.solvers.batches.stages import run_stages
from fnm_jax.solvers.options import validate_options
from fnm_jax.solvers.parametric.family import ProblemFamily, validate_parameters
from fnm_jax.solvers.parametric.solver import ParametricSolver, build_parametric_solver
from fnm_jax.solvers.progress import open_progress_bar
from fnm_jax.solvers.solve import solve

FORWARDED_OPTIONS = (
    "rtol",
    "atol",
    "norm",
    "neurons",
    "dictionary",
    "method",
    "quadrature",
    "keep",
    "key",
    "devices",
)


def solve_batch(
    make_problem: Callable[[Any], Problem],
    parameters: Any,
    *,
    solver: Callable[..., Any] | None = None,
    output: Callable[[Any], Any] | None = None,
    chunk: int | None = None,
    time_limit: float | None = None,
    progress: bool | None = None,
    throw: bool = True,
    **options: Any,
) -> Batch:
    """Solve `make_problem(p)` for each row `p` along the first axis of `parameters`.

    A member that fails is flagged in the batch's `result`, and does not affect the others.

    Args:
        make_problem: maps one member's parameters to its problem.
        parameters: an array, or a tuple or dict of arrays, with one row for each member.
        solver: replaces `solve`, as `functools.partial(solve_eigenproblem, count=3)` does. It gets each
            member's problem in turn, with the options.
        output: a function of a solution. The batch then stores its values as `outputs`, and no solutions.
        chunk: the number of members that are solved at once. By default, as many as fit in memory.
        time_limit: seconds for the whole batch, after which no member is started.
        progress: whether to show a progress bar. None shows it on long runs in terminals and notebooks.
        throw: whether a member that missed the tolerance evaluates to NaN.
        options: those of `solve`, except `start`. The members are distributed over `devices`.

    Returns:
        The members' solutions or outputs, with their results and error estimates.
    """
    _require_options("solve_batch", options, FORWARDED_OPTIONS)
    family, parameters = _validate_family("solve_batch", make_problem, parameters)
    output = None if output is None else arguments.validate_function("output", output)
    chunk = None if chunk is None else arguments.validate_integer("chunk", chunk)
    solve_options = validate_options(time_limit=time_limit, progress=progress, throw=throw, **options)
    job = BatchJob(family, parameters, output, solve_options, chunk, _bind_options(solver, options))
    # A suspended stage holds settings of the process, which closing it restores.
    with (
        open_progress_bar(progress, len(job.batch), "problems") as bar,
        contextlib.closing(run_stages(job)) as stages,
    ):
        try:
            for finished_count in stages:
                bar.update(finished_count)
        except KeyboardInterrupt:
            message = "The batch was interrupted. The members solved so far are in `sys.last_value.solution`."
            raise Interrupted(message, job.batch) from None
    return job.batch


def build_solver(
    make_problem: Callable[[Any], Problem],
    parameters: Any,
    *,
    solver: Callable[..., Any] | None = None,
    **options: Any,
) -> ParametricSolver:
    """Grow one basis for sample parameters, and return it as a differentiable function of one parameter row.

    Args:
        make_problem: maps one row of parameters to its problem. JAX must be able to trace it.
        parameters: samples of the rows that will be solved, as for `solve_batch`.
        solver: replaces `solve`, as in `solve_batch`. Each call then runs it anew, and cannot be jitted.
        options: those of `solve`, except `start` and `devices`. `time_limit` applies to the growth.

    Returns:
        A pytree. `solver(p)` is a pure JAX function that gives a `TracedSolution`.
    """
    _require_options(
        "build_solver", options, {*FORWARDED_OPTIONS, "time_limit", "progress", "throw"} - {"devices"}
    )
    family, parameters = _validate_family("build_solver", make_problem, parameters)
    return build_parametric_solver(
        family, parameters, validate_options(**options), _bind_options(solver, options)
    )


def _bind_options(solver: Any, options: dict[str, Any]) -> Callable[..., Any] | None:
    if solver is None or solver is solve:
        return None
    return functools.partial(arguments.validate_function("solver", solver), **options)


def _require_options(function_name: str, options: dict[str, Any], valid_names: Collection[str]) -> None:
    for name in sorted(set(options) - set(valid_names)):
        raise TypeError(f"`{function_name}` has no option `{name}`.")


def _validate_family(function_name: str, make_problem: Any, parameters: Any) -> tuple[ProblemFamily, Any]:
    if is_traced(parameters):
        raise TypeError(
            f"`{function_name}` cannot be traced. Under `jax.jit` or `grad`, call a solver that "
            "`build_solver` has returned, or use `jax.vmap` of `solve`."
        )
    family = ProblemFamily(arguments.validate_function("make_problem", make_problem))
    return family, validate_parameters("parameters", parameters)
