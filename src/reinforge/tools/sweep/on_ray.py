"""Executes one run of a sweep on a Ray cluster. Ray is imported only when that happens."""

import io
import pickle
import shutil
import tempfile
import threading
import time
import zipfile
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import cloudpickle

from reinforge.core.errors import ReinforgeError, SettingsError
from reinforge.core.files import replace_text
from reinforge.storage.folder import PARENT
from reinforge.storage.yaml_form import read_settings, yaml_text
from reinforge.tools.run import Run
from reinforge.tools.sweep.definitions import Definitions
from reinforge.tools.sweep.jobs import RESULT, finish
from reinforge.training.dataset import read_dataset
from reinforge.training.devices import is_large
from reinforge.training.experiment import Experiment
from reinforge.training.forking import forked_experiment
from reinforge.training.plan.warm_start import with_inherited_model


class _OnNode:
    """What a Ray node does for a sweep."""

    def takes_gpu(self, job: bytes) -> bool:
        """Returns whether `device: auto` takes a GPU. The sweep's own machine may be unable to make the env."""
        definitions, experiment = pickle.loads(job)
        definitions.adopt()
        network = with_inherited_model(experiment).network
        if network.language_model:
            return True
        if not experiment.env:
            return is_large(network, read_dataset(experiment.dataset, None).agent)
        with closing(experiment.source(training=True).open(1, experiment.seed)) as env:
            return env.info.device.startswith("cuda") or any(is_large(network, agent) for agent in env.info.groups)

    def finish(self, job: bytes, episodes: int, parent: bytes | None, until: int | None) -> bytes:
        """Returns the run as an archive, since the node may not share the sweep's disk."""
        definitions, settings = pickle.loads(job)
        definitions.adopt()
        with tempfile.TemporaryDirectory() as scratch:
            parent_folder = None
            if parent:
                parent_folder = Path(scratch, "parent")
                zipfile.ZipFile(io.BytesIO(parent)).extractall(parent_folder)
            finish(settings, Path(scratch, "run"), episodes, parent_folder, until)
            return _archived(Path(scratch, "run"))


def _archived(folder: Path) -> bytes:
    with tempfile.TemporaryDirectory() as scratch:
        return Path(shutil.make_archive(f"{scratch}/archive", "zip", folder)).read_bytes()


def _on_node(gpus: float, stop: threading.Event, method: str, *arguments: Any) -> Any:
    """Calls a method of `_OnNode` on an actor of its own. Setting `stop` ends the wait."""
    from reinforge.training.cluster.actors import ActorHandle, Lost, Needs, ready, refuse_unmeetable

    needs = Needs(cpus=1, gpus=gpus)
    refuse_unmeetable([("run", needs)])
    actor = ActorHandle(needs, 0, _OnNode)
    try:
        future = actor.ask(method, *arguments)
        while not ready([future], 0.5):
            if stop.is_set():
                raise Lost("the sweep was interrupted")
        return ActorHandle.answer(future)
    except Lost as failure:
        raise ReinforgeError(str(failure)) from None
    finally:
        actor.kill()


def _needs_gpu(definitions: Definitions, experiment: Experiment, stop: threading.Event) -> bool:
    """Returns whether the run will use a GPU. Reserving one for every run would make small runs wait in line."""
    from reinforge.training.cluster.actors import Needs, refuse_unmeetable

    if experiment.device != "auto":
        return experiment.device == "cuda"
    try:
        refuse_unmeetable([("run", Needs(cpus=1, gpus=1))])
    except SettingsError:
        return False
    try:
        return bool(_on_node(0, stop, "takes_gpu", cloudpickle.dumps((definitions, experiment))))
    except ReinforgeError:
        # A simulator may be unable to start without a GPU. Any other fault comes again in the run, which reports it.
        return True


def run_on_ray(
    definitions: Definitions,
    settings: Mapping[str, Any],
    folder: Path,
    episodes: int,
    stop: threading.Event,
    parent: Path | None = None,
    until: int | None = None,
) -> None:
    """Calls `finish` on a Ray actor, and unpacks the run into `folder`. Setting `stop` ends the wait."""
    experiment = forked_experiment(Run(parent).experiment, settings) if parent else Experiment(**settings)
    gpus = float(_needs_gpu(definitions, experiment, stop))
    job = cloudpickle.dumps((definitions, settings))
    parent_archive = _archived(parent) if parent else None
    archive = zipfile.ZipFile(io.BytesIO(_on_node(gpus, stop, "finish", job, episodes, parent_archive, until)))
    if folder.exists():
        # An interrupted earlier attempt is kept as an archive, which reports do not mistake for a run.
        shutil.make_archive(f"{folder}-interrupted-{time.time_ns()}", "zip", folder)
        shutil.rmtree(folder)
    # The score comes last, since it marks the run as finished.
    archive.extractall(folder, sorted(archive.namelist(), key=RESULT.__eq__))
    if parent:
        # The node knew only its own copy of the parent.
        replace_text(folder / PARENT, yaml_text(read_settings(folder / PARENT) | {"path": str(parent.resolve())}))
