"""Test that the other solvers of the race converge, and that its report gives the correct statuses."""

import json

import jax.numpy as jnp
import pytest

import fnm_jax as fnm
from benchmarks.race import feature_search, finite_elements, records, report, targets
from benchmarks.race.problems import RaceCase
from benchmarks.race.records import ProblemResults, Run, UnsupportedProblemError, select_best_run

TIME_LIMIT_SECONDS = 60.0  # No test is expected to reach this limit.


@pytest.fixture(scope="module")
def advection_diffusion_case():
    """Return −∇·(a∇u) + b·∇u + 3u = f with mixed conditions, on a box that needs shifting and scaling."""
    exact = lambda x: jnp.exp(x[0] / 4 + x[1] / 2)
    diffusion = lambda x: x[0]
    source = lambda x: (-1 / 4 - 5 * x[0] / 16 + 1 / 4 + 1 + 3) * exact(x)
    boundary = [
        fnm.Dirichlet(exact, where="x0-"),
        fnm.Robin(2, lambda x: (x[0] / 4 + 2) * exact(x), where="x0+"),
        fnm.Neumann(field=lambda x: x[0] * exact(x) * jnp.array([1 / 4, 1 / 2]), where=["x1-", "x1+"]),
    ]
    lower_order_terms = {"advection": [1, 2], "reaction": 3}
    return RaceCase(
        fnm.Elliptic(
            fnm.Box([2, 0], [6, 3]), source, diffusion=diffusion, boundary=boundary, **lower_order_terms
        ),
        exact,
        1e-7,
    )


@pytest.fixture(scope="module")
def beam_case():
    """Return (xw″)″ = f on (1, 5), clamped at one end and loaded at the other."""
    exact = lambda x: jnp.exp(x[0] / 2)
    end_value = float(jnp.exp(2.5))
    boundary = [
        fnm.Clamped(exact, where="x0-"),
        fnm.Neumann(-(1 / 4 + 5 / 8) * end_value, where="x0+"),
        fnm.Neumann(5 / 4 * end_value, derivative=1, where="x0+"),
    ]
    source = lambda x: (1 / 4 + x[0] / 16) * exact(x)
    return RaceCase(
        fnm.Elliptic(fnm.Interval(1, 5), source, order=4, diffusion=lambda x: x[0], boundary=boundary),
        exact,
        1e-6,
    )


@pytest.mark.parametrize(
    ("fixture_name", "element", "target_error"),
    [
        ("advection_diffusion_case", finite_elements.Element("QuadP", 6, True), 1e-9),
        ("beam_case", finite_elements.Element("LineHermite", 3), 1e-6),
    ],
)
def test_finite_elements_refine_until_target_error(fixture_name, element, target_error, request, monkeypatch):
    case = request.getfixturevalue(fixture_name)
    monkeypatch.setitem(finite_elements.ELEMENT_CHOICES, (case.dimension, case.order), [element])
    monkeypatch.setattr(finite_elements, "REPEAT_COUNT", 1)
    *coarser_runs, finest_run = finite_elements.run_contestant(case, TIME_LIMIT_SECONDS, 0)
    assert finest_run.error <= target_error < min(run.error for run in coarser_runs)


@pytest.mark.parametrize("fixture_name", ["advection_diffusion_case", "beam_case"])
def test_random_features_reach_tolerance_in_oracle_and_validation_search(fixture_name, request):
    case = request.getfixturevalue(fixture_name)
    runs = feature_search.run_contestant(case, TIME_LIMIT_SECONDS, 0)
    problem_results = ProblemResults("", "", case.dimension, case.kind, case.rtol, runs, {})
    oracle_run, search_run = (
        select_best_run(problem_results.get_runs(series), case.rtol)
        for series in (records.FEATURES_ORACLE, records.FEATURES_SEARCH)
    )
    assert max(oracle_run.error, search_run.error) <= case.rtol


def test_finite_elements_reject_four_dimensions():
    case = RaceCase(
        fnm.Elliptic(fnm.Box([0] * 4, [1] * 4), boundary=fnm.Dirichlet(lambda x: x[0])), lambda x: x[0], 1e-4
    )
    with pytest.raises(UnsupportedProblemError, match="three dimensions"):
        finite_elements.run_contestant(case, TIME_LIMIT_SECONDS, 0)


def build_problem_results(*runs, kind=records.SMOOTH_3D, dimension=3, **absent):
    return ProblemResults(
        "X", "a | b", dimension, kind, 1e-4, [Run(series, "", *fields) for series, *fields in runs], absent
    )


def get_status(problem_results, target):
    (comparison,) = (
        comparison
        for comparison in targets.generate_comparisons(problem_results)
        if comparison.target == target
    )
    return comparison.status


@pytest.mark.parametrize(
    ("fem_results", "fnm_results", "expected"),
    [
        ([(1e-5, 0.1), (1e-6, 2), (1e-8, 9)], [(1e-7, 1)], targets.MET),
        ([(1e-6, 2), (1e-8, 9)], [(1e-5, 0.1), (1e-7, 1.1)], targets.MISSED),
        ([(1e-6, 2)], [(2e-6, 0.1)], targets.MISSED),
        ([(1e-4, 2)], [(1e-7, 1)], targets.MET),  # scikit-fem would need even longer to reach 1e-6.
        ([(1e-4, 2)], [(1e-7, 3)], targets.UNDECIDED),
        ([], [(1e-7, 1e-9)], targets.UNDECIDED),
    ],
)
def test_statuses_against_finite_elements(fem_results, fnm_results, expected):
    runs = [(records.FEM, 1, *run) for run in fem_results] + [(records.WARM, 1, *run) for run in fnm_results]
    assert get_status(build_problem_results(*runs), targets.FEM_TIME_TARGETS[records.SMOOTH_3D]) == expected


def test_each_target_compares_its_series_and_cost():
    problem_results = build_problem_results(
        (records.PINN, 200, 1e-5, 10),
        (records.PINN, 200, 1e-3, 100),
        (records.FEATURES_ORACLE, 400, 1e-3, 0.1),
        (records.FEATURES_SEARCH, 512, 2e-3, 1.9),
        (records.COLD, 50, 1e-3, 0.01),
        (records.WARM, 50, 1e-3, 1),
        (records.REFINED, 100, 1e-3, 99),
        dimension=4,
        kind=records.OTHER,
    )
    outcomes = [
        (comparison.target, comparison.error, comparison.status)
        for comparison in targets.generate_comparisons(problem_results)
    ]
    assert outcomes == [
        (targets.PINN_TIME_TARGET, 1e-3, targets.MET),
        (targets.FEATURES_TIME_TARGET, 2e-3, targets.MISSED),
        (targets.FEATURES_NEURON_TARGET, 1e-3, targets.MET),
    ]


def test_report_marks_targets_against_absent_solvers_undecided(tmp_path):
    successful_results = build_problem_results(
        (records.FEM, 9, 1e-4, 2), (records.WARM, 9, 1e-7, 1), deepxde="not installed"
    )
    crashed_results = build_problem_results(
        (records.FEATURES_SEARCH, 9, float("inf"), 1), fnm_jax="failed: MemoryError", kind=records.OTHER
    )
    timings = [
        report.BaselineTiming("quick", 1 / 60, 0.4),
        report.BaselineTiming("slow", 1 / 6, 5.1),
        report.BaselineTiming("wrong", 1, 1, False),
    ]
    report.write_report(
        report.RaceResults(
            report.build_metadata(30, None, 0, False, {}), timings, [successful_results, crashed_results]
        ),
        tmp_path,
    )

    text = (tmp_path / "race.md").read_text(encoding="utf-8")
    statuses = [
        line.split(" | ")[-1].strip(" |")
        for line in text.split("## ")[0].splitlines()
        if line.startswith("|")
    ]
    assert statuses[2:] == ["yes", "NO", "NO", "undecided", "yes", *["undecided"] * 3, "NO", "undecided"]
    assert "| not installed |" in text
    assert "not reached; at best 1.0e-04 in 2 s" in text
    assert "X: a \\| b" in text
    saved = json.loads((tmp_path / "race.json").read_text(encoding="utf-8"))
    saved_errors = [run["error"] for problem_results in saved["heats"] for run in problem_results["runs"]]
    assert saved_errors == [1e-4, 1e-7, None]
    assert (tmp_path / "X.png").stat().st_size
