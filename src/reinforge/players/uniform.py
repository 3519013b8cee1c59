"""The player that takes random legal actions."""

import torch

from reinforge.algorithms import PPO
from reinforge.collect import PolicyPlayer
from reinforge.core.errors import SettingsError
from reinforge.players.seat import PlayerKind, Seat
from reinforge.policy import Network, NetworkPolicy
from reinforge.policy.exploration import Random
from reinforge.spaces.leaves import is_text

RANDOM = "random"
"""What stands for random play wherever a player is given."""


def _build(_: str, seat: Seat) -> PolicyPlayer:
    if is_text(seat.agent.action_space):
        raise SettingsError(f"{seat.label} cannot be `random`, as the env's actions are text")
    # It needs a policy only for its distributions and masks, and ignores the network.
    plain = PPO(normalize_observations=False, scale_rewards=False)
    network = Network(hidden=(), cnn="none", initialization="pytorch")
    with torch.random.fork_rng(devices=[]):
        policy = NetworkPolicy(plain.policy_spec(seat.agent, network, ()))
    return PolicyPlayer(policy, Random(), seat.seed, seat.engine)


RANDOM_PLAY = PlayerKind(lambda given: isinstance(given, str) and given == RANDOM, _build)
