"""Runners collect experience. They step an env adapter with policies, and return tables."""

from reinforge.runner.policy_runner import Player, PolicyRunner, RolloutSettings
from reinforge.runner.runner import PolicyRouter, Rollout, Runner
from reinforge.runner.scripted import Scripted

__all__ = ["Player", "PolicyRouter", "PolicyRunner", "Rollout", "RolloutSettings", "Runner", "Scripted"]
