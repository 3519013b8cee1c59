"""The encoder turns the leaves of an observation into one vector of features."""

import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from reinforge.capture import default_device
from reinforge.capture.named import Tensors
from reinforge.core.errors import SettingsError
from reinforge.policy.networks.cnn import CNN, Dense, arranged
from reinforge.policy.networks.collections import CollectionEncoders, Encoded
from reinforge.policy.networks.custom_input import CustomInput
from reinforge.policy.networks.floats import AsFloats
from reinforge.policy.networks.modes import evaluating, on_trial
from reinforge.policy.networks.spec import Network, PolicySpec
from reinforge.spaces.leaves import Items, Space, is_image

_LARGEST_FLAT_GRID = 256


def zeros_for(spaces_by_name: Mapping[str, Space], rows: int) -> Tensors:
    """Returns a batch of zeros [rows, *shape] for each space."""
    return {
        name: torch.from_numpy(np.zeros((rows, *(space.shape or ())), space.dtype))
        for name, space in spaces_by_name.items()
    }


def _wants_cnn(space: Space, network: Network) -> bool:
    shape = space.shape or ()
    if network.cnn == "none" or not isinstance(space, spaces.Box | spaces.MultiBinary):
        return False
    # An array with two axes that is no image is more likely a list of items or a stack of vectors than a map.
    return is_image(space) or (len(shape) >= 3 and (network.cnn != "auto" or math.prod(shape) > _LARGEST_FLAT_GRID))


class Encoder(nn.Module):
    """Encodes each leaf and each collection by itself, and joins the results.

    A user's encoder gets the actor's whole observation, apart from what `network.sets` or `network.pointers` name.
    """

    def __init__(self, spec: PolicySpec, inputs: Mapping[str, Space], trust_code: bool, dense: Dense = "plain") -> None:
        super().__init__()
        network = spec.network
        taken = set[str]()
        self.names = list(inputs)
        self._as_floats = {name: AsFloats(space) for name, space in inputs.items() if not isinstance(space, Items)}
        self.as_floats = nn.ModuleList(self._as_floats.values())
        self.custom: nn.Module | None = None
        trial = evaluating(self)
        if network.encoder is not None:
            self._input = CustomInput(spec, inputs)
            taken = self._input.names
            self.custom = network.encoder.build(self._input.space, trust_code=trust_code)
            if not isinstance(self.custom, nn.Module):
                raise SettingsError(f"network.encoder: {network.encoder.name} should build an nn.Module")
            given = f"a batch of {self._input.space}, given as floats with discrete values one-hot"
            trial = on_trial(self, f"network.encoder: {network.encoder.name} failed on {given}")
            # Keras builds on a GPU if there is one, but the run chooses the device later.
            self.custom.cpu()
            if not isinstance(self.custom, torch.jit.ScriptModule):
                self.custom.register_load_state_dict_pre_hook(_match_counters)  # type: ignore[no-untyped-call]
        self._catalogued = [name for name in self._as_floats if name not in taken]
        self.catalog = nn.ModuleList()
        for name in self._catalogued:
            if _wants_cnn(inputs[name], network):
                self.catalog.append(CNN(name, inputs[name].shape or (), network, dense, spec.padded_cnn))
            else:
                self.catalog.append(nn.Identity())
        items = {name: space for name, space in inputs.items() if isinstance(space, Items) and name not in taken}
        self.collections = CollectionEncoders(items, network)
        self._collection_of = {name: space.within[0].name for name, space in items.items()}
        with trial, torch.no_grad(), default_device(torch.device("cpu")):
            self.size = int(self(zeros_for(inputs, 2)).shape[1])

    def describe(self) -> dict[str, str]:
        """Returns for each input the name of what encodes it."""
        described = dict.fromkeys(self.names, type(self.custom).__name__)
        for name, network in zip(self._catalogued, self.catalog, strict=True):
            plain = "one-hot" if self._as_floats[name].one_hot else "flat"
            described[name] = getattr(network, "description", plain)
        for name, collection in self._collection_of.items():
            described[name] = str(self.collections.by_name[collection].description)
        return described

    def with_items(self, inputs: Tensors) -> tuple[Tensor, dict[str, Encoded]]:
        """Returns the features, and those of the items of each set and graph."""
        networks = zip(self._catalogued, self.catalog, strict=True)
        inputs = inputs | {
            name: arranged(inputs[name]).contiguous() for name, network in networks if isinstance(network, CNN)
        }
        floats = {name: convert(inputs[name]) for name, convert in self._as_floats.items()}
        rows = inputs[self.names[0]].shape[0]
        features = [encode(floats[name]) for name, encode in zip(self._catalogued, self.catalog, strict=True)]
        if self.custom is not None:
            own: Any = self.custom(self._input(inputs | floats))
            if not isinstance(own, Tensor) or own.shape[:1] != (rows,):
                raise SettingsError("network.encoder should return one tensor of shape [batch, features]")
            features.insert(0, own)
        summaries, items = self.collections(inputs)
        features = [part.reshape(rows, -1) for part in features] + summaries
        if len(features) > 1:
            return torch.cat(features, 1), items
        return features[0], items

    def forward(self, inputs: Tensors) -> Tensor:
        """Returns the features [rows, size] of inputs [rows, ...]."""
        return self.with_items(inputs)[0]


def _match_counters(module: nn.Module, stored: dict[str, Any], prefix: str, *_: object) -> None:
    """Renames stored Keras weights. Keras numbers layers across the process, so each build has other names."""

    def place(key: str) -> tuple[str, list[int]]:
        return re.sub(r"_\d+\b", "", key), [int(count or 0) for count in re.findall(r"(?:_(\d+))?(?:[./]|$)", key)]

    found = sorted((key for key in stored if key.startswith(prefix)), key=place)
    wanted = sorted((prefix + key for key in module.state_dict()), key=place)
    if [place(key)[0] for key in found] == [place(key)[0] for key in wanted]:
        stored.update(zip(wanted, [stored.pop(key) for key in found], strict=True))
