"""The player of a policy that learns from a teacher, whom it asks for an action in each state that it meets."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from reinforge.collect.player import AgentBatch, Player
from reinforge.collect.policy_player import PolicyPlayer
from reinforge.policy.acting import EXPLORATION
from reinforge.policy.guided import LABEL, LABELLED
from reinforge.spaces.leaves import Array, Arrays


class TaughtPlayer(PolicyPlayer):
    """Gives the teacher's actions to its `Guided` exploration, until the run has taken `until` steps."""

    def __init__(self, teacher: Player, until: int, *arguments: Any) -> None:
        """The further arguments are those of a `PolicyPlayer`."""
        super().__init__(*arguments)
        self._teacher = teacher
        self._until = until
        self.needs_each_step = True

    def begin(self, steps: int, fraction: float, version: int) -> dict[str, float]:
        self.needs_each_step = steps < self._until
        return super().begin(steps, fraction, version)

    def join(self, slots: list[int]) -> None:
        super().join(slots)
        self._teacher.join(slots)

    def act(self, agents: AgentBatch, columns: Arrays) -> list[Array]:
        if self.needs_each_step:
            columns = columns | self._labels(self._teacher.act(agents, columns))
        return super().act(agents, columns)

    def _labels(self, actions: list[Array]) -> Arrays:
        """Returns the exploration's state that holds these actions of the teacher."""
        state = {EXPLORATION + LABELLED: np.ones((len(actions[0]), 1), np.bool_)}
        for (name, marginal), action in zip(self.policy.head.by_leaf.items(), actions, strict=True):
            label = marginal.from_env(torch.as_tensor(action, device=self.policy.device))
            state[EXPLORATION + LABEL + name] = label.numpy(force=True)
        return state

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"teacher": self._teacher.state_dict(), "asks": self.needs_each_step}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._teacher.load_state_dict(state["teacher"])
        self.needs_each_step = state["asks"]

    def lost_memories(self) -> list[str]:
        return self._teacher.lost_memories() if self.needs_each_step else []
