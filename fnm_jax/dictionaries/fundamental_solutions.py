"""Fundamental solutions of the powers of the Laplacian.

With source points outside the domain they satisfy the homogeneous equation exactly, and clustered sources
resolve singularities at corners and holes. With a softening length ε > 0 they are smooth radial functions
with slow decay, and the source may lie anywhere.
"""

import math

import jax.numpy as jnp
import numpy as np

from fnm_jax import jets
from fnm_jax.dictionaries.elements import Elements
from fnm_jax.dictionaries.profiles import compute_radial_partials
from fnm_jax.dictionaries.radial import RadialElements
from fnm_jax.domains.domain import Domain
from fnm_jax.runtime.arrays import Array

# A partial with more terms than this is left to automatic differentiation.
MAX_CHAIN_RULE_TERMS = 9


class FundamentalSolutions(RadialElements):
    """The elements tᵖ, times log t if p is a nonnegative integer, for t = |y − c|² + ε² and p = k + 1 −
    d/2.

    The parameters are (c, ε, k), and y is x mapped isotropically into the unit ball.
    """

    @staticmethod
    def parameter_count(dimension: int) -> int:
        return dimension + 2

    @classmethod
    def from_domain(cls, domain: Domain, *, anisotropic: bool = False) -> "FundamentalSolutions":
        return (
            AnisotropicFundamentalSolutions.from_domain(domain)
            if anisotropic
            else super().from_domain(domain)
        )

    def build_parameters(
        self, points: np.ndarray, softening: np.ndarray, powers: np.ndarray, maps: np.ndarray | None
    ) -> np.ndarray:
        """Return parameters, from positions and softening lengths in the user's coordinates."""
        columns = [(points - self.center) / self.radius, softening / self.radius, powers]
        return np.column_stack(
            columns if maps is None else [*columns, maps.reshape(-1, points.shape[1] ** 2)]
        )

    def unit_strength(self, derivatives: int) -> float:
        """Return the coefficient for which (−Δ)^derivatives of the element with k = derivatives − 1 is a
        unit delta.
        """
        d = len(self.center)
        power = derivatives - len(self.center) / 2
        logarithmic = power >= 0 and not d % 2
        factor = (-1) ** (power + 1) / math.gamma(power + 1) if logarithmic else math.gamma(-power)
        normalization = 4**derivatives * math.pi ** (d / 2) * math.gamma(derivatives)
        return factor * float(self.radius) ** (2 * power) / normalization

    def get_singular_points(self, parameters: np.ndarray, subdomain_index: int) -> np.ndarray:
        return np.append(self.center, 0) + np.asarray(self.radius) * parameters[:, : len(self.center) + 1]

    def _compute_mapped_partials(
        self, parameters: Array, mapped: Array, order: int, laplacians: int
    ) -> list[Array]:
        d = len(mapped)
        softening = parameters[:, d, None]
        power = parameters[:, d + 1, None] + 1 - d / 2

        def profile(squared: Array) -> Array:
            logarithm = jnp.log(squared + softening**2)
            return jnp.exp(power * logarithm) * (1 if d % 2 else jnp.where(power >= 0, logarithm, 1))

        return compute_radial_partials(profile, self._compute_offsets(parameters, mapped), order, laplacians)

    def _compute_offsets(self, parameters: Array, mapped: Array) -> list[Array]:
        return [row[None] - parameters[:, axis, None] for axis, row in enumerate(mapped)]


class AnisotropicFundamentalSolutions(FundamentalSolutions):
    """Fundamental solutions in which a matrix multiplies y − c. Its entries are the last parameters."""

    contract = Elements.contract

    @staticmethod
    def parameter_count(dimension: int) -> int:
        return dimension + 2 + dimension**2

    def partials(self, parameters: Array, points: Array, order: int, laplacians: int = 0) -> Array:
        d = len(points)
        if laplacians or d**order > MAX_CHAIN_RULE_TERMS:
            return Elements.partials(self, parameters, points, order, laplacians)
        inner = self._compute_mapped_partials(parameters, self._map_to_unit_ball(points), order, 0)
        matrix = parameters[:, d + 2 :].reshape(-1, d, d, 1) / self.radius
        indices = jets.get_tensor_indices(d, order) - jets.get_order_slice(d, order).start
        apply_chain_rule = lambda axes: sum(
            math.prod((matrix[:, i, j] for i, j in zip(rows, axes, strict=True)), start=inner[int(index)])
            for rows, index in np.ndenumerate(indices)
        )
        return jnp.stack([*map(apply_chain_rule, jets.list_partials(d, order))], axis=1)

    def _compute_offsets(self, parameters: Array, mapped: Array) -> list[Array]:
        d = len(mapped)
        offsets = super()._compute_offsets(parameters, mapped)
        matrix = parameters[:, d + 2 :].reshape(-1, d, d, 1)
        return [jnp.asarray(sum(matrix[:, i, j] * offsets[j] for j in range(d))) for i in range(d)]
