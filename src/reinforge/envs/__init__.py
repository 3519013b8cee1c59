"""Adapters that step batches of environments and return rows."""

from reinforge.envs.adapter import Adapter, Episode, Rows, StepResult
from reinforge.envs.hosting import EnvHost
from reinforge.envs.source import EnvSource

__all__ = ["Adapter", "EnvHost", "EnvSource", "Episode", "Rows", "StepResult"]
