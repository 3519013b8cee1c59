"""Reads tables of logged steps as a dataset. A row holds an observation, the action taken, and what followed."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from gymnasium import spaces

from reinforge.core.errors import DatasetError, SettingsError
from reinforge.data.datasets import episodes, ordering, times, units
from reinforge.data.datasets.actions import action_space
from reinforge.data.datasets.disk import Dataset, DiskColumns, Tell, check_actions, chunks, linked, outside
from reinforge.data.datasets.final_observations import final_observations
from reinforge.data.datasets.layout import lay_out
from reinforge.data.datasets.settings import DatasetSettings
from reinforge.data.datasets.sheet import Sheet
from reinforge.data.table import link
from reinforge.spaces import AgentSpec
from reinforge.spaces.columns import Column, spelled
from reinforge.spaces.leaves import Array, Arrays, Leaf, Space, choices, leaves
from reinforge.spaces.named import unseen_word

_CLOCK = "clock/"


def _split(flat: Array, parts: Sequence[Leaf]) -> Arrays:
    """Splits rows of flat values among the leaves, in order."""
    ends = np.cumsum([math.prod(leaf.shape) for leaf in parts])
    return {
        leaf.name: part.reshape(-1, *leaf.shape) for leaf, part in zip(parts, np.split(flat, ends[:-1], 1), strict=True)
    }


def _observation_space(columns: Sequence[Column]) -> Space:
    """Returns one Box for all columns, or a Dict with an entry for each column if any of them holds words."""
    if not any(column.words for column in columns):
        return spaces.Box(-np.inf, np.inf, (sum(column.size for column in columns),))
    entries: list[tuple[str, Space]] = []
    for column in columns:
        if column.words:
            entries.append((column.name, spaces.Discrete(len(column.words))))
        else:
            entries.append((column.name, _observation_space([column])))
    return spaces.Dict(entries)


def _values(sheet: Sheet, name: str, column: Column, batch: Any, rows: Array, is_input: bool) -> Array:
    """Returns a column as numbers of shape [rows, values], with each word replaced by its index."""
    if column.words:
        words = sheet.cells.words(batch, name, rows)
        distinct = words.dictionary_encode()
        known = pc.index_in(pa.array(map(spelled, distinct.dictionary.to_pylist())), pa.array(column.words))
        indices = known.take(distinct.indices)
        if indices.null_count:
            at = pc.index(indices.is_null(), True).as_py()
            raise sheet.cells.fail(rows[at], unseen_word(column, words[at].as_py()))
        return np.asarray(indices.to_numpy(), np.float64)[:, None]
    values = sheet.cells.numbers(batch, name, rows, may_be_labels=is_input, unit=column.unit)
    if values.shape[1] != column.size:
        raise sheet.cells.fail(rows[0], f"'{name}' holds {values.shape[1]} values, where {column.size} should be")
    return values


def _check_probabilities(values: Array, agent: AgentSpec, where: ordering.Where) -> None:
    is_discrete = all(choices(leaf.space) for leaf in agent.action_leaves)
    wrong = (values <= 0) | ((values > 1 + 1e-6) & is_discrete)
    if wrong.any():
        problem = f"is {values[wrong.argmax()]:g}, but should be above 0"
        if is_discrete:
            problem += " and at most 1"
        raise DatasetError(f"{where(int(wrong.argmax()))}: the probability of the action that was taken {problem}.")


class _Reader:
    """Reads all files of a table dataset into columns on disk, and links their rows into episodes."""

    def __init__(self, settings: DatasetSettings, known: AgentSpec | None, tell: Tell) -> None:
        self._settings = settings
        self._known = known
        self._tell = tell
        if known:
            for leaf in known.observation_leaves:
                if leaf.whole:
                    problem = f"a table's columns cannot hold {leaf.whole.name}"
                    raise SettingsError(f"dataset: {problem}. A Minari dataset can.")
        self._sheets, self._columns = lay_out(settings, known, tell)
        if known:
            self._observation_space = known.observation_space
        else:
            self._observation_space = _observation_space(self._columns.observation)
        has_words = any(column.words for column in self._columns.observation)
        if known and not has_words:
            self._leaves = known.observation_leaves
        else:
            self._leaves = leaves(self._observation_space, "observation")
        self._labels: dict[tuple[str, ...], int] = {}
        first = self._sheets[0]
        is_one_piece = len(self._sheets) == 1 and not first.names.keys() & {"episode", "end", "cut"}
        is_new = known is None or known.columns is None
        if is_one_piece and is_new and settings.reward and settings.end is None and not settings.one_step:
            raise DatasetError(
                f"nothing separates the episodes of {settings.path[0]}. If each row is a decision of its own, set "
                "dataset.one_step=true. If all rows are one long process, set dataset.end=false."
            )
        head = first.head
        amounts = first.names.keys() & {"reward", "probability"}
        self._units = {setting: units.unit_of(head.column(first.names[setting][0])) for setting in amounts}
        self._time = None
        if settings.time:
            name = first.names["time"][0]
            self._time = times.clock_of(first.cells, name, head.column(name))
        # If `time` is not set, columns that look like a time are used to check that the rows are in order.
        self._clocks = []
        if settings.time is None and not settings.one_step:
            likely = [name for name in head.schema.names if times.looks_like_time(name, head.column(name))]
            self._clocks = [times.clock_of(first.cells, name, head.column(name)) for name in likely]

    def _read(self, sheet: Sheet, setting: str, batch: Any, rows: Array, names: Sequence[str] = ()) -> Array:
        names = names or sheet.names[setting]
        columns = getattr(self._columns, setting, None) or [Column(name=names[0], unit=self._units.get(setting, ""))]
        is_input = setting in ("observation", "action")
        pairs = zip(names, columns, strict=False)
        values = np.concatenate([_values(sheet, name, column, batch, rows, is_input) for name, column in pairs], 1)
        if setting not in ("end", "cut", "mask"):
            return values
        wrong = ((values != 0) & (values != 1)).any(1)
        if wrong.any():
            raise sheet.cells.fail(rows[wrong.argmax()], f"`{setting}` should be true or false, or 1 or 0")
        return values.astype(np.bool_)

    def _observations(self, sheet: Sheet, batch: Any, rows: Array, names: Sequence[str] = ()) -> Arrays:
        columns = _split(self._read(sheet, "observation", batch, rows, names), self._leaves)
        for leaf in self._leaves:
            # Floats may leave their bounds, as they may when training online.
            if leaf.dtype.kind == "f":
                continue
            wrong = outside(leaf, columns[leaf.name])
            if wrong.any():
                raise sheet.cells.fail(rows[wrong.argmax()], f"the {leaf.name} is outside {leaf.space}")
        return {leaf.name: columns[leaf.name].astype(leaf.dtype) for leaf in self._leaves}

    def _times(self, sheet: Sheet, batch: Any, rows: Array) -> Arrays:
        if self._time is None:
            found = {}
            for clock in self._clocks:
                found[_CLOCK + clock.name] = np.full((len(rows), 3), np.nan)
                if clock.name in batch.schema.names:
                    found[_CLOCK + clock.name] = clock.unit * times.readings(sheet.cells, batch.column(clock.name))
            return found
        name = sheet.names["time"][0]
        column = sheet.cells.present(batch, name, rows)
        readings = self._time.unit * times.readings(sheet.cells, column)
        wrong = np.isnan(readings).all(1)
        if wrong.any():
            problem = f"'{name}' holds {column[int(wrong.argmax())].as_py()!r}"
            raise sheet.cells.fail(
                rows[wrong.argmax()], f"{problem}, but should hold numbers, or dates like 2024-01-31"
            )
        return {"time": readings}

    def _convert(self, sheet: Sheet, batch: Any, rows: Array) -> Arrays:
        def read(setting: str, dtype: type) -> Array:
            if setting not in sheet.names:
                return np.zeros(len(rows), dtype)
            return self._read(sheet, setting, batch, rows)[:, 0].astype(dtype)

        columns = {"row": rows, "ends": read("end", np.bool_), "cut": read("cut", np.bool_)}
        if "termina" not in str(self._settings.end).lower():
            # A column such as `done` is true at both kinds of end.
            columns["ends"] &= ~columns["cut"]
        if "episode" in sheet.names:
            parts = [sheet.cells.words(batch, name, rows).to_pylist() for name in sheet.names["episode"]]
            labels = zip(*parts, strict=True)
            columns["stream"] = np.array([self._labels.setdefault(label, len(self._labels)) for label in labels])
        columns["earned"] = read("reward", np.float32)
        columns |= self._observations(sheet, batch, rows) | {"flat_action": self._read(sheet, "action", batch, rows)}
        if "probability" in sheet.names:
            columns["probability"] = read("probability", np.float64)
            if self._units["probability"] == "%":
                columns["probability"] /= 100
        if "mask" in sheet.names:
            columns["mask"] = self._read(sheet, "mask", batch, rows)
        return columns | self._times(sheet, batch, rows)

    def _agent(self, columns: Arrays) -> AgentSpec:
        agent = self._known
        if agent is None or self._settings.action_space:
            space = action_space(self._settings, self._columns.action, columns["flat_action"], self._tell)
            agent = AgentSpec.discover(self._observation_space, space, in_info="mask" in columns, has_method=False)
        given = columns["mask"].shape[1] if "mask" in columns else 0
        wanted = agent.mask_size if agent.mask else 0
        if given != wanted:
            raise DatasetError(f"dataset.mask: gives {given} values a row, but the action mask has {wanted}.")
        before = self._known.columns if self._known else None
        # With categories, column names are the keys of the spaces, so the names that the policy learned are kept.
        if before and before.words:
            return agent.with_columns(before)
        return agent.with_columns(self._columns)

    def _place(self, columns: Arrays) -> ordering.Where:
        files = columns["file"]
        rows = columns["row"]
        return lambda at: f"{self._settings.path[files[at]]}, row {rows[at]}"

    def _in_episodes(self, disk_columns: DiskColumns) -> tuple[DiskColumns, Array]:
        """Returns the rows sorted by time within each episode, and each row's episode."""
        if self._settings.one_step:
            return disk_columns, np.arange(disk_columns.rows)
        columns = disk_columns.columns()
        where = self._place(columns)
        clock = self._time
        if clock:
            readings = ordering.possible_readings(columns.pop("time"), clock.name, where)
        else:
            readings = []
        files = episodes.Files(
            self._settings,
            columns["file"],
            columns["ends"] | columns["cut"],
            readings[0] if clock else None,
            bool(clock and clock.is_time_of_day),
            self._tell,
        )
        # Without episode labels, the end flags separate episodes only after the rows are in order.
        is_labelled = "stream" in columns
        has_ends = bool(self._sheets[0].names.keys() & {"end", "cut"})
        if is_labelled:
            groups = files.by_label(columns["stream"])
        else:
            groups = files.joined(has_ends)
        if clock:
            written = readings[0]
            if clock.is_time_of_day:
                readings = [ordering.past_midnight(readings[0], groups, clock.name, where)]
            elif not clock.is_certain:
                ordering.refuse_wrapping(readings[0], groups, columns["file"], clock.name, where)
            order = ordering.in_time(readings, groups, clock.name, where)
            if not clock.is_time_of_day:
                columns["is_latest"] = written == written.max()
            disk_columns = DiskColumns()
            for rows in chunks(order, columns):
                disk_columns.append({name: column[rows] for name, column in columns.items()})
            columns = disk_columns.columns()
            groups = groups[order]
        if is_labelled:
            stream = groups
        else:
            stream = episodes.by_ends(columns["ends"] | columns["cut"], groups)
        if clock:
            ordering.refuse_ties(written[order], stream, clock.name, self._place(columns))
        return disk_columns, stream

    def _check_order(self, columns: Arrays, following: Array, where: ordering.Where) -> None:
        over = columns["ends"] | columns["cut"]
        early = np.flatnonzero(over & (following >= 0))
        if len(early):
            problem = f"{where(following[early[0]])}: its episode has already ended."
            if not self._settings.time:
                problem += " If the rows are not in the order of time, set dataset.time."
            raise DatasetError(problem)
        # Without labels, ends come last whatever the order.
        ends_come_last = "stream" in columns and bool(over[following[following >= 0]].any())
        clocks = {clock: columns[_CLOCK + clock.name] for clock in self._clocks}
        ordering.check_file_order(clocks, following, ends_come_last, where, self._tell)

    def _unfinished(self, columns: Arrays, stream: Array, terminates: Array) -> Array:
        """Where ends are marked, any episode without a mark is open. Otherwise only those that come last may be."""
        if not columns["cut"].any() and stream.max() < len(self._sheets):
            # A file that is one episode was not stopped within it.
            last_rows = np.arange(0)
        elif columns["cut"].any() or columns["ends"].any():
            last_rows = np.arange(len(stream))
        else:
            order = np.lexsort((columns["row"], columns["file"]))
            last_rows = order[np.diff(columns["file"][order], append=-1) != 0]
            if "is_latest" in columns:
                last_rows = np.append(last_rows, np.flatnonzero(columns["is_latest"]))
        return episodes.unfinished(stream, terminates | columns["cut"], last_rows)

    def _append_finals(self, disk_columns: DiskColumns, last: Array, following: Array) -> Array:
        """Adds a row for the observation after each of these last steps, and returns those that have one."""

        def read(sheet: Sheet, batch: Any, rows: Array) -> Arrays:
            return self._observations(sheet, batch, rows, batch.schema.names)

        columns = disk_columns.columns()
        last, finals = final_observations(last, following, self._sheets, self._columns.observation, columns, read)
        for part in chunks(np.arange(len(last)), columns):
            added = {name: column[last[part]] for name, column in columns.items()}
            added |= {name: column[part] for name, column in finals.items()}
            added["earned"] = np.full(len(part), np.nan)
            if "mask" in added:
                # The last step's mask says nothing about the state after it.
                added["mask"] = np.ones_like(added["mask"])
            disk_columns.append(added)
        return last

    def read(self) -> Dataset:
        disk_columns = DiskColumns()
        for file, sheet in enumerate(self._sheets):
            for batch, rows in sheet.cells.batches(sheet.used, [clock.name for clock in self._clocks]):
                disk_columns.append(self._convert(sheet, batch, rows) | {"file": np.full(len(rows), file, np.int32)})
        disk_columns, stream = self._in_episodes(disk_columns)
        columns = disk_columns.columns()
        logged = disk_columns.rows
        following = link(stream)
        where = self._place(columns)
        self._check_order(columns, following, where)
        agent = self._agent(columns)
        terminates = columns["ends"]
        if self._settings.end is None or self._settings.one_step:
            terminates = (following < 0) & ~columns["cut"]
        unfinished = self._unfinished(columns, stream, terminates)
        continued = self._append_finals(disk_columns, np.flatnonzero((following < 0) & ~terminates), following)
        # A termination needs no final observation, so a copy of its row serves as the final row.
        repeated = np.flatnonzero(terminates)
        for rows in chunks(repeated, columns):
            disk_columns.append({name: column[rows] for name, column in columns.items()})
        columns = disk_columns.columns()
        names = "earned", "mask", "probability", *(leaf.name for leaf in self._leaves)
        kept = {name: columns[name] for name in names if name in columns}
        if "probability" in kept:
            _check_probabilities(kept["probability"][:logged], agent, where)
        kept |= _split(columns["flat_action"], agent.action_leaves)
        check_actions(agent, kept, np.arange(logged), where)
        kept |= {
            "stream": np.concatenate([stream, stream[continued], stream[repeated]]),
            "unfinished": np.concatenate([unfinished, unfinished[continued], unfinished[repeated]]),
            "terminated": np.arange(disk_columns.rows) >= logged + len(continued),
        }
        return Dataset(agent, linked(kept))


def read_log(settings: DatasetSettings, known: AgentSpec | None, tell: Tell) -> Dataset:
    """Reads a table dataset. `known` has the spaces of an env or an earlier policy, which say what the columns mean."""
    try:
        return _Reader(settings, known, tell).read()
    except pa.ArrowException as error:
        raise DatasetError(f"cannot read {', '.join(settings.path)}: {error}") from None
