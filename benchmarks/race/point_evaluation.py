"""Evaluate a finite element function at given points.

scikit-fem's `probes` supports neither curved cells nor points between a straight facet and a curved boundary,
and its memory grows as the number of points times the number of cells.
"""

from typing import Any

import numpy as np
import skfem
from scipy.spatial import KDTree

NEIGHBOR_COUNTS = (2, 12, 48)  # Each search pass tests this many nearest cells for the unlocated points.
NEWTON_STEPS = 3


class PointEvaluator:
    """This class locates `points`, of shape (points, d), in a mesh and evaluates functions there.

    A point outside the mesh is assigned to the tested cell that is nearest in reference coordinates.
    """

    def __init__(self, mesh: skfem.Mesh, points: np.ndarray) -> None:
        self.mesh = mesh
        self.points = points
        self.cells = np.zeros(len(points), int)
        self.reference_points = np.zeros(points.T.shape)
        centroid_tree = KDTree(mesh.p[:, mesh.t].mean(axis=1).T)
        unlocated = np.arange(len(points))
        for max_neighbor_count in NEIGHBOR_COUNTS:
            neighbor_count = min(max_neighbor_count, mesh.nelements)
            candidate_cells = centroid_tree.query(points[unlocated], range(1, neighbor_count + 1))[1].ravel()
            repeated_points = np.repeat(points[unlocated], neighbor_count, axis=0)
            coordinates = self._map_to_reference(repeated_points, candidate_cells)
            is_simplicial = len(mesh.t) == len(coordinates) + 1
            extent = coordinates.sum(axis=0) if is_simplicial else coordinates.max(axis=0)
            distance_outside = np.nan_to_num(np.maximum(-coordinates.min(axis=0), extent - 1), nan=np.inf)
            best_indices = distance_outside.reshape(-1, neighbor_count).argmin(axis=1)
            best_indices += neighbor_count * np.arange(len(unlocated))
            self.cells[unlocated] = candidate_cells[best_indices]
            self.reference_points[:, unlocated] = coordinates[:, best_indices]
            unlocated = unlocated[distance_outside[best_indices] > 1e-9]
            if not len(unlocated):
                break

    def __call__(self, basis: Any, u: np.ndarray) -> np.ndarray:
        """Return the values of the function with degrees of freedom `u` in `basis`, of shape (points,)."""

        def evaluate_shape_function(index: int) -> np.ndarray:
            fields = basis.elem.gbasis(basis.mapping, self.reference_points[..., None], index, self.cells)
            return np.asarray(fields[0])[:, 0]

        cell_coefficients = u[basis.element_dofs[:, self.cells]]
        return sum(value * evaluate_shape_function(index) for index, value in enumerate(cell_coefficients))

    def _map_to_reference(self, points: np.ndarray, cells: np.ndarray) -> np.ndarray:
        """Invert each cell's mapping by Newton's method. The result has shape (d, points)."""
        mapping = self.mesh.mapping()
        target = points.T[..., None]
        coordinates = np.full(target.shape, 0.25)
        with np.errstate(all="ignore"):  # The mapping of a curved cell can be singular far from the cell.
            for _ in range(NEWTON_STEPS if isinstance(self.mesh, skfem.MeshTri2 | skfem.MeshTet2) else 1):
                residual = target - mapping.F(coordinates, cells)
                step = np.einsum("ijcp,jcp->icp", mapping.invDF(coordinates, cells), residual)
                coordinates = coordinates + step
        return coordinates[..., 0]
