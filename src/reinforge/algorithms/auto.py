"""The rules by which `algorithm: auto` chooses an algorithm."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

from pydantic import SerializerFunctionWrapHandler, model_serializer

from reinforge.algorithms.common.base import Algorithm
from reinforge.algorithms.dqn import DQN
from reinforge.algorithms.ppo import PPO
from reinforge.algorithms.sac import SAC
from reinforge.algorithms.task_defaults import FEW_STEPS, Task, has_bounded_actions
from reinforge.algorithms.td3 import TD3
from reinforge.core.errors import SettingsError
from reinforge.core.registry import register
from reinforge.data.replay.hindsight import ACHIEVED, DESIRED


@dataclass(frozen=True)
class Choice:
    """An algorithm for a task, and the reason for it."""

    algorithm: Algorithm
    reason: str


@register("algorithm", "auto")
class Auto(Algorithm):
    """Chooses an algorithm from the env's spaces and the run's `steps`. It takes the settings that all algorithms
    share, such as `gamma`, and passes on those that you give.
    """

    takes_teacher: ClassVar[bool] = True
    takes_constraints: ClassVar[bool] = True

    @model_serializer(mode="wrap")
    def _only_given(self, write: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {name: value for name, value in write(self).items() if name in self.model_fields_set}

    def made(self, kind: type[Algorithm], **settings: Any) -> Algorithm:
        """Returns an algorithm with these settings, and those that the user has given."""
        return kind(**settings | self.given)

    def check_run(self, steps: int, num_envs: int) -> None:
        """Always raises, since a new run has put its choice in the place of `auto` by now."""
        raise SettingsError("algorithm: auto chooses only for a whole new run. Name an algorithm here.")

    @property
    def for_trial(self) -> Algorithm:
        """An algorithm that can act in any env, so that its spaces can be read."""
        return PPO()

    def off_policy(self, task: Task, has_one_agent: bool, can_relabel: bool) -> Iterator[Choice]:
        """Yields the off-policy algorithms that suit the task better than PPO, the best first.

        `can_relabel` says whether a step's reward can be computed for another goal.
        """
        if not has_one_agent or task.has_images:
            return
        ((agent, _),) = task.policies
        is_bounded = has_bounded_actions(agent)
        if can_relabel and {ACHIEVED, DESIRED} <= {leaf.name for leaf in agent.observation_leaves}:
            reason = "the observation has a goal, and hindsight replay learns from episodes that miss it"
            yield Choice(self.made(SAC if is_bounded else DQN, her=True), reason)
        # SAC needs about a tenth of PPO's env steps, but spends milliseconds on each.
        if is_bounded and task.steps <= FEW_STEPS:
            reason = "the actions are continuous and the run is short, so it pays to replay each step many times"
            yield Choice(self.made(SAC), reason)

    def on_policy(self, task: Task, has_one_agent: bool) -> Choice:
        """Returns PPO, which can learn any task."""
        if task.has_images:
            reason = "the policy sees images"
        elif task.is_discrete:
            reason = "the actions are discrete"
        elif all(has_bounded_actions(agent) for agent, _ in task.policies):
            reason = "the actions are continuous"
        else:
            reason = "some actions are continuous"
        if not has_one_agent:
            reason = f"there are several agents, {reason}"
        return Choice(self.made(PPO), reason)

    def for_policies_without_density(self) -> list[Choice]:
        """Returns the algorithms that can start from a policy that gives PPO no probabilities."""
        return [
            Choice(self.made(DQN), "the policy that it starts from has action values"),
            Choice(self.made(TD3), "the policy that it starts from is deterministic"),
        ]
