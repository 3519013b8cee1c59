"""Carries messages and replies in a table's columns of text, as JSON behind a byte that no text has."""

import json
from typing import Any

import numpy as np

from reinforge.language.messages import Reply
from reinforge.spaces.collections import text_from
from reinforge.spaces.leaves import Array

OBSERVED = "observation/bytes"
UNSCORED = "unscored"
"""A flag in a step's info, and its column: no reward applies, so nothing is learned from the episode."""
NO_ROOM = np.array([255], np.uint8)
"""The action by which a model whose context is full truncates the episode."""
_JSON = b"\xfe"


def json_cell(value: Any) -> Array:
    return np.frombuffer(_JSON + json.dumps(value, default=str).encode(), np.uint8)


def content_of(cell: Array) -> Any:
    """Returns the text or the value of JSON that a cell holds, such as an observation's messages."""
    content = cell.tobytes()
    return json.loads(content[1:]) if content.startswith(_JSON) else text_from(cell)


def reply_cell(reply: Reply) -> Array:
    return json_cell({"text": reply, **vars(reply)})


def replied(cell: Array) -> Reply:
    """Returns the action of a model, or the plain text of another player."""
    value = content_of(cell)
    return Reply.of(value) if isinstance(value, str) else Reply.of(**value)
