"""Least squares with groups of unknowns that share few equations, by block elimination on the host.

Each group is orthonormalized on its own equations, which removes the ill-conditioning of its neurons. The
Gram matrix of all groups is then the identity plus a block for each pair that shares equations. Its condition
number is that of the differential operator, so a sparse Cholesky factorization and iterative refinement
reach the accuracy of a QR factorization.

The blocks have many sizes, and each size would compile its own kernels. So this runs in NumPy.
"""

import heapq
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import scipy.linalg
import scipy.sparse

# The Gram matrix is shifted by this much, so that a null space does not break its factorization.
GRAM_SHIFT = 1e-13
MAX_REFINEMENT_STEPS = 8

type BlockMatrix = list[dict[int, np.ndarray]]


class OrthonormalGroup(NamedTuple):
    """The factorization of one group's rows, with a Tikhonov equation for each unknown.

    Attributes:
        equation_indices: the sorted indices of the equations that the group occurs in.
        basis: of shape (equations + unknowns, unknowns), with orthonormal columns. The rows of the
            Tikhonov equations come last.
        factor: the upper triangular matrix that maps unknowns to coordinates in `basis`.
    """

    equation_indices: np.ndarray
    basis: np.ndarray
    factor: np.ndarray

    @staticmethod
    def from_rows(
        equation_indices: np.ndarray, rows: np.ndarray, regularization: np.ndarray
    ) -> "OrthonormalGroup":
        """Factorize `rows` of shape (unknowns, equations), with one Tikhonov parameter for each."""
        matrix = np.hstack([rows, np.diag(regularization)]).T
        basis, factor = scipy.linalg.qr(matrix, overwrite_a=True, mode="economic", check_finite=False)
        return OrthonormalGroup(equation_indices, basis, factor)


class _Front(NamedTuple):
    index: int
    diagonal: np.ndarray  # the Cholesky factor of the pivot block
    neighbors: list[int]
    panel: np.ndarray  # the factor's blocks below the pivot, transposed and side by side


class BlockCholesky:
    """The Cholesky factorization of a sparse matrix of dense blocks, in minimum degree order."""

    def __init__(self, blocks: BlockMatrix, check_deadline: Callable[[], None]) -> None:
        """Factorize in place. `blocks[i][j]` and `blocks[j][i]` must be transposed views of one array."""
        self._sizes = [len(row[index]) for index, row in enumerate(blocks)]
        self._fronts = list[_Front]()
        count_degree = lambda index: sum(self._sizes[other] for other in blocks[index] if other != index)
        queue = [(count_degree(index), index) for index in range(len(blocks))]
        heapq.heapify(queue)
        while queue:
            degree, index = heapq.heappop(queue)
            if blocks[index] and degree == count_degree(index):
                check_deadline()
                self._fronts.append(self._eliminate(blocks, index))
                for neighbor in self._fronts[-1].neighbors:
                    heapq.heappush(queue, (count_degree(neighbor), neighbor))

    def solve(self, right_sides: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Return the solution, which like `right_sides` has one vector for each block."""
        vectors = list(right_sides)
        for index, diagonal, neighbors, panel in self._fronts:
            vectors[index] = _solve_upper(diagonal, vectors[index], trans="T")
            for neighbor, part in zip(neighbors, self._list_slices(neighbors), strict=True):
                vectors[neighbor] = vectors[neighbor] - vectors[index] @ panel[:, part]
        for index, diagonal, neighbors, panel in reversed(self._fronts):
            known = np.concatenate([np.zeros(0), *(vectors[neighbor] for neighbor in neighbors)])
            vectors[index] = _solve_upper(diagonal, vectors[index] - panel @ known)
        return vectors

    def _eliminate(self, blocks: BlockMatrix, index: int) -> _Front:
        row, blocks[index] = blocks[index], {}
        diagonal = scipy.linalg.cholesky(row.pop(index), check_finite=False)
        neighbors = list(row)
        panel = _solve_upper(diagonal, np.hstack([diagonal[:, :0], *row.values()]), trans="T")
        update, slices = panel.T @ panel, self._list_slices(neighbors)
        for position, first in enumerate(neighbors):
            del blocks[first][index]
            for second, columns in zip(neighbors[position:], slices[position:], strict=True):
                if second in blocks[first]:
                    blocks[first][second] -= update[slices[position], columns]
                else:
                    blocks[first][second] = -update[slices[position], columns]
                    blocks[second][first] = blocks[first][second].T
        return _Front(index, diagonal, neighbors, panel)

    def _list_slices(self, indices: Sequence[int]) -> list[slice]:
        bounds = np.cumsum([0, *(self._sizes[index] for index in indices)]).tolist()
        return list(map(slice, bounds, bounds[1:]))


def solve_least_squares(
    groups: Sequence[OrthonormalGroup], target: np.ndarray, check_deadline: Callable[[], None]
) -> tuple[list[np.ndarray], np.ndarray]:
    """Return the unknowns of each group that fit `target` best, and the residual of the equations."""
    cholesky = BlockCholesky(_build_gram_matrix(groups, len(target)), check_deadline)
    coordinates = [np.zeros(len(group.factor)) for group in groups]
    penalties = [np.zeros(len(group.factor)) for group in groups]
    residual, previous_size = np.array(target, float), np.inf
    for _ in range(MAX_REFINEMENT_STEPS):
        steps = cholesky.solve(
            [
                np.append(residual[group.equation_indices], penalty) @ group.basis
                for group, penalty in zip(groups, penalties, strict=True)
            ]
        )
        size = 0.0
        for group, values, penalty, step in zip(groups, coordinates, penalties, steps, strict=True):
            change, penalty_change = np.split(group.basis @ step, [len(group.equation_indices)])
            residual[group.equation_indices] -= change
            penalty -= penalty_change
            values += step
            size += step @ step
        # Refinement ends once a step is far below the residual, or no longer shrinks.
        if not 1e-6 * (residual @ residual) < size < previous_size / 4:
            break
        previous_size = size
    return [
        _solve_upper(group.factor, values) for group, values in zip(groups, coordinates, strict=True)
    ], residual


def _build_gram_matrix(groups: Sequence[OrthonormalGroup], equation_count: int) -> BlockMatrix:
    blocks = [{index: (1 + GRAM_SHIFT) * np.eye(len(group.factor))} for index, group in enumerate(groups)]
    indices = [group.equation_indices for group in groups]
    bounds = np.cumsum([0, *map(len, indices)])
    incidence = scipy.sparse.csr_array(
        (np.ones(bounds[-1]), np.concatenate(indices), bounds), shape=(len(groups), equation_count)
    )
    pairs = scipy.sparse.triu(incidence @ incidence.T, 1)
    for first, second in zip(pairs.row.tolist(), pairs.col.tolist(), strict=True):
        _, *positions = np.intersect1d(
            indices[first], indices[second], assume_unique=True, return_indices=True
        )
        blocks[first][second] = groups[first].basis[positions[0]].T @ groups[second].basis[positions[1]]
        blocks[second][first] = blocks[first][second].T
    return blocks


def _solve_upper(matrix: np.ndarray, right_side: np.ndarray, trans: str = "N") -> np.ndarray:
    return scipy.linalg.solve_triangular(matrix, right_side, trans=trans, check_finite=False)
