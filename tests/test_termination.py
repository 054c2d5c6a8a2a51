"""The termination rule, the stagnation rule and the adaptive solver, on synthetic error reports."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fnm_jax as fnm
from fnm_jax import Result
from fnm_jax.context.criteria import SolveMonitor, StoppingCriteria
from fnm_jax.context.solve_context import SolveContext
from fnm_jax.context.stagnation import is_tolerance_unreachable, measure_convergence_rate
from fnm_jax.discretization.interface import Discretization
from fnm_jax.estimators.report import ErrorReport
from fnm_jax.networks.network import Network
from fnm_jax.solution.records import HistoryEntry
from fnm_jax.solvers.adaptive import AdaptiveSolver, Phase, Trial
from fnm_jax.solvers.termination import classify_error, decide_termination
from tests.helpers import LINE

ROUNDING_FLOOR = 1e-15
NEURON_COUNTS = np.array([8, 16, 32, 64])


def build_fake_context(rtol=1e-6, atol=0.0, problem=None, time_limit=None):
    criteria = StoppingCriteria(rtol, atol, "L2", None)
    monitor = SolveMonitor(time_limit)
    return SolveContext(problem, criteria, monitor, np.random.default_rng(0), None, 0.0, False)


def build_report(error, network=None, **fields):
    """Return the report on one iterate. Its centered norm is 1 unless `fields` replaces it."""
    entries = [HistoryEntry(network, 0.0, error)]
    return ErrorReport(entries, np.array([error]), 0, 1.0, ROUNDING_FLOOR, 0.0, False)._replace(**fields)


@pytest.mark.parametrize(
    ("rtol", "error", "fields", "expected"),
    [
        (1e-6, 1e-3, {}, None),
        (1e-6, 1e-6, {}, Result.successful),
        (1e-6, 1e-7, {"stagnated": True}, Result.successful),
        (1e-6, 1e-4, {"centered_norm": 1e3}, Result.successful),
        (1e-6, 1e-7, {"centered_norm": 1e-3}, None),
        (1e-6, 1e-3, {"is_final": True}, Result.width_reached),
        (1e-6, 1e-3, {"stagnated": True}, Result.stagnated),
        (1e-6, 1e-3, {"stagnated": True, "is_final": True}, Result.stagnated),
        (1e-18, 1e-3, {"is_final": True}, Result.rounding_reached),
        (1e-14, 5e-14, {"is_final": True}, Result.rounding_reached),
        (1e-14, 1e-12, {"is_final": True}, Result.width_reached),
        (1e-14, 1e-12, {"stagnated": True}, Result.rounding_reached),
        (1e-6, np.nan, {"is_final": True}, Result.stagnated),
        (1e-6, np.inf, {"centered_norm": np.inf, "rounding_floor": np.inf}, None),
        (1e-6, 1.0, {"centered_norm": np.inf, "is_final": True}, Result.stagnated),
        (0.0, 0.0, {}, None),
        (0.0, 0.5, {"is_final": True}, Result.successful),
    ],
    ids=str,
)
def test_result_codes(rtol, error, fields, expected):
    assert decide_termination(build_fake_context(rtol), build_report(error, **fields)) is expected


@pytest.mark.parametrize(("error", "expected"), [(2.9e-3, Result.successful), (3.1e-3, None)])
def test_rtol_and_atol_add(error, expected):
    assert decide_termination(build_fake_context(rtol=1e-3, atol=2e-3), build_report(error)) is expected


@pytest.mark.parametrize(("error", "expected"), [(1e-4, Result.rounding_reached), (1e-2, Result.stagnated)])
def test_float32_stagnation_below_half_precision_is_attributed_to_rounding(error, expected, float32):
    report = build_report(error, stagnated=True, rounding_floor=5e-7)
    assert decide_termination(build_fake_context(1e-5), report) is expected


@pytest.mark.parametrize(("source", "expected"), [(6.0, Result.successful), (6.1, Result.rounding_reached)])
def test_a_constant_iterate_succeeds_only_if_it_solves_the_equation(source, expected):
    # The iterate is u = 3, which solves −u″ + 2u = 6.
    elements = fnm.Fourier().build_elements(LINE, 0, bounded=False)
    network = Network(elements, np.zeros((1, 2)), np.array([3.0]))
    context = build_fake_context(problem=fnm.Elliptic(LINE, source, reaction=2))
    assert decide_termination(context, build_report(1e-15, network, centered_norm=1e-15)) is expected


def test_classification_accepts_traced_arrays():
    classify = lambda error, is_stagnated: classify_error(
        error, 1e-14, 1.0, ROUNDING_FLOOR, is_stagnated=is_stagnated, balances_load=False
    )
    errors = jnp.array([1e-15, 1e-3, 1e-3, 5e-14, np.nan])
    codes = jax.jit(jax.vmap(classify))(errors, jnp.array([False, False, True, False, False]))
    expected = ["successful", "width_reached", "stagnated", "rounding_reached", "stagnated"]
    assert [Result(code).name for code in codes.tolist()] == expected


@pytest.mark.parametrize("order", [0.0, 0.5, 4.0])
def test_convergence_rate_of_a_power_law(order):
    neuron_counts = np.array([3, 10, 17, 40, 50])
    assert measure_convergence_rate(neuron_counts, 7 * neuron_counts**-order) == pytest.approx(order)


def test_convergence_rate_uses_the_latest_doubling():
    assert measure_convergence_rate(NEURON_COUNTS, [1, 1e-2, 1e-4, 0.5e-4]) == pytest.approx(1)


@pytest.mark.parametrize(
    ("neuron_counts", "errors"),
    [([8], [1]), ([40, 64], [1, 0.9]), ([0, 64], [1, 0.9]), ([8, 64], [np.inf, 1]), ([8, 64], [1, 0])],
)
def test_an_undefined_rate_is_not_stagnation(neuron_counts, errors):
    assert np.isnan(measure_convergence_rate(neuron_counts, errors))
    assert not is_tolerance_unreachable(neuron_counts, errors, 1e-12, 128)


@pytest.mark.parametrize(
    ("tolerance", "max_neurons", "expected"),
    [
        (1 / 1024, 1024, False),  # the observed order 1 reaches it
        (1.01 / 64 / 16**2, 1024, False),  # the extrapolated order 2 reaches it
        (0.99 / 64 / 16**2, 1024, True),
        (1 / 65, 64, True),
        (1 / 63, 32, False),
    ],
)
def test_stagnation_extrapolates_the_rate_to_max_neurons(tolerance, max_neurons, expected):
    assert is_tolerance_unreachable(NEURON_COUNTS, 1 / NEURON_COUNTS, tolerance, max_neurons) is expected


@dataclasses.dataclass
class FakeDiscretization(Discretization[int]):
    """Step i reports `errors[i]`, or nothing if that is None. The state is the step count."""

    errors: list
    formulation: str = "first"
    failure_cause: str | None = None

    def init(self):
        return 0

    def step(self, state):
        return state + 1

    def get_report(self, state):
        if state == 0 or self.errors[state - 1] is None:
            return None
        return build_report(self.errors[state - 1], is_final=state == len(self.errors))

    def explain_failure(self, state):
        return self.failure_cause


def build_phase(*arguments):
    return Phase(lambda _: FakeDiscretization(*arguments))


FORBIDDEN_PHASE = Phase(lambda _: pytest.fail("The solver built a phase after it should have ended."))


def run_solver(*phases, rtol=1e-6):
    """Return the outcome and the step count."""
    solver = AdaptiveSolver(build_fake_context(rtol), phases)
    state = solver.init()
    for _ in range(20):
        state = solver.step(state)
        outcome = solver.terminate(state)
        if outcome is not None:
            return outcome, state.step_count
    pytest.fail("The solver did not terminate in 20 steps.")


def test_solver_stops_at_the_first_report_within_the_tolerance():
    outcome, step_count = run_solver(build_phase([None, 1e-2, None, 1e-7, 1e-9]), FORBIDDEN_PHASE)
    assert (outcome.result, outcome.report.error, step_count) == (Result.successful, 1e-7, 4)


def test_no_fallback_follows_the_rounding_limit():
    outcome, _ = run_solver(build_phase([1e-3, 1e-14]), FORBIDDEN_PHASE, rtol=1e-18)
    assert outcome.result == Result.rounding_reached


@pytest.mark.parametrize(
    ("fallback_error", "formulation", "result", "failure_cause"),
    [
        (1e-7, "second", Result.successful, None),
        (1e-4, "second", Result.width_reached, "first cause"),
        (1e-3, "first", Result.width_reached, "first cause"),
        (1e-2, "first", Result.width_reached, "first cause"),
        (np.nan, "first", Result.width_reached, "first cause"),
    ],
)
def test_the_most_accurate_phase_gives_the_outcome(fallback_error, formulation, result, failure_cause):
    first = build_phase([1e-1, 1e-3], "first", "first cause")
    outcome, step_count = run_solver(first, build_phase([fallback_error], "second"))
    assert (outcome.formulation, outcome.result, step_count) == (formulation, result, 3)
    assert outcome.failure_cause == failure_cause
    assert outcome.report.error == np.nanmin([1e-3, fallback_error])


def test_a_finite_fallback_replaces_a_diverged_phase():
    outcome, _ = run_solver(build_phase([np.inf]), build_phase([1e-2], "second"))
    assert (outcome.formulation, outcome.report.error) == ("second", 1e-2)


def test_each_phase_receives_the_best_earlier_report_and_may_be_skipped():
    reports = []
    skipped = Phase(reports.append)
    outcome, step_count = run_solver(skipped, build_phase([1e-3]), build_phase([1e-2], "second"), skipped)
    assert [report and report.error for report in reports] == [None, 1e-3]
    assert (outcome.formulation, step_count) == ("first", 2)


@pytest.mark.parametrize(("start_error", "expected"), [(1e-7, ("first", 2)), (1e-2, ("second", 3))])
def test_a_warm_start_phase_stops_at_its_first_report(start_error, expected):
    warm_start = build_phase([None, start_error, 1e-9])._replace(stops_at_first_report=True)
    outcome, step_count = run_solver(warm_start, build_phase([1e-8], "second"))
    assert (outcome.formulation, step_count) == expected


def build_phase_with_trial(trial_errors):
    """The trial is due from the second step on. Without `trial_errors` it does not apply."""
    build = lambda: FakeDiscretization(trial_errors, "trial") if trial_errors else None
    return build_phase([1e-1, 1e-2, 1e-3, 1e-7])._replace(
        trial=Trial(lambda report: report.error < 0.05, build)
    )


@pytest.mark.parametrize(
    ("trial_errors", "expected"),
    [([1e-8], ("trial", 3)), ([1.0, 1e-4], ("first", 6)), (None, ("first", 4))],
)
def test_a_trial_runs_once_and_a_missed_one_resumes_the_phase(trial_errors, expected):
    outcome, step_count = run_solver(build_phase_with_trial(trial_errors), FORBIDDEN_PHASE)
    assert (outcome.formulation, step_count) == expected
    assert outcome.result == Result.successful


def test_an_interrupted_trial_competes_with_the_paused_phase():
    solver = AdaptiveSolver(build_fake_context(), [build_phase_with_trial([1.0, 1e-4, 1e-9])])
    state = solver.step(solver.step(solver.init()))
    for expected in ("first", 1e-2), ("trial", 1e-4):
        state = solver.step(state)
        for outcome in solver.get_best_outcome(state), solver.terminate(solver.finish_phase(state)):
            assert (outcome.formulation, outcome.report.error) == expected


def test_an_unfinished_phase_competes_for_the_best_outcome():
    solver = AdaptiveSolver(
        build_fake_context(), [build_phase([1e-2]), build_phase([1e-1, 1e-3, 1e-9], "second")]
    )
    state = solver.init()
    assert solver.get_best_outcome(state) is None
    assert not solver.context.monitor.has_solution
    for expected_error in 1e-2, 1e-2, 1e-3:
        state = solver.step(state)
        assert solver.get_best_outcome(state).report.error == expected_error
        assert solver.terminate(state) is None
    assert solver.context.monitor.has_solution
    assert solver.terminate(solver.finish_phase(state)).report.error == 1e-3


def test_finalization_runs_after_the_deadline():
    context = build_fake_context(time_limit=-1.0)

    class DeadlineCheckingDiscretization(FakeDiscretization):
        def finalize(self, state):
            context.monitor.check_deadline()
            return build_report(5e-3)

    solver = AdaptiveSolver(context, [Phase(lambda _: DeadlineCheckingDiscretization([1e-2, 1e-9]))])
    state = solver.finish_phase(solver.step(solver.init()))
    assert solver.terminate(state).report.error == 5e-3
