"""This module has the polyhedron that a tetrahedral mesh fills, and the charts of simplices in 3D."""

import functools
import math

import numpy as np

from fnm_jax.domains.cell_chart import CellChart, assign_allocation_weights
from fnm_jax.domains.domain import Chart, Image
from fnm_jax.domains.names import group_by_name
from fnm_jax.domains.proximity import RectangleTree, evaluate_predicate_in_chunks
from fnm_jax.domains.shape import Shape

# Rays are cast along z after this shear, so that they are unlikely to be parallel to a facet.
RAY_SHEAR = np.array([0.137035999, 0.183615267, 0])


class Polyhedron(Shape):
    """A union of tetrahedra, with point membership decided by ray casting.

    Args:
        tetrahedra: Corner coordinates, of shape (cell_count, 4, 3).
        facets: Corner coordinates of the boundary triangles, counterclockwise as seen from outside, of shape
            (facet_count, 3, 3).
        facet_names: The set of boundary names of each facet, of shape (facet_count,).
    """

    def __init__(self, tetrahedra: np.ndarray, facets: np.ndarray, facet_names: np.ndarray) -> None:
        super().__init__(facets.min(axis=(0, 1)), facets.max(axis=(0, 1)))
        self._tetrahedra = tetrahedra
        self._facets = facets
        self._facet_groups = group_by_name(facet_names)
        self.chart_names = list(self._facet_groups)

    def _shear_points(self, points: np.ndarray) -> np.ndarray:
        """Shear elementwise, since a matrix product may round two copies of one vertex differently."""
        centered = points - self.center
        return centered + centered[..., 2:] * RAY_SHEAR

    @functools.cached_property
    def _projected_facets(self) -> tuple[np.ndarray, RectangleTree]:
        """Return the sheared facets, with corners sorted by x, and an R-tree of their xy bounding boxes."""
        corners = self._shear_points(self._facets)
        corners = np.take_along_axis(corners, corners[..., :1].argsort(axis=1), axis=1)
        return corners, RectangleTree(corners[..., :2].min(axis=1), corners[..., :2].max(axis=1))

    def inside(self, points: np.ndarray) -> np.ndarray:
        return evaluate_predicate_in_chunks(self._has_odd_crossing_count, points)

    def _has_odd_crossing_count(self, points: np.ndarray) -> np.ndarray:
        """Return whether the downward ray from each point crosses an odd number of facets."""
        corners, tree = self._projected_facets
        points = self._shear_points(points)
        point_indices, facet_indices = tree.query_overlaps(points[:, :2], points[:, :2])
        x = points[point_indices, 0]
        in_x_range = (corners[facet_indices, 0, 0] <= x) & (x < corners[facet_indices, 2, 0])
        point_indices = point_indices[in_x_range]
        first, middle, last = corners[facet_indices[in_x_range]].transpose(1, 2, 0)
        x, y, z = points[point_indices].T

        def interpolate_edge(start: np.ndarray, end: np.ndarray) -> np.ndarray:
            """Return (y, z) at x. Both facets of an edge get the same value, so the test is watertight."""
            return start[1:] + (x - start[0]) / (end[0] - start[0]) * (end[1:] - start[1:])

        before_middle = x < middle[0]
        long_edge = interpolate_edge(first, last)
        short_edge = interpolate_edge(
            np.where(before_middle, first, middle), np.where(before_middle, middle, last)
        )
        intersects = (long_edge[0] < y) != (short_edge[0] < y)
        long_edge = long_edge[:, intersects]
        short_edge = short_edge[:, intersects]
        fraction = (y[intersects] - long_edge[0]) / (short_edge[0] - long_edge[0])
        is_below = long_edge[1] + fraction * (short_edge[1] - long_edge[1]) < z[intersects]
        return np.bincount(point_indices[intersects][is_below], minlength=len(points)) % 2 == 1

    def is_near_boundary(self, points: np.ndarray, tolerance: float) -> np.ndarray:
        def is_near_facet(chunk: np.ndarray) -> np.ndarray:
            projections = self._shear_points(chunk)[:, :2]
            tree = self._projected_facets[1]
            point_indices, facet_indices = tree.query_overlaps(
                projections - 2 * tolerance, projections + 2 * tolerance
            )
            corners = self._facets[facet_indices]
            offsets = chunk[point_indices, None] - corners
            normals = compute_outward_normals(corners)[:, None]
            edge_normals = np.cross(np.roll(corners, -1, axis=1) - corners, normals)
            edge_distances = np.vecdot(offsets, edge_normals) / np.linalg.norm(edge_normals, axis=2)
            is_near = np.maximum(edge_distances, abs(np.vecdot(offsets, normals))).max(axis=1) <= tolerance
            return np.bincount(point_indices[is_near], minlength=len(chunk)) > 0

        return evaluate_predicate_in_chunks(is_near_facet, points)

    def _interior_charts(self) -> list[Chart]:
        return [SimplexChart(self._tetrahedra, self.upper - self.lower)]

    def _boundary_charts(self) -> list[Chart]:
        widths = self.upper - self.lower
        return assign_allocation_weights(
            [SimplexChart(self._facets[indices], widths) for indices in self._facet_groups.values()]
        )


def compute_outward_normals(facets: np.ndarray) -> np.ndarray:
    """Compute the unit normals of oriented segments in 2D or oriented triangles in 3D.

    Args:
        facets: Corner coordinates, of shape (facet_count, d, d).

    Returns:
        The normals, of shape (facet_count, d).
    """
    edges = np.diff(facets, axis=1)
    normals = edges[:, 0, ::-1] * [1, -1] if facets.shape[2] == 2 else np.cross(edges[:, 0], edges[:, 1])
    return normals / np.linalg.norm(normals, axis=1, keepdims=True)


class SimplexChart(CellChart):
    """A batch of triangles or tetrahedra in 3D, each the image of a cube under the Duffy transformation.

    Args:
        corners: Corner coordinates, of shape (cell_count, 3, 3) or (cell_count, 4, 3).
        widths: The side lengths of the domain's bounding box, of shape (3,).
    """

    def __init__(self, corners: np.ndarray, widths: np.ndarray) -> None:
        from scipy.spatial import KDTree  # slow to import, and not always needed

        # In k-d tree order, equidistributed cell indices give equidistributed positions.
        corners = corners[KDTree(corners.mean(axis=1) / widths, leafsize=1).indices]
        self.origins = corners[:, 0]
        self.edges = np.diff(corners, axis=1)
        self.axes = corners.shape[1] - 1
        self.normals = compute_outward_normals(corners) if self.axes == 2 else np.zeros_like(self.origins)
        frames = np.concatenate([self.edges, self.normals[:, None]], axis=1)[:, :3]
        self.measures = abs(np.linalg.det(frames)) / math.factorial(self.axes)
        spans = np.linalg.norm(np.ptp(corners, axis=1) / widths, axis=1)
        super().__init__(np.tile(spans[:, None], self.axes), widths.max(), float(self.measures.sum()))

    def _compute_strip_weights(self) -> np.ndarray:
        return self.measures

    def map_cells(self, reference: np.ndarray, cells: np.ndarray) -> Image:
        fractions = reference.cumprod(axis=1)
        points = self.origins[cells] + np.einsum("na,nad->nd", fractions, self.edges[cells])
        jacobian = math.factorial(self.axes) * self.measures[cells] * fractions[:, :-1].prod(axis=1)
        return Image(points, jacobian, self.normals[cells], np.zeros(len(cells)))

    @property
    def bounded_axis_count(self) -> int:
        return 0

    def _map_cells_uniformly(self, reference: np.ndarray, cells: np.ndarray) -> Image:
        """Map uniform reference points to uniform points in the simplices."""
        image = self.map_cells(reference ** (1 / np.arange(self.axes, 0, -1)), cells)
        return image._replace(jacobian=self.measures[cells])
