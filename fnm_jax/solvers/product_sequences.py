"""`solve_eigenproblem` and `solve_transient` on the dictionary of products."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from fnm_jax.context.criteria import SolveMonitor
from fnm_jax.context.solve_context import SolveContext
from fnm_jax.context.warm_start import build_warm_start, reject_start
from fnm_jax.dictionaries.products import Product, ProductElements
from fnm_jax.discretization.separable.compression import require_separable_problem
from fnm_jax.discretization.separable.eigenpairs import EigenIterate, SeparableEigenDiscretization
from fnm_jax.discretization.separable.options import SeparableOptions
from fnm_jax.discretization.separable.terms import ProductsUnavailableError
from fnm_jax.discretization.separable.transient import SeparableTransientDiscretization, TransientIterate
from fnm_jax.inputs import arguments, data
from fnm_jax.inputs.data import Data
from fnm_jax.linalg.trains.functions import FunctionTrain
from fnm_jax.linalg.trains.networks import build_network
from fnm_jax.problems.features.problem_search import find_small_features
from fnm_jax.problems.features.search import find_data_features
from fnm_jax.problems.problem import Problem
from fnm_jax.problems.shifted import sample_mass
from fnm_jax.quadrature.automatic import PROBE_RULE
from fnm_jax.runtime.compiled import get_machine_epsilon
from fnm_jax.solution.eigenpairs import Eigenpairs
from fnm_jax.solution.failure import ConvergenceError
from fnm_jax.solution.solution import Result, Solution
from fnm_jax.solution.trajectory import Trajectory
from fnm_jax.solvers.block import SolutionBuilder, open_block_solve, run_block_solver
from fnm_jax.solvers.options import SolveOptions, get_max_neurons
from fnm_jax.solvers.products import AUTOMATIC_OPTIONS, require_default_method


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class ProductTrajectory(Trajectory):
    """A trajectory whose `evaluate` computes the solution between `times`, from the time since the first."""

    evaluate: Callable[[float], FunctionTrain] | None = None

    def at(self, t: float) -> Solution:
        t = arguments.validate_number("t", t)
        if (
            self.evaluate is None
            or not self._is_in_range(t)
            or abs(self.times - t).min() <= self._time_resolution
        ):
            return super().at(t)
        last = self.snapshots[-1]
        network = build_network(self.evaluate(t - self.times[0]))
        return Solution(last.problem or last.domain, network, np.nan, self.result)


def solve_eigenproblem_on_products(
    problem: Problem,
    mass: Data,
    count: int,
    shift: float | None,
    options: SolveOptions,
    validate_problem: Callable[[], object],
) -> Eigenpairs | None:
    """Return the eigenpairs, or None if collocation is to compute them.

    `validate_problem` raises an error unless `problem` is symmetric and has zero data.
    """

    def solve(separable_options: SeparableOptions, monitor: SolveMonitor) -> Eigenpairs:
        if shift is not None:
            raise ProductsUnavailableError("`shift` must be None, since sweeps find the lowest eigenvalues")
        context = _build_context(problem, {"mass": mass}, options, monitor)
        validate_problem()
        discretization = SeparableEigenDiscretization(context, separable_options, mass, count)

        def build_eigenpairs(iterate: EigenIterate, build_solution: SolutionBuilder) -> Eigenpairs:
            pairs = discretization.build_functions(iterate)
            functions = [build_solution(problem, build_network(train), estimate) for train, estimate in pairs]
            order = np.argsort(iterate.values)
            return Eigenpairs(
                jnp.asarray(iterate.values[order]), tuple(functions[index] for index in order), np.nan
            )

        return _run(discretization, options, build_eigenpairs)

    return _solve_if_suitable(problem, options, solve)


def solve_transient_on_products(
    problem: Problem,
    is_autonomous: bool,
    initial_values: tuple[Data, ...],
    mass: Data,
    times: np.ndarray,
    options: SolveOptions,
) -> Trajectory | None:
    """Return the trajectory, or None if collocation is to compute it. `problem` is that of the first time."""

    def solve(separable_options: SeparableOptions, monitor: SolveMonitor) -> Trajectory:
        if not is_autonomous or len(initial_values) > 1:
            raise ProductsUnavailableError("`problem` is a function of t, or `initial_velocity` is given")
        context = _build_context(problem, {"mass": mass, "initial": initial_values[0]}, options, monitor)
        discretization = SeparableTransientDiscretization(
            context, separable_options, mass, initial_values[0], times
        )

        def build_trajectory(iterate: TransientIterate, build_solution: SolutionBuilder) -> Trajectory:
            trains = discretization.initial_function, *iterate.snapshots
            pairs = zip(trains, (discretization.initial_error, *iterate.estimates), strict=True)
            snapshots = tuple(
                build_solution(problem, build_network(train), estimate) for train, estimate in pairs
            )
            return ProductTrajectory(times, snapshots, np.nan, evaluate=iterate.evaluate)

        return _run(discretization, options, build_trajectory)

    return _solve_if_suitable(problem, options, solve)


def _run(discretization: Any, options: SolveOptions, build_output: Callable[..., Any]) -> Any:
    """Call `run_block_solver`, which reads only the `context` and the `selected` iterate."""
    return run_block_solver(discretization, options, build_output)


def _solve_if_suitable[Output: (Eigenpairs, Trajectory)](
    problem: Problem, options: SolveOptions, solve: Callable[[SeparableOptions, SolveMonitor], Output]
) -> Output | None:
    """Call `solve` if the user has requested products, or from three dimensions on if they apply."""
    is_requested = isinstance(options.dictionary, Product)
    has_other_start = options.start is not None and not isinstance(
        options.start.network.elements, ProductElements
    )
    if is_requested:
        require_default_method(options)
        if has_other_start:
            reject_start("has neurons that Product() lacks. Pass the `dictionary` that it was solved with")
    elif options.chosen or has_other_start or (problem.domain.dimension < 3 and options.start is None):
        return None
    failure = None
    try:
        require_separable_problem(problem)
        with open_block_solve(options) as monitor:
            try:
                output = solve(SeparableOptions() if is_requested else AUTOMATIC_OPTIONS, monitor)
            except ConvergenceError as error:
                output, failure = error.solution, error
    except ProductsUnavailableError as error:
        if is_requested:
            raise ValueError(f"`dictionary` cannot be Product() here: {error}.") from None
        return None
    # In 3D collocation may succeed instead. It gets the whole `time_limit` again, so half must be left.
    has_time = monitor.remaining_seconds >= (options.time_limit or 0) / 2
    has_fallback = problem.domain.dimension == 3 and not is_requested and options.start is None
    if output.result != Result.successful and has_fallback and has_time:
        return None
    if failure is not None:
        raise failure
    return output


def _build_context(
    problem: Problem, fields: dict[str, Data], options: SolveOptions, monitor: SolveMonitor
) -> SolveContext:
    """Validate the data, and search it and `fields` for small features. The operator may be singular."""
    domain, rng = problem.domain, arguments.build_generator("key", options.key)
    start = build_warm_start(options.start, domain, options.criteria.neurons or get_max_neurons(None))
    domain.validate_resolution(get_machine_epsilon())
    problem.validate_boundary()
    points = PROBE_RULE.interior(domain, rng).points
    try:
        problem.sample(PROBE_RULE, rng)
        sample_mass(fields["mass"], points, problem)
        data.sample("initial", fields.get("initial", 0.0), points)
    except TypeError as error:  # complex data, which collocation may support
        raise ProductsUnavailableError(str(error).rstrip(".")) from None
    features = find_small_features(problem)
    for name, field in fields.items():
        features += tuple(find_data_features(name, field, domain, is_boundary=False))
    return SolveContext(
        problem, options.criteria, monitor, rng, None, 0.0, False, start=start, features=features
    )
