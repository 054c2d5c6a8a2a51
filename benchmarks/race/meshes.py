"""Build scikit-fem meshes in scaled coordinates: structured grids on boxes, and Gmsh meshes otherwise."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import skfem

import fnm_jax as fnm
from benchmarks.race.equation import ScaledEquation
from benchmarks.race.records import CORNERS_AND_JUMPS
from fnm_jax.domains.curves import Curves, as_points
from fnm_jax.domains.loops import find_successors
from fnm_jax.problems.interfaces import find_jump_regions
from fnm_jax.problems.smoothness import SEGMENT_COUNT

# Mesh classes by dimension: simplicial, then tensor-product.
GRID_MESH_CLASSES = {
    1: [skfem.MeshLine1] * 2,
    2: [skfem.MeshTri, skfem.MeshQuad],
    3: [skfem.MeshTet, skfem.MeshHex],
}
# Mesh classes by dimension: linear, then quadratic.
SIMPLEX_MESH_CLASSES = {2: [skfem.MeshTri, skfem.MeshTri2], 3: [skfem.MeshTet, skfem.MeshTet2]}
# The order in which each library lists the edge nodes of a quadratic simplex.
GMSH_EDGES = [(0, 1), (1, 2), (0, 2), (0, 3), (2, 3), (1, 3)]
SKFEM_EDGES = [(0, 1), (1, 2), (0, 2), (0, 3), (1, 3), (2, 3)]
MIN_CELL_SIZE = 1e-7


def supports_structured_grid(equation: ScaledEquation) -> bool:
    """Return whether the domain is a box and the solution has no corner singularity or interface."""
    return isinstance(equation.domain, fnm.Box) and equation.case.kind != CORNERS_AND_JUMPS


def build_structured_grid(
    equation: ScaledEquation, cells_per_axis: int, is_tensor_product: bool
) -> skfem.Mesh:
    """Return a uniform grid with `cells_per_axis` cells along the longest axis."""
    half_widths = equation.domain.half_widths / equation.length_scale
    axes = (
        np.linspace(-half_width, half_width, 1 + max(1, round(cells_per_axis * half_width)))
        for half_width in half_widths
    )
    return GRID_MESH_CLASSES[equation.dimension][is_tensor_product].init_tensor(*axes)


class MeshGenerator:
    """This class generates meshes that conform to the materials and are graded toward singularities.

    Attributes:
        singular_points: A point on each singular vertex (2D) or edge (3D), by Gmsh entity tag.
    """

    def __init__(self, equation: ScaledEquation) -> None:
        self.equation = equation
        self.dimension = equation.dimension
        self.regions = _find_material_regions(equation)
        with self._open_model() as model:
            entity_points = {
                tag: self._get_entity_point(model, tag) for _, tag in model.getEntities(self.dimension - 2)
            }
        self.singular_points = {
            tag: point for tag, point in entity_points.items() if self._is_singular(point)
        }

    def generate_mesh(self, cells_per_axis: int, grading: float, curved: bool) -> skfem.Mesh:
        """Generate a simplicial mesh.

        Args:
            cells_per_axis: The number of cells along the longest axis, away from singularities.
            grading: At distance r from a singularity, the cell size is proportional to r to this power.
            curved: Whether to use quadratic cells if a material region is a ball.
        """
        import gmsh

        dimension = self.dimension
        cell_size = 2 / cells_per_axis
        curved = curved and any(isinstance(region, fnm.Ball) for region in self.regions)
        with self._open_model() as model:
            size_options = {
                "Max": cell_size,
                "FromCurvature": 3 * cells_per_axis,
                "ExtendFromBoundary": not self.singular_points,
            }
            for option, value in (size_options | {"FromPoints": 0}).items():
                gmsh.option.setNumber(f"Mesh.MeshSize{option}", value)
            if self.singular_points:
                self._set_size_field(model.mesh.field, cell_size, grading)
            model.mesh.generate(dimension)
            model.mesh.setOrder(1 + curved)
            tags, coordinates, _ = model.mesh.getNodes()
            _, (cell_tags,), (nodes,) = model.mesh.getElements(dimension)
        used_tags, cells = np.unique(nodes, return_inverse=True)
        node_indices = tags.argsort()[np.searchsorted(np.sort(tags), used_tags)]
        points = coordinates.reshape(-1, 3)[node_indices, :dimension]
        cells = cells.reshape(len(cell_tags), -1)
        cells = _sort_cell_vertices(cells, dimension) if curved else cells
        return SIMPLEX_MESH_CLASSES[dimension][curved](
            np.ascontiguousarray(points.T), np.ascontiguousarray(cells.T)
        )

    def _set_size_field(self, field: Any, cell_size: float, grading: float) -> None:
        """Set the Gmsh background size field that grades the mesh toward `singular_points`."""
        distance_field_tag = field.add("Distance")
        size_field_tag = field.add("MathEval")
        field.setNumbers(
            distance_field_tag, "PointsList" if self.dimension == 2 else "CurvesList", [*self.singular_points]
        )
        field.setNumber(distance_field_tag, "Sampling", 2000)
        min_cell_size = max(MIN_CELL_SIZE, (cell_size / 2) ** (1 / (1 - grading)))
        field.setString(
            size_field_tag,
            "F",
            f"Max({min_cell_size:.12f}, {cell_size:.12f} * F{distance_field_tag}^{grading:.3f})",
        )
        field.setAsBackgroundMesh(size_field_tag)

    def _get_entity_point(self, model: Any, tag: int) -> np.ndarray:
        """Return the position of the vertex `tag` in 2D, or the midpoint of the edge `tag` in 3D."""
        curve_parameters = [np.mean(model.getParametrizationBounds(1, tag))] if self.dimension == 3 else []
        return model.getValue(self.dimension - 2, tag, curve_parameters)[: self.dimension]

    def _is_singular(self, point: np.ndarray) -> bool:
        """Return whether the exact derivatives of order m + 1 blow up at `point`, for order 2m."""
        offsets = np.outer([1e-9, 1e-2], [0.6, 0.7, 0.4][: self.dimension])
        near_values, far_values = np.abs(
            self.equation.exact.derivative(self.equation.order // 2 + 1)(point + offsets)
        )
        return near_values.max() > 100 * far_values.max()

    @contextlib.contextmanager
    def _open_model(self) -> Iterator[Any]:
        """Yield a Gmsh model of the domain, fragmented along the material interfaces."""
        import gmsh

        gmsh.initialize(readConfigFiles=False, interruptible=False)
        try:
            gmsh.option.setNumber("General.Terminal", 0)
            occ = gmsh.model.occ
            entities = self._add_shape(occ, self.equation.domain)
            for region in self.regions:
                region_entities = occ.intersect(occ.copy(entities), self._add_shape(occ, region))[0]
                entities = occ.fragment(entities, region_entities)[0] if region_entities else entities
            occ.synchronize()
            yield gmsh.model
        finally:
            gmsh.finalize()

    def _add_shape(self, occ: Any, shape: Any) -> list[tuple[int, int]]:
        """Add `shape` to the Open CASCADE model, and return the (dimension, tag) of its entities."""
        if self.dimension == 2:
            return [(2, self._add_surface(occ, shape.outline))]
        lower, center = self.equation.to_scaled(np.array([shape.lower, shape.center]))
        if isinstance(shape, fnm.Box):
            return [(3, occ.addBox(*lower, *2 * (center - lower)))]
        if isinstance(shape, fnm.Ball):
            return [(3, occ.addSphere(*center, (center - lower)[0]))]
        first, operator, second = shape.operation
        operation = {"-": occ.cut, "|": occ.fuse, "&": occ.intersect}[operator]
        return operation(self._add_shape(occ, first), self._add_shape(occ, second))[0]

    def _add_surface(self, occ: Any, curves: Curves) -> int:
        """Add a connected plane surface and return its tag. The leftmost vertex lies on the outer loop."""
        add_point = lambda point: occ.addPoint(*self.equation.to_scaled(as_points(np.asarray(point))), 0)
        start_tags = [add_point(start) for start in curves.starts]
        successors = find_successors(curves)
        curve_tags = []
        for start_tag, successor, center, radius in zip(
            start_tags, successors, curves.centers, curves.radii, strict=True
        ):
            if radius:
                center_tag = add_point(center)
                curve_tags.append(occ.addCircleArc(start_tag, center_tag, start_tags[successor]))
                occ.remove([(0, center_tag)])
            else:
                curve_tags.append(occ.addLine(start_tag, start_tags[successor]))
        loops = []
        visited = set()
        for index in curves.starts.real.argsort():
            loop = []
            while index not in visited:
                visited.add(index)
                loop.append(curve_tags[index])
                index = successors[index]
            if loop:
                loops.append(loop)
        # Open CASCADE requires holes to have the same orientation as the outer loop.
        holes = [[-tag for tag in loop[::-1]] for loop in loops[1:]]
        return occ.addPlaneSurface([occ.addCurveLoop(loop) for loop in (loops[0], *holes)])


def _sort_cell_vertices(cells: np.ndarray, dimension: int) -> np.ndarray:
    """Sort the vertices of each quadratic cell, and reorder its edge nodes for scikit-fem.

    Cubic elements are continuous only if the vertex indices of each cell are ascending.
    """
    edge_node_table = np.zeros((len(cells), dimension + 1, dimension + 1), int)
    for node, (i, j) in enumerate(GMSH_EDGES[: cells.shape[1] - dimension - 1], dimension + 1):
        edge_node_table[:, i, j] = edge_node_table[:, j, i] = cells[:, node]
    vertex_order = cells[:, : dimension + 1].argsort(axis=1).T
    cell_indices = np.arange(len(cells))
    edge_nodes = [
        edge_node_table[cell_indices, vertex_order[i], vertex_order[j]]
        for i, j in SKFEM_EDGES[: cells.shape[1] - dimension - 1]
    ]
    return np.column_stack([*cells[cell_indices, vertex_order], *edge_nodes])


def _find_material_regions(equation: ScaledEquation) -> list[Any]:
    """Return the regions on whose boundaries the diffusion coefficient is discontinuous."""
    problem = equation.problem
    if not isinstance(problem, fnm.Elliptic) or not problem.has_jumps():
        return []
    if isinstance(problem.diffusion, fnm.Piecewise):
        return list(problem.diffusion.regions)
    evaluate_diffusion = lambda x: equation.diffusion(equation.to_scaled(x))[:, None]
    return find_jump_regions(evaluate_diffusion, problem.domain, SEGMENT_COUNT)
