"""Fast deep reinforcement learning for Gymnasium and PettingZoo environments."""

import gc
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from reinforge._public import *  # noqa: F403


def _import_public() -> Any:
    # The import makes many objects and little garbage, so collecting would only add tenths of a second.
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        return import_module("reinforge._public")
    finally:
        if was_enabled:
            gc.enable()


# PyTorch alone takes seconds to import, which `reinforge --help` should not wait for.
def __getattr__(name: str) -> Any:
    if name == "__all__" or not name.startswith("_"):
        public = _import_public()
        if name in public.ON_DEMAND:
            return getattr(import_module(public.ON_DEMAND[name]), name)
        if name == "__all__" or name in public.__all__:
            return getattr(public, name)
    raise AttributeError(f"module 'reinforge' has no attribute '{name}'")


def __dir__() -> list[str]:
    return list(__getattr__("__all__"))
