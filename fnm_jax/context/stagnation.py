"""The stagnation rule: whether the observed convergence rate can still reach a tolerance."""

import math

import numpy as np
from numpy.typing import ArrayLike

# The rate is extrapolated optimistically, since analytic dictionaries converge faster as the width grows.
RATE_GROWTH_FACTOR = 1.5
RATE_MARGIN = 0.5


def measure_convergence_rate(neuron_counts: ArrayLike, errors: ArrayLike) -> float:
    """Return the algebraic order p in error ∝ neuron_count^−p since half the latest neuron count.

    Args:
        neuron_counts: the width of each iterate, the latest last.
        errors: the error or residual norm of each iterate.

    Returns:
        The order, or NaN if no iterate with a finite error has at most half the latest width.
    """
    neuron_counts, errors = np.asarray(neuron_counts), np.asarray(errors)
    is_earlier = (neuron_counts > 0) & (2 * neuron_counts <= neuron_counts[-1]) & np.isfinite(errors)
    if not is_earlier.any() or not errors.min() > 0:
        return math.nan
    doublings = math.log2(neuron_counts[-1] / neuron_counts[is_earlier].max())
    return math.log2(errors[is_earlier].min() / errors.min()) / doublings


def is_tolerance_unreachable(
    neuron_counts: ArrayLike, errors: ArrayLike, tolerance: float, max_neurons: int
) -> bool:
    """Return whether `max_neurons` neurons would miss `tolerance` even at a higher rate than observed."""
    rate = RATE_GROWTH_FACTOR * measure_convergence_rate(neuron_counts, errors) + RATE_MARGIN
    width_fraction = min(1.0, np.asarray(neuron_counts)[-1] / max_neurons)
    return not math.isnan(rate) and bool(np.asarray(errors).min() * width_fraction**rate > tolerance)
