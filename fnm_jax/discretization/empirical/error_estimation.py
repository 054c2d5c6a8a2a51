"""Error estimates for a sequence of iterates, from their values on all samples."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fnm_jax.discretization.empirical.assembly import evaluate_points
from fnm_jax.discretization.empirical.enrichment import NetworkFit
from fnm_jax.discretization.empirical.ridge_network import RidgeNetwork
from fnm_jax.discretization.empirical.sample_data import SampleData, compute_standard_error, compute_variance
from fnm_jax.discretization.empirical.sampling_error import SamplingError, SamplingErrorEstimator
from fnm_jax.discretization.empirical.tiles import SampleSplit


class MeasuredIterate(NamedTuple):
    """A network u and its measurements on all samples.

    Attributes:
        network: u, with mean zero in a pure Neumann problem.
        energy: its empirical energy.
        embedding: a linear function of u whose Euclidean norm is ‖u‖, of shape (2, points).
        norm: ‖u‖.
        centered_norm: ‖u − mean u‖. For a fit, the standard deviation of the target.
        sampling_error: its noise and bias.
    """

    network: RidgeNetwork
    energy: float
    embedding: np.ndarray
    norm: float
    centered_norm: float
    sampling_error: SamplingError

    def replace_noise(self, noise: float) -> "MeasuredIterate":
        """Return a copy with another estimate of the noise."""
        return self._replace(sampling_error=self.sampling_error._replace(noise=noise))


@dataclasses.dataclass
class EmpiricalErrorEstimator:
    """Estimates the error of a fit by holdout validation, and that of an equation hierarchically.

    Attributes:
        data: the problem at the samples.
        split: the training and holdout samples.
        norm: "L2" or "energy".
        sampling_estimator: estimates the noise and the bias for an equation.
        explained_variance_fraction: the noise is itself an estimate, so only this fraction of its variance
            is subtracted from the squared distance between two iterates.
    """

    data: SampleData
    split: SampleSplit
    norm: str
    sampling_estimator: SamplingErrorEstimator = SamplingErrorEstimator()
    explained_variance_fraction: float = 0.5

    def __post_init__(self) -> None:
        data = self.data
        is_energy_norm = self.norm == "energy"
        mass = data.mass if is_energy_norm else np.ones(len(data.mass))
        self._norm_split = self.split.replace_data(mass=mass, diffusion=is_energy_norm * data.diffusion)
        self._measures = [data.samples.weights[np.unique(subset.indices)].sum() for subset in self.split]
        weights = [
            measure * subset.weights for measure, subset in zip(self._measures, self.split, strict=True)
        ]
        self._weights = np.concatenate(weights, axis=None)
        self._mass = np.concatenate([mass[subset.indices] for subset in self.split], axis=None)

    def measure_network(self, network: RidgeNetwork) -> MeasuredIterate:
        """Measure `network`. For an equation its `sampling_error` is zero; `measure_fit` estimates that."""
        data = self.data
        evaluations = [evaluate_points(network, subset) for subset in self._norm_split]
        values, probed_gradients = np.hstack([(item.values, item.probed_gradients) for item in evaluations])
        if data.is_pure_neumann:
            network = network.add_constant(-self._weights @ values)
            values = values - self._weights @ values

        def embed_values(values: np.ndarray) -> np.ndarray:
            return np.sqrt(self._weights) * [np.sqrt(self._mass) * values, probed_gradients]

        embedding = embed_values(values)
        training_energies = evaluate_points(network, self.split.training).energies
        holdout_energies = evaluate_points(network, self.split.holdout).energies
        energy = np.dot(self._measures, [training_energies.sum(), holdout_energies.sum()])
        if data.is_fit:
            # The training error counts as bias, and the generalization gap as noise.
            holdout_indices = self.split.holdout.indices.ravel()
            standard_error = compute_standard_error(data.samples, holdout_energies, holdout_indices)
            squared_error = 2 * (holdout_energies.sum() + standard_error)
            squared_bias = min(2 * training_energies.sum(), squared_error)
            centered_norm = compute_variance(data.target, data.samples.weights) ** 0.5
            sampling_error = SamplingError((squared_error - squared_bias) ** 0.5, squared_bias**0.5)
        else:
            centered_norm = float(np.linalg.norm(embed_values(values - self._weights @ values)))
            sampling_error = SamplingError(0.0, 0.0)
        norm = float(np.linalg.norm(embedding))
        return MeasuredIterate(network, energy, embedding, norm, centered_norm, sampling_error)

    def measure_fit(self, fit: NetworkFit, rng: np.random.Generator) -> MeasuredIterate:
        """Measure the result of a greedy step, including its sampling error."""
        iterate = self.measure_network(fit.network)
        if self.data.is_fit:
            return iterate
        objective = fit.objective
        noise, bias = self.sampling_estimator.estimate_error(
            fit.network, self.data, objective, self._norm_split.training, rng
        )
        # If the energy is concentrated on a few samples, the bootstrap underestimates their noise.
        min_noise = iterate.centered_norm * objective.min_decrease / objective.energy_scale
        return iterate._replace(sampling_error=SamplingError(max(noise, min_noise), bias))

    def estimate_errors(self, iterates: Sequence[MeasuredIterate]) -> np.ndarray:
        """Return the absolute error of each iterate. The first must be the constant, and the last the widest.

        For an equation, the approximation error of the last iterate is taken to equal the change over the
        last doubling of the width.
        """
        if self.data.is_fit:
            return np.array([np.hypot(*iterate.sampling_error) for iterate in iterates])
        last = iterates[-1]

        def measure_squared_distance(iterate: MeasuredIterate) -> float:
            """Return the squared distance to the last iterate that noise does not explain."""
            added_variance = max(0, last.sampling_error.noise**2 - iterate.sampling_error.noise**2)
            squared_distance = ((iterate.embedding - last.embedding) ** 2).sum()
            return max(0, squared_distance - self.explained_variance_fraction * added_variance)

        coarse_iterates = [iterate for iterate in iterates if 2 * iterate.network.width <= last.network.width]
        last_squared_bias = max(measure_squared_distance(coarse_iterates[-1]), last.sampling_error.bias**2)
        squared_errors = []
        for iterate in iterates:
            noise, bias = iterate.sampling_error
            squared_bias = max(measure_squared_distance(iterate) + last_squared_bias, bias**2)
            squared_errors.append(noise**2 + squared_bias)
        return np.sqrt(squared_errors)
