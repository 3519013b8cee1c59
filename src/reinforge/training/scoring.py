"""Finds the number that `evaluation.metric` names, and refuses one whose mean would mislead."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from reinforge.core.errors import SettingsError
from reinforge.core.settings import suggestion
from reinforge.envs import Episode
from reinforge.envs.infos import COST, final_columns
from reinforge.spaces.leaves import Array

FINAL = "info/"
TOTAL = "info_total/"
# By convention, these say at an episode's end whether it succeeded. An untrained policy may never see them.
_SUCCESS = ("is_success", "success")


class Metric(NamedTuple):
    """A number in the infos that ranks policies."""

    key: str
    is_total: bool
    sign: int
    is_spelled_out: bool
    """Whether its name says if the final value or the sum is meant."""

    @classmethod
    def read(cls, text: str, known: Mapping[str, Array]) -> "Metric":
        """Reads `evaluation.metric`. A name among `known` is taken as it is, even if it starts with `info/`."""
        sign = -1 if text.startswith("-") else 1
        name = text.removeprefix("-")
        if name in known or not name.startswith((FINAL, TOTAL)):
            return cls(name, name == COST, sign, is_spelled_out=name == COST)
        if name.startswith(TOTAL):
            return cls(name.removeprefix(TOTAL), True, sign, is_spelled_out=True)
        key = name.removeprefix(FINAL)
        return cls(key, key == COST, sign, is_spelled_out=True)

    @property
    def is_success(self) -> bool:
        return self.key in _SUCCESS

    def unknown(self, known: Mapping[str, Array]) -> SettingsError:
        return SettingsError(
            f"evaluation.metric: the env's info has no number '{self.key}'. {suggestion(self.key, known)} "
            "If it appears only in some episodes, let the env give 0 in the others."
        )

    def scores(self, finals: Mapping[str, Array], totals: Mapping[str, Array]) -> Array:
        """Returns each episode's value, signed so that higher is better. Each column is [episodes]."""
        values = (totals if self.is_total else finals).get(self.key)
        if values is None:
            raise self.unknown({**totals, **finals})
        missing = np.isnan(values).sum()
        if missing:
            raise SettingsError(
                f"evaluation.metric: {missing} of {len(values)} episodes end without '{self.key}', and the mean of the "
                f"others would ignore them. Give it in every episode, or score its sum, as {TOTAL}{self.key}."
            )
        return self.sign * values

    def refuse_misleading(self, episodes: Sequence[Episode], known: Mapping[str, Array]) -> None:
        """Raises if these episodes show that the name is mistyped, or leave open whether a sum is meant."""
        if self.is_success:
            if self.key not in known and any(name in known for name in _SUCCESS):
                raise self.unknown(known)
            return
        if self.key not in known and self.key != COST:
            raise self.unknown(known)
        finals = final_columns([episode.finals for episode in episodes])
        if self.key in finals and not self.is_total:
            self.scores(finals, {})
        hides_steps = any(episode.totals.get(self.key) and not episode.finals.get(self.key) for episode in episodes)
        if hides_steps and not self.is_spelled_out:
            raise SettingsError(
                f"evaluation.metric: '{self.key}' was 0 at the end of an episode, but not during it. Write "
                f"{TOTAL}{self.key} for its sum over an episode, or {FINAL}{self.key} for its final value."
            )
