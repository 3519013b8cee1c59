"""DAgger (Ross et al. 2011): the policy acts, a teacher labels its states, and it learns from all labels so far."""

from typing import Any, ClassVar, Self

from pydantic import model_validator

from reinforge.algorithms.common.base import Algorithm
from reinforge.algorithms.common.imitation import imitation_minimizer, label_columns
from reinforge.algorithms.common.sampling import ReplayAlgorithm
from reinforge.core.registry import register
from reinforge.core.schedules import Rate, Schedule
from reinforge.core.settings import Count, Positive
from reinforge.data.table import Table
from reinforge.learner import Learner, Objective


@register("algorithm", "dagger")
class DAgger(ReplayAlgorithm):
    """Imitates the `teacher` in the states that the policy itself reaches. It ignores rewards."""

    default_num_envs: ClassVar[int] = 16
    default_network: ClassVar[dict[str, Any]] = Algorithm.default_network | {"hidden": (128, 128), "activation": "relu"}
    reads_rewards: ClassVar[bool] = False
    has_critic: ClassVar[bool] = False
    takes_teacher: ClassVar[bool] = True

    learning_rate: Rate = Schedule(start=3e-3, end=0)
    rollout_length: Count = 32
    max_grad_norm: Positive | None = 1.0
    steps_per_update: Positive = 8.0
    """The number of env steps for each gradient step."""
    replay_capacity: Count = 200_000
    """The number of labelled rows that are kept."""

    @model_validator(mode="after")
    def _ignores_rewards(self) -> Self:
        self.refuse_changed(["gamma", "scale_rewards", "curiosity"], "does not apply to DAgger, which ignores rewards")
        return self

    def build(self, learner: Learner) -> "DAggerObjective":
        return DAggerObjective(self, learner)


class DAggerObjective(Objective):
    """Minimises the distance from the teacher's actions, on minibatches from all rollouts so far."""

    def __init__(self, settings: DAgger, learner: Learner) -> None:
        super().__init__(learner)
        self._settings = settings
        columns = label_columns(learner.policy)
        self._replay = learner.replay_buffer(settings.replay_capacity, columns, burn_in=settings.burn_in, critic=False)
        self.minimize = imitation_minimizer(learner, settings.learning_rate, 0.0, settings.max_grad_norm)

    def update(self, table: Table) -> None:
        self._replay.add(table)

    def imitate(self) -> None:
        count = self.learner.progress.updates_due(self._settings.steps_per_update)
        self.learner.minimize(self._replay.sample(self._settings.minibatch_size, count), self.minimize)
