"""Dictionary elements on a domain, and their derivatives."""

import abc
import functools
from collections.abc import Callable
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from fnm_jax import jets
from fnm_jax.dictionaries.manifolds import Manifold
from fnm_jax.runtime.arrays import Array


class Elements(eqx.Module):
    """A pure function of (parameters, x), and the manifold of its parameters.

    In the methods, `parameters` has shape (neurons, q), and `points` has shape (d, points). A subclass
    defines `element`, and may override `partials`, `contract` and `combine` with faster equivalents.
    """

    manifold: Manifold

    @abc.abstractmethod
    def element(self, theta: Array, x: Array) -> Array:
        """Return the scalar value at `x`, of shape (d,), of the element with parameters `theta`, of shape
        (q,).
        """

    def partials(self, parameters: Array, points: Array, order: int, laplacians: int = 0) -> Array:
        """Return the partials of one order of Δ^laplacians of each element, of shape (neurons, partials,
        points).
        """
        compute_at_point = lambda theta, x: jets.compute_partials(
            self._apply_laplacians(theta, laplacians), order, x
        )
        return jax.vmap(jax.vmap(compute_at_point, (None, 1), 1), (0, None))(parameters, points)

    def _apply_laplacians(self, theta: Array, count: int) -> Callable[[Array], Array]:
        if not count:
            return functools.partial(self.element, theta)
        return lambda x: jnp.trace(jets.differentiate(self._apply_laplacians(theta, count - 1), 2)(x))

    def combine(self, parameters: Array, coefficients: Array, points: Array, order: int) -> Array:
        """Return the jets up to `order` of a linear combination of elements, of shape (jet, points)."""
        by_order = (self.partials(parameters, points, j) for j in range(order + 1))
        return jnp.concatenate([jnp.tensordot(coefficients, part, 1) for part in by_order])

    def contract_jets(self, parameters: Array, points: Array, probes: Array, order: int) -> Array:
        """Contract each element's jet with `probes`, of shape (jet, points), to shape (neurons, points)."""
        contract_order = lambda j: self.contract(
            parameters, points, probes[jets.get_order_slice(len(points), j)], j
        )
        return functools.reduce(jnp.add, map(contract_order, range(order + 1)))

    def contract(
        self, parameters: Array, points: Array, weights: Array, order: int, laplacians: int = 0
    ) -> Array:
        """Contract `partials` with `weights`, of shape (partials, points), to shape (neurons, points)."""
        return (self.partials(parameters, points, order, laplacians) * weights[None]).sum(axis=1)

    def get_singular_points(self, parameters: np.ndarray, subdomain_index: int) -> np.ndarray | None:
        """Return the points near which the elements of one subdomain are singular or nearly singular.

        Returns:
            An array of shape (points, d + 1) whose last column is a length scale, or None for smooth
            elements.
        """
        return None

    def smooth_parameter_gradient(self, smoothing_width: Array) -> Self:
        """Return elements with equal values, whose parameter gradient includes jumps smoothed over
        `smoothing_width`.
        """
        return self


class CustomElements(Elements):
    function: Callable[[Array, Array], Array] = eqx.field(static=True)

    def element(self, theta: Array, x: Array) -> Array:
        return jnp.reshape(self.function(theta, x), ())


class RidgeElements(Elements):
    """The elements weight(ω) σ(ω·(x − center) / scale + b), with parameters (ω, b).

    A partial ∂^α is ω^α times a derivative of the scalar σ, so no tensor of derivatives is formed.
    """

    activation: Callable[[Array], Array] = eqx.field(static=True)
    center: Array
    scale: Array
    decay: float = eqx.field(static=True, default=0.0)  # weight(ω) = (1 + |ω|)^−decay
    jump_order: int | None = eqx.field(
        static=True, default=None
    )  # the order of the derivative of σ that jumps at zero
    smoothing_width: Array | None = None

    def element(self, theta: Array, x: Array) -> Array:
        return self.partials(theta[None], x[:, None], 0).reshape(())

    def partials(self, parameters: Array, points: Array, order: int, laplacians: int = 0) -> Array:
        profile = self._differentiate_activation(
            self._compute_phases(parameters, points), order + 2 * laplacians
        )
        return self._compute_chain_factors(parameters, order, laplacians)[:, :, None] * profile[:, None, :]

    def combine(self, parameters: Array, coefficients: Array, points: Array, order: int) -> Array:
        phases = self._compute_phases(parameters, points)
        weighted = lambda j: (coefficients[:, None] * self._compute_chain_factors(parameters, j)).T
        return jnp.concatenate(
            [weighted(j) @ self._differentiate_activation(phases, j) for j in range(order + 1)]
        )

    def smooth_parameter_gradient(self, smoothing_width: Array) -> Self:
        return (
            self
            if self.jump_order is None
            else eqx.tree_at(
                lambda elements: elements.smoothing_width, self, smoothing_width, is_leaf=_is_none
            )
        )

    def contract(
        self, parameters: Array, points: Array, weights: Array, order: int, laplacians: int = 0
    ) -> Array:
        profile = self._differentiate_activation(
            self._compute_phases(parameters, points), order + 2 * laplacians
        )
        factors = self._compute_chain_factors(parameters, order, laplacians)
        return (factors @ weights if order else factors * weights) * profile

    def _compute_phases(self, parameters: Array, points: Array) -> Array:
        mapped = (points - self.center[:, None]) / self.scale[:, None]
        return parameters[:, :-1] @ mapped + parameters[:, -1:]

    def _compute_chain_factors(self, parameters: Array, order: int, laplacians: int = 0) -> Array:
        omega = parameters[:, :-1]
        factors = jnp.asarray(jets.compute_monomials(omega / self.scale[None], order))
        if laplacians:
            factors *= ((omega / self.scale[None]) ** 2).sum(axis=1, keepdims=True) ** laplacians
        if not self.decay:
            return factors
        # The tiny term keeps the gradient finite at ω = 0.
        length = jnp.sqrt((omega**2).sum(axis=1, keepdims=True) + jnp.finfo(omega.dtype).tiny)
        return factors * (1 + length) ** -self.decay

    def _differentiate_activation(self, phases: Array, order: int) -> Array:
        scalar = jets.differentiate(lambda z: jnp.reshape(self.activation(z), ()), order)
        profile = jax.vmap(jax.vmap(scalar))(phases)
        if self.smoothing_width is None or order != self.jump_order:
            return profile
        ramp = scalar(jnp.ones(())) * jnp.clip(phases / (2 * self.smoothing_width), -0.5, 0.5)
        return profile + (ramp - jax.lax.stop_gradient(ramp))


def _is_none(leaf: object) -> bool:
    return leaf is None
