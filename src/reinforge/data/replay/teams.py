"""Joins a team's rows into those of a single agent whose columns have an agent axis, for VDN and QMIX."""

from collections.abc import Collection

import numpy as np

from reinforge.core.errors import SettingsError
from reinforge.data.table import Table, link
from reinforge.spaces.leaves import Array
from reinforge.spaces.ragged import is_ragged


def team_table(table: Table, members: Array, own: Collection[str], shared: Collection[str]) -> Table:
    """Returns a table with one row for each game and tick. `members` are the agents' numbers, in rising order.

    The columns in `own` get an agent axis, and the reward is the sum over members. `acts` marks the members that take
    an action, and `alive` marks those that have not terminated and so can be bootstrapped from.
    """
    member = np.searchsorted(members, table["agent"]).clip(max=len(members) - 1)
    if (members[member] != table["agent"]).any():
        raise SettingsError("algorithm: VDN and QMIX need every agent in `possible_agents`. PPO and DQN do not.")
    rows = np.flatnonzero(table.trainable)
    if (table["tick"][table["next"][rows]] != table["tick"][rows] + 1).any():
        raise SettingsError("algorithm: VDN and QMIX need all living agents to act in every step. PPO and DQN do not.")
    ticks, row = np.unique(np.stack([table["game"], table["tick"]], 1), axis=0, return_inverse=True)
    row = row.ravel()
    count = len(ticks)
    team = Table({"stream": ticks[:, 0], "step": ticks[:, 1], "next": link(ticks[:, 0])})
    # Do not link across ticks in which no member was alive and only other agents played.
    team["next"][team["step"][team["next"]] != team["step"] + 1] = -1
    columns = {name: table[name] for name in own} | {"acts": ~table["last"], "alive": ~table["terminated"]}
    for name, column in columns.items():
        # An absent member's inputs do not count, but a ragged column needs some array in every cell.
        absent: Array | bool
        if is_ragged(column):
            absent = column[:1]
        else:
            absent = name == "mask"
        team[name] = np.full((count, len(members), *column.shape[1:]), absent, column.dtype)
        team[name][row, member] = column
    for name in shared:
        team[name] = np.zeros((count, *table[name].shape[1:]), table[name].dtype)
        team[name][row] = table[name]
    team["reward"] = np.bincount(row, table["reward"], count).astype(np.float32)
    team.columns |= {"last": np.asarray(~team["acts"].any(1)), "terminated": np.asarray(~team["alive"].any(1))}
    return team
