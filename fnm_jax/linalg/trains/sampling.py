"""Importance sampling on a box. In high dimension, uniform points miss what carries the L² norm."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fnm_jax.linalg.trains import algebra
from fnm_jax.linalg.trains.functions import FunctionTrain

# The density of a train is constant on each of this many bins per cell and axis.
BINS_PER_CELL = 16
# About this fraction of a train's points has a coordinate that is drawn uniformly over the bins.
UNIFORM_FRACTION = 0.1
# The number of points that are drawn for each train.
GUIDED_COUNT = 256


class WeightedPoints(NamedTuple):
    """Points of shape (points, d), with weights whose sum against a function estimates its mean."""

    points: np.ndarray
    weights: np.ndarray

    def compute_norm(self, values: np.ndarray) -> float:
        """Estimate the root mean square of the function that has `values` at `points`."""
        return float(np.linalg.norm(np.sqrt(self.weights) * values))


def draw_mixture(
    boxes: Sequence[np.ndarray], guides: Sequence[FunctionTrain], uniform_count: int, rng: np.random.Generator
) -> WeightedPoints:
    """Draw from uniform densities on `boxes`, and from densities close to the squares of `guides`.

    Args:
        boxes: lower and upper corners, each of shape (2, d). The first box is the domain.
        guides: functions on the domain.
        uniform_count: the number of points for the first box.
        rng: the generator.

    Returns:
        The points of the boxes, and then those of the guides, in order.
    """
    lengths = boxes[0][1] - boxes[0][0]
    counts = [uniform_count] + [max(32, GUIDED_COUNT // len(boxes))] * (len(boxes) - 1)
    parts = [rng.uniform(*box, (size, len(lengths))) for box, size in zip(boxes, counts, strict=True)]
    guides = [guide._replace(cores=algebra.orthogonalize(guide.cores)) for guide in guides]
    for guide in guides:
        parts.append(np.empty((GUIDED_COUNT, len(lengths))))
        _scan_conditionals(guide, parts[-1], rng)
    points = np.vstack(parts)
    with np.errstate(over="ignore"):
        density = sum(GUIDED_COUNT * _scan_conditionals(guide, points, None) for guide in guides)
        for (lower, upper), size in zip(boxes, counts, strict=True):
            is_inside = ((lower <= points) & (points <= upper)).all(axis=1)
            density = density + np.where(is_inside, size * np.prod(lengths / (upper - lower)), 0)
    return WeightedPoints(points, np.reciprocal(density))


def _scan_conditionals(
    guide: FunctionTrain, points: np.ndarray, rng: np.random.Generator | None
) -> np.ndarray:
    """Return the density of an orthogonalized `guide` at `points`. With `rng`, first draw them in place."""
    rows = np.arange(len(points))
    products, density = np.ones((len(points), 1)), np.ones(len(points))
    uniform_fraction = UNIFORM_FRACTION / points.shape[1]
    tiny = np.finfo(float).tiny
    for axis, mesh in enumerate(guide.meshes):
        cell_count = len(mesh.degrees)
        positions = np.linspace(0, cell_count, cell_count * BINS_PER_CELL + 1)
        edges = np.interp(positions, np.arange(cell_count + 1), mesh.breakpoints)
        fractions = np.diff(edges) / mesh.length
        candidates = algebra.multiply_left(products, guide.evaluate_core(axis, (edges[1:] + edges[:-1]) / 2))
        masses = np.einsum("pbr,pbr->pb", candidates, candidates) * fractions + tiny
        probabilities = (1 - uniform_fraction) * masses / masses.sum(axis=1, keepdims=True)
        probabilities += uniform_fraction / len(fractions)
        if rng is not None:
            bins = (probabilities.cumsum(axis=1)[:, :-1] < rng.random((len(points), 1))).sum(axis=1)
            points[:, axis] = rng.uniform(edges[bins], edges[bins + 1])
        bins = np.searchsorted(edges[1:-1], points[:, axis], side="right")
        density *= probabilities[rows, bins] / np.maximum(fractions[bins], tiny)
        products = candidates[rows, bins]
        products /= abs(products).max(axis=1, keepdims=True) + tiny
    return density
