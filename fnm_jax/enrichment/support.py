"""A test of whether a rule has enough points on the support of a function to measure its norm."""

import numpy as np

from fnm_jax.runtime.arrays import Array


def has_min_support(rows: Array, min_entries: Array | float) -> Array:
    """Return whether each row is nonzero and has a participation ratio above `min_entries`.

    The participation ratio (Σ r²)² / Σ r⁴ is the effective number of entries that carry a row's norm.

    Args:
        rows: sampled functions of shape (functions, entries), in NumPy or JAX.
        min_entries: the lower bound on the participation ratio.

    Returns:
        Booleans of shape (functions,).
    """
    squares = rows**2
    fractions = squares / (squares.sum(axis=1, keepdims=True) + np.finfo(rows.dtype).tiny)
    return (min_entries * (fractions**2).sum(axis=1) < 1) & (fractions.sum(axis=1) > 0.5)
