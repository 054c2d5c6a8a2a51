"""The adaptive solver: enrich, solve, estimate and terminate, on one discretization after another."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fnm_jax.context.solve_context import SolveContext
from fnm_jax.discretization.interface import Discretization
from fnm_jax.estimators.report import ErrorReport
from fnm_jax.solution.solution import Result
from fnm_jax.solvers.features import describe_unsampled_feature, find_unsampled_feature, invalidate_estimates
from fnm_jax.solvers.termination import decide_termination


class Trial(NamedTuple):
    """A discretization that runs once within a phase. If it misses the tolerance, the phase resumes.

    Attributes:
        is_due: takes the phase's latest report.
        build: returns the discretization, or None if it does not apply.
    """

    is_due: Callable[[ErrorReport], bool]
    build: Callable[[], Discretization[Any] | None]


class Phase(NamedTuple):
    """One discretization in a solver's sequence.

    Attributes:
        build: takes the best report of the earlier phases, or None in the first. Returns the
            discretization, or None if the phase is to be skipped.
        stops_at_first_report: whether the phase only measures a warm start.
        trial: an alternative that may be quicker if this phase converges slowly.
    """

    build: Callable[[ErrorReport | None], Discretization[Any] | None]
    stops_at_first_report: bool = False
    trial: Trial | None = None


class Outcome(NamedTuple):
    """The final report of one discretization, and its result."""

    report: ErrorReport
    result: Result
    formulation: str
    failure_cause: str | None
    misses_feature: bool = False  # whether a small feature of the data falls between its points


@dataclasses.dataclass(frozen=True)
class SolverState:
    """The state of `AdaptiveSolver`.

    Attributes:
        phase_index: the index of the current phase.
        discretization: that of the current phase, or None once the solve has ended.
        discretization_state: its state.
        best_outcome: the most accurate outcome of the finished phases.
        step_count: the number of steps taken in all phases.
        pending_trial: that of the current phase, until it has started.
        paused: during a trial, the phase's own discretization and its state.
    """

    phase_index: int
    discretization: Discretization[Any] | None
    discretization_state: Any
    best_outcome: Outcome | None = None
    step_count: int = 0
    pending_trial: Trial | None = None
    paused: tuple[Discretization[Any], Any] | None = None


@dataclasses.dataclass(frozen=True)
class AdaptiveSolver:
    """Steps each phase until it terminates. A later phase is the fallback for a missed tolerance."""

    context: SolveContext
    phases: Sequence[Phase]

    def init(self) -> SolverState:
        """Return the state before the first step."""
        return self._start_phase(SolverState(-1, None, None))

    def step(self, state: SolverState) -> SolverState:
        """Take one step of the current discretization, and move to the next phase if that one ends."""
        state = self._start_trial(state)
        discretization = state.discretization
        assert discretization is not None
        stepped = discretization.step(state.discretization_state)
        state = dataclasses.replace(state, discretization_state=stepped, step_count=state.step_count + 1)
        report = discretization.get_report(stepped)
        if report is None:
            return state
        self.context.monitor.has_solution |= not np.isnan(report.estimate)
        self.context.monitor.update_progress(estimate=report.estimate)
        if self.phases[state.phase_index].stops_at_first_report:
            report = report._replace(is_final=True)
        result = decide_termination(self.context, report)
        if result is None:
            return state
        has_paused_phase = state.paused is not None
        state = self._finish_discretization(state)
        # The final measurement can withdraw a success.
        is_solved = state.best_outcome is not None and state.best_outcome.result == Result.successful
        # Without a tolerance, the next phase decides whether it runs.
        if is_solved and self.context.criteria.has_tolerance:
            return dataclasses.replace(state, discretization=None, discretization_state=None)
        return state if has_paused_phase or result == Result.rounding_reached else self._start_phase(state)

    def terminate(self, state: SolverState) -> Outcome | None:
        """Return the outcome if the solve has ended, and otherwise None."""
        return state.best_outcome if state.discretization is None else None

    def finish_phase(self, state: SolverState) -> SolverState:
        """End the current phase, also before it has terminated, and keep its outcome if that is the best."""
        while state.discretization is not None:
            state = self._finish_discretization(state)
        return state

    def get_best_outcome(self, state: SolverState) -> Outcome | None:
        """Return the best outcome so far, without any further measurement."""
        while state.discretization is not None:
            state = self._close(state, state.discretization.get_report(state.discretization_state))
        return state.best_outcome

    def _finish_discretization(self, state: SolverState) -> SolverState:
        assert state.discretization is not None
        with self.context.monitor.suspend_deadline():
            return self._close(state, state.discretization.finalize(state.discretization_state))

    def _close(self, state: SolverState, report: ErrorReport | None) -> SolverState:
        """End the current discretization at `report`, and resume the paused one if there is any."""
        outcome = self._select_outcome(state, report)
        return SolverState(state.phase_index, *(state.paused or (None, None)), outcome, state.step_count)

    def _start_trial(self, state: SolverState) -> SolverState:
        """Pause the current discretization if its trial is due and applies."""
        trial = state.pending_trial
        if trial is None or state.discretization is None:
            return state
        report = state.discretization.get_report(state.discretization_state)
        if report is None or not trial.is_due(report):
            return state
        discretization = trial.build()
        if discretization is None:
            return dataclasses.replace(state, pending_trial=None)
        return dataclasses.replace(
            state,
            discretization=discretization,
            discretization_state=discretization.init(),
            pending_trial=None,
            paused=(state.discretization, state.discretization_state),
        )

    def _select_outcome(self, state: SolverState, report: ErrorReport | None) -> Outcome | None:
        """Return the outcome of the current phase at `report`, unless an earlier phase did better."""
        best = state.best_outcome
        if report is None or state.discretization is None:
            return best
        result = decide_termination(self.context, report._replace(is_final=True))
        assert result is not None
        covered_features = state.discretization.covered_features
        feature = find_unsampled_feature(self.context.features, covered_features, report.point_count)
        if feature is not None:
            cause, formulation = describe_unsampled_feature(feature), state.discretization.formulation
            return best or Outcome(invalidate_estimates(report), Result.stagnated, formulation, cause, True)
        if result == Result.rounding_reached and report.rounding_floor:
            report = report.rescale_to_centered_norm()
        cause = state.discretization.explain_failure(state.discretization_state)
        if best is not None and not (result == Result.successful and self.context.criteria.has_tolerance):
            if not report.error < np.nan_to_num(best.report.error, nan=np.inf, posinf=np.inf):
                return best
            cause = cause or best.failure_cause
        return Outcome(report, result, state.discretization.formulation, cause)

    def _start_phase(self, state: SolverState) -> SolverState:
        best_report = None if state.best_outcome is None else state.best_outcome.report
        for index in range(state.phase_index + 1, len(self.phases)):
            discretization = self.phases[index].build(best_report)
            if discretization is not None:
                with self.context.monitor.suspend_deadline():
                    initial = discretization.init()
                trial = self.phases[index].trial
                return SolverState(
                    index, discretization, initial, state.best_outcome, state.step_count, trial
                )
        return state
