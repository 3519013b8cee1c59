"""Lets a data frame stand for a table's file. It is kept in memory as Parquet, under a name made of its checksum."""

import hashlib
import io
import re
import sys
from pathlib import Path
from typing import Any

from reinforge.core.errors import SettingsError
from reinforge.core.extras import need

NAME = re.compile(r"frame-[0-9a-f]{16}\.parquet")
_KINDS = {"pandas": "DataFrame", "polars": "DataFrame", "pyarrow": "Table", "datasets": "Dataset"}
_contents: dict[str, bytes] = {}


def _library_of(value: Any) -> str | None:
    # A value cannot come from a library that was never imported, so none is imported here.
    for library, kind in _KINDS.items():
        if isinstance(value, getattr(sys.modules.get(library), kind, ())):
            return library
    return None


def named(value: Any) -> Any:
    """Returns the name under which a copy of a data frame is kept, and any other value as it is."""
    library = _library_of(value)
    if library is None:
        return value
    parquet = need("pyarrow.parquet", "offline", "a data frame as the dataset")
    file = io.BytesIO()
    try:
        if library == "pandas":
            value.to_parquet(file)
        elif library == "polars":
            value.write_parquet(file)
        elif library == "datasets":
            parquet.write_table(value.with_format("arrow")[:], file)
        else:
            parquet.write_table(value, file)
    except Exception as error:  # Each library has errors of its own.
        raise SettingsError(f"dataset: the data frame cannot be stored as Parquet: {error}") from None
    return keep(file.getvalue())


def keep(content: bytes) -> str:
    """Keeps a frame's Parquet form for the life of this process, and returns its name."""
    name = f"frame-{hashlib.sha256(content).hexdigest()[:16]}.parquet"
    _contents[name] = content
    return name


def content_of(name: object) -> bytes | None:
    """Returns the Parquet form of the frame with this name, or None if it names none."""
    return _contents.get(name) if isinstance(name, str) else None


def opened(path: Path) -> Path | io.BytesIO:
    """Returns what Arrow reads for this entry of `dataset.path`."""
    content = content_of(str(path))
    return path if content is None else io.BytesIO(content)
