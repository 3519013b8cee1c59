"""Finds state in a user's module that changes, but that no checkpoint can hold."""

import io
import pickle
from collections.abc import Iterator
from typing import Any

from torch import nn

from reinforge.capture.guards import is_users
from reinforge.core.errors import TrainingError
from reinforge.policy.packing import Packed, can_restore, ids_in, is_scalar, needs_no_saving, try_pack, users_attributes


class _Fingerprinter(pickle.Pickler):
    def persistent_id(self, obj: Any) -> int | None:
        # Weights are saved by themselves, so what refers to a layer must not count as changed when that learns.
        is_left_out = isinstance(obj, nn.Module | nn.Parameter) or (needs_no_saving(obj) and callable(obj))
        return 0 if is_left_out else None


def _fingerprint(value: Any) -> int | None:
    """Returns a hash of the value, or None for a resource that cannot be pickled, such as a file or a connection."""
    with io.BytesIO() as file:
        pickler = _Fingerprinter(file)
        # The memo would make the bytes depend on which equal objects are one and the same.
        pickler.fast = True
        try:
            pickler.dump(value)
        except Exception:  # Pickling a user's object can raise anything.
            return None
        return hash(file.getvalue())


def _saves_itself(module: nn.Module) -> bool:
    return is_users(type(module).get_extra_state)


class UnsavedState:
    """Remembers what a module's attributes were like when it was built. Those of `other` are not its concern."""

    def __init__(self, root: nn.Module, other: nn.Module | None = None) -> None:
        self._others = [] if other is None else [other]
        self._packed: dict[str, Packed] = {}
        self._fingerprints: dict[str, int | None] = {}
        for name, value, packed in self._attributes(root):
            if packed is None:
                self._fingerprints[name] = _fingerprint(value)
            else:
                self._packed[name] = packed

    def _attributes(self, root: nn.Module) -> Iterator[tuple[str, Any, Packed | None]]:
        saved: set[int] = set()
        for path, module, key, value in users_attributes(root, *self._others):
            if _saves_itself(module) or is_scalar(value):
                continue
            saved = saved or ids_in(root, *self._others)
            if id(value) not in saved and not needs_no_saving(value):
                yield f"{path or type(module).__name__}.{key}", value, try_pack(value, saved)

    def lost(self, root: nn.Module) -> list[str]:
        """Returns the attributes that a loaded or resumed run would have otherwise than they are now."""
        found = []
        for name, value, packed in self._attributes(root):
            if packed is not None:
                is_lost = not can_restore(packed, self._packed.get(name))
            elif isinstance(value, Iterator) and not isinstance(value, io.IOBase):
                is_lost = True
            else:
                fingerprint = _fingerprint(value)
                is_lost = fingerprint is not None and fingerprint != self._fingerprints.get(name)
            if is_lost:
                found.append(name)
        return found

    def refuse_if_changed(self, root: nn.Module) -> None:
        """Raises for the first attribute that is `lost`."""
        for name in self.lost(root):
            raise TrainingError(
                f"{name} changes but cannot be saved, so a loaded or resumed run would behave otherwise. Keep it in "
                "numbers, arrays, lists and dicts, or in an object that the constructor makes and that has state_dict "
                "and load_state_dict, or return it from the module's get_extra_state."
            )
