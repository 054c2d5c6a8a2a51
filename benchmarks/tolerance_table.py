"""The table of the suites that solve each case twice and time it to a tolerance."""

from benchmarks.measurement import format_in_baseline_units, format_target_status, print_header, print_row

# The success flag, error, estimate and neuron count of the second solve, and both times in seconds.
type RepeatedSolve = tuple[bool, float, float, int, float, float]


def print_tolerance_header() -> None:
    print_header(
        "case", "rtol", "error", "estimate", "neurons", "allowed", "time", "first call adds", "GB", "met"
    )


def print_tolerance_row(
    name: str,
    rtol: float,
    result: RepeatedSolve,
    memory_gb: float,
    *,
    time_limit: float,
    unit: float,
    is_met: bool,
) -> None:
    """Print one case, with its times as multiples of `unit` seconds."""
    _, error, estimate, neurons, cold_seconds, warm_seconds = result
    seconds = time_limit, warm_seconds, max(cold_seconds - warm_seconds, 1e-3)
    times = (format_in_baseline_units(value, unit) for value in seconds)
    print_row(name, rtol, error, estimate, neurons, *times, f"{memory_gb:.1f}", format_target_status(is_met))
