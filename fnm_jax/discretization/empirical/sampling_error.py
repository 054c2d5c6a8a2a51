"""A first-order estimate of the distance between the minimizers of the empirical and the exact energy."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fnm_jax.discretization.empirical.assembly import (
    assemble_direction_moments,
    compute_quadratic_energy,
    evaluate_points,
)
from fnm_jax.discretization.empirical.objective import Objective, solve_semidefinite
from fnm_jax.discretization.empirical.optimization import TangentSpace
from fnm_jax.discretization.empirical.ridge_network import RidgeNetwork
from fnm_jax.discretization.empirical.sample_data import SampleData
from fnm_jax.discretization.empirical.tiles import SampleSplit, SampleSubset


class SamplingError(NamedTuple):
    """Two components of the absolute error of an iterate.

    Attributes:
        noise: the root mean square change under an independent draw of the samples.
        bias: the error due to the weight decay, the finite Dirichlet penalty and the limited rank.
    """

    noise: float
    bias: float


@dataclasses.dataclass(frozen=True)
class SamplingErrorEstimator:
    """A multiplier bootstrap over the groups, linearized at the minimizer.

    Attributes:
        replicate_count: the number of random sign vectors.
        damping: the cost of a characteristic step, in units of the objective's `min_decrease`. It keeps
            poorly determined unknowns within the range of the linearization.
    """

    replicate_count: int = 12
    damping: float = 10.0

    def estimate_error(
        self,
        network: RidgeNetwork,
        data: SampleData,
        objective: Objective,
        norm_subset: SampleSubset,
        rng: np.random.Generator,
    ) -> SamplingError:
        """Estimate the sampling error of the solution of an equation.

        Args:
            network: a minimizer of `objective`.
            data: the equation at the samples.
            objective: the regularized energy, with its training and holdout samples.
            norm_subset: samples whose quadratic form is the squared norm in which the error is measured.
            rng: draws the signs.
        """
        tangent_space = TangentSpace(network)
        training, holdout = objective.split
        penalty_gradient, penalty_diagonal = tangent_space.differentiate_penalty(objective)
        damping = self.damping * objective.min_decrease * tangent_space.compute_damping_weights()
        hessian = tangent_space.assemble_gauss_newton_matrix(training) + np.diag(penalty_diagonal + damping)
        norm_matrix = tangent_space.assemble_gauss_newton_matrix(norm_subset)
        mean_gradient = None
        if data.is_pure_neumann:
            if norm_matrix[0, 0]:
                norm_matrix -= np.outer(norm_matrix[0], norm_matrix[0]) / norm_matrix[0, 0]
            zeros = np.zeros(len(data.source))
            mean_functional = training.replace_data(diffusion=zeros, source=zeros - 1)
            mean_gradient = tangent_space.assemble_gradient(mean_functional)

        def measure_newton_steps(gradients: Sequence[np.ndarray]) -> float:
            """Return the root mean square norm of the Newton steps for these gradients."""
            steps = solve_semidefinite(hessian, np.transpose(gradients))
            return float(np.sqrt(abs((steps * (norm_matrix @ steps)).sum()) / len(gradients)))

        def compute_gradient(subset: SampleSubset) -> np.ndarray:
            """Return the gradient, with the compatibility condition of a pure Neumann problem restored."""
            gradient = tangent_space.assemble_gradient(subset)
            if mean_gradient is None:
                return gradient
            return gradient - gradient[0] / mean_gradient[0] * mean_gradient

        def bootstrap_noise(subset: SampleSubset) -> tuple[float, int]:
            """Return the noise of a fit to `subset`, and the number of its groups.

            A random sign on each group gives half the difference between the fits on two disjoint halves.
            """
            groups = data.samples.groups
            replicates = rng.choice([-1.0, 1.0], (self.replicate_count, groups.max() + 1))
            gradients = [compute_gradient(subset.scale_weights(signs[groups])) for signs in replicates]
            return measure_newton_steps(gradients), len(np.unique(groups[subset.indices]))

        training_noise, training_group_count = bootstrap_noise(training)
        holdout_noise, holdout_group_count = bootstrap_noise(holdout)
        # The training gradients underestimate the noise by one group's contribution, and by more if the
        # network overfits. The holdout gradients reveal that.
        noise = max(
            training_noise * (training_group_count + 1) / max(1, training_group_count - 1),
            holdout_noise * np.sqrt(holdout_group_count / training_group_count),
        )
        penalty_error = 0.0
        if data.has_dirichlet_condition:
            # This error is proportional to penalty^−½, so it is twice its derivative in log(penalty).
            penalty_error = 2 * measure_newton_steps(
                [compute_gradient(_isolate_dirichlet_term(training, data))]
            )
        dirichlet_energies = evaluate_points(network, _isolate_dirichlet_term(norm_subset, data)).energies
        biases = (
            max(penalty_error, np.sqrt(2 * dirichlet_energies.sum())),
            measure_newton_steps([penalty_gradient]),
            _estimate_quadratic_error(network, objective.split, norm_subset),
        )
        return SamplingError(float(noise), float(np.linalg.norm(biases)))


def _isolate_dirichlet_term(subset: SampleSubset, data: SampleData) -> SampleSubset:
    """Return `subset` with every term of the energy removed except the misfit of the Dirichlet values."""
    dirichlet_subset = subset.scale_weights(data.dirichlet_weights > 0)
    return dirichlet_subset.replace_data(diffusion=0 * data.dirichlet_weights)


def _estimate_quadratic_error(network: RidgeNetwork, split: SampleSplit, norm_subset: SampleSubset) -> float:
    """Estimate the error along quadratics, which can be significant in total but in no single direction.

    The noise of the two subsets is independent, so the inner product of their residuals is unbiased.
    """
    training_residual = assemble_direction_moments(network, split.training).quadratic_gradients
    holdout_residual = assemble_direction_moments(network, split.holdout).quadratic_gradients
    residual_norm = np.linalg.norm(training_residual)
    if not residual_norm:
        return 0.0
    quadratic = training_residual / residual_norm
    squared_norm = compute_quadratic_energy(quadratic, norm_subset)
    stiffness = compute_quadratic_energy(quadratic, split.training)
    return np.sqrt(max(0, np.vdot(training_residual, holdout_residual)) * squared_norm) / stiffness
