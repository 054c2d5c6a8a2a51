"""The error estimate and the result code of a traced solve."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from fnm_jax.context.rounding_error import (
    CONSTANT_FLOOR_RATIO,
    compute_cancellation_error,
    compute_residual_floor,
    compute_rounding_floor,
    is_balanced,
)
from fnm_jax.estimators.residual import StabilityEstimate
from fnm_jax.forms.equations import Derivative, Equations
from fnm_jax.runtime.arrays import Array
from fnm_jax.runtime.compiled import get_machine_epsilon
from fnm_jax.solution.solution import Result
from fnm_jax.solvers.termination import classify_error
from fnm_jax.solvers.traced.stability import is_singular


class TracedNorm(NamedTuple):
    """The L² norm on a fixed quadrature rule.

    Attributes:
        points: shape (d, points), with a last row of labels if there are subdomains.
        weights: shape (points,).
        base_values: the values of the fixed network that each fit is added to.
    """

    points: Array
    weights: Array
    base_values: Array
    component_weights: Array | None = None  # `weights` on each component's points: (components, points)

    def compute_means(self, values: Array) -> Array:
        """Return, for each point, the mean of `values` over the points of its component."""
        weights = self.weights[None] if self.component_weights is None else self.component_weights
        return (weights @ values / weights.sum(axis=1)) @ jnp.sign(weights)

    def build_equations(self) -> Equations:
        """Return equations whose residuals are the values of a fit plus `base_values`."""
        return Equations(self.points, (Derivative(-np.ones((1, 1)), 0),), self.base_values)

    def compute_norm(self, values: Array) -> Array:
        """Return the norm along the last axis of `values`."""
        return jnp.sqrt(values**2 @ self.weights)


class TracedTolerance(NamedTuple):
    """The stopping criteria as arrays, so that new values compile nothing.

    Attributes:
        rtol, atol: the error may be `atol` + `rtol` ‖u − `mean_weight` · mean u‖.
        mean_weight: 1 for a solution, and 0 for a tangent.
        residual_noise: a residual norm of at most this meets the tolerance too.
        keeps_last: 1 to return the last level, and 0 to return the one with the least residual.
        stability_constants: for each level, its error is at least this times its residual norm. Zero means
            not estimated, and infinity that no level resolves the operator's wavelength.
    """

    rtol: Array
    atol: Array
    mean_weight: Array
    residual_noise: Array
    keeps_last: Array
    stability_constants: Array

    @property
    def has_tolerance(self) -> Array:
        return self.rtol + self.atol > 0


class FitMeasurement(NamedTuple):
    """What validation has measured of one level's fit.

    Attributes:
        residual_norm: on validation points. It is infinite for a member that skipped the level.
        residual_bias: |Σ r| / Σ |r| over those points.
        values: at the points of the `TracedNorm`.
        coefficient_norm: the Euclidean norm of the coefficients.
        mean_error: the norm of the fit's mean, where that must be zero.
        equation_count: the number of training equations.
    """

    residual_norm: Array
    residual_bias: Array
    values: Array
    coefficient_norm: Array
    mean_error: Array
    equation_count: Array


class FitHistory(NamedTuple):
    """The latest fits, each with a clearly smaller residual than the one before.

    Attributes:
        residual_norms: shape (fits,).
        values: shape (fits, points), at the points of the `TracedNorm`.
    """

    residual_norms: Array
    values: Array


class ConvergenceStatus(NamedTuple):
    """The assessment of one level, or of all levels along a first axis.

    Attributes:
        residual_norm: infinite if the level was skipped or its fit is not finite.
        error_estimate: the estimated relative error.
        amplification: a lower bound on ‖v‖/‖Lv‖ for its fit v.
        result: the `Result` of a solve that ends at this level.
        is_final: whether no further level is needed.
    """

    residual_norm: Array
    error_estimate: Array
    amplification: Array
    result: Array
    is_final: Array

    @staticmethod
    def build_empty(level_count: int) -> "ConvergenceStatus":
        infinities = jnp.full(level_count, jnp.inf, float)
        results = jnp.full(level_count, int(Result.invalid_data), int)
        return ConvergenceStatus(
            infinities, infinities, jnp.zeros(level_count), results, jnp.zeros(level_count, bool)
        )


@dataclasses.dataclass(frozen=True)
class TracedErrorEstimator:
    """Estimates the error of each level's fit from its validation residual and the earlier fits.

    Attributes:
        norm: the norm of the error.
        tolerance: the stopping criteria.
        constant_image: the left-hand side of each validation equation for u = 1.
        target: the right-hand side of each validation equation.
        formula: turns residuals into an error.
        first_fit_safety_factor: multiplies an estimate that rests on the zero function alone, which is a
            poor sample of the stability constant. Tangents have their own margin.
        max_residual_bias: pure Neumann data is incompatible if the residual's bias exceeds this. The
            residual of compatible data integrates to zero; that of other data tends to one sign.
    """

    norm: TracedNorm
    tolerance: TracedTolerance
    constant_image: Array
    target: Array
    formula: StabilityEstimate = StabilityEstimate()
    first_fit_safety_factor: float = 3.0
    max_residual_bias: float = 0.9

    def start_history(self) -> FitHistory:
        """Return the history that holds only the zero fit."""
        length = 1 + self.formula.comparison_count
        residual_norms = jnp.full(length, jnp.linalg.norm(self.target))
        return FitHistory(residual_norms, jnp.tile(self.norm.base_values, (length, 1)))

    def extend_history(self, history: FitHistory, fit: FitMeasurement, restarts: Array) -> FitHistory:
        """Append `fit` if it is clearly the best. If it `restarts` the comparison, append it twice."""
        is_better = self.formula.min_residual_ratio * fit.residual_norm < history.residual_norms[-1]
        append_if = lambda flag, old, new: jnp.where(flag, jnp.concatenate([old[1:], new[None]]), old)

        def append_entry(old: Array, new: Array) -> Array:
            extended = append_if(is_better, old, new)
            return append_if(is_better & restarts, extended, new)

        return FitHistory(
            append_entry(history.residual_norms, fit.residual_norm), append_entry(history.values, fit.values)
        )

    def assess(self, fit: FitMeasurement, history: FitHistory, level_index: Array) -> ConvergenceStatus:
        """Estimate the error of the `fit` on level `level_index`, and classify it."""
        norm, criteria = self.norm, self.tolerance
        mean = jnp.average(fit.values, weights=norm.weights)
        fit_norm = norm.compute_norm(fit.values)
        centered_norm = norm.compute_norm(fit.values - criteria.mean_weight * norm.compute_means(fit.values))
        floor = compute_rounding_floor(fit_norm)
        constant = criteria.stability_constants[level_index]
        error = jnp.maximum(floor, self._estimate_error(fit, history, fit_norm, constant))
        is_widest = level_index == len(criteria.stability_constants) - 1
        is_converging = self.formula.min_residual_ratio * fit.residual_norm < history.residual_norms[-1]
        result = classify_error(
            error,
            criteria.atol + criteria.rtol * centered_norm,
            centered_norm,
            floor,
            is_stagnated=~(is_widest & is_converging),
            balances_load=is_balanced(self.target - mean * self.constant_image, self.target),
        )
        is_met = (result == Result.successful) | (fit.residual_norm <= criteria.residual_noise)
        target_norm = jnp.linalg.norm(self.target)
        is_exhausted = fit.residual_norm <= compute_residual_floor(target_norm)
        is_incompatible = self._is_incompatible(fit, target_norm)
        result = jnp.where(is_met, int(Result.successful), result)
        scale = jnp.where(centered_norm > CONSTANT_FLOOR_RATIO * floor, centered_norm, fit_norm)
        estimate = jnp.minimum(self.formula.max_relative_error, error / jnp.where(scale > 0, scale, 1.0))
        return ConvergenceStatus(
            jnp.where(jnp.isnan(fit.residual_norm), jnp.inf, fit.residual_norm),
            estimate,
            jnp.nan_to_num(fit_norm / (target_norm + fit.residual_norm), posinf=0.0),
            jnp.where(is_incompatible, int(Result.invalid_data), result),
            (is_met | is_exhausted) & criteria.has_tolerance,
        )

    def select_level(self, statuses: ConvergenceStatus) -> tuple[Array, Array, Array]:
        """Return the index of the level to keep, its relative error estimate, and the result code."""
        residual_norms, results = statuses.residual_norm, statuses.result
        last = (residual_norms < jnp.inf).sum().clip(1) - 1
        keeps_last = (results[last] == Result.successful) | (self.tolerance.keeps_last > 0)
        best = jnp.where(keeps_last, last, residual_norms.argmin())
        is_valid = (residual_norms[best] < jnp.inf) & (results[best] != Result.invalid_data)
        is_valid &= ~is_singular(self.tolerance.stability_constants.max())
        result = jnp.where(self.tolerance.has_tolerance, results[best], int(Result.successful))
        return (
            best,
            jnp.where(is_valid, statuses.error_estimate[best], jnp.nan),
            jnp.where(is_valid, result, int(Result.invalid_data)),
        )

    def _is_incompatible(self, fit: FitMeasurement, target_norm: Array) -> Array:
        """Return whether the data violates the compatibility condition. A tangent's data is not tested."""
        has_null_space = (self.constant_image == 0).all() & (self.tolerance.mean_weight > 0)
        is_significant = fit.residual_norm > get_machine_epsilon() ** 0.5 * target_norm
        return has_null_space & is_significant & (fit.residual_bias > self.max_residual_bias)

    def _estimate_error(
        self, fit: FitMeasurement, history: FitHistory, fit_norm: Array, constant: Array
    ) -> Array:
        """Return the absolute error of `fit`, given its level's stability `constant`."""
        other_norms = history.residual_norms
        is_first_fit = (other_norms[-1] == other_norms[0]) & (self.tolerance.mean_weight > 0)
        distances = self.norm.compute_norm(history.values - fit.values[None])
        distances *= jnp.where(is_first_fit, self.first_fit_safety_factor, 1.0)
        residual_error = self.formula.estimate_error(fit.residual_norm, other_norms, distances, fit_norm)
        resonance_error = jnp.where(constant < jnp.inf, constant * fit.residual_norm, jnp.inf)
        residual_error = jnp.maximum(residual_error, jnp.where(constant > 0, resonance_error, 0.0))
        unit_norm = jnp.sqrt(self.norm.weights.sum())
        cancellation_error = compute_cancellation_error(fit.coefficient_norm) * unit_norm
        # If the operator nearly annihilates constants, the residual's sampling noise shifts the solution.
        stiffness = jnp.linalg.norm(self.constant_image) / unit_norm
        shift_error = jnp.where(
            stiffness > 0, fit.residual_norm / stiffness / jnp.sqrt(fit.equation_count), 0.0
        )
        return jnp.linalg.norm(jnp.array([residual_error, cancellation_error, shift_error, fit.mean_error]))
