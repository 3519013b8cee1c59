"""The learning half of training: one learner for each policy that learns."""

import logging
from collections.abc import Mapping
from typing import Any

from reinforge.capture import look_for_changes
from reinforge.capture.named import engine_of
from reinforge.core.contract import AgentSpec
from reinforge.core.distributed import LearnerGroup
from reinforge.core.errors import CheckpointError, SettingsError
from reinforge.core.global_randomness import GlobalRandomness
from reinforge.core.seeding import derive_seed
from reinforge.data.datasets.disk import Dataset
from reinforge.data.table import OfflineData, Table
from reinforge.learner import Learner, Progress
from reinforge.policy import Policy, PolicySpec
from reinforge.storage.loading import load_all
from reinforge.training.experiment import Experiment
from reinforge.training.stages.dataset import prepare, read_dataset
from reinforge.training.stages.resolve import ResolvedExperiment
from reinforge.training.stages.resources import wants_bfloat16

logger = logging.getLogger("reinforge")


def earlier_agent(experiment: Experiment, stored: Mapping[str, Any] | None) -> AgentSpec | None:
    """The spaces and columns of the one policy that is resumed or started from, if there is just one."""
    if stored:
        agents = [PolicySpec(**it["spec"]).agent for it in stored.values() if it["trained"]]
    elif start := experiment.init_from:
        try:
            agents = [it.spec.agent for it in load_all(start.path, start.checkpoint).values()]
        except (SettingsError, CheckpointError) as error:
            raise SettingsError(f"init_from: {error}") from None
    else:
        return None
    return agents[0] if len(agents) == 1 else None


def recorded_for(
    resolved: ResolvedExperiment,
    policies: Mapping[str, Policy],
    dataset: Dataset | None = None,
    earlier: AgentSpec | None = None,
) -> OfflineData | None:
    """The experiment's dataset, if it has one, as its one learning policy needs it. It is read unless it is given."""
    experiment, name = resolved.experiment, next(iter(resolved.algorithms))
    if experiment.dataset is None:
        return None
    policy, agent = policies[name], policies[name].spec.agent
    if dataset is None:
        dataset = read_dataset(experiment.dataset, agent if experiment.env else None, earlier or agent)
        # A policy that was built for an env learns the names of its columns only now.
        agent = agent.with_columns(dataset.agent.columns or agent.columns)
        resolved.specs[name] = policy.spec = policy.spec.model_copy(update={"agent": agent})
    return prepare(dataset, policy, experiment.dataset.validation, experiment.seed)


class Updater:
    """Trains the very modules that it is given."""

    def __init__(
        self,
        resolved: ResolvedExperiment,
        policies: Mapping[str, Policy],
        group: LearnerGroup | None = None,
        dataset: OfflineData | None = None,
    ) -> None:
        self._resolved, experiment = resolved, resolved.experiment
        warmup = experiment.init_from.critic_warmup if experiment.init_from else 0
        self._standing = dataset.table if dataset and experiment.algorithm.offline else None
        self.learners: dict[str, Learner] = {}
        for name, algorithm in resolved.algorithms.items():
            seed = derive_seed(experiment.seed, "learner", name)
            reduced = wants_bfloat16(experiment.precision, policies[name].device)
            # Critics then start the same in every learner.
            with GlobalRandomness(seed):
                self.learners[name] = Learner(
                    policies[name], algorithm, seed, experiment.engine, group, dataset, warmup, reduced
                )

    def learn(self, tables: Mapping[str, Table], progress: Progress) -> dict[str, Any]:
        look_for_changes()
        metrics: dict[str, Any] = {}
        for name, learner in self.learners.items():
            learned = learner.learn(tables.get(name, self._standing), progress)
            metrics |= {self._resolved.prefix(name) + key: value for key, value in learned.items()}
        return metrics | {"engine": engine_of(self.learners.values())}

    def state_dict(self) -> dict[str, Any]:
        return {name: learner.state_dict() for name, learner in self.learners.items()}

    def replay_state(self) -> dict[str, Any]:
        return {name: state for name, it in self.learners.items() if it.replay and (state := it.replay.state_dict())}

    def load_state_dict(self, state: Mapping[str, Any], replay: Mapping[str, Any]) -> None:
        for name, learner in self.learners.items():
            try:
                learner.load_state_dict(state[name])
            except RuntimeError as error:
                raise CheckpointError(f"the stored state does not fit the algorithm: {error}") from None
            if learner.replay and name in replay:
                learner.replay.load_state_dict(replay[name])
            elif learner.replay:
                logger.warning(f"The checkpoint holds no replay for '{name}', so it is refilled before updates go on.")
