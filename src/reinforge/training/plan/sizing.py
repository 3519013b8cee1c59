"""Refuses a run that cannot fit, before its memory is asked for. Each estimate is a lower bound."""

import math
from collections.abc import Iterator, Mapping
from functools import reduce
from itertools import pairwise
from typing import Any, NamedTuple

import torch

from reinforge.algorithms import Algorithm
from reinforge.algorithms.common.sampling import ReplayAlgorithm
from reinforge.core import limits
from reinforge.policy import Network, PolicySpec
from reinforge.policy.connectors import REWARD_SHAPERS
from reinforge.spaces.leaves import choices
from reinforge.training.experiment import Experiment

# These bytes hold the columns that link and count a row, whatever it observes.
_ROW_BYTES = 100
# A minibatch has none of those, but is gathered by index.
_INDEX_BYTES = 8
# A worker imports NumPy and Gymnasium, and a Ray actor PyTorch too.
_WORKER_BYTES, _ACTOR_BYTES = 16 * 2**20, 100 * 2**20


def _setting(owner: object, path: str) -> Any:
    return reduce(lambda group, name: getattr(group, name, None), path.split("."), owner)


def _is_local(experiment: Experiment) -> bool:
    return experiment.cluster is None or experiment.cluster.address == "local"


def check_counts(experiment: Experiment) -> None:
    """Checks the limits that can be checked before an env is made."""
    owners = {"": experiment} | {f"policies.{name}.": it for name, it in experiment.entries.items()}
    for prefix, owner in owners.items():
        for path, limit in limits.SETTINGS.items():
            given = _setting(owner, path)
            for value in given if isinstance(given, tuple) else [given]:
                if isinstance(value, int):
                    limits.refuse_above(prefix + path, value, limit)
    local = _is_local(experiment)
    if local or not experiment.runners:
        workers = experiment.fixed_workers * max(experiment.runners, 1)
        limits.refuse_beyond_memory("workers", f"{workers:,} processes", workers * _WORKER_BYTES)
    for path in ("cluster.runners", "cluster.learners", "evaluation.runners") if local else ():
        actors = _setting(experiment, path) or 0
        limits.refuse_beyond_memory(path, f"{actors:,} processes", actors * _ACTOR_BYTES)
    if experiment.num_envs and not experiment.entries:
        _check_rollout(experiment, experiment.algorithm, experiment.num_envs, _ROW_BYTES)


def _check_rollout(
    experiment: Experiment, algorithm: Algorithm, num_envs: int, row_bytes: int, setting: str = "num_envs"
) -> None:
    # Other machines may have more memory than this one.
    if not algorithm.offline and (_is_local(experiment) or not experiment.runners):
        length, own = algorithm.rollout_length, num_envs // max(experiment.runners, 1)
        what = f"a rollout of {length:,} steps in {own:,} envs"
        limits.refuse_beyond_memory(f"{setting} and algorithm.rollout_length", what, length * own * row_bytes)


class _Size(NamedTuple):
    setting: str
    weights: int
    numbers: int
    """The activations for each row of a minibatch."""


def _whole(settings: Mapping[str, Any], name: str) -> int:
    """Returns a part's setting as an integer, or 0. It has not been validated yet, as that happens when the part is
    built.
    """
    value = settings.get(name)
    return int(value) if isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)) else 0


def _memory(network: Network) -> tuple[int, int, int]:
    """Returns the width, layers and span of a built-in memory."""
    if network.memory is None or network.memory.name not in ("lstm", "gru", "attention"):
        return 0, 0, 0
    own = network.memory.settings
    return (
        _whole(own, "size") or network.memory_size,
        _whole(own, "layers") or network.memory_layers,
        _whole(own, "span"),
    )


def _sizes(algorithm: Algorithm, spec: PolicySpec) -> Iterator[_Size]:
    network, hidden = spec.network, spec.network.hidden or ()
    # An encoder, or a connector of the user's, may shrink the input.
    known = {it.name for it in spec.connectors} <= {"normalize", "frame_stack", *REWARD_SHAPERS}
    inputs = sum(math.prod(it.shape or ()) for it in spec.actor_spaces.values()) if known else 1
    first = (
        inputs if network.encoder is None and all(len(it.shape or ()) < 2 for it in spec.actor_spaces.values()) else 1
    )
    for stack in (it.settings for it in spec.connectors if it.name == "frame_stack"):
        # A pixel takes a quarter of a number's bytes.
        yield _Size("connectors.frames", 0, _whole(stack, "frames") * (1 if stack.get("keys") else inputs) // 4)
    weights, units = sum(before * after for before, after in pairwise([first, *hidden])), sum(hidden)
    yield _Size("network.hidden", weights, units)
    if own := network.critic and network.critic.hidden:
        yield _Size("network.critic.hidden", sum(a * b for a, b in pairwise([first, *own])), sum(own))
    width, layers, _ = _memory(network)
    yield _Size("network.memory_size and network.memory_layers", 3 * width**2 * layers, width * layers)
    last = width or (hidden[-1] if hidden else 1)
    outputs = sum(int(found[1].sum()) for it in spec.agent.action_leaves if (found := choices(it.space)))
    yield _Size("the action space", last * outputs, 0)
    # An algorithm of the user's may mean something else by these names.
    if type(algorithm).__module__.startswith("reinforge."):
        critics, quantiles, sampled, mixer, features, n_step = (
            _setting(algorithm, it) or 0
            for it in ("critics", "quantiles", "sampled_actions", "mixer_size", "curiosity.features", "n_step")
        )
        yield _Size("algorithm.critics", critics * weights, critics * units)
        yield _Size("algorithm.quantiles", quantiles * last, quantiles**2)
        yield _Size("algorithm.sampled_actions", 0, sampled * units)
        yield _Size("algorithm.mixer_size", 3 * 64 * mixer, 3 * mixer)
        yield _Size("algorithm.curiosity.features", features, features)
        yield _Size("algorithm.n_step", 0, 0 if network.memory else 3 * n_step)


def check_policy(experiment: Experiment, algorithm: Algorithm, spec: PolicySpec, num_envs: int) -> None:
    sizes, learners = list(_sizes(algorithm, spec)), experiment.learners
    learns_here = not learners and (experiment.device == "cpu" or not torch.cuda.is_available())
    for size in sizes:
        # Learning adds a gradient and Adam's two moments to each weight.
        limits.refuse_beyond_memory(
            size.setting, f"{size.weights:,} weights", size.weights * (16 if learns_here else 4)
        )

    if pool := _setting(experiment, "self_play.pool_size"):
        weights = max(it.weights for it in sizes if it.setting.startswith("network."))
        limits.refuse_beyond_memory("self_play.pool_size", f"{pool:,} copies of the policy", pool * weights * 4)

    leaves = [it.space for it in spec.agent.observation_leaves]
    observed = sum(math.prod(it.shape or ()) * min(it.dtype.itemsize, 4) for it in leaves if it.dtype is not None)
    row = _ROW_BYTES + observed
    # With several agents, a policy may get only some of the steps.
    if len(spec.agents) < 2:
        _check_rollout(experiment, algorithm, num_envs, row)
        width, layers, span = _memory(spec.network)
        setting = "network.memory.span" if span else "network.memory_size"
        _check_rollout(experiment, algorithm, num_envs, row + 4 * width * layers * max(span, 1), setting)
    if learners and not _is_local(experiment):
        return

    rows, sized_by = algorithm.minibatch_size, "algorithm.minibatch_size"
    if not isinstance(algorithm, ReplayAlgorithm):
        rows = min(rows, algorithm.rollout_length * num_envs)
    if spec.network.memory and spec.network.window > rows:
        rows, sized_by = spec.network.window, "network.window"
    what = f"a minibatch of {rows:,} rows"
    limits.refuse_beyond_memory(sized_by, what, rows * (_INDEX_BYTES + observed))
    for size in sizes if learns_here else ():
        limits.refuse_beyond_memory(f"{sized_by} and {size.setting}", what, rows * size.numbers * 4)
