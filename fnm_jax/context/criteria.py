"""The stopping criteria of a solve, and the monitor of its time limit and progress."""

import contextlib
import dataclasses
import math
import sys
import time
from collections.abc import Generator
from typing import Any

from fnm_jax.inputs import arguments

# The relative tolerance if none of `rtol`, `atol` and `neurons` is given.
DEFAULT_RTOL = 1e-4


@dataclasses.dataclass(frozen=True)
class StoppingCriteria:
    """The tolerances and the neuron limit of a solve.

    Attributes:
        rtol: the error allowed relative to ‖u − mean u‖.
        atol: the absolute error allowed. If both tolerances are zero, the solve stops at `neurons`.
        norm: "L2" or "energy".
        neurons: the maximum neuron count, or None for the formulation's own limit.
    """

    rtol: float
    atol: float
    norm: str
    neurons: int | None

    @property
    def has_tolerance(self) -> bool:
        return bool(self.rtol or self.atol)

    def compute_tolerance(self, centered_norm: float) -> float:
        """Return the absolute error allowed in a solution whose ‖u − mean u‖ is `centered_norm`."""
        return self.atol + self.rtol * centered_norm


def build_stopping_criteria(
    rtol: Any, atol: Any, norm: Any, neurons: Any, max_neurons: int
) -> StoppingCriteria:
    """Validate the arguments of `solve` that say when to stop, and apply the default tolerance."""
    if rtol is None and atol is None and neurons is None:
        rtol = DEFAULT_RTOL
    criteria = StoppingCriteria(
        0.0 if rtol is None else arguments.validate_number("rtol", rtol, minimum=0),
        0.0 if atol is None else arguments.validate_number("atol", atol, minimum=0),
        arguments.validate_choice("norm", norm, ("L2", "energy")),
        None if neurons is None else arguments.validate_integer("neurons", neurons, maximum=max_neurons),
    )
    if not criteria.has_tolerance and (rtol is not None or atol is not None):
        raise ValueError("`rtol` or `atol` must be positive: no solve reaches an error of zero.")
    return criteria


class TimeLimitError(Exception):
    """Aborts the current step at the deadline. The solve returns its best earlier iterate."""


class SolveMonitor:
    """Enforces the time limit and updates the progress bar.

    Attributes:
        has_solution: whether an iterate with an error estimate exists. The deadline applies only then.
        bar: the tqdm progress bar, or None.
    """

    def __init__(self, time_limit: float | None) -> None:
        seconds = math.inf if time_limit is None else float(time_limit)
        self._deadline = time.monotonic() + seconds
        self.has_solution = False
        self.bar: Any = None

    @property
    def has_deadline(self) -> bool:
        return math.isfinite(self._deadline)

    @property
    def remaining_seconds(self) -> float:
        return self._deadline - time.monotonic()

    def update_progress(self, neuron_count: int | None = None, estimate: float | None = None) -> None:
        """Show the current neuron count and relative error estimate on the progress bar, if there is one."""
        if self.bar is None:
            return
        if estimate is not None:
            self.bar.set_postfix_str(f"error estimate {estimate:.1e}", refresh=False)
        if neuron_count is not None:
            # The count can decrease, and tqdm does not draw a negative increment.
            self.bar.n = self.bar.last_print_n = min(neuron_count, self.bar.total or neuron_count)
        self.bar.update(0)

    @contextlib.contextmanager
    def suspend_deadline(self) -> Generator[None]:
        """Disable `check_deadline` inside the block, for work that must finish to return a solution."""
        deadline = self._deadline
        self._deadline = sys.float_info.max if self.has_deadline else math.inf
        try:
            yield
        finally:
            self._deadline = deadline

    def check_deadline(self) -> None:
        """Refresh the progress bar, and raise `TimeLimitError` if the deadline has passed."""
        self.update_progress()
        if self.has_solution and time.monotonic() > self._deadline:
            raise TimeLimitError
