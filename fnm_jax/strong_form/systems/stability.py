"""The smallest singular value of a linear system's scaled equations, estimated on polynomials."""

import math

import numpy as np
import scipy.linalg

from fnm_jax import jets
from fnm_jax.forms.polynomials import build_polynomials
from fnm_jax.forms.stability import SINGULAR_MARGIN, Stability
from fnm_jax.problems.systems.elasticity import Elasticity
from fnm_jax.runtime.compiled import get_machine_epsilon
from fnm_jax.strong_form.system import CollocationSystem
from fnm_jax.strong_form.systems.null_space import apply_to_basis

# The number of polynomials in each component, for a definite and for an indefinite operator.
BASIS_SIZES = 66, 231
MAX_UNKNOWNS = 512
MAX_DEGREE = 64
# Polynomials on a bounding box are nearly dependent on a smaller domain.
REGULARIZATION = 1e-13
# The basis resolves a wave if its degree exceeds the phase across half the domain by this much.
RESOLVING_DEGREE_MARGIN = 5
# A margin that is below the first value, and that doubling the basis divides by the second, tends to zero.
VANISHING_MARGIN = 1e-6, 30.0
# The number of points at which wavenumbers are computed.
WAVENUMBER_POINT_COUNT = 128


def sample_wavenumbers(weights: np.ndarray, orders: np.ndarray) -> np.ndarray | None:
    """Return the wavenumbers at which the terms of order 0 cancel the isotropic part of those of order 2.

    Args:
        weights: the interior rows, of shape (components, components, jet, points).
        orders: the highest order at which each row reads each component.

    Returns:
        A sample of them, or None if no wave solves the homogeneous equation.
    """
    d = (math.isqrt(8 * weights.shape[2] + 1) - 3) // 2
    weights = weights[orders.max(axis=1) == 2][:, orders.max(axis=0) == 2][..., :WAVENUMBER_POINT_COUNT]
    if not weights[:, :, 0].any():
        return None
    leading = weights[:, :, jets.get_tensor_indices(d, 2).diagonal()].mean(axis=2).transpose(2, 0, 1)
    norms = abs(leading).max(axis=2, keepdims=True).clip(np.finfo(float).tiny ** 0.5)
    squares = np.linalg.eigvals(
        np.linalg.pinv(leading / norms) @ (weights[:, :, 0].transpose(2, 0, 1) / norms)
    )
    return np.sqrt(squares.real[squares.real > 0]) if (squares.real > 0).any() else None


def estimate_system_stability(
    system: CollocationSystem, wavenumbers: np.ndarray | None, rng: np.random.Generator
) -> Stability:
    """Return the stability, in the form in which `ResonanceBound` reads it.

    Raises:
        ValueError: the operator is singular.
    """
    problem = system.problem
    domain, count, d = problem.domain, problem.component_count, problem.domain.dimension
    phase = 0.0 if wavenumbers is None else float(wavenumbers.max() * domain.half_diagonal)
    mode_count = 1 + int(min(phase, 1e3) ** min(d, 3) / math.pi)
    unresolved = Stability(1.0, 1.0, mode_count, 0)
    if system.analysis.has_interfaces:
        return Stability(1.0, 1.0) if wavenumbers is None else unresolved
    size = min(BASIS_SIZES[wavenumbers is not None], MAX_UNKNOWNS // count)
    basis = build_polynomials(domain.center, domain.half_widths, size, MAX_DEGREE)
    rows = apply_to_basis(system.sample(rng, 1), basis.jets, d, count).reshape(basis.count * count, -1)
    nodes = system.rule.interior(domain, rng)
    mass_factor = np.linalg.qr((basis.jets(nodes.points.T, 0)[0] * np.sqrt(nodes.weights)).T, mode="r")
    row_norms = np.maximum(np.linalg.norm(rows, axis=1), math.sqrt(domain.volume))
    factor = np.linalg.qr(np.vstack([rows.T, np.diag(REGULARIZATION * row_norms)]), mode="r")
    inverse = scipy.linalg.solve_triangular(factor, np.kron(mass_factor, np.eye(count)).T, trans="T")
    margin, coarse_margin = (1 / np.linalg.norm(inverse[:n], 2) for n in (len(inverse), len(inverse) // 2))
    is_vanishing = margin < min(VANISHING_MARGIN[0], coarse_margin / VANISHING_MARGIN[1])
    is_singular = is_vanishing or margin < max(SINGULAR_MARGIN, 4 * get_machine_epsilon())
    if is_singular and not isinstance(problem, Elasticity):
        raise ValueError(
            "The problem is singular or nearly singular: it has no solution, or many. Either `boundary` lacks "
            "a condition, or the equation is at a resonance."
        )
    degree = (basis.count * math.factorial(min(d, 20))) ** (1 / d) - (d + 1) / 2
    if wavenumbers is None or degree > phase + RESOLVING_DEGREE_MARGIN * min(1.0, phase):
        # At a resonance, the margin keeps falling as the basis grows.
        bound = margin if wavenumbers is None or margin > coarse_margin / 2 else margin**2 / coarse_margin
        return Stability(float(bound), float(bound), mode_count, mode_count)
    return unresolved._replace(margin=float(margin), coarse_margin=float(coarse_margin))
