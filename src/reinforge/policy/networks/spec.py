"""The `network` setting, and the plain data from which a policy can be built again."""

from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, PlainSerializer, model_validator

from reinforge.core.parts import BodyPart, ConnectorPart, DistributionPart, EncoderPart, HeadPart, MemoryPart, Part
from reinforge.core.settings import Count, InvalidSettings, Natural, Settings, listed, suggestion, under
from reinforge.policy.networks.language_model import AnyLanguageModel
from reinforge.policy.networks.sets import padded_sets, pointer_targets
from reinforge.policy.networks.world_layers import WorldSize
from reinforge.spaces import AgentSpec
from reinforge.spaces.leaves import Collection, Leaf, Space, children, is_image

DEFAULT_POLICY = "default"
"""The name of a run's only policy."""

Activation = Literal["tanh", "relu", "elu", "silu", "gelu", "leaky_relu"]


def _not_by_role(given: Any) -> Any:
    if isinstance(given, dict) and given.keys() & {"pi", "vf", "qf"}:
        raise ValueError("should be the actor's list, which is `pi`. Give `vf` or `qf` as network.critic.hidden")
    return given


class Layers(Settings):
    """The settings in which a critic's network may differ from the actor's. Those left out are the actor's."""

    hidden: Annotated[tuple[Count, ...] | None, BeforeValidator(_not_by_role)] = None
    """The widths of the hidden layers. Default: the algorithm's, or none after a CNN or your own encoder."""
    body: BodyPart = Part("body", "mlp")
    """The hidden layers: `mlp`, `residual` with one block for each width, or your own `nn.Module`."""
    norm: Literal["none", "layer", "batch", "rms"] | None = None
    """The normalisation in each hidden layer. Default: the algorithm's, or `layer` in a residual body."""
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
    item_size: Count = 32
    """The number of features of each item of a set, each node of a graph and each byte of a text."""
    item_layers: Natural = 2
    """The number of layers of attention for a set, of message passing for a graph, and of convolutions for a text."""
    encoder: EncoderPart | None = None
    """Your own `nn.Module`, which maps the observation to features."""


def _only_given(layers: Layers) -> dict[str, Any]:
    return layers.model_dump(mode="json", exclude_unset=True)


def _by_key(given: Any) -> Any:
    if isinstance(given, dict):
        return given
    return dict.fromkeys(listed(given))


class Network(Layers):
    """The layers from observation to action: an encoder, hidden layers, a memory and the output layer."""

    window: Count = 16
    """The length of the sequences over which a memory is trained by backpropagation through time."""
    distribution: DistributionPart | None = None
    """The action distribution. It is used for those parts of the action that it fits."""
    sets: Annotated[dict[str, str | None], BeforeValidator(_by_key)] = {}
    """The keys of Box observations whose first axis is a set: `[jobs]`, or `{jobs: job_exists}` with a validity key."""
    pointers: dict[str, str] = {}
    """The Discrete actions that pick an item of a set or a node of a graph, as `{action key: observation key}`."""
    autoregressive: bool = False
    """Whether each part of the action is chosen knowing the earlier ones, in the order of the action space."""
    head: HeadPart | None = None
    """Your own `nn.Module`, which maps the features to a `JointDistribution` over the whole action."""
    critic_keys: tuple[str, ...] = ()
    """The keys of a Dict observation that only the critic sees. If it has the keys `policy` and `critic`, then `critic`
    is one of them by itself.
    """

    critic: Annotated[Layers, PlainSerializer(_only_given)] | None = None
    """The critic's own settings, where they differ from the actor's."""
    language_model: AnyLanguageModel = None
    """The policy for text observations and actions: a Hugging Face id, a folder, or a group of settings."""

    @model_validator(mode="after")
    def _applicable(self) -> Self:
        if self.language_model:
            others = [name for name in type(self).model_fields if name != "language_model"]
            self.refuse_changed(others, "does not apply to a language model")
        if self.memory is None:
            self.refuse_changed(["memory_size", "memory_layers", "window"], "applies only with network.memory")
        if self.head:
            self.refuse_changed(["pointers", "autoregressive"], "does not apply with network.head")
        if self.critic and self.critic.memory and not self.memory:
            raise InvalidSettings.at("critic.memory", "needs network.memory too, which sets the window")
        if self.critic and not self.for_critic().memory:
            with under("critic"):
                self.critic.refuse_changed(["memory_size", "memory_layers"], "applies only to a critic with memory")
        return self

    def for_critic(self) -> "Network":
        """Returns the settings of the critic's network."""
        given = {}
        if self.critic:
            given = {name: getattr(self.critic, name) for name in self.critic.model_fields_set}
        # None turns a part off, but for other settings it stands for the default.
        given = {name: value for name, value in given.items() if value is not None or name in ("memory", "encoder")}
        return self.model_copy(update=given | {"critic": None, "pointers": {}})

    def critic_leaves(self, agent: AgentSpec) -> list[Leaf]:
        """Returns the leaves that only a critic sees: those under `critic_keys`, and the env's global state."""
        keys = set(children(agent.observation_space) or ())
        for key in self.critic_keys:
            if key not in keys:
                problem = f"the observation has no key '{key}'. {suggestion(key, map(str, keys))}"
                raise InvalidSettings.at("network.critic_keys", problem)
        private = set(self.critic_keys)
        if keys >= {"policy", "critic"}:
            private.add("critic")
        return [leaf for leaf in agent.observation_leaves if leaf.path and leaf.path[0] in private] + agent.state_leaves

    def actor_leaves(self, agent: AgentSpec) -> list[Leaf]:
        """Returns the leaves of the observation that the actor sees. Raises if there are none."""
        private = {leaf.name for leaf in self.critic_leaves(agent)}
        visible = [leaf for leaf in agent.observation_leaves if leaf.name not in private]
        if visible:
            return visible
        raise InvalidSettings.at("network.critic_keys", "these leave nothing for the actor to see")

    def sees_images(self, agent: AgentSpec) -> bool:
        """Returns whether the actor has an input that a CNN would take as an image."""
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
    noisy_cnn: bool = False
    """Whether the dense layer that follows convolutions is noisy too."""
    padded_cnn: bool = False
    """Whether the nature CNN pads an image whose last rows or columns its strides would leave out."""
    streams: bool = False
    """Whether a dueling network has its last hidden layer twice: once for the value and once for the advantages."""
    team_layers: int = 0
    """If it is not 0, the agents act together, through this many layers of a transformer."""
    gamma: float | None = None
    """The discount of its values, which search needs. A checkpoint of format 1 lacks it."""
    seats: int = 0
    """If it is not 0, the policy also values each position for this many players, as AlphaZero's search needs."""
    world_model: WorldSize | None = None
    """If it is set, the body is a world model of this size, and the head has the actor's hidden layers."""
    vector: tuple[int, ...] = ()
    """Is set if the network learned from a dataset's columns as one vector, and now gets a Dict with those as keys. It
    gives the place of each of the vector's numbers among the numbers of the Dict's leaves.
    """

    def with_layers_of(self, earlier: "PolicySpec") -> "PolicySpec":
        """Returns this spec with the layers of a stored policy, whatever its algorithm would choose for a new one."""
        noisy_cnn = earlier.noisy_cnn and self.noisy
        return self.changed(noisy_cnn=noisy_cnn, streams=earlier.streams, padded_cnn=earlier.padded_cnn)

    def _spaces(self, found: list[Leaf]) -> dict[str, Space]:
        sets = padded_sets(self.agent, self.network.sets)
        return {leaf.name: sets.get(leaf.name, leaf.space) for leaf in found}

    @cached_property
    def actor_spaces(self) -> dict[str, Space]:
        """The space of each of the actor's inputs, by name, before the connectors."""
        return self._spaces(self.network.actor_leaves(self.agent))

    @cached_property
    def critic_spaces(self) -> dict[str, Space]:
        """The inputs that only critics see."""
        return self._spaces(self.network.critic_leaves(self.agent))

    @property
    def acts_as_team(self) -> bool:
        """Whether the policy chooses the actions of all its agents in an env together."""
        return self.team_layers > 0

    @property
    def pointers(self) -> dict[str, Collection]:
        """What each pointer picks from, by the name of its leaf of the action."""
        return pointer_targets(self.agent, self.network.pointers, self.actor_spaces)

    @property
    def pointed_at(self) -> list[str]:
        """The names of the collections that any pointer picks from."""
        return sorted({collection.name for collection in self.pointers.values()})
