"""The container format: an .npz file with a JSON header and the arrays that the header references."""

import hashlib
import json
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from fnm_jax.storage.files import replace_atomically

FORMAT_NAME = "fnm_jax solution"
# The newest version. A file gets the oldest that can express it: a record at any depth states its own needs
# under the key "version".
FORMAT_VERSION = 3

# A JSON object whose values may include NumPy arrays.
Record = dict[str, Any]


class UnusableFileError(Exception):
    """A file cannot be loaded. The message is the predicate of a sentence whose subject is the path."""


def write_archive(path: Path, content: Record) -> None:
    """Write `content`, which may have arrays at any depth. Equal arrays are stored once."""
    arrays: dict[str, Any] = {}
    names_by_digest: dict[tuple[Any, ...], str] = {}

    def register_array(array: np.ndarray) -> Record:
        array = np.asarray(array, "<f8" if array.dtype.kind == "f" else "<i8", order="C")
        digest = array.dtype, array.shape, hashlib.sha256(array.tobytes()).digest()
        name = names_by_digest.setdefault(digest, f"a{len(names_by_digest)}")
        arrays[name] = array
        return {"array": name}

    version = _find_required_version(content)
    header = json.dumps({"format": FORMAT_NAME, **content, "version": version}, default=register_array)
    with replace_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        np.savez_compressed(file, header=np.frombuffer(header.encode(), np.uint8), **arrays)


def _find_required_version(node: Any) -> int:
    if isinstance(node, dict):
        stated_version = node["version"] if isinstance(node.get("version"), int) else 1
        return max(stated_version, _find_required_version([*node.values()]))
    return max(map(_find_required_version, node), default=1) if isinstance(node, list | tuple) else 1


def read_archive(path: Path) -> Record:
    """Return the content that `write_archive` wrote, or raise `UnusableFileError`."""
    with path.open("rb") as file:
        if file.read(2) != b"PK":
            raise UnusableFileError("is not a saved solution: it is empty or not an .npz file")
        if not zipfile.is_zipfile(file):
            raise UnusableFileError("is truncated or damaged: its ZIP central directory is missing")
        file.seek(0)
        try:
            with np.load(file, allow_pickle=False) as arrays:
                return _decode_content(arrays)
        except UnusableFileError:
            raise
        except Exception as error:  # zipfile, zlib, json and NumPy raise many unrelated exception types.
            raise UnusableFileError(f"is damaged: {error}") from error


def _decode_content(arrays: Any) -> Record:
    """Verify the checksums and format version of an open `NpzFile`, and resolve its array references."""
    corrupt_member = arrays.zip.testzip()
    if corrupt_member is not None:
        raise UnusableFileError(f"is damaged: the checksum of {corrupt_member!r} does not match")
    try:
        header_bytes = arrays["header"].tobytes()
        header = json.loads(header_bytes)
        is_solution = header["format"] == FORMAT_NAME
    except (KeyError, ValueError, TypeError, AttributeError):
        is_solution = False
    if not is_solution:
        raise UnusableFileError("is not a saved solution: it lacks the header that `Solution.save` writes")
    if header["version"] > FORMAT_VERSION:
        raise UnusableFileError(
            f"has format version {header['version']}, which is newer than version {FORMAT_VERSION} of this "
            "release. Upgrade fnm_jax"
        )

    def resolve_reference(record: Record) -> Any:
        return arrays[record["array"]] if set(record) == {"array"} else record

    return json.loads(header_bytes, object_hook=resolve_reference)


def decode_array(value: Any, *shape: int | None) -> np.ndarray:
    """Convert a field to a float array, and check that it has `shape`, in which None matches any length."""
    array = np.asarray(value, float)
    if array.ndim != len(shape) or any(
        expected not in (None, actual) for expected, actual in zip(shape, array.shape, strict=True)
    ):
        raise ValueError(f"expected an array of shape {shape}, got {array.shape}")
    return array


def get_row(table: list[Any], index: Any) -> Any:
    """Return `table[index]`, or raise `ValueError` if `index` is negative or out of range."""
    if not 0 <= index < len(table):
        raise ValueError(f"it references row {index} of a table of {len(table)} rows")
    return table[index]
