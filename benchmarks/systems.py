"""Measure the cases V1 to V6, and count false successes on random systems."""

from argparse import Namespace

import numpy as np

import fnm_jax as fnm
from benchmarks.manufactured_systems import generate_system_case
from benchmarks.measurement import (
    format_in_baseline_units,
    format_target_status,
    is_selected,
    print_header,
    print_row,
    run_in_fresh_process,
    time_call,
)
from benchmarks.system_cases import CASES, measure_relative_error

# A success is false if the error exceeds the tolerance by this factor.
FALSE_SUCCESS_FACTOR = 2
# An estimate is sharp if it is within this factor of the error.
SHARP_FACTOR = 5
TRUST_TIME_LIMIT = 60
# Each process solves this many problems, which bounds the memory of the compiled kernels.
PROBLEMS_PER_PROCESS = 20


def run_suite(options: Namespace) -> None:
    """Print the results of the V cases. The time limit applies to a second call, with new data functions."""
    print_header(
        "case", "rtol", "error", "estimate", "value", "neurons", "allowed", "time", "first call", "met"
    )
    for name, build_case in CASES.items():
        if is_selected(name.split()[0], options.only):
            (is_accurate, *cells, seconds), _ = run_in_fresh_process(_solve_twice, name, options.seed)
            allowed = build_case().time_fraction * options.unit
            times = (format_in_baseline_units(value, options.unit) for value in (allowed, *seconds[::-1]))
            print_row(name, *cells, *times, format_target_status(is_accurate and seconds[1] <= allowed))


def run_trust_suite(options: Namespace) -> None:
    """Print each random system's error and estimate, and the counts of false successes and failures."""
    print_header("index", "problem", "rtol", "result", "error", "estimate", "neurons")
    rows = []
    for start in range(0, options.count, PROBLEMS_PER_PROCESS):
        indices = range(start, min(options.count, start + PROBLEMS_PER_PROCESS))
        rows += run_in_fresh_process(solve_random_systems, options.seed, indices)[0]
    is_successful, rtol, error, estimate = np.array(rows).T
    false_count = np.sum(is_successful * (error > FALSE_SUCCESS_FACTOR * rtol))
    sharp_count = np.sum(abs(np.log(estimate / error)) <= np.log(SHARP_FACTOR))
    print_header("problems", "failures", "false successes", f"estimates within a factor {SHARP_FACTOR}")
    print_row(len(rows), int(np.sum(1 - is_successful)), int(false_count), int(sharp_count))


def solve_random_systems(seed: int, indices: range) -> list[tuple[bool, float, float, float]]:
    """Print one row for each problem, and return its success flag, tolerance, error and estimate."""
    rows = []
    for index in indices:
        description, case = generate_system_case(seed, index)
        u = fnm.solve(case.problem, rtol=case.rtol, time_limit=TRUST_TIME_LIMIT, throw=False)
        error = measure_relative_error(u, case.exact, case.free_components)
        print_row(index, description, case.rtol, u.result.name, error, u.error_estimate, u.neurons)
        rows.append((u.result == fnm.Result.successful, case.rtol, error, u.error_estimate))
    return rows


def _solve_twice(name: str, key: int) -> tuple:
    """Return whether the case is met, the cells of its row, and the times of both calls in seconds."""
    seconds = []
    for _ in range(2):
        case = CASES[name]()
        u, duration = time_call(
            lambda case=case: fnm.solve(case.problem, rtol=case.rtol, key=key, throw=False)
        )
        seconds.append(duration)
    error = case.exact and measure_relative_error(u, case.exact, case.free_components)
    value = case.probe and np.asarray(case.probe(u)).item()
    is_accurate = u.result == fnm.Result.successful and (error is None or error <= case.rtol)
    is_accurate &= value is None or abs(value - case.expected) <= 10 * case.rtol * abs(case.expected)
    return is_accurate, case.rtol, error, u.error_estimate, value and f"{value:.8g}", u.neurons, seconds
