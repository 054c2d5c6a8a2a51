"""Define the targets of the race, and decide whether the results of a problem meet them."""

from collections.abc import Iterator
from typing import NamedTuple

from benchmarks.race import records
from benchmarks.race.records import ProblemResults, Run, select_best_run

MET = "yes"
MISSED = "NO"
UNDECIDED = "undecided"
NEURON_TARGET_MIN_DIMENSION = 4


class Target(NamedTuple):
    """A bound on the cost of fnm_jax relative to that of another contestant."""

    competitor: str
    text: str
    max_cost_ratio: float
    error: float | None = None  # The error at which costs are compared, or None if the problem decides it.
    fnm_series: str = records.WARM
    cost: str = "seconds"  # The field of `Run` that is compared.


PINN_TIME_TARGET = Target("deepxde", "its final error in 1/100 of its time", 1 / 100)
FEM_TIME_TARGETS = {
    records.SMOOTH_3D: Target("scikit-fem", "half its time to 1e-6 on smooth 3D problems", 1 / 2, 1e-6),
    records.FOURTH_ORDER: Target("scikit-fem", "half its time to 1e-6 on fourth-order problems", 1 / 2, 1e-6),
    records.SMOOTH_2D: Target("scikit-fem", "half its time to 1e-9 on smooth 2D problems", 1 / 2, 1e-9),
    records.CORNERS_AND_JUMPS: Target("scikit-fem", "within 10 times its time on corners and jumps", 10),
}
FEATURES_TIME_TARGET = Target(
    "random-features", "half their time to the same error, their search included", 1 / 2
)
FEATURES_NEURON_TARGET = Target(
    "random-features",
    "a quarter of their neurons, with refine=True and d ≥ 4",
    1 / 4,
    None,
    records.REFINED,
    "size",
)
TARGETS = [PINN_TIME_TARGET, *FEM_TIME_TARGETS.values(), FEATURES_TIME_TARGET, FEATURES_NEURON_TARGET]


class Comparison(NamedTuple):
    """The cheapest run of each solver that reaches `error`, or else its most accurate run."""

    target: Target
    error: float
    competitor_run: Run | None
    fnm_run: Run | None

    @property
    def ratio(self) -> float | None:
        """Return the cost of fnm_jax over that of the other solver, or None if it is undefined.

        If only fnm_jax reached `error`, this is an upper bound on the true ratio.
        """
        if self.competitor_run is None or self.fnm_run is None or self.fnm_run.error > self.error:
            return None
        return getattr(self.fnm_run, self.target.cost) / getattr(self.competitor_run, self.target.cost)

    @property
    def status(self) -> str:
        """Return the status. It is `UNDECIDED` if a run is missing or the bound on the ratio is too weak."""
        if self.competitor_run is None or self.fnm_run is None:
            return UNDECIDED
        if self.ratio is None:
            return MISSED
        if self.ratio <= self.target.max_cost_ratio:
            return MET
        return MISSED if self.competitor_run.error <= self.error else UNDECIDED


def get_fem_target_error(kind: str, rtol: float) -> float:
    """Return the error to compare with scikit-fem at: that of the category's target, else `rtol`."""
    return (kind in FEM_TIME_TARGETS and FEM_TIME_TARGETS[kind].error) or rtol


def generate_comparisons(problem_results: ProblemResults) -> Iterator[Comparison]:
    """Yield a comparison for each target that applies. A crash of fnm_jax counts as an infinite error."""

    def compare(target: Target, competitor_runs: list[Run], error: float) -> Comparison:
        fnm_runs = problem_results.get_runs(target.fnm_series)
        if not fnm_runs and problem_results.has_crashed(records.FNM_CONTESTANT):
            fnm_runs = [Run(target.fnm_series, records.FAILED, 0, float("inf"), float("inf"))]
        return Comparison(
            target,
            error,
            *(select_best_run(runs, error, target.cost) for runs in (competitor_runs, fnm_runs)),
        )

    def get_attained_error(runs: list[Run]) -> float:
        return max(problem_results.rtol, min((run.error for run in runs), default=0))

    final_pinn_runs = problem_results.get_runs(records.PINN)[-1:]
    yield compare(
        PINN_TIME_TARGET,
        final_pinn_runs,
        final_pinn_runs[0].error if final_pinn_runs else problem_results.rtol,
    )
    if problem_results.kind in FEM_TIME_TARGETS:
        error = get_fem_target_error(problem_results.kind, problem_results.rtol)
        yield compare(FEM_TIME_TARGETS[problem_results.kind], problem_results.get_runs(records.FEM), error)
    search_runs = problem_results.get_runs(records.FEATURES_SEARCH)
    yield compare(FEATURES_TIME_TARGET, search_runs, get_attained_error(search_runs))
    if problem_results.dimension >= NEURON_TARGET_MIN_DIMENSION:
        oracle_runs = problem_results.get_runs(records.FEATURES_ORACLE)
        yield compare(FEATURES_NEURON_TARGET, oracle_runs, get_attained_error(oracle_runs))


def combine_statuses(statuses: list[str]) -> str:
    """Return `MISSED` if any status is, `MET` if there are statuses and all are, and else `UNDECIDED`."""
    if MISSED in statuses:
        return MISSED
    return MET if statuses and UNDECIDED not in statuses else UNDECIDED
