"""Export of solutions to VTK files, for ParaView."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from fnm_jax.display import sampling
from fnm_jax.display.cells import SectionMesh
from fnm_jax.display.components import build_component_arrays, has_components, list_component_fields
from fnm_jax.display.sections import Section
from fnm_jax.domains.mesh import Mesh
from fnm_jax.domains.samples import Samples
from fnm_jax.storage.files import replace_atomically, validate_path

if TYPE_CHECKING:
    from fnm_jax.solution.solution import Solution

# meshio's format for each suffix. Older ParaView releases cannot read version 5.1 of the legacy format.
FILE_FORMATS = {".vtu": "vtu", ".vtk": "vtk42"}
# meshio's cell type for each number of corners.
CELL_TYPES = {1: "vertex", 2: "line", 3: "triangle", 4: "tetra", 8: "hexahedron"}
# A vertex is singular if perturbing it changes u by more than this fraction of the range of u.
SINGULAR_JUMP_FRACTION = 0.1
# This many vertices with the smallest values, and as many with the largest, are tested for a singularity.
EXTREME_VERTEX_COUNT = sampling.CHUNK_POINT_COUNT // 2


def export(u: Solution, path: Any, *, axes: Any = None, at: Any = None, resolution: Any = None) -> None:
    """Write `u`, its gradient and any moments or stresses as point data on a mesh of the domain.

    Args:
        u: the solution.
        path: a file name that ends in .vtu or .vtk. An existing file is replaced atomically.
        axes: the one or two axes of a slice; required above three dimensions. `Samples` are projected
            instead, on up to three axes.
        at: a point of shape (d,) on the slice.
        resolution: the approximate number of cells along each axis. If None, a `Mesh` keeps its cells.
    """
    import meshio

    path = validate_path(path)
    if path.suffix.lower() not in FILE_FORMATS:
        raise ValueError(f"`path` must end in .vtu or .vtk, not {path.name!r}.")
    domain = sampling.validate_solution(u).domain
    if axes is None and domain.dimension > 3:
        raise ValueError(
            f"A VTK file has at most 3 dimensions, but the domain has {domain.dimension}. "
            "Pass `axes`, such as (0, 1), to select a slice."
        )
    max_axis_count = 3 if axes is None or domain.dimension == 3 or isinstance(domain, Samples) else 2
    section = sampling.select_section(u, axes, at, max_axis_count)
    if not len(section.fixed_axes):
        section = section._replace(axes=sorted(section.axes))
    if isinstance(domain, Samples):
        if resolution is not None:
            raise ValueError(
                f"`resolution` must be None on Samples, which are written as vertices; got {resolution!r}."
            )
        points = evaluation_points = domain.points
        cells = np.arange(len(points))[:, None]
        jets = sampling.evaluate_jets(u, points, 1)
    else:
        mesh = _build_export_mesh(u, section, resolution)
        points = section.embed_coordinates(mesh.vertices)
        cells = mesh.cells
        evaluation_points, jets = _evaluate_at_vertices(u, section, mesh)
    file_axes = section.axes if domain.dimension > 3 else slice(None)
    jets = np.concatenate([jets[:, :1], jets[:, 1:][:, file_axes]], axis=1)
    arrays = (
        build_component_arrays(u, jets) if has_components(u) else {"u": jets[:, 0], "gradient": jets[:, 1:]}
    )
    point_data: dict[str, Any] = {
        name: _pad_to_3d(array) if array.ndim > 1 else array for name, array in arrays.items()
    }
    if u.history.materials is not None:
        names = (name for name in list_component_fields(u) if str(name).startswith(("S", "von_mises")))
        point_data |= {
            str(name): sampling.build_field(u, name).evaluate(evaluation_points).astype(float)
            for name in names
        }
    if sampling.has_moments(u):
        moments = sampling.evaluate_in_chunks(u.moments, evaluation_points).astype(float)
        point_data |= {name: moments[:, *index] for name, index in sampling.MOMENT_INDICES.items()}
    file_mesh = meshio.Mesh(
        _pad_to_3d(points[:, file_axes]), [(CELL_TYPES[cells.shape[1]], cells)], point_data
    )
    file_format = FILE_FORMATS[path.suffix.lower()]
    with replace_atomically(path) as temporary_path:
        meshio.write(temporary_path, file_mesh, file_format)


def _build_export_mesh(u: Solution, section: Section, resolution: Any) -> SectionMesh:
    """Reuse the cells of an unsliced `Mesh` if `resolution` is None, and otherwise mesh the section."""
    domain = section.domain
    if not isinstance(domain, Mesh) or resolution is not None or len(section.fixed_axes):
        return sampling.build_solution_mesh(u, section, resolution, 1)
    used_vertices, cells = np.unique(domain.cells, return_inverse=True)
    labels = np.zeros(len(domain.cells), int)
    return SectionMesh(domain.points[used_vertices], cells.reshape(domain.cells.shape), labels)


def _evaluate_at_vertices(u: Solution, section: Section, mesh: SectionMesh) -> tuple[np.ndarray, np.ndarray]:
    """Evaluate `u` and its gradient for each vertex of `mesh`.

    An interface vertex that belongs to the adjacent subdomain is perturbed into its cell. A singular vertex
    is replaced by a cell centroid, since one very large value would dominate ParaView's color range.

    Returns:
        The evaluation points, of shape (vertex, d), and the jets there, of shape (vertex, 1 + d).
    """
    points = section.embed_coordinates(mesh.vertices)
    perturbed = section.embed_coordinates(mesh.perturb_vertices())
    partition = u.network.subdomains
    if partition is not None:
        same_subdomain = partition.labels(points) == partition.labels(perturbed)
        points = np.where(same_subdomain[:, None], points, perturbed)
    jets = sampling.evaluate_jets(u, points, 1)
    get_values = lambda jets: np.linalg.norm(jets[:, 0], axis=1) if jets.ndim > 2 else jets[:, 0]
    value_order = get_values(jets).argsort()
    extremes = np.union1d(value_order[:EXTREME_VERTEX_COUNT], value_order[-EXTREME_VERTEX_COUNT:])
    perturbed_values = get_values(sampling.evaluate_jets(u, perturbed[extremes], 1))
    jumps = abs(get_values(jets[extremes]) - perturbed_values)
    is_regular = jumps <= SINGULAR_JUMP_FRACTION * np.ptp(perturbed_values)
    singular = extremes[~is_regular]
    if len(singular):
        centroids = section.embed_coordinates(mesh.vertices + mesh.compute_centroid_offsets())
        points[singular] = centroids[singular]
        jets[singular] = sampling.evaluate_jets(u, points[singular], 1)
    return points, jets


def _pad_to_3d(vectors: np.ndarray) -> np.ndarray:
    """Pad `vectors` of shape (n, k) with zeros to shape (n, 3)."""
    return np.pad(vectors, [(0, 0), (0, 3 - vectors.shape[1])])
