"""Potentials of line sources, which resolve the singularities along the edges of a 3D domain."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from fnm_jax.dictionaries import spheroidal
from fnm_jax.dictionaries.scaled import ScaledElements
from fnm_jax.runtime.arrays import Array

# The highest Legendre degree of a source density.
MAX_DEGREE = 8
# The number of refinement points per element.
REFINEMENT_POINT_COUNT = 3


class LineSourcePotentials(ScaledElements):
    """The elements Qₙ(ξ) Pₙ(η), in prolate spheroidal coordinates whose foci are the ends of a segment.

    This is the potential of the density Pₙ on the segment. The parameters are (start, end, n), and x is
    mapped isotropically into the unit ball.
    """

    @staticmethod
    def parameter_count(dimension: int) -> int:
        return 7

    def build_parameters(self, ends: np.ndarray, degrees: np.ndarray) -> np.ndarray:
        """Return parameters, from segment ends of shape (segments, 2, 3) in the user's coordinates."""
        return np.column_stack([((ends - self.center) / self.radius).reshape(-1, 6), degrees])

    def element(self, theta: Array, x: Array) -> Array:
        return self._evaluate(theta[None], x[:, None]).reshape(())

    def contract(
        self, parameters: Array, points: Array, weights: Array, order: int, laplacians: int = 0
    ) -> Array:
        if laplacians:
            return jnp.zeros((len(parameters), points.shape[1]))
        if 2 <= order <= spheroidal.MAX_ORDER:
            y, theta = self._map_to_unit_ball(points)[:, None], parameters.T[:, :, None]
            offsets = [[y[i] - theta[end + i] for i in range(3)] for end in (0, 3)]
            length = jnp.linalg.norm(theta[:3] - theta[3:6], axis=0)
            partials = spheroidal.compute_spheroidal_partials(offsets, length, theta[6], MAX_DEGREE, order)
            weights = jnp.broadcast_to(weights, (len(partials), points.shape[1])) / self.radius**order
            return functools.reduce(jnp.add, map(jnp.multiply, partials, weights[:, None]))
        if order == 1:
            return jax.jvp(functools.partial(self._evaluate, parameters), (points,), (weights,))[1]
        return (
            super().contract(parameters, points, weights, order)
            if order
            else self._evaluate(parameters, points) * weights
        )

    def combine(self, parameters: Array, coefficients: Array, points: Array, order: int) -> Array:
        if order > 1:
            return super().combine(parameters, coefficients, points, order)
        values, pullback = jax.vjp(lambda x: coefficients @ self._evaluate(parameters, x), points)
        return jnp.vstack([values, *(pullback(jnp.ones_like(values)) if order else ())])

    def _evaluate(self, parameters: Array, points: Array) -> Array:
        y = self._map_to_unit_ball(points)[:, None]
        theta = parameters.T[:, :, None]
        # The sum is unrolled, because a reduction over a short axis prevents vectorization in XLA.
        distance = lambda point, end: jnp.sqrt(sum((point[i] - theta[end + i]) ** 2 for i in range(3)))
        start_distance = distance(y, 0)
        end_distance = distance(y, 3)
        length = distance(theta, 3)
        xi = (start_distance + end_distance) / length
        eta = (start_distance - end_distance) / length
        q = jnp.log((xi + 1) / (xi - 1)) / 2
        degrees = zip(
            _evaluate_legendre(xi, q, xi * q - 1), _evaluate_legendre(eta, 1 + 0 * eta, eta), strict=True
        )
        for n, (second_kind, first_kind) in enumerate(degrees):
            q = jnp.where(theta[6] == n, second_kind * first_kind, q)
        return q

    def get_singular_points(self, parameters: np.ndarray, subdomain_index: int) -> np.ndarray:
        fractions = np.random.default_rng(0).random((REFINEMENT_POINT_COUNT, len(parameters), 1))
        points = self.center + self.radius * (
            fractions * parameters[:, :3] + (1 - fractions) * parameters[:, 3:6]
        )
        return np.pad(points.reshape(-1, 3), [(0, 0), (0, 1)], constant_values=1e-2 * float(self.radius))


def _evaluate_legendre(z: Array, zeroth: Array, first: Array) -> list[Array]:
    """Return Legendre functions of either kind up to `MAX_DEGREE`, by Bonnet's recurrence."""
    functions = [zeroth, first]
    for n in range(1, MAX_DEGREE):
        functions.append(((2 * n + 1) * z * functions[-1] - n * functions[-2]) / (n + 1))
    return functions
