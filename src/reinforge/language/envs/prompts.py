"""The env for tasks of one turn: a prompt, a completion and its reward."""

import copy
import csv
import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from reinforge.core import limits
from reinforge.core.errors import SettingsError
from reinforge.core.registry import find_function
from reinforge.language.chat_template import assistant
from reinforge.language.envs.prompt_files import read_prompt_rows
from reinforge.language.envs.rewards import Rewards, is_function, total
from reinforge.language.messages import Conversation, Prompt, is_conversation, plain_text
from reinforge.spaces.json_form import any_text

PROMPTS = "prompts"
"""The name of this env in a run's settings."""

Row = dict[str, Any]
Step = tuple[str, float, bool, bool, dict[str, Any]]


def _checked_prompt(prompt: Any, label: str) -> Prompt:
    if isinstance(prompt, np.ndarray):
        prompt = prompt.tolist()
    checked: Prompt
    if isinstance(prompt, str):
        checked = str(prompt)
    elif is_conversation(prompt):
        checked = [{key: value for key, value in message.items() if value is not None} for message in prompt]
        if checked[-1]["role"] == "assistant":
            raise SettingsError(f"{label} ends with the assistant's message. Move the answer to a column of its own.")
    else:
        raise SettingsError(f"{label} should be text or a list of messages, but is {prompt!r:.80}")
    if len(plain_text(checked).encode(errors="replace")) > limits.ITEMS["text"]:
        raise SettingsError(f"{label} is longer than the limit of {limits.ITEMS['text']:,} bytes")
    return checked


class _Rows:
    """The prompts, each with its further columns."""

    def __init__(self, entries: Iterable[Any], origin: str) -> None:
        self.rows: list[Row] = []
        for number, entry in enumerate(entries, 1):
            if isinstance(entry, Mapping):
                row = dict(entry)
            else:
                row = {"prompt": entry}
            if "prompt" not in row:
                raise SettingsError(f"{origin}: needs the column `prompt`, but has {', '.join(map(str, row))}")
            self.rows.append(row | {"prompt": _checked_prompt(row["prompt"], f"{origin}: prompt {number}")})
        if not self.rows:
            raise SettingsError(f"{origin}: there are no prompts")
        names = dict.fromkeys(name for row in self.rows for name in row if isinstance(name, str))
        self.columns = [name for name in names if name not in ("prompt", "prompts", "completion", "completions")]
        # A short evaluation must not see only one end of a sorted file.
        self.order = np.random.default_rng(0).permutation(len(self.rows))

    @cached_property
    def checksum(self) -> str:
        return hashlib.sha256(json.dumps(self.rows, default=str).encode()).hexdigest()[:16]


@lru_cache(4)
def _cached(path: Path, modified: int, size: int) -> _Rows:
    """All copies of the env share the result, for as long as the file is unchanged."""
    return _Rows(read_prompt_rows(path), str(path))


def _entries(prompts: Any) -> Iterable[Any]:
    """Returns an entry for each prompt. A data frame or a dict of columns gives its rows."""
    if hasattr(prompts, "columns") and hasattr(prompts, "to_dict"):
        prompts = {name: prompts[name].to_list() for name in prompts.columns}
        prompts.setdefault("prompt", None)
    if not isinstance(prompts, Mapping) or "prompt" not in prompts:
        return list(prompts)
    if prompts["prompt"] is None or isinstance(prompts["prompt"], str):
        raise SettingsError("prompts: needs the column `prompt`, with one entry for each prompt")
    return [dict(zip(prompts, values, strict=True)) for values in zip(*prompts.values(), strict=True)]


def _read(prompts: Any) -> _Rows:
    try:
        if not isinstance(prompts, str | Path):
            return _Rows(_entries(prompts), "prompts")
        path = Path(prompts).resolve()
        status = path.stat()
        return _cached(path, status.st_mtime_ns, status.st_size)
    except (OSError, ValueError, TypeError, csv.Error) as error:
        raise SettingsError(f"prompts: cannot read {prompts!s:.200}: {error}") from None


def file_checksum(env: Any, arguments: Mapping[str, Any]) -> str | None:
    """Returns the checksum of the prompts that these settings name, if they are in a file."""
    prompts = arguments.get("prompts")
    if env == PROMPTS and isinstance(prompts, str | Path):
        return _read(prompts).checksum
    return None


def _found(reward: Any) -> Any:
    if isinstance(reward, list | tuple):
        return list(map(_found, reward))
    return find_function(reward) if is_function(reward) else reward


class Prompts(gym.Env[str, str]):
    """A task of one turn. Each episode shows a prompt, and the completion ends it.

    `prompts` is a file, a table, or a list of texts, of lists of messages, or of dicts with the key `prompt`.

    `reward` is a function, a classifier, or a list of them whose rewards add up. A function is called by name, with
    `prompts`, `completions` and every further column, and returns a number for each completion. A classifier is a
    Hugging Face id or folder, alone or as `{"model": ..., "label": ...}`.
    """

    def __init__(self, prompts: Iterable[Any] | str | Path, reward: Any) -> None:
        self.observation_space = self.action_space = any_text()
        self._file: Path | None = None
        if isinstance(prompts, str | Path):
            self._file = Path(prompts).resolve()
        self._table = _read(prompts)
        self._rewards = Rewards(reward, self._table.columns)
        self._row = self._table.rows[0]
        self.episode_count = len(self._table.rows)
        """The number of prompts. So many consecutive seeds show each of them once."""

    @property
    def prompts(self) -> list[Prompt]:
        return [row["prompt"] for row in self._table.rows]

    @property
    def file_checksum(self) -> str | None:
        return self._table.checksum if self._file else None

    def as_setting(self) -> tuple[str, dict[str, Any]]:
        """Returns the `env` and the `env_args` that make this env again."""
        listed: list[Any]
        if self._table.columns:
            listed = self._table.rows
        else:
            listed = self.prompts
        return PROMPTS, {"prompts": self._file or listed, "reward": self._rewards.setting}

    @staticmethod
    def portable_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Puts each reward function in the place of its path, which another process may be unable to import."""
        return {name: _found(value) if name == "reward" else value for name, value in arguments.items()}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[str, dict[str, Any]]:
        super().reset(seed=seed)
        place: int | np.integer[Any]
        if seed is None:
            place = self.np_random.integers(self.episode_count)
        else:
            place = seed % self.episode_count
        self._row = self._table.rows[self._table.order[place]]
        prompt = self._row["prompt"]
        if isinstance(prompt, str):
            return prompt, {}
        return Conversation.of(prompt), {}

    def step(self, action: str) -> Step:
        return self.step_all([self], [action])[0]

    @staticmethod
    def step_all(envs: Sequence["Prompts"], completions: list[str]) -> list[Step]:
        """Steps several copies of the env with one call of each reward function."""
        # A function that appends to a prompt's messages must not change the task.
        rows = [copy.deepcopy(env._row) for env in envs]
        arguments = {name: [row.get(name) for row in rows] for name in envs[0]._table.columns}
        arguments["prompts"] = [row["prompt"] for row in rows]
        arguments["completions"] = [
            text if isinstance(row["prompt"], str) else [assistant(text)]
            for row, text in zip(rows, completions, strict=True)
        ]
        return [("", total(rewards), True, False, rewards) for rewards in envs[0]._rewards(arguments)]
