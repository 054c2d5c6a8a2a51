"""The distance of an operator with nonconvex terms from singularity, estimated on a polynomial basis.

The margin is the smallest singular value in coordinates that are orthonormal in the metric of the form. It
is dimensionless, equals 1 without nonconvex terms, and near an eigenvalue is about half the relative
distance from it.
"""

from typing import NamedTuple

import numpy as np
import scipy.linalg

from fnm_jax import jets
from fnm_jax.forms.form import Form
from fnm_jax.forms.nonconvex import NonconvexTerms
from fnm_jax.forms.polynomials import Polynomials
from fnm_jax.forms.terms import Square
from fnm_jax.runtime.compiled import get_machine_epsilon

# A smaller penalty would shift an eigenvalue by more than its rounding error.
PENALTY_STIFFNESS = 1e11
# Polynomials on a bounding box are nearly dependent on a smaller domain.
REGULARIZATION = 1e-14
# A margin below this value counts as zero.
SINGULAR_MARGIN = 1e-9
# A margin below this value counts as zero if its estimated error is larger than itself.
NEARLY_SINGULAR_MARGIN = 1e-5
# A margin has converged once halving the basis changes it by less than this fraction.
MARGIN_RTOL = 0.02
# Above this value, an unconverged margin may be spurious: it can come from a mode that is not resolved.
SMALL_MARGIN = 1e-3


class Stability(NamedTuple):
    """The smallest singular value on a polynomial basis, and on the first half of that basis.

    Attributes:
        mode_count: the number of eigenvalues that a negative reaction has moved below zero.
        coarse_mode_count: the same on the first half of the basis.
        probed_margin: the margin that a solve for a random source has shown, or 0 if there was none.
    """

    margin: float
    coarse_margin: float
    mode_count: int = 0
    coarse_mode_count: int = 0
    probed_margin: float = 0.0

    @property
    def has_converged(self) -> bool:
        return self._is_zero or (self._resolves_wavelength and self._error < MARGIN_RTOL * self.margin)

    @property
    def lower_bound(self) -> float:
        """A value that the true margin is likely to exceed. It is 0 if the basis gives no evidence."""
        return max(0.0, self.margin - self._error) if self._resolves_wavelength else 0.0

    @property
    def _resolves_wavelength(self) -> bool:
        return self.mode_count == self.coarse_mode_count

    @property
    def has_small_margin(self) -> bool:
        return self.margin < SMALL_MARGIN

    @property
    def singular(self) -> bool:
        return self._is_zero or (
            self.coarse_margin < SMALL_MARGIN and self.margin < min(NEARLY_SINGULAR_MARGIN, self._error)
        )

    @property
    def _error(self) -> float:
        return abs(self.coarse_margin - self.margin)

    @property
    def _is_zero(self) -> bool:
        return min(self.margin, self.coarse_margin) < max(SINGULAR_MARGIN, 4 * get_machine_epsilon())


def estimate_stability(form: Form, nonconvex_terms: NonconvexTerms, polynomials: Polynomials) -> Stability:
    """Return the stability margin of a linear form. It runs in NumPy, in float64 and without compilation."""
    count = polynomials.count
    basis_jets = polynomials.jets(np.asarray(form.points), form.order)
    # QR preserves the accuracy of small rows if the large rows, those of the boundary, come first.
    squares = form.scale_penalties(PENALTY_STIFFNESS).squares(np.zeros(form.load.shape))
    squares = sorted(squares, key=lambda square: -square.start)
    rows = np.hstack([_build_hessian_factor(square, basis_jets) for square in squares])
    damped = np.hstack([rows, np.diag(REGULARIZATION * np.linalg.norm(rows, axis=1))])
    r_factor = scipy.linalg.qr(damped.T, mode="raw", overwrite_a=True)[1]
    orthonormalize = lambda table: scipy.linalg.solve_triangular(r_factor, table, trans="T")
    interior_jets = basis_jets[..., : form.interior_count]
    perturbation = nonconvex_terms.compute_metric_difference()
    images = np.einsum("ap,anp->np", perturbation, interior_jets[: len(perturbation)])
    values = orthonormalize(interior_jets[0])
    operator = np.eye(count) + values @ orthonormalize(images).T
    sizes = count, -(-count // 2)
    margin, coarse_margin = (float(scipy.linalg.svdvals(operator[:size, :size])[-1]) for size in sizes)
    if nonconvex_terms.growth is None:
        return Stability(margin, coarse_margin)
    if nonconvex_terms.velocity is not None:
        operator = np.eye(count) + (values * perturbation[0]) @ values.T
    mode_counts = (int((np.linalg.eigvalsh(operator[:size, :size]) < 0).sum()) for size in sizes)
    return Stability(margin, coarse_margin, *mode_counts)


def sample_wavenumbers(form: Form) -> np.ndarray:
    """Return the wavenumber of the homogeneous equation, at the points where the reaction is negative."""
    assert form.nonconvex_terms is not None
    growth = np.asarray(form.nonconvex_terms.growth)
    return (growth[growth > 0] / form.modulus) ** (0.5 / form.order)


def _build_hessian_factor(square: Square, basis_jets: np.ndarray) -> np.ndarray:
    """Return rows whose Gram matrix is the Hessian of `square`, for jets of shape (jet, functions,
    points).
    """
    active = np.flatnonzero(square.weights)
    partials = square.select_jets(basis_jets[jets.get_order_slice(square.dimension, square.order)])[
        ..., active
    ]
    factor = (np.asarray(square.factor) * np.sqrt(square.weights))[..., active]
    images = factor[:, None] * partials if factor.ndim == 2 else np.einsum("rap,anp->rnp", factor, partials)
    return np.hstack(list(images))
