"""Value decomposition: VDN (Sunehag et al. 2018) and QMIX (Rashid et al. 2018)."""

from dataclasses import replace
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from reinforge.algorithms.common.off_policy import ReplaySource
from reinforge.algorithms.dqn import DQNObjective, QLearning, regression
from reinforge.capture.named import Tensors
from reinforge.core.errors import SettingsError
from reinforge.core.registry import register
from reinforge.core.settings import Count, Positive
from reinforge.data.replay import Sequences
from reinforge.data.replay.sequences import BURN_IN
from reinforge.data.replay.teams import team_table
from reinforge.data.table import Table
from reinforge.learner import Learner
from reinforge.learner.batch import Batch
from reinforge.policy import Network, NetworkPolicy
from reinforge.policy.networks.encoders import Encoder
from reinforge.spaces.leaves import Arrays


@register("algorithm", "vdn")
class VDN(QLearning):
    """The agents of one policy form a team, whose Q-value is the sum of theirs."""

    default_num_envs: ClassVar[int] = 8
    needs_simultaneous_moves: ClassVar[bool] = True
    takes_demonstrations: ClassVar[bool] = False

    rollout_length: Count = 8
    steps_per_update: Positive = 8.0

    @property
    def trains_agents_as_team(self) -> bool:
        return True

    def check_network(self, network: Network) -> None:
        super().check_network(network)
        self.refuse_changed(["curiosity"], f"does not apply to {self.label}. DQN and PPO take it")
        self.refuse_changed(["her"], f"does not apply to {self.label}, whose agents share one reward. DQN takes it")

    def mixer(self, policy: NetworkPolicy) -> nn.Module | None:
        """Returns the module that mixes the agents' values, or None for their sum."""
        return None

    def build(self, learner: Learner) -> "TeamObjective":
        return TeamObjective(self, learner)


@register("algorithm", "qmix")
class QMIX(VDN):
    """The team's Q-value is a monotonic function of its agents' values, which depends on the env's global state."""

    mixer_size: Count = 32
    """The width of the mixing network."""

    @property
    def reads_state(self) -> bool:
        return True

    def mixer(self, policy: NetworkPolicy) -> nn.Module:
        return Mixer(policy, self.mixer_size)


class Mixer(nn.Module):
    """Two layers over the agents' values. A hypernetwork makes their non-negative weights from the state (fig. 2)."""

    def __init__(self, policy: NetworkPolicy, size: int) -> None:
        super().__init__()
        spec = policy.spec.model_copy(update={"network": policy.spec.network.model_copy(update={"encoder": None})})
        if len(spec.critic_spaces) > len(spec.agent.state_leaves):
            raise SettingsError("algorithm: QMIX mixes by the env's state(), and takes no critic-only keys. PPO does.")
        self.encoder = Encoder(spec, policy.critic_connectors.spaces, trust_code=True)
        self._sizes = [len(spec.agents) * size, size, size, 1]
        self.maker = nn.Sequential(nn.Linear(self.encoder.size, 64), nn.ReLU(), nn.Linear(64, sum(self._sizes)))

    def forward(self, values: Tensor, state: Tensors) -> Tensor:
        """Mixes values [length, batch, agents] into [length, batch, 1]."""
        made = self.maker(self.encoder({name: rows.flatten(0, 1) for name, rows in state.items()}))
        first, first_bias, second, second_bias = made.unflatten(0, values.shape[:2]).split(self._sizes, -1)
        hidden = (values[..., None] * first.abs().unflatten(-1, (values.shape[-1], -1))).sum(-2) + first_bias
        total: Tensor = (functional.elu(hidden) * second.abs()).sum(-1, keepdim=True) + second_bias
        return total


class TeamReplaySource(ReplaySource):
    """Stores one row for each step of the whole team, with an axis for its agents."""

    def __init__(self, settings: VDN, learner: Learner) -> None:
        policy = learner.policy
        self.members = np.array(sorted(policy.spec.agents.values()))
        learner.reserve(["acts", "alive"])
        self._shared = [leaf.name for leaf in policy.spec.agent.state_leaves]
        super().__init__(
            settings, learner, settings.replay_buffer(learner, critic=settings.reads_state, layout=self._lay_out)
        )

    def _lay_out(self, sequences: Sequences, example: Arrays) -> tuple[Sequences, Arrays]:
        example = example | dict.fromkeys(["acts", "alive"], np.ones(1, np.bool_))
        self.own = [name for name in example if name not in self._shared]
        example |= {name: example[name][:, None].repeat(len(self.members), 1) for name in self.own}
        return replace(sequences, inputs=[*sequences.inputs, "alive"], outputs=[*sequences.outputs, "acts"]), example

    def receive(self, table: Table) -> int:
        own = [name for name in self.own if name in table.columns]
        return super().receive(team_table(table, self.members, own, self._shared))


class TeamObjective(DQNObjective):
    """Applies DQN's loss to the team's value, which is the sum or the mix of its agents' values."""

    def __init__(self, settings: VDN, learner: Learner) -> None:
        source = TeamReplaySource(settings, learner)
        mixer = settings.mixer(learner.policy)
        super().__init__(settings, learner, source, settings.double, mixer)
        self.mixer = mixer
        self._own = {*source.own, "bootstrap_mask"}
        self._size = len(source.members)

    def _by_agent(self, minibatch: Tensors) -> Batch:
        """Folds the agent axis into the batch, so that the network sees each agent's sequence by itself."""
        columns = {}
        for name, column in minibatch.items():
            if name.removeprefix(BURN_IN) in self._own:
                columns[name] = column
            elif name in ("valid", "position", "burned", "reward", "discount"):
                columns[name] = column[:, :, None].expand(-1, -1, self._size)
        return Batch({name: column.flatten(1, 2) for name, column in columns.items()}, self.policy)

    def batch_of(self, minibatch: Tensors) -> Batch:
        columns = self._by_agent(minibatch).columns
        return Batch(columns | {"valid": columns["valid"] & columns["acts"]}, self.policy)

    def _mix(self, mixer: nn.Module | None, values: Tensor, present: Tensor, state: Tensors) -> Tensor:
        values = torch.where(present, values.reshape(present.shape), 0.0)
        if mixer is None:
            return values.sum(-1, keepdim=True)
        mixed: Tensor = mixer(values, state)
        return mixed

    def loss(self, minibatch: Tensors) -> tuple[Tensor, Tensors]:
        team = Batch(minibatch, self.policy)
        agents = self._by_agent(minibatch)
        state = {}
        if self.mixer is not None:
            state = self.policy.critic_connectors(minibatch)
        now = {name: rows[: len(team.valid)] for name, rows in state.items()}
        value = self._mix(self.mixer, self.value(agents.now(self.policy.body), agents), minibatch["acts"], now)
        with torch.no_grad():
            bootstrap = {name: team.at_bootstrap(rows) for name, rows in state.items()}
            mixer = None
            if self.mixer is not None:
                mixer = self.targets[1].get_submodule("network")
            bootstrap_value = self._mix(
                mixer, self.bootstrap_value(agents), team.at_bootstrap(minibatch["alive"]), bootstrap
            )
        return regression(team, value, team.target(bootstrap_value))
