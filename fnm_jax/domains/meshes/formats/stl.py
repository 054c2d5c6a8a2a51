"""This module reads STL files, as text or binary.

meshio reads a part of a truncated text file without an error, and rejects blank lines.
"""

import re
from pathlib import Path

import numpy as np

from fnm_jax.domains.meshes.elements import (
    TRIANGLE,
    ElementBlock,
    MeshFile,
    MeshFileError,
    TruncatedFileError,
)

HEADER_BYTES = 84  # ending in the triangle count
BINARY_TRIANGLE = np.dtype([("normal", "<f4", 3), ("corners", "<f4", (3, 3)), ("attribute", "<u2")])


def read_stl(path: Path) -> MeshFile:
    """Read the triangles of an STL file, each with its own three points."""
    content = path.read_bytes()
    # A binary header may start with "solid" too, but a count below 2**24 ends in a zero byte.
    is_binary = content[HEADER_BYTES - 1 : HEADER_BYTES] == b"\0"
    points = _parse_binary(content) if is_binary else _parse_text(content.lower())
    return MeshFile(points, [ElementBlock(TRIANGLE, np.arange(len(points)).reshape(-1, 3))])


def _parse_binary(content: bytes) -> np.ndarray:
    triangle_count = int.from_bytes(content[HEADER_BYTES - 4 : HEADER_BYTES], "little")
    expected_size = HEADER_BYTES + BINARY_TRIANGLE.itemsize * triangle_count
    if len(content) < expected_size:
        raise TruncatedFileError(f"it has {len(content)} of the {expected_size} bytes that it declares")
    if len(content) >= expected_size + BINARY_TRIANGLE.itemsize:
        raise MeshFileError(f"declares {expected_size} bytes, but has {len(content)}.")
    return np.frombuffer(content, BINARY_TRIANGLE, triangle_count, HEADER_BYTES)["corners"].reshape(-1, 3)


def _parse_text(content: bytes) -> np.ndarray:
    if not re.match(rb"\W*solid", content):
        raise MeshFileError(
            "is not a mesh file in STL format: it is not binary, and does not start with 'solid'."
        )
    if not re.search(rb"endsolid[^\r\n]*\s*\Z", content):
        raise TruncatedFileError("it ends without endsolid")
    return np.array(re.findall(rb"[\r\n]\s*vertex\s+(\S+)\s+(\S+)\s+(\S+)", content), float)
