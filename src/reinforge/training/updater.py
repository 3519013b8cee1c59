"""The learning half of training: one learner for each policy that learns."""

import logging
from collections.abc import Mapping
from typing import Any

from reinforge.errors import CheckpointError
from reinforge.learner import Learner, Progress
from reinforge.policy import Policy
from reinforge.seeding import derive_seed
from reinforge.steps import engine_of
from reinforge.table import Table
from reinforge.training.plan import Plan

logger = logging.getLogger("reinforge")


class Updater:
    """Trains the very modules that it is given."""

    def __init__(self, plan: Plan, policies: Mapping[str, Policy], seed: int) -> None:
        self._plan = plan
        self.learners = {
            name: Learner(policies[name], algorithm, derive_seed(seed, "learner", name), plan.experiment.engine)
            for name, algorithm in plan.algorithms.items()
        }

    def learn(self, tables: Mapping[str, Table], progress: Progress) -> dict[str, Any]:
        metrics: dict[str, Any] = {}
        for name, learner in self.learners.items():
            if name in tables:
                metrics |= {
                    self._plan.prefix(name) + key: it for key, it in learner.learn(tables[name], progress).items()
                }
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
