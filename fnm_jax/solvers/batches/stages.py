"""The order of a batch's stages. Each takes the members that the earlier ones have left."""

import logging
from collections.abc import Generator, Iterator

import numpy as np

from fnm_jax.inputs.programs import PROBLEM_TRACING_ERRORS
from fnm_jax.problems.problem import Problem
from fnm_jax.runtime.mappings import evict_kernels_near_map_limit
from fnm_jax.solution.solution import Result
from fnm_jax.solvers.batches.job import BatchJob
from fnm_jax.solvers.batches.shared import SharedStage
from fnm_jax.solvers.batches.vectorized import VectorizedStage
from fnm_jax.solvers.grid import MIN_LEVEL_REDUCTION, list_level_sizes, solve_on_grid
from fnm_jax.solvers.parametric.family import select_members
from fnm_jax.solvers.parametric.rounds import analyze_family
from fnm_jax.solvers.traced.partitioning import PartitionedProblem
from fnm_jax.solvers.traced.plan import TracedPlan
from fnm_jax.solvers.traced.solver import TracedSolver

# Fewer members than this do not repay the compilation of a traced solve, once most others are solved.
MIN_VECTORIZED_REMAINDER = 16
# About the memory of one member's solve on a grid, for each quadrature point.
GRID_BYTES_PER_POINT = 400

log = logging.getLogger(__name__)


def run_stages(job: BatchJob) -> Generator[int]:
    """Fill `job.batch`, and yield the number of members that each piece of work has finished."""
    members = np.arange(len(job.batch))
    for done in _run_traced_stages(job, members) if job.solver is None else ():
        yield len(done) - len(job.list_unfinished(done))
    errors = list[Exception]()
    for member in job.list_unfinished(members).tolist():
        errors += _solve_member_eagerly(job, member)
        yield 1
    if len(errors) == len(members):
        raise errors[0]


def _run_traced_stages(job: BatchJob, members: np.ndarray) -> Iterator[np.ndarray]:
    evict_kernels_near_map_limit()
    family, options, example = job.family, job.options, select_members(job.parameters, 0)
    try:
        level_sizes = family.inspect(example, lambda problem: list_level_sizes(problem, options))
        if level_sizes:
            family.inspect(example, lambda problem: solve_on_grid(problem, options, 0))
        else:
            analysis = analyze_family(family, job.parameters, options)
    except PROBLEM_TRACING_ERRORS as error:
        log.info("The members are solved one by one: %s", error)
        return
    if level_sizes:
        yield from _run_grid_levels(job, members, level_sizes)
        return
    if analysis.can_share_basis:
        stage = SharedStage(job, analysis.anisotropic)
        yield from stage.run(members)
        members = members[stage.is_unsupported]
        if len(members) < min(len(job.batch), MIN_VECTORIZED_REMAINDER):
            return
    if analysis.is_system and options.criteria.has_tolerance:
        return  # the fixed levels of a system are so wide that adaptive solves are faster

    def plan_levels(problem: Problem) -> tuple[TracedPlan, int]:
        solver = TracedSolver(PartitionedProblem(problem), options)
        return solver.plan, solver.estimate_member_bytes()

    try:
        plan, member_bytes = family.inspect(example, plan_levels)
    except PROBLEM_TRACING_ERRORS as error:
        log.info("The members are solved one by one: %s", error)
        return
    solve_member = lambda parameters: TracedSolver(family.partition(parameters), options, plan).solve()
    yield from VectorizedStage(job, solve_member, member_bytes).run(members)


def _run_grid_levels(job: BatchJob, members: np.ndarray, level_sizes: list[int]) -> Iterator[np.ndarray]:
    """Solve members with data on a grid. Those that miss the tolerance go on together, one level finer."""
    batch, first_level = job.batch, 0 if job.options.criteria.has_tolerance else len(level_sizes) - 1
    for level, point_count in enumerate(level_sizes[first_level:], first_level):
        solve_member = lambda row, level=level: solve_on_grid(
            job.family.build_problem(row), job.options, level
        )
        previous_estimates = batch.error_estimate[members]
        yield from VectorizedStage(job, solve_member, GRID_BYTES_PER_POINT * point_count).run(members)
        is_open = ~np.isin(batch.result[members], (Result.successful, Result.invalid_data))
        members = members[
            is_open & ~(batch.error_estimate[members] > MIN_LEVEL_REDUCTION * previous_estimates)
        ]
        if len(members) < 2:
            return


def _solve_member_eagerly(job: BatchJob, member: int) -> list[Exception]:
    """Solve one member adaptively, and keep the better result. Return the error if it is invalid."""
    batch, seconds = job.batch, job.remaining_seconds
    if seconds <= 0:
        batch.result[member] = Result.time_reached
        return []
    try:
        u = job.solve_member(member, seconds if seconds < np.inf else None)
    except ValueError as error:
        log.info("Member %d has invalid data: %s", member, error)
        batch.result[member] = Result.invalid_data
        batch.error_estimate[member] = np.nan
        return [error]
    if u.result == Result.successful or not batch.error_estimate[member] <= u.error_estimate:
        job.record_solution(member, u)
    return []
