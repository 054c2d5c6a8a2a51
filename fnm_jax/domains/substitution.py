"""A change of variable that removes the square-root singularities of circles and spheres."""

from typing import NamedTuple

import numpy as np

# A branch point at infinity is replaced by one at this distance, in interval widths. The substitution is then
# linear to machine precision.
INFINITE_GAP_IN_WIDTHS = 1e8
# Each radian of an arc, of any radius, gets as many points as this fraction of the domain's width.
SPAN_PER_RADIAN = 0.2


class CosineSubstitution(NamedTuple):
    """This substitution applies to a batch of intervals, each of which lies between two branch points.

    Between the branch points, the abscissa is an affine function of cos θ. The square roots of the distances
    to both are smooth in θ.
    """

    widths: np.ndarray
    left_gaps: np.ndarray  # from the left endpoint to the nearest branch point on the left
    right_gaps: np.ndarray

    def compute_angles(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the ranges of θ to the left of, within and to the right of each interval. They sum to π."""
        left_gap, right_gap = self._get_finite_gaps()
        near_roots = np.sqrt([left_gap, right_gap])
        far_roots = np.sqrt([left_gap + self.widths, right_gap + self.widths])
        sines = (
            self.widths
            * (left_gap + self.widths + right_gap)
            / (near_roots.prod(axis=0) + far_roots.prod(axis=0))
        )
        interval_angle = 2 * np.arctan2(sines, (near_roots * far_roots).sum(axis=0))
        return (
            2 * np.arctan2(near_roots[0], far_roots[1]),
            interval_angle,
            2 * np.arctan2(near_roots[1], far_roots[0]),
        )

    def evaluate(self, fractions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Evaluate the substitution at `fractions`, in [0, 1], of each interval's range of θ.

        Returns:
            The distance from the left endpoint, the distance to the right endpoint, and the derivative of the
            first with respect to `fractions`. Each distance is relatively accurate near its endpoint.
        """
        left_gap, right_gap = self._get_finite_gaps()
        left_angle, interval_angle, right_angle = self.compute_angles()
        half_angle_from_start = fractions * interval_angle / 2
        half_angle_to_end = (1 - fractions) * interval_angle / 2
        from_start = (
            (left_gap + self.widths + right_gap)
            * np.sin(left_angle + half_angle_from_start)
            * np.sin(half_angle_from_start)
        )
        to_end = (
            (left_gap + self.widths + right_gap)
            * np.sin(right_angle + half_angle_to_end)
            * np.sin(half_angle_to_end)
        )
        return from_start, to_end, interval_angle * np.sqrt((left_gap + from_start) * (right_gap + to_end))

    def _get_finite_gaps(self) -> np.ndarray:
        gaps = np.array([self.left_gaps, self.right_gaps])
        return np.where(np.isinf(gaps), INFINITE_GAP_IN_WIDTHS * self.widths, gaps)
