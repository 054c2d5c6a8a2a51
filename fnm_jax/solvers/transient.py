"""Entry point `solve_transient`: validate the problem, and run the adaptive solver on the method of lines."""

import copy
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fnm_jax.context.warm_start import is_same_domain
from fnm_jax.discretization.transient.discretization import TransientDiscretization, TransientIterate
from fnm_jax.discretization.transient.pulses import PulseSearch
from fnm_jax.discretization.transient.radau import build_tableau
from fnm_jax.discretization.transient.semidiscrete import INITIAL_NAMES, Evolution
from fnm_jax.discretization.transient.tangents import differentiate_coefficients
from fnm_jax.inputs import arguments, data
from fnm_jax.inputs.data import Data
from fnm_jax.problems.elliptic import Elliptic
from fnm_jax.problems.energy import Energy
from fnm_jax.problems.problem import Problem
from fnm_jax.problems.shifted import (
    build_shifted_problem,
    combine_data,
    include_density,
    sample_mass,
    sample_state,
)
from fnm_jax.problems.systems.elasticity import Elasticity
from fnm_jax.problems.systems.equation import Equation
from fnm_jax.quadrature.automatic import PROBE_RULE
from fnm_jax.runtime.arrays import is_under_transformation
from fnm_jax.runtime.jaxpr import eval_context
from fnm_jax.solution.failure import ConvergenceError
from fnm_jax.solution.trajectory import DenseOutput, Trajectory
from fnm_jax.solvers.block import (
    SolutionBuilder,
    build_collocation,
    open_block_solve,
    require_boundary,
    run_block_solver,
    validate_block_options,
)
from fnm_jax.solvers.options import SolveOptions
from fnm_jax.solvers.product_sequences import solve_transient_on_products
from fnm_jax.solvers.sensitivities import TracedData, list_argument_shapes, solve_differentiably
from fnm_jax.solvers.traced.partitioning import get_field_name, is_data_function

# Each traced number costs two passes through time.
MAX_PARAMETERS = 64
# The neurons are selected for implicit steps of the whole time span divided by this.
SHIFT_FACTOR = 4.0
# The data is searched for discontinuities and small features at these fractions of the time span.
PROBE_FRACTIONS = 0.618, 0.0, 0.27, 1.0
# So it is at this many times in and around its pulses.
PULSE_PROBE_COUNT = 6
# Each datum is searched for pulses at this many points, and with this value of u and of its derivatives.
PROBE_POINT_COUNT = 4
PROBE_STATE = 0.37


def solve_transient(
    problem: Problem | Callable[[float], Problem],
    initial: Data,
    times: Any,
    *,
    mass: Data = 1,
    initial_velocity: Data = None,
    **options: Any,
) -> Trajectory:
    """Solve mass · ∂ₜu + Lu = f, or with `initial_velocity`, mass · ∂ₜ²u + Lu = f.

    Args:
        problem: states Lu = f and the boundary conditions. It may be a function of the number t that returns
            problems of one class on one domain.
        initial: u at `times[0]`, as data. It may disagree with the boundary conditions.
        times: at least two increasing times. The tolerance holds at each but the first.
        mass: positive data. For an `Elasticity` it multiplies `density`. For an `Equation` with components it
            may be a vector, with zeros for constraints.
        initial_velocity: ∂ₜu at `times[0]`, as data.
        options: those of `solve`. `start` may be an earlier `Trajectory`, whose neurons are reused.

    Returns:
        The trajectory. Under `jax.grad`, u(t, x) is differentiable in the data.

    Raises:
        ConvergenceError: the tolerance was missed, unless `throw=False`.
    """
    times = arguments.validate_real_array("times", times, "a list of times")
    if times.ndim != 1 or len(times) < 2 or not (np.diff(times) > 0).all():
        raise ValueError(
            f"`times` must increase from the initial time, and have two or more entries: {times}."
        )
    given = (initial,) if initial_velocity is None else (initial, initial_velocity)
    initial_values = tuple(map(data.validate_data, INITIAL_NAMES, given))
    validated = validate_block_options("solve_transient", options)
    evolution = Evolution(problem, initial_values, data.validate_data("mass", mass), times)
    first = _validate_problem(problem(float(times[0])) if callable(problem) else problem)
    if is_under_transformation():
        build_data = lambda t: _EvolutionData(
            problem if isinstance(problem, Problem) else problem(t), initial_values, evolution.mass
        )
        traced = TracedData(build_data, float(times[0] + PROBE_FRACTIONS[0] * np.ptp(times)), first)
        if traced.tracers:
            return _solve_with_derivatives(_search_for_pulses(evolution, first), traced, validated)
    with eval_context():
        trajectory = solve_transient_on_products(
            first, evolution.is_autonomous, initial_values, evolution.mass, times, validated
        )
        return trajectory or _solve_concretely(_search_for_pulses(evolution, first), validated)[0]


class _EvolutionData(NamedTuple):
    problem: Problem
    initial: tuple[Data, ...]
    mass: Data


def _search_for_pulses(evolution: Evolution, first: Problem) -> Evolution:
    """Return `evolution` with the brief features in time of its data. `first` is its initial problem."""
    build_problem, rng = evolution.problem, np.random.default_rng(0)
    if isinstance(build_problem, Problem):
        return evolution
    with eval_context():
        nodes = PROBE_RULE.boundary(first.domain, rng), PROBE_RULE.interior(first.domain, rng)
    points = [rng.permutation(np.unique(each.points, axis=0))[:PROBE_POINT_COUNT] for each in nodes]
    list_leaves = lambda problem: jax.tree.leaves_with_path(problem, is_leaf=is_data_function)

    def sample_leaf(path: Any, leaf: Any) -> list[Any]:
        if not callable(leaf):
            return [leaf] if isinstance(leaf, float | int | np.ndarray | jax.Array) else []
        is_interior = path[0].name != "boundary_parts"
        shapes = list_argument_shapes(get_field_name(path), first, is_interior=is_interior)[1:]
        inputs = [(x, *(np.full(shape, PROBE_STATE) for shape in shapes)) for x in points[is_interior]]
        try:
            return [leaf(*arrays) for arrays in inputs]
        except AttributeError:  # NumPy arrays are far quicker, but lack `.at`
            return [leaf(*map(jnp.asarray, arrays)) for arrays in inputs]

    def sample_data(t: Any, is_selected: Callable[[Any], bool]) -> list[Any]:
        pairs = list_leaves(_validate_problem(build_problem(t)))
        return [value for path, leaf in pairs if is_selected(path) for value in sample_leaf(path, leaf)]

    paths = [path for path, _ in list_leaves(first)]
    return evolution._replace(brief_cells=PulseSearch().find_cells(sample_data, paths, evolution.times))


def _solve_with_derivatives(evolution: Evolution, traced: TracedData, options: SolveOptions) -> Trajectory:
    if traced.has_traced_domain:
        raise TypeError("`solve_transient` cannot differentiate with respect to the size of `domain`.")

    def bind(values: list[np.ndarray]) -> Evolution:
        problem, initial_values, mass = traced.bind(values, evolution.times[0])
        get_problem = problem if evolution.is_autonomous else lambda t: traced.bind(values, t).problem
        return evolution._replace(problem=get_problem, initial_values=initial_values, mass=mass)

    def solve_for(values: list[np.ndarray]) -> tuple[Any, np.ndarray]:
        trajectory, discretization = _solve_concretely(bind(values), options)
        assert trajectory.dense_output is not None
        return (trajectory, discretization), np.asarray(trajectory.dense_output.coefficients)

    def differentiate(
        output: Any, upper: list[np.ndarray], lower: list[np.ndarray], difference: float
    ) -> Any:
        trajectory, discretization = output
        with open_block_solve(options), discretization.context.monitor.suspend_deadline():
            evolutions = (_validate_in_time(bind(values)) for values in (upper, lower))
            quotients = differentiate_coefficients(discretization, *evolutions, difference)
        if quotients is None and options.throw:
            raise ConvergenceError(
                "The neurons of the solution do not resolve its derivative. Tighten `rtol`, or differentiate "
                "at a value where the parameter shapes the solution, such as a nonzero amplitude.",
                trajectory,
            )
        return np.nan * trajectory.dense_output.coefficients if quotients is None else quotients

    (trajectory, _), coefficients = solve_differentiably(
        "solve_transient", traced, solve_for, differentiate, MAX_PARAMETERS
    )
    return trajectory.attach_derivatives(coefficients)


def _solve_concretely(
    evolution: Evolution, options: SolveOptions
) -> tuple[Trajectory, TransientDiscretization]:
    with open_block_solve(options) as monitor:
        evolution = _validate_in_time(evolution)
        base_shift = (SHIFT_FACTOR / np.ptp(evolution.times)) ** evolution.order
        pilot, base_shift = _build_pilot_problem(evolution, base_shift)
        discretization = TransientDiscretization(
            build_collocation(pilot, options, monitor), evolution, base_shift
        )

        def build_trajectory(iterate: TransientIterate, build_solution: SolutionBuilder) -> Trajectory:
            steps, estimates = iterate.integration.steps, [iterate.initial_error, *iterate.relative_errors]
            snapshots = tuple(
                build_solution(
                    evolution.get_problem(t), iterate.neurons.build_network(row, pilot.domain), estimate
                )
                for t, row, estimate in zip(evolution.times, iterate.coefficients, estimates, strict=True)
            )
            coordinates = np.array([step.coordinates for step in steps])
            coefficients = iterate.basis.build_functions(np.vstack(list(coordinates))).get_coefficients()
            breakpoints = np.array([*(step.start for step in steps), iterate.end_time])
            nodes = build_tableau(coordinates.shape[1] - 1).nodes
            dense = DenseOutput(
                snapshots[0].network, breakpoints, nodes, coefficients.reshape(*coordinates.shape[:2], -1)
            )
            return Trajectory(evolution.times, snapshots, np.nan, dense_output=dense)

        return run_block_solver(discretization, options, build_trajectory), discretization


def _validate_problem(problem: Any) -> Problem:
    expected = "a differential equation, or a function of t that returns one"
    arguments.validate_instance("problem", problem, Elliptic | Energy | Equation | Elasticity, expected)
    require_boundary("solve_transient", problem)
    return problem


def _validate_in_time(evolution: Evolution) -> Evolution:
    """Return `evolution` with any density in its mass, and a function of t that memoizes and validates."""
    first = _validate_problem(evolution.get_problem(evolution.times[0]))
    evolution = evolution._replace(mass=include_density(first, evolution.mass))
    if evolution.is_autonomous:
        return evolution
    describe_structure = lambda problem: (
        type(problem),
        problem.half_order,
        problem.periodic_axes,
        [*map(type, problem.boundary_parts)],
    )

    @functools.cache
    def get_problem(t: float) -> Problem:
        problem = copy.copy(_validate_problem(evolution.get_problem(t)))
        has_same_domain = problem.domain is first.domain or is_same_domain(problem.domain, first.domain)
        if not has_same_domain or describe_structure(problem) != describe_structure(first):
            raise ValueError(
                f"`problem` must keep its class, order, domain and kinds of boundary conditions, but they "
                f"differ between t = {evolution.times[0]:g} and t = {t:g}."
            )
        problem.domain = first.domain
        return problem

    return evolution._replace(problem=get_problem)


def _build_pilot_problem(evolution: Evolution, shift: float) -> tuple[Problem, float]:
    """Return an implicit Euler step with the sources of several times, and its shift, which is ≥ `shift`."""
    times, mass = evolution.times, evolution.mass
    pulse_times = np.unique(evolution.brief_cells.clip(times[0], times[-1]))
    parts = np.array_split(pulse_times, PULSE_PROBE_COUNT)
    probe_times = [times[0] + fraction * np.ptp(times) for fraction in PROBE_FRACTIONS]
    probe_times += [part[len(part) // 2] for part in parts if len(part)]
    problem, *others = map(evolution.get_problem, probe_times)
    points = PROBE_RULE.interior(problem.domain, np.random.default_rng(0)).points
    masses = sample_mass(mass, points, problem)[:, 0]
    for name, field in zip(INITIAL_NAMES, evolution.initial_values, strict=False):
        sample_state(name, field, points, problem)
    if isinstance(problem, Elliptic):
        shift -= min(0.0, (data.sample("reaction", problem.reaction, points) / masses).min())
        problem = copy.copy(problem)
        sources = (source for other in others for source in getattr(other, "sources", ()))
        problem.sources += tuple(source for source in sources if not evolution.is_autonomous)
    state = evolution.initial_values[0]
    for velocity in evolution.initial_values[1:]:
        state = combine_data(lambda u, v: u + v / shift**0.5, state, velocity)
    return build_shifted_problem(problem, mass, shift, combine_data(lambda u, s: u * s, state, shift)), shift
