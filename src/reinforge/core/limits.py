"""The limits on sizes and nesting. docs/limits.md lists them."""

from collections.abc import Mapping
from typing import Any

from reinforge.core.errors import SettingsError

NESTING = 200
ALIASED_VALUES = 1_000_000
FILE_BYTES = 2**28
WHOLE_NUMBER = 1e300
SWEEP_RUNS = 1_000_000
ITEMS = {"set": 1024, "nodes": 65_536, "edges": 1_048_576, "text": 65_536}
"""The most items in one observation's Sequence, the most nodes and edges in its Graph, and bytes in its Text."""
# These limits catch absurd values at once. Below them, the machine's memory is the limit.
SETTINGS = {
    "num_envs": 10_000_000,
    "workers": 10_000,
    "cluster.runners": 100_000,
    "cluster.learners": 100_000,
    "cluster.queue": 100_000,
    "evaluation.runners": 100_000,
    "self_play.pool_size": 100_000,
    "dataset.action_space.n": 100_000_000,
    "network.hidden": 100_000_000,
    "network.critic.hidden": 100_000_000,
    "network.critic.memory_layers": 10_000,
    "network.memory_layers": 10_000,
    "network.item_size": 10_000,
    "network.item_layers": 1_000,
    "network.critic.item_size": 10_000,
    "network.critic.item_layers": 1_000,
    "algorithm.critics": 10_000,
    "algorithm.n_step": 1_000_000,
    "algorithm.burn_in": 1_000_000,
    "algorithm.horizon": 1_000,
    "algorithm.sequence_length": 10_000,
}


def refuse_above(setting: str, value: int, limit: int, unit: str = "") -> None:
    if value > limit:
        raise SettingsError(f"{setting}: {value:,}{unit} is above the limit of {limit:,}.")


def refuse_deep(settings: Mapping[Any, Any]) -> None:
    """Raises if a setting is nested too deeply.

    It goes level by level, so it also ends for a list that holds itself.
    """
    for name, value in settings.items():
        level = [value]
        for _ in range(NESTING):
            groups = {id(item): item for item in level if isinstance(item, dict | list | tuple)}
            if not groups:
                break
            level = []
            for group in groups.values():
                level += group.values() if isinstance(group, dict) else group
        else:
            raise SettingsError(f"{name}: is nested deeper than the limit of {NESTING} levels.")
