"""Analysis of whether a system is well posed: its conditions, its null space and its stability."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import scipy.linalg

from fnm_jax import jets
from fnm_jax.domains.domain import Domain
from fnm_jax.forms.residuals import compute_residuals
from fnm_jax.problems.boundary import build_covering_nodes
from fnm_jax.problems.features.search import SmallFeature, build_feature_rule
from fnm_jax.problems.systems.elasticity import Elasticity
from fnm_jax.problems.systems.problem import SystemProblem
from fnm_jax.problems.systems.residuals import GENERIC_STATE_RANGE
from fnm_jax.quadrature.automatic import AutomaticRule
from fnm_jax.quadrature.clustered import ClusteredSobolRule
from fnm_jax.quadrature.monte_carlo import Sobol
from fnm_jax.quadrature.rule import Nodes, Rule
from fnm_jax.runtime.arrays import Array, xp
from fnm_jax.runtime.compiled import get_machine_epsilon
from fnm_jax.strong_form.analysis import CollocationUnavailableError, StrongFormAnalysis, analyze_strong_form
from fnm_jax.strong_form.system import CollocationSystem
from fnm_jax.strong_form.systems.equations import SystemSample
from fnm_jax.strong_form.systems.initial_values import choose_initial_values
from fnm_jax.strong_form.systems.null_space import NullModes, apply_to_basis, evaluate_affine_jets
from fnm_jax.strong_form.systems.scales import find_derivative_orders
from fnm_jax.strong_form.systems.stability import estimate_system_stability, sample_wavenumbers
from fnm_jax.strong_form.systems.structure import SystemStructure, build_constant_jets

PROBE_POINT_COUNT = 768
COARSE_RULE = Sobol(32)  # for initial values and for null-space constraints
# An affine function is a null mode if its rows cancel to this many machine epsilons.
NULL_MODE_ROUNDINGS = 100
# The work of the loads on the null space is integrated on this many draws of a rule of this size.
COMPATIBILITY_DRAW_COUNT = 4
COMPATIBILITY_POINT_COUNT = 2**12
# In a body whose stability margin is below this, a residual force displaces far more than an equal error at a
# support does. The force rows are then weighted by the shortfall to this power.
STIFF_MARGIN = 0.1
FORCE_WEIGHT_EXPONENT = 0.8


@dataclasses.dataclass(frozen=True)
class _ProbeRule(Rule):
    """The rule has points on every part of the boundary that a condition selects, and none on interfaces."""

    problem: SystemProblem

    def interior(self, domain: Domain, rng: np.random.Generator) -> Nodes:
        return ClusteredSobolRule(PROBE_POINT_COUNT, 0).interior(domain, rng)

    def boundary(self, domain: Domain, rng: np.random.Generator) -> Nodes:
        rule = AutomaticRule(PROBE_POINT_COUNT * domain.dimension)
        nodes = build_covering_nodes(self.problem._parts_by_label, domain, rule, rng)
        return nodes.select(nodes.weights > 0)


def analyze_system(
    problem: SystemProblem,
    rtol: float,
    features: Sequence[SmallFeature] | None = None,
    *,
    is_placeholder: bool = False,
) -> StrongFormAnalysis:
    """Return the strong form of `problem`, with its `structure`.

    Args:
        problem: the system.
        rtol, features: as in `analyze_strong_form`.
        is_placeholder: whether some data only stands for traced values, so that it is not tested for
            compatibility or resonance.

    Raises:
        ValueError: the data is invalid, or the problem has no solution or infinitely many.
    """
    try:
        analysis = analyze_strong_form(problem, 0.0, False, rtol, features)
    except CollocationUnavailableError as error:
        raise ValueError(f"{type(problem).__name__} is solved by collocation, but {error}.") from None
    domain, count, rng = problem.domain, problem.component_count, np.random.default_rng(0)
    structure = SystemStructure(np.full(count, 2), problem.is_linear)
    system = CollocationSystem(analysis._replace(structure=structure), _ProbeRule(problem))
    if not structure.is_linear:
        points = COARSE_RULE.interior(domain, rng).points
        values = choose_initial_values(problem, points, system.rule.boundary(domain, rng))
        system = dataclasses.replace(
            system, linearization_jets=functools.partial(_draw_generic_jets, domain, values, rng)
        )
        structure = structure._replace(initial_values=values)

    def replace_structure(structure: SystemStructure) -> CollocationSystem:
        return dataclasses.replace(system, analysis=analysis._replace(structure=structure))

    with np.errstate(all="ignore"):
        sample = SystemSample(system, rng, 1)
    _require_finite_rows(sample, structure.is_linear)
    orders = find_derivative_orders(sample.interior_rows.weights, domain.dimension)
    _require_enough_conditions(sample, orders)
    structure = structure._replace(component_orders=orders.max(axis=0))
    structure = structure._replace(null_modes=_find_null_modes(replace_structure(structure), rng))
    if structure.is_linear:
        structure = structure._replace(wavenumbers=sample_wavenumbers(sample.interior_rows.weights, orders))
        if structure.null_modes is not None and problem.is_self_adjoint and not is_placeholder:
            _require_compatibility(replace_structure(structure), structure.null_modes, rng)
        if isinstance(problem, Elasticity):
            margin = estimate_system_stability(replace_structure(structure), None, rng).margin
            weight = max(1.0, STIFF_MARGIN / margin) ** FORCE_WEIGHT_EXPONENT
            structure = structure._replace(force_weight=weight)
        if not is_placeholder:
            stability = estimate_system_stability(replace_structure(structure), structure.wavenumbers, rng)
            structure = structure._replace(stability=stability)
    return analysis._replace(structure=structure)


def compute_constant_residuals(analysis: StrongFormAnalysis, values: np.ndarray) -> list[np.ndarray]:
    """Return the residual of the constant with these component `values`, and the equations' targets."""
    problem = analysis.problem
    assert isinstance(problem, SystemProblem)
    d = problem.domain.dimension
    get_jets = functools.partial(build_constant_jets, values)
    system = CollocationSystem(analysis, _ProbeRule(problem), linearization_jets=get_jets)
    tile = system.sample(np.random.default_rng(0), 1)[:2]

    def evaluate_constant(points: Array, order: int, _: int) -> np.ndarray:
        components = np.asarray(points[-1], int) % len(values)
        return np.tile(values[components] * (order == 0), (len(jets.list_partials(d, order)), 1))

    residuals = compute_residuals([tile], evaluate_constant)[0]
    return [np.concatenate(residuals), np.concatenate([equations.target for equations in tile])]


def _draw_generic_jets(
    domain: Domain, values: np.ndarray, rng: np.random.Generator, points: np.ndarray, order: int
) -> np.ndarray:
    """Return random jets near the constant `values`, at which no term vanishes by chance."""
    wavenumbers = 1 / domain.half_widths[None]
    factors = np.hstack([jets.compute_monomials(wavenumbers, rank) for rank in range(order + 1)])
    state = rng.uniform(*GENERIC_STATE_RANGE, (len(values), factors.size, points.shape[1])) * factors.T
    state *= np.where(values != 0, -values, 1)[:, None, None] / 10
    state[:, 0] += values[:, None]
    return state


def _require_finite_rows(sample: SystemSample, is_linear: bool) -> None:
    groups = (
        ("`residual`", sample.interior_rows, sample.interior_nodes),
        ("`residual` in `boundary`", sample.boundary_rows[0], sample.interfaces.near_side.nodes),
    )
    for name, rows, nodes in groups:
        is_finite = np.isfinite(rows.weights).all(axis=(0, 1, 2)) & np.isfinite(rows.target).all(axis=0)
        if not is_finite.all():
            point = nodes.points[is_finite.argmin()].tolist()
            state = "" if is_linear else " where u is near the mean of its Dirichlet data"
            raise ValueError(f"{name} must be finite{state}, but is not at x = {point}.")


def _require_enough_conditions(sample: SystemSample, orders: np.ndarray) -> None:
    """Raise a ValueError unless each boundary point has half as many conditions as the order of the system.

    That order is the degree of the determinant of the symbol (Douglis and Nirenberg, 1955) in the normal
    direction. In one dimension, the two ends may share the conditions unequally.
    """
    nodes, weights = sample.interfaces.near_side.nodes, sample.interior_rows.weights
    d = nodes.points.shape[1]
    if _compute_total_order(orders) < 0:
        raise ValueError(
            "`residual` does not determine every component: its equations cannot be paired with distinct "
            "components that they depend on. Check `components`."
        )
    counts = (sample.boundary_rows[0].weights != 0).any(axis=(1, 2)).sum(axis=0)
    is_boundary = ~sample.interfaces.is_interface
    required = np.zeros(len(counts), int)
    # A direction in which the system has a lower order, such as time, needs fewer conditions.
    axis_sets, indices = np.unique(abs(nodes.normals) > 1e-9, axis=0, return_inverse=True)
    for index, has_axis in enumerate(axis_sets):
        is_along = [has_axis[list(axes)].all() for rank in range(3) for axes in jets.list_partials(d, rank)]
        normal_orders = find_derivative_orders(weights * np.array(is_along)[:, None], d)
        required[indices == index] = (
            _compute_total_order(np.where(orders < 0, -1, normal_orders.clip(0))) // 2
        )
    if d == 1:
        ends = np.unique(nodes.charts, return_index=True)[1]
        is_deficient = is_boundary & (counts[ends].sum() < _compute_total_order(orders))
        is_deficient &= counts == counts.min()
        required = counts + _compute_total_order(orders) - counts[ends].sum()
    else:
        is_deficient = is_boundary & (counts < required)
    if is_deficient.any():
        index = is_deficient.argmax()
        raise ValueError(
            f"`boundary` lacks conditions, so the problem has infinitely many solutions: there are "
            f"{counts[index]} at x = {nodes.points[index].tolist()}, where the equations need "
            f"{required[index]}. An Equation has no default condition: add a Dirichlet or BoundaryEquation."
        )


def _compute_total_order(orders: np.ndarray) -> int:
    """Return the largest sum of `orders` over one entry per row and column, or −1 if none avoids a −1."""
    if len(orders) == 1:
        return int(orders[0, 0])
    from scipy.optimize import linear_sum_assignment  # slow to import, and not always needed

    gains = np.where(orders < 0, -2 * len(orders), orders)
    return max(-1, int(gains[linear_sum_assignment(gains, maximize=True)].sum()))


def _find_null_modes(system: CollocationSystem, rng: np.random.Generator) -> NullModes | None:
    problem = system.problem
    domain, count = problem.domain, problem.component_count
    tile = system.sample(rng, 1)
    evaluate_basis = functools.partial(evaluate_affine_jets, domain)
    rows = apply_to_basis(tile, evaluate_basis, domain.dimension, count)
    # Each function is measured against its terms before they cancel, so a weak support is no null mode.
    take_magnitudes = lambda equations: dataclasses.replace(
        equations,
        terms=jax.tree.map(abs, equations.terms),
        coupled_equations=equations.coupled_equations and take_magnitudes(equations.coupled_equations),
    )
    evaluate_magnitudes = lambda points, order: abs(evaluate_basis(points, order))
    bounds = apply_to_basis([*map(take_magnitudes, tile)], evaluate_magnitudes, domain.dimension, count)
    norms = np.linalg.norm(bounds, axis=2).ravel()
    norms = np.where(norms > 0, norms, 1.0)
    _, singular_values, vectors = np.linalg.svd(rows.reshape(len(norms), -1).T / norms, full_matrices=False)
    tolerance = NULL_MODE_ROUNDINGS * get_machine_epsilon()
    vectors = vectors[singular_values < tolerance]
    if not len(vectors):
        return None
    # In echelon form no mode mixes unrelated components, whose units may differ.
    pivots = scipy.linalg.qr(vectors, mode="r", pivoting=True)[1][: len(vectors)]
    vectors = np.linalg.solve(vectors[:, pivots], vectors)
    vectors = np.where(abs(vectors) > math.sqrt(tolerance), vectors, 0.0) / norms
    coefficients = (vectors / abs(vectors).max(axis=1, keepdims=True)).reshape(len(vectors), -1, count)
    return NullModes(domain, coefficients.mT, COARSE_RULE.interior(domain, rng))


def compute_null_work(system: CollocationSystem, modes: NullModes, rng: np.random.Generator) -> Any:
    """Return the work of the loads on each of the `modes`, and that of their magnitudes: shape (2, modes)."""
    sample = SystemSample(system, rng, 1)
    pairs = (sample.interior_rows, sample.interior_nodes), (sample.boundary_rows[0], sample.interfaces[0][0])
    terms = [
        (modes.evaluate(nodes.points) * (rows.target * nodes.weights[None])[None]).sum(axis=1)
        for rows, nodes in pairs
    ]
    terms += [
        load.strength * modes.evaluate(load.position[None])[:, 0] for load in system.problem.point_loads
    ]
    return xp.stack([xp.hstack(terms).sum(axis=1), abs(xp.hstack(terms)).sum(axis=1)])


def _require_compatibility(system: CollocationSystem, modes: NullModes, rng: np.random.Generator) -> None:
    """Raise a ValueError if the loads do work on the null space, beyond the quadrature error."""
    problem, analysis = system.problem, system.analysis
    if getattr(problem, "advection", ()):
        raise ValueError(
            "The problem is singular. With `advection`, add a `reaction` or a Dirichlet condition."
        )
    rule = build_feature_rule(problem.domain, analysis.features, COMPATIBILITY_POINT_COUNT)
    system = dataclasses.replace(system, rule=rule or AutomaticRule(COMPATIBILITY_POINT_COUNT))
    draws = [compute_null_work(system, modes, rng) for _ in range(COMPATIBILITY_DRAW_COUNT)]
    work, absolute_work = np.mean(draws, axis=0)
    tolerance = 10 * np.std(draws, axis=0)[0] + math.sqrt(get_machine_epsilon()) * absolute_work.max()
    if (abs(work) > tolerance).any():
        imbalance = abs(work).max() / absolute_work.max()
        raise ValueError(
            f"The problem has no solution: the conditions in `boundary` leave {len(work)} rigid motions or "
            f"constants free, and the loads are out of balance on them by {imbalance:.2g} of their "
            "magnitude. Balance the net force and torque, or add a Dirichlet condition."
        )
