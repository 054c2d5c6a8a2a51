"""The mesh of a section, on which plots are drawn and solutions are exported."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fnm_jax.display import grids
from fnm_jax.display.sections import Section, contains_points
from fnm_jax.domains.domain import Domain
from fnm_jax.domains.proximity import label_rows, merge_close_points
from fnm_jax.domains.shape import compute_tolerance
from fnm_jax.runtime.compiled import get_machine_epsilon


class SectionMesh(NamedTuple):
    """Cells that cover a section. Subdomains share no vertex, so a field may be discontinuous across them."""

    vertices: np.ndarray  # (vertex, axis): coordinates along the section's axes
    cells: np.ndarray  # (cell, corner): vertex indices
    labels: np.ndarray  # (cell,): subdomain indices

    def compute_centroid_offsets(self) -> np.ndarray:
        """Compute the vector from each vertex to the centroid of its largest adjacent cell."""
        corners = self.vertices[self.cells]
        corner_offsets = corners.mean(axis=1, keepdims=True) - corners
        size_order = np.linalg.det(corner_offsets.mT @ corner_offsets).argsort()
        offsets = np.zeros_like(self.vertices)
        offsets[self.cells[size_order]] = corner_offsets[size_order]
        return offsets

    def perturb_vertices(self) -> np.ndarray:
        """Return the vertices moved slightly into a cell, off any singularity or subdomain interface."""
        return self.vertices + 64 * np.sqrt(get_machine_epsilon()) * self.compute_centroid_offsets()


def build_section_mesh(
    section: Section,
    resolution: int,
    regions: Sequence[Domain] = (),
    label_points: grids.LabelFunction | None = None,
) -> SectionMesh:
    """Mesh a section with segments, triangles or hexahedra.

    Args:
        section: the section, with one to three axes.
        resolution: the approximate number of cells along each axis.
        regions: shapes whose boundaries no cell may cross. In 3D they must be the subdomains themselves.
        label_points: maps points of shape (n, d) to subdomain indices of shape (n,). It may change only
            across the boundaries of `regions`. None stands for a single subdomain.

    Returns:
        The mesh of the cells inside the domain.
    """

    def label_coordinates(coordinates: np.ndarray) -> np.ndarray:
        """Return subdomain indices, with -1 outside the domain."""
        points = section.embed_coordinates(coordinates)
        inside = contains_points(section.domain, points)
        labels = np.where(inside, 0, -1)
        if label_points is not None and inside.any():
            labels[inside] = label_points(points[inside])
        return labels

    if len(section.axes) == 3:
        hexahedra = grids.build_hexahedra(regions or [section.domain], resolution)
        corners = np.concatenate(hexahedra)[..., section.axes]
        labels = np.repeat(np.arange(len(hexahedra)), list(map(len, hexahedra)))
    else:
        if len(section.axes) == 2:
            corners = grids.build_triangles(section, regions, resolution)
        else:
            corners = grids.build_line_segments(section, regions, label_coordinates, resolution)
        labels = label_coordinates(corners.mean(axis=1))
    inside = labels >= 0
    if not inside.any():
        raise section.build_empty_slice_error()
    return _merge_vertices(corners[inside], labels[inside])


def _merge_vertices(corners: np.ndarray, labels: np.ndarray) -> SectionMesh:
    """Build a mesh from `corners` (cell, corner, axis), merging coincident corners within each subdomain."""
    cell_count, corner_count, axis_count = corners.shape
    coordinates = corners.reshape(-1, axis_count)
    corner_labels = np.repeat(labels, corner_count)
    position_ids = label_rows(coordinates)
    if axis_count == 3:
        # Adjacent charts agree only up to rounding error.
        distinct = coordinates[np.unique(position_ids, return_index=True)[1]]
        position_ids = merge_close_points(distinct, compute_tolerance(coordinates))[position_ids]
    keys = corner_labels * len(coordinates) + position_ids
    _, first_indices, vertex_indices = np.unique(keys, return_index=True, return_inverse=True)
    return SectionMesh(coordinates[first_indices], vertex_indices.reshape(cell_count, corner_count), labels)
