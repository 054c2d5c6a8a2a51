"""A mesh whose boundary charts include the named interior facets that have a condition."""

import functools
from collections.abc import Iterable

import numpy as np

from fnm_jax.domains.cell_chart import assign_allocation_weights
from fnm_jax.domains.curves import build_segments
from fnm_jax.domains.domain import Chart, Domain
from fnm_jax.domains.mesh import Mesh
from fnm_jax.domains.meshes.simplices import SimplexChart, compute_outward_normals
from fnm_jax.domains.names import Names, group_by_name
from fnm_jax.domains.plane.region import CurveChart
from fnm_jax.domains.proximity import RectangleTree

# A point within this many tolerances of a facet lies on it.
FACET_DISTANCE_IN_TOLERANCES = 8


class SlitMesh(Mesh):
    """A mesh with slits: interior facets that follow the exterior ones in `boundary_charts`.

    A slit is covered once, and the sign of its normal is arbitrary.

    Attributes:
        mesh: The same mesh without slits.
        slit_names: The names of `mesh.interior_parts` that are slits.
        slit_facets: Indices into `points`, of shape (facet_count, d).
        slit_facet_names: The subset of `slit_names` of each facet.
    """

    def __init__(self, mesh: Mesh, slit_names: Names) -> None:
        self.topology = mesh.topology
        self._initialize_shape(mesh.cell_mask)
        self.mesh = mesh
        self.slit_names = slit_names
        self.slit_facets, self.slit_facet_names = mesh.topology.find_interior_facets(
            mesh.cell_mask, slit_names
        )
        self._corners = self.points[self.slit_facets]
        self._edges = self._corners[:, 1:] - self._corners[:, :1]
        self._inverse_edges = np.linalg.pinv(self._edges)
        self._facet_groups = group_by_name(self.slit_facet_names)
        self.chart_names = [*mesh.chart_names, *self._facet_groups]
        self.slit_charts = tuple(range(len(mesh.chart_names), len(self.chart_names)))

    def _boundary_charts(self) -> list[Chart]:
        widths = self.upper - self.lower
        charts = list(self.mesh.boundary_charts())
        for indices in self._facet_groups.values():
            corners = self._corners[indices]
            if self.dimension == 2:
                segments = build_segments(corners[:, 0], corners[:, 1], self.slit_facet_names[indices])
                charts.append(CurveChart(segments, widths.max()))
            else:
                charts.append(SimplexChart(corners, widths))
        return assign_allocation_weights(charts)

    @functools.cached_property
    def _facet_tree(self) -> RectangleTree:
        projections = self._corners[..., :2]
        return RectangleTree(projections.min(axis=1), projections.max(axis=1))

    def _find_facets(self, points: np.ndarray) -> np.ndarray:
        """Return the index of the slit facet through each of `points`, shape (n, d), or −1."""
        tolerance = FACET_DISTANCE_IN_TOLERANCES * self.tolerance
        point_indices, facet_indices = self._facet_tree.query_overlaps(
            points[:, :2] - tolerance, points[:, :2] + tolerance
        )
        offsets = points[point_indices] - self._corners[facet_indices, 0]
        # Clamping the barycentric coordinates gives a point of the facet.
        coordinates = np.einsum("nd,nda->na", offsets, self._inverse_edges[facet_indices]).clip(min=0)
        coordinates /= coordinates.sum(axis=1, keepdims=True).clip(min=1)
        gaps = offsets - np.einsum("na,nad->nd", coordinates, self._edges[facet_indices])
        is_on_facet = np.linalg.norm(gaps, axis=1) <= tolerance
        facets = np.full(len(points), -1)
        facets[point_indices[is_on_facet]] = facet_indices[is_on_facet]
        return facets

    def find_slit_charts(self, points: np.ndarray) -> np.ndarray:
        """Return the index of the chart of the slit through each of `points`, shape (n, d), or −1."""
        facet_charts = np.full(len(self._corners) + 1, -1)
        for chart, indices in zip(self.slit_charts, self._facet_groups.values(), strict=True):
            facet_charts[indices] = chart
        return facet_charts[self._find_facets(points)]

    def is_on_charted_side(self, points: np.ndarray, normals: np.ndarray) -> np.ndarray:
        """Return whether `points` lie on a slit, and `normals` have the sign of its chart's normal."""
        facets = self._find_facets(points)
        return (facets >= 0) & (np.vecdot(normals, compute_outward_normals(self._corners[facets])) > 0)


def remove_slits[Kind: Domain](domain: Kind) -> Kind | Mesh:
    """Return the mesh of a `SlitMesh`, and any other `domain` unchanged."""
    return domain.mesh if isinstance(domain, SlitMesh) else domain


def add_slits(domain: Domain, names: Iterable[str]) -> Domain:
    """Return `domain` with those of `names` that have interior facets of a mesh as its only slits."""
    mesh = remove_slits(domain)
    if not isinstance(mesh, Mesh):
        return domain
    slit_names = Names(names).intersection(mesh.interior_parts)
    if not slit_names:
        return mesh
    # A domain is static data of a problem, so equal problems must get the same object.
    if slit_names not in mesh.slit_meshes:
        mesh.slit_meshes[slit_names] = SlitMesh(mesh, slit_names)
    return mesh.slit_meshes[slit_names]
