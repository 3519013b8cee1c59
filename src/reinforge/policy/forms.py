"""The forms in which a network's stepper takes observations and gives actions: one agent's, a batch's or a team's."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from reinforge.core.errors import InputError
from reinforge.core.settings import suggestion
from reinforge.policy.actor_inputs import InputReader
from reinforge.policy.networks.spec import PolicySpec
from reinforge.policy.networks.team import PRESENT
from reinforge.policy.resizing import sizes_shown
from reinforge.spaces import ActionWriter, AgentSpec, SpaceViolation
from reinforge.spaces.leaves import Array, Arrays
from reinforge.spaces.named import action_in_words, observation_in_space


def _plain(action: Any) -> Any:
    return int(action) if isinstance(action, np.integer) else action


def _each_action(writer: ActionWriter, leaves: list[Array]) -> list[Any]:
    return list(map(_plain, writer.split(leaves)))


class OneAgent:
    """An observation and an action as the env has them. Without `in_words`, a dataset's words are their indices."""

    batch = None

    def __init__(self, in_words: bool = True) -> None:
        self._in_words = in_words

    def sizes(self, spec: PolicySpec, observation: Any, reward: Any, info: Any) -> dict[str, int]:
        """Returns the size that each set and pointer needs for this observation."""
        return sizes_shown(spec, observation, info, False)

    def read(self, reader: InputReader, observation: Any, reward: Any, info: Any, has_acted: Array) -> Arrays:
        """Returns the checked columns [agents, ...]."""
        if self._in_words and reader.agent.columns:
            observation = observation_in_space(reader.agent, observation)
        return reader.read(observation, reward, info, has_acted)

    def action(self, agent: AgentSpec, writer: ActionWriter, leaves: list[Array], observation: Any) -> Any:
        """Returns the action for the env, given its leaves [agents, ...]. A team takes its keys from `observation`."""
        action = _plain(writer.split(leaves)[0])
        return action_in_words(agent, action) if self._in_words and agent.columns else action

    def numbers(self, rows: Array, observation: Any) -> Any:
        """Returns one entry of a `Decision`, given its values [agents, ...]."""
        return rows[0] if rows.ndim > 1 else float(rows[0])


class Batched:
    """Observations and actions as a vector env has them. The methods are those of `OneAgent`."""

    def __init__(self, batch: int) -> None:
        self.batch = batch

    def sizes(self, spec: PolicySpec, observation: Any, reward: Any, info: Any) -> dict[str, int]:
        return sizes_shown(spec, observation, info, True)

    def read(self, reader: InputReader, observation: Any, reward: Any, info: Any, has_acted: Array) -> Arrays:
        return reader.read_batch(observation, reward, info, has_acted)

    def action(self, agent: AgentSpec, writer: ActionWriter, leaves: list[Array], observation: Any) -> Any:
        if agent.columns and any(column.words for column in agent.columns.action):
            return [action_in_words(agent, action) for action in _each_action(writer, leaves)]
        return writer.batch(leaves)

    def numbers(self, rows: Array, observation: Any) -> Any:
        return rows


class Team:
    """Dicts by agent, for the members of a team that acts together. The methods are those of `OneAgent`."""

    def __init__(self, members: list[str]) -> None:
        self._members = members
        self.batch = len(members)

    def _check(self, observation: Any, reward: Any, info: Any) -> None:
        if not isinstance(observation, Mapping) or not observation:
            raise SpaceViolation(f"this team acts together, so pass a dict with the observations of {self._members}")
        if not isinstance(reward, Mapping | None) or not isinstance(info, Mapping | None):
            raise SpaceViolation("this team acts together, so reward and info should be dicts by agent")

    def _place_of(self, agent: Any) -> int:
        if str(agent) not in self._members:
            raise SpaceViolation(f"{agent!r} is no member of this team. {suggestion(agent, self._members)}".strip("."))
        return self._members.index(str(agent))

    def sizes(self, spec: PolicySpec, observation: Any, reward: Any, info: Any) -> dict[str, int]:
        self._check(observation, reward, info)
        infos = info or {}
        shown = [sizes_shown(spec, own, infos.get(agent), False) for agent, own in observation.items()]
        return {name: max(sizes[name] for sizes in shown) for name in shown[0]}

    def read(self, reader: InputReader, observation: Any, reward: Any, info: Any, has_acted: Array) -> Arrays:
        self._check(observation, reward, info)
        rewards = reward or {}
        infos = info or {}
        rows = {}
        for agent, own in observation.items():
            place = self._place_of(agent)
            try:
                rows[place] = reader.read(own, rewards.get(agent), infos.get(agent), has_acted[place : place + 1])
            except SpaceViolation as error:
                raise SpaceViolation(f"{agent}: {error}") from None
        # An absent member's row is not looked at, so any other will do for it.
        stand_in = rows[place]
        filled = [rows.get(member, stand_in) for member in range(self.batch)]
        columns = {name: np.concatenate([row[name] for row in filled]) for name in stand_in}
        return columns | {PRESENT: np.isin(np.arange(self.batch), list(rows))}

    def action(self, agent: AgentSpec, writer: ActionWriter, leaves: list[Array], observation: Any) -> Any:
        return self.numbers(_each_action(writer, leaves), observation)

    def numbers(self, rows: Any, observation: Any) -> Any:
        return {name: rows[self._place_of(name)] for name in observation}


Form = OneAgent | Batched | Team


def form_for(spec: PolicySpec, batch: int | None) -> Form:
    """Returns the form for a team if the policy acts as one, and otherwise for one agent or a `batch`."""
    if not spec.acts_as_team:
        return OneAgent() if batch is None else Batched(batch)
    if batch is not None:
        raise InputError("batch does not apply to a team that acts together. Make one actor for each env.")
    return Team(sorted(spec.agents, key=spec.agents.__getitem__))
