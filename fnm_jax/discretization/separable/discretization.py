"""The separable discretization: sweeps that raise the rank, and refinement of the one-dimensional meshes."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fnm_jax.context.rounding_error import CONSTANT_FLOOR_RATIO
from fnm_jax.context.solve_context import SolveContext
from fnm_jax.discretization.interface import Discretization
from fnm_jax.discretization.separable.assembly import ROUNDING_RTOL, ProductSpace
from fnm_jax.discretization.separable.compression import compress_form
from fnm_jax.discretization.separable.data_error import describe_data_failure
from fnm_jax.discretization.separable.estimator import Measurement, SeparableEstimator
from fnm_jax.discretization.separable.options import FORMULATION, SeparableOptions
from fnm_jax.discretization.separable.point_values import POINT_FAILURE
from fnm_jax.discretization.separable.terms import ProductsUnavailableError, SeparableForm
from fnm_jax.estimators.report import MAX_RELATIVE_ERROR, ErrorReport
from fnm_jax.linalg.trains import algebra
from fnm_jax.linalg.trains.alternating import sweep_both_ways
from fnm_jax.linalg.trains.cross import STRICT_MARGIN, CrossApproximator
from fnm_jax.linalg.trains.functions import FunctionTrain, merge_meshes
from fnm_jax.linalg.trains.networks import build_network, extract_function
from fnm_jax.solution.records import HistoryEntry

FormBuilder = Callable[[SolveContext, CrossApproximator, float], SeparableForm]


class SeparableState(NamedTuple):
    """The state of `SeparableDiscretization`.

    Attributes:
        function: the iterate, or the warm start.
        space, enriched_space: those of the last step, or None before the first.
        measurements: those of the steps since the data was last compressed.
        is_data_final: whether a smaller tolerance would not improve the compression.
    """

    form: SeparableForm
    function: FunctionTrain | None
    space: ProductSpace | None = None
    enriched_space: ProductSpace | None = None
    measurements: tuple[Measurement, ...] = ()
    is_data_final: bool = False
    report: ErrorReport | None = None


class SeparableDiscretization(Discretization[SeparableState]):
    """The Galerkin method on a tensor train. The data is compressed to trains, so all integrals are exact.

    Args:
        context: the solve.
        options: the tuning values.
        build_form: compresses the data to a relative tolerance.

    Raises:
        ProductsUnavailableError: the problem does not suit products, or with a strict approximator, its data
            does not compress.
    """

    formulation = FORMULATION

    def __init__(
        self, context: SolveContext, options: SeparableOptions, build_form: FormBuilder = compress_form
    ) -> None:
        self._context = context
        self._options = options
        self._build_form = build_form
        self._estimator = SeparableEstimator(context, options.safety_factor, options.point_control)
        self.covered_features = context.features
        form = build_form(context, options.approximator, options.get_data_rtol(context))
        if context.criteria.norm == "energy" and (form.has_advection or form.min_reaction < 0):
            raise ProductsUnavailableError("`norm` is 'energy', with `advection` or a negative `reaction`")
        if form.diffusion_contrast > options.max_contrast:
            raise ProductsUnavailableError(f"the contrast of `diffusion` exceeds {options.max_contrast:g}")
        start = None if context.start is None else extract_function(context.start.network)
        self._initial_state = SeparableState(form, start)

    def init(self) -> SeparableState:
        return self._initial_state

    def step(self, state: SeparableState) -> SeparableState:
        self._context.monitor.check_deadline()
        atol = self._get_truncation_tolerance(state)
        state = self._adapt(state, atol)
        space = state.space
        assert space is not None
        assert state.enriched_space is not None
        unknown = space.build_zero() if state.function is None else space.interpolate(state.function)
        unknown = algebra.truncate(unknown, atol=atol / 10, rtol=ROUNDING_RTOL)
        sweep_options = self._options.build_sweep_options(self._context, algebra.get_max_rank(unknown), atol)
        unknown = sweep_both_ways(space.system, unknown, sweep_options)
        function = space.build_function(unknown)
        max_rank = sweep_options.max_rank
        cores = algebra.truncate(function.cores, atol=atol / 10, rtol=ROUNDING_RTOL, max_rank=max_rank)
        function = function._replace(cores=cores)
        previous = state.measurements[-1] if state.measurements else None
        measurement = self._estimator.measure(state.enriched_space, function, previous)
        if measurement.point_excess > 1 and state.form.is_kronecker_sum:
            measurement = self._correct_point_values(state, unknown, measurement, max_rank)
        state = state._replace(function=function, measurements=(*state.measurements, measurement))
        if previous is None and not state.form.is_kronecker_sum:
            return state  # the estimate is not calibrated yet
        self._context.monitor.has_solution = True
        return state._replace(report=self._build_report(state, max_rank))

    def get_report(self, state: SeparableState) -> ErrorReport | None:
        return state.report

    def finalize(self, state: SeparableState) -> ErrorReport | None:
        return state.report

    def explain_failure(self, state: SeparableState) -> str | None:
        last = state.measurements[-1] if state.measurements else None
        if last and last.point_excess > 1:
            return POINT_FAILURE
        return describe_data_failure(last.data_name) if last and last.data_error >= last.error / 2 else None

    def _correct_point_values(
        self, state: SeparableState, unknown: algebra.Train, swept: Measurement, max_rank: int
    ) -> Measurement:
        """Return the measurement of a direct solution if that is better. `unknown` is that of the sweeps."""
        assert state.space is not None
        assert state.enriched_space is not None
        rtol = self._options.truncation_fraction * swept.error / (algebra.compute_norm(unknown) or 1.0)
        function = self._options.point_control.solve(state.space, unknown, rtol, max_rank)
        if algebra.get_max_rank(function.cores) > max_rank:
            return swept
        corrected = self._estimator.measure(state.enriched_space, function, None)
        return min(swept, corrected, key=lambda measurement: measurement.reported_error)

    def _get_truncation_tolerance(self, state: SeparableState) -> float:
        """Return the L² norm that truncation may remove in the next step."""
        if not state.measurements:
            return 0.0
        last = state.measurements[-1]
        reduction = last.target / (last.error - last.data_error or 1.0)
        residuals = [measurement.residual for measurement in state.measurements]
        return self._options.get_truncation_tolerance(residuals, last.l2_residual, reduction)

    def _adapt(self, state: SeparableState, atol: float) -> SeparableState:
        """Return `state` with the data and the spaces of the next step."""
        options = self._options
        if state.space is None or state.function is None:
            meshes = options.build_initial_meshes(state.form, state.function)
        else:
            last, space = state.measurements[-1], state.space
            meshes = list(space.meshes)
            if last.error - last.data_error > options.max_reduction * last.target:
                meshes = options.refiner.refine(state.function, options.tail_ratio * atol)
            max_data_error = max(options.max_data_fraction * last.tolerance, last.error / 10)
            # A new form discards the measurements, so it waits for a report that the time limit can return.
            if last.data_error > max_data_error and not state.is_data_final and state.report is not None:
                state = self._compress_again(state)
            if state.form is not space.form:
                meshes = [
                    *map(merge_meshes, zip(meshes, options.build_initial_meshes(state.form), strict=True))
                ]
            elif meshes == list(space.meshes):
                return state
        enriched_space = ProductSpace(state.form, list(map(options.refiner.enrich, meshes)))
        return state._replace(space=ProductSpace(state.form, meshes), enriched_space=enriched_space)

    def _compress_again(self, state: SeparableState) -> SeparableState:
        """Lower the data's tolerance, unless the compression has already missed the current one."""
        last, form = state.measurements[-1], state.form
        achieved_rtol = form.measure_relative_error()
        if achieved_rtol > STRICT_MARGIN * form.rtol or form.rtol <= ROUNDING_RTOL:
            return state._replace(is_data_final=True)
        reduction = self._options.max_data_fraction / 4 * last.tolerance / last.data_error
        rtol = max(min(achieved_rtol or form.rtol, form.rtol) * reduction, ROUNDING_RTOL)
        approximator = dataclasses.replace(self._options.approximator, is_strict=False)
        return state._replace(form=self._build_form(self._context, approximator, rtol), measurements=())

    def _build_report(self, state: SeparableState, max_rank: int) -> ErrorReport:
        """Add the iterate to the entries. Those that are neither narrower nor more accurate are dropped."""
        assert state.space is not None
        options, last, volume = self._options, state.measurements[-1], self._context.problem.domain.volume
        network = build_network(last.function)
        rank = len(network.coefficients)
        self._context.update_progress(rank)
        is_constant = last.centered_norm <= CONSTANT_FLOOR_RATIO * last.rounding_floor
        scale = last.function.compute_norm() if is_constant else last.centered_norm
        error = last.reported_error
        estimate = min(error / scale, MAX_RELATIVE_ERROR) if scale else MAX_RELATIVE_ERROR * bool(error)
        energy = volume * state.space.compute_objective(last.function)
        rows = [(HistoryEntry(network, energy, estimate), error * math.sqrt(volume))]
        # The values at points of an earlier iterate are no better, but may not have been measured.
        earlier = state.report if last.point_excess <= 1 else None
        for entry, earlier_error in zip(*earlier[:2], strict=True) if earlier else ():
            # An iterate that had missed a part of the solution keeps at least its relative error.
            scaled_error = max(earlier_error, entry.error_estimate * scale * math.sqrt(volume))
            if len(entry.network.coefficients) < rank or scaled_error < rows[0][1]:
                rows.append((entry, scaled_error))
        rows.sort(key=lambda row: (len(row[0].network.coefficients), -row[1]))
        errors = np.array([error for _, error in rows])
        residuals = [measurement.residual for measurement in state.measurements]
        is_rank_limited = rank >= max_rank and options.is_slow(residuals)
        is_slow = options.is_slow(residuals, options.max_slow_steps) and not is_rank_limited
        is_data_limited = state.is_data_final and last.data_error > max(last.tolerance, last.error / 2)
        return ErrorReport(
            [entry for entry, _ in rows],
            errors,
            int(errors.argmin()),
            last.centered_norm * math.sqrt(volume),
            last.rounding_floor * math.sqrt(volume),
            0.0,
            stagnated=is_slow or is_data_limited or last.error <= 2 * last.rounding_floor,
            is_final=is_rank_limited,
            point_count=state.space.point_count,
        )
