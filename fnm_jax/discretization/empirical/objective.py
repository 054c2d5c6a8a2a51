"""The regularized empirical energy, and the choice of its penalty weights."""

import dataclasses
from typing import NamedTuple

import numpy as np
import scipy.linalg

from fnm_jax.discretization.empirical.assembly import assemble_normal_equations, evaluate_points
from fnm_jax.discretization.empirical.ridge_network import RidgeNetwork
from fnm_jax.discretization.empirical.sample_data import SampleData, compute_variance
from fnm_jax.discretization.empirical.tiles import SampleSplit
from fnm_jax.runtime.compiled import get_machine_epsilon


class Objective(NamedTuple):
    """The training energy plus ½ weight_decay Σ cᵢ²sᵢ²(1 + bandwidth_penalty · sᵢ), with s the bandwidths.

    For an equation, the penalty acts as if samples lay where each neuron is steepest, so that a jump between
    the samples costs energy. For a fit it is a Gaussian prior on the slopes, scaled by the noise variance.

    Attributes:
        split: the samples, with the Dirichlet penalty included in their `mass`.
        weight_decay: the weight of the penalty.
        min_decrease: about one sample's contribution to the energy. A smaller decrease is insignificant.
        energy_scale: the energy of the solution minus its mean.
        bandwidth_penalty: the relative weight of the term that is cubic in the bandwidth.
    """

    split: SampleSplit
    weight_decay: float
    min_decrease: float
    energy_scale: float
    bandwidth_penalty: float = 0.0

    def compute_penalty_weights(self, network: RidgeNetwork) -> np.ndarray:
        """Return the penalty's second derivative in each coefficient. The constant neuron has no penalty."""
        bandwidths = network.bandwidths * (np.arange(network.width) > 0)
        return self.weight_decay * bandwidths**2 * (1 + self.bandwidth_penalty * bandwidths)

    def assemble_normal_equations(self, network: RidgeNetwork) -> tuple[float, np.ndarray, np.ndarray]:
        """Return the objective, and its gradient and Hessian with respect to the coefficients."""
        energy, gradient, gram = assemble_normal_equations(network, self.split.training)
        weights = self.compute_penalty_weights(network)
        value = energy + weights @ network.coefficients**2 / 2
        return value, gradient + weights * network.coefficients, gram + np.diag(weights)

    def solve_coefficients(self, network: RidgeNetwork) -> tuple[RidgeNetwork, float]:
        """Return the network with optimal coefficients, and its objective, which is infinite on overflow."""
        value, gradient, gram = self.assemble_normal_equations(network)
        if not np.isfinite(value + gram.sum()):
            return network, np.inf
        step = solve_semidefinite(gram, -gradient)
        return network.replace(coefficients=network.coefficients + step), value + gradient @ step / 2


@dataclasses.dataclass(frozen=True)
class Regularization:
    """Chooses the penalty weights of an `Objective` from the current iterate.

    Attributes:
        dirichlet_penalty: the Dirichlet penalty, in units of the solution's energy per variance. It causes a
            boundary layer of width penalty^−½, which should match the resolution of the neurons. A larger
            penalty causes locking and adds sampling noise.
        bandwidth_penalty: a ridge function that rotates in d dimensions can avoid about d samples. One that
            is steep on m samples is penalized as if on bandwidth_penalty · d² / m more.
        min_penalty_dimension: the lower bound on d in that formula.
        min_sample_decrease: a significant decrease exceeds this fraction of one sample's energy.
        min_relative_decrease: in a fit, it also exceeds this fraction of the mean squared holdout residual.
    """

    dirichlet_penalty: float = 3.0
    bandwidth_penalty: float = 10.0
    min_penalty_dimension: int = 10
    min_sample_decrease: float = 0.3
    min_relative_decrease: float = 1e-3

    def add_dirichlet_penalty(
        self, data: SampleData, split: SampleSplit, width: int, rank: int, energy_per_variance: float
    ) -> SampleSplit:
        """Return `split` with the Dirichlet penalty for a network of this `width` and `rank`."""
        penalty = self.dirichlet_penalty * width * (width if rank < 2 else 2) * energy_per_variance
        return split.replace_data(mass=data.mass + penalty * data.dirichlet_weights)

    def build_objective(
        self, network: RidgeNetwork, data: SampleData, split: SampleSplit, energy_per_variance: float
    ) -> Objective:
        """Return the objective on `split`, scaled by `network`, or by `data` while `network` is constant."""
        tiny = np.finfo(float).tiny
        training = split.training
        weights = training.weights.ravel()
        measure = data.samples.weights
        mean_weight = weights**2 @ training.multiplicities
        if data.is_fit:
            # The training residual would underestimate the noise.
            squared_residual = 2 * evaluate_points(network, split.holdout).energies.sum()
            energy_scale = compute_variance(data.target, measure)
            noise_variance = (squared_residual + get_machine_epsilon() * energy_scale) * mean_weight
            min_decrease = max(
                self.min_sample_decrease * noise_variance, self.min_relative_decrease * squared_residual
            )
            return Objective(split, noise_variance / (energy_scale + tiny), min_decrease, energy_scale)
        point_values = evaluate_points(network, training)
        energies = weights * point_values.dirichlet_densities
        if not energies.any():
            energy_scale = _estimate_energy_scale(data, energy_per_variance)
            min_decrease = self.min_sample_decrease * energy_scale * mean_weight
            return Objective(split, energy_per_variance * mean_weight, min_decrease, energy_scale)
        energy_fractions = energies / energies.sum()
        sample_energy = energy_fractions @ (energies * training.multiplicities)
        squared_slope = energy_fractions @ (point_values.gradients**2).sum(axis=0)
        variance = compute_variance(point_values.values, weights)
        # The number of samples on which a neuron with |ω| = 1 is steep, where the energy is concentrated.
        support_count = np.sqrt(squared_slope / (variance + tiny)) * energies.sum() / sample_energy
        dimension = max(network.dimension, self.min_penalty_dimension)
        return Objective(
            split,
            weight_decay=sample_energy / squared_slope,
            min_decrease=self.min_sample_decrease * sample_energy,
            energy_scale=energies.sum(),
            bandwidth_penalty=self.bandwidth_penalty * dimension**2 / support_count,
        )


def solve_semidefinite(matrix: np.ndarray, right_hand_side: np.ndarray) -> np.ndarray:
    """Solve a positive semidefinite system by Cholesky, with the least diagonal shift that succeeds."""
    diagonal = np.where(matrix.diagonal() > 0, matrix.diagonal(), 1)
    shift = 10 * get_machine_epsilon()
    while True:
        try:
            factor = scipy.linalg.cho_factor(matrix + np.diag(shift * diagonal))
        except np.linalg.LinAlgError:
            shift *= 10
        else:
            return scipy.linalg.cho_solve(factor, right_hand_side)


def _estimate_energy_scale(data: SampleData, energy_per_variance: float) -> float:
    """Estimate the energy of the solution from the Dirichlet values and the source."""
    measure = data.samples.weights
    dirichlet_variance = 0.0
    if data.has_dirichlet_condition:
        dirichlet_variance = compute_variance(data.target, measure * data.dirichlet_weights)
    squared_residual = measure @ (data.source - data.mass * data.best_constant) ** 2
    return energy_per_variance * dirichlet_variance + squared_residual / energy_per_variance
