"""Plays text envs with a language model, and records the tokens of each turn."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from reinforge.capture import Noise
from reinforge.collect.player import AgentBatch, Player
from reinforge.collect.rollout import RolloutBuilder
from reinforge.core.errors import EnvError
from reinforge.data.table import Table
from reinforge.language.cells import NO_ROOM, OBSERVED, UNSCORED, content_of, reply_cell
from reinforge.language.policy import LanguagePolicy
from reinforge.language.reading import Past
from reinforge.players.seat import PlayerKind, Seat
from reinforge.spaces.leaves import Array, Arrays
from reinforge.spaces.ragged import ragged

_MOST_EMPTY_ROUNDS = 20
_UNACTED = {
    "completion": ragged([np.zeros(0, np.int64)]),
    "token_log_probs": ragged([np.zeros(0, np.float32)]),
    "nucleus": ragged([np.zeros(0, np.int64)]),
}


class LanguagePlayer(Player):
    """Keeps each agent's conversation as tokens. With `gamma`, it also records rollouts.

    A row's `prompt` has the tokens that its observation added, and its `completion` those that the model then wrote.
    """

    def __init__(self, policy: LanguagePolicy, explore: bool, seed: int, gamma: float | None = None) -> None:
        self._writer = policy.writer
        self._explore = explore
        self._noise = Noise(seed).to(policy.device)
        self._builder: RolloutBuilder | None = None
        if gamma is not None:
            self._builder = RolloutBuilder([OBSERVED, UNSCORED, "group", "prompt"], gamma)
        self._conversations: dict[int, list[int]] = {}
        self._pasts: dict[int, Past] = {}
        """The keys and values of each conversation. They hold until its end, as the weights change between rounds."""
        self._version = 0
        self._empty_rounds = 0

    @property
    def engine(self) -> str:
        return "eager"

    def begin(self, steps: int, fraction: float, version: int) -> dict[str, float]:
        self._version = version
        return {}

    def join(self, slots: list[int]) -> None:
        self._conversations |= {slot: [] for slot in slots}
        self._forget(slots)

    def _forget(self, slots: list[int]) -> None:
        for slot in slots:
            self._pasts.pop(slot, None)

    def _prompt(self, slot: int, observation: Array) -> list[int]:
        return self._writer.chat.prompt(self._conversations[slot], content_of(observation))

    def _room(self, slot: int) -> int:
        return self._writer.max_context - len(self._conversations[slot])

    def act(self, agents: AgentBatch, columns: Arrays) -> list[Array]:
        writer = self._writer
        slots = agents.slot.tolist()
        prompts = list(map(self._prompt, slots, columns[OBSERVED]))
        contexts = [self._conversations[slot] + prompt for slot, prompt in zip(slots, prompts, strict=True)]
        actions = ragged([NO_ROOM] * len(slots))
        rows = [row for row, context in enumerate(contexts) if writer.has_room(context)]
        if not rows:
            self._note_no_room(slots)
            return [actions]
        self._empty_rounds = 0
        pasts = [self._pasts.pop(slots[row]) for row in rows if slots[row] in self._pasts]
        noise = self._noise if self._explore else None
        completions = writer.complete([contexts[row] for row in rows], noise, pasts if len(pasts) == len(rows) else [])
        for row, completion in zip(rows, completions, strict=True):
            self._conversations[slots[row]] = contexts[row] + completion.tokens.tolist()
            if completion.past:
                self._pasts[slots[row]] = completion.past
            actions[row] = reply_cell(writer.reply(completion))
        if self._builder is not None:
            recorded = {name: column[rows] for name, column in _with_prompts(agents, columns, prompts).items()}
            recorded["completion"] = ragged(completion.tokens for completion in completions)
            recorded["token_log_probs"] = ragged(completion.log_probs for completion in completions)
            recorded["nucleus"] = ragged(completion.nucleus for completion in completions)
            self._builder.acted.append(recorded)
        return [actions]

    def _note_no_room(self, slots: list[int]) -> None:
        """Raises if training has had many rounds in a row in which the model could not answer at all."""
        if self._builder is None or any(self._conversations[slot] for slot in slots):
            return
        self._empty_rounds += 1
        if self._empty_rounds == _MOST_EMPTY_ROUNDS:
            raise EnvError(
                f"in {_MOST_EMPTY_ROUNDS} episodes of each env, the first observation left no room for an answer. "
                "Shorten the prompts, raise network.language_model.max_context, or lower its max_new_tokens."
            )

    def finish(self, agents: AgentBatch, columns: Arrays) -> None:
        self._forget(agents.slot.tolist())
        if self._builder is not None:
            # A critic reads the final observation after a truncation, as far as the context has room for it.
            each = zip(agents.slot.tolist(), columns[OBSERVED], columns["terminated"], strict=True)
            prompts = [[] if ended else self._prompt(slot, cell)[: self._room(slot)] for slot, cell, ended in each]
            self._builder.finished.append(_with_prompts(agents, columns, prompts))

    def flush(self, ready: list[tuple[AgentBatch, Arrays]], unfinished: Array) -> Table | None:
        # A rollout ends with a round, so no row waits for an action.
        if self._builder:
            return self._builder.flush([], unfinished, self._version, _UNACTED)
        return None

    def state_dict(self) -> dict[str, Any]:
        return {"noise": self._noise.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._noise.load_state_dict(state["noise"])


def _with_prompts(agents: AgentBatch, columns: Arrays, prompts: list[list[int]]) -> Arrays:
    return columns | {"identity": agents.identity, "prompt": ragged(np.array(prompt, np.int64) for prompt in prompts)}


def _build(policy: LanguagePolicy, seat: Seat) -> LanguagePlayer:
    if seat.learning is None:
        return LanguagePlayer(policy, seat.explore, seat.seed)
    return LanguagePlayer(policy, True, seat.seed, seat.learning.algorithm.gamma)


LANGUAGE_POLICY = PlayerKind(lambda given: isinstance(given, LanguagePolicy), _build)
