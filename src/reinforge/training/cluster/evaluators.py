"""Evaluation on actors of its own, while training goes on."""

import copy
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from reinforge.core.errors import EnvError, ReinforgeError
from reinforge.envs.process.restarts import Restarts
from reinforge.multiagent.pool import Weights
from reinforge.policy import Policy
from reinforge.training.cluster.actors import Actor, Future, Lost, Needs, ready
from reinforge.training.cluster.remote import RemoteEvaluator, weights_of
from reinforge.training.stages.evaluator import Evaluator, Verdict
from reinforge.training.stages.resolve import Plan


@dataclass
class _Job:
    steps: int
    sections: dict[str, Any]
    snapshots: Mapping[int, Weights]
    actor: Actor
    future: Future = None

    def start(self) -> None:
        weights = {name: stored["weights"] for name, stored in self.sections["policies"].items()}
        self.future = self.actor.ask("evaluate", weights, dict(self.snapshots))


class Evaluators(Evaluator):
    """Each takes whole evaluations. Training waits only when all are busy."""

    def __init__(self, plan: Plan, policies: Mapping[str, Policy], restarts: Restarts) -> None:
        super().__init__(plan, policies)
        assert plan.experiment.evaluation is not None
        self._restarts = restarts
        self._numbers: dict[Actor, int] = {}
        self._idle = [self._hire(number) for number in range(plan.experiment.evaluation.runners)]
        self._jobs: deque[_Job] = deque()

    def _hire(self, number: int) -> Actor:
        experiment = self._plan.experiment
        assert experiment.cluster is not None
        needs = Needs.of(experiment.cluster, "runner")
        actor = Actor(needs, experiment.seed, RemoteEvaluator, self._plan, weights_of(self._policies), number)
        self._numbers[actor] = number
        return actor

    def rehearse(self) -> None:
        assert self._plan.experiment.cluster is not None
        actor = self._idle[0]
        if not ready([actor.started], self._plan.experiment.cluster.start_timeout):
            raise ReinforgeError("an evaluation runner did not start within cluster.start_timeout.")
        try:
            Actor.answer(actor.started)
            Actor.answer(actor.ask("rehearse"))
        except Lost as failure:
            raise EnvError(str(failure)) from None

    def submit(self, steps: int, sections: dict[str, Any], snapshots: Mapping[int, Weights]) -> None:
        while not self._idle:
            self._finish_oldest(wait=True)
        self._jobs.append(_Job(steps, copy.deepcopy(sections), snapshots, self._idle.pop()))
        self._jobs[-1].start()

    def _finish_oldest(self, wait: bool) -> bool:
        job, experiment = self._jobs[0], self._plan.experiment
        assert experiment.cluster is not None
        try:
            if not ready([job.future], 0.25 * wait):
                if ready([job.actor.started], 0):
                    job.actor.check(experiment.env_timeout)
                elif job.actor.age > experiment.cluster.start_timeout:
                    raise Lost("it did not start within cluster.start_timeout.")
                return False
            Actor.answer(job.actor.started)
            self._verdicts.append(Verdict(job.steps, Actor.answer(job.future), job.sections))
        except Lost as failure:
            job.actor.kill()
            self._restarts.spend("an evaluation runner", str(failure))
            job.actor = self._hire(self._numbers.pop(job.actor))
            job.start()
            return False
        self._idle.append(self._jobs.popleft().actor)
        return True

    def take(self, wait: bool) -> list[Verdict]:
        while self._jobs and (self._finish_oldest(wait) or wait):
            pass
        return super().take(wait)

    def close(self) -> None:
        for actor in (*self._idle, *(job.actor for job in self._jobs)):
            actor.kill()
