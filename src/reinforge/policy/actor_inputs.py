"""Checks the observations, rewards and masks that a user gives an actor, and turns them into columns."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from reinforge.policy.networks.spec import PolicySpec
from reinforge.spaces import ObservationReader, SpaceViolation
from reinforge.spaces.leaves import Array, Arrays
from reinforge.spaces.named import observation_in_space
from reinforge.spaces.observations import mask_of_row
from reinforge.spaces.spec import MASK_KEYS, mask_in
from reinforge.spaces.values import info_of, read_reward, shaped


class InputReader:
    """Reads what an actor is given, for one policy. Whatever does not fit raises a `SpaceViolation`."""

    def __init__(self, spec: PolicySpec, reads_reward: bool) -> None:
        self.agent = spec.agent
        self._reads_reward = reads_reward
        self._reader = ObservationReader(spec.agent, spec.network.actor_leaves(spec.agent))

    def _check_info(self, info: Any) -> None:
        if info is not None and not isinstance(info, Mapping):
            raise SpaceViolation(
                f"info should be a dict, such as {{'action_mask': mask}}, but is a {type(info).__name__}"
            )
        source = self.agent.mask
        if source in ("info", "method") and mask_in(info) is None:
            origin = "env.action_masks()" if source == "method" else "mask"
            raise SpaceViolation(f"this policy was trained with an action mask. Pass info={{'action_mask': {origin}}}")
        if source is None and mask_in(info) is not None:
            raise SpaceViolation(
                "info holds an action mask, but this policy was trained without one and cannot respect it"
            )

    def _with_rewards(self, columns: Arrays, rewards: Any, has_acted: Array) -> Arrays:
        if rewards is None and has_acted.any():
            raise SpaceViolation(
                "this policy sees the previous reward. Pass reward=..., or call reset() for a new episode"
            )
        values = [read_reward(rewards[row]) if acted else 0 for row, acted in enumerate(has_acted)]
        return columns | {"reward": np.array(values, np.float32)}

    def read(self, observation: Any, reward: Any, info: Any, has_acted: Array) -> Arrays:
        """Returns one agent's columns [1, ...]. The one flag in `has_acted` says whether a reward is due."""
        if info is not None or self.agent.mask:
            self._check_info(info)
        try:
            columns = self._reader.read(observation, info)
        except SpaceViolation as error:
            raise SpaceViolation(str(error)) from None
        if not self._reads_reward:
            return columns
        return self._with_rewards(columns, None if reward is None else [reward], has_acted.reshape(1))

    def read_batch(self, observation: Any, reward: Any, info: Any, has_acted: Array) -> Arrays:
        """Returns the columns [agents, ...] of values as a vector env gives them. `has_acted` is [agents].

        A policy that learned from a table also takes a list of its rows.
        """
        self._check_info(info)
        count = len(has_acted)
        agent = self.agent
        columns = self._reader.allocate(count)
        masks = {key: info[key] for key in MASK_KEYS if key in (info or ())}
        is_list = isinstance(observation, list) and (agent.columns or isinstance(next(iter(observation), 0), Mapping))
        if is_list and len(observation) != count:
            raise SpaceViolation(f"there are {len(observation)} observations for a batch of {count}")
        if not is_list:
            self._reader.write_batch(columns, observation, count)
        if is_list or agent.mask:
            for row in range(count):
                try:
                    if is_list:
                        own = observation_in_space(agent, observation[row])
                        self._reader.write(columns, row, own, info_of(masks, row, count))
                    else:
                        mask = mask_of_row(agent, observation, row, count)
                        self._reader.write_mask(columns, row, mask, info_of(masks, row, count), False)
                except SpaceViolation as error:
                    raise SpaceViolation(str(error), row) from None
        self._reader.check(columns)
        if not self._reads_reward:
            return columns
        rewards = None if reward is None else shaped("reward", reward, (count,))
        return self._with_rewards(columns, rewards, has_acted)
