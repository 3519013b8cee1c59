"""Evaluates on Ray actors while training goes on."""

import copy
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from reinforge.core.errors import EnvError, ReinforgeError
from reinforge.envs.process.restarts import Restarts
from reinforge.multiagent.pool import Weights
from reinforge.policy import Policy
from reinforge.training.cluster.actors import ActorHandle, Future, Lost, Needs, ready
from reinforge.training.cluster.config import ClusterConfig
from reinforge.training.cluster.remote import RemoteEvaluator, weights_of
from reinforge.training.evaluation_config import EvaluationConfig
from reinforge.training.stages.evaluator import EvaluationResult


@dataclass
class _Job:
    steps: int
    sections: dict[str, Any]
    snapshots: Mapping[int, Weights]
    actor: ActorHandle
    future: Future = None

    def start(self) -> None:
        weights = {name: stored["weights"] for name, stored in self.sections["policies"].items()}
        self.future = self.actor.ask("evaluate", weights, dict(self.snapshots))


class Evaluators:
    """Each actor takes whole evaluations. Training waits only when all of them are busy."""

    def __init__(
        self,
        cluster: ClusterConfig,
        configs: list[EvaluationConfig],
        policies: Mapping[str, Policy],
        restarts: Restarts,
    ) -> None:
        self._policies = policies
        self._results: list[EvaluationResult] = []
        self._cluster = cluster
        self._restarts = restarts
        self._configs: dict[ActorHandle, EvaluationConfig] = {}
        self._idle = list(map(self._launch, configs))
        self._jobs: deque[_Job] = deque()

    def _launch(self, config: EvaluationConfig) -> ActorHandle:
        cluster = self._cluster
        weights = weights_of(self._policies)
        actor = ActorHandle(
            Needs.of(cluster.settings, "runner"), cluster.seed, RemoteEvaluator, cluster, config, weights
        )
        self._configs[actor] = config
        return actor

    def dry_run(self) -> None:
        actor = self._idle[0]
        if not ready([actor.started], self._cluster.settings.start_timeout):
            raise ReinforgeError("an evaluation runner did not start within cluster.start_timeout.")
        try:
            ActorHandle.answer(actor.started)
            ActorHandle.answer(actor.ask("dry_run"))
        except Lost as failure:
            raise EnvError(str(failure)) from None

    def submit(self, steps: int, sections: dict[str, Any], snapshots: Mapping[int, Weights]) -> None:
        while not self._idle:
            self._finish_oldest(wait=True)
        self._jobs.append(_Job(steps, copy.deepcopy(sections), snapshots, self._idle.pop()))
        self._jobs[-1].start()

    def _finish_oldest(self, wait: bool) -> bool:
        job = self._jobs[0]
        try:
            if not ready([job.future], 0.25 if wait else 0.0):
                if ready([job.actor.started], 0):
                    job.actor.check(self._cluster.env_timeout)
                elif job.actor.age > self._cluster.settings.start_timeout:
                    raise Lost("it did not start within cluster.start_timeout.")
                return False
            ActorHandle.answer(job.actor.started)
            self._results.append(EvaluationResult(job.steps, ActorHandle.answer(job.future), job.sections))
        except Lost as failure:
            job.actor.kill()
            self._restarts.spend("an evaluation runner", str(failure))
            job.actor = self._launch(self._configs.pop(job.actor))
            job.start()
            return False
        self._idle.append(self._jobs.popleft().actor)
        return True

    def take(self, wait: bool) -> list[EvaluationResult]:
        while self._jobs:
            has_finished = self._finish_oldest(wait)
            if not (has_finished or wait):
                break
        results = self._results
        self._results = []
        return results

    def close(self) -> None:
        for actor in (*self._idle, *(job.actor for job in self._jobs)):
            actor.kill()
