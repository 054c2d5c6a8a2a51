"""Monte Carlo and quasi-Monte Carlo rules."""

import abc
import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from fnm_jax.domains.domain import Chart, Domain, Image
from fnm_jax.inputs import arguments
from fnm_jax.inputs.data import sample
from fnm_jax.quadrature.rule import MAX_POINTS, Nodes, Rule, allocate_points, build_chart_nodes

SOBOL_BITS = 30
# A scrambled point set is cached only if points times dimension is at most this.
MAX_CACHED_ENTRIES = 2**17
# Above this dimension, `Sobol` shifts a cached point set instead of scrambling a new one.
MAX_SCRAMBLING_DIMENSION = 16
# The primitive polynomials and initial direction numbers of axes 2 and 3, from Joe and Kuo (2008). With them
# a solve in 1D or 2D need not import scipy.stats, which takes a third of its cold time. More axes need the
# scrambling to integrate as well.
SOBOL_GENERATORS = (3, (1,)), (7, (1, 3))


class _SamplingRule(Rule):
    """This is the base class of rules that map equally weighted points of the unit cube onto charts."""

    def __init__(self, points: int, boundary_points: int | None = None) -> None:
        self.points = arguments.validate_integer("points", points, maximum=MAX_POINTS)
        self.boundary_points = (
            self.points
            if boundary_points is None
            else arguments.validate_integer("boundary_points", boundary_points, maximum=MAX_POINTS)
        )

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.points}, boundary_points={self.boundary_points})"

    def estimate_point_count(self, dimension: int) -> int:
        return self.points

    @abc.abstractmethod
    def _sample_unit_cube(self, point_count: int, dimension: int, rng: np.random.Generator) -> np.ndarray:
        """Return points of the unit cube, shape (point_count, dimension)."""

    def interior(self, domain: Domain, rng: np.random.Generator) -> Nodes:
        return self._sample_charts(domain.interior_charts(), self.points, rng)

    def boundary(self, domain: Domain, rng: np.random.Generator) -> Nodes:
        return self._sample_charts(domain.boundary_charts(), self.boundary_points, rng)

    def _sample_charts(self, charts: list[Chart], total_point_count: int, rng: np.random.Generator) -> Nodes:
        counts = allocate_points(total_point_count, charts).astype(int)
        counts[len(charts) - (total_point_count - counts.sum()) :] += 1
        return build_chart_nodes(
            [self.sample_chart(chart, max(1, int(n)), rng) for chart, n in zip(charts, counts, strict=True)]
        )

    def sample_chart(self, chart: Chart, point_count: int, rng: np.random.Generator) -> tuple[Image, float]:
        """Return the image of `point_count` points on `chart`, and their common reference weight."""
        reference_points = (
            self._sample_unit_cube(point_count, chart.uniform_dimension, rng)
            if chart.uniform_dimension
            else np.zeros((1, 0))
        )
        return chart.map_uniform(reference_points), 1 / len(reference_points)


class Sobol(_SamplingRule):
    """This rule uses scrambled Sobol points. Counts that are powers of two converge fastest.

    Args:
        points: The number of interior points.
        boundary_points: The number of boundary points. The default is `points`.
    """

    def _sample_unit_cube(self, point_count: int, dimension: int, rng: np.random.Generator) -> np.ndarray:
        # A box has 2d faces, so scrambling a new sequence for each would cost O(d²).
        if dimension > MAX_SCRAMBLING_DIMENSION:
            return draw_shifted_sobol_points(point_count, dimension, rng)
        return draw_sobol_points(point_count, dimension, rng)


def draw_sobol_points(point_count: int, dimension: int, rng: np.random.Generator) -> np.ndarray:
    """Return newly scrambled Sobol points in the unit cube, shape (point_count, dimension)."""
    from scipy.stats import qmc  # slow to import, and not always needed

    return qmc.Sobol(dimension, bits=SOBOL_BITS, rng=rng).random_base2((point_count - 1).bit_length())[
        :point_count
    ]


def compute_unscrambled_digits(exponent: int, dimension: int) -> np.ndarray:
    """Return the first 2^`exponent` Sobol points times 2^SOBOL_BITS, in the order of their indices."""
    numerators = [[1] * exponent]
    for polynomial, initial_numerators in SOBOL_GENERATORS[: dimension - 1]:
        row, degree = list(initial_numerators), len(initial_numerators)
        while len(row) < exponent:
            terms = (row[-lag] << lag for lag in range(1, degree + 1) if polynomial >> (degree - lag) & 1)
            row.append(functools.reduce(operator.xor, terms, row[-degree]))
        numerators.append(row[:exponent])
    digits = np.zeros((1, dimension), np.int64)
    for bit, column in enumerate(np.array(numerators[:dimension], np.int64).T):
        digits = np.vstack([digits, digits ^ (column << (SOBOL_BITS - 1 - bit))])
    return digits


def draw_shifted_sobol_points(point_count: int, dimension: int, rng: np.random.Generator) -> np.ndarray:
    """Apply a random digital shift to cached Sobol points, about ten times faster than scrambling."""
    if point_count * dimension > MAX_CACHED_ENTRIES:
        return draw_sobol_points(point_count, dimension, rng)
    digits = _compute_sobol_digits((point_count - 1).bit_length(), dimension)[:point_count]
    return ((digits ^ rng.integers(2**SOBOL_BITS, size=dimension)) + 0.5) / 2**SOBOL_BITS


@functools.lru_cache(32)
def _compute_sobol_digits(exponent: int, dimension: int) -> np.ndarray:
    """Return 2**exponent Sobol points, as integers of SOBOL_BITS bits."""
    if dimension <= len(SOBOL_GENERATORS) + 1:
        return compute_unscrambled_digits(exponent, dimension)
    return (draw_sobol_points(2**exponent, dimension, np.random.default_rng(0)) * 2**SOBOL_BITS).astype(
        np.int64
    )


class MonteCarlo(_SamplingRule):
    """This rule uses independent random points, optionally with importance sampling in the interior.

    Args:
        points: The number of interior points.
        boundary_points: The number of boundary points. The default is `points`.
        sampler: A function `sampler(key, count)` that draws points of shape (count, d). Points outside the
            domain contribute zero.
        density: The probability density `density(x)` of `sampler`. Give both or neither.
    """

    def __init__(
        self,
        points: int,
        boundary_points: int | None = None,
        *,
        sampler: Callable[[jax.Array, int], Any] | None = None,
        density: Callable[[jax.Array], Any] | None = None,
    ) -> None:
        super().__init__(points, boundary_points)
        if (sampler is None) != (density is None):
            raise ValueError("Importance sampling needs both `sampler` and `density`.")
        self.sampler = None if sampler is None else arguments.validate_function("sampler", sampler)
        self.density = None if density is None else arguments.validate_function("density", density)

    def _sample_unit_cube(self, point_count: int, dimension: int, rng: np.random.Generator) -> np.ndarray:
        return rng.random((point_count, dimension))

    def interior(self, domain: Domain, rng: np.random.Generator) -> Nodes:
        if self.sampler is None:
            return super().interior(domain, rng)
        samples = np.asarray(self.sampler(jax.random.key(rng.integers(2**31)), self.points), float)
        samples = samples[:, None] if samples.ndim == 1 and domain.dimension == 1 else samples
        if samples.shape != (self.points, domain.dimension):
            raise ValueError(
                f"`sampler` must return shape {(self.points, domain.dimension)}, not {samples.shape}."
            )
        if not np.isfinite(samples).all():
            raise ValueError("`sampler` returned points that are not finite.")
        points = samples[np.asarray(domain.contains(samples))]
        if not len(points):
            raise ValueError("`sampler` drew no point inside the domain.")
        density = sample("density", self.density, points)
        if (density <= 0).any():
            raise ValueError("`density` must be positive at every point that `sampler` draws.")
        image = Image(points, 1 / (self.points * density), np.zeros_like(points), np.zeros(len(points)))
        return build_chart_nodes([(image, 1)])
