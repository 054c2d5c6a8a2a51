"""The base class of the built-in domains that support union, intersection and difference."""

import abc
import functools
from typing import Any

import numpy as np

from fnm_jax.domains.curves import Curves, as_points
from fnm_jax.domains.domain import (
    FLOAT64_EPSILON,
    MAX_DIMENSIONS,
    BoundaryCorners,
    Chart,
    Domain,
    validate_boundary_name,
)
from fnm_jax.domains.loops import find_successors, is_continued_by_successor
from fnm_jax.domains.names import Names

# Each operator, applied to the Boolean membership arrays of its operands.
OPERATIONS = {"-": np.greater, "|": np.logical_or, "&": np.logical_and}


def compute_tolerance(points: np.ndarray) -> float:
    """Return the distance within which two points coincide, for a shape that spans `points`."""
    return float(1e-12 * np.ptp(points, axis=0).max() + 16 * FLOAT64_EPSILON * abs(points).max())


class Shape(Domain):
    """A shape is a domain with cached charts, named boundary parts and a boundary proximity test."""

    chart_names: list[Names]  # the names of each boundary chart

    def __init__(self, lower: np.ndarray, upper: np.ndarray, name: Any = None, tolerance: float = 0) -> None:
        self.lower = lower
        self.upper = upper
        self.name = validate_boundary_name(name)
        if self.dimension > MAX_DIMENSIONS:
            raise ValueError(
                f"The `domain` has {self.dimension:,} dimensions; the limit is {MAX_DIMENSIONS:,}."
            )
        self.validate_resolution(FLOAT64_EPSILON)
        self.tolerance = max(tolerance, compute_tolerance(np.array([lower, upper])))

    @abc.abstractmethod
    def is_near_boundary(self, points: np.ndarray, tolerance: float, /) -> np.ndarray:
        """Return whether exterior `points`, shape (n, d), are within about `tolerance` of the boundary."""

    @abc.abstractmethod
    def _interior_charts(self) -> list[Chart]:
        """Build the interior charts. This is called at most once."""

    @abc.abstractmethod
    def _boundary_charts(self) -> list[Chart]:
        """Build the boundary charts, in the order of `chart_names`. This is called at most once."""

    @functools.cached_property
    def _cached_interior_charts(self) -> list[Chart]:
        return self._interior_charts()

    @functools.cached_property
    def _cached_boundary_charts(self) -> list[Chart]:
        return self._boundary_charts()

    def interior_charts(self) -> list[Chart]:
        return self._cached_interior_charts

    def boundary_charts(self) -> list[Chart]:
        return self._cached_boundary_charts

    @functools.cached_property
    def outline(self) -> Curves:
        """The boundary curves of a 2D shape."""
        raise TypeError(f"{self} has no `outline`, because it is not a 2D shape.")

    def contains_with_tolerance(self, points: np.ndarray, tolerance: float) -> np.ndarray:
        is_covered = self.inside(points)
        is_covered[~is_covered] = self.is_near_boundary(points[~is_covered], tolerance)
        return is_covered

    def find_corners(self) -> BoundaryCorners:
        if self.dimension != 2:
            return super().find_corners()
        successors = find_successors(self.outline)
        ends_at_corner = ~is_continued_by_successor(self.outline, successors, self.tolerance)
        incoming = self.outline[ends_at_corner]
        outgoing = self.outline[successors[ends_at_corner]]
        tangents = np.stack(
            [incoming.compute_tangents(incoming.ends), outgoing.compute_tangents(outgoing.starts)], axis=1
        )
        chart_indices = {names: index for index, names in enumerate(self.chart_names)}
        charts = np.array([chart_indices[names] for names in (*incoming.names, *outgoing.names)], int)
        return BoundaryCorners(as_points(incoming.ends), as_points(-1j * tangents), charts.reshape(2, -1).T)

    def parts(self) -> dict[str, list[int]]:
        parts: dict[str, list[int]] = {}
        for index, names in enumerate(self.chart_names):
            for name in sorted(names):
                parts.setdefault(name, []).append(index)
        return parts
