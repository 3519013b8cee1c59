"""The position of an env that the user steps, and hands to an actor."""

from typing import Any

import gymnasium as gym
from pettingzoo import AECEnv

from reinforge.core.errors import InputError
from reinforge.envs.multi.apis import DictGame, Turn, TurnGame
from reinforge.envs.open_spiel import OpenSpielGame
from reinforge.envs.positions.games import position_in
from reinforge.envs.positions.position import Position
from reinforge.envs.positions.single import SinglePosition


def position_of(env: Any, observation: Any, info: Any) -> Position:
    """Returns the position in which an env now is. A Gymnasium env cannot repeat its observation, so that is given."""
    if isinstance(env, gym.Env):
        return SinglePosition(env, observation, info)
    if isinstance(env, AECEnv):
        if not env.agents or any(env.last(observe=False)[2:4]):
            raise InputError("the agent whose turn it is in `env` has ended, so it takes no action.")
        game = TurnGame.resumed(env)
        return position_in(game, game.next_turn())
    if isinstance(env, OpenSpielGame):
        if env.spiel_state.is_terminal():
            raise InputError("the game in `env` is over.")
        return position_in(DictGame(env), Turn({}, {}))
    raise InputError(
        f"env should be one Gymnasium env, a turn-based one of PettingZoo or a game of OpenSpiel, but is {env!r:.80}."
    )
