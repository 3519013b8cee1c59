"""Carries the variables of the user's modules to another process, which imports those modules afresh.

A script may have set `plant.PRICE = 5`, or an attribute of a class, and the envs must see that wherever they run.
"""

import ast
import inspect
import os
import pickle
import sys
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from enum import Enum
from functools import cache, partial
from types import ModuleType
from typing import Any, NamedTuple, Self

from reinforge.core.python_state import Children, is_generator, pickled, refill, walk
from reinforge.envs.constructor import Registered
from reinforge.envs.lasting import is_handle
from reinforge.envs.layers import is_users_module

_Address = tuple[str, str, str]
"""The names of a module, of one of its classes or else nothing, and of a variable there."""
_APPLIED: set[tuple[int, int]] = set()
_RECEIVED: set[str] = set()
"""The `constants` that another process has sent. A sweep's run passes them on to its workers without the script."""


def _module_of(value: Any) -> str:
    if isinstance(value, ModuleType):
        return value.__name__
    if inspect.isfunction(value) or inspect.isclass(value):
        return str(value.__module__)
    return str(type(value).__module__)


def _defining_modules(values: Iterable[Any]) -> Children:
    """Returns the user's modules that define these values, or the functions inside them."""
    found: dict[str, ModuleType] = {}
    for value in values:
        if type(value) is partial:
            found.update(_defining_modules([value.func, *value.args]))
        elif type(value) is Registered:
            found.update(_defining_modules([value.constructor]))
        name = _module_of(value)
        if name in sys.modules and is_users_module(name):
            found[name] = sys.modules[name]
    return found.items()


def _reachable(roots: Iterable[Any]) -> list[ModuleType]:
    """Returns the user's modules that define these callables, and those that they refer to."""
    found = walk(_defining_modules(roots), lambda module: _defining_modules(list(vars(module).values())))
    # What the script itself defines is sent by value.
    return [module for _, module in found if module.__name__ != "__main__"]


def _source_of(module: ModuleType) -> str:
    try:
        return inspect.getsource(module)
    except (OSError, TypeError):
        return ""


def _nodes_of(source: str) -> list[ast.AST]:
    try:
        return list(ast.walk(ast.parse(source)))
    except SyntaxError:
        return []


@cache
def _assignments(source: str) -> tuple[frozenset[str], frozenset[str]]:
    """Returns the names that a module or its classes give a literal, and those that its code sets in any other way."""
    nodes = _nodes_of(source)
    defaults: set[ast.expr] = set()
    for scope in nodes:
        for line in scope.body if isinstance(scope, ast.Module | ast.ClassDef) else ():
            if isinstance(line, ast.Assign | ast.AnnAssign) and isinstance(line.value, ast.Constant):
                defaults.update(line.targets if isinstance(line, ast.Assign) else [line.target])
    literal = set()
    computed = set()
    for node in nodes:
        if isinstance(node, ast.Name) and node in defaults:
            literal.add(node.id)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            computed.add(node.id)
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            computed.add(node.attr)
        elif isinstance(node, ast.keyword) and node.arg and isinstance(node.value, ast.Call):
            computed.add(node.arg)
    return frozenset(literal), frozenset(computed)


def _last_word(node: ast.AST) -> str:
    """Returns `b` for `b` or `a.b`, and nothing for other code."""
    return str(getattr(node, "id", "") or getattr(node, "attr", ""))


def _attributes(code: Iterable[ast.AST], context: type[ast.expr_context]) -> set[str]:
    """Returns the attributes such as `plant.PORT` that this code reads or sets, other than a method's own."""
    nodes = (node for part in code for node in ast.walk(part))
    found = {ast.unparse(node) for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, context)}
    return {text for text in found if not text.startswith(("self.", "cls."))}


class _Script(NamedTuple):
    """The names in the user's code that starts a run."""

    assigned: frozenset[str]
    made_on_demand: frozenset[str]
    """What a function sets after a test such as `if plant.CLIENT is None`. Each process makes its own."""
    called: frozenset[str]


@cache
def _script(source: str) -> _Script:
    nodes = _nodes_of(source)
    on_demand = set()
    for function in nodes:
        if isinstance(function, ast.FunctionDef):
            tests = [node.test for node in ast.walk(function) if isinstance(node, ast.If)]
            on_demand |= _attributes([function], ast.Store) & _attributes(tests, ast.Load)
    return _Script(
        frozenset(text.rpartition(".")[2] for text in _attributes(nodes[:1], ast.Store) - on_demand),
        frozenset(text.rpartition(".")[2] for text in on_demand),
        frozenset(_last_word(node.func) for node in nodes if isinstance(node, ast.Call)),
    )


@cache
def _setters(source: str) -> frozenset[tuple[str, str]]:
    """Returns the names of each function and of the global in which it stores an argument, as `PORT = port` does."""
    found = set()
    for function in _nodes_of(source):
        if isinstance(function, ast.FunctionDef):
            nodes = list(ast.walk(function))
            parameters = {node.arg for node in nodes if isinstance(node, ast.arg)}
            shared = {name for node in nodes if isinstance(node, ast.Global) for name in node.names}
            for node in nodes:
                if isinstance(node, ast.Assign) and _last_word(node.value) in parameters:
                    found |= {(function.name, name) for name in shared & set(map(_last_word, node.targets))}
    return frozenset(found)


def _scripts(modules: Collection[ModuleType]) -> list[_Script]:
    """Reads the script or the notebook, and the user's modules that it refers to beside these."""
    main = sys.modules["__main__"]
    sources = [_source_of(module) for module in (main, *_reachable([main])) if module not in modules]
    # IPython keeps the text of its cells here.
    cells = vars(main).get("In")
    if isinstance(cells, list):
        sources += map(str, cells)
    return list(map(_script, sources))


def _constants(modules: Collection[ModuleType]) -> frozenset[str]:
    """Returns the names that the script sets, or that only it can change. Even `PORT` is then a setting."""
    if not modules:
        return frozenset()
    sources = list(map(_source_of, modules))
    scripts = _scripts(modules)
    found = list(map(_assignments, sources))
    names = set[str]().union(*(literal for literal, _ in found))
    names.difference_update(*(computed for _, computed in found), *(script.made_on_demand for script in scripts))
    for script in scripts:
        names |= script.assigned
        names |= {name for source in sources for function, name in _setters(source) if function in script.called}
    return frozenset(names | _RECEIVED)


def _stays_here(name: str, value: Any, constants: Collection[str]) -> bool:
    return name not in constants and is_handle(name, value)


def _is_variable(name: str, value: Any, constants: Collection[str]) -> bool:
    if name.startswith(("__", "_abc_")) or not name.isidentifier() or _stays_here(name, value, constants):
        return False
    if isinstance(value, ModuleType) or is_generator(value):
        return False
    if inspect.isfunction(value) or inspect.isclass(value):
        # The module's own definitions come with its import, but the script may have put another in their place.
        return value.__module__ == "__main__" or value.__name__ != name
    return not hasattr(type(value), "__get__")


def _variables(module: ModuleType, constants: Collection[str]) -> Iterator[tuple[_Address, Any]]:
    for name, value in list(vars(module).items()):
        if _is_variable(name, value, constants):
            yield (module.__name__, "", name), value
        elif inspect.isclass(value) and value.__module__ == module.__name__ and not issubclass(value, Enum | tuple):
            for attribute, own in vars(value).items():
                if _is_variable(attribute, own, constants):
                    yield (module.__name__, name, attribute), own


def _assign(holder: Any, name: str, value: Any, constants: Collection[str]) -> None:
    """Changes a dict or an object in place, since other modules and default arguments may refer to it."""
    old = vars(holder).get(name)
    if type(old) is type(value) and isinstance(old, dict | list):
        refill(old, value)
    elif type(old) is type(value) and _is_plain_object(old):
        vars(old).update({key: own for key, own in vars(value).items() if not _stays_here(key, own, constants)})
    else:
        setattr(holder, name, value)


def _is_plain_object(value: Any) -> bool:
    return hasattr(value, "__dict__") and not callable(value) and not isinstance(value, Enum)


@dataclass(frozen=True)
class ModuleState:
    """The pickled variables of the user's modules that an env can reach."""

    values: dict[_Address, bytes] = field(repr=False)
    constants: tuple[str, ...] = field(default=(), repr=False)
    """The names that are carried even if they look like those of handles."""
    process: int = field(default_factory=os.getpid)

    @classmethod
    def of(cls, roots: Iterable[Any]) -> Self:
        """Reads the variables of the user's modules that these callables lead to."""
        modules = _reachable(roots)
        constants = _constants(modules)
        variables = (variable for module in modules for variable in _variables(module, constants))
        contents = {address: pickled(value) for address, value in variables}
        # What cannot be pickled, such as a connection, is made by each process for itself.
        values = {address: content for address, content in contents.items() if content is not None}
        return cls(values, tuple(sorted(constants)))

    def apply(self) -> None:
        """Gives these values to the modules that this process has imported."""
        for (module, kind, name), content in self.values.items():
            holder = sys.modules.get(module)
            if kind:
                holder = getattr(holder, kind, None)
            if holder is not None and (name not in vars(holder) or pickled(vars(holder)[name]) != content):
                _assign(holder, name, pickle.loads(content), self.constants)

    def apply_once(self) -> None:
        """Applies the values in another process, before its first env is made. Its envs may then change them."""
        key = (self.process, hash(frozenset(self.values.items())))
        if self.process != os.getpid() and key not in _APPLIED:
            _APPLIED.add(key)
            _RECEIVED.update(self.constants)
            self.apply()
