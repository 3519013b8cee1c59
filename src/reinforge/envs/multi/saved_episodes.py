"""What a checkpoint keeps of an open episode beside its actions, to check and to complete a replay."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from reinforge.envs.multi.records import EnvState
from reinforge.spaces.step_infos import SPENT


def counted_infos(env_state: EnvState) -> dict[str, Any]:
    """Returns what an episode has kept of its infos. A replay's may differ, as after `set_env` has changed a price."""
    return {
        "totals": [dict(ledger.totals) for ledger in env_state.ledgers.values()],
        "finals": list(env_state.finals),
        "waiting": [columns.get(SPENT) for columns in env_state.late.columns],
    }


def restore_infos(env_state: EnvState, counted: Mapping[str, Any]) -> None:
    for ledger, totals in zip(env_state.ledgers.values(), counted["totals"], strict=True):
        # The agent's state refers to this very dict.
        ledger.totals.clear()
        ledger.totals.update(totals)
    env_state.finals = [(agent, dict(numbers)) for agent, numbers in counted["finals"]]
    for columns, spent in zip(env_state.late.columns, counted["waiting"], strict=False):
        if spent is not None:
            columns[SPENT] = spent


def fingerprint(env_state: EnvState) -> dict[str, Any]:
    """Returns the agents, observations and returns that a replayed episode must reproduce."""
    ready = []
    for agent_state in env_state.ready:
        if agent_state.block:
            columns = agent_state.block.columns
            ready.append({name: np.asarray(column[agent_state.row]) for name, column in columns.items()})
    return {
        "names": sorted(map(str, env_state.ledgers)),
        "ready": ready,
        "returns": [ledger.earned for ledger in env_state.ledgers.values()],
    }
