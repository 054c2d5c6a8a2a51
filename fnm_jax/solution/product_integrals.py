"""Integrals of a sum of products, by one-dimensional quadrature.

This serves the densities c₀(x) + c₁(x) u + c₂(x) u² + c₃(x) |∇u|² whose coefficients compress. Sampling is
unreliable for them in high dimension, where rare points carry the integral.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from fnm_jax.inputs import data
from fnm_jax.linalg.trains import algebra
from fnm_jax.linalg.trains.cross import Approximation, CompressionError, CrossApproximator, CrossTarget
from fnm_jax.linalg.trains.functions import FunctionTrain, merge_meshes
from fnm_jax.linalg.trains.networks import extract_function
from fnm_jax.linalg.trains.sampling import draw_mixture
from fnm_jax.networks.network import Network
from fnm_jax.problems.smoothness import has_branches
from fnm_jax.runtime import threads
from fnm_jax.runtime.compiled import get_machine_epsilon
from fnm_jax.solution.integrals import wrap_density

APPROXIMATOR = CrossApproximator(max_rank=32, is_strict=True)
# The coefficients are compressed to this fraction of the integral's tolerance.
COEFFICIENT_MARGIN = 1e-2
# The form of the density is tested on this many uniform points, with u at these multiples of its norm.
PROBE_COUNT = 256
PROBE_SCALES = (1.0, 30.0)
# A difference of this many roundings of the density's terms counts as zero.
NOISE_ROUNDINGS = 64


def integrate_products(density: Callable[..., Any], network: Network, rtol: float) -> float | None:
    """Return ∫ density to `rtol`, or None unless `network` has products and `density` has the form above."""
    function = extract_function(network)
    if function is None:
        return None
    corners = np.array([mesh.breakpoints[[0, -1]] for mesh in function.meshes]).T
    dimension, rng = corners.shape[1], np.random.default_rng(0)
    evaluate_row, order = wrap_density("density", density, dimension)
    if order > 1 or has_branches(evaluate_row, dimension + 1 + order * dimension):
        return None
    with threads.limit_blas_threads():
        value_scale = function.compute_norm() or 1.0
        scales = np.array([value_scale, *value_scale / np.diff(corners, axis=0)[0]])[: 1 + order * dimension]
        expansion = _QuadraticExpansion(evaluate_row, scales)
        sample = draw_mixture([corners], [function], PROBE_COUNT, rng)
        try:
            if not expansion.is_exact(sample.points, rng):
                return None
            approximations = [
                APPROXIMATOR.approximate(
                    CrossTarget(functools.partial(expansion.compute_coefficient, index), [corners]),
                    COEFFICIENT_MARGIN * rtol,
                    rng,
                    lambda: None,
                )
                for index in range(3 + order)
            ]
        except (CompressionError, ValueError):  # the density may be undefined at values that u does not take
            return None
        values = function.evaluate(sample.points)
        if not _is_accurate(approximations, sample.points, sample.weights, values, rtol):
            return None
        terms = (_integrate_term(item.train, function, index) for index, item in enumerate(approximations))
        return float(sum(terms) * np.prod(np.diff(corners, axis=0)))


class _QuadraticExpansion:
    """Recovers the coefficients of a density from its values at jets whose entries have these `scales`."""

    def __init__(self, evaluate_row: Callable[[Any], Any], scales: np.ndarray) -> None:
        self._evaluate_row = evaluate_row
        self._scales = scales

    def _evaluate(self, points: np.ndarray, jets: np.ndarray) -> np.ndarray:
        rows = np.hstack([points, np.broadcast_to(jets, (len(points), len(self._scales)))])
        return data.sample("density", self._evaluate_row, rows)

    def compute_coefficient(self, index: int, points: np.ndarray) -> np.ndarray:
        """Return c₀, c₁, c₂ or c₃ at `points`. What is only rounding error becomes zero."""
        entry = int(index == 3)
        step = self._scales[entry]
        center = self._evaluate(points, 0 * self._scales)
        if not index:
            return center
        forward, backward = (
            self._evaluate(points, sign * step * np.eye(len(self._scales))[entry]) for sign in (1, -1)
        )
        difference = forward - backward if index == 1 else forward + backward - 2 * center
        noise = 4 * get_machine_epsilon() * (abs(forward) + abs(backward) + abs(center))
        return np.where(abs(difference) > noise, difference, 0) / (2 * step ** min(index, 2))

    def is_exact(self, points: np.ndarray, rng: np.random.Generator) -> bool:
        """Return whether the expansion reproduces the density at random jets."""
        term_count = 3 + (len(self._scales) > 1)
        coefficients = np.array([self.compute_coefficient(index, points) for index in range(term_count)])
        for multiple in PROBE_SCALES:
            jets = multiple * self._scales * rng.normal(size=(len(points), len(self._scales)))
            monomials = np.array(
                [jets[:, 0] ** 0, jets[:, 0], jets[:, 0] ** 2, (jets[:, 1:] ** 2).sum(axis=1)]
            )
            terms = coefficients * monomials[:term_count]
            amplification = (1 + ((jets / self._scales) ** 2).sum(axis=1)) * abs(coefficients[0])
            noise = (
                NOISE_ROUNDINGS * get_machine_epsilon() * (abs(terms).sum(axis=0) + amplification) * multiple
            )
            if (abs(self._evaluate(points, jets) - terms.sum(axis=0)) > noise).any():
                return False
        return True


def _is_accurate(
    approximations: list[Approximation],
    points: np.ndarray,
    weights: np.ndarray,
    values: np.ndarray,
    rtol: float,
) -> bool:
    """Return whether each coefficient's error is below `rtol`, weighted by its power of u's `values`."""
    for index, approximation in enumerate(approximations):
        weighted = weights * abs(values) ** min(index, 2)
        magnitude = weighted @ abs(approximation.train.evaluate(points))
        if weighted @ abs(approximation.compute_errors(points)) > rtol / 2 * magnitude:
            return False
    return True


def _integrate_term(coefficient: FunctionTrain, function: FunctionTrain, index: int) -> float:
    """Return the mean of `coefficient` times 1, u, u² or |∇u|², by `index`."""
    if not index:
        return coefficient.compute_mean()
    if index == 1:
        return algebra.compute_inner_product(coefficient.project(function.meshes).cores, function.cores)
    # The partial integrals of u², and of the squared derivatives along the axes so far.
    squares, gradients = np.ones((1, 1, 1)), np.zeros((1, 1, 1))
    for axis, mesh in enumerate(function.meshes):
        nodes, weights = merge_meshes([mesh, coefficient.meshes[axis]]).build_quadrature(3)
        weighted = coefficient.evaluate_core(axis, nodes) * weights[None, :, None]
        modes = mesh.evaluate_modes(nodes)
        values, slopes = (table @ function.cores[axis] for table in (modes, modes @ mesh.derivative_matrix))
        extend = lambda partial, table, weighted=weighted: np.einsum(
            "aij,aqb,iqk,jql->bkl",
            partial,
            weighted,
            table,
            table,
            optimize=["einsum_path", (0, 1), (0, 2), (0, 1)],
        )
        if index == 3:
            gradients = extend(gradients, values) + extend(squares, slopes)
        squares = extend(squares, values)
    return (squares if index == 2 else gradients).item()
