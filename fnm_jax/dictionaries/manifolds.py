"""Parameter manifolds: random sampling, projection and tangent spaces."""

import abc
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from fnm_jax.runtime.arrays import Array, xp

MAX_BIAS = 2.0
# The fraction of sampled hyperplanes that may lie outside the domain, where ReLU^k is a polynomial.
EXTERIOR_HYPERPLANE_FRACTION = 0.125
# The minimum knot spacing, in quadrature point spacings.
POINTS_BETWEEN_KNOTS = 4
# Lower bound on the point count in that spacing. With fewer points the knots would not fit in the domain.
MIN_SPACING_POINT_COUNT = 2048
# The number of elements that `expand_group` returns.
GROUP_SIZE = 16
# A group of ridges has the frequencies k ω / HARMONIC_DIVISOR for k = 1, 2, ...
HARMONIC_DIVISOR = 6
# Up to this dimension, random feature frequencies are uniform in a ball.
MAX_BALL_DIMENSIONS = 3


class Manifold(eqx.Module):
    """A set of element parameters.

    In the methods, `parameters` has shape (neurons, q), and `points` has shape (neurons, d). `width` is
    the current number of neurons: a wider network resolves finer scales.
    """

    # Whether it has elements of every scale, including a constant, as `sample_features` and `expand_group`
    # need.
    is_multiscale: ClassVar[bool] = False

    @abc.abstractmethod
    def sample_parameters(self, rng: np.random.Generator, points: np.ndarray, width: int) -> np.ndarray:
        """Return random parameters, one row for each of `points`, which are uniform in the domain."""

    def sample_globally(self, rng: np.random.Generator, points: np.ndarray) -> np.ndarray:
        """Return random parameters that cover the whole of a compact manifold, one row for each of
        `points`.
        """
        return self.sample_parameters(rng, points, 1)

    def sample_features(self, rng: np.random.Generator, points: np.ndarray, bandwidth: float) -> np.ndarray:
        """Return random features of the given `bandwidth`. On a multiscale manifold the first is constant."""
        return self.sample_parameters(rng, points, len(points))

    def sample_at_bandwidths(
        self, rng: np.random.Generator, points: np.ndarray, bandwidths: np.ndarray
    ) -> np.ndarray:
        """Return one element of a multiscale family near each of `points`, with these `bandwidths`."""
        raise NotImplementedError

    def measure_bandwidths(self, parameters: np.ndarray) -> np.ndarray:
        """Return the bandwidth of each element of a multiscale family."""
        raise NotImplementedError

    def expand_group(self, theta: Array) -> Array:
        """Return `GROUP_SIZE` elements, including `theta`, that span the smooth functions with its
        symmetry.
        """
        raise NotImplementedError

    @abc.abstractmethod
    def project(self, parameters: Array) -> Array:
        """Return the nearest points of the manifold."""

    @abc.abstractmethod
    def get_step_scales(self, width: int) -> np.ndarray:
        """Return, for each parameter, a step size that changes an element significantly."""

    def is_resolved(self, parameters: Array, others: Array, point_count: int) -> Array:
        """Return whether a rule of `point_count` points separates each neuron from the parallel ones in
        `others`.
        """
        return jnp.ones(len(parameters), bool)

    def separate_knots(self, parameters: np.ndarray, point_count: int) -> np.ndarray:
        """Move parallel neurons apart until a rule of `point_count` points separates them."""
        return parameters

    def tangent(self, parameters: Array, vectors: Array) -> Array:
        """Project `vectors` onto the tangent spaces at `parameters`."""
        return vectors

    def get_tangent_bases(self, parameters: Array) -> Array:
        """Return a basis of each tangent space, of shape (tangent dimension, neurons, q)."""
        count, q = parameters.shape
        return jnp.broadcast_to(jnp.eye(q)[:, None], (q, count, q))


class SphereAndBias(Manifold):
    """S^(d−1) × [−2, 2], or {±eᵢ} × [−2, 2], for a domain that `center` and `scale` map to the unit ball."""

    center: np.ndarray
    scale: np.ndarray
    axes_only: bool = eqx.field(static=True)

    def sample_parameters(self, rng: np.random.Generator, points: np.ndarray, width: int) -> np.ndarray:
        count, d = points.shape
        omega = _sample_directions(rng, count, d)
        if self.axes_only:
            omega = np.eye(d)[rng.integers(d, size=count)] * rng.choice([-1.0, 1.0], (count, 1))
        intersecting_bias = -(omega * (points - self.center) / self.scale).sum(axis=1)
        bias = np.where(
            rng.random(count) < EXTERIOR_HYPERPLANE_FRACTION,
            rng.uniform(0, MAX_BIAS, count),
            intersecting_bias,
        )
        return np.column_stack([omega, bias])

    def project(self, parameters: Array) -> Array:
        import optax  # slow to load, and collocation seldom needs it

        omega = jax.vmap(optax.projections.projection_l2_sphere)(parameters[:, :-1])
        if self.axes_only:
            omega = jnp.sign(omega) * jax.nn.one_hot(jnp.abs(omega).argmax(axis=1), omega.shape[1])
        return jnp.column_stack([omega, jnp.clip(parameters[:, -1], -MAX_BIAS, MAX_BIAS)])

    def _get_min_knot_spacing(self, point_count: int) -> float:
        """Return the minimum knot spacing. Closer knots can form a jump that has zero sampled energy."""
        return (
            POINTS_BETWEEN_KNOTS * 2 / np.sqrt(len(self.center)) / max(point_count, MIN_SPACING_POINT_COUNT)
        )

    def _is_near_endpoint(self, parameters: Array, point_count: int) -> Array:
        """Return whether a 1D knot is so close to an endpoint that it decouples the boundary value from
        the interior.
        """
        depth = 1 - xp.abs(parameters[:, -1])
        return (len(self.center) == 1) & (depth > 0) & (depth < self._get_min_knot_spacing(point_count))

    def is_resolved(self, parameters: Array, others: Array, point_count: int) -> Array:
        cosines = parameters[:, :-1] @ others[:, :-1].T
        is_close = jnp.abs(parameters[:, -1:] - cosines * others[None, :, -1]) < self._get_min_knot_spacing(
            point_count
        )
        return ~jnp.any(is_close & (jnp.abs(cosines) == 1), axis=1) & ~self._is_near_endpoint(
            parameters, point_count
        )

    def separate_knots(self, parameters: np.ndarray, point_count: int) -> np.ndarray:
        d = len(self.center)
        separated = parameters.copy()
        min_spacing = self._get_min_knot_spacing(point_count)
        for signs in parameters[:, :-1].T if self.axes_only or d == 1 else ():
            knots = -signs * parameters[:, -1]
            (indices,) = np.nonzero(signs * (np.abs(knots) < 1))
            indices, offsets = indices[knots[indices].argsort()], min_spacing * np.arange(len(indices))
            separated[indices, -1] = -signs[indices] * (
                np.maximum.accumulate(knots[indices] - offsets) + offsets
            )
        separated[:, -1] = np.where(
            self._is_near_endpoint(separated, point_count), np.sign(separated[:, -1]), separated[:, -1]
        )
        return separated

    def tangent(self, parameters: Array, vectors: Array) -> Array:
        omega = parameters[:, :-1]
        omega_components = vectors[:, :-1]
        return (
            jnp.asarray(vectors)
            .at[:, :-1]
            .add(-omega * (omega * omega_components).sum(axis=1, keepdims=True))
        )

    def get_tangent_bases(self, parameters: Array) -> Array:
        axes = super().get_tangent_bases(parameters)
        if self.axes_only:
            return axes[-1:]
        # The reflection that takes the first axis to ±ω takes the others to its tangents.
        omega = jnp.asarray(parameters).at[:, -1].set(0)
        householder_vectors = omega + jnp.where(omega[:, :1] < 0, -1, 1) * axes[0]
        householder_vectors /= jnp.linalg.norm(householder_vectors, axis=1, keepdims=True)
        return axes[1:] - 2 * householder_vectors.T[1:, :, None] * householder_vectors[None]

    def get_step_scales(self, width: int) -> np.ndarray:
        d = len(self.center)
        if self.axes_only or d == 1:
            return np.append(np.zeros(d), min(1, d / width) / np.sqrt(d))
        return np.append(np.ones(d), 1 / np.sqrt(d)) * width ** (-1 / d)


class FreeRidge(Manifold):
    """(ω, b) in the box [−bound, bound]^(d+1), for activations whose scale matters."""

    center: np.ndarray
    scale: np.ndarray
    standard_deviation: np.ndarray  # the domain's standard deviation along each axis, after the map
    bound: np.ndarray
    is_multiscale: ClassVar[bool] = True

    def sample_parameters(self, rng: np.random.Generator, points: np.ndarray, width: int) -> np.ndarray:
        return self._sample_log_uniform(rng, points, 0.15, max(2, 1.5 * width ** (1 / points.shape[1])))

    def sample_globally(self, rng: np.random.Generator, points: np.ndarray) -> np.ndarray:
        max_bandwidth = float(self.bound * np.linalg.norm(self.standard_deviation))
        return self._sample_log_uniform(rng, points, min(0.15, max_bandwidth / 10), max_bandwidth)

    def sample_features(self, rng: np.random.Generator, points: np.ndarray, bandwidth: float) -> np.ndarray:
        # In high dimensions, uniform sampling in a ball would omit the low frequencies.
        fractions = rng.random((len(points), 1)) ** (1 / min(points.shape[1], MAX_BALL_DIMENSIONS))
        parameters = self._sample_ridges(rng, points, bandwidth * fractions)
        parameters[0] = np.append(np.zeros(points.shape[1]), np.minimum(1, self.bound))
        return parameters

    def sample_at_bandwidths(
        self, rng: np.random.Generator, points: np.ndarray, bandwidths: np.ndarray
    ) -> np.ndarray:
        return self._sample_ridges(rng, points, bandwidths[:, None])

    def measure_bandwidths(self, parameters: np.ndarray) -> np.ndarray:
        return np.linalg.norm(parameters[:, :-1] * self.standard_deviation, axis=1)

    def expand_group(self, theta: Array) -> Array:
        multiples = np.repeat(np.arange(1, GROUP_SIZE // 2 + 1) / HARMONIC_DIVISOR, 2)
        shifts = np.outer(np.arange(GROUP_SIZE) % 2, np.eye(len(theta))[-1]) * np.pi / 2
        return self.project(multiples[:, None] * theta[None] + shifts)

    def _sample_log_uniform(
        self, rng: np.random.Generator, points: np.ndarray, min_bandwidth: float, max_bandwidth: float
    ) -> np.ndarray:
        return self._sample_ridges(
            rng, points, np.exp(rng.uniform(np.log(min_bandwidth), np.log(max_bandwidth), (len(points), 1)))
        )

    def _sample_ridges(
        self, rng: np.random.Generator, points: np.ndarray, bandwidth: np.ndarray
    ) -> np.ndarray:
        """Return ridges centered near `points`, whose phase varies over the domain by about `bandwidth`."""
        count, d = points.shape
        omega = np.clip(
            bandwidth * _sample_directions(rng, count, d) / self.standard_deviation, -self.bound, self.bound
        )
        bias = rng.uniform(-1.5, 1.5, count) - (omega * (points - self.center) / self.scale).sum(axis=1)
        return np.column_stack([omega, np.clip(bias, -self.bound, self.bound)])

    def project(self, parameters: Array) -> Array:
        return jnp.clip(parameters, -self.bound, self.bound)

    def get_step_scales(self, width: int) -> np.ndarray:
        return np.append(0.3 / np.asarray(self.standard_deviation), 0.5)


class ParameterBox(Manifold):
    """A box of parameters."""

    lower: np.ndarray
    upper: np.ndarray

    def sample_parameters(self, rng: np.random.Generator, points: np.ndarray, width: int) -> np.ndarray:
        return rng.uniform(self.lower, self.upper, (len(points), len(self.lower)))

    def project(self, parameters: Array) -> Array:
        return jnp.clip(parameters, self.lower[None], self.upper[None])

    def get_step_scales(self, width: int) -> np.ndarray:
        return (self.upper - self.lower) * width ** (-1 / len(self.lower)) / 4


def build_fixed_manifold(size: int) -> ParameterBox:
    """Return a one-point manifold for elements with `size` parameters that are never sampled or optimized."""
    placeholder = 3 + np.arange(size) / size  # distinct values outside the unit ball
    return ParameterBox(placeholder, placeholder)


def _sample_directions(rng: np.random.Generator, count: int, dimension: int) -> np.ndarray:
    normal = rng.standard_normal((count, dimension))
    return normal / np.linalg.norm(normal, axis=1, keepdims=True)
