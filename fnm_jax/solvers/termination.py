"""The termination rule: whether a solve ends at an error report, and with which result."""

from typing import Any

import numpy as np

from fnm_jax.context.rounding_error import (
    ROUNDING_MARGIN,
    STAGNATED_ROUNDING_MARGIN,
    is_balanced,
    is_numerically_constant,
)
from fnm_jax.context.solve_context import SolveContext
from fnm_jax.estimators.report import ErrorReport
from fnm_jax.networks.network import evaluate_network_jets
from fnm_jax.quadrature.automatic import PROBE_RULE
from fnm_jax.runtime.arrays import xp
from fnm_jax.runtime.compiled import get_machine_epsilon, get_working_dtype
from fnm_jax.solution.solution import Result
from fnm_jax.solvers.systems import solves_as_constant


def decide_termination(context: SolveContext, report: ErrorReport) -> Result | None:
    """Return the result with which a discretization ends at `report`, or None if it should continue."""
    criteria = context.criteria
    tolerance = criteria.compute_tolerance(report.centered_norm)
    is_met = report.meets_tolerance(criteria)
    if not (is_met or report.is_final or report.stagnated):
        return None
    if not criteria.has_tolerance:
        return Result.successful
    result = classify_error(
        report.error,
        tolerance,
        report.centered_norm,
        report.rounding_floor,
        is_stagnated=report.stagnated,
        balances_load=is_met and report.error > tolerance and _is_constant_solution(context, report),
    )
    return Result(int(result))


def classify_error(
    error: Any,
    tolerance: Any,
    centered_norm: Any,
    rounding_floor: Any,
    *,
    is_stagnated: Any,
    balances_load: Any,
) -> Any:
    """Return the `Result` of a solve that ends at this iterate, as an integer. The arguments may be traced.

    Args:
        error: the iterate's absolute error estimate.
        tolerance: the absolute error allowed.
        centered_norm: its ‖u − mean u‖.
        rounding_floor: the absolute error that rounding alone causes.
        is_stagnated: whether more neurons would not reach the tolerance.
        balances_load: whether its mean solves the problem. This matters only if it is numerically constant.
    """
    is_finite = xp.isfinite(error) & xp.isfinite(centered_norm)
    is_constant = is_numerically_constant(centered_norm, error, rounding_floor)
    is_accurate = (error <= tolerance) | is_constant & balances_load
    if get_working_dtype() == np.float32:
        # Derivatives and projections lose digits far above the rounding floor.
        half_precision = xp.where(is_stagnated, get_machine_epsilon() ** 0.5 * centered_norm, 0.0)
        rounding_level = xp.maximum(ROUNDING_MARGIN * rounding_floor, half_precision)
    else:
        rounding_level = xp.where(is_stagnated, STAGNATED_ROUNDING_MARGIN, ROUNDING_MARGIN) * rounding_floor
    is_rounding_limited = is_constant | (tolerance < rounding_floor) | (error <= rounding_level)
    result = xp.where(is_stagnated, int(Result.stagnated), int(Result.width_reached))
    result = xp.where(is_rounding_limited, int(Result.rounding_reached), result)
    result = xp.where(is_accurate, int(Result.successful), result)
    return xp.where(is_finite, result, int(Result.stagnated))


def _is_constant_solution(context: SolveContext, report: ErrorReport) -> bool:
    """Return whether a numerically constant iterate balances the load, or has lost its shape to rounding."""
    if context.system_analysis is not None:
        return solves_as_constant(context.system_analysis, report.entries[report.best].network)
    form = context.problem.sample(PROBE_RULE, context.rng).remove_penalties()
    center = context.problem.domain.center[:, None]
    constant = evaluate_network_jets(report.entries[report.best].network, center, 0).item()
    unit_jets = np.zeros(form.load.shape) + np.eye(len(form.load), 1)
    load, residual = (np.asarray(form.residual(value * unit_jets).weights) for value in (0, constant))
    return bool(is_balanced(residual, load))
