"""Env adapters, which step a batch of envs and return their observations and rewards as table rows."""

from reinforge.envs.adapter import Adapter, Rows, StepResult
from reinforge.envs.episodes import Episode
from reinforge.envs.hosting import EnvHost
from reinforge.envs.info import EnvInfo
from reinforge.envs.source import EnvSource

__all__ = ["Adapter", "EnvHost", "EnvInfo", "EnvSource", "Episode", "Rows", "StepResult"]
