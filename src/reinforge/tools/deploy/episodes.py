"""Provides an episode of observations on which an exported policy is checked."""

import copy
import logging
from typing import Any

import numpy as np
from gymnasium.spaces import Graph, Sequence

from reinforge.collect import Player, PolicyRouter
from reinforge.collect.episode_log import EpisodeLog
from reinforge.collect.play import play
from reinforge.core.errors import ReinforgeError
from reinforge.envs import EnvHost, EnvInfo, EnvSource
from reinforge.players.kinds import player_for
from reinforge.players.seat import Seat
from reinforge.players.uniform import RANDOM
from reinforge.policy import NetworkPolicy, PolicySpec
from reinforge.policy.resizing import set_sizes
from reinforge.spaces.collections import read_collection
from reinforge.spaces.leaves import Arrays, Space, varies, wholes
from reinforge.spaces.masks import MaskReader
from reinforge.tools.deploy.run_env import RunEnv

logger = logging.getLogger("reinforge")

_LONGEST = 200


def _played(source: EnvSource, policy: NetworkPolicy) -> list[Arrays]:
    """Returns the first trajectory of an agent that the policy fits. Agents with other spaces act at random."""
    log = EpisodeLog()

    def router_for(env: EnvInfo) -> PolicyRouter:
        players: dict[str, Player] = {}
        for group, agent in enumerate(env.groups):
            fits = policy.spec.agent.difference(agent) is None
            # Its group may hold agents that are not in a MAT policy's team.
            acting = policy if fits and not policy.team else RANDOM
            players[str(group)] = player_for(acting, Seat("the policy", agent, 0, "eager"))
        return log.router(PolicyRouter(players, lambda new: str(new.group)))

    with play(EnvHost(source, 1), 1, 0, router_for) as runner:
        for _ in range(_LONGEST):
            if runner.collect(1).episodes:
                break
    for trajectory in log.trajectories:
        if policy.spec.agent.difference(runner.env.groups[trajectory.group]) is None:
            return trajectory.seen[: len(trajectory.actions)]
    return []


def _sample(space: Space, most_items: int | None, random: np.random.Generator) -> Any:
    """A collection that a pointer picks from has no more items than in training, which a mask would have to cover."""
    if most_items is not None and isinstance(space, Graph):
        return space.sample(num_nodes=min(most_items, 10))
    if most_items is not None and isinstance(space, Sequence):
        return space.sample((int(random.integers(min(most_items, 10))) + 1, None))
    return space.sample()


def _sampled(spec: PolicySpec) -> list[Arrays]:
    agent = spec.agent
    sizes = set_sizes(spec, agent)
    random = np.random.default_rng(0)
    rows = []
    spaces = {leaf.name: copy.deepcopy(leaf.space) for leaf in wholes(agent.observation_leaves)}
    for space in spaces.values():
        space.seed(0)
    for _ in range(_LONGEST // 4):
        row: Arrays = {}
        for name, space in spaces.items():
            value = _sample(space, sizes.get(name), random)
            if varies(space):
                row |= read_collection(space, name, value)
            else:
                row[name] = np.asarray(value)
        # A float space's bounds are often just the largest float, so the samples are clipped.
        row = {name: values.clip(-1e4, 1e4) if values.dtype.kind == "f" else values for name, values in row.items()}
        row["reward"] = np.asarray(random.normal())
        if agent.mask:
            row["mask"] = MaskReader(agent).filled(random.random((1, agent.mask_size)) < 0.5)[0]
        rows.append(row)
    return rows


def trial_episode(env: RunEnv, policy: NetworkPolicy) -> tuple[list[Arrays], str]:
    """Returns an episode's rows, and a description of where they come from.

    They come from the run's env, unless making it fails or needs untrusted code. They are then sampled at random.
    """
    if env.needs_trust:
        return _sampled(policy.spec), "an episode of sampled observations, as its env needs --trust-code"
    if env.source:
        try:
            rows = _played(env.source, policy)
            if rows:
                return rows, f"an episode of {env.source.env}"
        except (ReinforgeError, ValueError) as error:
            logger.debug(f"No env to check on: {error}")
    return _sampled(policy.spec), "an episode of sampled observations"
