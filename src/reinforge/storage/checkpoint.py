"""Reads and writes checkpoints. Each section of one is a JSON tree, with its arrays in a safetensors file."""

import json
import logging
import shutil
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel, NonNegativeInt, PositiveInt, ValidationError
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from reinforge.core.errors import CheckpointError
from reinforge.core.files import move, sync
from reinforge.spaces.leaves import Arrays
from reinforge.spaces.ragged import flattened, is_ragged, unflattened
from reinforge.storage.migrations import upgraded

FORMAT_VERSION = 2
REPLAY = "replay"
"""The name of the replay buffer's section, which only the newest checkpoint keeps."""
_MANIFEST = "checkpoint.json"
_MARKERS = frozenset({"$array", "$tensor", "$ragged", "$items"})

logger = logging.getLogger("reinforge")


class DamagedCheckpoint(CheckpointError):
    """A checkpoint is damaged, but an older one may still be usable."""


class _Manifest(BaseModel):
    format_version: PositiveInt
    steps: NonNegativeInt
    crc32: dict[str, int]


def _split(tree: Any, arrays: Arrays, path: str) -> Any:
    """Returns the tree in JSON form, with each array moved into `arrays` and replaced by its key there."""
    if isinstance(tree, torch.Tensor) and tree.dtype == torch.bfloat16:
        # NumPy has no such type, and float32 holds it exactly.
        return {**_split(tree.float(), arrays, path), "bfloat16": True}
    if is_ragged(tree):
        return {"$ragged": _split(flattened(tree), arrays, path)}
    if isinstance(tree, np.ndarray | torch.Tensor):
        key = path if path not in arrays else f"{path}#{len(arrays)}"
        if isinstance(tree, np.ndarray):
            arrays[key] = np.asarray(tree, order="C")
            return {"$array": key}
        arrays[key] = np.asarray(tree.numpy(force=True), order="C")
        return {"$tensor": key}
    if isinstance(tree, Mapping) and not _MARKERS.isdisjoint(tree):
        return {"$items": _split(list(tree.items()), arrays, path)}
    if isinstance(tree, Mapping):
        return {key: _split(value, arrays, f"{path}/{key}") for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        return [_split(value, arrays, f"{path}/{index}") for index, value in enumerate(tree)]
    return tree.item() if isinstance(tree, np.generic) else tree


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            checksum = zlib.crc32(block, checksum)
    return checksum


class Checkpoint:
    """A checkpoint's folder, whose sections are verified against their checksums when they are read."""

    def __init__(self, path: Path) -> None:
        self.path = path
        file = path / _MANIFEST
        try:
            manifest = _Manifest.model_validate_json(file.read_bytes(), strict=True)
        except OSError as error:
            raise DamagedCheckpoint(f"{file} is damaged or missing ({error.strerror}).") from None
        except ValidationError as error:
            problems = "; ".join(": ".join([*map(str, problem["loc"]), problem["msg"]]) for problem in error.errors())
            raise DamagedCheckpoint(f"{file} is damaged ({problems}).") from None
        self.steps = manifest.steps
        self._checksums = manifest.crc32
        self._format_version = manifest.format_version
        if manifest.format_version > FORMAT_VERSION:
            raise CheckpointError(
                f"{file} has format version {manifest.format_version}, and this Reinforge reads {FORMAT_VERSION}. "
                "Upgrade Reinforge."
            )

    @staticmethod
    def is_at(path: str | Path) -> bool:
        return Path(path, _MANIFEST).exists()

    def check_name(self, prefix: str) -> None:
        """Raises unless the folder's name agrees with `steps`, which no checksum covers."""
        if self.path.name != f"{prefix}{self.steps}":
            raise DamagedCheckpoint(
                f"{self.path / _MANIFEST} is damaged, or its folder was renamed: it says {self.steps} steps."
            )

    @staticmethod
    def write(path: Path, steps: int, sections: Mapping[str, Any]) -> None:
        """Writes a checkpoint atomically. The folder gets its name, replacing any old one, only once it is complete."""
        partial = path.with_name(f".{path.name}.partial")
        shutil.rmtree(partial, ignore_errors=True)
        try:
            partial.mkdir(parents=True)
            for name, tree in sections.items():
                arrays: Arrays = {}
                (partial / f"{name}.json").write_text(json.dumps(_split(tree, arrays, name)), encoding="utf-8")
                save_file(arrays, partial / f"{name}.safetensors")
                # safetensors creates files that only their owner can read.
                shutil.copymode(partial / f"{name}.json", partial / f"{name}.safetensors")
            checksums = {file.name: _checksum(file) for file in sorted(partial.iterdir())}
            manifest = {"format_version": FORMAT_VERSION, "steps": steps, "crc32": checksums}
            (partial / _MANIFEST).write_text(json.dumps(manifest, indent=1), encoding="utf-8")
            for written in (*partial.iterdir(), partial):
                sync(written)
            replaced = None
            if path.exists():
                replaced = move(path, path.with_name(f".{path.name}.replaced"))
            move(partial, path)
            sync(path.parent)
            if replaced:
                shutil.rmtree(replaced, ignore_errors=True)
        except (OSError, SafetensorError, TypeError) as error:
            shutil.rmtree(partial, ignore_errors=True)
            raise CheckpointError(f"cannot write {path}: {getattr(error, 'strerror', None) or error}.") from None

    def has(self, section: str) -> bool:
        return f"{section}.json" in self._checksums or (self.path / f"{section}.safetensors").exists()

    def checksums_of(self, section: str) -> list[int | None]:
        """Returns those of a section's files, which tell whether two checkpoints hold the same in it."""
        return [self._checksums.get(f"{section}.{suffix}") for suffix in ("json", "safetensors")]

    def verify(self, section: str) -> None:
        """Raises if one of a section's files is missing or does not match its checksum."""
        for file in (self.path / f"{section}.json", self.path / f"{section}.safetensors"):
            if not file.is_file():
                raise DamagedCheckpoint(f"{file} is missing.")
            if _checksum(file) != self._checksums.get(file.name):
                raise DamagedCheckpoint(f"{file} is damaged: it does not match its checksum in {_MANIFEST}.")

    def read(self, section: str) -> Any:
        """Returns a section in the present format, whichever it was written in. The files stay as they are."""
        return upgraded(self._format_version, section, self._read_as_stored)

    def _read_as_stored(self, section: str) -> Any:
        self.verify(section)
        arrays = load_file(self.path / f"{section}.safetensors")

        def join(node: dict[str, Any]) -> Any:
            if "$items" in node:
                return dict(node["$items"])
            if "$ragged" in node:
                return unflattened(*node["$ragged"])
            if "$tensor" in node:
                tensor = torch.from_numpy(arrays[node["$tensor"]])
                return tensor.bfloat16() if "bfloat16" in node else tensor
            if "$array" in node:
                return arrays[node["$array"]]
            return node

        return json.loads((self.path / f"{section}.json").read_bytes(), object_hook=join)

    def read_replay(self) -> Any:
        """Returns the replay section, or an empty dict if it is missing or damaged.

        Falling back to an older checkpoint would not help, since only the newest one keeps its replay buffer.
        """
        try:
            if (self.path / f"{REPLAY}.json").exists():
                return self.read(REPLAY)
            return {}
        except DamagedCheckpoint as error:
            logger.warning(str(error))
            return {}
