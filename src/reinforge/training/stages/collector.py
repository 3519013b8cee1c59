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
from reinforge.multiagent.players import fixed_player, unlearned_players
from reinforge.multiagent.policy_map import Sides
from reinforge.multiagent.pool import Result, Weights
from reinforge.policy import Policy
from reinforge.runner import PolicyRouter, PolicyRunner, RolloutSettings, Runner
from reinforge.training.stages.resolve import ResolvedExperiment


@dataclass(frozen=True)
class CollectRequest:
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
class CollectResult:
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
        self,
        resolved: ResolvedExperiment,
        policies: Mapping[str, Policy],
        env: Adapter,
        seed: int,
        first_stream: int = 0,
    ) -> None:
        self._resolved, engine = resolved, resolved.experiment.engine
        self._learning: dict[str, PolicyRunner] = {}
        for name, algorithm in resolved.algorithms.items():
            learning = RolloutSettings(algorithm.gamma, resolved.num_envs, algorithm.extra_columns)
            exploration = algorithm.build_exploration(policies[name])
            self._learning[name] = PolicyRunner(
                policies[name], exploration, derive_seed(seed, "acting", name), engine, learning
            )

        def frozen_player(name: str, policy: Policy) -> PolicyRunner:
            return fixed_player(policy, True, derive_seed(seed, "acting", name), engine)

        frozen = {
            name: frozen_player(name, policy) for name, policy in policies.items() if name not in resolved.algorithms
        }
        players = {**self._learning, **frozen, **unlearned_players(resolved.policy_map, env, seed, engine)}
        router, self._matchmaker = PolicyRouter(players, resolved.policy_map.name_of), None
        if settings := resolved.experiment.self_play:
            trained, sides = {name: policies[name] for name in resolved.algorithms}, Sides(env.agents)
            router = self._matchmaker = Matchmaker(
                players,
                resolved.policy_map.name_of,
                trained,
                frozen_player,
                settings,
                sides,
                derive_seed(seed, "matches"),
            )
        self.runner = Runner(env, router, first_stream)

    def collect(self, request: CollectRequest) -> CollectResult:
        look_for_changes()
        metrics: dict[str, Any] = {}
        for name, player in self._learning.items():
            player.version = request.version
            metrics |= {
                self._resolved.prefix(name) + key: it for key, it in player.begin(request.steps, request.share).items()
            }
        results: list[Result] = []
        if self._matchmaker is not None:
            self._matchmaker.offer(request.chances, request.snapshots)
            self._matchmaker.results = results
        rollout = self.runner.collect(self._resolved.rollout_length)
        metrics["engine"] = engine_of(self.runner.router.players.values())
        return CollectResult(rollout.tables, rollout.episodes, rollout.steps, metrics, results)

    def configure(self, attributes: Mapping[str, Any]) -> None:
        self.runner.env.configure(attributes)

    def state_dict(self, episodes: bool = True) -> dict[str, Any]:
        return self.runner.state_dict(episodes)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.runner.load_state_dict(state)


class NoCollector:
    """Offline there is nothing to collect, and an iteration is a number of gradient steps."""

    def __init__(self, resolved: ResolvedExperiment) -> None:
        self._resolved = resolved

    def collect(self, request: CollectRequest) -> CollectResult:
        left, length = self._resolved.experiment.steps - request.steps, self._resolved.rollout_length
        return CollectResult({}, [], min(left, length) if left > 0 else length, {"engine": "captured"})

    def configure(self, attributes: Mapping[str, Any]) -> None:
        raise SettingsError("set_env: learning from a dataset steps no env")

    def state_dict(self, episodes: bool = True) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        pass
