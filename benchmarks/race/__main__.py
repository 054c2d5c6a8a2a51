"""Compare the time to a given error across solvers, and write race.json, race.md and work-precision plots."""

import argparse
import os
from pathlib import Path

import jax

from benchmarks import baseline, speed
from benchmarks.measurement import run_in_fresh_process
from benchmarks.race import finite_neurons, problems, report
from benchmarks.race.contestants import CONTESTANTS, run_contestants
from benchmarks.race.records import FNM_CONTESTANT

BASELINE_CASE = "P6"  # In `--only`, this name selects the targets against the published code.
QUICK_PROBLEMS = [BASELINE_CASE, "T2", "T3", "T5", "U4", "U11"]
DEFAULT_SEED = 2027
DEFAULT_GENERATED_COUNT = 12
QUICK_GENERATED_COUNT = 1


def main() -> None:
    """Run the selected contestants on each problem, and rewrite the report after each one."""
    options = _parse_options()
    # The contestants' processes need the accelerator's memory, so this process must not preallocate it.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax.config.update("jax_enable_x64", True)
    unit_seconds, baseline_error = (
        (options.unit, None) if options.unit else run_in_fresh_process(baseline.measure)[0]
    )
    selected = {name: CONTESTANTS[name] for name in options.contestants}
    time_limits_in_b = {
        name: contestant.quick_time_limit_in_b if options.quick else contestant.time_limit_in_b
        for name, contestant in selected.items()
    }
    metadata = report.build_metadata(
        unit_seconds, baseline_error, options.seed, options.quick, time_limits_in_b
    )
    results = report.RaceResults(metadata, [], [])
    for name in options.only:
        if name == BASELINE_CASE:
            results.published.extend(_measure_baseline_targets(options) if FNM_CONTESTANT in selected else [])
        else:
            time_limits = {contestant: limit * unit_seconds for contestant, limit in time_limits_in_b.items()}
            results.heats.append(run_contestants(name, options.seed, time_limits, options.quick))
        report.write_report(results, options.out)
    print(f"\n{report.format_summary(results)}\nThe full report is in {options.out}.")


def _measure_baseline_targets(options: argparse.Namespace) -> list[report.BaselineTiming]:
    """Time the warm solve of P6 and the README's example, for the targets against the published code."""
    (error, warm_seconds, _), _ = run_in_fresh_process(speed.measure_warm_solve, 0)
    readme_seconds = finite_neurons.time_readme_example(1 if options.quick else 3)
    return [
        report.BaselineTiming(
            f"P6 at 128 neurons, warm (H¹ error {error:.2e})",
            1 / 60,
            warm_seconds,
            error <= speed.MAX_H1_ERROR,
        ),
        report.BaselineTiming("the README's example, from a fresh process", 1 / 6, readme_seconds),
    ]


def _parse_options() -> argparse.Namespace:
    """Parse and validate the command line. In the result, `only` lists every problem to run."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.race", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="fewer problems and shorter time limits")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="such as P6 T12 U9 trust-0 shapes-3")
    parser.add_argument("--contestants", nargs="+", choices=CONTESTANTS, default=list(CONTESTANTS))
    parser.add_argument(
        "--seed", type=int, default=DEFAULT_SEED, help="the seed of the generated problems and every solver"
    )
    parser.add_argument(
        "--count",
        type=int,
        help=f"generated problems to run (default {DEFAULT_GENERATED_COUNT}; quick {QUICK_GENERATED_COUNT})",
    )
    parser.add_argument("--out", type=Path, default=Path("build/race"), metavar="DIR")
    parser.add_argument("--unit", type=float, metavar="SECONDS", help="B, which is then not measured")
    options = parser.parse_args()
    if options.count is None:
        options.count = QUICK_GENERATED_COUNT if options.quick else DEFAULT_GENERATED_COUNT
    if min(options.count, options.seed) < 0 or not (options.unit is None or 0 < options.unit < float("inf")):
        parser.error("--count and --seed must be zero or more, and --unit a positive number")
    unknown_names = [
        name for name in options.only or [] if name != BASELINE_CASE and not problems.is_known_name(name)
    ]
    if unknown_names:
        parser.error(f"--only names unknown problems: {', '.join(unknown_names)}")
    fixed_names = QUICK_PROBLEMS if options.quick else [BASELINE_CASE, *problems.FIXED_PROBLEM_NAMES]
    options.only = list(
        dict.fromkeys(options.only or [*fixed_names, *problems.list_generated_names(options.count)])
    )
    return options


if __name__ == "__main__":
    main()
