"""Measure the reliability of the success flag and of the error estimate on manufactured problems."""

from argparse import Namespace
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import fnm_jax as fnm
from benchmarks.manufactured import ManufacturedCase
from benchmarks.measurement import (
    compute_relative_error,
    format_target_status,
    print_header,
    print_row,
    run_in_fresh_process,
    time_call,
)

ProblemGenerator = Callable[[int, int], ManufacturedCase]

# Compiled code accumulates with each problem, so the memory of a process grows with this count.
PROBLEMS_PER_PROCESS = 20
# The success rate is measured at COMMON_RTOL, on the problems of dimension up to COMMON_RTOL_MAX_DIMENSION.
COMMON_RTOL = 1e-4
COMMON_RTOL_MAX_DIMENSION = 4


class TrialResult(NamedTuple):
    """The outcome of one solve of a manufactured problem."""

    label: str
    dimension: int
    rtol: float
    successful: bool
    error: float
    estimate: float
    seconds: float

    @property
    def is_false_success(self) -> bool:
        """Return whether the solve reported success with an error that is above 2 · `rtol` or NaN."""
        return self.successful and not self.error <= 2 * self.rtol

    @property
    def is_well_estimated(self) -> bool:
        """Return whether the error estimate is within a factor of 5 of the true error."""
        return self.error / 5 <= self.estimate <= 5 * self.error


def run_trial(case: ManufacturedCase, norm: str, rtol: float, time_limit: float | None = None) -> TrialResult:
    """Solve `case` to `rtol` in `norm` within `time_limit` seconds, and measure the true error."""
    u, seconds = time_call(
        lambda: case.solve(case.problem, rtol=rtol, norm=norm, time_limit=time_limit, throw=False)
    )
    if u is None:
        return TrialResult(case.label, case.problem.domain.dimension, rtol, False, np.nan, np.nan, seconds)
    error = compute_relative_error(u, case.exact, norm)
    successful = u.result == fnm.Result.successful
    return TrialResult(
        case.label, case.problem.domain.dimension, rtol, successful, error, u.error_estimate, seconds
    )


def run_suite(generator: ProblemGenerator, options: Namespace) -> None:
    """Solve `options.count` problems of `generator` in each norm, and print the statistics."""
    for norm in options.norms:
        print_header("problem", "rtol", "success", "error", "estimate", "seconds")
        case_rtol_trials: list[TrialResult] = []
        common_rtol_trials: list[TrialResult] = []
        for start in range(0, options.count, PROBLEMS_PER_PROCESS):
            indices = range(start, min(options.count, start + PROBLEMS_PER_PROCESS))
            (case_rtol_chunk, common_rtol_chunk), _ = run_in_fresh_process(
                _run_trials, generator, options.seed, indices, norm, options.unit
            )
            case_rtol_trials += case_rtol_chunk
            common_rtol_trials += common_rtol_chunk
        _print_statistics(norm, case_rtol_trials, common_rtol_trials)


def _print_statistics(
    norm: str, case_rtol_trials: list[TrialResult], common_rtol_trials: list[TrialResult]
) -> None:
    false_success_count = sum(
        outcome.is_false_success for outcome in {*case_rtol_trials, *common_rtol_trials}
    )
    well_estimated_rate = np.mean([outcome.is_well_estimated for outcome in case_rtol_trials])
    common_count = len(common_rtol_trials)
    common_success_rate = sum(outcome.successful for outcome in common_rtol_trials) / max(1, common_count)
    success_rate = np.mean([outcome.successful for outcome in case_rtol_trials])
    print_header(f"{len(case_rtol_trials)} problems, {norm} norm", "target", "ours", "met")
    print_row(
        "successes with an error above twice the tolerance",
        0,
        false_success_count,
        format_target_status(not false_success_count),
    )
    print_row(
        "estimates within a factor 5",
        "95%",
        f"{well_estimated_rate:.1%}",
        format_target_status(well_estimated_rate >= 0.95),
    )
    print_row(
        f"solved at 1e-4, of {common_count} with d ≤ 4",
        "90%",
        f"{common_success_rate:.1%}",
        format_target_status(common_success_rate >= 0.9),
    )
    print_row("solved at their own tolerance", None, f"{success_rate:.1%}", None)


def _run_trials(
    generator: ProblemGenerator, seed: int, indices: range, norm: str, time_limit: float
) -> tuple[list[TrialResult], list[TrialResult]]:
    """Solve the problems at `indices`, and print one row for each.

    Returns:
        The trials at each problem's tolerance, and those of the low-dimensional problems at `COMMON_RTOL`.
    """
    case_rtol_trials = []
    common_rtol_trials = []
    for index in indices:
        case = generator(seed, index)
        outcome = run_trial(case, norm, case.rtol, time_limit)
        case_rtol_trials.append(outcome)
        cells = outcome.rtol, outcome.successful, outcome.error, outcome.estimate
        print_row(f"{index}: {case.label}", *cells, f"{outcome.seconds:.1f}")
        if outcome.dimension <= COMMON_RTOL_MAX_DIMENSION:
            if case.rtol != COMMON_RTOL:
                outcome = run_trial(case, norm, COMMON_RTOL, time_limit)
            common_rtol_trials.append(outcome)
    return case_rtol_trials, common_rtol_trials
