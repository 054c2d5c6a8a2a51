"""The relaxed greedy algorithm, with its choice of the ℓ¹ bound and of the number of points."""

import dataclasses
from typing import NamedTuple

import numpy as np

from fnm_jax.context.solve_context import SolveContext
from fnm_jax.dictionaries.dictionary import AbstractDictionary
from fnm_jax.dictionaries.elements import Elements
from fnm_jax.discretization.galerkin.base import (
    GREEDY_WITHOUT_REFINEMENT,
    GalerkinDiscretization,
    get_default_dictionary,
)
from fnm_jax.discretization.galerkin.plan import FIRST_STAGE_WIDTH, list_stage_widths
from fnm_jax.discretization.galerkin.reference import ReferenceSolve, start_reference_solve
from fnm_jax.enrichment.correlation import POOL_SIZE, PointClusters, build_clusters
from fnm_jax.enrichment.relaxed import (
    RelaxedStepInput,
    compute_convex_weights,
    compute_step_lengths,
    run_steps,
)
from fnm_jax.estimators.report import ErrorReport, Snapshot
from fnm_jax.estimators.validation_norm import ValidationNorm
from fnm_jax.forms.form import Form, compute_energy
from fnm_jax.networks.network import Network, evaluate_network_jets
from fnm_jax.quadrature.automatic import PROBE_RULE, AutomaticRule
from fnm_jax.runtime.arrays import Array
from fnm_jax.runtime.compiled import put_on_device


@dataclasses.dataclass(frozen=True)
class RelaxedRun:
    """The steps taken so far under one bound and on one rule.

    Attributes:
        form: the sampled energy.
        clusters: the coarse rule of the search, or None to search on the form's own.
        start: the initial iterate. Its n neurons stand for the first n steps.
        bound: the bound on the ℓ¹ norm of the coefficients.
        width: the number of steps at which the run ends.
        size: the number of steps so far.
        jets: the current iterate's jets at the form's points.
        records: for each compiled call, the parameters, signs and energies of its steps.
        steps_per_call: the number of steps in one compiled call.
        snapshots_per_doubling: the number of iterates that the history keeps as the width doubles.
    """

    form: Form
    clusters: PointClusters | None
    start: Network
    bound: float
    width: int
    size: int
    jets: Array
    records: tuple[list[np.ndarray], ...] = ()
    steps_per_call: int = 16
    snapshots_per_doubling: int = 8

    def take_steps(self, context: SolveContext) -> "RelaxedRun":
        """Return the run after one compiled call."""
        context.monitor.check_deadline()
        elements = self.start.elements
        lengths = compute_step_lengths(self.width)[self.size : self.size + self.steps_per_call]
        count = len(lengths)
        point_indices = context.rng.integers(self.form.interior_count, size=self.steps_per_call * POOL_SIZE)
        pools = elements.manifold.sample_globally(context.rng, np.asarray(self.form.points).T[point_indices])
        pools = pools.reshape(self.steps_per_call, POOL_SIZE, -1)
        steps = RelaxedStepInput(pools, np.pad(lengths, (0, self.steps_per_call - count)))
        step_scales = elements.manifold.get_step_scales(POOL_SIZE)
        bound = np.asarray(self.bound)
        jets, outputs = run_steps(self.form, elements, self.clusters, bound, step_scales, self.jets, steps)
        record = [np.asarray(output)[:count] for output in outputs]
        context.update_progress(self.size + count)
        return dataclasses.replace(self, size=self.size + count, jets=jets, records=(*self.records, record))

    def build_snapshots(self) -> list[Snapshot]:
        """Return iterates at geometrically spaced widths, and the latest."""
        if not self.records:
            return []
        parameters, signs, energies = map(np.concatenate, zip(*self.records, strict=True))
        parameters = np.vstack([self.start.parameters, parameters], dtype=parameters.dtype)
        start_size = len(self.start.coefficients)

        def build_snapshot(size: int) -> Snapshot:
            start_weights, step_weights = np.split(compute_convex_weights(size), [start_size])
            step_coefficients = self.bound * signs[: size - start_size] * step_weights
            coefficients = np.append(start_weights.sum() * self.start.coefficients, step_coefficients)
            network = Network(self.start.elements, parameters[:size], coefficients)
            return Snapshot(network, float(energies[size - start_size - 1]), is_checkpoint=size == self.size)

        sizes = np.rint(2 ** np.arange(0, np.log2(self.size), 1 / self.snapshots_per_doubling)).astype(int)
        return [build_snapshot(size) for size in sorted({*sizes.tolist(), self.size}) if size > start_size]


class BoundSearch(NamedTuple):
    """The search that doubles the bound until the energy on an independent rule stops falling.

    Attributes:
        validation_form: the form on that rule.
        doubling_count: the number of doublings so far.
        best_run: the finished run with the lowest energy, or None during the first.
        best_energy: its energy on `validation_form`.
    """

    validation_form: Form
    doubling_count: int = 0
    best_run: RelaxedRun | None = None
    best_energy: float = np.inf


@dataclasses.dataclass(frozen=True)
class RelaxedState:
    """The state between two compiled calls.

    Attributes:
        remaining_widths: the widths of the runs that have not finished.
        reference: the solve that iterates are measured against, or None before the first step.
        solution_rms: the root mean square of the reference solution.
        start_history: the iterates of the warm start.
        run: the run in progress, or None between widths.
        search: the search for a bound at the current width, or None if there is none.
        report: the report on the last finished width.
    """

    remaining_widths: list[int]
    reference: ReferenceSolve | None = None
    solution_rms: float = 0.0
    start_history: list[Snapshot] = dataclasses.field(default_factory=list)
    run: RelaxedRun | None = None
    search: BoundSearch | None = None
    report: ErrorReport | None = None


@dataclasses.dataclass(frozen=True)
class RelaxedDiscretization(GalerkinDiscretization[RelaxedState]):
    """The first step computes a reference solution, and each later step is one compiled call of a run.

    The best bound and number of points depend on the width, so each width that is reported has its own runs.

    Attributes:
        bound: the user's bound on the ℓ¹ norm of the coefficients, or None to search for one.
        user_form: the form on the user's rule, or None to use the library's.
        min_points: the smallest of the library's rules.
        max_points: the largest.
        points_per_neuron: the density of the rule between those limits.
        start_energy_points: the size of the rule for the energies of a warm start's history.
        max_bound_doublings: the largest number of runs in the search for a bound.
        max_reference_neurons: the width limit of the reference. The algorithm's errors are large.
        cluster_depth: the search runs on 2^(`cluster_depth` + d − 1) clusters of a large rule.
        max_cluster_dimension: above it clusters are too wide to represent their points.
    """

    bound: float | None
    user_form: Form | None
    min_points: int = 2**11
    max_points: int = 2**15
    points_per_neuron: int = 16
    start_energy_points: int = 2**13
    max_bound_doublings: int = 40
    max_reference_neurons: int = 512
    cluster_depth: int = 10
    max_cluster_dimension: int = 3

    def init(self) -> RelaxedState:
        if self.context.reseed(0).sample(PROBE_RULE).nonconvex_terms is not None:
            raise ValueError(
                "`method` RelaxedGreedy requires a convex energy, which a problem with `advection` or a "
                "negative `reaction` does not have. Use OrthogonalGreedy."
            )
        widths = list_stage_widths(self.max_width) if self._may_stop_early else [self.max_width]
        return RelaxedState([width for width in widths if width > self._start_size])

    def step(self, state: RelaxedState) -> RelaxedState:
        if state.reference is None:
            return self._compute_reference(state)
        if state.run is None:
            state = self._start_width(state)
        assert state.run is not None
        run = state.run.take_steps(self.context)
        if run.size < run.width:
            return dataclasses.replace(state, run=run)
        if state.search is None:
            return self._finish_width(state, run)
        return self._continue_bound_search(state, state.search, run)

    def get_report(self, state: RelaxedState) -> ErrorReport | None:
        return state.report

    def finalize(self, state: RelaxedState) -> ErrorReport | None:
        reports = [] if state.report is None else [state.report]
        for run in state.search and state.search.best_run, state.run:
            if run and state.reference and (state.start_history or run.records):
                report = state.reference.estimate_errors(state.start_history + run.build_snapshots())
                reports.append(
                    self._complete_report(report, point_count=run.form.points.shape[1], is_final=False)
                )
        return min(reports, key=lambda report: report.error, default=None)

    def start_run(self, width: int, bound: float, point_count: int) -> RelaxedRun:
        """Return a run of no steps. `point_count` is the size of the rule, unless the user gave one."""
        context = self.context
        form = self._scale_penalties(self.user_form or context.sample(AutomaticRule(point_count)), width)
        elements = self._build_elements()
        parameter_count = len(elements.manifold.get_step_scales(1))
        empty_network = Network(elements, np.zeros((0, parameter_count)), np.zeros(0))
        start = (
            dataclasses.replace(context.start.network, elements=elements) if context.start else empty_network
        )
        points = np.asarray(form.points)
        clusters = None
        if len(points) <= self.max_cluster_dimension and form.interior_count > 2 ** (self.cluster_depth + 2):
            # The positions of point loads have zero weight, but a cluster of only those needs a center too.
            weights = np.maximum(form.weights, np.finfo(float).tiny ** 0.5)
            clusters = build_clusters(
                points, weights, form.interior_count, self.cluster_depth + len(points) - 1
            )
        form, clusters, jets = put_on_device(
            (form, clusters, evaluate_network_jets(start, points, form.order))
        )
        return RelaxedRun(form, clusters, start, bound, width, self._start_size, jets)

    def count_points(self, width: int) -> int:
        """Return the size of the library's rule for a run of `width` steps."""
        power_of_two = 2 ** (self.points_per_neuron * width - 1).bit_length()
        return min(self.max_points, max(self.min_points, power_of_two))

    def _compute_reference(self, state: RelaxedState) -> RelaxedState:
        """Compute the first reference solution, and measure the warm start if it may end the solve."""
        context = self.context
        max_width = min(self.max_width, self.max_reference_neurons)
        dictionary = get_default_dictionary(context)
        reference = start_reference_solve(context, dictionary, max_width, GREEDY_WITHOUT_REFINEMENT)
        norm = ValidationNorm(context, "L2", FIRST_STAGE_WIDTH)
        solution_rms = norm.compute_norm(norm.evaluate_jets(*reference.solution.networks)) / np.sqrt(
            context.problem.domain.volume
        )
        state = dataclasses.replace(state, reference=reference, solution_rms=solution_rms)
        if context.start is None:
            return state
        form = self.user_form or context.sample(AutomaticRule(self.start_energy_points))
        state = dataclasses.replace(state, start_history=self._evaluate_start_history(form))
        if state.remaining_widths and not self._may_stop_early:
            return state
        return self._update_report(state, [], form)

    def _start_width(self, state: RelaxedState) -> RelaxedState:
        context = self.context
        width = state.remaining_widths[0]
        if self.bound is not None:
            return dataclasses.replace(state, run=self.start_run(width, self.bound, self.count_points(width)))
        validation_form = self._scale_penalties(context.sample(AutomaticRule(2 * self.max_points)), width)
        search = BoundSearch(put_on_device(validation_form))
        bound = float(np.abs(context.start.network.coefficients).sum()) if context.start else 0.0
        bound = bound or (state.solution_rms or 1.0) / self._estimate_max_element_value(validation_form)
        return dataclasses.replace(state, search=search, run=self._start_search_run(search, width, bound))

    def _start_search_run(self, search: BoundSearch, width: int, bound: float) -> RelaxedRun:
        # The quadrature error grows with the bound, so the rule is refined after every third doubling.
        point_count = min(self.max_points, self.min_points * 4 ** (search.doubling_count // 3))
        if self.context.start:
            point_count = max(point_count, self.count_points(width))
        return self.start_run(width, bound, point_count)

    def _continue_bound_search(
        self, state: RelaxedState, search: BoundSearch, run: RelaxedRun
    ) -> RelaxedState:
        """Start a run with twice the bound if the finished `run` is the best, or else finish the width."""
        form = search.validation_form
        jets = evaluate_network_jets(run.build_snapshots()[-1].network, form.points, form.order)
        energy = float(compute_energy(form, jets))
        if search.best_run is not None and not energy < search.best_energy:
            return self._finish_width(state, search.best_run)
        search = BoundSearch(form, search.doubling_count + 1, run, energy)
        if search.doubling_count == self.max_bound_doublings:
            return self._finish_width(state, run)
        return dataclasses.replace(
            state, search=search, run=self._start_search_run(search, run.width, 2 * run.bound)
        )

    def _finish_width(self, state: RelaxedState, run: RelaxedRun) -> RelaxedState:
        state = dataclasses.replace(state, remaining_widths=state.remaining_widths[1:], run=None, search=None)
        return self._update_report(state, run.build_snapshots(), run.form)

    def _update_report(self, state: RelaxedState, snapshots: list[Snapshot], form: Form) -> RelaxedState:
        assert state.reference is not None
        reference, report = state.reference.refine_and_estimate(state.start_history + snapshots)
        is_final = not state.remaining_widths
        report = self._complete_report(report, point_count=form.points.shape[1], is_final=is_final)
        return dataclasses.replace(state, reference=reference, report=report)

    def _build_elements(self) -> Elements:
        problem = self.context.problem
        return self.dictionary.build_elements(problem.domain, problem.half_order, bounded=True)

    @staticmethod
    def _scale_penalties(form: Form, width: int) -> Form:
        # This balances the penalty's error, 1 / stiffness, against the algorithm's, √(stiffness / width).
        return form.scale_penalties(2 * width ** (1 / 3))

    def _estimate_max_element_value(self, form: Form) -> float:
        """Return the largest value of random elements, so that the first bound is rather too small."""
        rng = self.context.rng
        elements = self._build_elements()
        points = np.asarray(form.points)[:, rng.integers(form.interior_count, size=256)]
        pool = elements.manifold.sample_parameters(rng, points.T[:32], 1)
        networks = (Network(elements, parameters[None], np.ones(1)) for parameters in pool)
        return max(np.abs(evaluate_network_jets(network, points, 0)).max() for network in networks) or 1.0


def run_unvalidated_steps(
    context: SolveContext,
    dictionary: AbstractDictionary,
    bound: float,
    width: int,
    form: Form,
) -> list[Snapshot]:
    """Take `width` steps under `bound` on `form`, with no error estimate, and return the iterates."""
    discretization = RelaxedDiscretization(context, dictionary, width, bound, form)
    run = discretization.start_run(width, bound, discretization.count_points(width))
    while run.size < width:
        run = run.take_steps(context)
    return run.build_snapshots()
