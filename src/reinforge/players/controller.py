"""A player that acts by a user's object, which may remember the episode so far."""

import copy
import inspect
import zlib
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from types import SimpleNamespace
from typing import Any

from reinforge.core.errors import SettingsError
from reinforge.core.python_state import Children, items_of, own_attributes, pickled
from reinforge.envs.layers import is_users_module
from reinforge.players.one_by_one import OneByOne, Turn
from reinforge.players.scripted import arguments_of, call_with
from reinforge.players.seat import PlayerKind, Seat
from reinforge.policy.packing import Packed, Unsavable, try_pack, unpack


def _is_class(given: Any) -> bool:
    """Returns whether it is a class, alone or with its constructor's arguments."""
    return inspect.isclass(given.func if isinstance(given, partial) else given)


def _owner_of(controller: Any) -> Any:
    """Returns the object that holds the state, which for a method is the one that it belongs to."""
    return controller.__self__ if inspect.ismethod(controller) else controller


def _acting_of(controller: Any) -> Callable[..., Any]:
    acting: Callable[..., Any] = getattr(controller, "act", None) or getattr(controller, "predict", controller)
    return acting


def _attributes_of(owner: Any) -> dict[str, Any]:
    """Returns an object's attributes, with those in `__slots__`."""
    bases = [base for base in type(owner).__mro__ if "__slots__" in vars(base)]
    slots = [name for base in bases for name, member in vars(base).items() if inspect.ismemberdescriptor(member)]
    return own_attributes(owner) | {name: getattr(owner, name) for name in slots if hasattr(owner, name)}


def _packed(value: Any) -> Packed | None:
    """Also packs a library's object whose attributes are all plain, such as a PID controller."""
    packed = try_pack(value, set())
    if packed is None and own_attributes(value) and not isinstance(value, Collection):
        return try_pack(SimpleNamespace(**vars(value)), set())
    return packed


def _checksum(value: Any) -> int:
    return zlib.crc32(pickled(value) or b"")


def _checksums(parts: Children, within: tuple[int, ...]) -> Iterator[tuple[str, int]]:
    """Yields each part's path and checksum. It looks into containers and the user's objects if they have no pickle."""
    for name, value in parts:
        content = pickled(value)
        yield str(name), zlib.crc32(content or b"")
        if content is not None or id(value) in within:
            continue
        inner: Children = ()
        if isinstance(value, dict | list | tuple | deque):
            inner = items_of(value)
        elif is_users_module(type(value).__module__):
            inner = _attributes_of(value).items()
        for path, checksum in _checksums(inner, (*within, id(value))):
            yield f"{name}.{path}", checksum


class Controllers(OneByOne):
    """Gives each agent a controller of its own: a copy of the object, or an instance of the class.

    One that has `reset` is reset before each episode. Any other is made anew, or else must not change.
    """

    def __init__(self, given: Any, seat: Seat) -> None:
        super().__init__(seat)
        self._given = given
        self._by_slot: dict[int, Any] = {}
        self._arguments: tuple[list[str], list[str]] | None = None
        self._is_shared = False
        """Whether one object serves all agents and episodes, as it can be neither copied nor reset."""
        self._at_start: dict[str, int] | None = None
        self._lost: list[str] = []

    def _new(self) -> Any:
        if _is_class(self._given):
            return self._given()
        try:
            return copy.deepcopy(self._given)
        except Exception as error:
            # An object that cannot be copied serves by itself, unless agents would mix up its memory.
            self._is_shared = not hasattr(_owner_of(self._given), "reset")
            if self._by_slot and not self._is_shared:
                raise SettingsError(
                    f"{self.seat.label} needs a copy for each agent and env, but copying it raised "
                    f"{type(error).__name__}: {error}. Give its class, or functools.partial(Class, arguments)."
                ) from None
            return self._given

    def _start_episode(self, slot: int) -> None:
        if not hasattr(_owner_of(self._by_slot.get(slot)), "reset"):
            self._by_slot[slot] = self._new()
        owner = _owner_of(self._by_slot[slot])
        if hasattr(owner, "reset"):
            owner.reset()

    def _refuse_shared_memory(self) -> None:
        owner = _owner_of(self._given)
        now = dict(_checksums(_attributes_of(owner).items(), (id(owner),)))
        if self._at_start is None:
            self._at_start = now
        changed = sorted(dict(now.items() ^ self._at_start.items()))
        if changed:
            raise SettingsError(
                f"{self.seat.label} cannot be copied and has no `reset`, but its {changed[0]} changes, so episodes "
                "would share that memory. Give its class, or functools.partial(Class, arguments)."
            )

    def choose(self, turn: Turn) -> Any:
        if turn.step == 0 or turn.slot not in self._by_slot:
            self._start_episode(turn.slot)
        # Looking takes time, so it is done at steps 0, 1, 2, 4 and so on.
        if self._is_shared and turn.step.bit_count() <= 1:
            self._refuse_shared_memory()
        acting = _acting_of(self._by_slot[turn.slot])
        if self._arguments is None:
            self._arguments = arguments_of(acting)
        return call_with(acting, self._arguments, turn)

    def state_dict(self) -> dict[str, Any]:
        """Saves each attribute that holds plain data. Of any other, such as a solver, it saves only a checksum."""
        remembered = []
        unsaved = []
        for slot, controller in self._by_slot.items():
            attributes = _attributes_of(_owner_of(controller))
            packed = {name: _packed(value) for name, value in attributes.items()}
            remembered.append([slot, {name: own for name, own in packed.items() if own is not None}])
            unsaved.append([slot, {name: _checksum(attributes[name]) for name, own in packed.items() if own is None}])
        return super().state_dict() | {"controllers": remembered, "unsaved": unsaved}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._at_start = None
        lost = set()
        # A script that was a plain function when it was saved has no controllers.
        for slot, stored in state.get("controllers", ()):
            self._start_episode(slot)
            owner = _owner_of(self._by_slot[slot])
            present = _attributes_of(owner)
            for name, packed in stored.items():
                try:
                    object.__setattr__(owner, name, unpack(packed, present.get(name)))
                except Unsavable:
                    lost.add(name)
        for slot, checksums in state.get("unsaved", ()):
            present = _attributes_of(_owner_of(self._by_slot[slot]))
            lost |= {name for name, checksum in checksums.items() if _checksum(present.get(name)) != checksum}
        self._lost = sorted(lost)

    def lost_memories(self) -> list[str]:
        return [f"{name} of {self.seat.label}" for name in self._lost]


def _is_controller(given: Any) -> bool:
    if inspect.isclass(given):
        return any(vars(base).keys() & {"act", "predict", "__call__"} for base in given.__mro__)
    return callable(_acting_of(given))


CONTROLLER = PlayerKind(_is_controller, Controllers)
