"""Sums the numbers in an episode's infos, and averages them over episodes or agents."""

import math
from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any

import numpy as np

from reinforge.spaces.leaves import Array, Arrays
from reinforge.spaces.step_infos import SPENT
from reinforge.spaces.values import DEEPEST_INFO, as_numbers, numbers_in

COST = "cost"
"""By the convention of safe RL, this number is a step's own, so it is always read as a sum."""
MOST_NAMES = 1000

Numbers = dict[str, float]

_SCALARS = frozenset({bool, int, float, np.bool_, np.int32, np.int64, np.float32, np.float64})
_NOT_THIS_STEP = frozenset({"final_info", "final_obs", "final_observation"})


def final_numbers(info: Any) -> Numbers:
    """Returns the numbers of an episode's last info. One that is None or NaN does not apply, and stays NaN."""
    if not isinstance(info, Mapping):
        return {}
    blank = [name for name, value in info.items() if value is None or (type(value) in _SCALARS and value != value)]
    return dict.fromkeys(map(str, blank), math.nan) | numbers_in(info)


def add_info(totals: Numbers, info: Any) -> None:
    """Adds the numbers of one step's info to an episode's totals."""
    if type(info) is not dict and not isinstance(info, Mapping):
        return
    for name, value in info.items():
        # This runs at every step, so a plain number under a known name takes a shortcut.
        if type(value) in _SCALARS and name in totals:
            if math.isfinite(value):
                totals[name] += float(value)
        elif value is not None and type(value) is not str and (type(value) is not np.ndarray or value.size == 1):
            for path, number in numbers_in({name: value}).items():
                if path in totals or len(totals) < MOST_NAMES:
                    totals[path] = totals.get(path, 0.0) + number


class BatchTotals:
    """The totals of the episodes in progress, for envs whose infos come as one batch."""

    def __init__(self, num_envs: int) -> None:
        self._num_envs = num_envs
        self._sums: dict[str, Array] = {}
        self._given: dict[str, Array] = {}

    def add(self, info: Any, stepped: Array, prefix: str = "") -> None:
        """Adds one step's info, for the envs where `stepped` [envs] is true."""
        if isinstance(info, list | tuple | np.ndarray) and len(info) == self._num_envs:
            for index in np.flatnonzero(stepped):
                own = np.arange(self._num_envs) == index
                self.add(numbers_in(info[index]), own, prefix)
        elif isinstance(info, Mapping) and prefix.count("/") < DEEPEST_INFO:
            for key, value in info.items():
                if str(key).startswith("_") or key in _NOT_THIS_STEP:
                    continue
                # Gymnasium marks under `_key` which envs gave `key`.
                given = stepped & np.asarray(info.get(f"_{key}", True), np.bool_)
                if isinstance(value, Mapping):
                    self.add(value, given, f"{prefix}{key}/")
                else:
                    self._add_column(f"{prefix}{key}", value, given)

    def _add_column(self, name: str, value: Any, given: Array) -> None:
        if isinstance(value, np.ndarray) and value.dtype.hasobject and value.shape == given.shape:
            value = np.where(given, value, 0)
        column = as_numbers(value)
        if column is None or column.shape not in ((), (self._num_envs,), (self._num_envs, 1)):
            return
        if name not in self._sums:
            if len(self._sums) >= MOST_NAMES:
                return
            self._sums[name] = np.zeros(self._num_envs)
            self._given[name] = np.zeros(self._num_envs, np.bool_)
        given = given & np.isfinite(column).ravel()
        np.add(self._sums[name], column.ravel(), out=self._sums[name], where=given)
        self._given[name] |= given

    def columns_for(self, costs: Sequence[str]) -> Arrays:
        """Returns the column `SPENT` with each env's totals of these numbers, or nothing if there are none."""
        if not costs:
            return {}
        return {SPENT: np.stack([self._sums.get(name, np.zeros(self._num_envs)) for name in costs], 1)}

    def take(self, index: int) -> Numbers:
        """Returns the totals of one env's episode, and starts those of its next one."""
        totals = {}
        for name, sums in self._sums.items():
            if self._given[name][index]:
                totals[name] = float(sums[index])
                sums[index] = 0
                self._given[name][index] = False
        return totals

    def state_dict(self) -> dict[str, Arrays]:
        return deepcopy({"sums": self._sums, "given": self._given})

    def load_state_dict(self, state: Mapping[str, Arrays]) -> None:
        self._sums = deepcopy(state["sums"])
        self._given = deepcopy(state["given"])


def _columns(rows: Sequence[Mapping[str, float]]) -> dict[str, Array]:
    columns: dict[str, Array] = {}
    for index, row in enumerate(rows):
        for name, value in row.items():
            if name not in columns and len(columns) < MOST_NAMES:
                columns[name] = np.full(len(rows), np.nan)
            if name in columns:
                columns[name][index] = value
    return columns


def total_columns(rows: Sequence[Mapping[str, float]]) -> dict[str, Array]:
    """Returns an array [rows] for each name. The sum of a number that was never given is 0."""
    return {name: np.nan_to_num(column) for name, column in _columns(rows).items()}


def is_flag(values: Any) -> bool:
    """Returns whether all these values are 0 or 1. Envs often give such a flag only when it is true."""
    return all(value == 0 or value == 1 for value in values)


def final_columns(rows: Sequence[Mapping[str, float]]) -> dict[str, Array]:
    """Returns an array [rows] for each name. A flag that is absent is 0, and any other absent number is NaN."""
    columns = {name: column for name, column in _columns(rows).items() if not np.isnan(column).all()}
    for name, column in columns.items():
        if is_flag(column[~np.isnan(column)]):
            column[[name not in row for row in rows]] = 0
    return columns


def means(columns: Mapping[str, Array]) -> Numbers:
    """Returns the mean of each column over the rows that have a value."""
    return {name: float(np.nanmean(column)) for name, column in columns.items()}
