"""Warns when a user's module has changed state that no checkpoint holds, such as a list or a dict."""

import io
import logging
import pickle
from contextlib import suppress
from typing import Any

from torch import nn

from reinforge.capture.guards import is_users
from reinforge.policy.attributes import is_array, is_scalar

logger = logging.getLogger("reinforge")

_OF_ANY_MODULE = vars(nn.Module()).keys()


class _Fingerprinter(pickle.Pickler):
    def persistent_id(self, obj: Any) -> int | None:
        """Weights are saved by themselves, so a list of layers must not count as changed when they learn."""
        return 0 if isinstance(obj, nn.Module | nn.Parameter) or (callable(obj) and not isinstance(obj, type)) else None


def _fingerprints(root: nn.Module) -> dict[str, int]:
    found = {}
    for path, module in root.named_modules():
        for key, value in vars(module).items() if is_users(type(module)) else ():
            if key not in _OF_ANY_MODULE and not is_scalar(value) and not is_array(value):
                # Pickling a user's object can raise anything, and such an object cannot be compared.
                with suppress(Exception), io.BytesIO() as file:
                    _Fingerprinter(file).dump(value)
                    found[f"{path or type(module).__name__}.{key}"] = hash(file.getvalue())
    return found


class UnsavedState:
    """Remembers what a module's lists, dicts and other objects were like when it was built."""

    def __init__(self, root: nn.Module) -> None:
        self._initial = _fingerprints(root)
        self._warned: set[str] = set()

    def warn_if_changed(self, root: nn.Module) -> None:
        for name, fingerprint in _fingerprints(root).items():
            if fingerprint != self._initial.get(name) and name not in self._warned:
                self._warned.add(name)
                logger.warning(
                    f"{name} has changed, but is not saved: a loaded or resumed run starts it anew. Keep it in a "
                    "buffer, or return it from get_extra_state."
                )
