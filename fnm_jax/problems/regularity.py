"""Detection of singular operators, which only advection or a negative reaction can cause."""

import numpy as np

from fnm_jax.forms.form import Form
from fnm_jax.forms.polynomials import build_polynomials
from fnm_jax.forms.stability import Stability, estimate_stability
from fnm_jax.problems.problem import Problem
from fnm_jax.quadrature.automatic import AutomaticRule

# The sizes of the polynomial bases, in the order tried. The large one takes seconds, so it is used only if
# the medium one suggests a singularity.
SMALL_BASIS_SIZE = 128
MEDIUM_BASIS_SIZE = 512
LARGE_BASIS_SIZE = 1024
MAX_DEGREE = 255
# The largest number of entries in the sampled jets of a basis.
MAX_ENTRIES = 2**26
MIN_POINTS = 2**12
POINTS_PER_POLYNOMIAL = 12
# Few cells with many Gauss nodes integrate polynomials of high degree best.
NODES_PER_CELL = 32
# The margin that is assumed if it cannot be estimated, as for a nonlinear operator.
DEFAULT_MARGIN = 0.1


def measure_stability(
    problem: Problem, probe: Form, is_coercive: bool, rng: np.random.Generator
) -> Stability:
    """Estimate the distance of the operator from singularity, and raise a ValueError if it is singular.

    Args:
        problem: the problem to examine.
        probe: its form on a coarse rule.
        is_coercive: whether the convex part of the operator has a trivial null space.
        rng: the generator for the quadrature rules.

    Returns:
        The stability, whose margin is 1 for a convex problem.
    """
    if probe.nonconvex_terms is None:
        return Stability(1.0, 1.0)
    if not is_coercive:
        raise ValueError(
            "The problem is singular: its operator has a null space, so it has no solution or many. With "
            "`advection`, add a `reaction` or a Dirichlet or Robin condition."
        )
    if not probe.linear:
        return Stability(DEFAULT_MARGIN, DEFAULT_MARGIN)
    stability = _estimate_on_polynomials(problem, SMALL_BASIS_SIZE, rng)
    if not stability.has_converged:
        stability = _estimate_on_polynomials(problem, MEDIUM_BASIS_SIZE, rng)
    if not stability.has_converged and stability.has_small_margin:
        stability = _estimate_on_polynomials(problem, LARGE_BASIS_SIZE, rng)
    if stability.singular:
        raise ValueError(
            "The problem is singular or nearly singular: it has no solution, or many. Either "
            "−`reaction` is an eigenvalue of the rest of the operator, or `advection` decouples part of the "
            "domain from the Dirichlet and Robin boundaries. Change them, or the boundary conditions."
        )
    return stability


def _estimate_on_polynomials(problem: Problem, basis_size: int, rng: np.random.Generator) -> Stability:
    rule = AutomaticRule(max(MIN_POINTS, POINTS_PER_POLYNOMIAL * basis_size), NODES_PER_CELL)
    form = problem.sample(rule, rng)
    if form.nonconvex_terms is None:
        return Stability(DEFAULT_MARGIN, DEFAULT_MARGIN)
    basis_size = max(1, min(basis_size, MAX_ENTRIES // form.load.size, form.interior_count // 4))
    basis = build_polynomials(problem.domain.center, problem.domain.half_widths, basis_size, MAX_DEGREE)
    return estimate_stability(form, form.nonconvex_terms, basis)
