"""This module reads the Medit, SU2 and OFF formats, which are text with a count before each list.

meshio rejects second-order Medit and SU2 elements and Gmsh's OFF header, and drops SU2 marker names.
"""

import re
from pathlib import Path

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
    ElementBlock,
    MeshFile,
    MeshFileError,
    TruncatedFileError,
    build_tagged_file,
)

# A keyword may end in an order, as in TrianglesP2 or HexahedraQ2.
MEDIT_SHAPES = {
    "edges": LINE,
    "triangles": TRIANGLE,
    "quadrilaterals": QUADRILATERAL,
    "tetrahedra": TETRAHEDRON,
    "pyramids": PYRAMID,
    "prisms": PRISM,
    "pentahedra": PRISM,
    "hexahedra": HEXAHEDRON,
    "hexaedra": HEXAHEDRON,
}
MEDIT_KEYWORD = re.compile(r"(?<!\S)([a-z]{3,}\w*)")
# SU2 uses the cell types of VTK. Each has a shape and a node count.
SU2_ELEMENT_TYPES = {
    3: (LINE, 2),
    5: (TRIANGLE, 3),
    9: (QUADRILATERAL, 4),
    10: (TETRAHEDRON, 4),
    12: (HEXAHEDRON, 8),
    13: (PRISM, 6),
    14: (PYRAMID, 5),
    21: (LINE, 3),
    22: (TRIANGLE, 6),
    23: (QUADRILATERAL, 8),
    24: (TETRAHEDRON, 10),
    25: (HEXAHEDRON, 20),
    26: (PRISM, 15),
    27: (PYRAMID, 13),
    28: (QUADRILATERAL, 9),
    29: (HEXAHEDRON, 27),
    32: (PRISM, 18),
}
SU2_KEYWORD = re.compile(r"^[ \t]*(\w+)[ \t]*=(.*)", re.MULTILINE)


def read_text(path: Path) -> str:
    """Read a text file. Undecodable bytes can occur only in names and comments, and are replaced."""
    return path.read_text(encoding="utf-8-sig", errors="replace")


def _split_rows(text: str) -> list[list[str]]:
    return [line.split() for line in text.splitlines() if line.strip()]


def _build_count_error(section: str, expected: int, actual: float, is_last: bool) -> MeshFileError:
    evidence = f"its {section} section declares {expected} entries and has {actual:g}"
    if is_last and actual < expected:
        return TruncatedFileError(evidence)
    return MeshFileError(f"is inconsistent: {evidence}.")


def read_medit(path: Path) -> MeshFile:
    """Read a Medit file. The reference of each element names its group."""
    text = re.sub(r"#.*", "", read_text(path)).lower()
    _, *fields = MEDIT_KEYWORD.split(text)
    sections = list(zip(fields[::2], fields[1::2], strict=True))
    if "meshversionformatted" not in fields[::2]:
        raise MeshFileError("is not a mesh file in Medit format: it has no MeshVersionFormatted keyword.")
    dimension = 3
    points = np.empty((0, 3))
    blocks = []
    tags = []
    for index, (keyword, body) in enumerate(sections):
        is_last = index == len(sections) - 1
        shape_name, order = re.findall(r"^(\w+?)(?:[pq](\d))?$", keyword)[0]
        shape = MEDIT_SHAPES.get(shape_name)
        values = body.split()
        if is_last and not values and not "end".startswith(keyword):
            raise TruncatedFileError(f"it ends at the keyword {keyword!r}")
        if keyword == "dimension":
            dimension = int(values[0])
        if shape is None and keyword != "vertices":
            continue
        count = int(values.pop(0))
        width = 1 + (shape.corner_count if shape else dimension)
        if order and count and values:
            # Writers disagree on the node count of higher-order elements, so take it from the first row.
            width = max(width, len(_split_rows(body.lstrip().removeprefix(str(count)))[0]))
        if len(values) != count * width:
            raise _build_count_error(keyword.capitalize(), count, len(values) / width, is_last)
        rows = np.array(values, int if shape else float).reshape(count, width)
        if shape is None:
            points = rows[:, :-1]
        else:
            blocks.append(ElementBlock(shape, rows[:, :-1] - 1))
            tags.append(abs(rows[:, -1]))  # Gmsh negates the tag of an entity with reversed orientation
    contents = build_tagged_file(points, blocks, tags)
    contents.ends_in_elements = sections[-1][0] != "end"  # several writers omit the terminator
    return contents


def read_su2(path: Path) -> MeshFile:
    """Read a single-zone SU2 file. Its markers name the boundary groups."""
    _, *fields = SU2_KEYWORD.split(re.sub(r"%.*", "", read_text(path)))
    keywords = fields[::3]
    if "NDIME" not in keywords:
        raise MeshFileError("is not a mesh file in SU2 format: it has no NDIME keyword.")
    if keywords.count("NELEM") > 1:
        raise MeshFileError(f"has {keywords.count('NELEM')} zones. Save one zone to a file.")
    dimension = 3
    marker_count = 0
    marker = ""
    points = np.empty((0, 3))
    blocks = []
    for index, (keyword, value, body) in enumerate(zip(keywords, fields[1::3], fields[2::3], strict=True)):
        is_last = index == len(keywords) - 1
        if is_last and not (value + body).strip():
            raise TruncatedFileError(f"it ends at the keyword {keyword}")
        if is_last and re.search(r"\n[A-Z_]+\Z", body):
            raise TruncatedFileError("it ends inside a keyword")
        if keyword == "NDIME":
            dimension = int(value)
        elif keyword == "NMARK":
            marker_count = int(value)
        elif keyword == "MARKER_TAG":
            marker = value.strip()
        elif keyword in ("NPOIN", "NELEM", "MARKER_ELEMS"):
            rows = _split_rows(body)
            count = int(value.split()[0])
            if rows and len(rows[-1]) < _get_su2_row_length(keyword, rows[-1], dimension):
                rows.pop()
            if len(rows) != count:
                raise _build_count_error(keyword, count, len(rows), is_last)
            if keyword == "NPOIN":
                points = np.array([row[:dimension] for row in rows], float)
            else:
                blocks += _build_su2_blocks(rows, [marker] if keyword == "MARKER_ELEMS" else [])
    for keyword in ("NELEM", "NPOIN", "NMARK"):
        if keyword not in keywords:
            raise MeshFileError(f"appears to be truncated: it lacks the required keyword {keyword}.")
    if keywords.count("MARKER_ELEMS") < marker_count:
        raise _build_count_error("NMARK", marker_count, keywords.count("MARKER_ELEMS"), is_last=True)
    return MeshFile(points, blocks)


def _get_su2_row_length(keyword: str, row: list[str], dimension: int) -> int:
    """Return the number of values that `row` needs, without the optional index at its end."""
    if keyword == "NPOIN":
        return dimension
    return 1 + SU2_ELEMENT_TYPES.get(int(row[0]), (LINE, 2))[1]


def _build_su2_blocks(rows: list[list[str]], group_names: list[str]) -> list[ElementBlock]:
    rows_by_type: dict[int, list[list[str]]] = {}
    for row in rows:
        rows_by_type.setdefault(int(row[0]), []).append(row)
    blocks = []
    for element_type, typed_rows in rows_by_type.items():
        if element_type not in SU2_ELEMENT_TYPES:
            raise MeshFileError(f"has elements of SU2 type {element_type}, which is not supported.")
        shape, node_count = SU2_ELEMENT_TYPES[element_type]
        nodes = np.array([row[1 : 1 + node_count] for row in typed_rows], int)
        blocks.append(ElementBlock(shape, nodes, dict.fromkeys(group_names, np.arange(len(nodes)))))
    return blocks


def read_off(path: Path) -> MeshFile:
    """Read an OFF file of triangles and quadrilaterals."""
    text = re.sub(r"#.*", "", read_text(path)).lstrip()
    if not text.startswith("OFF"):
        raise MeshFileError("is not a mesh file in OFF format: it does not start with OFF.")
    rows = _split_rows(text.removeprefix("OFF"))
    if len(rows) < 2:
        raise TruncatedFileError("it ends in its header")
    point_count, face_count = map(int, rows.pop(0)[:2])
    faces = rows[point_count:]
    if faces and len(faces[-1]) <= int(faces[-1][0]):
        faces.pop()
    if len(faces) != face_count:
        raise _build_count_error("face", face_count, len(faces), is_last=True)
    blocks = []
    for corner_count in sorted({int(face[0]) for face in faces}):
        if corner_count not in FACE_SHAPE_BY_CORNER_COUNT:
            raise MeshFileError(f"has polygons with {corner_count} corners. Use triangles or quadrilaterals.")
        nodes = [face[1 : 1 + corner_count] for face in faces if int(face[0]) == corner_count]
        blocks.append(ElementBlock(FACE_SHAPE_BY_CORNER_COUNT[corner_count], np.array(nodes, int)))
    return MeshFile(np.array([row[:3] for row in rows[:point_count]], float), blocks)
