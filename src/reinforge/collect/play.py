"""Plays whole episodes without learning: for evaluation, matches, recording, videos and the check of an export."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager

from reinforge.collect.router import PolicyRouter
from reinforge.collect.runner import Runner
from reinforge.collect.unrollers import tape_unroller_for
from reinforge.core.global_randomness import GlobalRandomness
from reinforge.envs import EnvHost, EnvInfo, Episode

RouterFor = Callable[[EnvInfo], PolicyRouter]
"""Chooses the players, once the env's agents are known."""


@contextmanager
def play(host: EnvHost, episodes: int, seed: int, router_for: RouterFor) -> Iterator[Runner]:
    """Yields a runner on new envs for this many episodes. Inside `with`, the global generators follow from the seed."""
    with GlobalRandomness(seed), closing(host.open(episodes, seed)) as env:
        yield Runner(env, router_for(env.info))


def _in_order(episodes: Iterable[Episode], num_envs: int) -> list[Episode]:
    played: Counter[int] = Counter()
    by_number = {}
    for episode in episodes:
        by_number[episode.world + num_envs * played[episode.world]] = episode
        played[episode.world] += 1
    return [by_number[number] for number in sorted(by_number)]


def play_numbered(host: EnvHost, count: int, seed: int, router_for: RouterFor) -> tuple[list[Episode], EnvInfo]:
    """Returns the episodes in the order of their numbers, of which none is a mere copy of another.

    An env that walks through its data would play the same episodes in every copy. Once that shows, the host keeps to
    a single copy.
    """
    with play(host, count, seed, router_for) as runner:
        env = runner.env
        # Here nobody watches the envs as they play, so it does no harm that an unroller runs a little ahead.
        # An env on tensors is not captured, as its returns would then depend on which steps had been unrolled.
        runner.unroller = tape_unroller_for(env, runner.router)
        episodes = _in_order(runner.play(count), env.num_envs)
        if not env.repeats_episodes():
            return episodes, env.info
    host.most_envs = 1
    return play_numbered(host, count, seed, router_for)
