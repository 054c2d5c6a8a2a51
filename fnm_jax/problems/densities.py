"""Energy densities as nonlinear terms of a form, and their validation."""

import dataclasses

import jax
import numpy as np

from fnm_jax import jets
from fnm_jax.forms.terms import Nonlinear
from fnm_jax.inputs import data
from fnm_jax.inputs.density import Density
from fnm_jax.runtime.arrays import Array
from fnm_jax.runtime.compiled import get_machine_epsilon, jit_with_full_precision

VALIDATION_POINT_COUNT = 1024
# A density is continuously differentiable at zero if its gradient changes across ±SMALL_JET by less than
# this fraction of its change across ±1.
SMALL_JET = 1e-15
MAX_GRADIENT_JUMP = 0.05


def build_density_term(
    density: Density,
    order: int,
    points: np.ndarray,
    weights: np.ndarray,
    start_index: int,
    typical_curvature: float,
) -> Nonlinear:
    """Build the term Σ weights · density(x, u, ...), with derivatives of u up to `order`.

    `points` has shape (points, d), and begins at `start_index` among the form's points.
    """
    # The density may be undefined at points of zero weight, so those are replaced.
    points = np.where(weights[:, None] > 0, points, points[weights.argmax()])
    curvatures = np.full(len(weights), typical_curvature)
    scalars = np.repeat(density.scalars[:, None], len(weights), axis=1)
    density = dataclasses.replace(density, scalars=scalars)
    return Nonlinear(weights, start_index, points.shape[1], order, points.T, curvatures, density)


def validate_density(term: Nonlinear) -> float:
    """Raise a ValueError unless the density is finite, differentiable and convex at u = 0.

    Returns:
        The magnitude of its second derivative in the highest derivatives of u.
    """
    probe = _select_probe(term)
    points = np.asarray(probe.points)
    values, gradients, curvatures = _differentiate(probe, 0.0)
    is_finite = np.isfinite(values) & np.isfinite(gradients).all(axis=0)
    data.require_at_points("density", is_finite, "finite and differentiable at u = 0", points.T)
    leading = curvatures[jets.get_order_slice(term.dimension, term.order)]
    is_convex = (leading >= -100 * get_machine_epsilon() * np.abs(leading).max()).all(axis=0)
    variables = "the highest derivatives" if term.order else "u"
    data.require_at_points("density", is_convex, f"convex in {variables}", points.T)
    return float(term.modulus(curvatures))


def remove_singularity_at_zero(term: Nonlinear) -> Nonlinear:
    """Return `term` with `is_singular_at_zero` set, if only autodiff fails there."""
    probe = _select_probe(term)
    compute_gradients = lambda value: _differentiate(probe, value)[1]
    if np.isfinite(compute_gradients(0.0)).all():
        return term
    with np.errstate(invalid="ignore"):
        small, large = (abs(compute_gradients(size) - compute_gradients(-size)) for size in (SMALL_JET, 1.0))
    return dataclasses.replace(term, is_singular_at_zero=bool(small.max() <= MAX_GRADIENT_JUMP * large.max()))


def is_concave_at_zero(term: Nonlinear) -> bool:
    """Return whether the density has a negative second derivative in u somewhere, at u = 0."""
    return bool((_differentiate(_select_probe(term), 0.0)[2][0] < 0).any())


def is_degenerate_at_zero(term: Nonlinear) -> bool:
    """Return whether the density's Hessian in the highest derivatives vanishes with them, as for |∇u|⁴."""
    curvatures = _differentiate(_select_probe(term), 0.0)[2]
    return not (
        term.is_singular_at_zero or curvatures[jets.get_order_slice(term.dimension, term.order)].any()
    )


def _select_probe(term: Nonlinear) -> Nonlinear:
    indices = np.linspace(0, len(term.weights) - 1, VALIDATION_POINT_COUNT).astype(int)
    ones = np.ones(VALIDATION_POINT_COUNT)
    probe = jax.tree.map(lambda leaf: np.asarray(leaf)[..., indices], term)
    return dataclasses.replace(probe, weights=ones, start=0, default_curvature=ones)


def _differentiate(term: Nonlinear, leading_value: float) -> list[np.ndarray]:
    """Return the values, gradients and curvatures where the highest derivatives all have `leading_value`."""
    leading = jets.get_order_slice(term.dimension, term.order)
    term_jets = np.zeros((leading.stop, len(term.weights)))
    term_jets[leading] = leading_value
    return [*map(np.asarray, _differentiate_at_jets(term, term_jets))]


@jit_with_full_precision
def _differentiate_at_jets(term: Nonlinear, term_jets: Array) -> tuple[Array, Array, Array]:
    differentiate = lambda point_term, jet: jax.value_and_grad(point_term.density)(jet)
    values, gradients = jax.vmap(differentiate, -1, -1)(term, term_jets)
    return values, gradients, term.curvatures(term_jets)
