"""Solve the published rows with the same dictionary and width. Times include compilation."""

from argparse import Namespace

import fnm_jax as fnm
from benchmarks import published
from benchmarks.measurement import (
    format_in_baseline_units,
    format_target_status,
    is_selected,
    print_header,
    print_row,
    run_in_fresh_process,
    time_call,
)

MAX_TIME_IN_B = 4


def run_suite(options: Namespace) -> None:
    """Print our errors next to the published ones, for the cases in `options.only` or for all."""
    time_limit = MAX_TIME_IN_B * options.unit
    print_header("case", "neurons", "L² published", "ours", "Hᵐ published", "ours", "time", "GB", "met")
    for name, table in published.build_published_cases().items():
        if not is_selected(name, options.only):
            continue
        for row in table.rows:
            result, memory_gb = run_in_fresh_process(measure_errors, name, row.neurons, options.seed)
            l2_error, seminorm_error, seconds = result
            is_accurate = l2_error <= row.l2_error and seminorm_error <= (
                row.seminorm_error or seminorm_error
            )
            errors = row.l2_error, l2_error, row.seminorm_error, row.seminorm_error and seminorm_error
            costs = format_in_baseline_units(seconds, options.unit), f"{memory_gb:.1f}"
            print_row(
                name,
                row.neurons,
                *errors,
                *costs,
                format_target_status(is_accurate and seconds <= time_limit),
            )
    if is_selected("P13", options.only):
        print_header("case", "neurons", "energy left, published", "ours", "time", "GB", "met")
        for neurons, published_gap in published.RELAXED_ENERGY_GAPS.items():
            (energy_gap, seconds), memory_gb = run_in_fresh_process(
                _measure_energy_gap, neurons, options.seed
            )
            is_met = energy_gap <= published_gap and seconds <= time_limit
            costs = format_in_baseline_units(seconds, options.unit), f"{memory_gb:.1f}"
            print_row("P13", neurons, published_gap, energy_gap, *costs, format_target_status(is_met))


def measure_errors(
    name: str, neurons: int, key: int, refine: bool | None = None
) -> tuple[float, float, float]:
    """Solve the published case `name` with the given width and random key.

    Returns:
        The absolute L² error, the absolute error in the Hᵐ seminorm (0 if m = 0), and the solve time in
        seconds.
    """
    table = published.build_published_cases()[name]
    method = fnm.OrthogonalGreedy(refine)
    u, seconds = time_call(
        lambda: fnm.solve(table.problem, neurons=neurons, dictionary=table.dictionary, method=method, key=key)
    )
    order = table.problem.half_order
    l2_error = u.error(table.exact)
    seminorm_error = published.compute_seminorm_error(u, table.exact, order) if order else 0.0
    return l2_error, seminorm_error, seconds


def _measure_energy_gap(neurons: int, key: int) -> tuple[float, float]:
    """Solve P13, and return the relative energy gap and the solve time in seconds."""
    problem, exact = published.build_poisson_boltzmann_problem()
    u, seconds = time_call(lambda: fnm.solve(problem, key=key, **published.get_relaxed_options(neurons)))
    return published.compute_relative_energy_gap(problem, u, exact), seconds
