"""The terms of a sampled energy. In each array the last axis runs over points."""

import abc
import dataclasses
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp

from fnm_jax import jets
from fnm_jax.runtime.arrays import Array

# Where a nonlinear Hessian degenerates, the metric is bounded below by this fraction of its mean.
MIN_CURVATURE_FRACTION = 1e-2


class Term(eqx.Module):
    """A convex function of the jets at consecutive points of a form, beginning at index `start`."""

    weights: Array
    start: int = eqx.field(static=True)
    dimension: int = eqx.field(static=True)
    order: int = eqx.field(static=True)

    @property
    def point_slice(self) -> slice:
        return slice(self.start, self.start + self.weights.shape[-1])

    def select_jets(self, form_jets: Array) -> Array:
        """Return the jets that the term depends on."""
        return form_jets[..., self.point_slice]

    def rescale_modulus(self, ratio: float) -> "Term":
        """Return the term for a leading coefficient `ratio` times as large. Terms of the problem are
        unchanged.
        """
        return self

    @abc.abstractmethod
    def energy(self, form_jets: Array) -> Array:
        """Return the scalar value of the term at `form_jets`, of shape (jet, points)."""

    @abc.abstractmethod
    def squares(self, form_jets: Array) -> tuple["Square", ...]:
        """Return convex quadratic terms that approximate the Hessian of this term at `form_jets`."""


class IntegralTerm(Term):
    """A weighted sum of a density over points."""

    @abc.abstractmethod
    def density(self, jet: Array) -> Array:
        """Return the integrand at one point, for a term whose arrays are sliced to that point."""

    def energy(self, form_jets: Array) -> Array:
        weighted = lambda term, jet: term.weights * term.density(jet)
        return jax.vmap(weighted, in_axes=-1)(self, self.select_jets(form_jets)).sum()


class Square(IntegralTerm):
    """The density ½|factor · (the partials of one order) − target|².

    `factor` is diagonal, of shape (partials or 1, points), or full, of shape (rows, partials, points). An
    `essential` term is the penalty for an essential condition, whose strength the solver sets.
    """

    factor: Array
    target: Array | None = None
    essential: bool = eqx.field(static=True, default=False)

    def density(self, jet: Array) -> Array:
        partials = jet[jets.get_order_slice(self.dimension, self.order)]
        image = (
            self.factor * partials if self.factor.ndim == 1 else (self.factor * partials[None]).sum(axis=1)
        )
        return ((image if self.target is None else image - self.target) ** 2).sum() / 2

    def squares(self, form_jets: Array) -> tuple["Square", ...]:
        return (self,)

    def scale_by(self, ratio: float) -> "Square":
        return dataclasses.replace(self, weights=self.weights * ratio)

    def rescale_modulus(self, ratio: float) -> "Square":
        return self.scale_by(ratio) if self.essential else self


class PeriodicJump(Square):
    """The squared difference between periodic points and their partners, which follow them in the form."""

    @property
    def partners(self) -> slice:
        return slice(self.point_slice.stop, 2 * self.point_slice.stop - self.start)

    def select_jets(self, form_jets: Array) -> Array:
        return form_jets[..., self.point_slice] - form_jets[..., self.partners]


class Nonlinear(IntegralTerm):
    """The user's density `function(x, u, du, ...)`, with full tensors of derivatives up to `order`.

    Where the Hessian in the highest derivatives vanishes, the metric uses a default curvature.

    Attributes:
        is_singular_at_zero: whether autodiff gives NaN where the highest derivatives are zero, although the
            density is continuously differentiable there, as |∇u|^1.5 is. Its gradient there is set to zero.
    """

    points: Array
    default_curvature: Array
    function: Callable[..., Array]
    is_singular_at_zero: bool = eqx.field(static=True, default=False)

    def density(self, jet: Array) -> Array:
        # A density that overflows outside its region must not turn a zero weight into NaN.
        jet = jnp.where(self.weights > 0, jet, 0.0)
        *lower, highest = (jet[jets.get_tensor_indices(self.dimension, j)] for j in range(self.order + 1))
        if self.is_singular_at_zero:
            highest = jnp.where(highest.any(), highest, 0.0)
        return jnp.reshape(self.function(self.points, *lower, highest), ())

    def rescale_modulus(self, ratio: float) -> "Nonlinear":
        return dataclasses.replace(self, default_curvature=self.default_curvature * ratio)

    def curvatures(self, form_jets: Array) -> Array:
        """Return the diagonal of the density's Hessian at each point, with zero where it is not finite."""
        compute_diagonal = lambda term, jet: jnp.diagonal(jax.hessian(term.density)(jet))
        curvature = jax.vmap(compute_diagonal, in_axes=-1, out_axes=-1)(self, self.select_jets(form_jets))
        return jnp.nan_to_num(curvature, nan=0.0, posinf=0.0, neginf=0.0)

    def modulus(self, curvatures: Array) -> Array:
        """Return the magnitude of the leading coefficient, estimated from `curvatures`."""
        return curvatures[jets.get_order_slice(self.dimension, self.order)].max(axis=0).mean()

    def squares(self, form_jets: Array) -> tuple[Square, ...]:
        curvature = self.curvatures(form_jets)
        leading_curvature = curvature[jets.get_order_slice(self.dimension, self.order)].mean()
        length = jnp.ptp(self.points, axis=1).max()
        squares = []
        for j in range(self.order + 1):
            reference_curvature = jnp.where(
                leading_curvature > 0, leading_curvature, self.default_curvature.mean()
            ) / length ** (2 * (self.order - j))
            factor = jnp.sqrt(
                jnp.maximum(
                    curvature[jets.get_order_slice(self.dimension, j)],
                    MIN_CURVATURE_FRACTION * reference_curvature,
                )
            )
            squares.append(Square(self.weights, self.start, self.dimension, j, factor))
        return tuple(squares)
