"""2D shapes that are represented by their outline."""

import functools

import numpy as np

from fnm_jax.domains.cell_chart import CellChart, assign_allocation_weights
from fnm_jax.domains.curves import Curves, as_complex, as_points
from fnm_jax.domains.domain import Chart, Image
from fnm_jax.domains.loops import merge_collinear_segments
from fnm_jax.domains.names import group_by_name
from fnm_jax.domains.plane.trapezoids import TrapezoidChart
from fnm_jax.domains.proximity import RectangleTree, evaluate_predicate_in_chunks
from fnm_jax.domains.shape import Shape


class PlanarRegion(Shape):
    """A planar region is the interior of closed loops of segments and arcs.

    Args:
        outline: The boundary curves, with the region on their left.
        description: The text that `repr` returns.
        name: The name of the region.
        tolerance: A lower bound on the distance within which points coincide.
    """

    def __init__(
        self, outline: Curves, description: str, name: str | None = None, tolerance: float = 0
    ) -> None:
        vertices = as_points(outline.starts)
        self._description = description
        super().__init__(vertices.min(axis=0), vertices.max(axis=0), name, tolerance)
        self.outline = merge_collinear_segments(outline, self.tolerance)
        self.chart_names = list(group_by_name(self.outline.names))

    def __repr__(self) -> str:
        return self._description

    def inside(self, points: np.ndarray) -> np.ndarray:
        return evaluate_predicate_in_chunks(lambda chunk: self.outline.encloses(as_complex(chunk)), points)

    @functools.cached_property
    def _curve_tree(self) -> RectangleTree:
        return RectangleTree(*self.outline.compute_bounds())

    def is_near_boundary(self, points: np.ndarray, tolerance: float) -> np.ndarray:
        def is_near_outline(chunk: np.ndarray) -> np.ndarray:
            point_indices, curve_indices = self._curve_tree.query_overlaps(
                chunk - tolerance, chunk + tolerance
            )
            is_close = (
                self.outline[curve_indices].compute_distances(as_complex(chunk[point_indices])) <= tolerance
            )
            return np.bincount(point_indices[is_close], minlength=len(chunk)) > 0

        return evaluate_predicate_in_chunks(is_near_outline, points)

    def _interior_charts(self) -> list[Chart]:
        return [TrapezoidChart(self.outline, self.upper - self.lower, self.tolerance)]

    def _boundary_charts(self) -> list[Chart]:
        domain_width = (self.upper - self.lower).max()
        return assign_allocation_weights(
            [
                CurveChart(self.outline[indices], domain_width)
                for indices in group_by_name(self.outline.names).values()
            ]
        )


class CurveChart(CellChart):
    """This boundary chart has one cell per curve, parametrized by arc length."""

    curved = True

    def __init__(self, curves: Curves, domain_width: float) -> None:
        self.curves = curves
        lengths = curves.lengths
        # Allocate half of the points by length and half equally, so that short curves are resolved too.
        super().__init__(
            (lengths + lengths.mean())[:, None] / (2 * domain_width), domain_width, float(lengths.sum())
        )

    def _compute_strip_weights(self) -> np.ndarray:
        return self.spans

    def map_cells(self, reference: np.ndarray, cells: np.ndarray) -> Image:
        curves = self.curves[cells]
        points, tangents = curves.evaluate(reference[:, 0])
        return Image(as_points(points), curves.lengths, as_points(-1j * tangents), curves.curvatures)
