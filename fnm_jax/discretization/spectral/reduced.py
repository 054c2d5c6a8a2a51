"""The small dense eigenproblems: that of the discrete solution operator, and the Rayleigh–Ritz step."""

import contextlib

import numpy as np
import scipy.linalg

# Up to this size, computing all eigenvalues is as quick as Arnoldi's method.
MAX_DENSE_SIZE = 320
MAX_ARNOLDI_RESTARTS = 100
# The ratio of the pole of the shift-and-invert transformation to the requested center.
POLE_FACTOR = 1.0000271828


def rank_eigenvalues(values: np.ndarray, center: float | None) -> np.ndarray:
    """Return the indices of positive `values` from the lowest, or from the one nearest `center`."""
    return np.argsort(np.abs(values - (center or 0.0)), kind="stable")


def compute_invariant_subspace(
    operator: np.ndarray, count: int, center: float | None
) -> tuple[np.ndarray, np.ndarray]:
    """Solve the eigenproblem of a matrix that approximates the inverse of a positive definite operator.

    Args:
        operator: the matrix, which is not symmetric.
        count: the number of eigenvalues.
        center: selects the eigenvalues nearest to it. None selects the lowest.

    Returns:
        The real parts of the reciprocals of its eigenvalues, of shape (count,), and real vectors of shape
        (count, size) that span the same subspace as their eigenvectors.
    """
    reciprocals, vectors = _compute_eigenvectors(operator, 2 * count + 2, center)
    values = 1 / np.where(
        np.abs(reciprocals) > np.finfo(float).tiny, reciprocals, np.finfo(float).tiny ** 0.5
    )
    indices = rank_eigenvalues(values, center)[:count]
    return np.abs(values[indices]), _convert_to_real(vectors[:, indices], values[indices])


def apply_rayleigh_ritz(
    values: np.ndarray, gram: np.ndarray, corrections: np.ndarray, cluster_gap: float
) -> tuple[np.ndarray, np.ndarray]:
    """Solve the eigenproblem with the mass matrix `gram` and the stiffness gram · diag(values) + corrections.

    The stiffness is not symmetrized, so that the quadrature error of `gram` only multiplies `corrections`.

    Returns:
        The eigenvalues in ascending order, and combinations of shape (count, count) that are normalized in
        `gram`, and orthogonal in it wherever eigenvalues differ by less than the relative `cluster_gap`.
    """
    matrix = np.diag(values) + np.linalg.lstsq(gram, corrections, rcond=1e-12)[0]
    ritz_values, vectors = np.linalg.eig(matrix)
    order = np.argsort(ritz_values.real, kind="stable")
    combinations = _convert_to_real(vectors[:, order], ritz_values[order])
    ritz_values = ritz_values.real[order]
    starts = np.flatnonzero(np.diff(ritz_values) > cluster_gap * np.abs(ritz_values[1:])) + 1
    for cluster in np.split(np.arange(len(values)), starts):
        squares, axes = np.linalg.eigh(combinations[cluster] @ gram @ combinations[cluster].T)
        squares = np.maximum(squares, np.finfo(float).eps * squares.max())
        combinations[cluster] = axes / np.sqrt(squares) @ axes.T @ combinations[cluster]
    return ritz_values, combinations


def _compute_eigenvectors(
    operator: np.ndarray, count: int, center: float | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return at least `count` eigenpairs, among them those whose reciprocals are nearest to `center`."""
    if len(operator) > max(MAX_DENSE_SIZE, 4 * count):
        from scipy.sparse import linalg  # slow to import, and not always needed

        # A pole exactly on an eigenvalue would hide all the others in its rounding error.
        pole, inverted = (center or 0.0) * POLE_FACTOR, operator
        if pole:
            factors = scipy.linalg.lu_factor(np.eye(len(operator)) - pole * operator)
            inverted = scipy.linalg.lu_solve(factors, operator)
        start = np.random.default_rng(0).standard_normal(len(operator))
        with contextlib.suppress(linalg.ArpackError):
            values, vectors = linalg.eigs(inverted, count, v0=start, maxiter=MAX_ARNOLDI_RESTARTS)
            return values / (1 + pole * values), vectors
    return np.linalg.eig(operator)


def _convert_to_real(vectors: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return real rows for the columns `vectors`: of a conjugate pair, the real and the imaginary part."""
    rows = np.where(values.imag[:, None] < 0, vectors.imag.T, vectors.real.T)
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)
