"""DreamerV3 (Hafner et al. 2025): it learns a model of the env, and trains an actor and a critic in that model."""

import copy
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any, ClassVar, Self

import numpy as np
import torch
from pydantic import Field, model_validator
from torch import Tensor, nn

from reinforge.algorithms.common.base import Algorithm
from reinforge.algorithms.world_model.decoder import Decoder, binary_loss
from reinforge.algorithms.world_model.preview import Preview
from reinforge.algorithms.world_model.streams import Streams
from reinforge.algorithms.world_model.two_hot import TwoHot
from reinforge.capture.named import Tensors
from reinforge.core.errors import SettingsError
from reinforge.core.parts import Part
from reinforge.core.registry import register
from reinforge.core.schedules import Rate
from reinforge.core.settings import Count, Fraction, InvalidSettings, Natural, Positive, under
from reinforge.data.table import Table
from reinforge.learner import Learner, Objective
from reinforge.learner.optimizers import AnyOptimizer
from reinforge.policy import Network, PolicySpec
from reinforge.policy.networks.continuous import BoundedGaussian
from reinforge.policy.networks.world_dynamics import RecurrentModel
from reinforge.policy.networks.world_encoder import PREVIOUS_ACTION, WorldEncoder
from reinforge.policy.networks.world_layers import WorldSize, predictor
from reinforge.spaces import AgentSpec
from reinforge.spaces.leaves import Array, Items, Leaf, choices

_FREE_NATS = 1.0
_REPRESENTATION_WEIGHT = 0.1
_REPLAY_CRITIC_WEIGHT = 0.3
_SLOW_CRITIC_RATE = 0.02
_PERCENTILE_RATE = 0.01
_UPDATES_BETWEEN_PREVIEWS = 50


@register("algorithm", "dreamer")
class Dreamer(Algorithm):
    """Learns a world model from replay, and trains the policy on what that model imagines."""

    default_num_envs: ClassVar[int] = 4
    default_network: ClassVar[dict[str, Any]] = {"hidden": ()}
    takes_stale_rows: ClassVar[bool] = True
    learns_from_replay: ClassVar[bool] = True
    has_critic: ClassVar[bool] = False
    fixes_distribution: ClassVar[bool] = True
    settled_by_training: ClassVar[tuple[str, ...]] = ("size",)

    size: WorldSize = "1m"
    """The published size of the networks, named after their number of parameters."""
    learning_rate: Rate = 1e-3
    """The learning rate of the optimiser. From the size 12m up, the default is the published 0.00004."""
    actor_rate: Fraction = 0.3
    """The actor's share of that rate. A fast actor settles before the model is right. From 12m up, the default is 1."""
    optimizer: AnyOptimizer = Part("optimizer", "laprop")
    gamma: Fraction = 0.997
    rollout_length: Count = 8
    minibatch_size: Count = 512
    max_grad_norm: Positive | None = None
    normalize_observations: bool = False
    scale_rewards: bool = False
    sequence_length: int = Field(32, ge=2)
    """The number of rows in each of a minibatch's sequences."""
    imagined_starts: int = Field(8, ge=2)
    """The number of each sequence's last rows from which the model imagines."""
    horizon: Count = 15
    """The number of steps that it imagines from each."""
    return_lambda: Fraction = 0.95
    """With 0, a return bootstraps from the next value. With 1, it sums all the imagined rewards."""
    entropy_coef: Rate = 3e-4
    """The weight of the entropy bonus. Advantages are scaled, so it does not depend on the size of rewards."""
    steps_per_update: Positive = 4.0
    """The number of env steps for each gradient step."""
    warmup_steps: Natural = 1024
    """The number of env steps before the first gradient step."""
    replay_capacity: Count = 1_000_000
    """The number of rows that the buffer keeps. In a shorter run, the default is twice its steps."""

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        self.refuse_changed(["losses", "curiosity"], "does not apply to Dreamer, whose policy learns in imagination")
        self.refuse_changed(["normalize_observations"], "does not apply to Dreamer, which takes the symlog of numbers")
        if self.imagined_starts > self.sequence_length:
            raise InvalidSettings.at("imagined_starts", f"should be at most {self.sequence_length}, the length")
        return self

    def for_run(self, steps: int, num_envs: int) -> Self:
        # An episode has one more row than it has steps.
        capacity = min(self.replay_capacity, 2 * (steps + self.rollout_length * num_envs))
        if self.size == "1m":
            return self.with_defaults(replay_capacity=capacity)
        return self.with_defaults(replay_capacity=capacity, learning_rate=4e-5, actor_rate=1)

    def distribution_for(self, leaf: Leaf) -> Part:
        if choices(leaf.space):
            return super().distribution_for(leaf)
        if not BoundedGaussian.fits(leaf.space):
            raise self.misfit(leaf, "actions that are discrete or have bounds")
        return Part("distribution", "bounded_gaussian")

    @property
    def layer_design(self) -> Mapping[str, Any]:
        return {"world_model": self.size}

    def policy_spec(
        self, agent: AgentSpec, network: Network, connectors: Sequence[Part], agents: Mapping[str, int] | None = None
    ) -> PolicySpec:
        # A run's config has the defaults that planning filled in.
        own = network.changed(hidden=network.hidden or None, cnn="auto" if network.cnn == "none" else network.cnn)
        with under("network"):
            own.refuse_changed(Network.model_fields, "does not apply to Dreamer, whose `size` gives all its layers")
        for part in connectors:
            if part.name in (PREVIOUS_ACTION, "normalize"):
                raise SettingsError(
                    f"connectors: Dreamer needs no {part.name}, as its model gets each action and the symlog of numbers"
                )
        spec = super().policy_spec(agent, network, [*connectors, Part("connector", PREVIOUS_ACTION)], agents)
        if spec.critic_spaces or any(isinstance(space, Items) for space in spec.actor_spaces.values()):
            raise SettingsError(
                "algorithm: Dreamer predicts all that the policy observes, and nothing else. So it takes no sets, "
                "graphs, texts or keys for a critic. PPO does."
            )
        return spec

    def build(self, learner: Learner) -> "DreamerObjective":
        return DreamerObjective(self, learner)


def divergence(posterior: Tensor, prior: Tensor) -> Tensor:
    """Returns the KL divergence of probabilities [..., latents, classes], summed over the latents."""
    return (posterior * (posterior.log() - prior.log())).flatten(-2).sum(-1)


def lambda_returns(reward: Tensor, discount: Tensor, value: Tensor, weight: Tensor) -> Tensor:
    """Returns the return after each step but the last, from [steps, batch] of each argument.

    A step's `reward` and `discount` are those that led to it. `weight` is the share of its own return, as against its
    `value`, that counts for the step before.
    """
    mixed = reward + discount * (1 - weight) * value
    carried = discount * weight
    returns = [value[-1]]
    for step in range(len(reward) - 1, 0, -1):
        returns.append(mixed[step] + carried[step] * returns[-1])
    return torch.stack(returns[:0:-1])


def percentiles_of(returns: Tensor) -> Tensor:
    """Returns the 5th and the 95th."""
    ordered = returns.flatten().sort().values
    tail = round(0.05 * (len(ordered) - 1))
    return torch.stack([ordered[tail], ordered[-1 - tail]])


class ReturnScale(nn.Module):
    """Follows the range from the 5th to the 95th percentile of returns. Small returns are not scaled up."""

    percentiles: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("percentiles", torch.zeros(2))

    def follow(self, percentiles: Array) -> None:
        self.percentiles.lerp_(torch.tensor(percentiles).to(self.percentiles), _PERCENTILE_RATE)

    def forward(self) -> Tensor:
        return (self.percentiles[1] - self.percentiles[0]).clamp(min=1)


class DreamerObjective(Objective):
    """Minimises the sum of the losses of the world model, the actor and the critic."""

    def __init__(self, settings: Dreamer, learner: Learner) -> None:
        super().__init__(learner)
        self._settings = settings
        policy = learner.policy
        encoder = policy.body.encoder
        assert isinstance(encoder, WorldEncoder)
        widths = self.model.widths
        self.decoder = Decoder(encoder, widths)
        self.reward = TwoHot(widths, 1)
        self.continues = predictor(widths, 1, 1)
        self.legal = predictor(widths, 1, policy.spec.agent.mask_size) if policy.spec.agent.mask else None
        self.critic = TwoHot(widths, 3)
        trained = [policy, *self.children()]
        self.slow_critic = copy.deepcopy(self.critic).requires_grad_(False)
        self.return_scale = ReturnScale()
        # All learners follow the mean of their percentiles.
        self._share_percentiles = learner.summing(3, lambda sums: self.return_scale.follow(sums[:2] / sums[2]))
        self.preview = Preview(learner, encoder, self.model, self.decoder)
        self.entropy_coef = learner.schedule("entropy_coef", settings.entropy_coef)
        self._replay = learner.replay_buffer(settings.replay_capacity, critic=False, layout=self._in_streams)
        self.minimize = learner.minimizer(
            self.loss,
            trained,
            settings.learning_rate,
            max_grad_norm=settings.max_grad_norm,
            eps=1e-20,
            after=self._move_slow_critic,
        )
        self.minimize.slow_down(policy.head.parameters(), settings.actor_rate)

    def _in_streams(self, sequences: Any, example: Any) -> tuple[Streams, Any]:
        own = {"length": self._settings.sequence_length, "random": self.learner.random}
        return Streams(**vars(sequences) | own), example

    @property
    def model(self) -> RecurrentModel:
        memory = self.policy.body.memory
        assert isinstance(memory, RecurrentModel)
        return memory

    def _move_slow_critic(self) -> None:
        for slow, live in zip(self.slow_critic.parameters(), self.critic.parameters(), strict=True):
            slow.lerp_(live, _SLOW_CRITIC_RATE)

    def model_losses(self, minibatch: Tensors) -> tuple[Tensor, Tensors]:
        """Returns the state [length, batch, size] after each row, and the mean of each loss."""
        inputs = self.policy.body_inputs(minibatch)
        features = self.policy.body.before_memory(inputs)
        states, posterior = self.model.observe(features, minibatch["memory"], minibatch["restarts"])
        prior = self.model.prior_at(states)
        rows = {name: column.flatten(0, 1) for name, column in inputs.items()}
        is_alive = (~minibatch["terminated"]).float()
        losses = {
            "observation_loss": self.decoder.loss(states.flatten(0, 1), rows),
            "reward_loss": self.reward.loss(self.reward(states), minibatch["reward"]),
            # The discount is a part of the prediction.
            "continue_loss": binary_loss(self.continues(states)[..., 0], self._settings.gamma * is_alive),
            "dynamics_loss": divergence(posterior.detach(), prior).clamp(min=_FREE_NATS),
            "representation_loss": divergence(posterior, prior.detach()).clamp(min=_FREE_NATS),
        }
        if self.legal:
            losses["mask_loss"] = is_alive * binary_loss(self.legal(states), minibatch["mask"].float()).sum(-1)
        return states, {name: loss.mean() for name, loss in losses.items()}

    def imagine(self, state: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the states [horizon + 1, starts, size], and the log-probability and the entropy of each action.

        Only the actor gets a gradient. `mask` is the real one at the start, and later ones are predicted.
        """
        head = self.policy.head
        states = [state]
        log_probs = []
        entropies = []
        for _ in range(self._settings.horizon):
            distribution = head(states[-1], mask)
            with torch.no_grad():
                action = distribution.sample(self.learner.noise)
                states.append(self.model.imagine(states[-1], head.encode(action)))
                if self.legal:
                    mask = self.legal(states[-1]) > 0
            log_probs.append(distribution.log_prob(action))
            entropies.append(distribution.entropy())
        return torch.stack(states), torch.stack(log_probs), torch.stack(entropies)

    def _critic_loss(self, log_probs: Tensor, returns: Tensor, slow_value: Tensor) -> Tensor:
        return self.critic.loss(log_probs, returns) + self.critic.loss(log_probs, slow_value)

    def behaviour_losses(self, states: Tensor, real: Tensors) -> tuple[Tensors, Tensors]:
        """Returns the losses of the actor and the critic, and metrics, given real rows and their states."""
        settings = self._settings
        mask = real["mask"].flatten(0, 1) if self.legal else None
        imagined, log_prob, entropy = self.imagine(states.detach().flatten(0, 1), mask)
        value_log_probs = self.critic(imagined[:-1])
        with torch.no_grad():
            value = self.critic.mean(torch.cat([value_log_probs, self.critic(imagined[-1:])]))
            slow_value = self.critic.mean(self.slow_critic(imagined[:-1]))
            discount = self.continues(imagined)[..., 0].sigmoid()
            reward = self.reward.mean(self.reward(imagined))
            returns = lambda_returns(reward, discount, value, torch.full_like(value, settings.return_lambda))
            scale = self.return_scale()
            advantage = (returns - value[:-1]) / scale
            reached = torch.stack(list(accumulate(discount[:-1].unbind(), torch.mul)))

            # The real rows bootstrap from what is imagined after each. A trajectory's last row has no return.
            goes_on = (~real["restarts"]).float()
            has_return = goes_on[1:]
            weight = settings.return_lambda * torch.cat([has_return, goes_on[:1]])
            real_discount = settings.gamma * (~real["terminated"]).float()
            real_returns = lambda_returns(real["reward"], real_discount, returns[0].view_as(goes_on), weight)
            real_slow_value = slow_value[0].view_as(goes_on)[:-1]
        real_log_probs = self.critic(states[:-1])
        losses = {
            "policy_loss": -reached * (log_prob * advantage + self.entropy_coef * entropy),
            "value_loss": reached * self._critic_loss(value_log_probs, returns, slow_value),
            "replay_value_loss": has_return * self._critic_loss(real_log_probs, real_returns, real_slow_value),
        }
        metrics = {"entropy": entropy.mean(), "imagined_return": returns.mean(), "return_scale": scale}
        metrics["percentiles"] = percentiles_of(returns)
        return {name: loss.mean() for name, loss in losses.items()}, metrics

    def loss(self, minibatch: Tensors) -> tuple[Tensor, Tensors]:
        states, losses = self.model_losses(minibatch)
        last = slice(-self._settings.imagined_starts, None)
        behaviour, metrics = self.behaviour_losses(states[last], {name: own[last] for name, own in minibatch.items()})
        losses |= behaviour
        factors = {"representation_loss": _REPRESENTATION_WEIGHT, "replay_value_loss": _REPLAY_CRITIC_WEIGHT}
        total = torch.stack([factors.get(name, 1) * loss for name, loss in losses.items()]).sum()
        return total, losses | metrics | {"states": states}

    def update(self, table: Table) -> None:
        settings = self._settings
        progress = self.learner.progress
        replay = self._replay
        streams = replay.sequences
        assert isinstance(streams, Streams)
        places = replay.add(table)
        if progress.steps < settings.warmup_steps:
            return
        streams.take_in(replay.table, table, places)
        is_first = progress.before < max(settings.warmup_steps, 1)
        if is_first or progress.updates_due(_UPDATES_BETWEEN_PREVIEWS * settings.steps_per_update):
            self.preview.update(streams, replay.table, places)
        for _ in range(progress.updates_due(settings.steps_per_update)):
            # Each minibatch is gathered only now, so that it starts from the states that the one before has refreshed.
            for minibatch in replay.sample(settings.minibatch_size):
                rows = torch.as_tensor(minibatch.pop("row")).numpy(force=True)
                found = {name: torch.as_tensor(own).numpy(force=True) for name, own in self.minimize(minibatch).items()}
                streams.refresh(replay.table, rows, found["states"])
                self._share_percentiles(np.append(found["percentiles"], 1))
