"""Sums, norms and truncation of tensor trains.

A train is a list with one core per axis, of shape (left rank, modes, right rank). The outer ranks are 1.
An entry of its tensor is the product of one matrix from each core. The cores of an operator have shape
(left rank, rows, columns, right rank).
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np

Train = list[np.ndarray]


def get_max_rank(train: Train) -> int:
    return max(len(core) for core in train)


def reverse_train(train: Train) -> Train:
    """Return the train or operator with its axes in reverse order."""
    return [np.ascontiguousarray(core.swapaxes(0, -1)) for core in reversed(train)]


def scale_train(train: Train, factor: float) -> Train:
    return [factor * train[0], *train[1:]]


def transform_modes(matrices: Sequence[np.ndarray], train: Train) -> Train:
    """Apply the Kronecker product of `matrices`."""
    return [matrix @ core for matrix, core in zip(matrices, train, strict=True)]


def join_cores(cores: Sequence[np.ndarray]) -> np.ndarray:
    """Return the core that is block diagonal in the rank indices."""
    offsets = np.cumsum([(0, 0), *(core.shape[::2] for core in cores)], axis=0)
    block_diagonal = np.zeros((offsets[-1, 0], cores[0].shape[1], offsets[-1, 1]))
    for core, start, stop in zip(cores, offsets[:-1], offsets[1:], strict=True):
        block_diagonal[start[0] : stop[0], :, start[1] : stop[1]] = core
    return block_diagonal


def add_trains(*trains: Train) -> Train:
    """Return the exact sum, whose ranks are the sums of the ranks."""
    total = list(map(join_cores, zip(*trains, strict=True)))
    total[0] = total[0].sum(axis=0, keepdims=True)
    total[-1] = total[-1].sum(axis=2, keepdims=True)
    return total


def subtract_trains(first: Train, second: Train) -> Train:
    return add_trains(first, scale_train(second, -1))


def multiply_cores(operator_core: np.ndarray, core: np.ndarray) -> np.ndarray:
    """Return the core of an operator times a train. The operator's rank index varies slowest."""
    product = np.tensordot(operator_core, core, (2, 1)).transpose(0, 3, 1, 2, 4)
    return product.reshape(len(operator_core) * len(core), operator_core.shape[1], -1)


def apply_operator(operator: Train, train: Train) -> Train:
    return list(map(multiply_cores, operator, train))


def multiply_left(matrix: np.ndarray, core: np.ndarray) -> np.ndarray:
    """Contract the columns of `matrix` with the left rank index of `core`."""
    return (matrix @ core.reshape(len(core), -1)).reshape(len(matrix), *core.shape[1:])


def multiply_right(core: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Contract the right rank index of `core` with the rows of `matrix`."""
    return (core.reshape(-1, core.shape[-1]) @ matrix).reshape(*core.shape[:-1], matrix.shape[1])


def orthogonalize(train: Train) -> Train:
    """Return an equal train in which every core but the first has orthonormal rows."""
    train = list(train)
    for axis in range(len(train) - 1, 0, -1):
        core = train[axis]
        basis, triangle = np.linalg.qr(core.reshape(len(core), -1).T)
        train[axis] = basis.T.reshape(-1, *core.shape[1:])
        train[axis - 1] = multiply_right(train[axis - 1], triangle.T)
    return train


def compute_norm(train: Train) -> float:
    """Return the Euclidean norm by QR factorizations, so that a small difference keeps its digits."""
    return float(np.linalg.norm(orthogonalize(train)[0]))


def compute_inner_product(first: Train, second: Train) -> float:
    gram = np.ones((1, 1))
    for first_core, second_core in zip(first, second, strict=True):
        gram = np.tensordot(first_core, multiply_left(gram, second_core), ((0, 1), (0, 1)))
    return gram.item()


def split_core(core: np.ndarray, threshold: float, max_rank: float) -> tuple[np.ndarray, np.ndarray]:
    """Factorize `core` by an SVD whose omitted part has a norm of at most `threshold`.

    Returns:
        A core with at most `max_rank` orthonormal columns, and the matrix that multiplies it from the right.
    """
    left, singular_values, right = np.linalg.svd(core.reshape(-1, core.shape[2]), full_matrices=False)
    tail_norms = np.sqrt(np.cumsum(singular_values[::-1] ** 2))
    rank = int(np.clip(np.count_nonzero(tail_norms > threshold), 1, max_rank))
    return left[:, :rank].reshape(*core.shape[:2], rank), singular_values[:rank, None] * right[:rank]


def truncate(train: Train, *, atol: float = 0.0, rtol: float = 0.0, max_rank: float = math.inf) -> Train:
    """Lower the ranks, with an error of at most `atol` + `rtol` · norm unless `max_rank` binds."""
    return _truncate(train, atol, rtol, max_rank)[0]


def _truncate(train: Train, atol: float, rtol: float, max_rank: float) -> tuple[Train, float]:
    train, errors = orthogonalize(train), []
    threshold = (atol + rtol * float(np.linalg.norm(train[0]))) / math.sqrt(len(train))
    for axis in range(len(train) - 1):
        core = train[axis]
        train[axis], remainder = split_core(core, threshold, max_rank)
        if len(remainder) < min(core.shape[2], core[..., 0].size):
            errors.append(np.linalg.norm(core - multiply_right(train[axis], remainder)))
        train[axis + 1] = multiply_left(remainder, train[axis + 1])
    return train, math.hypot(*errors)


def sum_trains(trains: Sequence[Train], rtol: float, max_rank: int) -> tuple[Train, float]:
    """Add `trains` pairwise, and truncate each partial sum as `truncate` does.

    Returns:
        The sum, and an estimate of its error, in which the truncations count as independent.
    """
    if len(trains) == 1:
        return trains[0], 0.0
    middle = len(trains) // 2
    first, first_error = sum_trains(trains[:middle], rtol, max_rank)
    second, second_error = sum_trains(trains[middle:], rtol, max_rank)
    total, error = _truncate(add_trains(first, second), 0.0, rtol, max_rank)
    return total, math.hypot(first_error, second_error, error)


def iterate_centers(train: Train) -> Iterator[np.ndarray]:
    """Yield each axis's core in the mixed canonical form, in which all other cores are orthonormal.

    The squares of that core, summed over its rank indices, are the marginal of the squared tensor.
    """
    triangle = np.eye(len(train[0]))
    for core in orthogonalize(train):
        center = multiply_left(triangle, core)
        yield center
        triangle = np.linalg.qr(center.reshape(-1, center.shape[2]), mode="r")
