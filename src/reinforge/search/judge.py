"""Lets a policy judge the positions of a search, all in one captured call."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from reinforge.capture import Engine, Noise
from reinforge.capture.named import CapturedDictFunction, Tensors, power_of_two
from reinforge.core.errors import SettingsError
from reinforge.envs.positions import Position
from reinforge.policy import NetworkPolicy
from reinforge.policy.acting import Acting
from reinforge.policy.exploration import Greedy
from reinforge.policy.networks.distributions import ILLEGAL, Categorical, is_legal
from reinforge.policy.networks.q_values import QValues
from reinforge.policy.values import ValueFunction, value_function
from reinforge.search.gumbel import Found, search
from reinforge.search.playouts import play_out
from reinforge.search.sandbox import Sandbox
from reinforge.search.sight import Sight
from reinforge.spaces.leaves import Array

_PLAYOUTS = 32
# A policy that was not trained by search is often sure of a wrong move, and would keep the right one from being tried.
_UNIFORM_SHARE = 0.5


def _obstacle(policy: NetworkPolicy, acting: Acting, values: ValueFunction | None) -> str | None:
    marginal = policy.head.by_leaf["action"]
    if acting.initial_state or policy.connectors.reads_reward:
        return "it remembers earlier steps, and search judges a position by its observation alone"
    if policy.team or policy.spec.network.head or not isinstance(marginal, Categorical | QValues):
        return "it has a head or a distribution of its own, or acts as a team"
    if policy.spec.gamma is None:
        return "its checkpoint does not hold its discount. Resume or fork the run for a few steps, to get one that does"
    if policy.seat_values or values:
        return None
    if policy.deployed_critic is None:
        return "it has no values, which a clone or a snapshot of PPO lacks. A checkpoint of AlphaZero, PPO or DQN has"
    return "its critic needs inputs that the player does not see"


def others_from_own(returns: Array) -> tuple[Array, Array]:
    """Returns how each seat's value follows from the mover's, as a slope and an offset [mover, seat].

    They are fitted to the returns [games, seats] of random play: -1 for an opponent, and 1 for a partner.
    """
    seats = returns.shape[1]
    mean = returns.mean(0)
    covariance = (returns - mean).T @ (returns - mean)
    spread = np.diag(covariance)[:, None]
    # If all games went alike, the others are opponents, unless they all earned the same.
    are_partners = returns.any() and (returns == returns[:, :1]).all()
    assumed = np.where(np.eye(seats, dtype=bool) | are_partners, 1, -1 / (seats - 1))
    slope = np.where(spread > 1e-12, covariance / spread.clip(min=1e-12), assumed)
    return slope, mean - slope * mean[:, None]


class PolicyJudge:
    """Searches with a policy's probabilities and values. One that has only its own value tells the others' from it."""

    def __init__(self, policy: NetworkPolicy, engine: Engine) -> None:
        self._policy = policy
        spec = policy.spec
        sight = Sight(spec.agent, spec.network.actor_leaves(spec.agent), spec.pointers.get("action"))
        self.sandbox = Sandbox(sight, knows_seat=not policy.seat_values)
        self._acting = Acting(policy, Greedy(), Noise(0))
        self._values = None if policy.seat_values else value_function(policy)
        obstacle = _obstacle(policy, self._acting, self._values)
        if obstacle:
            raise SettingsError(f"simulations: this policy cannot guide a search, as {obstacle}.")
        self.gamma = policy.spec.gamma or 0.0
        self._others: tuple[Array, Array] | None = None
        self._captured = CapturedDictFunction(
            self._forward, "search", engine, policy.device, lambda: (policy, self._values)
        )

    @property
    def engine(self) -> str:
        return self._captured.engine

    def search(self, roots: Sequence[Position], simulations: int, temperature: float, seed: int) -> Found:
        seats = self._policy.spec.seats
        if seats and seats != roots[0].seats:
            raise SettingsError(f"env: has {roots[0].seats} agents, but the policy has values for {seats}.")
        if not seats and roots[0].seats > 1 and self._others is None:
            self._others = others_from_own(self.sandbox.run(self._random_returns, roots, 0))
        return search(self.sandbox, self, roots, simulations, temperature, seed)

    def _random_returns(self, roots: Sequence[Position]) -> Array:
        returns = []
        for _ in range(_PLAYOUTS):
            position = roots[0].copy(self.sandbox.chance)
            position.restart(self.sandbox.chance)
            returns.append(play_out(self.sandbox, position))
        return np.array(returns)

    @torch.no_grad()
    def _forward(self, inputs: Tensors) -> Tensors:
        policy = self._policy
        acted, features, distribution = self._acting.step(inputs)
        scores = distribution.given(acted).parts["action"][1][:, 0]
        if policy.seat_values:
            values = policy.seat_values(policy.body.without_items(features))
        else:
            assert self._values is not None
            values = self._values(inputs, acted, features, distribution)[0][:, None]
        return {"logits": self._prior(scores), "values": values}

    def _prior(self, scores: Tensor) -> Tensor:
        if self._policy.seat_values:
            return scores
        legal = is_legal(scores)
        uniform = 1 / legal.float().sum(-1, keepdim=True)
        mixed = (1 - _UNIFORM_SHARE) * scores.softmax(-1) + _UNIFORM_SHARE * uniform
        return torch.where(legal, mixed.log(), ILLEGAL)

    def __call__(self, positions: Sequence[Position]) -> tuple[Array, Array]:
        count = len(positions)
        rows = np.arange(power_of_two(count))
        columns = self.sandbox.sight.columns(positions)
        judged = self._captured({name: column.take(rows, 0, mode="clip") for name, column in columns.items()})
        values = judged["values"][:count]
        movers = np.array([position.mover for position in positions])
        if self._others is not None:
            slope, offset = self._others
            values = slope[movers] * values + offset[movers] / self._policy.reward_unit
        else:
            # The network counts the seats from the mover on.
            seats = values.shape[1]
            values = np.take_along_axis(values, (np.arange(seats) - movers[:, None]) % seats, 1)
        return judged["logits"][:count], values

    def in_units(self, rewards: Array) -> Array:
        return self._policy.learned_rewards(rewards)
