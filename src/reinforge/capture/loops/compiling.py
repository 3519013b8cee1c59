"""The decorator that compiles a loop at its first call with each kind of arrays, or loads it from the cache."""

import ctypes
import inspect
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any, TypeVar, cast

from reinforge.capture.kernels.machine_code import MachineCode, digest_of_sources
from reinforge.capture.loops.translator import OUT_OF_RANGE, Kind, constants_of, translate

Loop = TypeVar("Loop", bound=Callable[..., Any])

_C_TYPES: dict[type, Any] = {int: ctypes.c_int64, bool: ctypes.c_int64, float: ctypes.c_double}


def _load(function: Any, annotations: list[Any], arguments: tuple[Any, ...]) -> Callable[..., int]:
    kinds: list[Kind] = [
        annotation if annotation in _C_TYPES else (argument.dtype, argument.ndim)
        for annotation, argument in zip(annotations, arguments, strict=True)
    ]
    defining_file = Path(inspect.getfile(function))
    described = repr((function.__qualname__, kinds, constants_of(function))).encode()
    source = digest_of_sources(Path(__file__).parent) + defining_file.read_bytes() + described
    address = MachineCode("loop", source, lambda: translate(function, kinds)).address_of("loop")
    c_types = [_C_TYPES.get(annotation, ctypes.py_object) for annotation in annotations]
    return cast(Callable[..., int], ctypes.PYFUNCTYPE(ctypes.c_int64, *c_types)(address))


def compiled(function: Loop) -> Loop:
    """Makes a function native. It takes its arguments by position: arrays, and what is annotated as a number."""
    annotations = [parameter.annotation for parameter in inspect.signature(function).parameters.values()]
    arrays = [place for place, annotation in enumerate(annotations) if annotation not in _C_TYPES]
    loaded: dict[tuple[Any, ...], Callable[..., int]] = {}

    @wraps(function)
    def call(*arguments: Any) -> int:
        key = tuple([(arguments[place].dtype, arguments[place].ndim) for place in arrays])
        native = loaded.get(key)
        if native is None:
            native = loaded[key] = _load(function, annotations, arguments)
        result = native(*arguments)
        if result == OUT_OF_RANGE:
            raise IndexError(f"{function.__name__}: an index is out of range")
        return result

    return cast(Loop, call)
