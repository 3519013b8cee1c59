"""Lets a human play a game against a run, in the terminal."""

import secrets
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete

from reinforge.core.errors import SettingsError
from reinforge.core.seeding import derive_seed
from reinforge.core.settings import suggestion
from reinforge.envs.layers import close_env
from reinforge.envs.multi.apis import Game, Turn, game_class
from reinforge.envs.multi.groups import AgentGroups
from reinforge.multiagent.contestant import choose_policy
from reinforge.policy import Actor
from reinforge.policy.networks.board import board_in
from reinforge.spaces import ObservationReader
from reinforge.spaces.leaves import Array, Arrays
from reinforge.tools.lineup import Lineup

_MARKS = "XO#+*%"


class _Quit(Exception):
    """The human has stopped playing."""


def _drawn(planes: Array) -> str:
    """Returns a board [rows, columns, planes] with a mark for the first plane that each cell is set in."""
    marks = np.where(planes.any(2), np.array(list(_MARKS))[planes.argmax(2)], ".")
    return "\n".join(" ".join(row) for row in marks)


def _seen(game: Game, agent: Any, reader: ObservationReader, columns: Arrays) -> str:
    """Returns what the agent may see, in the env's own words if it has any."""
    if hasattr(game.env, "text_for"):
        return str(game.env.text_for(agent))
    if getattr(game.env, "render_mode", None) == "ansi":
        return str(game.env.render())
    shown = {leaf.name: str(columns[leaf.name][0]) for leaf in reader.leaves}
    layout = board_in(list(reader.leaves))
    if layout:
        planes = columns[layout.leaf.name][0].reshape(layout.shape)
        if not layout.planes_last:
            planes = np.moveaxis(planes, 0, -1)
        if planes.shape[2] <= len(_MARKS) and np.isin(planes, (0, 1)).all():
            shown[layout.leaf.name] = _drawn(planes)
    if len(shown) == 1:
        return shown.popitem()[1]
    return "\n".join(f"{name.removeprefix('observation/')}:\n{text}" for name, text in shown.items())


def _named(game: Game, agent: Any, action: Any) -> str:
    if hasattr(game.env, "action_text"):
        return f"{action} ({game.env.action_text(agent, action)})"
    return str(action)


class _Table:
    """One env, with the human in one seat and the run's actors in the others."""

    def __init__(self, lineup: Lineup, game: Game, seat: str | None, seed: int, style: Mapping[str, Any]) -> None:
        self._game = game
        groups = AgentGroups(game, game.reset(seed), with_state=False)
        agents = {str(agent): agent for agent in groups.known}
        if seat is not None and seat not in agents:
            raise SettingsError(f"--seat: the env has no agent '{seat}'. {suggestion(seat, agents)}")
        self._human = agents[seat or next(iter(agents))]
        self._reader = groups.readers[groups.known[self._human]]
        space = self._reader.spec.action_space
        if not isinstance(space, Discrete):
            raise SettingsError(f"--human: needs one Discrete action to type, but this is {space}")
        self._actions = space.start + np.arange(space.n)
        self._actors: dict[Any, Actor] = {}
        for name, agent in agents.items():
            if agent != self._human:
                policy = choose_policy(lineup.policies, "", name, groups.readers[groups.known[agent]].spec)
                self._actors[agent] = policy.actor(seed=derive_seed(seed, name), **style)

    def _show(self, turn: Turn, is_final: bool) -> Arrays:
        columns = self._reader.read(turn.observations[self._human], turn.infos.get(self._human), is_final)
        print(f"\n{_seen(self._game, self._human, self._reader, columns)}")
        return columns

    def _ask(self, turn: Turn) -> int:
        columns = self._show(turn, is_final=False)
        legal = self._actions[columns["mask"][0]] if "mask" in columns else self._actions
        by_text = {str(action): action for action in legal.tolist()}
        print(f"Your moves: {', '.join(_named(self._game, self._human, action) for action in by_text.values())}")
        while True:
            try:
                typed = input(f"{self._human}> ").strip()
            except EOFError:
                raise _Quit from None
            if typed in by_text:
                return int(by_text[typed])
            if typed == "q":
                raise _Quit
            print("Type the number of one of those moves, or q to stop.")

    def play(self, seed: int) -> None:
        """Plays one game, and prints how it went."""
        game = self._game
        for actor in self._actors.values():
            actor.reset()
        returns: defaultdict[Any, float] = defaultdict(float)
        since_move: defaultdict[Any, float] = defaultdict(float)
        turn = game.reset(seed)
        while not turn.over:
            actions = {}
            acting = [agent for agent in turn.observations if agent not in turn.ended]
            if self._human in acting:
                actions[self._human] = self._ask(turn)
            for agent in acting:
                if agent != self._human:
                    seen = turn.observations[agent], since_move.pop(agent, 0.0), turn.infos.get(agent)
                    actions[agent] = self._actors[agent].act(*seen, env=game.env)
                    print(f"{agent} plays {_named(game, agent, actions[agent])}.")
            turn = game.step(actions)
            for agent, reward in turn.rewards.items():
                returns[agent] += float(reward)
                since_move[agent] += float(reward)
        if hasattr(game.env, "text_for"):
            print(f"\n{game.env.text_for(self._human)}")
        elif turn.observations.get(self._human) is not None:
            self._show(turn, is_final=True)
        margin = returns[self._human] - max(returns[agent] for agent in self._actors)
        verdict = {1: "You win.", 0: "It is a draw.", -1: "You lose."}[int(np.sign(margin))]
        print(f"{verdict} Returns: {', '.join(f'{agent} {earned:g}' for agent, earned in returns.items())}")


def play_against(
    lineup: Lineup,
    env_args: Mapping[str, Any],
    seat: str | None,
    games: int,
    seed: int | None,
    style: Mapping[str, Any],
) -> None:
    """Plays games in which the human is `seat`. `style` has the keywords of the actors in the other seats."""
    if not lineup.policies:
        raise SettingsError("--human: needs a run to play against")
    source = lineup.experiment.source(env_args)
    env = source.make()
    try:
        api = game_class(env)
        if api is None or len(api(env).known_agents) < 2:
            raise SettingsError("--human: needs a game with several agents, all named in `possible_agents`")
        if "ansi" in getattr(env, "metadata", {}).get("render_modes", ()) and source.takes("render_mode"):
            close_env(env)
            env = lineup.experiment.source({**env_args, "render_mode": "ansi"}).make()
        if seed is None:
            seed = secrets.randbits(31)
        table = _Table(lineup, api(env), seat, seed, style)
        for number in range(games):
            table.play(derive_seed(seed, number))
    except _Quit:
        print()
    finally:
        close_env(env)
