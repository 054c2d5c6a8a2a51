"""Simultaneous Diophantine approximation: find an integer m with m·αⱼ ≈ βⱼ modulo 1 for every j.

Kronecker's theorem guarantees that m exists. An exhaustive search would test (1/error)^len(α) integers, while
LLL lattice reduction (Lenstra, Lenstra and Lovász) takes about as many steps as m has digits. The lattice is
stored in exact integers and rescaled by a few bits per step, so that each reduction is well conditioned in
floating point.
"""

from collections.abc import Iterator, Sequence

import numpy as np

BITS_PER_STEP = 4
# The parameter δ of the Lovász condition.
LOVASZ_PARAMETER = 0.9


def iterate_approximations(alphas: Sequence[int], betas: Sequence[int], denominator: int) -> Iterator[int]:
    """Generate integers m for which m·α approaches β modulo 1.

    Args:
        alphas: the numerators of α.
        betas: the numerators of β.
        denominator: the common denominator of α and β.

    Yields:
        Integers m. Typically each is larger in magnitude than the previous one, and has a smaller error.
    """
    # A lattice vector is (m, m·α − integers). The residual is the current lattice vector minus (0, β).
    basis = np.diag(np.array([denominator] * (len(alphas) + 1), object))
    basis[0, 1:] = alphas
    residual = np.array([0, *(-beta for beta in betas)], object)
    for bit_count in range(0, denominator.bit_length(), BITS_PER_STEP):
        weights = np.append(2.0**-bit_count, np.ones(len(alphas)))
        to_floats = lambda numerators, weights=weights: (numerators / denominator).astype(float) * weights
        basis = _to_python_integers(_compute_lll_transform(to_floats(basis))) @ basis
        coefficients = _find_nearest_lattice_point(to_floats(basis), to_floats(residual))
        residual = residual - _to_python_integers(coefficients) @ basis
        yield residual[0] // denominator


def _to_python_integers(array: np.ndarray) -> np.ndarray:
    return array.astype(np.int64).astype(object)


def _compute_lll_transform(basis: np.ndarray) -> np.ndarray:
    """Compute the unimodular matrix that LLL-reduces the rows of `basis`, by odd-even sweeps of swaps."""
    row_count = len(basis)
    transform = np.eye(row_count)
    sweeps_without_swap = 0
    parity = 0
    while sweeps_without_swap < 2:
        rows = np.hstack([np.transpose(np.linalg.qr((transform @ basis).T, mode="r")), transform])
        for j in reversed(range(row_count - 1)):
            rows[j + 1 :] -= np.rint(rows[j + 1 :, j] / rows[j, j])[:, None] * rows[j]
        transform = rows[:, row_count:]
        indices = np.arange(parity, row_count - 1, 2)
        next_squared_norms = rows[indices + 1, indices] ** 2 + rows[indices + 1, indices + 1] ** 2
        swap_indices = indices[LOVASZ_PARAMETER * rows[indices, indices] ** 2 > next_squared_norms]
        transform[swap_indices], transform[swap_indices + 1] = (
            transform[swap_indices + 1],
            transform[swap_indices],
        )
        sweeps_without_swap = 0 if len(swap_indices) else sweeps_without_swap + 1
        parity = 1 - parity
    return transform


def _find_nearest_lattice_point(basis: np.ndarray, point: np.ndarray) -> np.ndarray:
    """Return the coefficients of a lattice point near `point`, by Babai's nearest plane algorithm."""
    q_factor, r_factor = np.linalg.qr(basis.T)
    residual = point @ q_factor
    coefficients = np.zeros(len(basis))
    for j in reversed(range(len(basis))):
        coefficients[j] = np.rint(residual[j] / r_factor[j, j])
        residual -= coefficients[j] * r_factor[:, j]
    return coefficients
