"""This module adapts Sobol points to a peaked integrand by VEGAS, with a separable density."""

from collections.abc import Callable

import numpy as np

from fnm_jax.domains.domain import Chart
from fnm_jax.quadrature.monte_carlo import draw_sobol_points
from fnm_jax.quadrature.rule import Nodes

# The density is constant on each of this many equal bins per axis.
BIN_COUNT = 256
# Each adaptation step smooths its histogram by a Gaussian kernel with this standard deviation, in bins.
SMOOTHING_WIDTHS = (32, 24, 16, 12, 8, 6, 4, 3, 2, 2)
# The uniform density keeps this weight along each axis, so that no region goes unsampled.
UNIFORM_FRACTION = 0.01
# A discontinuous density slows the convergence of Sobol points, so it must reduce the variance this much.
MIN_VARIANCE_REDUCTION = 10


class ImportanceSampler:
    """The sampler draws weighted Sobol nodes on one unmasked chart, whose nodes carry `chart_index`."""

    def __init__(self, chart_index: int, chart: Chart) -> None:
        self._chart_index = chart_index
        self._chart = chart
        # The probability of each bin has shape (axes, bins). None is the uniform density.
        self._probabilities: np.ndarray | None = None

    def draw_nodes(self, point_count: int, rng: np.random.Generator) -> Nodes:
        """Return nodes whose weighted sum is an unbiased estimate of the integral over the chart."""
        return self._draw(point_count, rng)[0]

    def adapt(
        self, evaluate_integrand: Callable[[Nodes], np.ndarray], point_count: int, rng: np.random.Generator
    ) -> None:
        """Fit the density to the marginals of |integrand|, with `point_count` points in each step."""
        bins = np.arange(BIN_COUNT)
        variances = []
        for width in SMOOTHING_WIDTHS:
            nodes, bin_indices = self._draw(point_count, rng)
            terms = abs(evaluate_integrand(nodes) * nodes.weights)
            if not terms.any():
                break
            terms /= terms.mean()
            variances.append(terms.var())
            # An integrand that is this flat gains nothing.
            if self._probabilities is None and variances[0] < 1:
                return
            kernel = np.exp(-(((bins[:, None] - bins) / width) ** 2) / 2)
            histograms = np.array([np.bincount(indices, terms, BIN_COUNT) for indices in bin_indices])
            smoothed = histograms @ (kernel / kernel.sum(axis=0))
            smoothed /= smoothed.sum(axis=1, keepdims=True)
            self._probabilities = (1 - UNIFORM_FRACTION) * smoothed + UNIFORM_FRACTION / BIN_COUNT
        if variances and MIN_VARIANCE_REDUCTION * variances[-1] > variances[0]:
            self._probabilities = None

    def _draw(self, point_count: int, rng: np.random.Generator) -> tuple[Nodes, np.ndarray]:
        """Return the nodes, and their bin indices of shape (axes, points)."""
        coordinates = np.ascontiguousarray(
            draw_sobol_points(point_count, self._chart.uniform_dimension, rng).T
        )
        weights = np.full(point_count, 1 / point_count)
        bin_indices = (coordinates * BIN_COUNT).astype(np.int16)
        for axis, probabilities in enumerate(() if self._probabilities is None else self._probabilities):
            edges = np.concatenate([[0], np.cumsum(probabilities)])
            indices = np.searchsorted(edges[1:-1], coordinates[axis], side="right")
            coordinates[axis] = (
                indices + (coordinates[axis] - edges[indices]) / probabilities[indices]
            ) / BIN_COUNT
            weights /= BIN_COUNT * probabilities[indices]
            bin_indices[axis] = indices
        image = self._chart.map_uniform(coordinates.T)
        labels = np.full(point_count, self._chart_index)
        return Nodes(
            image.points, weights * image.jacobian, image.normals, labels, image.curvatures
        ), bin_indices
