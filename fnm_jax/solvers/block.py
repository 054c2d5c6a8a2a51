"""What `solve_eigenproblem` and `solve_transient` share: their options, their loop and their errors."""

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Generator
from typing import Any

import numpy as np

from fnm_jax.context.criteria import SolveMonitor
from fnm_jax.context.methods import OrthogonalGreedy
from fnm_jax.discretization.collocation.block import BlockDiscretization, BlockIterate
from fnm_jax.discretization.collocation.discretization import (
    CollocationDiscretization,
)
from fnm_jax.domains.samples import Samples
from fnm_jax.inputs.pointwise import cache_traces
from fnm_jax.networks.network import Network
from fnm_jax.problems.problem import Problem
from fnm_jax.runtime import threads
from fnm_jax.runtime.device_profile import get_device_profile
from fnm_jax.runtime.mappings import evict_kernels_near_map_limit
from fnm_jax.solution.eigenpairs import Eigenpairs
from fnm_jax.solution.failure import ConvergenceError, Interrupted
from fnm_jax.solution.records import HistoryEntry, Result
from fnm_jax.solution.solution import History, Solution
from fnm_jax.solution.statistics import SolveStatistics
from fnm_jax.solution.trajectory import Trajectory
from fnm_jax.solvers import messages
from fnm_jax.solvers.adaptive import AdaptiveSolver, Phase
from fnm_jax.solvers.eager import build_validated_context, run_loop
from fnm_jax.solvers.options import SolveOptions, validate_options
from fnm_jax.solvers.progress import open_progress_bar
from fnm_jax.solvers.solve import solve
from fnm_jax.strong_form.analysis import CollocationUnavailableError

# The default limit on the width. The reduced problems are dense, and are solved on the host.
MAX_DEFAULT_NEURONS = 2560

# Takes a problem, a network and its relative error estimate.
type SolutionBuilder = Callable[[Problem, Network, float], Solution]


def validate_block_options(function_name: str, options: dict[str, Any]) -> SolveOptions:
    """Validate the options of `solve` that were passed to `function_name`, and refuse the unsupported."""
    for name in options.keys() - (inspect.signature(solve).parameters.keys() - {"problem"}):
        raise TypeError(f"`{function_name}` has no option `{name}`.")
    start = options.get("start")
    if isinstance(start, Eigenpairs | Trajectory):
        start = (start.functions if isinstance(start, Eigenpairs) else start.snapshots)[-1]
    validated = validate_options(**options | {"start": start})
    method = validated.method or OrthogonalGreedy()
    is_collocation = isinstance(method, OrthogonalGreedy) and not (
        method.form == "weak" or method.selection or method.refine
    )
    requirements = {
        "`norm` must be 'L2'": validated.criteria.norm == "L2",
        "`method` must be None or OrthogonalGreedy(form='residual')": is_collocation,
        "`quadrature` must be None": validated.quadrature is None,
        "`devices` must be None": validated.mesh is None,
        "`keep` must be 'best'": validated.keep == "best",
    }
    for requirement, is_met in requirements.items():
        if not is_met:
            raise ValueError(f"{requirement} in `{function_name}`, which uses adaptive collocation.")
    return validated


def require_boundary(function_name: str, problem: Problem) -> None:
    """Raise a ValueError if `problem` has no strong form because of its domain or its point loads."""
    if isinstance(problem.domain, Samples):
        raise ValueError(f"The `domain` in `{function_name}` must be a shape, not Samples.")
    if problem.point_loads:
        raise ValueError(f"The `problem` in `{function_name}` cannot have a PointLoad.")


@contextlib.contextmanager
def open_block_solve(options: SolveOptions) -> Generator[SolveMonitor]:
    """Set up the threads, the caches and the progress bar of one solve, and start its clock."""
    criteria, monitor = options.criteria, SolveMonitor(options.time_limit)
    total = None if criteria.has_tolerance else criteria.neurons
    evict_kernels_near_map_limit()
    with (
        threads.limit_blas_threads(),
        cache_traces(),
        open_progress_bar(options.progress, total, "neurons", rate=False) as bar,
    ):
        monitor.bar = None if bar.disable else bar
        yield monitor


def build_collocation(
    pilot: Problem, options: SolveOptions, monitor: SolveMonitor
) -> CollocationDiscretization:
    """Validate the data of the shifted source problem `pilot`, and return its discretization."""
    context = build_validated_context(pilot, options, monitor)
    max_neurons = options.criteria.neurons or min(MAX_DEFAULT_NEURONS, get_device_profile().max_neurons)
    try:
        collocation = CollocationDiscretization(context, options.dictionary, None, False, max_neurons)
    except CollocationUnavailableError as error:
        raise ValueError(f"`problem` needs a strong form here, but {error}.") from None
    if options.start is not None and not collocation.accepts_start:
        raise ValueError("`start` has neurons that this solve cannot use. Leave it out.")
    return collocation


def run_block_solver[Iterate: BlockIterate, Output: (Eigenpairs, Trajectory)](
    discretization: BlockDiscretization[Iterate],
    options: SolveOptions,
    build_output: Callable[[Iterate, SolutionBuilder], Output],
) -> Output:
    """Run the adaptive solver, and return `build_output` of the iterate that it selects.

    Raises:
        ConvergenceError: the tolerance was missed and `options.throw` is set.
        Interrupted: Ctrl-C ended the solve after its first iterate.
    """
    context = discretization.context
    outcome, step_count = run_loop(AdaptiveSolver(context, [Phase(lambda _: discretization)]))
    result, iterate = outcome.result, discretization.selected
    assert iterate is not None
    if result == Result.successful and not iterate.is_complete and not context.criteria.has_tolerance:
        result = Result.width_reached
    statistics = SolveStatistics(
        outcome.formulation, outcome.report.point_count, step_count, context.criteria.rtol
    )

    def build_solution(problem: Problem, network: Network, estimate: float) -> Solution:
        entries = [HistoryEntry(network, np.nan, float(estimate))]
        return History(problem, entries, result, statistics=statistics).solution(0)

    with context.monitor.suspend_deadline():
        output = build_output(iterate, build_solution)
    output = dataclasses.replace(output, error_estimate=outcome.report.estimate, result=result)
    if result == Result.interrupted:
        raise Interrupted(f"The solve was interrupted. This exception's `.solution` is {output}.", output)
    if result == Result.successful or not options.throw:
        return output
    has_cause = result in (Result.stagnated, Result.width_reached) or outcome.misses_feature
    any_output: Any = output
    error: ConvergenceError = messages.build_convergence_error(
        options, any_output, outcome.failure_cause if has_cause else None
    )
    raise ConvergenceError(str(error).replace(" in the L2 norm", "", isinstance(output, Eigenpairs)), output)
