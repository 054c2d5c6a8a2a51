"""Parabolic problems on a box with time-independent data, on tensor trains."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fnm_jax.context.rounding_error import CONSTANT_FLOOR_RATIO, compute_rounding_floor
from fnm_jax.context.solve_context import SolveContext
from fnm_jax.discretization.interface import Discretization
from fnm_jax.discretization.separable.assembly import MAX_SUM_RANK, ROUNDING_RTOL, ProductSpace
from fnm_jax.discretization.separable.compression import FormCompressor
from fnm_jax.discretization.separable.data_error import DataErrorEstimator, describe_data_failure
from fnm_jax.discretization.separable.options import FORMULATION, SeparableOptions
from fnm_jax.discretization.separable.point_values import POINT_FAILURE
from fnm_jax.discretization.separable.propagators import (
    Evolution,
    KrylovPropagatorBuilder,
    list_exponential_sums,
)
from fnm_jax.estimators.report import MAX_RELATIVE_ERROR, ErrorReport
from fnm_jax.inputs import data
from fnm_jax.inputs.data import Data
from fnm_jax.linalg.trains import algebra
from fnm_jax.linalg.trains.functions import FunctionTrain, merge_meshes
from fnm_jax.linalg.trains.networks import build_network
from fnm_jax.solution.records import HistoryEntry

# The reference solution's truncations are this fraction of the iterate's.
REFERENCE_RTOL_RATIO = 0.2
# A propagator truncates at a fraction of its tolerance, which may thus be this multiple of a sweep's.
PROPAGATOR_RTOL_RATIO = 4.0
# The data's errors are taken to act for at most this many of the slowest decay times.
MAX_DECAY_TIMES = 30.0


class TransientIterate(NamedTuple):
    """The state after one step. `snapshots` and `estimates` have an entry for each time after the first.

    Attributes:
        evaluate: maps the time since the start to the solution.
        estimates: relative errors.
        relative_tolerance: the smallest ratio of the allowed error to the norm of a snapshot.
        relative_error: the largest ratio of the error to that norm, without the data's error.
        distances: for each step so far, the largest ratio of that error to the tolerance.
        failure_cause: what limits the accuracy, if that is known.
    """

    evaluate: Callable[[float], FunctionTrain]
    snapshots: list[FunctionTrain]
    estimates: np.ndarray
    relative_tolerance: float
    relative_error: float
    distances: tuple[float, ...]
    failure_cause: str | None
    report: ErrorReport
    is_complete: bool = True  # `run_block_solver` reads this


class SeparableTransientDiscretization(Discretization[TransientIterate | None]):
    """A step solves mass · ∂ₜu + Lu = f twice, the second time on finer meshes and with finer truncation.

    Attributes:
        initial_function: the compressed initial value, with the relative error `initial_error`.
        selected: the last iterate.
    """

    formulation = FORMULATION

    def __init__(
        self, context: SolveContext, options: SeparableOptions, mass: Data, initial: Data, times: np.ndarray
    ) -> None:
        self.context = context
        self.covered_features = context.features
        self.selected: TransientIterate | None = None
        self._options = options
        self._durations = times[1:] - times[0]
        compressor = FormCompressor(context, options.approximator, options.get_data_rtol(context) / 100)
        self._mass_term = compressor.compress_field("mass", mass)
        self._initial_term = compressor.compress_field("initial", initial)
        self.initial_function = self._initial_term.build_scaled_coefficient()
        self._form = compressor.compress()._replace(auxiliary_terms=(self._mass_term, self._initial_term))
        probes = compressor.draw_probes("mass")
        self._min_mass = float(data.sample("mass", mass, probes).min())
        self._initial_norm = self.initial_function.compute_norm()
        approximation = self._initial_term.approximation
        self.initial_error = 0.0 if approximation is None else approximation.error / (self._initial_norm or 1)

    def init(self) -> None:
        return None

    def step(self, state: TransientIterate | None) -> TransientIterate:
        options = self._options
        if state is None:
            rtol, meshes = options.max_reduction / 3, options.build_first_meshes(self.context, self._form)
        else:
            reduction = state.relative_tolerance / (state.relative_error or 1)
            rtol = options.get_truncation_tolerance(state.distances, state.relative_error, reduction)
            rtol *= PROPAGATOR_RTOL_RATIO
            refine = lambda snapshot: options.refiner.refine(snapshot, rtol * snapshot.compute_norm())
            meshes = [*map(merge_meshes, zip(*map(refine, state.snapshots), strict=True))]
        rtol = max(rtol, ROUNDING_RTOL / REFERENCE_RTOL_RATIO)
        evaluate = self._solve(ProductSpace(self._form, meshes), rtol, is_reference=False)
        enriched_space = ProductSpace(self._form, list(map(options.refiner.enrich, meshes)))
        evaluate_reference = self._solve(enriched_space, REFERENCE_RTOL_RATIO * rtol, is_reference=True)
        self.selected = self._measure(evaluate, evaluate_reference, enriched_space, state)
        return self.selected

    def get_report(self, state: TransientIterate | None) -> ErrorReport | None:
        return None if state is None else state.report

    def explain_failure(self, state: TransientIterate | None) -> str | None:
        return None if state is None else state.failure_cause

    def _solve(
        self, space: ProductSpace, rtol: float, *, is_reference: bool
    ) -> Callable[[float], FunctionTrain]:
        """Return the map from the time since the start to the solution in `space`."""
        mass_term, builder = self._mass_term, KrylovPropagatorBuilder()
        max_rank = self._options.get_max_rank(self.context)
        if is_reference:  # a limit that bound both solutions would hide its error
            max_rank, builder = MAX_SUM_RANK, KrylovPropagatorBuilder(max_size=3 * builder.max_size // 2)
        initial_load = space.apply_to_remainder(mass_term, self.initial_function)
        mass = space.assemble_operator(mass_term)
        evolution = Evolution(
            space.system, mass, mass_term.compute_mean(), initial_load, self._durations, rtol
        )

        def build_snapshot(unknown: algebra.Train) -> FunctionTrain:
            function = space.build_function(unknown)
            return function._replace(
                cores=algebra.truncate(function.cores, rtol=rtol / 10, max_rank=max_rank)
            )

        def propagate_exactly(duration: float) -> FunctionTrain:
            sums, control = list_exponential_sums(evolution, duration), self._options.point_control
            terms = [term for item in sums for term in item.list_terms()]
            unknown = algebra.sum_trains(terms, rtol / 4, MAX_SUM_RANK)[0]
            snapshot = build_snapshot(unknown)
            if control.compare_with_sums(space, snapshot, sums, rtol * snapshot.compute_norm()) <= 1:
                return snapshot
            corrected = control.compress(space, sums, unknown, rtol / 4, max_rank)
            return corrected if algebra.get_max_rank(corrected.cores) <= max_rank else snapshot

        if self._form.is_kronecker_sum and mass_term.approximation is None:
            return propagate_exactly
        build_options = lambda rank, atol: self._options.build_sweep_options(
            self.context, rank, atol
        )._replace(max_rank=MAX_SUM_RANK)
        min_shift = max(0.0, -self._form.min_reaction) / self._min_mass
        propagate = builder.build(evolution, min_shift, build_options)
        return lambda duration: build_snapshot(propagate(duration))

    def _measure(
        self,
        evaluate: Callable[[float], FunctionTrain],
        evaluate_reference: Callable[[float], FunctionTrain],
        space: ProductSpace,
        previous: TransientIterate | None,
    ) -> TransientIterate:
        options, criteria = self._options, self.context.criteria
        snapshots, references, rows, names = [], [], [], []
        for duration in self._durations:
            self.context.monitor.check_deadline()
            snapshot, reference = evaluate(duration), evaluate_reference(duration)
            data_error, name = self._bound_data_error(space, reference, duration)
            norms = reference.compute_norm(), reference.subtract_mean().compute_norm()
            snapshots.append(snapshot)
            references.append(reference)
            rows.append(
                (options.safety_factor * snapshot.subtract(reference).compute_norm(), data_error, *norms)
            )
            names.append(name)
        distances, data_errors, norms, centered_norms = np.array(rows).T
        floors = compute_rounding_floor(norms) * math.sqrt(len(space.axes))
        tiny = np.finfo(float).tiny
        scales = np.where(centered_norms > CONSTANT_FLOOR_RATIO * floors, centered_norms, norms) + tiny
        unit = criteria.compute_tolerance(1.0) or compute_rounding_floor(1.0)
        atol = criteria.atol / math.sqrt(self.context.problem.domain.volume)
        tolerances = atol + criteria.rtol * scales if criteria.has_tolerance else unit * scales
        excesses = self._measure_point_excesses(space, snapshots, references, tolerances)
        misses_points = (excesses > 1) & (distances <= tolerances) & criteria.has_tolerance
        distances = np.where(misses_points, excesses * tolerances, distances)
        errors = distances + data_errors + floors
        estimates = np.minimum(errors / scales, MAX_RELATIVE_ERROR)
        history = (*(previous.distances if previous else ()), float((distances / tolerances).max()))
        is_limited = data_errors + floors > np.maximum(tolerances, errors / 2)
        is_data_limited = is_limited & (data_errors > floors)
        report = ErrorReport(
            [HistoryEntry(build_network(snapshots[-1]), math.nan, float(estimates.max()))],
            np.array([(errors / tolerances).max() * unit]),
            0,
            1.0,
            float((floors / tolerances).max()) * unit,
            0.0,
            stagnated=bool(is_limited.any()) or options.is_slow(history, options.max_slow_steps),
            point_count=space.point_count,
        )
        relative_errors = (
            float((tolerances / (norms + tiny)).min()),
            float((distances / (norms + tiny)).max()),
        )
        cause = POINT_FAILURE if misses_points.any() else None
        cause = describe_data_failure(names[is_data_limited.argmax()]) if is_data_limited.any() else cause
        return TransientIterate(evaluate, snapshots, estimates, *relative_errors, history, cause, report)

    def _measure_point_excesses(
        self,
        space: ProductSpace,
        snapshots: list[FunctionTrain],
        references: list[FunctionTrain],
        tolerances: np.ndarray,
    ) -> np.ndarray:
        """Return `PointControl.compute_excess` of each snapshot."""
        control, excesses = self._options.point_control, []
        points = control.draw_validation_points(space)
        for snapshot, reference, tolerance in zip(snapshots, references, tolerances, strict=True):
            values = snapshot.evaluate(points)
            errors = self._options.safety_factor * (values - reference.evaluate(points))
            excesses.append(control.compute_excess(errors, values, snapshot, tolerance))
        return np.array(excesses)

    def _bound_data_error(
        self, space: ProductSpace, function: FunctionTrain, duration: float
    ) -> tuple[float, str]:
        """Return the effect of the compression at one time, and the argument that contributes most."""
        mass = self._mass_term.compute_mean()
        decay_rate = space.system.preconditioner.min_eigenvalue / mass
        response_rate = max(1 / duration, decay_rate / MAX_DECAY_TIMES)
        estimator = DataErrorEstimator(space, function, 2, self._min_mass * response_rate)
        norm = function.compute_norm()
        # The initial error decays as fast as the slowest mode, which only a Kronecker sum gives exactly.
        safe_rate = decay_rate / (1 if self._form.is_kronecker_sum else 2 * self._form.diffusion_contrast)
        growth_rate = max(0.0, -self._form.min_reaction) / self._min_mass - safe_rate * self._min_mass / mass
        initial_bound = self.initial_error * self._initial_norm * math.exp(min(growth_rate * duration, 100))
        bounds = [estimator.estimate(self.context.rng), (initial_bound, "initial")]
        if self._mass_term.approximation is not None:
            relative_error = self._mass_term.approximation.error / self._min_mass
            bounds.append((relative_error * norm * (1 + decay_rate / response_rate), "mass"))
        return sum(bound for bound, _ in bounds), max(bounds)[1]
