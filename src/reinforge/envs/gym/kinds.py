"""Gymnasium's kinds of env: single ones and vector envs."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import gymnasium as gym
from gymnasium.vector import SyncVectorEnv, VectorEnv

from reinforge.envs.adapter import Adapter
from reinforge.envs.gym.envpool import following_seeds
from reinforge.envs.gym.single import Env, SingleEnvs
from reinforge.envs.gym.vector import VectorEnvs, set_vector_attributes
from reinforge.envs.gym.vector_blocks import VectorEnvsInBlocks
from reinforge.envs.gym.with_infos import EnvsWithInfos, needs_infos
from reinforge.envs.opening import EnvKind, Opening
from reinforge.envs.seeded import SeededWhole


def time_limited(envs: list[Env], max_steps: int | None) -> list[Env]:
    """Returns the envs, wrapped to truncate their episodes after `max_steps` if that is given."""
    if max_steps:
        return [gym.wrappers.TimeLimit(env, max_steps) for env in envs]
    return envs


def _time_limit_of(env: Any) -> int | None:
    limits = []
    while isinstance(env, gym.Wrapper):
        if isinstance(env, gym.wrappers.TimeLimit):
            limits.append(env._max_episode_steps)
        env = env.env
    return min(limits, default=None)


def _build(opening: Opening, envs: list[Any], seeds: Sequence[int]) -> Adapter:
    options = opening.options
    for_hindsight = needs_infos(envs[0], options.keeps_infos)
    envs = time_limited(envs, options.max_steps)
    if options.stride:
        envs = [SeededWhole(env, keeps_episode=place == 0) for place, env in enumerate(envs)]
    adapter: Adapter
    if for_hindsight or options.info_columns:
        adapter = EnvsWithInfos(envs, seeds, opening.first_env, options.stride, options.info_columns, for_hindsight)
    else:
        adapter = SingleEnvs(envs, seeds, opening.first_env, options.stride)
    adapter.info = replace(adapter.info, time_limit=_time_limit_of(envs[0]))
    if isinstance(envs[0], SeededWhole):
        adapter.first_seeded = envs[0].calls
    return adapter


def adapt_single_envs(opening: Opening, envs: list[Env]) -> Adapter:
    """Returns the adapter for Gymnasium envs. A kind that converts its own envs into those can end with this."""
    return opening.side_by_side(envs, _build)


def _adapt_inner_envs(opening: Opening) -> Adapter:
    """Takes a vector env apart, so that it resumes exactly and no reused array overwrites a final observation."""
    opening.made[:] = opening.first.envs
    envs = opening.prepared()
    if opening.options.stride:
        # It shares the numbered episodes among its own number of envs.
        opening = opening.with_stride(len(envs))
    adapter = adapt_single_envs(opening, envs)
    adapter.info = replace(adapter.info, sets_num_envs=True)
    return adapter


def _adapt_vector_env(opening: Opening) -> Adapter:
    # This comes before the observer is attached, since seeding replaces an EnvPool and the observer would be left with
    # the old one.
    opening.made[0] = following_seeds(opening.first)
    (env,) = opening.prepared(set_vector_attributes)
    options = opening.options
    if options.stride or options.max_steps:
        return VectorEnvsInBlocks(env, opening.seed_of(0), opening.first_env, options.info_columns, options.max_steps)
    return VectorEnvs(env, opening.seed_of(0), opening.first_env, options.info_columns)


SYNC_VECTOR = EnvKind(lambda opening: type(opening.first) is SyncVectorEnv, _adapt_inner_envs)
VECTOR = EnvKind(lambda opening: isinstance(opening.first, VectorEnv), _adapt_vector_env)
SINGLE = EnvKind(
    lambda opening: isinstance(opening.first, gym.Env),
    lambda opening: adapt_single_envs(opening, opening.copies()),
)
