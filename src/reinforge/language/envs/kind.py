"""The kind of env whose actions are text."""

import gymnasium as gym

from reinforge.envs.adapter import Adapter
from reinforge.envs.gym.kinds import time_limited
from reinforge.envs.opening import EnvKind, Opening
from reinforge.language.envs.adapter import TextEnvs
from reinforge.language.envs.prompts import Prompts


def _recognises(opening: Opening) -> bool:
    return isinstance(opening.first, gym.Env) and isinstance(opening.first.action_space, gym.spaces.Text)


def _adapt(opening: Opening) -> Adapter:
    options = opening.options
    envs = opening.copies()
    # Prompts end after one step, and a wrapper would keep their rewards from being computed together.
    if type(envs[0]) is not Prompts:
        envs = time_limited(envs, options.max_steps)
    return TextEnvs(envs, opening.seed, opening.first_env, options)


TEXT = EnvKind(_recognises, _adapt)
