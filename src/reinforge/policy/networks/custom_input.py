"""The input of a user's encoder."""

from collections.abc import Mapping
from typing import Any

from gymnasium import spaces
from torch import Tensor

from reinforge.capture.named import Tensors
from reinforge.core.errors import SettingsError
from reinforge.policy.networks.spec import PolicySpec
from reinforge.spaces.leaves import Items, Space, child_name, leaves, nest, rebuild


def _given_space(spec: PolicySpec, inputs: Mapping[str, Space]) -> tuple[str, Space]:
    if spec.vector:
        return "observation", inputs["observation"]
    whole = spec.agent.observation_space
    given = dict[str, Space]()
    for leaf in spec.network.actor_leaves(spec.agent):
        if leaf.whole and leaf.whole.name not in spec.pointed_at:
            given[leaf.whole.name] = leaf.whole.space
        elif not isinstance(inputs[leaf.name], Items):
            given[leaf.name] = inputs[leaf.name]
    space = rebuild(whole, "observation", given)
    if space is None:
        raise SettingsError(
            "network.encoder: gets no input, since built-in layers encode `sets` and what is pointed at"
        )
    if isinstance(space, spaces.Dict) and isinstance(whole, spaces.Dict) and len(space) == 1 < len(whole):
        ((key, only),) = space.items()
        return child_name("observation", key), only
    return "observation", space


class CustomInput:
    """The observation without its mask and critic-only keys. A collection comes as a dict of its padded leaves."""

    def __init__(self, spec: PolicySpec, inputs: Mapping[str, Space]) -> None:
        self._root, self.space = _given_space(spec, inputs)
        self.names = {leaf.name for leaf in leaves(self.space, self._root)}
        self._sorted = sorted(self.names)

    def __call__(self, inputs: Tensors) -> Any:
        def value_of(name: str) -> Tensor | Tensors:
            if name in self._sorted:
                return inputs[name]
            return {leaf.removeprefix(f"{name}/"): inputs[leaf] for leaf in self._sorted if leaf.startswith(f"{name}/")}

        return nest(self.space, self._root, value_of)
