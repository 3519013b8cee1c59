"""Turns messages into tokens through a tokenizer's chat template, so that no message can forge a turn."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from reinforge.core.errors import SettingsError
from reinforge.language.messages import Message

# These stand for the messages while a template is rendered, so that its own text can be told apart from theirs.
QUESTION = "REINFORGE_QUESTION"
ANSWER = "REINFORGE_ANSWER"
_PLACEHOLDER = re.compile(r"REINFORGE_MESSAGE_(\d+)_")
_BRACKETED = r"<<?[^<>\s]+>>?|\[/?[A-Z_]+\]"
# Prompts name these tags to ask for a format, and they start no turn.
_REASONING_TAGS = {"<think>", "</think>", "[THINK]", "[/THINK]"}


def user(content: str) -> Message:
    return {"role": "user", "content": content}


def assistant(content: str) -> Message:
    return {"role": "assistant", "content": content}


def any_of(texts: Iterable[str]) -> str:
    """Returns a pattern that matches the longest of the texts, and nothing if there are none."""
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"


class ChatTemplate:
    """A tokenizer with its template, if it has one. `setting` names the model in errors."""

    def __init__(self, tokenizer: Any, setting: str) -> None:
        self._tokenizer = tokenizer
        self._setting = setting
        added = tokenizer.added_tokens_decoder.values()
        self.special = {str(token) for token in added if token.special}
        self.markers: set[str] = set()
        """What the template writes to start and end turns, whether or not the tokenizer has a token for it."""
        if tokenizer.chat_template:
            frame = self.render([user(QUESTION), assistant(ANSWER), user(QUESTION)], asks=True)
            # Some tokenizers also add words and runs of spaces as tokens.
            symbols = self.special | {str(token) for token in added if re.search(r"[^\w\s]", str(token))}
            symbols = {symbol for symbol in symbols if len(symbol) > 1 and symbol in frame}
            self.markers = set(re.findall(f"{any_of(symbols)}|{_BRACKETED}", frame)) - _REASONING_TAGS
        self._reserved = re.compile(any_of(self.special | self.markers))
        self._plain_markers = re.compile(f"({any_of(self.markers - self.special)})")

    def render(self, messages: Sequence[Message], asks: bool) -> str:
        """Returns the template's text. With `asks`, it ends where the model's answer starts."""
        try:
            return str(self._tokenizer.apply_chat_template(list(messages), tokenize=False, add_generation_prompt=asks))
        except Exception as error:  # A template may raise anything.
            raise SettingsError(f"{self._setting}: its chat template failed: {error}") from None

    def encode(self, text: str, **options: bool) -> list[int]:
        return list(self._tokenizer.encode(text, **{"add_special_tokens": False, "verbose": False} | options))

    def continuing(self, text: str) -> list[int]:
        """Encodes text that follows other text. Some tokenizers would put a space at its start."""
        lead = self.encode("\n")
        tokens = self.encode(f"\n{text}", split_special_tokens=True)
        is_apart = len(tokens) > len(lead) and tokens[: len(lead)] == lead
        if is_apart:
            return tokens[len(lead) :]
        return self.encode(text, split_special_tokens=True)

    def _as_text(self, content: str) -> list[int]:
        """A marker that is no special token is spelled letter by letter, which the template itself never does."""
        first, *others = self._plain_markers.split(content)
        tokens = self.encode(first, split_special_tokens=True)
        for marker, following in zip(others[::2], others[1::2], strict=True):
            for piece in filter(None, [*marker, following]):
                tokens += self.continuing(piece)
        return tokens

    def tokens(self, messages: Sequence[Message], asks: bool, continues: bool = False) -> list[int]:
        """Returns the tokens of the messages. With `continues`, they start at the end of an earlier answer."""
        shown = []
        if continues:
            shown = [user("Hello"), assistant(ANSWER)]
        for number, message in enumerate(messages):
            if self._reserved.search(message["content"]) or _PLACEHOLDER.search(message["content"]):
                shown.append(message | {"content": f"REINFORGE_MESSAGE_{number}_"})
            else:
                shown.append(message)
        text = self.render(shown, asks)
        if continues:
            text = text.partition(ANSWER)[2]
        first, *others = _PLACEHOLDER.split(text)
        tokens = self.encode(first)
        for place, following in zip(others[::2], others[1::2], strict=True):
            tokens += self._as_text(messages[int(place)]["content"]) + self.encode(following)
        return tokens
