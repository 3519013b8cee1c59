"""Applies a Gymnasium wrapper of observations or actions to each agent of a multi-agent env."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
from pettingzoo import AECEnv, ParallelEnv
from pettingzoo.utils.wrappers import BaseParallelWrapper, BaseWrapper

from reinforge.core.errors import SettingsError
from reinforge.envs.multi.apis import ByAgent, DictGame, Game
from reinforge.spaces.leaves import Space


class _Spaces(gym.Env[Any, Any]):
    """A stand-in for one agent's env. It has only the spaces, which is all that these wrappers read."""

    def __init__(self, observation_space: Space, action_space: Space) -> None:
        self.observation_space = observation_space
        self.action_space = action_space


class _Converter:
    """Converts each agent's observations and actions. Agents with equal spaces share a wrapper, to bound memory."""

    def __init__(self, game: Game, wrap: Callable[[Any], Any]) -> None:
        self._game = game
        self._wrap = wrap
        self._wrappers: list[tuple[tuple[Space, Space], Any]] = []
        self._known: dict[Any, Any] = {}
        self._known |= {agent: self.of(agent) for agent in game.known_agents}

    def of(self, agent: Any) -> Any:
        if agent in self._known:
            return self._known[agent]
        spaces = self._game.spaces(agent)
        for own_spaces, wrapper in self._wrappers:
            if own_spaces == spaces:
                return wrapper
        wrapper = self._wrap(_Spaces(*spaces))
        self._wrappers.append((spaces, wrapper))
        return wrapper

    def observation(self, agent: Any, value: Any) -> Any:
        wrapper = self.of(agent)
        if value is not None and isinstance(wrapper, gym.ObservationWrapper):
            return wrapper.observation(value)
        return value

    def action(self, agent: Any, value: Any) -> Any:
        wrapper = self.of(agent)
        if value is not None and isinstance(wrapper, gym.ActionWrapper):
            return wrapper.action(value)
        return value

    def observations(self, result: tuple[Any, ...]) -> tuple[Any, ...]:
        """Returns the result of `reset` or `step` with its observations converted."""
        converted = {agent: self.observation(agent, value) for agent, value in result[0].items()}
        return converted, *result[1:]


class _PerAgent:
    def __init__(self, env: Any, converter: _Converter) -> None:
        self.env = env
        self._converter = converter

    def observation_space(self, agent: Any) -> Any:
        return self._converter.of(agent).observation_space

    def action_space(self, agent: Any) -> Any:
        return self._converter.of(agent).action_space


class _AllAtOnce(_PerAgent):
    def reset(self, *arguments: Any, **keywords: Any) -> Any:
        return self._converter.observations(self.env.reset(*arguments, **keywords))

    def step(self, actions: ByAgent) -> Any:
        converted = {agent: self._converter.action(agent, action) for agent, action in actions.items()}
        return self._converter.observations(self.env.step(converted))


class _Parallel(_AllAtOnce, BaseParallelWrapper):  # type: ignore[misc]
    pass


class _ByDict(_AllAtOnce):
    # Without these, `__getattr__` would return the inner env's unconverted spaces.
    observation_spaces = action_spaces = None
    get_observation_space = _PerAgent.observation_space
    get_action_space = _PerAgent.action_space

    def __getattr__(self, name: str) -> Any:
        return getattr(self.env, name)

    @property
    def possible_agents(self) -> list[Any]:
        return DictGame(self.env).known_agents


class _InTurns(_PerAgent, BaseWrapper):  # type: ignore[misc]
    def observe(self, agent: Any) -> Any:
        return self._converter.observation(agent, self.env.observe(agent))

    def step(self, action: Any) -> None:
        self.env.step(self._converter.action(self.env.agent_selection, action))


def for_each_agent(env: Any, wrapper: type, wrap: Callable[[Any], Any]) -> Any:
    """Applies a Gymnasium wrapper to every agent of `env`. `wrap` builds the class `wrapper` around one agent's env."""
    base = next((kind for kind in (gym.ObservationWrapper, gym.ActionWrapper) if issubclass(wrapper, kind)), None)
    if base is None or any(getattr(wrapper, method) is not getattr(base, method) for method in ("step", "reset")):
        raise SettingsError(
            f"wrappers: {wrapper.__name__} does more than convert an observation or an action, so it cannot serve "
            "several agents. Use one of pettingzoo.utils.wrappers, or a connector such as frame_stack or clip_reward."
        )
    if isinstance(env, AECEnv):
        return _InTurns(env, _Converter(Game(env), wrap))
    if isinstance(env, ParallelEnv):
        return _Parallel(env, _Converter(Game(env), wrap))
    return _ByDict(env, _Converter(DictGame(env), wrap))
