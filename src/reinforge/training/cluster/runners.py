"""Collects on several Ray runners, synchronously or asynchronously, and replaces those that fail."""

import logging
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from reinforge.core.errors import EnvError, ReinforgeError
from reinforge.core.seeding import derive_seed
from reinforge.data.table import concatenate_tables
from reinforge.envs.adapter import split_evenly
from reinforge.envs.errors import start_error
from reinforge.envs.lasting import Kept
from reinforge.envs.process.restarts import TIMEOUTS_TO_REPLAY, Restarts
from reinforge.policy import Policy
from reinforge.training.cluster.actors import ActorHandle, Future, Lost, Needs, ready, share
from reinforge.training.cluster.config import ClusterConfig
from reinforge.training.cluster.head import ClusterLost
from reinforge.training.cluster.remote import RemoteCollector, weights_of
from reinforge.training.env_config import EnvConfig
from reinforge.training.stages.collector import CollectorConfig, CollectRequest, CollectResult, merge_metrics

logger = logging.getLogger("reinforge")

_SECONDS_BETWEEN_CHECKS = 0.25
_SECONDS_TO_CLOSE = 2


@dataclass
class _RunnerState:
    """What the trainer knows of one runner."""

    actor: ActorHandle
    up: bool = False
    overdue: bool = False
    rollouts: deque[tuple[Future, int]] = field(default_factory=deque)
    """The rollouts that it has been asked for, each with the version of its weights."""
    snapshots: set[int] = field(default_factory=set)


class RunnerGroup:
    """Splits the envs among the runners. While a replacement starts, or waits for room, the others go on without it."""

    def __init__(
        self,
        cluster: ClusterConfig,
        config: CollectorConfig,
        envs: EnvConfig,
        policies: Mapping[str, Policy],
        restarts: Restarts,
    ) -> None:
        self._cluster = cluster
        self._settings = cluster.settings
        self._config = config
        self._envs = envs
        self._policies = policies
        self._restarts = restarts
        self._ranges = split_evenly(config.num_envs, self._settings.runners)
        self._attributes: dict[str, Any] = {}
        self._kept = [Kept() for _ in self._ranges]
        self._generations = 0
        self._dropped = 0
        self._runners = [self._launch(index) for index in range(len(self._ranges))]

    def _launch(self, index: int) -> _RunnerState:
        generation = self._generations
        self._generations += 1
        configs = (self._cluster, self._config, self._envs)
        weights = weights_of(self._policies)
        needs = Needs.of(self._settings, "runner")
        seed = derive_seed(self._cluster.seed, "global", generation)
        actor = ActorHandle(
            needs, seed, RemoteCollector, *configs, weights, self._ranges[index], self._attributes, generation
        )
        actor.ask("configure", self._attributes)
        kept = self._kept[index]
        if kept.lasting:
            actor.ask("start_anew", kept)
        return _RunnerState(actor)

    def wait_until_up(self) -> None:
        failures = []
        for index, runner in enumerate(self._runners):
            if not ready([runner.actor.started], self._settings.start_timeout):
                raise ReinforgeError(f"runner {index} did not start within cluster.start_timeout. Is the cluster busy?")
            try:
                runner.actor.answer(runner.actor.started)
                runner.up = True
            except Lost as failure:
                failures.append(f"runner {index} could not start: {failure}")
        if failures:
            raise start_error(failures, len(self._runners))

    def _replace(self, index: int, cause: Lost) -> None:
        own = self._ranges[index]
        self._runners[index].actor.kill()
        self._runners[index].up = False
        self._restarts.spend(f"runner {index} (envs {own.start} to {own[-1]})", str(cause))
        self._runners[index] = self._launch(index)

    def _admit_replacements(self) -> None:
        """Takes in the replacements that have started. Waits only if no runner is up."""
        while True:
            for index, runner in enumerate(self._runners):
                if not runner.up and ready([runner.actor.started], 0):
                    try:
                        runner.actor.answer(runner.actor.started)
                        runner.up = True
                    except Lost as failure:
                        self._replace(index, failure)
                elif not runner.up and not runner.overdue and runner.actor.age > self._settings.start_timeout:
                    runner.overdue = True
                    logger.warning(f"Runner {index} has not started within cluster.start_timeout. Its envs stand idle.")
            if any(runner.up for runner in self._runners):
                return
            if not ready([runner.actor.started for runner in self._runners], self._settings.start_timeout):
                raise EnvError("all runners are lost, and no replacement started within cluster.start_timeout.")

    def _await(self, futures: Mapping[int, Future], everyone: bool = True, timeouts: int = 1) -> dict[int, Any]:
        """Waits for all answers, or without `everyone` for the first, and returns them by runner. It replaces failed
        runners.
        """
        waiting = dict(futures)
        answers: dict[int, Any] = {}
        while waiting and (everyone or not answers):
            done = ready(list(waiting.values()), _SECONDS_BETWEEN_CHECKS)
            for index, future in list(waiting.items()):
                try:
                    if future in done:
                        answers[index] = ActorHandle.answer(waiting.pop(index))
                    elif not done or not everyone:
                        # A runner with workers watches their steps itself.
                        self._runners[index].actor.check(timeouts * self._envs.timeout, steps=not self._envs.workers)
                except Lost as failure:
                    waiting.pop(index, None)
                    self._replace(index, failure)
        return dict(sorted(answers.items()))

    def _call(self, method: str, *arguments: Any) -> dict[int, Any]:
        return self._await(
            {at: runner.actor.ask(method, *arguments) for at, runner in enumerate(self._runners) if runner.up}
        )

    def _fill_queues(self, weights: Any, request: CollectRequest) -> None:
        for runner in self._runners:
            while runner.up and len(runner.rollouts) < self._settings.queue:
                news = {
                    steps: snapshot for steps, snapshot in request.snapshots.items() if steps not in runner.snapshots
                }
                runner.snapshots = set(request.snapshots)
                future = runner.actor.ask(
                    "collect_with", weights, replace(request, snapshots=news), self._restarts.count
                )
                runner.rollouts.append((future, request.version))

    def collect(self, request: CollectRequest) -> CollectResult:
        """Returns the runners' rollouts as one. In asynchronous training, it takes those that have arrived."""
        settings = self._settings
        weights = share(weights_of({name: self._policies[name] for name in self._config.algorithms}))
        arrived: list[CollectResult] = []
        lags = []
        while not arrived:
            self._admit_replacements()
            self._fill_queues(weights, request)
            oldest = {index: runner.rollouts[0][0] for index, runner in enumerate(self._runners) if runner.up}
            for index, (collected, replaced) in self._await(oldest, everyone=not settings.asynchronous).items():
                self._restarts.count += replaced
                lag = request.version - self._runners[index].rollouts.popleft()[1]
                if lag > settings.max_lag:
                    self._dropped += 1
                else:
                    arrived.append(collected)
                    lags.append(lag)
        merged = _merge(arrived)
        if settings.asynchronous:
            self._fill_queues(weights, request)
            merged.metrics |= {"lag": max(lags), "dropped_rollouts": self._dropped}
        merged.metrics["runners"] = sum(runner.up for runner in self._runners)
        return merged

    def configure(self, attributes: Mapping[str, Any]) -> None:
        self._call("configure", dict(attributes))
        self._attributes |= attributes
        for kept in self._kept:
            kept.newer |= attributes
        for runner in self._runners:
            if not runner.up:
                runner.actor.ask("configure", dict(attributes))

    def state_dict(self, episodes: bool = True) -> dict[str, Any]:
        states = {}
        # A checkpoint without the episodes in progress is better than none.
        with suppress(ClusterLost):
            if episodes:
                states = self._call("state_dict")
        for index, own in states.items():
            self._kept[index] = Kept.of(own.pop("kept"), self._attributes)
        return {
            "generations": self._generations,
            "dropped": self._dropped,
            "runners": [states.get(at) for at in range(len(self._runners))],
            "kept": [kept.state_dict() for kept in self._kept],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._generations = state["generations"]
        self._dropped = state["dropped"]
        self._kept = [Kept.of(own, self._attributes) for own in state["kept"]]
        restoring = {}
        for index, own in enumerate(state["runners"]):
            if own is None:
                # A new generation has new trajectory ids, which cannot be mistaken for those in the replay buffer.
                self._runners[index].actor.kill()
                self._runners[index] = self._launch(index)
            else:
                whole = own | {"kept": state["kept"][index]}
                restoring[index] = self._runners[index].actor.ask("load_state_dict", whole)
        self._await(restoring, timeouts=TIMEOUTS_TO_REPLAY)

    def close(self) -> None:
        with suppress(ClusterLost):
            closing = [runner.actor.ask("close") for runner in self._runners if runner.up]
            for future in closing:
                ready([future], _SECONDS_TO_CLOSE)
        for runner in self._runners:
            runner.actor.kill()


def _merge(arrived: list[CollectResult]) -> CollectResult:
    tables = {}
    for name in dict.fromkeys(name for collected in arrived for name in collected.tables):
        tables[name] = concatenate_tables([collected.tables[name] for collected in arrived if name in collected.tables])
    return CollectResult(
        tables,
        [episode for collected in arrived for episode in collected.episodes],
        sum(collected.steps for collected in arrived),
        merge_metrics([collected.metrics for collected in arrived]),
        [result for collected in arrived for result in collected.results],
    )
