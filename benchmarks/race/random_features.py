"""Fit fixed random features to the strong form by least squares, with NumPy and LAPACK."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack, solve_triangular

from benchmarks.race.collocation import (
    CollocationBlock,
    OperatorTerm,
    collocate_equation,
    require_strong_form,
)
from benchmarks.race.equation import ScaledEquation
from benchmarks.race.problems import RaceCase
from benchmarks.race.records import Stopwatch

INTERIOR_POINTS_PER_FEATURE = 2
BOUNDARY_POINTS_PER_FEATURE = 1
VALIDATION_POINT_COUNT = 256
# The rows of a boundary condition are weighted by this factor for each order below that of the equation.
WEIGHT_PER_ORDER = 10.0
# The Tikhonov parameter, relative to the largest entry of the triangular factor.
RELATIVE_REGULARIZATION = 1e-16
MAX_NEWTON_STEPS = 12
TILE_ENTRY_COUNT = 2**15  # The number of matrix entries that are computed at once.


class Hyperparameters(NamedTuple):
    """The hyperparameters of one fit. The scale of the inner weights is √2 to the `scale_exponent`."""

    activation: str
    scale_exponent: int
    width: int

    @property
    def scale(self) -> float:
        """Return the root mean square norm of the inner weights."""
        return 2 ** (self.scale_exponent / 2)

    def __str__(self) -> str:
        return f"{self.activation}, scale {self.scale:.3g}"


class FitResult(NamedTuple):
    """The error and the cost of one fit."""

    error: float
    seconds: float
    validation_residual: float
    validation_seconds: float


class RandomFeatures:
    """This class evaluates the features σ(w·y + b) for uniformly random w.

    The hyperplane w·y + b = 0 of each tanh feature meets the bounding box. The first feature is constant.
    """

    def __init__(self, hyperparameters: Hyperparameters, half_widths: np.ndarray, seed: int) -> None:
        rng = np.random.default_rng(seed)
        shape = (hyperparameters.width, len(half_widths))
        self.activation = hyperparameters.activation
        self.weights = rng.uniform(-1, 1, shape) * hyperparameters.scale * np.sqrt(3 / len(half_widths))
        self.biases = (
            rng.uniform(0, 2 * np.pi, hyperparameters.width)
            if self.activation == "sin"
            else (self.weights * rng.uniform(-half_widths, half_widths, shape)).sum(axis=1)
        )
        self.weights[0] = 0
        self.biases[0] = 1

    def apply_operator(self, block: CollocationBlock) -> np.ndarray:
        """Apply the linear operator of `block` to each feature. The result has shape (features, points)."""
        matrix = np.zeros((len(self.weights), len(block.points)))
        tile_size = max(32, TILE_ENTRY_COUNT // len(self.weights))
        for start in range(0, len(block.points), tile_size):
            columns = slice(start, start + tile_size)
            tile = block.select(columns)
            get_derivative = self._build_activation_derivatives(
                self.weights @ tile.points.T + self.biases[:, None]
            )
            matrix[:, columns] = sum(
                get_derivative(term.order) * self._compute_symbol(term) for term in tile.terms
            )
        return matrix

    def evaluate(self, points: np.ndarray) -> np.ndarray:
        """Return the values of the features, of shape (features, points)."""
        return self.apply_operator(
            CollocationBlock(points, [OperatorTerm(np.ones(len(points)))], np.zeros(len(points)))
        )

    def _build_activation_derivatives(self, z: np.ndarray) -> Callable[[int], np.ndarray]:
        """Return a function from k ≤ 4 to the kth derivative of σ at `z`. `z` may be overwritten."""
        if self.activation == "sin":
            get_sinusoid = functools.cache(lambda odd: np.cos(z) if odd else np.sin(z))
            return lambda k: -get_sinusoid(k % 2) if k % 4 > 1 else get_sinusoid(k % 2)
        t = np.tanh(z, out=z)
        get_tanh_derivative = functools.cache(lambda: 1 - t * t)
        factors = {1: lambda: 1, 2: lambda: -2 * t, 3: lambda: 4 - 6 * get_tanh_derivative()}
        factors[4] = lambda: t * (24 * get_tanh_derivative() - 8)
        return lambda k: get_tanh_derivative() * factors[k]() if k else t

    def _compute_symbol(self, term: OperatorTerm) -> np.ndarray:
        """Return the factor that multiplies the derivative of σ in `term`, for each feature and point."""
        symbol = term.weight[None]
        if term.laplacian_count:
            symbol = symbol * self._squared_weight_norms**term.laplacian_count
        for direction in term.directions:
            symbol = symbol * (self.weights @ direction.T)
        if term.matrix is not None:
            symbol = symbol * (self._weight_outer_products @ term.matrix.reshape(len(term.matrix), -1).T)
        return symbol

    @functools.cached_property
    def _squared_weight_norms(self) -> np.ndarray:
        return (self.weights**2).sum(axis=1, keepdims=True)

    @functools.cached_property
    def _weight_outer_products(self) -> np.ndarray:
        return (self.weights[:, :, None] * self.weights[:, None]).reshape(len(self.weights), -1)


class CollocationSystem:
    """This class holds the weighted collocation system.

    `augmented` has shape (features + 1, points): the transposed matrix, with the right-hand side as its last
    row.
    """

    def __init__(self, features: RandomFeatures, blocks: list[CollocationBlock]) -> None:
        self.augmented = np.empty((len(features.weights) + 1, sum(len(block.points) for block in blocks)))
        interior_block = blocks[0]
        start = 0
        for block in blocks:
            weight = WEIGHT_PER_ORDER ** (interior_block.order - block.order) / np.sqrt(len(block.points))
            columns = slice(start, start + len(block.points))
            start = columns.stop
            np.multiply(features.apply_operator(block), weight, out=self.augmented[:-1, columns])
            self.augmented[-1, columns] = weight * block.target
        self.sinh_weight = interior_block.sinh_coefficient / np.sqrt(len(interior_block.points))
        self.interior_values = features.evaluate(interior_block.points) if self.sinh_weight else None

    def linearize(self, coefficients: np.ndarray) -> np.ndarray:
        """Return the augmented matrix with the sinh term, if any, linearized at `coefficients`."""
        if self.interior_values is None:
            return self.augmented
        u = coefficients @ self.interior_values
        augmented = self.augmented.copy()
        augmented[:-1, : len(u)] += self.sinh_weight * np.cosh(u) * self.interior_values
        augmented[-1, : len(u)] += self.sinh_weight * (u * np.cosh(u) - np.sinh(u))
        return augmented

    def compute_residual_norm(self, coefficients: np.ndarray) -> float:
        residual_norm = np.linalg.norm(np.append(coefficients, -1) @ self.linearize(coefficients))
        return float(residual_norm) if np.isfinite(residual_norm) else np.inf

    def solve(self, rtol: float) -> np.ndarray:
        """Return the coefficients, by Gauss–Newton to `rtol`. A linear system is overwritten."""
        coefficients = np.zeros(len(self.augmented) - 1)
        for _ in range(MAX_NEWTON_STEPS):
            previous_coefficients = coefficients
            coefficients = _solve_least_squares(self.linearize(coefficients))
            # The next step would be about the square of this one.
            if (
                self.interior_values is None
                or not np.mean(((coefficients - previous_coefficients) @ self.interior_values) ** 2) > rtol
            ):
                break
        return coefficients


def _solve_least_squares(augmented: np.ndarray) -> np.ndarray:
    """Solve by Householder QR, with Tikhonov regularization at the level of the rounding error."""
    size = len(augmented)
    block_size = min(len(augmented), 64)
    r_factor = np.triu(lapack.dgeqrt(block_size, augmented.T, overwrite_a=True)[0][:size])
    regularization = np.diag(
        np.append(np.full(size - 1, RELATIVE_REGULARIZATION * np.abs(r_factor[:, :-1]).max()), 0)
    )
    r_factor, *_ = lapack.dtpqrt(
        size, block_size, r_factor, regularization, overwrite_a=True, overwrite_b=True
    )
    return solve_triangular(r_factor[:-1, :-1], r_factor[:-1, -1], check_finite=False)


class FeatureFitter:
    """This class fits the features for given hyperparameters, and caches the results in `fits`."""

    def __init__(self, case: RaceCase, seed: int) -> None:
        self.case = case
        self.equation = ScaledEquation(case)
        self.seed = seed
        require_strong_form(self.equation)
        self.fits: dict[Hyperparameters, FitResult] = {}
        self._validation_blocks = collocate_equation(
            self.equation, VALIDATION_POINT_COUNT, VALIDATION_POINT_COUNT // 2, seed + 1
        )
        self._get_blocks = functools.cache(self._collocate)

    def __call__(self, hyperparameters: Hyperparameters) -> FitResult:
        if hyperparameters not in self.fits:
            with np.errstate(all="ignore"):  # A fit that overflows gets an infinite error.
                self.fits[hyperparameters] = self._fit_features(hyperparameters)
        return self.fits[hyperparameters]

    def _collocate(self, width: int) -> list[CollocationBlock]:
        return collocate_equation(
            self.equation, INTERIOR_POINTS_PER_FEATURE * width, BOUNDARY_POINTS_PER_FEATURE * width, self.seed
        )

    def _fit_features(self, hyperparameters: Hyperparameters) -> FitResult:
        blocks = self._get_blocks(hyperparameters.width)
        stopwatch = Stopwatch()
        features = RandomFeatures(
            hyperparameters, self.equation.domain.half_widths / self.equation.length_scale, self.seed
        )
        coefficients = CollocationSystem(features, blocks).solve(self.case.rtol)
        seconds = stopwatch.seconds
        residual = CollocationSystem(features, self._validation_blocks).compute_residual_norm(coefficients)
        validation_seconds = stopwatch.seconds - seconds
        error = self.case.compute_error(coefficients @ features.evaluate(self.equation.points))
        return FitResult(error, seconds, residual, validation_seconds)
