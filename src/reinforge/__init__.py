"""Fast deep reinforcement learning for Gymnasium and PettingZoo environments."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from reinforge._public import *  # noqa: F403


# PyTorch alone takes seconds to import, which `reinforge --help` should not wait for.
def __getattr__(name: str) -> Any:
    if name == "__all__" or not name.startswith("_"):
        public = import_module("reinforge._public")
        if name == "__all__" or name in public.__all__:
            return getattr(public, name)
    raise AttributeError(f"module 'reinforge' has no attribute '{name}'")


def __dir__() -> list[str]:
    return list(__getattr__("__all__"))
