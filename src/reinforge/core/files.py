"""Writes files so that a crash leaves either the old or the new content."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from reinforge.core.errors import CheckpointError

_SECONDS_FOR_READERS = 10


@contextmanager
def writing(path: str | Path) -> Iterator[None]:
    """Turns a failure to write, such as a full disk, into a clear error for the user."""
    try:
        yield
    except OSError as error:
        raise CheckpointError(f"cannot write {path}: {error.strerror}.") from None


def sync(path: Path) -> None:
    """Forces a file's contents, or a folder's entries, to the disk."""
    if path.is_dir() and os.name == "nt":
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def move(source: Path, target: Path) -> Path:
    """Renames a file over any old one, or a folder.

    Windows refuses while another program, such as a virus scanner or a report, has a file open. That is waited for.
    """
    deadline = time.monotonic() + _SECONDS_FOR_READERS
    while True:
        try:
            return source.replace(target)
        except PermissionError:
            if os.name != "nt" or time.monotonic() > deadline:
                raise
            time.sleep(0.05)


def replace_text(path: Path, text: str) -> None:
    replace_bytes(path, text.encode())


def replace_bytes(path: Path, content: bytes) -> None:
    """Writes a file under another name, forces it to the disk, and then renames it."""
    partial = path.with_name(f".{path.name}.partial")
    with writing(path):
        try:
            partial.write_bytes(content)
            sync(partial)
            move(partial, path)
        finally:
            partial.unlink(missing_ok=True)
