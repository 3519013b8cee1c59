"""Joins a model with its chat format, so that it can answer in conversations."""

from collections.abc import Sequence
from dataclasses import dataclass

from reinforge.capture import Noise
from reinforge.language.chat import ChatFormat
from reinforge.language.model import CausalModel, Completion


@dataclass(frozen=True)
class Writer:
    """A model with its chat format and its limits on tokens."""

    model: CausalModel
    chat: ChatFormat
    max_new_tokens: int
    max_context: int

    def has_room(self, context: Sequence[int]) -> bool:
        """Returns whether the longest answer still fits behind these tokens."""
        return len(context) + self.max_new_tokens <= self.max_context

    def complete(self, contexts: Sequence[Sequence[int]], noise: Noise | None) -> list[Completion]:
        return self.model.generate(contexts, self.max_new_tokens, self.chat.end_tokens, noise)
