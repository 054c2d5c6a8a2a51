"""The projections onto the (x, y) plane of the edges and silhouettes of boxes and balls in 3D."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fnm_jax.domains.proximity import merge_close_points


class ProjectedCurves(NamedTuple):
    """This record holds a batch of ellipses, which are segments where `aspect_ratio` is 0.

    Each is y = intercept + slope · (x − left) ± aspect_ratio · √((x − left)(right − x)). Branch 2i is the
    lower half of curve i, and branch 2i + 1 is its upper half.
    """

    left: np.ndarray
    right: np.ndarray
    intercept: np.ndarray
    slope: np.ndarray
    aspect_ratio: np.ndarray

    def compute_heights(self, branches: np.ndarray, x: np.ndarray) -> np.ndarray:
        """Return y on each of `branches` at the abscissa `x`."""
        left, right, intercept, slope, aspect_ratio = (field[branches // 2] for field in self)
        roots = np.sqrt(np.maximum(0, (x - left) * (right - x)))
        return intercept + slope * (x - left) + (2 * (branches % 2) - 1) * aspect_ratio * roots

    def find_intersections(self, tolerance: float) -> dict[tuple[int, int], np.ndarray]:
        """Return the abscissae at which curves cross or touch, keyed by index pair in both orders."""
        radii = (self.right - self.left) / 2
        centers = self.intercept + self.slope * radii
        half_heights = radii * np.hypot(self.slope, self.aspect_ratio)
        overlaps_in_y = abs(centers - centers[:, None]) <= (half_heights + half_heights[:, None]) * (1 + 1e-9)
        overlaps_in_x = np.maximum.outer(self.left, self.left) < np.minimum.outer(self.right, self.right)
        may_intersect = overlaps_in_y & overlaps_in_x
        intersections = {}
        for i, j in np.argwhere(np.triu(may_intersect, 1)).tolist():
            intersections[i, j] = intersections[j, i] = self._intersect_pair(i, j, tolerance)
        return intersections

    def _intersect_pair(self, i: int, j: int, tolerance: float) -> np.ndarray:
        """Return the abscissae at which curves `i` and `j` intersect.

        Substituting the angular parametrization of one curve into the implicit equation of the other gives a
        polynomial in e^(iθ), whose roots on the unit circle are the intersections.
        """
        i, j = (j, i) if self.aspect_ratio[i] == 0 else (i, j)
        radius = (self.right[i] - self.left[i]) / 2
        # Each array below holds the three coefficients of a Laurent polynomial of degree 1 in e^(iθ).
        one = np.array([0, 1, 0])
        x_offset = radius * np.array([0.5, 1, 0.5])
        y = (
            self.intercept[i] * one
            + self.slope[i] * x_offset
            + self.aspect_ratio[i] * radius * np.array([-0.5j, 0, 0.5j])
        )
        x = x_offset + (self.left[i] - self.left[j]) * one
        equation = y - self.intercept[j] * one - self.slope[j] * x
        if self.aspect_ratio[j]:
            width = self.right[j] - self.left[j]
            equation = np.convolve(equation, equation) - self.aspect_ratio[j] ** 2 * np.convolve(
                x, width * one - x
            )
        roots = np.roots(np.where(abs(equation) > 1e-13 * abs(equation).max(), equation, 0))
        # Rounding errors split the double root at a tangency by their square root, but preserve the mean.
        is_same_root = abs(roots - roots[:, None]) <= 8 * np.sqrt(tolerance / radius)
        roots = is_same_root @ roots / is_same_root.sum(axis=1)
        # Roots of higher multiplicity move off the unit circle. A spurious root only adds a cell.
        return self.left[i] + radius * (1 + np.sign(roots[abs(abs(roots) - 1) < 1e-3]).real)


def build_projected_curves(
    boxes: np.ndarray, balls: np.ndarray, tolerance: float
) -> tuple[ProjectedCurves, np.ndarray]:
    """Project the silhouettes, box edges and intersection circles, and remove duplicates.

    Args:
        boxes: The lower and upper corners, shape (boxes, 2, 3).
        balls: The centers and radii, shape (balls, 4).
        tolerance: The distance within which curves coincide.

    Returns:
        The distinct curves, and the index among them of each ball's silhouette.
    """
    rows = [_project_circle(ball[:3], ball[3], np.eye(3)[2]) for ball in balls]
    rows += [(*box[:, 0], y, 0, 0) for box in boxes for y in box[:, 1]]
    rows += [_project_circle(*circle) for circle in _generate_intersection_circles(boxes, balls, tolerance)]
    table = np.array(rows, float)
    # Scale `slope` and `aspect_ratio` by the curve's width, so that all columns are lengths.
    column_scales = np.where([0, 0, 0, 1, 1], table[:, 1:2] - table[:, :1], 1)
    unique_indices, labels = np.unique(
        merge_close_points(table * column_scales, tolerance), return_inverse=True
    )
    return ProjectedCurves(*table[unique_indices].T), labels[: len(balls)]


def _generate_intersection_circles(
    boxes: np.ndarray, balls: np.ndarray, tolerance: float
) -> Iterator[tuple[np.ndarray, float, np.ndarray]]:
    """Yield the center, radius and normal of each circle where a sphere meets a sphere or a z face."""

    def intersect_with_plane(
        ball: np.ndarray, normal: np.ndarray, distance: float
    ) -> tuple[np.ndarray, float, np.ndarray]:
        depth = ball[3] - abs(distance)
        radius = np.sqrt(depth * (2 * ball[3] - depth) * (depth > tolerance))
        return ball[:3] + distance * normal, radius, normal

    for ball, box, side in itertools.product(balls, boxes, (0, 1)):
        nearest = np.append(np.clip(ball[:2], *box[:, :2]), box[side, 2])
        if np.linalg.norm(nearest - ball[:3]) <= ball[3] + tolerance:
            yield intersect_with_plane(ball, np.eye(3)[2], box[side, 2] - ball[2])
    for a, b in itertools.combinations(balls, 2):
        center_distance = float(np.linalg.norm(b[:3] - a[:3]))
        if max(tolerance, abs(a[3] - b[3]) - tolerance) < center_distance <= a[3] + b[3] + tolerance:
            yield intersect_with_plane(
                a,
                (b[:3] - a[:3]) / center_distance,
                (center_distance + (a[3] - b[3]) * (a[3] + b[3]) / center_distance) / 2,
            )


def _project_circle(center: np.ndarray, radius: float, normal: np.ndarray) -> tuple[float, ...]:
    """Return the fields of `ProjectedCurves` for the projection of a circle in 3D."""
    normal = np.where(abs(normal) > 1e-11, normal, 0)
    tilt = np.hypot(*normal[1:])
    if not tilt * radius:
        return center[0], center[0], center[1], 0, 0
    half_width = radius * tilt
    slope = -normal[0] * normal[1] / tilt**2
    return (
        center[0] - half_width,
        center[0] + half_width,
        center[1] - slope * half_width,
        slope,
        abs(normal[2]) / tilt**2,
    )
