"""The local solver and the initial guess with which sweeps compute the lowest eigenpairs."""

import numpy as np
import scipy.linalg

from fnm_jax.linalg.trains.algebra import Train
from fnm_jax.linalg.trains.alternating import KroneckerSum, LocalSystem

MAX_DAVIDSON_ITERATIONS = 3
# A correction is dropped if orthogonalization leaves less than this fraction of it.
MIN_CORRECTION_FRACTION = 1e-7


def solve_local_eigenproblem(
    local: LocalSystem, cores: np.ndarray, atol: float
) -> tuple[np.ndarray, np.ndarray]:
    """Improve `cores` by block Davidson iterations. The last operator of the system is the mass.

    The new cores are orthonormal in the mass, in ascending order of their Rayleigh quotients.
    """
    count, shape = len(cores), cores.shape[1:]
    basis = stiffness = mass = np.zeros((0, cores[0].size))
    additions = np.linalg.qr(cores.reshape(count, -1).T)[0].T
    for _ in range(MAX_DAVIDSON_ITERATIONS + 1):
        products = np.array([local.apply_operators(row.reshape(shape)) for row in additions])
        products = products.reshape(len(additions), -1, basis.shape[1])
        basis = np.vstack([basis, additions])
        stiffness, mass = (
            np.vstack([stiffness, products[:, :-1].sum(axis=1)]),
            np.vstack([mass, products[:, -1]]),
        )
        values, vectors = scipy.linalg.eigh(
            basis @ stiffness.T, basis @ mass.T, subset_by_index=(0, count - 1)
        )
        residuals = vectors.T @ stiffness - values[:, None] * (vectors.T @ mass)
        corrections = np.array([local.precondition(row.reshape(shape)).ravel() for row in residuals])
        norms = np.linalg.norm(corrections, axis=1)
        corrections = corrections[norms > atol] / norms[norms > atol, None]
        _, singular_values, additions = np.linalg.svd(
            corrections - corrections @ basis.T @ basis, full_matrices=False
        )
        additions = additions[singular_values > MIN_CORRECTION_FRACTION]
        if not len(additions):
            break
        additions -= additions @ basis.T @ basis
    factors = np.column_stack([np.full((count, products.shape[1] - 1), -1.0), values])
    return (vectors.T @ basis).reshape(cores.shape), factors


def build_lowest_products(operator: KroneckerSum, count: int) -> Train:
    """Return the `count` lowest eigenvectors of `operator`, as the left rank index of one train."""
    train, sums = [], np.zeros(1)
    for diagonal in operator.diagonals[::-1]:
        candidates = diagonal[:, None] + sums[None]
        lowest = np.argsort(candidates, axis=None, kind="stable")[:count]
        sums = candidates.ravel()[lowest]
        core = np.zeros((len(lowest), candidates.size))
        core[np.arange(len(lowest)), lowest] = 1
        train.append(core.reshape(-1, *candidates.shape))
    return train[::-1]
