"""A table of logged steps as a dataset. A row is an observation, the action taken on it, and what followed."""

import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from gymnasium import spaces

from reinforge.contract import AgentSpec
from reinforge.datasets.cells import Cells, matching
from reinforge.datasets.settings import DatasetSettings
from reinforge.datasets.spool import Dataset, Spool, check_actions, chunks, linked, outside
from reinforge.errors import DatasetError
from reinforge.settings import suggestion
from reinforge.spaces import Array, Arrays, Leaf, Space
from reinforge.table import link

logger = logging.getLogger("reinforge")

_MOST_INFERRED_CHOICES = 1000


def _columns(cells: Cells, settings: DatasetSettings) -> dict[str, list[str]]:
    """The file's columns for each setting that names some."""
    found = {}
    for setting in ("observation", "action", "mask", "reward", "end", "cut", "episode"):
        if (given := getattr(settings, setting)) is not None:
            patterns = [given] if isinstance(given, str) else given
            matches = matching(patterns, cells.names)
            if missing := [pattern for pattern, names in zip(patterns, matches, strict=True) if not names]:
                hint = suggestion(missing[0], cells.names)
                raise DatasetError(f"dataset.{setting}: {cells.path} has no column '{missing[0]}'. {hint}")
            found[setting] = [name for names in matches for name in names]
    if (
        "episode" not in found
        and "cut" not in found
        and (likely := [it for it in cells.names if "truncat" in it.lower()])
    ):
        raise DatasetError(f"{cells.path}: the column '{likely[0]}' seems to end episodes too. Name it as dataset.cut.")
    logger.info(f"An observation is these columns, in this order: {', '.join(found['observation'])}")
    used = [name for names in found.values() for name in names]
    if twice := [name for name in used if used.count(name) > 1 or cells.names.count(name) > 1]:
        raise DatasetError(f"{cells.path}: the column '{twice[0]}' is there twice, or two settings name it.")
    return found


def _split(flat: Array, leaves: Sequence[Leaf], setting: str) -> Arrays:
    """The columns fill the leaves in order."""
    ends = np.cumsum([math.prod(leaf.shape) for leaf in leaves])
    if flat.shape[1] != ends[-1]:
        raise DatasetError(
            f"dataset.{setting}: gives {flat.shape[1]} values a row, but the env's space has {ends[-1]}."
        )
    return {it.name: part.reshape(-1, *it.shape) for it, part in zip(leaves, np.split(flat, ends[:-1], 1), strict=True)}


def _infer_actions(actions: Array) -> Space:
    low, high = actions.min(0), actions.max(0)
    parts = chunks(np.arange(len(actions)), {"action": actions})
    if (high - low).max() < _MOST_INFERRED_CHOICES and not any((actions[rows] % 1).any() for rows in parts):
        start, count = low.astype(np.int64), (high - low + 1).astype(np.int64)
        return (
            spaces.Discrete(count[0], start=start[0]) if len(count) == 1 else spaces.MultiDiscrete(count, start=start)
        )
    constant = low == high
    return spaces.Box((low - constant).astype(np.float32), (high + constant).astype(np.float32))


class _Reader:
    def __init__(self, settings: DatasetSettings, env: AgentSpec | None) -> None:
        self._settings, self._env = settings, env
        self._cells = Cells(Path(settings.path[0]), [*settings.action, *settings.observation], settings.decimal)
        self._names = _columns(self._cells, settings)
        self._episodes: dict[Any, int] = {}
        self._ends = 0

    def _flags(self, batch: Any, setting: str, rows: Array) -> Array:
        values = self._cells.numbers(batch, self._names[setting], rows)
        if (wrong := ((values != 0) & (values != 1)).any(1)).any():
            raise self._cells.fail(rows[wrong.argmax()], f"`{setting}` should be true or false, or 1 or 0")
        return values.astype(np.bool_)

    def _observations(self, batch: Any, rows: Array) -> Arrays:
        flat = self._cells.numbers(batch, self._names["observation"], rows)
        if self._env is None:
            return {"observation": flat.astype(np.float32)}
        leaves = self._env.observation_leaves
        columns = _split(flat, leaves, "observation")
        for leaf in leaves:
            # As when training online, a float may leave its bounds.
            if leaf.dtype.kind != "f" and (wrong := outside(leaf, columns[leaf.name])).any():
                raise self._cells.fail(rows[wrong.argmax()], f"the {leaf.name} is outside {leaf.space}")
        return {leaf.name: columns[leaf.name].astype(leaf.dtype) for leaf in leaves}

    def _convert(self, batch: Any, rows: Array) -> Arrays:
        cells, names = self._cells, self._names
        ends = self._flags(batch, "end", rows)[:, 0] if "end" in names else np.zeros(len(rows), np.bool_)
        if "episode" in names:
            labels = cells.present(batch, names["episode"][0], rows).to_pylist()
            stream = np.array([self._episodes.setdefault(label, len(self._episodes)) for label in labels])
        else:
            over = ends | (self._flags(batch, "cut", rows)[:, 0] if "cut" in names else False)
            stream, self._ends = self._ends + np.cumsum(over) - over, self._ends + int(over.sum())
        earned = cells.numbers(batch, names["reward"], rows)[:, 0] if "reward" in names else np.zeros(len(rows))
        columns = self._observations(batch, rows) | {"flat_action": cells.numbers(batch, names["action"], rows)}
        if "mask" in names:
            columns["mask"] = self._flags(batch, "mask", rows)
        return columns | {"stream": stream, "row": rows, "ends": ends, "earned": earned.astype(np.float32)}

    def _agent(self, columns: Arrays) -> AgentSpec:
        actions, declared, agent = columns["flat_action"], self._settings.action_space, self._env
        if agent is None:
            seen = spaces.Box(-np.inf, np.inf, columns["observation"].shape[1:])
            space = declared.space(actions.shape[1]) if declared else _infer_actions(actions)
            if declared is None:
                logger.warning(
                    f"Actions are taken to be {space}. For use in an env, set dataset.action_space or `env`."
                )
            agent = AgentSpec.discover(seen, space, in_info="mask" in columns, has_method=False)
        if (given := columns["mask"].shape[1] if "mask" in columns else 0) != (
            wanted := agent.mask_size * bool(agent.mask)
        ):
            raise DatasetError(f"dataset.mask: gives {given} values a row, but the action mask has {wanted}.")
        return agent

    def read(self) -> Dataset:
        spool = Spool()
        for batch, rows in self._cells.batches([name for names in self._names.values() for name in names]):
            spool.append(self._convert(batch, rows))
        if not (logged := spool.rows):
            raise DatasetError(f"{self._cells.path} has no rows below its header.")
        columns = spool.columns()
        agent, following = self._agent(columns), link(columns["stream"])
        if len(early := np.flatnonzero(columns["ends"] & (following >= 0))):
            raise self._cells.fail(columns["row"][following[early[0]]], "its episode has already ended")
        # A termination needs no final observation, so its row is repeated. Any other last step has no known outcome.
        for rows in chunks(np.flatnonzero(columns["ends"] if "end" in self._names else following < 0), columns):
            spool.append({name: column[rows] for name, column in columns.items()})
        columns = spool.columns()
        columns |= _split(columns.pop("flat_action"), agent.action_leaves, "action")
        numbers, _ = columns.pop("row"), columns.pop("ends")
        check_actions(agent, columns, np.arange(logged), lambda row: f"{self._cells.path}, row {numbers[row]}")
        return Dataset(agent, linked(columns | {"terminated": np.arange(spool.rows) >= logged}))


def read_log(settings: DatasetSettings, env: AgentSpec | None) -> Dataset:
    """With an env, its spaces say what the columns mean."""
    try:
        return _Reader(settings, env).read()
    except (OSError, pa.ArrowException) as error:
        raise DatasetError(f"cannot read {settings.path[0]}: {error}") from None
