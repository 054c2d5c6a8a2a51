"""Run fnm_jax with only a tolerance, and measure the widths that `refine=True` needs."""

import statistics
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

import fnm_jax as fnm
from benchmarks.measurement import time_call
from benchmarks.race.problems import RaceCase
from benchmarks.race.records import COLD, REFINED, WARM, Run

REPOSITORY_ROOT = Path(__file__).parents[2]
COMPILATION_EVENT = "/jax/core/compile/backend_compile_duration"
MAX_WARM_CALLS = 3
MAX_REPEATED_CALL_SECONDS = 0.3  # A slower warm call is timed only once, unless it compiled.
# An error estimate can be slightly low. A solve that converges but misses the target error is repeated
# with `rtol` divided by this factor.
RETRY_RTOL_DIVISOR = 3
MAX_RTOL = 0.5


def run_contestant(
    case: RaceCase,
    time_limit: float,
    seed: int,
    target_errors: list[float],
    refined_target_errors: list[float],
) -> list[Run]:
    """Return one cold run, and the warm and refined runs. The cold run needs a fresh process.

    Args:
        case: The problem to solve.
        time_limit: The time limit of each solve, in seconds.
        seed: The random key of each solve.
        target_errors: The errors to reach with the default options.
        refined_target_errors: The errors to reach with `refine=True`.
    """
    solver = _TimedSolver(case, time_limit, seed)
    _, cold_run = solver.run_once(COLD, case.rtol)
    runs = [cold_run]
    for target_error in sorted(set(target_errors), reverse=True):
        for rtol in _get_tolerances(target_error):
            successful, run = solver.run_warm(rtol)
            runs.append(run)
            if run.error <= target_error or not successful:
                break
        if not successful and run.error > target_error:
            break
    return runs + [run for target_error in refined_target_errors for run in solver.run_refined(target_error)]


def _get_tolerances(target_error: float) -> tuple[float, float]:
    """Return the `rtol` of the first attempt at `target_error`, and that of the retry."""
    rtol = min(target_error, MAX_RTOL)
    return rtol, rtol / RETRY_RTOL_DIVISOR


class _TimedSolver:
    """This class times solves of one case, and records whether the last one compiled."""

    def __init__(self, case: RaceCase, time_limit: float, seed: int) -> None:
        self.case = case
        self.options = {"time_limit": time_limit, "key": seed, "throw": False, "progress": False}
        self.events: list[str] = []
        self.has_compiled = False
        jax.monitoring.register_event_duration_secs_listener(
            lambda event, *_, **__: self.events.append(event)
        )

    def run_once(self, series: str, rtol: float, **options: Any) -> tuple[fnm.Solution, Run]:
        self.events.clear()
        u, seconds = time_call(lambda: fnm.solve(self.case.problem, rtol=rtol, **self.options, **options))
        self.has_compiled = COMPILATION_EVENT in self.events
        setting = f"rtol {rtol:.1e}" + ("" if u.result == fnm.Result.successful else f", {u.result.name}")
        setting += ", still compiling" * (series == WARM and self.has_compiled)
        return u, Run(series, setting, u.neurons, self.case.compute_error(u(self.case.points)), seconds)

    def run_warm(self, rtol: float) -> tuple[bool, Run]:
        """Return the success flag and the run of the fastest successful call, else the most accurate.

        The call is repeated while it compiles or is too short to time once.
        """
        calls = []
        while len(calls) < MAX_WARM_CALLS:
            u, run = self.run_once(WARM, rtol)
            calls.append((u.result == fnm.Result.successful, run))
            if not self.has_compiled and run.seconds > MAX_REPEATED_CALL_SECONDS:
                break
        return min(calls[::-1], key=lambda call: (not call[0], call[1].seconds if call[0] else call[1].error))

    def run_refined(self, target_error: float) -> Iterator[Run]:
        """Yield runs with `refine=True`, for the solution and for its narrower iterates.

        Each run has the time of the whole solve, including compilation.
        """
        for rtol in _get_tolerances(target_error):
            u, run = self.run_once(REFINED, rtol, method=fnm.OrthogonalGreedy(refine=True))
            yield run
            for width in np.unique(u.history.neurons)[::-1]:
                if 0 < width < u.neurons:
                    error = self.case.compute_error(u.history.at(int(width))(self.case.points))
                    yield run._replace(size=int(width), error=error)
                    if error > target_error:
                        break
            if run.error <= target_error or u.result != fnm.Result.successful:
                return


def time_readme_example(repeat_count: int) -> float:
    """Return the median seconds of the README's first example, each time in a new process."""
    example = (
        (REPOSITORY_ROOT / "README.md").read_text(encoding="utf-8").split("```python\n")[1].split("```")[0]
    )
    run_example = lambda: (
        subprocess.run(
            [sys.executable, "-c", example], check=True, cwd=REPOSITORY_ROOT, capture_output=True
        ).returncode
    )
    return statistics.median(time_call(run_example)[1] for _ in range(repeat_count))
