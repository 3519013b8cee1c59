"""The player of a policy that learns from a teacher, whom it asks for an action in each state that it meets."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from reinforge.collect.player import AgentBatch, Player
from reinforge.collect.policy_player import PolicyPlayer
from reinforge.core.errors import EnvError
from reinforge.policy.acting import EXPLORATION
from reinforge.policy.guided import LABEL, LABELLED
from reinforge.spaces.leaves import Array, Arrays, choices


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
            columns = columns | self._labels(self._teacher.act(agents, columns), columns.get("mask"))
        return super().act(agents, columns)

    def _labels(self, actions: list[Array], mask: Array | None) -> Arrays:
        """Returns the exploration's state that holds these actions of the teacher."""
        labels = {}
        for (name, marginal), action in zip(self.policy.head.by_leaf.items(), actions, strict=True):
            labels[name] = marginal.from_env(torch.as_tensor(action, device=self.policy.device)).numpy(force=True)
        if mask is not None:
            self._refuse_illegal(labels, mask)
        state = {EXPLORATION + LABEL + name: label for name, label in labels.items()}
        return state | {EXPLORATION + LABELLED: np.ones((len(actions[0]), 1), np.bool_)}

    def _refuse_illegal(self, labels: Arrays, mask: Array) -> None:
        """The policy could never imitate an action that its mask forbids."""
        agent = self.policy.spec.agent
        chosen = np.concatenate([labels[leaf.name] for leaf in agent.action_leaves if choices(leaf.space)], 1)
        start = 0
        for element, shape in enumerate(agent.mask_shapes):
            # A mask with several axes also has one for each earlier element.
            indices = chosen[:, element + 1 - len(shape) : element + 1]
            places = start + np.ravel_multi_index(tuple(indices.T), shape)
            is_legal = mask[np.arange(len(mask)), places]
            if not is_legal.all():
                raise EnvError(
                    f"the teacher chose {chosen[is_legal.argmin(), element]}, which the action mask forbids."
                )
            start += int(np.prod(shape))

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"teacher": self._teacher.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._teacher.load_state_dict(state["teacher"])
