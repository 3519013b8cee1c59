"""The env for tasks of one turn: a prompt, a completion and its reward."""

import copy
import csv
import hashlib
import io
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, cast

import gymnasium as gym
import numpy as np

from reinforge.core import limits
from reinforge.core.errors import SettingsError
from reinforge.core.extras import need
from reinforge.core.registry import find_function, write_function
from reinforge.core.settings import listed
from reinforge.language.envs.prompt_files import read_rows
from reinforge.language.envs.rewards import OWN_ARGUMENTS, Rewards, is_function
from reinforge.language.envs.tools import MAX_TOOL_TURNS, TOOL_TIMEOUT
from reinforge.language.messages import Conversation, Prompt, Reply, as_messages, assistant, checked_prompt, plain_text
from reinforge.spaces.json_form import any_text
from reinforge.spaces.leaves import Array

PROMPTS = "prompts"
"""The name of this env in a run's settings."""

_MOST_ROWS_IN_CONFIG = 100

Row = dict[str, Any]
Step = tuple[Any, float, bool, bool, dict[str, Any]]


def _checked_prompt(given: Any, label: str) -> Prompt:
    try:
        prompt = checked_prompt(given)
    except ValueError as error:
        raise SettingsError(f"{label} {error}") from None
    if not isinstance(prompt, str) and prompt[-1]["role"] == "assistant":
        raise SettingsError(f"{label} ends with the assistant's message. Move the answer to a column of its own.")
    if len(plain_text(prompt).encode()) > limits.ITEMS["text"]:
        raise SettingsError(f"{label} is longer than the limit of {limits.ITEMS['text']:,} bytes")
    return prompt


def _lacking(where: str, column: str, names: Iterable[Any]) -> SettingsError:
    return SettingsError(
        f"{where}: needs the column `{column}`, but has {', '.join(map(str, names))}. If another column holds the "
        "prompt, name it as prompt_column."
    )


class _Rows:
    """The prompts, each with its further columns."""

    def __init__(self, entries: Iterable[Any], column: str, origin: str) -> None:
        self.rows: list[Row] = []
        for number, entry in enumerate(entries, 1):
            if isinstance(entry, Mapping):
                row = dict(entry)
            else:
                row = {column: entry}
            if column not in row:
                raise _lacking(f"{origin}, row {number}", column, row)
            self.rows.append(row | {column: _checked_prompt(row[column], f"{origin}: prompt {number}")})
        if not self.rows:
            raise SettingsError(f"{origin}: there are no prompts")
        names = dict.fromkeys(name for row in self.rows for name in row if isinstance(name, str))
        self.columns = [name for name in names if name not in ("prompt", "completion", *OWN_ARGUMENTS)]
        # A short evaluation must not see only one end of a sorted file.
        self.order = np.random.default_rng(0).permutation(len(self.rows))

    @cached_property
    def checksum(self) -> str:
        return hashlib.sha256(json.dumps(self.rows, default=str).encode()).hexdigest()[:16]


@lru_cache(4)
def _cached(path: Path, column: str, modified: int, size: int) -> _Rows:
    """All copies of the env share the result, for as long as the file is unchanged."""
    return _Rows(read_rows(path, [column], "prompt_column"), column, str(path))


def _entries(prompts: Any, column: str) -> Iterable[Any]:
    """Returns an entry for each prompt. A data frame or a dict of columns gives its rows."""
    if hasattr(prompts, "columns") and hasattr(prompts, "to_dict"):
        prompts = {name: prompts[name].to_list() for name in prompts.columns}
    if not isinstance(prompts, Mapping):
        return prompts  # type: ignore[no-any-return]
    if prompts and all(hasattr(split, "column_names") for split in prompts.values()):
        raise SettingsError(f"prompts: has the splits {', '.join(prompts)}. Pass one of them")
    if column not in prompts:
        raise _lacking("prompts", column, prompts)
    if isinstance(prompts[column], str):
        raise SettingsError(f"prompts: needs a list in the column `{column}`, with one entry for each prompt")
    return [dict(zip(prompts, values, strict=True)) for values in zip(*prompts.values(), strict=True)]


@lru_cache(4)
def _unpacked(content: bytes, column: str) -> _Rows:
    table = need("pyarrow.parquet", "language", "a table of prompts").read_table(io.BytesIO(content))
    return _Rows(table.to_pylist(), column, "prompts")


def _has_tuple(value: Any) -> bool:
    if isinstance(value, Mapping):
        return any(map(_has_tuple, value.values()))
    if isinstance(value, list):
        return any(map(_has_tuple, value))
    return isinstance(value, tuple)


def _packed(table: _Rows, column: str) -> Array | None:
    """Returns the rows as the bytes of a Parquet file, if that gives them back as they are."""
    # A tuple would come back as a list, which is not equal to it but has the same checksum.
    if _has_tuple(table.rows):
        return None
    arrow, parquet = (need(module, "language", "a table of prompts") for module in ("pyarrow", "pyarrow.parquet"))
    file = io.BytesIO()
    try:
        parquet.write_table(arrow.Table.from_pylist(table.rows), file)
        is_same = _unpacked(file.getvalue(), column).checksum == table.checksum
    except (arrow.ArrowException, TypeError, OverflowError):
        return None
    return np.frombuffer(file.getvalue(), np.uint8) if is_same else None


def _read(prompts: Any, column: str) -> _Rows:
    try:
        if isinstance(prompts, np.ndarray) and prompts.dtype == np.uint8:
            return _unpacked(prompts.tobytes(), column)
        if not isinstance(prompts, str | Path):
            return _Rows(_entries(prompts, column), column, "prompts")
        path = Path(prompts).resolve()
        status = path.stat()
        return _cached(path, column, status.st_mtime_ns, status.st_size)
    except (OSError, ValueError, TypeError, csv.Error) as error:
        raise SettingsError(f"prompts: cannot read {prompts!s:.200}: {error}") from None


def file_checksum(env: Any, arguments: Mapping[str, Any]) -> str | None:
    """Returns the checksum of the prompts that these settings name, if they are in a file."""
    prompts = arguments.get("prompts")
    if env == PROMPTS and isinstance(prompts, str | Path):
        return _read(prompts, arguments.get("prompt_column", "prompt")).checksum
    return None


def _found(reward: Any) -> Any:
    if isinstance(reward, list | tuple):
        return list(map(_found, reward))
    return find_function(reward) if is_function(reward) else reward


class Prompts(gym.Env[str, str]):
    """A task of one turn. Each episode shows a prompt, and the completion ends it.

    `prompts` is a file, a table, a Hugging Face dataset, or a list of texts, of lists of messages, or of dicts.
    `prompt_column` names the column that holds the prompt.

    `reward` is a function, a classifier, or a list of them, which add up with their `reward_weights`. A function is
    called by name, with `prompts`, `completions` and every further column, and returns a number or None for each
    completion. A classifier is a Hugging Face id or folder, alone or as `{"model": ..., "label": ...}`.

    The model may call the functions in `tools` in up to `max_tool_turns` turns before it answers. Each call has
    `tool_timeout` seconds.
    """

    def __init__(
        self,
        prompts: Iterable[Any] | str | Path,
        reward: Any,
        *,
        reward_weights: Sequence[float] | None = None,
        prompt_column: str = "prompt",
        tools: Sequence[Callable[..., Any] | str] = (),
        max_tool_turns: int = MAX_TOOL_TURNS,
        tool_timeout: float = TOOL_TIMEOUT,
    ) -> None:
        self.observation_space = self.action_space = any_text()
        self._file: Path | None = None
        if isinstance(prompts, str | Path):
            self._file = Path(prompts).resolve()
        self._is_from_table = hasattr(prompts, "column_names")
        self._column = prompt_column
        self._table = _read(prompts, prompt_column)
        self._rewards = Rewards(reward, reward_weights, self._table.columns)
        self._row = self._table.rows[0]
        self.tools = list(map(find_function, listed(tools or ())))
        self.max_tool_turns = max_tool_turns
        self.tool_timeout = tool_timeout
        self.written: Reply | None = None
        """The model's own action, of which wrappers may pass on only the text."""
        self.episode_count = len(self._table.rows)
        """The number of prompts. So many consecutive seeds show each of them once."""

    @property
    def prompts(self) -> list[Prompt]:
        return [row[self._column] for row in self._table.rows]

    @property
    def file_checksum(self) -> str | None:
        return self._table.checksum if self._file else None

    def as_setting(self) -> tuple[str, dict[str, Any]]:
        """Returns the `env` and the `env_args` that make this env again."""
        prompts: Any = self._file
        if prompts is None and (self._is_from_table or self.episode_count > _MOST_ROWS_IN_CONFIG):
            # A run stores an array in a file of its own. YAML would take seconds, and holds no dates or bytes.
            prompts = _packed(self._table, self._column)
        if prompts is None:
            prompts = self._table.rows if self._table.columns else self.prompts
        arguments = {
            "prompts": prompts,
            "reward": self._rewards.setting,
            # All are given, since an evaluation's env takes those of training for the ones that it leaves out.
            "reward_weights": self._rewards.weights,
            "prompt_column": self._column,
            "tools": list(map(write_function, self.tools)),
            "max_tool_turns": self.max_tool_turns,
            "tool_timeout": self.tool_timeout,
        }
        return PROMPTS, arguments

    @staticmethod
    def portable_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Puts each function in the place of its path, which another process may be unable to import."""
        return {name: _found(value) if name in ("reward", "tools") else value for name, value in arguments.items()}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[str, dict[str, Any]]:
        super().reset(seed=seed)
        place: int | np.integer[Any]
        if seed is None:
            place = self.np_random.integers(self.episode_count)
        else:
            place = seed % self.episode_count
        self._row = self._table.rows[self._table.order[place]]
        prompt = self._row[self._column]
        if isinstance(prompt, str):
            return prompt, {}
        return Conversation.of(prompt), {}

    def step(self, action: str) -> Step:
        written = self.written
        if written is not None:
            last = written.messages[-1] if action == written else assistant(str(action))
            action = Reply.of(action, [*written.messages[:-1], last], written.tokens)
        return self.step_all([self], [action])[0]

    @property
    def has_several_messages(self) -> bool:
        """Whether the present prompt is more than a user's text."""
        prompt = self._row[self._column]
        return as_messages(prompt) != as_messages(plain_text(prompt))

    @staticmethod
    def step_all(envs: Sequence["Prompts"], completions: Sequence[str]) -> list[Step]:
        """Steps several copies of the env with one call of each reward function."""
        first = envs[0]
        # A function that appends to a prompt's messages must not change the task.
        rows = [copy.deepcopy(env._row) for env in envs]
        replies = [text if isinstance(text, Reply) else Reply.of(text) for text in completions]
        arguments = {name: [row.get(name) for row in rows] for name in first._table.columns}
        arguments["prompts"] = [row[first._column] for row in rows]
        arguments["completions"] = [
            str(reply) if isinstance(prompt, str) else copy.deepcopy(reply.messages)
            for prompt, reply in zip(arguments["prompts"], replies, strict=True)
        ]
        arguments["completion_ids"] = [reply.tokens for reply in replies]
        return [("", reward, True, False, info) for reward, info in first._rewards(arguments)]


class AroundPrompts(gym.Wrapper[Any, Any, Any, Any]):
    """Lies around a user's wrappers of `Prompts`, which see text, and keeps them from losing its messages."""

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        observation, info = self.env.reset(seed=seed, options=options)
        if type(observation) is str and cast(Prompts, self.unwrapped).has_several_messages:
            raise SettingsError(
                "wrappers: one has turned a prompt's messages into one text, which loses their roles. Let it return "
                "a list of messages, made from `observation.messages`."
            )
        return observation, info

    def step(self, action: Any) -> Any:
        cast(Prompts, self.unwrapped).written = action
        return self.env.step(action)
