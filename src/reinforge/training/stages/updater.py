"""The learning half of an iteration: it hands each rollout to the learner of its policy."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from reinforge.algorithms import Algorithm
from reinforge.algorithms.common.offline import ValueLimit
from reinforge.capture import Engine, look_for_changes
from reinforge.capture.named import engine_of
from reinforge.core.distributed import LearnerGroup
from reinforge.core.errors import CheckpointError
from reinforge.core.global_randomness import GlobalRandomness
from reinforge.core.seeding import derive_seed
from reinforge.data.table import OfflineData, Table
from reinforge.envs import EnvSource
from reinforge.learner import Learner, Progress
from reinforge.policy import Policy
from reinforge.training.resources import wants_bfloat16
from reinforge.training.stages.collector import named_metrics

logger = logging.getLogger("reinforge")


@dataclass(frozen=True)
class UpdaterConfig:
    algorithms: dict[str, Algorithm]
    """The algorithm of each policy that learns."""
    seed: int
    engine: Engine
    precision: str
    critic_warmup: int
    env: EnvSource | None = None
    """The env, of which hindsight replay makes a copy to get its reward function."""


class Updater:
    """Trains the policy objects that it is given, in place."""

    def __init__(
        self,
        config: UpdaterConfig,
        policies: Mapping[str, Policy],
        dataset: OfflineData | None = None,
        group: LearnerGroup | None = None,
    ) -> None:
        is_offline = any(it.offline for it in config.algorithms.values())
        self._offline_table = dataset.table if dataset and is_offline else None

        def make_env() -> Any:
            return config.env.make(group.rank if group else 0) if config.env else None

        self.learners: dict[str, Learner] = {}
        self._limits: dict[str, ValueLimit] = {}
        for name, algorithm in config.algorithms.items():
            seed = derive_seed(config.seed, "learner", name)
            in_bfloat16 = wants_bfloat16(config.precision, policies[name].device)
            # The seed gives a critic the same initial weights on every learner of a cluster.
            with GlobalRandomness(seed):
                self.learners[name] = Learner(
                    policies[name],
                    algorithm,
                    seed,
                    config.engine,
                    group,
                    dataset,
                    config.critic_warmup,
                    in_bfloat16,
                    make_env,
                )
            if dataset and algorithm.offline:
                self._limits[name] = ValueLimit(self.learners[name], algorithm.gamma)

    def learn(self, tables: Mapping[str, Table], progress: Progress) -> dict[str, Any]:
        look_for_changes()
        metrics: dict[str, Any] = {}
        for name, learner in self.learners.items():
            own = learner.learn(tables.get(name, self._offline_table), progress)
            if name in self._limits and "q_value" in own:
                self._limits[name].check(own["q_value"])
            metrics |= named_metrics(own, name, self.learners)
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
