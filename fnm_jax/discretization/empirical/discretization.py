"""The empirical risk discretization, which minimizes the energy on the user's samples."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from fnm_jax.context.criteria import DEFAULT_RTOL
from fnm_jax.context.methods import Method, RelaxedGreedy
from fnm_jax.context.rounding_error import CONSTANT_FLOOR_RATIO, compute_rounding_floor
from fnm_jax.context.solve_context import SolveContext
from fnm_jax.context.stagnation import measure_convergence_rate
from fnm_jax.context.warm_start import WarmStart, reject_start
from fnm_jax.dictionaries.dictionary import AbstractDictionary
from fnm_jax.dictionaries.elements import RidgeElements
from fnm_jax.dictionaries.ridges import Tanh
from fnm_jax.discretization.empirical.enrichment import NetworkFit, SubspaceEnrichment
from fnm_jax.discretization.empirical.error_estimation import EmpiricalErrorEstimator, MeasuredIterate
from fnm_jax.discretization.empirical.ridge_network import (
    RidgeNetwork,
    build_constant_network,
    export_network,
    import_network,
)
from fnm_jax.discretization.empirical.sample_data import SampleData, evaluate_sample_data
from fnm_jax.discretization.empirical.tiles import SampleSplit, SampleSplitter
from fnm_jax.discretization.interface import Discretization
from fnm_jax.domains.samples import Samples
from fnm_jax.estimators.report import ErrorReport
from fnm_jax.problems.fit import Regression
from fnm_jax.quadrature.rule import Rule
from fnm_jax.solution.solution import HistoryEntry

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class EmpiricalState:
    """The state of `EmpiricalDiscretization`.

    Attributes:
        iterates: the constant, the history of the warm start, the warm start, and the result of each step.
        start_index: the index of the warm start in `iterates`, or 0 without one. The iterates between the
            constant and the warm start only enter the error estimates, and are never selected.
        fit: the result of the latest step, or None before the first.
        report: the report on `iterates`, or None before the first step.
        can_terminate: whether `report` is reliable enough to end the solve.
        fallback_report: the latest report with a usable estimate, for the time limit and Ctrl-C.
        last_returned_report: the latest report for which `can_terminate` was true.
    """

    iterates: tuple[MeasuredIterate, ...]
    start_index: int = 0
    fit: NetworkFit | None = None
    report: ErrorReport | None = None
    can_terminate: bool = False
    fallback_report: ErrorReport | None = None
    last_returned_report: ErrorReport | None = None


@dataclasses.dataclass
class EmpiricalDiscretization(Discretization[EmpiricalState]):
    """Grows a low-rank ridge network on training samples, and validates it on holdout samples.

    Attributes:
        context: the problem, the stopping criteria and the warm start.
        data: the problem at the samples.
        split: the training and holdout samples.
        dictionary: the ridge functions.
        default_max_neurons: the limit on the width if `neurons` is not given.
        min_validated_width: for an equation, no error estimate is trusted before this width is reached.
        min_stagnation_width: the convergence rate is not tested below this width.
        min_convergence_rate: an equation has stagnated if its error falls at a lower algebraic rate. The
            default is a decrease of 10% when the width is multiplied by 4.
        min_fit_convergence_rate: the same for a fit, whose error may be mostly noise in the target. The
            default is a decrease of 1%.
    """

    formulation: ClassVar[str] = "empirical risk"

    context: SolveContext
    data: SampleData
    split: SampleSplit
    dictionary: AbstractDictionary
    default_max_neurons: int = 2**8
    min_validated_width: int = 8
    min_stagnation_width: int = 32
    min_convergence_rate: float = 0.076
    min_fit_convergence_rate: float = 0.00725

    def __post_init__(self) -> None:
        context = self.context
        start_width = context.start.neuron_count if context.start else 0
        self._max_neurons = max(context.criteria.neurons or self.default_max_neurons, start_width)
        self._enrichment = SubspaceEnrichment(self.data, self.split, context.monitor, self._max_neurons)
        self._estimator = EmpiricalErrorEstimator(self.data, self.split, context.criteria.norm)

    def init(self) -> EmpiricalState:
        constant = build_constant_network(self.dictionary, self.data)
        iterates = [self._estimator.measure_network(constant)]
        if self.context.start and not self.data.has_constant_solution:
            iterates += self._measure_warm_start(self.context.start, constant.elements)
        return EmpiricalState(tuple(iterates), start_index=len(iterates) - 1)

    def step(self, state: EmpiricalState) -> EmpiricalState:
        if self.data.has_constant_solution:
            report = self._build_report(state.iterates, np.zeros(1), state.start_index)
            return _publish_report(state, report._replace(is_final=True))
        fit = self._fit_next_network(state)
        if fit is None:
            assert state.report is not None
            return _publish_report(state, state.report._replace(stagnated=True, is_final=True))
        iterates = self._append_iterate(state.iterates, fit)
        report = self._build_report(iterates, self._estimator.estimate_errors(iterates), state.start_index)
        width = fit.network.width
        logger.debug("%d neurons, rank %d: %s", width, fit.network.rank, iterates[-1].sampling_error)
        self.context.update_progress(width, report.estimate)
        state = dataclasses.replace(state, iterates=iterates, fit=fit, report=report, can_terminate=False)
        # New data may need directions that a warm start lacks, and only the next step tries those.
        is_rank_untested = fit.is_refit and not fit.is_rank_sufficient
        if not self.data.is_fit and (width < self.min_validated_width or is_rank_untested):
            return state
        if self._has_stagnated(iterates, report, fit):
            return _publish_report(state, report._replace(stagnated=True, is_final=True))
        if width >= self._max_neurons:
            return _publish_report(state, report._replace(is_final=True))
        if self.data.is_fit or fit.is_rank_sufficient:
            return _publish_report(state, report)
        return dataclasses.replace(state, fallback_report=report)

    def get_report(self, state: EmpiricalState) -> ErrorReport | None:
        return state.report if state.can_terminate else None

    def finalize(self, state: EmpiricalState) -> ErrorReport | None:
        reports = [report for report in (state.last_returned_report, state.fallback_report) if report]
        return min(reports, key=lambda report: report.error, default=None)

    def explain_failure(self, state: EmpiricalState) -> str | None:
        report = self.finalize(state)
        if report is None:
            return None
        noise = state.iterates[report.best].sampling_error.noise
        tolerance = self.context.criteria.compute_tolerance(report.centered_norm)
        sample_count = len(self.data.samples.points)
        if noise > min(tolerance, report.error / 2) and not self.data.is_fit:
            return (
                f"More samples are needed: with N = {sample_count} the relative sampling noise is "
                f"{noise / report.centered_norm:.1e}, and it decreases as 1/√N. Add samples, especially "
                "where |∇u| is large, or loosen the tolerance."
            )
        if noise > report.error / 2:
            return (
                f"More samples are needed: with N = {sample_count} the network overfits, and its holdout "
                "error is well above its training error. Add samples, or loosen the tolerance."
            )
        if isinstance(self.context.problem, Regression) and report.stagnated:
            return (
                "That is the prediction error on the holdout samples, and noise in `y` is the likely cause. "
                "Omit the tolerance to stop at the minimum of the holdout error."
            )
        return None

    def _measure_warm_start(self, start: WarmStart, elements: RidgeElements) -> list[MeasuredIterate]:
        """Measure the nonconstant networks in the history of `start`, and then `start` itself."""
        networks: list[RidgeNetwork | None] = [
            import_network(network, elements, self.data) for network in (*start.history, start.network)
        ]
        if networks[-1] is None:
            reject_start(
                f"has neurons that {self.dictionary} lacks. Pass the `dictionary` that it was solved with"
            )
        iterates = [
            self._estimator.measure_network(network)
            for network in networks
            if network is not None and network.rank
        ]
        holdout_points = self.data.samples.points[self.split.holdout.indices.ravel()]
        if not self.data.is_fit or not start.domain.inside(holdout_points).any():
            return iterates

        # `start` may have been trained on the holdout samples, so its stored estimate is a lower bound.
        def apply_stored_estimate(iterate: MeasuredIterate) -> MeasuredIterate:
            noise, bias = iterate.sampling_error
            stored_error = start.stored_error_estimate * iterate.centered_norm
            return iterate.replace_noise(max(noise, np.sqrt(max(0, stored_error**2 - bias**2))))

        return [apply_stored_estimate(iterate) for iterate in iterates]

    def _fit_next_network(self, state: EmpiricalState) -> NetworkFit | None:
        """Refit the warm start in the first step, and otherwise enrich. Return None at the size limit."""
        if state.fit is not None:
            return self._enrichment.enrich_network(state.fit.network, state.fit, self.context.rng)
        network = state.iterates[-1].network
        if network.rank:
            return self._enrichment.refit_network(network)
        return self._enrichment.enrich_network(network, None, self.context.rng)

    def _append_iterate(
        self, iterates: Sequence[MeasuredIterate], fit: NetworkFit
    ) -> tuple[MeasuredIterate, ...]:
        latest = self._estimator.measure_fit(fit, self.context.rng)
        constant, *earlier = iterates
        if fit.is_refit and not self.data.is_fit:
            # The warm start and its history have about the same noise as its refit to these samples.
            earlier = [iterate.replace_noise(latest.sampling_error.noise) for iterate in earlier]
        return constant, *earlier, latest

    def _build_report(
        self, iterates: Sequence[MeasuredIterate], errors: np.ndarray, start_index: int
    ) -> ErrorReport:
        """Report on the iterates within the limit on the width. Wider ones only enter `errors`."""
        last = iterates[-1]
        count = sum(iterate.network.width <= self._max_neurons for iterate in iterates)
        errors = errors[:count]
        eligible_indices = np.delete(np.arange(count), slice(1, start_index))
        best_index = int(eligible_indices[errors[eligible_indices].argmin()])
        rounding_floor = compute_rounding_floor(last.norm)
        is_nonconstant = last.centered_norm > CONSTANT_FLOOR_RATIO * rounding_floor
        error_scale = last.centered_norm if is_nonconstant else last.norm or 1.0
        entries = []
        for iterate, error in zip(iterates[:count], errors, strict=True):
            network = export_network(iterate.network, self.data, self.dictionary)
            entries.append(HistoryEntry(network, iterate.energy, float(error / error_scale)))
        return ErrorReport(
            entries,
            errors,
            best_index,
            last.centered_norm,
            rounding_floor,
            reference_error_ratio=0.0,
            stagnated=False,
            point_count=self.split.training.sample_count,
        )

    def _has_stagnated(
        self, iterates: Sequence[MeasuredIterate], report: ErrorReport, fit: NetworkFit
    ) -> bool:
        """Return whether wider networks are of no use. They always are if only `neurons` was given."""
        criteria = self.context.criteria
        if not criteria.has_tolerance and criteria.neurons is not None:
            return False
        if not criteria.has_tolerance and report.error <= DEFAULT_RTOL * report.centered_norm:
            return True
        widths = np.array([iterate.network.width for iterate in iterates])
        width = widths[-1]
        is_noise_dominated = fit.is_rank_sufficient and iterates[-1].sampling_error.noise > report.error
        if is_noise_dominated and width >= 2 * max(self.min_validated_width, widths[report.best]):
            return True
        # The estimates are noisy, so the rate is measured over two doublings of the width.
        earlier_error = report.errors[: np.sum(4 * widths <= width)].min(initial=np.inf)
        rate = measure_convergence_rate([width / 4, width], [earlier_error, report.error])
        min_rate = self.min_fit_convergence_rate if self.data.is_fit else self.min_convergence_rate
        return bool(width >= self.min_stagnation_width and rate < min_rate)


def build_empirical_discretization(
    context: SolveContext,
    samples: Samples,
    dictionary: AbstractDictionary | None,
    method: Method | None,
    quadrature: Rule | None,
) -> EmpiricalDiscretization:
    """Validate the options of a solve on `samples`, and return its discretization.

    Raises:
        ValueError: the problem, `method` or `quadrature` is not supported on `Samples`.
    """
    if quadrature is not None:
        raise ValueError(
            f"`quadrature` must be None on `Samples`, whose points are the quadrature rule; got {quadrature}."
        )
    if isinstance(method, RelaxedGreedy) or (
        method and (method.refine is False or not method.by_energy or method.form == "residual")
    ):
        raise ValueError(
            f"`method` {method} is not supported on `Samples`, where neurons are selected by energy and "
            "optimized in the weak form. Omit `method`."
        )
    dictionary = dictionary or (context.start and context.start.dictionary) or Tanh()
    data = evaluate_sample_data(context.problem, samples)
    split = SampleSplitter().split_samples(data, context.rng)
    return EmpiricalDiscretization(context, data, split, dictionary)


def _publish_report(state: EmpiricalState, report: ErrorReport) -> EmpiricalState:
    """Return `state` with `report` as the one that termination is decided on."""
    return dataclasses.replace(
        state, report=report, can_terminate=True, fallback_report=report, last_returned_report=report
    )
