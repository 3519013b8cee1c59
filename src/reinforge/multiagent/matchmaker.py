"""Sets up each self-play game: which side learns, and which snapshot plays the others."""

import copy
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from reinforge.collect import Player, PolicyRouter
from reinforge.envs import Episode
from reinforge.envs.adapter import NewAgent
from reinforge.multiagent.pool import Result, SelfPlay, Weights
from reinforge.multiagent.sides import Sides
from reinforge.policy import Policy

OPPONENT = "opponent"


class _Game(NamedTuple):
    side: str
    slot: int | str
    """The slot of the opposing snapshot, or the name of one of `self_play.opponents`."""


def _prefix(slot: int | str) -> str:
    """Returns how the names of an opponent's players begin."""
    return f"{OPPONENT}/{slot!r}/"


class Matchmaker(PolicyRouter):
    """Keeps a fixed number of opponent policies, in slots.

    A snapshot's weights are copied into a slot that no game is using, so acting need not be captured again.
    """

    def __init__(
        self,
        players: Mapping[str, Player],
        name_of: Callable[[NewAgent], str],
        learning: Mapping[str, Policy],
        opponent_player: Callable[[str, Policy], Player],
        given: Mapping[str, PolicyRouter],
        settings: SelfPlay,
        sides: Sides,
        seed: int,
    ) -> None:
        """`given` has the players of each of `self_play.opponents`."""
        self._given = given
        self._settings = settings
        self._sides = sides
        self._random = np.random.default_rng(seed)
        # There are two more slots than the pool has snapshots, for those that leave the pool during a game.
        self._slots = [copy.deepcopy(dict(learning)) for _ in range(settings.pool_size + 2)]
        all_players = dict(players)
        for number, slot in enumerate(self._slots):
            for name, policy in slot.items():
                key = f"{_prefix(number)}{name}"
                all_players[key] = opponent_player(key, policy)
        for opponent, router in given.items():
            all_players |= {f"{_prefix(opponent)}{name}": player for name, player in router.players.items()}
        super().__init__(all_players, name_of)
        self._loaded: list[int | None] = [None] * len(self._slots)
        self._games: dict[int, _Game | None] = {}
        self._turn = 0
        self._chances: dict[int, float] = {}
        self.results: list[Result] = []

    def offer(self, chances: Mapping[int, float], weights: Mapping[int, Weights]) -> None:
        """Loads the snapshots that are not loaded yet, as far as slots are free."""
        busy = {game.slot for game in self._games.values() if game}
        free = [at for at, steps in enumerate(self._loaded) if steps not in chances and at not in busy]
        missing = [steps for steps in chances if steps not in self._loaded]
        for steps, slot in zip(missing, free, strict=False):
            self._loaded[slot] = steps
            for name, policy in self._slots[slot].items():
                policy.load_snapshot(weights[steps][name])
        self._chances = {steps: chance for steps, chance in chances.items() if steps in self._loaded}

    def _next_side(self) -> str:
        self._turn += 1
        return self._sides.names[self._turn % len(self._sides.names)]

    def _new_game(self) -> _Game | None:
        if self._given and self._random.random() < self._settings.opponent_share:
            return _Game(self._next_side(), list(self._given)[self._random.integers(len(self._given))])
        if not self._chances or self._random.random() < self._settings.mirror:
            return None
        ends = np.cumsum(list(self._chances.values()))
        snapshot = list(self._chances)[int(np.searchsorted(ends, self._random.random() * ends[-1]))]
        return _Game(self._next_side(), self._loaded.index(snapshot))

    def assign(self, new: NewAgent) -> str:
        if new.env_index not in self._games:
            self._games[new.env_index] = self._new_game()
        name = super().assign(new)
        game = self._games[new.env_index]
        if game is None or self._sides.of(new.agent) == game.side:
            return name
        if isinstance(game.slot, str):
            name = self._given[game.slot].assign(new)
        return f"{_prefix(game.slot)}{name}"

    def ended(self, episode: Episode) -> None:
        game = self._games.pop(episode.world, None)
        if game is None:
            return
        if isinstance(game.slot, int):
            snapshot = self._loaded[game.slot]
            assert snapshot is not None
            self.results.append(Result(snapshot, self._sides.payoff(episode.returns, game.side)))
        for agent, name in episode.policies.items():
            if name.startswith(_prefix(game.slot)):
                episode.policies[agent] = OPPONENT

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {
            "slots": [{name: policy.snapshot() for name, policy in slot.items()} for slot in self._slots],
            "loaded": list(self._loaded),
            "games": list(self._games.items()),
            "chances": list(self._chances.items()),
            "turn": self._turn,
            "random": self._random.bit_generator.state,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._loaded = list(state["loaded"])
        self._turn = state["turn"]
        self._chances = dict(state["chances"])
        self._games = {env_index: _Game(*game) if game else None for env_index, game in state["games"]}
        self._random.bit_generator.state = state["random"]
        for slot, weights in zip(self._slots, state["slots"], strict=True):
            for name, policy in slot.items():
                policy.load_snapshot(weights[name])
