"""The actor of a language model. It takes text and returns text, and remembers the conversation."""

import math
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from reinforge.capture import Noise
from reinforge.core.errors import InputError
from reinforge.language.messages import Conversation, Prompt, is_conversation
from reinforge.language.writer import Writer
from reinforge.policy.actor import check_batch_size, chosen_rows
from reinforge.policy.base import BasePolicy
from reinforge.policy.batching import Acted, BatchingActor, Waiting
from reinforge.policy.decision import Decision
from reinforge.spaces.leaves import Arrays

_PADDING = -1


def _as_prompt(observation: Any) -> Prompt:
    if isinstance(observation, Conversation):
        observation = observation.messages
    if isinstance(observation, str):
        return observation.encode(errors="replace").decode()
    if not is_conversation(observation):
        raise InputError(f"observation should be a str or a list of messages, but is {observation!r:.80}.")
    return [{**message, "content": _as_prompt(message["content"])} for message in observation]


class LanguageActor(BatchingActor):
    def __init__(
        self, policy: BasePolicy, writer: Writer, explore: bool, seed: int | None, batch: int | None = None
    ) -> None:
        check_batch_size(batch)
        self._policy, self._model, self._explore, self._batch = policy, writer, explore, batch
        self._noise = Noise(secrets.randbits(62) if seed is None else seed).to(policy.device)
        self._conversations = [np.zeros(0, np.int64)] * (batch or 1)

    def reset(self, which: Sequence[int] | Sequence[bool] | int | None = None) -> None:
        for row in np.flatnonzero(chosen_rows(which, len(self._conversations))):
            self._conversations[row] = np.zeros(0, np.int64)

    def read(self, state: Arrays, observation: Any, reward: Any, info: Any) -> Waiting:
        writer, tokens = self._model, state["tokens"].tolist()
        tokens += writer.chat.prompt(tokens, _as_prompt(observation))
        if not writer.has_room(tokens):
            raise InputError(
                f"the conversation has {len(tokens):,} tokens, which leaves no room for an answer within "
                f"max_context, {writer.max_context:,}. Start a new episode, or shorten the text."
            )
        return Waiting(self._policy, {"tokens": np.array(tokens)}, state)

    def answer(self, steps: Sequence[Waiting]) -> list[Acted]:
        return [Acted(text, state, {}, math.exp(log_prob)) for text, state, log_prob in self._write(steps)]

    def _write(self, steps: Sequence[Waiting]) -> list[tuple[str, Arrays, float]]:
        writer, contexts = self._model, [it.columns["tokens"].tolist() for it in steps]
        completions = writer.complete(contexts, self._noise if self._explore else None) if steps else []
        return [
            (writer.chat.text(tokens), {"tokens": np.concatenate([context, tokens])}, float(log_probs.sum()))
            for context, (tokens, log_probs) in zip(contexts, completions, strict=True)
        ]

    def act(self, observation: Any, reward: Any = None, info: Mapping[str, Any] | None = None) -> Any:
        return self.decide(observation).action

    def decide(self, observation: Any, reward: Any = None, info: Mapping[str, Any] | None = None) -> Decision:
        if self._batch and not (isinstance(observation, list | tuple) and len(observation) == self._batch):
            raise InputError(f"observation should be a list of {self._batch} texts, but is {observation!r:.80}.")
        pairs = zip(self._conversations, observation if self._batch else [observation], strict=True)
        steps = [self.read({"tokens": tokens}, text, reward, info) for tokens, text in pairs]
        texts, states, log_probs = zip(*self._write(steps), strict=True)
        self._conversations = [it["tokens"] for it in states]
        action, log_prob = (list(texts), np.array(log_probs)) if self._batch else (texts[0], log_probs[0])
        return Decision(action, log_prob, None, None, None)

    @property
    def state(self) -> Arrays:
        """The conversation's `tokens`. Those of a batch are padded with -1."""
        length = max(map(len, self._conversations))
        tokens = np.array([np.pad(it, (0, length - len(it)), constant_values=_PADDING) for it in self._conversations])
        return {"tokens": tokens if self._batch else tokens[0]}

    @state.setter
    def state(self, state: Mapping[str, Any]) -> None:
        tokens = np.atleast_2d(np.asarray(state.get("tokens", [[[]]]), np.int64))
        if tokens.shape[:-1] != (len(self._conversations),) or (tokens >= self._model.model.vocabulary).any():
            raise InputError(f"the state should have the `tokens` of {len(self._conversations)} conversations.")
        self._conversations = [it[it > _PADDING] for it in tokens]
