"""The env for tasks of one turn: a prompt, a completion and its reward."""

import csv
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import gymnasium as gym

from reinforge.core import limits
from reinforge.core.contract import SpaceViolation
from reinforge.core.errors import EnvError, SettingsError
from reinforge.core.parts import find_function, write_function
from reinforge.core.settings import under
from reinforge.core.space_json import any_text
from reinforge.envs.language.classifier import Classifier, scorer
from reinforge.envs.language.prompt_files import read_prompt_rows

PROMPTS = "prompts"
"""The name of this env in a run's settings."""

Reward = Callable[[list[str], list[str]], Sequence[float]]
Step = tuple[str, float, bool, bool, dict[str, Any]]


def _checked(prompts: Sequence[Any], origin: str) -> list[str]:
    for number, prompt in enumerate(prompts, 1):
        if not isinstance(prompt, str):
            raise SettingsError(f"{origin}: prompt {number} should be text, but is {prompt!r:.80}")
        if len(prompt.encode(errors="replace")) > (limit := limits.ITEMS["text"]):
            raise SettingsError(f"{origin}: prompt {number} is longer than the limit of {limit:,} bytes")
    if not prompts:
        raise SettingsError(f"{origin}: there are no prompts")
    return list(map(str, prompts))


@lru_cache(4)
def _read(path: Path, modified: int) -> list[str]:
    """All copies of the env share the result, for as long as the file is unchanged."""
    return _checked([row["prompt"] for row in read_prompt_rows(path)], str(path))


def _is_function(reward: Any) -> bool:
    return callable(reward) or (isinstance(reward, str) and ":" in reward and not Path(reward).is_dir())


def with_reward_function(arguments: Mapping[str, Any]) -> Mapping[str, Any]:
    """Puts the function in the place of its path, which another process may be unable to import."""
    return {**arguments, "reward": find_function(it)} if _is_function(it := arguments.get("reward", "")) else arguments


def _classifier(reward: Any) -> Classifier:
    settings = {"model": reward} if isinstance(reward, str | Path) else reward
    if not isinstance(settings, Mapping):
        raise SettingsError(f"reward: should be a function, a classifier or {{model, label}}, but is {reward!r:.80}")
    with under("reward"):
        return Classifier(**settings)


class Prompts(gym.Env[str, str]):
    """A task of one turn. Each episode shows a random prompt, and the completion ends it.

    `prompts` is a list or a file. `reward` is a function `(prompts, completions)` that returns a number for each pair,
    or a classifier: a Hugging Face id or folder, alone or as `{"model": ..., "label": ...}`.
    """

    def __init__(self, prompts: Sequence[str] | str | Path, reward: Reward | str | Path | Mapping[str, Any]) -> None:
        self.observation_space = self.action_space = any_text()
        self._file: Path | None = None
        try:
            if isinstance(prompts, str | Path):
                self._file = Path(prompts).resolve()
                self.prompts = _read(self._file, self._file.stat().st_mtime_ns)
            else:
                self.prompts = _checked(list(prompts), "prompts")
        except (OSError, ValueError, TypeError, csv.Error) as error:
            raise SettingsError(f"prompts: cannot read {prompts!s:.200}: {error}") from None
        given: Any = reward
        self.reward = find_function(given) if _is_function(given) else scorer(given := _classifier(given))
        self._given, self._prompt = given, ""

    @property
    def arguments(self) -> dict[str, Any]:
        """The `env_args` that make this env again."""
        is_model = isinstance(self._given, Classifier)
        reward = self._given.model_dump(exclude_defaults=True) if is_model else write_function(self._given)
        return {"prompts": self._file or self.prompts, "reward": reward}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[str, dict[str, Any]]:
        super().reset(seed=seed)
        self._prompt = self.prompts[self.np_random.integers(len(self.prompts))]
        return self._prompt, {}

    def step(self, action: str) -> Step:
        return self.step_all([self], [action])[0]

    @staticmethod
    def step_all(envs: Sequence["Prompts"], completions: list[str]) -> list[Step]:
        """Steps several copies of the env with one call of the reward function."""
        try:
            rewards: Any = envs[0].reward([it._prompt for it in envs], completions)
        except Exception as error:
            raise EnvError(f"the reward function raised {type(error).__name__}: {error}") from error
        if not hasattr(rewards, "__len__") or getattr(rewards, "ndim", 1) == 0 or len(rewards) != len(envs):
            raise SpaceViolation(
                f"the reward function should return a list of {len(envs)} numbers, not {rewards!r:.80}"
            )
        return [("", reward, True, False, {}) for reward in rewards]


def with_prompts_named(settings: Any) -> Any:
    """If the `env` among these settings is a `Prompts`, puts its name and its `env_args` in its place."""
    if isinstance(settings, Mapping) and type(env := settings.get("env")) is Prompts:
        return {**settings, "env": PROMPTS, "env_args": env.arguments | dict(settings.get("env_args") or {})}
    return settings
