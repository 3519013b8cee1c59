"""The collecting half of an iteration: it runs the policies in the envs and returns their rollouts."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from reinforge.algorithms import Algorithm
from reinforge.capture import Engine, look_for_changes
from reinforge.collect import Player, PolicyRouter, Runner
from reinforge.collect.unrollers import unroller_for
from reinforge.core.seeding import derive_seed
from reinforge.data.table import Table
from reinforge.envs import Adapter, EnvInfo, Episode
from reinforge.envs.adapter import ROUNDS_APART
from reinforge.learner.demands import Demands
from reinforge.multiagent.contestant import Contestant, unlearned_players
from reinforge.multiagent.matchmaker import Matchmaker
from reinforge.multiagent.policy_map import PolicyMap
from reinforge.multiagent.pool import Result, SelfPlay, Weights
from reinforge.multiagent.sides import Sides
from reinforge.multiagent.teacher import Teacher
from reinforge.players.kinds import player_for
from reinforge.players.seat import Learning, Seat
from reinforge.policy import Policy
from reinforge.spaces.step_infos import SPENT


@dataclass(frozen=True)
class CollectorConfig:
    policy_map: PolicyMap
    algorithms: dict[str, Algorithm]
    """The algorithm of each policy that learns. They all have the same rollout length."""
    num_envs: int
    """The number of envs in the whole run, of which one collector may have only some."""
    engine: Engine
    self_play: SelfPlay | None
    demands: Demands = field(default_factory=Demands)
    teacher: Any = None


@dataclass(frozen=True)
class CollectRequest:
    """What the loop tells a collector before each rollout."""

    steps: int
    """The env steps that the run has done."""
    fraction: float
    """The fraction of the run that is done, which schedules follow."""
    version: int
    """The number of iterations that the weights have been trained for."""
    skipped: int = 0
    """How many iterations a fork's rounds are ahead of its weights, or behind them if negative."""
    chances: dict[int, float] = field(default_factory=dict)
    """In self-play, the probability that each snapshot is the opponent."""
    snapshots: dict[int, Weights] = field(default_factory=dict)


@dataclass
class CollectResult:
    """What one iteration has collected."""

    tables: dict[str, Table]
    """The rollout of each learning policy that had rows."""
    episodes: list[Episode]
    steps: int
    metrics: dict[str, Any]
    results: list[Result] = field(default_factory=list)
    """The outcomes of self-play games against snapshots."""


def named_metrics(metrics: Mapping[str, Any], policy: str, learning: Collection[str]) -> dict[str, Any]:
    """Puts the policy's name in front of its metrics if several policies learn."""
    if len(learning) > 1:
        return {f"{policy}/{name}": value for name, value in metrics.items()}
    return dict(metrics)


def merge_metrics(parts: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Averages each metric over the parts that report it. The engine counts as eager if any part's is."""
    merged: dict[str, Any] = {}
    for name in dict.fromkeys(name for part in parts for name in part):
        values = [part[name] for part in parts if name in part]
        if name == "engine":
            merged[name] = max(values, key="eager".__eq__)
        else:
            merged[name] = sum(values) / len(values)
    return merged


def _learning(config: CollectorConfig, name: str, policy: Policy, env: EnvInfo, seed: int) -> Learning:
    """Returns what the player of one learning policy must record, and who teaches it."""
    algorithm = config.algorithms[name]
    columns: tuple[str, ...] = ()
    if algorithm.her_settings:
        columns += env.hindsight_columns
    if config.demands.costs:
        columns += (SPENT,)
    lessons = config.demands.lessons
    if lessons is None:
        return Learning(algorithm, config.num_envs, columns)
    contestant = Contestant.of(config.teacher, "the teacher")
    teacher = Teacher(contestant, policy.spec, env, derive_seed(seed, "teacher", name), config.engine)
    return Learning(algorithm, config.num_envs, columns, (teacher, lessons))


class Collector:
    """Acts with the policy objects that it is given, so it sees each update without copying weights."""

    def __init__(
        self,
        config: CollectorConfig,
        policies: Mapping[str, Policy],
        env: Adapter,
        seed: int,
        first_trajectory: int = 0,
    ) -> None:
        def player(name: str, policy: Policy, learning: Learning | None = None) -> Player:
            own_seed = derive_seed(seed, "acting", name)
            seat = Seat(f"the policy '{name}'", policy.spec.agent, own_seed, config.engine, True, learning)
            return player_for(policy, seat)

        self.rollout_length = next(iter(config.algorithms.values())).rollout_length
        self._learning = {
            name: player(name, policies[name], _learning(config, name, policies[name], env.info, seed))
            for name in config.algorithms
        }
        frozen = {name: player(name, policy) for name, policy in policies.items() if name not in self._learning}
        players = self._learning | frozen | unlearned_players(config.policy_map, env.info, seed, config.engine)
        name_of = config.policy_map.name_of
        self._matchmaker = None
        if config.self_play:
            trained = {name: policies[name] for name in self._learning}
            sides = Sides(env.agents, config.self_play.sides)
            matches_seed = derive_seed(seed, "matches")
            given = {}
            for name, opponent in config.self_play.opponents.items():
                contestant = Contestant.of(opponent, f"the opponent '{name}'", explore=True)
                given[name] = contestant.router(env.info, env.agents, derive_seed(matches_seed, name), config.engine)
            self._matchmaker = Matchmaker(
                players, name_of, trained, player, given, config.self_play, sides, matches_seed
            )
        router = self._matchmaker or PolicyRouter(players, name_of)
        self.runner = Runner(env, router, unroller_for(env, router, config.engine), first_trajectory)
        self.runner.examine()

    def collect(self, request: CollectRequest) -> CollectResult:
        """Plays one rollout in every env."""
        look_for_changes()
        metrics: dict[str, Any] = {}
        for name, player in self._learning.items():
            metrics |= named_metrics(
                player.begin(request.steps, request.fraction, request.version), name, self._learning
            )
        results: list[Result] = []
        if self._matchmaker is not None:
            self._matchmaker.offer(request.chances, request.snapshots)
            self._matchmaker.results = results
        # Each iteration has rounds of its own, so that neither a resumed run nor a fork plays earlier ones again.
        self.runner.round = (request.version + request.skipped) * ROUNDS_APART
        rollout = self.runner.collect(self.rollout_length)
        metrics["engine"] = self.runner.engine
        return CollectResult(rollout.tables, rollout.episodes, rollout.steps, metrics, results)

    def configure(self, attributes: Mapping[str, Any]) -> None:
        self.runner.configure(attributes)

    def state_dict(self, episodes: bool = True) -> dict[str, Any]:
        return self.runner.state_dict(episodes)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.runner.load_state_dict(state)
