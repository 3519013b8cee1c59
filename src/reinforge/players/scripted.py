"""A player that acts by a user's plain function."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from reinforge.collect.player import AgentBatch, Player
from reinforge.core.errors import EnvError
from reinforge.players.seat import PlayerKind
from reinforge.spaces import AgentSpec, SpaceViolation
from reinforge.spaces.leaves import Array, Arrays
from reinforge.spaces.values import conform, pick


class Scripted(Player):
    """Calls `script(observation)`, or `script(observation, info)` with the action mask in `info`."""

    def __init__(self, name: str, script: Callable[..., Any], spec: AgentSpec) -> None:
        self._name = name
        self._script = script
        self._spec = spec
        parameters = inspect.signature(script).parameters.values()
        by_name = (inspect.Parameter.KEYWORD_ONLY, inspect.Parameter.VAR_KEYWORD)
        self._arguments = sum(parameter.kind not in by_name for parameter in parameters)

    def _choose(self, row: Arrays) -> Any:
        observation = self._spec.observation_from(row)
        info = {}
        if self._spec.mask:
            info["action_mask"] = row["mask"].astype(np.int8)
        arguments = (observation, info)[: self._arguments]
        try:
            return self._script(*arguments)
        except Exception as error:
            raise EnvError(f"the script of '{self._name}' raised {type(error).__name__}: {error}.") from error

    def act(self, agents: AgentBatch, columns: Arrays) -> list[Array]:
        rows = range(len(agents.slot))
        actions = [self._choose({name: column[row].copy() for name, column in columns.items()}) for row in rows]
        batches = []
        for leaf in self._spec.action_leaves:
            try:
                values = [conform(leaf, pick(action, leaf.path), leaf.shape) for action in actions]
            except SpaceViolation as error:
                raise EnvError(f"the script of '{self._name}' gave a wrong action: {error}.") from None
            for value in values:
                if not leaf.space.contains(value):
                    raise EnvError(f"the script of '{self._name}' gave {value} for {leaf.name}, a {leaf.space}.")
            batches.append(np.stack(values))
        return batches


SCRIPT = PlayerKind(callable, lambda script, seat: Scripted(seat.name, script, seat.agent))
