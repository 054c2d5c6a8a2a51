"""Harmonic functions with a power singularity at one point of the plane."""

import jax.numpy as jnp
import numpy as np

from fnm_jax.dictionaries.cosine import cos
from fnm_jax.dictionaries.scaled import ScaledElements
from fnm_jax.runtime.arrays import Array

# Integrals are graded toward the singularity down to this length, in the coordinates of the unit ball.
MIN_LENGTH_SCALE = 1e-10


class CornerPowers(ScaledElements):
    """The elements |w|^λ cos(λ arg w + φ) for the complex number w = (y − a) / (y − b).

    The parameters are (a, b, λ, φ). An element is harmonic except on the segment from a to b.
    """

    @staticmethod
    def parameter_count(dimension: int) -> int:
        return 2 * dimension + 2

    def build_parameters(self, ends: np.ndarray, exponent: float, phase: float) -> np.ndarray:
        """Return the parameters of one element. `ends` has a and b in the user's coordinates as its rows."""
        return np.append((ends - np.asarray(self.center)[None]) / self.radius, [exponent, phase])

    def element(self, theta: Array, x: Array) -> Array:
        y = (x - self.center) / self.radius
        near, far, exponent, phase = y - theta[:2], y - theta[2:4], theta[4], theta[5]
        # Within rounding of a, the element takes its limit. A small power of that distance is far from 0.
        square = near[0] ** 2 + near[1] ** 2
        is_singular = (
            square < (4 * jnp.finfo(y.dtype).eps * (1 + jnp.abs(self.center).max() / self.radius)) ** 2
        )
        angle = jnp.arctan2(near[1] * far[0] - near[0] * far[1], near[0] * far[0] + near[1] * far[1])
        modulus = jnp.exp(exponent / 2 * jnp.log(square / (far[0] ** 2 + far[1] ** 2)))
        return jnp.where(is_singular, 0.0, modulus * cos(exponent * angle + phase))

    def partials(self, parameters: Array, points: Array, order: int, laplacians: int = 0) -> Array:
        if laplacians:
            return jnp.zeros((len(parameters), order + 1, points.shape[1]))
        return super().partials(parameters, points, order)

    def get_singular_points(self, parameters: np.ndarray, subdomain_index: int) -> np.ndarray:
        mapped = np.insert(np.unique(parameters[:, :2], axis=0), 2, MIN_LENGTH_SCALE, axis=1)
        return np.append(self.center, 0)[None] + np.asarray(self.radius) * mapped
