"""The trapezoidal decomposition of a 2D region, whose cells have straight or circular tops and bottoms."""

import numpy as np

from fnm_jax.domains.cell_chart import CellChart
from fnm_jax.domains.curves import Curves
from fnm_jax.domains.domain import Image
from fnm_jax.domains.proximity import expand_ranges, find_cluster_indices, find_runs, find_unique
from fnm_jax.domains.substitution import SPAN_PER_RADIAN, CosineSubstitution


class TrapezoidChart(CellChart):
    """This interior chart has one cell per trapezoid.

    The bottom and the top of a cell are each a linear function plus `signs` times a square root. In an array
    with two rows, row 0 describes the bottom and row 1 the top.

    Args:
        outline: The closed boundary curves.
        widths: The widths of the bounding box, shape (2,).
        tolerance: The distance within which points coincide.
    """

    curved = True

    def __init__(self, outline: Curves, widths: np.ndarray, tolerance: float) -> None:
        self.left, self.right, bounding_curves = _decompose_outline(outline, tolerance)
        curves = outline[bounding_curves]
        self.min_height = tolerance / 1000
        is_segment = curves.radii == 0
        radii = abs(curves.radii)
        self.signs = np.where(is_segment, 0, np.sign(curves.chord_midpoint_offsets.imag))
        self.line_left, self.line_right = (
            np.where(is_segment, curves.compute_heights(x), curves.centers.imag)
            for x in (self.left, self.right)
        )
        gaps = np.array([self.left - curves.centers.real, curves.centers.real - self.right]) + radii
        self.gaps = np.where(is_segment | (gaps <= 2 * tolerance), 0, gaps)
        self.substitution = CosineSubstitution(
            self.right - self.left, *np.where(is_segment, np.inf, self.gaps).min(axis=1)
        )

        left_heights = curves.compute_heights(self.left)
        right_heights = curves.compute_heights(self.right)
        relative_extents = np.maximum(
            self.substitution.widths / widths[0], abs(right_heights - left_heights).max(axis=0) / widths[1]
        )
        heights = np.maximum(np.ptp(left_heights, axis=0), np.ptp(right_heights, axis=0))
        heights = np.maximum(heights, np.ptp(curves.compute_heights((self.left + self.right) / 2), axis=0))
        spans = [
            np.maximum(relative_extents, SPAN_PER_RADIAN * self.substitution.compute_angles()[1]),
            (heights + tolerance) / widths[1],
        ]
        super().__init__(np.column_stack(spans), widths.max(), outline.area)

    def map_cells(self, reference: np.ndarray, cells: np.ndarray) -> Image:
        substitution = CosineSubstitution(*(field[cells] for field in self.substitution))
        from_left, to_right, derivatives = substitution.evaluate(reference[:, 0])
        x = np.where(from_left < to_right, self.left[cells] + from_left, self.right[cells] - to_right)
        roots = self.signs[:, cells] * np.sqrt(
            (self.gaps[0][:, cells] + from_left) * (self.gaps[1][:, cells] + to_right)
        )
        # Compute heights relative to the cell's corner, to avoid cancellation where the cell is thin.
        base = self.line_left[0, cells]
        lines = (self.line_left[:, cells] - base) * to_right + (self.line_right[:, cells] - base) * from_left
        bottoms, tops = lines / (from_left + to_right) + roots
        points = np.column_stack([x, base + (bottoms + reference[:, 1] * (tops - bottoms))])
        jacobian = derivatives * np.maximum(tops - bottoms, self.min_height)
        return Image(points, jacobian, np.zeros_like(points), np.zeros(len(x)))


def _decompose_outline(outline: Curves, tolerance: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each cell's left and right abscissa, and its bottom and top curve index, shape (2, cells)."""
    breakpoints = find_unique(outline.starts.real, tolerance / 4)
    starts = find_cluster_indices(outline.starts.real, breakpoints)
    ends = find_cluster_indices(outline.ends.real, breakpoints)
    curve_indices, slab_offsets = expand_ranges(abs(ends - starts))
    slabs = np.minimum(starts, ends)[curve_indices] + slab_offsets
    heights = outline[curve_indices].compute_heights((breakpoints[slabs] + breakpoints[slabs + 1]) / 2)
    # Bottom curves run to the right and top curves to the left. Pair them in order of height in each slab.
    order = np.lexsort([heights, slabs, (starts > ends)[curve_indices]]).reshape(2, -1)
    bounding_curves = curve_indices[order]
    slabs = slabs[order[0]]
    first_indices, last_indices = find_runs(bounding_curves, slabs)
    return (
        breakpoints[slabs[first_indices]],
        breakpoints[slabs[last_indices] + 1],
        bounding_curves[:, first_indices],
    )
