"""The rules by which `algorithm: auto` chooses an algorithm and its settings."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from pydantic import SerializerFunctionWrapHandler, model_serializer

from reinforge.algorithms.common.base import Algorithm
from reinforge.algorithms.dqn import DQN
from reinforge.algorithms.ppo import PPO
from reinforge.algorithms.sac import SAC
from reinforge.core.errors import SettingsError
from reinforge.core.registry import register
from reinforge.core.schedules import Schedule
from reinforge.data.replay.hindsight import ACHIEVED, DESIRED
from reinforge.policy import Network
from reinforge.policy.networks.continuous import SquashedGaussian
from reinforge.spaces import AgentSpec
from reinforge.spaces.leaves import choices

# SAC needs about a tenth of PPO's env steps, but spends milliseconds on each. So it suits a small budget.
_FEW_STEPS = 50_000
_ENVS = 16
_SHORTEST_ROLLOUT = 16
_MOST_MINIBATCHES = 16
_DISCRETE = {"epochs": 8, "gamma": 0.995, "learning_rate": Schedule(start=1.5e-3, end=0), "entropy_coef": 0.003}
_CONTINUOUS = {"epochs": 10, "gamma": 0.995, "learning_rate": Schedule(start=7e-4, end=0)}
_IMAGES = {"epochs": 4, "learning_rate": Schedule(start=2.5e-4, end=0), "entropy_coef": 0.01}


@dataclass(frozen=True)
class Task:
    """What is known of an env before training."""

    groups: Sequence[AgentSpec]
    network: Network
    has_one_agent: bool
    steps: int
    can_relabel: bool
    """Whether a step's reward can be computed for another goal."""
    num_envs: int | None
    """The number of envs, if the user or a vector env has fixed it."""


@dataclass(frozen=True)
class Recommendation:
    """An algorithm for a task, the reason for it, and the other settings that go with it."""

    algorithm: Algorithm
    reason: str
    num_envs: int | None = None
    network: dict[str, Any] = field(default_factory=dict)


@register("algorithm", "auto")
class Auto(Algorithm):
    """Chooses an algorithm and its settings from the env's spaces and the run's `steps`. It takes the settings that
    all algorithms share, such as `gamma`, and passes on those that you give.
    """

    @model_serializer(mode="wrap")
    def _only_given(self, write: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {name: value for name, value in write(self).items() if name in self.model_fields_set}

    def made(self, kind: type[Algorithm], **settings: Any) -> Algorithm:
        """Returns an algorithm with these settings, except where the user has given others."""
        return kind(**settings | self.given)

    def check_run(self, steps: int, num_envs: int) -> None:
        """Always raises, since a new run has put its choice in the place of `auto` by now."""
        raise SettingsError("algorithm: auto chooses only for a whole new run. Name an algorithm here.")

    @property
    def for_trial(self) -> Algorithm:
        """An algorithm that can act in any env, so that its spaces can be read."""
        return PPO()

    def choose(self, task: Task) -> Recommendation:
        """Returns the first off-policy candidate that can train this network, or else PPO."""
        for choice in self._off_policy(task):
            try:
                choice.algorithm.policy_spec(task.groups[0], task.network, ())
            except SettingsError:
                continue
            return choice
        return self._on_policy(task)

    def _off_policy(self, task: Task) -> Iterator[Recommendation]:
        agent = task.groups[0]
        if not task.has_one_agent or task.network.sees_images(agent):
            return
        is_bounded = all(SquashedGaussian.fits(leaf.space) for leaf in agent.action_leaves)
        if task.can_relabel and {ACHIEVED, DESIRED} <= {leaf.name for leaf in agent.observation_leaves}:
            reason = "the observation has a goal, and hindsight replay learns from episodes that miss it"
            yield Recommendation(self.made(SAC if is_bounded else DQN, her=True, gamma=0.95, rollout_length=16), reason)
        if is_bounded and task.steps <= _FEW_STEPS:
            reason = "the actions are continuous and the run is short, so it pays to replay each step many times"
            yield Recommendation(self.made(SAC, rollout_length=16), reason)

    def _on_policy(self, task: Task) -> Recommendation:
        leaves = [leaf for agent in task.groups for leaf in agent.action_leaves]
        network = {}
        if any(map(task.network.sees_images, task.groups)):
            what = "the policy sees images"
            rows = 1024
            settings = _IMAGES
        elif all(choices(leaf.space) for leaf in leaves):
            what = "the actions are discrete"
            rows = 1024
            settings = _DISCRETE
        else:
            what = "some actions are continuous"
            rows = 2048
            settings = _CONTINUOUS
            if all(SquashedGaussian.fits(leaf.space) for leaf in leaves):
                what = "the actions are continuous"
                network = _for_bounded_actions(task.network)
        num_envs = task.num_envs or _ENVS
        if "rollout_length" in self.model_fields_set:
            length = self.rollout_length
        else:
            length = max(rows // num_envs, _SHORTEST_ROLLOUT)
        sizes = {"rollout_length": length, "minibatch_size": max(256, length * num_envs // _MOST_MINIBATCHES)}
        if not task.has_one_agent:
            what = f"there are several agents, {what}"
        return Recommendation(self.made(PPO, **settings, **sizes), what, num_envs, network)


def _for_bounded_actions(given: Network) -> dict[str, Any]:
    """Returns PPO's network settings for bounded actions, without those that the user has decided."""
    settings: dict[str, Any] = {}
    if given.activation is None and given.hidden != ():
        settings["activation"] = "relu"
    if not (given.head or given.distribution):
        settings["distribution"] = {"name": "gaussian", "log_std": -0.5}
    return settings
