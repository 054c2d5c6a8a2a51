"""The differential operator and natural boundary operators of a linear problem, by integration by parts."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from fnm_jax import jets
from fnm_jax.forms.equations import Derivative
from fnm_jax.inputs import data
from fnm_jax.inputs.data import Data
from fnm_jax.problems.conditions import compute_normal_weights
from fnm_jax.problems.elliptic import SYMMETRY_TOLERANCE, Elliptic
from fnm_jax.quadrature.rule import Nodes
from fnm_jax.runtime.arrays import is_traced, stop_gradient_if_traced, xp
from fnm_jax.runtime.compiled import get_machine_epsilon

LabelFunction = Callable[[np.ndarray], np.ndarray]

# The finite difference step, relative to the half widths of the domain.
FINITE_DIFFERENCE_STEP = 4e-6


class StrongOperator(NamedTuple):
    """The strong form of an energy, sampled at interior and boundary points.

    The derivative of the energy along v is ∫v (interior − source) + Σₖ ∮∂ₙᵏv natural[k] − ∮v flux.
    """

    interior: list[Derivative]
    natural: list[list[Derivative]]
    interior_modulus: np.ndarray  # the magnitude of the leading coefficient
    boundary_modulus: np.ndarray
    source: np.ndarray | float = 0.0
    flux: np.ndarray | float = 0.0
    advection_speed: np.ndarray | float = (
        0.0  # this and `reaction` are magnitudes of lower-order coefficients
    )
    reaction: np.ndarray | float = 0.0


def is_anisotropic(problem: Elliptic, points: np.ndarray) -> bool:
    """Return whether the diffusion is a matrix, and validate it at `points`."""
    factor = problem.sample_diffusion_factor(points)
    return problem.half_order == 1 and (isinstance(problem.diffusion, dict) or factor.ndim > 2)


def build_linear_operator(
    problem: Elliptic,
    interior_points: np.ndarray,
    boundary_nodes: Nodes,
    labels: LabelFunction | None,
    anisotropic: bool,
) -> StrongOperator:
    """Sample the operator of a linear problem.

    Above order 4 the coefficient must be constant, and there are no natural conditions.

    Args:
        problem: The linear problem.
        interior_points: An array of shape (points, d).
        boundary_nodes: The boundary points, normals and curvatures.
        labels: If given, the gradient of the diffusion is computed by finite differences, with stencils on
            which this function is constant.
        anisotropic: Whether the diffusion is a matrix.
    """
    points = np.vstack([interior_points, boundary_nodes.points])
    m = problem.half_order
    if anisotropic:
        leading = _build_anisotropic_operator(
            sample_diffusion_matrices(problem.diffusion, points), boundary_nodes.normals
        )
    elif labels:
        coefficient_jets = _compute_finite_difference_jets(problem, points, len(interior_points), labels)
        value = _require_positive(problem, coefficient_jets[0], points, len(interior_points))
        leading = _build_isotropic_operator(value, coefficient_jets[1:], m, 0, boundary_nodes)
    else:
        coefficient_jets = data.sample_jets(problem.diffusion_name, problem.diffusion, points, min(m, 2))
        # The derivatives of a constant are zero even if it is traced.
        derivatives = (
            coefficient_jets[1:] if callable(problem.diffusion) else np.zeros(coefficient_jets[1:].shape)
        )
        value = _require_positive(problem, coefficient_jets[0], points, len(interior_points))
        leading = _build_isotropic_operator(value, derivatives, m, problem.poisson, boundary_nodes)
    reaction = data.sample("reaction", problem.reaction, interior_points)
    lower_order_terms = [Derivative(reaction[None], 0)]
    speed = np.zeros(len(interior_points))
    if problem.advection is not None:
        velocity = data.sample("advection", problem.advection, interior_points, interior_points.shape[1:])
        lower_order_terms = [*lower_order_terms, Derivative(velocity.T, 1)]
        speed = xp.compute_row_norms(velocity)
    return leading._replace(
        interior=leading.interior + lower_order_terms,
        source=problem.sample_source(interior_points),
        advection_speed=speed,
        reaction=abs(reaction),
    )


def _require_positive(
    problem: Elliptic, values: np.ndarray, points: np.ndarray, interior_count: int
) -> np.ndarray:
    """Validate a scalar leading coefficient. At order 2 it may vanish on the boundary, as on an axis."""
    may_vanish = (np.arange(len(points)) >= interior_count) & (problem.half_order == 1)
    is_zero = may_vanish & (abs(values) <= 4 * get_machine_epsilon() * abs(values).max())
    values = data.require_or_nan(problem.diffusion_name, values, (values > 0) | is_zero, "positive", points)
    # A high contrast also makes values tiny, so only those that rounding has made negative are changed.
    return xp.where(values < 0, 0.0, values)


def _compute_finite_difference_jets(
    problem: Elliptic, points: np.ndarray, interior_count: int, labels: LabelFunction
) -> np.ndarray:
    """Return the jets of the diffusion by one-sided differences within each subdomain.

    The derivative is zero where neither stencil fits, as in the tip of a corner.
    """
    sample_diffusion = functools.partial(data.sample, "diffusion", problem.diffusion)
    diffusion_jets = np.pad([sample_diffusion(points)], [(0, points.shape[1]), (0, 0)])
    interior_points = points[:interior_count]
    for axis, step in enumerate(np.diag(FINITE_DIFFERENCE_STEP * problem.domain.half_widths)):
        forward, backward = (
            labels(interior_points + 2 * sign * step) == labels(interior_points) for sign in (1, -1)
        )
        (indices,) = np.nonzero(forward | backward)
        signs = np.where(forward, 1, -1)
        near, far = (
            sample_diffusion(interior_points[indices] + k * signs[indices, None] * step) for k in (1, 2)
        )
        diffusion_jets[1 + axis, indices] = (
            signs[indices] * (4 * near - far - 3 * diffusion_jets[0, indices]) / (2 * step[axis])
        )
    return diffusion_jets


def sample_diffusion_matrices(diffusion: Data, points: np.ndarray) -> np.ndarray:
    """Return the rows of the diffusion matrix followed by its divergence, of shape (points, d + 1, d)."""
    if not isinstance(diffusion, dict):
        return data.sample_matrices("diffusion", diffusion, points)
    d = points.shape[1]
    diagonal_jets = xp.array(
        [data.sample_jets("diffusion", diffusion[axis,], points, 1) for axis in range(d)]
    )
    return xp.concatenate(
        [diagonal_jets[:, 0].T[:, None] * np.eye(d)[None], diagonal_jets[:, 1:].diagonal()[:, None]], axis=1
    )


def _build_anisotropic_operator(coefficients: np.ndarray, normals: np.ndarray) -> StrongOperator:
    """Return the operator −∇·(A∇u). The boundary points, which have `normals`, come last in
    `coefficients`.
    """
    interior_count = len(coefficients) - len(normals)
    interior_matrices, boundary_matrices = xp.split(
        _require_positive_definite(coefficients[:, :-1]), [interior_count]
    )
    conormals = xp.einsum("pij,pi->jp", boundary_matrices, normals)
    return StrongOperator(
        [
            Derivative(-jets.compress_tensor(interior_matrices.T), 2),
            Derivative(-coefficients[:interior_count, -1].T, 1),
        ],
        [[Derivative(conormals, 1)]],
        xp.trace(interior_matrices, axis1=1, axis2=2) / normals.shape[1],
        (conormals * normals.T).sum(axis=0),
    )


def _require_positive_definite(matrices: Any) -> Any:
    """Return NaN for traced matrices that are not symmetric positive definite. Others are validated
    earlier.
    """
    if not is_traced(matrices):
        return matrices
    remainder = stop_gradient_if_traced(matrices)
    d = matrices.shape[1]
    is_valid = abs(remainder - remainder.mT).max() <= SYMMETRY_TOLERANCE * abs(remainder).max()
    # Explicit elimination: a library call for each small matrix would take longer than the solve.
    for _ in range(d):
        is_valid &= (remainder[:, 0, 0] > 0).all()
        remainder = remainder[:, 1:, 1:] - remainder[:, 1:, :1] * remainder[:, :1, 1:] / remainder[:, :1, :1]
    return jnp.where(is_valid, matrices, jnp.nan)


def _build_isotropic_operator(
    value: np.ndarray, derivatives: np.ndarray, m: int, poisson: float, nodes: Nodes
) -> StrongOperator:
    """Return the operator of order 2m for a scalar coefficient with this `value` and these `derivatives`."""
    interior_count = len(value) - len(nodes.points)
    (interior_value, a), (interior_derivatives, boundary_derivatives) = (
        xp.split(rows, [interior_count], axis=1) for rows in (value[None], derivatives)
    )
    n = nodes.normals.T
    d = nodes.normals.shape[1]
    gradient_rows = slice(d)
    interior = [Derivative((-1) ** m * interior_value, 0, m)]
    natural: list[list[Derivative]] = [[]] * m
    if m == 1:
        interior.append(Derivative(-interior_derivatives[gradient_rows], 1))
        natural = [[Derivative(a * n, 1)]]
    elif m == 2:
        hessian = interior_derivatives[d:]
        normal_derivative = (n * boundary_derivatives[gradient_rows]).sum(axis=0)
        interior += [
            Derivative(2 * interior_derivatives[gradient_rows], 1, 1),
            Derivative((1 - poisson) * hessian * jets.get_multiplicities(d, 2)[:, None], 2),
            Derivative(poisson * interior_derivatives[jets.get_tensor_indices(d, 2) - 1].trace()[None], 0, 1),
        ]
        bending = Derivative(compute_normal_weights(nodes.normals, 2), 2)
        # Kirchhoff's shear, for M = aD²u: ∂ₙMₙₙ − 2n·div M − curvature · (tr M − d Mₙₙ).
        shear = [
            Derivative(a * compute_normal_weights(nodes.normals, 3), 3),
            bending.scale_by(normal_derivative + nodes.curvatures * d * a[0]),
            Derivative(-2 * a * n, 1, 1),
            Derivative(-2 * jets.compress_tensor(n[:, None] * boundary_derivatives[None, gradient_rows]), 2),
            Derivative(-nodes.curvatures[None] * a, 0, 1),
        ]
        # The same for M = aΔu times the identity.
        bulk_shear = [Derivative(-a * n, 1, 1), Derivative(-normal_derivative[None], 0, 1)]
        natural = [
            [term.scale_by(1 - poisson) for term in full] + [term.scale_by(poisson) for term in bulk]
            for full, bulk in [(shear, bulk_shear), ([bending.scale_by(a)], [Derivative(a, 0, 1)])]
        ]
    return StrongOperator(interior, natural, interior_value[0], a[0])
