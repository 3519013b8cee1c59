"""Copies an env in the middle of an episode, for search.

`copy.deepcopy` would not do. It takes ten times as long, and the copy would replay the env's random numbers. Most envs
of Gymnasium and PettingZoo also pickle only their constructor's arguments, and would come back as new.
"""

import copy
import copyreg
import io
from collections.abc import Callable
from enum import Enum
from types import BuiltinFunctionType, CellType, FunctionType, MethodType, ModuleType, NoneType
from typing import Any

import cloudpickle
import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.utils import EzPickle

from reinforge.core.errors import SettingsError
from reinforge.core.python_state import is_generator
from reinforge.envs.camera import HOOKED, is_hook
from reinforge.envs.layers import attributes_in, holders_in

Memo = dict[int, Any]
"""The copies so far, by the id of their originals."""

_PLAIN = frozenset({NoneType, bool, int, float, complex, str, bytes, range, np.bool_, np.int64, np.float64})
_UNCHANGING = type, ModuleType, Enum, np.number, np.dtype, EnvSpec
_FOR_DRAWING = frozenset({"Surface", "Clock", "Font", "Sound", "Window"})


def _is_for_drawing(kind: type) -> bool:
    return kind.__module__.partition(".")[0] == "pygame" and kind.__name__ in _FOR_DRAWING


def _attributes(value: Any) -> dict[str, Any]:
    """Returns an object's attributes as a copy should have them, which neither draws nor films."""
    attributes = dict(vars(value))
    if "render_mode" in attributes:
        attributes["render_mode"] = None
    if is_hook(attributes.get("step")):
        for name in HOOKED:
            del attributes[name]
    return attributes


def _is_its_attributes(kind: type) -> bool:
    """Returns whether the `__dict__` is all there is to an object of this class."""
    if issubclass(kind, EzPickle):
        return True
    customised = {"__slots__", "__new__", "__reduce__", "__reduce_ex__", "__getstate__", "__deepcopy__"}
    # Generic and ABC declare slots, but empty ones.
    return kind is not object and not any(vars(base).get(name) for base in kind.__mro__[:-1] for name in customised)


class Copier:
    """Makes copies in which each random generator is replaced by the one that `stand_in` gives for it."""

    def __init__(self, stand_in: Callable[[Any], Any], own: np.random.Generator) -> None:
        self._stand_in = stand_in
        self._own = own
        self._ways: dict[type, Callable[[Any, Memo], Any]] = {}
        self._spaces: dict[int, tuple[Any, Any]] = {}
        """Each space with its copy, which all further copies share."""
        self._checked_clones: set[type] = set()

    def forget(self) -> None:
        """Lets go of the objects that the copies so far have shared."""
        self._spaces.clear()

    def __call__(self, value: Any, memo: Memo) -> Any:
        made = memo.get(id(value))
        if made is not None:
            return made
        kind = type(value)
        way = self._ways.get(kind)
        if way is None:
            way = self._ways[kind] = self._way_for(value)
        return way(value, memo)

    def _way_for(self, value: Any) -> Callable[[Any, Memo], Any]:
        kind = type(value)
        containers: dict[type, Callable[[Any, Memo], Any]] = {
            list: self._list,
            dict: self._dict,
            tuple: lambda items, memo: tuple([it if type(it) in _PLAIN else self(it, memo) for it in items]),
            np.ndarray: self._array,
            MethodType: lambda method, memo: MethodType(method.__func__, self(method.__self__, memo)),
            BuiltinFunctionType: self._built_in,
            FunctionType: self._function,
        }
        if kind in containers:
            return containers[kind]
        if kind in _PLAIN or isinstance(value, _UNCHANGING):
            return lambda same, memo: same
        if _is_for_drawing(kind):
            return lambda surface, memo: None
        if is_generator(value):
            return lambda generator, memo: self._stand_in(generator)
        if isinstance(value, gym.Space):
            return self._space
        if hasattr(kind, "clone") and hasattr(kind, "step"):
            return self._clone
        if _is_its_attributes(kind):
            return self._object
        if hasattr(kind, "__deepcopy__") and not hasattr(kind, "step"):
            return copy.deepcopy
        return self._reduced

    def _list(self, items: list[Any], memo: Memo) -> list[Any]:
        made: list[Any] = []
        memo[id(items)] = made
        made += [item if type(item) in _PLAIN else self(item, memo) for item in items]
        return made

    def _dict(self, entries: dict[Any, Any], memo: Memo) -> dict[Any, Any]:
        made: dict[Any, Any] = {}
        memo[id(entries)] = made
        self._fill(made, entries, memo)
        return made

    def _fill(self, made: dict[Any, Any], entries: dict[Any, Any], memo: Memo) -> None:
        for key, value in entries.items():
            if type(key) not in _PLAIN:
                key = self(key, memo)
            made[key] = value if type(value) in _PLAIN else self(value, memo)

    def _array(self, array: Any, memo: Memo) -> Any:
        base = array.base
        if type(base) is np.ndarray and base.flags.owndata and base.flags.forc and not base.dtype.hasobject:
            # A view, such as one line of a board, must stay a view of the copy.
            whole = self(base, memo)
            offset = array.ctypes.data - base.ctypes.data
            made = memo[id(array)] = np.ndarray(array.shape, array.dtype, whole, offset, array.strides)
            return made
        if not array.flags.writeable and array.flags.owndata:
            return array
        made = memo[id(array)] = array.copy("K")
        if array.dtype == object:
            for index, item in np.ndenumerate(array):
                made[index] = self(item, memo)
        return made

    def _object(self, value: Any, memo: Memo) -> Any:
        made = memo[id(value)] = object.__new__(type(value))
        self._fill(vars(made), _attributes(value), memo)
        self._give_generator(made)
        return made

    def _give_generator(self, made: Any) -> None:
        """An env that was never seeded would make a generator of its own at its first draw."""
        if isinstance(made, gym.Env) and not isinstance(made, gym.Wrapper):
            made._np_random = self._own

    def _built_in(self, function: Any, memo: Memo) -> Any:
        """It may be the method of an object that is copied, such as a list's `append`."""
        owner = self(function.__self__, memo)
        return function if owner is function.__self__ else getattr(owner, function.__name__)

    def _function(self, function: Any, memo: Memo) -> Any:
        """A lambda that refers to the env must refer to the copy."""
        if not (function.__closure__ or function.__defaults__):
            return function
        originals = function.__closure__ or ()
        new = [cell for cell in originals if id(cell) not in memo]
        memo |= {id(cell): CellType() for cell in new}
        cells = tuple(memo[id(cell)] for cell in originals)
        made = memo[id(function)] = FunctionType(function.__code__, function.__globals__, closure=cells)
        made.__defaults__ = self(function.__defaults__, memo)
        made.__kwdefaults__ = self(function.__kwdefaults__, memo)
        vars(made).update(vars(function))
        for cell in new:
            if _is_filled(cell):
                memo[id(cell)].cell_contents = self(cell.cell_contents, memo)
        return made

    def take_over_generators(self, env: Any) -> None:
        """Replaces the generators that a copy has made for itself, as in a reset."""
        for _, attributes in holders_in(env):
            attributes |= {name: self._stand_in(own) for name, own in attributes.items() if is_generator(own)}

    def _space(self, space: Any, memo: Memo) -> Any:
        """A space does not change, but an env may sample from it."""
        if id(space) not in self._spaces:
            made = self._object(space, memo)
            made._np_random = self._own
            self._spaces[id(space)] = self._spaces[id(made)] = space, made
        return self._spaces[id(space)][1]

    def _clone(self, env: Any, memo: Memo) -> Any:
        made = memo[id(env)] = env.clone()
        if type(made) is not type(env) or made is env:
            raise SettingsError(f"env: {type(env).__name__}.clone should return a new env, but gave {made!r:.60}")
        attributes = _attributes(made)
        for name, value in attributes.items():
            if type(value) not in _PLAIN and (isinstance(value, gym.Space) or is_generator(value)):
                attributes[name] = self(value, memo)
        made.__dict__ = attributes
        self._give_generator(made)
        if type(env) not in self._checked_clones:
            self._refuse_deep_generators(made)
        return made

    def _refuse_deep_generators(self, clone: Any) -> None:
        for path, _, value in attributes_in(clone):
            if is_generator(value) and value is not self._stand_in(value):
                raise SettingsError(
                    f"env: a clone keeps the generator `{path.partition('.')[2]}`, and so would know the env's next "
                    "random numbers. Make that an attribute of the env itself, or leave `clone` out."
                )
        self._checked_clones.add(type(clone))

    def _reduced(self, value: Any, memo: Memo) -> Any:
        """Copies by the recipe with which the object is pickled."""
        recipe: Any = copyreg.dispatch_table.get(type(value), lambda own: own.__reduce_ex__(4))(value)
        if isinstance(recipe, str):
            return value
        # The recipe's parts must outlive the memo, or a later object could get the id of one.
        memo[id(recipe)] = recipe
        parts: list[Any] = [*recipe, None, None, None]
        build, arguments, state, items, entries = parts[:5]
        made = memo[id(value)] = build(*self(arguments, memo))
        if state is not None:
            _set_state(made, self(state, memo))
        for item in items or ():
            made.append(self(item, memo))
        for key, item in entries or ():
            made[self(key, memo)] = self(item, memo)
        return made


def _is_filled(cell: Any) -> bool:
    """Returns whether a closure's variable has a value."""
    try:
        cell.cell_contents  # noqa: B018
    except ValueError:
        return False
    return True


def _set_state(made: Any, state: Any) -> None:
    if hasattr(type(made), "__setstate__"):
        made.__setstate__(state)
        return
    attributes, slots = state if isinstance(state, tuple) else (state, {})
    for name, value in ((attributes or {}) | slots).items():
        object.__setattr__(made, name, value)


def _set_attributes(made: Any, attributes: dict[str, Any]) -> None:
    vars(made).update(attributes)


def _blank(kind: type) -> Any:
    return object.__new__(kind)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if _is_for_drawing(kind):
            return NoneType, ()
        if isinstance(value, EzPickle) or (hasattr(kind, "step") and _is_its_attributes(kind)):
            return _blank, (kind,), _attributes(value), None, None, _set_attributes
        return super().reducer_override(value)


def pickled(value: Any) -> bytes:
    """Returns what `pickle.loads` turns into a copy of an env as it is now, in another process."""
    content = io.BytesIO()
    _Pickler(content).dump(value)
    return content.getvalue()
