"""This module reads the remaining formats through meshio, and checks and completes its result."""

import contextlib
import io
import re
import tempfile
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from fnm_jax.domains.meshes.elements import (
    FACE_SHAPE_BY_CORNER_COUNT,
    HEXAHEDRON,
    LINE,
    PRISM,
    PYRAMID,
    QUADRILATERAL,
    TETRAHEDRON,
    TRIANGLE,
    VERTEX,
    ElementBlock,
    ElementShape,
    MeshFile,
    MeshFileError,
    TruncatedFileError,
    build_tagged_file,
)
from fnm_jax.domains.meshes.formats.text import read_text

# By meshio's cell type, in lower case and without its node count or its prefix "VTK_LAGRANGE_".
SHAPE_BY_CELL_TYPE = {
    "vertex": VERTEX,
    "line": LINE,
    "curve": LINE,
    "triangle": TRIANGLE,
    "quad": QUADRILATERAL,
    "quadrilateral": QUADRILATERAL,
    "tetra": TETRAHEDRON,
    "tetrahedron": TETRAHEDRON,
    "pyramid": PYRAMID,
    "wedge": PRISM,
    "hexahedron": HEXAHEDRON,
}
# The cell arrays that hold group tags, in order of preference.
TAG_ARRAYS = (
    "gmsh:physical",
    "CellEntityIds",
    "medit:ref",
    "nastran:ref",
    "netgen:index",
    "tetgen:ref",
    "ugrid:ref",
    "su2:tag",
    "avsucd:material",
    "MaterialIDs",
)
# An integer cell array of any other name holds tags only if it has at most this many distinct values.
MAX_INFERRED_TAG_COUNT = 256
NASTRAN_SUFFIXES = (".bdf", ".fem", ".nas")
# By suffix, a pattern that identifies the format, and the terminator that must follow its last match.
TERMINATORS = {
    ".dato": (rb"\$COOR", "$END STRUCTURE"),
    ".post": (rb"\$COOR", "$END STRUCTURE"),
    ".vol": (rb"mesh3d", "endmesh"),
    ".vtu": (rb"<VTKFile", "</VTKFile>"),
    ".xdmf": (rb"<Xdmf", "</Xdmf>"),
    ".xmf": (rb"<Xdmf", "</Xdmf>"),
    ".xml": (rb"<dolfin", "</dolfin>"),
} | dict.fromkeys(NASTRAN_SUFFIXES, (rb"(?m)^GRID", "ENDDATA"))
# By suffix, the parsers of meshio that never return if the file ends early.
UNBOUNDED_PARSERS = {".dat": "tecplot", ".mdpa": "mdpa", ".msh": "ansys", ".ply": "ply", ".tec": "tecplot"}
MAX_EMPTY_READS = 100  # consecutive reads at the end of a file


def read_with_meshio(path: Path) -> MeshFile:
    """Read a file through meshio. Its cell sets and integer cell tags are the groups."""
    suffix = path.suffix.lower()
    content = path.read_bytes()
    if suffix == ".msh" and not content.lstrip().startswith(b"("):
        raise MeshFileError("is not a mesh file of Gmsh or Ansys: it does not start with $MeshFormat or '('.")
    _check_for_truncation(suffix, content)
    mesh = _call_meshio(path, content)
    # meshio skips VTK cells of unknown types, and all but the last piece of a file.
    count_pattern = {".vtk": rb"(?im)^CELL_TYPES\s+(\d+)", ".vtu": rb"NumberOfCells=[\"']\s*(\d+)"}.get(
        suffix
    )
    declared_count = sum(map(int, re.findall(count_pattern, content))) if count_pattern else 0
    cell_count = sum(map(len, mesh.cells))
    if cell_count < declared_count:
        raise MeshFileError(
            f"declares {declared_count} cells, of which meshio reads {cell_count}. Save it as one piece of "
            "triangles, quadrilaterals, tetrahedra, pyramids, prisms or hexahedra."
        )
    blocks = [ElementBlock(_get_shape(block), np.asarray(block.data, int)) for block in mesh.cells]
    for name, row_arrays in mesh.cell_sets.items():
        for block, rows in zip(blocks, row_arrays, strict=False):
            if rows is not None and not name.startswith("gmsh:"):
                block.groups[name] = np.asarray(rows, int)
    contents = _apply_tags(mesh, blocks)
    contents.ends_in_elements = suffix == ".obj" or (suffix == ".f3grid" and b"GROUP " not in content)
    return contents


def _call_meshio(path: Path, content: bytes) -> Any:
    """Return meshio's mesh, and turn each of its failures into a `MeshFileError`."""
    from meshio._mesh import topological_dimension  # slow to import, and not always needed

    # meshio's readers produce these cell types, but its table of dimensions lacks them.
    topological_dimension.update(wedge15=3, pyramid13=3, triangle7=2)
    # On a bad file meshio prints the reason and exits, or raises whatever its parser ran into.
    output = io.StringIO()
    with (
        contextlib.redirect_stdout(output),
        contextlib.redirect_stderr(io.StringIO()),
        warnings.catch_warnings(action="ignore"),
    ):
        try:
            return _parse_repaired_input(path, content)
        except (ImportError, MemoryError, MeshFileError):
            raise
        except (Exception, SystemExit) as error:
            if path.suffix.lower() == ".vtk":
                _check_last_vtk_attribute(content)
            reason = output.getvalue().strip() if isinstance(error, SystemExit) else str(error)
            raise MeshFileError(
                f"is not a mesh file that meshio can read{f' ({reason})' if reason else ''}."
            ) from error


def _parse_repaired_input(path: Path, content: bytes) -> Any:
    """Pass the file to meshio in a form on which its parser succeeds or terminates."""
    import meshio

    suffix = path.suffix.lower()
    if suffix in NASTRAN_SUFFIXES and b"GRID" in content and b"BEGIN BULK" not in content:
        # Gmsh writes only the bulk data, without the line that meshio searches for.
        return meshio.read(io.StringIO(f"BEGIN BULK\n{read_text(path)}\nENDDATA\n"), "nastran")
    if suffix == ".vtk" and not content.endswith(b"\n"):
        # Gmsh omits the newline that meshio requires after the last binary array.
        with tempfile.TemporaryDirectory() as directory:
            terminated_path = Path(directory, path.name)
            terminated_path.write_bytes(content + b"\n")
            return meshio.read(terminated_path)
    if suffix in UNBOUNDED_PARSERS:
        with _BoundedReader(io.FileIO(path)) as file:
            is_text = UNBOUNDED_PARSERS[suffix] == "tecplot"
            stream = io.TextIOWrapper(file, "utf-8-sig", "replace") if is_text else file
            return meshio.read(stream, UNBOUNDED_PARSERS[suffix])
    return meshio.read(path)


class _BoundedReader(io.BufferedReader):
    """A file that raises an error if a parser keeps reading at its end."""

    _empty_read_count = 0

    def read(self, size: int | None = -1, /) -> bytes:
        return self._count_empty_reads(super().read(size))

    def read1(self, size: int = -1, /) -> bytes:
        return self._count_empty_reads(super().read1(size))

    def readline(self, size: int | None = -1, /) -> bytes:
        return self._count_empty_reads(super().readline(size))

    def _count_empty_reads(self, data: bytes) -> bytes:
        self._empty_read_count = 0 if data else self._empty_read_count + 1
        if self._empty_read_count > MAX_EMPTY_READS:
            raise MeshFileError("ends where its format requires more data.")
        return data


def _get_shape(block: Any) -> ElementShape:
    if block.type == "polygon" and block.data.shape[1] in FACE_SHAPE_BY_CORNER_COUNT:
        return FACE_SHAPE_BY_CORNER_COUNT[block.data.shape[1]]
    cell_type = block.type.lower().removeprefix("vtk_lagrange_").rstrip("0123456789")
    if cell_type not in SHAPE_BY_CELL_TYPE:
        raise MeshFileError(
            f"has cells of type {block.type!r}, which is not supported. "
            "Use triangles, quadrilaterals, tetrahedra, pyramids, prisms or hexahedra."
        )
    return SHAPE_BY_CELL_TYPE[cell_type]


def _find_tag_array(cell_data: dict[str, list[np.ndarray]]) -> str | None:
    """Return the name of the cell array with the group tags: a known one, or else the only candidate."""
    for name in TAG_ARRAYS:
        if name in cell_data:
            return name
    candidates = [
        name
        for name, arrays in cell_data.items()
        if ":" not in name
        and not name.startswith("vtk")
        and all(array.dtype.kind in "iu" and array.size == len(array) for array in arrays)
        and len(np.unique(np.concatenate(arrays, axis=None))) <= MAX_INFERRED_TAG_COUNT
    ]
    return candidates[0] if len(candidates) == 1 else None


def _apply_tags(mesh: Any, blocks: list[ElementBlock]) -> MeshFile:
    """Return the file's contents, with a group for each tag."""
    array_name = _find_tag_array(mesh.cell_data) if blocks else None
    if array_name is None:
        return MeshFile(mesh.points, blocks)
    tags = [np.ravel(array).astype(int) for array in mesh.cell_data[array_name]]
    if array_name == "CellEntityIds":
        # Gmsh writes -1 for group 1 reversed, and also for no group. It saves elements without a group only
        # if it saves everything, and then the geometry's points are among them.
        vertex_tags = [tag for block, tag in zip(blocks, tags, strict=True) if block.shape == VERTEX]
        if any(-1 in tag for tag in vertex_tags) or all((tag == -1).all() for tag in tags):
            tags = [np.where(tag == -1, 0, tag) for tag in tags]
    if array_name in ("gmsh:physical", "CellEntityIds", "medit:ref"):
        tags = [abs(tag) for tag in tags]
    contents = build_tagged_file(mesh.points, blocks, tags)
    if array_name in ("gmsh:physical", "CellEntityIds"):
        for block in blocks:
            block.groups.pop("0", None)
    # Conversions from MSH, and Netgen's files, keep each name as the field data (tag, dimension).
    for name, key in mesh.field_data.items():
        for block in blocks:
            if np.shape(key) == (2,) and key[1] == block.shape.dimension and str(key[0]) in block.groups:
                block.groups[name] = block.groups.pop(str(key[0]))
    return contents


def _check_for_truncation(suffix: str, content: bytes) -> None:
    """Reject a file that ends early. meshio would read a part of the mesh, or never return."""
    if suffix in TERMINATORS:
        pattern, terminator = TERMINATORS[suffix]
        last_start = max((match.end() for match in re.finditer(pattern, content)), default=None)
        if last_start and terminator.lower().encode() not in content[last_start:].lower():
            raise TruncatedFileError(f"it ends without {terminator}")
    elif suffix == ".vtk" and re.search(rb"(?im)^DATASET\s+UNSTRUCTURED_GRID", content):
        header = re.search(rb"(?im)^CELL_TYPES\s+(\d+)[^\n]*\n", content)
        if header is None:
            raise TruncatedFileError("it ends before its CELL_TYPES section")
        _check_vtk_array(content, header.end(), int(header[1]), "CELL_TYPES")
    elif suffix == ".msh" and b"\0" not in content and content.count(b"(") > content.count(b")"):
        raise TruncatedFileError("it ends inside a parenthesized section")


def _check_vtk_array(content: bytes, start: int, expected_count: int, section: str) -> None:
    """Reject a legacy VTK file with fewer than `expected_count` values after the offset `start`."""
    is_binary = re.search(rb"(?im)^BINARY\s*$", content[:1024])
    count = (len(content) - start) // 4 if is_binary else len(content[start:].split())
    if count < expected_count:
        raise TruncatedFileError(f"its {section} section declares {expected_count} values and has {count}")


def _check_last_vtk_attribute(content: bytes) -> None:
    """Reject a legacy VTK file that ends inside a scalar attribute."""
    sections = list(re.finditer(rb"(?m)^((?:CELL|POINT)_DATA)\s+(\d+)", content))
    if sections:
        section = sections[-1]
        headers = re.compile(rb"(?m)^(?:LOOKUP_TABLE .*|\S+ \d+ \d+ [a-z]\w+\s*)$").finditer(
            content, section.end()
        )
        start = max((header.end() for header in headers), default=section.end())
        _check_vtk_array(content, start, int(section[2]), section[1].decode())
