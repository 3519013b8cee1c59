"""The `dataset` setting."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from gymnasium import spaces
from pydantic import BeforeValidator, Field, model_validator

from reinforge.core.settings import Count, Natural, Settings, listed
from reinforge.data.datasets import frames
from reinforge.spaces.leaves import Space


def _listed(given: Any) -> Any:
    return tuple(map(str, listed(given)))


def _paths(given: Any) -> Any:
    paths = list(map(frames.named, listed(given)))
    for path in paths:
        if not isinstance(path, str | PathLike | int):
            kinds = "a path, or a data frame of pandas, polars or pyarrow"
            raise ValueError(f"should be {kinds}, but is of type {type(path).__name__}")
    return _listed(paths)


Names = Annotated[tuple[str, ...], BeforeValidator(_listed), Field(min_length=1)]
Paths = Annotated[tuple[str, ...], BeforeValidator(_paths), Field(min_length=1)]
TABLE_SUFFIXES = {".csv", ".tsv", ".txt", ".parquet", ".pq"}
JSON_SUFFIXES = {".json", ".jsonl", ".ndjson"}
CONVERSATION_SETTINGS = {"path", "validation", "seed", "observation", "action", "min_return"}
LOG_SUFFIX = ".sqlite"
_COMPRESSIONS = {".gz", ".bz2", ".zst", ".lz4"}
_ARCHIVES = {".zip", ".xz", ".7z", ".xlsx", ".xls", ".ods"}


def format_suffix(path: str | Path) -> str:
    """Returns the suffix in lower case, and for a compressed file the one before that."""
    if Path(path).suffix in _COMPRESSIONS:
        path = Path(path).stem
    return Path(path).suffix.lower()


def _is_table(path: str) -> bool:
    return format_suffix(path) in TABLE_SUFFIXES


class ActionSpace(Settings):
    """The action space of a table: `n` choices counted from `start`, or continuous values from `low` to `high`."""

    n: Count | None = None
    """The number of choices in each action column, for discrete actions."""
    start: int = 0
    """The lowest choice, for discrete actions."""
    low: float | None = None
    """The lower bound of continuous actions."""
    high: float | None = None
    """The upper bound of continuous actions."""

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if self.n is None:
            is_valid = self.low is not None and self.high is not None and self.low < self.high and not self.start
        else:
            is_valid = self.low is None and self.high is None
        if not is_valid:
            raise ValueError("should be {n: ..., start: ...}, or {low: ..., high: ...} with low below high")
        return self

    def space(self, columns: int) -> Space:
        """Returns the space of actions with this many columns."""
        if self.low is not None and self.high is not None:
            return spaces.Box(self.low, self.high, (columns,))
        assert self.n is not None
        if columns == 1:
            return spaces.Discrete(self.n, start=self.start)
        return spaces.MultiDiscrete([self.n] * columns, start=[self.start] * columns)


class DatasetSettings(Settings):
    """Where recorded experience is found, and which columns of a table hold what."""

    path: Paths
    """A Minari id or folder, a CSV or Parquet file, a data frame, or a log of `serve`. A language model takes
    conversations, also as JSON lines. A list may hold several of one kind.
    """
    validation: float = Field(0.1, ge=0, lt=1)
    """The fraction of episodes that is held out for the validation loss."""
    seed: Natural | None = None
    """The seed that picks those episodes. Default: the run's."""
    episode: str | tuple[str, ...] | None = "episode"
    """The table column, or columns, that label each row's episode. If null, one starts with each file and end."""
    one_step: bool = False
    """Whether each row of a table is a decision of its own, which then needs no `episode` and no `end`."""
    continued: bool | None = None
    """Whether an episode that one table leaves unfinished goes on in the next. Default: what labels and `time` show."""
    time: str | Literal[False] | None = None
    """The table column that orders an episode's rows. Default: the file's order, which `false` leaves unchecked."""
    observation: Names = ("obs*",)
    """The table columns that form the observation, as names or as patterns with `*`."""
    action: Names = ("action",)
    """The table columns that form the action, as names or as patterns with `*`."""
    categories: Names | None = None
    """The observation and action columns that hold labels, even numbers. Default: those of words or hashes."""
    reward: str | None = "reward"
    """The table column with the reward that followed the row's action. It may be null for BC and GAIL."""
    missing_reward: float | Literal["skip"] | None = None
    """A server's reward where none came, or `skip`. A number also ends open episodes. Needed if over 5% lack one."""
    end: str | Literal[False] | None = "terminated"
    """The table column that is true where the episode terminated. If null, all do unless cut. If false, none does."""
    cut: str | None = None
    """The table column that is true where the episode was truncated. Default: `truncated`, if there is one."""
    agents: Names | None = None
    """The agents whose episodes are used from a multi-agent Minari dataset, as names or patterns. Default: all."""
    mask: Names | None = None
    """The table columns that form the action mask, with 1 or true for a legal action."""
    probability: str | None = None
    """The table column with the probability, or density, that the logging policy gave its action. Estimates use it."""
    action_space: ActionSpace | None = None
    """The action space of a table that has no `env`. Default: the range of its actions, discrete if all are whole."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark in a table's text. Default: a comma if the first rows have one that cannot group thousands."""
    min_return: float | None = None
    """For conversations, the least `return` of those that are used."""

    @property
    def is_table(self) -> bool:
        return any(map(_is_table, self.path))

    @property
    def is_log(self) -> bool:
        """Whether `serve` wrote it."""
        return any(path.endswith(LOG_SUFFIX) for path in self.path)

    @property
    def is_json(self) -> bool:
        return any(format_suffix(path) in JSON_SUFFIXES for path in self.path)

    def is_default(self, setting: str) -> bool:
        return bool(getattr(self, setting) == type(self).model_fields[setting].default)

    @model_validator(mode="after")
    def _applicable(self) -> Self:
        packed = [path for path in self.path if Path(path).suffix.lower() in _ARCHIVES and not Path(path).is_dir()]
        if packed:
            raise ValueError(f"cannot read {packed[0]}. Save it as .csv, .csv.gz, .csv.bz2, .csv.zst or .parquet")
        others = [path for path in self.path if not path.endswith(LOG_SUFFIX)]
        if self.is_log and others:
            raise ValueError(f"lists a log of `serve`, which does not mix with {others[0]}")
        if not self.is_log:
            self.refuse_changed(["missing_reward"], "applies only to a log of `serve`")
        if self.is_log or self.is_table:
            self.refuse_changed(["agents"], "applies only to a Minari dataset")
        if self.is_json:
            return self
        if not self.is_table:
            self.refuse_changed(
                type(self).model_fields.keys() - {"path", "validation", "seed", "agents", "missing_reward"},
                "applies only to a table",
            )
            return self
        others = [path for path in self.path if not _is_table(path)]
        if others:
            raise ValueError(f"lists tables, but {others[0]} is none. Tables and Minari datasets do not mix")
        if self.one_step:
            named = [setting for setting in ("episode", "end", "cut", "time", "continued") if getattr(self, setting)]
            self.refuse_changed(named, "does not apply with one_step, where each row is an episode")
        return self


def _by_path(given: Any) -> Any:
    if isinstance(given, Mapping | DatasetSettings | int | None):
        return given
    return {"path": given}


AnyDataset = Annotated[DatasetSettings | None, BeforeValidator(_by_path)]
