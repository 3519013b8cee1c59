"""Plays the numbered episodes of an evaluation, so that none of them is a mere copy of another."""

from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import closing

from reinforge.collect.runner import PolicyRouter, Runner
from reinforge.core.global_randomness import GlobalRandomness
from reinforge.envs import Adapter, EnvHost, Episode


def _in_order(episodes: Iterable[Episode], num_envs: int) -> list[Episode]:
    played: Counter[int] = Counter()
    by_number = {}
    for episode in episodes:
        by_number[episode.world + num_envs * played[episode.world]] = episode
        played[episode.world] += 1
    return [by_number[number] for number in sorted(by_number)]


def play_numbered(
    host: EnvHost, count: int, seed: int, router_for: Callable[[Adapter], PolicyRouter]
) -> tuple[list[Episode], dict[str, int]]:
    """Returns the episodes in the order of their numbers, and the env's agents.

    An env that walks through its data would play the same episodes in every copy. Once that shows, the host keeps to
    a single copy.
    """
    with GlobalRandomness(seed), closing(host.open(count, seed)) as env:
        episodes = _in_order(Runner(env, router_for(env)).play(count), env.num_envs)
        if env.num_envs == 1 or env.sets_num_envs or not env.remembers_episodes():
            return episodes, env.agents
    host.most_envs = 1
    return play_numbered(host, count, seed, router_for)
