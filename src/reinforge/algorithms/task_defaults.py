"""The defaults that depend on the task, which planning fills in for the settings that the user has left out."""

import inspect
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from reinforge.algorithms.common.base import Algorithm
from reinforge.algorithms.common.on_policy import OnPolicy
from reinforge.algorithms.dqn import DQN
from reinforge.algorithms.ppo import PPO
from reinforge.algorithms.sac import SAC
from reinforge.algorithms.td3 import TD3
from reinforge.core.parts import Part
from reinforge.core.schedules import Schedule, start_of
from reinforge.policy import Network
from reinforge.policy.networks.continuous import SquashedGaussian
from reinforge.spaces import AgentSpec
from reinforge.spaces.leaves import choices

Kind = TypeVar("Kind", bound=Algorithm)

FEW_STEPS = 50_000
"""The most steps that a short run has."""

_SHORT_ROLLOUT = 16
_MOST_MINIBATCHES = 16
_SMALLEST_MINIBATCH = 256
# PPO's fields have the values for continuous actions. These tables say what differs.
_DISCRETE = {"epochs": 8, "learning_rate": Schedule(start=1.5e-3, end=0), "entropy_coef": 0.003}
_IMAGES = {"epochs": 4, "learning_rate": Schedule(start=2.5e-4, end=0), "entropy_coef": 0.01, "gamma": 0.99}
_NARROW_GAUSSIAN = Part("distribution", "gaussian", {"log_std": -0.5})


@dataclass(frozen=True)
class Task:
    """What an algorithm's defaults depend on."""

    policies: Sequence[tuple[AgentSpec, Network]]
    """The spaces and the network of each policy that these settings train."""
    num_envs: int
    steps: int

    @property
    def has_images(self) -> bool:
        return any(network.sees_images(agent) for agent, network in self.policies)

    @property
    def is_discrete(self) -> bool:
        return all(choices(leaf.space) for agent, _ in self.policies for leaf in agent.action_leaves)

    @property
    def longest_window(self) -> int:
        """The length of the longest sequence that a memory is trained on, or 1 without memory."""
        return max(network.window if network.memory else 1 for _, network in self.policies)


def has_bounded_actions(agent: AgentSpec) -> bool:
    """Returns whether every part of the action is continuous, with a lower and an upper bound."""
    return all(SquashedGaussian.fits(leaf.space) for leaf in agent.action_leaves)


def _is_redefined(algorithm: Algorithm, base: type[Algorithm], name: str) -> bool:
    """Returns whether a subclass of `base` has given this setting a default of its own."""
    subclasses = [kind for kind in type(algorithm).__mro__ if kind not in base.__mro__]
    return any(name in inspect.get_annotations(kind) or name in vars(kind) for kind in subclasses)


def _filled(algorithm: Kind, base: type[Algorithm], **defaults: Any) -> Kind:
    """Returns the algorithm with those of these defaults of `base` that neither the user nor a subclass has set."""
    inherited = {name: value for name, value in defaults.items() if not _is_redefined(algorithm, base, name)}
    return algorithm.with_defaults(**inherited)


def _ppo_rollout_length(task: Task) -> int:
    if task.has_images or task.is_discrete:
        rows = 1024
    else:
        rows = 2048
    # The last rollout is finished, so a longer one would overrun a very short run.
    length = min(rows // task.num_envs, math.ceil(task.steps / task.num_envs))
    return max(length, _SHORT_ROLLOUT, min(task.longest_window, rows))


def _for_ppo(algorithm: PPO, task: Task) -> PPO:
    algorithm = _filled(algorithm, PPO, rollout_length=_ppo_rollout_length(task))
    rows = algorithm.rollout_length * task.num_envs
    algorithm = _filled(algorithm, PPO, minibatch_size=max(_SMALLEST_MINIBATCH, rows // _MOST_MINIBATCHES))
    if task.has_images:
        algorithm = _filled(algorithm, PPO, **_IMAGES)
    elif task.is_discrete:
        algorithm = _filled(algorithm, PPO, **_DISCRETE)
    if algorithm.desired_kl:
        # An adaptive rate takes the place of the default schedule.
        return algorithm.changed(learning_rate=start_of(algorithm.learning_rate))
    return algorithm


def _for_curiosity(algorithm: Algorithm) -> Algorithm:
    """Leaves the env's rewards in their own units.

    Until a sparse reward is found, scaling would magnify the small costs on the way to it far beyond the bonus.
    """
    algorithm = _filled(algorithm, Algorithm, scale_rewards=False)
    if isinstance(algorithm, OnPolicy) and not algorithm.scale_rewards:
        # The critic must then cope with returns of any size.
        return _filled(algorithm, OnPolicy, normalize_values=True)
    return algorithm


def for_task(algorithm: Algorithm, task: Task) -> Algorithm:
    """Returns the algorithm with the defaults that suit the task."""
    if algorithm.curiosity:
        algorithm = _for_curiosity(algorithm)
    if isinstance(algorithm, PPO):
        return _for_ppo(algorithm, task)
    for base in (SAC, DQN, TD3):
        if isinstance(algorithm, base) and algorithm.her:
            # The discount is low, as a relabelled goal is only a few steps away.
            return _filled(algorithm, base, gamma=0.95, rollout_length=_SHORT_ROLLOUT)
    if isinstance(algorithm, SAC) and task.steps <= FEW_STEPS:
        # Long rollouts save time, but in a short run it matters more to act with the newest weights.
        return _filled(algorithm, SAC, rollout_length=_SHORT_ROLLOUT)
    return algorithm


def network_for(algorithm: Algorithm, agent: AgentSpec, network: Network) -> Network:
    """Returns the network of a new policy, with the defaults that suit the agent's spaces."""
    if not isinstance(algorithm, PPO) or not has_bounded_actions(agent) or network.sees_images(agent):
        return network
    defaults: dict[str, Any] = {}
    has_own_activation = network.activation or _is_redefined(algorithm, PPO, "default_network")
    if algorithm.with_default_layers(agent, network).hidden and not has_own_activation:
        defaults["activation"] = "relu"
    has_own_distribution = network.head or network.distribution or _is_redefined(algorithm, PPO, "distribution_for")
    if not (has_own_distribution or algorithm.fixes_distribution):
        defaults["distribution"] = _NARROW_GAUSSIAN
    return network.changed(**defaults)
