"""Tells from an env's code whether its copies could share state. An env that cannot is spared a trial."""

import dis
import inspect
import sys
from collections.abc import Iterator
from enum import Enum
from numbers import Number
from types import CodeType, ModuleType
from typing import Any

from reinforge.core.python_state import Children, items_of, walk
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


def _is_own_class(value: Any) -> bool:
    return inspect.isclass(value) and not _is_harmless(value.__module__)


def _is_own_function(value: Any) -> bool:
    return inspect.isfunction(value) and not _is_harmless(value.__module__)


def _members(kind: type) -> dict[str, Any]:
    own = {name: value for name, value in vars(kind).items() if name not in ("metadata", "_abc_impl")}
    return {name: value for name, value in own.items() if not name.startswith("__") or inspect.isfunction(value)}


def _names_after(operation: str, function: Any) -> list[str]:
    """Returns the names to which a function's code applies this operation."""
    return [step.argval for step in _instructions(function.__code__) if step.opname == operation]


def _referred_to(value: Any) -> Children:
    """Returns what a class, a function or a constant container refers to."""
    if isinstance(value, _CONSTANTS):
        return []
    if isinstance(value, tuple | frozenset):
        return items_of(value)
    if isinstance(value, property):
        return items_of([value.fget, value.fset])
    if isinstance(value, staticmethod | classmethod):
        return items_of([value.__func__])
    if _is_own_class(value):
        return items_of([*value.__bases__, *_members(value).values()])
    if _is_own_function(value):
        of_closure = inspect.getclosurevars(value).nonlocals.values()
        of_module = [value.__globals__.get(name) for name in _names_after("LOAD_GLOBAL", value)]
        return items_of([*(value.__defaults__ or ()), *of_closure, *of_module])
    return []


def _reaches_outside(code: CodeType) -> bool:
    """Returns whether a function assigns to a variable that is not its own, reads a file or imports a way out."""
    for instruction in _instructions(code):
        operation = instruction.opname
        name = instruction.argval
        if operation == "STORE_GLOBAL" or (operation == "STORE_DEREF" and name in code.co_freevars):
            return True
        if operation == "IMPORT_NAME" and not _is_harmless(name):
            return True
        if operation in ("LOAD_GLOBAL", "LOAD_ATTR", "LOAD_METHOD") and name in _READS_A_FILE:
            return True
    return False


def _is_fixed(value: Any) -> bool:
    """Returns whether the value itself cannot change, whatever it refers to."""
    if isinstance(value, (*_CONSTANTS, tuple, frozenset, property, staticmethod, classmethod, type)):
        return True
    if isinstance(value, ModuleType):
        return _is_harmless(value.__name__)
    if _is_own_function(value):
        return not _reaches_outside(value.__code__)
    if inspect.isroutine(value):
        return _is_harmless(getattr(value, "__module__", None))
    return type(value).__module__.startswith(("gymnasium.spaces", "gymnasium.envs.registration"))


def _reaches_state(roots: list[Any]) -> bool:
    """Follows classes and functions to all that they refer to, and returns whether something there can change."""
    assigned: set[str] = set()
    class_constants: set[str] = set()
    for _, value in walk([("roots", tuple(roots))], _referred_to):
        if not _is_fixed(value):
            return True
        if _is_own_class(value):
            class_constants |= {name for name, member in _members(value).items() if isinstance(member, _CONSTANTS)}
        elif _is_own_function(value):
            assigned.update(_names_after("STORE_ATTR", value))
    # An assignment to an attribute of such a name may be one to the class.
    return bool(assigned & class_constants)


def is_self_contained(kind: type) -> bool:
    """Returns whether the methods of a class reach nothing that can change but their own object."""
    return not _reaches_state([kind])


def may_share_state(first: Any, second: Any) -> bool:
    """Returns false if two copies that have been reset hold nothing in common, and their code reaches nothing else."""
    of_second = {id(value) for _, _, value in attributes_in(second)}
    reached = [type(layer) for layer in layers_of(first)]
    for _, name, value in attributes_in(first):
        is_common = id(value) in of_second and name not in ("metadata", "_metadata", "_saved_kwargs")
        if is_common or inspect.isfunction(value):
            reached.append(value)
        else:
            reached.append(type(value))
    return _reaches_state(reached)
