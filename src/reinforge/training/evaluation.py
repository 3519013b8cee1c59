"""Evaluation plays whole episodes without learning."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from statistics import fmean, pstdev
from typing import Self

import numpy as np

from reinforge.capture import Engine
from reinforge.collect import PolicyRouter, Runner
from reinforge.collect.play import play, play_numbered
from reinforge.core.errors import EnvError
from reinforge.core.global_randomness import GlobalRandomness
from reinforge.core.seeding import derive_seed
from reinforge.envs import EnvHost, EnvInfo, Episode
from reinforge.envs.copies import SharedSimulator
from reinforge.envs.infos import COST, final_columns, means, total_columns
from reinforge.multiagent.matches import Contestant, Matches, Record
from reinforge.multiagent.players import choose_policy, unlearned_players
from reinforge.multiagent.policy_map import Policies, PolicyMap
from reinforge.multiagent.pool import SelfPlay, Weights
from reinforge.players.kinds import player_for
from reinforge.players.seat import Seat
from reinforge.policy import Policy
from reinforge.spaces.leaves import Array
from reinforge.training.experiment import Experiment
from reinforge.training.scoring import FINAL, TOTAL, Metric
from reinforge.training.settings import EvaluationSettings

_PROBING_EPISODES = 10


def _mean_returns(episodes: list[Episode]) -> dict[str, float]:
    by_agent: dict[str, list[float]] = {}
    for episode in episodes:
        for agent, earned in episode.returns.items():
            by_agent.setdefault(agent, []).append(earned)
    return {agent: fmean(returns) for agent, returns in by_agent.items()}


@dataclass(frozen=True)
class Evaluation:
    """The results of playing whole episodes with a policy."""

    returns: list[float]
    """The return of each episode, summed over its agents."""
    lengths: list[int]
    """The number of steps in each episode."""
    by_agent: dict[str, float]
    """Each agent's mean return, over the episodes that it was in."""
    versus: dict[str, dict[str, Record]] = field(default_factory=dict)
    """In a competitive game, the results against `random` and against each `snapshot STEPS`, from each seat."""
    info: dict[str, float] = field(default_factory=dict)
    """The mean of each number's final value, except that `cost` is the mean of its sums."""
    metric: str | None = None
    """The run's `evaluation.metric`."""
    has_stakes: bool = False
    """Whether this is a competitive game whose wins and losses vary in size."""
    finals: dict[str, Array] = field(default_factory=dict, compare=False, repr=False)
    """For each number in the infos, each episode's final value. If that is absent, it is 0 for a flag and else NaN."""
    totals: dict[str, Array] = field(default_factory=dict, compare=False, repr=False)
    """For each number in the infos, its sum over each episode."""

    @classmethod
    def of(cls, episodes: list[Episode], metric: str | None) -> "Evaluation":
        skipped = sum(episode.was_skipped for episode in episodes)
        if skipped:
            raise EnvError(
                f"in {skipped} of the evaluation's {len(episodes)} episodes, the first observation left no room for an "
                "answer. Raise network.language_model.max_context, or leave those prompts out."
            )
        finals = final_columns([episode.finals for episode in episodes])
        totals = total_columns([episode.totals for episode in episodes])
        return cls(
            returns=[sum(episode.returns.values()) for episode in episodes],
            lengths=[episode.length for episode in episodes],
            by_agent=_mean_returns(episodes),
            info=means(finals | {name: totals[name] for name in totals.keys() & {COST}}),
            metric=metric,
            finals=finals,
            totals=totals,
        )

    @property
    def mean_return(self) -> float:
        """The mean of `returns`."""
        return fmean(self.returns)

    @property
    def std_return(self) -> float:
        """The standard deviation of `returns`."""
        return pstdev(self.returns)

    @property
    def mean_length(self) -> float:
        """The mean of `lengths`."""
        return fmean(self.lengths)

    def _score_against(self, opponents: list[str]) -> float:
        return fmean(record.score for name in opponents for record in self.versus[name].values())

    def _return_against(self, opponents: list[str]) -> float:
        return fmean(record.mean_return for name in opponents for record in self.versus[name].values())

    @property
    def score(self) -> float:
        """The figure that ranks policies: `metric` if it is set, and otherwise the mean return. In a competitive game
        it is the score against random, or the mean return against random if the game has stakes.
        """
        if self.metric:
            return Metric.read(self.metric, self.totals | self.finals).score(self.finals, self.totals)
        if not self.versus:
            return self.mean_return
        if self.has_stakes:
            return self._return_against(["random"])
        return self._score_against(["random"])

    def metrics(self) -> dict[str, float]:
        found = {"evaluation_return": self.mean_return, "evaluation_length": self.mean_length}
        found |= {f"evaluation_{FINAL}{name}": mean for name, mean in self.info.items()}
        found |= {f"evaluation_{TOTAL}{name}": mean for name, mean in means(self.totals).items()}
        groups = {
            "random": ["random"] if self.versus else [],
            "snapshots": [name for name in self.versus if name != "random"],
        }
        for label, opponents in groups.items():
            if opponents:
                found[f"evaluation_vs_{label}"] = self._score_against(opponents)
            if opponents and self.has_stakes:
                found[f"evaluation_return_vs_{label}"] = self._return_against(opponents)
        return found


@dataclass(frozen=True)
class EvaluationConfig:
    """All that is needed to play a run's policies, for an evaluation, a video or a dataset."""

    settings: EvaluationSettings
    host: EnvHost
    policies: Policies
    """The run's `policies` setting, which says which agent uses which policy."""
    self_play: SelfPlay | None
    engine: Engine
    is_new_run: bool = True
    """Whether the policies are untrained, and so can be expected to show the numbers that a metric punishes."""
    has_own_env: bool = True
    """Whether this is the env that the run's metric was meant for."""

    @classmethod
    def of(cls, experiment: Experiment, settings: EvaluationSettings) -> Self:
        # Envs are kept apart as in training. Runners may have given each its own process, which here takes workers.
        if experiment.isolates_envs:
            most_envs = max(experiment.fixed_workers, 1)
        else:
            most_envs = experiment.total_envs
        source = replace(experiment.evaluation_source(settings), first_index=experiment.total_envs)
        host = EnvHost(source, most_envs, experiment.fixed_workers, experiment.env_timeout, experiment.max_restarts)
        return cls(settings, host, experiment.policies, experiment.self_play, experiment.engine)

    @property
    def seed(self) -> int:
        return derive_seed(self.settings.seed, "evaluation")

    def for_actor(self, number: int) -> Self:
        """A copy for one of several evaluators on a cluster. Its envs get an `env_index` that no other has."""
        source = self.host.source.portable()
        first_index = source.first_index + number * min(self.host.most_envs, self.settings.episodes)
        return replace(self, host=replace(self.host, source=replace(source, first_index=first_index)))

    def router(self, env: EnvInfo, policies: Mapping[str, Policy], seed: int) -> PolicyRouter:
        """Assigns the run's policies to the agents of an env, which may not be the one that it trained on."""
        policy_map = PolicyMap(self.policies, env.agents)
        players = unlearned_players(policy_map, env, seed, self.engine)
        for name, group in policy_map.groups.items():
            if name not in players:
                policy = choose_policy(policies, name, next(iter(policy_map.members(name))), env.groups[group])
                seat = Seat(name, env.groups[group], derive_seed(seed, name), self.engine, self.settings.explore)
                players[name] = player_for(policy, seat)
        return PolicyRouter(players, policy_map.name_of)

    @contextmanager
    def play(self, policies: Mapping[str, Policy], seed: int, episodes: int) -> Iterator[Runner]:
        """Yields a runner in which the run's policies play, and closes the host afterwards."""
        with (
            closing(self.host),
            play(self.host, episodes, seed, lambda env: self.router(env, policies, seed)) as runner,
        ):
            yield runner


def _is_zero_sum(matches: Matches) -> bool:
    """Returns whether the returns add up to 0. It plays at random, so all evaluations of a run agree."""
    anyone = Contestant()
    with closing(matches.play(anyone, "", anyone, _PROBING_EPISODES, at_once=1)) as episodes:
        for episode in episodes:
            returns = list(episode.returns.values())
            if any(returns):
                return abs(sum(returns)) <= 1e-6 * sum(map(abs, returns))
    return False


def _with_weights(policies: Mapping[str, Policy], weights: Weights) -> dict[str, Policy]:
    copies = copy.deepcopy(dict(policies))
    for name, own in weights.items():
        copies[name].load_snapshot(own)
    return copies


def _try_metric(name: str, runner: Runner, count: int) -> None:
    episodes = list(runner.play(min(count, _PROBING_EPISODES)))
    known = total_columns([episode.totals | episode.finals for episode in episodes])
    Metric.read(name, known).refuse_misleading(episodes, known)


def dry_run(config: EvaluationConfig, policies: Mapping[str, Policy]) -> None:
    """Tries what evaluation will need, so that a fault shows before training and not after a tenth of it."""
    settings = config.settings
    seed = config.seed
    try:
        with config.play(policies, seed, settings.episodes) as runner:
            if settings.metric and config.is_new_run:
                _try_metric(settings.metric, runner, settings.episodes)
    except EnvError as error:
        raise EnvError(
            f"evaluation needs envs of its own beside training's, and they failed: {str(error).rstrip().rstrip('.')}. "
            "If the env can exist only once in a process, set workers=1. If only once at all, leave `evaluation` out "
            "and evaluate the finished run, or give another as evaluation.env."
        ) from error.__cause__


def refuse_sharing_with_training(config: EvaluationConfig) -> None:
    """Tries two copies of an env side by side, as the only training env and that of evaluation will be."""
    try:
        with GlobalRandomness(config.seed), closing(replace(config.host, most_envs=2).open(2, config.seed)):
            return
    except SharedSimulator:
        raise SharedSimulator(
            "evaluation would disturb training, as copies of the env in one process seem to share a simulator. To give "
            "each a process of its own, set workers=1."
        ) from None
    except EnvError:
        # The run needs only one copy for evaluation, and that has been tried.
        return


def _with_metric_at_zero(evaluation: Evaluation) -> Evaluation:
    """Fills in 0 for a metric that no episode gave, as an env may give a number such as `crash` only if it is 1."""
    if not evaluation.metric:
        return evaluation
    metric = Metric.read(evaluation.metric, evaluation.totals | evaluation.finals)
    zeros = {metric.key: np.zeros(len(evaluation.returns))}
    return replace(
        evaluation,
        info=means(zeros) | evaluation.info,
        finals=zeros | evaluation.finals,
        totals=zeros | evaluation.totals,
    )


def evaluate(config: EvaluationConfig, policies: Mapping[str, Policy], snapshots: Mapping[int, Weights]) -> Evaluation:
    """Plays the policies, and in a competitive game also against random play and against the snapshots.

    It uses envs and random generators of its own, so that a run in training is left as it was.
    """
    settings = config.settings
    seed = config.seed
    versus = {}
    with closing(config.host) as host:
        episodes, env = play_numbered(host, settings.episodes, seed, lambda env: config.router(env, policies, seed))
        # Against a fixed opponent, a policy's own return says how it does.
        contest = len(env.agents) > 1
        if contest and isinstance(config.policies, dict):
            contest = all(entry.learns for entry in config.policies.values())
        matches = Matches(host, seed, config.engine, config.self_play.sides if config.self_play else None)
        own = Contestant(policies, settings.explore)
        if config.self_play or (contest and _is_zero_sum(matches)):
            # Snapshots sample their actions, or a game without chance would go the same way each time.
            opponents = {"random": Contestant()}
            for steps, weights in snapshots.items():
                opponents[f"snapshot {steps}"] = Contestant(_with_weights(policies, weights), explore=True)
            versus = {name: matches.records(own, opponent, settings.episodes) for name, opponent in opponents.items()}
        has_stakes = bool(versus) and matches.has_stakes(2 * settings.episodes)
    evaluation = replace(Evaluation.of(episodes, settings.metric), versus=versus, has_stakes=has_stakes)
    if config.has_own_env:
        return _with_metric_at_zero(evaluation)
    return evaluation
