"""Decides whether a sweep reserves a GPU for a run on Ray."""

import pickle
import threading
from contextlib import closing

import cloudpickle

from reinforge.core.errors import ReinforgeError, SettingsError
from reinforge.tools.sweep.definitions import Definitions
from reinforge.training.dataset import read_dataset
from reinforge.training.devices import is_large
from reinforge.training.experiment import Experiment
from reinforge.training.plan.warm_start import with_inherited_model


class _Scout:
    """Looks at a run's env on a node, since the sweep's own machine may be unable to make it."""

    def takes_gpu(self, job: bytes) -> bool:
        """Returns whether `device: auto` takes a GPU if there is one."""
        definitions, experiment = pickle.loads(job)
        definitions.adopt()
        network = with_inherited_model(experiment).network
        if network.language_model:
            return True
        if not experiment.env:
            return is_large(network, read_dataset(experiment.dataset, None).agent)
        with closing(experiment.source(training=True).open(1, experiment.seed)) as env:
            return env.info.device.startswith("cuda") or any(is_large(network, agent) for agent in env.info.groups)


def needs_gpu(definitions: Definitions, experiment: Experiment, stop: threading.Event) -> bool:
    """Returns whether the run will use a GPU. Reserving one for every run would make small runs wait in line."""
    from reinforge.training.cluster.actors import ActorHandle, Lost, Needs, ready, refuse_unmeetable

    if experiment.device != "auto":
        return experiment.device == "cuda"
    try:
        refuse_unmeetable([("run", Needs(cpus=1, gpus=1))])
    except SettingsError:
        return False
    scout = ActorHandle(Needs(cpus=1, gpus=0), 0, _Scout)
    try:
        future = scout.ask("takes_gpu", cloudpickle.dumps((definitions, experiment)))
        while not ready([future], 0.5):
            if stop.is_set():
                return False
        return bool(ActorHandle.answer(future))
    except (Lost, ReinforgeError):
        # A simulator may be unable to start without a GPU. Any other fault comes again in the run, which reports it.
        return True
    finally:
        scout.kill()
