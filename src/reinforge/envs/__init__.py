"""Env adapters, which step a batch of envs and return their observations and rewards as table rows."""

from reinforge.envs.adapter import Adapter, Episode, Rows, StepResult
from reinforge.envs.hosting import EnvHost
from reinforge.envs.source import EnvSource

__all__ = ["Adapter", "EnvHost", "EnvSource", "Episode", "Rows", "StepResult"]
