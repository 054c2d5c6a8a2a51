"""Measure `solve_eigenproblem` and `solve_transient`: the listed cases, and the trust in their estimates."""

from argparse import Namespace
from collections.abc import Callable
from typing import Any

import numpy as np

import fnm_jax as fnm
from benchmarks import eigenvalue_cases, transient_cases
from benchmarks.measurement import (
    format_in_baseline_units,
    format_target_status,
    is_selected,
    print_header,
    print_row,
    run_in_fresh_process,
    time_call,
)
from benchmarks.trust import PROBLEMS_PER_PROCESS, TrialResult

type Case = eigenvalue_cases.EigenCase | transient_cases.TransientCase

CASE_NAMES = "E1", "E2", "E2s", "E3", "E4", "D1", "D2", "D3", "D4"
# Below this error, the closed forms themselves are not accurate enough to judge an estimate.
MIN_JUDGED_ERROR = 1e-12


def run_suite(options: Namespace) -> None:
    """Solve the cases E1 to E4 and D1 to D4, each twice in a fresh process, and print one row for each."""
    print_header("case", "rtol", "error", "estimate", "first call", "second call", "target", "met")
    for name in CASE_NAMES:
        if is_selected(name, options.only):
            (first, second, target), _ = run_in_fresh_process(_measure_listed_case, name, options.seed)
            times = (
                format_in_baseline_units(s, options.unit)
                for s in (first.seconds, second.seconds, target * options.unit)
            )
            is_met = (
                second.successful and second.error <= second.rtol and second.seconds <= target * options.unit
            )
            print_row(
                f"{name}: {second.label}",
                second.rtol,
                second.error,
                second.estimate,
                *times,
                format_target_status(is_met),
            )


def run_trust_suite(generator: Callable[[int, int], Case], options: Namespace) -> None:
    """Solve `options.count` problems of `generator`, and count false successes and accurate estimates."""
    print_header("problem", "rtol", "success", "error", "estimate", "seconds")
    trials = list[TrialResult]()
    for start in range(0, options.count, PROBLEMS_PER_PROCESS):
        indices = range(start, min(options.count, start + PROBLEMS_PER_PROCESS))
        trials += run_in_fresh_process(run_trials, generator, options.seed, indices, options.unit)[0]
    false_success_count = sum(trial.successful and not trial.error <= trial.rtol for trial in trials)
    judged = [trial for trial in trials if not max(trial.error, trial.estimate) < MIN_JUDGED_ERROR]
    accurate_rate = np.mean([trial.is_well_estimated for trial in judged])
    print_header(f"{len(trials)} problems", "target", "ours", "met")
    print_row(
        "successes with an error above the tolerance",
        0,
        false_success_count,
        format_target_status(not false_success_count),
    )
    label = f"estimates within a factor 5, of {len(judged)} above {MIN_JUDGED_ERROR:g}"
    print_row(label, "90%", f"{accurate_rate:.1%}", format_target_status(accurate_rate >= 0.9))
    print_row("solved", None, f"{np.mean([trial.successful for trial in trials]):.1%}", None)


def run_trials(
    generator: Callable[[int, int], Case], seed: int, indices: Any, time_limit: float
) -> list[TrialResult]:
    """Solve the problems of `generator` at `indices`, and print one row for each."""
    trials = []
    for index in indices:
        trial = _run_trial(generator(seed, index), time_limit=time_limit)
        cells = trial.rtol, trial.successful, trial.error, trial.estimate, f"{trial.seconds:.1f}"
        print_row(f"{index}: {trial.label}", *cells)
        trials.append(trial)
    return trials


def _run_trial(case: Any, **options: Any) -> TrialResult:
    output, seconds = time_call(lambda: case.solve(throw=False, **options))
    dimension = (output.functions if isinstance(output, fnm.Eigenpairs) else output.snapshots)[
        0
    ].domain.dimension
    is_successful = output.result == fnm.Result.successful
    return TrialResult(
        case.label,
        dimension,
        case.rtol,
        is_successful,
        case.measure_error(output),
        output.error_estimate,
        seconds,
    )


def _measure_listed_case(name: str, seed: int) -> tuple[TrialResult, TrialResult, float]:
    """Return a first call, a second call with fresh data functions, and the target time in units of B."""
    module = eigenvalue_cases if name.startswith("E") else transient_cases
    first, second = (_run_trial(module.build_listed_cases()[name][0], key=seed) for _ in range(2))
    return first, second, module.build_listed_cases()[name][1]
