"""The solve of a problem with data on a grid, as a pure function for `jit`, `vmap` and `grad`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fnm_jax.dictionaries.splines import SplineElements
from fnm_jax.discretization.grid.discretization import FORMULATION
from fnm_jax.discretization.grid.plan import GridPlan, build_plan
from fnm_jax.discretization.grid.refinement import (
    GridIterate,
    attach_derivative,
    compute_relative_error,
    solve_level,
)
from fnm_jax.discretization.grid.sampling import GridSampler
from fnm_jax.inputs import arguments
from fnm_jax.inputs.breakpoints import AFFINE_PRIMITIVES
from fnm_jax.inputs.moving_jumps import is_grid_evaluation
from fnm_jax.inputs.pointwise import cache_traces
from fnm_jax.inputs.programs import run_staged
from fnm_jax.networks.chunked import ChunkedNetwork
from fnm_jax.problems.features.outliers import SearchedData
from fnm_jax.problems.features.search import find_data_features
from fnm_jax.problems.features.substitution import reject_hidden_features
from fnm_jax.problems.grid_analysis import analyze_data, reads_tracers
from fnm_jax.problems.problem import Problem
from fnm_jax.runtime.arrays import Array, apply_optimization_barrier, is_traced
from fnm_jax.runtime.batching import run_if_any_active
from fnm_jax.runtime.compiled import get_machine_epsilon
from fnm_jax.runtime.jaxpr import Var, eval_context, get_open_jaxpr
from fnm_jax.solution.records import Result
from fnm_jax.solution.traced import TracedSolution, TracedSolutionState
from fnm_jax.solvers.options import SolveOptions
from fnm_jax.solvers.termination import classify_error
from fnm_jax.solvers.traced.features import flag_traced_features
from fnm_jax.solvers.traced.limits import validate_traced_options
from fnm_jax.solvers.traced.partitioning import TracedCoefficient, is_data_function

# Each level that a traced solve may choose is compiled and stored. The first is exempt from these limits.
MAX_ADAPTIVE_LEVELS = 3
MAX_ADAPTIVE_POINTS = 2**19
# The largest relative tolerance of the solve for a tangent or an adjoint.
MAX_DERIVATIVE_RTOL = 1e-3
# Many members go on to a further level only if the last has multiplied their estimate by at most this.
MIN_LEVEL_REDUCTION = 0.7
# With one operand that depends on the point, these primitives create no peak or step.
MONOTONE_PRIMITIVES = {*AFFINE_PRIMITIVES, "mul", "exp", "exp2"}


def select_plan(problem: Problem, options: SolveOptions) -> GridPlan | None:
    """Return the plan of the solve on a grid, or None if the problem or the options call for another."""
    has_other_start = options.start is not None and not isinstance(
        options.start.network.elements, SplineElements
    )
    return None if options.chosen or has_other_start else build_plan(problem, options.criteria.neurons)


def needs_traced_solve(problem: Problem, options: SolveOptions) -> bool:
    """Return whether `solve_on_grid` applies, and the data or the key is traced."""
    plan = select_plan(problem, options)
    return plan is not None and (plan.is_traced or is_traced(options.key))


def list_level_sizes(problem: Problem, options: SolveOptions) -> list[int]:
    """Return the point count for each `level` of `solve_on_grid`, or nothing if that does not apply."""
    plan = select_plan(problem, options)
    return [] if plan is None else [level.point_count for level in plan.levels[1:]]


def solve_on_grid(problem: Problem, options: SolveOptions, level: int | None = None) -> TracedSolution:
    """Solve by the Galerkin form on splines whose knots lie on the grid of the data.

    Args:
        problem, options: a pair that `select_plan` has a plan for.
        level: the index of the trial space, from 0. None takes the first that meets the tolerance, among
            those that are small enough to be compiled together.

    Returns:
        The solution. A missed tolerance or invalid data shows in its `result`.
    """
    validate_traced_options(options)
    with cache_traces():
        plan = select_plan(problem, options)
        if plan is None:
            raise ValueError("`problem` has no data on a grid, or splines on that grid cannot solve it.")
        problem.domain.validate_resolution(get_machine_epsilon())
        if level is None:
            limits = enumerate(plan.levels[2 : MAX_ADAPTIVE_LEVELS + 1], 2)
            indices = [1, *(index for index, limit in limits if limit.point_count <= MAX_ADAPTIVE_POINTS)]
        else:
            indices = [1 + arguments.validate_integer("level", level, 0, len(plan.levels) - 2)]
        if not options.criteria.has_tolerance:
            indices = indices[-1:]
        _reject_unresolved_features(plan, indices[0])
        state = run_staged(lambda: _solve_levels(plan, options, indices))
        state = flag_traced_features(state, problem, _is_resolved_by_grid)
        sampled_problem = jax.tree.map(
            lambda leaf: _wrap_traced_function(leaf, problem.domain.dimension),
            problem,
            is_leaf=is_data_function,
        )
    rtol = options.criteria.rtol
    return TracedSolution.of(
        state, problem.domain, None, sampled_problem, throw=options.throw, rtol=rtol, formulation=FORMULATION
    )


def _is_resolved_by_grid(data: SearchedData) -> bool:
    """Return whether `data` is a `GridField`, up to scalings, shifts and exponentials.

    Its peaks are then those of the grid, which the levels resolve. A search would only lengthen compilation.
    """
    jaxpr = get_open_jaxpr(data.program)
    dependents = set(jaxpr.invars)
    for equation in jaxpr.eqns:
        dependent_count = sum(isinstance(atom, Var) and atom in dependents for atom in equation.invars)
        if not dependent_count:
            continue
        is_monotone = dependent_count == 1 and equation.primitive.name in MONOTONE_PRIMITIVES
        if not (is_monotone or is_grid_evaluation(equation)):
            return False
        dependents.update(equation.outvars)
    analysis = analyze_data(data.function, data.domain)
    return analysis.has_grid and not (analysis.reads_point or analysis.has_other_grids)


def _wrap_traced_function(leaf: Any, dimension: int) -> Any:
    """Return data that `flux` can sample at concrete points."""
    return TracedCoefficient(leaf, None) if callable(leaf) and reads_tracers(leaf, dimension) else leaf


def _reject_unresolved_features(plan: GridPlan, index: int) -> None:
    """Raise a ValueError if data that is not on a grid has a feature between the nodes of a level."""
    domain = plan.problem.domain
    for name, data, breakpoints, is_boundary in plan.entries:
        if not breakpoints.reads_point:
            continue
        if reads_tracers(data, domain.dimension):
            reject_hidden_features(name, data, domain, is_boundary=is_boundary)
        with eval_context():
            features = find_data_features(name, data, domain, is_boundary=is_boundary)
        for feature in features:
            is_sampled = feature.is_sampled_by(plan.levels[index].point_count)
            if not (is_sampled or plan.resolves_feature(index, feature)):
                raise ValueError(
                    f"{feature}, which falls between the points of a traced solve. State it as a GridField "
                    "or as a Box in a Piecewise, or solve without tracing."
                )


def _solve_levels(plan: GridPlan, options: SolveOptions, indices: list[int]) -> TracedSolutionState:
    """Stage the levels at `indices`. Each runs only if some member of a `vmap` has missed the tolerance."""
    sampler = GridSampler(plan, options.criteria)

    def sample_level(index: int) -> tuple[Any, Any]:
        return apply_optimization_barrier(plan.build_space(index)), sampler.sample_system(index)

    def classify(iterate: GridIterate, index: int) -> Array:
        rtol, atol, _ = sampler.build_tolerance(index)
        tolerance = atol + rtol * iterate.centered_norm if options.criteria.has_tolerance else jnp.inf
        result = classify_error(
            iterate.error,
            tolerance,
            iterate.centered_norm,
            iterate.rounding_floor,
            is_stagnated=False,
            balances_load=iterate.balances_load,
        )
        return jnp.where(iterate.is_valid, result, int(Result.invalid_data))

    def solve_differentiably(index: int, coarse: GridIterate, is_active: Array) -> GridIterate:
        space, system = sample_level(index)
        tolerance = sampler.build_tolerance(index)
        iterate = solve_level(space, system, coarse, tolerance, is_active)
        rtol = jnp.fmin(tolerance.rtol + tolerance.atol / iterate.centered_norm, MAX_DERIVATIVE_RTOL)
        return iterate._replace(coefficients=attach_derivative(space, system, iterate.coefficients, rtol))

    first = indices[0] - 1
    space, system = sample_level(first)
    iterate = solve_level(space, system, None, sampler.build_tolerance(first))
    is_active = jnp.asarray(True)
    networks = list[ChunkedNetwork]()
    summary: Any = None
    for index in indices:
        solve = lambda index=index, coarse=iterate, active=is_active: solve_differentiably(
            index, coarse, active
        )
        iterate = solve() if summary is None else run_if_any_active(is_active, solve)
        result = classify(iterate, index)
        may_improve = (result == Result.width_reached) | (result == Result.rounding_reached)
        is_selected = is_active & (~may_improve | (index == indices[-1]))
        networks.append(_build_network(plan.build_elements(index), iterate.coefficients, is_selected))
        level = plan.levels[index]
        estimate = jnp.where(iterate.is_valid, compute_relative_error(iterate), jnp.nan)
        counts = level.axes[0].size, level.point_count, index - first
        outcome: Any = estimate, result, *(0 * result + count for count in counts)
        select = lambda new, old, is_selected=is_selected: jnp.where(is_selected, new, old)
        summary = outcome if summary is None else jax.tree.map(select, outcome, summary)
        is_active &= ~is_selected
    return TracedSolutionState(networks, *summary)


def _build_network(elements: SplineElements, coefficients: Array, is_selected: Array) -> ChunkedNetwork:
    """Return the spline with `coefficients` if `is_selected`, and otherwise an inactive zero network."""
    parameters = elements.build_parameters(jnp.where(is_selected, coefficients, 0))
    # The cost of a point does not depend on the number of neurons, so they all form one chunk.
    return ChunkedNetwork(
        elements, parameters[None], is_selected * np.ones((1, len(parameters))), is_selected[None]
    )
