"""A well-conditioned basis of the span of a collocation fit's neurons."""

from typing import Any, NamedTuple

import numpy as np
import scipy.linalg

from fnm_jax.discretization.collocation.fit import CollocationFit
from fnm_jax.forms.equations import Tile
from fnm_jax.networks.block import NetworkBlock
from fnm_jax.networks.network import CHUNK_SIZE, iterate_chunks
from fnm_jax.runtime.compiled import get_machine_epsilon
from fnm_jax.strong_form.sampling import EquationStream


class OrthonormalBasis(NamedTuple):
    """Combinations of the neurons whose regularized collocation rows are orthonormal.

    They are applied by triangular solves. An explicit inverse has entries near 1/ε, whose rounding errors
    would be different in each product.

    Attributes:
        neurons: the neurons themselves.
        factor: the lower triangular Cholesky factor of the regularized Gram matrix of their rows.
        regularization: the Tikhonov parameter of each neuron.
        tiles: the training equations.
        subspace: orthonormal rows that combine those functions to fewer, or None to keep them all.
    """

    neurons: NetworkBlock
    factor: np.ndarray
    regularization: np.ndarray
    tiles: list[Tile]
    subspace: np.ndarray | None = None

    def transform_rows(self, rows: np.ndarray) -> np.ndarray:
        """Convert a matrix with one row for each neuron to one with a row for each basis function."""
        blas: Any = scipy.linalg.blas  # it solves from the right, which spares a transposed copy of `rows`
        solved = blas.dtrsm(1.0, self.factor, rows.T, side=1, lower=1, trans_a=1).T
        return solved if self.subspace is None else self.subspace @ solved

    def build_functions(self, coordinates: np.ndarray) -> NetworkBlock:
        """Return the functions with these `coordinates`, of shape (functions, basis functions)."""
        coordinates = coordinates if self.subspace is None else coordinates @ self.subspace
        solved = scipy.linalg.solve_triangular(
            self.factor, coordinates.T, lower=True, trans="T", check_finite=False
        )
        return self.neurons.replace_coefficients(solved.T)

    def compute_coordinates(self, functions: NetworkBlock) -> np.ndarray:
        """Return the coordinates of `functions`, each of whose families is a prefix of one of `neurons`."""
        counts = [len(network.parameters) for network in self.neurons.networks]
        pairs = zip(np.cumsum([0, *counts]), functions.networks, strict=False)
        indices = np.concatenate([start + np.arange(len(network.parameters)) for start, network in pairs])
        coordinates = functions.get_coefficients() @ self.factor[indices]
        return coordinates if self.subspace is None else coordinates @ self.subspace.T

    def remove_null_space(self, max_penalty: float) -> "OrthonormalBasis":
        """Drop the directions in which regularization has more than `max_penalty` of the squared norm."""
        penalties, directions = np.linalg.eigh(self.build_penalty())
        return self._replace(
            subspace=np.ascontiguousarray(directions.T[: max(1, np.sum(penalties < max_penalty))])
        )

    def add_regularization(self, added: np.ndarray) -> "OrthonormalBasis":
        """Return the basis whose squared Tikhonov parameters are larger by the squares of `added`."""
        factor = np.linalg.qr(np.vstack([self.factor.T, np.diag(added)]), mode="r").T
        return self._replace(factor=factor, regularization=np.hypot(self.regularization, added))

    def build_penalty(self) -> np.ndarray:
        """Return the matrix that the regularization adds to the normal equations in this basis."""
        rows = self.transform_rows(np.diag(self.regularization))
        return rows @ rows.T


def build_orthonormal_basis(
    fit: CollocationFit, neurons: NetworkBlock, noise_factor: float
) -> OrthonormalBasis:
    """Return the basis of `fit`'s `neurons`, regularized at `noise_factor` times their rounding error."""
    factor = fit.build_factor()
    regularization = noise_factor * get_machine_epsilon() * np.linalg.norm(factor, axis=1)
    return OrthonormalBasis(neurons, factor, 0 * regularization, fit.tiles).add_regularization(regularization)


def evaluate_neuron_rows(stream: EquationStream, basis: OrthonormalBasis) -> np.ndarray:
    """Return the left-hand sides of the training equations, of shape (neurons, equations)."""
    family_rows = []
    for network in basis.neurons.networks:
        chunks = iterate_chunks(CHUNK_SIZE, network.parameters)
        rows = [stream.evaluate_rows(network.elements, chunk, basis.tiles) for (chunk,) in chunks]
        if rows:
            family_rows.append(np.vstack([np.hstack(parts) for parts in rows])[: len(network.parameters)])
    return np.concatenate(family_rows, dtype=float)
