"""This module has the contents of a mesh file in a form that does not depend on the format."""

import dataclasses
from typing import NamedTuple

import numpy as np

Groups = dict[str, np.ndarray]


class ElementShape(NamedTuple):
    """The reference topology of an element.

    Attributes:
        dimension: The topological dimension.
        corner_count: The number of corners. Every format lists them before the higher-order nodes.
        faces: The corners of each facet, consistently oriented, in the order of Abaqus's S1, S2, ...
    """

    dimension: int
    corner_count: int
    faces: tuple[tuple[int, ...], ...] = ()


VERTEX = ElementShape(0, 1)
LINE = ElementShape(1, 2)
TRIANGLE = ElementShape(2, 3, ((0, 1), (1, 2), (2, 0)))
QUADRILATERAL = ElementShape(2, 4, ((0, 1), (1, 2), (2, 3), (3, 0)))
TETRAHEDRON = ElementShape(3, 4, ((0, 1, 2), (0, 3, 1), (1, 3, 2), (2, 3, 0)))
PYRAMID = ElementShape(3, 5, ((0, 1, 2, 3), (0, 4, 1), (1, 4, 2), (2, 4, 3), (3, 4, 0)))
PRISM = ElementShape(3, 6, ((0, 1, 2), (3, 5, 4), (0, 3, 4, 1), (1, 4, 5, 2), (2, 5, 3, 0)))
HEXAHEDRON = ElementShape(
    3, 8, ((0, 1, 2, 3), (4, 7, 6, 5), (0, 4, 5, 1), (1, 5, 6, 2), (2, 6, 7, 3), (3, 7, 4, 0))
)
FACE_SHAPE_BY_CORNER_COUNT = {2: LINE, 3: TRIANGLE, 4: QUADRILATERAL}
# The elements of first and second order, by dimension and node count.
SHAPE_BY_NODE_COUNT = {
    (shape.dimension, node_count): shape
    for shape, node_counts in [
        (VERTEX, [1]),
        (LINE, [2, 3, 4]),
        (TRIANGLE, [3, 6, 7]),
        (QUADRILATERAL, [4, 8, 9]),
        (TETRAHEDRON, [4, 10]),
        (PYRAMID, [5, 13, 14]),
        (PRISM, [6, 15, 18]),
        (HEXAHEDRON, [8, 20, 27]),
    ]
    for node_count in node_counts
}


class MeshFileError(ValueError):
    """A file cannot be used. The message is a predicate, to which `read_arrays` prepends the path."""


class TruncatedFileError(MeshFileError):
    """A file ends before the data that it declares."""

    def __init__(self, evidence: str) -> None:
        super().__init__(f"is truncated: {evidence}.")


@dataclasses.dataclass
class ElementBlock:
    """Elements of one shape.

    Attributes:
        shape: Their shape.
        nodes: Indices into the file's points, corners first, of shape (element_count, node_count).
        groups: For each group name, the indices of its rows in `nodes`.
    """

    shape: ElementShape
    nodes: np.ndarray
    groups: Groups = dataclasses.field(default_factory=dict)

    @property
    def corners(self) -> np.ndarray:
        return self.nodes[:, : self.shape.corner_count]


@dataclasses.dataclass
class MeshFile:
    """The contents of a mesh file.

    Attributes:
        points: Coordinates, of shape (point_count, 2) or (point_count, 3).
        blocks: The elements of all dimensions.
        automatic_groups: Names that a mesher may have assigned to construction geometry too. Their facets
            are dropped if they belong to no cell, which is an error for any other group.
        ends_in_elements: Whether the file ends in a list of elements, without a terminator, so that
            only the topology can show that more elements were to follow.
        has_gmsh_entities: Whether Gmsh wrote such a file. If it is complete, it has no physical groups, and
            then it lists every boundary facet as an element.
    """

    points: np.ndarray
    blocks: list[ElementBlock]
    automatic_groups: frozenset[str] = frozenset()
    ends_in_elements: bool = False
    has_gmsh_entities: bool = False


class NodeNumbering:
    """The map from a file's node numbers, which may have gaps and any order, to indices into `points`."""

    def __init__(self, numbers: np.ndarray, points: np.ndarray) -> None:
        self._order = np.argsort(numbers, kind="stable")
        self._numbers = numbers[self._order]
        is_conflict = (np.diff(self._numbers) == 0) & np.diff(points[self._order], axis=0).any(axis=1)
        if is_conflict.any():
            number = self._numbers[1:][is_conflict][0]
            raise MeshFileError(f"defines node {number} twice, with different coordinates.")

    def find_indices(self, numbers: np.ndarray) -> np.ndarray:
        """Return the index of each node number, in an array of the same shape."""
        positions = np.searchsorted(self._numbers, numbers)
        is_defined = positions < len(self._numbers)
        is_defined[is_defined] = self._numbers[positions[is_defined]] == numbers[is_defined]
        if not is_defined.all():
            raise MeshFileError(f"refers to node {numbers[~is_defined][0]}, which it does not define.")
        return self._order[positions]


def group_by_tag(tags: np.ndarray) -> dict[int, np.ndarray]:
    """Return the indices at which each distinct value occurs in the integer vector `tags`."""
    order = np.argsort(tags, kind="stable")
    values, starts = np.unique(tags[order], return_index=True)
    return dict(zip(values.tolist(), np.split(order, starts)[1:], strict=True))


def build_tagged_file(points: np.ndarray, blocks: list[ElementBlock], tags: list[np.ndarray]) -> MeshFile:
    """Build the contents of a file whose groups are integer tags, with one vector of `tags` per block.

    A group is named by its tag. Tag 0 is no group if all elements of its dimension have it.
    """
    pairs = list(zip(blocks, tags, strict=True))
    tagged_dimensions = {block.shape.dimension for block, block_tags in pairs if block_tags.any()}
    for block, block_tags in pairs:
        if block.shape.dimension in tagged_dimensions:
            block.groups |= {str(tag): rows for tag, rows in group_by_tag(block_tags).items()}
    names = frozenset(str(tag) for block_tags in tags for tag in np.unique(block_tags).tolist())
    return MeshFile(points, blocks, automatic_groups=names)
