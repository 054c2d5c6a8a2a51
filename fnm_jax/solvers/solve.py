"""Entry point `solve`: validate the options and dispatch to the eager or traced solver."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.core

from fnm_jax.context.methods import Method
from fnm_jax.dictionaries.dictionary import AbstractDictionary
from fnm_jax.inputs import arguments
from fnm_jax.inputs.pointwise import cache_traces
from fnm_jax.problems.fit import Regression
from fnm_jax.problems.problem import Problem
from fnm_jax.problems.systems.complex_elliptic import convert_complex_problem
from fnm_jax.quadrature.rule import Rule
from fnm_jax.runtime.arrays import is_traced, is_under_jit, is_under_transformation
from fnm_jax.runtime.mappings import evict_kernels_near_map_limit
from fnm_jax.solution.solution import Result, Solution
from fnm_jax.solution.traced import TracedSolution
from fnm_jax.solvers.eager import solve_eagerly
from fnm_jax.solvers.grid import needs_traced_solve, solve_on_grid
from fnm_jax.solvers.messages import build_convergence_error
from fnm_jax.solvers.options import SolveOptions, validate_options
from fnm_jax.solvers.traced.partitioning import PartitionedProblem
from fnm_jax.solvers.traced.solver import TracedSolver

# A larger `quadrature` is processed tile by tile by the traced solver, which needs far less memory.
MAX_UNTILED_POINTS = 2**22


def solve(
    problem: Problem,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    norm: str = "L2",
    neurons: int | None = None,
    dictionary: AbstractDictionary | None = None,
    method: Method | None = None,
    quadrature: Rule | None = None,
    start: Solution | None = None,
    time_limit: float | None = None,
    keep: str = "best",
    key: Any = 0,
    progress: bool | None = None,
    devices: Sequence[Any] | None = None,
    throw: bool = True,
) -> Any:
    """Build a network until ‖error‖ ≤ atol + rtol · ‖u − mean u‖, or until it has `neurons` neurons.

    Args:
        problem: an `Elliptic`, `Plate`, `Energy`, `Fit`, `Equation` or `Elasticity`.
        rtol, atol: the tolerance. With neither of them nor `neurons`, rtol is 1e-4, and
            `Fit.samples` stops at the least held-out error.
        norm: "L2" or "energy", for the tolerance and the estimate.
        neurons: the maximum number of neurons.
        dictionary, method, quadrature: each is chosen automatically by default. A given rule is not refined.
        start: an earlier solution, possibly a loaded one, to continue from.
        time_limit: seconds, after which the best solution so far is kept. The first iterate always finishes.
        keep: "best" for the best validated iterate, or "last".
        key: a JAX key or an integer. On a CPU the same key gives the same bits.
        progress: whether to show a progress bar. None shows it on long solves in terminals and notebooks.
        devices: JAX devices to distribute the points over, such as `jax.devices()`.
        throw: whether a missed tolerance raises `ConvergenceError`, or only shows in the solution's `result`.

    Returns:
        A `Solution`. Under `jax.jit`, or with data that `vmap` or `grad` traces, a `TracedSolution`, whose
        `result` reports a missed tolerance.
    """
    arguments.validate_instance("problem", problem, Problem, "a problem, such as an Elliptic")
    with cache_traces() as traces:
        problem = convert_complex_problem(problem)
    method_options = {"dictionary": dictionary, "method": method, "quadrature": quadrature, "start": start}
    run_options = {"time_limit": time_limit, "keep": keep, "key": key, "progress": progress, "throw": throw}
    options = validate_options(rtol, atol, norm, neurons, devices, **method_options, **run_options)
    if isinstance(problem, Regression) and rtol is None:
        # No default suits data whose noise is unknown.
        options = dataclasses.replace(options, criteria=dataclasses.replace(options.criteria, rtol=0.0))
    evict_kernels_near_map_limit()
    if is_under_transformation():
        from fnm_jax.solvers.parametric.transformed import solve_concrete_batch
        from fnm_jax.solvers.product_derivatives import solve_with_product_tangents

        if needs_traced_solve(problem, options):
            return solve_on_grid(problem, options)
        partitioned = PartitionedProblem(problem)
        if partitioned.is_traced or is_traced(key):
            u = solve_concrete_batch(partitioned, options)
            u = solve_with_product_tangents(problem, options) if u is None else u
            return TracedSolver(partitioned, options).solve() if u is None else u
    with jax.core.eval_context():
        solver = _build_tiled_solver(problem, options)
        u = (
            solve_eagerly(problem, options, traces)
            if solver is None
            else _solve_concretely(solver, problem, options)
        )
    return TracedSolution.from_solution(u, problem, throw=throw) if is_under_jit() else u


def _build_tiled_solver(problem: Problem, options: SolveOptions) -> TracedSolver | None:
    """Return the traced solver for a concrete problem on several devices or very many points, else None."""
    if options.mesh is not None:
        return TracedSolver(PartitionedProblem(problem), options)
    rule, dictionary = options.quadrature, options.dictionary
    # At a fixed width, or with nonsmooth neurons, the weak form is far more accurate.
    suits_collocation = options.criteria.has_tolerance and (dictionary is None or dictionary.analytic)
    if (
        suits_collocation
        and rule is not None
        and rule.estimate_point_count(problem.domain.dimension) > MAX_UNTILED_POINTS
    ):
        with contextlib.suppress(TypeError, ValueError):  # the adaptive solve has fewer limits
            return TracedSolver(PartitionedProblem(problem), options)
    return None


def _solve_concretely(solver: TracedSolver, problem: Problem, options: SolveOptions) -> Solution:
    u = solver.solve().as_solution(problem)
    if u.result == Result.successful or not options.throw:
        return u
    raise build_convergence_error(options, u)
