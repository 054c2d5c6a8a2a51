"""Tune the random feature method in two ways: by a validation residual, and by the true error.

The first is the search that a user must run, and its time is cumulative. The second is an oracle search, in
which each fit is timed alone.
"""

from collections.abc import Callable, Iterator

from benchmarks.race.problems import RaceCase
from benchmarks.race.random_features import FeatureFitter, Hyperparameters
from benchmarks.race.records import FEATURES_ORACLE, FEATURES_SEARCH, Run

ACTIVATIONS = ("sin", "tanh")
ORACLE_WIDTHS = [round(2 ** (exponent / 2)) for exponent in range(8, 25)]
SEARCH_WIDTHS = ORACLE_WIDTHS[2::2]
INITIAL_SCALE_EXPONENTS = (-2, 1, 4)
SCALE_EXPONENTS = range(-16, 16)
# Above this width, the validation search keeps only the better activation.
MAX_TWO_ACTIVATION_WIDTH = 128


def run_contestant(case: RaceCase, time_limit: float, seed: int) -> list[Run]:
    """Return the runs of both searches.

    The validation search starts no fit after `time_limit` seconds. The oracle search starts none once all
    fits together have taken three times that.
    """
    fitter = FeatureFitter(case, seed)
    search_runs = list(_search_by_residual(fitter, time_limit))
    for hyperparameters in _generate_hyperparameters(
        lambda hyperparameters: fitter(hyperparameters).error, ORACLE_WIDTHS, ORACLE_WIDTHS[-1]
    ):
        narrower_errors = [
            fit.error for other, fit in fitter.fits.items() if other.width < hyperparameters.width
        ]
        total_seconds = sum(fit.seconds for fit in fitter.fits.values())
        if min(narrower_errors, default=1) <= case.rtol or total_seconds > 3 * time_limit:
            break
        fitter(hyperparameters)
    oracle_runs = [
        Run(FEATURES_ORACLE, str(hyperparameters), hyperparameters.width, fit.error, fit.seconds)
        for hyperparameters, fit in fitter.fits.items()
    ]
    return search_runs + oracle_runs


def _search_by_residual(fitter: FeatureFitter, time_limit: float) -> Iterator[Run]:
    """Yield a run whenever the validation residual improves, with the cumulative time of the search."""
    evaluated: list[Hyperparameters] = []
    seconds = 0.0
    get_residual = lambda hyperparameters: fitter(hyperparameters).validation_residual
    for hyperparameters in _generate_hyperparameters(get_residual, SEARCH_WIDTHS, MAX_TWO_ACTIVATION_WIDTH):
        if hyperparameters in evaluated:
            continue
        evaluated.append(hyperparameters)
        seconds += fitter(hyperparameters).seconds + fitter(hyperparameters).validation_seconds
        if hyperparameters == min(evaluated, key=get_residual):
            yield Run(
                FEATURES_SEARCH,
                str(hyperparameters),
                hyperparameters.width,
                fitter(hyperparameters).error,
                seconds,
            )
            if fitter(hyperparameters).error <= fitter.case.rtol:
                return
        if seconds > time_limit:
            return


def _generate_hyperparameters(
    loss: Callable[[Hyperparameters], float], widths: list[int], max_two_activation_width: int
) -> Iterator[Hyperparameters]:
    """Yield the hyperparameters to try, in order.

    A coarse scan of scales comes first. At each of `widths`, a local search on `loss` then starts from the
    best scale of the previous width. Above `max_two_activation_width`, only the better activation is kept.
    """
    scans = [
        [Hyperparameters(activation, exponent, widths[0]) for exponent in INITIAL_SCALE_EXPONENTS]
        for activation in ACTIVATIONS
    ]
    yield from (hyperparameters for scan in scans for hyperparameters in scan)
    best_per_activation = [min(scan, key=loss) for scan in scans]
    for width in widths:
        starts = sorted(best_per_activation, key=loss)[: 1 if width > max_two_activation_width else None]
        best_per_activation = []
        for start in starts:
            best = start._replace(width=width)
            yield best
            for direction in 1, -1:
                while best.scale_exponent + direction in SCALE_EXPONENTS:
                    candidate = best._replace(scale_exponent=best.scale_exponent + direction)
                    yield candidate
                    if not loss(candidate) < loss(best):
                        break
                    best = candidate
            best_per_activation.append(best)
