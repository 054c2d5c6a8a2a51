"""Draw work-precision plots."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from benchmarks.race import records
from benchmarks.race.records import ProblemResults, Run

MARKERS = "o*Xs^vD"  # One marker for each series.
MIN_PLOTTED_ERROR = 1e-16


def plot_work_precision(problem_results: ProblemResults, path: Path) -> None:
    """Plot the error against the wall time of each series, and save the figure to `path`."""
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    ax = figure.subplots()
    for index, series in enumerate(records.SERIES):
        runs = _find_pareto_front(problem_results.get_runs(series))
        if series != records.REFINED and runs:
            errors = [max(run.error, MIN_PLOTTED_ERROR) for run in runs]
            ax.loglog([run.seconds for run in runs], errors, f"C{index}{MARKERS[index]}-", label=series)
    ax.axhline(problem_results.rtol, color="grey", linestyle=":", label="the problem's tolerance")
    ax.set(
        xlabel="wall time, seconds",
        ylabel="relative L² error",
        title=f"{problem_results.name}: {problem_results.label}",
    )
    ax.grid(alpha=0.3)
    figure.legend(loc="outside right upper", fontsize="small")
    figure.savefig(path, dpi=120)


def _find_pareto_front(runs: list[Run]) -> list[Run]:
    """Return the runs that are more accurate than every faster run, in order of time."""
    pareto_front: list[Run] = []
    for run in sorted(runs, key=lambda run: (run.seconds, run.error)):
        if run.error < (pareto_front[-1].error if pareto_front else np.inf):
            pareto_front.append(run)
    return pareto_front
