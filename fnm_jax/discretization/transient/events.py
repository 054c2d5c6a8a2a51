"""The search of time-dependent data for jumps and short pulses, which the stages of a step could miss."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fnm_jax.discretization.transient.pulses import compute_running_median, compute_time_resolution
from fnm_jax.discretization.transient.semidiscrete import SemidiscreteSystem
from fnm_jax.runtime.compiled import get_machine_epsilon


class TimeEvents(NamedTuple):
    """The times at which a step must end.

    Attributes:
        jumps: just before each discontinuity of the data.
        peaks: where the data varies on the scale of the search's grid.
    """

    jumps: tuple[float, ...] = ()
    peaks: tuple[float, ...] = ()


@dataclasses.dataclass(frozen=True)
class EventSearch:
    """Samples the residual of a fixed state on a uniform grid in time, and bisects the cells that stand out.

    Attributes:
        cell_count: the number of cells. What is briefer is in the evolution's `brief_cells`.
        peak_curvature: a second difference above this fraction of the data's range marks a peak.
        noise_factor: differences below this many rounding errors are ignored.
        min_jump_fraction: a difference is no jump once bisection has reduced it to this fraction.
        grading_ratio, grading_depth: no step has a stage near the initial time, so the data is also sampled
            at so many geometrically graded times within the first cell.
    """

    cell_count: int = 128
    peak_curvature: float = 0.05
    noise_factor: float = 1e3
    min_jump_fraction: float = 0.3
    grading_ratio: float = 0.25
    grading_depth: int = 5

    def find_events(self, system: SemidiscreteSystem, coordinates: np.ndarray) -> TimeEvents:
        """Return the events of the evolution of `system`, which is evaluated at the state `coordinates`."""
        times, rates = system.evolution.times, np.zeros((1, len(system.values)))
        if system.evolution.is_autonomous:
            return TimeEvents()
        evaluate = lambda t: system.compute_residuals(np.array([t]), coordinates[None], rates)[0]
        grid = np.linspace(times[0], times[-1], self.cell_count + 1)
        samples = np.array([evaluate(t) for t in grid])
        noise = self.noise_factor * get_machine_epsilon() * np.linalg.norm(samples, axis=1).max()
        differences = np.diff(samples, axis=0)
        trends = compute_running_median(differences, 5)
        sizes = np.linalg.norm(differences - trends, axis=1)
        bisect = functools.partial(self._bisect, evaluate, compute_time_resolution(times))
        jumps, peaks = [], []
        for ends in system.evolution.brief_cells.clip(times[0], times[-1]):
            values = np.array([evaluate(t) for t in ends])
            varies = np.linalg.norm(values[1] - values[0]) > noise
            jump = bisect(ends.copy(), values, 0 * values[0]) if varies else None
            jumps += [] if jump is None else [jump]
            peaks += [*ends] if jump is None else []
        # On smooth data the deviation from the trend is smooth too, so only its outliers are bisected.
        for cell in np.flatnonzero(sizes > noise + 2 * compute_running_median(sizes, 7)):
            cells = slice(cell, cell + 2)
            jump = bisect(grid[cells].copy(), samples[cells].copy(), trends[cell])
            if jump is not None:
                jumps.append(jump)
                differences[cell] = trends[cell]
        curvatures = np.linalg.norm(np.diff(differences, axis=0), axis=1)
        is_peak = curvatures > noise + self.peak_curvature * np.linalg.norm(np.ptp(samples, axis=0))
        return TimeEvents(
            tuple(jumps), (*peaks, *grid[1:-1][is_peak], *self._grade_start(evaluate, grid, noise))
        )

    def _grade_start(
        self, evaluate: Callable[[float], np.ndarray], grid: np.ndarray, noise: float
    ) -> np.ndarray:
        """Return times that approach the initial one if the data is not smooth there, and else none."""
        offsets = (grid[1] - grid[0]) * self.grading_ratio ** np.arange(-2.0, self.grading_depth)
        samples = np.array([evaluate(grid[0] + offset) for offset in offsets])
        slopes = np.diff(samples, axis=0) / np.diff(offsets)[:, None]
        changes = np.linalg.norm(np.diff(slopes, axis=0), axis=1)
        # Where the data is smooth, each change of slope is about `grading_ratio` times the one before.
        is_rough = changes[1:] > noise / offsets[2:-1] + changes[:-1] * self.grading_ratio**0.5
        return grid[0] + (offsets if is_rough.any() else offsets[:0])

    def _bisect(
        self,
        evaluate: Callable[[float], np.ndarray],
        resolution: float,
        ends: np.ndarray,
        values: np.ndarray,
        trend: np.ndarray,
    ) -> float | None:
        """Return a time just before the jump between `ends`, or None if the data is continuous there."""
        min_size = self.min_jump_fraction * np.linalg.norm(values[1] - values[0] - trend)
        while np.ptp(ends) > resolution:
            middle, trend = evaluate(ends.mean()), trend / 2
            sizes = np.linalg.norm([middle - values[0] - trend, values[1] - middle - trend], axis=1)
            if sizes.max() < min_size:
                return None
            replaced = int(sizes.argmin())
            ends[replaced], values[replaced] = ends.mean(), middle
        return float(ends[0] - resolution)
