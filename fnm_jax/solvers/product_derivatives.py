"""Derivatives of a solve on products with respect to its data, by one tangent solve for each parameter."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fnm_jax.context.criteria import SolveMonitor
from fnm_jax.context.solve_context import SolveContext, build_context
from fnm_jax.dictionaries.products import Product
from fnm_jax.discretization.separable.discretization import SeparableDiscretization
from fnm_jax.discretization.separable.options import SeparableOptions
from fnm_jax.discretization.separable.tangents import compress_tangent_form
from fnm_jax.discretization.separable.terms import ProductsUnavailableError
from fnm_jax.domains.box import Box
from fnm_jax.inputs import arguments
from fnm_jax.inputs.moving_jumps import guard_moving_jumps
from fnm_jax.inputs.pointwise import cache_traces, trace_pointwise
from fnm_jax.linalg.trains.networks import extract_function
from fnm_jax.networks.chunked import ChunkedNetwork
from fnm_jax.problems.piecewise import Piecewise
from fnm_jax.problems.problem import Problem
from fnm_jax.runtime import threads
from fnm_jax.runtime.arrays import is_traced, is_under_jit
from fnm_jax.runtime.jaxpr import eval_context, eval_jaxpr, get_open_jaxpr
from fnm_jax.solution.records import Result
from fnm_jax.solution.traced import TracedSolution, TracedSolutionState
from fnm_jax.solvers.adaptive import AdaptiveSolver, Outcome, Phase
from fnm_jax.solvers.eager import run_loop
from fnm_jax.solvers.options import SolveOptions
from fnm_jax.solvers.products import AUTOMATIC_OPTIONS, require_default_method

# Each differentiated number costs one solve. The automatic choice accepts the smaller count.
MAX_PARAMETERS = 256
MAX_AUTOMATIC_PARAMETERS = 16


def solve_with_product_tangents(problem: Problem, options: SolveOptions) -> TracedSolution | None:
    """Solve a problem whose data `jax.grad` or `jax.jvp` traces, or return None if products do not apply."""
    is_requested = isinstance(options.dictionary, Product)
    is_automatic = not options.chosen and options.criteria.has_tolerance and problem.domain.dimension > 3
    if not (is_requested or is_automatic):
        return None
    try:
        if is_requested:
            require_default_method(options)
            return _solve(problem, options, SeparableOptions(), MAX_PARAMETERS)
        u = _solve(problem, options, AUTOMATIC_OPTIONS, MAX_AUTOMATIC_PARAMETERS)
    except ProductsUnavailableError as error:
        if is_requested:
            raise ValueError(f"`dictionary` cannot be Product() here: {error}.") from None
        return None
    return u if u.result == Result.successful else None


class _ParametrizedProblem:
    """A problem as a function of the vector of the traced numbers that its data reads.

    Attributes:
        parameters: that vector, which is traced.
    """

    def __init__(self, problem: Problem) -> None:
        is_function = lambda node: callable(node) and not isinstance(node, Piecewise)
        self._leaves, self._structure = jax.tree.flatten(problem, is_leaf=is_function)
        dimension = problem.domain.dimension
        self._programs, tracers = {}, {}
        for index, leaf in enumerate(self._leaves):
            program = trace_pointwise(leaf, dimension) if callable(leaf) else None
            if program is not None and is_traced(program.consts):
                program = self._programs[index] = trace_pointwise(
                    guard_moving_jumps("data", leaf, (dimension,)), dimension
                )
            tracers |= {
                id(value): value for value in (program.consts if program else [leaf]) if is_traced(value)
            }
        self._tracers = list(tracers.values())
        self.parameters = jnp.concatenate([jnp.ravel(tracer) for tracer in self._tracers] or [jnp.zeros(0)])

    def build_problem(self, values: np.ndarray, direction: np.ndarray | None = None) -> Problem:
        """Return the problem at `values`. With `direction`, each datum is replaced by its derivative."""
        leaves = []
        for index, leaf in enumerate(self._leaves):
            if index in self._programs:
                leaves.append(functools.partial(self._evaluate, self._programs[index], values, direction))
            elif is_traced(leaf):
                leaves.append(
                    np.asarray(self._select(leaf, values if direction is None else direction), float)
                )
            elif direction is None:
                leaves.append(leaf)
            else:
                leaves.append(
                    functools.partial(_evaluate_zero, leaf) if callable(leaf) else np.zeros_like(leaf)
                )
        problem = jax.tree.unflatten(self._structure, leaves)
        if direction is not None:
            for part, original in zip(
                problem.boundary_parts, self.build_problem(values).boundary_parts, strict=True
            ):
                part.where = original.where
        return problem

    def _select(self, constant: Any, values: Any) -> Any:
        """Return the entries of `values` that stand for `constant`, or `constant` if it is concrete."""
        start = 0
        for tracer in self._tracers:
            if tracer is constant:
                return values[start : start + tracer.size].reshape(tracer.shape).astype(tracer.dtype)
            start += tracer.size
        return constant

    def _evaluate(self, program: Any, values: np.ndarray, direction: np.ndarray | None, x: Any) -> Any:
        def evaluate(values: Any) -> Any:
            constants = [self._select(constant, values) for constant in program.consts]
            return eval_jaxpr(get_open_jaxpr(program), constants, jnp.asarray(x))[0] * 1.0

        return evaluate(values) if direction is None else jax.jvp(evaluate, (values,), (direction,))[1]


def _evaluate_zero(function: Callable[[Any], Any], x: Any) -> Any:
    return 0.0 * function(x)


def _solve(
    problem: Problem, options: SolveOptions, separable_options: SeparableOptions, max_parameters: int
) -> TracedSolution:
    if not isinstance(problem.domain, Box):
        raise ProductsUnavailableError("the `domain` is not a Box of concrete size")
    if options.start is not None or is_traced(options.key) or options.mesh is not None:
        raise ProductsUnavailableError("a differentiated solve takes no `start`, `devices` or traced `key`")
    parametrized = None if is_under_jit() else _ParametrizedProblem(problem)
    values = np.zeros(0) if parametrized is None else jax.lax.stop_gradient(parametrized.parameters)
    if parametrized is None or is_traced(values) or not np.size(values):
        raise ProductsUnavailableError(
            "`jax.jit` or `vmap` traces the data, but the ranks depend on its values. Use `solve_batch` for "
            "many problems, and `jax.grad` or `jax.jvp` outside `jax.jit`"
        )
    values = np.asarray(values)
    if len(values) > max_parameters:
        raise ProductsUnavailableError(
            f"the data reads {len(values)} differentiated numbers, above {max_parameters}"
        )
    offsets = _compute_offsets(parametrized.parameters)
    with eval_context(), threads.limit_blas_threads(), cache_traces():
        rng, monitor = arguments.build_generator("key", options.key), SolveMonitor(options.time_limit)
        context = build_context(parametrized.build_problem(values), options.criteria, monitor, rng)
        outcome, step_count = _run(context, SeparableDiscretization(context, separable_options))
        networks, result = [outcome.report.entries[outcome.report.best].network], outcome.result
        function = extract_function(networks[0])
        assert function is not None
        for value, direction in zip(values, np.eye(len(values), dtype=values.dtype), strict=True):
            build_form = functools.partial(
                compress_tangent_form,
                parametrized.build_problem(values, direction),
                function,
            )
            # A derivative that vanishes by cancellation is measured against the solution per parameter.
            tolerance = options.criteria.compute_tolerance(outcome.report.centered_norm)
            atol = tolerance / abs(value) if value and result == Result.successful else options.criteria.atol
            criteria = dataclasses.replace(options.criteria, atol=float(atol))
            tangent_context = dataclasses.replace(context, criteria=criteria)
            tangent, _ = _run(
                tangent_context, SeparableDiscretization(tangent_context, separable_options, build_form)
            )
            networks.append(tangent.report.entries[tangent.report.best].network)
            result = result or tangent.result
    subnetworks = [
        ChunkedNetwork.from_parameters(network.elements, network.parameters, factor * network.coefficients)
        for network, factor in zip(networks, [1.0, *offsets], strict=True)
    ]
    counts = int(result), len(networks[0].coefficients), outcome.report.point_count, step_count
    result_code, neuron_count, point_count, steps = map(jnp.asarray, counts)
    state = TracedSolutionState(
        subnetworks, jnp.asarray(outcome.report.estimate), result_code, neuron_count, point_count, steps
    )
    settings: dict[str, Any] = {
        "throw": options.throw,
        "rtol": options.criteria.rtol,
        "formulation": outcome.formulation,
    }
    return TracedSolution.of(state, problem.domain, None, problem, **settings)


def _run(context: SolveContext, discretization: SeparableDiscretization) -> tuple[Outcome, int]:
    context.monitor.has_solution = False
    outcome, step_count = run_loop(AdaptiveSolver(context, [Phase(lambda _: discretization)]))
    if outcome.result == Result.interrupted:
        raise KeyboardInterrupt
    return outcome, step_count


@jax.custom_jvp
def _compute_offsets(parameters: Any) -> Any:
    """Return zeros whose tangents are those of `parameters`."""
    return jnp.zeros_like(parameters)


@_compute_offsets.defjvp
def _differentiate_offsets(primals: tuple[Any], tangents: tuple[Any]) -> tuple[Any, Any]:
    if is_traced(primals):
        raise ProductsUnavailableError("a solve on products has only first derivatives")
    return jnp.zeros_like(primals[0]), tangents[0]
