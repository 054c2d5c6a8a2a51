"""The plot of a solve's convergence history."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from fnm_jax.display import canvas
from fnm_jax.display.sampling import validate_solution
from fnm_jax.inputs import arguments

if TYPE_CHECKING:
    from fnm_jax.solution.solution import Solution

# A history with more iterates is drawn without markers.
MAX_MARKER_COUNT = 32


def history(u: Solution, ax: Any = None, *, label: str | None = None) -> Any:
    """Plot the error estimate of each recorded iterate against its neuron count, and circle that of `u`.

    Args:
        u: the solution.
        ax: matplotlib axes, or None for a new figure.
        label: the curve's legend entry.

    Returns:
        The axes.
    """
    validate_solution(u)
    arguments.validate_instance("label", label, str | None, "a string")
    ax = canvas.get_or_create_axes(ax)
    neuron_counts = u.history.neurons
    estimates = u.history.error_estimate
    marker = "o" if len(neuron_counts) <= MAX_MARKER_COUNT else ""
    (line,) = ax.plot(neuron_counts, estimates, marker=marker, markersize=4)
    ax.plot(u.neurons, u.error_estimate, "o", markersize=10, fillstyle="none", color=line.get_color())
    # An exact solution may have zero neurons and zero error, which a logarithmic axis cannot show.
    if neuron_counts.max() >= 4 * max(neuron_counts.min(), 1):
        ax.set_xscale("log", base=2, nonpositive="mask")
        ax.xaxis.set_major_formatter("{x:g}")
    elif ax.get_xscale() == "linear":
        ax.locator_params(axis="x", integer=True, min_n_ticks=1)
    if (np.isfinite(estimates) & (estimates > 0)).any():
        ax.set_yscale("log", nonpositive="mask")
    ax.set(xlabel="neurons", ylabel="estimated relative error")
    ax.grid(True, alpha=0.3)
    if label is not None:
        line.set_label(canvas.escape_legend_label(label))
        for text in ax.legend().get_texts():
            text.set(**canvas.PLAIN_TEXT)
    return ax
