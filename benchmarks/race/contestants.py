"""Run each contestant on one problem, each in a separate process."""

import importlib
from typing import Any, NamedTuple

from benchmarks.measurement import run_in_fresh_process
from benchmarks.race import problems, records, targets
from benchmarks.race.records import FNM_CONTESTANT, ProblemResults, Run, UnsupportedProblemError

# fnm_jax also solves to these tolerances, which add points to the work-precision plots.
PLOT_TOLERANCES = [1e-2, 1e-4, 1e-6, 1e-8, 1e-10]


class Contestant(NamedTuple):
    """A solver in the race, with its time limits in units of B."""

    module: str  # The module of `benchmarks.race` that defines its `run_contestant`.
    time_limit_in_b: float
    quick_time_limit_in_b: float


# fnm_jax runs last, since its target errors are the errors that the other solvers reach.
CONTESTANTS = {
    "scikit-fem": Contestant("finite_elements", 4, 1 / 3),
    "deepxde": Contestant("pinn", 10, 1 / 3),
    "random-features": Contestant("feature_search", 1, 1 / 12),
    FNM_CONTESTANT: Contestant("finite_neurons", 2, 1 / 2),
}


def run_contestants(name: str, seed: int, time_limits: dict[str, float], quick: bool) -> ProblemResults:
    """Run the contestants on the problem `name`.

    Args:
        name: The name of the problem, as in `--only`.
        seed: The seed of a generated problem and of each solver.
        time_limits: The time limit in seconds of each contestant that is to run.
        quick: Whether fnm_jax solves only to the errors that the targets need.
    """
    case = problems.build_case(name, seed)
    problem_results = ProblemResults(name, case.label, case.dimension, case.kind, case.rtol, [], {})
    for contestant in CONTESTANTS:
        if contestant not in time_limits:
            problem_results.absent[contestant] = "not selected"
            continue
        print(f"{name}: {contestant}", flush=True)
        target_errors = _get_target_errors(problem_results, quick) if contestant == FNM_CONTESTANT else ()
        try:
            runs, _ = run_in_fresh_process(
                _import_and_run, contestant, name, seed, time_limits[contestant], *target_errors
            )
        except UnsupportedProblemError as error:
            problem_results.absent[contestant] = f"unsupported problem: {error}"
        except ModuleNotFoundError as error:
            problem_results.absent[contestant] = f"not installed: {error.name} is missing"
        except Exception as error:  # Record the crash, and continue with the next contestant.
            problem_results.absent[contestant] = f"{records.FAILED}: {type(error).__name__}: {error}"
        else:
            problem_results.runs.extend(runs)
    return problem_results


def _get_target_errors(problem_results: ProblemResults, quick: bool) -> tuple[list[float], list[float]]:
    """Return the errors that fnm_jax must reach with the default options, and with `refine=True`."""
    comparisons = [
        comparison
        for comparison in targets.generate_comparisons(problem_results)
        if comparison.competitor_run
    ]
    default_errors, refined_errors = (
        [comparison.error for comparison in comparisons if comparison.target.fnm_series == series]
        for series in (records.WARM, records.REFINED)
    )
    if quick:
        return default_errors or [problem_results.rtol], refined_errors
    default_errors.append(problem_results.rtol)
    plot_errors = [rtol for rtol in PLOT_TOLERANCES if rtol > min(default_errors)]
    return default_errors + plot_errors, refined_errors


def _import_and_run(
    contestant: str, name: str, seed: int, time_limit: float, *target_errors: Any
) -> list[Run]:
    module = importlib.import_module(f"benchmarks.race.{CONTESTANTS[contestant].module}")
    return module.run_contestant(problems.build_case(name, seed), time_limit, seed, *target_errors)
