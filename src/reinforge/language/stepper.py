"""The stepper of a language model. It takes text and returns text, and its state is the conversation."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from reinforge.capture import Noise
from reinforge.core.errors import InputError
from reinforge.language.generation import Completion
from reinforge.language.writer import Writer
from reinforge.policy.decision import Decision
from reinforge.policy.stepper import Observed, Stepped, Stepper
from reinforge.spaces.leaves import Array, Arrays
from reinforge.spaces.ragged import ragged

_PADDING = -1


def _conversations(state: Arrays) -> list[list[int]]:
    return [row[row > _PADDING].tolist() for row in np.atleast_2d(state["tokens"])]


class LanguageStepper(Stepper):
    """Its state has each conversation's `tokens`, padded with -1 in a batch."""

    def __init__(self, writer: Writer, explore: bool, noise: Noise, batch: int | None) -> None:
        self._writer = writer
        self._explore = explore
        self._noise = noise
        self.batch = batch
        self._rows = batch or 1

    def _state_of(self, conversations: Sequence[Sequence[int]]) -> Arrays:
        tokens = np.full((self._rows, max(map(len, conversations))), _PADDING, np.int64)
        for row, conversation in zip(tokens, conversations, strict=True):
            row[: len(conversation)] = conversation
        return {"tokens": tokens if self.batch else tokens[0]}

    def initial_state(self) -> Arrays:
        return self._state_of([[]] * self._rows)

    def restarted(self, state: Arrays, chosen: Array) -> Arrays:
        pairs = zip(chosen, _conversations(state), strict=True)
        return self._state_of([[] if restarts else tokens for restarts, tokens in pairs])

    def checked_state(self, given: Mapping[str, Any]) -> Arrays:
        if "tokens" in given:
            tokens = np.atleast_2d(np.asarray(given["tokens"], np.int64))
            if tokens.shape[:-1] == (self._rows,) and (tokens < self._writer.model.vocabulary).all():
                return self._state_of(_conversations({"tokens": tokens}))
        raise InputError(f"the state should have the `tokens` of {self._rows} conversations.")

    def read(self, state: Arrays, observation: Any, reward: Any, info: Any) -> Observed:
        if self.batch and not (isinstance(observation, list | tuple) and len(observation) == self.batch):
            raise InputError(f"observation should be a list of {self.batch} texts, but is {observation!r:.80}.")
        texts = observation if self.batch else [observation]
        contexts = map(self._writer.context, _conversations(state), texts)
        return Observed({"context": ragged(map(np.array, contexts))}, state)

    def at_temperature(self, temperature: float) -> Stepper:
        writer = self._writer.with_sampling(temperature=temperature * self._writer.sampling.temperature)
        return LanguageStepper(writer, True, self._noise, self.batch)

    def step(self, observed: Sequence[Observed], explain: bool = False) -> list[Stepped]:
        if not observed:
            return []
        contexts = [tokens.tolist() for own in observed for tokens in own.columns["context"]]
        completions = self._writer.complete(contexts, self._noise if self._explore else None)
        parts = [slice(first, first + self._rows) for first in range(0, len(contexts), self._rows)]
        return [self._answer(contexts[part], completions[part]) for part in parts]

    def _answer(self, contexts: list[list[int]], completions: list[Completion]) -> Stepped:
        texts = []
        log_probs = []
        conversations = []
        for context, completion in zip(contexts, completions, strict=True):
            texts.append(self._writer.reply(completion))
            log_probs.append(float(completion.log_probs.sum()))
            conversations.append(context + completion.tokens.tolist())
        if self.batch:
            decision = Decision(texts, np.array(log_probs), None, None, None)
        else:
            decision = Decision(texts[0], log_probs[0], None, None, None)
        return Stepped(decision.action, self._state_of(conversations), {}, decision)
