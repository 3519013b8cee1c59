"""An actor for a server. It keeps no episode's state itself, and takes the steps of unrelated episodes in one pass."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from reinforge.policy.actor import Actor, as_input_error
from reinforge.policy.base import BasePolicy
from reinforge.policy.decision import log_prob_of
from reinforge.policy.networks.distributions import Choice
from reinforge.spaces.leaves import Arrays
from reinforge.spaces.named import action_in_words
from reinforge.spaces.ragged import all_padded


class Waiting(NamedTuple):
    """One checked step, with the policy that fits the sizes of its sets."""

    policy: BasePolicy
    columns: Arrays
    state: Arrays


class Acted(NamedTuple):
    action: Any
    state: Arrays
    leaves: Arrays
    """The action as the env takes it, by leaf."""
    probability: float | None
    """The probability, or the density, with which the action was chosen. A greedy continuous action has none."""


class BatchingActor(Actor):
    def __init__(self, policy: BasePolicy, explore: bool) -> None:
        super().__init__(policy, explore, None, values=False)

    def read(self, state: Arrays, observation: Any, reward: Any, info: Any) -> Waiting:
        self._has_acted = state["has_acted"].reshape(1)
        with as_input_error():
            columns = self._read(observation, reward, info)
        return Waiting(self._policy, columns, state)

    def answer(self, steps: Sequence[Waiting]) -> list[Acted]:
        found: dict[int, Acted] = {}
        for policy in dict.fromkeys(it.policy for it in steps):
            places = [at for at, it in enumerate(steps) if it.policy is policy]
            if policy is not self._policy:
                self._use(policy)
            found |= zip(places, self._together([steps[at] for at in places]), strict=True)
        return [found[at] for at in range(len(steps))]

    @torch.no_grad()
    def _together(self, steps: Sequence[Waiting]) -> list[Acted]:
        policy, remembered = self._policy, self._acting.initial_state
        arrays = all_padded({name: np.concatenate([it.columns[name] for it in steps]) for name in steps[0].columns})
        arrays |= {name: np.stack([it.state[name] for it in steps]) for name in remembered}
        inputs = {name: torch.from_numpy(it).to(policy.device) for name, it in arrays.items()}
        outputs, _, distribution = self._acting.step(inputs)
        if self._explore:
            probabilities = log_prob_of(distribution.given(outputs), policy.head, outputs, True).double().exp().tolist()
        else:
            is_discrete = all(isinstance(it, Choice) for it in policy.head.by_leaf.values())
            probabilities = [1.0 if is_discrete else None] * len(steps)
        states = {name: outputs[f"next/{name}"].numpy(force=True) for name in remembered}
        leaves = dict(zip(policy.head.by_leaf, self._leaves(outputs), strict=True))
        return [
            Acted(
                action_in_words(policy.spec.agent, action),
                {name: np.array(it[row]) for name, it in states.items()} | {"has_acted": np.array(True)},
                {name: it[row] for name, it in leaves.items()},
                probabilities[row],
            )
            for row, action in enumerate(self._each_action(outputs))
        ]
