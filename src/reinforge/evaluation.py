"""Playing whole episodes without learning."""

import copy
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, field
from statistics import fmean, pstdev

from reinforge.envs import Adapter, Episode
from reinforge.experiment import EvaluationSettings, Experiment
from reinforge.global_randomness import GlobalRandomness
from reinforge.league.duels import Court, Entrant, Record
from reinforge.league.lineup import Lineup
from reinforge.league.players import choose_policy, fixed_lane, unlearned_players
from reinforge.league.pool import Weights
from reinforge.policy import Policy
from reinforge.runner import Casting, Runner
from reinforge.seeding import derive_seed

_PROBING_EPISODES = 10


@dataclass(frozen=True)
class Evaluation:
    returns: list[float]
    """Of each episode, summed over its agents."""
    lengths: list[int]
    by_agent: dict[str, float]
    """Each agent's mean return, over the episodes that it was in."""
    versus: dict[str, dict[str, Record]] = field(default_factory=dict)
    """In a competitive game: the results against `random` and `snapshot STEPS`, from each seat."""

    @classmethod
    def of(cls, episodes: list[Episode], versus: dict[str, dict[str, Record]]) -> "Evaluation":
        by_agent: dict[str, list[float]] = {}
        for episode in episodes:
            for agent, earned in episode.returns.items():
                by_agent.setdefault(agent, []).append(earned)
        return cls(
            [sum(episode.returns.values()) for episode in episodes],
            [episode.length for episode in episodes],
            {agent: fmean(returns) for agent, returns in by_agent.items()},
            versus,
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

    def _score_against(self, opponents: list[str]) -> float:
        return fmean(record.score for name in opponents for record in self.versus[name].values())

    @property
    def score(self) -> float:
        """What makes a policy the best: its mean return, or in a competitive game its score against random."""
        return self._score_against(["random"]) if self.versus else self.mean_return

    def metrics(self) -> dict[str, float]:
        found = {"evaluation_return": self.mean_return, "evaluation_length": self.mean_length}
        if self.versus:
            found["evaluation_vs_random"] = self.score
        if snapshots := [name for name in self.versus if name != "random"]:
            found["evaluation_vs_snapshots"] = self._score_against(snapshots)
        return found


def cast(experiment: Experiment, env: Adapter, policies: Mapping[str, Policy], explore: bool, seed: int) -> Casting:
    """The run's policies, and its random and scripted ones, for an env that may not be the one it trained on."""
    lineup = Lineup(experiment.policies, env.agents)
    lanes = unlearned_players(lineup, env, seed, experiment.engine)
    for name, kind in lineup.kinds.items():
        if name not in lanes:
            policy = choose_policy(policies, name, next(iter(lineup.members(name))), env.kinds[kind])
            lanes[name] = fixed_lane(policy, explore, derive_seed(seed, name), experiment.engine)
    return Casting(lanes, lineup.name_of)


def _is_zero_sum(court: Court) -> bool:
    """Judged by random play, so that the answer is the same for all evaluations of a run."""
    anyone = Entrant()
    with closing(court.play(anyone, "", anyone, _PROBING_EPISODES)) as episodes:
        for episode in episodes:
            if any(returns := list(episode.returns.values())):
                return abs(sum(returns)) <= 1e-6 * sum(map(abs, returns))
    return False


def _with_weights(policies: Mapping[str, Policy], weights: Weights) -> dict[str, Policy]:
    copies = copy.deepcopy(dict(policies))
    for name, own in weights.items():
        copies[name].load_state_dict(own)
    return copies


def evaluate(
    experiment: Experiment,
    settings: EvaluationSettings,
    policies: Mapping[str, Policy],
    snapshots: Mapping[int, Weights],
) -> Evaluation:
    """On envs and random streams of its own, so that a run in training is left as it was."""
    source, seed = experiment.source(settings.env_args), derive_seed(experiment.seed, "evaluation")
    worlds = min(experiment.num_envs or experiment.algorithm.default_num_envs, settings.episodes)
    with GlobalRandomness(seed), closing(source.open(worlds, seed)) as env:
        episodes = list(Runner(env, cast(experiment, env, policies, settings.explore, seed)).play(settings.episodes))
    # Against a fixed opponent, a policy's own return says how it does.
    contest = len(env.agents) > 1 and all(it.learns for it in experiment.entries.values())
    if not experiment.self_play and not (contest and _is_zero_sum(Court(source, 1, seed, experiment.engine))):
        return Evaluation.of(episodes, {})
    # Snapshots sample their actions, or a game without chance would go the same way each time.
    opponents = {"random": Entrant()}
    opponents |= {f"snapshot {at}": Entrant(_with_weights(policies, it), explore=True) for at, it in snapshots.items()}
    court, own = Court(source, worlds, seed, experiment.engine), Entrant(policies, settings.explore)
    return Evaluation.of(episodes, {name: court.records(own, it, settings.episodes) for name, it in opponents.items()})
