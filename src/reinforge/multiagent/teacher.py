"""Seats a teacher beside the agents of one policy."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import spaces

from reinforge.capture import Engine
from reinforge.collect.player import AgentBatch, Player, padding_for
from reinforge.core.errors import SettingsError
from reinforge.envs.adapter import NewAgent
from reinforge.envs.info import EnvInfo
from reinforge.multiagent.contestant import Contestant
from reinforge.policy import PolicySpec
from reinforge.spaces import AgentSpec
from reinforge.spaces.leaves import Array, Arrays, child_name


def _views(student: PolicySpec, agent: AgentSpec) -> dict[str, AgentSpec]:
    """Returns what a teacher may have been trained on, by the name of its root: all, or one critic-only key."""
    views = {"observation": agent}
    space = agent.observation_space
    if isinstance(space, spaces.Dict):
        for key in student.network.critic_keys:
            if key in space.spaces:
                views[child_name("observation", key)] = agent.changed(observation_space=space[key])
    return views


class Teacher(Player):
    """Hands each agent's row to the teacher's player for that agent."""

    def __init__(self, contestant: Contestant, student: PolicySpec, env: EnvInfo, seed: int, engine: Engine) -> None:
        first = next(iter(student.agents))
        group = env.agents[first]
        problems = []
        for root, view in _views(student, env.groups[group]).items():
            seen = replace(env, groups=[view if number == group else own for number, own in enumerate(env.groups)])
            try:
                self._router = contestant.router(seen, student.agents, seed, engine)
            except SettingsError as error:
                problems.append(error)
            else:
                self._root = root
                break
        else:
            raise problems[0]
        self._names = {
            number: self._router.assign(NewAgent(0, 0, agent, group)) for agent, number in student.agents.items()
        }
        # An agent that was not known in advance is taught as the first is.
        self._names[-1] = self._names[student.agents[first]]
        self._num_envs = env.num_envs

    def join(self, slots: list[int]) -> None:
        for player in self._router.players.values():
            player.join(slots)

    def _as_seen(self, columns: Arrays) -> Arrays:
        root = self._root
        own = [name for name in columns if name == root or name.startswith(f"{root}/")]
        return columns | {"observation" + name.removeprefix(root): columns[name] for name in own}

    def act(self, agents: AgentBatch, columns: Arrays) -> list[Array]:
        columns = self._as_seen(columns)
        players = self._router.players
        if len(players) == 1:
            return next(iter(players.values())).act(agents, columns)
        names = np.array([self._names[number] for number in agents.identity[:, 2].tolist()])
        places = []
        actions = []
        for name in dict.fromkeys(names.tolist()):
            rows = np.flatnonzero(names == name)
            own = AgentBatch(agents.slot[rows], agents.identity[rows], padding_for(len(rows), self._num_envs))
            actions.append(players[name].act(own, {key: column[rows] for key, column in columns.items()}))
            places.append(rows)
        order = np.concatenate(places).argsort()
        return [np.concatenate(leaf)[order] for leaf in zip(*actions, strict=True)]

    def state_dict(self) -> dict[str, Any]:
        return self._router.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._router.load_state_dict(state)

    def lost_memories(self) -> list[str]:
        return self._router.lost_memories()
