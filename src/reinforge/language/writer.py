"""Joins a model with its chat format, so that it can answer in conversations."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from reinforge.capture import Noise
from reinforge.core.errors import InputError
from reinforge.language.chat import ChatFormat
from reinforge.language.generation import Completion, generate
from reinforge.language.messages import Reply, checked_prompt
from reinforge.language.model import CausalModel
from reinforge.language.reading import Past, Tokens
from reinforge.policy.networks.language_model import LanguageModel


@dataclass(frozen=True)
class Writer:
    """A model with its chat format and its limits on tokens."""

    model: CausalModel
    chat: ChatFormat
    sampling: LanguageModel
    max_context: int

    def with_sampling(self, **changes: Any) -> Self:
        return replace(self, sampling=self.sampling.model_copy(update=changes))

    def has_room(self, context: Tokens) -> bool:
        """Returns whether the longest answer still fits behind these tokens."""
        return len(context) + self.sampling.max_new_tokens <= self.max_context

    def context(self, conversation: list[int], observation: Any) -> list[int]:
        """Returns a conversation's tokens up to the model's next answer. It raises if what a user gave is wrong."""
        try:
            prompt = checked_prompt(observation)
        except ValueError as error:
            raise InputError(f"the observation {error}.") from None
        tokens = conversation + self.chat.prompt(conversation, prompt)
        if not self.has_room(tokens):
            raise InputError(
                f"the conversation has {len(tokens):,} tokens, which leaves no room for an answer within "
                f"max_context, {self.max_context:,}. Start a new episode, or shorten the text."
            )
        return tokens

    def has_ended(self, written: Tokens) -> bool:
        """Returns whether the last of these tokens ends the turn, or completes a stop string."""
        if written[-1] in self.chat.end_tokens:
            return True
        stop = self.sampling.stop
        if not stop:
            return False
        # A token has at least one byte.
        ending = self.chat.decode(written[-max(len(text.encode()) for text in stop) :])
        return any(text in ending for text in stop)

    def complete(
        self, contexts: Sequence[Tokens], noise: Noise | None, pasts: Sequence[Past] | None = None
    ) -> list[Completion]:
        return generate(self.model, contexts, self.sampling, self.has_ended, noise, pasts)

    def reply(self, completion: Completion) -> Reply:
        """Returns the action. It ends with a stop string, even if the last token holds more."""
        tokens = completion.tokens.tolist()
        text = self.chat.text(tokens)
        ends = [text.index(stop) + len(stop) for stop in self.sampling.stop if stop in text]
        reply = self.chat.reply(text[: min(ends, default=None)], tokens)
        reply.is_cut = tokens[-1] not in self.chat.end_tokens
        return reply
