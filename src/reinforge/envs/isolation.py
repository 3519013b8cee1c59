"""Tells from an env's code whether its copies could share state. An env that cannot is spared a trial."""

import dis
import inspect
import sys
from collections.abc import Iterator
from enum import Enum
from numbers import Number
from types import CodeType, ModuleType
from typing import Any

from reinforge.envs.layers import attributes_in, layers_of

# These libraries hold no simulator for a whole process.
_LIBRARIES = {"gymnasium", "pettingzoo", "reinforge", "ale_py", "mpe2", "numpy", "scipy", "pandas", "torch", "pyspiel"}
_WAYS_OUT = {"ctypes", "http", "mmap", "multiprocessing", "socket", "sqlite3", "subprocess", "urllib"}
_HARMLESS = (_LIBRARIES | sys.stdlib_module_names) - _WAYS_OUT
_READS_A_FILE = {"open", "read_text", "read_bytes", "load", "loadtxt"}
_CONSTANTS = (type(None), str, bytes, Number, Enum, range)


def _is_harmless(module: str | None) -> bool:
    return (module or "builtins").partition(".")[0] in _HARMLESS


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


class _Reading:
    """Follows classes and functions to all that they refer to, and looks for something there that can change."""

    def __init__(self) -> None:
        self._seen: dict[int, Any] = {}
        self._assigned: set[str] = set()
        self._of_classes: set[str] = set()

    @property
    def may_assign_to_a_class(self) -> bool:
        return bool(self._assigned & self._of_classes)

    def is_fixed(self, value: Any) -> bool:
        if isinstance(value, _CONSTANTS) or id(value) in self._seen:
            return True
        self._seen[id(value)] = value
        if isinstance(value, tuple | frozenset):
            return all(map(self.is_fixed, value))
        if isinstance(value, ModuleType):
            return _is_harmless(value.__name__)
        if isinstance(value, property):
            return self.is_fixed((value.fget, value.fset))
        if isinstance(value, staticmethod | classmethod):
            return self.is_fixed(value.__func__)
        if inspect.isclass(value):
            return _is_harmless(value.__module__) or self._is_fixed_class(value)
        if inspect.isfunction(value) and not _is_harmless(value.__module__):
            return self._is_fixed_function(value)
        if inspect.isroutine(value):
            return _is_harmless(getattr(value, "__module__", None))
        return type(value).__module__.startswith(("gymnasium.spaces", "gymnasium.envs.registration"))

    def _is_fixed_class(self, kind: type) -> bool:
        own = {name: value for name, value in vars(kind).items() if name not in ("metadata", "_abc_impl")}
        own = {name: value for name, value in own.items() if not name.startswith("__") or inspect.isfunction(value)}
        self._of_classes |= {name for name, value in own.items() if isinstance(value, _CONSTANTS)}
        return self.is_fixed((*kind.__bases__, *own.values()))

    def _is_fixed_function(self, function: Any) -> bool:
        used = [*(function.__defaults__ or ()), *inspect.getclosurevars(function).nonlocals.values()]
        for instruction in _instructions(function.__code__):
            operation, name = instruction.opname, instruction.argval
            assigns_outside = operation == "STORE_DEREF" and name in function.__code__.co_freevars
            if operation == "STORE_GLOBAL" or assigns_outside:
                return False
            if operation == "IMPORT_NAME" and not _is_harmless(name):
                return False
            if operation == "STORE_ATTR":
                self._assigned.add(name)
            if operation in ("LOAD_GLOBAL", "LOAD_ATTR", "LOAD_METHOD") and name in _READS_A_FILE:
                return False
            if operation == "LOAD_GLOBAL":
                used.append(function.__globals__.get(name))
        return self.is_fixed(tuple(used))


def is_self_contained(kind: type) -> bool:
    """Returns whether the methods of a class reach nothing that can change but their own object."""
    reading = _Reading()
    return reading.is_fixed(kind) and not reading.may_assign_to_a_class


def may_share_state(first: Any, second: Any) -> bool:
    """Returns false if two copies that have been reset hold nothing in common, and their code reaches nothing else."""
    reading = _Reading()
    of_second = {id(value) for _, _, value in attributes_in(second)}
    reached = [type(layer) for layer in layers_of(first)]
    for _, name, value in attributes_in(first):
        is_common = id(value) in of_second and name not in ("metadata", "_metadata", "_saved_kwargs")
        reached.append(value if is_common or inspect.isfunction(value) else type(value))
    return not reading.is_fixed(tuple(reached)) or reading.may_assign_to_a_class
