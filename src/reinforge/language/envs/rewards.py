"""Calls the rewards of a task of one turn, each with the arguments that its signature asks for."""

import inspect
import itertools
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from reinforge.core.errors import EnvError, SettingsError
from reinforge.core.registry import find_function, write_function
from reinforge.core.settings import under
from reinforge.language.envs.classifier import Classifier, scorer
from reinforge.spaces import SpaceViolation
from reinforge.spaces.values import read_reward

Arguments = dict[str, list[Any]]
"""`prompts`, `completions` and every further column, each with one entry for each completion."""

_BY_POSITION = "prompts", "completions"
_LIKE_COMPLETIONS = re.compile("completion|response|output")


def is_function(reward: Any) -> bool:
    """Returns whether a reward is a function or its `module:name`, and not a classifier."""
    return callable(reward) or (isinstance(reward, str) and ":" in reward and not Path(reward).is_dir())


def _classifier(reward: Any) -> Classifier:
    settings: Any = reward
    if isinstance(reward, str | Path):
        settings = {"model": reward}
    if not isinstance(settings, Mapping):
        raise SettingsError(f"reward: should be a function, a classifier or {{model, label}}, but is {reward!r:.80}")
    with under("reward"):
        return Classifier(**settings)


def _fits_by_position(required: Sequence[str], offered: Collection[str]) -> bool:
    """Whether no parameter's name asks for something else than `(prompts, completions)` would give it."""
    if len(required) != len(_BY_POSITION) or _LIKE_COMPLETIONS.search(required[0]):
        return False
    return all(name == meant or name not in offered for name, meant in zip(required, _BY_POSITION, strict=True))


def _keywords(function: Callable[..., Any], label: str, offered: Sequence[str]) -> list[str] | None:
    """Returns the arguments that the function gets by name, or None if it gets `(prompts, completions)`."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # Compiled code may have no signature.
        return None
    kinds = {parameter.kind for parameter in parameters}
    takes_all = inspect.Parameter.VAR_KEYWORD in kinds
    single = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    if not single and inspect.Parameter.VAR_POSITIONAL in kinds:
        return list(offered) if takes_all else None
    named = [each.name for each in single if each.name in offered and each.kind is not each.POSITIONAL_ONLY]
    required = [each.name for each in single if each.default is each.empty]
    missing = [name for name in required if name not in named]
    if not missing and (takes_all or "completions" in named):
        return list(offered) if takes_all else named
    if not takes_all and _fits_by_position(required, offered):
        return None
    if missing:
        problem = f"takes `{missing[0]}`, which the prompts lack"
    else:
        problem = "does not take `completions`"
    raise SettingsError(
        f"reward: {label} {problem}. It is called by name, and can take {', '.join(offered)}. Rename the parameter, or "
        "give each prompt that column."
    )


class _Reward:
    """One function or classifier."""

    def __init__(self, given: Any, offered: Sequence[str]) -> None:
        if is_function(given):
            self._given = given
            self._function = find_function(given)
            # A partial has no name of its own, and an object with __call__ has only its class's.
            inner = getattr(self._function, "func", self._function)
            self.name = str(getattr(inner, "__name__", type(inner).__name__)).strip("<>")
        else:
            self._given = _classifier(given)
            self._function = scorer(self._given)
            self.name = Path(self._given.model).name
        called = getattr(self._function, "forward", self._function)
        self._keywords = _keywords(called, self.name, offered)

    @property
    def setting(self) -> Any:
        if isinstance(self._given, Classifier):
            return self._given.model_dump(exclude_defaults=True)
        return write_function(self._given)

    def __call__(self, arguments: Arguments) -> Sequence[Any]:
        # Each function gets lists of its own, since it may change them.
        own = {name: list(arguments[name]) for name in self._keywords or _BY_POSITION}
        try:
            rewards: Any
            if self._keywords:
                rewards = self._function(**own)
            else:
                rewards = self._function(*own.values())
        except Exception as error:
            raise EnvError(f"the reward function raised {type(error).__name__}: {error} (in {self.name})") from error
        count = len(arguments["completions"])
        is_list = hasattr(rewards, "__len__") and getattr(rewards, "ndim", 1) > 0
        if not is_list or isinstance(rewards, str | Mapping) or len(rewards) != count:
            raise SpaceViolation(
                f"the reward function {self.name} should return a list of {count} numbers, not {rewards!r:.80}"
            )
        return list(rewards)


class Rewards:
    """The rewards of a task, which add up. `columns` are those that the prompts have beside `prompt`."""

    def __init__(self, given: Any, columns: Sequence[str]) -> None:
        self._is_list = isinstance(given, list | tuple)
        self._by_name: dict[str, _Reward] = {}
        entries = given if self._is_list else [given]
        for each in entries:
            reward = _Reward(each, [*_BY_POSITION, *columns])
            names = itertools.chain([reward.name], (f"{reward.name}_{number}" for number in itertools.count(2)))
            self._by_name[next(name for name in names if name not in self._by_name)] = reward
        if not self._by_name:
            raise SettingsError("reward: the list is empty")

    @property
    def setting(self) -> Any:
        """The `reward` that a run stores."""
        settings = [reward.setting for reward in self._by_name.values()]
        return settings if self._is_list else settings[0]

    def __call__(self, arguments: Arguments) -> list[dict[str, Any]]:
        """Returns each completion's rewards by name. A function gives None where it does not apply."""
        columns = [reward(arguments) for reward in self._by_name.values()]
        return [dict(zip(self._by_name, values, strict=True)) for values in zip(*columns, strict=True)]


def total(rewards: Mapping[str, Any]) -> Any:
    """Adds up one completion's rewards. A faulty one is returned as it is, for the adapter to name its env."""
    numbers = []
    for value in rewards.values():
        if value is None:
            continue
        try:
            numbers.append(read_reward(value))
        except SpaceViolation:
            return value
    return sum(numbers) if numbers else None
