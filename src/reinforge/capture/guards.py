"""Notices changes to the Python values that a function depends on, which a recording holds as constants."""

import pickle
import random
import sys
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache, partial
from operator import call, is_
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

Reader = Callable[[], Any]

_LIBRARIES = {"reinforge", "torch", "keras", "numpy", "gymnasium", "pydantic", *sys.stdlib_module_names}
# Methods that PyTorch or Keras calls by itself. Any other method is watched once some code mentions its name.
_ENTRY_POINTS = {"forward", "backward", "setup_context", "call", "train", "__call__", "__getattr__", "__getitem__"}
_ENTRY_POINTS |= {"__float__", "__int__", "__bool__", "__len__", "__iter__", "__contains__"}
_HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
_SCALARS = bool, int, float, complex, str, bytes, type(None), np.generic, torch.dtype, torch.device
_SETTINGS = *_SCALARS, tuple, FunctionType, BuiltinFunctionType
# Larger containers and arrays than these are compared only in a whole check, and the very largest arrays never.
_MOST_ITEMS = 256
_MOST_BYTES = 1 << 16
_MOST_BYTES_IN_WHOLE = 1 << 24
_MISSING = object()


def package_of(thing: Any) -> str:
    """Returns the top-level package that defines a module, a class or a function."""
    name = thing.__name__ if isinstance(thing, ModuleType) else getattr(thing, "__module__", None)
    return str(name).partition(".")[0]


def is_users(thing: Any) -> bool:
    """Returns whether a module, a class or a function comes from outside Reinforge and the libraries it knows."""
    return package_of(thing) not in _LIBRARIES


@cache
def _names_in(code: CodeType) -> frozenset[str]:
    """Returns the globals and attributes that the code mentions, including strings that it may pass to `getattr`."""
    inner = [_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    return frozenset(code.co_names).union(
        [constant for constant in code.co_consts if isinstance(constant, str)], *inner
    )


def _cell_value(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING


def _generator_state(generator: Any) -> bytes:
    if isinstance(generator, np.random.Generator):
        return pickle.dumps(generator.bit_generator.state)
    if hasattr(generator, "getstate"):
        return pickle.dumps(generator.getstate())
    return pickle.dumps(generator.get_state(False))


def _checksum(array: np.ndarray) -> int:
    return zlib.crc32(array.tobytes())


def _is_data(thing: Any) -> bool:
    """Returns whether an item of a large container is worth following."""
    # A large container of code, such as a library's registry, would lead through the whole interpreter.
    if isinstance(thing, Tensor | np.ndarray | nn.Module | dict | list | deque | set | tuple):
        return True
    if isinstance(thing, _SCALARS) or callable(thing) or not is_users(type(thing)):
        return False
    return "-packages" not in str(getattr(sys.modules.get(type(thing).__module__), "__file__", ""))


class _Items:
    """The present items of a container. It equals another that has the very same objects."""

    def __init__(self, container: Any) -> None:
        if isinstance(container, dict):
            self.items = [*container, *container.values()]
        else:
            self.items = list(container)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Items):
            return False
        return len(self.items) == len(other.items) and all(map(is_, self.items, other.items))


class _Walk:
    """A traversal of everything that some objects can reach through the attributes in `names`.

    It collects a reader for each value to watch, and adds to `names` the names that the code it meets mentions.
    Unless it is `whole`, it leaves out most of what is large.
    """

    def __init__(self, roots: Iterable[Any], names: set[str], whole: bool) -> None:
        self._is_whole = whole
        self.has_left_out = False
        self.names = names
        self.has_users_code = False
        self.objects: list[tuple[Reader, str]] = []
        """Readers that must return the same object again, each with a label for messages."""
        self.values: list[tuple[Reader, str]] = []
        """Readers that must return an equal value again, each with a label for messages."""
        self.generators: list[tuple[Reader, str]] = []
        self._seen: dict[int, Any] = {}
        self._pending = [(root, "") for root in roots]
        while self._pending:
            thing, label = self._pending.pop()
            if not isinstance(thing, _SCALARS) and id(thing) not in self._seen:
                self._seen[id(thing)] = thing
                self._visit(thing, label)

    def _follow(self, read: Reader, label: str) -> None:
        self.objects.append((read, label))
        self._pending.append((read(), label))

    def _entries(self, holder: Any, keys: Iterable[Any], owner: str) -> None:
        for key in keys:
            self._follow(partial(holder.get, key, _MISSING), f"{owner}.{key}" if owner else str(key))

    def _visit(self, thing: Any, label: str) -> None:
        if isinstance(thing, Tensor):
            self._tensor(thing, label)
        elif isinstance(thing, np.ndarray):
            self._array(thing, label)
        elif isinstance(thing, np.random.Generator | np.random.RandomState | random.Random):
            self.generators.append((partial(_generator_state, thing), label))
        elif isinstance(thing, dict | list | deque | set | tuple):
            self._container(thing, label)
        elif isinstance(thing, FunctionType):
            self._function(thing)
        elif isinstance(thing, MethodType | partial | staticmethod | classmethod | property):
            inner = ("__func__", "__self__", "func", "args", "keywords", "fget")
            self._pending += [(getattr(thing, name, None), label) for name in inner]
        elif isinstance(thing, type):
            self._class(thing)
        elif isinstance(thing, ModuleType):
            if is_users(thing):
                self._entries(vars(thing), self.names & vars(thing).keys(), thing.__name__)
        else:
            self._instance(thing)

    def _tensor(self, tensor: Tensor, label: str) -> None:
        self.objects.append((partial(getattr, tensor, "requires_grad"), f"requires_grad of {label}"))
        if tensor.requires_grad:
            self.values.append((lambda: len(tensor._backward_hooks or ()), f"the hooks of {label}"))
        if tensor.layout == torch.strided and not nn.parameter.is_lazy(tensor):
            self.values.append((tensor.data_ptr, label))

    def _array(self, array: np.ndarray, label: str) -> None:
        if array.nbytes <= _MOST_BYTES:
            self.values.append((array.tobytes, label))
        elif array.nbytes <= _MOST_BYTES_IN_WHOLE:
            self.has_left_out = True
            if self._is_whole:
                self.values.append((partial(_checksum, array), label))

    def _container(self, container: Any, label: str) -> None:
        if len(container) > _MOST_ITEMS:
            self.has_left_out = True
            if self._is_whole:
                self.values.append((partial(_Items, container), label))
                self._pending += [(item, label) for item in _Items(container).items if _is_data(item)]
        if not isinstance(container, tuple):
            self.values.append((partial(len, container), label))
        if isinstance(container, dict):
            for key in list(container)[-_MOST_ITEMS:]:
                self._follow(partial(container.get, key, _MISSING), label)
        elif isinstance(container, set):
            if len(container) <= _MOST_ITEMS:
                self.values.append((partial(frozenset, container), label))
        else:
            for index in range(len(container))[-_MOST_ITEMS:]:
                self._follow(partial(container.__getitem__, index), label)

    def _function(self, function: FunctionType) -> None:
        # A library's decorator, such as torch.no_grad, hides the user's function inside its own.
        self._pending.append((getattr(function, "__wrapped__", None), ""))
        if str(function.__globals__.get("__name__")).partition(".")[0] in _LIBRARIES:
            return
        self.has_users_code = True
        code = function.__code__
        self.names |= _names_in(code)
        self._entries(function.__globals__, _names_in(code) & function.__globals__.keys(), "")
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._follow(partial(_cell_value, cell), name)
        for defaults in (function.__defaults__, function.__kwdefaults__):
            self._pending.append((defaults, f"a default of {code.co_name}"))

    def _class(self, kind: type) -> None:
        # A base class uses `_captured_methods` to list the methods of its subclasses that run in a captured function.
        called = self.names.union(getattr(kind, "_captured_methods", ())) - {"__init__"}
        for base in filter(is_users, kind.__mro__):
            self.has_users_code = True
            self.values.append((partial(len, vars(base)), f"the attributes of {base.__name__}"))
            self._entries(vars(base), called & vars(base).keys(), base.__name__)

    def _instance(self, thing: Any) -> None:
        kind = type(thing)
        own = getattr(thing, "__dict__", None)
        # An object that makes up any attribute it is asked for may have made this one up too.
        if not isinstance(own, Mapping):
            own = {}
        keys = self.names & own.keys()
        if is_users(kind):
            self._pending.append((kind, ""))
            self.values.append((partial(len, own), f"the attributes of {kind.__name__}"))
            for slot in self.names.intersection(getattr(kind, "__slots__", ())):
                self._follow(partial(getattr, thing, slot, _MISSING), f"{kind.__name__}.{slot}")
        if isinstance(thing, nn.Module):
            self._follow(partial(getattr, thing, "training"), f"{kind.__name__}.training")
            keys |= {"forward"} & own.keys()
            if any(package_of(base) in ("torch", "keras") and base is not nn.Module for base in kind.__mro__):
                # Watch the settings of a library's layer, such as a dropout rate.
                keys |= {key for key, value in own.items() if key[0] != "_" and isinstance(value, _SETTINGS)}
            for members in (thing._modules, thing._parameters, thing._buffers):
                # A scripted module has views in place of these dicts.
                if isinstance(members, dict):
                    entries = members
                else:
                    entries = dict(members.items())
                self._entries(entries, entries, kind.__name__)
            self.values.append((partial(len, thing._modules), f"the layers of {kind.__name__}"))
            self._pending += [(own[name], f"the hooks of {kind.__name__}") for name in _HOOKS]
        self._entries(own, keys, kind.__name__)


class _WalkToUsersCode(_Walk):
    """Ends at the first code of a user, which may lead on through all of a library such as Transformers."""

    def _visit(self, thing: Any, label: str) -> None:
        if not self.has_users_code:
            super()._visit(thing, label)


def holds_users_code(roots: Iterable[Any]) -> bool:
    """Returns whether these objects can reach any code from outside Reinforge and the libraries it knows."""
    return _WalkToUsersCode(roots, set(_ENTRY_POINTS), whole=False).has_users_code


class Guard:
    """A snapshot of what some objects' code can read: attributes, globals, closures, hooks and training modes.

    It errs toward watching too much, which at worst costs a needless recording.
    """

    def __init__(self, roots: Iterable[Any], whole: bool = False) -> None:
        roots = list(roots)
        names = set(_ENTRY_POINTS)
        known = 0
        while len(names) > known:
            known = len(names)
            walk = _Walk(roots, names, whole)
        self._whole: Guard | None = None
        if walk.has_left_out and not whole:
            self._whole = Guard(roots, whole=True)
        self.has_users_code: bool = (self._whole or walk).has_users_code
        generators = [(partial(_generator_state, random), "Python"), (partial(_generator_state, np.random), "NumPy")]
        self._generators = [(read, read(), label) for read, label in generators + walk.generators]
        self._labels = [label for _, label in walk.values + walk.objects]
        self._value_readers = [read for read, _ in walk.values]
        self._object_readers = [read for read, _ in walk.objects]
        self._values = list(map(call, self._value_readers))
        self._objects = list(map(call, self._object_readers))

    def _differences(self) -> Iterator[bool]:
        # Lengths come first, as an item of a list that has shrunk cannot be read.
        yield from (read() != before for read, before in zip(self._value_readers, self._values, strict=True))
        for now, before in zip(map(call, self._object_readers), self._objects, strict=True):
            yield now is not before and not (type(now) is type(before) and isinstance(now, _SCALARS) and now == before)

    def change(self, whole: bool = True) -> str | None:
        """Returns the name of a value that has changed since the snapshot, or None."""
        if whole and self._whole:
            return self._whole.change()
        values = list(map(call, self._value_readers))
        if values == self._values and all(map(is_, map(call, self._object_readers), self._objects)):
            return None
        return next((label for label, differs in zip(self._labels, self._differences(), strict=True) if differs), None)

    def side_effect(self) -> str | None:
        """Returns a fallback reason if code that ran since the snapshot changed Python state or drew
        Python-side noise.
        """
        label = next((label for read, before, label in self._generators if read() != before), None)
        if label:
            return f"it draws random numbers from {label}. Those of PyTorch can be captured"
        label = self.change()
        if label is None:
            return None
        return f"it changes {label} in Python. A buffer that is changed in place can be captured"
