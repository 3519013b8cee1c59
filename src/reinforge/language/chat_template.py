"""Turns messages into tokens through a tokenizer's chat template, so that no message can forge a turn."""

import copy
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

from reinforge.core.errors import SettingsError
from reinforge.language.messages import Message, assistant, user

# These stand for the messages while a template is rendered, so that its own text can be told apart from theirs.
QUESTION = "REINFORGE_QUESTION"
ANSWER = "REINFORGE_ANSWER"
_PLACEHOLDER = re.compile(r"REINFORGE_MESSAGE_(\d+)_")
_BRACKETED = r"<<?[^<>\s]+>>?|\[/?[A-Z_]+\]"
# Prompts name these tags to ask for a format, and they start no turn.
_REASONING_TAGS = {"<think>", "</think>", "[THINK]", "[/THINK]"}


def any_of(texts: Iterable[str]) -> str:
    """Returns a pattern that matches the longest of the texts, and nothing if there are none."""
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"


def _placeholder(text: str, hidden: list[str]) -> str:
    hidden.append(text)
    return f"REINFORGE_MESSAGE_{len(hidden) - 1}_"


class ChatTemplate:
    """A tokenizer with its template, if it has one. `setting` names the model in errors."""

    def __init__(self, tokenizer: Any, setting: str, arguments: Mapping[str, Any] | None = None) -> None:
        self._tokenizer = tokenizer
        self._arguments = dict(arguments or {})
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
        self._reserve(self.markers)

    def _reserve(self, markers: set[str]) -> None:
        self._reserved = re.compile(f"{any_of(self.special | markers)}|{_PLACEHOLDER.pattern}")
        self._plain_markers = re.compile(f"({any_of(markers - self.special)})")

    def with_tools(self, source: str, tools: Sequence[Mapping[str, Any]], around_results: str = "") -> Self:
        """Returns a template with another text that offers these tools. No message can forge a tag `around_results`."""
        other = copy.copy(self)
        other._arguments = self._arguments | {"chat_template": source, "tools": list(tools) or None}
        other._reserve(self.markers | set(re.findall(_BRACKETED, around_results)) - _REASONING_TAGS)
        return other

    def render(self, messages: Sequence[Message], asks: bool, **changes: Any) -> str:
        """Returns the template's text. With `asks`, it ends where the model's answer starts."""
        options = self._arguments | changes | {"tokenize": False, "add_generation_prompt": asks}
        try:
            return str(self._tokenizer.apply_chat_template(list(messages), **options))
        except Exception as error:  # A template may raise anything.
            raise SettingsError(f"{self._setting}: its chat template failed: {error}") from None

    def after_question(self, *messages: Message, asks: bool = False) -> str:
        """Returns the text that follows a user's first message."""
        return self.render([user(QUESTION), *messages], asks).partition(QUESTION)[2]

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

    def as_text(self, content: str) -> list[int]:
        """A marker that is no special token is spelled letter by letter, which the template itself never does."""
        first, *others = self._plain_markers.split(content)
        tokens = self.encode(first, split_special_tokens=True)
        for marker, following in zip(others[::2], others[1::2], strict=True):
            for piece in filter(None, [*marker, following]):
                tokens += self.continuing(piece)
        return tokens

    def _hiding(self, value: Any, hidden: list[str]) -> Any:
        """Puts placeholders for the markers in all the texts of a nested value, and adds those to `hidden`."""
        if isinstance(value, Mapping):
            return {self._hiding(key, hidden): self._hiding(own, hidden) for key, own in value.items()}
        if isinstance(value, list | tuple):
            return [self._hiding(own, hidden) for own in value]
        if isinstance(value, str):
            return self._reserved.sub(lambda found: _placeholder(found[0], hidden), value)
        return value

    def tokens(
        self, messages: Sequence[Message], asks: bool, earlier: Sequence[Message] = (), start: str = ""
    ) -> list[int]:
        """Returns the tokens of the messages.

        If they follow `earlier` ones, the tokens begin at the first match of the pattern `start` after their `ANSWER`.
        """
        shown = list(earlier)
        hidden: list[str] = []
        for message in messages:
            content = message["content"]
            if self._reserved.search(content):
                content = _placeholder(content, hidden)
            shown.append(self._hiding(message | {"content": ""}, hidden) | {"content": content})
        text = self.render(shown, asks, tools=self._hiding(self._arguments.get("tools"), hidden))
        if earlier:
            found = re.search(f"{ANSWER}.*?(?={start})", text, re.DOTALL)
            if found is None:
                raise SettingsError(f"{self._setting}: its chat template shows no end of the model's turn")
            text = text[found.end() :]
        first, *others = _PLACEHOLDER.split(text)
        tokens = self.encode(first)
        for place, following in zip(others[::2], others[1::2], strict=True):
            tokens += self.as_text(hidden[int(place)]) + self.encode(following)
        return tokens
