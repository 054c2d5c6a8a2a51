"""Scales of the components and the rows of a system, from the magnitudes of its linearized operator."""

from typing import Any

import jax
import numpy as np

from fnm_jax import jets
from fnm_jax.runtime.arrays import is_traced, stop_gradient_if_traced, xp

# Each step of the equilibration reduces an imbalance by a factor of about 2.
EQUILIBRATION_STEP_COUNT = 100
# A column is balanced within this factor. Exact balance would scale a one-way coupling down to zero.
MAX_COLUMN_IMBALANCE = 1.33


def compute_symbol_magnitudes(weights: Any, wavenumbers: np.ndarray) -> Any:
    """Return Σ |weights[α]| wavenumbers^α, which bounds the response of each row to a unit wave.

    Args:
        weights: shape (rows, components, jet, points or 1), on jets up to order 1 or 2.
        wavenumbers: shape (points, d).

    Returns:
        Shape (rows, components, points).
    """
    monomials = np.hstack([jets.compute_monomials(wavenumbers, order) for order in range(3)])
    return (abs(stop_gradient_if_traced(weights)) * monomials.T[None, None, : weights.shape[2]]).sum(axis=2)


def compute_component_scales(magnitudes: Any) -> Any:
    """Return the magnitude at which each component affects the equations as much as the others do.

    This is Sinkhorn's equilibration of `magnitudes`, of shape (equations, components). The largest scale is
    1. For Stokes' equations, the ratio of pressure to velocity comes out as viscosity times wavenumber.
    """

    def balance_columns(_: Any, scales: Any) -> Any:
        scaled = magnitudes * scales[None]
        row_sums = scaled.sum(axis=1, keepdims=True)
        sums = (scaled / xp.where(row_sums > 0, row_sums, 1.0)).sum(axis=0)
        sums = xp.where(sums > 0, sums, 1.0)
        scales = scales * xp.clip(sums, 1 / MAX_COLUMN_IMBALANCE, MAX_COLUMN_IMBALANCE) / sums
        return scales / scales.max()

    scales = np.ones(len(magnitudes))
    if is_traced(magnitudes):
        return jax.lax.fori_loop(0, EQUILIBRATION_STEP_COUNT, balance_columns, scales)
    for step in range(EQUILIBRATION_STEP_COUNT):
        scales, previous_scales = balance_columns(step, scales), scales
        if np.array_equal(scales, previous_scales):
            break
    return scales


def find_derivative_orders(weights: np.ndarray, dimension: int) -> np.ndarray:
    """Return the highest order at which each row reads each component, or −1 where it does not.

    `weights` has shape (rows, components, jet, points), and the result (rows, components).
    """
    jet_orders = np.repeat(np.arange(3), [len(jets.list_partials(dimension, order)) for order in range(3)])
    return np.where((weights != 0).any(axis=3), jet_orders[: weights.shape[2]], -1).max(axis=2)
