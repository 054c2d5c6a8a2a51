"""The search of the data's dependence on t for what is too brief to show on a uniform grid of times."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fnm_jax.inputs.breakpoints import find_breakpoints
from fnm_jax.inputs.intervals import IntervalEvaluation, UnsupportedProgramError, may_be_sharp
from fnm_jax.inputs.pointwise import evaluate_at_points, trace_pointwise
from fnm_jax.runtime.arrays import is_traced
from fnm_jax.runtime.compiled import get_machine_epsilon
from fnm_jax.runtime.jaxpr import eval_context, eval_jaxpr, get_open_jaxpr

# Takes t and a predicate on the keys of the data. Returns the values of the selected data at some points.
type DataSampler = Callable[[Any, Callable[[Hashable], bool]], list[Any]]


def compute_time_resolution(times: np.ndarray) -> float:
    """Return a length that is safely above the rounding error of `times`, in the working precision."""
    return 8 * get_machine_epsilon() * float(np.abs(times).max())


@dataclasses.dataclass(frozen=True)
class PulseSearch:
    """Bisects time by interval arithmetic until the data is smooth on each cell. Other data is sampled.

    Attributes:
        root_count: the number of cells at first.
        max_variation: that of `IntervalEvaluation`.
        min_relative_range: a variable is flat on a cell where it varies by less than this fraction.
        max_cells: with more cells, the bounds are taken for overestimates, and the data is sampled.
        max_table_nodes: up to this number, every node of an interpolation is reported.
        traced_sample_count, untraced_sample_count: the numbers of samples of data that JAX can and cannot
            trace in t.
        outlier_ratio: a sample stands out if its distance from the chord of its neighbors is this multiple of
            the median of `median_window` such distances, and above `noise_factor` rounding errors.
    """

    root_count: int = 128
    max_variation: float = 8.0
    min_relative_range: float = 1e-12
    max_cells: int = 2**17
    max_table_nodes: int = 64
    traced_sample_count: int = 2**16
    untraced_sample_count: int = 2**11
    outlier_ratio: float = 4.0
    median_window: int = 15
    noise_factor: float = 1e3

    def find_cells(self, sample: DataSampler, keys: Sequence[Hashable], times: np.ndarray) -> np.ndarray:
        """Return intervals of shape (cells, 2) whose ends resolve the brief features of the data."""
        cells, traced_keys = [np.zeros((0, 2))], []
        for key in keys:
            function = _trace_concretely(sample, key)
            if function is not None:
                traced_keys.append(key)
                with eval_context():
                    cells.append(self._search_function(function, times))
        if len(traced_keys) < len(keys):
            grid = np.linspace(times[0], times[-1], self.untraced_sample_count + 1)
            with eval_context(), np.errstate(all="ignore"):
                samples = (sample(t, lambda key: key not in traced_keys) for t in grid.tolist())
                rows = [np.concatenate([[0.0], *map(np.ravel, values)]).real for values in samples]
            # A datum may be a number at some times and a function at others.
            cells.append(self._find_outliers(grid, np.array([*itertools.zip_longest(*rows, fillvalue=0)]).T))
        return np.unique(np.vstack(cells), axis=0)

    def _search_function(self, function: Callable[[Any], Any], times: np.ndarray) -> np.ndarray:
        program = trace_pointwise(function, 1)
        if is_traced(program.consts) or not may_be_sharp(program):
            return np.zeros((0, 2))
        with contextlib.suppress(UnsupportedProgramError):
            return self._bisect(program, np.linspace(times[0], times[-1], self.root_count + 1))
        find_outliers = lambda grid: self._find_outliers(grid, evaluate_at_points(function, grid[:, None]))
        planes = find_breakpoints(program, times[:1], times[-1:]).planes
        nodes = np.unique(np.concatenate([times[:1], *(plane.positions for plane in planes)]))
        nodes = nodes[(times[0] < nodes) & (nodes < times[-1])]
        if len(nodes) > self.max_table_nodes:
            nodes = np.unique(find_outliers(np.union1d(nodes, times[[0, -1]])))
        # A table may jump at a node, so each node becomes a cell of its own.
        node_cells = nodes[:, None] + compute_time_resolution(times) * np.array([-1, 1])
        if len(node_cells):
            return node_cells
        return find_outliers(np.linspace(times[0], times[-1], self.traced_sample_count + 1))

    def _bisect(self, program: Any, grid: np.ndarray) -> np.ndarray:
        """Return the cells that were split, and of which neither half was."""
        resolution, split_cells = compute_time_resolution(grid), [np.zeros((0, 2))]
        while True:
            cells = np.column_stack([grid[:-1], grid[1:]])
            cells = cells[self._find_steep_cells(program, grid) & (np.diff(grid) > resolution)]
            if not len(cells):
                break
            if len(grid) + len(cells) > self.max_cells:
                raise UnsupportedProgramError(f"more than {self.max_cells} cells")
            split_cells.append(cells)
            grid = np.union1d(grid, cells.mean(axis=1))
        cells = np.vstack(split_cells)
        return cells[np.diff(np.searchsorted(grid, cells))[:, 0] == 2]

    def _find_steep_cells(self, program: Any, grid: np.ndarray) -> np.ndarray:
        is_steep = np.zeros(len(grid) - 1, bool)
        bounds = IntervalEvaluation(program, grid[None, :-1], grid[None, 1:], self.max_variation)
        if bounds.is_approximate:
            raise UnsupportedProgramError("a primitive has no interval rule")
        for lower, upper, is_suspect in bounds.intermediates:
            with np.errstate(invalid="ignore"):
                magnitudes = np.nan_to_num(np.maximum(-lower, upper), posinf=0).max(axis=-1, keepdims=True)
                varies = upper - lower > self.min_relative_range * magnitudes
            is_steep |= is_suspect & varies.reshape(-1, varies.shape[-1]).any(axis=0)
        return is_steep

    def _find_outliers(self, grid: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Return the cells next to the samples that stand out. `values` has a row for each time of `grid`."""
        if len(grid) < 3:
            return np.zeros((0, 2))
        values, lengths = np.nan_to_num(values, posinf=0, neginf=0), np.diff(grid)[:, None]
        chords = (lengths[1:] * values[:-2] + lengths[:-1] * values[2:]) / (lengths[1:] + lengths[:-1])
        distances = np.linalg.norm(values[1:-1] - chords, axis=1)
        noise = self.noise_factor * get_machine_epsilon() * np.linalg.norm(values, axis=1).max()
        is_outlier = distances > noise + self.outlier_ratio * compute_running_median(
            distances, self.median_window
        )
        starts = np.flatnonzero(np.convolve(is_outlier, [1, 1]))
        return np.column_stack([grid[starts], grid[starts + 1]])


def compute_running_median(values: np.ndarray, window: int) -> np.ndarray:
    """Return the median of the `window` rows of `values` around each row."""
    padded = np.pad(values, [(window // 2, window // 2)] + [(0, 0)] * (values.ndim - 1), mode="reflect")
    return np.median(np.lib.stride_tricks.sliding_window_view(padded, window, axis=0), axis=-1)


def _trace_concretely(sample: DataSampler, key: Hashable) -> Callable[[Any], Any] | None:
    """Return the datum of `key` as a function of [t] without tracers of `jax.grad`, if JAX can trace it."""
    list_values = lambda t: map(jnp.ravel, sample(t[0], lambda other: other == key))
    program = trace_pointwise(lambda t: jnp.concatenate([jnp.zeros(1), *list_values(t)]), 1)
    if program is None:
        return None
    constants = [
        jax.lax.stop_gradient(constant) if is_traced(constant) else constant for constant in program.consts
    ]
    evaluate = functools.partial(eval_jaxpr, get_open_jaxpr(program), constants)
    return lambda t: evaluate(t)[0]
