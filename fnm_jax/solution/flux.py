"""This module computes the flux through a part of the boundary from the weak form.

On a Dirichlet boundary the flux is a derivative of u, and is as inaccurate as one. Against any smooth test
function χ, however, it equals an integral over the domain, which averages that error. So χ is fitted to the
indicator function of the part, and only the residual of this fit is integrated against derivatives of u.
"""

import numpy as np

from fnm_jax import jets
from fnm_jax.domains.domain import Domain
from fnm_jax.forms.form import compute_residual
from fnm_jax.forms.polynomials import evaluate_legendre_jets
from fnm_jax.problems.boundary import sample_traces
from fnm_jax.problems.conditions import BoundaryPart, compute_normal_weights
from fnm_jax.problems.elliptic import Elliptic
from fnm_jax.problems.energy import Energy
from fnm_jax.problems.problem import Problem
from fnm_jax.quadrature.rule import Nodes, Rule
from fnm_jax.runtime.compiled import get_machine_epsilon
from fnm_jax.strong_form import linearization
from fnm_jax.strong_form.system import JetFunction

# A test function is accepted if it is within this distance of the part's indicator function.
MAX_INDICATOR_RESIDUAL = 0.05
# u counts as constant on the Dirichlet boundary if its range there is at most this fraction of its range.
MAX_CONSTANT_RANGE_FRACTION = 0.05
# Coefficients and gradients are sampled this fraction of the domain's size inside the boundary.
INWARD_OFFSET_FRACTION = 1e-11


def compute_flux_terms(
    part: BoundaryPart, problem: Problem, evaluate_jets: JetFunction, rule: Rule, rng: np.random.Generator
) -> np.ndarray:
    """Return one term for each quadrature node. Their sum is ∮ n·a∇u over a part of the boundary.

    Args:
        part: the part of the boundary.
        problem: the problem that u solves.
        evaluate_jets: maps points of shape (d, points) and an order to u's jets, of shape (jet, points).
        rule, rng: the quadrature rule for the interior and the boundary, and its random numbers.
    """
    domain = problem.domain
    half_order = problem.half_order
    nodes = rule.boundary(domain, rng)
    traces = sample_traces(problem.boundary, domain, nodes, half_order)
    in_part = part.select_nodes(domain, nodes)
    is_essential = (traces.essential > 0) | problem.is_periodic(nodes)
    is_dirichlet = is_essential[0]
    boundary_values = evaluate_jets(nodes.points.T, 0)[0]

    # A natural boundary condition prescribes the flux.
    natural_flux = traces.loads[0] - traces.robin_coefficients[0] * (boundary_values - traces.targets[0])
    for energy in problem.boundary_energies:
        robin_coefficient, load = linearization.linearize_boundary_energy(
            energy.trace_density(domain.dimension), nodes.points, boundary_values
        )
        natural_flux += np.where(
            energy.select_nodes(domain, nodes), load - robin_coefficient * boundary_values, 0
        )
    natural_terms = nodes.weights * natural_flux * in_part * ~is_dirichlet
    if not (in_part & is_dirichlet).any():
        return natural_terms

    form = problem.sample(rule, rng).scale_penalties(0)
    form_points = np.asarray(form.points)
    solution_jets = evaluate_jets(form_points, half_order)
    residual_weights = np.asarray(compute_residual(form, solution_jets).weights)

    def evaluate_solution_basis(points: np.ndarray, order: int) -> np.ndarray:
        """Evaluate the basis {1, u}, which is the best if u is constant on the part and on the rest."""
        constant_jets = _evaluate_axis_polynomials(domain, points, order, 0)[0]
        return np.array(
            [constant_jets, solution_jets if points is form_points else evaluate_jets(points, order)]
        )

    def evaluate_polynomial_basis(points: np.ndarray, order: int) -> np.ndarray:
        return _evaluate_axis_polynomials(domain, points, order, 2 * half_order - 1)

    # If u is constant on the whole Dirichlet boundary, a fit by u would only amplify its error there.
    dirichlet_range = np.ptp(boundary_values[is_dirichlet])
    is_constant = dirichlet_range <= MAX_CONSTANT_RANGE_FRACTION * np.ptp(solution_jets[0])
    bases = [evaluate_polynomial_basis]
    if half_order == 1 and not is_constant:
        bases = [evaluate_solution_basis, evaluate_polynomial_basis]
    for evaluate_basis in bases:
        basis_jets = evaluate_basis(nodes.points.T, half_order - 1)
        coefficients, fit_residual = _fit_test_function(basis_jets, domain, nodes, is_essential, in_part)
        if np.abs(fit_residual).max() < MAX_INDICATOR_RESIDUAL:
            break
    test_jets = np.tensordot(coefficients, evaluate_basis(form_points, half_order), 1)
    terms = np.concatenate([natural_terms, -(test_jets * residual_weights).sum(axis=0)])
    epsilon = get_machine_epsilon()
    if np.abs(fit_residual).max() < (np.sqrt(epsilon) if half_order > 1 else 100 * epsilon):
        return terms
    if half_order > 1:
        raise ValueError(
            f"At order {2 * half_order}, `where` must select all of the Dirichlet boundary or none of it: "
            "corner forces and moments cannot be assigned to one part."
        )
    dirichlet_nodes = nodes.select(is_dirichlet)
    conormal_derivative = _evaluate_conormal_derivative(problem, dirichlet_nodes, evaluate_jets)
    is_on_slit = np.isin(dirichlet_nodes.charts, domain.slit_charts)
    if is_on_slit.any():
        far_nodes = dirichlet_nodes._replace(normals=-dirichlet_nodes.normals).select(is_on_slit)
        conormal_derivative[is_on_slit] += _evaluate_conormal_derivative(problem, far_nodes, evaluate_jets)
    return np.concatenate([terms, fit_residual * dirichlet_nodes.weights * conormal_derivative])


def offset_inward(nodes: Nodes, domain: Domain) -> np.ndarray:
    """Return the boundary points moved slightly against their normals, of shape (points, d)."""
    return nodes.points - INWARD_OFFSET_FRACTION * domain.half_widths.max() * nodes.normals


def _evaluate_axis_polynomials(domain: Domain, points: np.ndarray, order: int, degree: int) -> np.ndarray:
    """Return the jets of 1 and of the polynomials in a single coordinate: (functions, jet, points)."""
    identity = np.eye(domain.dimension, dtype=int)
    degrees = np.vstack([0 * identity[0], *(power * identity for power in range(1, degree + 1))])
    return evaluate_legendre_jets(degrees, domain.center, domain.half_widths, points, order).swapaxes(0, 1)


def _fit_test_function(
    basis_jets: np.ndarray, domain: Domain, nodes: Nodes, is_essential: np.ndarray, in_part: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Fit χ by least squares to the part's indicator function, with zero normal derivatives.

    Args:
        basis_jets: shape (functions, jet, nodes). The first function is the constant 1.
        domain, nodes: the domain and its boundary nodes.
        is_essential: shape (normal derivatives, nodes). Only these traces are fitted.
        in_part: shape (nodes,).

    Returns:
        The coefficients of χ, and the residual of each fitted trace.
    """

    def select_essential_traces(order: int) -> np.ndarray:
        partials = basis_jets[:, jets.get_order_slice(domain.dimension, order)]
        normal_derivatives = (partials * compute_normal_weights(nodes.normals, order)).sum(axis=1)
        return (normal_derivatives * domain.half_widths.min() ** order)[:, is_essential[order]]

    target = np.pad(in_part[is_essential[0]], (0, is_essential[1:].sum())).astype(float)
    traces = np.hstack([select_essential_traces(order) for order in range(len(is_essential))])
    if target[: is_essential[0].sum()].all():
        return np.eye(len(basis_jets))[0], 0 * target
    sqrt_weights = np.sqrt(np.concatenate([nodes.weights[mask] for mask in is_essential]))
    column_scales = np.abs(basis_jets[:, 0]).max(axis=1) + np.finfo(float).tiny
    matrix = (traces * sqrt_weights).T / column_scales
    cutoff = np.sqrt(get_machine_epsilon())
    coefficients = np.linalg.lstsq(matrix, target * sqrt_weights, rcond=cutoff)[0] / column_scales
    return coefficients, target - coefficients @ traces


def _evaluate_conormal_derivative(problem: Problem, nodes: Nodes, evaluate_jets: JetFunction) -> np.ndarray:
    """Return n·a∇u at the boundary nodes, of shape (nodes,)."""
    inner_points = offset_inward(nodes, problem.domain)
    solution_jets = evaluate_jets(inner_points.T, 1)
    if isinstance(problem, Energy):
        return linearization.linearize_flux(problem.trace_density(), nodes, solution_jets)[0]
    assert isinstance(problem, Elliptic)
    factor = problem.sample_diffusion_factor(inner_points)
    apply_factor = lambda vectors: factor * vectors if factor.ndim == 2 else (factor * vectors).sum(axis=1)
    return (apply_factor(solution_jets[1:]) * apply_factor(nodes.normals.T)).sum(axis=0)
