"""Chooses the settings of each trial, from a grid or by a search."""

import itertools
import json
import math
from collections.abc import Callable, Mapping
from typing import Any, Self

from pydantic import model_validator

from reinforge.core.errors import SettingsError
from reinforge.core.extras import need
from reinforge.core.settings import Settings, under

Choices = dict[str, Any]
"""A trial's values, by dotted setting name."""
Merit = tuple[float, float]
"""The negated excess over the limits, and the score. The higher pair is better, so no score makes up for an excess."""


class Range(Settings):
    """The values between two ends, evenly spread or with `log` in equal ratios."""

    low: int | float
    high: int | float
    log: bool = False

    @model_validator(mode="after")
    def _rising(self) -> Self:
        if not -math.inf < self.low < self.high or (self.log and self.low <= 0):
            raise ValueError("needs low below high, and with log above 0")
        return self

    def __contains__(self, value: Any) -> bool:
        return isinstance(value, int | float) and self.low <= value <= self.high

    def fraction_of(self, value: float) -> float:
        """Returns how far along the range a value lies, from 0 to 1."""
        scaled = math.log if self.log else float
        return (scaled(value) - scaled(self.low)) / (scaled(self.high) - scaled(self.low))

    def at(self, fraction: float) -> float:
        """Returns the value that lies this far along the range, which is whole if both ends are integers."""
        low = self.low
        high = self.high
        if self.log:
            value = low * (high / low) ** fraction
        else:
            value = low + (high - low) * fraction
        value = min(max(value, low), high)
        if isinstance(low + high, int):
            return round(value)
        return float(value)


Space = dict[str, list[Any] | Range]


def read_space(given: Mapping[str, Any], takes_fractions: Callable[[str, Range], bool]) -> Space:
    """Reads the values of --search. A range has integers as its ends exactly if its setting takes only integers."""
    space: Space = {}
    for name, values in given.items():
        if isinstance(values, list) and values:
            space[name] = values
        elif isinstance(values, dict):
            with under(name):
                span = Range(**values)
            if takes_fractions(name, span):
                ends = {"low": float(span.low), "high": float(span.high)}
            else:
                ends = {"low": math.ceil(span.low), "high": math.floor(span.high)}
            space[name] = span.model_copy(update=ends)
        else:
            raise SettingsError(f"--search: {name} should be a list, or {{low: ..., high: ..., log: true}}")
    return space


def corners(space: Space) -> list[Choices]:
    """Returns a few choices that between them have each listed value and each end of a range."""
    ends = {}
    for name, values in space.items():
        if isinstance(values, list):
            ends[name] = values
        else:
            ends[name] = [values.low, values.high]
    count = max(map(len, ends.values()))
    return [{name: values[index % len(values)] for name, values in ends.items()} for index in range(count)]


class Grid:
    """Makes a trial of every combination of the listed values."""

    def __init__(self, space: Mapping[str, Any]) -> None:
        for name, values in space.items():
            if not isinstance(values, list) or not values:
                raise SettingsError(f"--grid: {name} should be a list, as in '{name}=[1, 2]'")
        self.samples = [dict(zip(space, values, strict=True)) for values in itertools.product(*space.values())]
        """Choices that are validated before any run starts."""
        self.size = len(self.samples)

    def ask(self, trial: int) -> Choices:
        return self.samples[trial]

    def tell(self, choices: Choices, merit: Merit) -> None:
        pass


class Search:
    """A search with Optuna's TPE sampler. It stores nothing: a resumed sweep rebuilds it from the trials' folders."""

    def __init__(self, space: Mapping[str, Any], trials: int, takes_fractions: Callable[[str, Range], bool]) -> None:
        optuna = need("optuna", "sweep", "--search")
        self._optuna = optuna
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self.size = trials
        self._told: list[tuple[Choices, Merit]] = []
        space = read_space(space, takes_fractions)
        kinds = optuna.distributions
        self._listed = {name for name, values in space.items() if isinstance(values, list)}
        self._distributions = {}
        self.samples = corners(space)
        for name, values in space.items():
            if isinstance(values, list):
                self._distributions[name] = kinds.CategoricalDistribution(list(map(json.dumps, values)))
            else:
                if isinstance(values.low, int):
                    kind = kinds.IntDistribution
                else:
                    kind = kinds.FloatDistribution
                self._distributions[name] = kind(values.low, values.high, log=values.log)

    def ask(self, trial: int) -> Choices:
        study = self._optuna.create_study(direction="maximize", sampler=self._optuna.samplers.TPESampler(seed=trial))
        # TPE looks only at the order of the trials, so ranks can stand for merits.
        ranks = {merit: rank for rank, merit in enumerate(sorted({merit for _, merit in self._told}))}
        for params, merit in self._told:
            told = self._optuna.trial.create_trial(params=params, distributions=self._distributions, value=ranks[merit])
            study.add_trial(told)
        chosen = study.ask(self._distributions).params
        return {name: json.loads(value) if name in self._listed else value for name, value in chosen.items()}

    def tell(self, choices: Choices, merit: Merit) -> None:
        chosen = {name: json.dumps(value) if name in self._listed else value for name, value in choices.items()}
        self._told.append((chosen, merit))
