"""The one-dimensional spline spaces whose tensor product is the trial space. They live on (0, 1)."""

import functools
from typing import NamedTuple

import numpy as np
import scipy.linalg
from numpy.polynomial import legendre

from fnm_jax.dictionaries.splines import build_knots, tabulate_basis
from fnm_jax.quadrature.cells import build_axis_rule
from fnm_jax.runtime import threads
from fnm_jax.runtime.arrays import Array

# Spaces of up to this many B-splines are cached.
MAX_CACHED_SIZE = 2**9


class AxisSplines(NamedTuple):
    """The definition of the splines along one axis.

    Attributes:
        breakpoints: the faces of the cells, from 0 to 1.
        degree: that of the polynomials.
        continuity: the number of continuous derivatives at a breakpoint, or −1.
        is_fixed: whether a Dirichlet condition fixes the value at the lower and at the upper end.
        is_periodic: whether the two ends have one value.
    """

    breakpoints: tuple[float, ...]
    degree: int
    continuity: int
    is_fixed: tuple[bool, bool]
    is_periodic: bool

    @property
    def knots(self) -> np.ndarray:
        return build_knots(np.array(self.breakpoints), self.degree, self.continuity)

    @property
    def size(self) -> int:
        """The number of B-splines."""
        return len(self.knots) - self.degree - 1

    @property
    def has_constant_mode(self) -> bool:
        """Whether the constants, and no other splines, have a slope of zero."""
        return self.continuity >= 0 and not any(self.is_fixed)

    @property
    def rule(self) -> tuple[np.ndarray, np.ndarray]:
        """The coordinates and weights of a rule that is exact for the product of two splines."""
        return build_axis_rule(np.array(self.breakpoints), self.degree + 1)


class Tables(NamedTuple):
    """The matrices that map coefficients to values and slopes at the nodes, and to the value at each end."""

    values: Array
    slopes: Array
    lower: Array
    upper: Array


class AxisSpace(NamedTuple):
    """The arrays of one axis. A mode is an eigenfunction of −d²/dx² that vanishes at the fixed ends.

    Attributes:
        weights: those of the quadrature nodes.
        splines: the tables of the B-splines.
        modes: those of the modes, which are orthonormal in L². Without a fixed end the first is 1.
        eigenvalues: those of the modes.
        synthesis: maps the coefficients of modes to those of B-splines.
        projection: maps values at the nodes to the B-spline coefficients of their L² projection.
        mass_factor: the L² norm of a spline is the Euclidean norm of this matrix times its coefficients.
        integrals: those of the B-splines, of shape (1, B-splines).
        prolongation: maps the coefficients on the next coarser level to those on this one.
    """

    weights: Array
    splines: Tables
    modes: Tables
    eigenvalues: Array
    synthesis: Array
    projection: Array
    mass_factor: Array
    integrals: Array
    prolongation: Array | None


def build_axis_space(splines: AxisSplines, coarse: AxisSplines | None) -> AxisSpace:
    """Tabulate `splines` in float64, on the host. They must contain the `coarse` ones."""
    return (_tabulate_cached if splines.size <= MAX_CACHED_SIZE else _tabulate)(splines, coarse)


def build_oversampled_rule(splines: AxisSplines, factor: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the nodes of a rule with `factor` subcells in each cell, and a matrix that maps values there.

    The image is the L² projection on the polynomials of each cell, at the nodes of `splines.rule`.
    """
    node_count, faces = splines.degree + 1, np.array(splines.breakpoints)
    nodes, weights = build_axis_rule(np.linspace(-1, 1, factor + 1), node_count)
    coarse_nodes = build_axis_rule(np.array([-1.0, 1.0]), node_count)[0]
    fine, coarse = (legendre.legvander(x, splines.degree) for x in (nodes, coarse_nodes))
    cell_projection = (coarse * (np.arange(node_count) + 0.5)) @ fine.T * weights
    all_nodes = faces[:-1, None] + np.diff(faces)[:, None] * (nodes + 1) / 2
    return all_nodes.ravel(), np.kron(np.eye(len(faces) - 1), cell_projection)


def _tabulate(splines: AxisSplines, coarse: AxisSplines | None) -> AxisSpace:
    nodes, weights = splines.rule
    values, slopes = (tabulate_basis(splines.knots, splines.degree, nodes, order) for order in (0, 1))
    identity = np.eye(splines.size)
    tables = Tables(values, slopes, identity[:1], identity[-1:])
    with threads.limit_blas_threads():
        mass, stiffness = (table.T @ (weights[:, None] * table) for table in (values, slopes))
        synthesis = _compute_modes(splines, mass, stiffness)
        modes = Tables(*(table @ synthesis for table in tables))
        if splines.has_constant_mode:
            modes.slopes[:, 0] = 0
        embedding = _join_ends(identity) if splines.is_periodic else identity
        loads = (weights[:, None] * values @ embedding).T
        projection = _drop_tiny_entries(embedding @ np.linalg.solve(embedding.T @ mass @ embedding, loads))
        prolongation = None
        if coarse is not None:
            prolongation = _drop_tiny_entries(projection @ tabulate_basis(coarse.knots, coarse.degree, nodes))
        mass_factor = np.linalg.cholesky(mass).T
    eigenvalues = weights @ modes.slopes**2
    integrals = (weights @ values)[None]
    return AxisSpace(
        weights, tables, modes, eigenvalues, synthesis, projection, mass_factor, integrals, prolongation
    )


_tabulate_cached = functools.lru_cache(16)(_tabulate)


def _join_ends(identity: np.ndarray) -> np.ndarray:
    """Return the coefficients of a periodic basis, in which the first and the last B-spline are one."""
    return identity[:, :-1] + identity[:, -1:] * identity[:1, :-1]


def _compute_modes(splines: AxisSplines, mass: np.ndarray, stiffness: np.ndarray) -> np.ndarray:
    """Return the B-spline coefficients of the modes, in order of their eigenvalues."""
    identity = np.eye(splines.size)
    free = slice(int(splines.is_fixed[0]), splines.size - splines.is_fixed[1])
    embedding = _join_ends(identity) if splines.is_periodic else identity[:, free]
    free_mass, free_stiffness = (embedding.T @ matrix @ embedding for matrix in (mass, stiffness))
    # Rounding limits the range of the eigenvalues. A shift by the middle of that range resolves both ends.
    shift = np.sqrt(1 + (free_stiffness.diagonal() / free_mass.diagonal()).max())
    vectors = scipy.linalg.eigh(free_mass, free_stiffness + shift * free_mass)[1][:, ::-1]
    synthesis = embedding @ vectors
    if splines.has_constant_mode:
        synthesis[:, 0] = 1
    return synthesis / np.sqrt((synthesis * (mass @ synthesis)).sum(axis=0))


def _drop_tiny_entries(matrix: np.ndarray) -> np.ndarray:
    """Replace entries that would be subnormal in float32 by zero, since they slow products down."""
    return np.where(abs(matrix) < 1e-20, 0, matrix)
