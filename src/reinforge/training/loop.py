"""Collecting and learning in turn, and the state of that as a checkpoint holds it."""

import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple, Self

from reinforge.core.errors import CheckpointError, SettingsError
from reinforge.envs import Episode
from reinforge.envs.process.restarts import Restarts
from reinforge.learner import Progress
from reinforge.multiagent.pool import Pool
from reinforge.storage.checkpoint import REPLAY, Checkpoint
from reinforge.storage.files import parse_yaml, yaml_text
from reinforge.storage.policies import policies_section, restore_policies
from reinforge.training.build import Stages
from reinforge.training.stages.collector import CollectRequest, merge_metrics
from reinforge.training.stats import RunStats


class Saved(NamedTuple):
    checkpoint: Checkpoint
    policies: dict[str, Any]
    training: dict[str, Any]
    pool: dict[str, Any] | None

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> Self:
        pool = checkpoint.read("pool") if checkpoint.has("pool") else None
        return cls(checkpoint, checkpoint.read("policies"), checkpoint.read("training"), pool)

    @property
    def attributes(self) -> Any:
        """What `set_env` had been given."""
        return parse_yaml(self.training["env_attributes"], "the checkpoint") or {}


class Loop:
    def __init__(self, stages: Stages, restarts: Restarts) -> None:
        self.stages, self._restarts = stages, restarts
        self._experiment = experiment = stages.resolved.experiment
        self.steps = self._version = 0
        self.stats = RunStats()
        self.pool = Pool(experiment.self_play) if experiment.self_play else None
        self._attributes: dict[str, Any] = {}

    def _request(self) -> CollectRequest:
        total = self._experiment.steps
        request = CollectRequest(self.steps, min(self.steps / total, 1.0), self._version)
        if self.pool is None:
            return request
        self.pool.keep_up(self.steps, total, self.stages.policies)
        return replace(request, chances=self.pool.chances(), snapshots=self.pool.weights)

    def iterate(self) -> tuple[dict[str, Any], list[Episode]]:
        """Collects and learns once."""
        started, request = time.perf_counter(), self._request()
        collected = self.stages.collector.collect(request)
        collected_at = time.perf_counter()
        learned = self.stages.updater.learn(
            collected.tables, Progress(self.steps, self.steps + collected.steps, request.share)
        )
        self.steps, self._version = self.steps + collected.steps, self._version + 1
        self.stats.add(collected.episodes, collected.steps, collected_at - started, time.perf_counter() - collected_at)
        engine = merge_metrics([{"engine": it["engine"]} for it in (collected.metrics, learned)])
        metrics = {"steps": self.steps, **self.stats.metrics(), **collected.metrics, **learned, **engine}
        if self._experiment.workers or self._experiment.cluster:
            metrics["restarts"] = self._restarts.total
        return metrics | (self.pool.record(collected.results) if self.pool else {}), collected.episodes

    def set_env(self, attributes: Mapping[str, Any]) -> None:
        self.stages.collector.configure(attributes)
        self._attributes |= attributes

    def _layout(self) -> dict[str, int]:
        experiment = self._experiment
        learners = experiment.cluster.learners if experiment.cluster else 0
        return {
            "envs": self.stages.resolved.num_envs,
            "workers": experiment.workers,
            "runners": experiment.runners,
            "learners": learners,
        }

    def playable_sections(self) -> dict[str, Any]:
        """What evaluating and deploying need."""
        sections = {"policies": policies_section(self.stages.policies, self.stages.resolved.algorithms)}
        return sections | ({"pool": self.pool.state_dict()} if self.pool else {})

    def sections(self, episodes: bool, trainers_own: Mapping[str, Any]) -> dict[str, Any]:
        training = {
            "total": self._experiment.steps,
            "layout": self._layout(),
            "version": self._version,
            "env_attributes": yaml_text(self._attributes),
            "collector": self.stages.collector.state_dict(episodes),
            "updater": self.stages.updater.state_dict(),
            "restarts": self._restarts.total,
            "tally": self.stats.state_dict(),
        }
        replay = self.stages.updater.replay_state()
        return (
            self.playable_sections()
            | {"training": training | dict(trainers_own)}
            | ({REPLAY: replay} if replay else {})
        )

    def restore(self, saved: Saved) -> None:
        state, self.steps = saved.training, saved.checkpoint.steps
        if self._experiment.steps < min(self.steps, state["total"]):
            raise SettingsError(f"steps: is the run's new total, but {self.steps:,} steps are done already")
        for name, now in self._layout().items():
            if state["layout"][name] != now:
                raise CheckpointError(f"the run had {state['layout'][name]} {name}, and now has {now}.")
        restore_policies(self.stages.policies, saved.policies)
        self._version = state["version"]
        self._restarts.resume(state["restarts"])
        if saved.attributes:
            self.set_env(saved.attributes)
        self.stages.updater.load_state_dict(state["updater"], saved.checkpoint.read_replay())
        self.stages.collector.load_state_dict(state["collector"])
        self.stats.load_state_dict(state["tally"])
        if self.pool and saved.pool:
            self.pool.load_state_dict(saved.pool)
