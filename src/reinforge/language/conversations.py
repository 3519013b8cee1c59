"""A dataset of conversations, which `bc` learns from and `record` writes."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from reinforge.core.errors import DatasetError, InputError, SettingsError
from reinforge.core.settings import under
from reinforge.data.datasets.settings import CONVERSATION_SETTINGS, TABLE_SUFFIXES, DatasetSettings, format_suffix
from reinforge.data.table import OfflineData, Table
from reinforge.language.chat import ChatFormat
from reinforge.language.envs.prompt_files import read_rows
from reinforge.language.envs.tools import checked_schemas
from reinforge.language.messages import Message, as_given, as_messages, assistant, checked_prompt
from reinforge.language.policy import LanguagePolicy
from reinforge.policy import Policy
from reinforge.spaces import AgentSpec
from reinforge.spaces.json_form import any_text
from reinforge.spaces.leaves import Array
from reinforge.spaces.ragged import ragged


class Recorded(NamedTuple):
    """One conversation, and where it was found."""

    messages: list[Message]
    tools: tuple[dict[str, Any], ...]
    where: str


def _is_learned(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0


def _column(settings: DatasetSettings, setting: str, default: str) -> str:
    if settings.is_default(setting):
        return default
    name, *others = getattr(settings, setting)
    if others:
        raise SettingsError(f"dataset.{setting}: should name one column, as a language model reads one text")
    return str(name)


def _messages(row: Mapping[str, Any], prompt: str, completion: str) -> list[Message]:
    if row.get("messages") is not None:
        messages = checked_prompt(row["messages"])
        if isinstance(messages, str):
            raise ValueError("has text as its `messages`, and not a list of them")
        return messages
    if row.get(completion) is None:
        raise ValueError(f"lacks `{completion}`. If another of {', '.join(row)} holds that, name it as dataset.action")
    answer = checked_prompt(row[completion])
    given = as_given(as_messages(checked_prompt(row[prompt])))
    return given + ([assistant(answer)] if isinstance(answer, str) else answer)


def _without_gaps(value: Any) -> Any:
    """A table gives each nested entry the fields of all the others, as None."""
    if isinstance(value, Mapping):
        return {name: _without_gaps(own) for name, own in value.items() if own is not None}
    return list(map(_without_gaps, value)) if isinstance(value, list) else value


def _is_good_enough(row: Mapping[str, Any], least: float | None) -> bool:
    if least is None:
        return True
    try:
        return float(row["return"]) >= least
    except (KeyError, TypeError, ValueError):
        raise ValueError("has no number as its `return`, which dataset.min_return needs") from None


def _read_file(path: str, settings: DatasetSettings) -> list[Recorded]:
    prompt = _column(settings, "observation", "prompt")
    completion = _column(settings, "action", "completion")
    wanted = ["messages", prompt] if settings.is_default("observation") else [prompt]
    found = []
    for number, row in enumerate(read_rows(Path(path), wanted, "dataset.observation"), 1):
        where = f"{path}: conversation {number}"
        if format_suffix(path) in TABLE_SUFFIXES:
            row = _without_gaps(row)
        if "messages" not in wanted:
            row.pop("messages", None)
        try:
            messages = _messages(row, prompt, completion)
            if not any(map(_is_learned, messages)) or _is_learned(messages[0]):
                raise ValueError("should have a prompt, and then a message of the assistant to learn")
            if _is_good_enough(row, settings.min_return):
                found.append(Recorded(messages, checked_schemas(row.get("tools")), where))
        except ValueError as error:
            raise DatasetError(f"{where} {error}") from None
    return found


def tokens_of(messages: Sequence[Message], chat: ChatFormat) -> tuple[Array, Array]:
    """Returns the tokens that the conversation would have had if the model had played it, and which ones it wrote."""
    tokens: list[int] = []
    is_written: list[bool] = []
    observed: list[Message] = []
    for message in messages:
        if not _is_learned(message):
            observed.append(message)
            continue
        prompt = chat.prompt(tokens, observed or "")
        answer = chat.answer(message)
        if message.get("is_cut"):
            answer = answer[:-1]
        tokens += prompt + answer
        is_written += [False] * len(prompt) + [True] * len(answer)
        observed = []
    return np.array(tokens, np.int64), np.array(is_written, np.bool_)


@dataclass(frozen=True)
class Conversations:
    """The conversations of a run. They travel whole to a learner in another process."""

    recorded: list[Recorded]
    validation: float
    seed: int

    @classmethod
    def read(cls, settings: DatasetSettings, seed: int) -> "Conversations":
        """`seed` is the run's."""
        with under("dataset"):
            others = type(settings).model_fields.keys() - CONVERSATION_SETTINGS
            settings.refuse_changed(others, "does not apply to conversations")
        recorded = [own for path in settings.path for own in _read_file(path, settings)]
        if not recorded:
            kept = "" if settings.min_return is None else f" with a return of at least {settings.min_return:g}"
            raise DatasetError(f"{', '.join(settings.path)}: there is no conversation{kept}")
        return cls(recorded, settings.validation, seed if settings.seed is None else settings.seed)

    @property
    def checksum(self) -> str:
        return hashlib.sha256(json.dumps([own[:2] for own in self.recorded], default=str).encode()).hexdigest()[:16]

    @property
    def agent(self) -> AgentSpec:
        """What a policy that has no env sees and does. It has the tools that all conversations offer alike."""
        tools = self.recorded[0].tools
        if any(own.tools != tools for own in self.recorded):
            tools = ()
        return AgentSpec(observation_space=any_text(), action_space=any_text(), tools=tools)

    def _held_out(self) -> Array:
        """Returns the rows to hold out, in a random order. Those with the same prompt go together."""
        by_prompt: dict[str, list[int]] = {}
        for row, own in enumerate(self.recorded):
            prompt = takewhile(lambda message: not _is_learned(message), own.messages)
            by_prompt.setdefault(json.dumps(list(prompt), default=str), []).append(row)
        groups = list(by_prompt.values())
        chosen = np.random.default_rng(self.seed).permutation(len(groups))[: int(self.validation * len(groups))]
        return np.array([row for group in chosen for row in groups[group]], np.int64)

    def load(self, policies: Mapping[str, Policy]) -> OfflineData:
        """Returns a row for each conversation, with the policy's tokens."""
        (policy,) = policies.values()
        assert isinstance(policy, LanguagePolicy)
        chat = policy.writer.chat
        limit = policy.writer.max_context
        sequences = []
        for messages, tools, where in self.recorded:
            chat = chat.with_tools(tools or policy.spec.agent.tools)
            try:
                sequences.append(tokens_of(messages, chat))
            except (InputError, SettingsError) as error:
                raise DatasetError(f"{where}: {error}") from None
            length = len(sequences[-1][0])
            if length > limit:
                raise DatasetError(f"{where} has {length:,} tokens, but the model's max_context is {limit:,}")
        tokens, valid = map(ragged, zip(*sequences, strict=True))
        is_token = ragged(map(np.ones_like, valid))
        table = Table({"tokens": tokens, "valid": valid, "is_token": is_token, "next": np.full(len(tokens), -1)})
        held_out = self._held_out()
        return OfflineData(table, np.setdiff1d(np.arange(len(tokens)), held_out), held_out)
