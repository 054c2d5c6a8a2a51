"""Axis-aligned boxes in any dimension, and intervals."""

import functools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from fnm_jax.domains.curves import Curves, build_segments
from fnm_jax.domains.domain import Chart, EdgePoints, Image
from fnm_jax.domains.names import get_face_names
from fnm_jax.domains.shape import Shape
from fnm_jax.domains.traced import TracedDomain
from fnm_jax.inputs import arguments
from fnm_jax.runtime.arrays import Array, is_traced


class Box(Shape):
    """A box is the set of points between two corners. Its faces are named "x0-", "x0+", "x1-" and so on.

    Args:
        lower: The lower corner, shape (d,).
        upper: The upper corner, shape (d,), greater than `lower` on every axis.
        name: The name of the whole boundary, for the `where` of a boundary condition.
    """

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        if is_traced(args, kwargs):
            return cls._build_traced(*args, **kwargs)
        return super().__new__(cls)

    @staticmethod
    def _build_traced(lower: Any, upper: Any, name: str | None = None) -> TracedDomain:
        lower, upper = _validate_corners(lower, upper)
        ones = np.ones(len(lower))
        return TracedDomain(Box(-ones, ones, name), lower, upper, is_isotropic=False)

    def __init__(self, lower: Any, upper: Any, name: str | None = None) -> None:
        lower, upper = _validate_corners(lower, upper)
        if (lower >= upper).any():
            raise ValueError(
                f"The box is empty or inverted: `lower` must be below `upper` on every axis, "
                f"but they are {lower.tolist()} and {upper.tolist()}."
            )
        super().__init__(lower, upper, name)
        self.chart_names = [get_face_names(self.name, *divmod(face, 2)) for face in range(2 * self.dimension)]

    def __repr__(self) -> str:
        return f"Box({self.lower.tolist()}, {self.upper.tolist()})"

    def with_bounds(self, lower: np.ndarray, upper: np.ndarray) -> "Box":
        return Box(lower, upper, self.name)

    def _contains(self, x: Array) -> Array:
        lower, upper = (jnp.broadcast_to(corner, x.shape) for corner in (self.lower, self.upper))
        return jnp.all((lower <= x) & (x <= upper), axis=-1)

    def inside(self, points: np.ndarray) -> np.ndarray:
        return np.maximum(self.lower - points, points - self.upper).max(axis=1) < 0

    def is_near_boundary(self, points: np.ndarray, tolerance: float) -> np.ndarray:
        return abs(np.maximum(self.lower - points, points - self.upper).max(axis=1)) <= tolerance

    @functools.cached_property
    def outline(self) -> Curves:
        (left, bottom), (right, top) = self.lower, self.upper
        corners = np.array([[left, top], [right, bottom], [left, bottom], [right, top]])
        return build_segments(corners, corners[[2, 3, 1, 0]], self.chart_names)

    def _interior_charts(self) -> list[Chart]:
        return [_BoxChart(self.lower, self.upper, np.zeros(self.dimension))]

    def _boundary_charts(self) -> list[Chart]:
        faces: list[Chart] = []
        for normal in np.eye(self.dimension):
            faces.append(_BoxChart(self.lower, np.where(normal, self.lower, self.upper), -normal))
            faces.append(_BoxChart(np.where(normal, self.upper, self.lower), self.upper, normal))
        return faces

    def project_to_edges(
        self, points: np.ndarray, charts: np.ndarray, rng: np.random.Generator
    ) -> EdgePoints | None:
        d = self.dimension
        point_count = len(points)
        if d == 1:
            return None
        # Chart 2 · axis + side is a face. Choose a second face that is normal to a different axis.
        axes = (charts // 2 + rng.integers(1, d, point_count)) % d
        sides = rng.integers(2, size=point_count)
        normals = np.eye(d)[axes] * (2 * sides[:, None] - 1)
        projected = np.where(normals > 0, self.upper, np.where(normals < 0, self.lower, points))
        return EdgePoints(projected, normals, 2 * axes + sides)


class Interval(Box):
    """An interval is the 1D box from `a` to `b`. Its endpoints are named "x0-" and "x0+"."""

    @staticmethod
    def _build_traced(a: Any, b: Any, name: str | None = None) -> TracedDomain:  # ty: ignore[lost-keyword-for-regular-parameter]
        a = arguments.validate_traceable("a", a, arguments.validate_number)
        b = arguments.validate_traceable("b", b, arguments.validate_number)
        return TracedDomain(Interval(-1, 1, name), *_validate_corners([a], [b]), is_isotropic=True)

    def __init__(self, a: float, b: float, name: str | None = None) -> None:
        if arguments.validate_number("a", a) >= arguments.validate_number("b", b):
            raise ValueError(f"The interval is empty or inverted: `a` = {a} must be below `b` = {b}.")
        super().__init__([a], [b], name)

    def __repr__(self) -> str:
        return f"Interval({self.lower[0]}, {self.upper[0]})"


def _validate_corners(lower: Any, upper: Any) -> tuple[Any, Any]:
    lower = arguments.validate_traceable("lower", lower, arguments.validate_vector)
    upper = arguments.validate_traceable("upper", upper, arguments.validate_vector)
    if lower.shape != upper.shape:
        raise ValueError(f"`lower` has {lower.size} coordinates, but `upper` has {upper.size}.")
    return lower, upper


class _BoxChart(Chart):
    """This affine chart covers a box if `normal` is zero, and otherwise the face with that normal."""

    def __init__(self, lower: np.ndarray, upper: np.ndarray, normal: np.ndarray) -> None:
        self.lower = lower
        self.normal = normal
        self.lengths = (upper - lower)[normal == 0]
        self.measure = math.prod(self.lengths.tolist(), start=1.0)

    def smooth(self, reference: np.ndarray) -> Image:
        points = np.tile(self.lower, (len(reference), 1))
        points[:, self.normal == 0] += reference * self.lengths
        normals = np.broadcast_to(self.normal, points.shape)
        return Image(points, np.full(len(points), self.measure), normals, np.zeros(len(points)))
