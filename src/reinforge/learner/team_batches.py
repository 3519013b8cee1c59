"""Makes minibatches in which the agents that acted in the same step of an env stay together."""

from collections.abc import Callable

import numpy as np

from reinforge.core.errors import SettingsError
from reinforge.data.table import Table
from reinforge.learner.minibatches import Splitter, gathered, places
from reinforge.learner.stacks import Stack
from reinforge.spaces.leaves import Array


def team_sequences(table: Table, wanted: Array, length: int, members: Array | None) -> tuple[Array, Array]:
    """Groups sequences by game and by blocks of `length` ticks. Returns rows and `valid`, as [teams, members, length].

    `members` has the agents' numbers in rising order, and gives each its own place. Without it, places fill in turn.
    """
    block = table["tick"] // length
    versions = np.unique(np.stack([table["version"], block], 1), axis=0, return_inverse=True)[1].ravel()
    index, valid = Table({"next": table["next"], "version": versions}).partition(wanted, length)
    first = index[:, 0]
    # An agent's final row is no part of the step that the others go on with.
    keys = np.stack([table["game"][first], block[first], table["last"][first]], 1)
    team = np.unique(keys, axis=0, return_inverse=True)[1].ravel()
    if members is None:
        order = np.argsort(team, kind="stable")
        place = np.empty(len(team), np.int64)
        place[order] = np.arange(len(team)) - np.searchsorted(team[order], team[order])
        width = place.max() + 1
    else:
        place = np.searchsorted(members, table["agent"][first])
        width = len(members)
    shape = (team.max() + 1, width, length)
    rows = np.full(shape, first[0])
    is_real = np.zeros(shape, np.bool_)
    rows[team, place] = index
    is_real[team, place] = valid
    return rows, is_real


def by_team(rollout: Table, wanted: Array, length: int, members: Array | None) -> Splitter:
    """Returns the splitter for minibatches [length, teams * members].

    They have two further columns: `team`, which numbers their steps, and `present`.
    """
    acted = np.flatnonzero(rollout.trainable)
    if members is not None and (rollout["tick"][rollout["next"][acted]] != rollout["tick"][acted] + 1).any():
        raise SettingsError("algorithm: MAT needs all living agents to act in every step. PPO does not.")
    rows, valid = team_sequences(rollout, wanted, length, members)

    def flat(by_member: Array) -> Array:
        return by_member.reshape(len(by_member), -1, length).swapaxes(1, 2)

    def split(table: Table, names: list[str], size: int, ordered: Callable[[int], Array]) -> Stack:
        place, real = places(len(rows), size // rows[0].size, ordered)
        index = flat(rows[place])
        is_valid = flat(valid[place] & real[..., None, None])
        teams = np.arange(index.shape[2]) // rows.shape[1] * length + rollout["tick"][index] % length
        columns = gathered(table, names, index, is_valid).columns
        return Stack(columns | {"team": teams, "present": columns["valid"]})

    return split
