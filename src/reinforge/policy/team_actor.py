"""The actor of a policy whose agents act together."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from reinforge.capture.named import Tensors
from reinforge.core.settings import suggestion
from reinforge.policy.actor import Actor
from reinforge.policy.base import BasePolicy
from reinforge.policy.decision import Decision
from reinforge.policy.networks.team import PRESENT
from reinforge.policy.resizing import sizes_shown
from reinforge.spaces import SpaceViolation
from reinforge.spaces.leaves import Arrays


class TeamActor(Actor):
    """Takes observations, rewards and infos as dicts by agent, and returns the actions of those agents."""

    def __init__(self, policy: BasePolicy, explore: bool, seed: int | None, values: bool = True) -> None:
        self._members = sorted(policy.spec.agents, key=policy.spec.agents.__getitem__)
        self._places: dict[str, int] = {}
        super().__init__(policy, explore, seed, len(self._members), values)

    def _read(self, observation: Any, reward: Any, info: Any) -> Arrays:
        if not isinstance(observation, Mapping) or not observation:
            raise SpaceViolation(f"this team acts together, so pass a dict with the observations of {self._members}")
        if not all(isinstance(it, Mapping | None) for it in (reward, info)):
            raise SpaceViolation("this team acts together, so reward and info should be dicts by agent")
        if self._sizes:
            spec, infos = self._trained.spec, info or {}
            shown = [sizes_shown(spec, own, infos.get(agent), False) for agent, own in observation.items()]
            self._use_sizes({name: max(it[name] for it in shown) for name in self._sizes})
        rows = {}
        for agent, own in observation.items():
            if str(agent) not in self._members:
                raise SpaceViolation(
                    f"{agent!r} is no member of this team. {suggestion(agent, self._members)}".strip(".")
                )
            place = self._members.index(str(agent))
            try:
                given = (reward or {}).get(agent), (info or {}).get(agent)
                rows[place] = self._reader.read(own, *given, self._has_acted[place : place + 1])
            except SpaceViolation as error:
                raise SpaceViolation(f"{agent}: {error}") from None
        self._places = dict(zip(observation, rows, strict=True))
        # An absent member's row is not looked at, so any other will do for it.
        filled = [rows.get(at, rows[place]) for at in range(self._rows)]
        columns = {name: np.concatenate([row[name] for row in filled]) for name in filled[0]}
        return columns | {PRESENT: np.isin(np.arange(self._rows), list(rows))}

    def _step(self, columns: Arrays, explain: bool) -> tuple[Tensors, dict[str, Any]]:
        result = super()._step(columns, explain)
        # An agent that comes back starts a new trajectory, as it does in training.
        self.reset((~columns[PRESENT]).tolist())
        return result

    def _by_agent(self, rows: Any) -> dict[str, Any]:
        return {agent: rows[place] for agent, place in self._places.items()}

    def _in_words(self, outputs: Tensors) -> Any:
        return self._by_agent(self._each_action(outputs))

    def decide(self, observation: Any, reward: Any = None, info: Mapping[str, Any] | None = None) -> Decision:
        """Each entry is a dict by agent. The probabilities are by leaf, and then by agent."""
        made = super().decide(observation, reward, info)
        choices: Any = made.probabilities and {name: self._by_agent(it) for name, it in made.probabilities.items()}
        value = None if made.value is None else self._by_agent(made.value)
        return replace(made, log_prob=self._by_agent(made.log_prob), probabilities=choices, value=value)
