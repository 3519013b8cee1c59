"""The SQLite file in which a server logs its decisions, and which is read as a dataset."""

import hashlib
import json
import sqlite3
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import groupby
from logging import WARNING
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from reinforge.core.errors import DatasetError, InputError
from reinforge.data.datasets.disk import Dataset, DiskColumns, Tell, linked
from reinforge.data.table import Table
from reinforge.spaces import AgentSpec, ObservationReader, SpaceViolation
from reinforge.spaces.leaves import Arrays
from reinforge.spaces.masks import MaskReader
from reinforge.spaces.named import observation_in_space

_SCHEMA = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
CREATE TABLE IF NOT EXISTS about (format INTEGER, agent TEXT);
CREATE TABLE IF NOT EXISTS decisions (
    number INTEGER PRIMARY KEY, id TEXT UNIQUE, episode TEXT, version TEXT, observation TEXT, action_mask TEXT,
    action TEXT, probability REAL, truncated INTEGER, terminated INTEGER, time REAL, reward REAL
);
CREATE INDEX IF NOT EXISTS by_episode ON decisions (episode);
"""
_FORMAT = 1
_EPISODES_TOGETHER = 128
_MOST_LACKING = 0.05


class UnknownDecision(InputError):
    """A reward names a decision that the log does not have."""


class Entry(NamedTuple):
    """One decision, as a server hands it to the log."""

    id: str
    episode: str | None
    """A decision without one is an episode by itself."""
    version: str
    observation: Any
    action_mask: Any
    action: dict[str, Any] | None
    """It is None for the final observation of an episode that was truncated."""
    probability: float | None


class Outcome(NamedTuple):
    """The reward that a decision earned, and whether it ended its episode."""

    decision: str
    reward: float
    terminated: bool = False


@contextmanager
def _failing_as(problem: str) -> Iterator[None]:
    try:
        yield
    except sqlite3.Error as error:
        raise DatasetError(f"{problem}: {error}.") from None


def _agent_of(database: sqlite3.Connection, path: str | Path) -> AgentSpec | None:
    for number, text in database.execute("SELECT format, agent FROM about").fetchall():
        if number != _FORMAT:
            raise DatasetError(f"{path} has format {number}, and this Reinforge reads {_FORMAT}. Upgrade Reinforge.")
        return AgentSpec(**json.loads(text))
    return None


def misfit(logged: AgentSpec, other: AgentSpec) -> str | None:
    """Returns why the decisions of two policies cannot be in one dataset, or None if they can."""
    difference = logged.difference(other)
    if difference is None and logged.columns != other.columns:
        return "the columns differ"
    return difference


class DecisionLog:
    """Appends to a log. Whatever `write` has returned from survives the death of the process."""

    def __init__(self, path: Path, agent: AgentSpec) -> None:
        self._path = path
        self._reader = ObservationReader(agent)
        with _failing_as(f"cannot log to {path}"):
            database = sqlite3.connect(path, check_same_thread=False)
            self._database = database
            database.executescript(_SCHEMA)
            logged = _agent_of(database, path)
            if logged is None:
                spaces = agent.model_dump_json(exclude={"learned_from"})
                with database:
                    database.execute("INSERT INTO about VALUES (?, ?)", (_FORMAT, spaces))
                return
            difference = misfit(logged, agent)
            if difference:
                raise DatasetError(f"{path} is the log of another kind of policy, as {difference}.")

    def check(self, observation: Any, mask: Any, is_final: bool) -> None:
        """Raises unless the log could be read again. An actor takes more, such as sets of other sizes."""
        try:
            self._reader.read(observation_in_space(self._reader.spec, observation), {"action_mask": mask}, is_final)
        except SpaceViolation as error:
            raise InputError(f"the log needs whole observations, as in training, but {error}") from None

    def write(self, entries: Sequence[Entry], outcomes: Sequence[Outcome]) -> None:
        """Writes all of it or nothing. An outcome replaces any earlier reward of its decision."""
        rows = [
            (
                entry.id,
                entry.episode or entry.id,
                entry.version,
                json.dumps(entry.observation),
                json.dumps(entry.action_mask),
                json.dumps(entry.action),
                entry.probability,
                entry.action is None,
                not entry.episode,
                time.time(),
            )
            for entry in entries
        ]
        with _failing_as(f"cannot log to {self._path}"), self._database as database:
            database.executemany("INSERT INTO decisions VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, NULL)", rows)
            for outcome in outcomes:
                self._credit(outcome)

    def _credit(self, outcome: Outcome) -> None:
        change = "UPDATE decisions SET reward = ?, terminated = terminated OR ? WHERE id = ? AND NOT truncated"
        if not self._database.execute(change, (outcome.reward, outcome.terminated, outcome.decision)).rowcount:
            raise UnknownDecision(f"the log has no decision {outcome.decision!r:.80}")
        later = """
            SELECT 1 FROM decisions AS own JOIN decisions AS later USING (episode)
            WHERE own.id = ? AND later.number > own.number AND NOT later.truncated
        """
        if outcome.terminated and self._database.execute(later, (outcome.decision,)).fetchone():
            raise InputError(f"the decision {outcome.decision!r} cannot have terminated its episode, which went on")

    def episode_of(self, decision: str) -> str:
        with _failing_as(f"cannot read {self._path}"):
            return str(self._database.execute("SELECT episode FROM decisions WHERE id = ?", (decision,)).fetchone()[0])

    def close(self) -> None:
        """Leaves all rows in the file itself. Closing alone would not, while another process reads it."""
        with _failing_as(f"cannot log to {self._path}"), closing(self._database):
            self._database.execute("PRAGMA wal_checkpoint(TRUNCATE)")


class _Read(NamedTuple):
    row: sqlite3.Row
    reward: float | None
    terminated: bool
    """Whether it stands for the final row of a terminated episode."""


class _Episode(NamedTuple):
    rows: list[_Read]
    stream: int
    log: int
    number_in_log: int
    unfinished: bool
    """Whether it is still open, or lacks a reward."""


def _known(episode: list[sqlite3.Row], missing_reward: float | None) -> list[_Read]:
    """Returns the rows up to the first whose outcome is unknown."""
    rows = []
    for row in episode:
        if row["reward"] is None and not row["truncated"]:
            reward = missing_reward
        else:
            reward = row["reward"]
        rows.append(_Read(row, reward, False))
        if reward is None:
            break
        # Clients that leave send no end. Without one, nothing would be learned from the decision that they left after.
        is_abandoned = missing_reward is not None and row is episode[-1]
        if row["terminated"] or is_abandoned:
            return [*rows, _Read(row, None, True)]
    if len(rows) > 1 or rows[0].reward is not None:
        return rows
    return []


def _lacking(episode: list[sqlite3.Row]) -> int:
    """Counts the decisions without a reward. The latest of an episode in progress gets its own with the next step."""
    is_in_progress = len(episode) > 1 and not episode[-1]["terminated"]
    if is_in_progress:
        episode = episode[:-1]
    return sum(row["reward"] is None and not row["truncated"] for row in episode)


def _columns(agent: AgentSpec, episodes: list[_Episode], path: str) -> Arrays:
    reads = [read for episode in episodes for read in episode.rows]
    reader = ObservationReader(agent)
    columns = reader.allocate(len(reads))
    columns |= {leaf.name: np.empty((len(reads), *leaf.shape), leaf.dtype) for leaf in agent.action_leaves}
    for at, (row, *_) in enumerate(reads):
        try:
            observation, mask, action = (json.loads(row[name]) for name in ("observation", "action_mask", "action"))
            reader.write(columns, at, observation_in_space(agent, observation), {"action_mask": mask}, action is None)
            for leaf in agent.action_leaves:
                column = columns[leaf.name]
                if action is None:
                    column[at] = column[at - 1]
                else:
                    column[at] = np.reshape(action[leaf.name], leaf.shape)
        except (SpaceViolation, ValueError, KeyError, TypeError) as error:
            raise DatasetError(f"{path}, decision {row['id']}: {error}.") from None
    if agent.mask:
        columns["mask"] = MaskReader(agent).filled(columns["mask"])
    lengths = [len(episode.rows) for episode in episodes]
    for name in ("stream", "log", "number_in_log", "unfinished"):
        columns[name] = np.repeat([getattr(episode, name) for episode in episodes], lengths)
    probabilities = [1 if read.row["truncated"] else read.row["probability"] for read in reads]
    return columns | {
        "earned": np.array([read.reward for read in reads], np.float32),
        "probability": np.array(probabilities, np.float64),
        "terminated": np.array([read.terminated for read in reads]),
    }


@contextmanager
def _opened(path: str) -> Iterator[sqlite3.Connection]:
    address = f"{Path(path).absolute().as_uri()}?mode=ro"
    with _failing_as(f"cannot read {path}"), closing(sqlite3.connect(address, uri=True)) as database:
        database.row_factory = sqlite3.Row
        yield database


def digest_of_episodes(paths: Sequence[str], counts: Sequence[int]) -> str:
    """Returns a digest of the ids of each log's first episodes, which stays the same while the logs grow."""
    digest = hashlib.sha256()
    query = "SELECT episode FROM decisions GROUP BY episode ORDER BY min(number) LIMIT ?"
    for path, count in zip(paths, counts, strict=False):
        with _opened(path) as database:
            for (episode,) in database.execute(query, (count,)):
                digest.update(episode.encode())
    return digest.hexdigest()[:16]


def _account_for_rewards(counts: Counter[str], missing_reward: float | str | None, tell: Tell) -> None:
    """Raises if many rewards are missing, as they are where only successes are reported."""
    decisions = counts["decisions"]
    if not counts["used"]:
        raise DatasetError(f"none of the {decisions:,} decisions has a known outcome. Send rewards to POST /rewards.")
    if missing_reward is None and counts["lacking"] > _MOST_LACKING * decisions:
        raise DatasetError(
            f"{counts['lacking']:,} of {decisions:,} decisions have no reward. If no reward means 0, set "
            "dataset.missing_reward=0. If they are only late, whatever their size, set dataset.missing_reward=skip."
        )
    if counts["used"] < decisions:
        left_out = decisions - counts["used"]
        tell(WARNING, f"{left_out:,} of {decisions:,} decisions are left out, as an outcome is not known yet.")


def _refuse_unended(table: Table) -> None:
    """Raises if much of the reward came with the last decisions of episodes that lack an end, as a final score does."""
    lost = np.nansum(np.abs(table["last_reward"]))
    total = lost + np.abs(table["reward"]).sum()
    if lost > _MOST_LACKING * total:
        raise DatasetError(
            f"{lost / total:.0%} of the reward cannot be learned from, as it is the last of episodes that have not "
            "ended. Send the last reward with `terminated`. If they are over, set dataset.missing_reward=0. If they "
            "go on, set dataset.missing_reward=skip."
        )


def _refuse_copies(paths: Sequence[str]) -> None:
    """Raises if a log is a copy of another, even an earlier one. Held-out episodes would be learned from."""
    by_first: dict[str, str] = {}
    for path in paths:
        with _opened(path) as database:
            first = database.execute("SELECT id FROM decisions ORDER BY number LIMIT 1").fetchone()
        if first is None:
            continue
        if first["id"] in by_first:
            raise DatasetError(f"{by_first[first['id']]} and {path} hold the same decisions. List only the newer one.")
        by_first[first["id"]] = path


def read_decision_logs(paths: Sequence[str], tell: Tell, missing_reward: float | str | None = None) -> Dataset:
    """Reads logs as one dataset. `missing_reward` is the dataset setting of that name."""
    if isinstance(missing_reward, str):
        assumed = None
    else:
        assumed = missing_reward
    disk = DiskColumns()
    agents: list[AgentSpec] = []
    counts: Counter[str] = Counter()
    for log, path in enumerate(paths):
        with _opened(path) as database:
            agent = _agent_of(database, path)
            if agent is None:
                raise DatasetError(f"{path} is no log of `reinforge serve`.")
            if agents:
                difference = misfit(agents[0], agent)
                if difference:
                    raise DatasetError(f"{path} does not fit {paths[0]}, as {difference}.")
            agents.append(agent)
            waiting: list[_Episode] = []
            found = database.execute("SELECT * FROM decisions ORDER BY min(number) OVER (PARTITION BY episode), number")
            for number, (_, own) in enumerate(groupby(found, lambda row: row["episode"])):
                episode = list(own)
                known = _known(episode, assumed)
                if known:
                    last = known[-1]
                    is_whole = last.terminated or last.row["truncated"]
                    waiting.append(_Episode(known, counts["episodes"], log, number, not is_whole))
                counts["episodes"] += 1
                counts["decisions"] += sum(not row["truncated"] for row in episode)
                counts["lacking"] += _lacking(episode)
                counts["used"] += sum(read.reward is not None for read in known)
                if len(waiting) >= _EPISODES_TOGETHER:
                    disk.append(_columns(agent, waiting, path))
                    waiting = []
            if waiting:
                disk.append(_columns(agent, waiting, path))
    _refuse_copies(paths)
    _account_for_rewards(counts, missing_reward, tell)
    columns = disk.columns()
    unknown = np.isnan(columns["probability"])
    if unknown.any():
        if (columns["probability"][~unknown] != 1).any():
            tell(WARNING, "Some continuous actions were served without --explore, so the log has no probabilities.")
        del columns["probability"]
    if missing_reward == "skip":
        columns["skipped"] = columns.pop("unfinished")
    table = linked(columns)
    if missing_reward is None:
        _refuse_unended(table)
    return Dataset(agents[0], table)
