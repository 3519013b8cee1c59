"""The layout of a run folder."""

import itertools
import json
import logging
import re
import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

from filelock import FileLock, Timeout
from safetensors import SafetensorError

from reinforge.core.errors import CheckpointError, SettingsError
from reinforge.core.files import move, replace_bytes, replace_text, writing
from reinforge.core.scripts import running_script, use_script
from reinforge.storage.arguments import read_data, write_data
from reinforge.storage.checkpoint import REPLAY, Checkpoint, DamagedCheckpoint
from reinforge.storage.metrics import METRICS, read_metrics
from reinforge.storage.yaml_form import read_settings, yaml_text

logger = logging.getLogger("reinforge")

_CONFIG = "config.yaml"
_ARGUMENTS = "arguments"
_SCRIPT = "script.txt"
_CHOICE = "choice.yaml"
PARENT = "parent.yaml"
_FORKING = ".forking"
_LIMITS = "limits.yaml"
VERDICT = "verdict.json"
_BEST = "best-"
_LAST_SETTING = "log_level"
_Read = TypeVar("_Read")


class CheckedCheckpoints(NamedTuple):
    """The newest intact regular and best checkpoints of a run, and what is wrong with each damaged one."""

    latest: Checkpoint | None
    best: Checkpoint | None
    damaged: dict[Path, str]


def _named_checkpoint(path: Path) -> Checkpoint:
    checkpoint = Checkpoint(path)
    checkpoint.check_name(_BEST if path.name.startswith(_BEST) else "")
    return checkpoint


class RunFolder:
    """A run's folder, with its config, its lock and its checkpoints."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.config = self.path / _CONFIG
        self._checkpoints = self.path / "checkpoints"

    @classmethod
    def open(cls, path: str | Path) -> Self:
        if not (Path(path) / _CONFIG).is_file():
            raise CheckpointError(f"{path} is not a run folder: it has no {_CONFIG}.")
        return cls(path)

    @classmethod
    def holding(cls, path: str | Path) -> Self:
        """Returns the run at this path, or the one around a checkpoint's folder. It need not exist."""
        if Checkpoint.is_at(path):
            return cls(Path(path).absolute().parent.parent)
        return cls(path)

    @staticmethod
    def refuse_existing(path: Path | None) -> None:
        if path is None or RunFolder(path)._is_unfinished_fork:
            return
        if (path / _CONFIG).exists() or (path / METRICS).exists() or RunFolder(path).checkpoints():
            raise SettingsError(f"run_dir: {path} already holds a run. Resume it, or choose another folder.")

    @property
    def _is_unfinished_fork(self) -> bool:
        """Whether a fork was killed here before it had written its config. It then holds only copies."""
        return (self.path / _FORKING).exists() and not self.config.exists()

    def clear_unfinished_fork(self) -> None:
        if self._is_unfinished_fork:
            shutil.rmtree(self._checkpoints, ignore_errors=True)
            for name in (PARENT, METRICS, _SCRIPT, _FORKING):
                (self.path / name).unlink(missing_ok=True)

    @classmethod
    def create(cls, path: Path | None, label: str) -> Self:
        """Creates the folder. If no path is given, it is a new one under runs/, named after `label` and the time."""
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
        """Locks the folder for one trainer. The system releases the lock when the process ends, however it ends."""
        lock = FileLock(self.path / ".lock", blocking=False, thread_local=False)
        try:
            lock.acquire()
        except Timeout:
            raise CheckpointError(f"{self.path} is being written by another trainer.") from None
        except OSError as error:
            raise CheckpointError(f"cannot write in {self.path}: {error.strerror}.") from None
        try:
            self._clean_up()
            yield
        finally:
            lock.release()

    def _clean_up(self) -> None:
        """Cleans up the checkpoints that a crash left half written, half replaced or half removed."""
        for replaced in self._checkpoints.glob(".*.replaced"):
            original = replaced.with_name(replaced.stem[1:])
            if not original.exists():
                move(replaced, original)
        for suffix in ("partial", "removed", "replaced"):
            for leftover in self._checkpoints.glob(f".*.{suffix}"):
                shutil.rmtree(leftover, ignore_errors=True)

    def read_config(self) -> dict[str, Any]:
        """Returns config.yaml as it is written, with file references in place of arrays and tables."""
        config = read_settings(self.config)
        # A file that was cut short is often still valid YAML, and the rest would silently take its defaults.
        if _LAST_SETTING not in config:
            raise CheckpointError(f"{self.config} is damaged: it ends before its last setting, {_LAST_SETTING}.")
        return config

    def read_experiment(self) -> dict[str, Any]:
        """Returns the settings as they were given, with their arrays and tables loaded."""
        self.use_script()
        settings: dict[str, Any] = read_data(self.read_config(), self.path / _ARGUMENTS)
        return settings

    def use_script(self) -> None:
        """Makes later look-ups of `__main__:name` search this run's training script."""
        file = self.path / _SCRIPT
        script = None
        if file.is_file():
            script = file.read_text(encoding="utf-8", errors="replace").strip()
        if script is not None and (not script or {"\0", "\ufffd"} & set(script)):
            logger.warning(f"{file} is damaged: it should hold the path of the training script.")
            script = None
        use_script(Path(script) if script else None)

    def write_config(self, settings: dict[str, Any]) -> None:
        """Writes config.yaml, with its arrays and tables, and the path of the script if a setting names it."""
        text = yaml_text(write_data(settings, self.path / _ARGUMENTS))
        script = running_script()
        if script and "__main__:" in text and not (self.config.exists() or (self.path / _SCRIPT).exists()):
            replace_text(self.path / _SCRIPT, f"{script}\n")
        if settings.get("constraints"):
            # Loading a policy does not read the config, but must know that only `best` keeps the limits.
            replace_text(self.path / _LIMITS, yaml_text(settings["constraints"]))
        replace_text(self.config, text)
        (self.path / _FORKING).unlink(missing_ok=True)

    def write_choice(self, choice: dict[str, Any]) -> None:
        """Keeps what `algorithm: auto` chose and why, for the reader. The settings themselves are in the config."""
        replace_text(self.path / _CHOICE, yaml_text(choice))

    def inherit(self, parent: "RunFolder", origin: Mapping[str, Any]) -> None:
        """Names the parent of a fork, and copies its metrics up to the fork's start and the path of its script."""
        replace_text(self.path / _FORKING, "")
        replace_text(self.path / PARENT, yaml_text(dict(origin)))
        rows = [row for row in read_metrics(parent.path) if row["steps"] <= origin["steps"]]
        replace_text(self.path / METRICS, "".join(f"{json.dumps(row)}\n" for row in rows))
        if (parent.path / _SCRIPT).is_file():
            replace_bytes(self.path / _SCRIPT, (parent.path / _SCRIPT).read_bytes())

    def checkpoints(self, prefix: str = "") -> list[Path]:
        """Returns the paths of the checkpoints, oldest first."""
        numbered = [path for path in self._checkpoints.glob(f"{prefix}*") if path.name[len(prefix) :].isdecimal()]
        return sorted(numbered, key=lambda path: int(path.name[len(prefix) :]))

    @property
    def has_limits(self) -> bool:
        """Whether the run has `constraints`."""
        return (self.path / _LIMITS).exists()

    @property
    def misses_limits(self) -> str | None:
        """The sentence that says so, if the run has limits and none of its policies has kept them."""
        if self.has_limits and not self.checkpoints(_BEST):
            return f"{self.path} has no policy within its limits."
        return None

    def default_checkpoint(self) -> str:
        """Returns the checkpoint that tools take if none is named. The latest may be over a limit."""
        return "best" if self.has_limits and not self.misses_limits else "latest"

    def checkpoint(self, which: str | int | None) -> Checkpoint:
        """Returns the checkpoint that `which` names: `latest`, `best`, a number of steps, or None for the default."""
        if which is None:
            which = self.default_checkpoint()
        found = self.checkpoints(_BEST if which == "best" else "")
        if which == "best" and not found:
            raise CheckpointError(
                self.misses_limits or f"{self.path} has no best checkpoint: it takes `evaluation` during training."
            )
        if not found:
            raise CheckpointError(f"{self.path} has no checkpoint yet.")
        if which in ("latest", "best"):
            return _named_checkpoint(found[-1])
        names = [path.name for path in found]
        if str(which) not in names:
            raise CheckpointError(f"{self.path} has no checkpoint '{which}'. It has latest, {', '.join(names)}.")
        return _named_checkpoint(self._checkpoints / str(which))

    def reading(self, read: Callable[[], _Read]) -> _Read:
        """Calls `read`, and calls it again if a trainer has removed its checkpoint in the meantime."""
        while True:
            before = set(self._checkpoints.glob("*"))
            try:
                return read()
            except (CheckpointError, OSError, SafetensorError):
                if set(self._checkpoints.glob("*")) == before:
                    raise

    def survey(self) -> CheckedCheckpoints:
        """Verifies every checkpoint, and changes nothing.

        It raises if there are checkpoints but none can be resumed.
        """
        whole: dict[str, Checkpoint] = {}
        damaged: dict[Path, str] = {}
        for prefix, own_section in (("", "training"), (_BEST, "evaluation")):
            for path in self.checkpoints(prefix):
                try:
                    checkpoint = _named_checkpoint(path)
                    checkpoint.verify("policies")
                    checkpoint.verify(own_section)
                    if checkpoint.has("pool"):
                        checkpoint.verify("pool")
                    whole[prefix] = checkpoint
                except DamagedCheckpoint as error:
                    damaged[path] = str(error)
        if self.checkpoints() and "" not in whole:
            raise CheckpointError(f"{' '.join(damaged.values())} No older checkpoint is left.")
        return CheckedCheckpoints(whole.get(""), whole.get(_BEST), damaged)

    def set_aside(self, survey: CheckedCheckpoints) -> None:
        """Renames the damaged checkpoints, so that they are neither overwritten nor counted among those to keep."""
        for path, problem in survey.damaged.items():
            with writing(path):
                kept = move(path, path.with_name(f"{path.name}-damaged-{time.time_ns()}"))
            resumed = ""
            if survey.latest:
                resumed = f", and the run resumes from {survey.latest.path}"
            logger.warning(f"{problem} It is set aside as {kept.name}{resumed}.")

    def save(self, steps: int, sections: Mapping[str, Any], keep: int, best: bool = False) -> Path:
        """Writes a checkpoint, and removes all but `keep` of its kind. Only the newest keeps its replay buffer."""
        prefix = _BEST if best else ""
        path = self._checkpoints / f"{prefix}{steps}"
        Checkpoint.write(path, steps, sections)
        self._prune(prefix, path, keep, REPLAY in sections)
        return path

    def finish_pruning(self, survey: CheckedCheckpoints, keep: int) -> None:
        """Removes what the last save would have, had it not been killed. A finished run never saves again."""
        if survey.latest:
            self._prune("", survey.latest.path, keep, survey.latest.has(REPLAY))
        if survey.best:
            self._prune(_BEST, survey.best.path, 1, has_replay=False)

    def _prune(self, prefix: str, newest: Path, keep: int, has_replay: bool) -> None:
        others = [other for other in self.checkpoints(prefix) if other != newest]
        # Windows keeps what another program has open. That must not end the run, and the next save tries again.
        for old in others[: max(len(others) + 1 - keep, 0)]:
            with suppress(PermissionError):
                # Renamed first, so that a crash never leaves half a checkpoint under its own name.
                old.rename(old.with_name(f".{old.name}.removed"))
        for removed in self._checkpoints.glob(".*.removed"):
            shutil.rmtree(removed, ignore_errors=True)
        if has_replay:
            for older in others:
                for suffix in ("json", "safetensors"):
                    with suppress(PermissionError):
                        (older / f"{REPLAY}.{suffix}").unlink(missing_ok=True)
