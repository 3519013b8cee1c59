"""Compiles exported C as a strict user would."""

import ctypes
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

STRICT = ["-O2", "-Wall", "-Wextra", "-Werror", "-pedantic"]
NEEDS_GCC = pytest.mark.skipif(not (shutil.which("gcc") and shutil.which("g++")), reason="needs gcc and g++")


def run(*words):
    done = subprocess.run(words, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def library(first, *others):
    """A double anywhere in the sources is an error."""
    built = Path(first).with_suffix(".so").absolute()
    run("gcc", "-std=c99", *STRICT, "-Wdouble-promotion", "-shared", "-fPIC", "-o", built, first, *others, "-lm")
    return ctypes.CDLL(str(built))


def floats(*parts):
    return np.concatenate([np.ravel(part) for part in parts], dtype=np.float32)


def call(function, *arrays):
    function(*(ctypes.c_void_p(array.ctypes.data) for array in arrays))
