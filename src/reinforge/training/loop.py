"""One iteration of training: collect a rollout, then learn from it."""

import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from reinforge.capture.autotune import ThreadSwitch
from reinforge.envs import Episode
from reinforge.envs.process.restarts import Restarts
from reinforge.learner import Progress
from reinforge.multiagent.pool import Pool
from reinforge.training.build import Stages
from reinforge.training.env_watch import EnvWatch
from reinforge.training.multipliers import Multipliers
from reinforge.training.plan.plan import Plan
from reinforge.training.stages.collector import CollectRequest, merge_metrics
from reinforge.training.stats import RunStats


class Loop:
    """Holds the stages and all else that lasts from one iteration to the next."""

    def __init__(self, stages: Stages, plan: Plan, restarts: Restarts) -> None:
        experiment = plan.asked
        env = plan.env
        self.stages = stages
        self.restarts = restarts
        self.total_steps = experiment.steps
        self.steps = 0
        self.version = 0
        self.skipped = 0
        """How many iterations the rounds are ahead, or behind, so that a fork goes on with its parent's prompts."""
        self.stats = RunStats()
        self.pool = Pool(experiment.self_play) if experiment.self_play else None
        self.multipliers = Multipliers(experiment.constraints, experiment.steps, list(plan.algorithms))
        self._lessons = plan.demands.lessons
        self.env_attributes: dict[str, Any] = {}
        self._can_restart = bool(experiment.workers or experiment.cluster)
        self._threads = ThreadSwitch()
        # Envs that play in rounds share their seeds on purpose, and a dataset has no envs.
        is_watched = not (env.plays_in_rounds or experiment.algorithm.offline)
        has_copies = env.num_envs > 1 and not env.has_own_starts
        self._watch: EnvWatch | None = None
        if is_watched:
            self._watch = EnvWatch(stages.policies, has_copies)

    def _request(self) -> CollectRequest:
        request = CollectRequest(self.steps, min(self.steps / self.total_steps, 1.0), self.version, self.skipped)
        if self.pool is None:
            return request
        self.pool.keep_up(self.steps, self.total_steps, self.stages.policies)
        return replace(request, chances=self.pool.chances(), snapshots=self.pool.weights)

    def iterate(self) -> tuple[dict[str, Any], list[Episode]]:
        """Returns the iteration's metrics and the episodes that ended in it."""
        started = time.perf_counter()
        request = self._request()
        with self._threads.iteration():
            rollout = self.stages.collector.collect(request)
            if self._watch:
                self._watch.add(rollout.tables, rollout.episodes)
            collected = time.perf_counter()
            # As far as a teacher holds the policy, no multiplier can move it, and the integral would only wind up.
            freedom = 1 - self._lessons.pull(self.steps) ** 0.5 if self._lessons else 1
            self.multipliers.update(rollout.episodes, freedom * rollout.steps)
            progress = Progress(self.steps, self.steps + rollout.steps, request.fraction, self.multipliers.values)
            learned = self.stages.updater.learn(rollout.tables, progress)

        self.steps = progress.steps
        self.version += 1
        self.stats.add(rollout.episodes, rollout.steps, collected - started, time.perf_counter() - collected)
        engine = merge_metrics([{"engine": rollout.metrics["engine"]}, {"engine": learned["engine"]}])
        metrics = {"steps": self.steps, **self.stats.metrics(), **rollout.metrics, **learned, **engine}
        metrics |= self.multipliers.metrics()
        if self._can_restart:
            metrics["restarts"] = self.restarts.total
        if self.pool:
            metrics |= self.pool.record(rollout.results)
        return metrics, rollout.episodes

    def set_env(self, attributes: Mapping[str, Any]) -> None:
        self.stages.collector.configure(attributes)
        self.env_attributes |= attributes
