"""Opens a text file in the encoding in which an editor or Excel saved it."""

import codecs
import io
import logging
import re
from pathlib import Path
from string import ascii_lowercase

import chardet
import pyarrow as pa

logger = logging.getLogger("reinforge")

_ENCODINGS = ["utf-8", "utf-16", "cp1252", "cp1251", "cp932", "gb18030", "cp949"]
_CODE_PAGES = ["cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257", "cp874"]
_SAMPLED_BYTES = 1 << 24
# A few accents among numbers can pass for Cyrillic or Japanese, but only with a confidence far below this.
_SURELY_NOT_LATIN = 0.05
_WORD = re.compile(rb"[A-Za-z\x80-\xff]+")
_WESTERN_ALPHABETS = {
    "French": "àâçéèêëîïôœùûüÿ",
    "German": "äéöüß",
    "Italian": "àèéìòù",
    "Nordic": "åäæéöø",
    "Portuguese": "áàâãçéêíóôõú",
    "Spanish and Catalan": "áàçéèíïñóòúü",
}
_WESTERN_SIGNS = "€£°µ±·«»¿¡ªº²½¼“”…\N{RIGHT SINGLE QUOTATION MARK}\N{EN DASH}\N{NO-BREAK SPACE}"
_WESTERN_SHARE = 0.7
_LEAST_CONFIDENCE = 0.03
_CLEAR_LEAD = 1.75
# An ordinary French or Italian word may fit another code page twice as well as its own.
_DOUBTFUL_LEAD = 3


def _is_western(words: list[bytes]) -> bool:
    """Returns whether cp1252 reads most of them as one language. chardet would take Italian weekdays for Czech."""
    spellings = [set(word.decode("cp1252", "replace").lower()) for word in words]
    alphabets = [set(ascii_lowercase + letters + _WESTERN_SIGNS) for letters in _WESTERN_ALPHABETS.values()]
    fitting = max(sum(spelling <= alphabet for spelling in spellings) for alphabet in alphabets)
    return fitting >= _WESTERN_SHARE * len(words)


def _is_latin(words: list[bytes]) -> bool:
    """Returns whether most of their bytes are ASCII. In a script of two-byte characters, at most half are."""
    letters = b"".join(words)
    return 2 * len(letters.decode("ascii", "ignore")) > len(letters)


def _code_page_of(path: Path, words: list[bytes], usual: str) -> str:
    """Returns the usual code page, unless the words clearly read better in another."""
    guesses = chardet.detect_all(b" ".join(words), ignore_threshold=True, include_encodings=_CODE_PAGES)
    confidences = {codecs.lookup(guess["encoding"] or usual).name: guess["confidence"] for guess in guesses}
    best = max(confidences, key=confidences.__getitem__)
    has_lead = confidences[best] >= max(_LEAST_CONFIDENCE, _CLEAR_LEAD * confidences.get(usual, 0))
    if has_lead and not (usual == "cp1252" and _is_western(words)):
        return best
    readings = [(word.decode(usual, "replace"), word.decode(best, "replace")) for word in words]
    doubtful = [ours for ours, other in readings if ours != other and other.isalpha() and len(other) > 2]
    if doubtful and confidences[best] >= _DOUBTFUL_LEAD * confidences.get(usual, 0):
        logger.warning(f"{path} is read as {usual}, which gives '{doubtful[0]}'. If that is wrong, save it as UTF-8.")
    return usual


def encoding_of(path: Path) -> str:
    """Detects a text file's encoding from its start, and returns Python's name for it."""
    with pa.input_stream(path) as file:
        sample = file.read(_SAMPLED_BYTES)
    found = chardet.detect(sample, include_encodings=_ENCODINGS, max_bytes=_SAMPLED_BYTES)
    name = codecs.lookup(found["encoding"] or "utf-8").name
    if name.startswith("utf") or sample.isascii():
        return name
    # Each word counts once, since a table's numbers and repeated labels drown out what tells the languages apart.
    words = [word for word in dict.fromkeys(_WORD.findall(sample)) if not word.isascii()]
    if found["confidence"] < _SURELY_NOT_LATIN and (name == "cp1251" or _is_latin(words)):
        name = "cp1252"
    if name in _CODE_PAGES:
        return _code_page_of(path, words, name)
    return name


def open_text(path: Path, encoding: str, errors: str = "strict") -> io.TextIOWrapper:
    """Opens the file with its line ends as they are. Arrow decompresses it by its suffix."""
    if encoding == "utf-8":
        encoding = "utf-8-sig"
    return io.TextIOWrapper(pa.input_stream(path), encoding, errors, newline="")
