"""Casts each self-play game: which side learns, and which snapshot plays the others."""

import copy
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from reinforge.envs import Episode
from reinforge.envs.adapter import Life
from reinforge.multiagent.policy_map import Sides
from reinforge.multiagent.pool import Result, SelfPlay, Weights
from reinforge.policy import Policy
from reinforge.runner import Casting, Lane, Player

OPPONENT = "opponent"


class _Game(NamedTuple):
    side: str
    bench: int


class Matchmaker(Casting):
    """Opponents sit on benches: lanes into which a snapshot is loaded in place, while no game is using them."""

    def __init__(
        self,
        lanes: Mapping[str, Player],
        name_of: Callable[[Life], str],
        learning: Mapping[str, Policy],
        opponent_lane: Callable[[str, Policy], Lane],
        settings: SelfPlay,
        sides: Sides,
        seed: int,
    ) -> None:
        self._settings, self._sides, self._random = settings, sides, np.random.default_rng(seed)
        # Two more than the pool, for snapshots that leave it during a game.
        self._benches = [copy.deepcopy(dict(learning)) for _ in range(settings.pool_size + 2)]
        seated = {f"{OPPONENT}/{at}/{name}": it for at, bench in enumerate(self._benches) for name, it in bench.items()}
        super().__init__({**lanes, **{name: opponent_lane(name, policy) for name, policy in seated.items()}}, name_of)
        self._seated: list[int | None] = [None] * len(self._benches)
        self._games: dict[int, _Game | None] = {}
        self._turn = 0
        self._chances: dict[int, float] = {}
        self.results: list[Result] = []

    def offer(self, chances: Mapping[int, float], weights: Mapping[int, Weights]) -> None:
        """Seats the snapshots that are not seated yet, as far as benches are free."""
        busy = {game.bench for game in self._games.values() if game}
        free = [at for at, steps in enumerate(self._seated) if steps not in chances and at not in busy]
        for steps, bench in zip([it for it in chances if it not in self._seated], free, strict=False):
            self._seated[bench] = steps
            for name, policy in self._benches[bench].items():
                policy.load_snapshot(weights[steps][name])
        self._chances = {steps: chance for steps, chance in chances.items() if steps in self._seated}

    def _new_game(self) -> _Game | None:
        if not self._chances or self._random.random() < self._settings.mirror:
            return None
        ends = np.cumsum(list(self._chances.values()))
        snapshot = list(self._chances)[int(np.searchsorted(ends, self._random.random() * ends[-1]))]
        self._turn += 1
        return _Game(self._sides.names[self._turn % len(self._sides.names)], self._seated.index(snapshot))

    def assign(self, life: Life) -> str:
        if life.world not in self._games:
            self._games[life.world] = self._new_game()
        name, game = super().assign(life), self._games[life.world]
        if game is None or self._sides.of(life.agent) == game.side or name not in self._benches[0]:
            return name
        return f"{OPPONENT}/{game.bench}/{name}"

    def ended(self, episode: Episode) -> None:
        if (game := self._games.pop(episode.world, None)) is not None:
            snapshot = self._seated[game.bench]
            assert snapshot is not None
            self.results.append(Result(snapshot, self._sides.outcome(episode.returns, game.side)))
            prefix = f"{OPPONENT}/{game.bench}/"
            episode.policies = {key: OPPONENT if it.startswith(prefix) else it for key, it in episode.policies.items()}

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {
            "benches": [{name: policy.snapshot() for name, policy in bench.items()} for bench in self._benches],
            "seated": list(self._seated),
            "games": list(self._games.items()),
            "chances": list(self._chances.items()),
            "turn": self._turn,
            "random": self._random.bit_generator.state,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._seated, self._turn = list(state["seated"]), state["turn"]
        self._chances = dict(state["chances"])
        self._games = {world: game and _Game(*game) for world, game in state["games"]}
        self._random.bit_generator.state = state["random"]
        for bench, weights in zip(self._benches, state["benches"], strict=True):
            for name, policy in bench.items():
                policy.load_snapshot(weights[name])
