"""The sets of names by which `where` selects parts of a boundary."""

import re
from collections.abc import Iterable, Sequence

import numpy as np

Names = frozenset[str]
FACE_NAME_PATTERN = re.compile(r"x\d+[-+]")


def get_shape_names(name: str | None) -> Names:
    return frozenset() if name is None else frozenset([name])


def format_face_name(axis: int, side: int) -> str:
    """Return the name of a box face, such as "x0-". `side` is 0 for the lower face, 1 for the upper."""
    return f"x{axis}{'-+'[side]}"


def get_face_names(box_name: str | None, axis: int, side: int) -> Names:
    """Return the names of a box face: "x0-", and for a box named "wall" also "wall" and "wall.x0-"."""
    face = format_face_name(axis, side)
    return frozenset([face] if box_name is None else [face, box_name, f"{box_name}.{face}"])


def has_face_names(chart_names: Iterable[Names]) -> bool:
    """Return whether any name in `chart_names` is an unqualified face name, such as "x0-"."""
    return any(FACE_NAME_PATTERN.fullmatch(name) for names in chart_names for name in names)


def rename_subtracted_boundary(names: Names, outer_has_faces: bool) -> Names:
    """Return the names that a chart of the subtracted operand has in a difference.

    A face of an unnamed box gains a name such as "cut.x0-". If `outer_has_faces`, unqualified names such as
    "x0-" are removed, so that they refer only to the first operand.
    """
    faces = set(filter(FACE_NAME_PATTERN.fullmatch, names))
    anonymous_faces = {
        f"cut.{face}" for face in faces if not any(name.endswith(f".{face}") for name in names)
    }
    return (names - faces if outer_has_faces else names) | anonymous_faces


def group_by_name[Name](names: Sequence[frozenset[Name]] | np.ndarray) -> dict[frozenset[Name], np.ndarray]:
    """Return the indices at which each distinct set occurs in `names`, in order of first occurrence."""
    groups: dict[frozenset[Name], list[int]] = {}
    for index, name_set in enumerate(names):
        groups.setdefault(name_set, []).append(index)
    return {name_set: np.array(indices) for name_set, indices in groups.items()}
