"""Distributions that the candidates of a greedy step are drawn from."""

import abc
import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from fnm_jax.dictionaries.components import get_mode_count
from fnm_jax.dictionaries.elements import Elements
from fnm_jax.dictionaries.manifolds import FreeRidge
from fnm_jax.dictionaries.radial import GaussianElements
from fnm_jax.dictionaries.ridges import Fourier
from fnm_jax.dictionaries.subdomain import SubdomainElements
from fnm_jax.strong_form.analysis import StrongFormAnalysis
from fnm_jax.strong_form.sampling import ErrorIndicator


class Proposal(abc.ABC):
    """Candidates of one family.

    Attributes:
        elements: the family.
        min_support: the least number of equations that a candidate must be spread over.
    """

    elements: Elements
    min_support: float = 0.0

    @abc.abstractmethod
    def draw(
        self, rng: np.random.Generator, count: int, indicator: ErrorIndicator, existing: np.ndarray
    ) -> np.ndarray:
        """Draw candidates where the residual is large.

        Args:
            rng: the solve's generator.
            count: the largest number of candidates.
            indicator: the residual of the last iterate.
            existing: the parameters of the family's neurons, of shape (neurons, parameters).

        Returns:
            The parameters of the candidates, one row for each.
        """


def draw_equations(
    rng: np.random.Generator, squares: np.ndarray, count: int, power: float = 0.5
) -> np.ndarray:
    """Return `count` indices, drawn with a probability proportional to `squares` to this `power`."""
    weights = squares**power if squares.any() else np.ones(len(squares))
    return rng.choice(len(weights), count, p=weights / weights.sum())


def attach_labels(elements: Elements, parameters: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return `parameters` with a column for the subdomain `labels`, if `elements` are restricted to those.

    Successive neurons of vector-valued elements cycle through the modes.
    """
    if not isinstance(elements, SubdomainElements):
        return parameters
    mode_count = get_mode_count(elements)
    return np.column_stack([parameters, mode_count * labels + np.arange(len(labels)) % mode_count])


def detach_labels(elements: Elements, parameters: np.ndarray) -> tuple[Elements, np.ndarray, np.ndarray]:
    """Return the unrestricted family, its parameters, and each neuron's subdomain."""
    if isinstance(elements, SubdomainElements):
        return (
            elements.base_elements,
            parameters[:, :-1],
            parameters[:, -1].astype(int) // get_mode_count(elements),
        )
    return elements, parameters, np.zeros(len(parameters), int)


@dataclasses.dataclass
class RandomFeatureProposal(Proposal):
    """Neurons that extend over a whole subdomain, with about the bandwidth of those selected last.

    A bandwidth is the standard deviation of a ridge's phase over its subdomain.

    Attributes:
        point_clouds: for each subdomain, points that are uniform in it, of shape (count, d).
        follows_principal_axes: whether frequencies are scaled by the covariance of those points. That suits
            cosines alone, whose bias is only a phase.
        memory: the number of recent neurons of a subdomain that set its bandwidth.
        bandwidth_deviation: the standard deviation of the logarithm of a candidate's bandwidth.
        exploration_fraction: the fraction of candidates that are drawn from all resolvable bandwidths.
        min_bandwidth_ratio: the ratio of the smallest of those bandwidths to the largest.
        max_bandwidth_factor: n neurons resolve bandwidths up to this factor times n^(1/d).
        exploration_exponent: candidates without a parent reach only that bound to this power.
        wavenumbers: a sample of the local wavenumber √(−reaction / diffusion) of an indefinite operator.
        wave_fraction: the fraction of the candidates that are cosines of those wavenumbers, which solve the
            homogeneous equation and so escape a selection by the interior residual.
        wavenumber_deviation: the standard deviation of the logarithm of such a candidate's wavenumber.
        waves_per_phase: in 2D, resolving the waves takes so many neurons per radian across half the domain.
    """

    elements: Elements
    point_clouds: Sequence[np.ndarray]
    follows_principal_axes: bool = False
    memory: int = 64
    bandwidth_deviation: float = 0.35
    exploration_fraction: float = 0.15
    min_bandwidth_ratio: float = 0.05
    max_bandwidth_factor: float = 0.7
    exploration_exponent: float = 1.0
    wavenumbers: np.ndarray | None = None
    wave_fraction: float = 0.4
    wavenumber_deviation: float = 0.05
    waves_per_phase: float = 12.0

    def __post_init__(self) -> None:
        family = (
            self.elements.base_elements if isinstance(self.elements, SubdomainElements) else self.elements
        )
        self._manifold = manifold = family.manifold
        self._mode_count = get_mode_count(self.elements)
        size = len(manifold.get_step_scales(1))
        self._transforms = np.tile(np.eye(size), (len(self.point_clouds), 1, 1))
        for transform, cloud in zip(self._transforms, self.point_clouds, strict=True):
            if self.follows_principal_axes and isinstance(manifold, FreeRidge):
                covariance = np.atleast_2d(np.cov((cloud / manifold.scale).T))
                whitening = np.linalg.inv(np.linalg.cholesky(covariance))
                transform[:-1, :-1] = manifold.standard_deviation[:, None] * whitening

    def build_constants(self, rng: np.random.Generator) -> np.ndarray:
        """Return one constant neuron for each subdomain and mode, or none if the family has no constant."""
        constant = self._manifold.sample_features(rng, self.point_clouds[0][:1], 1.0)
        labels = np.arange(len(self.point_clouds) * self._manifold.is_multiscale)
        labels = np.repeat(labels, self._mode_count)
        return attach_labels(self.elements, np.repeat(constant, len(labels), axis=0), labels)

    def count_resolving_neurons(self) -> float:
        """Return about how many plane waves span the solutions of the homogeneous equation, or 0."""
        if self.wavenumbers is None:
            return 0.0
        points = np.vstack(self.point_clouds)
        phase = self.wavenumbers.max() * np.linalg.norm(np.ptp(points, axis=0)) / 2
        wave_count = (
            self.waves_per_phase * phase ** (points.shape[1] - 1) / math.factorial(points.shape[1] - 1)
        )
        return self._mode_count * wave_count

    def sample_features(
        self, rng: np.random.Generator, counts: Sequence[int] | np.ndarray, bandwidth_factor: float
    ) -> np.ndarray:
        """Return so many neurons in each subdomain, up to a bandwidth of this factor times count^(1/d).

        The first are constant, one for each subdomain and mode. All modes share the other parameters.
        """
        parts, mode_count = [], self._mode_count
        for label, (cloud, count) in enumerate(zip(self.point_clouds, counts, strict=True)):
            distinct_count = max(1, count // mode_count)
            bandwidth = bandwidth_factor * distinct_count ** (1 / cloud.shape[1])
            features = self._manifold.sample_features(rng, rng.choice(cloud, distinct_count), bandwidth)
            features = np.repeat(features @ self._transforms[label], mode_count, axis=0)
            parts.append(attach_labels(self.elements, features, np.full(len(features), label)))
        return np.vstack([*(part[:mode_count] for part in parts), *(part[mode_count:] for part in parts)])

    def draw(
        self, rng: np.random.Generator, count: int, indicator: ErrorIndicator, existing: np.ndarray
    ) -> np.ndarray:
        _, existing, existing_labels = detach_labels(self.elements, existing)
        subdomain_count = len(self.point_clouds)
        squares = np.bincount(indicator.labels, indicator.squares, subdomain_count)
        labels = draw_equations(rng, squares, count, power=0.25)
        parts = []
        for label in np.unique(labels):
            transform, neurons = self._transforms[label], existing[existing_labels == label]
            points = rng.choice(self.point_clouds[label], np.sum(labels == label))
            drawn = self._draw_near(rng, points, neurons @ np.linalg.inv(transform)) @ transform
            if self.wavenumbers is not None:
                self._replace_with_waves(rng, drawn[: int(self.wave_fraction * len(drawn))], self.wavenumbers)
            parts.append(attach_labels(self.elements, drawn, np.full(len(drawn), label)))
        return np.vstack(parts)

    def _replace_with_waves(
        self, rng: np.random.Generator, cosines: np.ndarray, wavenumbers: np.ndarray
    ) -> None:
        assert isinstance(self._manifold, FreeRidge)
        directions = rng.standard_normal(cosines[:, :-1].shape)
        directions /= np.linalg.norm(directions, axis=1, keepdims=True)
        magnitudes = rng.lognormal(np.log(rng.choice(wavenumbers, len(cosines))), self.wavenumber_deviation)
        cosines[:, :-1] = magnitudes[:, None] * directions * self._manifold.scale
        cosines[:, -1] = rng.uniform(0, np.pi, len(cosines))

    def _draw_near(self, rng: np.random.Generator, points: np.ndarray, neurons: np.ndarray) -> np.ndarray:
        count, dimension = points.shape
        manifold = self._manifold
        if not manifold.is_multiscale:
            return manifold.sample_parameters(rng, points, len(neurons) + self.memory)
        count_per_mode = len(neurons) / self._mode_count + self.memory
        max_bandwidth = self.max_bandwidth_factor * count_per_mode ** (1 / dimension)
        bandwidths = min(max_bandwidth, max_bandwidth**self.exploration_exponent) * np.exp(
            rng.uniform(np.log(self.min_bandwidth_ratio), 0, count)
        )
        recent = neurons[self._mode_count :][-self.memory :]
        if len(recent):
            parents = rng.choice(recent, count)
            mutations = rng.lognormal(0.0, self.bandwidth_deviation, count)
            inherited = manifold.measure_bandwidths(parents) * mutations
            is_exploring = rng.random(count) < self.exploration_fraction
            bandwidths = np.where(is_exploring, bandwidths, np.minimum(inherited, max_bandwidth))
        return manifold.sample_at_bandwidths(rng, points, bandwidths)


def build_cosine_proposal(
    strong_form: StrongFormAnalysis, point_clouds: Sequence[np.ndarray], *, follows_principal_axes: bool
) -> RandomFeatureProposal:
    """Return the proposal of cosines, restricted to the subdomains and components of the problem."""
    cosines = Fourier().build_elements(strong_form.problem.domain, 0, bounded=False)
    elements = strong_form.partition.restrict_elements(cosines) if strong_form.partition else cosines
    wavenumbers = strong_form.structure.wavenumbers if strong_form.structure else None
    return RandomFeatureProposal(elements, point_clouds, follows_principal_axes, wavenumbers=wavenumbers)


@dataclasses.dataclass
class GaussianProposal(Proposal):
    """Gaussians where the residual is, at every width that the points there resolve.

    Attributes:
        min_neighbor_count: the narrowest candidate is as wide as a ball of this many validation points.
    """

    elements: Elements
    min_support: float = 10.0
    min_neighbor_count: int = 16

    def draw(
        self, rng: np.random.Generator, count: int, indicator: ErrorIndicator, existing: np.ndarray
    ) -> np.ndarray:
        assert isinstance(self.elements, GaussianElements)
        points = (indicator.points - self.elements.center) / self.elements.radius
        centers = points[draw_equations(rng, indicator.squares, count)]
        interior = points[indicator.is_interior]
        squares = (centers**2).sum(axis=1)[:, None] - 2 * centers @ interior.T + (interior**2).sum(axis=1)
        min_widths = np.sqrt(
            np.partition(squares, self.min_neighbor_count, axis=1)[:, self.min_neighbor_count]
        )
        log_widths = rng.uniform(np.log(np.clip(min_widths, 1e-6, 1)), np.log(2))
        return np.column_stack([centers, -log_widths])
