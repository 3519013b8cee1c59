"""Chooses the settings of each trial, from a grid or by a search."""

import itertools
import json
import math
from collections.abc import Callable, Mapping
from typing import Any, Self

from pydantic import model_validator

from reinforge.core.errors import SettingsError
from reinforge.core.extras import need
from reinforge.core.settings import InvalidSettings, Settings

Choices = dict[str, Any]
"""A trial's values, by dotted setting name."""


class Range(Settings):
    low: int | float
    high: int | float
    log: bool = False

    @model_validator(mode="after")
    def _rising(self) -> Self:
        if not (0 if self.log else -math.inf) < self.low < self.high:
            raise ValueError("needs low below high, and with log above 0")
        return self


class Grid:
    def __init__(self, space: Mapping[str, Any]) -> None:
        for name, values in space.items():
            if not isinstance(values, list) or not values:
                raise SettingsError(f"--grid: {name} should be a list, as in '{name}=[1, 2]'")
        self.samples = [dict(zip(space, values, strict=True)) for values in itertools.product(*space.values())]
        """Choices that are validated before any run starts."""
        self.size = len(self.samples)

    def ask(self, trial: int) -> Choices:
        return self.samples[trial]

    def tell(self, choices: Choices, score: float) -> None:
        pass


class Search:
    """A search with Optuna's TPE sampler. It stores nothing: a resumed sweep rebuilds it from the trials' folders."""

    def __init__(self, space: Mapping[str, Any], trials: int, takes_fractions: Callable[[str, Range], bool]) -> None:
        self._optuna = optuna = need("optuna", "sweep", "--search")
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self.size = trials
        self._told: list[Any] = []
        self._distributions, self._listed, ends = {}, set(), {}
        for name, given in space.items():
            if isinstance(given, list) and given:
                self._listed.add(name)
                self._distributions[name], ends[name] = (
                    optuna.distributions.CategoricalDistribution(list(map(json.dumps, given))),
                    given,
                )
            elif isinstance(given, dict):
                try:
                    span = Range(**given)
                except InvalidSettings as error:
                    raise error.under(name) from None
                whole, kinds = not takes_fractions(name, span), optuna.distributions
                ends[name] = [math.ceil(span.low), math.floor(span.high)] if whole else [span.low, span.high]
                kind = kinds.IntDistribution if whole else kinds.FloatDistribution
                self._distributions[name] = kind(*ends[name], log=span.log)
            else:
                raise SettingsError(f"--search: {name} should be a list, or {{low: ..., high: ..., log: true}}")
        self.samples = [
            {name: values[at % len(values)] for name, values in ends.items()}
            for at in range(max(map(len, ends.values())))
        ]

    def ask(self, trial: int) -> Choices:
        study = self._optuna.create_study(direction="maximize", sampler=self._optuna.samplers.TPESampler(seed=trial))
        study.add_trials(self._told)
        chosen = study.ask(self._distributions).params
        return {name: json.loads(value) if name in self._listed else value for name, value in chosen.items()}

    def tell(self, choices: Choices, score: float) -> None:
        chosen = {name: json.dumps(value) if name in self._listed else value for name, value in choices.items()}
        self._told.append(
            self._optuna.trial.create_trial(params=chosen, distributions=self._distributions, value=score)
        )
