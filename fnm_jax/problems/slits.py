"""Splitting of a mesh along its slits, so that the two sides of each lie in different subdomains.

The gradient of u jumps across a slit, which one network cannot represent. A slit that ends inside the domain
is extended by an ordinary interface.
"""

from collections.abc import Sequence

import numpy as np

from fnm_jax.domains.components import split_outline_by_loops
from fnm_jax.domains.curves import Curves, as_complex, as_points, build_segments
from fnm_jax.domains.domain import Domain
from fnm_jax.domains.mesh import Mesh
from fnm_jax.domains.meshes.simplices import compute_outward_normals
from fnm_jax.domains.meshes.slicing import slice_topology
from fnm_jax.domains.names import Names
from fnm_jax.domains.plane.arrangement import insert_cuts
from fnm_jax.domains.shape import Shape
from fnm_jax.domains.slit_mesh import SlitMesh
from fnm_jax.problems.partition import Partition, label_region_cells, split_domain

# In 3D, the slits that end inside the domain may lie in at most this many planes.
MAX_CUTTING_PLANES = 8
# A mesh point within this fraction of the domain size of a cutting plane is treated as a point of the plane.
RELATIVE_PLANE_TOLERANCE = 1e-6


def split_slit_mesh(domain: SlitMesh, regions: Sequence[Domain]) -> list[Domain]:
    """Split `domain` into subdomains along the boundaries of `regions` and along its slits."""
    return _split_triangles(domain, regions) if domain.dimension == 2 else _split_tetrahedra(domain, regions)


def _split_triangles(domain: SlitMesh, regions: Sequence[Domain]) -> list[Domain]:
    materials = Partition(domain, split_domain(domain.mesh, regions))
    corners = domain.points[domain.slit_facets]
    offsets = materials.interface_offset * compute_outward_normals(corners)
    left_labels, right_labels = (materials.labels(corners.mean(axis=1) + sign * offsets) for sign in (-1, 1))
    cuts = build_segments(corners[:, 0], corners[:, 1], domain.slit_facet_names)
    cuts += _build_extensions(domain, domain.slit_facets[left_labels == right_labels])
    subdomains = []
    for material in materials.subdomains:
        assert isinstance(material, Shape)
        outline = insert_cuts(material.outline, cuts, material.tolerance)
        subdomains += split_outline_by_loops(outline, f"a subdomain of {domain}", material.tolerance)
    return subdomains


def _build_extensions(domain: SlitMesh, facets: np.ndarray) -> Curves:
    """Return a ray out of the domain from each point at which an odd number of `facets` meet.

    All vertices then have an even degree, so that each facet separates two different faces.
    """
    positions = as_complex(domain.points)
    endpoints = facets.ravel()
    angles = np.angle(positions[facets[:, ::-1].ravel()] - positions[endpoints])
    vertices = np.flatnonzero(np.bincount(endpoints) % 2)
    directions = np.zeros(len(vertices), complex)
    for index, vertex in enumerate(vertices):
        # The ray bisects the widest sector, so at a tip it continues the facet.
        sorted_angles = np.sort(angles[endpoints == vertex])
        sectors = np.diff(sorted_angles, append=sorted_angles[0] + 2 * np.pi)
        directions[index] = np.exp(1j * (sorted_angles[sectors.argmax()] + sectors.max() / 2))
    starts = domain.points[vertices]
    return build_segments(
        starts, starts + 3 * domain.half_diagonal * as_points(directions), [Names()] * len(starts)
    )


def _split_tetrahedra(domain: SlitMesh, regions: Sequence[Domain]) -> list[Domain]:
    """Split the cells into connected sets, after slicing them by the plane of each slit that is open."""
    names = ", ".join(map(repr, sorted(domain.slit_names)))
    groups = label_region_cells(domain, regions)
    if groups is None:
        raise ValueError(
            f"With a condition on the interior surface {names}, data may be discontinuous only between "
            "regions of the mesh. Use a Piecewise whose regions come from `Mesh.region`."
        )
    topology, cell_mask = domain.topology, domain.cell_mask
    for _ in range(MAX_CUTTING_PLANES + 1):
        labels = topology.label_connected_cells(groups, domain.slit_names)
        open_facets = [
            topology.find_interior_facets(cell_mask & (labels == label), domain.slit_names)[0]
            for label in np.unique(labels[cell_mask])
        ]
        corners = topology.points[np.vstack(open_facets)[:1]]
        if not len(corners):
            return [Mesh.from_topology(topology, labels == label) for label in np.unique(labels[cell_mask])]
        normal = compute_outward_normals(corners)[0]
        heights = (topology.points - corners[0, 0]) @ normal
        heights[abs(heights) < RELATIVE_PLANE_TOLERANCE * domain.half_diagonal] = 0
        topology, parents = slice_topology(topology, heights)
        is_above = (topology.points[topology.cells].mean(axis=1) - corners[0, 0]) @ normal > 0
        groups, cell_mask = 2 * labels[parents] + is_above, cell_mask[parents]
    raise ValueError(
        f"The interior surface {names} has a condition, so it must separate the mesh, as a closed surface "
        f"does, or lie in at most {MAX_CUTTING_PLANES} planes. Otherwise it must lie on the boundary of a "
        "region of a Piecewise."
    )
