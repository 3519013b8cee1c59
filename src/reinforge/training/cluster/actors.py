"""The one Ray actor class, which can host any stage, and the handle through which the trainer calls and watches it."""

import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import ray
import torch
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from reinforge.core import registry
from reinforge.core.errors import BrokenContract, EnvError, ReinforgeError, SettingsError
from reinforge.core.global_randomness import GlobalRandomness
from reinforge.envs.process.relay import Messages, describe_failure, relayed
from reinforge.envs.process.restarts import OutOfRestarts
from reinforge.envs.stepping import STEPPING
from reinforge.training.cluster.head import ClusterLost, require_head, using_ray
from reinforge.training.cluster.remote import bytes_in
from reinforge.training.cluster.session import INLINE_BYTES
from reinforge.training.settings import ClusterSettings

Future = Any


class Lost(Exception):
    """An actor died, hung, or had an env that raised. A replacement may succeed."""


class Needs(NamedTuple):
    """The resources that one actor asks for."""

    cpus: float
    gpus: float

    @classmethod
    def of(cls, settings: ClusterSettings, role: str) -> "Needs":
        """Returns what the settings give a `runner` or a `learner`."""
        cpus = getattr(settings, f"{role}_cpus")
        if cpus is None:
            cpus = float(settings.address != "local")
        if role == "learner" and settings.learners > 1 and 0 < settings.learner_gpus <= 0.5:
            raise SettingsError(
                f"cluster.learner_gpus: with {settings.learner_gpus:g}, two learners may get the same GPU, which NCCL "
                "refuses. Give each more than half a GPU, or use one learner."
            )
        return cls(cpus, getattr(settings, f"{role}_gpus"))


def refuse_unmeetable(wanted: Sequence[tuple[str, Needs]]) -> None:
    """Raises if the nodes cannot hold these actors. It places the largest first, each on the first node with room."""
    alive = [node["Resources"] for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]
    nodes = [Needs(resources.get("CPU", 0), resources.get("GPU", 0)) for resources in alive]
    room = np.array(nodes, float)
    for role, needs in sorted(wanted, key=lambda actor: (actor[1].gpus, actor[1].cpus), reverse=True):
        fits = np.flatnonzero((room + 1e-9 >= needs).all(1))
        if not len(fits):
            total = np.sum([asked for _, asked in wanted], 0)
            have = ", ".join(f"{node.cpus:g} and {node.gpus:g}" for node in nodes)
            raise SettingsError(
                f"cluster: there is no room for a {role} with {needs.cpus:g} CPUs and {needs.gpus:g} GPUs. All actors "
                f"need {total[0]:g} CPUs and {total[1]:g} GPUs, and the nodes have {have}."
            )
        room[fits[0]] -= needs


def _tell_head(operation: Callable[[Any], None], subject: Any) -> None:
    """Ends an actor or a reservation. Ray would wait for a head that is gone."""
    # Any call would start a new Ray, without its safeguards, if this one has been shut down.
    if ray.is_initialized():
        with suppress(ClusterLost):
            require_head(now=True)
            operation(subject)


class Reservation:
    """Holds the room of some actors, so that no waiting actor takes it while they restart."""

    def __init__(self, needs: Needs, count: int) -> None:
        self._group = None
        self.places: list[Any] = ["SPREAD"] * count
        if any(needs):
            self._group = ray.util.placement_group([{"CPU": needs.cpus, "GPU": needs.gpus}] * count, "SPREAD")
            self.places = [PlacementGroupSchedulingStrategy(self._group, index) for index in range(count)]

    def release(self) -> None:
        if self._group:
            _tell_head(ray.util.remove_placement_group, self._group)


def _as_arrays(tree: Any) -> Any:
    """Replaces tensors by arrays for sending, since tensors pickle slowly and may be on a GPU."""
    if isinstance(tree, torch.Tensor):
        if tree.is_floating_point() and tree.dtype not in (torch.float16, torch.float32, torch.float64):
            # NumPy lacks bfloat16 and the like, and float32 holds each of their values exactly.
            return _Array(tree.float().numpy(force=True), tree.dtype)
        return _Array(tree.numpy(force=True), tree.dtype)
    if isinstance(tree, dict):
        return {key: _as_arrays(value) for key, value in tree.items()}
    if type(tree) in (list, tuple):
        return type(tree)(map(_as_arrays, tree))
    return tree


def _tensor(values: np.ndarray, dtype: torch.dtype) -> torch.Tensor:
    return torch.tensor(values).to(dtype)


class _Array(NamedTuple):
    values: np.ndarray
    dtype: torch.dtype

    def __reduce__(self) -> tuple[Any, ...]:
        return _tensor, (self.values, self.dtype)


def share(tree: Any) -> Any:
    """Prepares an argument for many calls. Only a large one goes into Ray's store, where fetching takes round trips."""
    if bytes_in(tree) < INLINE_BYTES:
        return tree
    with using_ray():
        return ray.put(_as_arrays(tree))


def _lost(error: Exception) -> Lost:
    if isinstance(error, ray.exceptions.RuntimeEnvSetupError):
        return Lost(f"its node could not prepare for it: {error}")
    return Lost(f"its process or its node is gone ({type(error).__name__}).")


class WorkerProcess:
    """The Ray actor. It builds one stage and runs the calls to it, with global random generators of its own."""

    def __init__(self, seed: int, threads: int) -> None:
        torch.set_num_threads(threads)
        self._messages = Messages()
        self._randomness = GlobalRandomness(seed)
        self._stage: Any = None
        self._working: int | None = None

    def call(self, method: str, *arguments: Any) -> tuple[Any, list[tuple[int, str]]]:
        """Returns the call's result or its error, and the messages that it logged."""
        result: Any = None
        self._working = threading.get_ident()
        try:
            with self._randomness:
                if method == "build":
                    catalog, build, *rest = arguments
                    registry.adopt(catalog)
                    self._stage = build(*rest)
                else:
                    result = _as_arrays(getattr(self._stage, method)(*arguments))
        except EnvError as error:
            if isinstance(error, BrokenContract | OutOfRestarts):
                result = error
            else:
                result = Lost(describe_failure(error))
        except ReinforgeError as error:
            result = error
        except Exception as error:
            result = ReinforgeError(f"an actor raised {type(error).__name__}: {describe_failure(error)}")
        self._working = None
        return result, self._messages.take()

    @ray.method(concurrency_group="health")
    def health(self) -> tuple[float, str]:
        """Returns how many seconds the present env step has taken, and its stack trace."""
        frame = sys._current_frames().get(self._working or 0)
        began = STEPPING.since
        if frame is None or began is None:
            return 0.0, ""
        return time.monotonic() - began, "".join(traceback.format_stack(frame))


# As a decorator, this would make Ray send the class by value, with copies of the globals that it reads.
_RemoteProcess = ray.remote(concurrency_groups={"health": 1})(WorkerProcess)  # type: ignore[call-overload]


class ActorHandle:
    """Starts an actor, in which `build(*arguments)` makes the stage. Calls run in order, and `started` is the first."""

    def __init__(
        self, needs: Needs, seed: int, build: Callable[..., Any], *arguments: Any, place: Any = "SPREAD"
    ) -> None:
        options = {"num_cpus": needs.cpus, "num_gpus": needs.gpus, "scheduling_strategy": place}
        with using_ray():
            self._handle = _RemoteProcess.options(**options).remote(seed, max(int(needs.cpus), 1))
        self._born = self._heard = time.monotonic()
        self._probe: Future | None = None
        self.started = self.ask("build", registry.catalog(), build, *arguments)

    @property
    def age(self) -> float:
        return time.monotonic() - self._born

    def ask(self, method: str, *arguments: Any) -> Future:
        """Calls a method of the actor's stage, and does not wait for the answer."""
        with using_ray():
            return self._handle.call.remote(method, *map(_as_arrays, arguments))

    @staticmethod
    def answer(future: Future) -> Any:
        """Waits for a call's result, and logs its messages. Raises its error, or `Lost` if the actor is gone."""
        with using_ray():
            try:
                result, messages = ray.get(future)
            except ray.exceptions.RayTaskError as error:
                raise ReinforgeError(f"an actor could not read its call: {error}") from None
            except ray.exceptions.RayError as error:
                raise _lost(error) from None
        return relayed(result, messages)

    def check(self, timeout: float, steps: bool = True) -> None:
        """Raises if the actor is dead or frozen, or with `steps` is stuck in an env step. It does not wait."""
        now = time.monotonic()
        if self._probe is None:
            self._probe = self._handle.health.remote()
            self._heard = now
        elif ready([self._probe], 0):
            probe = self._probe
            self._probe = None
            try:
                seconds, stack = ray.get(probe)
            except ray.exceptions.RayError as error:
                raise _lost(error) from None
            if steps and seconds > timeout:
                raise Lost(f"it passed env_timeout, here:\n{stack}")
        elif now - self._heard > timeout:
            raise Lost("it passed env_timeout, and does not answer.")

    def kill(self) -> None:
        _tell_head(ray.kill, self._handle)


def ready(futures: Sequence[Future], seconds: float) -> list[Future]:
    """Returns the futures that are done, after waiting up to so many seconds for the first."""
    deadline = time.monotonic() + seconds
    while True:
        left = max(deadline - time.monotonic(), 0)
        with using_ray():
            if ray.wait(list(futures), timeout=min(left, 1))[0]:
                return list(ray.wait(list(futures), num_returns=len(futures), timeout=0)[0])
        if left <= 1:
            return []
