"""Elements that are each supported on one subdomain."""

import jax.numpy as jnp
import numpy as np

from fnm_jax.dictionaries.elements import Elements
from fnm_jax.dictionaries.manifolds import build_fixed_manifold
from fnm_jax.runtime.arrays import Array


class SubdomainElements(Elements):
    """Elements whose last parameter is a subdomain index, which must equal the last coordinate of a point."""

    base_elements: Elements

    @staticmethod
    def from_elements(base_elements: Elements) -> "SubdomainElements":
        """Return `base_elements` restricted to subdomains."""
        return SubdomainElements(
            build_fixed_manifold(len(base_elements.manifold.get_step_scales(1)) + 1), base_elements
        )

    def get_singular_points(self, parameters: np.ndarray, subdomain_index: int) -> np.ndarray | None:
        return self.base_elements.get_singular_points(
            parameters[parameters[:, -1] == subdomain_index, :-1], subdomain_index
        )

    def element(self, theta: Array, x: Array) -> Array:
        return jnp.where(theta[-1] == x[-1], self.base_elements.element(theta[:-1], x[:-1]), 0.0)

    def partials(self, parameters: Array, points: Array, order: int, laplacians: int = 0) -> Array:
        partials = self.base_elements.partials(parameters[:, :-1], points[:-1], order, laplacians)
        return jnp.where(parameters[:, -1:, None] == points[None, -1:], partials, 0.0)

    def contract(
        self, parameters: Array, points: Array, weights: Array, order: int, laplacians: int = 0
    ) -> Array:
        rows = self.base_elements.contract(parameters[:, :-1], points[:-1], weights, order, laplacians)
        return jnp.where(parameters[:, -1:] == points[-1:], rows, 0.0)
