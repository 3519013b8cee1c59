"""Opens a text file in the encoding in which an editor or Excel saved it."""

import codecs
import io
import re
from pathlib import Path

import chardet
import pyarrow as pa

_CODE_PAGES = [*(f"cp{number}" for number in range(1250, 1258)), "cp874", "cp932", "cp949", "gb18030"]
_SAMPLED_BYTES = 1 << 24
_WORD = re.compile(rb"[@-~\x80-\xff]+")
_SIGNS = "€£§°µ±·«»ªº©®“”„…\N{RIGHT SINGLE QUOTATION MARK}\N{EN DASH}\N{NO-BREAK SPACE}"
# Within a word, the byte of a superscript is more likely a Polish letter.
_WITHOUT_ACCENTS = re.compile(f"[@-~{_SIGNS}]*[²³¼½¾]?".encode("cp1252"))
_LEAST_CONFIDENCE = 0.06
_CLEAR_LEAD = 3
# Ordinary French or Italian words may fit another code page twice as well as their own.
_WESTERN_ALLOWANCE = 2.5
# What cp1252 makes of Turkish, Polish and Hungarian letters.
_SUSPICIOUS = re.compile("[ýþðÝÞ³¹]|õ(?!e)")


def _code_page_of(sample: bytes) -> str | None:
    """Returns the code page that clearly fits best, or cp1252 if that fits nearly as well, or else None."""
    # Each word counts once, since a table's numbers and repeated labels drown out what tells the languages apart.
    words = b" ".join(word for word in dict.fromkeys(_WORD.findall(sample)) if not _WITHOUT_ACCENTS.fullmatch(word))
    if not words:
        return "cp1252"
    guesses = chardet.detect_all(words, ignore_threshold=True, include_encodings=_CODE_PAGES)
    names = [codecs.lookup(guess["encoding"] or "ascii").name for guess in guesses]
    confidences: dict[str, float] = {}
    for name, guess in zip(names, guesses, strict=True):
        confidences.setdefault(words.decode(name, "replace"), guess["confidence"])
    best, second, *_ = *confidences.values(), 0.0
    if names[0] == "cp1252" or best >= max(_LEAST_CONFIDENCE, _CLEAR_LEAD * second):
        return names[0]
    western = words.decode("cp1252", "replace")
    if best < _WESTERN_ALLOWANCE * confidences.get(western, 0.0) and not _SUSPICIOUS.search(western):
        return "cp1252"
    return None


def encoding_of(path: Path) -> str:
    """Returns Python's name for a text file's encoding, judged by its start.

    If that is in doubt it is UTF-8, so that reading stops at the first doubtful word that is used.
    """
    with pa.input_stream(path) as file:
        sample = file.read(_SAMPLED_BYTES)
    found = chardet.detect(sample, include_encodings=["utf-8", "utf-16", "cp1252"], max_bytes=_SAMPLED_BYTES)
    name = codecs.lookup(found["encoding"] or "cp1252").name
    if name.startswith("utf"):
        return name
    if sample.isascii():
        return "utf-8"
    return _code_page_of(sample) or "utf-8"


def open_text(path: Path, encoding: str, errors: str = "strict") -> io.TextIOWrapper:
    """Opens the file with its line ends as they are. Arrow decompresses it by its suffix."""
    if encoding == "utf-8":
        encoding = "utf-8-sig"
    return io.TextIOWrapper(pa.input_stream(path), encoding, errors, newline="")
