"""The orthogonal greedy algorithm on the library's own rule, in stages of doubling width."""

import dataclasses
import logging
from typing import NamedTuple

import numpy as np

from fnm_jax.context.methods import OrthogonalGreedy
from fnm_jax.discretization.galerkin.base import (
    GREEDY_WITHOUT_REFINEMENT,
    GalerkinDiscretization,
    get_default_dictionary,
)
from fnm_jax.discretization.galerkin.growth import append_snapshots, grow_stage
from fnm_jax.discretization.galerkin.plan import (
    FIRST_STAGE_WIDTH,
    StagePlan,
    build_initial_plan,
    list_remaining_widths,
)
from fnm_jax.discretization.galerkin.workspace import StageWorkspace, sample_stabilized_form
from fnm_jax.estimators.hierarchical import ErrorComponents, HierarchicalEstimator, ReferenceSolution
from fnm_jax.estimators.report import ErrorReport, Snapshot
from fnm_jax.estimators.validation_norm import ValidationNorm
from fnm_jax.forms.form import Form
from fnm_jax.forms.terms import Nonlinear, Square
from fnm_jax.networks.network import Network
from fnm_jax.problems.boundary_layers import has_boundary_layers
from fnm_jax.problems.densities import is_degenerate_at_zero
from fnm_jax.problems.problem import Problem
from fnm_jax.quadrature.automatic import MAX_GAUSS_DIMENSIONS
from fnm_jax.runtime.compiled import get_working_dtype

logger = logging.getLogger(__name__)


class StageResult(NamedTuple):
    """What a finished stage leaves.

    Attributes:
        snapshots: the iterates of this stage and of all earlier ones, without those of a warm start.
        reference: the look-ahead solution.
        estimator: measures iterates against it.
        point_count: the number of points that the last iterate was fitted on.
    """

    snapshots: list[Snapshot]
    reference: ReferenceSolution
    estimator: HierarchicalEstimator
    point_count: int


@dataclasses.dataclass(frozen=True)
class AdaptiveRuleState:
    """The state between two stages.

    Attributes:
        plan: that of the last stage, whose penalty and density the next one begins with.
        remaining_widths: the widths of the stages that have not run.
        start: the network that the next stage grows.
        start_history: the iterates of the warm start.
        refitted_history: some of those, solved for this problem's data to show the rate of convergence.
        result: that of the last stage, or None before the first.
        is_noise_limited: whether quadrature, penalty or rounding errors prevent a wider stage from gaining.
        report: the report on `result`.
    """

    plan: StagePlan
    remaining_widths: list[int]
    start: Snapshot
    start_history: list[Snapshot] = dataclasses.field(default_factory=list)
    refitted_history: list[Snapshot] = dataclasses.field(default_factory=list)
    result: StageResult | None = None
    is_noise_limited: bool = False
    report: ErrorReport | None = None

    @property
    def is_final(self) -> bool:
        """Whether no further stage can run."""
        return self.is_noise_limited or not self.remaining_widths


class _StageAttempt(NamedTuple):
    """A stage that has been grown with one penalty and one rule.

    Attributes:
        workspace: its arrays, with the neurons of the look-ahead solution.
        snapshots: its iterates. The last is the stage's solution.
        energy_offset: see `StageWorkspace.measure_energy_offset`.
        look_ahead: the solution with more neurons, a stiffer penalty and an independent rule.
        errors: the change that each of those three made.
        is_overfitted: whether other points decrease the energy much more than more neurons do.
        point_count: the number of points that the stage's solution was fitted on.
    """

    workspace: StageWorkspace
    snapshots: list[Snapshot]
    energy_offset: float
    look_ahead: Network
    errors: ErrorComponents
    is_overfitted: bool
    point_count: int


@dataclasses.dataclass(frozen=True)
class AdaptiveRuleDiscretization(GalerkinDiscretization[AdaptiveRuleState]):
    """Each step is one stage, which is repeated until neither its penalty nor its rule limits the error.

    Attributes:
        method: the user's choices of selection and refinement.
        look_ahead_penalty_factor: the ratio of the look-ahead solution's penalty to the stage's.
        max_error_fraction: a penalty or a rule is improved if its error exceeds this fraction of the change
            that more neurons make.
        max_overfitting_ratio: a rule is overfitted if other points decrease the energy by this multiple of
            what more neurons do.
        max_stiffness: the penalty is not raised beyond this.
        max_correction_points: the largest rule for the correction that tests an incomplete dictionary.
        min_correction_significance: that correction counts if it exceeds this multiple of its own noise.
    """

    method: OrthogonalGreedy
    look_ahead_penalty_factor: float = 4.0
    max_error_fraction: float = 0.6
    max_overfitting_ratio: float = 1.5
    max_stiffness: float = 1e9
    max_correction_points: int = 2**16
    min_correction_significance: float = 2.5

    def init(self) -> AdaptiveRuleState:
        _require_finite_energy(self.context.problem)
        plan = build_initial_plan(self.context, self.dictionary, self.method)
        # A Sobol rule may exhaust its budget at any stage.
        if (
            not self.context.criteria.has_tolerance
            and self.context.problem.domain.dimension <= MAX_GAUSS_DIMENSIONS
        ):
            plan = dataclasses.replace(plan, final_width=self.max_width)
        widths = list_remaining_widths(plan, self._start_size, self.max_width)
        if widths and self.context.start and self._may_stop_early:
            # A stage that adds no neuron measures the warm start, which may meet the tolerance.
            widths = [self._start_size, *widths]
        return AdaptiveRuleState(plan, widths or [self.max_width], self._build_initial_snapshot())

    def step(self, state: AdaptiveRuleState) -> AdaptiveRuleState:
        state = self.run_stage(state)
        assert state.result is not None
        snapshots, reference, estimator, point_count = state.result
        snapshots = state.start_history + snapshots
        report = estimator.estimate_errors(snapshots, reference)
        stagnated = state.is_noise_limited
        may_end = (
            state.is_final
            or self.context.monitor.has_deadline
            or report.meets_tolerance(self.context.criteria)
        )
        if may_end and not self.dictionary.complete:
            reference, is_span_limited = self._add_span_correction(reference, estimator.validation_norm)
            report = estimator.estimate_errors(snapshots, reference)
            stagnated |= is_span_limited
        report = self._complete_report(
            report, point_count=point_count, is_final=state.is_final, stagnated=stagnated
        )
        return dataclasses.replace(state, report=report)

    def get_report(self, state: AdaptiveRuleState) -> ErrorReport | None:
        return state.report

    def run_stage(self, state: AdaptiveRuleState) -> AdaptiveRuleState:
        """Return the state after the next stage, without updating its report."""
        context = self.context
        width, *remaining_widths = state.remaining_widths
        plan = state.plan.increase_width(width)
        estimator = HierarchicalEstimator(
            context, ValidationNorm(context, context.criteria.norm, plan.capacity)
        )
        attempt = self._adapt_penalty_and_rule(plan, state.start, estimator)
        workspace = attempt.workspace
        plan = workspace.plan
        is_rule_too_coarse = attempt.errors.quadrature > self._get_tolerated_error(attempt.errors)
        attempt = self._solve_on_finer_rules(attempt, estimator.validation_norm)
        errors = attempt.errors
        if context.start and state.result is None:
            start_history = self._evaluate_start_history(workspace.base_form)
            refitted_history = self._refit_start_history(plan)
            state = dataclasses.replace(state, start_history=start_history, refitted_history=refitted_history)
        earlier_snapshots = state.result.snapshots if state.result else []
        history = state.refitted_history + earlier_snapshots + attempt.snapshots
        form = workspace.base_form
        is_degenerate = any(
            isinstance(term, Nonlinear) and term.order > 0 and is_degenerate_at_zero(term)
            for term in form.terms
        )
        reference = estimator.build_reference(
            attempt.look_ahead, errors, history, form.interior_count, is_degenerate=is_degenerate
        )
        if state.result and not reference.error < 2 * state.result.reference.error:
            # The stage has diverged, and is discarded.
            return dataclasses.replace(state, is_noise_limited=True)
        snapshots = append_snapshots(earlier_snapshots, attempt.snapshots)
        snapshots = workspace.correct_energies(snapshots, attempt.energy_offset)
        # At a discontinuous coefficient a wider stage has less noise too.
        is_noise_dominated = errors.width < errors.noise / 2 and not context.has_jumps
        is_pool_exhausted = workspace.size < plan.look_ahead_width
        is_undersampled = plan.is_next_stage_undersampled(is_rule_too_coarse)
        return dataclasses.replace(
            state,
            plan=plan,
            remaining_widths=remaining_widths,
            start=Snapshot(attempt.look_ahead, workspace.energy + attempt.energy_offset),
            result=StageResult(snapshots, reference, estimator, attempt.point_count),
            is_noise_limited=is_noise_dominated or is_pool_exhausted or is_undersampled,
        )

    def _get_tolerated_error(self, errors: ErrorComponents) -> float:
        """Return the penalty or quadrature error that needs no improvement."""
        return max(self.max_error_fraction * errors.width, errors.negligible)

    def _adapt_penalty_and_rule(
        self, plan: StagePlan, start: Snapshot, estimator: HierarchicalEstimator
    ) -> _StageAttempt:
        """Repeat one stage with a stiffer penalty or a finer rule, until neither limits its error."""
        previous_plan = plan
        previous_penalty_error = np.inf
        may_stiffen = True
        while True:
            attempt = self._attempt_stage(plan, start, estimator)
            errors = attempt.errors
            # The stiffness has risen at least fourfold, and the penalty's error falls at least as its root.
            expected_error = max(previous_penalty_error / 2, self._get_tolerated_error(errors))
            # Below twice the quadrature error, the penalty's error cannot be distinguished from it.
            expected_error = max(min(previous_penalty_error, expected_error), 2 * errors.quadrature)
            if plan.stiffness > previous_plan.stiffness and errors.penalty > expected_error:
                # Locking: the neurons cannot fit the boundary data, and trying to costs interior accuracy.
                plan = previous_plan
                may_stiffen = False
            else:
                previous_plan = plan
                previous_penalty_error = errors.penalty
                if self.context.base is None:
                    plan = self._improve_plan(attempt, may_stiffen=may_stiffen)
                if plan == previous_plan:
                    return attempt
            del attempt  # releases the basis before the next one is allocated

    def _improve_plan(self, attempt: _StageAttempt, *, may_stiffen: bool) -> StagePlan:
        plan = attempt.workspace.plan
        errors = attempt.errors
        tolerated_error = self._get_tolerated_error(errors)
        is_penalty_limiting = errors.penalty > max(tolerated_error, errors.quadrature)
        if may_stiffen and is_penalty_limiting and plan.stiffness < self.max_stiffness:
            factor = min(100, 4 * errors.penalty / tolerated_error)
            return dataclasses.replace(plan, stiffness=plan.stiffness * factor)
        is_overfitted = attempt.is_overfitted and errors.quadrature > errors.negligible
        return plan.refine_rule() if is_overfitted or errors.resolution > tolerated_error else plan

    def _attempt_stage(
        self, plan: StagePlan, start: Snapshot, estimator: HierarchicalEstimator
    ) -> _StageAttempt:
        """Grow the stage's solution from `start`, and then its look-ahead solution."""
        context = self.context
        workspace = StageWorkspace(context, plan, start)
        snapshots = grow_stage(workspace)
        energy_offset = workspace.measure_energy_offset()
        energy = workspace.energy
        form = workspace.base_form
        if not start.size and context.base is None:
            _require_no_underflow(form, -energy)

        workspace.add_neurons(plan.look_ahead_width)
        workspace.solve_coefficients(refit=False, is_checkpoint=True)
        wider = stiffer = workspace.network
        if form.penalized:
            stiffer, _ = workspace.solve_on_form(form, self.look_ahead_penalty_factor, wider)
        independent_form = sample_stabilized_form(context, plan.rule)
        look_ahead, decrease = workspace.solve_on_form(
            independent_form, self.look_ahead_penalty_factor, stiffer
        )
        is_overfitted = not decrease <= self.max_overfitting_ratio * (energy - workspace.energy)

        errors = estimator.measure_components(snapshots[-1].network, wider, stiffer, look_ahead)
        if self._may_have_narrow_features(form):
            resolution_error = estimator.estimate_resolution_error(
                look_ahead, self.dictionary, form.interior_count
            )
            errors = errors._replace(resolution=resolution_error)
        logger.debug(
            "%d neurons on %d points: %s, overfitted=%s",
            plan.width,
            form.interior_count,
            errors,
            is_overfitted,
        )
        point_count = form.points.shape[1]
        return _StageAttempt(
            workspace, snapshots, energy_offset, look_ahead, errors, is_overfitted, point_count
        )

    def _may_have_narrow_features(self, form: Form) -> bool:
        """Return whether the problem is one-dimensional, and may have a layer or a singularity."""
        problem = self.context.problem
        if problem.domain.dimension > 1 or self.context.has_jumps:
            return False
        return bool(problem.point_loads) or not form.quadratic or has_boundary_layers(problem)

    def _solve_on_finer_rules(self, attempt: _StageAttempt, norm: ValidationNorm) -> _StageAttempt:
        """Solve for the coefficients on finer rules, which is much cheaper than selecting neurons on them."""
        context = self.context
        workspace = attempt.workspace
        plan = workspace.plan
        for rule in plan.projection_rules:
            errors = attempt.errors
            is_expensive = rule.points * plan.capacity > 2 * plan.max_growth_entries
            if errors.quadrature <= max(self._get_tolerated_error(errors), is_expensive * errors.width):
                break
            if context.base is not None and rule.points > self.max_correction_points:
                break
            # Solves of different widths share these points, and so most of their quadrature error.
            form = sample_stabilized_form(context.reseed(rule.points), rule)
            *earlier_snapshots, last_snapshot = attempt.snapshots
            solution, _ = workspace.solve_on_form(form, 1.0, last_snapshot.network)
            look_ahead, _ = workspace.solve_on_form(form, self.look_ahead_penalty_factor, attempt.look_ahead)
            look_ahead_jets = norm.evaluate_jets(look_ahead)
            # Even the error of random points halves when there are four times as many.
            quadrature_error = (
                norm.compute_distance(norm.evaluate_jets(attempt.look_ahead), look_ahead_jets) / 2
            )
            width_error = norm.compute_distance(norm.evaluate_jets(solution), look_ahead_jets)
            attempt = attempt._replace(
                snapshots=[*earlier_snapshots, last_snapshot._replace(network=solution)],
                look_ahead=look_ahead,
                errors=errors._replace(width=width_error, quadrature=quadrature_error),
                point_count=form.points.shape[1],
            )
            logger.debug("coefficients from %d points: %s", form.interior_count, attempt.errors)
            # At a discontinuous coefficient the error may fall too slowly to justify more points.
            if context.has_jumps and quadrature_error > errors.quadrature / 2:
                break
        return attempt

    def _refit_start_history(self, plan: StagePlan) -> list[Snapshot]:
        """Return the warm start's iterates of a quarter and half the width, solved for the current data."""
        start = self.context.start
        assert start is not None
        snapshots = list[Snapshot]()
        for max_size in plan.width / 4, plan.width / 2:
            networks = [
                network
                for network in (*start.history, start.network)
                if len(network.coefficients) <= max_size
            ]
            if networks:
                workspace = StageWorkspace(self.context, plan, Snapshot(networks[-1], 0.0))
                workspace.solve_coefficients(refit=True, is_checkpoint=True)
                snapshots.append(workspace.take_snapshot())
        return snapshots

    def _add_span_correction(
        self, reference: ReferenceSolution, norm: ValidationNorm
    ) -> tuple[ReferenceSolution, bool]:
        """Correct the reference in the default dictionary, to expose the error outside an incomplete span.

        Returns:
            The corrected reference, and whether the correction is far above what more neurons would gain.
        """
        (network,) = reference.networks
        context = self.context.build_auxiliary(4 * reference.error, network)
        corrector = AdaptiveRuleDiscretization(
            context, get_default_dictionary(context), FIRST_STAGE_WIDTH, GREEDY_WITHOUT_REFINEMENT
        )
        result = corrector.run_stage(corrector.init()).result
        assert result is not None
        (correction,) = result.reference.networks
        jets = norm.evaluate_jets(network)
        correction_norm = norm.compute_distance(jets, jets + norm.evaluate_jets(correction))
        # Shrink the correction toward zero where it is comparable to its own quadrature error.
        noise = self.min_correction_significance * result.reference.noise
        shrinkage = 1 - (noise / correction_norm) ** 2 if correction_norm > noise else 0.0
        correction = dataclasses.replace(correction, coefficients=shrinkage * correction.coefficients)
        truncation_error = np.hypot(reference.truncation_error, shrinkage * result.reference.truncation_error)
        corrected = ReferenceSolution((network, correction), float(truncation_error), reference.noise)
        return corrected, shrinkage * correction_norm > 4 * reference.truncation_error


def _require_finite_energy(problem: Problem) -> None:
    if not problem.has_finite_energy:
        raise ValueError(
            f"The weak form does not support a PointLoad in `source` at order {2 * problem.half_order} in "
            f"{problem.domain.dimension} dimensions, where the solution has infinite energy. Omit `method`, "
            "`dictionary` and `quadrature`, or distribute the load over a region."
        )


def _require_no_underflow(form: Form, energy_decrease: float) -> None:
    """Raise ValueError if nonzero data decreased the energy by so little that u = 0 would appear exact."""
    limits = np.finfo(get_working_dtype())
    targets = (term.target for term in form.terms if isinstance(term, Square) and term.target is not None)
    if not energy_decrease > limits.tiny / limits.eps and any(map(np.any, (form.load, *targets))):
        precision_advice = ', or call jax.config.update("jax_enable_x64", True)' if limits.bits < 64 else ""
        raise ValueError(
            f"The energy of `problem` is beyond the range of {limits.dtype}. Choose units in which its data "
            f"and the volume of its domain are closer to 1{precision_advice}."
        )
