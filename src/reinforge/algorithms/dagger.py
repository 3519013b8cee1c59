"""DAgger (Ross et al. 2011): the policy acts, a teacher labels its states, and it learns from all labels so far."""

from typing import Any, ClassVar, Self

from pydantic import model_validator

from reinforge.algorithms.common.base import Algorithm
from reinforge.algorithms.common.imitation import imitation_minimizer, label_columns
from reinforge.core.registry import register
from reinforge.core.schedules import Rate, Schedule
from reinforge.core.settings import Count, Natural, Positive
from reinforge.data.table import Table
from reinforge.learner import Learner, Objective
from reinforge.policy import Network


@register("algorithm", "dagger")
class DAgger(Algorithm):
    """Imitates the `teacher` in the states that the policy itself reaches. It ignores rewards."""

    default_num_envs: ClassVar[int] = 16
    default_network: ClassVar[dict[str, Any]] = Algorithm.default_network | {"hidden": (128, 128), "activation": "relu"}
    reads_rewards: ClassVar[bool] = False
    has_critic: ClassVar[bool] = False
    takes_stale_rows: ClassVar[bool] = True
    takes_teacher: ClassVar[bool] = True

    learning_rate: Rate = Schedule(start=3e-3, end=0)
    rollout_length: Count = 32
    minibatch_size: Count = 256
    max_grad_norm: Positive | None = 1.0
    scale_rewards: bool = False
    steps_per_update: Positive = 8.0
    """The number of env steps for each gradient step."""
    replay_capacity: Count = 200_000
    """The number of labelled rows that are kept."""
    burn_in: Natural = 8
    """With memory, the number of steps before a sampled sequence that refresh the state and are not learned from."""

    @model_validator(mode="after")
    def _ignores_rewards(self) -> Self:
        self.refuse_changed(["gamma", "scale_rewards", "curiosity"], "does not apply to DAgger, which ignores rewards")
        return self

    def check_network(self, network: Network) -> None:
        if network.memory is None:
            self.refuse_changed(["burn_in"], "applies only with network.memory")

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
