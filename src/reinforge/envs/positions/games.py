"""The positions of games, in which the agents take turns."""

from collections.abc import Sequence
from typing import Any, Self

from reinforge.envs.multi.apis import Game, ParallelGame, Turn
from reinforge.envs.open_spiel import OpenSpielGame, take_chance_moves
from reinforge.envs.positions.chance import Chance
from reinforge.envs.positions.position import WITHOUT_SEARCH, EnvPosition, Position, Unsearchable
from reinforge.spaces.values import read_reward

_TOGETHER = f"search needs agents that take turns, but here several act at once. {WITHOUT_SEARCH}"


def paid_to(agents: Sequence[Any], turn: Turn) -> list[float]:
    """Returns what the move that led to this turn has earned each of the agents."""
    paid = turn.rewards if turn.paid is None else turn.paid
    return [read_reward(paid.get(agent, 0.0)) for agent in agents]


class GamePosition(EnvPosition):
    """A game with any API that a `Game` reads."""

    def __init__(self, game: Game, turn: Turn) -> None:
        super().__init__(game.env, None, None)
        self._api = type(game)
        self._agents = game.known_agents
        self._may_be_owed = True
        self.seats = len(self._agents)
        self._take(turn)

    def _take(self, turn: Turn) -> None:
        acting = [agent for agent in turn.observations if agent not in turn.ended]
        if turn.over:
            cut_short = [agent for agent in turn.observations if not turn.ended.get(agent, turn.terminated)]
            # Without an observation there is nothing to bootstrap from.
            self.truncated = bool(cut_short)
            self.terminated = not cut_short
            acting = cut_short[:1]
        if len(acting) > 1:
            raise Unsearchable(_TOGETHER)
        for agent in acting:
            if agent not in self._agents:
                raise Unsearchable(f"search needs all agents in `possible_agents`, but {agent} is not there.")
            self.mover = self._agents.index(agent)
            self._observation = turn.observations[agent]
            self._info = turn.infos.get(agent)

    def _step(self, action: Any) -> None:
        turn = self._api.resumed(self.env).step({self._agents[self.mover]: action})
        self.rewards = paid_to(self._agents, turn)
        self._may_be_owed |= any(self.rewards)
        if not self._may_be_owed and any(turn.rewards.values()):
            raise Unsearchable(
                "search needs to know what each move earns, but `last()` gave a reward that `rewards` never held. In "
                "step, set `rewards` to those of that move, and call _accumulate_rewards()."
            )
        self._take(turn)

    def _reset(self) -> None:
        self._may_be_owed = False
        self._take(self._api.resumed(self.env).reset(None))


class SpielPosition(Position):
    """A game of OpenSpiel, whose own states are many times quicker to copy and to step than the env around them."""

    is_known_fair = True

    def __init__(self, env: OpenSpielGame) -> None:
        self._env = env
        self._state = env.spiel_state
        self._returns = self._state.returns()
        self.seats = len(env.possible_agents)
        self.mover = self._state.current_player()

    def seen(self) -> tuple[Any, Any]:
        return self._env.observe(self._state, self.mover), None

    def legal_actions(self) -> list[int]:
        actions: list[int] = self._state.legal_actions()
        return actions

    def copy(self, chance: Chance) -> Self:
        twin = self._twin()
        twin._state = self._state.clone()
        return twin

    def move(self, action: Any, chance: Chance) -> None:
        self._state.apply_action(action)
        self._settle(chance)

    def restart(self, chance: Chance) -> None:
        self._state = self._env.game.new_initial_state()
        self._settle(chance)

    def _settle(self, chance: Chance) -> None:
        state = self._state
        self.drew = state.is_chance_node()
        if self.drew:
            take_chance_moves(state, chance.generator)
        before = self._returns
        self._returns = state.returns()
        self.rewards = [now - earlier for now, earlier in zip(self._returns, before, strict=True)]
        self.terminated = state.is_terminal()
        if not self.terminated:
            self.mover = state.current_player()


def position_in(game: Game, turn: Turn) -> Position:
    """Returns the position of a game that is not over, and whose env has just given this turn."""
    if isinstance(game, ParallelGame):
        raise Unsearchable(_TOGETHER)
    obstacle = getattr(game.env, "obstacle_to_search", None)
    if obstacle:
        raise Unsearchable(f"search cannot play this game, as {obstacle}. {WITHOUT_SEARCH}")
    if type(game.env) is OpenSpielGame:
        return SpielPosition(game.env)
    return GamePosition(game, turn)
