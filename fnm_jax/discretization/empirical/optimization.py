"""Minimization of the objective over all unknowns of a network of fixed width and rank."""

import dataclasses
from typing import NamedTuple

import numpy as np
import scipy.linalg

from fnm_jax.context.criteria import SolveMonitor
from fnm_jax.discretization.empirical import assembly
from fnm_jax.discretization.empirical.objective import Objective, solve_semidefinite
from fnm_jax.discretization.empirical.ridge_network import RidgeNetwork
from fnm_jax.discretization.empirical.tiles import SampleSubset
from fnm_jax.linalg.levenberg_marquardt import LevenbergMarquardt
from fnm_jax.runtime.arrays import Array


class TangentSpace:
    """The tangent space at a network, without the constant neuron's parameters or rotations within the span.

    A tangent vector lists the coefficients, the parameters of the other neurons, and the components of the
    frame in the orthogonal complement of its span.
    """

    def __init__(self, network: RidgeNetwork) -> None:
        self.network = network
        self._frame_offset = network.width + network.parameters.size
        constant_indices = network.width + np.arange(network.rank + 1)
        self._neuron_indices = np.delete(np.arange(self._frame_offset), constant_indices)
        self._complement = scipy.linalg.null_space(network.frame.T)

    def assemble_gradient(self, subset: SampleSubset) -> np.ndarray:
        """Return the gradient of the energy on `subset`."""
        return self._restrict(assembly.assemble_gradient(self.network, subset))

    def assemble_gauss_newton_matrix(self, subset: SampleSubset) -> np.ndarray:
        """Return the Gauss–Newton matrix of the energy on `subset`."""
        matrix = assembly.assemble_gauss_newton_matrix(self.network, subset)
        return self._restrict(self._restrict(matrix).T)

    def differentiate_penalty(self, objective: Objective) -> tuple[np.ndarray, np.ndarray]:
        """Return the gradient of the objective's penalty, and the diagonal of its Hessian."""
        network = self.network
        bandwidth_factors = 1 + 1.5 * objective.bandwidth_penalty * network.bandwidths
        direction_weights = objective.weight_decay * network.coefficients**2 * bandwidth_factors
        parameter_weights = np.outer(direction_weights, np.arange(network.rank + 1) < network.rank)
        diagonal = self._pack_vector(objective.compute_penalty_weights(network), parameter_weights, 0.0)
        return diagonal * self._pack_vector(network.coefficients, network.parameters, 0.0), diagonal

    def compute_damping_weights(self) -> np.ndarray:
        """Return the inverse square of the characteristic step in each unknown; 0 for the coefficients."""
        network = self.network
        parameter_weights = np.broadcast_to(network.bandwidths[:, None] ** -2, network.parameters.shape)
        return self._pack_vector(np.zeros(network.width), parameter_weights, 1.0)

    def apply_step(self, step: np.ndarray) -> RidgeNetwork:
        """Return the network after the tangent vector `step`, with its frame orthonormalized."""
        network = self.network
        offsets = [network.width, len(self._neuron_indices)]
        coefficient_step, parameter_step, frame_step = np.split(step, offsets)
        parameter_step = np.pad(parameter_step.reshape(-1, network.rank + 1), [(1, 0), (0, 0)])
        frame = network.frame + self._complement @ frame_step.reshape(-1, network.rank)
        updated = network.replace(
            coefficients=network.coefficients + coefficient_step,
            parameters=network.parameters + parameter_step,
            frame=frame,
        )
        return updated.project_onto_frame(np.linalg.qr(frame)[0])

    def _restrict(self, array: np.ndarray) -> np.ndarray:
        """Map the first axis of `array` from all unknowns to the tangent space."""
        frame_rows = self._complement.T @ array[self._frame_offset :].reshape(len(self._complement), -1)
        return np.concatenate([array[self._neuron_indices], frame_rows.reshape(-1, *array.shape[1:])])

    def _pack_vector(self, coefficients: Array, parameters: Array, frame_value: float) -> np.ndarray:
        frame_entries = np.full(self._complement.shape[1] * self.network.rank, frame_value)
        return np.append(np.append(coefficients, parameters)[self._neuron_indices], frame_entries)


class _Iterate(NamedTuple):
    network: RidgeNetwork
    objective_value: float


class _QuadraticModel(NamedTuple):
    tangent_space: TangentSpace
    gradient: np.ndarray
    hessian: np.ndarray
    damping_weights: np.ndarray


@dataclasses.dataclass(frozen=True)
class NetworkOptimizer:
    """Levenberg–Marquardt on all unknowns, with the coefficients solved exactly after each step.

    Attributes:
        schedule: the damping schedule and the limit on the number of steps.
        initial_damping: the first damping, relative to the objective's `energy_scale`.
    """

    schedule: LevenbergMarquardt = LevenbergMarquardt(
        max_steps=30, max_rejected_steps=11, damping_decrease=5.0, damping_increase=4.0
    )
    initial_damping: float = 1e-3

    def minimize(self, network: RidgeNetwork, objective: Objective, monitor: SolveMonitor) -> RidgeNetwork:
        """Return a local minimizer of `objective`, starting from `network`."""

        def build_model(iterate: _Iterate) -> _QuadraticModel:
            monitor.check_deadline()
            tangent_space = TangentSpace(iterate.network)
            training = objective.split.training
            penalty_gradient, penalty_diagonal = tangent_space.differentiate_penalty(objective)
            gradient = tangent_space.assemble_gradient(training) + penalty_gradient
            hessian = tangent_space.assemble_gauss_newton_matrix(training) + np.diag(penalty_diagonal)
            return _QuadraticModel(tangent_space, gradient, hessian, tangent_space.compute_damping_weights())

        def take_step(iterate: _Iterate, model: _QuadraticModel, damping: float) -> _Iterate:
            damped_hessian = model.hessian + np.diag(damping * model.damping_weights)
            step = solve_semidefinite(damped_hessian, -model.gradient)
            return _Iterate(*objective.solve_coefficients(model.tangent_space.apply_step(step)))

        minimizer, _ = self.schedule.minimize(
            _Iterate(*objective.solve_coefficients(network)),
            self.initial_damping * objective.energy_scale,
            objective=lambda iterate: iterate.objective_value,
            linearize=build_model,
            take_step=take_step,
            is_small_decrease=lambda before, after: before - after < objective.min_decrease,
        )
        return minimizer.network
