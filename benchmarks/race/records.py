"""Define the result records of the race, and the stopwatch that times the contestants.

The field names of the records are the keys of race.json.
"""

import contextlib
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

# A series is one curve of a work-precision plot. A contestant has one or more series.
WARM = "fnm_jax, warm"
COLD = "fnm_jax, cold"
REFINED = "fnm_jax, refine=True"
FEM = "scikit-fem"
PINN = "DeepXDE"
FEATURES_ORACLE = "random features, at their best"
FEATURES_SEARCH = "random features, with the search"

SERIES = WARM, COLD, REFINED, FEM, PINN, FEATURES_ORACLE, FEATURES_SEARCH

# The problem categories.
SMOOTH_2D = "smooth 2D"
SMOOTH_3D = "smooth 3D"
FOURTH_ORDER = "fourth order"
CORNERS_AND_JUMPS = "corners and jumps"
OTHER = "other"

FNM_CONTESTANT = "fnm_jax"
FAILED = "failed"  # The prefix of the message that records a crash.


class UnsupportedProblemError(Exception):
    """The contestant does not support this problem."""


class Run(NamedTuple):
    """The error and the cost of one solve."""

    series: str
    setting: str  # A description of the solver's options.
    size: int  # The number of neurons or of degrees of freedom.
    error: float
    seconds: float


class ProblemResults(NamedTuple):
    """The results of one problem. `absent` maps each contestant without runs to the reason."""

    name: str
    label: str
    dimension: int
    kind: str
    rtol: float
    runs: list[Run]
    absent: dict[str, str]

    def get_runs(self, series: str) -> list[Run]:
        return [run for run in self.runs if run.series == series]

    def has_crashed(self, contestant: str) -> bool:
        return self.absent.get(contestant, "").startswith(FAILED)


def select_best_run(runs: Iterable[Run], error: float, cost: str = "seconds") -> Run | None:
    """Return the cheapest run that reaches `error`, else the most accurate run, or None without runs.

    `cost` names the field of `Run` to minimize: "seconds" or "size".
    """
    sort_key = lambda run: (max(run.error, error), getattr(run, cost))
    return min(runs, key=sort_key, default=None)


class Stopwatch:
    """This class measures the wall time since its creation, excluding pauses."""

    def __init__(self) -> None:
        self._start = time.perf_counter()

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._start

    @contextlib.contextmanager
    def pause(self) -> Iterator[None]:
        elapsed_seconds = self.seconds
        yield
        self._start = time.perf_counter() - elapsed_seconds
