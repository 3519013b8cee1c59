"""The replay buffer as an algorithm uses it: it takes rollouts, gives minibatches, and is saved with the run."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import psutil
from torch import Tensor

from reinforge.core.errors import SettingsError
from reinforge.core.keep import Keep
from reinforge.core.registry import find_function
from reinforge.data.replay import PrioritizedSampler, ReplayBuffer, Sequences, UniformSampler
from reinforge.data.replay.buffer import with_trajectories_closed
from reinforge.data.replay.hindsight import ACHIEVED, DESIRED, Her, Hindsight
from reinforge.data.table import Table
from reinforge.learner.minibatches import Samples
from reinforge.learner.stacks import Minibatches
from reinforge.policy import NetworkPolicy
from reinforge.spaces.leaves import Array, Arrays, empty_column
from reinforge.spaces.ragged import ragged
from reinforge.spaces.step_infos import INFO, info_cell, reads_info

_PRIORITY_BYTES = 32


class Priorities(NamedTuple):
    """The settings of prioritised sampling."""

    exponent: float
    correction: Tensor
    """The exponent of the importance weights, which follows its schedule."""


def example_row(policy: NetworkPolicy, sequences: Sequences) -> Arrays:
    """Returns one row of each of the policy's columns that the buffer must store, which shows its shape and dtype."""
    inputs = {**policy.connectors.stored_spaces, **policy.spec.critic_spaces}
    arrays = {name: empty_column(space, 1) for name, space in inputs.items()}
    arrays |= {name: value.numpy(force=True) for name, value in policy.head.example.items()}
    arrays["mask"] = np.ones((1, policy.spec.agent.mask_size), np.bool_)
    memory = {name: value[None].numpy(force=True) for name, value in policy.initial_memory().items()}
    return {name: arrays[name] for name in (*sequences.inputs, *sequences.outputs) if name in arrays} | memory


def _reward_wrappers(env: Any) -> list[Callable[[float], Any]]:
    """Returns the functions of the reward wrappers around the layer that has `compute_reward`, innermost first."""
    found: list[Callable[[float], Any]] = []
    while isinstance(env, gym.Wrapper) and not hasattr(env, "compute_reward"):
        if isinstance(env, gym.RewardWrapper):
            found.insert(0, env.reward)
        env = env.env
    return found


def _goal_functions(env: Any) -> dict[str, Any]:
    """Returns those of the methods `compute_reward` and `compute_terminated` that any layer of the env has."""
    has = getattr(env, "has_wrapper_attr", partial(hasattr, env))
    get = getattr(env, "get_wrapper_attr", partial(getattr, env))
    return {name: get(name) for name in ("compute_reward", "compute_terminated") if has(name)}


def hindsight_for(
    settings: Her, policy: NetworkPolicy, make_env: Callable[[], Any], random: np.random.Generator
) -> Hindsight:
    """Checks that the policy's goals can be replaced, and finds the functions that judge them."""
    given = policy.spec.actor_spaces
    connectors = policy.connectors
    if not {ACHIEVED, DESIRED} <= given.keys() or given[ACHIEVED].shape != given[DESIRED].shape:
        raise SettingsError(
            "algorithm.her: needs a Dict observation with achieved_goal and desired_goal, which have one shape and "
            f"which the policy sees, but its inputs are {given}"
        )
    if connectors.reads_reward or any(connectors.stored_spaces[goal] != given[goal] for goal in (ACHIEVED, DESIRED)):
        raise SettingsError(
            "algorithm.her: changes goals and rewards, so a connector must not remember them. Leave previous_reward "
            "out, and give frame_stack the `keys` of the other inputs."
        )
    env = make_env()
    if env is None and not settings.reward:
        raise SettingsError(
            "algorithm.her.reward: is required, as the learner has no env to compute rewards. It gets one only if the "
            "algorithm has a setting named `her`, and the env is not external."
        )
    try:
        inner = getattr(env, "envs", [env])[0]
        found = _goal_functions(inner)
    finally:
        getattr(env, "close", lambda: None)()
    reward = found.get("compute_reward")
    if settings.reward:
        reward = find_function(settings.reward)
    if reward is None:
        raise SettingsError("algorithm.her: the env has no method compute_reward. Give one as algorithm.her.reward.")
    terminated = found.get("compute_terminated")
    reads_infos = any(
        reads_info(function, given[ACHIEVED].shape or ()) for function in (reward, terminated) if function
    )
    wrappers = [] if settings.reward else _reward_wrappers(inner)
    return Hindsight(settings, reward, terminated, random, reads_infos, wrappers)


class Replay(Samples):
    """A replay buffer, which `Learner.replay_buffer` makes."""

    table: ReplayBuffer

    def __init__(
        self,
        policy: NetworkPolicy,
        capacity: int,
        sequences: Sequences,
        example: Arrays,
        priorities: Priorities | None,
        random: np.random.Generator,
        learners: int,
    ) -> None:
        capacity = -(-capacity // learners)
        extra = [name for name in sequences.outputs if name not in example]
        self._keeps_infos = sequences.hindsight is not None and sequences.hindsight.reads_infos
        if self._keeps_infos:
            extra.append(INFO)
        table = ReplayBuffer(
            example, list(policy.head.by_leaf), capacity, extra, self._refuse_beyond_memory(priorities)
        )
        sampler: UniformSampler
        if priorities:
            sampler = PrioritizedSampler(table, random, capacity, priorities.exponent)
        else:
            sampler = UniformSampler(table, random)
        super().__init__(table, sampler, sequences, policy.device, learners)
        self._priorities = priorities
        self.has_steps = False
        """Whether there is a step to sample."""

    @staticmethod
    def _refuse_beyond_memory(priorities: Priorities | None) -> Callable[[int, int], None]:
        def refuse(capacity: int, row_bytes: int) -> None:
            size = row_bytes
            if priorities:
                size += _PRIORITY_BYTES
            room = psutil.virtual_memory().total
            if capacity * size > room:
                raise SettingsError(
                    f"algorithm.replay_capacity: {capacity:,} rows of {size:,} bytes need "
                    f"{capacity * size / 2**30:,.1f} GiB, and this machine has {room / 2**30:,.1f} GiB. Half of that "
                    f"holds {room // 2 // size:,} rows."
                )

        return refuse

    def __len__(self) -> int:
        """The number of rows that this learner's buffer holds."""
        return len(self.table)

    def __bool__(self) -> bool:
        return True

    def add(self, table: Table) -> Array:
        """Stores a rollout, and returns where its rows are. If it is larger than the buffer, those are its last."""
        if self.sequences.hindsight:
            self.sequences.hindsight.observe(table)
        places = self.table.append(table)
        self.sampler.admit(places)
        self.has_steps = bool(table.trainable[-self.table.capacity :].any() or self.table.trainable.any())
        return places

    def sample(self, size: int, count: int = 1) -> Minibatches:
        """Returns an iterator of `count` minibatches of `size` steps each, or none while the buffer is empty."""
        if self._priorities and isinstance(self.sampler, PrioritizedSampler):
            self.sampler.correction = float(self._priorities.correction)
        return super().sample(size, count if self.has_steps else 0)

    def state_dict(self) -> dict[str, Any]:
        hindsight = self.sequences.hindsight
        return {
            "buffer": self.table.state_dict(),
            "sampler": self.sampler.state_dict(),
            "hindsight": hindsight.state_dict() if hindsight else None,
        }

    def load_state_dict(self, state: Mapping[str, Any], keep: Keep) -> None:
        """Takes what `replay_share` has made of the learners' states."""
        buffers = state["buffers"]
        if self._keeps_infos:
            for buffer in buffers:
                # Rows that were stored without their infos get empty ones.
                columns = buffer["columns"]
                columns.setdefault(INFO, ragged([info_cell(None)] * len(columns["next"])))
        has_same_sampler = bool(state["sampler"]) == bool(self._priorities)
        if state["shard"] is None and buffers[0]["capacity"] == self.table.capacity and has_same_sampler:
            self.table.load_state_dict(buffers[0])
            self.sampler.load_state_dict(state["sampler"])
        else:
            rank, size = state["shard"] or (0, 1)
            for buffer in buffers:
                for table in self.table.trajectories_of(buffer, rank, size):
                    self.sampler.admit(self.table.append(table))
        self.has_steps = bool(self.table.trainable.any())
        if self.sequences.hindsight and state["hindsight"] is not None:
            self.sequences.hindsight.load_state_dict(state["hindsight"])


def replay_share(states: list[dict[str, Any]], keep: Keep, rank: int, size: int) -> dict[str, Any]:
    """Returns what one of `size` learners loads, given the stored replay of each learner that there was.

    If their number has changed, each gets all the buffers, and takes its `shard` of their trajectories.
    """
    buffers = [state["buffer"] for state in states]
    if not keep.episodes:
        buffers = [with_trajectories_closed(buffer, number, len(buffers)) for number, buffer in enumerate(buffers)]
    is_same = len(states) == size
    own = {name: value for name, value in states[rank if is_same else 0].items() if name != "buffer"}
    if is_same:
        return own | {"buffers": [buffers[rank]], "shard": None}
    return own | {"buffers": buffers, "shard": (rank, size)}
