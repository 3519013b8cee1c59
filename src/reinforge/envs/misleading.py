"""Refuses envs whose layers would make a return wrong, or a deployed policy other than the trained one."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any

import gymnasium as gym
from gymnasium.spaces import Discrete

from reinforge.core.errors import SettingsError
from reinforge.envs.adaptive import adaptive_wrappers
from reinforge.envs.gym.envpool import is_pool
from reinforge.envs.layers import all_layers, layers_of
from reinforge.spaces import AgentSpec
from reinforge.spaces.spec import find_mask

_MASK_PLACES = {"method": "from action_masks()", "info": "in the info", "observation": "in the observation"}
_REAL_SCORE = "so returns would not be the game's score"
_CLIP_IN_LEARNING = "To clip rewards for learning alone, use connectors=[clip_reward]"


def _name(layer: Any) -> str:
    return type(layer).__name__


def _atari_problems(env: Any) -> Iterator[str]:
    layers = all_layers(env)
    inner = layers_of(env)[-1]
    if _name(inner) == "AtariVectorEnv":
        if inner.spec is None:
            yield (
                "an AtariVectorEnv does not show whether it clips rewards. "
                "Make it with gymnasium.make_vec(ID, reward_clipping=False)"
            )
        elif inner.spec.kwargs.get("reward_clipping", True):
            yield f"ALE's vector env clips rewards, {_REAL_SCORE}. Give it reward_clipping=False. {_CLIP_IN_LEARNING}"
        elif inner.spec.kwargs.get("episodic_life"):
            yield f"ALE's vector env ends an episode at each life, {_REAL_SCORE}. Leave episodic_life out"
    elif is_pool(inner):
        for option in ("reward_clip", "episodic_life"):
            if inner.config.get(option):
                yield f"the pool has {option}=True, {_REAL_SCORE}. Leave that out. {_CLIP_IN_LEARNING}"
    elif any(_name(layer) == "AtariEnv" for layer in layers):
        for layer in layers:
            if _name(layer) in ("ClipReward", "ClipRewardEnv"):
                yield f"{_name(layer)} clips rewards, {_REAL_SCORE}. Leave it out. {_CLIP_IN_LEARNING}"
            if _name(layer) == "EpisodicLifeEnv" or vars(layer).get("terminal_on_life_loss"):
                yield f"{_name(layer)} ends an episode at each life, {_REAL_SCORE}. Let it end with the game"


def refuse_misleading_layers(env: Any) -> None:
    """Raises if a layer keeps running statistics, or makes an Atari game's return differ from its score."""
    for name in adaptive_wrappers(env):
        raise SettingsError(
            f"env: its wrapper {name} keeps running statistics, which are not saved with the policy. Evaluation and a "
            "deployed policy would get other numbers than training did. Leave it out: "
            "algorithm.normalize_observations and algorithm.scale_rewards do its job, and are saved."
        )
    for problem in _atari_problems(env):
        raise SettingsError(f"env: {problem}.")


def _observation_spaces(layer: Any) -> list[Any]:
    space = getattr(layer, "single_observation_space", None) or getattr(layer, "observation_space", None)
    if not callable(space):
        return [space]
    with suppress(AttributeError, NotImplementedError):
        return [space(agent) for agent in layer.possible_agents]
    return []


def _keeps_order(wrapper: Any) -> bool:
    """Returns whether each entry of a mask stands for the same action inside and outside an action wrapper."""
    outer = wrapper.action_space
    inner = wrapper.env.action_space
    if not isinstance(outer, Discrete) or not isinstance(inner, Discrete):
        return True
    twin = copy.copy(wrapper)
    return all(twin.action(outer.start + index) == inner.start + index for index in range(int(outer.n)))


def _may_give_mask(layer: Any, place: str) -> bool:
    if place == "method":
        return hasattr(type(layer), "action_masks") or "action_masks" in vars(layer)
    is_gymnasiums = type(layer).__module__.startswith("gymnasium.")
    if is_gymnasiums:
        return place == "observation" and isinstance(layer, gym.wrappers.TransformObservation)
    return type(layer).reset is not gym.Wrapper.reset


def refuse_misplaced_mask(env: Any, spec: AgentSpec) -> None:
    """Raises if a wrapper renumbers the actions, and the mask comes from inside that wrapper."""
    if not spec.mask or not isinstance(env, gym.Wrapper):
        return
    for layer in layers_of(env):
        if _may_give_mask(layer, str(spec.mask)):
            return
        if isinstance(layer, gym.ActionWrapper) and not _keeps_order(layer):
            raise SettingsError(
                f"env: the wrapper {_name(layer)} changes the actions but not their mask, so the policy would take "
                f"illegal ones. Let it give the mask of its own actions, {_MASK_PLACES[str(spec.mask)]}."
            )


def refuse_hidden_mask(env: Any, groups: Sequence[AgentSpec]) -> None:
    """Raises if an inner layer's observation has an action mask that no agent gets."""
    layers = all_layers(env)
    if any(spec.mask or not spec.mask_size for spec in groups):
        return
    for outer, inner in pairwise(layers):
        if any(isinstance(space, gym.Space) and find_mask(space) for space in _observation_spaces(inner)):
            raise SettingsError(
                f"env: the wrapper {_name(outer)} hides the action mask in the observation, so the policy would take "
                "illegal actions. Leave it out, as Reinforge reads nested observations itself, or also give the mask "
                "as info['action_mask']."
            )
