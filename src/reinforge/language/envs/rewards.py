"""Calls the rewards of a task of one turn, each with the arguments that its signature asks for."""

import copy
import inspect
import itertools
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import numpy as np

from reinforge.core.errors import EnvError, SettingsError
from reinforge.core.registry import find_function, write_function
from reinforge.core.settings import under
from reinforge.language.cells import UNSCORED
from reinforge.language.envs.classifier import Classifier, scorer
from reinforge.language.envs.waiting import in_background
from reinforge.spaces import SpaceViolation
from reinforge.spaces.values import as_numbers, read_reward

Arguments = dict[str, Any]
"""`prompts`, `completions`, `completion_ids` and every further column, each with one entry for each completion."""

_BY_POSITION = "prompts", "completions"
_AS_IN_TRL = "completion_ids", "log_metric", "log_extra"
OWN_ARGUMENTS = *_BY_POSITION, *_AS_IN_TRL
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
        self._needs_tokens = bool(self._keywords) and "completion_ids" in inspect.signature(called).parameters

    @property
    def setting(self) -> Any:
        if isinstance(self._given, Classifier):
            return self._given.model_dump(exclude_defaults=True)
        return write_function(self._given)

    def _error(self, error: Exception) -> EnvError:
        return EnvError(f"the reward function raised {type(error).__name__}: {error} (in {self.name})")

    def start(self, arguments: Arguments) -> Any:
        """Returns the function's result, or for an async one a `Future` of it."""
        # Each function gets lists of its own, since it may change them.
        own = {name: copy.copy(arguments[name]) for name in self._keywords or _BY_POSITION}
        if self._needs_tokens and None in own["completion_ids"]:
            raise EnvError(f"{self.name} takes completion_ids, which only a language model has. Let a run play instead")
        try:
            result = self._function(**own) if self._keywords else self._function(*own.values())
        except Exception as error:
            raise self._error(error) from error
        return in_background(result) if inspect.isawaitable(result) else result

    def finish(self, rewards: Any, count: int) -> list[Any]:
        """Returns each completion's reward, given what `start` has returned."""
        if isinstance(rewards, Future):
            try:
                rewards = rewards.result()
            except Exception as error:
                raise self._error(error) from error
        is_list = hasattr(rewards, "__len__") and getattr(rewards, "ndim", 1) > 0
        if not is_list or isinstance(rewards, str | Mapping) or len(rewards) != count:
            raise SpaceViolation(
                f"the reward function {self.name} should return a list of {count} numbers, not {rewards!r:.80}"
            )
        return list(rewards)


def _checked_weights(weights: Any, count: int) -> list[float]:
    numbers = as_numbers(weights)
    if numbers is None or numbers.shape != (count,) or not np.isfinite(numbers).all():
        raise SettingsError(f"reward_weights: should be a list of {count} numbers, but is {weights!r:.80}")
    return list(map(float, numbers))


class Rewards:
    """The rewards of a task, which add up. `columns` are those that the prompts have beside `prompt`."""

    def __init__(self, given: Any, weights: Sequence[float] | None, columns: Sequence[str]) -> None:
        self._is_list = isinstance(given, list | tuple)
        self._by_name: dict[str, _Reward] = {}
        entries = given if self._is_list else [given]
        self.weights = None if weights is None else _checked_weights(weights, len(entries))
        offered = [*_BY_POSITION, *columns, *_AS_IN_TRL]
        # Functions come first, so that a column that one lacks is named before any classifier is loaded.
        functions = {place: _Reward(each, offered) for place, each in enumerate(entries) if is_function(each)}
        for place, each in enumerate(entries):
            reward = functions.get(place) or _Reward(each, offered)
            names = itertools.chain([reward.name], (f"{reward.name}_{number}" for number in itertools.count(2)))
            self._by_name[next(name for name in names if name not in self._by_name)] = reward
        if not self._by_name:
            raise SettingsError("reward: the list is empty")

    @property
    def setting(self) -> Any:
        """The `reward` that a run stores."""
        settings = [reward.setting for reward in self._by_name.values()]
        return settings if self._is_list else settings[0]

    def _total(self, rewards: Sequence[Any]) -> Any:
        """Adds up one completion's rewards. A faulty one is returned as it is, for the adapter to name its env."""
        total = 0.0
        for value, weight in zip(rewards, self.weights or itertools.repeat(1), strict=False):
            try:
                total += 0 if value is None else weight * read_reward(value)
            except SpaceViolation:
                return value
        return total

    def __call__(self, arguments: Arguments) -> list[tuple[Any, dict[str, Any]]]:
        """Returns each completion's reward and info. That has each function's own, or None if it does not apply."""
        count = len(arguments["completions"])
        logged: dict[str, Sequence[Any]] = {}
        arguments = arguments | {
            "log_metric": lambda name, value: logged.update({name: [value] * count}),
            "log_extra": lambda column, values: logged.update({column: values}),
        }
        started = [(reward, reward.start(arguments)) for reward in self._by_name.values()]
        columns = [reward.finish(result, count) for reward, result in started]
        results = []
        for row, rewards in enumerate(zip(*columns, strict=True)):
            info = {name: values[row] for name, values in logged.items() if row < len(values)}
            if all(value is None for value in rewards):
                info[UNSCORED] = True
            results.append((self._total(rewards), info | dict(zip(self._by_name, rewards, strict=True))))
        return results
