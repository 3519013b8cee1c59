"""Messages, each with a `role` and a `content`, in the form that chat templates and TRL use."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Self

import numpy as np

from reinforge.core.settings import listed

Message = dict[str, Any]
Prompt = str | list[Message]

ROLES = "system", "developer", "user", "assistant", "tool"


def user(content: str) -> Message:
    return {"role": "user", "content": content}


def assistant(content: str) -> Message:
    return {"role": "assistant", "content": content}


def tool_call(name: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {"type": "function", "function": {"name": name, "arguments": dict(arguments)}}


def _checked_call(call: Any) -> dict[str, Any]:
    """OpenAI's form has the arguments as JSON text, but a template wants a dict."""
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise ValueError(f"has a tool call without a name: {call!r:.80}")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        with suppress(ValueError):
            arguments = json.loads(arguments)
    if not isinstance(arguments, Mapping):
        raise ValueError(f"has a tool call whose arguments are no JSON object: {arguments!r:.80}")
    return tool_call(function["name"], arguments)


def _checked_message(given: Any) -> Message:
    if not isinstance(given, Mapping) or "role" not in given:
        raise ValueError(f"has {given!r:.80} in place of a message with `role` and `content`")
    if given["role"] not in ROLES:
        raise ValueError(f"has the unknown role {given['role']!r:.40}. The roles are {', '.join(ROLES)}")
    message = {name: value for name, value in given.items() if value is not None}
    calls = list(map(_checked_call, listed(message.pop("tool_calls", ()))))
    if calls:
        message = {"content": ""} | message | {"tool_calls": calls}
    content = message.get("content")
    if isinstance(content, list) and all(isinstance(part, Mapping) and part.get("type") == "text" for part in content):
        content = "".join(str(part.get("text")) for part in content)
    if not isinstance(content, str):
        raise ValueError(f"has a message whose content is not text: {content!r:.80}")
    return message | {"content": content.encode(errors="replace").decode()}


def checked_prompt(given: Any) -> Prompt:
    """Returns text or messages in their plain form. A ValueError says what is wrong, as the rest of a sentence."""
    if isinstance(given, Conversation):
        given = given.messages
    if isinstance(given, np.ndarray):
        given = given.tolist()
    if isinstance(given, str):
        return given.encode(errors="replace").decode()
    if not isinstance(given, list | tuple) or not given:
        raise ValueError(f"should be text or a list of messages, but is {given!r:.80}")
    return list(map(_checked_message, given))


def as_messages(prompt: Prompt) -> list[Message]:
    return [user(prompt)] if isinstance(prompt, str) else prompt


def as_given(messages: list[Message]) -> list[Message]:
    """Marks the assistant's messages among these, such as examples in a prompt, as not the model's own."""
    return [message | {"weight": 0} if message["role"] == "assistant" else message for message in messages]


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


class Reply(str):
    """What a model has written in one turn, as the action of a Text space."""

    messages: list[Message]
    """It ends with this turn. For an env, it starts with the calls of tools and their results that led up to it."""
    tokens: list[int] | None
    """The tokens that the model wrote in those. Another player has none."""
    is_malformed: bool
    """Whether it starts a call of a tool that cannot be read."""
    is_cut: bool
    """Whether a limit or a stop string has ended it, and not the model's own token for that."""

    @classmethod
    def of(
        cls,
        text: str,
        messages: list[Message] | None = None,
        tokens: list[int] | None = None,
        is_malformed: bool = False,
        is_cut: bool = False,
    ) -> Self:
        reply = cls(text)
        reply.messages = messages or [assistant(str(text))]
        reply.tokens = tokens
        reply.is_malformed = is_malformed
        reply.is_cut = is_cut
        return reply

    @property
    def tool_calls(self) -> list[dict[str, Any]]:
        """The `name` and the `arguments` of each tool that it calls."""
        return [call["function"] for call in self.messages[-1].get("tool_calls", ())]
