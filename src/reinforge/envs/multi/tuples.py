"""Gymnasium envs that hold several agents: Tuple spaces with an entry for each, and a list of rewards."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Discrete, Tuple

from reinforge.envs.gym.single import check_step, mask_from_method, reset_env
from reinforge.envs.multi.apis import Game, Turn
from reinforge.spaces import SpaceViolation
from reinforge.spaces.leaves import Space
from reinforge.spaces.spec import MASK_KEYS, mask_in
from reinforge.spaces.values import as_numbers, read_flag


def _is_one_each(value: Any, count: int) -> bool:
    return (isinstance(value, list | tuple) or np.ndim(value) > 0) and len(value) == count


class TupleGame(Game):
    """A Gymnasium env with one Tuple entry for each agent.

    The agents are named `agent_0`, `agent_1` and so on, and all act in every step. The episode is over once all of them
    have ended.
    """

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self._indices = {f"agent_{index}": index for index in range(len(env.action_space))}
        self._active = self._indices
        self._sent: dict[str, Any] = {}

    @property
    def known_agents(self) -> list[Any]:
        return list(self._indices)

    def spaces(self, agent: Any) -> tuple[Space, Space]:
        return self.env.observation_space[self._indices[agent]], self.env.action_space[self._indices[agent]]

    def _by_agent(self, name: str, values: Sequence[Any]) -> dict[str, Any]:
        if not _is_one_each(values, len(self._indices)):
            raise SpaceViolation(
                f"{name} should have one entry for each of {len(self._indices)} agents, but is {values!r:.80}"
            )
        return {agent: values[index] for agent, index in self._active.items()}

    def _flags(self, name: str, flags: Any) -> dict[str, bool]:
        if not _is_one_each(flags, len(self._indices)):
            flags = [flags] * len(self._indices)
        return {agent: read_flag(flag) for agent, flag in self._by_agent(name, flags).items()}

    def _infos(self, info: Any) -> dict[str, Any]:
        """Returns each agent's info.

        A single info dict is shared by all agents, except that its action masks are split.
        """
        if isinstance(info, list | tuple):
            return self._by_agent("info", info)
        masks = mask_in(info)
        if masks is None and self.env.has_wrapper_attr("action_masks"):
            masks = mask_from_method(self.env)
        if masks is None:
            return dict.fromkeys(self._active, info)
        if not _is_one_each(masks, len(self._indices)):
            masks = np.array_split(np.ravel(masks), len(self._indices))
        shared = {key: value for key, value in (info or {}).items() if key not in MASK_KEYS}
        by_agent = self._by_agent("the action mask", masks)
        return {agent: shared | {"action_mask": mask} for agent, mask in by_agent.items()}

    def reset(self, seed: int | None) -> Turn:
        observation, info = reset_env(self.env, seed)
        self._active = self._indices
        observations = self._by_agent("the observation", observation)
        return Turn(observations, self._infos(info), view=self.watch(observations))

    def step(self, actions: dict[Any, Any]) -> Turn:
        # The env wants an action for an agent that has ended too, so its last one is repeated.
        self._sent |= actions
        result = self.env.step(tuple(self._sent[agent] for agent in self._indices))
        observation, rewards, terminated, truncated, info = check_step(result)
        if observation is None:
            observations = dict.fromkeys(self._active)
        else:
            observations = self._by_agent("the observation", observation)
        ended = {agent: False for agent, flag in self._flags("truncated", truncated).items() if flag}
        ended |= {agent: True for agent, flag in self._flags("terminated", terminated).items() if flag}
        infos = self._infos(info)
        earned = self._by_agent("reward", rewards)
        self._active = {agent: index for agent, index in self._active.items() if agent not in ended}
        return Turn(observations, infos, earned, ended, not self._active, view=self.watch(observations))


def _legal_action(space: Space, observation: Any, info: Any) -> Any:
    mask = mask_in(observation) if isinstance(observation, Mapping) else None
    if mask is None:
        mask = mask_in(info)
    if isinstance(space, Discrete) and mask is not None:
        return space.start + np.argmax(mask)
    space = copy.deepcopy(space)
    space.seed(0)
    return space.sample()


def holds_agents(env: Any, seed: int) -> bool:
    """Returns whether an env with Tuple spaces has several agents.

    A single agent may have Tuple spaces too. Only the reward tells the two apart, so this steps the env once.
    """
    observation_space = getattr(env, "observation_space", None)
    action_space = getattr(env, "action_space", None)
    if not (isinstance(env, gym.Env) and isinstance(observation_space, Tuple) and isinstance(action_space, Tuple)):
        return False
    count = len(observation_space)
    if count < 2 or len(action_space) != count:
        return False
    game = TupleGame(env)
    try:
        first = game.reset(seed)
        actions = []
        for agent, info in first.infos.items():
            _, own_space = game.spaces(agent)
            actions.append(_legal_action(own_space, first.observations[agent], info))
        rewards = as_numbers(env.step(tuple(actions))[1])
    except Exception:  # The env is then treated as single-agent, and a real fault will be reported there.
        return False
    return rewards is not None and rewards.size == count
