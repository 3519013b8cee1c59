"""Reads and writes Minari datasets with the Minari library."""

import json
import os
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Tuple

from reinforge.core.errors import DatasetError, SettingsError
from reinforge.core.extras import need
from reinforge.core.files import move
from reinforge.core.machine import require_room
from reinforge.data.datasets.disk import Dataset, DiskColumns, check_actions, linked
from reinforge.data.datasets.json_leaves import read_values, stored_observations, stored_space
from reinforge.spaces import AgentSpec, ObservationReader, SpaceViolation
from reinforge.spaces.collections import read_each
from reinforge.spaces.leaves import Arrays, Simplex, nest, varies, wholes
from reinforge.spaces.masks import MaskReader
from reinforge.spaces.spec import mask_in
from reinforge.spaces.values import conform, pick

# The exact spaces are stored under this key, since Minari stores a Simplex as a Box and every Discrete as int64.
_SPEC_KEY = "reinforge_spaces"
# A generous bound on what HDF5 adds to each array.
_BYTES_FOR_METADATA = 2**14
_EPISODES_AT_ONCE = 128
_ARROW_BATCH_ROWS = 2**15


def _open(name: str) -> Any:
    minari = need("minari", "offline", "a Minari dataset")
    places = [Path(name), Path(name, "data"), minari.storage.get_dataset_path(name) / "data"]
    folder = next((place for place in places if (place / "metadata.json").is_file()), None)
    if folder is None:
        raise DatasetError(
            f"{name} is no Minari folder, no local Minari id, and no .csv or .parquet file. "
            f"A hosted dataset is fetched with `minari download {name}`."
        )
    return minari.dataset.minari_storage.MinariStorage.read(folder)


def _episodes(storage: Any, agents: Sequence[str] | None, count: int | None = None) -> Iterator[dict[str, Any]]:
    wanted = list(range(storage.total_episodes))[:count]
    if agents:
        names = [metadata.get("agent", "") for metadata in storage.get_episode_metadata(wanted)]
        wanted = [index for index in wanted if any(fnmatchcase(names[index], pattern) for pattern in agents)]
    for start in range(0, len(wanted), _EPISODES_AT_ONCE):
        indices = wanted[start : start + _EPISODES_AT_ONCE]
        if storage.FORMAT != "hdf5" and any(_is_long(own) for own in storage.get_episode_metadata(indices)):
            yield from (_whole_arrow_episode(storage, index) for index in indices)
        else:
            yield from storage.get_episodes(indices)


def _is_long(metadata: Mapping[str, Any]) -> bool:
    return bool(metadata.get("total_steps", 0) >= _ARROW_BATCH_ROWS)


def _whole_arrow_episode(storage: Any, index: int) -> dict[str, Any]:
    """Reads an episode whose file has several batches of rows. Minari would take each of them for an episode."""
    decoding = need("minari.dataset._storages.arrow_storage", "offline", "a Minari dataset")
    folder = Path(storage.data_path, str(index))
    stored = decoding.ds.dataset(folder, format=storage.FORMAT, ignore_prefixes=["_", ".", "metadata.json"]).to_table()
    columns = {name: stored[name].combine_chunks() for name in stored.column_names}
    steps = {name: np.asarray(columns[name])[:-1] for name in ("rewards", "terminations", "truncations")}
    if steps["truncations"][:-1].any():
        raise ValueError(f"the rows of episode {index} were written out of order")
    return steps | {
        "id": index,
        "observations": decoding._decode_space(
            storage.observation_space, columns["observations"], storage.jpeg_encoding
        ),
        "actions": decoding._decode_space(storage.action_space, columns["actions"][:-1], storage.jpeg_encoding),
        "infos": decoding._decode_info(columns["infos"]) if "infos" in columns else {},
    }


def _agent_of(storage: Any) -> AgentSpec:
    stored = storage.metadata.get(_SPEC_KEY)
    if stored:
        return AgentSpec(**json.loads(stored))
    in_info = storage.total_episodes > 0 and mask_in(next(_episodes(storage, None, 1))["infos"]) is not None
    return AgentSpec.discover(storage.observation_space, storage.action_space, in_info=in_info, has_method=False)


def _masks(agent: AgentSpec, episode: Mapping[str, Any], rows: int) -> np.ndarray:
    def flat(given: Any) -> list[np.ndarray]:
        if isinstance(given, Mapping):
            # An hdf5 file gives a tuple back as a dict.
            keys = sorted(given, key=lambda key: (len(key), key))
            if not isinstance(agent.action_space, Tuple):
                declared = list(getattr(agent.action_space, "spaces", ()))
                if set(declared) == set(given):
                    keys = declared
            given = [given[key] for key in keys]
        if isinstance(given, tuple | list):
            return [part for inner in given for part in flat(inner)]
        return [np.reshape(given, (len(given), -1))]

    if agent.mask_path:
        given = pick(episode["observations"], agent.mask_path)
    else:
        given = mask_in(episode["infos"])
    if given is not None:
        masks = np.concatenate(flat(given), 1)
    else:
        masks = np.zeros((0, 0))
    if masks.shape != (rows, agent.mask_size):
        raise SpaceViolation(f"the action masks have shape {masks.shape}, not {(rows, agent.mask_size)}")
    return masks.astype(np.bool_)


def _rows(agent: AgentSpec, reader: ObservationReader, episode: Mapping[str, Any]) -> Arrays:
    """Converts one Minari episode into rows.

    If the final observation is missing, the last step is whole after a termination, which needs none. Otherwise only
    its reward is known.
    """
    steps = len(episode["rewards"])
    terminated = bool(np.any(episode["terminations"][-1:]))
    seen = len(pick(episode["observations"], reader.leaves[0].path))
    if seen not in (steps, steps + 1):
        raise SpaceViolation(f"it has {seen} observations for {steps} steps")
    if np.any(episode["terminations"][:-1]):
        raise SpaceViolation("it goes on after a termination")
    columns: Arrays = {}
    for leaf in wholes(reader.leaves):
        values = pick(episode["observations"], leaf.path)
        if varies(leaf.space):
            columns |= read_each(leaf.space, leaf.name, read_values(leaf, values))
        else:
            columns[leaf.name] = conform(leaf, values, (seen, *leaf.shape))
    if agent.mask:
        columns["mask"] = _masks(agent, episode, seen)
    reader.check(columns, final=True)
    count = steps + 1 if terminated else seen
    columns = {name: column[np.arange(count).clip(max=seen - 1)] for name, column in columns.items()}
    if agent.mask:
        columns["mask"][-1:] = MaskReader(agent).filled(columns["mask"][-1:])
    acted = np.arange(count).clip(max=steps - 1)
    for leaf in agent.action_leaves:
        actions = conform(leaf, pick(episode["actions"], leaf.path), (steps, *leaf.shape))[acted]
        # Recorders often store a continuous action before the env clips it.
        if isinstance(leaf.space, Box) and not isinstance(leaf.space, Simplex):
            actions = actions.clip(leaf.space.low, leaf.space.high)
        columns[leaf.name] = actions
    columns["earned"] = np.asarray(episode["rewards"], np.float32)[acted]
    if not np.isfinite(columns["earned"]).all():
        raise SpaceViolation("the reward is not finite", int(np.isfinite(columns["earned"]).argmin()))
    columns["earned"][steps:] = np.nan
    return columns | {"terminated": terminated & (np.arange(count) == count - 1)}


def read_minari(names: Sequence[str], agents: Sequence[str] | None = None) -> Dataset:
    """Reads Minari datasets, given by id or folder, as one. `agents` has patterns for the agents to keep."""
    disk_columns = DiskColumns()
    agent = None
    origins: list[tuple[str, int]] = []
    for name in names:
        try:
            storage = _open(name)
            own = _agent_of(storage)
            agent = agent or own
            difference = agent.difference(own)
            if difference:
                raise DatasetError(f"{name} does not match {names[0]}: {difference}.")
            reader = ObservationReader(own)
            for episode in _episodes(storage, agents):
                if len(episode["rewards"]):
                    origins.append((f"{name}, episode {episode['id']}", disk_columns.rows))
                    columns = _rows(own, reader, episode)
                    disk_columns.append(columns | {"stream": np.full(len(columns["earned"]), len(origins) - 1)})
        except SpaceViolation as error:
            origin, _ = origins[-1]
            if error.row is not None:
                origin += f", step {error.row}"
            raise DatasetError(f"{origin}: {error}.") from None
        except (OSError, ValueError, KeyError, AssertionError) as error:
            raise DatasetError(f"Minari cannot read {name}: {type(error).__name__}: {error}") from None
    if agent is None or not origins:
        wanted = "episode of dataset.agents" if agents else "episode"
        raise DatasetError(f"{', '.join(names)} holds no {wanted}.")
    table = linked(disk_columns.columns())

    def where(row: int) -> str:
        episode, first = origins[table["stream"][row]]
        return f"{episode}, step {row - first}"

    check_actions(agent, table.columns, np.flatnonzero(table.trainable), where)
    return Dataset(agent, table)


def versioned(name: str) -> str:
    """Returns the name with the version that Minari needs, which is `-v0` if it has none."""
    if re.search(r"-v\d+$", name):
        return name
    return f"{name}-v0"


def id_in_minari(folder: Path) -> str | None:
    """Returns the id that Minari lists a dataset in this folder by, or None if that lies outside its datasets."""
    root = Path(os.environ.get("MINARI_DATASETS_PATH") or Path.home() / ".minari/datasets").resolve()
    if root in folder.resolve().parents:
        return folder.resolve().relative_to(root).as_posix()
    return None


class MinariWriter:
    """Writes a Minari dataset to `folder/data`. The folder gets that name only once it is complete."""

    def __init__(self, folder: Path, agent: AgentSpec, data_format: str) -> None:
        self._minari = need("minari", "offline", "recording")
        self._folder = folder
        self._agent = agent
        self._id = id_in_minari(folder)
        if self._id and not re.fullmatch(r"([-\w][-\w/]*[-\w]/)?[-\w]+-v\d+", self._id):
            raise SettingsError(f"out: among Minari's datasets, {self._id} needs a name like cartpole/expert-v0.")
        self._partial = folder.absolute() / ".data.partial"
        shutil.rmtree(self._partial, ignore_errors=True)
        folder.mkdir(parents=True, exist_ok=True)
        require_room(folder, _BYTES_FOR_METADATA)
        self._storage = self._minari.dataset.minari_storage.MinariStorage.new(
            self._partial, stored_space(agent), agent.action_space, data_format=data_format, jpeg_encoding=False
        )
        self._buffers: list[Any] = []
        self._agents: list[str] = []
        self._bytes = 0

    def add(self, name: str, seen: Arrays, actions: Arrays, terminated: bool) -> None:
        """Adds one agent's trajectory. `seen` includes the final row, so `actions` has one row fewer."""
        if self._storage.FORMAT == "arrow" and len(seen["reward"]) > _ARROW_BATCH_ROWS:
            limit = f"{_ARROW_BATCH_ROWS:,} steps or more"
            raise SettingsError(f"format: Minari misreads an arrow episode of {limit}. Record it as hdf5.")
        agent = self._agent
        ends = np.arange(1, len(seen["reward"])) == len(seen["reward"]) - 1
        typed = {leaf.name: actions[leaf.name].astype(leaf.dtype) for leaf in agent.action_leaves}
        infos = {}
        if agent.mask in ("info", "method"):
            infos["action_mask"] = seen["mask"].astype(np.int8)
        buffer = self._minari.data_collector.EpisodeBuffer(
            observations=stored_observations(agent, seen),
            actions=nest(agent.action_space, "action", typed.__getitem__),
            rewards=seen["reward"][1:],
            terminations=ends & terminated,
            truncations=ends & (not terminated),
            infos=infos,
        )
        self._buffers.append(buffer)
        self._agents.append(name)
        self._bytes += sum(2 * column.nbytes + _BYTES_FOR_METADATA for column in (*seen.values(), *typed.values()))
        if len(self._buffers) == _EPISODES_AT_ONCE or sum(len(episode.rewards) for episode in self._buffers) > 10_000:
            self._flush()

    def _flush(self) -> None:
        # HDF5 crashes the process if the disk fills up while it writes.
        require_room(self._folder, self._bytes)
        self._storage.update_episodes(self._buffers)
        self._buffers = []
        self._bytes = 0

    def finish(self) -> None:
        """Writes the remaining episodes and the metadata, and gives the data its final name."""
        self._flush()
        require_room(self._folder, 512 * len(self._agents))
        self._storage.update_episode_metadata({"agent": name} for name in self._agents)
        name = self._folder.resolve().name
        metadata = {
            "dataset_id": self._id or versioned(name),
            "minari_version": self._minari.__version__,
        }
        self._storage.update_metadata(metadata | {_SPEC_KEY: self._agent.model_dump_json()})
        move(self._partial, self._folder / "data")
        namespace = (self._id or "").rpartition("/")[0]
        if namespace and namespace not in self._minari.namespace.list_local_namespaces():
            self._minari.namespace.create_namespace(namespace)
