"""The `network` setting, and the plain data from which a policy can be built again."""

from functools import cached_property
from typing import Literal, Self

from pydantic import model_validator

from reinforge.core.contract import AgentSpec
from reinforge.core.parts import ConnectorPart, DistributionPart, EncoderPart, MemoryPart
from reinforge.core.settings import Count, InvalidSettings, Settings, suggestion
from reinforge.core.spaces import Leaf, Space, children, is_image

Activation = Literal["tanh", "relu", "elu", "silu", "gelu", "leaky_relu"]


class Network(Settings):
    """The layers from observation to action: an encoder, hidden layers, a memory and the output layer."""

    hidden: tuple[Count, ...] | None = None
    """The widths of the hidden layers. Default: the algorithm's, or none after a CNN or your own encoder."""
    activation: Activation | None = None
    """The activation of the hidden layers. Default: the algorithm's."""
    initialization: Literal["orthogonal", "pytorch"] | None = None
    """How built-in layers get their first weights. Default: the algorithm's."""
    cnn: Literal["auto", "nature", "residual", "grid", "none"] = "auto"
    """The network for images and grids. `auto` chooses by their size."""
    memory: MemoryPart | None = None
    """A memory for partially observed tasks: `lstm`, `gru`, `attention` or your own."""
    memory_size: Count = 64
    """The width of the memory."""
    memory_layers: Count = 1
    """The number of stacked memory layers."""
    window: Count = 16
    """The length of the sequences over which a memory is trained by backpropagation through time."""
    encoder: EncoderPart | None = None
    """Your own `nn.Module`, which maps the observation to features."""
    distribution: DistributionPart | None = None
    """The action distribution. It is used for those parts of the action that it fits."""
    critic_keys: tuple[str, ...] = ()
    """The keys of a Dict observation that only the critic sees. If it has the keys `policy` and `critic`, then `critic`
    is one of them by itself.
    """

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
    """All that is needed to build a policy, but for its weights. It is stored in each checkpoint."""

    agent: AgentSpec
    network: Network
    """The network's settings, with the algorithm's defaults filled in."""
    connectors: tuple[ConnectorPart, ...] = ()
    distributions: dict[str, DistributionPart]
    """The distribution of each leaf of the action."""
    critic: bool = False
    """Whether the policy carries a body for a critic, whose memory is then stepped along with the actor's."""
    agents: dict[str, int] = {}
    """The agents that it was trained for and that were known in advance, each with its number in the env."""
    noisy: bool = False
    """Whether the hidden and output layers have noisy weights while training."""
    vector: tuple[int, ...] = ()
    """Is set if the network learned from a dataset's columns as one vector, and now gets a Dict with those as keys. It
    gives the place of each of the vector's numbers among the numbers of the Dict's leaves.
    """

    @cached_property
    def actor_spaces(self) -> dict[str, Space]:
        return {leaf.name: leaf.space for leaf in self.network.actor_leaves(self.agent)}

    @cached_property
    def critic_spaces(self) -> dict[str, Space]:
        """The inputs that only critics see."""
        return {leaf.name: leaf.space for leaf in self.network.critic_leaves(self.agent)}
