"""Adapters that step batches of environments and return rows."""

from reinforge.envs.adapter import Adapter, Arrivals, Episode, Rows
from reinforge.envs.hosting import EnvHost
from reinforge.envs.source import EnvSource

__all__ = ["Adapter", "Arrivals", "EnvHost", "EnvSource", "Episode", "Rows"]
