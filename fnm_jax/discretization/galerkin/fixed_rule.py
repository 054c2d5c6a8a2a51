"""The orthogonal greedy algorithm on the user's rule, which is used as it is."""

import dataclasses

import numpy as np

from fnm_jax.context.methods import OrthogonalGreedy
from fnm_jax.context.solve_context import SolveContext
from fnm_jax.dictionaries.dictionary import AbstractDictionary
from fnm_jax.discretization.galerkin.base import GalerkinDiscretization, get_default_dictionary
from fnm_jax.discretization.galerkin.growth import append_snapshots, grow_stage
from fnm_jax.discretization.galerkin.plan import StagePlan, build_initial_plan, list_remaining_widths
from fnm_jax.discretization.galerkin.reference import ReferenceSolve, start_reference_solve
from fnm_jax.discretization.galerkin.workspace import StageWorkspace
from fnm_jax.estimators.report import ErrorReport, Snapshot
from fnm_jax.forms.form import Form


@dataclasses.dataclass(frozen=True)
class FixedRuleState:
    """The state between two stages.

    Attributes:
        remaining_widths: the widths of the stages that have not run.
        history: the iterates of all stages, with energies that begin at zero in the first.
        snapshots: the iterates of the warm start and of all stages, with the problem's own energies.
        start: the network that the next stage grows.
        reference: the solve that iterates are measured against, or None before the first step.
        report: the last report, or None if the solve could not end so far.
    """

    remaining_widths: list[int]
    history: list[Snapshot]
    snapshots: list[Snapshot]
    start: Snapshot
    reference: ReferenceSolve | None = None
    report: ErrorReport | None = None


@dataclasses.dataclass(frozen=True)
class FixedRuleDiscretization(GalerkinDiscretization[FixedRuleState]):
    """The first step computes a reference solution, and each later step is one stage.

    Attributes:
        method: the user's choices of selection and refinement.
        form: the form on the user's rule.
    """

    method: OrthogonalGreedy
    form: Form

    def init(self) -> FixedRuleState:
        widths = list_remaining_widths(self._initial_plan, self._start_size, self.max_width)
        start = self._build_initial_snapshot()
        return FixedRuleState(widths or [self.max_width], [], self._evaluate_start_history(self.form), start)

    def step(self, state: FixedRuleState) -> FixedRuleState:
        reference = state.reference
        if reference is None:
            dictionary = self.dictionary if self.dictionary.complete else get_default_dictionary(self.context)
            reference = start_reference_solve(self.context, dictionary, self.max_width, self.method)
        else:
            state = self.run_stage(state)
        if not state.snapshots or (state.remaining_widths and not self._may_stop_early):
            return dataclasses.replace(state, reference=reference)
        reference, report = reference.refine_and_estimate(state.snapshots)
        return dataclasses.replace(state, reference=reference, report=self._annotate_report(state, report))

    def get_report(self, state: FixedRuleState) -> ErrorReport | None:
        return state.report

    def finalize(self, state: FixedRuleState) -> ErrorReport | None:
        if state.report is not None or state.reference is None or not state.snapshots:
            return state.report
        return self._annotate_report(state, state.reference.estimate_errors(state.snapshots))

    def run_stage(self, state: FixedRuleState) -> FixedRuleState:
        """Return the state after the next stage, without updating its report."""
        width, *remaining_widths = state.remaining_widths
        workspace = StageWorkspace(
            self.context, self._initial_plan.increase_width(width), state.start, self.form
        )
        history = append_snapshots(state.history, grow_stage(workspace))
        start_history = state.snapshots[: len(state.snapshots) - len(state.history)]
        snapshots = start_history + workspace.correct_energies(history, workspace.measure_energy_offset())
        if workspace.size < width or not np.isfinite(np.asarray(history[-1].network.coefficients)).all():
            remaining_widths = []
        return dataclasses.replace(
            state, remaining_widths=remaining_widths, history=history, snapshots=snapshots, start=history[-1]
        )

    @property
    def _initial_plan(self) -> StagePlan:
        return build_initial_plan(self.context, self.dictionary, self.method)

    def _annotate_report(self, state: FixedRuleState, report: ErrorReport) -> ErrorReport:
        point_count = self.form.points.shape[1]
        return self._complete_report(report, point_count=point_count, is_final=not state.remaining_widths)


def run_unvalidated_stages(
    context: SolveContext, dictionary: AbstractDictionary, method: OrthogonalGreedy, width: int, form: Form
) -> list[list[Snapshot]]:
    """Grow `width` neurons on `form` with no error estimate. Return all the iterates as of each stage."""
    discretization = FixedRuleDiscretization(context, dictionary, width, method, form)
    state = discretization.init()
    histories = list[list[Snapshot]]()
    while state.remaining_widths:
        state = discretization.run_stage(state)
        histories.append(state.snapshots)
    return histories
