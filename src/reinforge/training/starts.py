"""The ways in which a trainer starts: with a new run, or with one that resumes. `forking.py` has the third."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from reinforge.core.errors import SettingsError
from reinforge.storage.checkpoint import Checkpoint
from reinforge.storage.folder import CheckedCheckpoints, RunFolder
from reinforge.storage.metrics import read_metrics
from reinforge.training.best import refuse_broken_limits
from reinforge.training.display import show_messages
from reinforge.training.experiment import Experiment
from reinforge.training.overrides import stored_experiment
from reinforge.training.plan.auto_algorithm import with_algorithm_chosen
from reinforge.training.saved import Saved

logger = logging.getLogger("reinforge")


class Start:
    """Where a trainer's settings, its first state and its folder come from. It calls these methods in their order."""

    experiment: Experiment
    best: Checkpoint | None = None
    """The best checkpoint that the folder already has."""

    def read(self, resources: ExitStack) -> Saved | None:
        """Returns the checkpoint to go on from, if there is one."""
        return None

    def refusal(self, saved: Saved) -> str:
        """Returns how the message begins if that checkpoint does not fit."""
        return f"cannot go on from {saved.checkpoint.path}"

    def open_folder(self, label: str, resources: ExitStack) -> RunFolder:
        """Returns the run's folder, locked. By default it is a new one, which is named after `label`."""
        folder = RunFolder.create(self.experiment.run_dir, label)
        resources.enter_context(folder.locked())
        RunFolder.refuse_existing(folder.path)
        folder.clear_unfinished_fork()
        return folder

    def settle(self, folder: RunFolder, sections: Callable[[], dict[str, Any]]) -> None:
        """Changes the folder, once nothing can refuse the start any more. `sections` gives the trainer's state."""


class NewRun(Start):
    """The start of a run from its first step. `algorithm: auto` is settled here."""

    def __init__(self, experiment: Experiment) -> None:
        RunFolder.refuse_existing(experiment.run_dir)
        show_messages(experiment.log_level)
        self.experiment, self._choice = with_algorithm_chosen(experiment)

    def settle(self, folder: RunFolder, sections: Callable[[], dict[str, Any]]) -> None:
        if self._choice:
            folder.write_choice(self._choice)


class Resume(Start):
    """The start of a run from the newest intact checkpoint in its own folder."""

    _checked: CheckedCheckpoints

    def __init__(self, folder: RunFolder, **changes: Any) -> None:
        self._folder = folder
        self.experiment = stored_experiment(folder, **changes)
        stored = folder.read_config()
        for name in ("baseline", "teacher"):
            if changes.get(name) is not None and not stored.get(name):
                raise SettingsError(f"{name}: resume keeps a run's settings, and this run has none.")

    def read(self, resources: ExitStack) -> Saved | None:
        resources.enter_context(self._folder.locked())
        # Whatever may refuse the resume comes before the first change to the folder.
        read_metrics(self._folder.path)
        self._checked = self._folder.survey()
        self.best = self._checked.best
        if self.best:
            refuse_broken_limits(self.best, self.experiment.constraints)
        if self._checked.latest is None:
            logger.warning(f"{self._folder.path} has no checkpoint, so the run starts from its beginning.")
            return None
        return Saved.read(self._checked.latest)

    def refusal(self, saved: Saved) -> str:
        return f"cannot resume {saved.checkpoint.path} with {self._folder.config}"

    def open_folder(self, label: str, resources: ExitStack) -> RunFolder:
        return self._folder

    def settle(self, folder: RunFolder, sections: Callable[[], dict[str, Any]]) -> None:
        folder.set_aside(self._checked)
        folder.finish_pruning(self._checked, self.experiment.keep_checkpoints)
