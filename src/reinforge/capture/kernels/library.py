"""The fixed set of kernels, with which any tape can run at once."""

import ctypes
import logging
from collections.abc import Callable
from functools import cache
from typing import Any

from llvmlite import ir

from reinforge.capture.kernels import indexing, interpreter, maps, matmul, reductions, stateful
from reinforge.capture.kernels.machine_code import MachineCode

logger = logging.getLogger(__name__)


def write_module() -> Any:
    """Returns the LLVM module that defines every kernel."""
    module = ir.Module("kernels")
    for family in (interpreter, maps, reductions, indexing, matmul, stateful):
        family.define(module)
    return module


def _announce_and_write() -> Any:
    logger.info("Compiling the capture kernels for this processor. This happens once per install and takes seconds.")
    return write_module()


@cache
def _library() -> MachineCode:
    return MachineCode("kernels", b"", _announce_and_write)


@cache
def address_of(kernel: str) -> int:
    """Returns the address of a kernel's machine code. The first call compiles or loads all kernels."""
    return _library().address_of(kernel)


@cache
def program_runner() -> Callable[[ctypes.c_void_p], None]:
    """Returns the function that runs the program at an address. It releases the GIL while it runs."""
    return ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address_of("run_program"))


@cache
def program_repeater() -> Callable[[ctypes.c_void_p, int], None]:
    """Returns the function that runs the program at an address a number of times."""
    return ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(address_of("repeat_program"))
