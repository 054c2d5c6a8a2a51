"""The stiffness matrix of approximate eigenfunctions, from their residuals by Green's formula.

The form B(u, v) = ∫v Lu + Σₖ ∮∂ₙᵏv Nₖu − Σₖ ∮∂ₙᵏu Nₖv has the natural conditions in its first sum, and the
essential ones in its second. It is symmetric, and stationary at an eigenfunction, so its Rayleigh quotient
squares the error. Each of its integrands, less that of λ times the mass, has a residual as a factor. So the
quadrature needs only the few digits of that correction.
"""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from fnm_jax.domains.ball import Ball
from fnm_jax.inputs.data import Data
from fnm_jax.networks.block import DerivativeTables, NetworkBlock
from fnm_jax.networks.network import Network
from fnm_jax.problems.boundary import Traces, sample_traces
from fnm_jax.problems.elliptic import Elliptic
from fnm_jax.problems.shifted import sample_mass
from fnm_jax.quadrature.automatic import PROBE_RULE
from fnm_jax.solution.adapted_rule import SolutionAdaptedRule
from fnm_jax.strong_form.analysis import StrongFormAnalysis
from fnm_jax.strong_form.interfaces import InterfacePoints, build_interface_points
from fnm_jax.strong_form.system import CollocationSystem
from fnm_jax.strong_form.tabulation import FixedRule, apply_equations, get_row_scales

# With subdomains: the Gauss nodes in each boundary cell in 2D, and the Sobol points in higher dimensions.
INTERFACE_NODE_COUNT = 8
INTERFACE_POINT_COUNT = 2**14


class GreenMatrices(NamedTuple):
    """The mass matrix, and the stiffness matrix less gram · diag(values). Both have shape (count, count)."""

    gram: np.ndarray
    corrections: np.ndarray


class _DualSystem(CollocationSystem):
    """The system in which each essential condition is natural, and each natural one is essential."""

    def build_traces(self, interfaces: InterfacePoints) -> Traces:
        traces = super().build_traces(interfaces)
        zero = np.zeros(traces.essential.shape)
        return Traces(zero, 1 - traces.essential, zero, zero)


def has_green_formula(analysis: StrongFormAnalysis) -> bool:
    """Return whether the natural operators are known, and integration by parts leaves no corner term."""
    problem = analysis.problem
    if not isinstance(problem, Elliptic) or problem.half_order > 2:
        return False
    if problem.half_order == 1 or problem.domain.dimension == 1:
        return True
    nodes = PROBE_RULE.boundary(problem.domain, np.random.default_rng(0))
    is_clamped = sample_traces(problem.boundary, problem.domain, nodes, 2).essential.all()
    is_smooth = isinstance(problem.domain, Ball) and not any(part.where for part in problem.boundary)
    return analysis.partition is None and bool(is_clamped or is_smooth)


def build_green_rule(system: CollocationSystem, network: Network, rng: np.random.Generator) -> FixedRule:
    """Return a rule that resolves the neurons of `network`, with nodes on the interfaces of `system`."""
    domain, adapted_rule = system.problem.domain, SolutionAdaptedRule(network).at_level(-1)
    if system.partition is None:
        return FixedRule.from_rule(adapted_rule, domain, rng)
    graded_rule: Any = getattr(system.rule, "graded", system.rule)
    boundary_nodes = (
        graded_rule.outer.build_gauss_nodes(INTERFACE_NODE_COUNT)
        if domain.dimension <= 2
        else graded_rule.outer.sample_nodes(INTERFACE_POINT_COUNT, rng)
    )
    return FixedRule(adapted_rule.interior(domain, rng), boundary_nodes)


def integrate_green_matrices(
    analysis: StrongFormAnalysis, mass: Data, rule: FixedRule, functions: NetworkBlock, values: np.ndarray
) -> GreenMatrices:
    """Integrate the matrices of `functions`, whose approximate eigenvalues are `values`, with `rule`."""
    system, rng = CollocationSystem(analysis, rule), np.random.default_rng(0)
    interior, *boundary = system.sample(rng, 1)
    evaluate_partials = DerivativeTables(functions).evaluate_partials
    apply_unscaled = lambda group: apply_equations(group, evaluate_partials) / get_row_scales(group)
    function_values = evaluate_partials(interior.points)[:, 0]
    weighted_values = function_values * rule.interior_nodes.weights
    inertia = function_values * sample_mass(mass, rule.interior_nodes.points)
    gram = weighted_values @ inertia.T
    if not has_green_formula(analysis):
        return GreenMatrices(gram, np.zeros(gram.shape))
    corrections = weighted_values @ (apply_unscaled(interior) - values[:, None] * inertia).T
    interfaces = build_interface_points(analysis.problem, analysis.partition, rule.boundary_nodes)
    signs = 1 - 2 * system.build_traces(interfaces).essential
    boundary_rule = FixedRule(rule.interior_nodes.select(slice(8)), rule.boundary_nodes)
    dual_groups = _DualSystem(analysis, boundary_rule).sample(rng, 1)[1:]
    for group, dual, sign in zip(boundary, dual_groups, signs, strict=False):
        dual_rows = apply_unscaled(dataclasses.replace(dual, coupled_equations=None))
        corrections += dual_rows * sign * rule.boundary_nodes.weights @ apply_unscaled(group).T
    return GreenMatrices(gram, corrections)
