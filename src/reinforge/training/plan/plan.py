"""The plan of a run, from which each stage gets its config."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from reinforge.algorithms import Algorithm
from reinforge.core.errors import CheckpointError
from reinforge.envs import EnvInfo
from reinforge.language.conversations import Conversations
from reinforge.language.planning import as_named
from reinforge.learner.demands import Demands
from reinforge.multiagent.policy_map import PolicyMap, policy_name
from reinforge.policy import Policy
from reinforge.training.dataset import DatasetConfig
from reinforge.training.experiment import Experiment
from reinforge.training.plan.teaching import lessons_of
from reinforge.training.stages.collector import CollectorConfig
from reinforge.training.stages.updater import UpdaterConfig


def _found_from_anywhere(dataset: str) -> str:
    """Returns the absolute path of a dataset, unless it is given by a Minari id."""
    path = Path(dataset)
    if not path.exists():
        return dataset
    target = path.resolve()
    # The suffix tells the format, and a link into a cache may lead to a file without one.
    return str(target if target.suffixes == path.suffixes or target.is_dir() else path.absolute())


@dataclass(frozen=True)
class Plan:
    """An experiment after a look at its env, which has settled the agents, the policies and the remaining defaults."""

    asked: Experiment
    env: EnvInfo
    """All the run's envs together, or its dataset."""
    policy_map: PolicyMap
    algorithms: dict[str, Algorithm]
    """The algorithm of each policy that learns."""
    policies: dict[str, Policy]
    """The policies that learn, and the frozen ones."""
    data_checksums: dict[str, str]
    """The checksum of each file of tasks as the run has read it, by the setting that names it."""
    conversations: Conversations | None = None
    """The dataset of a language model."""

    @cached_property
    def experiment(self) -> Experiment:
        """The settings with every default filled in, unless policies that share a setting have different ones."""
        asked = self.asked
        found: dict[str, dict[str, Any]] = {
            "algorithm": {name: as_named(algorithm) for name, algorithm in self.algorithms.items()},
            "network": {name: self.policies[name].spec.network for name in self.algorithms},
        }
        changes: dict[str, Any] = {"num_envs": None}
        if asked.env:
            changes["num_envs"] = self.env.num_envs
        entries = dict(asked.entries)
        for setting, values in found.items():
            shared = [own for name, own in values.items() if getattr(self.policy_map.settings[name], setting) is None]
            if shared and all(own == shared[0] for own in shared):
                changes[setting] = shared[0]
            for key, entry in entries.items():
                if getattr(entry, setting) is not None:
                    entries[key] = entry.changed(**{setting: values[policy_name(key)]})
        if entries:
            changes["policies"] = entries
        if asked.dataset:
            paths = map(_found_from_anywhere, asked.dataset.path)
            changes["dataset"] = asked.dataset.changed(path=tuple(paths))
        return asked.changed(**changes)

    @property
    def demands(self) -> Demands:
        return Demands(lessons_of(self.asked), tuple(self.asked.constraints))

    @property
    def label(self) -> str:
        return "+".join(dict.fromkeys(algorithm.label for algorithm in self.algorithms.values()))

    def refuse_other_data(self, stored: Mapping[str, str]) -> None:
        """Raises if a file of tasks has another checksum than a checkpoint has stored."""
        for setting, checksum in stored.items():
            if self.data_checksums.get(setting, checksum) != checksum:
                raise CheckpointError(
                    f"the file of {'conversations' if setting == 'dataset' else 'prompts'} in `{setting}` has changed "
                    "since the run was saved. Put the old one back, or fork the run to go on with the new one."
                )

    def collector_config(self) -> CollectorConfig:
        asked = self.asked
        return CollectorConfig(
            self.policy_map,
            self.algorithms,
            self.env.num_envs,
            asked.engine,
            asked.self_play,
            self.demands,
            asked.teacher,
        )

    def dataset_config(self) -> DatasetConfig | Conversations | None:
        experiment = self.experiment
        if experiment.dataset is None or self.conversations:
            return self.conversations
        (policy,) = self.algorithms
        return DatasetConfig(experiment.dataset, policy, experiment.env is not None, experiment.seed)

    def updater_config(self) -> UpdaterConfig:
        asked = self.asked
        warmup = asked.init_from.critic_warmup if asked.init_from else 0
        env = None
        if not asked.is_external and any(algorithm.her_settings for algorithm in self.algorithms.values()):
            # The indices before these belong to the envs of training and of each evaluator.
            evaluators = asked.evaluation.runners if asked.evaluation else 0
            env = replace(asked.source().portable(), first_index=self.env.num_envs * (2 + evaluators))
        return UpdaterConfig(self.algorithms, asked.seed, asked.engine, asked.precision, warmup, env, self.demands)
