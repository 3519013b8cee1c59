"""Runners collect experience. They step an env adapter with policies, and return tables."""

from reinforge.collect.policy_player import Player, PolicyPlayer, RolloutSettings
from reinforge.collect.runner import PolicyRouter, Rollout, Runner

__all__ = ["Player", "PolicyPlayer", "PolicyRouter", "Rollout", "RolloutSettings", "Runner"]
