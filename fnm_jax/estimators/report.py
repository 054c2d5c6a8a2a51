"""The report on the errors of a discretization's iterates."""

from typing import NamedTuple

import numpy as np

from fnm_jax.context.criteria import StoppingCriteria
from fnm_jax.context.rounding_error import (
    CONSTANT_FLOOR_RATIO,
    compute_rounding_floor,
    is_numerically_constant,
)
from fnm_jax.estimators.validation_norm import ValidationNorm
from fnm_jax.networks.network import Network
from fnm_jax.solution.solution import HistoryEntry

# The largest estimate that is reported. It means that no digit is right.
MAX_RELATIVE_ERROR = 2.0


class Snapshot(NamedTuple):
    """One recorded iterate.

    Attributes:
        network: the iterate.
        energy: its value of the objective.
        is_checkpoint: whether its coefficients were solved to full accuracy.
        is_incumbent: whether it is a warm start that may be more accurate than the reference solution.
    """

    network: Network
    energy: float
    is_checkpoint: bool = False
    is_incumbent: bool = False

    @property
    def size(self) -> int:
        """The number of neurons."""
        return len(self.network.coefficients)


class ErrorReport(NamedTuple):
    """The estimated error of every recorded iterate, and the choice among them.

    Attributes:
        entries: the iterates, with their relative error estimates.
        errors: the absolute error estimate of each entry.
        best: the index of the entry to return.
        centered_norm: ‖u − mean u‖ of the best known solution.
        rounding_floor: the absolute error that rounding alone causes.
        reference_error_ratio: the error of the reference solution, divided by that of the best iterate.
        stagnated: whether more neurons would not reach the tolerance.
        is_final: whether the discretization cannot take another step.
        point_count: the number of points that the last iterate was fitted on.
    """

    entries: list[HistoryEntry]
    errors: np.ndarray
    best: int
    centered_norm: float
    rounding_floor: float
    reference_error_ratio: float
    stagnated: bool
    is_final: bool = False
    point_count: int = 0

    @property
    def error(self) -> float:
        """The absolute error estimate of the best iterate."""
        return float(self.errors[self.best])

    @property
    def estimate(self) -> float:
        """The relative error estimate of the best iterate."""
        return self.entries[self.best].error_estimate

    def rescale_to_centered_norm(self) -> "ErrorReport":
        """Return the report with estimates relative to ‖u − mean u‖, even if that is only rounding error."""
        estimates = np.minimum(self.errors / (self.centered_norm or self.rounding_floor), MAX_RELATIVE_ERROR)
        pairs = zip(self.entries, estimates.tolist(), strict=True)
        return self._replace(entries=[entry._replace(error_estimate=estimate) for entry, estimate in pairs])

    def meets_tolerance(self, criteria: StoppingCriteria, index: int | None = None) -> bool:
        """Return whether entry `index`, by default the best, meets the tolerance or is an exact constant."""
        error = self.error if index is None else self.errors[index]
        is_constant = is_numerically_constant(self.centered_norm, error, self.rounding_floor)
        # After an overflow the norm and the floor are infinite too, and would pass the comparisons.
        is_finite = np.isfinite([error, self.centered_norm]).all()
        is_accurate = is_constant or error <= criteria.compute_tolerance(self.centered_norm)
        return criteria.has_tolerance and bool(is_finite and is_accurate)


def build_error_report(
    snapshots: list[Snapshot],
    errors: np.ndarray,
    best: int,
    validation_norm: ValidationNorm,
    reference_jets: np.ndarray,
) -> ErrorReport:
    """Return the report on iterates whose absolute errors have been estimated.

    Args:
        snapshots: the iterates.
        errors: the absolute error of each.
        best: the index of the one to return.
        validation_norm: the norm of the errors.
        reference_jets: the jets of the best known solution at the points of `validation_norm`.
    """
    centered_norm = validation_norm.compute_centered_norm(reference_jets)
    norm = validation_norm.compute_norm(reference_jets)
    rounding_floor = compute_rounding_floor(norm)
    # The error of a constant is relative to its norm, since its centered norm is zero.
    scale = centered_norm if centered_norm > CONSTANT_FLOOR_RATIO * rounding_floor else norm
    # The zero function has no norm to relate an error to, and no right digit unless it is exact.
    scale = scale or float(errors[best]) / MAX_RELATIVE_ERROR or 1.0
    entries = [
        HistoryEntry(snapshot.network, snapshot.energy, float(error) / scale if error < np.inf else np.inf)
        for snapshot, error in zip(snapshots, errors, strict=True)
    ]
    return ErrorReport(entries, errors, best, centered_norm, rounding_floor, 0.0, False)
