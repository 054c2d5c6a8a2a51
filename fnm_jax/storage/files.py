"""Validation of paths and atomic replacement of files, for `save` and `export`."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Generator
from pathlib import Path
from typing import Any

from fnm_jax.inputs import arguments


def validate_path(path: Any) -> Path:
    """Convert a string or path-like `path` to a `Path`, or raise `TypeError`."""
    return Path(arguments.validate_instance("path", path, str | os.PathLike, "a string or a Path"))


@contextlib.contextmanager
def replace_atomically(path: Path) -> Generator[Path]:
    """Provide a temporary file that replaces `path` if the `with` block raises no exception.

    On any failure the temporary file is deleted, and an existing file at `path` is unchanged.

    Args:
        path: the destination. A symbolic link is followed, and an existing file keeps its permissions.

    Yields:
        The path of an empty file in the destination's directory. The block must write and close it.
    """
    target = path.resolve()
    if target.exists() and not target.is_file():
        raise ValueError(f"`path` must name a file, but {str(path)!r} is a directory or a device.")
    if target.exists() and not os.access(target, os.W_OK):
        raise PermissionError(f"`path` {str(path)!r} is read-only.")
    temporary_path = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with temporary_path.open("xb") as file:
            yield temporary_path
            # This also flushes what the block wrote through its own descriptor.
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, temporary_path)
        temporary_path.replace(target)
    except OSError as error:
        if error.errno is None:  # `ndarray.tofile` reports a short write without an error number.
            raise OSError(f"Writing `path` {str(path)!r} failed: {error}") from error
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        temporary_path.unlink(missing_ok=True)
