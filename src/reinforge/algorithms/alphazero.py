"""AlphaZero (Silver et al. 2018) with Gumbel search: the network learns what a search with it has found."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Self

import numpy as np
import torch
from gymnasium.spaces import Discrete
from pydantic import BeforeValidator, Field, model_validator
from torch import Tensor

from reinforge.algorithms.common.base import Algorithm
from reinforge.capture.loops import compiled
from reinforge.capture.named import Tensors
from reinforge.core.errors import SettingsError
from reinforge.core.parts import Part
from reinforge.core.registry import register
from reinforge.core.schedules import Rate, Schedule
from reinforge.core.settings import Count, Fraction, NonNegative, Positive, listed
from reinforge.data.table import Table
from reinforge.learner import Learner, Objective
from reinforge.learner.batch import Batch
from reinforge.policy import Network, NetworkPolicy, PolicySpec
from reinforge.policy.networks.board import Board, board_in
from reinforge.policy.networks.symmetries import Symmetries, Symmetry, symmetries_of
from reinforge.policy.policy import MOST_SIMULATIONS, DeployedCritic
from reinforge.policy.values import seat_critic
from reinforge.spaces import AgentSpec
from reinforge.spaces.leaves import Array
from reinforge.spaces.search_columns import AT_RANDOM, IMPROVED, PAID, SEARCH_VALUE

_TARGET = "search/target"


@register("algorithm", "alphazero")
class AlphaZero(Algorithm):
    """Learns from its own search in copies of the env. In a game, one policy plays all seats."""

    default_num_envs: ClassVar[int] = 64
    default_network: ClassVar[dict[str, Any]] = Algorithm.default_network | {"hidden": (128, 128), "activation": "relu"}
    searches: ClassVar[bool] = True
    takes_stale_rows: ClassVar[bool] = True
    learns_from_replay: ClassVar[bool] = True
    has_critic: ClassVar[bool] = False
    fixes_distribution: ClassVar[bool] = True

    learning_rate: Rate = Schedule(start=3e-3, end=0)
    rollout_length: Count = 16
    minibatch_size: Count = 128
    max_grad_norm: Positive | None = 1.0
    scale_rewards: bool = False
    simulations: Annotated[Count, Field(le=MOST_SIMULATIONS)] = 16
    """The number of positions that search looks at for each move in training."""
    random_moves: Fraction = 0.1
    """The share of moves that are made at random, so that the policy also meets positions that good play avoids."""
    symmetries: Annotated[tuple[Symmetry, ...], BeforeValidator(listed)] = ()
    """The board's symmetries: `flip_columns`, `flip_rows`, `rotate_180`, `rotate_90` or `transpose`."""
    value_lambda: Fraction = 0.7
    """With 0, a value learns that of the next search. With 1, it learns the rewards that followed in the rollout."""
    value_coef: NonNegative = 1.0
    """The weight of the value loss."""
    steps_per_update: Positive = 16.0
    """The number of env steps for each gradient step."""
    replay_capacity: Count = 100_000
    """The number of the latest positions that are learned from. In a shorter run, the default is a fifth of it."""

    @model_validator(mode="after")
    def _explores_by_search(self) -> Self:
        self.refuse_changed(["exploration", "curiosity"], "does not apply to AlphaZero, which has `random_moves`")
        self.refuse_changed(["scale_rewards"], "does not apply to AlphaZero, which learns values of any size")
        return self

    def for_run(self, steps: int, num_envs: int) -> Self:
        # The targets of early searches are poor, and must leave the buffer well before the run ends.
        fifth = max(steps // 5, 4 * self.rollout_length * num_envs)
        return self.with_defaults(replay_capacity=min(self.replay_capacity, fifth))

    def check_agent(self, agent: AgentSpec) -> None:
        if not isinstance(agent.action_space, Discrete):
            raise SettingsError(
                f"algorithm: AlphaZero needs one Discrete action, but this is {agent.action_space}. PPO can use it."
            )

    def policy_spec(
        self, agent: AgentSpec, network: Network, connectors: Sequence[Part], agents: Mapping[str, int] | None = None
    ) -> PolicySpec:
        if network.memory or network.critic_leaves(agent):
            raise SettingsError(
                "network: AlphaZero needs an observation that shows the player all that matters, so `memory` and "
                "`critic_keys` do not apply. PPO takes them."
            )
        return super().policy_spec(agent, network, connectors, agents).changed(seats=len(agents or ()) or 1)

    def symmetries_of(self, policy: NetworkPolicy) -> Symmetries | None:
        """Returns the permutations that `symmetries` stands for on this policy's board."""
        if not self.symmetries:
            return None
        encoder = policy.body.encoder.custom
        if not isinstance(encoder, Board):
            raise SettingsError("algorithm.symmetries: needs network.encoder=board, which knows the board's layout")
        layout = encoder.layout
        own = board_in(policy.spec.network.actor_leaves(policy.spec.agent), layout.shape)
        assert own is not None
        return symmetries_of(self.symmetries, own.leaf.name, layout, policy.action_size)

    def build(self, learner: Learner) -> "AlphaZeroObjective":
        return AlphaZeroObjective(self, learner)


@compiled
def lambda_returns(
    successor: Array,
    paid: Array,
    terminated: Array,
    at_random: Array,
    searched: Array,
    discount: float,
    weight: float,
    target: Array,
) -> None:
    """Fills in each seat's return [rows, seats], which mixes the rewards that followed with later searches' values.

    `target` starts as the value of each row's own search. It stays so where the game did not go on as that search
    chose, or where nothing is known of what came next.
    """
    for row in range(len(successor) - 1, -1, -1):
        following = successor[row]
        if following < 0 or at_random[row]:
            continue
        for seat in range(target.shape[1]):
            if terminated[following]:
                target[row, seat] = paid[following, seat]
            elif successor[following] >= 0:
                later = (1 - weight) * searched[following, seat] + weight * target[following, seat]
                target[row, seat] = paid[following, seat] + discount * later


class AlphaZeroObjective(Objective):
    """Minimises the cross-entropy to the search's policy, and the squared error of every seat's value."""

    def __init__(self, settings: AlphaZero, learner: Learner) -> None:
        super().__init__(learner)
        self._settings = settings
        policy = learner.policy
        self._symmetries = settings.symmetries_of(policy)
        if self._symmetries:
            self._cells = torch.tensor(self._symmetries.cells, device=policy.device)
            self._actions = torch.tensor(self._symmetries.actions, device=policy.device)
        self._replay = learner.replay_buffer(settings.replay_capacity, [IMPROVED, _TARGET], burn_in=0, critic=False)
        self.minimize = learner.minimizer(
            self.loss, [policy], settings.learning_rate, max_grad_norm=settings.max_grad_norm
        )

    def deployed_critic(self) -> DeployedCritic:
        assert self.policy.seat_values is not None
        return seat_critic(self.policy.seat_values)

    def _mirrored(self, minibatch: Tensors, board: str) -> Tensors:
        """Returns the minibatch with each row in a random one of its symmetric forms."""
        drawn = self.learner.noise.uniform(minibatch["valid"].shape[1])
        form = (drawn * len(self._cells)).long().clamp(max=len(self._cells) - 1)
        orders = {board: self._cells, IMPROVED: self._actions, "mask": self._actions}
        mirrored = dict(minibatch)
        for name in [name for name in orders if name in minibatch]:
            flat = minibatch[name].flatten(2)
            order = orders[name].index_select(0, form).expand(flat.shape)
            mirrored[name] = flat.gather(2, order).reshape(minibatch[name].shape)
        return mirrored

    def loss(self, minibatch: Tensors) -> tuple[Tensor, Tensors]:
        if self._symmetries:
            minibatch = self._mirrored(minibatch, self._symmetries.board)
        batch = Batch(minibatch, self.policy)
        values = self.policy.seat_values
        assert values is not None
        distribution = batch.distribution
        log_probs = distribution.parts["action"][1][..., 0, :]
        policy_loss = batch.mean(-(minibatch[IMPROVED] * log_probs).sum(-1))
        error = values.standardized(batch.features) - values.targets.standardize(minibatch[_TARGET])
        value_loss = batch.mean(error.square().mean(-1))
        metrics = {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": batch.mean(distribution.entropy())}
        return policy_loss + self._settings.value_coef * value_loss, metrics

    def _targets(self, table: Table) -> Array:
        """Returns the values to learn [rows, seats], counted from each row's mover on."""
        settings = self._settings
        searched = table[SEARCH_VALUE]
        seats = searched.shape[1]
        target = searched.copy()
        outcomes = table["next"], self.policy.learned_rewards(table[PAID]), table["terminated"], table[AT_RANDOM]
        lambda_returns(*outcomes, searched, settings.gamma ** (1 / seats), settings.value_lambda, target)
        return np.take_along_axis(target, (np.arange(seats) + table["agent"][:, None]) % seats, 1)

    def update(self, table: Table) -> None:
        assert self.policy.seat_values is not None
        table[_TARGET] = self._targets(table)
        self.policy.seat_values.targets.update(table[_TARGET][table.trainable].ravel())
        self._replay.add(table)
        count = self.learner.progress.updates_due(self._settings.steps_per_update)
        self.learner.minimize(self._replay.sample(self._settings.minibatch_size, count), self.minimize)
