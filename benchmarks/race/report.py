"""Write the results of the race as JSON, as Markdown tables and as plots."""

import json
import os
import platform
from collections.abc import Iterable, Sequence
from importlib import metadata, util
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from benchmarks.measurement import format_in_baseline_units, format_target_status
from benchmarks.race import records, targets
from benchmarks.race.records import ProblemResults, Run, select_best_run
from benchmarks.race.targets import Comparison, Target

PACKAGES = "jax", "numpy", "scipy", "scikit-fem", "pyamg", "gmsh", "torch", "deepxde"
QUICK_NOTE = (
    " This is a quick run: its time limits are shorter than the targets assume, and fnm_jax runs warm only"
    " to the errors that the targets need."
)


class BaselineTiming(NamedTuple):
    """A measured time with its target against the published code. The field names are keys of race.json."""

    text: str
    units: float  # The time limit in units of B.
    seconds: float
    accurate: bool = True


class RaceResults(NamedTuple):
    """All results of a race. The field names are keys of race.json."""

    setting: dict[str, Any]  # The result of `build_metadata`.
    published: list[BaselineTiming]
    heats: list[ProblemResults]


def get_machine_info() -> dict[str, Any]:
    """Return the device, the processor, the core count and the package versions."""
    versions = {
        package: next((distribution.version for distribution in metadata.distributions(name=package)), None)
        for package in PACKAGES
    }
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    processor_names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return {
        "device": jax.devices()[0].device_kind,
        "processor": processor_names[0] if processor_names else platform.processor(),
        "cores": len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count(),
        "versions": {"Python": platform.python_version(), **versions},
    }


def format_machine_info(machine_info: dict[str, Any]) -> str:
    """Format the result of `get_machine_info` as one line of text."""
    versions = ", ".join(f"{name} {version}" for name, version in machine_info["versions"].items() if version)
    host = f"{machine_info['cores']} cores of {machine_info['processor']}"
    return f"Device: {machine_info['device']}. Host: {host}. {versions}."


def build_metadata(
    unit_seconds: float,
    baseline_error: float | None,
    seed: int,
    quick: bool,
    time_limits_in_b: dict[str, float],
) -> dict[str, Any]:
    """Return the machine information and the options of a race.

    `baseline_error` is None if the baseline did not run.
    """
    return get_machine_info() | {
        "B": unit_seconds,
        "baseline_error": baseline_error,
        "seed": seed,
        "quick": quick,
        "caps_in_B": time_limits_in_b,
    }


def write_report(results: RaceResults, output_directory: Path) -> None:
    """Replace race.json and race.md atomically, and plot the last problem if Matplotlib is installed."""
    output_directory.mkdir(parents=True, exist_ok=True)
    for name, text in (
        ("race.json", json.dumps(_to_json_value(results), indent=1)),
        ("race.md", format_report(results)),
    ):
        temporary_path = output_directory / f"{name}.part"
        temporary_path.write_text(text, encoding="utf-8")
        temporary_path.replace(output_directory / name)
    if results.heats and util.find_spec("matplotlib"):
        from benchmarks.race.plots import plot_work_precision

        plot_work_precision(results.heats[-1], output_directory / f"{results.heats[-1].name}.png")


def _to_json_value(value: Any) -> Any:
    """Convert records to dictionaries, and non-finite numbers, which JSON lacks, to None."""
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return {name: _to_json_value(field) for name, field in value._asdict().items()}
    if isinstance(value, list):
        return [_to_json_value(item) for item in value]
    return None if isinstance(value, float) and not np.isfinite(value) else value


def format_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    """Format a Markdown table, escaping the text of each cell."""
    format_cell = lambda value: " ".join(str(value).split()).replace("|", "\\|").replace("<", "&lt;")
    return "".join(
        f"| {' | '.join(map(format_cell, row))} |\n" for row in (header, ["---"] * len(header), *rows)
    )


def format_summary(results: RaceResults) -> str:
    """Format a Markdown table with one row for each target."""
    unit_seconds = results.setting["B"]
    rows = [
        (
            "the published code",
            f"{timing.text}, in {format_in_baseline_units(timing.units * unit_seconds, unit_seconds)}",
            format_in_baseline_units(timing.seconds, unit_seconds),
            format_target_status(timing.accurate and timing.seconds <= timing.units * unit_seconds),
        )
        for timing in results.published
    ]
    for target in targets.TARGETS:
        comparisons = _get_target_comparisons(results, target)
        statuses = [
            comparison.status
            for problem_results, comparison in comparisons
            if (comparison.competitor_run and comparison.fnm_run)
            or problem_results.has_crashed(target.competitor)
        ]
        statuses_by_label = {"met": targets.MET, "missed": targets.MISSED, "undecided": targets.UNDECIDED}
        count_texts = [
            f"{statuses.count(status)} {label}"
            for label, status in statuses_by_label.items()
            if status in statuses
        ]
        if len(comparisons) > len(statuses):
            count_texts.append(f"{len(comparisons) - len(statuses)} not compared")
        rows.append(
            (
                target.competitor,
                target.text,
                ", ".join(count_texts) or "no such problem",
                targets.combine_statuses(statuses),
            )
        )
    return format_table(["against", "target", "result", "met"], rows)


def format_report(results: RaceResults) -> str:
    """Format the whole report: the metadata, the summary, and the tables by target and by problem."""
    race_metadata = results.setting
    unit_origin = (
        "given"
        if race_metadata["baseline_error"] is None
        else f"measured, for an H¹ error of {race_metadata['baseline_error']:.2e}"
    )
    time_limits = ", ".join(
        f"{name} {format_in_baseline_units(limit, 1)}" for name, limit in race_metadata["caps_in_B"].items()
    )
    sections = [
        "# The race",
        format_machine_info(race_metadata),
        f"B = {race_metadata['B']:.1f} s ({unit_origin}). Seed {race_metadata['seed']}."
        + f" Time limits: {time_limits}."
        + QUICK_NOTE * race_metadata["quick"],
        format_summary(results),
    ]
    header = ["problem", "to the error", "competitor", "fnm_jax", "ratio", "met"]
    for target in targets.TARGETS:
        rows = [
            _format_comparison_row(problem_results, comparison)
            for problem_results, comparison in _get_target_comparisons(results, target)
        ]
        if rows:
            sections += [f"## {target.competitor}: {target.text}", format_table(header, rows)]
    rows = [row for problem_results in results.heats for row in _format_problem_rows(problem_results)]
    sections += [
        "## Every contestant at each problem's own tolerance",
        format_table(["problem", "rtol", "contestant", "result"], rows),
    ]
    return "\n\n".join(section.strip() for section in sections) + "\n"


def _get_target_comparisons(results: RaceResults, target: Target) -> list[tuple[ProblemResults, Comparison]]:
    return [
        (problem_results, comparison)
        for problem_results in results.heats
        for comparison in targets.generate_comparisons(problem_results)
        if comparison.target == target
    ]


def _format_comparison_row(problem_results: ProblemResults, comparison: Comparison) -> list[str]:
    problem = f"{problem_results.name}: {problem_results.label}"
    if comparison.competitor_run is None:
        return [
            problem,
            "",
            problem_results.absent.get(comparison.target.competitor, "did not run"),
            "",
            "",
            comparison.status,
        ]
    fnm_result = (
        _format_run(comparison.fnm_run, comparison.error)
        if comparison.fnm_run
        else problem_results.absent.get(records.FNM_CONTESTANT, "did not run")
    )
    ratio = (
        ""
        if comparison.ratio is None
        else f"{'under ' * (comparison.competitor_run.error > comparison.error)}{comparison.ratio:.3g}"
    )
    return [
        problem,
        f"{comparison.error:.1e}",
        _format_run(comparison.competitor_run, comparison.error),
        fnm_result,
        ratio,
        comparison.status,
    ]


def _format_problem_rows(problem_results: ProblemResults) -> list[list[str]]:
    """Return a table row for the best run of each series at the problem's tolerance."""
    names = [name for name in records.SERIES if problem_results.get_runs(name)]
    entries = {
        name: _format_run(
            select_best_run(problem_results.get_runs(name), problem_results.rtol), problem_results.rtol
        )
        for name in names
    } | problem_results.absent
    return [
        [problem_results.name, f"{problem_results.rtol:.0e}", name, entry] for name, entry in entries.items()
    ]


def _format_run(run: Run, error: float) -> str:
    text = f"{run.error:.1e} in {run.seconds:.3g} s, size {run.size} ({run.setting})"
    return text if run.error <= error else f"not reached; at best {text}"
