"""Everything that is needed to build a policy again, as plain data."""

from functools import cached_property
from typing import Literal, Self

from pydantic import model_validator

from reinforge.core.contract import AgentSpec
from reinforge.core.parts import ConnectorPart, DistributionPart, EncoderPart, MemoryPart
from reinforge.core.settings import Count, InvalidSettings, Settings, suggestion
from reinforge.core.spaces import Leaf, Space, children, is_image

Activation = Literal["tanh", "relu", "elu", "silu", "gelu", "leaky_relu"]


class Network(Settings):
    """The layers from observation to action: encoder, hidden layers, memory, output layer."""

    hidden: tuple[Count, ...] | None = None
    """Widths of the hidden layers. Default: the algorithm's, or none after a CNN or your own encoder."""
    activation: Activation | None = None
    """The activation of the hidden layers. Default: the algorithm's."""
    initialization: Literal["orthogonal", "pytorch"] | None = None
    """How built-in layers get their first weights. Default: the algorithm's."""
    cnn: Literal["auto", "nature", "residual", "grid", "none"] = "auto"
    """The network for images and grids; `auto` goes by their size."""
    memory: MemoryPart | None = None
    """`lstm`, `gru`, `attention` or your own."""
    memory_size: Count = 64
    """The width of the memory."""
    memory_layers: Count = 1
    """The number of stacked memory layers."""
    window: Count = 16
    """Steps of backpropagation through the memory."""
    encoder: EncoderPart | None = None
    """Your own nn.Module from observation to features."""
    distribution: DistributionPart | None = None
    """The action distribution, for those parts of the action that it fits."""
    critic_keys: tuple[str, ...] = ()
    """Keys of a Dict observation that only the critic sees. With the keys `policy` and `critic`, it is `critic`."""

    @model_validator(mode="after")
    def _applicable(self) -> Self:
        if self.memory is None:
            self.refuse_changed(["memory_size", "memory_layers", "window"], "applies only with network.memory")
        return self

    def critic_leaves(self, agent: AgentSpec) -> list[Leaf]:
        keys = set(children(agent.observation_space) or ())
        for key in self.critic_keys:
            if key not in keys:
                problem = f"the observation has no key '{key}'. {suggestion(key, map(str, keys))}"
                raise InvalidSettings([(("network", "critic_keys"), problem)])
        private = {*self.critic_keys, *(["critic"] if keys >= {"policy", "critic"} else [])}
        return [leaf for leaf in agent.observation_leaves if leaf.path and leaf.path[0] in private] + agent.state_leaves

    def actor_leaves(self, agent: AgentSpec) -> list[Leaf]:
        private = {leaf.name for leaf in self.critic_leaves(agent)}
        if visible := [leaf for leaf in agent.observation_leaves if leaf.name not in private]:
            return visible
        raise InvalidSettings([(("network", "critic_keys"), "these leave nothing for the actor to see")])

    def sees_images(self, agent: AgentSpec) -> bool:
        return self.cnn != "none" and any(is_image(leaf.space) for leaf in self.actor_leaves(agent))


class PolicySpec(Settings):
    agent: AgentSpec
    network: Network
    """With the algorithm's defaults filled in."""
    connectors: tuple[ConnectorPart, ...] = ()
    distributions: dict[str, DistributionPart]
    """By action leaf."""
    critic: bool = False
    """Whether the policy carries a body for a critic, whose memory is then stepped along with the actor's."""
    agents: dict[str, int] = {}
    """The agents that it was trained for and that were known in advance, each with its number in the env."""
    noisy: bool = False
    """Whether the hidden and output layers have noisy weights while training."""
    vector: tuple[int, ...] = ()
    """For a network that learned from a table's columns as one vector, and now gets a Dict with those as its keys:
    the place of each of the vector's numbers among those of the Dict's leaves."""

    @cached_property
    def actor_spaces(self) -> dict[str, Space]:
        return {leaf.name: leaf.space for leaf in self.network.actor_leaves(self.agent)}

    @cached_property
    def critic_spaces(self) -> dict[str, Space]:
        """The inputs that only critics see."""
        return {leaf.name: leaf.space for leaf in self.network.critic_leaves(self.agent)}
