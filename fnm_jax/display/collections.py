"""Export of a sequence of solutions as a ParaView collection."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any
from xml.etree import ElementTree

from fnm_jax.storage.files import replace_atomically, validate_path

if TYPE_CHECKING:
    from fnm_jax.solution.solution import Solution


def export_collection(
    solutions: Sequence[Solution], times: Iterable[float], path: Any, **options: Any
) -> None:
    """Write name.pvd, and beside it the files name_0.vtu, name_1.vtu and so on that it lists.

    Args:
        solutions: one for each .vtu file.
        times: the time step that ParaView shows for each.
        path: a file name that ends in .pvd.
        options: those of `Solution.export`.
    """
    path = validate_path(path)
    if path.suffix.lower() != ".pvd":
        raise ValueError(f"`path` must end in .pvd, not {path.name!r}.")
    root = ElementTree.Element("VTKFile", type="Collection", version="0.1")
    collection = ElementTree.SubElement(root, "Collection")
    for index, (solution, time) in enumerate(zip(solutions, times, strict=True)):
        file_name = f"{path.stem}_{index}.vtu"
        solution.export(path.with_name(file_name), **options)
        ElementTree.SubElement(collection, "DataSet", timestep=repr(float(time)), file=file_name)
    with replace_atomically(path) as temporary_path:
        ElementTree.ElementTree(root).write(temporary_path, "utf-8", xml_declaration=True)
