"""This module reads Gmsh's MSH formats 2 and 4.0 to 4.2, as text or binary.

meshio cannot be corrected from its result: it rejects format 4.2, partitioned files and `Mesh.SaveAll`, keeps
one physical tag per entity, and keeps one group per name.
"""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from fnm_jax.domains.meshes.elements import (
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
    NodeNumbering,
    TruncatedFileError,
)

# For each shape, the node count of each MSH element type, as `gmsh.model.mesh.getElementProperties` gives it.
# fmt: off
NODE_COUNTS = {
    # Type 140, the trihedron, joins a quadrilateral face to two triangles. Like a vertex, it has no volume.
    VERTEX: {15: 1, 140: 4},
    LINE: {1: 2, 8: 3, 26: 4, 27: 5, 28: 6, 62: 7, 63: 8, 64: 9, 65: 10, 66: 11},
    TRIANGLE: {
        2: 3, 9: 6, 20: 9, 21: 10, 22: 12, 23: 15, 24: 15, 25: 21, 42: 28, 43: 36, 44: 45, 45: 55, 46: 66,
        52: 18, 53: 21, 54: 24, 55: 27, 56: 30,
    },
    QUADRILATERAL: {
        3: 4, 10: 9, 16: 8, 36: 16, 37: 25, 38: 36, 39: 12, 40: 16, 41: 20, 47: 49, 48: 64, 49: 81, 50: 100,
        51: 121, 57: 24, 58: 28, 59: 32, 60: 36, 61: 40,
    },
    TETRAHEDRON: {
        4: 4, 11: 10, 29: 20, 30: 35, 31: 56, 32: 22, 33: 28, 71: 84, 72: 120, 73: 165, 74: 220, 75: 286,
        79: 34, 80: 40, 81: 46, 82: 52, 83: 58, 137: 16,
    },
    PYRAMID: {
        7: 5, 14: 14, 19: 13, 118: 30, 119: 55, 120: 91, 121: 140, 122: 204, 123: 285, 124: 385, 125: 21,
        126: 29, 127: 37, 128: 45, 129: 53, 130: 61, 131: 69,
    },
    PRISM: {
        6: 6, 13: 18, 18: 15, 90: 40, 91: 75, 106: 126, 107: 196, 108: 288, 109: 405, 110: 550, 111: 24,
        112: 33, 113: 42, 114: 51, 115: 60, 116: 69, 117: 78,
    },
    HEXAHEDRON: {
        5: 8, 12: 27, 17: 20, 92: 64, 93: 125, 94: 216, 95: 343, 96: 512, 97: 729, 98: 1000, 99: 32, 100: 44,
        101: 56, 102: 68, 103: 80, 104: 92, 105: 104,
    },
}
# fmt: on
ELEMENT_TYPES = {
    element_type: (shape, node_count)
    for shape, node_counts in NODE_COUNTS.items()
    for element_type, node_count in node_counts.items()
}
SECTION_START = re.compile(rb"\$(\w*)[^\n]*\n?")
PHYSICAL_NAME = re.compile(r'^\s*(\d)\s+(-?\d+)\s+"?(.*?)"?\s*$', re.MULTILINE)
VERSION_SUGGESTION = "Save it with Mesh.MshFileVersion = 4.1."

# The shape, the node numbers of shape (element_count, node_count), and the physical tags of all elements.
TaggedElements = tuple[ElementShape, np.ndarray, list[int]]


def is_gmsh_file(header: bytes) -> bool:
    """Return whether the first bytes of a file are those of an MSH file of any version."""
    return re.search(rb"^\W*\$(MeshFormat|Comments|NOD)\s*$", header, re.MULTILINE) is not None


def read_gmsh(path: Path) -> MeshFile:
    """Read an MSH file. Its physical groups are named by their names, or else by their numbers."""
    sections = list(_iterate_sections(path.read_bytes()))
    bodies = dict(sections)
    if "NOD" in bodies:
        raise MeshFileError(f"has MSH format 1, which is not supported. {VERSION_SUGGESTION}")
    if "MeshFormat" not in bodies:
        raise MeshFileError("has no $MeshFormat section.")
    if "Elements" not in bodies:
        if "Nodes" in bodies:
            raise TruncatedFileError("it has a $Nodes section but no $Elements section")
        raise MeshFileError("has no $Nodes or $Elements section. Generate the mesh before saving it.")
    version = float(bodies["MeshFormat"].split()[0])
    if not (2 <= version < 3 or 4 <= version <= 4.2):
        raise MeshFileError(f"has MSH format {version:g}, which is not supported. {VERSION_SUGGESTION}")

    physical_tags: dict[tuple[int, int], list[int]] = {}
    node_arrays = [(np.empty(0, int), np.empty((0, 3)))]
    elements: list[TaggedElements] = []
    for name, body in sections:
        if name not in ("Entities", "PartitionedEntities", "Nodes", "ParametricNodes", "Elements"):
            continue
        section = _SectionReader(name, body, bodies["MeshFormat"])
        if name.endswith("Entities"):
            physical_tags |= _read_entities(section, version)
        elif name.endswith("Nodes"):
            node_arrays += _read_nodes_v2(section) if version < 3 else _read_nodes_v4(section, version)
        elif version < 3:
            elements += _read_elements_v2(section)
        else:
            elements += _read_elements_v4(section, version, physical_tags)
        section.check_exhausted()

    numbers, points = map(np.concatenate, zip(*node_arrays, strict=True))
    numbering = NodeNumbering(numbers, points)
    name_lines = b"\n".join(body for name, body in sections if name == "PhysicalNames")
    names = {
        (int(dimension), abs(int(tag))): name
        for line in name_lines.decode(errors="replace").splitlines()
        for dimension, tag, name in PHYSICAL_NAME.findall(line)
    }
    blocks = []
    for shape, nodes, tags in elements:
        # A negative tag means that the entity belongs to the group with reversed orientation.
        group_names = [names.get((shape.dimension, abs(tag))) or str(abs(tag)) for tag in tags if tag]
        groups = dict.fromkeys(group_names, np.arange(len(nodes)))
        blocks.append(ElementBlock(shape, numbering.find_indices(nodes), groups))
    return MeshFile(points, blocks)


def _iterate_sections(content: bytes) -> Iterator[tuple[str, bytes]]:
    """Yield the name and the body of each section."""
    start = SECTION_START.search(content)
    while start:
        name = start[1].decode()
        terminator = b"$END" + start[1] if name in ("NOD", "ELM") else b"$End" + start[1]
        end = content.find(terminator, start.end())
        if end < 0:
            if b"$EndElements" in content[start.end() :]:
                raise MeshFileError(f"has a ${name} section without {terminator.decode()}.")
            raise TruncatedFileError(f"its ${name} section has no {terminator.decode()}")
        yield name, content[start.end() : end]
        start = SECTION_START.search(content, end + len(terminator))


class _SectionReader:
    """A cursor over the numbers in one section, which hides the difference between text and binary.

    Field types are "int", "size" and "double", as in Gmsh's description of the format.
    """

    def __init__(self, name: str, body: bytes, format_section: bytes) -> None:
        format_line, _, byte_order_mark = format_section.lstrip().partition(b"\n")
        _, file_type, size_bytes = format_line.split()
        order = ">" if byte_order_mark.startswith(b"\0\0\0\1") else "<"
        self.name = name
        self.is_binary = int(file_type) == 1
        self._dtypes = {"int": f"{order}i4", "size": f"{order}i{int(size_bytes)}", "double": f"{order}f8"}
        self._body = body
        self._values = np.array([] if self.is_binary else body.split(), float)
        self._position = 0

    def read_records(self, count: int, *fields: tuple[str, int]) -> list[np.ndarray]:
        """Read `count` records. For each field (type, width), return an array of shape (count, width)."""
        widths = [width for _, width in fields]
        if self.is_binary:
            dtype = np.dtype([("", self._dtypes[field_type], (width,)) for field_type, width in fields])
            records = np.frombuffer(self._body, dtype, count, self._advance(count * dtype.itemsize))
            columns = [records[f"f{index}"] for index in range(len(fields))]
        else:
            start = self._advance(count * sum(widths))
            rows = self._values[start : self._position].reshape(count, sum(widths))
            columns = np.split(rows, np.cumsum(widths)[:-1], axis=1)
        return [
            column.astype(float if field_type == "double" else int)
            for column, (field_type, _) in zip(columns, fields, strict=True)
        ]

    def read_values(self, field_type: str, count: int) -> list[int]:
        return self.read_records(count, (field_type, 1))[0].ravel().tolist()

    def read_list(self, width: int = 1) -> list[int]:
        """Read a count, and then `width` integers for each counted item."""
        (count,) = self.read_values("size", 1)
        return self.read_values("int", width * count)

    def read_text_count(self) -> int:
        """Read the count that opens a section of format 2, which is text even in a binary file."""
        if not self.is_binary:
            return self.read_values("int", 1)[0]
        self._position = self._body.index(b"\n") + 1
        return int(self._body[: self._position])

    def read_remaining_integers(self) -> list[int]:
        remaining = (
            (len(self._body) - self._position) // 4 if self.is_binary else len(self._values) - self._position
        )
        return self.read_values("int", remaining)

    def check_exhausted(self) -> None:
        if self._body[self._position :].strip() if self.is_binary else self._position < len(self._values):
            raise self.build_count_error()

    def build_count_error(self) -> MeshFileError:
        return MeshFileError(f"has a ${self.name} section whose data does not match the counts in it.")

    def _advance(self, length: int) -> int:
        """Move the cursor by `length` bytes or values, and return its previous position."""
        if not 0 <= length <= len(self._body if self.is_binary else self._values) - self._position:
            raise self.build_count_error()
        self._position += length
        return self._position - length


def _get_element_type(element_type: int) -> tuple[ElementShape, int]:
    if element_type not in ELEMENT_TYPES:
        raise MeshFileError(
            f"has elements of MSH type {element_type}, which is not supported. "
            "Use triangles, quadrilaterals, tetrahedra, pyramids, prisms or hexahedra."
        )
    return ELEMENT_TYPES[element_type]


def _read_entities(section: _SectionReader, version: float) -> dict[tuple[int, int], list[int]]:
    """Return the physical tags of each entity, by its dimension and tag."""
    is_partitioned = section.name == "PartitionedEntities"
    if is_partitioned:
        section.read_values("size", 1)  # partition count
        section.read_list(2)  # ghost entities
    physical_tags = {}
    for dimension, entity_count in enumerate(section.read_values("size", 4)):
        for _ in range(entity_count):
            (tag,) = section.read_values("int", 1)
            parent_dimension = dimension
            if is_partitioned:
                parent_dimension, _ = section.read_values("int", 2)
                section.read_list()  # partitions
            section.read_values("double", 3 if dimension == 0 and version > 4 else 6)  # bounding box
            tags = section.read_list()
            # An interface between partitions may carry the tags of its parent, which has another dimension.
            physical_tags[dimension, tag] = tags if parent_dimension == dimension else []
            if dimension > 0:
                section.read_list()  # bounding entities
            if dimension > 0 and version >= 4.2:
                section.read_list(2)  # embedded entities
    return physical_tags


def _read_nodes_v2(section: _SectionReader) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield node numbers and their coordinates."""
    node_count = section.read_text_count()
    if section.name == "Nodes":
        numbers, points = section.read_records(node_count, ("int", 1), ("double", 3))
        yield numbers.ravel(), points
        return
    for _ in range(node_count):
        numbers, points, entity = section.read_records(1, ("int", 1), ("double", 3), ("int", 2))
        section.read_values("double", entity[0, 0] % 3)  # parameters on a curve or a surface
        yield numbers.ravel(), points


def _read_nodes_v4(section: _SectionReader, version: float) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield node numbers and their coordinates, for each entity."""
    block_count = section.read_values("size", 4 if version > 4 else 2)[0]
    for _ in range(block_count):
        *entity, is_parametric = section.read_values("int", 3)
        (node_count,) = section.read_values("size", 1)
        width = 3 + is_parametric * entity[0 if version > 4 else 1]
        if version > 4:
            (numbers,) = section.read_records(node_count, ("size", 1))
            (coordinates,) = section.read_records(node_count, ("double", width))
        else:
            numbers, coordinates = section.read_records(node_count, ("int", 1), ("double", width))
        yield numbers.ravel(), coordinates[:, :3]


def _read_elements_v2(section: _SectionReader) -> Iterator[TaggedElements]:
    """Yield the elements of each type and physical tag."""
    element_count = section.read_text_count()
    values = section.read_remaining_integers()
    rows: dict[tuple[int, int], list[list[int]]] = {}
    position = 0
    while position + 3 < len(values):
        if section.is_binary:
            element_type, run_length, tag_count = values[position : position + 3]
            position += 3
        else:
            element_type, tag_count = values[position + 1 : position + 3]
            run_length = 1
            position += 2
        # A record has one leading value, then the tags, then the nodes.
        record_length = 1 + tag_count + _get_element_type(element_type)[1]
        if tag_count < 0 or position + run_length * record_length > len(values):
            raise section.build_count_error()
        for _ in range(run_length):
            record = values[position + 1 : position + record_length]
            rows.setdefault((element_type, record[0] if tag_count else 0), []).append(record[tag_count:])
            position += record_length
    if position != len(values) or sum(map(len, rows.values())) != element_count:
        raise section.build_count_error()
    for (element_type, tag), nodes in rows.items():
        yield ELEMENT_TYPES[element_type][0], np.array(nodes), [tag]


def _read_elements_v4(
    section: _SectionReader, version: float, physical_tags: dict[tuple[int, int], list[int]]
) -> Iterator[TaggedElements]:
    """Yield the elements of each type and entity."""
    block_count = section.read_values("size", 4 if version > 4 else 2)[0]
    for _ in range(block_count):
        *entity, element_type = section.read_values("int", 3)
        (element_count,) = section.read_values("size", 1)
        shape, node_count = _get_element_type(element_type)
        (records,) = section.read_records(element_count, ("size" if version > 4 else "int", 1 + node_count))
        entity_tag = entity[1 if version > 4 else 0]
        yield shape, records[:, 1:], physical_tags.get((shape.dimension, entity_tag), [])
