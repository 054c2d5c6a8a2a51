"""Advection and negative reaction: the terms of an operator that do not derive from a convex energy."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np

from fnm_jax.forms.terms import Square
from fnm_jax.runtime.arrays import Array


class NonconvexTerms(eqx.Module):
    """The term ∫(velocity · ∇u − growth · u) v at the interior points. `growth` is minus the reaction."""

    weights: Array
    velocity: Array | None  # (d, points)
    growth: Array | None

    def compute_force(self, form_jets: Array) -> Array:
        """Return the weights on the jets of v, of shape (jet, points), for the jets `form_jets` of u."""
        interior_jets = form_jets[:, : len(self.weights)]
        integrand = jnp.zeros(len(self.weights))
        if self.velocity is not None:
            integrand += (self.velocity * interior_jets[1:]).sum(axis=0)
        if self.growth is not None:
            integrand -= self.growth * interior_jets[0]
        return jnp.zeros_like(form_jets).at[0, : len(integrand)].set(self.weights * integrand)

    def energy(self, form_jets: Array) -> Array:
        """Return the energy of the terms, or NaN if there is advection, which has no energy."""
        return (self.compute_force(form_jets) * form_jets).sum() / 2 + (
            0.0 if self.velocity is None else jnp.nan
        )

    def compute_metric_difference(self) -> np.ndarray:
        """Return the operator minus the metric, as weights on u and ∇u, of shape (1 + d or 1, points).

        The metric contains +growth · u and the operator −growth · u, so `growth` is subtracted twice.
        """
        value_weights = np.zeros(len(self.weights)) if self.growth is None else -2 * np.asarray(self.growth)
        gradient_weights = () if self.velocity is None else np.asarray(self.velocity)
        return np.vstack([value_weights, *gradient_weights]) * np.asarray(self.weights)

    def build_growth_squares(self, dimension: int) -> tuple[Square, ...]:
        """Return the term ½∫growth · u², without which the metric could vanish on constants."""
        return (
            () if self.growth is None else (Square(self.weights, 0, dimension, 0, self.growth[None] ** 0.5),)
        )
