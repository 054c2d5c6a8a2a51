"""Measure the time to a tolerance. The time limit applies to a second call, with new data functions."""

from argparse import Namespace

import fnm_jax as fnm
from benchmarks import accuracy, finite_elements, published
from benchmarks.cases import ROUGH_CASES, TOLERANCE_CASES
from benchmarks.measurement import (
    compute_relative_error,
    format_in_baseline_units,
    format_target_status,
    is_selected,
    print_header,
    print_row,
    run_in_fresh_process,
    time_call,
)
from benchmarks.tolerance_table import RepeatedSolve, print_tolerance_header, print_tolerance_row

CASES = TOLERANCE_CASES | ROUGH_CASES
MAX_MEMORY_GB = 4
MAX_COLD_OVERHEAD_IN_B = 1 / 3  # The limit on the time of the first call minus that of the second.
REFINED_NEURON_COUNTS = {"P3": 128, "P4": 256, "P6": 256, "P7": 512}


def run_suite(options: Namespace) -> None:
    """Print the results of the T and R cases."""
    print_tolerance_header()
    for name, case in CASES.items():
        if not is_selected(name, options.only):
            continue
        result, memory_gb = run_in_fresh_process(_solve_twice, name, options.seed)
        successful, error, _, _, cold_seconds, warm_seconds = result
        if case.time_limit_in_b:
            time_limit = case.time_limit_in_b * options.unit
        else:
            time_limit, _ = run_in_fresh_process(finite_elements.measure_time_limit, name)
        cold_overhead = cold_seconds - warm_seconds
        is_accurate = successful and error <= case.rtol
        is_fast = warm_seconds <= time_limit and cold_overhead <= MAX_COLD_OVERHEAD_IN_B * options.unit
        is_met = is_accurate and is_fast and memory_gb <= MAX_MEMORY_GB
        print_tolerance_row(
            name, case.rtol, result, memory_gb, time_limit=time_limit, unit=options.unit, is_met=is_met
        )


def _solve_twice(name: str, key: int) -> RepeatedSolve:
    """Solve the case `name` twice.

    Returns:
        The success flag, error, estimate and neuron count of the second solve, and both times in seconds.
    """
    case = CASES[name]
    seconds = []
    for _ in range(2):
        problem, exact = case.build_problem()
        u, duration = time_call(
            lambda problem=problem: fnm.solve(problem, rtol=case.rtol, key=key, throw=False)
        )
        seconds.append(duration)
    cold_seconds, warm_seconds = seconds
    successful = u.result == fnm.Result.successful
    return (
        successful,
        compute_relative_error(u, exact),
        u.error_estimate,
        u.neurons,
        cold_seconds,
        warm_seconds,
    )


def run_refined_suite(options: Namespace) -> None:
    """Print the Hᵐ errors with `refine=True`, whose targets are half the published errors."""
    print_header("case, refine=True", "neurons", "half the published Hᵐ", "ours", "time", "met")
    for name, neurons in REFINED_NEURON_COUNTS.items():
        if not is_selected(name, options.only):
            continue
        (max_error,) = (
            row.seminorm_error / 2
            for row in published.build_published_cases()[name].rows
            if row.neurons == neurons
        )
        result, _ = run_in_fresh_process(accuracy.measure_errors, name, neurons, options.seed, True)
        _, seminorm_error, seconds = result
        is_met = seminorm_error <= max_error and seconds <= accuracy.MAX_TIME_IN_B * options.unit
        print_row(
            name,
            neurons,
            max_error,
            seminorm_error,
            format_in_baseline_units(seconds, options.unit),
            format_target_status(is_met),
        )
