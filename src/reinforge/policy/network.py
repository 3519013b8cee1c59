"""The forward pass of a `NetworkPolicy`: from observations to a distribution over actions."""

from typing import Self

import torch
from torch import Tensor, nn

from reinforge.capture.named import Tensors
from reinforge.core.errors import SettingsError
from reinforge.core.parts import Part
from reinforge.policy.connectors import Pipeline
from reinforge.policy.networks.autoregressive import AutoregressiveHead
from reinforge.policy.networks.body import Body
from reinforge.policy.networks.cnn import CNN
from reinforge.policy.networks.head import CustomHead, Head, IndependentHead
from reinforge.policy.networks.joint import JointDistribution
from reinforge.policy.networks.seat_values import SeatValues
from reinforge.policy.networks.spec import Layers, PolicySpec
from reinforge.policy.networks.team import PRESENT, TeamDistribution, TeamLayers
from reinforge.policy.policy import Policy
from reinforge.policy.prepared import Prepared, refuse_unclear, with_stored
from reinforge.policy.shared_steps import SharedSteps
from reinforge.spaces.leaves import Space


def _encoded_action_size(spec: PolicySpec, trust_code: bool) -> int:
    with torch.random.fork_rng(devices=[]):
        return Head(spec, trust_code).encoded_size


def _check_cnn(body: Body, layers: Layers, setting: str) -> None:
    if layers.cnn not in ("auto", "none") and not any(isinstance(module, CNN) for module in body.modules()):
        raise SettingsError(f"{setting}.cnn: no input is an image, or a grid with three axes or more")


def _build_head(spec: PolicySpec, body: Body, trust_code: bool) -> Head:
    if spec.network.head:
        return CustomHead(spec, body.size, trust_code)
    if spec.network.autoregressive:
        return AutoregressiveHead(spec, body.size, trust_code)
    return IndependentHead(spec, body.size, trust_code, body.last_width * spec.streams)


class PolicyNetwork(Policy):
    """Connectors, a body and a head. Its inputs are named tensors [length, batch, ...], and its state [batch, ...]."""

    def __init__(self, spec: PolicySpec, trust_code: bool = True) -> None:
        super().__init__(spec, trust_code)
        action_size = _encoded_action_size(spec, trust_code)
        self.connectors = Pipeline(spec.connectors, spec.actor_spaces, action_size, trust_code, spec.vector)
        self.body = Body(spec, self.connectors.spaces, trust_code)
        _check_cnn(self.body, spec.network, "network")
        self.head = _build_head(spec, self.body, trust_code)
        sizes = (len(spec.agents), self.body.size, self.head.described_size, spec.team_layers)
        self.team = TeamLayers(*sizes) if spec.team_layers else None
        self.seat_values = SeatValues(spec, self.body.size) if spec.seats else None

        # Only training needs these. Critic-only inputs are normalised if the actor's are, and otherwise left alone.
        normalize = []
        if any(part.name == "normalize" for part in spec.connectors):
            normalize.append(Part("connector", "normalize"))
        self.critic_connectors = Pipeline(normalize, spec.critic_spaces, action_size, trust_code)
        self.critic = self.new_critic_body(trust_code) if spec.critic else None
        self.shared_steps = SharedSteps()

    def new_critic_body(self, trust_code: bool = True, hidden: bool = True) -> Body:
        """Returns a new module for a critic, as `network` and `network.critic` describe it.

        Call it with the result of `critic_inputs` and a memory state or None. It returns features of the shape
        [length, batch, `size`], and the next state.
        """
        network = self.spec.network.for_critic()
        if not hidden:
            network = network.model_copy(update={"hidden": (), "body": Part("body", "mlp")})
        spec = self.spec.model_copy(update={"network": network})
        body = Body(spec, self.connectors.spaces | self.critic_connectors.spaces, trust_code)
        _check_cnn(body, self.spec.network.critic or Layers(), "network.critic")
        return body

    def for_spec(self, spec: PolicySpec) -> Self:
        """Returns a policy for other spaces, which shares this one's weights."""
        with torch.random.fork_rng(devices=[]):
            other = type(self)(spec, self.trusts_code)
        other.load_state_dict(self.state_dict(keep_vars=True), assign=True)
        other.deployed_critic = self.deployed_critic
        return other.to(self.device).train(self.training)

    @property
    def actor_parts(self) -> dict[str, nn.Module]:
        parts: dict[str, nn.Module] = {"body": self.body, "head": self.head}
        if self.team:
            parts["team"] = self.team
        return parts

    @property
    def device(self) -> torch.device:
        return next(self.head.parameters()).device

    @property
    def reward_unit(self) -> float:
        """The env's reward that a learned value of 1 stands for."""
        return self.connectors.reward_unit * self.reward_scale

    @property
    def window(self) -> int:
        """The length of the sequences that it learns from, which is 1 without memory."""
        return 1 if self.body.memory is None else self.spec.network.window

    @property
    def input_spaces(self) -> dict[str, Space]:
        """The space of each of the network's inputs, by name, after the connectors."""
        return dict(self.connectors.spaces)

    @property
    def feature_size(self) -> int:
        """The number of features that the output layer reads."""
        return self.body.size

    @property
    def action_size(self) -> int:
        """The length of an action that is encoded as one vector."""
        return self.head.encoded_size

    @property
    def input_names(self) -> list[str]:
        names = list(self.connectors.stored_spaces)
        if self.spec.agent.mask:
            names.append("mask")
        return names

    @property
    def action_names(self) -> list[str]:
        return list(self.head.by_leaf)

    def initial_memory(self, critic: bool = False) -> Tensors:
        state = {}
        if self.body.memory is not None:
            state["memory"] = self.body.memory.initial_state().detach()
        if critic and self.critic is not None and self.critic.memory is not None:
            state["critic_memory"] = self.critic.memory.initial_state().detach()
        return state

    def _prepared(self, inputs: Tensors) -> Tensors:
        if isinstance(inputs, Prepared):
            return dict(inputs)
        if len(self.connectors.connectors):
            refuse_unclear(inputs)
        prepared: Tensors = self.connectors(inputs)
        return prepared

    def body_inputs(self, inputs: Tensors) -> Tensors:
        """Returns the inputs after the connectors, and the action mask if the body sees that."""
        prepared = self._prepared(inputs)
        if "mask" in self.body.encoder.names:
            return prepared | {"mask": with_stored(inputs)["mask"]}
        return prepared

    def features(self, inputs: Tensors, state: Tensors) -> tuple[Tensor, Tensors]:
        features, memory = self.body(self.body_inputs(inputs), state.get("memory"))
        following = {} if memory is None else {"memory": memory}
        return self.with_team(features, inputs), following

    def with_team(self, features: Tensor, inputs: Tensors) -> Tensor:
        """Lets each agent's features take in those of its team, if the agents act together."""
        if self.team is None:
            return features
        return self.team.encode(features, with_stored(inputs)[PRESENT])

    def distribution(self, features: Tensor, inputs: Tensors) -> JointDistribution:
        inputs = with_stored(inputs)
        if self.team is not None:
            return TeamDistribution(self.team, self.head, features, inputs)
        distribution: JointDistribution = self.head(features, inputs.get("mask"))
        return distribution

    def forward(self, inputs: Tensors, state: Tensors) -> tuple[JointDistribution, Tensors]:
        features, state = self.features(inputs, state)
        return self.distribution(features, inputs), state

    def critic_inputs(self, inputs: Tensors) -> Tensors:
        """Returns a minibatch's inputs as the policy's network gets them, normalised, with the critic-only ones."""
        return {**self._prepared(inputs), **self.critic_connectors(with_stored(inputs))}

    def critic_features(self, inputs: Tensors, state: Tensors) -> tuple[Tensor, Tensors]:
        assert self.critic is not None
        features, memory = self.critic(self.critic_inputs(inputs), state.get("critic_memory"))
        following = {} if memory is None else {"critic_memory": memory}
        return features, following
