"""Saves what a user's objective holds besides its modules, such as a `torch.optim` optimiser or a list of arrays."""

import copy
import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from torch import Tensor, nn

from reinforge.core.errors import CheckpointError
from reinforge.core.keep import Keep
from reinforge.policy.attributes import attributes_of, changed_attributes, is_same, memory_of, set_attributes
from reinforge.policy.packing import (
    Packed,
    Unsavable,
    ids_in,
    innermost,
    is_scalar,
    pack,
    try_pack,
    unpack,
    users_attributes,
    users_modules,
)
from reinforge.policy.unsaved import UnsavedState


def _single_values(packed: Packed, path: str) -> Iterator[tuple[str, Packed]]:
    """Yields the innermost parts that hold one number, word or flag, each with its path."""
    for place, part in innermost(packed, path):
        kind, content = part
        if kind == "value" or (kind == "array" and math.prod(content.shape) == 1):
            yield place, part


class ObjectiveState:
    """Saves and restores an objective's attributes."""

    def __init__(self, objective: nn.Module, policy: nn.Module) -> None:
        self._objective = objective
        self._policy = policy
        self._initial = attributes_of(objective, containers=False)
        # `_held` reads this set, so it must exist before it is filled.
        self._from_constructor: set[str] = set()
        self._from_constructor = set(self._held())
        self._unsaved = UnsavedState(objective, policy)
        self._constructed = self._initial_single_values()
        """The single values that the constructor set, which may come from the algorithm's settings."""

    def _initial_single_values(self) -> dict[str, Any]:
        """Returns a copy of each single value in the attributes and buffers of the user's modules, by its path."""
        of_users = users_modules(self._objective)
        own = {path: value for path, value in self._initial.items() if path.rpartition(".")[0] in of_users}
        parts = {path: pack(value, set()) for path, value in (own | self._buffers()).items()}
        values = {}
        for name, packed in (parts | self._packed()).items():
            for path, (_, content) in _single_values(packed, name):
                values[path] = copy.deepcopy(content)
        return values

    def _buffers(self) -> dict[str, Tensor]:
        return {
            f"{path}.{key}": buffer
            for path, module in users_modules(self._objective).items()
            for key, buffer in module.named_buffers(recurse=False)
        }

    def _held(self) -> dict[str, Any]:
        """Returns the attributes that are no scalars, or were none after the constructor, by their paths."""
        held = {}
        for path, _, key, value in users_attributes(self._objective, self._policy):
            name = f"{path}.{key}"
            if not is_scalar(value) or name in self._from_constructor:
                held[name] = value
        return held

    def refuse_unsaved_state(self) -> None:
        """Raises if an attribute has changed that no checkpoint can hold."""
        self._unsaved.refuse_if_changed(self._objective)

    def _packed(self) -> dict[str, Packed]:
        saved = ids_in(self._objective, self._policy)
        attempts = {path: try_pack(value, saved) for path, value in self._held().items()}
        return {path: packed for path, packed in attempts.items() if packed is not None}

    def state_dict(self) -> dict[str, Any]:
        """Returns the changed scalars, all else that is held, and the names of what could not be saved."""
        held = self._packed()
        changed = changed_attributes(self._objective, self._initial, containers=False)
        return {
            "attributes": {path: value for path, value in changed.items() if path not in held},
            "held": held,
            "constructed": self._constructed,
            "unsaved": self._unsaved.lost(self._objective),
        }

    def _with_new_settings(self, state: Mapping[str, Any]) -> Mapping[str, Any]:
        """Lets each value that the constructor now sets otherwise than in the parent run replace the stored one."""
        before = state["constructed"]
        held = copy.deepcopy(state["held"])
        changed = {}
        for path, value in self._constructed.items():
            if not is_same({path: before.get(path, value)}, {path: value}):
                changed[path] = value
        for name, own in held.items():
            for path, packed in _single_values(own, name):
                if path in changed:
                    packed[:] = pack(changed[path], set())
        for path, buffer in self._buffers().items():
            buffer.copy_(changed.get(path, buffer))
        return {
            "attributes": {path: value for path, value in state["attributes"].items() if path not in changed},
            "held": held,
        }

    def load_state_dict(self, state: Mapping[str, Any], keep: Keep) -> None:
        if not keep.settings:
            state = self._with_new_settings(state)
        elif state["unsaved"]:
            name = state["unsaved"][0]
            raise CheckpointError(f"{name} had changed and could not be saved. Fork the run to go on with it anew.")
        set_attributes(self._objective, state["attributes"])
        modules = dict(self._objective.named_modules())
        taken = memory_of(self._objective, self._policy)
        for path, packed in state["held"].items():
            owner, _, key = path.rpartition(".")
            with suppress(Unsavable):
                if owner in modules:
                    vars(modules[owner])[key] = unpack(packed, vars(modules[owner]).get(key), taken)
