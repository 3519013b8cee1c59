"""The players that search with a policy: one that only plays, and AlphaZero's, which also records."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from reinforge.capture import Engine
from reinforge.collect.player import AgentBatch, Player
from reinforge.collect.rollout import IDENTITY, RolloutBuilder
from reinforge.data.table import Table
from reinforge.policy import NetworkPolicy
from reinforge.policy.networks.distributions import ILLEGAL
from reinforge.policy.networks.symmetries import Symmetries
from reinforge.search.gumbel import Found, softmax
from reinforge.search.judge import PolicyJudge
from reinforge.search.mirroring import refuse_false_symmetries
from reinforge.search.sandbox import positions_in
from reinforge.spaces.leaves import Array, Arrays
from reinforge.spaces.masks import MaskReader
from reinforge.spaces.search_columns import AT_RANDOM, IMPROVED, OVER, PAID, SEARCH_VALUE

_STREAM = IDENTITY.index("stream")
_GAME = IDENTITY.index("game")


class SeededPlayer(Player):
    """The base of players whose only state is the generator that seeds their searches."""

    def __init__(self, seed: int) -> None:
        self._random = np.random.default_rng(seed)

    def _next_seed(self) -> int:
        return int(self._random.integers(2**62))

    def state_dict(self) -> dict[str, Any]:
        return {"random": self._random.bit_generator.state}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._random.bit_generator.state = state["random"]


class SearchPlayer(SeededPlayer):
    """Acts by a search that a policy guides."""

    def __init__(self, policy: NetworkPolicy, simulations: int, explore: bool, seed: int, engine: Engine) -> None:
        super().__init__(seed)
        self._judge = PolicyJudge(policy, engine)
        self._simulations = simulations
        self._temperature = float(explore)

    @property
    def engine(self) -> str:
        return self._judge.engine

    def _search(self, columns: Arrays) -> Found:
        return self._judge.search(positions_in(columns), self._simulations, self._temperature, self._next_seed())

    def act(self, agents: AgentBatch, columns: Arrays) -> list[Array]:
        return [self._judge.sandbox.sight.in_space[self._search(columns).actions]]


class PractisingPlayer(SearchPlayer):
    """Plays all seats, and records each game as one trajectory, whoever moves."""

    def __init__(
        self,
        policy: NetworkPolicy,
        simulations: int,
        random_moves: float,
        symmetries: Symmetries | None,
        seed: int,
        engine: Engine,
    ) -> None:
        super().__init__(policy, simulations, True, seed, engine)
        self._random_moves = random_moves
        self._symmetries = symmetries
        self._masks = MaskReader(policy.spec.agent) if policy.spec.agent.mask else None
        self._version = 0
        self._builder = RolloutBuilder([*policy.input_names, PAID], self._judge.gamma)
        self._blanks: Arrays = {
            "action": np.zeros((1, 1), np.int64),
            IMPROVED: np.zeros((1, policy.action_size), np.float32),
            SEARCH_VALUE: np.zeros((1, policy.spec.seats), np.float32),
            AT_RANDOM: np.zeros(1, np.bool_),
        }

    def examine(self, columns: Arrays) -> None:
        positions = positions_in(columns)
        self._judge.sandbox.audit(positions[0])
        if self._symmetries:
            refuse_false_symmetries(self._judge.sandbox, positions, self._symmetries)

    def begin(self, steps: int, fraction: float, version: int) -> dict[str, float]:
        self._version = version
        return {}

    def _rows(self, agents: AgentBatch, columns: Arrays) -> Arrays:
        identity = agents.identity.copy()
        identity[:, _STREAM] = identity[:, _GAME]
        # A single agent's adapter gives only that agent's reward.
        return {"identity": identity, PAID: columns["reward"][:, None].astype(np.float32), **columns}

    def act(self, agents: AgentBatch, columns: Arrays) -> list[Array]:
        found = self._search(columns)
        at_random = self._random.random(len(found.actions)) < self._random_moves
        any_legal = np.where(found.scores > ILLEGAL / 2, self._random.random(found.scores.shape), -1).argmax(1)
        actions = np.where(at_random, any_legal, found.actions)
        searched = {
            "action": actions[:, None],
            IMPROVED: softmax(found.scores).astype(np.float32),
            SEARCH_VALUE: found.values.astype(np.float32),
            AT_RANDOM: at_random,
        }
        self._builder.acted.append(self._rows(agents, columns) | searched)
        return [self._judge.sandbox.sight.in_space[actions]]

    def finish(self, agents: AgentBatch, columns: Arrays) -> None:
        """Keeps one final row of each game that is over."""
        rows = self._rows(agents, columns)
        if self._masks:
            rows["mask"] = self._masks.filled(rows["mask"])
        over = np.flatnonzero(rows.get(OVER, np.ones(len(agents.slot))))
        kept = over[np.unique(agents.identity[over, _GAME], return_index=True)[1]]
        if len(kept):
            self._builder.finished.append({name: column[kept] for name, column in rows.items()})

    def flush(self, ready: list[tuple[AgentBatch, Arrays]], unfinished: Array) -> Table | None:
        # Every game that goes on has a row that is ready, so no other waits for its successor.
        waiting = [self._rows(*own) for own in ready]
        return self._builder.flush(waiting, unfinished[:0], self._version, self._blanks)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"builder": self._builder.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._builder.load_state_dict(state["builder"])
