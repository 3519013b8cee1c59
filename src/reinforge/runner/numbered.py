"""Plays the numbered episodes of an evaluation, so that none of them is a mere copy of another."""

from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import closing
from itertools import islice

from reinforge.core.global_randomness import GlobalRandomness
from reinforge.envs import Adapter, EnvHost, Episode
from reinforge.envs.adapter import same_rows
from reinforge.runner.runner import PolicyRouter, Runner

_COMPARED_EPISODES = 3


def _in_order(episodes: Iterable[Episode], num_envs: int) -> list[Episode]:
    played: Counter[int] = Counter()
    by_number = {}
    for episode in episodes:
        by_number[episode.world + num_envs * played[episode.world]] = episode
        played[episode.world] += 1
    return [by_number[number] for number in sorted(by_number)]


def _all_start_alike(env: Adapter) -> bool:
    if env.num_envs == 1 or env.sets_num_envs or env.steps_itself or env.plays_in_rounds:
        return False
    for rows in filter(None, env.start().ready):
        each, rest = divmod(len(rows.slot), env.num_envs)
        earlier = {name: column[:-each] for name, column in rows.columns.items()}
        later = {name: column[each:] for name, column in rows.columns.items()}
        if rest or not same_rows(earlier, later):
            return False
    return True


def _outcomes(episodes: Iterable[Episode]) -> list[object]:
    return [(episode.length, episode.returns) for episode in episodes]


def play_numbered(
    host: EnvHost, count: int, seed: int, router_for: Callable[[Adapter], PolicyRouter]
) -> tuple[list[Episode], dict[str, int]]:
    """Returns the episodes in the order of their numbers, and the env's agents.

    An env that ignores its seed, as one does that walks through its data, plays the same episodes in every copy. A
    single copy then plays them all.
    """
    with GlobalRandomness(seed), closing(host.open(count, seed)) as env:
        may_ignore_seed = _all_start_alike(env)
        episodes = _in_order(Runner(env, router_for(env)).play(count), env.num_envs)
    firsts = _outcomes(episodes[: env.num_envs])
    if not may_ignore_seed or any(outcome != firsts[0] for outcome in firsts):
        return episodes, env.agents
    with GlobalRandomness(seed), closing(host.open(1, seed)) as env:
        in_turn = Runner(env, router_for(env)).play(count)
        compared = list(islice(in_turn, _COMPARED_EPISODES))
        if _outcomes(compared) != _outcomes(episodes[:_COMPARED_EPISODES]):
            episodes = [*compared, *in_turn]
    return episodes, env.agents
