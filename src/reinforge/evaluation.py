"""Playing whole episodes without learning."""

from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass
from statistics import fmean, pstdev

from reinforge.envs import EnvSource, Episode
from reinforge.envs.adapter import Adapter, Life
from reinforge.errors import EnvError, SettingsError
from reinforge.policy import Policy
from reinforge.policy.exploration import Greedy, Sample
from reinforge.runner import Lane, Runner
from reinforge.seeding import GlobalRandomness, derive_seed
from reinforge.steps import Engine

_LONGEST_EPISODE = 200_000


@dataclass(frozen=True)
class Evaluation:
    returns: list[float]
    """Of each episode, summed over its agents."""
    lengths: list[int]
    by_agent: dict[str, float]
    """Each agent's mean return, over the episodes that it was in."""

    @classmethod
    def of(cls, episodes: list[Episode]) -> "Evaluation":
        by_agent: dict[str, list[float]] = {}
        for episode in episodes:
            for agent, earned in episode.returns.items():
                by_agent.setdefault(agent, []).append(earned)
        return cls(
            [sum(episode.returns.values()) for episode in episodes],
            [episode.length for episode in episodes],
            {agent: fmean(returns) for agent, returns in by_agent.items()},
        )

    @property
    def mean_return(self) -> float:
        return fmean(self.returns)

    @property
    def std_return(self) -> float:
        return pstdev(self.returns)

    @property
    def mean_length(self) -> float:
        return fmean(self.lengths)


def play(runner: Runner, episodes: int) -> list[Episode]:
    """Each world plays a fixed share. Taking the first episodes to end would favour short ones."""
    worlds = runner.env.worlds
    owed = [len(range(world, episodes, worlds)) for world in range(worlds)]
    played: list[Episode] = []
    waited = 0
    while any(owed):
        waited += 1
        for episode in runner.collect(1).episodes:
            if owed[episode.world]:
                owed[episode.world] -= 1
                played.append(episode)
                waited = 0
        if waited > _LONGEST_EPISODE:
            raise EnvError(f"an evaluation episode is still going after {_LONGEST_EPISODE:,} steps. Add a TimeLimit.")
    return played


def _refuse_misfit(env: Adapter, policies: Mapping[str, Policy], assign: Callable[[Life], str]) -> None:
    for agent, kind in env.agents.items():
        name = assign(Life(0, 0, agent, kind))
        if difference := policies[name].spec.agent.difference(env.kinds[kind]):
            raise SettingsError(f"env: the policy '{name}' cannot act here, as {difference}")


def evaluate(
    source: EnvSource,
    policies: Mapping[str, Policy],
    assign: Callable[[Life], str],
    *,
    episodes: int,
    worlds: int,
    explore: bool,
    seed: int,
    engine: Engine,
) -> Evaluation:
    """On envs and random streams of its own, so that a run in training is left as it was."""
    seed = derive_seed(seed, "evaluation")
    with GlobalRandomness(seed), closing(source.open(min(worlds, episodes), seed)) as env:
        _refuse_misfit(env, policies, assign)
        exploration = Sample() if explore else Greedy()
        lanes = {name: Lane(policy, exploration, derive_seed(seed, name), engine) for name, policy in policies.items()}
        return Evaluation.of(play(Runner(env, lanes, assign), episodes))
