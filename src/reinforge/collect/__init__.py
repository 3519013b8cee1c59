"""Collects experience: the runner steps an env adapter with players, and returns tables."""

from reinforge.collect.player import Player
from reinforge.collect.policy_player import PolicyPlayer, RolloutSettings
from reinforge.collect.router import PolicyRouter
from reinforge.collect.runner import Rollout, Runner

__all__ = ["Player", "PolicyPlayer", "PolicyRouter", "Rollout", "RolloutSettings", "Runner"]
