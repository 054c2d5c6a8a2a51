"""The hierarchical error estimator of the weak form.

An iterate is compared with a look-ahead solution that has more neurons, a stiffer penalty and an independent
rule. The three changes, made one at a time, also show which of them limits the accuracy.
"""

import dataclasses
from typing import NamedTuple

import numpy as np

from fnm_jax.context.rounding_error import compute_rounding_floor
from fnm_jax.context.solve_context import SolveContext
from fnm_jax.dictionaries.dictionary import AbstractDictionary
from fnm_jax.dictionaries.ridges import ReLU
from fnm_jax.estimators.report import ErrorReport, Snapshot, build_error_report
from fnm_jax.estimators.validation_norm import ValidationNorm
from fnm_jax.jets import get_order_slice
from fnm_jax.networks.network import Network, evaluate_network_jets


class ReferenceSolution(NamedTuple):
    """The best known approximation of the exact solution, with an estimate of its own absolute error.

    Attributes:
        networks: the approximation is their sum.
        truncation_error: the error that more neurons would remove.
        noise: the error that more points, a stiffer penalty or a higher precision would remove.
    """

    networks: tuple[Network, ...]
    truncation_error: float
    noise: float

    @property
    def error(self) -> float:
        """The two parts of the error, combined as independent."""
        return float(np.hypot(self.truncation_error, self.noise))


class ErrorComponents(NamedTuple):
    """The absolute change that each improvement of a discretization makes to its solution.

    Attributes:
        width: the change from more neurons.
        penalty: the change from a stiffer penalty.
        quadrature: the change from other points.
        rounding: the error that rounding alone causes.
        negligible: errors below this do not matter to the tolerance.
        resolution: the error in features that are too narrow for a search on the rule.
    """

    width: float
    penalty: float
    quadrature: float
    rounding: float
    negligible: float
    resolution: float = 0.0

    @property
    def noise(self) -> float:
        """The error that more neurons would not remove."""
        return float(np.linalg.norm([self.penalty, self.quadrature, self.rounding]))


@dataclasses.dataclass(frozen=True)
class HierarchicalEstimator:
    """Estimates errors from differences between solutions, in one validation norm.

    Attributes:
        context: the solve.
        validation_norm: the norm of every error.
        saturation_factor: the error that remains after a quarter more neurons, per change that they made.
            It is 0.6 at the rate n⁻³, and 2 at the rate n^(−1/2).
        degenerate_saturation_factor: the same for an energy whose Hessian vanishes with the gradient. The
            selection then hardly sees the error where u is flat, so more neurons remove little of it.
        negligible_relative_error: errors below this fraction of ‖u‖ never call for a better discretization.
        noise_margin: an iterate replaces an earlier one only if its squared error is lower by this multiple
            of the reference's squared noise.
        max_intermediate_error_ratio: an iterate between checkpoints is chosen only if its squared error is
            below this fraction of the best checkpoint's.
        incumbent_margin: a warm start is kept while it is within this multiple of the reference's error.
        min_slow_contraction: convergence counts as slow if doubling the width makes a change larger than
            this fraction of the previous doubling's.
        max_slow_contraction: the upper bound on that ratio in the extrapolation.
        max_extrapolation_dimension: above it every rate is slow, and the errors of different widths are
            nearly independent, so only discontinuous coefficients are extrapolated.
        points_per_kink: a search cannot resolve a kink on fewer points.
        resolved_halving_count: the error of a spline is about its finite difference at a step this many
            halvings below half the spacing of its knots.
    """

    context: SolveContext
    validation_norm: ValidationNorm
    saturation_factor: float = 1.2
    degenerate_saturation_factor: float = 4.0
    negligible_relative_error: float = 1e-12
    noise_margin: float = 3.0
    max_intermediate_error_ratio: float = 0.8
    incumbent_margin: float = 2.0
    min_slow_contraction: float = 0.35
    max_slow_contraction: float = 0.7
    max_extrapolation_dimension: int = 3
    points_per_kink: int = 12
    resolved_halving_count: int = 2

    def measure_components(
        self, solution: Network, wider: Network, stiffer: Network, resampled: Network
    ) -> ErrorComponents:
        """Return the distances between successive improvements of `solution`.

        Args:
            solution: the iterate.
            wider: the solution with more neurons.
            stiffer: that with a stiffer penalty too.
            resampled: that on an independent rule too, which is the look-ahead solution.
        """
        norm = self.validation_norm
        jets = [norm.evaluate_jets(network) for network in (solution, wider, stiffer, resampled)]
        width_error, penalty_error, quadrature_error = map(norm.compute_distance, jets[:-1], jets[1:])
        solution_norm = norm.compute_norm(jets[-1])
        rounding_floor = compute_rounding_floor(solution_norm)
        tolerance = self.context.criteria.compute_tolerance(norm.compute_centered_norm(jets[-1]))
        negligible = max(10 * rounding_floor, self.negligible_relative_error * solution_norm, tolerance / 4)
        return ErrorComponents(width_error, penalty_error, quadrature_error, rounding_floor, negligible)

    def estimate_resolution_error(
        self, look_ahead: Network, dictionary: AbstractDictionary, point_count: int
    ) -> float:
        """Return the error, in 1D, at a layer or singularity that `point_count` points cannot resolve.

        Finite differences at two steps give the finest detail of `look_ahead`, and its decay with the step.
        """
        domain = self.context.problem.domain
        half_order = self.context.problem.half_order
        derivative_order = half_order if self.context.criteria.norm == "energy" else 0
        spline_order = dictionary.k + 1 if isinstance(dictionary, ReLU) else half_order + 3
        grid = np.linspace(domain.lower, domain.upper, point_count, axis=1)
        values = evaluate_network_jets(look_ahead, grid, derivative_order)[-1]

        def measure_detail(step: int) -> float:
            differences = values
            for _ in range(spline_order - derivative_order):
                differences = differences[step:] - differences[:-step]
            return float(np.linalg.norm(differences))

        fine_detail = measure_detail(self.points_per_kink // 2)
        coarse_detail = measure_detail(self.points_per_kink)
        if not 0 < fine_detail < np.inf:
            return 0.0
        scale = np.sqrt(domain.volume / point_count)
        if derivative_order:
            norm = self.validation_norm
            scale = norm.compute_centered_norm(norm.evaluate_jets(look_ahead)) / np.linalg.norm(values)
        decay = fine_detail / max(fine_detail, coarse_detail)
        return float(scale * fine_detail * decay**self.resolved_halving_count)

    def build_reference(
        self,
        look_ahead: Network,
        components: ErrorComponents,
        snapshots: list[Snapshot],
        point_count: int,
        *,
        is_degenerate: bool = False,
    ) -> ReferenceSolution:
        """Return the look-ahead solution with an estimate of its own error.

        Args:
            look_ahead: the look-ahead solution.
            components: the changes that led to it.
            snapshots: the iterates before it, which show the rate of convergence.
            point_count: the number of interior points that its neurons were selected on.
            is_degenerate: whether `degenerate_saturation_factor` applies.
        """
        context = self.context
        factor = self.degenerate_saturation_factor if is_degenerate else self.saturation_factor
        errors = [factor * components.width]
        is_low_dimensional = context.problem.domain.dimension <= self.max_extrapolation_dimension
        # A correction to a fixed network has no meaningful rate of its own.
        if context.base is None and (context.has_jumps or is_low_dimensional):
            jets = self.validation_norm.evaluate_jets(look_ahead)
            errors.append(self._extrapolate_error(snapshots, jets))
            if context.has_jumps:
                centered_norm = self.validation_norm.compute_centered_norm(jets)
                errors.append(self._estimate_interface_error(look_ahead, point_count) * centered_norm)
        return ReferenceSolution((look_ahead,), max(*errors, components.resolution), components.noise)

    def estimate_errors(self, snapshots: list[Snapshot], reference: ReferenceSolution) -> ErrorReport:
        """Return the report on `snapshots`, of which at least one is a checkpoint."""
        norm = self.validation_norm
        reference_jets = norm.evaluate_jets(*reference.networks)
        distances = np.array(
            [
                norm.compute_distance(norm.evaluate_jets(snapshot.network), reference_jets)
                for snapshot in snapshots
            ]
        )
        errors = np.hypot(distances, reference.error)
        best = self._select_best(snapshots, distances, reference)
        report = build_error_report(snapshots, errors, best, norm, reference_jets)
        return report._replace(reference_error_ratio=float(reference.error) / (report.error or 1.0))

    def _select_best(
        self, snapshots: list[Snapshot], distances: np.ndarray, reference: ReferenceSolution
    ) -> int:
        margin = np.nan_to_num(self.noise_margin * reference.noise**2)
        best, *later_indices = (index for index, snapshot in enumerate(snapshots) if snapshot.is_checkpoint)
        for index in later_indices:
            if distances[index] ** 2 < distances[best] ** 2 - margin:
                best = index
        if distances.min() ** 2 < self.max_intermediate_error_ratio * distances[best] ** 2 - margin:
            best = int(distances.argmin())
        for index, snapshot in enumerate(snapshots):
            if snapshot.is_incumbent and distances[index] <= self.incumbent_margin * reference.error:
                best = index
        return best

    def _extrapolate_error(self, snapshots: list[Snapshot], look_ahead_jets: np.ndarray) -> float:
        """Return the sum of the changes from all further doublings if convergence is slow, and else zero."""
        norm = self.validation_norm
        width = snapshots[-1].size
        up_to_half = [snapshot.network for snapshot in snapshots if snapshot.size <= width / 2]
        up_to_quarter = [snapshot.network for snapshot in snapshots if snapshot.size <= width / 4]
        if not up_to_half:
            return 0.0
        half_jets = norm.evaluate_jets(up_to_half[-1])
        quarter_jets = norm.evaluate_jets(up_to_quarter[-1]) if up_to_quarter else 0 * look_ahead_jets
        last_change = norm.compute_distance(half_jets, look_ahead_jets)
        previous_change = norm.compute_distance(quarter_jets, half_jets)
        contraction = min(self.max_slow_contraction, last_change / (previous_change or 1))
        if self.context.has_jumps:
            contraction = max(contraction, (self.min_slow_contraction + self.max_slow_contraction) / 2)
        return (
            last_change * contraction / (1 - contraction) if contraction > self.min_slow_contraction else 0.0
        )

    def _estimate_interface_error(self, look_ahead: Network, point_count: int) -> float:
        """Return the relative error from the thin layer at a jump, where the highest derivative is wrong."""
        problem = self.context.problem
        jets = evaluate_network_jets(look_ahead, self.validation_norm.points, problem.half_order)
        squares = (jets[get_order_slice(problem.domain.dimension, problem.half_order)] ** 2).sum(axis=0)
        fraction = self.points_per_kink / point_count * np.sqrt(squares.max() / (squares.mean() or 1))
        return float(fraction if self.context.criteria.norm == "L2" else np.sqrt(fraction))
