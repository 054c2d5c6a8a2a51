"""Time every public entry point, cold and warm, at a base size and at ten times that size."""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import jax

import fnm_jax as fnm
from benchmarks.measurement import format_target_status, run_in_fresh_process, time_call
from benchmarks.race import machine, report
from benchmarks.race.entries import ENTRIES
from benchmarks.race.finite_neurons import REPOSITORY_ROOT

SIZE_FACTOR = 10
MAX_WARM_CALLS = 3
MAX_REPEATED_CALL_SECONDS = 5  # A warm call that takes longer is timed only once.
FLOP_RATE_NEURON_COUNT = 1024
# The target for the solve's flop rate, as a fraction of the rate of XLA's matrix product.
MIN_FLOP_RATE_FRACTION = 1 / 2
IMPORT_TIMING_SCRIPT = (
    "import time; start = time.perf_counter(); import fnm_jax; print(time.perf_counter() - start)"
)


def main() -> None:
    """Time the selected entry points, and rewrite the report after each measurement."""
    names = ["import", *dict.fromkeys(entry.name for entry in ENTRIES), "machine"]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.race.entry_points", description=__doc__)
    parser.add_argument(
        "--only", nargs="+", choices=names, default=names, metavar="NAME", help=", ".join(names)
    )
    parser.add_argument("--quick", action="store_true", help="base sizes only; `machine` at 128 neurons")
    parser.add_argument("--out", type=Path, default=Path("build/race"), metavar="DIR")
    options = parser.parse_args()
    results: dict[str, Any] = {"setting": run_in_fresh_process(report.get_machine_info)[0], "entries": []}
    if "import" in options.only:
        run = subprocess.run(
            [sys.executable, "-c", IMPORT_TIMING_SCRIPT], check=True, cwd=REPOSITORY_ROOT, capture_output=True
        )
        results["import_seconds"] = float(run.stdout)
    for index, entry in enumerate(ENTRIES):
        if entry.name not in options.only:
            continue
        sizes = [entry.base_size] if options.quick else [entry.base_size, SIZE_FACTOR * entry.base_size]
        for size in sizes:
            print(f"{entry.name}: {entry.size_parameter} {size}", flush=True)
            results["entries"].append(
                {
                    "name": entry.name,
                    "grows": entry.size_parameter,
                    "size": size,
                    **_measure_entry(index, size),
                }
            )
            _write_report(results, options.out)
    if "machine" in options.only:
        neurons = 128 if options.quick else FLOP_RATE_NEURON_COUNT
        utilization, _ = run_in_fresh_process(machine.measure, neurons)
        results["machine"] = {"neurons": neurons, **utilization._asdict()}
    print(_write_report(results, options.out))


def _measure_entry(index: int, size: int) -> dict[str, Any]:
    """Time `ENTRIES[index]` at `size` in a fresh process, and return the fields of its result."""
    try:
        (cold_seconds, warm_seconds, note), memory_gb = run_in_fresh_process(_time_cold_and_warm, index, size)
    except Exception as error:  # Report the exception as this entry's result.
        return {"note": f"failed: {type(error).__name__}: {error}"}
    return {"cold": cold_seconds, "warm": warm_seconds, "GB": memory_gb, "note": note}


def _time_cold_and_warm(index: int, size: int) -> tuple[float, float, str]:
    """Return the seconds of the first call and of the fastest later call, and a note for the table."""
    call = ENTRIES[index].prepare(size)
    jax.clear_caches()  # Otherwise the cold call would reuse code that `prepare` compiled.
    result, cold_seconds = time_call(call)
    warm_times = [time_call(call)[1]]
    while len(warm_times) < MAX_WARM_CALLS and warm_times[0] < MAX_REPEATED_CALL_SECONDS:
        warm_times.append(time_call(call)[1])
    note = f"{result.neurons} neurons" if isinstance(result, fnm.Solution) else ""
    return cold_seconds, min(warm_times), note


def _write_report(results: dict[str, Any], output_directory: Path) -> str:
    """Write entry_points.json and entry_points.md, and return the Markdown text."""
    format_number = lambda value: "" if value is None else f"{value:.3g}"
    rows = []
    if "import_seconds" in results:
        rows.append(["import", "", format_number(results["import_seconds"]), "", "", ""])
    rows += [
        [
            row["name"],
            f"{row['grows']} {row['size']:,}",
            *map(format_number, map(row.get, ["cold", "warm", "GB"])),
            row["note"],
        ]
        for row in results["entries"]
    ]
    sections = ["# Entry points\n", report.format_machine_info(results["setting"]) + "\n"]
    if rows:
        sections.append(
            report.format_table(["entry point", "size", "cold, s", "warm, s", "GB", "note"], rows)
        )
    if "machine" in results:
        sections.append(_format_flop_rate_table(**results["machine"]))
    output_directory.mkdir(parents=True, exist_ok=True)
    (output_directory / "entry_points.json").write_text(json.dumps(results, indent=1), encoding="utf-8")
    text = "\n".join(sections)
    (output_directory / "entry_points.md").write_text(text, encoding="utf-8")
    return text


def _format_flop_rate_table(neurons: int, **measurements: float) -> str:
    """Format the flop rates of a solve as a Markdown table."""
    utilization = machine.Use(**measurements)
    format_rate = lambda flops: f"{flops / 1e9:.3g} Gflop/s, {flops / utilization.product_rate:.0%}"
    status = (
        format_target_status(utilization.share >= MIN_FLOP_RATE_FRACTION)
        if neurons == FLOP_RATE_NEURON_COUNT
        else "not the target's width"
    )
    rows = [
        ["XLA's matrix product", format_rate(utilization.product_rate), ""],
        [
            f"over the solve's {utilization.seconds:.3g} s; the target is {MIN_FLOP_RATE_FRACTION:.0%}",
            format_rate(utilization.flops / utilization.seconds),
            status,
        ],
        [
            f"over the {utilization.kernel_seconds:.3g} s in those kernels",
            format_rate(utilization.flops / utilization.kernel_seconds),
            "",
        ],
    ]
    title = f"P6 at {neurons} neurons: {utilization.flops / 1e9:.3g} Gflop of scoring and orthogonalising"
    return report.format_table([title, "rate", "met"], rows)


if __name__ == "__main__":
    main()
