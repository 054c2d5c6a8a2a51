"""Boundary layer elements, which decay quickly normal to the boundary and slowly along it."""

import jax.numpy as jnp
import numpy as np

from fnm_jax.dictionaries.scaled import ScaledElements
from fnm_jax.quadrature.rule import Nodes
from fnm_jax.runtime.arrays import Array

# The quadratic term prevents overflow at negative depths, which occur in a nonconvex domain.
QUADRATIC_DECAY = 0.03
# The number of refinement points per element, and their width in layer thicknesses.
REFINEMENT_POINT_COUNT = 8
REFINEMENT_WIDTH_FACTOR = 4.0


class BoundaryLayerElements(ScaledElements):
    """The elements exp(−s − 0.03 s² − |z|² / width²), where s approximates the depth in layer thicknesses.

    Here z = y − origin and s = −(normal·z + curvature |z|² / 2) / thickness. The parameters are (origin,
    normal, curvature, thickness, width), and y is x mapped isotropically into the unit ball.
    """

    @staticmethod
    def parameter_count(dimension: int) -> int:
        return 2 * dimension + 3

    def build_parameters(self, origins: Nodes, thicknesses: np.ndarray, widths: np.ndarray) -> np.ndarray:
        """Return parameters, from boundary nodes and lengths in the user's coordinates."""
        mapped = (origins.points - self.center) / self.radius
        lengths = np.array([thicknesses, widths]).T
        return np.column_stack(
            [mapped, origins.normals, origins.curvatures * self.radius, lengths / self.radius]
        )

    def element(self, theta: Array, x: Array) -> Array:
        d = len(x)
        curvature, thickness, width = theta[-3:]
        # The sum is unrolled, because a reduction over a short axis prevents vectorization in XLA.
        z = [(x[i] - self.center[i]) / self.radius - theta[i] for i in range(d)]
        squared = sum(component**2 for component in z)
        depth = -(sum(theta[d + i] * z[i] for i in range(d)) + curvature * squared / 2) / thickness
        return jnp.exp(-depth - QUADRATIC_DECAY * depth**2 - squared / width**2)

    def get_singular_points(self, parameters: np.ndarray, subdomain_index: int) -> np.ndarray:
        parameters = np.repeat(parameters, REFINEMENT_POINT_COUNT, axis=0)
        origins, normals = np.split(parameters[:, :-3], 2, axis=1)
        curvature, thickness, width = parameters[:, -3:].T
        tangential_offsets = np.random.default_rng(0).uniform(-1, 1, origins.shape) * width[:, None]
        tangential_offsets -= normals * (tangential_offsets * normals).sum(axis=1, keepdims=True)
        points = (
            origins
            + tangential_offsets
            - normals * (curvature * (tangential_offsets**2).sum(axis=1) / 2)[:, None]
        )
        mapped = np.column_stack([points, REFINEMENT_WIDTH_FACTOR * thickness])
        return np.append(self.center, 0) + self.radius * mapped
