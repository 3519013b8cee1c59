"""Notices, in a few microseconds, that a user has changed modules in a way that a recording would miss.

A recording follows weights that change in place. It does not follow a tensor, a layer, a setting or a hook that is
replaced or added. The guards of `capture` see that and much more, but take longer than a small policy's whole step.
"""

from collections.abc import Iterable
from operator import getitem
from typing import Any

from torch import Tensor, nn

from reinforge.capture.guards import package_of
from reinforge.policy.packing import is_dense

GLOBAL_HOOKS = nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks
"""The dicts of the hooks that PyTorch calls for every module."""


def _settings_of(module: nn.Module) -> list[str]:
    """Returns the names of the numbers and strings that a user may set. Those of Reinforge's modules are internal."""
    if package_of(type(module)) == "reinforge":
        return []
    scalars = [key for key, value in vars(module).items() if isinstance(value, int | float | str)]
    # The mode does not count, because acting always runs in evaluation mode.
    return [key for key in scalars if key != "training"]


class ModuleWatch:
    """A snapshot of these modules, without those inside them. It is kept in flat lists, which are compared in C."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._empty: list[Any] = []
        """The dicts of hooks that have no entry."""
        self._filled: list[Any] = []
        """The dicts of layers and of hooks that have some."""
        self._setting_holders: list[Any] = []
        self._setting_keys: list[str] = []
        self._tensor_holders: list[Any] = []
        self._tensor_keys: list[str] = []
        self._modules = list(modules)
        for hooks in GLOBAL_HOOKS:
            (self._filled if hooks else self._empty).append(hooks)
        for module in self._modules:
            self._add(module)
        self._attributes = self._all_attributes()
        self._layouts = self._all_layouts()
        self._copies = list(map(dict, self._filled))
        self._settings = list(map(getitem, self._setting_holders, self._setting_keys))
        self._addresses = list(map(Tensor.data_ptr, map(getitem, self._tensor_holders, self._tensor_keys)))

    def _add(self, module: nn.Module) -> None:
        # A scripted module has views in place of dicts, and cannot be changed much.
        if not isinstance(module._modules, dict):
            return
        if module._modules:
            self._filled.append(module._modules)
        for hooks in (module._forward_hooks, module._forward_pre_hooks):
            (self._filled if hooks else self._empty).append(hooks)
        for key in _settings_of(module):
            self._setting_holders.append(vars(module))
            self._setting_keys.append(key)
        for holder in (module._parameters, module._buffers):
            for key, tensor in holder.items():
                if is_dense(tensor):
                    self._tensor_holders.append(holder)
                    self._tensor_keys.append(key)
                elif tensor is None:
                    self._setting_holders.append(holder)
                    self._setting_keys.append(key)

    def _all_attributes(self) -> list[dict[str, Any]]:
        return [vars(module) | {"training": False} for module in self._modules]

    def _all_layouts(self) -> list[tuple[Any, ...]]:
        tensors = map(getitem, self._tensor_holders, self._tensor_keys)
        return [(tensor.shape, tensor.stride(), tensor.dtype) for tensor in tensors]

    def has_changed(self, whole: bool = False) -> bool:
        """Returns whether the modules differ from the snapshot. A `whole` check, which is slow, sees any attribute."""
        try:
            return (
                any(self._empty)
                or self._filled != self._copies
                or self._settings != list(map(getitem, self._setting_holders, self._setting_keys))
                or self._addresses != list(map(Tensor.data_ptr, map(getitem, self._tensor_holders, self._tensor_keys)))
                or (whole and (self._attributes, self._layouts) != (self._all_attributes(), self._all_layouts()))
            )
        except (KeyError, TypeError, ValueError, RuntimeError):  # An entry is gone, or is now of another kind.
            return True
