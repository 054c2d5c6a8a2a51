"""Integrals of exp(−tD) times a train, and a compression that keeps their values at points.

In high dimension, a part of a function can decide its values in the interior of the box and still be below
rounding error in the L² norm. Each exponential has rank 1 and loses no such part. Nor does the compression,
which is a generalized Nyström approximation whose test functionals include values at points.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fnm_jax.linalg.trains import algebra
from fnm_jax.linalg.trains.algebra import Train
from fnm_jax.linalg.trains.functions import get_gauss_rule

# In high dimension the value at a point decays abruptly. So the panels in time are half as long, on a
# logarithmic scale, down to this fraction of the slowest decay time or of the duration.
FINE_PANEL_FRACTION = 0.01
# Singular values below this fraction of the largest are rounding error.
MIN_SINGULAR_RATIO = 1e-14


class ExponentialSum(NamedTuple):
    """The tensor Σⱼ weights[j] · exp(−times[j] · D) · train, where D is the Kronecker sum of `diagonals`."""

    train: Train
    diagonals: Sequence[np.ndarray]
    times: np.ndarray
    weights: np.ndarray

    @staticmethod
    def from_integral(
        train: Train, diagonals: Sequence[np.ndarray], duration: float, rtol: float
    ) -> "ExponentialSum":
        """Return the integral from 0 to `duration`, by Gauss quadrature on geometric panels."""
        min_rate, max_rate = (sum(diagonal[end] for diagonal in diagonals) for end in (0, -1))
        edges = [duration]
        while edges[-1] * max_rate > 1:
            is_fine = edges[-1] * max(min_rate, 1 / duration) > FINE_PANEL_FRACTION
            edges.append(edges[-1] / (2 if is_fine else 4))
        starts = np.append(edges[1:], 0)[:, None]
        lengths = np.array(edges)[:, None] - starts
        nodes, weights = get_gauss_rule(2 + int(np.ceil(-np.log10(rtol))))
        return ExponentialSum(
            train, diagonals, (starts + lengths * (nodes + 1) / 2).ravel(), (lengths * weights).ravel()
        )

    def compute_damping(self, axis: int) -> np.ndarray:
        """Return the factor of each mode of `axis` in each term, of shape (terms, modes)."""
        return np.exp(-np.outer(self.times, self.diagonals[axis]))

    def list_terms(self) -> list[Train]:
        dampings = [self.compute_damping(axis)[..., None] for axis in range(len(self.train))]
        return [
            algebra.scale_train([c * d[index] for c, d in zip(self.train, dampings, strict=True)], weight)
            for index, weight in enumerate(self.weights)
        ]

    def evaluate(self, rows: Sequence[np.ndarray]) -> np.ndarray:
        """Return the values at points whose modes have the values `rows[axis]`, of shape (points, modes)."""
        products = np.ones((len(self.times), len(rows[0]), 1))
        for axis, row in enumerate(rows):
            if products.shape[2] < row.shape[1]:  # the intermediate array is smaller with the modes first
                damped_rows = self.compute_damping(axis)[:, None] * row[None]
                matrices = np.tensordot(damped_rows, self.train[axis], (2, 1))
                products = (products[:, :, None] @ matrices)[:, :, 0]
            else:
                products = _contract_rows(self.multiply_core(axis, products), row)
        return self.weights @ products[..., 0]

    def multiply_core(self, axis: int, products: np.ndarray) -> np.ndarray:
        """Map shape (terms, functionals, left rank) to (terms, functionals, modes, right rank)."""
        expanded = np.tensordot(products, self.train[axis], 1)
        expanded *= self.compute_damping(axis)[:, None, :, None]
        return expanded

    def reverse(self) -> "ExponentialSum":
        return self._replace(train=algebra.reverse_train(self.train), diagonals=self.diagonals[::-1])


def compress_sums(
    sums: Sequence[ExponentialSum], guide: Train, rows: Sequence[np.ndarray], rtol: float, max_rank: int
) -> Train:
    """Approximate the total of `sums` to about `rtol`, both in the Euclidean norm and at points.

    Args:
        sums: the tensors to add.
        guide: approximates the total in the Euclidean norm.
        rows: for each axis, the values of its modes at the points, of shape (points, modes).
        rtol, max_rank: limit the error and the ranks.

    Returns:
        A balanced train. Orthogonalizing it would lose the values at the points.
    """
    left_frames = algebra.reverse_train(algebra.orthogonalize(algebra.reverse_train(guide)))
    right_frames = algebra.reverse_train(algebra.orthogonalize(guide))
    lefts = [_sketch_prefixes(item, left_frames, rows) for item in sums]
    rights = [_sketch_prefixes(item.reverse(), right_frames, rows[::-1])[::-1] for item in sums]
    cores, point_count = [], len(rows[0])
    left_map = end_map = np.eye(1, 1 + point_count)
    for axis in range(len(guide)):
        parts = [
            (item, left, right[axis] * item.weights[:, None, None])
            for item, left, right in zip(sums, lefts, rights, strict=True)
        ]
        next_map, right_map = end_map, end_map
        if axis + 1 < len(guide):
            sketch = sum(np.tensordot(left[axis + 1], right, ((0, 2), (0, 2))) for _, left, right in parts)
            next_map, right_map = _split_inverse(
                np.asarray(sketch), point_count, rtol / len(guide) ** 0.5, max_rank
            )
        terms = (
            np.tensordot(item.multiply_core(axis, left_map @ left[axis]), right_map @ right, ((0, 3), (0, 2)))
            for item, left, right in parts
        )
        cores.append(sum(terms))
        left_map = next_map
    return cores


def _contract_rows(expanded: np.ndarray, row: np.ndarray) -> np.ndarray:
    return (row[:, None] @ expanded)[:, :, 0]


def _sketch_prefixes(item: ExponentialSum, frames: Train, rows: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Test the first 0 to d − 1 cores of each term with `frames`, and then with the points.

    Each result has the shape (terms, frame rank + points, rank).
    """
    sketches = [np.ones((len(item.times), 1 + len(rows[0]), 1))]
    for axis, frame in enumerate(frames[:-1]):
        on_frames, at_points = np.split(item.multiply_core(axis, sketches[-1]), [len(frame)], axis=1)
        projected = np.tensordot(on_frames, frame, ((1, 2), (0, 1))).swapaxes(1, 2)
        sketches.append(np.concatenate([projected, _contract_rows(at_points, rows[axis])], axis=1))
    return sketches


def _split_inverse(
    sketch: np.ndarray, point_count: int, rtol: float, max_rank: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return L and R such that RᵀL is a truncated inverse of `sketch`. Frames and points weigh alike."""
    (norm, upper), (lower, point_norm) = (
        [max(np.linalg.norm(block), np.finfo(float).tiny ** 0.5) for block in np.hsplit(half, [-point_count])]
        for half in np.vsplit(sketch, [-point_count])
    )
    row_scales, column_scales = np.ones(len(sketch)), np.ones(sketch.shape[1])
    row_scales[-point_count:] = np.sqrt(norm / point_norm * (upper / lower))
    column_scales[-point_count:] = np.sqrt(norm / point_norm * (lower / upper))
    left, values, right = np.linalg.svd(row_scales[:, None] * sketch * column_scales, full_matrices=False)
    rank = np.count_nonzero(values > max(rtol * norm, MIN_SINGULAR_RATIO * values[0]))
    rank = int(np.clip(rank, 1, max_rank))
    roots = np.sqrt(np.where(values > 0, values, 1))[:rank, None]
    return left.T[:rank] * row_scales / roots, right[:rank] * column_scales / roots
