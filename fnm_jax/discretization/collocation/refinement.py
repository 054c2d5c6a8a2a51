"""Local families, together with the adaptation of the collocation points that they need."""

import abc
import dataclasses

import numpy as np

from fnm_jax.dictionaries.radial import GaussianElements
from fnm_jax.discretization.collocation.trial_space import TrialSpace
from fnm_jax.enrichment.proposals import GaussianProposal
from fnm_jax.estimators.residual import ResidualErrorEstimator
from fnm_jax.quadrature.clustered import ClusteredSobolRule
from fnm_jax.quadrature.rule import Rule
from fnm_jax.strong_form.sampling import EquationStream, ErrorIndicator


class LocalRefinement(abc.ABC):
    """Adds local proposals to a trial space when it is created, and keeps the points fine enough for them.

    Attributes:
        candidates_per_neuron: the ratio of a pool to a block.
        min_tile_count: the least number of training tiles.
        density_factor: multiplies the equations per neuron that local neurons get.
    """

    candidates_per_neuron = 3
    min_tile_count = 1
    density_factor = 1.0

    def __init__(self, estimator: ResidualErrorEstimator, space: TrialSpace) -> None:
        self._estimator, self._space = estimator, space

    @abc.abstractmethod
    def adapt_points(
        self, drawn: dict[int, np.ndarray], added_counts: np.ndarray, indicator: ErrorIndicator
    ) -> bool:
        """Resample the equations for the next step, and return whether the factorization is outdated.

        Args:
            drawn: the local candidates of the step, by family index.
            added_counts: the number of broad neurons that it is expected to select in each subdomain.
            indicator: the residual of the last step.
        """

    def admit_families(self, indicator: ErrorIndicator) -> None:  # noqa: B027
        """Add the proposals that only this residual calls for."""

    def build_norm_rule(self, point_count: int) -> Rule | None:
        """Return a rule that resolves the local neurons, or None if uniform points do."""
        return None

    def build_initial_indicator(self) -> ErrorIndicator:
        """Return the indicator for the first step of a solve."""
        return self._estimator.get_indicator()


class GaussianRefinement(LocalRefinement):
    """Gaussians, on points that cluster at the peaks of the residual. It serves in any dimension."""

    def __init__(
        self, estimator: ResidualErrorEstimator, space: TrialSpace, elements: GaussianElements
    ) -> None:
        super().__init__(estimator, space)
        space.add_proposal(GaussianProposal(elements))
        self._is_new = True

    def adapt_points(
        self, drawn: dict[int, np.ndarray], added_counts: np.ndarray, indicator: ErrorIndicator
    ) -> bool:
        has_new_family, self._is_new = self._is_new, False
        return PeakClustering().resample(self._estimator.stream, indicator) or has_new_family


@dataclasses.dataclass(frozen=True)
class PeakClustering:
    """Moves about half of the collocation points toward the peaks of the residual.

    Attributes:
        neighborhood_fraction: a peak's neighborhood has this fraction of the equations.
        min_residual_fraction: it holds at least this fraction of the squared residual.
        min_separation: a peak is new if it is this many half widths of the domain from the earlier ones.
        max_peaks: no further peaks are sought after this many.
    """

    neighborhood_fraction: float = 0.04
    min_residual_fraction: float = 0.12
    min_separation: float = 0.2
    max_peaks: int = 8

    def resample(self, stream: EquationStream, indicator: ErrorIndicator) -> bool:
        """Resample `stream` if `indicator` has a new peak, and return whether it has."""
        rule = stream.system.rule
        squares = indicator.squares.copy()
        if stream.has_given_rule or not isinstance(rule, ClusteredSobolRule):
            return False
        half_widths = stream.system.problem.domain.half_widths
        measure_distances = lambda points, center: np.linalg.norm((points - center) / half_widths, axis=-1)
        neighbor_count = int(self.neighborhood_fraction * len(squares))
        peaks = list(rule.cluster_centers)
        while len(peaks) < self.max_peaks:
            peak = indicator.points[squares.argmax()]
            distances = measure_distances(indicator.points, peak)
            neighbors = distances.argpartition(neighbor_count)[:neighbor_count]
            if not squares[neighbors].sum() > self.min_residual_fraction * indicator.squares.sum():
                break
            squares[neighbors] = 0
            if all(measure_distances(other, peak) > self.min_separation for other in peaks):
                peaks.append(peak)
        if len(peaks) == len(rule.cluster_centers):
            return False
        clustered_rule = dataclasses.replace(rule, cluster_centers=tuple(peaks))
        stream.resample(dataclasses.replace(stream.system, rule=clustered_rule))
        return True
