"""Carries messages and replies in a table's columns of text, as JSON behind a byte that no text has."""

import json
from typing import Any

import numpy as np

from reinforge.language.messages import Message, Prompt, Reply
from reinforge.spaces.collections import text_from
from reinforge.spaces.leaves import Array

OBSERVED = "observation/bytes"
UNSCORED = "unscored"
"""A flag in a step's info, and its column: no reward applies, so nothing is learned from the episode."""
NO_ROOM = np.array([255], np.uint8)
"""The action by which a model whose context is full truncates the episode."""
_JSON = b"\xfe"


def _cell(value: Any) -> Array:
    return np.frombuffer(_JSON + json.dumps(value, default=str).encode(), np.uint8)


def _value(cell: Array) -> Any:
    content = cell.tobytes()
    return json.loads(content[1:]) if content.startswith(_JSON) else text_from(cell)


def messages_cell(messages: list[Message]) -> Array:
    return _cell(messages)


def observed(cell: Array) -> Prompt:
    """Returns the text or the messages that a row's observation holds."""
    prompt: Prompt = _value(cell)
    return prompt


def reply_cell(reply: Reply) -> Array:
    return _cell({"text": reply, **vars(reply)})


def replied(cell: Array) -> Reply:
    """Returns the action of a model, or the plain text of another player."""
    value = _value(cell)
    return Reply.of(value) if isinstance(value, str) else Reply.of(**value)
