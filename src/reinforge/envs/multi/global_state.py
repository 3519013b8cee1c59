"""The global state that a central critic sees: the env's `state()`, or else all agents' observations."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from reinforge.envs.multi.apis import ByAgent, Game
from reinforge.spaces import AgentSpec, ObservationReader
from reinforge.spaces.collections import blanks, read_each
from reinforge.spaces.leaves import Arrays, Leaf, Space, child_name, varies, wholes
from reinforge.spaces.values import conform, pick

_PRESENT = "present"


def _state_space(game: Game) -> Space | None:
    try:
        state = game.env.state()
    except (AttributeError, NotImplementedError, TypeError):
        return None
    declared = getattr(game.env, "state_space", None)
    if isinstance(declared, spaces.Space):
        return declared
    return spaces.Box(-np.inf, np.inf, np.shape(state))


class GlobalState:
    """A reader that turns an env's global state into one row of `state...` columns.

    It is built from a game that has been reset, and from the spaces of its agents.
    """

    def __init__(self, game: Game, agents: Mapping[Any, AgentSpec]) -> None:
        own = _state_space(game)
        self._agents: dict[Any, list[Leaf]] = {}
        """The leaves of each agent's observation, if the env has no state of its own."""
        if own is None:
            self._agents = {agent: wholes(spec.observation_leaves) for agent, spec in agents.items()}
            seen = {f"{agent}:{leaf.name}": leaf.space for agent, leaves in self._agents.items() for leaf in leaves}
            own = spaces.Dict(seen | {_PRESENT: spaces.MultiBinary(len(agents))})
        self.space = own
        spec = AgentSpec(observation_space=spaces.Discrete(1), action_space=spaces.Discrete(1), state_space=own)
        self._reader = ObservationReader(spec, spec.state_leaves)
        self._blanks = blanks(own, "state")

    def of_batch(self, observations: Mapping[Any, Arrays], count: int) -> Arrays:
        """Returns the state of `count` envs from the observation columns of all their agents."""
        columns = {child_name("state", _PRESENT): np.ones((count, len(observations)), np.int8)}
        for agent, own in observations.items():
            columns |= {child_name("state", f"{agent}:{name}"): column for name, column in own.items()}
        return columns

    def read(self, game: Game, delivered: ByAgent) -> Arrays:
        """Returns the present state as columns [1, ...]. `delivered` has the observations that the env just gave."""
        if not self._agents:
            return self._reader.read(game.env.state(), None)
        row = {name: blank.copy() for name, blank in self._blanks.items()}
        observations = game.everyones_observations(delivered)
        for index, (agent, found) in enumerate(self._agents.items()):
            observation = observations.get(agent)
            if observation is not None:
                row[child_name("state", _PRESENT)][0, index] = 1
                for leaf in found:
                    name = child_name("state", f"{agent}:{leaf.name}")
                    value = pick(observation, leaf.path)
                    if varies(leaf.space):
                        row |= read_each(leaf.space, name, [value])
                    else:
                        row[name][0] = conform(leaf, value, leaf.shape)
        return row
