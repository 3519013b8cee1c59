"""Opens a text file in the encoding in which an editor or Excel saved it."""

import codecs
import io
from pathlib import Path

import chardet
import pyarrow as pa

_ENCODINGS = ["utf-8", "utf-16", "cp1252", "cp1251", "cp932", "gb18030", "cp949"]
_SAMPLED_BYTES = 1 << 24
# A few Western accents among numbers can pass for Cyrillic, but only with a confidence far below this.
_SURELY_CYRILLIC = 0.05


def encoding_of(path: Path) -> str:
    """Detects a text file's encoding from its start, and returns Python's name for it."""
    with pa.input_stream(path) as file:
        found = chardet.detect(file.read(_SAMPLED_BYTES), include_encodings=_ENCODINGS, max_bytes=_SAMPLED_BYTES)
    name = codecs.lookup(found["encoding"] or "utf-8").name
    if name == "cp1251" and found["confidence"] < _SURELY_CYRILLIC:
        return "cp1252"
    return name


def open_text(path: Path, encoding: str, errors: str = "strict") -> io.TextIOWrapper:
    """Opens the file with its line ends as they are. Arrow decompresses it by its suffix."""
    if encoding == "utf-8":
        encoding = "utf-8-sig"
    return io.TextIOWrapper(pa.input_stream(path), encoding, errors, newline="")
