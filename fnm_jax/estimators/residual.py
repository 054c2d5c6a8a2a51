"""The error of collocation iterates, from their residuals on validation points.

The difference of two iterates is a function whose norm and residual are both known. Their ratio is a
sample of the problem's stability constant, which turns the best iterate's residual into its error.
"""

import dataclasses
import functools
import logging
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from fnm_jax.context.rounding_error import compute_cancellation_error
from fnm_jax.context.solve_context import SolveContext
from fnm_jax.domains.ball import Ball
from fnm_jax.estimators.null_projection import NullSpaceProjection
from fnm_jax.estimators.report import MAX_RELATIVE_ERROR, ErrorReport, Snapshot, build_error_report
from fnm_jax.estimators.resonance import ResonanceBound
from fnm_jax.estimators.validation_norm import ValidationNorm
from fnm_jax.forms.stability import Stability
from fnm_jax.networks.network import Network, join_networks, sum_network_jets
from fnm_jax.quadrature.automatic import AutomaticRule
from fnm_jax.quadrature.graded import RefinementCenters
from fnm_jax.quadrature.rule import Rule, concatenate_nodes
from fnm_jax.runtime.arrays import Array, xp
from fnm_jax.strong_form.sampling import EquationStream, ErrorIndicator

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class StabilityEstimate:
    """The formula that the eager and the traced solve share. It takes NumPy or traced arrays.

    The last axis of `other_norms` and `distances` runs over iterates, and any others over batch members.

    Attributes:
        min_residual_ratio: an iterate is compared with those whose residual is this many times larger.
        comparison_count: of those, the ones with the smallest residuals count.
        safety_factor: multiplies the largest sampled stability constant.
        max_relative_error: the largest estimate that is reported. It means that no digit is right.
    """

    min_residual_ratio: float = 2.0
    comparison_count: int = 2
    safety_factor: float = 1.2
    max_relative_error: float = MAX_RELATIVE_ERROR

    def select_comparisons(self, residual_norm: Any, other_norms: Array) -> Array:
        """Return which of the other iterates an iterate with this `residual_norm` is compared with."""
        own_norm = xp.expand_dims(residual_norm, -1)
        is_worse = (other_norms > self.min_residual_ratio * own_norm) & (other_norms < np.inf)
        ranks = (is_worse[..., None, :] & (other_norms[..., None, :] < other_norms[..., None])).sum(axis=-1)
        return is_worse & (ranks < self.comparison_count)

    def estimate_error(self, residual_norm: Any, other_norms: Array, distances: Array, norm: Any) -> Array:
        """Return the error of an iterate of this `norm`, given its `distances` from the other iterates."""
        is_compared = self.select_comparisons(residual_norm, other_norms)
        own_norm = xp.expand_dims(residual_norm, -1)
        gaps = xp.where(is_compared, other_norms, np.inf) - xp.where(is_compared, own_norm, 0.0)
        stability_constant = xp.where(is_compared, distances / gaps, 0.0).max(axis=-1)
        # Where nothing has converged, the error may be as large as the solution.
        has_converged = is_compared.any(axis=-1) | (residual_norm == 0)
        error = self.safety_factor * stability_constant * xp.where(has_converged, residual_norm, 0.0)
        return xp.where(has_converged, error, xp.maximum(norm, residual_norm))


@dataclasses.dataclass(eq=False)
class ValidatedIterate:
    """A sum of networks, with what validation has measured.

    Attributes:
        networks: one for each family.
        residual_norm: on validation points. It is infinite if the iterate is not finite.
        point_count: the number of equations that it was fitted on.
        is_confirmed: whether it has been measured on the larger validation set.
        smooth_error: the norm of the smooth correction that its residual calls for.
        mean_error: the norm of what is left of its mean or its other null modes, where they must be zero.
        measured_error: its error by comparison with a better fit that may not be returned, if any.
        grading: that of the equations which `residual_norm` was measured on. It sets their weights.
    """

    networks: tuple[Network, ...]
    residual_norm: float
    point_count: int
    norm: ValidationNorm
    has_zero_mean: bool
    is_confirmed: bool = False
    smooth_error: float = 0.0
    mean_error: float = 0.0
    measured_error: float = math.inf
    grading: RefinementCenters | None = None

    @property
    def neuron_count(self) -> int:
        return sum(len(network.coefficients) for network in self.networks)

    @functools.cached_property
    def jets(self) -> np.ndarray:
        jets = self.norm.evaluate_jets(*self.networks)
        if self.has_zero_mean:
            jets[0] -= self.compute_sample_mean(jets)
        return jets

    def compute_sample_mean(self, jets: np.ndarray) -> float:
        return float(np.average(jets[0, : len(self.norm.weights)], weights=self.norm.weights))

    def subtract_constant(self, constant: float) -> None:
        """Change the coefficients of the first neurons, which are constant: one for each subdomain."""
        first, *others = self.networks
        count = len(first.subdomains.subdomains) if first.subdomains else 1
        if len(first.coefficients):
            unit = dataclasses.replace(
                first, parameters=first.parameters[:count], coefficients=np.ones(count)
            )
            coefficients = np.array(first.coefficients)
            coefficients[:count] -= constant / self.norm.evaluate_jets(unit)[0, 0]
            self.networks = dataclasses.replace(first, coefficients=coefficients), *others


@dataclasses.dataclass
class ResidualErrorEstimator:
    """Validates iterates, keeps them, and reports the error of the best.

    Attributes:
        smooth_modes: a few low-frequency neurons, for error components that produce little residual.
        norm_neuron_count: the default rule of the validation norm resolves about so many neurons.
        min_tile_count: the least number of validation tiles.
        confirmation_tile_count: that for an iterate which seems to meet the tolerance.
        nonsmooth_tile_count: the same for data that may be discontinuous, and so may have a small support.
        max_inherited_iterates: at most about so many iterates of a warm start's history are measured.
        max_sampled_phase: differences of iterates show a resonance of a nonlinear problem up to this phase
            across half the domain.
        mean_rule: integrates the mean of a solution that is only defined up to a constant.
        initial_residual_norm: that of the base network alone.
        target_residual_norm: the residual at which the tolerance would be met.
    """

    context: SolveContext
    stream: EquationStream
    smooth_modes: Network
    norm_neuron_count: int = 512
    formula: StabilityEstimate = StabilityEstimate()
    resonance_bound: ResonanceBound = ResonanceBound()
    min_tile_count: int = 2
    confirmation_tile_count: int = 12
    nonsmooth_tile_count: int = 64
    max_inherited_iterates: int = 16
    max_sampled_phase: float = 2 * math.pi
    mean_rule: Rule = AutomaticRule(2**16, nodes=16)
    initial_residual_norm: float = math.inf
    target_residual_norm: float = 0.0

    def __post_init__(self) -> None:
        if self.context.problem.has_branches():
            self.confirmation_tile_count = self.nonsmooth_tile_count
        self._iterates, self._superseded = list[ValidatedIterate](), list[ValidatedIterate]()
        self._start: ValidatedIterate | None = None
        self.stability = self.context.stability
        self._null_correction: tuple[Network, ...] = ()  # the same for all iterates of a system

    @property
    def best(self) -> ValidatedIterate:
        """The iterate with the least residual. The zero function counts only if it is exact or alone."""
        is_fallback = lambda iterate: not iterate.neuron_count and iterate.residual_norm > 0
        finite = [iterate for iterate in self._iterates if iterate.residual_norm < np.inf] or self._iterates
        return min(finite, key=lambda iterate: (is_fallback(iterate), iterate.residual_norm))

    @property
    def has_iterate(self) -> bool:
        return any(iterate.neuron_count and iterate.residual_norm < np.inf for iterate in self._iterates)

    def restart(
        self,
        base: tuple[Network, ...],
        inherited: Sequence[tuple[Network, ...]],
        norm_rule: Rule | None = None,
    ) -> None:
        """Measure the iterates that precede the first fit. Call it again when the equations' weights change.

        Residuals under other weights cannot be compared, so of the earlier fits only the best stays in use.

        Args:
            base: the zeroth iterate.
            inherited: the iterates of a warm start, in order of width. They compete with the fits.
            norm_rule: replaces the rule of the validation norm.
        """
        earlier = [self.best] if self.has_iterate else []
        self._start = None  # its jets belong to the previous norm
        if norm_rule is not None or not self._iterates:
            self._norm = ValidationNorm(
                self.context, self.context.criteria.norm, self.norm_neuron_count, norm_rule
            )
        superseded = self._superseded + [iterate for iterate in self._iterates if iterate not in earlier]
        self._superseded = [dataclasses.replace(iterate, norm=self._norm) for iterate in superseded]
        # The earlier iterates stay at hand until the new ones are measured, in case of Ctrl-C.
        iterates, count = self._iterates, len(self._iterates)
        self._iterates = [dataclasses.replace(iterate, norm=self._norm) for iterate in iterates]
        self.initial_residual_norm = self.validate(base).residual_norm
        indicator = self.get_indicator()
        interior_fraction = indicator.squares[indicator.is_interior].sum() / (indicator.squares.sum() or 1)
        self._source_norm = self.initial_residual_norm * math.sqrt(interior_fraction)
        for iterate in earlier:
            self.validate(iterate.networks, iterate.point_count)
        self._iterates = self._iterates[count:]
        if inherited and not earlier:
            for networks in inherited[:: -(len(inherited) // self.max_inherited_iterates + 1)][:0:-1]:
                self.validate(networks)
            self._start = self.validate(inherited[-1], tile_count=self.confirmation_tile_count)

    def measure(self, networks: Sequence[Network], tile_count: int = 0, *, relinearize: bool = True) -> float:
        """Return the residual norm on at least `tile_count` validation tiles, without keeping the iterate.

        Without `relinearize`, it is the residual of a nonlinear problem's last linearization.
        """
        tile_count = max(tile_count, self.min_tile_count)
        with np.errstate(all="ignore"):
            if relinearize:
                self.stream.linearize(networks)
            tiles = self.stream.get_validation_tiles(tile_count)
            self._residuals = self.stream.compute_residual(networks, tiles)
            residual = np.concatenate(jax.device_get(self._residuals), dtype=float)
            self._build_indicator = self.stream.prepare_indicator(residual, tile_count)
            residual_norm = float(np.linalg.norm(residual) / np.sqrt(tile_count))
        return residual_norm if np.isfinite(residual_norm) else np.inf

    def get_indicator(self) -> ErrorIndicator:
        """Return the residual that was measured last, with its location."""
        return self._build_indicator()

    def validate(
        self, networks: tuple[Network, ...], point_count: int = 0, tile_count: int = 0
    ) -> ValidatedIterate:
        """Measure an iterate that was fitted on `point_count` equations, and keep it."""
        return self.record(networks, self.measure(networks, tile_count), point_count)

    def record(
        self, networks: tuple[Network, ...], residual_norm: float, point_count: int
    ) -> ValidatedIterate:
        """Keep an iterate whose residual norm `measure` has returned."""
        has_zero_mean = self.context.null_space is not None
        iterate = ValidatedIterate(networks, residual_norm, point_count, self._norm, has_zero_mean)
        iterate.grading = self.stream.system.refinement_centers
        self._iterates.append(iterate)
        neuron_counts = [len(network.coefficients) for network in networks]
        log.debug("%s neurons on %d equations: residual %.1e", neuron_counts, point_count, residual_norm)
        return self._iterates[-1]

    def compare_with_reference(self, networks: tuple[Network, ...], residual_norm: float) -> None:
        """Measure the best iterate's error by a fit that is too wide to be returned, if that is better."""
        best = self.best
        if self.formula.min_residual_ratio * residual_norm < best.residual_norm:
            reference = dataclasses.replace(best, networks=networks, residual_norm=residual_norm)
            best.measured_error = self._measure_error(best, reference)

    def estimate(self, *, require_reference_fit: bool = False) -> ErrorReport | None:
        """Return the report on the best iterate, confirmed on more points if it meets the tolerance.

        With `require_reference_fit`, return None in place of a success that no better iterate has measured.
        """
        while (report := self._build_report([self.best])).meets_tolerance(self.context.criteria):
            if require_reference_fit and not self._find_measured_iterate():
                return None
            if self.best.is_confirmed:
                break
            self._confirm(self.best)
        return report

    def build_final_report(self) -> ErrorReport:
        """Return the report on the iterate to return, and on each one that beats all narrower ones.

        The iterate to return is the best, an earlier one whose error the best has measured, or the warm
        start if no fit is clearly better.
        """
        while not self.best.is_confirmed:
            self._confirm(self.best)
        is_met = self._build_report([self.best]).meets_tolerance(self.context.criteria)
        last, error = (is_met and self._find_measured_iterate()) or (self.best, None)
        last, error = self._prefer_start(last, error) or (last, error)
        history = list[ValidatedIterate]()
        iterates = self._superseded + self._iterates
        for iterate in sorted(iterates, key=lambda iterate: (iterate.neuron_count, iterate.residual_norm)):
            bound = history[-1].residual_norm if history else np.inf
            is_narrower = 0 < iterate.neuron_count < last.neuron_count
            if is_narrower and last.residual_norm < iterate.residual_norm < bound:
                history.append(iterate)
        if last.has_zero_mean:
            if not last.is_confirmed:
                self._remove_mean(last)
            last_jets = self._norm.evaluate_jets(*last.networks)
            for iterate in history:
                difference = self._norm.evaluate_jets(*iterate.networks) - last_jets
                iterate.subtract_constant(last.compute_sample_mean(difference))
        return self._build_report([*history, last], error)

    def _prefer_start(
        self, fit: ValidatedIterate, error: float | None
    ) -> tuple[ValidatedIterate, float] | None:
        """Return the warm start and its error, if `fit` is not clearly better and so may be worse."""
        start, ratio = self._start, self.formula.min_residual_ratio
        if start is None or start is fit or start.residual_norm > ratio * fit.residual_norm:
            return None
        error = self._estimate_error(fit) if error is None else error
        distance = self._norm.compute_distance(start.jets, fit.jets)
        start_error = max(error, distance)
        loses_tolerance = self._meets_tolerance(fit, error) and not self._meets_tolerance(start, start_error)
        return None if loses_tolerance or not distance <= ratio * error else (start, start_error)

    def _find_measured_iterate(self) -> tuple[ValidatedIterate, float] | None:
        """Return an iterate within the tolerance that the best is clearly better than, and its error.

        The error per residual varies tenfold between iterates, so the best one's estimate is safe but
        loose. The distance from the best is a sharp estimate for an earlier one.
        """
        best, comparisons = self.best, self._select_comparisons(self.best)
        if not comparisons or not comparisons[0].neuron_count:
            return None
        earlier = comparisons[0]
        if self._start is not None and earlier.residual_norm > self._start.residual_norm:
            return None
        error = math.hypot(self._measure_error(earlier, best), best.smooth_error, best.mean_error)
        return (earlier, error) if self._meets_tolerance(earlier, error) else None

    def _measure_error(self, iterate: ValidatedIterate, reference: ValidatedIterate) -> float:
        """Return the error of `iterate`, from its distance to a `reference` with a smaller residual."""
        distance = self.formula.safety_factor * self._norm.compute_distance(iterate.jets, reference.jets)
        error = math.hypot(distance, self._bound_resonant_error(reference))
        return error / (1 - reference.residual_norm / iterate.residual_norm)

    def _meets_tolerance(self, iterate: ValidatedIterate, error: float) -> bool:
        return self._build_report([iterate], error).meets_tolerance(self.context.criteria)

    def _select_comparisons(self, iterate: ValidatedIterate) -> list[ValidatedIterate]:
        others = sorted(self._iterates, key=lambda other: other.residual_norm)
        norms = np.array([other.residual_norm for other in others])
        return [
            others[i] for i in np.flatnonzero(self.formula.select_comparisons(iterate.residual_norm, norms))
        ]

    def _confirm(self, iterate: ValidatedIterate) -> None:
        """Measure `iterate` on the larger validation set, with its smooth error and its mean."""
        grading = self.stream.system.refinement_centers
        residual_norm = self.measure(iterate.networks, self.confirmation_tile_count)
        if residual_norm > self.formula.min_residual_ratio * iterate.residual_norm:
            self.min_tile_count = self.confirmation_tile_count  # fewer points miss a feature
        iterate.residual_norm = residual_norm
        iterate.smooth_error = self._estimate_smooth_error() if np.isfinite(residual_norm) else 0.0
        if np.isfinite(residual_norm):
            self._update_linearized_stability()
        if iterate.has_zero_mean:
            self._remove_mean(iterate)
        self._project_off_null_modes(iterate)
        # A residual that fell only because its weights did would give too small a stability constant.
        iterate.grading = grading
        for other in sorted(self._iterates, key=lambda other: other.residual_norm):
            if other.grading is not grading and other in self._select_comparisons(iterate):
                other.residual_norm = min(other.residual_norm, self.measure(other.networks))
                other.grading = grading
        # Set last, so that the final report repeats a confirmation that a timeout or Ctrl-C interrupted.
        iterate.is_confirmed = True

    def _update_linearized_stability(self) -> None:
        """Assume an unknown margin if the last linearization of a scalar equation has short waves."""
        domain, analysis = self.context.problem.domain, self.stream.system.analysis
        is_scalar_equation = analysis.structure and analysis.structure.component_orders.tolist() == [2]
        if analysis.linear or not (analysis.density or is_scalar_equation):
            return
        with np.errstate(all="ignore"):
            wavenumber = self.stream.system.measure_wavenumber(np.random.default_rng(0))
        self.stability = self.context.stability
        if self.max_sampled_phase < wavenumber * domain.half_widths.max() < np.inf:
            ball_volume = Ball(domain.center, wavenumber / (2 * np.pi)).volume
            self.stability = Stability(1.0, 1.0, math.ceil(ball_volume * domain.volume))  # Weyl's law

    def _remove_mean(self, iterate: ValidatedIterate) -> None:
        domain, partition = self.context.problem.domain, self.stream.system.partition

        def compute_mean() -> float:
            subdomains = partition.subdomains if partition else [domain]
            nodes = concatenate_nodes(self.mean_rule.interior(part, self.context.rng) for part in subdomains)
            return float(
                np.average(sum_network_jets(iterate.networks, nodes.points.T, 0)[0], weights=nodes.weights)
            )

        iterate.subtract_constant(compute_mean())
        if self.context.criteria.norm == "L2":  # the energy norm does not see a constant
            iterate.mean_error = abs(compute_mean()) * np.sqrt(domain.volume)

    def _project_off_null_modes(self, iterate: ValidatedIterate) -> None:
        analysis = self.stream.system.analysis
        if analysis.structure and analysis.structure.null_modes and np.isfinite(iterate.residual_norm):
            tolerance = self.context.criteria.compute_tolerance(
                self._norm.compute_centered_norm(iterate.jets)
            )
            projection = NullSpaceProjection(
                analysis.structure.null_modes, analysis.partition, self.context.rng
            )
            correction, iterate.mean_error = projection.compute_correction(iterate.networks, tolerance)
            self._null_correction = (correction,)

    def _estimate_smooth_error(self) -> float:
        """Solve the residual equation on the smooth modes, and return the norm of that correction."""
        modes, tiles = self.smooth_modes, self.stream.get_validation_tiles(len(self._residuals))
        coefficients = self.stream.fit_residual(modes, tiles, self._residuals)
        jets = self._norm.evaluate_jets(dataclasses.replace(modes, coefficients=coefficients))
        if self.context.null_space is None:
            return self._norm.compute_distance(0 * jets, jets)
        return self._norm.compute_centered_norm(jets)

    def _build_report(self, history: list[ValidatedIterate], known_error: float | None = None) -> ErrorReport:
        last, domain = history[-1], self.context.problem.domain
        error = self._estimate_error(last) if known_error is None else known_error
        errors = np.array(
            [np.hypot(self._norm.compute_distance(it.jets, last.jets), error) for it in history]
        )
        correction = self._null_correction
        snapshots = [
            Snapshot(join_networks(it.networks + correction, domain), it.residual_norm**2 / 2)
            for it in history
        ]
        report = build_error_report(snapshots, errors, len(history) - 1, self._norm, last.jets)
        report = report._replace(point_count=last.point_count)
        if known_error is not None:
            return report
        tolerance = self.context.criteria.compute_tolerance(report.centered_norm)
        self.target_residual_norm = last.residual_norm * tolerance / error if error else 0.0
        # Where the error exceeds the iterate, the true solution is about as large as the error.
        scale = min(1.0, self.formula.max_relative_error / (report.estimate or 1))
        return report._replace(
            entries=[e._replace(error_estimate=scale * e.error_estimate) for e in report.entries]
        )

    def _estimate_error(self, iterate: ValidatedIterate) -> float:
        """Return the root sum of squares of the stability estimate and the errors that it cannot show."""
        comparisons = self._select_comparisons(iterate)
        other_norms = np.array([np.inf, *(other.residual_norm for other in comparisons)])
        distances = [self._norm.compute_distance(other.jets, iterate.jets) for other in comparisons]
        norm = self._norm.compute_norm(iterate.jets)
        error = self.formula.estimate_error(
            iterate.residual_norm, other_norms, np.array([0, *distances]), norm
        )
        error = iterate.measured_error if iterate.measured_error < np.inf else error
        error = max(error, self._measure_scatter(iterate))
        coefficients = np.concatenate([network.coefficients for network in iterate.networks])
        coefficient_norm = np.linalg.norm(coefficients)
        rounding_error = compute_cancellation_error(coefficient_norm) * self._compute_unit_norm(iterate)
        resonant_error = self._bound_resonant_error(iterate)
        return math.hypot(error, rounding_error, iterate.smooth_error, iterate.mean_error, resonant_error)

    def _measure_scatter(self, iterate: ValidatedIterate) -> float:
        """Return the error that the distances to iterates with about the same residual show.

        Once the residual stalls, the error may be much smoother than that of the iterates before.
        """
        max_norm = self.formula.min_residual_ratio * iterate.residual_norm
        peers = [
            other
            for other in self._iterates
            if other is not iterate and other.neuron_count and other.residual_norm < max_norm
        ]
        ratios = (
            self._norm.compute_distance(other.jets, iterate.jets)
            / (other.residual_norm + iterate.residual_norm)
            for other in peers
        )
        return self.formula.safety_factor * max(ratios, default=0.0) * iterate.residual_norm if peers else 0.0

    def _compute_unit_norm(self, iterate: ValidatedIterate) -> float:
        """Return the norm of the constant 1."""
        return self._norm.compute_norm(np.eye(len(iterate.jets), 1) + np.zeros_like(iterate.jets))

    def _bound_resonant_error(self, iterate: ValidatedIterate) -> float:
        if not self.stability.mode_count:
            return 0.0
        weights = self._norm.weights
        compute_l2_norm = lambda jets: math.sqrt(weights @ jets[0, : len(weights)] ** 2)
        sampled_constants = [
            compute_l2_norm(other.jets - iterate.jets) / other.residual_norm
            for other in self._iterates
            if self.formula.min_residual_ratio * iterate.residual_norm < other.residual_norm < np.inf
        ]
        amplification = self.resonance_bound.compute_amplification(
            self.stability,
            self._source_norm,
            compute_l2_norm(iterate.jets),
            max(sampled_constants, default=0.0),
        )
        norm_ratio = self._compute_unit_norm(iterate) / math.sqrt(weights.sum())
        return amplification * iterate.residual_norm * norm_ratio
