"""This module reads the input files of Abaqus and CalculiX.

meshio assigns element sets to the wrong blocks, keeps only the last *NODE block, ignores instances and
surfaces, and rejects most element types.
"""

import csv
import dataclasses
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from fnm_jax.domains.meshes.elements import (
    FACE_SHAPE_BY_CORNER_COUNT,
    LINE,
    SHAPE_BY_NODE_COUNT,
    ElementBlock,
    ElementShape,
    MeshFile,
    MeshFileError,
    NodeNumbering,
    TruncatedFileError,
)
from fnm_jax.domains.meshes.formats.text import read_text
from fnm_jax.domains.proximity import label_rows

# By dimension, the element types. The group is the node count.
ELEMENT_TYPES = {
    3: re.compile(r"(?:[A-Z]*C3D|COH3D|F3D|SC|CSS)(\d+)"),
    2: re.compile(r"(?:CP[SE]G?|[A-Z]*CG?AX|[A-Z]*C2D|COH2D|COHAX|S?F?M[23]D|R3D|STRI|D?S)([346789])"),
}
LINE_TYPES = re.compile(r"T[23]D|B[23]\d|PIPE|RB?2D|RB3D|RAX|DC+1D|[SM]AX")
# Elements without extent, which are not part of the domain.
CONNECTOR_TYPES = re.compile(r"MASS|ROTARYI|HEATCAP|SPRING|DASHPOT|CONN|D?GAP|DCOUP|JOINT")
# Keywords that generate or move nodes or elements. Skipping them would change the domain.
UNSUPPORTED_KEYWORDS = {"ELCOPY", "ELGEN", "NCOPY", "NFILL", "NGEN", "NMAP"}
# Gmsh writes a set of this form for each geometrical entity.
GMSH_ENTITY_SET = re.compile(r"(?:Line|Surface|Volume)\d+")
GMSH_SET_LINE_LENGTH = 10  # element numbers in each line of a set


@dataclasses.dataclass
class _Keyword:
    """A keyword line with its data lines. The name and the parameter keys are in upper case."""

    name: str
    parameters: dict[str, str]
    location: str
    rows: list[list[str]] = dataclasses.field(default_factory=list)
    is_last: bool = False

    def get_parameter(self, key: str) -> str:
        if not self.parameters.get(key):
            raise MeshFileError(f"has no {key} parameter in *{self.name} at {self.location}.")
        return self.parameters[key]


@dataclasses.dataclass
class _Instance:
    """The nodes, elements and sets of one part instance, or those outside all instances.

    Sets hold the file's node or element numbers. Their keys are in upper case, since Abaqus ignores case.
    """

    node_numbers: list[int] = dataclasses.field(default_factory=list)
    coordinates: list[list[float]] = dataclasses.field(default_factory=list)
    # The shape, and rows that have the element number followed by the node numbers.
    elements: list[tuple[ElementShape, np.ndarray]] = dataclasses.field(default_factory=list)
    element_sets: dict[str, list[int]] = dataclasses.field(default_factory=dict)
    node_sets: dict[str, list[int]] = dataclasses.field(default_factory=dict)
    # The surface name, element numbers, and the face label, which is empty for all exterior faces.
    surfaces: list[tuple[str, list[int], str]] = dataclasses.field(default_factory=list)
    # The data lines of *INSTANCE: a translation, and optionally a rotation.
    placement: list[list[str]] = dataclasses.field(default_factory=list)


def read_abaqus(path: Path) -> MeshFile:
    """Read an input file. Its element sets, surfaces and node sets are the groups."""
    keywords = _parse_keywords(path)
    if not any(keyword.name == "NODE" for keyword in keywords):
        raise MeshFileError("is not a mesh file in Abaqus format: it has no *NODE keyword.")
    keywords[-1].is_last = True
    model = _Model(keywords)
    contents = MeshFile(np.empty((0, 3)), [])
    for instance in model.instances.values():
        points, blocks = _build_blocks(instance, model.group_names)
        for block in blocks:
            contents.blocks.append(dataclasses.replace(block, nodes=block.nodes + len(contents.points)))
        contents.points = np.concatenate([contents.points, points])
    entity_names = [
        keyword.parameters["ELSET"]
        for keyword in keywords
        if keyword.name == "ELEMENT" and GMSH_ENTITY_SET.fullmatch(keyword.parameters.get("ELSET", ""))
    ]
    contents.automatic_groups = frozenset(entity_names)
    contents.has_gmsh_entities = bool(entity_names)
    contents.ends_in_elements = keywords[-1].name == "ELEMENT"
    if entity_names and keywords[-1].name == "ELSET":
        _check_last_physical_group(keywords[-1], model.instances[""], entity_names)
    return contents


def _iterate_lines(path: Path, parents: tuple[Path, ...] = ()) -> Iterator[_Keyword | list[str]]:
    """Yield each keyword line and the fields of each data line, with included files expanded."""
    if path.resolve() in parents:
        raise MeshFileError(f"includes {path.name!r} recursively.")
    lines = [
        (number, line.strip())
        for number, line in enumerate(read_text(path).splitlines(), 1)
        if line.strip() and not line.lstrip().startswith("**")
    ][::-1]
    while lines:
        number, line = lines.pop()
        if not line.startswith("*"):
            yield [field.strip().strip('"') for field in line.rstrip(", \t").split(",")]
            continue
        while line.endswith(",") and lines and re.match(r"[^*]*=|(?i:generate)$", lines[-1][1]):
            line += lines.pop()[1]
        # Moving each opening quote to the start of its field lets `csv` keep commas inside names.
        name, *fields = next(csv.reader([re.sub(r',([^,="]*=)\s*"', r',"\1', line[1:])])) or [""]
        pairs = (field.partition("=") for field in fields)
        parameters = {key.strip().upper(): value.strip() for key, _, value in pairs}
        keyword = _Keyword(" ".join(name.upper().split()), parameters, f"line {number} of {path.name}")
        if keyword.name != "INCLUDE":
            yield keyword
        if keyword.name in ("INCLUDE", "NODE", "ELEMENT") and "INPUT" in parameters:
            included_path = path.parent / parameters["INPUT"].replace("\\", "/")
            if not included_path.is_file():
                raise MeshFileError(f"includes {str(included_path)!r}, which does not exist.")
            yield from _iterate_lines(included_path, (*parents, path.resolve()))


def _parse_keywords(path: Path) -> list[_Keyword]:
    keywords: list[_Keyword] = []
    for line in _iterate_lines(path):
        if isinstance(line, _Keyword):
            keywords.append(line)
        elif keywords:
            keywords[-1].rows.append(line)
    names = [keyword.name for keyword in keywords]
    for name in ("PART", "INSTANCE", "ASSEMBLY"):
        if name in names and f"END {name}" not in names[len(names) - names[::-1].index(name) :]:
            raise TruncatedFileError(f"it ends without *END {name}")
    if (
        keywords
        and not keywords[-1].rows
        and any(n.startswith(names[-1]) for n in ("ELEMENT", "ELSET", "NSET"))
    ):
        raise TruncatedFileError(f"it ends at the keyword *{names[-1]}, which has no data")
    return keywords


class _Model:
    """The instances that the keywords of a file define.

    Attributes:
        instances: By name in upper case. The key "" has everything outside instances.
        group_names: The spelling of each set or surface that is not internal, by its name in upper case.
    """

    def __init__(self, keywords: list[_Keyword]) -> None:
        self.instances = {"": _Instance()}
        self.group_names: dict[str, str] = {}
        parts: dict[str, list[_Keyword]] = {}
        part_keywords = None
        instance = self.instances[""]
        for keyword in keywords:
            if keyword.name == "PART":
                part_keywords = parts.setdefault(keyword.get_parameter("NAME").upper(), [])
            elif keyword.name == "END PART":
                part_keywords = None
            elif part_keywords is not None:
                part_keywords.append(keyword)
            elif keyword.name == "INSTANCE":
                part_name = keyword.get_parameter("PART")
                if part_name.upper() not in parts:
                    raise MeshFileError(f"refers to the undefined part {part_name!r} at {keyword.location}.")
                instance = self._add_instance(keyword.get_parameter("NAME"), parts[part_name.upper()])
                instance.placement = keyword.rows
            elif keyword.name == "END INSTANCE":
                instance = self.instances[""]
            else:
                self._apply_keyword(keyword, instance)
        if len(self.instances) == 1:
            for name, part_keywords in parts.items():
                self._add_instance(name, part_keywords)

    def _add_instance(self, name: str, part_keywords: list[_Keyword]) -> _Instance:
        instance = self.instances[name.upper()] = _Instance()
        for keyword in part_keywords:
            self._apply_keyword(keyword, instance)
        return instance

    def _apply_keyword(self, keyword: _Keyword, instance: _Instance) -> None:
        is_curvilinear = keyword.name == "NODE" and keyword.parameters.get("SYSTEM", "R").upper() != "R"
        is_local_system = keyword.name == "SYSTEM" and keyword.rows
        if keyword.name in UNSUPPORTED_KEYWORDS or is_curvilinear or is_local_system:
            raise MeshFileError(
                f"generates or transforms its mesh by *{keyword.name} at {keyword.location}, which is not "
                "supported. Export explicit elements and Cartesian nodes."
            )
        try:
            if keyword.name == "NODE":
                self._add_nodes(keyword, instance)
            elif keyword.name == "ELEMENT":
                self._add_elements(keyword, instance)
            elif keyword.name in ("ELSET", "NSET"):
                self._add_set(keyword, instance)
            elif keyword.name == "SURFACE":
                self._add_surface(keyword, instance)
        except MeshFileError:
            raise
        except (ValueError, LookupError) as error:
            raise MeshFileError(
                f"has invalid data in *{keyword.name} at {keyword.location}: {error}."
            ) from error

    def _register_group(self, keyword: _Keyword, parameter: str) -> str:
        """Record the spelling of the name in `parameter`, and return its key."""
        name = keyword.get_parameter(parameter)
        if "INTERNAL" not in keyword.parameters:
            self.group_names.setdefault(name.upper(), name)
        return name.upper()

    def _add_nodes(self, keyword: _Keyword, instance: _Instance) -> None:
        numbers = [int(row[0]) for row in keyword.rows]
        instance.node_numbers += numbers
        # Omitted coordinates are zero, and Fortran programs write exponents with D.
        instance.coordinates += [
            [float(value.upper().replace("D", "E") or 0) for value in [*row, "", "", ""][1:4]]
            for row in keyword.rows
        ]
        if "NSET" in keyword.parameters:
            instance.node_sets.setdefault(self._register_group(keyword, "NSET"), []).extend(numbers)

    def _add_elements(self, keyword: _Keyword, instance: _Instance) -> None:
        element_type = keyword.get_parameter("TYPE").upper()
        if CONNECTOR_TYPES.match(element_type):
            numbers = [int(row[0]) for row in keyword.rows]
        else:
            shape, records = _parse_elements(keyword, element_type)
            instance.elements.append((shape, records))
            numbers = records[:, 0].tolist()
        if "ELSET" in keyword.parameters:
            instance.element_sets.setdefault(self._register_group(keyword, "ELSET"), []).extend(numbers)

    def _add_set(self, keyword: _Keyword, instance: _Instance) -> None:
        key = self._register_group(keyword, keyword.name)
        if "INSTANCE" in keyword.parameters:
            instance = self.instances[keyword.parameters["INSTANCE"].upper()]
        is_node_set = keyword.name == "NSET"
        members = []
        if is_node_set and "ELSET" in keyword.parameters:
            for owner, numbers in self._resolve(keyword.parameters["ELSET"], keyword, instance, False):
                for _, records in owner.elements:
                    members.append((owner, records[np.isin(records[:, 0], numbers), 1:].ravel().tolist()))
        for row in keyword.rows:
            if "GENERATE" in keyword.parameters:
                first, last, step = map(int, [*row, "1"][:3])
                members.append((instance, list(range(first, last + 1, step))))
            else:
                for field in filter(None, row):
                    members += self._resolve(field, keyword, instance, is_node_set)
        for owner, numbers in members:
            (owner.node_sets if is_node_set else owner.element_sets).setdefault(key, []).extend(numbers)

    def _add_surface(self, keyword: _Keyword, instance: _Instance) -> None:
        surface_type = keyword.parameters.get("TYPE", "ELEMENT").upper()
        if surface_type not in ("ELEMENT", "NODE") or {"COMBINE", "CROP"} & set(keyword.parameters):
            return  # analytical and derived surfaces list no elements
        key = self._register_group(keyword, "NAME")
        for row in keyword.rows:
            for owner, numbers in self._resolve(row[0], keyword, instance, surface_type == "NODE"):
                if surface_type == "NODE":
                    owner.node_sets.setdefault(key, []).extend(numbers)
                else:
                    owner.surfaces.append((key, numbers, "".join(row[1:2]).upper()))

    def _resolve(
        self, field: str, keyword: _Keyword, instance: _Instance, is_node_set: bool
    ) -> list[tuple[_Instance, list[int]]]:
        """Return the numbers that a field denotes in each instance. It is `[instance.]number or set`."""
        if field.isdigit():
            return [(instance, [int(field)])]
        key = field.upper()
        prefix, _, suffix = key.partition(".")
        if suffix and prefix in self.instances:
            return self._resolve(suffix, keyword, self.instances[prefix], is_node_set)
        # A set of the assembly is stored in the instances that have its members.
        owners = self.instances.values() if instance is self.instances[""] else [instance]
        sets = [(owner, owner.node_sets if is_node_set else owner.element_sets) for owner in owners]
        members = [(owner, list(named[key])) for owner, named in sets if key in named]
        if not members and key not in self.group_names:
            raise MeshFileError(
                f"refers to the undefined set {field!r} in *{keyword.name} at {keyword.location}."
            )
        return members


def _parse_elements(keyword: _Keyword, element_type: str) -> tuple[ElementShape, np.ndarray]:
    """Return the shape, and rows of an element number followed by its node numbers."""
    if LINE_TYPES.match(element_type):
        # A beam may end in an orientation node, which is not part of it.
        node_count = 2 if re.match(r"B[23]1", element_type) else max([3, *map(len, keyword.rows)]) - 1
        shape = LINE
        values = [value for row in keyword.rows for value in row[: 1 + node_count]]
    else:
        matches = ((dimension, pattern.match(element_type)) for dimension, pattern in ELEMENT_TYPES.items())
        key = next(((dimension, int(match[1])) for dimension, match in matches if match), (0, 0))
        if key not in SHAPE_BY_NODE_COUNT:
            raise MeshFileError(f"has the unsupported element type {element_type} at {keyword.location}.")
        shape = SHAPE_BY_NODE_COUNT[key]
        node_count = key[1]
        values = [value for row in keyword.rows for value in row]
    # An element may continue on the next line, but must end at the end of a line.
    row_ends = np.cumsum(
        [0, *(min(len(row), 1 + node_count) if shape == LINE else len(row) for row in keyword.rows)]
    )
    if not np.isin(np.arange(0, len(values), 1 + node_count), row_ends).all() or (
        len(values) % (1 + node_count) and not keyword.is_last
    ):
        raise MeshFileError(
            f"has an element of type {element_type} without exactly {node_count} nodes, "
            f"after {keyword.location}."
        )
    if len(values) % (1 + node_count):
        raise TruncatedFileError(f"its last element has fewer than {node_count} nodes")
    return shape, np.array(values, int).reshape(-1, 1 + node_count)


def _place_points(instance: _Instance) -> np.ndarray:
    """Return the coordinates of an instance after its translation and then its rotation."""
    points = np.reshape(instance.coordinates, (-1, 3))
    for row in instance.placement:
        values = np.array([value or 0 for value in row], float)
        if len(values) <= 3:
            points = points + np.pad(values, (0, 3 - len(values)))
        else:
            from scipy.spatial.transform import Rotation  # slow to import, and not always needed

            origin = values[:3]
            axis = values[3:6] - origin
            rotation = Rotation.from_rotvec(values[6] * axis / np.linalg.norm(axis), degrees=True)
            points = origin + rotation.apply(points - origin)
    return points


def _build_blocks(instance: _Instance, group_names: dict[str, str]) -> tuple[np.ndarray, list[ElementBlock]]:
    """Return the points of an instance, its elements, and the facets of its surfaces and node sets."""
    points = _place_points(instance)
    node_numbers = np.array(instance.node_numbers, int)
    numbering = NodeNumbering(node_numbers, points)
    element_sets = {
        key: np.array(numbers) for key, numbers in instance.element_sets.items() if key in group_names
    }
    blocks = []
    for shape, records in instance.elements:
        nodes = numbering.find_indices(records[:, 1:])
        if shape == LINE and nodes.shape[1] == 3:
            # Abaqus lists the midpoint second, and meshio lists it last. It is opposite the longest chord.
            chords = np.linalg.norm(
                points[np.roll(nodes, 1, axis=1)] - points[np.roll(nodes, -1, axis=1)], axis=2
            )
            nodes = np.take_along_axis(nodes, np.argsort(chords, axis=1), axis=1)
        groups = {
            group_names[key]: np.flatnonzero(np.isin(records[:, 0], numbers))
            for key, numbers in element_sets.items()
        }
        blocks.append(ElementBlock(shape, nodes, groups))

    # A node set names facets unless it has all nodes, or an element set or a surface has its name.
    surfaces = [surface for surface in instance.surfaces if surface[0] in group_names]
    explicit_keys = {*element_sets, *(key for key, _, _ in surfaces)}
    node_masks = {
        group_names[key]: np.isin(node_numbers, numbers)
        for key, numbers in instance.node_sets.items()
        if key in group_names and key not in explicit_keys
    }
    node_masks = {name: mask for name, mask in node_masks.items() if not mask.all()}
    if not surfaces and not node_masks:
        return points, blocks
    facet_blocks = []
    for corners, element_numbers, face_numbers, is_exterior in _iterate_faces(instance, blocks):
        masks = {name: is_exterior & mask[corners].all(axis=1) for name, mask in node_masks.items()}
        for key, numbers, label in surfaces:
            face_number = int(label[1:]) if re.fullmatch(r"[SE]\d", label) else 0
            has_label = face_numbers == face_number if label else is_exterior
            name = group_names[key]
            masks[name] = masks.get(name, False) | (has_label & np.isin(element_numbers, numbers))
        groups = {name: np.flatnonzero(mask) for name, mask in masks.items()}
        facet_blocks.append(ElementBlock(FACE_SHAPE_BY_CORNER_COUNT[corners.shape[1]], corners, groups))
    return points, blocks + facet_blocks


def _iterate_faces(instance: _Instance, blocks: list[ElementBlock]) -> Iterator[tuple[np.ndarray, ...]]:
    """Yield the faces of the elements of highest dimension, once for each corner count.

    Yields:
        The corners, the element number, the one-based face number, and whether no other element has the face.
    """
    dimension = max((block.shape.dimension for block in blocks), default=0)
    for corner_count in FACE_SHAPE_BY_CORNER_COUNT:
        faces = [
            (block.nodes[:, face], records[:, 0], np.full(len(records), face_number))
            for block, (_, records) in zip(blocks, instance.elements, strict=True)
            for face_number, face in enumerate(block.shape.faces, 1)
            if block.shape.dimension == dimension and len(face) == corner_count
        ]
        if faces:
            corners, element_numbers, face_numbers = map(np.concatenate, zip(*faces, strict=True))
            labels = label_rows(np.sort(corners, axis=1))
            yield corners, element_numbers, face_numbers, np.bincount(labels)[labels] == 1


def _check_last_physical_group(keyword: _Keyword, instance: _Instance, entity_names: list[str]) -> None:
    """Reject a file of Gmsh that ends inside a physical group, which always consists of whole entities."""
    name = keyword.parameters["ELSET"]
    # Gmsh fills each line of a set, so a shorter line shows that the set is complete.
    if len(keyword.rows[-1]) != GMSH_SET_LINE_LENGTH:
        return
    members = set(instance.element_sets.get(name.upper(), []))
    for entity_name in entity_names:
        entity = set(instance.element_sets.get(entity_name.upper(), []))
        if entity & members and entity - members:
            raise TruncatedFileError(f"its last set, {name!r}, has only a part of the entity {entity_name}")
