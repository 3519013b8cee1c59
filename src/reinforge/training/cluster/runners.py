"""Collecting on several runners, in step or asynchronously, and replacing those that fail."""

import logging
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from reinforge.core.errors import EnvError, ReinforgeError
from reinforge.core.seeding import derive_seed
from reinforge.data.table import concatenate_tables
from reinforge.envs.adapter import another_copy, split_evenly
from reinforge.envs.process.restarts import TIMEOUTS_TO_REPLAY, Restarts
from reinforge.policy import Policy
from reinforge.training.cluster.actors import Actor, Future, Lost, Needs, ready, share
from reinforge.training.cluster.remote import RemoteCollector, weights_of
from reinforge.training.stages.collector import Harvest, Order, merge_metrics
from reinforge.training.stages.resolve import Plan

logger = logging.getLogger("reinforge")

_SECONDS_BETWEEN_CHECKS, _SECONDS_TO_CLOSE = 0.25, 2


@dataclass
class _Seat:
    """One runner's life."""

    actor: Actor
    up: bool = False
    overdue: bool = False
    rollouts: deque[tuple[Future, int]] = field(default_factory=deque)
    """Those asked for, with the version of their weights."""
    snapshots: set[int] = field(default_factory=set)


class Runners:
    """While a replacement starts, or waits for room, the others go on without it."""

    def __init__(self, plan: Plan, policies: Mapping[str, Policy], restarts: Restarts) -> None:
        assert plan.experiment.cluster is not None
        self._plan, self._settings, self._restarts = plan, plan.experiment.cluster, restarts
        self._policies = policies
        self._ranges = split_evenly(plan.worlds, self._settings.runners)
        self._attributes: dict[str, Any] = {}
        self._lives = self._dropped = 0
        self._seats = [self._hire(index) for index in range(len(self._ranges))]

    def _hire(self, index: int) -> _Seat:
        life, self._lives = self._lives, self._lives + 1
        attempt = life if life >= len(self._ranges) else 0
        arguments = self._plan, weights_of(self._policies), self._ranges[index], self._attributes, life, attempt
        seed = derive_seed(self._plan.experiment.seed, "global", life)
        actor = Actor(Needs.of(self._settings, "runner"), seed, RemoteCollector, *arguments)
        actor.ask("configure", self._attributes)
        return _Seat(actor)

    def wait_until_up(self) -> None:
        for index, seat in enumerate(self._seats):
            if not ready([seat.actor.started], self._settings.start_timeout):
                raise ReinforgeError(f"runner {index} did not start within cluster.start_timeout. Is the cluster busy?")
            try:
                seat.actor.answer(seat.actor.started)
            except Lost as failure:
                error = EnvError(f"runner {index} could not start: {failure}")
                raise (another_copy(error) if index else error) from None
            seat.up = True

    def _replace(self, index: int, cause: Lost) -> None:
        own = self._ranges[index]
        self._seats[index].actor.kill()
        self._seats[index].up = False
        self._restarts.spend(f"runner {index} (envs {own.start} to {own[-1]})", str(cause))
        self._seats[index] = self._hire(index)

    def _welcome(self) -> None:
        """Takes in the replacements that have started. Waits only if no runner is up."""
        while True:
            for index, seat in enumerate(self._seats):
                if not seat.up and ready([seat.actor.started], 0):
                    try:
                        seat.actor.answer(seat.actor.started)
                        seat.up = True
                    except Lost as failure:
                        self._replace(index, failure)
                elif not seat.up and not seat.overdue and seat.actor.age > self._settings.start_timeout:
                    seat.overdue = True
                    logger.warning(f"Runner {index} has not started within cluster.start_timeout. Its envs stand idle.")
            if any(seat.up for seat in self._seats):
                return
            if not ready([seat.actor.started for seat in self._seats], self._settings.start_timeout):
                raise EnvError("all runners are lost, and no replacement started within cluster.start_timeout.")

    def _await(self, futures: Mapping[int, Future], everyone: bool = True, timeouts: int = 1) -> dict[int, Any]:
        """The answers by runner: all, or those that are there once one is. Runners that fail are replaced."""
        waiting = dict(futures)
        answers: dict[int, Any] = {}
        while waiting and (everyone or not answers):
            done = ready(list(waiting.values()), _SECONDS_BETWEEN_CHECKS)
            for index, future in list(waiting.items()):
                try:
                    if future in done:
                        answers[index] = Actor.answer(waiting.pop(index))
                    elif not done or not everyone:
                        # Workers have their own watch on steps.
                        experiment = self._plan.experiment
                        self._seats[index].actor.check(timeouts * experiment.env_timeout, steps=not experiment.workers)
                except Lost as failure:
                    waiting.pop(index, None)
                    self._replace(index, failure)
        return dict(sorted(answers.items()))

    def _call(self, method: str, *arguments: Any) -> dict[int, Any]:
        return self._await({at: seat.actor.ask(method, *arguments) for at, seat in enumerate(self._seats) if seat.up})

    def _fill_queues(self, weights: Future, order: Order) -> None:
        for seat in self._seats:
            while seat.up and len(seat.rollouts) < self._settings.queue:
                news = {steps: it for steps, it in order.snapshots.items() if steps not in seat.snapshots}
                seat.snapshots = set(order.snapshots)
                future = seat.actor.ask("collect_with", weights, replace(order, snapshots=news), self._restarts.count)
                seat.rollouts.append((future, order.version))

    def collect(self, order: Order) -> Harvest:
        settings, weights = self._settings, share(weights_of({it: self._policies[it] for it in self._plan.algorithms}))
        harvests: list[Harvest] = []
        lags = []
        while not harvests:
            self._welcome()
            self._fill_queues(weights, order)
            oldest = {index: seat.rollouts[0][0] for index, seat in enumerate(self._seats) if seat.up}
            for index, (harvest, replaced) in self._await(oldest, everyone=not settings.asynchronous).items():
                self._restarts.count += replaced
                if (lag := order.version - self._seats[index].rollouts.popleft()[1]) > settings.max_lag:
                    self._dropped += 1
                else:
                    harvests.append(harvest)
                    lags.append(lag)
        merged = _merge(harvests)
        if settings.asynchronous:
            self._fill_queues(weights, order)
            merged.metrics |= {"lag": max(lags), "dropped_rollouts": self._dropped}
        merged.metrics["runners"] = sum(seat.up for seat in self._seats)
        return merged

    def configure(self, attributes: Mapping[str, Any]) -> None:
        self._call("configure", dict(attributes))
        self._attributes |= attributes
        for seat in self._seats:
            if not seat.up:
                seat.actor.ask("configure", dict(attributes))

    def state_dict(self, episodes: bool = True) -> dict[str, Any]:
        states = self._call("state_dict") if episodes else {}
        return {
            "lives": self._lives,
            "dropped": self._dropped,
            "runners": [states.get(at) for at in range(len(self._seats))],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._lives, self._dropped, restoring = state["lives"], state["dropped"], {}
        for index, own in enumerate(state["runners"]):
            if own is None:
                # A new life, so that its streams are not taken for those in the replay.
                self._seats[index].actor.kill()
                self._seats[index] = self._hire(index)
            else:
                restoring[index] = self._seats[index].actor.ask("load_state_dict", own)
        self._await(restoring, timeouts=TIMEOUTS_TO_REPLAY)

    def close(self) -> None:
        closing = [seat.actor.ask("close") for seat in self._seats if seat.up]
        for future in closing:
            ready([future], _SECONDS_TO_CLOSE)
        for seat in self._seats:
            seat.actor.kill()


def _merge(harvests: list[Harvest]) -> Harvest:
    names = dict.fromkeys(name for harvest in harvests for name in harvest.tables)
    return Harvest(
        {name: concatenate_tables([it.tables[name] for it in harvests if name in it.tables]) for name in names},
        [episode for harvest in harvests for episode in harvest.episodes],
        sum(harvest.steps for harvest in harvests),
        merge_metrics([harvest.metrics for harvest in harvests]),
        [result for harvest in harvests for result in harvest.results],
    )
