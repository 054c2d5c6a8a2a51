"""Plots of eigenfunctions, and of the snapshots of a trajectory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from fnm_jax.display.canvas import get_or_create_axes

if TYPE_CHECKING:
    from fnm_jax.solution.eigenpairs import Eigenpairs
    from fnm_jax.solution.solution import Solution
    from fnm_jax.solution.trajectory import Trajectory

MAX_COLUMNS = 3
PANEL_INCHES = 3.4, 2.8
# Of more snapshots than this, an evenly spaced selection is plotted.
MAX_SNAPSHOTS = 9


def plot_modes(eigenpairs: Eigenpairs, axs: Any = None, **options: Any) -> np.ndarray:
    """Plot each eigenfunction on one of `axs`, or of a new figure. Returns the axes, of shape (count,)."""
    titles = [f"λ = {value:.6g}" for value in np.asarray(eigenpairs.values)]
    return _plot_panels(eigenpairs.functions, titles, axs, options)


def plot_snapshots(trajectory: Trajectory, axs: Any = None, **options: Any) -> Any:
    """Plot the snapshots: in 1D as curves on the one `axs`, and otherwise each on one of `axs`."""
    count = len(trajectory.times)
    indices = np.linspace(0, count - 1, min(count, MAX_SNAPSHOTS)).round().astype(int)
    snapshots = [trajectory.snapshots[index] for index in indices]
    titles = [f"t = {time:.6g}" for time in trajectory.times[indices]]
    if snapshots[0].domain.dimension > 1:
        return _plot_panels(snapshots, titles, axs, options)
    for snapshot, title in zip(snapshots, titles, strict=True):
        axs = snapshot.plot(axs, **options)
        axs.lines[-1].set_label(title)
    axs.legend()
    return axs


def _plot_panels(
    solutions: Sequence[Solution], titles: list[str], axs: Any, options: dict[str, Any]
) -> np.ndarray:
    count = len(solutions)
    if axs is None:
        column_count = 2 if count == 4 else min(count, MAX_COLUMNS)
        row_count = math.ceil(count / column_count)
        figure = get_or_create_axes().figure
        figure.clear()
        figure.set_size_inches(np.multiply(PANEL_INCHES, (column_count, row_count)))
        axs = [figure.add_subplot(row_count, column_count, 1 + index) for index in range(count)]
    axs = np.ravel(axs)
    if len(axs) != count:
        raise ValueError(f"`axs` must hold {count} matplotlib axes, not {len(axs)}.")
    for solution, title, ax in zip(solutions, titles, axs, strict=True):
        solution.plot(ax, **options).set_title(title)
    return axs
