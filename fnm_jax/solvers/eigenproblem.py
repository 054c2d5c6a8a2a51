"""Entry point `solve_eigenproblem`: validate the problem, shift it, and run the adaptive solver."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from fnm_jax.discretization.spectral.discretization import EigenDiscretization, EigenIterate
from fnm_jax.discretization.spectral.rayleigh import RayleighQuotients, list_linear_fields
from fnm_jax.inputs import arguments, data
from fnm_jax.inputs.data import Data
from fnm_jax.problems.boundary import sample_traces
from fnm_jax.problems.elliptic import Elliptic
from fnm_jax.problems.features.problem_search import find_small_features
from fnm_jax.problems.problem import Problem
from fnm_jax.problems.shifted import build_shifted_problem, include_density, sample_mass
from fnm_jax.problems.systems.elasticity import Elasticity
from fnm_jax.quadrature.automatic import PROBE_RULE
from fnm_jax.quadrature.rule import Nodes
from fnm_jax.runtime.arrays import Array, is_traced, is_under_transformation
from fnm_jax.runtime.jaxpr import eval_context
from fnm_jax.solution.eigenpairs import Eigenpairs
from fnm_jax.solution.solution import Solution
from fnm_jax.solvers.block import (
    SolutionBuilder,
    build_collocation,
    open_block_solve,
    require_boundary,
    run_block_solver,
    validate_block_options,
)
from fnm_jax.solvers.options import SolveOptions
from fnm_jax.solvers.product_sequences import solve_eigenproblem_on_products
from fnm_jax.solvers.sensitivities import TracedData, solve_differentiably

# Beyond the mass and `list_linear_fields`, each traced number costs two samples of the weak form.
MAX_PARAMETERS = 1024
TRACING_MESSAGE = (
    "`solve_eigenproblem` needs concrete data: no data that `jit` or `vmap` traces, and no second derivative."
)


def solve_eigenproblem(
    problem: Problem, count: int = 6, *, shift: float | None = None, mass: Data = 1, **options: Any
) -> Eigenpairs:
    """Solve Lu = λ · mass · u, where L is the operator of `problem` with its boundary conditions.

    Args:
        problem: a symmetric linear problem whose source and boundary data are zero.
        count: the number of eigenvalues, each counted with its multiplicity.
        shift: selects the eigenvalues nearest to it. None selects the lowest.
        mass: positive data. For an `Elasticity` it multiplies `density`.
        options: those of `solve`. `rtol` and `atol` refer to each eigenvalue, and a zero one is measured
            against the smallest other. `start` may be earlier `Eigenpairs`.

    Returns:
        The eigenvalues in ascending order, with eigenfunctions that are orthonormal in the mass. Under
        `jax.grad`, `values` is differentiable in the data of `problem` and in `mass`.

    Raises:
        ConvergenceError: the tolerance was missed, unless `throw=False`.
    """
    arguments.validate_instance(
        "problem", problem, Elliptic | Elasticity, "an Elliptic, a Plate or an Elasticity"
    )
    require_boundary("solve_eigenproblem", problem)
    count = arguments.validate_integer("count", count)
    shift = None if shift is None else arguments.validate_number("shift", shift)
    mass = data.validate_data("mass", mass)
    validated = validate_block_options("solve_eigenproblem", options)
    solve = lambda given: _solve_concretely(given.problem, given.mass, count, shift, validated)
    given = _EigenData(problem, mass)
    traced = TracedData(lambda _: given, 0.0, problem) if is_under_transformation() else None
    if traced is None or not traced.tracers:
        with eval_context():
            nodes = lambda: PROBE_RULE.boundary(problem.domain, np.random.default_rng(0))
            validate = lambda: _sample_elliptic(problem, _list_probe_points(problem), nodes())
            eigenpairs = solve_eigenproblem_on_products(problem, mass, count, shift, validated, validate)
            return eigenpairs or solve(given)

    parameters = [*map(jax.lax.stop_gradient, traced.tracers)]
    if is_traced(parameters):
        raise TypeError(TRACING_MESSAGE)
    with eval_context():
        concrete = traced.bind([*map(np.asarray, parameters)], 0.0)
        names = list_linear_fields(concrete.problem)
    remainder = copy.copy(problem)
    vars(remainder).update({name: getattr(concrete.problem, name) for name in names})
    if TracedData(lambda _: _EigenData(remainder, 1.0), 0.0, problem).tracers:
        eigenpairs, values = _solve_with_difference_quotients(traced, solve)
    else:
        with eval_context():
            eigenpairs = solve(concrete)
            quotients = RayleighQuotients(eigenpairs)
        values = eigenpairs.values + _extract_tangents(
            quotients.trace_changes(eigenpairs.values, concrete, given)
        )
    return dataclasses.replace(eigenpairs, values=values, functions=_TracedFunctions(eigenpairs.functions))


@jax.custom_jvp
def _extract_tangents(changes: Array) -> Array:
    """Return zeros with the first derivatives of `changes`. A second derivative is refused."""
    return jnp.zeros_like(changes)


@_extract_tangents.defjvp
def _differentiate_changes(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    if is_traced(primals):
        raise TypeError(TRACING_MESSAGE)
    return jnp.zeros_like(primals[0]), tangents[0]


def _solve_with_difference_quotients(
    traced: TracedData, solve: Callable[[Any], Eigenpairs]
) -> tuple[Eigenpairs, Array]:
    """Return the eigenpairs and their traced values, for tracers in any data or in the domain."""
    bind = traced.bind

    def solve_for(values: list[np.ndarray]) -> tuple[tuple[Eigenpairs, RayleighQuotients], np.ndarray]:
        eigenpairs = solve(bind(values, 0.0))
        partition = eigenpairs.functions[0].network.subdomains
        if traced.has_traced_domain and partition and len(partition.subdomains) > 1:
            raise TypeError("A `domain` of traced size cannot have discontinuous data.")
        return (eigenpairs, RayleighQuotients(eigenpairs)), np.asarray(eigenpairs.values)

    def differentiate(
        output: Any, upper: list[np.ndarray], lower: list[np.ndarray], difference: float
    ) -> Any:
        return np.subtract(*(output[1].compute(*bind(each, 0.0)) for each in (upper, lower))) / difference

    (eigenpairs, _), values = solve_differentiably(
        "solve_eigenproblem", traced, solve_for, differentiate, MAX_PARAMETERS
    )
    return eigenpairs, values


class _EigenData(NamedTuple):
    problem: Problem
    mass: Data


class _TracedFunctions(tuple[Solution, ...]):
    """The eigenfunctions under `jax.grad`. Reading one is refused, since its derivative would be zero."""

    def _refuse(self, *_: Any) -> NoReturn:
        raise TypeError(
            "Only the `values` of Eigenpairs are differentiable. Read `functions` outside `jax.grad`."
        )

    __iter__ = __getitem__ = _refuse


def _solve_concretely(
    problem: Any, mass: Data, count: int, shift: float | None, options: SolveOptions
) -> Eigenpairs:
    with open_block_solve(options) as monitor:
        problem.validate_boundary()
        points, mass = _list_probe_points(problem), include_density(problem, mass)
        masses = sample_mass(mass, points, problem)[:, 0]
        sample_coefficients = _sample_elasticity if isinstance(problem, Elasticity) else _sample_elliptic
        moduli, reactions = sample_coefficients(
            problem, points, PROBE_RULE.boundary(problem.domain, np.random.default_rng(0))
        )
        # The geometric mean keeps a small region of extreme material from setting the scale.
        unit = np.exp(np.log(moduli / masses).mean()) / problem.domain.half_diagonal ** (
            2 * problem.half_order
        )
        base_shift = float(unit - (reactions / masses).min())
        center = wavenumbers = None
        if shift is not None and shift + base_shift > unit:
            center = shift + base_shift
            wavenumbers = ((shift * masses - reactions) / moduli).clip(0) ** (0.5 / problem.half_order)
            wavenumbers = wavenumbers[wavenumbers > 0]
        collocation = build_collocation(
            build_shifted_problem(problem, mass, base_shift, 1.0), options, monitor
        )
        discretization = EigenDiscretization(collocation, mass, count, base_shift, center, wavenumbers)

        def build_eigenpairs(iterate: EigenIterate, build_solution: SolutionBuilder) -> Eigenpairs:
            functions = (
                build_solution(problem, iterate.neurons.build_network(coefficients, problem.domain), estimate)
                for coefficients, estimate in zip(*discretization.build_functions(iterate), strict=True)
            )
            return Eigenpairs(iterate.values - base_shift, tuple(functions), np.nan)

        return run_block_solver(discretization, options, build_eigenpairs)


def _list_probe_points(problem: Problem) -> np.ndarray:
    """Return interior points of shape (points, d), among them the centers of the data's small features."""
    domain = problem.domain
    points = PROBE_RULE.interior(domain, np.random.default_rng(0)).points
    centers = [feature.center for feature in find_small_features(problem) if not feature.is_boundary]
    centers = np.reshape(centers, (-1, domain.dimension))
    return np.vstack([points, centers[domain.inside(centers)]]) if len(centers) else points


def _sample_elliptic(problem: Any, points: np.ndarray, nodes: Nodes) -> tuple[np.ndarray, np.ndarray]:
    """Validate that `problem` is symmetric and homogeneous. Return its modulus and reaction at `points`."""
    if (
        problem.advection is not None
        and data.sample("advection", problem.advection, points, points.shape[1:]).any()
    ):
        raise ValueError("`advection` must be None in an eigenproblem, whose operator must be symmetric.")
    if problem.boundary_energies:
        raise ValueError("`boundary` cannot have a BoundaryEnergy in an eigenproblem. Use Robin.")
    if problem.sample_source(points).any():
        raise ValueError(f"`{problem.source_name}` must be zero in an eigenproblem.")
    traces = sample_traces(problem.boundary, problem.domain, nodes, problem.half_order)
    if traces.targets.any() or traces.loads.any():
        raise ValueError("Each `value`, `slope` and `flux` in `boundary` must be zero in an eigenproblem.")
    moduli = (problem.sample_diffusion_factor(points) ** 2).reshape(-1, len(points)).max(axis=0)
    return moduli, data.sample("reaction", problem.reaction, points)


def _sample_elasticity(problem: Any, points: np.ndarray, nodes: Nodes) -> tuple[np.ndarray, np.ndarray]:
    """Validate that `problem` is homogeneous. Return its shear modulus and a zero reaction at `points`."""
    if problem.sample_interior_rows(points, None).target.any():
        raise ValueError("`body_force` must be zero in an eigenproblem.")
    if problem.sample_boundary_rows(nodes, nodes.points, np.ones(len(nodes.points), bool), None).target.any():
        raise ValueError("Each `value` and `pressure` in `boundary` must be zero in an eigenproblem.")
    return problem.material.sample_lame_jets(points, 0)[1][0], np.zeros(len(points))
