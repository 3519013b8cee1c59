"""Stores the arrays and tables among a run's settings as files. config.yaml holds `{$file: NAME}` in their place."""

import hashlib
import importlib
import io
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from reinforge.core.arguments import is_data, map_leaves
from reinforge.core.errors import CheckpointError, SettingsError
from reinforge.core.extras import need
from reinforge.core.files import replace_bytes, writing
from reinforge.data.datasets import frames

_REFERENCE = "$file"
_DAMAGED = "it is damaged, as its name is not the checksum of its content"
_FREQUENCY = "$frequency"
# The user's own key of this form is stored with one more dollar sign.
_LIKE_REFERENCE = re.compile(r"\$+file")


def _encode(value: Any) -> tuple[bytes, str]:
    """Returns the file's content, and a suffix that says which type to restore. Nothing is pickled."""
    file = io.BytesIO()
    if isinstance(value, torch.Tensor):
        np.save(file, value.numpy(force=True), allow_pickle=False)
        return file.getvalue(), ".tensor.npy"
    if isinstance(value, np.ndarray):
        np.save(file, value, allow_pickle=False)
        return file.getvalue(), ".npy"
    need("pyarrow", "offline", "a pandas table in env_args")
    is_series = value.ndim == 1
    if is_series:
        table = value.to_frame("" if value.name is None else value.name)
    else:
        table = value.copy(deep=False)
    # Parquet has no place for the frequency of a time index.
    frequency = getattr(value.index, "freqstr", None)
    if frequency:
        table.attrs = {**table.attrs, _FREQUENCY: frequency}
    table.to_parquet(file)
    if not _read_table(file, is_series).equals(value):
        raise ValueError("it would come back changed. Give the path of a file that the env reads itself")
    return file.getvalue(), ".series.parquet" if is_series else ".parquet"


def _read_table(file: Path | io.BytesIO, is_series: bool) -> Any:
    table = importlib.import_module("pandas").read_parquet(file)
    frequency = table.attrs.pop(_FREQUENCY, None)
    if frequency and table.index.freq is None:
        table.index.freq = frequency
    if not is_series:
        return table
    return table.iloc[:, 0].rename(None if table.columns[0] == "" else table.columns[0])


def _name(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _decode(path: Path) -> Any:
    if frames.NAME.fullmatch(path.name):
        if frames.keep(path.read_bytes()) != path.name:
            raise ValueError(_DAMAGED)
        return path.name
    # Only a name that looks like a checksum is verified, since a file that the user put here may have any name.
    stem = path.name.partition(".")[0]
    if re.fullmatch("[0-9a-f]{16}", stem) and stem != _name(path.read_bytes()):
        raise ValueError(_DAMAGED)
    if path.suffix == ".npy":
        array = np.load(path, allow_pickle=False)
        if ".tensor" in path.suffixes:
            return torch.from_numpy(array)
        return array
    return _read_table(path, ".series" in path.suffixes)


def write_data(settings: Any, folder: Path) -> Any:
    """Writes each array or table to a file, and returns the settings with references in their place.

    A file is named by the checksum of its content, so it never changes.
    """

    def store(name: str, content: bytes) -> dict[str, str]:
        if not (folder / name).exists():
            with writing(folder):
                folder.mkdir(exist_ok=True)
            replace_bytes(folder / name, content)
        return {_REFERENCE: name}

    def write(value: Any) -> Any:
        # A dataset's settings hold a data frame by its name.
        frame = frames.content_of(value)
        if frame is not None:
            return store(value, frame)
        if not is_data(value):
            return value
        try:
            content, suffix = _encode(value)
        except (TypeError, ValueError, NotImplementedError) as error:
            raise SettingsError(f"env_args: a {type(value).__name__} cannot be stored with the run: {error}") from None
        return store(f"{_name(content)}{suffix}", content)

    return map_leaves(write, _with_keys(lambda key: f"${key}", settings))


def _with_keys(change: Callable[[str], str], tree: Any) -> Any:
    """Returns the tree after changing each key that looks like a reference."""
    if type(tree) is dict:
        keys = [change(key) if _LIKE_REFERENCE.fullmatch(str(key)) else key for key in tree]
        return {key: _with_keys(change, value) for key, value in zip(keys, tree.values(), strict=True)}
    if type(tree) in (list, tuple):
        return type(tree)(_with_keys(change, item) for item in tree)
    return tree


def read_data(settings: Any, folder: Path) -> Any:
    """Returns the settings with each file reference replaced by its array or table."""
    return _with_keys(lambda key: key if key == _REFERENCE else key[1:], _loaded(settings, folder))


def _loaded(settings: Any, folder: Path) -> Any:
    if type(settings) is dict and settings.keys() == {_REFERENCE}:
        path = folder / Path(str(settings[_REFERENCE])).name
        try:
            return _decode(path)
        except (OSError, ValueError, EOFError, ImportError) as error:
            role = "the run's dataset" if frames.NAME.fullmatch(path.name) else "one of the run's env_args"
            raise CheckpointError(f"cannot read {path}, which holds {role}: {error}") from None
    if type(settings) is dict:
        return {key: _loaded(value, folder) for key, value in settings.items()}
    if type(settings) in (list, tuple):
        return type(settings)(_loaded(item, folder) for item in settings)
    return settings
