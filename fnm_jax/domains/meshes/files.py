"""This module reads a mesh file, and converts its elements and groups to the arguments of `Mesh`."""

import dataclasses
import os
from pathlib import Path
from typing import Any

import numpy as np

from fnm_jax.domains.meshes.elements import ElementBlock, Groups, MeshFile, MeshFileError
from fnm_jax.domains.meshes.formats.abaqus import read_abaqus
from fnm_jax.domains.meshes.formats.med import read_med
from fnm_jax.domains.meshes.formats.meshio_adapter import read_with_meshio
from fnm_jax.domains.meshes.formats.msh import is_gmsh_file, read_gmsh
from fnm_jax.domains.meshes.formats.stl import read_stl
from fnm_jax.domains.meshes.formats.text import read_medit, read_off, read_su2
from fnm_jax.domains.meshes.splitting import compute_edge_keys, split_elements
from fnm_jax.domains.meshes.topology import LOCAL_FACETS
from fnm_jax.domains.proximity import label_rows, merge_close_points
from fnm_jax.domains.shape import compute_tolerance
from fnm_jax.inputs import arguments

# The formats for which meshio loses groups or rejects valid files.
READER_BY_SUFFIX = {
    ".inp": read_abaqus,
    ".med": read_med,
    ".mesh": read_medit,
    ".off": read_off,
    ".stl": read_stl,
    ".su2": read_su2,
}
# A complete mesh may have an unused reference node. More unused nodes indicate missing elements.
MAX_UNUSED_NODES = 1


def read_arrays(path: Any) -> tuple[np.ndarray, np.ndarray, Groups, Groups]:
    """Read a mesh file as a simplicial mesh.

    Returns:
        The arguments `points`, `cells`, `boundaries` and `regions` of `Mesh`.

    Raises:
        ValueError: If the file is malformed, truncated, or of an unsupported format.
        ModuleNotFoundError: If the format needs a package that is not installed.
    """
    path = Path(arguments.validate_instance("path", path, str | os.PathLike, "a file's path"))
    try:
        return _convert_to_simplices(_parse_file(path))
    except MeshFileError as error:
        raise ValueError(f"`path` {str(path)!r} {error}") from error.__cause__
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"Reading `path` {str(path)!r} needs the package {error.name}. Run `pip install {error.name}`.",
            name=error.name,
        ) from error


def _parse_file(path: Path) -> MeshFile:
    with path.open("rb") as file:
        header = file.read(1024)
    if not header:
        raise MeshFileError("is empty.")
    reader = (
        read_gmsh if is_gmsh_file(header) else READER_BY_SUFFIX.get(path.suffix.lower(), read_with_meshio)
    )
    try:
        return reader(path)
    except MeshFileError:
        raise
    except (ValueError, LookupError, OverflowError) as error:
        raise MeshFileError(f"is not a valid {path.suffix} file: {error}.") from error


def _convert_to_simplices(contents: MeshFile) -> tuple[np.ndarray, np.ndarray, Groups, Groups]:
    blocks = [block for block in contents.blocks if len(block.nodes)]
    dimension = max((block.shape.dimension for block in blocks), default=0)
    if dimension < 2:
        raise MeshFileError(
            "has no 2D or 3D elements. If a model has physical groups, Gmsh saves only their elements: "
            "add the surface or volume to a physical group too."
        )
    points = _validate_points(contents.points, blocks, dimension)
    # Splitting and the comparison of facets need equal indices for coincident points.
    used_points = points[np.concatenate([block.corners.ravel() for block in blocks])]
    representatives = merge_close_points(points, compute_tolerance(used_points))
    blocks = [dataclasses.replace(block, nodes=representatives[block.corners]) for block in blocks]
    edge_keys = compute_edge_keys(blocks)
    points, cells, regions = _collect_simplices(points, blocks, dimension, edge_keys)
    points, facets, facet_groups = _collect_simplices(points, blocks, dimension - 1, edge_keys)

    cell_facets = cells[:, LOCAL_FACETS[dimension]].reshape(-1, dimension)
    labels = label_rows(np.sort(np.concatenate([cell_facets, facets]), axis=1))
    cell_facet_labels, facet_labels = np.split(labels, [len(cell_facets)])
    cell_counts = np.bincount(cell_facet_labels, minlength=len(labels))
    if contents.ends_in_elements:
        is_boundary = cell_counts[cell_facet_labels] == 1
        is_listed = np.isin(cell_facet_labels[is_boundary], facet_labels)
        _check_for_missing_elements(contents, cell_facets[is_boundary], is_listed)

    boundaries = {}
    for name, indices in facet_groups.items():
        is_attached = cell_counts[facet_labels[indices]] > 0
        if not is_attached.all() and name not in contents.automatic_groups:
            center = points[facets[indices[~is_attached][0]]].mean(axis=0)
            raise MeshFileError(
                f"has an element of group {name!r} at {center.tolist()} that is not a facet of any cell. "
                "In Gmsh, add every surface or volume to a physical group, and embed interior curves and "
                "surfaces in it."
            )
        if is_attached.any():
            boundaries[name] = facets[indices[is_attached]]
    return points, cells, boundaries, regions


def _validate_points(points: np.ndarray, blocks: list[ElementBlock], dimension: int) -> np.ndarray:
    """Return `points` in float64, after checking that they are finite and include every node of `blocks`."""
    points = np.asarray(points, float)
    if points.ndim != 2 or not dimension <= points.shape[1] <= 3:
        raise MeshFileError(f"has {dimension}D elements, but coordinates of shape {points.shape}.")
    invalid_points = points[~np.isfinite(points).all(axis=1)]
    if len(invalid_points):
        raise MeshFileError(f"has a node with the non-finite coordinates {invalid_points[0].tolist()}.")
    for block in blocks:
        invalid_indices = block.nodes[(block.nodes < 0) | (block.nodes >= len(points))]
        if len(invalid_indices):
            raise MeshFileError(
                f"has {len(points)} nodes, but an element has the zero-based index {invalid_indices[0]}."
            )
    return points


def _collect_simplices(
    points: np.ndarray, blocks: list[ElementBlock], dimension: int, edge_keys: np.ndarray
) -> tuple[np.ndarray, np.ndarray, Groups]:
    """Split all elements of `dimension`.

    Returns:
        `points` followed by any added points, the simplices, and the indices of the simplices in each group.
    """
    simplex_arrays = [np.empty((0, dimension + 1), int)]
    groups: dict[str, list[np.ndarray]] = {}
    offset = 0
    for block in blocks:
        if block.shape.dimension != dimension:
            continue
        points, simplices, parents = split_elements(points, block, edge_keys)
        for name, rows in block.groups.items():
            if len(rows):
                groups.setdefault(name, []).append(offset + np.flatnonzero(np.isin(parents, rows)))
        simplex_arrays.append(simplices)
        offset += len(simplices)
    return points, np.concatenate(simplex_arrays), {name: np.concatenate(groups[name]) for name in groups}


def _check_for_missing_elements(contents: MeshFile, boundary: np.ndarray, is_listed: np.ndarray) -> None:
    """Reject a file whose topology shows that its final list of elements is incomplete.

    Args:
        contents: The file.
        boundary: The facets that belong to exactly one cell, of shape (facet_count, d).
        is_listed: Whether the file has each of these facets as an element.
    """
    is_used = np.zeros(len(contents.points), bool)
    for block in contents.blocks:
        is_used[block.nodes] = True
    # Meshers number construction points, such as the centers of arcs, before the nodes that they generate.
    unused_count = np.count_nonzero(~is_used[len(is_used) // 2 :])
    # On a manifold boundary, each vertex in 2D and each edge in 3D belongs to exactly two facets.
    ridges = (
        boundary.reshape(-1, 1) if boundary.shape[1] == 2 else boundary[:, LOCAL_FACETS[2]].reshape(-1, 2)
    )
    non_manifold_count = 0
    if not is_listed.all():
        non_manifold_count = np.count_nonzero(np.bincount(label_rows(np.sort(ridges, axis=1))) > 2)
    # Gmsh uses every node that it generates, so in its files one unused node is enough.
    is_strict = contents.has_gmsh_entities and not is_listed.all()
    if is_strict and is_listed.any():
        evidence = f"{np.count_nonzero(~is_listed)} boundary facets lie on none of its boundary elements"
    elif non_manifold_count or unused_count > (0 if is_strict else MAX_UNUSED_NODES):
        evidence = (
            f"{np.count_nonzero(~is_used)} nodes belong to no element, and the boundary touches itself at "
            f"{non_manifold_count} locations"
        )
    else:
        return
    raise MeshFileError(
        f"appears to be truncated: it ends in a list of elements, and {evidence}. If the mesh is complete, "
        "save it in a format with terminators, such as .msh or .vtu."
    )
