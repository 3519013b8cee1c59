"""Compiles C source with this machine's compiler, and loads it into this process."""

import ctypes
import logging
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

from reinforge.core.errors import ReinforgeError

logger = logging.getLogger("reinforge")

COMPILERS = ("cc", "gcc", "clang")
_PROBE = "#include <math.h>\nfloat probe(float x) { return expf(x); }\n"


def load_library(compiler: str, files: Mapping[str, str]) -> ctypes.CDLL:
    """Builds a shared library from files, which are given as name: content."""
    # Windows cannot remove a library that is loaded.
    with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        for name, content in files.items():
            Path(folder, name).write_text(content, encoding="utf-8")
        sources = [name for name in files if name.endswith(".c")]
        command = [compiler, "-std=c99", "-O2", "-shared", "-fPIC", "-o", "library.so", *sources, "-lm"]
        try:
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
            if done.returncode == 0:
                return ctypes.CDLL(str(Path(folder, "library.so")))
            problem = done.stderr
        except OSError as error:
            problem = str(error)
    raise ReinforgeError(f"{compiler} cannot build the exported policy, so it was not written: {problem[:1000]}")


def find_compiler() -> str | None:
    """Returns a compiler on the PATH whose output runs here, unlike that of a cross-compiler or of a placeholder."""
    for compiler in filter(None, map(shutil.which, COMPILERS)):
        try:
            load_library(compiler, {"probe.c": _PROBE})
        except ReinforgeError as error:
            logger.debug(str(error))
        else:
            return compiler
    return None
