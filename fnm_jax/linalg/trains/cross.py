"""Cross approximation: a tensor train of a function from its values along adaptively chosen lines."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import scipy.linalg

from fnm_jax.linalg.trains import algebra
from fnm_jax.linalg.trains.fibers import FiberInterpolator
from fnm_jax.linalg.trains.functions import AxisMesh, FunctionTrain
from fnm_jax.linalg.trains.sampling import draw_mixture
from fnm_jax.runtime.compiled import get_machine_epsilon

# Maps points of shape (points, d) to values of shape (points,).
PointFunction = Callable[[np.ndarray], np.ndarray]
# Beyond this magnitude or its reciprocal, the squares in norms overflow or underflow.
MAX_MAGNITUDE = 1e120
# A strict approximation fails if its error exceeds this multiple of the tolerance.
STRICT_MARGIN = 10.0


class CompressionError(Exception):
    """A function has no usable tensor train. The message is the predicate of a sentence about it."""


class CrossTarget(NamedTuple):
    """A function to approximate.

    Attributes:
        boxes: corners of shape (2, d): those of the domain, then those of a box around each small feature.
        project: maps points of the domain to those at which the error matters, such as points of its faces.
        noise_level: a function that stays below this magnitude is replaced by zero, and counts as error.
    """

    function: PointFunction
    boxes: Sequence[np.ndarray]
    project: Callable[[np.ndarray], np.ndarray] = np.asarray
    noise_level: float = 0.0


class Approximation(NamedTuple):
    """A train, with the root mean square of its error on points that its construction has not used."""

    target: CrossTarget
    train: FunctionTrain
    error: float

    def compute_errors(self, points: np.ndarray) -> np.ndarray:
        points = self.target.project(points)
        return self.target.function(points) - self.train.evaluate(points)


@dataclasses.dataclass(frozen=True)
class CrossApproximator:
    """Alternating sweeps that interpolate at pivots, and offer the points of the largest error as new ones.

    Attributes:
        max_rank: the limit on the ranks.
        max_evaluations: no sweep starts after this many values of the function.
        max_sweeps: the limit on the sweeps.
        min_new_pivots: a sweep can raise each rank by this number, or by half.
        uniform_count: the number of uniform validation points. Others follow the function's square.
        inner_count: the number of validation points at all distances from the center. In high dimension they
            have no weight in the norm, but the data there decides the solution near the center.
        inner_rtol_ratio: the largest relative error at those counts as this many times less than the norm's.
        is_strict: whether an unresolved axis or a missed tolerance raises `CompressionError`.
        interpolator: resolves each axis.
    """

    max_rank: int = 48
    max_evaluations: int = 2**23
    max_sweeps: int = 14
    min_new_pivots: int = 4
    uniform_count: int = 1792
    inner_count: int = 64
    inner_rtol_ratio: float = 50.0
    is_strict: bool = False
    interpolator: FiberInterpolator = FiberInterpolator()

    def approximate(
        self, target: CrossTarget, rtol: float, rng: np.random.Generator, check_deadline: Callable[[], None]
    ) -> Approximation:
        """Return a train whose error is at most `rtol` times its norm, or else the best within the limits.

        Raises:
            CompressionError: the function's magnitude is extreme, or `is_strict` applies.
        """
        lower, upper = target.boxes[0]
        # Peaks at the center and at corners are common, and random points do not find them.
        seeds = np.array([box.mean(axis=0) for box in target.boxes])
        probes = np.vstack([draw_mixture(target.boxes, (), self.uniform_count, rng).points, seeds])
        corners = np.where(rng.random((self.uniform_count // 16, len(lower))) < 0.5, lower, upper)
        corners[:2] = lower, upper
        probes = np.vstack([probes, corners + 1e-3 * (seeds[0] - corners)])
        values = target.function(np.vstack([probes, target.project(probes)]))
        if not np.ptp(values):
            return Approximation(target, FunctionTrain.from_constant(lower, upper, values[0]), 0.0)
        if abs(values).max() <= target.noise_level:
            return Approximation(target, FunctionTrain.from_constant(lower, upper, 0), abs(values).max())
        if not 1 / MAX_MAGNITUDE < abs(values).max() < MAX_MAGNITUDE:
            raise CompressionError(
                f"has a magnitude that is not between {1 / MAX_MAGNITUDE:g} and {MAX_MAGNITUDE:g}"
            )
        extreme_indices = [values[: len(probes)].argmin(), values[: len(probes)].argmax()]
        candidates = np.vstack([probes[extreme_indices], probes[: self.min_new_pivots]])
        inner_points, measure_inner_errors = self._build_inner_validation(target, probes)
        sweeper = _Sweeper(self, target, check_deadline)
        min_rtol = 8 * get_machine_epsilon()
        rtol = max(rtol, min_rtol * len(lower))
        sweep_rtol, previous_rank, best = rtol / (4 * math.sqrt(len(lower))), 0, None
        for sweep_index in range(self.max_sweeps):
            swept = sweeper.sweep(np.vstack([seeds, candidates]), max(sweep_rtol, min_rtol))
            rank, norm = algebra.get_max_rank(swept.cores), swept.compute_norm()
            train = _trim(swept, sweep_rtol * norm, min_rtol * norm)
            inner_errors = measure_inner_errors(train)
            if inner_errors.max() > rtol and measure_inner_errors(swept).max() < inner_errors.max() / 2:
                train, inner_errors = swept._replace(is_balanced=True), measure_inner_errors(swept)
            validation = draw_mixture(target.boxes, [train], self.uniform_count, rng)
            errors = Approximation(target, train, 0.0).compute_errors(validation.points)
            error = max(validation.compute_norm(errors), float(inner_errors.max()) * norm)
            # The first sweep has not searched for large values yet, so a later one replaces it.
            if best is None or sweep_index == 1 or error < best.error:
                best = Approximation(target, train, error)
            is_stationary = rank <= previous_rank and sweep_index > 1
            is_limited = rank >= self.max_rank or sweeper.evaluation_count > self.max_evaluations
            if sweep_index and (error <= rtol * norm or is_limited or not sweeper.is_resolved):
                break
            if is_stationary and sweep_rtol <= min_rtol:
                break
            sweep_rtol /= 30 if is_stationary else 1
            previous_rank = rank
            count = max(self.min_new_pivots, rank // 2)
            worst = np.argsort(-abs(errors) * np.sqrt(validation.weights))[: count - 1]
            candidates = validation.points[[*worst, 0]]
            if inner_errors.max() > rtol:
                candidates = np.vstack([candidates, inner_points[inner_errors.argmax()]])
        assert best is not None
        if self.is_strict and not best.error <= STRICT_MARGIN * rtol * best.train.compute_norm():
            raise CompressionError(f"needs a rank above {self.max_rank}")
        return best

    def _build_inner_validation(
        self, target: CrossTarget, probes: np.ndarray
    ) -> tuple[np.ndarray, Callable[[FunctionTrain], np.ndarray]]:
        """Move uniform `probes` toward the center. Return them, and the map to a train's relative errors."""
        center, extents = target.boxes[0].mean(axis=0), np.linspace(0, 1, self.inner_count + 1)[1:]
        points = target.project(center + extents[:, None] * (probes[: self.inner_count] - center))
        # The data within some distance acts on the value at the center for that distance squared.
        values, weights = target.function(points), extents**2

        def measure_errors(train: FunctionTrain) -> np.ndarray:
            scale = max(abs(weights * values).max(), train.compute_norm(), np.finfo(float).tiny)
            return weights * abs(values - train.evaluate(points)) / (self.inner_rtol_ratio * scale)

        return points, measure_errors


class _Sweeper:
    """Holds the meshes and pivots between sweeps, whose direction alternates.

    A pivot is a point of which only the coordinates on one side of an axis are used.
    """

    def __init__(
        self, options: CrossApproximator, target: CrossTarget, check_deadline: Callable[[], None]
    ) -> None:
        self._options = options
        self._function = target.function
        self._check_deadline = check_deadline
        corners = np.array(target.boxes)
        dimension = corners.shape[2]
        self._meshes = [self._build_initial_mesh(corners[:, :, axis]) for axis in range(dimension)]
        self._axes = list(range(dimension))
        # For each axis, the pivots on the axes that the next sweep visits after it.
        self._pivots = [np.zeros((0, dimension))] * dimension
        self.evaluation_count = 0
        self.is_resolved = True

    def _build_initial_mesh(self, intervals: np.ndarray) -> AxisMesh:
        """Give each feature that is narrow along this axis a cell of its own."""
        (lower, upper), widths = intervals[0], intervals[:, 1] - intervals[:, 0]
        breakpoints = [lower, upper]
        for interval, width in zip(intervals[1:], widths[1:], strict=True):
            for end in interval if width < widths[0] / 4 else ():
                if abs(np.array(breakpoints) - end).min() > width / 4:
                    breakpoints.append(end)
        degrees = np.full(len(breakpoints) - 1, self._options.interpolator.min_degree)
        return AxisMesh(np.sort(breakpoints), degrees)

    def sweep(self, candidates: np.ndarray, rtol: float) -> FunctionTrain:
        """Visit every axis. `candidates`, of shape (points, d), are added to the pivots ahead."""
        is_visited = np.zeros(len(self._axes), bool)
        behind, cores = candidates[:1], []
        for axis in self._axes:
            self._check_deadline()
            is_last = axis == self._axes[-1]
            ahead = candidates[:1] if is_last else np.vstack([self._pivots[axis], candidates])
            self._pivots[axis] = behind
            bases = np.where(is_visited, behind[:, None], ahead[None]).reshape(-1, len(is_visited))
            function = functools.partial(self._evaluate_lines, bases, axis)
            fibers = self._options.interpolator.resolve(function, self._meshes[axis], rtol)
            if self._options.is_strict and not fibers.is_resolved:
                raise CompressionError(f"is not piecewise smooth along axis {axis}")
            self.is_resolved &= fibers.is_resolved
            self._meshes[axis] = fibers.mesh
            core = fibers.values.reshape(-1, len(behind), len(ahead)).swapaxes(0, 1)
            if not is_last:
                core, pivot_rows = self._interpolate(core, fibers.weights, rtol)
                behind = behind[pivot_rows // len(fibers.nodes)]
                behind[:, axis] = fibers.nodes[pivot_rows % len(fibers.nodes)]
            cores.append(fibers.transform @ core)
            is_visited[axis] = True
        is_reversed = self._axes[0] > 0
        self._axes.reverse()
        return FunctionTrain(list(self._meshes), algebra.reverse_train(cores) if is_reversed else cores)

    def _evaluate_lines(
        self, bases: np.ndarray, axis: int, coordinates: np.ndarray, selection: slice
    ) -> np.ndarray:
        points = np.tile(bases[selection], (len(coordinates), 1, 1))
        points[:, :, axis] = coordinates[:, None]
        self.evaluation_count += points[..., 0].size
        return self._function(points.reshape(-1, bases.shape[1])).reshape(len(coordinates), -1)

    def _interpolate(
        self, values: np.ndarray, weights: np.ndarray, rtol: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the cardinal basis of the dominant column space of `values`, and its pivot rows."""
        scales = np.sqrt(weights)[None, :, None]
        weighted = values * scales
        basis, _ = algebra.split_core(
            weighted, rtol * float(np.linalg.norm(weighted)), self._options.max_rank
        )
        rank = basis.shape[2]
        pivot_rows = scipy.linalg.qr(basis.reshape(-1, rank).T, mode="r", pivoting=True)[1][:rank]
        basis = basis / scales
        return algebra.multiply_right(basis, np.linalg.inv(basis.reshape(-1, rank)[pivot_rows])), pivot_rows


def _trim(train: FunctionTrain, rank_atol: float, mode_atol: float) -> FunctionTrain:
    """Lower the ranks, and drop the highest modes of each cell while their norm is below `mode_atol`."""
    cores = algebra.truncate(train.cores, atol=rank_atol)
    meshes, trimmed_cores = [], []
    for mesh, core, center in zip(train.meshes, cores, algebra.iterate_centers(cores), strict=True):
        is_needed = np.linalg.norm(center, axis=(0, 2)) > mode_atol
        degrees = np.zeros_like(mesh.degrees)
        np.maximum.at(degrees, mesh.mode_cells, mesh.mode_degrees * is_needed)
        meshes.append(AxisMesh(mesh.breakpoints, degrees))
        trimmed_cores.append(core[:, mesh.mode_degrees <= degrees[mesh.mode_cells]])
    return FunctionTrain(meshes, trimmed_cores)
