"""The cylindrical decomposition of an arrangement of boxes and balls in 3D."""

import itertools
from typing import NamedTuple

import numpy as np

from fnm_jax.domains.proximity import find_cluster_indices, find_runs, find_unique, merge_close_points
from fnm_jax.domains.solids.projected_curves import build_projected_curves

# A bound on the error in the abscissa of an intersection of projected curves, in tolerances.
INTERSECTION_ERROR_IN_TOLERANCES = 100


class CellTable(NamedTuple):
    """This table describes cells. Each field has shape (2, cells), for the lower and the upper bound."""

    x_bounds: np.ndarray
    gaps: np.ndarray  # the distances from `x_bounds` to the nearest branch points
    branches: np.ndarray  # the indices of the branches of projected curves that bound y
    surfaces: np.ndarray  # the indices of the surfaces that bound z


class CylindricalDecomposition:
    """This decomposition partitions the (x, y) plane into strips over which no surfaces end or cross.

    Planes x = constant at `breakpoints` divide space into slabs. The projected curves divide each slab into
    strips. Surface s is z = levels[s] + signs[s] · √(r² − ρ²), where r is the radius of its ball and ρ the
    distance in (x, y) from the center. A plane has sign 0. `heights[strip, s]` is z at the midpoint of the
    strip, or NaN where the surface is absent.

    Args:
        boxes: The lower and upper corners, shape (boxes, 2, 3).
        balls: The centers and radii, shape (balls, 4). The first center is the origin of (x, y, z).
        axes: The axes of the domain that serve as x, y and z.
        tolerance: The distance within which points coincide.
    """

    def __init__(self, boxes: np.ndarray, balls: np.ndarray, axes: np.ndarray, tolerance: float) -> None:
        self.axes = axes
        self.origin = balls[0, :3]
        self.tolerance = tolerance
        boxes = (boxes - self.origin)[..., axes]
        balls = np.column_stack([(balls[:, :3] - self.origin)[:, axes], balls[:, 3]])
        balls = balls[np.unique(merge_close_points(balls, tolerance))]
        self.curves, silhouettes = build_projected_curves(boxes, balls, tolerance)
        self._intersections = self.curves.find_intersections(tolerance)

        planes = find_unique(boxes[..., 2], tolerance)
        plane_zeros = np.zeros(len(planes), int)
        self.levels = np.concatenate([planes, np.repeat(balls[:, 2], 2)])
        self.signs = np.concatenate([plane_zeros, np.tile([-1, 1], len(balls))])
        self.balls = np.concatenate([balls[plane_zeros], np.repeat(balls, 2, axis=0)])
        self.silhouettes = np.concatenate([plane_zeros, np.repeat(silhouettes, 2)])

        self.breakpoints = self._find_breakpoints(INTERSECTION_ERROR_IN_TOLERANCES * tolerance)
        self._cut_strips()
        squared_offsets = self.balls[:, 3] ** 2 - ((self.midpoints[:, None] - self.balls[:, :2]) ** 2).sum(
            axis=2
        )
        is_present = (squared_offsets > 0) & (self.signs != 0)
        for box in boxes:
            is_under_box = ((box[0, :2] < self.midpoints) & (self.midpoints < box[1, :2])).all(axis=1)
            is_present[np.ix_(is_under_box, find_cluster_indices(box[:, 2], planes))] = True
        self.heights = np.where(is_present, self.levels + self.signs * np.sqrt(abs(squared_offsets)), np.nan)

    def _find_breakpoints(self, intersection_tolerance: float) -> np.ndarray:
        """Return the sorted abscissae at which projected curves end or intersect."""
        endpoints = find_unique(np.array([self.curves.left, self.curves.right]), self.tolerance)
        intersections = find_unique(
            np.concatenate([[], *self._intersections.values()]), intersection_tolerance
        )
        return np.sort(
            np.concatenate(
                [
                    endpoints,
                    intersections[
                        abs(intersections[:, None] - endpoints).min(axis=1) > intersection_tolerance
                    ],
                ]
            )
        )

    def _cut_strips(self) -> None:
        """Set the slab index, the two bounding branches and the midpoint of each strip."""
        x = (self.breakpoints[:-1, None] + self.breakpoints[1:, None]) / 2
        branches = np.arange(2 * len(self.curves.left))
        is_defined = (self.curves.left[branches // 2] < x) & (x < self.curves.right[branches // 2])
        is_defined &= (branches % 2 == 0) | (self.curves.aspect_ratio[branches // 2] > 0)
        y = np.where(is_defined, self.curves.compute_heights(branches, x), np.nan)
        self.slabs, self.branches, midpoints = find_layers(y, self.tolerance)
        self.midpoints = np.column_stack([x[self.slabs, 0], midpoints])

    def to_domain_axes(self, *coordinates: np.ndarray) -> np.ndarray:
        """Stack the x, y and z `coordinates` into vectors, shape (n, 3), in the axis order of the domain."""
        return np.column_stack(coordinates)[:, self.axes.argsort()]

    def build_cells(self, strips: np.ndarray, surfaces: np.ndarray) -> CellTable:
        """Build the cells between pairs of surfaces, merging neighbors wherever the map stays smooth.

        Args:
            strips: Strip indices, shape (n,).
            surfaces: The bottom and top surface index over each strip, shape (2, n).
        """
        first_indices, last_indices = find_runs(np.vstack([self.slabs[strips], surfaces]), strips)
        keys = np.vstack(
            [
                self.branches[0, strips[first_indices]],
                self.branches[1, strips[last_indices]],
                surfaces[:, first_indices],
            ]
        )
        slabs = self.slabs[strips[first_indices]]
        cells = []
        for first, last in zip(*find_runs(keys, slabs), strict=True):
            singular = self._find_singular_breakpoints(keys[:2, first] // 2, keys[2:, first])
            start, stop = self.breakpoints[[slabs[first], slabs[last] + 1]]
            breakpoints = [start, *singular[(start < singular) & (singular < stop)], stop]
            for left, right in zip(breakpoints, breakpoints[1:], strict=False):
                gaps = left - singular[singular <= left].max(), singular[singular >= right].min() - right
                cells.append((left, right, *gaps, *keys[:, first]))
        table = np.array(cells).T.reshape(4, 2, -1)
        return CellTable(table[0], table[1], table[2].astype(int), table[3].astype(int))

    def _find_singular_breakpoints(self, bounding_curves: np.ndarray, surfaces: np.ndarray) -> np.ndarray:
        """Return the breakpoints at which a cell's map is singular, with −∞ and +∞.

        There an ellipse that defines the cell ends, or a curve intersects a silhouette.
        """
        silhouettes = self.silhouettes[surfaces[self.signs[surfaces] != 0]]
        ellipses = [*silhouettes, *bounding_curves[self.curves.aspect_ratio[bounding_curves] > 0]]
        pairs = itertools.product([*bounding_curves, *silhouettes], silhouettes)
        intersections = [self._intersections[pair] for pair in pairs if pair in self._intersections]
        abscissae = np.concatenate([self.curves.left[ellipses], self.curves.right[ellipses], *intersections])
        return np.unique(
            [-np.inf, np.inf, *self.breakpoints[abs(abscissae[:, None] - self.breakpoints).argmin(axis=1)]]
        )


def find_layers(heights: np.ndarray, tolerance: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Find the gaps wider than `tolerance` between the sorted `heights` of each row, ignoring NaN.

    Returns:
        The row of each gap, the columns of its lower and upper bound, shape (2, gaps), and its midpoint.
    """
    order = heights.argsort(axis=1, kind="stable")
    ascending = np.sort(heights, axis=1)
    rows, ranks = np.nonzero(np.diff(ascending, axis=1) > tolerance)
    ends = np.array([ranks, ranks + 1])
    return rows, order[rows, ends], ascending[rows, ends].mean(axis=0)
