"""One interface for three multi-agent APIs: PettingZoo's parallel and turn-based ones, and RLlib's."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import gymnasium as gym
from pettingzoo import AECEnv, ParallelEnv

from reinforge.envs.errors import OLD_API
from reinforge.envs.multi.reward_audit import RewardAudit
from reinforge.spaces import SpaceViolation
from reinforge.spaces.leaves import Space
from reinforge.spaces.values import read_flag

ByAgent = Mapping[Any, Any]


class Turn(NamedTuple):
    """What a multi-agent env reports after a reset or a step, in the same form for every API."""

    observations: ByAgent
    """The observations of the agents that must act now, and of those that ended if the env gives them."""
    infos: ByAgent
    rewards: ByAgent = {}
    """The rewards since the previous turn. Any agent may get one, whether or not it acts now."""
    ended: Mapping[Any, bool] = {}
    """The agents that ended in this turn, with True for a termination and False for a truncation."""
    over: bool = False
    terminated: bool = False
    """Whether the agents missing from `ended` count as terminated, not truncated, when the episode is over."""
    view: Any = None
    """The global state, as `Game.watch` returned it."""
    paid: ByAgent | None = None
    """What the last move itself has earned, if `rewards` are delivered only at each agent's next turn."""


class Game:
    """A multi-agent env whose `reset` and `step` return a `Turn`. There is one subclass for each API."""

    def __init__(self, env: Any) -> None:
        self.env = env
        self.watch: Callable[[ByAgent], Any] = lambda observations: None
        """A hook that reads the global state. It is called after each reset and step, with the new observations."""

    @classmethod
    def resumed(cls, env: Any) -> Self:
        """Returns the game of an env that may be in the middle of an episode."""
        return cls(env)

    def reset(self, seed: int | None) -> Turn:
        result = self.env.reset(seed=seed)
        if not isinstance(result, tuple) or len(result) != 2 or not isinstance(result[0], Mapping):
            raise SpaceViolation(f"reset should return (observations, infos), each a dict by agent. {OLD_API}")
        return Turn(result[0], result[1] or {}, view=self.watch(result[0]))

    def step(self, actions: dict[Any, Any]) -> Turn:
        """Takes the action of each agent that the last turn asked to act."""
        raise NotImplementedError

    def _step_all(self, actions: dict[Any, Any]) -> tuple[ByAgent, ByAgent, ByAgent, dict[Any, bool]]:
        result = self.env.step(actions)
        if len(result) == 4:
            raise SpaceViolation(f"step returned four values. {OLD_API}")
        if len(result) != 5 or not all(isinstance(part, Mapping) for part in (*result[:4], result[4] or {})):
            raise SpaceViolation(
                "step should return (observations, rewards, terminations, truncations, infos), each a dict"
            )
        observations, rewards, terminations, truncations, infos = result
        ended = {agent: False for agent, flag in truncations.items() if flag is not False and read_flag(flag)}
        ended |= {agent: True for agent, flag in terminations.items() if flag is not False and read_flag(flag)}
        return observations, infos or {}, rewards, ended

    def truncated(self, turn: Turn) -> Turn:
        """Returns the latest turn as the last of an episode that a time limit cuts off."""
        return turn._replace(over=True, terminated=False)

    def everyones_observations(self, delivered: ByAgent) -> ByAgent:
        """Returns the observations of all agents, given those that the env has just delivered."""
        return delivered

    @property
    def known_agents(self) -> list[Any]:
        """The agents that the env names in advance."""
        return list(getattr(self.env, "possible_agents", None) or getattr(self.env, "agents", None) or ())

    def spaces(self, agent: Any) -> tuple[Space, Space]:
        """Returns an agent's observation space and action space."""
        return self.env.observation_space(agent), self.env.action_space(agent)


class ParallelGame(Game):
    """A PettingZoo parallel env, in which all agents act at once."""

    def step(self, actions: dict[Any, Any]) -> Turn:
        observations, infos, rewards, ended = self._step_all(actions)
        remaining = set(self.env.agents)
        # An agent that leaves without a flag counts as truncated.
        ended = {agent: False for agent in (*actions, *observations) if agent not in remaining} | ended
        return Turn(observations, infos, rewards, ended, remaining <= ended.keys(), view=self.watch(observations))


class TurnGame(Game):
    """A PettingZoo turn-based (AEC) env, in which one agent acts at a time."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self._masks = getattr(env, "action_masks", None)
        self._audit = RewardAudit()

    @classmethod
    def resumed(cls, env: Any) -> Self:
        game = cls(env)
        # It has not seen what the agents are owed.
        game._audit.stop()
        return game

    def reset(self, seed: int | None) -> Turn:
        self.env.reset(seed=seed)
        self._audit.start_episode()
        return self.next_turn()

    def step(self, actions: dict[Any, Any]) -> Turn:
        self.env.step(*actions.values())
        self._audit.note_move(self.env, *actions)
        return self.next_turn(dict(getattr(self.env, "rewards", {})))

    def next_turn(self, paid: ByAgent | None = None) -> Turn:
        """Skips the agents that have ended, collecting their last rewards, until it reaches one that can act."""
        env = self.env
        view = self.watch({})
        observations = {}
        infos = {}
        rewards = {}
        ended: dict[Any, bool] = {}
        while env.agents:
            agent = env.agent_selection
            if agent in ended:
                raise SpaceViolation(f"{agent} has ended, but step(None) did not remove it")
            observations[agent], rewards[agent], terminated, truncated, infos[agent] = env.last()
            self._audit.check(agent, rewards[agent])
            terminated = read_flag(terminated)
            if not terminated and not read_flag(truncated):
                if self._masks is not None:
                    infos[agent] = {**(infos[agent] or {}), "action_mask": self._masks()}
                return Turn(observations, infos, rewards, ended, view=view, paid=paid)
            ended[agent] = terminated
            env.step(None)
        return Turn(observations, infos, rewards, ended, True, view=view, paid=paid)

    def truncated(self, turn: Turn) -> Turn:
        # The agents that wait get no further turn in which `last()` could give them their rewards and infos.
        earned = getattr(self.env, "_cumulative_rewards", {})
        owed = {agent: earned[agent] for agent in self.env.agents if earned.get(agent)}
        infos = {agent: self.env.infos.get(agent) for agent in self.env.agents}
        return super().truncated(turn)._replace(rewards=owed | dict(turn.rewards), infos=infos | dict(turn.infos))

    def everyones_observations(self, delivered: ByAgent) -> ByAgent:
        return {agent: self.env.observe(agent) for agent in self.env.agents}


class DictGame(Game):
    """An RLlib-style env. The agents that get an observation act next, and the key `__all__` ends the episode."""

    def step(self, actions: dict[Any, Any]) -> Turn:
        observations, infos, rewards, ended = self._step_all(actions)
        over = "__all__" in ended
        terminated = ended.pop("__all__", False)
        return Turn(observations, infos, rewards, ended, over, terminated, self.watch(observations))

    @property
    def known_agents(self) -> list[Any]:
        return super().known_agents or list(getattr(self.env, "observation_spaces", None) or ())

    def spaces(self, agent: Any) -> tuple[Space, Space]:
        return self._space("observation", agent), self._space("action", agent)

    def _space(self, what: str, agent: Any) -> Any:
        by_agent = getattr(self.env, f"{what}_spaces", None)
        shared = getattr(self.env, f"{what}_space", None)
        if by_agent and agent in by_agent:
            return by_agent[agent]
        if isinstance(shared, gym.spaces.Dict) and agent in shared.spaces:
            return shared[agent]
        method = getattr(self.env, f"get_{what}_space", None)
        space = method(agent) if method else shared
        if space is None:
            raise SpaceViolation(f"the env declares no {what} space for {agent}")
        return space


def game_class(env: Any) -> type[Game] | None:
    """Returns the `Game` subclass for the env's API, or None for a single-agent env."""
    if isinstance(env, AECEnv):
        return TurnGame
    if isinstance(env, ParallelEnv):
        return ParallelGame
    named = any(base.__name__ == "MultiAgentEnv" for base in type(env).__mro__)
    marks = "possible_agents", "observation_spaces", "get_observation_space"
    if named or any(hasattr(env, mark) for mark in marks):
        return DictGame
    return None
