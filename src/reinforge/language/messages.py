"""Prompts that are lists of messages, each with a `role` and a `content`."""

from collections.abc import Mapping
from typing import Any, Self

Message = dict[str, Any]
Prompt = str | list[Message]


def is_conversation(value: Any) -> bool:
    """Returns whether the value is a list of one or more messages."""
    return isinstance(value, list | tuple) and len(value) > 0 and all(map(_is_message, value))


def _is_message(value: Any) -> bool:
    return isinstance(value, Mapping) and isinstance(value.get("role"), str) and isinstance(value.get("content"), str)


def plain_text(prompt: Prompt) -> str:
    """Returns the text, or the contents of the messages on lines of their own."""
    if isinstance(prompt, str):
        return prompt
    return "\n".join(message["content"] for message in prompt)


class Conversation(str):
    """Messages as the observation of a Text space. A language model gets the `messages`, and all else their text."""

    messages: list[Message]

    @classmethod
    def of(cls, messages: list[Message]) -> Self:
        conversation = cls(plain_text(messages))
        conversation.messages = messages
        return conversation
