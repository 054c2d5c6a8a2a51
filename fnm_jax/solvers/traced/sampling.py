"""Sampling of the traced problem's equations at the points of a plan."""

import copy
import dataclasses
import functools
from typing import Any, cast

import jax.numpy as jnp
import numpy as np

from fnm_jax import jets
from fnm_jax.domains.traced import TracedDomain
from fnm_jax.forms.equations import Derivative, Equations, Tile, build_scaled_equations
from fnm_jax.forms.residuals import apply_to_constant
from fnm_jax.inputs import data
from fnm_jax.problems.elliptic import Elliptic
from fnm_jax.problems.energy import Energy
from fnm_jax.problems.smoothness import measure_traced_roughness
from fnm_jax.problems.systems.problem import SystemProblem
from fnm_jax.quadrature.rule import Nodes
from fnm_jax.runtime.arrays import Array, is_traced, xp
from fnm_jax.runtime.batching import run_if_any_active
from fnm_jax.solvers.traced.compatibility import CompatibilityTest
from fnm_jax.solvers.traced.partitioning import PartitionedProblem
from fnm_jax.solvers.traced.plan import TracedPlan
from fnm_jax.solvers.traced.systems import build_null_constraints
from fnm_jax.strong_form.analysis import StrongFormAnalysis
from fnm_jax.strong_form.boundary import append_labels
from fnm_jax.strong_form.loads import classify_point_loads
from fnm_jax.strong_form.operators import sample_diffusion_matrices
from fnm_jax.strong_form.system import CollocationSystem, JetFunction


def sample_tiles(
    plan: TracedPlan, partitioned: PartitionedProblem, linearization_jets: JetFunction, *, is_final: bool
) -> tuple[list[Tile], Array]:
    """Sample the traced problem. Invalid data makes a validation target NaN.

    Args:
        plan: the rules and the seed.
        partitioned: the problem.
        linearization_jets: the function at which a nonlinear problem is linearized.
        is_final: False for a Newton step, whose loads need not balance.

    Returns:
        The `tiles` and the `load_coefficients` of a `LevelSchedule`.
    """
    rng = np.random.default_rng(plan.seed)
    analysis = insert_traced_problem(plan.analysis, partitioned)
    traced_domain = partitioned.traced_domain

    def sample_system(system: CollocationSystem) -> Tile:
        half_widths = None if traced_domain is None else traced_domain.half_widths
        system = dataclasses.replace(
            system, analysis=analysis, linearization_jets=linearization_jets, traced_half_widths=half_widths
        )
        tile = system.sample(rng, 1)
        return tile if traced_domain is None else [_pull_back(equations, traced_domain) for equations in tile]

    validation_tile = sample_system(plan.validation_system)
    training_tiles = [sample_system(stage.system) for stage in plan.stages]
    validation_tile = _invalidate_if(detect_rough_diffusion(partitioned, plan.max_roughness), validation_tile)
    load_coefficients = np.zeros(0)
    if plan.load_neurons is not None and isinstance(analysis.problem, Elliptic):
        positions = np.array([load.position for load in analysis.loads.subtracted])
        strengths = xp.array([load.strength for load in analysis.loads.subtracted])
        load_coefficients = strengths * plan.coefficient_per_strength / _sample_moduli(analysis, positions)
    if analysis.structure:
        modes = analysis.structure.null_modes
        if modes is not None and cast(SystemProblem, analysis.problem).is_self_adjoint:
            is_violated = CompatibilityTest().is_system_violated(analysis, modes)
            validation_tile = _invalidate_if(is_violated, validation_tile)
        constraints = build_null_constraints(analysis, plan.mean_nodes)
        return [validation_tile, constraints, *training_tiles], load_coefficients
    has_null_space = bool(plan.mean_nodes) and (apply_to_constant(validation_tile) == 0).all()
    if plan.mean_nodes and plan.probes is not None and plan.probes.has_advection:
        # The zero-mean constraint would hide that the operator is singular.
        velocity = data.sample(
            "advection",
            cast(Elliptic, analysis.problem).advection,
            plan.norm_nodes.points,
            (plan.domain.dimension,),
        )
        validation_tile = _invalidate_if(has_null_space & (velocity != 0).any(), validation_tile)
    if is_final and (is_traced(has_null_space) or has_null_space):
        test_loads = lambda: CompatibilityTest().is_violated(analysis, traced_domain)
        is_violated = run_if_any_active(jnp.asarray(has_null_space), test_loads)
        validation_tile = _invalidate_if(has_null_space & is_violated, validation_tile)
    constraints = [_build_mean_constraint(plan, nodes, has_null_space) for nodes in plan.mean_nodes]
    return [validation_tile, constraints, *training_tiles], load_coefficients


def insert_traced_problem(
    analysis: StrongFormAnalysis, partitioned: PartitionedProblem
) -> StrongFormAnalysis:
    """Return the `analysis` of a concrete problem, with the traced problem in place of that one."""
    problem = copy.copy(partitioned.traced_problem)
    if isinstance(problem, Elliptic) and "diffusion" not in partitioned.traced:
        # The analysis may have converted it to a Piecewise.
        problem.diffusion = cast(Elliptic, analysis.problem).diffusion
    subdomains = [*analysis.partition.subdomains] if analysis.partition else [analysis.problem.domain]
    d = analysis.problem.domain.dimension
    return analysis._replace(
        problem=problem,
        loads=classify_point_loads(problem, subdomains) or analysis.loads,
        density=problem.trace_density() if isinstance(problem, Energy) else None,
        boundary_densities=tuple(part.trace_density(d) for part in problem.boundary_energies),
    )


def detect_rough_diffusion(partitioned: PartitionedProblem, max_roughness: float) -> Any:
    """Return whether a traced diffusion has a transition that is narrower than the point spacing.

    Such a transition would give a wrong solution a small residual. Without a traced diffusion, the result is
    False and not a tracer.
    """
    problem, is_rough = partitioned.placeholder_problem, False
    for diffusion in partitioned.traced_diffusions:
        roughness = measure_traced_roughness(
            diffusion.evaluate_on_reference, problem.domain, problem.half_order
        )
        is_rough |= roughness > max_roughness
    return is_rough


def _invalidate_if(is_invalid: Any, tile: Tile) -> Tile:
    if is_invalid is False:
        return tile
    interior, *others = tile
    return [interior.replace_target(interior.target + jnp.where(is_invalid, jnp.nan, 0.0)), *others]


def _sample_moduli(analysis: StrongFormAnalysis, points: np.ndarray) -> Array:
    """Return the magnitude of the leading coefficient at `points`, of shape (points,)."""
    problem = analysis.problem
    assert isinstance(problem, Elliptic)
    if problem.half_order > 1:
        return data.sample(problem.diffusion_name, problem.diffusion, points)
    if analysis.anisotropic:
        raise ValueError("With a PointLoad, a traced `diffusion` must be a scalar; got a matrix.")
    determinants = jnp.linalg.det(sample_diffusion_matrices(problem.diffusion, points)[:, :-1])
    return determinants ** (1 / points.shape[1])


def _build_mean_constraint(plan: TracedPlan, nodes: Nodes, has_null_space: Any) -> Equations:
    """Return the equation mean u = 0 on `nodes`, or 0 = 0 where `has_null_space` is False."""
    points = append_labels(nodes.points, plan.partition.labels(nodes.points) if plan.partition else None)
    weights = has_null_space * nodes.weights / np.sqrt(nodes.weights.sum())
    identity = Derivative(np.ones((1, 1)), 0)
    summands = build_scaled_equations(points, [identity], np.zeros(len(points)), weights)
    return Equations(points[:1].T, (), np.zeros(1), summands)


def _pull_back(equations: Equations, domain: TracedDomain) -> Equations:
    """Express the derivatives in reference coordinates, so that the traced size enters only the weights."""
    scales = jnp.where(domain.half_widths > 0, 1 / domain.half_widths, jnp.nan)
    d = len(scales)

    def pull_back_term(term: Derivative) -> Derivative:
        weights = term.weights * jets.compute_monomials(scales[None], term.order).T
        if domain.is_isotropic:
            return Derivative(weights * scales[0] ** (2 * term.laplacians), term.order, term.laplacians)
        # An anisotropic map does not preserve the Laplacian, so it is expanded into partials.
        for order in range(term.order, term.order + 2 * term.laplacians, 2):
            expanded = jnp.zeros((len(jets.list_partials(d, order + 2)), weights.shape[1]))
            indices = _get_second_derivative_indices(d, order)
            weights = expanded.at[indices].add(weights[:, None] * scales[None, :, None] ** 2)
        return Derivative(weights, term.order + 2 * term.laplacians)

    coupled_equations = equations.coupled_equations and _pull_back(equations.coupled_equations, domain)
    terms = tuple(map(pull_back_term, equations.terms))
    return Equations(equations.points, terms, equations.target, coupled_equations)


@functools.cache
def _get_second_derivative_indices(dimension: int, order: int) -> np.ndarray:
    """Return the index of ∂ᵢ²∂^α for each partial α of this `order` and each axis i."""
    indices = {axes: index for index, axes in enumerate(jets.list_partials(dimension, order + 2))}
    return np.array(
        [
            [indices[tuple(sorted((*axes, axis, axis)))] for axis in range(dimension)]
            for axes in jets.list_partials(dimension, order)
        ]
    )
