"""Seats a run's policies or a baseline in an env, and plays whole episodes with them."""

import math
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from reinforge.capture import Engine, look_for_changes
from reinforge.collect import Player, PolicyPlayer, PolicyRouter, Runner
from reinforge.collect.episode_log import EpisodeLog
from reinforge.collect.play import RouterFor, play, play_numbered
from reinforge.core.errors import SettingsError
from reinforge.core.global_randomness import GlobalRandomness
from reinforge.core.seeding import derive_seed
from reinforge.envs import EnvHost, EnvInfo, Episode
from reinforge.envs.info_columns import InfoColumns
from reinforge.envs.infos import is_flag, means
from reinforge.multiagent.contestant import Contestant, choose_policy, unlearned_players
from reinforge.multiagent.given_players import BASELINE, is_pretrained
from reinforge.multiagent.policy_map import Policies, PolicyMap, is_fixed
from reinforge.multiagent.pool import SelfPlay
from reinforge.players.kinds import player_for
from reinforge.players.searchers import is_searcher
from reinforge.players.seat import Seat
from reinforge.players.uniform import RANDOM
from reinforge.policy import Policy
from reinforge.policy.building import new_policy
from reinforge.spaces.leaves import Array
from reinforge.training.differences import Cost
from reinforge.training.experiment import Experiment
from reinforge.training.results import Evaluation
from reinforge.training.scoring import Metric
from reinforge.training.settings import EvaluationSettings

PROBING_EPISODES = 10
# A new run must show its metric within ten episodes, so ten times as many hardly ever miss it.
_MOST_EPISODES_FOR_METRIC = 100
_SEEDS_FOR_METRIC = 20


@dataclass(frozen=True)
class EvaluationConfig:
    """All that is needed to play a run's policies, for an evaluation, a video or a dataset."""

    settings: EvaluationSettings
    host: EnvHost
    policies: Policies
    """The run's `policies` setting, which says which agent uses which policy."""
    self_play: SelfPlay | None
    engine: Engine
    run_seed: int = 0
    is_new_run: bool = True
    """Whether the policies are untrained, and so can be expected to show the numbers that a metric punishes."""
    tries_costs: bool = True
    """Whether `dry_run` must see each constraint's cost. A run that resumes has seen them, and may now avoid them."""
    has_own_env: bool = True
    """Whether this is the env that the run's metric was meant for."""
    knows_costs: bool = True
    """Whether the env is known to give the constraints' costs, so that one which never appears is 0."""
    plays_itself: bool = False
    """Whether the algorithm plays all seats of a game, as in self-play."""
    stand_in: Contestant | None = None
    """The player that takes the seats of the policies that learn, if another does."""
    baselines: Mapping[str, Any] = field(default_factory=dict)
    limits: Mapping[str, float] = field(default_factory=dict)
    flags: dict[str, bool] = field(default_factory=dict)
    """For each final info that was seen, whether it always was a flag."""
    known_baselines: dict[str, Evaluation] = field(default_factory=dict, init=False)
    """The results of the baselines that have played. The episodes are the same each time, so once is enough."""
    _players: dict[str, PolicyPlayer] = field(default_factory=dict, init=False)
    """The policies' players from the last time, whose recordings the next evaluation uses again."""

    @classmethod
    def of(cls, experiment: Experiment, settings: EvaluationSettings) -> Self:
        # Envs are kept apart as in training. Runners may have given each its own process, which here takes workers.
        if experiment.isolates_envs:
            most_envs = max(experiment.fixed_workers, 1)
        else:
            most_envs = experiment.total_envs
        source = replace(experiment.evaluation_source(settings), first_index=experiment.total_envs)
        scripts = experiment.scripts
        columns = InfoColumns(tuple(experiment.constraints), bool(scripts), any(map(is_searcher, scripts)))
        source = source.with_options(info_columns=columns)
        host = EnvHost(source, most_envs, experiment.fixed_workers, experiment.env_timeout, experiment.max_restarts)
        config = cls(settings, host, experiment.policies, experiment.self_play, experiment.engine, experiment.seed)
        plays_itself = any(algorithm.searches for algorithm in experiment.algorithms)
        return replace(config, baselines=experiment.baseline, limits=experiment.constraints, plays_itself=plays_itself)

    @property
    def seed(self) -> int:
        return derive_seed(self.settings.seed, "evaluation")

    def is_fixed(self, agent: str) -> bool:
        """Returns whether a script, a frozen policy or chance plays this agent."""
        return isinstance(self.policies, dict) and is_fixed(self.policies, agent)

    def for_actor(self, number: int) -> Self:
        """A copy for one of several evaluators on a cluster. Its envs get an `env_index` that no other has."""
        source = self.host.source.portable()
        first_index = source.first_index + number * min(self.host.most_envs, self.settings.episodes)
        return replace(self, host=replace(self.host, source=replace(source, first_index=first_index)))

    def router(self, env: EnvInfo, policies: Mapping[str, Policy], seed: int) -> PolicyRouter:
        """Assigns the run's policies to the agents of an env, which may not be the one that it trained on."""
        policy_map = PolicyMap(self.policies, env.agents)
        players = unlearned_players(policy_map, env, seed, self.engine)
        replaced: list[str] = []
        for name, group in policy_map.groups.items():
            if self.stand_in and policy_map.settings[name].learns:
                replaced += policy_map.members(name)
            elif name not in players:
                spec = env.groups[group]
                policy = choose_policy(policies, name, next(iter(policy_map.members(name))), spec)
                seat = Seat(f"the policy '{name}'", spec, derive_seed(seed, name), self.engine, self.settings.explore)
                if policy_map.settings[name].learns:
                    seat = replace(seat, simulations=self.settings.simulations)
                players[name] = self._player_for(name, policy, seat)
        own = PolicyRouter(players, policy_map.name_of)
        if self.stand_in is None:
            return own
        routers = {"own": own, "stand-in": self.stand_in.router(env, replaced, seed, self.engine)}
        return PolicyRouter.joining(routers, lambda new: "own" if policy_map.name_of(new) in players else "stand-in")

    def _player_for(self, name: str, policy: Policy, seat: Seat) -> Player:
        known = self._players.get(name)
        if known is not None and known.policy is policy:
            look_for_changes()
            known.restart(seat.seed)
            return known
        player = player_for(policy, seat)
        if isinstance(player, PolicyPlayer):
            self._players[name] = player
        return player

    def baseline(self, name: str, policies: Mapping[str, Policy]) -> Contestant:
        label = "the baseline" if name == BASELINE else f"the baseline '{name}'"
        return baseline_of(self.baselines[name], label, policies, self.settings.explore)

    @contextmanager
    def _hosting(self) -> Iterator[EnvHost]:
        own = self.stand_in or Contestant(simulations=self.settings.simulations)
        with self.host.serving(own.is_code, own.searches):
            yield self.host

    def _router_for(self, policies: Mapping[str, Policy], seed: int, log: EpisodeLog | None) -> RouterFor:
        def router_for(env: EnvInfo) -> PolicyRouter:
            router = self.router(env, policies, seed)
            return log.router(router) if log else router

        return router_for

    @contextmanager
    def play(
        self, policies: Mapping[str, Policy], seed: int, episodes: int, log: EpisodeLog | None = None
    ) -> Iterator[Runner]:
        """Yields a runner in which the run's policies play, and closes the host afterwards."""
        with (
            closing(self.host),
            self._hosting() as host,
            play(host, episodes, seed, self._router_for(policies, seed, log)) as runner,
        ):
            yield runner

    def play_with_random(self, policies: Mapping[str, Policy], is_first: bool) -> list[Episode]:
        """Plays a few games in the first agent's seat, or in all the others. Random play takes the rest."""

        def router_for(env: EnvInfo) -> PolicyRouter:
            first = next(iter(env.agents))
            own = self.router(env, policies, self.seed)
            routers = {"own": own, RANDOM: Contestant().router(env, env.agents, self.seed, self.engine)}
            return PolicyRouter.joining(routers, lambda new: "own" if (new.agent == first) == is_first else RANDOM)

        with self._hosting() as host, play(host, PROBING_EPISODES, self.seed, router_for) as runner:
            return list(runner.play(PROBING_EPISODES))

    def note_flags(self, finals: Mapping[str, Array]) -> None:
        for name, values in finals.items():
            self.flags[name] = self.flags.get(name, True) and is_flag(values)

    def _untrained(self, policies: Mapping[str, Policy], seed: int) -> dict[str, Policy]:
        """Returns the policies that a new run with this seed starts with."""
        entries = self.policies if isinstance(self.policies, dict) else {}
        learning = [name for name in policies if name not in entries or entries[name].learns]
        with GlobalRandomness.of_run(seed):
            return {**policies} | {name: new_policy(policies[name].spec).to(policies[name].device) for name in learning}

    def _look_for(self, key: str, stand_in: Contestant | None, policies: Mapping[str, Policy], episodes: int) -> None:
        """Plays until an episode ends with this number, which shows whether it is a flag."""
        with replace(self, stand_in=stand_in).play(policies, self.seed, 1) as runner:
            for episode in runner.play(episodes):
                self.note_flags(Evaluation.of([episode], None, self.is_fixed).own_finals)
                if key in self.flags:
                    return

    def _counts_as_zero(self, metric: Metric, policies: Mapping[str, Policy]) -> bool:
        """Returns whether 0 is the right value of an absent metric. If nobody has given it yet, other players try."""
        if metric.is_total or (metric.is_success and metric.key not in self.flags):
            return True
        needs_text = any(policy.spec.network.language_model for policy in policies.values())
        if metric.key not in self.flags and not needs_text:
            self._look_for(metric.key, Contestant(), policies, _MOST_EPISODES_FOR_METRIC)
        # The run started only because these gave it, which random play may never do.
        episodes_by_seed = {self.run_seed: _MOST_EPISODES_FOR_METRIC}
        if not needs_text:
            # A fork or a warm start may have another seed than the run that it goes on from.
            episodes_by_seed |= {seed: PROBING_EPISODES for seed in range(_SEEDS_FOR_METRIC) if seed != self.run_seed}
        for seed, episodes in episodes_by_seed.items():
            if metric.key not in self.flags and policies:
                self._look_for(metric.key, None, self._untrained(policies, seed), episodes)
        return self.flags.get(metric.key, False)

    def with_absent_metric(self, evaluation: Evaluation, policies: Mapping[str, Policy]) -> Evaluation:
        """Fills in a metric that no episode gave. An env may give a flag such as `crash` only if it is 1."""
        if not evaluation.metric:
            return evaluation
        metric = Metric.read(evaluation.metric, evaluation.totals | evaluation.finals)
        if metric.key in (evaluation.own_totals if metric.is_total else evaluation.own_finals):
            return evaluation
        count = len(evaluation.returns)
        if not self._counts_as_zero(metric, policies):
            # A time of 0 would beat every real one, so `score` refuses it as when only some episodes lack it.
            return replace(evaluation, own_finals=evaluation.own_finals | {metric.key: np.full(count, np.nan)})
        zeros = {metric.key: np.zeros(count)}
        return replace(
            evaluation,
            info=means(zeros) | evaluation.info,
            finals=zeros | evaluation.finals,
            totals=zeros | evaluation.totals,
            own_finals=zeros | evaluation.own_finals,
            own_totals=zeros | evaluation.own_totals,
        )

    def play_all(self, policies: Mapping[str, Policy]) -> tuple[Evaluation, EnvInfo]:
        """Plays the evaluation's numbered episodes, without any baseline or match. It leaves the host open."""
        seed = self.seed
        with self._hosting() as host:
            episodes, env = play_numbered(host, self.settings.episodes, seed, self._router_for(policies, seed, None))
        evaluation = Evaluation.of(episodes, self.settings.metric, self.is_fixed)
        self.note_flags(evaluation.own_finals)
        if self.has_own_env:
            evaluation = self.with_absent_metric(evaluation, policies)
        costs = {}
        for name, limit in self.limits.items():
            if name in evaluation.own_totals:
                costs[name] = Cost.of(evaluation.own_totals[name], limit)
            elif self.knows_costs:
                costs[name] = Cost.of(np.zeros(len(episodes)), limit)
            else:
                costs[name] = Cost(math.nan, math.nan, limit)
        return replace(evaluation, costs=costs), env


def count_prompts(experiment: Experiment, settings: EvaluationSettings) -> int:
    """Returns the number of prompts that an evaluation can ask, or 0 if its env has no fixed set of them."""
    if not experiment.network.language_model:
        return 0
    with closing(experiment.evaluation_source(settings).make()) as env:
        return getattr(env.unwrapped, "episode_count", 0)


def baseline_of(given: Any, label: str, policies: Mapping[str, Policy], explore: bool = False) -> Contestant:
    """Loads or imports a baseline. `pretrained` stands for these policies as they were before their training."""
    if is_pretrained(given):
        return Contestant({key: _pretrained(policy) for key, policy in policies.items()}, explore, label=label)
    return Contestant.of(given, label)


def _pretrained(policy: Policy) -> Policy:
    """Loads a language model again, with the same settings and none of its training."""
    if not policy.spec.network.language_model:
        raise SettingsError("baseline: `pretrained` needs a language model. Write a folder as ./pretrained")
    with GlobalRandomness(0):
        return new_policy(policy.spec).to(policy.device)
