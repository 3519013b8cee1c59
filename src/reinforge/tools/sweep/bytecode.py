"""Tells from a function's bytecode what it does, reads and changes. A notebook's functions have no source file."""

import dis
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from types import CodeType, FunctionType, ModuleType
from typing import Any

from reinforge.envs.layers import is_users_module

_ITEM_WRITES = ("STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR")
_ADDING_METHODS = ("add", "append", "appendleft", "extend", "insert", "setdefault", "update")
_REMOVING_METHODS = ("clear", "discard", "pop", "popitem", "popleft", "remove")
_WRITING_METHODS = (*_ADDING_METHODS, *_REMOVING_METHODS, "fill", "reverse", "sort")
# These change their first argument.
_WRITING_FUNCTIONS = ("copyto", "heapify", "heappop", "heappush", "insort", "shuffle")


def _codes(code: CodeType) -> Iterator[CodeType]:
    """Yields a function's code, and that of the functions and comprehensions within it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def _steps(function: FunctionType) -> list[dis.Instruction]:
    return [step for code in _codes(function.__code__) for step in dis.get_instructions(code) if step.opname != "COPY"]


def instructions_of(function: FunctionType) -> list[Any]:
    """Returns what a function does, without its comments and its place in a file or a cell."""
    parts: list[Any] = []
    for code in _codes(function.__code__):
        parts += [code.co_code.hex(), code.co_names]
        for constant in code.co_consts:
            if isinstance(constant, frozenset):
                parts.append(sorted(map(repr, constant)))
            elif not isinstance(constant, CodeType):
                parts.append(repr(constant))
    return parts


def _operands(function: FunctionType, *operations: str) -> set[str]:
    """Returns the names to which a function applies these operations."""
    return {step.argval for step in _steps(function) if step.opname in operations}


def assigned_by(function: FunctionType) -> set[str]:
    """Returns the names that a function assigns in a module, a closure or a class, as it does to a counter."""
    on_self = [step for owner, step in pairwise(_steps(function)) if owner.argrepr.endswith("self")]
    of_self = {step.argval for step in on_self if step.opname.endswith("_ATTR")}
    enclosed = _operands(function, "STORE_DEREF") & set(function.__code__.co_freevars)
    return enclosed | _operands(function, "STORE_GLOBAL") | (_operands(function, "STORE_ATTR") - of_self)


def state_set_by(function: FunctionType) -> set[str]:
    """Returns the attributes that a function assigns in objects that are already made."""
    if function.__name__ in ("__init__", "__post_init__"):
        return set()
    return _operands(function, "STORE_ATTR")


def _start_of(step: dis.Instruction) -> tuple[int | None, int | None]:
    place = step.positions or dis.Positions()
    return place.lineno, place.col_offset


def filled_by(function: FunctionType) -> set[str]:
    """Returns the names of the containers that a function writes to, as it does to a log or a cache."""
    steps = _steps(function)
    # In `self.cache[key] = value`, the write starts at the same column as the steps that load `self` and `cache`.
    starts = {_start_of(step) for step in steps if step.opname in _ITEM_WRITES or step.argval in _WRITING_METHODS}
    named = [step for step in steps if isinstance(step.argval, str)]
    starts |= {_start_of(argument) for step, argument in pairwise(named) if step.argval in _WRITING_FUNCTIONS}
    outer = read_by(function)
    loads = [step for step in named if _start_of(step) in starts]
    return {step.argval for step in loads if step.opname == "LOAD_ATTR" or step.argval in outer}


def read_by(function: FunctionType) -> dict[str, Any]:
    """Returns a function's default arguments, and what it names in its closure, its module and the user's others."""
    names = sorted({name for code in _codes(function.__code__) for name in code.co_names})
    # An attribute, as in `self.reward`, has nothing to do with a global of that name.
    loaded = sorted(_operands(function, "LOAD_GLOBAL", "LOAD_NAME"))
    read = {name: function.__globals__[name] for name in loaded if name in function.__globals__}
    for alias, module in list(read.items()):
        if isinstance(module, ModuleType) and is_users_module(module.__name__):
            read |= {f"{alias}.{name}": vars(module)[name] for name in names if name in vars(module)}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        # A variable that has no value yet has an empty cell.
        with suppress(ValueError):
            read[name] = cell.cell_contents
    parameters = function.__code__.co_varnames[: function.__code__.co_argcount]
    read |= zip(reversed(parameters), reversed(function.__defaults__ or ()), strict=False)
    return read | (function.__kwdefaults__ or {})
