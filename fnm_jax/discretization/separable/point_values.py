"""The control of values at interior points, which in high dimension have almost no weight in the norm."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from fnm_jax.context.rounding_error import compute_rounding_floor
from fnm_jax.discretization.separable.assembly import ROUNDING_RTOL, ProductSpace
from fnm_jax.linalg.trains.algebra import Train
from fnm_jax.linalg.trains.exponentials import ExponentialSum, compress_sums
from fnm_jax.linalg.trains.functions import FunctionTrain

POINT_FAILURE = (
    "That error is scaled up: the tolerance is met in the L2 norm, but not by the values near the center of "
    "the box, which have almost no weight in that norm. If only integrals are needed, pass `throw=False`."
)


@dataclasses.dataclass(frozen=True)
class PointControl:
    """A sampled maximum norm, on points at all distances from the center and from the ground state's peak.

    Attributes:
        rtol_ratio: the estimated error there, relative to the largest |u − mean u|, may be this multiple of
            the relative tolerance.
        validation_count, sketch_count: the numbers of points that measure it, and that a compression fits.
        max_extent: a validation point goes at most this fraction of the way to a face, since the solution
            may be singular on edges.
        decay_margin: the inverse is integrated until the slowest mode is below rtol · exp(−this − d/2).
        max_quadrature_rtol: the relative error of that integral where it only measures a residual.
    """

    rtol_ratio: float = 5.0
    validation_count: int = 12
    sketch_count: int = 96
    max_extent: float = 0.9
    decay_margin: float = 4.0
    max_quadrature_rtol: float = 0.1

    def draw_validation_points(self, space: ProductSpace) -> np.ndarray:
        """Return points of shape (points, d) that no compression has fitted, apart from the two anchors."""
        return _draw_points(space, self.validation_count, self.max_extent, np.random.default_rng(1))

    def compute_excess(self, errors: np.ndarray, values: np.ndarray, u: FunctionTrain, atol: float) -> float:
        """Return the ratio of `errors` to their limit, where `u` has `values` and the L² tolerance `atol`."""
        centered_norm = u.subtract_mean().compute_norm()
        amplification = max(1.0, abs(values - u.compute_mean()).max() / (centered_norm or math.inf))
        floor = compute_rounding_floor(abs(values).max()) * len(u.cores)
        return float(abs(errors).max() / (self.rtol_ratio * (amplification * atol + floor) or 1.0))

    def measure_excess(
        self, space: ProductSpace, function: FunctionTrain, residual: Train, atol: float
    ) -> float:
        """Return `compute_excess` for the distance of `function` from the solution in `space`."""
        if space.form.is_kronecker_sum and not space.form.has_null_space:
            # The load has a lower rank than the residual.
            solution = self._invert(space, space.system.loads[0], atol / (function.compute_norm() or 1.0))
            return self.compare_with_sums(space, function, [solution], atol)
        points, correction = self.draw_validation_points(space), self._invert(space, residual, math.inf)
        errors = correction.evaluate(space.evaluate_eigenfunctions(points))
        return self.compute_excess(errors, function.evaluate(points), function, atol)

    def compare_with_sums(
        self, space: ProductSpace, function: FunctionTrain, sums: Sequence[ExponentialSum], atol: float
    ) -> float:
        """Return `compute_excess` for the distance from the function whose unknown is the total of `sums`."""
        points = self.draw_validation_points(space)
        rows, values = space.evaluate_eigenfunctions(points), function.evaluate(points)
        lifting = space.build_function(space.build_zero()).evaluate(points)
        errors = lifting + sum(item.evaluate(rows) for item in sums) - values
        return self.compute_excess(errors, values, function, atol)

    def solve(self, space: ProductSpace, guide: Train, rtol: float, max_rank: int) -> FunctionTrain:
        """Solve a Kronecker sum to about `rtol`, given the solution `guide` of the sweeps."""
        return self.compress(space, [self._invert(space, space.system.loads[0], rtol)], guide, rtol, max_rank)

    def compress(
        self, space: ProductSpace, sums: Sequence[ExponentialSum], guide: Train, rtol: float, max_rank: int
    ) -> FunctionTrain:
        """Return the function whose unknown is the total of `sums`. `guide` approximates that in the norm."""
        points = _draw_points(space, self.sketch_count, 1.0, np.random.default_rng(0))
        unknown = compress_sums(sums, guide, space.evaluate_eigenfunctions(points), rtol, max_rank)
        return space.build_function(unknown)._replace(is_balanced=True)

    def _invert(self, space: ProductSpace, load: Train, rtol: float) -> ExponentialSum:
        """Return the preconditioner's inverse times `load`."""
        diagonals, min_eigenvalue = space.system.preconditioner
        rtol = float(np.clip(rtol, ROUNDING_RTOL, self.max_quadrature_rtol))
        duration = (self.decay_margin + len(diagonals) / 2 - math.log(rtol)) / min_eigenvalue
        return ExponentialSum.from_integral(load, diagonals, duration, rtol)


def _draw_points(space: ProductSpace, count: int, max_extent: float, rng: np.random.Generator) -> np.ndarray:
    """Return the two anchors, and points between them and random points of the box or its corners."""
    lower, upper = np.array([mesh.breakpoints[[0, -1]] for mesh in space.meshes]).T
    center, peak = (lower + upper) / 2, []
    for axis, middle in zip(space.axes, center, strict=True):
        magnitudes = abs(axis.values[:, 0])
        plateau = axis.points[magnitudes > 0.999 * magnitudes.max()]
        peak.append(np.clip(middle, plateau.min(), plateau.max()))
    anchors = np.array([center, center + max_extent * (peak - center)])[np.arange(count) % 2]
    fractions = rng.random(anchors.shape)
    fractions[::3] = fractions[::3].round()
    extents = np.append(0, np.linspace(0, max_extent, count - 1))[:, None]
    return anchors + extents * (lower + fractions * (upper - lower) - anchors)
