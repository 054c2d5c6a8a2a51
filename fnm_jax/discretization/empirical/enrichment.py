"""The greedy step on samples: add neurons, and add directions if the holdout samples support them."""

import dataclasses
from typing import NamedTuple

import numpy as np

from fnm_jax.context.criteria import SolveMonitor
from fnm_jax.dictionaries.manifolds import FreeRidge
from fnm_jax.discretization.empirical.assembly import assemble_direction_moments, evaluate_points
from fnm_jax.discretization.empirical.objective import Objective, Regularization
from fnm_jax.discretization.empirical.optimization import NetworkOptimizer
from fnm_jax.discretization.empirical.ridge_network import RidgeNetwork
from fnm_jax.discretization.empirical.sample_data import SampleData, compute_standard_error, compute_variance
from fnm_jax.discretization.empirical.tiles import SampleSplit, SampleSubset
from fnm_jax.runtime.arrays import Array
from fnm_jax.runtime.compiled import get_machine_epsilon


class NetworkFit(NamedTuple):
    """The result of one greedy step.

    Attributes:
        network: the optimized network.
        objective: the objective that it minimizes.
        energy_per_variance: the scale of the operator that the penalties were chosen for.
        is_rank_sufficient: whether the rank is full, or a higher one was tried and brought no improvement.
        is_refit: whether the step only optimized a warm start.
    """

    network: RidgeNetwork
    objective: Objective
    energy_per_variance: float
    is_rank_sufficient: bool
    is_refit: bool = False


@dataclasses.dataclass(frozen=True)
class SubspaceEnrichment:
    """Doubles the width of a network, and keeps its rank as low as the holdout samples allow.

    Attributes:
        data: the problem at the samples.
        split: the training and holdout samples.
        monitor: checks the time limit.
        max_neurons: a width that no step skips.
        regularization: chooses the penalties.
        optimizer: optimizes the neurons and the frame.
        initial_width: the width after the first step.
        neurons_per_direction: while the rank grows, a step adds at most this many neurons per new direction.
        max_unknown_count: the limit on the number of unknowns, and so on the size of the dense matrices.
        min_pool_size: the lower bound on the number of candidate and existing neurons in a selection.
        min_variance_ratio: when directions are scored, test functions with less than this fraction of the
            largest sampling variance are dropped.
        min_standard_errors: new directions must lower the holdout energy by this many standard errors.
        max_penalty_change: the optimization is repeated if it changes a penalty weight by this factor.
    """

    data: SampleData
    split: SampleSplit
    monitor: SolveMonitor
    max_neurons: int
    regularization: Regularization = Regularization()
    optimizer: NetworkOptimizer = NetworkOptimizer()
    initial_width: int = 4
    neurons_per_direction: int = 3
    max_unknown_count: int = 2**10
    min_pool_size: int = 64
    min_variance_ratio: float = 1e-6
    min_standard_errors: float = 2.0
    max_penalty_change: float = 10.0

    def refit_network(self, network: RidgeNetwork) -> NetworkFit:
        """Optimize a warm start of positive rank, at its own width and rank."""
        energy_per_variance = self._measure_energy_per_variance(network)
        energy_per_variance = energy_per_variance or self._guess_energy_per_variance(network.frame[:, 0])
        objective = self._build_objective(network, network.width, energy_per_variance)
        network, objective = self._optimize_network(network, objective, energy_per_variance)
        is_full_rank = network.rank == network.dimension
        return NetworkFit(network, objective, energy_per_variance, is_full_rank, is_refit=True)

    def enrich_network(
        self, network: RidgeNetwork, previous: NetworkFit | None, rng: np.random.Generator
    ) -> NetworkFit | None:
        """Take one greedy step.

        Args:
            network: the current iterate.
            previous: the step that produced it, or None for the initial constant.
            rng: draws the candidate neurons.

        Returns:
            The next iterate, or None if it would have more than `max_unknown_count` unknowns.
        """
        if previous is None or previous.is_refit:
            width, rank = self._select_shape(network, is_rank_growing=False)
            training = self.split.training.replace_data(mass=self.data.mass + self.data.dirichlet_weights)
        else:
            width, rank = self._select_shape(network, is_rank_growing=not previous.is_rank_sufficient)
            training = previous.objective.split.training
        unknown_count = width * (rank + 2) + (network.dimension - rank) * rank
        if network.rank and unknown_count > self.max_unknown_count:
            return None
        enriched = self._increase_rank(network, rank, training) if rank > network.rank else network
        energy_per_variance = (
            self._measure_energy_per_variance(network)
            or (previous and previous.energy_per_variance)
            or self._guess_energy_per_variance(enriched.frame[:, 0])
        )
        objective = self._build_objective(network, width, energy_per_variance)
        enriched = self._select_neurons(enriched, width, objective, rng)
        enriched, objective = self._optimize_network(enriched, objective, energy_per_variance)
        if 0 < network.rank < rank:
            low_rank = _reduce_rank(enriched, network.rank, objective.split.training)
            low_rank = self.optimizer.minimize(low_rank, objective, self.monitor)
            if not self._is_significantly_better(enriched, low_rank, objective.split.holdout):
                return NetworkFit(low_rank, objective, energy_per_variance, is_rank_sufficient=True)
        is_rank_sufficient = rank == network.dimension or not network.rank
        return NetworkFit(enriched, objective, energy_per_variance, is_rank_sufficient)

    def _select_shape(self, network: RidgeNetwork, *, is_rank_growing: bool) -> tuple[int, int]:
        """Return the width and the rank to try next."""
        rank = min(network.dimension, network.rank + max(1, network.rank // 2))
        added_count = network.width
        if is_rank_growing:
            added_count = min(added_count, self.neurons_per_direction * (rank - network.rank))
        width = max(self.initial_width, network.width + added_count)
        if network.width < self.max_neurons:
            width = min(width, self.max_neurons)
        return width, rank

    def _build_objective(self, network: RidgeNetwork, width: int, energy_per_variance: float) -> Objective:
        regularization = self.regularization
        split = regularization.add_dirichlet_penalty(
            self.data, self.split, width, network.rank, energy_per_variance
        )
        return regularization.build_objective(network, self.data, split, energy_per_variance)

    def _optimize_network(
        self, network: RidgeNetwork, objective: Objective, energy_per_variance: float
    ) -> tuple[RidgeNetwork, Objective]:
        """Alternate between minimizing and updating the penalty weights, until those are stable."""
        while True:
            network = self.optimizer.minimize(network, objective, self.monitor)
            updated = self.regularization.build_objective(
                network, self.data, objective.split, energy_per_variance
            )
            has_changed = (
                updated.weight_decay < objective.weight_decay / self.max_penalty_change
                or updated.bandwidth_penalty > self.max_penalty_change * objective.bandwidth_penalty
            )
            if not has_changed:
                return network, objective
            objective = updated

    def _select_neurons(
        self, network: RidgeNetwork, width: int, objective: Objective, rng: np.random.Generator
    ) -> RidgeNetwork:
        """Extend `network` to `width` by orthogonal least squares on a random pool of candidates."""
        candidate_count = max(self.min_pool_size, 1 << (2 * width - 1).bit_length()) - network.width
        candidates = _draw_candidates(network, candidate_count, width, objective.split.training, rng)
        pool = network.append_neurons(candidates)
        _, gradient, gram = objective.assemble_normal_equations(pool)
        rounding_floors = 100 * get_machine_epsilon() * gram.diagonal() + np.finfo(float).tiny
        pivots = list[int]()
        for index in range(width):
            squared_norms = np.maximum(gram.diagonal(), 0) + rounding_floors
            decreases = gradient**2 / squared_norms
            decreases[pivots] = -1
            pivot = index if index < network.width else int(decreases.argmax())
            pivots.append(pivot)
            if gram[pivot, pivot] > rounding_floors[pivot]:
                multipliers = gram[pivot] / squared_norms[pivot]
                gradient = gradient - multipliers * gradient[pivot]
                gram = gram - np.outer(multipliers, gram[pivot])
        return network.append_neurons(pool.parameters[pivots[network.width :]])

    def _increase_rank(self, network: RidgeNetwork, rank: int, subset: SampleSubset) -> RidgeNetwork:
        """Extend the frame by the directions in which the residual has the largest signal-to-noise ratio."""
        moments = assemble_direction_moments(network, subset)
        whitened_gradients = []
        for gradients, covariance in (
            (moments.neuron_gradients, moments.neuron_covariance),
            (moments.quadratic_gradients, moments.quadratic_covariance),
        ):
            variances, axes = np.linalg.eigh(covariance)
            has_variance = variances > self.min_variance_ratio * variances[-1]
            whitened_gradients.append(gradients @ axes[:, has_variance] / np.sqrt(variances[has_variance]))
        complement = np.linalg.qr(network.frame, mode="complete")[0][:, network.rank :]
        scores = complement.T @ np.hstack(whitened_gradients)
        leading_axes = np.linalg.eigh(scores @ scores.T)[1][:, ::-1][:, : rank - network.rank]
        return network.project_onto_frame(np.hstack([network.frame, complement @ leading_axes]))

    def _is_significantly_better(
        self, network: RidgeNetwork, baseline: RidgeNetwork, holdout: SampleSubset
    ) -> bool:
        decreases = evaluate_points(baseline, holdout).energies - evaluate_points(network, holdout).energies
        standard_error = compute_standard_error(self.data.samples, decreases, holdout.indices.ravel())
        return decreases.sum() > self.min_standard_errors * standard_error

    def _measure_energy_per_variance(self, network: RidgeNetwork) -> float:
        """Return the Rayleigh quotient of `network` minus its mean, or 0 if it is constant."""
        point_values = evaluate_points(network, self.split.training)
        weights = self.split.training.weights.ravel()
        variance = compute_variance(point_values.values, weights)
        if not variance > get_machine_epsilon() * (weights @ point_values.values**2):
            return 0.0
        mean_mass = self.data.samples.weights @ self.data.mass
        return weights @ point_values.dirichlet_densities / variance + mean_mass

    def _guess_energy_per_variance(self, direction: Array) -> float:
        """Estimate that quotient along an inexact `direction`. The median ignores its spurious components."""
        root = self.data.diffusion_root
        if root is None:
            return 1.0
        _, singular_values, axes = np.linalg.svd(root if root.ndim == 2 else root[0])
        median = np.quantile(singular_values, 0.5, weights=(axes @ direction) ** 2, method="inverted_cdf")
        return median**2 * self.data.samples.weights @ self.data.diffusion


def _draw_candidates(
    network: RidgeNetwork, count: int, width: int, subset: SampleSubset, rng: np.random.Generator
) -> np.ndarray:
    """Draw the parameters of `count` neurons centered on samples, half by weight and half by energy."""
    energies = np.abs(evaluate_points(network, subset).energies)
    densities = subset.weights.ravel() + energies / (energies.sum() or 1)
    flat_indices = rng.choice(len(densities), count, p=densities / densities.sum())
    indices = zip(*np.divmod(flat_indices, subset.tile_size), strict=True)
    points = np.array([np.asarray(subset.tiles[tile].points)[:, column] for tile, column in indices])
    ones = np.ones(network.rank)
    return FreeRidge(0 * ones, ones, ones, np.asarray(np.inf)).sample_parameters(
        rng, points @ network.frame, width
    )


def _reduce_rank(network: RidgeNetwork, rank: int, subset: SampleSubset) -> RidgeNetwork:
    """Project `network` onto its active subspace: the `rank` leading eigenvectors of the mean of ∇u ∇uᵀ."""
    gradients = evaluate_points(network, subset).gradients
    axes = np.linalg.eigh(gradients * subset.weights.ravel() @ gradients.T)[1]
    return network.project_onto_frame(network.frame @ axes[:, ::-1][:, :rank])
