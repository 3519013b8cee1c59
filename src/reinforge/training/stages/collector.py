"""The collecting half of training: envs, lanes and their runner."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from reinforge.capture import look_for_changes
from reinforge.capture.named import engine_of
from reinforge.core.errors import SettingsError
from reinforge.core.seeding import derive_seed
from reinforge.data.table import Table
from reinforge.envs import Adapter, Episode
from reinforge.multiagent.matchmaker import Matchmaker
from reinforge.multiagent.players import fixed_lane, unlearned_players
from reinforge.multiagent.policy_map import Sides
from reinforge.multiagent.pool import Result, Weights
from reinforge.policy import Policy
from reinforge.runner import Casting, Lane, Learning, Runner
from reinforge.training.stages.resolve import Plan


@dataclass(frozen=True)
class Order:
    """What the trainer asks of a collector."""

    steps: int
    share: float
    """How much of the run is done."""
    version: int
    """Counts the updates of the weights."""
    chances: dict[int, float] = field(default_factory=dict)
    """In self-play: of each snapshot to be the opponent."""
    snapshots: dict[int, Weights] = field(default_factory=dict)


@dataclass
class Harvest:
    tables: dict[str, Table]
    episodes: list[Episode]
    steps: int
    metrics: dict[str, Any]
    results: list[Result] = field(default_factory=list)


def merge_metrics(parts: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Means over those who report each number. The engine is eager if any is."""
    merged: dict[str, Any] = {}
    for name in dict.fromkeys(name for part in parts for name in part):
        values = [part[name] for part in parts if name in part]
        merged[name] = max(values, key="eager".__eq__) if name == "engine" else sum(values) / len(values)
    return merged


class Collector:
    """Acts with the very modules that it is given."""

    def __init__(
        self, plan: Plan, policies: Mapping[str, Policy], env: Adapter, seed: int, first_stream: int = 0
    ) -> None:
        self._plan, engine = plan, plan.experiment.engine
        self._learning: dict[str, Lane] = {}
        for name, algorithm in plan.algorithms.items():
            learning = Learning(algorithm.gamma, plan.worlds, algorithm.extra_columns)
            exploration = algorithm.build_exploration(policies[name])
            self._learning[name] = Lane(
                policies[name], exploration, derive_seed(seed, "acting", name), engine, learning
            )

        def frozen_lane(name: str, policy: Policy) -> Lane:
            return fixed_lane(policy, True, derive_seed(seed, "acting", name), engine)

        lanes = {name: frozen_lane(name, policy) for name, policy in policies.items() if name not in plan.algorithms}
        players = {**self._learning, **lanes, **unlearned_players(plan.lineup, env, seed, engine)}
        casting, self._matchmaker = Casting(players, plan.lineup.name_of), None
        if settings := plan.experiment.self_play:
            trained, sides = {name: policies[name] for name in plan.algorithms}, Sides(env.agents)
            casting = self._matchmaker = Matchmaker(
                players, plan.lineup.name_of, trained, frozen_lane, settings, sides, derive_seed(seed, "matches")
            )
        self.runner = Runner(env, casting, first_stream)

    def collect(self, order: Order) -> Harvest:
        look_for_changes()
        metrics: dict[str, Any] = {}
        for name, lane in self._learning.items():
            lane.version = order.version
            metrics |= {self._plan.prefix(name) + key: it for key, it in lane.begin(order.steps, order.share).items()}
        results: list[Result] = []
        if self._matchmaker is not None:
            self._matchmaker.offer(order.chances, order.snapshots)
            self._matchmaker.results = results
        rollout = self.runner.collect(self._plan.rollout_length)
        metrics["engine"] = engine_of(self.runner.casting.lanes.values())
        return Harvest(rollout.tables, rollout.episodes, rollout.steps, metrics, results)

    def configure(self, attributes: Mapping[str, Any]) -> None:
        self.runner.env.configure(attributes)

    def state_dict(self, episodes: bool = True) -> dict[str, Any]:
        return self.runner.state_dict(episodes)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.runner.load_state_dict(state)


class NoCollector:
    """Offline there is nothing to collect, and an iteration is a number of gradient steps."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan

    def collect(self, order: Order) -> Harvest:
        left, length = self._plan.experiment.steps - order.steps, self._plan.rollout_length
        return Harvest({}, [], min(left, length) if left > 0 else length, {"engine": "captured"})

    def configure(self, attributes: Mapping[str, Any]) -> None:
        raise SettingsError("set_env: learning from a dataset steps no env")

    def state_dict(self, episodes: bool = True) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        pass
