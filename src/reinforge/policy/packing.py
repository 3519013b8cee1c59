"""Turns the lists, dicts and plain objects that a user's code holds into what a checkpoint can store, and back."""

import copy
import random
from collections import deque
from collections.abc import Collection, Iterator
from enum import Enum, Flag
from types import SimpleNamespace
from typing import Any, TypeGuard

import numpy as np
import torch
from gymnasium import Env, Space
from gymnasium.vector import VectorEnv
from pydantic import BaseModel
from torch import Tensor, nn

from reinforge.capture.guards import is_users, package_of
from reinforge.core.python_state import generator_state, is_generator, set_generator_state, walk

Packed = list[Any]
"""A kind, such as `dict`, and a content."""

SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple, "deque": deque, "set": set}
OF_ANY_MODULE = vars(nn.Module()).keys()
_DEEPEST = 16


class Unsavable(Exception):
    """A value cannot be packed or unpacked. The text continues "it is or holds something"."""


def is_scalar(value: Any) -> bool:
    """Returns whether the value is None, or one number, flag or string."""
    return value is None or type(value) in (bool, int, float, str) or isinstance(value, np.number | np.bool_)


def is_dense(value: Any) -> TypeGuard[Tensor]:
    """Returns whether the value is a tensor with ordinary storage: neither sparse nor lazy."""
    return isinstance(value, Tensor) and value.layout == torch.strided and not nn.parameter.is_lazy(value)


def equal(first: Any, second: Any) -> bool:
    """Compares two values, which may be tensors or arrays, or lists and dicts that hold those."""
    if type(first) is dict and type(second) is dict:
        return first.keys() == second.keys() and all(equal(value, second[key]) for key, value in first.items())
    if type(first) is list and type(second) is list:
        return len(first) == len(second) and all(map(equal, first, second))
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return first.equal(second.to(first.device))
    if isinstance(first, Tensor | np.ndarray) or isinstance(second, Tensor | np.ndarray):
        return type(first) is type(second) and np.array_equal(first, second)
    return bool(first == second)


def copied(value: Any, device: torch.device | str = "cpu") -> Any:
    """Returns a deep copy whose tensors are on this device."""
    if isinstance(value, Tensor):
        return value.detach().to(device, copy=True)
    if type(value) is list:
        return [copied(item, device) for item in value]
    if type(value) is dict:
        return {key: copied(item, device) for key, item in value.items()}
    return copy.deepcopy(value)


def refilled(present: Tensor, value: Tensor, taken: set[int]) -> Tensor:
    """Copies `value` into `present`, which an optimiser may hold. If its memory is `taken`, returns a new one."""
    place = present.untyped_storage().data_ptr()
    is_free = place not in taken and present.is_contiguous()
    taken.add(place)
    if (present.shape, present.dtype) == (value.shape, value.dtype):
        if equal(present, value):
            return present
        if is_free:
            present.detach().copy_(value)
            return present
    return value.to(present.device, copy=True)


def needs_no_saving(value: Any) -> bool:
    """Returns whether the value is a setting, code or a part of the library, which a resumed run builds again."""
    is_code = isinstance(value, type) or (callable(value) and not is_users(type(value)))
    is_ours = package_of(type(value)) in ("reinforge", "logging")
    # A distribution is the result of one forward pass, which code keeps only to look at it afterwards.
    is_setting = isinstance(value, BaseModel | Space | torch.device | torch.dtype | torch.distributions.Distribution)
    return is_setting or ((is_code or is_ours) and not isinstance(value, nn.Module))


def _is_plain_object(value: Any) -> bool:
    """Returns whether its attributes are all of its state, as with a dataclass or running statistics."""
    if isinstance(value, nn.Module | Env | VectorEnv | Collection) or not hasattr(value, "__dict__"):
        return False
    return isinstance(value, SimpleNamespace) or is_users(type(value)) or package_of(type(value)) == "gymnasium"


def _packed_member(member: Enum) -> Packed:
    """A combination of flags has no name of its own."""
    kind = type(member)
    key = member.value if isinstance(member, Flag) else member.name
    return ["enum", pack([kind.__module__, kind.__qualname__, key], ())]


def _enum_named(module: str, name: str, present: Any) -> type[Enum]:
    """Finds an enum among those that are defined already, since reading a checkpoint must import nothing."""
    if isinstance(present, Enum) and type(present).__qualname__ == name:
        return type(present)
    defined = walk([(0, Enum)], lambda kind: enumerate(type.__subclasses__(kind)))
    named: list[type[Enum]] = [kind for _, kind in defined if kind.__qualname__ == name]
    if not named:
        raise Unsavable(f"of the unknown enum {name}")
    # A script has another name when it is imported. Of a class that was defined again, the newest comes first.
    return next((kind for kind in named if kind.__module__ == module), named[0])


def _member(kind: type[Enum], key: str | int | None) -> Enum:
    try:
        return kind[key] if isinstance(key, str) else kind(key)
    except (KeyError, ValueError):
        raise Unsavable(f"that is no member of {kind.__name__}") from None


def _member_from_object(attributes: Packed, kind: type[Enum]) -> Enum:
    """An older checkpoint holds a member's attributes. Loading those into another member would ruin the enum."""
    stored = {key: item for (_, key), (_, item) in attributes[1]}
    return _member(kind, stored.get("_value_" if issubclass(kind, Flag) else "_name_"))


def pack(value: Any, saved: Collection[int], within: tuple[int, ...] = ()) -> Packed:
    """Packs a value, whose arrays it shares. `saved` has the ids of what is saved elsewhere."""

    def inner(part: Any) -> Packed:
        return pack(part, saved, (*within, id(value)))

    if is_scalar(value):
        return ["value", value]
    if isinstance(value, Enum):
        return _packed_member(value)
    if id(value) in saved or needs_no_saving(value):
        return ["kept", None]
    if len(within) > _DEEPEST or id(value) in within:
        raise Unsavable("that is nested too deeply")
    if is_dense(value):
        return ["array", value.detach()]
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return ["array", value]
    if isinstance(value, dict):
        return ["dict", [[inner(key), inner(item)] for key, item in value.items()]]
    if SEQUENCES.get(type(value).__name__) is type(value):
        return [type(value).__name__, list(map(inner, value))]
    if isinstance(value, np.random.Generator | random.Random | torch.Generator) and is_generator(value):
        return ["generator", inner(generator_state(value))]
    if hasattr(value, "state_dict") and hasattr(value, "load_state_dict"):
        return ["state", inner(value.state_dict())]
    if _is_plain_object(value):
        return ["object", inner(vars(value))]
    raise Unsavable(f"of the type {type(value).__name__}")


def try_pack(value: Any, saved: Collection[int]) -> Packed | None:
    """Packs a value, or returns None if it cannot be packed. `UnsavedState` stops the run if such a value changes."""
    try:
        return pack(value, saved)
    except Unsavable:
        return None


def innermost(packed: Packed, path: str = "") -> Iterator[tuple[str, Packed]]:
    """Yields the parts of a packed value that are no containers or objects, each with its path."""
    kind, content = packed
    if kind in ("state", "object", "enum"):
        yield from innermost(content, path)
    elif kind == "dict":
        for (_, key), item in content:
            yield from innermost(item, f"{path}/{key}")
    elif kind in SEQUENCES:
        for index, item in enumerate(content):
            yield from innermost(item, f"{path}/{index}")
    else:
        yield path, packed


def holds_arrays(packed: Packed) -> bool:
    """Returns whether there is a tensor or an array at any depth, other than a generator's state."""
    return any(kind == "array" for _, (kind, _) in innermost(packed))


def can_restore(packed: Packed, initial: Packed | None) -> bool:
    """Returns whether a newly built owner, whose value is `initial`, has every object that `unpack` would load into."""
    kind, content = packed
    initial_kind, initial_content = initial or ("nothing", [])
    if kind == "dict":
        known = {}
        if initial_kind == "dict":
            known = {repr(key): item for key, item in initial_content}
        return all(can_restore(key, None) and can_restore(item, known.get(repr(key))) for key, item in content)
    if kind in SEQUENCES:
        places = {}
        if initial_kind in ("list", "tuple"):
            places = dict(enumerate(initial_content))
        return all(can_restore(item, places.get(place)) for place, item in enumerate(content))
    if kind == "object":
        return initial_kind == kind and can_restore(content, initial_content)
    return kind in ("value", "array", "enum", initial_kind)


def unpack(packed: Packed, present: Any = None, taken: set[int] | None = None) -> Any:
    """Undoes `pack`. It changes `present` in place where it can, since optimisers and recordings refer to it."""
    kind, content = packed
    if kind == "enum":
        module, name, key = unpack(content)
        return _member(_enum_named(module, name, present), key)
    if kind == "object" and isinstance(present, Enum):
        return _member_from_object(content, type(present))
    if kind in ("state", "generator", "object", "kept"):
        if present is None:
            raise Unsavable("that the constructor did not make")
        if kind == "state":
            present.load_state_dict(unpack(content, present.state_dict()))
        elif kind == "generator":
            set_generator_state(present, unpack(content))
        elif kind == "object":
            unpack(content, vars(present), taken)
        return present
    if kind == "array" and isinstance(present, Tensor) and isinstance(content, Tensor):
        return refilled(present, content, set() if taken is None else taken)
    if kind in ("value", "array"):
        return copy.deepcopy(content)
    if kind == "dict":
        own = present if isinstance(present, dict) else {}
        keys = [unpack(key) for key, _ in content]
        items = [unpack(item, own.get(key), taken) for key, (_, item) in zip(keys, content, strict=True)]
        own.clear()
        for key, item in zip(keys, items, strict=True):
            own[key] = item
        return own
    before = {}
    if isinstance(present, list | tuple):
        before = dict(enumerate(present))
    parts = [unpack(item, before.get(place), taken) for place, item in enumerate(content)]
    if kind == "deque":
        return deque(parts, getattr(present, "maxlen", None))
    return SEQUENCES[kind](parts)


def ids_in(*roots: nn.Module) -> set[int]:
    """Returns the ids of what the modules' own `state_dict` saves."""
    return {id(part) for root in roots for part in (*root.modules(), *root.parameters(), *root.buffers())}


def users_modules(root: nn.Module) -> dict[str, nn.Module]:
    """Returns the modules whose classes are the user's, by their paths."""
    return {path: module for path, module in root.named_modules() if is_users(type(module))}


def users_attributes(root: nn.Module, *others: nn.Module) -> Iterator[tuple[str, nn.Module, str, Any]]:
    """Yields what a user's code has set on its modules: the module's path, the module, the name and the value.

    Modules that also belong to one of the `others` are left out.
    """
    modules = users_modules(root)
    foreign = ids_in(*others) if modules else set()
    for path, module in modules.items():
        if id(module) in foreign:
            continue
        for key, value in vars(module).items():
            if key not in OF_ANY_MODULE:
                yield path, module, key, value
