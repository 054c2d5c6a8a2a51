"""The polynomial null space of an energy, such as the constants of a pure Neumann problem."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fnm_jax import jets
from fnm_jax.domains.domain import Domain
from fnm_jax.forms.form import Form
from fnm_jax.forms.polynomials import Polynomials, build_polynomials
from fnm_jax.forms.terms import PeriodicJump, Square, Term
from fnm_jax.runtime.arrays import Array
from fnm_jax.runtime.compiled import get_machine_epsilon, jit_with_full_precision

# Limit on the size of the basis that is searched for null modes of total degree ≥ `form.order`.
MAX_MIXED_POLYNOMIALS = 35
# A polynomial is in the null space of a nonlinear energy only if it is so at each of these constant states.
REFERENCE_STATES = (0.0, 1.0, -1.0, 1e6, -1e6)
# The highest derivatives in those states. At zero, the Hessian of |∇u|⁴ vanishes and that of |∇u|³ is NaN.
REFERENCE_DERIVATIVE = 1e-3


class NullSpace(NamedTuple):
    """A basis of the null space, and the weight of the penalty that constrains it."""

    polynomials: Polynomials
    coefficients: np.ndarray  # (modes, polynomials); the modes are orthonormal in L²
    stiffness: float


class MomentPenalty(Term):
    """The penalty ½ stiffness Σ (∫ mode · v)², which makes v orthogonal to the modes."""

    modes: Array
    stiffness: Array

    def energy(self, form_jets: Array) -> Array:
        return (
            self.stiffness * ((self.modes @ (self.weights * form_jets[0, self.point_slice])) ** 2).sum() / 2
        )

    def rescale_modulus(self, ratio: float) -> "MomentPenalty":
        return dataclasses.replace(self, stiffness=np.asarray(self.stiffness * ratio))

    def squares(self, form_jets: Array) -> tuple[Square, ...]:
        factor = np.ones((1, len(self.weights)))
        return (Square(self.weights * self.stiffness, self.start, self.dimension, 0, factor),)


def find_null_space(form: Form, domain: Domain) -> NullSpace | None:
    """Return the polynomials on which the Hessian of `form` vanishes, or None if there are none."""
    d = domain.dimension
    m = form.order
    zeroth_order_terms = (
        term
        for term in form.terms
        if isinstance(term, Square) and not isinstance(term, PeriodicJump) and term.order == 0
    )
    has_growth = form.nonconvex_terms is not None and form.nonconvex_terms.growth is not None
    if has_growth or np.any(form.clamped) or any(term.start == 0 or m == 1 for term in zeroth_order_terms):
        return None
    # An energy without mixed derivatives also vanishes on products of low powers.
    count = max(math.comb(d + m - 1, d), min(math.comb(d * m, d), MAX_MIXED_POLYNOMIALS))
    polynomials = build_polynomials(domain.center, domain.half_widths, count, d * m)
    hessians, mass = (np.asarray(array, float) for array in _compute_hessians_and_mass(form, polynomials))
    if not np.isfinite(hessians).all():
        return None
    hessian = hessians[0] if form.linear else _sum_normalized_hessians(hessians)
    scales = np.sqrt(np.where(np.diagonal(hessian) > 0, np.diagonal(hessian), 1))
    eigenvalues, eigenvectors = np.linalg.eigh(hessian / np.outer(scales, scales))
    modes = eigenvectors[:, eigenvalues < 100 * count * get_machine_epsilon()].T / scales
    if not len(modes):
        return None
    modes /= np.linalg.norm(modes, axis=1, keepdims=True)
    orthonormal = np.linalg.solve(np.linalg.cholesky(modes @ mass @ modes.T), modes)
    return NullSpace(polynomials, orthonormal, float(form.modulus) / domain.half_widths.max() ** (2 * m))


def _sum_normalized_hessians(hessians: np.ndarray) -> np.ndarray:
    """Sum the trace-normalized Hessians of the states at which the energy is convex (u⁵ is not for u < 0)."""
    diagonals = np.diagonal(hessians, axis1=1, axis2=2)
    is_convex = (diagonals >= 0).all(axis=1) & diagonals.any(axis=1)
    return (hessians[is_convex] / diagonals[is_convex].sum(axis=1)[:, None, None]).sum(axis=0)


def add_null_space_constraint(form: Form, null_space: NullSpace) -> Form:
    """Return `form` with a penalty on the components of v in `null_space`."""
    interior = slice(form.interior_count)
    modes = np.asarray(_evaluate_mode_jets(null_space, form.points[:, interior], 0))[:, 0]
    moments = MomentPenalty(
        form.weights[interior], 0, len(form.points), 0, modes, np.asarray(null_space.stiffness)
    )
    return dataclasses.replace(form, terms=(moments, *form.terms))


@jit_with_full_precision
def compute_load_on_modes(null_space: NullSpace, form: Form) -> tuple[Array, Array]:
    """Return the load applied to each mode, and the sum of the absolute contributions, both of shape
    (modes,).
    """
    contributions = (
        _evaluate_mode_jets(null_space, form.points, form.order)
        * form.residual(jnp.zeros_like(form.load)).weights[None]
    )
    return contributions.sum(axis=(1, 2)), jnp.abs(contributions).sum(axis=(1, 2))


@jit_with_full_precision
def _evaluate_mode_jets(null_space: NullSpace, points: Array, order: int) -> Array:
    """Return the jets of the modes, of shape (modes, jet, points)."""

    def compute_mode_jet(coefficients: Array, x: Array) -> Array:
        return jets.compute_jet(
            lambda y: coefficients @ null_space.polynomials.values(y[:, None])[:, 0], order, x
        )

    return jax.vmap(jax.vmap(compute_mode_jet, (None, 1), 1), (0, None))(null_space.coefficients, points)


@jit_with_full_precision
def _compute_hessians_and_mass(form: Form, polynomials: Polynomials) -> tuple[Array, Array]:
    """Return the Hessian at each reference state, and the mass matrix, in the basis `polynomials`."""
    basis_jets = _evaluate_mode_jets(
        NullSpace(polynomials, np.eye(polynomials.count), 0), form.points, form.order
    )
    base_jets = (
        jnp.zeros_like(basis_jets[0])
        .at[jets.get_order_slice(len(form.points), form.order)]
        .set(REFERENCE_DERIVATIVE)
    )
    hessian = jax.hessian(
        lambda coefficients: form.energy(base_jets + jnp.tensordot(coefficients, basis_jets, 1))
    )
    states = np.outer(REFERENCE_STATES[: 1 if form.linear else None], np.eye(polynomials.count)[0])
    values = basis_jets[:, 0, : form.interior_count]
    return jax.lax.map(hessian, states), (values * form.weights[None, : form.interior_count]) @ values.T
