"""The stages as they run inside a Ray actor, where each has its own copies of the policies."""

import os
import time
from collections.abc import Mapping
from dataclasses import replace
from datetime import timedelta
from typing import Any

import psutil
import ray
import torch
from ray.experimental import internal_kv
from torch import distributed
from torch.utils._pytree import tree_leaves

from reinforge.core.distributed import LearnerGroup
from reinforge.core.keep import Keep
from reinforge.core.seeding import derive_seed
from reinforge.data.table import Table
from reinforge.envs.lasting import Kept
from reinforge.envs.process.restarts import Restarts
from reinforge.language.conversations import Conversations
from reinforge.learner import Progress
from reinforge.learner.learner import SHARED_STATE
from reinforge.multiagent.pool import Weights
from reinforge.policy import Policy
from reinforge.policy.attributes import without_attributes
from reinforge.policy.building import new_policy
from reinforge.training.cluster.config import ClusterConfig
from reinforge.training.dataset import DatasetConfig
from reinforge.training.devices import pick_device
from reinforge.training.dry_run import dry_run
from reinforge.training.env_config import EnvConfig
from reinforge.training.evaluation import evaluate
from reinforge.training.evaluation_config import EvaluationConfig
from reinforge.training.results import Evaluation
from reinforge.training.stages.collector import Collector, CollectorConfig, CollectRequest, CollectResult
from reinforge.training.stages.updater import Share, Updater, UpdaterConfig

# A runner's trajectory ids start at its generation times this.
_STREAMS = 2**40
# Optimisers with more state than this report it only so often, and for checkpoints.
_SMALL_OPTIMIZER_BYTES = 2**18
_SECONDS_BETWEEN_OPTIMIZERS = 60


def bytes_in(tree: Any) -> int:
    """Returns the size of the tensors and arrays in nested containers."""
    return sum(getattr(leaf, "nbytes", 0) for leaf in tree_leaves(tree))


def weights_of(policies: Mapping[str, Policy]) -> Weights:
    return {name: policy.snapshot() for name, policy in policies.items()}


def load_into(policies: Mapping[str, Policy], weights: Weights) -> None:
    for name, own in weights.items():
        policies[name].load_snapshot(own)


def _has_gpu() -> bool:
    """Ray does not hide a machine's GPUs from an actor that asked for none."""
    return bool(ray.get_gpu_ids()) and torch.cuda.is_available()


def _policies(cluster: ClusterConfig, weights: Weights) -> dict[str, Policy]:
    """Builds the actor's copies of the policies, on a GPU if it was given one."""
    device = cluster.device if _has_gpu() else "cpu"
    policies = {name: new_policy(spec).to(pick_device(device, spec)) for name, spec in cluster.specs.items()}
    load_into(policies, weights)
    return policies


class RemoteCollector(Collector):
    """The collector of one runner. `generation` numbers the runners that the run has started, with replacements."""

    def __init__(
        self,
        cluster: ClusterConfig,
        config: CollectorConfig,
        envs: EnvConfig,
        weights: Weights,
        env_indices: range,
        attributes: Mapping[str, Any],
        generation: int,
    ) -> None:
        self._policies = _policies(cluster, weights)
        self._restarts = Restarts(cluster.max_restarts)
        self._snapshots: dict[int, Weights] = {}
        if generation >= cluster.settings.runners:
            attempt = generation
        else:
            attempt = 0
        env = envs.open(env_indices, self._restarts, attributes, attempt)
        seed = derive_seed(cluster.seed, "runner", generation)
        super().__init__(config, self._policies, env, seed, generation * _STREAMS)

    def collect_with(self, weights: Weights, request: CollectRequest, restarts: int) -> tuple[CollectResult, int]:
        """Collects with these weights, and also returns how many workers it replaced. The request has only new
        snapshots.
        """
        load_into(self._policies, weights)
        known = self._snapshots | request.snapshots
        self._snapshots = {steps: known[steps] for steps in request.chances}
        self._restarts.count = restarts
        return self.collect(replace(request, snapshots=self._snapshots)), self._restarts.count - restarts

    def start_anew(self, kept: Kept) -> None:
        """Takes over what the envs of a lost runner kept."""
        self.runner.start_anew(kept)

    def close(self) -> None:
        self.runner.env.close()


class _RayStore(distributed.Store):  # type: ignore[name-defined, misc]
    """Learners find each other through Ray, since PyTorch's own store would listen on every interface."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self._name = name

    def set(self, key: str, value: Any) -> None:
        internal_kv._internal_kv_put(f"{self._name}/{key}", value)

    def get(self, key: str) -> bytes:
        while (value := internal_kv._internal_kv_get(f"{self._name}/{key}")) is None:
            time.sleep(0.01)
        return bytes(value)

    def check(self, keys: list[str]) -> bool:
        """Returns whether all keys are set, without waiting. NCCL polls this."""
        return all(internal_kv._internal_kv_exists(f"{self._name}/{key}") for key in keys)

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self.get(key)


def _meet(store: _RayStore, rank: int, size: int) -> LearnerGroup:
    address = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
    for interface, found in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in found):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    backend = "cpu:gloo,cuda:nccl" if _has_gpu() else "gloo"
    distributed.init_process_group(backend, store=store, rank=rank, world_size=size)
    return LearnerGroup()


class RemoteUpdater(Updater):
    """One learner of a group, which all-reduces its gradients with the others."""

    def __init__(
        self,
        cluster: ClusterConfig,
        config: UpdaterConfig,
        dataset: DatasetConfig | Conversations | None,
        weights: Weights,
        group_name: str,
        rank: int,
    ) -> None:
        self._rank = rank
        self._sent_optimizers = time.monotonic()
        self._store = _RayStore(group_name)
        size = cluster.settings.learners
        # Optimisers must be built on what the constructors froze, as they were when their state was saved.
        policies = _policies(cluster, {name: without_attributes(snapshot) for name, snapshot in weights.items()})
        self._trained = {name: policies[name] for name in config.algorithms}
        group = None
        if size > 1:
            group = _meet(self._store, rank, size)
        data = None
        if dataset:
            data = dataset.load(policies)
        super().__init__(config, policies, data, group)
        load_into(policies, weights)

    def report(self, is_routine: bool = False) -> dict[str, Any]:
        """Returns all that a new group needs to go on. Only the first learner sends what all have in common.

        A routine report may leave out the optimisers, whose state is often twice the size of the weights.
        """
        (state,) = self.states()
        is_large = bytes_in([own["optimizers"] for own in state.values()]) > _SMALL_OPTIMIZER_BYTES
        is_due = time.monotonic() - self._sent_optimizers > _SECONDS_BETWEEN_OPTIMIZERS
        has_optimizers = is_due or not (is_routine and is_large)
        if has_optimizers:
            self._sent_optimizers = time.monotonic()
        else:
            for own in state.values():
                del own["optimizers"]
        if self._rank:
            state = {
                name: {key: value for key, value in own.items() if key not in SHARED_STATE}
                for name, own in state.items()
            }
        moments = {}
        for name, policy in self._trained.items():
            flat = torch.cat([weights.detach().ravel() for weights in policy.saved_parameters]).double()
            moments[name] = (flat.mean().item(), flat.square().mean().sqrt().item())
        report: dict[str, Any] = {"state": state, "moments": moments, "has_optimizers": has_optimizers}
        if not self._rank:
            critics = {name: policy.deployed_critic for name, policy in self._trained.items()}
            report["critics"] = {name: critic._asdict() if critic else None for name, critic in critics.items()}
            report["weights"] = weights_of(self._trained)
        return report

    def learn_and_report(
        self, tables: Mapping[str, dict[str, Any]], progress: Progress, edited: Weights
    ) -> dict[str, Any]:
        """Learns from this learner's rows. `edited` has the policies that a callback changed since the last report."""
        load_into(self._trained, edited)
        # Arrays from Ray's store are read-only.
        own = {name: Table({key: column.copy() for key, column in columns.items()}) for name, columns in tables.items()}
        return {"metrics": self.learn(own, progress)} | self.report(is_routine=True)

    def restore_and_report(
        self, weights: Weights, states: dict[str, Any], replays: dict[str, Any], keep: Keep
    ) -> dict[str, Any]:
        load_into(self._trained, weights)
        self.load_share(Share(states, replays, keep))
        return self.report()


class RemoteEvaluator:
    """Evaluates the weights that it is sent."""

    def __init__(self, cluster: ClusterConfig, config: EvaluationConfig, weights: Weights) -> None:
        self._config = config
        self._policies = _policies(cluster, weights)

    def dry_run(self) -> None:
        dry_run(self._config, self._policies)

    def evaluate(self, weights: Weights, snapshots: Mapping[int, Weights]) -> Evaluation:
        load_into(self._policies, weights)
        return evaluate(self._config, self._policies, snapshots)
