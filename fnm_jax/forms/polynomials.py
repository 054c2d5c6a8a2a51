"""Polynomials of low degree in any dimension."""

import functools
import heapq

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from numpy.polynomial import legendre

from fnm_jax import jets
from fnm_jax.runtime.arrays import Array

# Above this dimension, high powers of few variables come before low powers of many.
MAX_TOTAL_DEGREE_DIMENSIONS = 4
# The exponent q of the q-quasi-norm that orders the multi-indices in those dimensions.
HYPERBOLIC_TRUNCATION_EXPONENT = 0.5


class Polynomials(eqx.Module):
    """Products of Legendre polynomials on a box."""

    center: np.ndarray
    half_widths: np.ndarray
    count: int = eqx.field(static=True)
    degree: int = eqx.field(static=True)  # the maximum total degree

    def values(self, points: Array) -> Array:
        """Return the values at `points`, of shape (count, points)."""
        degrees = _list_multi_indices(len(self.center), self.count, self.degree)
        mapped = (points - self.center[:, None]) / self.half_widths[:, None]

        def step_recurrence(pair: tuple, n: Array) -> tuple[tuple, Array]:
            return (pair[1], ((2 * n + 1) * mapped * pair[1] - n * pair[0]) / (n + 1)), pair[1]

        start = jnp.zeros_like(mapped), jnp.ones_like(mapped)
        table = jax.lax.scan(step_recurrence, start, jnp.arange(degrees.max() + 1.0))[1].reshape(
            -1, mapped.shape[1]
        )
        # In many dimensions each product has few factors that are not 1.
        axes = np.argsort(-degrees, axis=1)[:, : max(1, (degrees > 0).sum(axis=1).max())]
        factors = np.take_along_axis(degrees, axes, 1) * len(self.center) + axes
        return functools.reduce(jnp.multiply, (table[rows] for rows in factors.T))

    def jets(self, points: np.ndarray, order: int) -> np.ndarray:
        """Return the jets up to `order` as a NumPy array of shape (jet, count, points)."""
        degrees = _list_multi_indices(len(self.center), self.count, self.degree)
        return evaluate_legendre_jets(degrees, self.center, self.half_widths, points, order)

    def differentiate(self, coefficients: Array, axes: np.ndarray) -> Array:
        """Return the coefficients of the derivative of each row `coefficients[i]` along `axes[i]`."""
        sources, factors = _build_derivative_tables(len(self.center), self.count, self.degree)
        gathered = jax.vmap(lambda row, source: row[source])(coefficients, sources[axes])
        return (gathered * factors[axes]).sum(axis=2) / self.half_widths[axes, None]


def evaluate_legendre_jets(
    degrees: np.ndarray, center: np.ndarray, half_widths: np.ndarray, points: np.ndarray, order: int
) -> np.ndarray:
    """Evaluate the jets of products of Legendre polynomials on a box.

    Args:
        degrees: The multi-index of each product, of shape (products, d).
        center: The center of the box.
        half_widths: The half widths of the box.
        points: An array of shape (d, points).
        order: The highest derivative order.

    Returns:
        An array of shape (jet, products, points).
    """
    d = len(center)
    series = np.eye(degrees.max() + 1)
    mapped = (points - center[:, None]) / half_widths[:, None]

    @functools.cache
    def tabulate_derivative(axis: int, derivative_order: int) -> np.ndarray:
        coefficients = legendre.legder(series, derivative_order, 1 / half_widths[axis])
        return coefficients.T @ legendre.legvander(mapped[axis], len(coefficients) - 1).T

    partials = [axes for j in range(order + 1) for axes in jets.list_partials(d, j)]
    products = np.ones((len(partials), len(degrees), points.shape[1]))
    for product, axes in zip(products, partials, strict=True):
        for axis in range(d):
            varying = slice(None) if axis in axes else degrees[:, axis] > 0
            product[varying] *= tabulate_derivative(axis, axes.count(axis))[degrees[varying, axis]]
    return products


@functools.cache
def _list_multi_indices(dimension: int, count: int, degree: int) -> np.ndarray:
    """Return the first `count` multi-indices of total degree ≤ `degree`. Every prefix is downward closed."""
    power = 1 if dimension <= MAX_TOTAL_DEGREE_DIMENSIONS else HYPERBOLIC_TRUNCATION_EXPONENT
    zero = (0,) * dimension
    multi_indices = list[tuple[int, ...]]()
    frontier = [(0.0, zero)]
    seen = {zero}
    while frontier and len(multi_indices) < count:
        degrees = heapq.heappop(frontier)[1]
        multi_indices.append(degrees)
        for axis in range(dimension if sum(degrees) < degree else 0):
            successor = (*degrees[:axis], degrees[axis] + 1, *degrees[axis + 1 :])
            if successor not in seen:
                seen.add(successor)
                heapq.heappush(frontier, (sum(entry**power for entry in successor), successor))
    return np.array(multi_indices)


def build_polynomials(
    center: np.ndarray, half_widths: np.ndarray, max_count: int, degree: int
) -> Polynomials:
    """Return a basis of at most `max_count` polynomials of total degree ≤ `degree`."""
    return Polynomials(center, half_widths, len(_list_multi_indices(len(center), max_count, degree)), degree)


@functools.cache
def _build_derivative_tables(dimension: int, count: int, degree: int) -> tuple[np.ndarray, np.ndarray]:
    """Return, for each axis and polynomial, the polynomials whose derivatives contain it, and the factors."""
    degrees = _list_multi_indices(dimension, count, degree)
    indices = {tuple(row): i for i, row in enumerate(degrees.tolist())}
    derivative_matrix = legendre.legder(np.eye(degrees.max() + 2))
    sources = np.zeros((dimension, count, len(derivative_matrix)), int)
    factors = np.zeros(sources.shape)
    for source, row in enumerate(degrees.tolist()):
        for axis in np.flatnonzero(row):
            for lower in range(row[axis]):
                target = indices[(*row[:axis], lower, *row[axis + 1 :])]
                sources[axis, target, row[axis]] = source
                factors[axis, target, row[axis]] = derivative_matrix[lower, row[axis]]
    return sources, factors
