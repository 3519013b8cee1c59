"""A player that acts by a user's object, which may remember the episode so far."""

import copy
import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from reinforge.core.errors import SettingsError
from reinforge.players.one_by_one import OneByOne, Turn
from reinforge.players.scripted import arguments_of, call_with
from reinforge.players.seat import PlayerKind, Seat
from reinforge.policy.packing import Unsavable, try_pack, unpack


def _is_class(given: Any) -> bool:
    """Returns whether it is a class, alone or with its constructor's arguments."""
    return inspect.isclass(given.func if isinstance(given, partial) else given)


def _owner_of(controller: Any) -> Any:
    """Returns the object that holds the state, which for a method is the one that it belongs to."""
    return controller.__self__ if inspect.ismethod(controller) else controller


def _acting_of(controller: Any) -> Callable[..., Any]:
    acting: Callable[..., Any] = getattr(controller, "act", None) or getattr(controller, "predict", controller)
    return acting


class Controllers(OneByOne):
    """Gives each agent a controller of its own: a copy of the object, or an instance of the class.

    One that has `reset` is reset before each episode. Any other is made anew.
    """

    def __init__(self, given: Any, seat: Seat) -> None:
        super().__init__(seat)
        self._given = given
        self._by_slot: dict[int, Any] = {}
        self._arguments: tuple[list[str], list[str]] | None = None

    def _new(self) -> Any:
        if _is_class(self._given):
            return self._given()
        try:
            return copy.deepcopy(self._given)
        except Exception as error:
            # An object that cannot be copied serves by itself, unless agents would mix up its memory.
            if self._by_slot and hasattr(_owner_of(self._given), "reset"):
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

    def choose(self, turn: Turn) -> Any:
        if turn.step == 0 or turn.slot not in self._by_slot:
            self._start_episode(turn.slot)
        acting = _acting_of(self._by_slot[turn.slot])
        if self._arguments is None:
            self._arguments = arguments_of(acting)
        return call_with(acting, self._arguments, turn)

    def state_dict(self) -> dict[str, Any]:
        """Saves each attribute that holds plain data. Any other, such as a solver, is as new after a resume."""
        remembered = []
        for slot, controller in self._by_slot.items():
            attributes = getattr(_owner_of(controller), "__dict__", {})
            packed = {name: try_pack(value, set()) for name, value in attributes.items()}
            remembered.append([slot, {name: own for name, own in packed.items() if own is not None}])
        return super().state_dict() | {"controllers": remembered}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        for slot, stored in state.get("controllers", ()):
            self._start_episode(slot)
            owner = _owner_of(self._by_slot[slot])
            for name, packed in stored.items():
                with suppress(Unsavable):
                    vars(owner)[name] = unpack(packed, vars(owner).get(name))


def _is_controller(given: Any) -> bool:
    if inspect.isclass(given):
        return any(vars(base).keys() & {"act", "predict", "__call__"} for base in given.__mro__)
    return callable(_acting_of(given))


CONTROLLER = PlayerKind(_is_controller, Controllers)
