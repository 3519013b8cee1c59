"""Updates on several Ray learners. If one is lost, all restart from the state that they last reported."""

import math
import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from reinforge.core.distributed import LinkBroken
from reinforge.core.errors import EnvError, ReinforgeError, TrainingError
from reinforge.core.keep import Keep
from reinforge.core.seeding import derive_seed
from reinforge.data.table import Table
from reinforge.envs.process.restarts import OutOfRestarts, Restarts
from reinforge.language.conversations import Conversations
from reinforge.learner import Progress
from reinforge.policy import Policy
from reinforge.policy.attributes import frozen_copy, is_same
from reinforge.policy.policy import DeployedCritic
from reinforge.training.cluster.actors import ActorHandle, Future, Lost, Needs, Reservation, ready
from reinforge.training.cluster.config import ClusterConfig
from reinforge.training.cluster.head import ClusterLost
from reinforge.training.cluster.remote import RemoteUpdater, load_into, weights_of
from reinforge.training.dataset import DatasetConfig
from reinforge.training.stages.collector import merge_metrics, named_metrics
from reinforge.training.stages.updater import ByLearner, UpdaterConfig, share_of

# This is a fraction of the weights' root mean square. Different processors may round differently.
_TOLERATED_DRIFT = 1e-5
_SECONDS_FOR_BAD_NEWS = 3


def refuse_drift(name: str, moments: Sequence[tuple[float, float]]) -> None:
    """Raises if the learners' weights differ, judged by the mean and root mean square that each reports."""
    if np.ptp(moments, axis=0).max() > _TOLERATED_DRIFT * moments[0][1]:
        raise TrainingError(
            f"the learners' weights for '{name}' have drifted apart: their means are {[mean for mean, _ in moments]}. "
            "Change weights only through a minimizer."
        )


class Learners:
    """Splits rollouts among the learners by env, so that a trajectory stays in one replay buffer.

    After each update, the trainer's policies get the new weights.
    """

    def __init__(
        self,
        cluster: ClusterConfig,
        config: UpdaterConfig,
        dataset: DatasetConfig | Conversations | None,
        policies: Mapping[str, Policy],
        restarts: Restarts,
    ) -> None:
        self._cluster = cluster
        self._settings = cluster.settings
        self._configs = (cluster, config, dataset)
        self._policies = policies
        self._restarts = restarts
        self._trained = {name: policies[name] for name in config.algorithms}
        self._groups = {name: algorithm.envs_per_group for name, algorithm in config.algorithms.items()}
        self._states: list[dict[str, Any]] = []
        self._has_old_optimizers = False
        self._failure: EnvError | None = None
        self._actors: list[ActorHandle] = []
        self._needs = Needs.of(self._settings, "learner")
        self._reservation = Reservation(self._needs, self._settings.learners)
        try:
            self._launch()
        except BaseException:
            self.close()
            raise
        self._note_weights()

    def _note_weights(self) -> None:
        """Notes the learners' weights. If the trainer's policies differ later, a callback has changed them."""
        self._reported = {name: frozen_copy(snapshot) for name, snapshot in weights_of(self._trained).items()}

    def _take_states(self, reports: Sequence[dict[str, Any]]) -> None:
        states = [report["state"] for report in reports]
        self._has_old_optimizers = not reports[0]["has_optimizers"]
        if self._has_old_optimizers:
            for name, state in states[0].items():
                state["optimizers"] = self._states[0][name]["optimizers"]
        self._states = states
        for name, policy in self._trained.items():
            critic = reports[0]["critics"][name]
            policy.deployed_critic = DeployedCritic(**critic) if critic else None

    def _launch(self) -> None:
        group = secrets.token_hex(8)
        weights = weights_of(self._policies)
        for rank, place in enumerate(self._reservation.places):
            seed = derive_seed(self._cluster.seed, "learner", rank)
            arguments = (*self._configs, weights, group, rank)
            self._actors.append(ActorHandle(self._needs, seed, RemoteUpdater, *arguments, place=place))

    def wait_until_up(self) -> None:
        self._surviving(self._start)

    def _start(self) -> None:
        self._gather([actor.started for actor in self._actors], self._settings.start_timeout)
        if self._states:
            self._restore(self._states, [], Keep())
        else:
            self._take_states(self._gather([actor.ask("report") for actor in self._actors]))

    def _restore(self, states: ByLearner, replays: ByLearner, keep: Keep) -> None:
        weights = weights_of(self._trained)
        futures = []
        for rank, actor in enumerate(self._actors):
            share = share_of(states, replays, keep, rank, len(self._actors))
            futures.append(actor.ask("restore_and_report", weights, *share))
        self._take_states(self._gather(futures))

    def _gather(self, futures: Sequence[Future], seconds: float = math.inf) -> list[Any]:
        answers: dict[Future, Any] = {}
        error: ReinforgeError | None = None
        deadline = time.monotonic() + seconds
        while waiting := [future for future in futures if future not in answers]:
            if time.monotonic() > deadline:
                raise error or ClusterLost("the learners did not start within cluster.start_timeout.")
            done = ready(waiting, 1)
            for future in done or waiting:
                try:
                    if done:
                        answers[future] = ActorHandle.answer(future)
                    elif seconds == math.inf:
                        self._actors[futures.index(future)].check(self._cluster.env_timeout)
                except Lost as failure:
                    raise Lost(futures.index(future), str(failure)) from None
                except ReinforgeError as raised:
                    # The error may only follow from another learner's death, which Ray will report in a moment.
                    answers[future] = None
                    error = error or raised
                    deadline = min(deadline, time.monotonic() + _SECONDS_FOR_BAD_NEWS)
        if error is not None:
            raise error
        return [answers[future] for future in futures]

    def _surviving(self, work: Callable[[], Any]) -> Any:
        """Does the work, with new learners if these are lost. Once that has failed, it always does."""
        if self._failure is None:
            try:
                return self._retrying(work)
            except (ClusterLost, OutOfRestarts) as failure:
                self._failure = failure
        raise self._failure

    def _retrying(self, work: Callable[[], Any]) -> Any:
        is_new = False
        while True:
            try:
                if is_new:
                    self._start()
                return work()
            except (Lost, LinkBroken) as failure:
                self._kill()
                self._restarts.spend(f"learner {failure.args[0]}", f"{failure.args[1]} All learners restart.")
                self._launch()
                is_new = True

    def learn(self, tables: Mapping[str, Table], progress: Progress) -> dict[str, Any]:
        """Has each learner update from its share of the rows, and copies the new weights into the policies."""
        size = self._settings.learners
        shards = []
        for rank in range(size):
            shard = {}
            for name, table in tables.items():
                is_own = table["world"] // self._groups[name] % size == rank
                shard[name] = table.select(np.flatnonzero(is_own)).columns
            shards.append(shard)
        present = weights_of(self._trained)
        edited = {name: snapshot for name, snapshot in present.items() if not is_same(snapshot, self._reported[name])}

        def update() -> list[Any]:
            pairs = zip(self._actors, shards, strict=True)
            return self._gather([actor.ask("learn_and_report", shard, progress, edited) for actor, shard in pairs])

        reports = self._surviving(update)
        metrics = merge_metrics([report["metrics"] for report in reports])
        for name in self._trained:
            refuse_drift(name, [report["moments"][name] for report in reports])
            means = [report["moments"][name][0] for report in reports]
            metrics |= named_metrics({"mean_weight": means}, name, self._trained)
        load_into(self._trained, reports[0]["weights"])
        self._note_weights()
        self._take_states(reports)
        return metrics

    def states(self) -> ByLearner:
        """Returns the present states, or if the learners are lost for good, the last that they reported."""
        if self._has_old_optimizers:
            with suppress(ClusterLost, OutOfRestarts):
                self._take_states(self._ask_all("report"))
        return self._states

    def replays(self) -> ByLearner:
        try:
            return [own for (own,) in self._ask_all("replays")]
        except (ClusterLost, OutOfRestarts):
            return []

    def _ask_all(self, method: str) -> Any:
        return self._surviving(lambda: self._gather([actor.ask(method) for actor in self._actors]))

    def restore(self, states: ByLearner, replays: ByLearner, keep: Keep) -> None:
        self._surviving(lambda: self._restore(states, replays, keep))

    def _kill(self) -> None:
        while self._actors:
            self._actors.pop().kill()

    def close(self) -> None:
        self._kill()
        self._reservation.release()
