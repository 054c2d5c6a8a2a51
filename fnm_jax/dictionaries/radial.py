"""Gaussian radial basis functions."""

import abc
import functools
from collections.abc import Callable
from typing import ClassVar

import jax.numpy as jnp
import numpy as np

from fnm_jax.dictionaries.dictionary import AbstractDictionary
from fnm_jax.dictionaries.elements import Elements
from fnm_jax.dictionaries.manifolds import GROUP_SIZE, Manifold
from fnm_jax.dictionaries.profiles import compute_profile_derivatives, compute_radial_partials
from fnm_jax.dictionaries.ridges import DEFAULT_BOUND
from fnm_jax.dictionaries.scaled import ScaledElements
from fnm_jax.domains.domain import Domain
from fnm_jax.runtime.arrays import Array

# Bound on each coordinate of a center, in the coordinates of the unit ball.
MAX_CENTER_COORDINATE = 3.0
# The parameter s at which a Gaussian is constant to rounding error.
MIN_LOG_BANDWIDTH = -20.0
# Gaussians whose widths have this ratio approximate any power of the distance to about 1e-7.
GROUP_WIDTH_RATIO = 1.35


class Radial(AbstractDictionary):
    """exp(−e²ˢ|y − c|²) with parameters (c, s), where y is x moved and scaled evenly into the unit ball."""

    analytic = True
    local = True

    def __repr__(self) -> str:
        return "Radial()"

    def build_elements(self, domain: Domain, derivatives: int, *, bounded: bool) -> Elements:
        radius = np.asarray(np.sqrt(np.mean(domain.scale**2)))
        max_log_bandwidth = np.log(np.asarray(DEFAULT_BOUND if bounded else 1e6))
        return GaussianElements(
            _GaussianManifold(domain.center, radius, np.asarray(max_log_bandwidth)), domain.center, radius
        )


class RadialElements(ScaledElements):
    """Elements that depend only on the distance from a center."""

    @abc.abstractmethod
    def _compute_mapped_partials(
        self, parameters: Array, mapped: Array, order: int, laplacians: int
    ) -> list[Array]:
        """Return the partials with respect to y, each of shape (neurons, points)."""

    def element(self, theta: Array, x: Array) -> Array:
        return self._compute_mapped_partials(theta[None], self._map_to_unit_ball(x[:, None]), 0, 0)[
            0
        ].reshape(())

    def partials(self, parameters: Array, points: Array, order: int, laplacians: int = 0) -> Array:
        mapped_partials = self._compute_mapped_partials(
            parameters, self._map_to_unit_ball(points), order, laplacians
        )
        return jnp.stack(mapped_partials, axis=1) / self.radius ** (order + 2 * laplacians)

    def contract(
        self, parameters: Array, points: Array, weights: Array, order: int, laplacians: int = 0
    ) -> Array:
        mapped_partials = self._compute_mapped_partials(
            parameters, self._map_to_unit_ball(points), order, laplacians
        )
        scale = self.radius ** (order + 2 * laplacians)
        weights = jnp.broadcast_to(weights, (len(mapped_partials), points.shape[1])) / scale
        return functools.reduce(
            jnp.add, (part * row[None] for part, row in zip(mapped_partials, weights, strict=True))
        )


class GaussianElements(RadialElements):
    """Gaussians whose values and gradients are matrix products, with a cost linear in the dimension."""

    @staticmethod
    def parameter_count(dimension: int) -> int:
        return dimension + 1

    def _compute_mapped_partials(
        self, parameters: Array, mapped: Array, order: int, laplacians: int
    ) -> list[Array]:
        if not order:
            return [self._differentiate_profile(parameters, mapped, 0, laplacians)]
        offsets = [row[None] - parameters[:, axis, None] for axis, row in enumerate(mapped)]
        return compute_radial_partials(_build_gaussian_profile(parameters), offsets, order, laplacians)

    def partials(self, parameters: Array, points: Array, order: int, laplacians: int = 0) -> Array:
        if order != 1:
            return super().partials(parameters, points, order, laplacians)
        mapped = self._map_to_unit_ball(points)
        radial_factor = (
            self._differentiate_profile(parameters, mapped, 1, laplacians)
            * 2
            / self.radius ** (1 + 2 * laplacians)
        )
        return radial_factor[:, None] * (mapped[None] - parameters[:, :-1, None])

    def contract(
        self, parameters: Array, points: Array, weights: Array, order: int, laplacians: int = 0
    ) -> Array:
        if order != 1:
            return super().contract(parameters, points, weights, order, laplacians)
        mapped = self._map_to_unit_ball(points)
        radial_factor = (
            self._differentiate_profile(parameters, mapped, 1, laplacians)
            * 2
            / self.radius ** (1 + 2 * laplacians)
        )
        return radial_factor * ((mapped * weights).sum(axis=0, keepdims=True) - parameters[:, :-1] @ weights)

    def _differentiate_profile(self, parameters: Array, mapped: Array, order: int, laplacians: int) -> Array:
        centers = parameters[:, :-1]
        squared = (
            (centers**2).sum(1, keepdims=True) - 2 * centers @ mapped + (mapped**2).sum(0, keepdims=True)
        )
        return compute_profile_derivatives(
            _build_gaussian_profile(parameters), squared, len(mapped), laplacians, order
        )[-1]


def _build_gaussian_profile(parameters: Array) -> Callable[[Array], Array]:
    rate = jnp.exp(2 * parameters[:, -1:])
    return lambda t: jnp.exp(-rate * t)


class _GaussianManifold(Manifold):
    center: np.ndarray
    radius: np.ndarray
    max_log_bandwidth: np.ndarray
    is_multiscale: ClassVar[bool] = True

    def sample_parameters(self, rng: np.random.Generator, points: np.ndarray, width: int) -> np.ndarray:
        count, d = points.shape
        # In high dimensions every point is near the boundary, so some centers are moved toward the middle.
        fractions = np.minimum(1, rng.uniform(0, 2, (count, 1)))
        log_bandwidths = rng.uniform(
            -0.5, min(self.max_log_bandwidth, np.log(2 * np.sqrt(d) * width ** (1 / d))), count
        )
        return np.column_stack([fractions * (points - self.center) / self.radius, log_bandwidths])

    def sample_globally(self, rng: np.random.Generator, points: np.ndarray) -> np.ndarray:
        return self.sample_parameters(rng, points, 10 ** min(points.shape[1], 6))

    def sample_features(self, rng: np.random.Generator, points: np.ndarray, bandwidth: float) -> np.ndarray:
        bandwidths = bandwidth * np.exp(rng.uniform(-0.3, 0.3, len(points)))
        parameters = self.sample_at_bandwidths(rng, points, bandwidths)
        parameters[0, -1] = MIN_LOG_BANDWIDTH
        return parameters

    def sample_at_bandwidths(
        self, rng: np.random.Generator, points: np.ndarray, bandwidths: np.ndarray
    ) -> np.ndarray:
        return np.column_stack([1.3 * (points - self.center) / self.radius, np.log(bandwidths / 3)])

    def measure_bandwidths(self, parameters: np.ndarray) -> np.ndarray:
        return 3 * np.exp(parameters[:, -1])

    def expand_group(self, theta: Array) -> Array:
        steps = (np.arange(GROUP_SIZE) - GROUP_SIZE // 2) * np.log(GROUP_WIDTH_RATIO)
        return self.project(theta[None] + np.outer(steps, np.eye(len(theta))[-1]))

    def project(self, parameters: Array) -> Array:
        centers = parameters[:, :-1]
        log_bandwidths = parameters[:, -1]
        return jnp.column_stack(
            [
                jnp.clip(centers, -MAX_CENTER_COORDINATE, MAX_CENTER_COORDINATE),
                jnp.clip(log_bandwidths, MIN_LOG_BANDWIDTH, self.max_log_bandwidth),
            ]
        )

    def get_step_scales(self, width: int) -> np.ndarray:
        d = len(self.center)
        return np.append(np.full(d, 0.5 * width ** (-1 / d)), 0.3)
