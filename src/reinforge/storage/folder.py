"""The layout of a run folder."""

import itertools
import logging
import re
import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self, TypeVar

from filelock import FileLock, Timeout

from reinforge.errors import CheckpointError, SettingsError
from reinforge.scripts import running_script, use_script
from reinforge.storage.arguments import read_data, write_data
from reinforge.storage.checkpoint import REPLAY, Checkpoint, DamagedCheckpoint
from reinforge.storage.files import read_settings, replace_text, yaml_text
from reinforge.storage.metrics import METRICS

logger = logging.getLogger("reinforge")
Loaded = TypeVar("Loaded")

_CONFIG = "config.yaml"
_ARGUMENTS = "arguments"
_SCRIPT = "script.txt"
_BEST = "best-"


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self._checkpoints = self.path / "checkpoints"

    @classmethod
    def open(cls, path: str | Path) -> Self:
        if not (Path(path) / _CONFIG).is_file():
            raise CheckpointError(f"{path} is not a run folder: it has no {_CONFIG}.")
        return cls(path)

    @staticmethod
    def refuse_existing(path: Path | None) -> None:
        if path is not None and (
            (path / _CONFIG).exists() or (path / METRICS).exists() or RunFolder(path).checkpoints()
        ):
            raise SettingsError(f"run_dir: {path} already holds a run. Resume it, or choose another folder.")

    @classmethod
    def create(cls, path: Path | None, label: str) -> Self:
        """Without a path, the folder is a new one under runs/."""
        stem = f"{re.sub(r'[^A-Za-z0-9_.-]+', '-', label).strip('-.')}-{time.strftime('%Y%m%d-%H%M%S')}"
        for attempt in itertools.count(1):
            chosen = path or Path("runs", stem if attempt == 1 else f"{stem}-{attempt}")
            try:
                chosen.mkdir(parents=True, exist_ok=path is not None)
            except OSError as error:
                if path or not chosen.is_dir():
                    raise SettingsError(f"run_dir: cannot create {chosen}: {error.strerror}") from None
            else:
                break
        return cls(chosen)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """For the one trainer that writes here. The system lifts the lock when its process ends, however it ends."""
        lock = FileLock(self.path / ".lock", blocking=False, thread_local=False)
        try:
            lock.acquire()
        except Timeout:
            raise CheckpointError(f"{self.path} is being written by another trainer.") from None
        except OSError as error:
            raise CheckpointError(f"cannot write in {self.path}: {error.strerror}.") from None
        try:
            self._sweep_up()
            yield
        finally:
            lock.release()

    def _sweep_up(self) -> None:
        """What a crash left half done."""
        for replaced in self._checkpoints.glob(".*.replaced"):
            if not (original := replaced.with_name(replaced.stem[1:])).exists():
                replaced.rename(original)
        for suffix in ("partial", "removed", "replaced"):
            for leftover in self._checkpoints.glob(f".*.{suffix}"):
                shutil.rmtree(leftover)

    def read_config(self) -> dict[str, Any]:
        """As it is written, with references in place of arrays and tables."""
        return read_settings(self.path / _CONFIG)

    def read_experiment(self) -> dict[str, Any]:
        """The settings as they were given."""
        self.use_script()
        settings: dict[str, Any] = read_data(self.read_config(), self.path / _ARGUMENTS)
        return settings

    def use_script(self) -> None:
        """From now on, the run's training script is searched for the names that it defined."""
        file = self.path / _SCRIPT
        use_script(Path(file.read_text(encoding="utf-8").strip()) if file.is_file() else None)

    def write_config(self, settings: dict[str, Any]) -> None:
        text, script = yaml_text(write_data(settings, self.path / _ARGUMENTS)), running_script()
        if script and "__main__:" in text and not (self.path / _CONFIG).exists():
            replace_text(self.path / _SCRIPT, f"{script}\n")
        replace_text(self.path / _CONFIG, text)

    def checkpoints(self, prefix: str = "") -> list[Path]:
        """Oldest first."""
        numbered = [path for path in self._checkpoints.glob(f"{prefix}*") if path.name[len(prefix) :].isdecimal()]
        return sorted(numbered, key=lambda path: int(path.name[len(prefix) :]))

    def checkpoint(self, which: str | int) -> Checkpoint:
        """`latest`, `best`, or a number of steps."""
        found = self.checkpoints(_BEST if which == "best" else "")
        if which == "best" and not found:
            raise CheckpointError(f"{self.path} has no best checkpoint: it takes `evaluation` during training.")
        if not found:
            raise CheckpointError(f"{self.path} has no checkpoint yet.")
        if which in ("latest", "best"):
            return Checkpoint(found[-1])
        if str(which) not in (names := [path.name for path in found]):
            raise CheckpointError(f"{self.path} has no checkpoint '{which}'. It has latest, {', '.join(names)}.")
        return Checkpoint(self._checkpoints / str(which))

    def newest_whole(self, read: Callable[[Checkpoint], Loaded]) -> Loaded | None:
        """What `read` makes of the newest checkpoint that is not damaged, or None if none was ever written."""
        damaged: list[DamagedCheckpoint] = []
        for path in reversed(self.checkpoints()):
            try:
                loaded = read(Checkpoint(path))
            except DamagedCheckpoint as error:
                damaged.append(error)
            else:
                for problem in damaged:
                    logger.warning(f"{problem} Using {path} instead.")
                return loaded
        if damaged:
            raise CheckpointError(f"{' '.join(map(str, damaged))} No older checkpoint is left.")
        return None

    def rewind(self, steps: int) -> None:
        """Sets aside the damaged checkpoints beyond `steps`, whose names a resumed run needs again."""
        for path in self.checkpoints():
            if int(path.name) > steps:
                path.rename(path.with_name(f"{path.name}-damaged-{time.time_ns()}"))

    def save(self, steps: int, sections: Mapping[str, Any], keep: int, best: bool = False) -> Path:
        prefix = _BEST if best else ""
        path = self._checkpoints / f"{prefix}{steps}"
        Checkpoint.write(path, steps, sections)
        others = [other for other in self.checkpoints(prefix) if other != path]
        for old in others[: max(len(others) + 1 - keep, 0)]:
            # Renamed first, so that a crash never leaves half a checkpoint under its own name.
            shutil.rmtree(old.rename(old.with_name(f".{old.name}.removed")))
        for older in others if REPLAY in sections else ():
            for suffix in ("json", "safetensors"):
                (older / f"{REPLAY}.{suffix}").unlink(missing_ok=True)
        return path
