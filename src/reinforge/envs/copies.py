"""Finds out whether two copies of an env disturb each other, as they do if they share one simulator."""

import copy
import pickle
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np
from gymnasium import spaces

from reinforge.core.errors import BrokenContract, ReinforgeError
from reinforge.envs import lasting
from reinforge.envs.adapter import Adapter, Rows
from reinforge.envs.randomness import OwnRandomness
from reinforge.spaces import AgentSpec
from reinforge.spaces.leaves import Array, choices

Opener = Callable[[Any, int], Adapter]
"""Makes an adapter for one env, which it resets with the seed."""

_FEWEST_STEPS = 2
_MOST_STEPS = 40
# A slow env takes only as many steps as fit into this time.
_SECONDS = 0.1


class SharedSimulator(BrokenContract):
    """Copies of an env in one process disturb each other."""


def _legal_actions(spec: AgentSpec, rows: Rows, generator: np.random.Generator) -> list[Array]:
    """Returns random actions. Each discrete element has its own part of the flat mask, in order."""
    count = len(rows.slot)
    mask = rows.columns.get("mask")
    actions = []
    offset = 0
    for leaf in spec.action_leaves:
        discrete = choices(leaf.space)
        if discrete is None:
            space: spaces.Space[Any] = copy.deepcopy(leaf.space)
            space.seed(int(generator.integers(2**31)))
            actions.append(np.stack([space.sample() for _ in range(count)]))
            continue
        starts = np.broadcast_to(discrete[0], leaf.shape).ravel()
        sizes = np.broadcast_to(discrete[1], leaf.shape).ravel()
        elements = []
        for start, size in zip(starts, sizes, strict=True):
            legal = 1 if mask is None else mask[:, offset : offset + size]
            scores = (1 + generator.random((count, size))) * legal
            elements.append(start + scores.argmax(1))
            offset += size
        actions.append(np.stack(elements, 1).reshape(count, *leaf.shape))
    return actions


def _play(open_one: Opener, env: Any, seed: int, endless: bool = False) -> Iterator[bytes]:
    """Yields what the env gives at its reset and after each step. All its random numbers follow from the seed."""
    randomness = OwnRandomness(env, seed)
    generator = np.random.default_rng(seed)
    adapter: Adapter = randomness.call(open_one, env, seed)
    result = adapter.start()
    while not any(spec.dependent_masks for spec in adapter.groups):
        if result.episodes and not endless:
            yield pickle.dumps([(episode.length, episode.returns) for episode in result.episodes])
            return
        yield pickle.dumps([rows.columns if rows else None for rows in result.ready])
        groups = zip(adapter.groups, result.ready, strict=True)
        actions = [_legal_actions(spec, rows, generator) if rows else () for spec, rows in groups]
        result = randomness.call(adapter.step, actions)


def _in_time(steps: Iterator[bytes]) -> list[bytes]:
    taken = []
    moments = [time.monotonic()]
    for step in islice(steps, _MOST_STEPS):
        taken.append(step)
        moments.append(time.monotonic())
        # The median, so that one pause of a busy machine does not cut the trial short.
        if len(taken) > _FEWEST_STEPS and len(taken) * np.median(np.diff(moments)) > _SECONDS:
            break
    return taken


def _disturb(open_one: Opener, envs: Sequence[Any]) -> bool:
    """Returns whether the first env repeats itself alone, but plays differently beside the second."""
    first, second = envs
    states = [lasting.plain_state(env) for env in envs]

    def play_first() -> Iterator[bytes]:
        lasting.restore(first, states[0])
        return _play(open_one, first, 1)

    def beside_second() -> Iterator[bytes]:
        others = _play(open_one, second, 2, endless=True)
        for step in play_first():
            yield step
            # A fault in the second copy ends its play, and shows nothing about the first.
            with suppress(ReinforgeError):
                next(others, None)

    try:
        alone = _in_time(play_first())
        # Copies that disturb each other may well raise an error.
        with suppress(ReinforgeError):
            if list(islice(beside_second(), len(alone))) == alone:
                return False
        # An env that does not even repeat alone says nothing by playing differently.
        return all(list(islice(play_first(), len(alone))) == alone for _ in range(2))
    except ReinforgeError:  # Training meets the same fault, and names its env and step.
        return False
    finally:
        for env, state in zip(envs, states, strict=True):
            lasting.restore(env, state)


def refuse_shared_simulator(open_one: Opener, envs: Sequence[Any]) -> None:
    """Plays a few steps in the first of two envs, alone and beside the second, and raises if the results differ.

    The envs must be reset afterwards. What they count, such as their steps, is put back.
    """
    if _disturb(open_one, envs):
        raise SharedSimulator(
            "copies of the env in one process disturb each other: it played differently while a second copy took "
            "steps. They seem to share a simulator. Give each a process of its own, by setting `workers` to `num_envs`."
        )
