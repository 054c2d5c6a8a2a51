"""The `Mesh` domain is a union of triangles or tetrahedra."""

import functools
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from fnm_jax.domains.curves import Curves, build_segments
from fnm_jax.domains.domain import Chart, EmptyDomainError, validate_boundary_name
from fnm_jax.domains.meshes.files import read_arrays
from fnm_jax.domains.meshes.simplices import Polyhedron, compute_outward_normals
from fnm_jax.domains.meshes.topology import Topology
from fnm_jax.domains.names import Names
from fnm_jax.domains.plane.region import PlanarRegion
from fnm_jax.domains.shape import OPERATIONS, Shape
from fnm_jax.domains.solids.solid import PROBE_OFFSET_IN_TOLERANCES


class Mesh(Shape):
    """A domain that is the union of triangles or tetrahedra.

    Second-order cells are reduced to their corners, so their edges are straight.

    Args:
        points: Coordinates, of shape (point_count, 2) or (point_count, 3).
        cells: Indices into `points`, of shape (cell_count, 3) for triangles or (cell_count, 4) for
            tetrahedra.
        name: The name of the whole boundary.
        boundaries: For each boundary name, its facets as indices into `points`, of shape (facet_count, d).
            They may lie in the interior.
        regions: For each region name, its indices into `cells`.
    """

    def __init__(
        self,
        points: Any,
        cells: Any,
        name: str | None = None,
        *,
        boundaries: Mapping[str, Any] | None = None,
        regions: Mapping[str, Any] | None = None,
    ) -> None:
        self.topology = Topology(points, cells, validate_boundary_name(name), boundaries, regions)
        facets = self._initialize_shape(np.ones(len(self.topology.cells), bool))
        # In a conforming mesh, a point just outside a boundary facet lies in no cell.
        exterior_points = facets.mean(
            axis=1
        ) + PROBE_OFFSET_IN_TOLERANCES * self.tolerance * compute_outward_normals(facets)
        covered_points = exterior_points[self.inside(exterior_points)]
        if len(covered_points):
            raise ValueError(
                f"`cells` overlap, or meet without sharing their corners, near {covered_points[0].tolist()}. "
                "Make the mesh conforming (in Gmsh, by BooleanFragments or Coherence)."
            )

    def _initialize_shape(self, cell_mask: np.ndarray) -> np.ndarray:
        """Initialize the shape from the cells of `self.topology` that `cell_mask` selects.

        Returns:
            The corners of the boundary facets, of shape (facet_count, d, d).
        """
        self.cell_mask = cell_mask
        self.points = self.topology.points
        self.cells = self.topology.cells[cell_mask]
        facets, facet_names = self.topology.find_boundary_facets(cell_mask)
        self._shape: Shape = (
            PlanarRegion(build_segments(facets[:, 0], facets[:, 1], facet_names), "")
            if self.points.shape[1] == 2
            else Polyhedron(self.points[self.cells], facets, facet_names)
        )
        super().__init__(self._shape.lower, self._shape.upper, self.topology.name)
        self.chart_names = self._shape.chart_names
        self.slit_meshes: dict[Names, Mesh] = {}  # the cache of `add_slits`
        return facets

    @classmethod
    def read(cls, path: str | os.PathLike[str], name: str | None = None) -> "Mesh":
        """Read a mesh file, and split its quadrilaterals, pyramids, prisms and hexahedra into simplices.

        Args:
            path: A file of Gmsh, Abaqus, Medit, SU2 or Salome, or of another format that meshio reads.
            name: The name of the whole boundary.

        Returns:
            The mesh, with the file's facet groups as boundary parts and its cell groups as regions.
        """
        points, cells, boundaries, regions = read_arrays(path)
        try:
            return cls(points, cells, name, boundaries=boundaries, regions=regions)
        except ValueError as error:
            raise ValueError(f"In `path` {os.fspath(path)!r}: {error}") from None

    def __repr__(self) -> str:
        return f"Mesh({len(self.cells)} {'triangles' if self.dimension == 2 else 'tetrahedra'})"

    @property
    def regions(self) -> list[str]:
        """List the names of the regions that have at least one cell in this mesh."""
        return [
            name for name, region_mask in self.topology.regions.items() if region_mask[self.cell_mask].any()
        ]

    @functools.cached_property
    def interior_parts(self) -> list[str]:
        """List the boundary names that have at least one facet between two cells of this mesh."""
        names = self.topology.find_interior_facets(self.cell_mask, self.topology.boundaries)[1]
        return sorted(Names().union(*names))

    def region(self, name: str) -> "Mesh":
        """Extract a region as a submesh.

        Args:
            name: One of `regions`.

        Returns:
            The submesh. Named facets on its boundary keep their names, including those on interfaces.
        """
        if not isinstance(name, str) or name not in self.regions:
            known_names = ", ".join(map(repr, self.regions)) or "none"
            raise ValueError(f"`name` is the unknown region {name!r}. The known regions are: {known_names}.")
        return self.build_submesh(self.cell_mask & self.topology.regions[name])

    def shares_topology_with(self, other: "Mesh") -> bool:
        """Return whether both meshes are submeshes of one topology."""
        return other.topology is self.topology

    def apply_set_operation(self, operator: str, other: "Mesh") -> "Mesh":
        """Apply the set operation `operator` ("-", "|" or "&") to two submeshes of one topology."""
        cell_mask = OPERATIONS[operator](self.cell_mask, other.cell_mask)
        if not cell_mask.any():
            raise EmptyDomainError
        return self.build_submesh(cell_mask)

    def build_submesh(self, cell_mask: np.ndarray) -> "Mesh":
        """Build the submesh that `cell_mask`, a Boolean mask over all cells of the topology, selects."""
        return Mesh.from_topology(self.topology, cell_mask)

    @staticmethod
    def from_topology(topology: Topology, cell_mask: np.ndarray) -> "Mesh":
        """Build the mesh of the cells of a validated `topology` that the Boolean `cell_mask` selects."""
        submesh = object.__new__(Mesh)
        submesh.topology = topology
        submesh._initialize_shape(cell_mask)
        return submesh

    def inside(self, points: np.ndarray) -> np.ndarray:
        return self._shape.inside(points)

    def is_near_boundary(self, points: np.ndarray, tolerance: float) -> np.ndarray:
        return self._shape.is_near_boundary(points, tolerance)

    @functools.cached_property
    def outline(self) -> Curves:
        return self._shape.outline

    def _interior_charts(self) -> list[Chart]:
        return self._shape.interior_charts()

    def _boundary_charts(self) -> list[Chart]:
        return self._shape.boundary_charts()
