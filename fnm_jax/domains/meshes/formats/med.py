"""This module reads the MED format of Salome, which is stored in HDF5.

meshio misreads the interlaced arrays of MED 6, and rejects families without groups and several second-order
elements.
"""

import importlib
import re
from pathlib import Path
from typing import Any

import numpy as np

from fnm_jax.domains.meshes.elements import (
    SHAPE_BY_NODE_COUNT,
    ElementBlock,
    MeshFile,
    MeshFileError,
    TruncatedFileError,
    group_by_tag,
)

DIMENSION_BY_ELEMENT_TYPE = {
    element_type: dimension
    for dimension, element_types in enumerate(
        ["PO1", "SE2 SE3 SE4", "TR3 TR6 TR7 QU4 QU8 QU9", "TE4 T10 PY5 P13 PE6 P15 P18 HE8 H20 H27"]
    )
    for element_type in element_types.split()
}
# The attribute ILC of an array that is stored by rows. An array without it is stored by columns.
FULL_INTERLACE = 0
# Gmsh's name for a physical group that it knows only by dimension and tag.
GMSH_NUMBERED_GROUP = re.compile(r"G_(\d)D_(-?)(\d+)")


def read_med(path: Path) -> MeshFile:
    """Read the only mesh of a MED file, with its element groups."""
    h5py = importlib.import_module("h5py")  # only this format needs it
    try:
        with h5py.File(path, "r") as file:
            return _read_mesh(file)
    except OSError as error:
        if "truncated file" in str(error):
            raise TruncatedFileError("it is shorter than its HDF5 header declares") from error
        raise MeshFileError(f"is not a mesh file in MED format: {error}.") from error


def _read_mesh(file: Any) -> MeshFile:
    mesh_names = list(file["ENS_MAA"])
    if len(mesh_names) != 1:
        raise MeshFileError(f"must have exactly one mesh, but has {mesh_names}. Export one mesh to a file.")
    mesh = file["ENS_MAA"][mesh_names[0]]
    families = mesh.get("FAS") or file.get(f"FAS/{mesh_names[0]}", {})
    if "NOE" not in mesh:
        if len(mesh) != 1:
            raise MeshFileError(f"must have a mesh with exactly one time step, but has {len(mesh)}.")
        (mesh,) = mesh.values()
    group_names = {
        int(family.attrs["NUM"]): [
            name.tobytes().partition(b"\0")[0].decode(errors="replace").strip()
            for name in family["GRO/NOM"][()]
        ]
        for family in families.get("ELEME", {}).values()
        if "GRO" in family
    }
    blocks = []
    for element_type, elements in mesh.get("MAI", {}).items():
        if element_type not in DIMENSION_BY_ELEMENT_TYPE:
            raise MeshFileError(f"has elements of MED type {element_type!r}, which is not supported.")
        nodes = _read_rows(elements["NOD"]).astype(int) - 1
        block = ElementBlock(
            SHAPE_BY_NODE_COUNT[DIMENSION_BY_ELEMENT_TYPE[element_type], nodes.shape[1]], nodes
        )
        for family, rows in group_by_tag(np.asarray(elements.get("FAM", []), int)).items():
            for name in group_names.get(family, []):
                block.groups[name] = np.append(block.groups.get(name, rows[:0]), rows)
        blocks.append(block)
    _merge_reversed_groups(blocks)
    return MeshFile(_read_rows(mesh["NOE/COO"]), blocks)


def _read_rows(dataset: Any) -> np.ndarray:
    """Return a flat dataset as a matrix with one row for each node or element."""
    order = "C" if dataset.attrs.get("ILC") == FULL_INTERLACE else "F"
    return dataset[()].reshape(dataset.attrs["NBR"], -1, order=order)


def _merge_reversed_groups(blocks: list[ElementBlock]) -> None:
    """Merge each group G_1D_-2, in which Gmsh puts the reversed entities of group 2, into G_1D_2.

    If group 2 has a name, the file does not record which, so it is rejected.
    """
    for block in blocks:
        names = {
            name
            for other in blocks
            if other.shape.dimension == block.shape.dimension
            for name in other.groups
        }
        for name in list(block.groups):
            match = GMSH_NUMBERED_GROUP.fullmatch(name)
            if not match or not match[2]:
                continue
            target = name.replace("-", "")
            if target not in names and not all(map(GMSH_NUMBERED_GROUP.fullmatch, names)):
                raise MeshFileError(
                    f"has the group {name!r}: Gmsh saved the reversed entities of physical group {match[3]} "
                    "without the group's name. Remove the minus signs from that group, or save it as .msh."
                )
            rows = block.groups.pop(name)
            block.groups[target] = np.append(block.groups.get(target, rows[:0]), rows)
