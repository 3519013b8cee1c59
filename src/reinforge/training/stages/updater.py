"""The learning half of an iteration: it hands each rollout to the learner of its policy."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from reinforge.algorithms import Algorithm
from reinforge.algorithms.common.offline import ValueLimit
from reinforge.capture import Engine, look_for_changes
from reinforge.capture.named import engine_of
from reinforge.core.distributed import LearnerGroup
from reinforge.core.errors import CheckpointError
from reinforge.core.global_randomness import GlobalRandomness
from reinforge.core.keep import Keep
from reinforge.core.seeding import derive_seed
from reinforge.data.table import OfflineData, Table
from reinforge.envs import EnvSource
from reinforge.learner import Learner, Progress
from reinforge.learner.demands import Demands
from reinforge.learner.replay import replay_share
from reinforge.policy import Policy
from reinforge.training.devices import wants_bfloat16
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
    demands: Demands = field(default_factory=Demands)


ByLearner = list[dict[str, Any]]
"""Something of each policy, by name, for each of the learners that split the work. Without a cluster there is one."""


class Share(NamedTuple):
    """What one learner goes on with, by the name of each policy."""

    states: dict[str, Any]
    replays: dict[str, Any]
    keep: Keep


def share_of(states: ByLearner, replays: ByLearner, keep: Keep, rank: int, size: int) -> Share:
    """Returns one learner's part of the stored state, which another number of learners may have saved."""
    if len(states) == size:
        # Only the first learner saves what all have in common.
        own = {name: states[0][name] | state for name, state in states[rank].items()}
    else:
        own = states[0]
        keep = replace(keep, generators=False)
    names = replays[0] if replays else {}
    buffers = {name: replay_share([replay[name] for replay in replays], keep, rank, size) for name in names}
    return Share(own, buffers, keep)


class Updater:
    """Trains the policy objects that it is given, in place."""

    def __init__(
        self,
        config: UpdaterConfig,
        policies: Mapping[str, Policy],
        dataset: OfflineData | None = None,
        group: LearnerGroup | None = None,
    ) -> None:
        is_offline = any(algorithm.offline for algorithm in config.algorithms.values())
        self._offline_table = dataset.table if dataset and is_offline else None

        def make_env() -> Any:
            if config.env:
                return config.env.make(group.rank if group else 0)
            return None

        self.learners: dict[str, Learner[Any]] = {}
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
                    config.demands,
                )
            if dataset and algorithm.offline and algorithm.reads_rewards:
                self._limits[name] = ValueLimit(self.learners[name], algorithm.gamma)

    def learn(self, tables: Mapping[str, Table], progress: Progress) -> dict[str, Any]:
        """Updates each policy from its rollout, or from the dataset, and returns the metrics."""
        look_for_changes()
        metrics: dict[str, Any] = {}
        for name, learner in self.learners.items():
            own = learner.learn(tables.get(name, self._offline_table), progress)
            if name in self._limits and "q_value" in own:
                self._limits[name].check(own["q_value"])
            metrics |= named_metrics(own, name, self.learners)
        return metrics | {"engine": engine_of(self.learners.values())}

    def states(self) -> ByLearner:
        return [{name: learner.state_dict() for name, learner in self.learners.items()}]

    def replays(self) -> ByLearner:
        own = {name: learner.replay.state_dict() for name, learner in self.learners.items() if learner.replay}
        return [{name: state for name, state in own.items() if state}]

    def restore(self, states: ByLearner, replays: ByLearner, keep: Keep) -> None:
        self.load_share(share_of(states, replays, keep, rank=0, size=1))

    def load_share(self, share: Share) -> None:
        for name, learner in self.learners.items():
            try:
                learner.load_state_dict(share.states[name], share.keep)
            except RuntimeError as error:
                raise CheckpointError(f"the stored state does not fit the algorithm: {error}") from None
            if learner.replay and name in share.replays:
                learner.replay.load_state_dict(share.replays[name], share.keep)
            elif learner.replay:
                logger.warning(f"The checkpoint holds no replay for '{name}', so it is refilled before updates go on.")
