"""Refuses a run that cannot fit, before its memory is asked for. Each estimate is a lower bound.

Sizes are worked out from the settings, so that a refusal can name the one to lower. Building the policy on PyTorch's
`meta` device would not tell that, and the first arithmetic there imports PyTorch's compiler, which takes seconds.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch

from reinforge.algorithms import Algorithm
from reinforge.algorithms.common.sampling import ReplayAlgorithm
from reinforge.core import limits, machine
from reinforge.policy import Network, PolicySpec
from reinforge.policy.connectors import REWARD_SHAPERS
from reinforge.policy.networks.world_layers import Widths
from reinforge.spaces.leaves import choices
from reinforge.training.experiment import Experiment

# These bytes hold the columns that link and count a row, whatever it observes.
_ROW_BYTES = 100
# A row of a minibatch needs only the index by which it is gathered.
_INDEX_BYTES = 8
# A worker imports NumPy and Gymnasium, and a Ray actor PyTorch too.
_WORKER_BYTES = 16 * 2**20
_ACTOR_BYTES = 100 * 2**20
_NUMBER_BYTES = 4
# Learning adds a gradient and Adam's two moments to each weight.
_LEARNED_WEIGHT_BYTES = 4 * _NUMBER_BYTES


def _setting(owner: object, path: str) -> Any:
    """Returns the setting at a dotted path, or None if the owner has no such setting."""
    for name in path.split("."):
        owner = getattr(owner, name, None)
    return owner


def _is_local(experiment: Experiment) -> bool:
    return experiment.cluster is None or experiment.cluster.address == "local"


def check_counts(experiment: Experiment) -> None:
    """Checks the limits that can be checked before an env is made."""
    owners = {"": experiment} | {f"policies.{name}.": entry for name, entry in experiment.entries.items()}
    for prefix, owner in owners.items():
        for path, limit in limits.SETTINGS.items():
            given = _setting(owner, path)
            values = given if isinstance(given, tuple) else (given,)
            for value in values:
                if isinstance(value, int):
                    limits.refuse_above(prefix + path, value, limit)
    local = _is_local(experiment)
    if local or not experiment.runners:
        workers = experiment.fixed_workers * max(experiment.runners, 1)
        machine.refuse_beyond_memory("workers", f"{workers:,} processes", workers * _WORKER_BYTES)
    if local:
        for path in ("cluster.runners", "cluster.learners", "evaluation.runners"):
            actors = _setting(experiment, path) or 0
            machine.refuse_beyond_memory(path, f"{actors:,} processes", actors * _ACTOR_BYTES)
    if experiment.num_envs and not experiment.entries:
        _check_rollout(experiment, experiment.algorithm, experiment.num_envs, _ROW_BYTES)


def _check_rollout(
    experiment: Experiment, algorithm: Algorithm, num_envs: int, row_bytes: int, setting: str = "num_envs"
) -> None:
    # Other machines may have more memory than this one.
    if not algorithm.offline and (_is_local(experiment) or not experiment.runners):
        length = algorithm.rollout_length
        own = num_envs // max(experiment.runners, 1)
        what = f"a rollout of {length:,} steps in {own:,} envs"
        machine.refuse_beyond_memory(f"{setting} and algorithm.rollout_length", what, length * own * row_bytes)


class _Size(NamedTuple):
    """The part of the networks that grows with one setting."""

    setting: str
    weights: int = 0
    activations: int = 0
    """The numbers that it computes for each row of a minibatch."""


def _whole(settings: Mapping[str, Any], name: str) -> int:
    """Returns a part's setting as an integer, or 0. Settings are validated only when their part is built."""
    value = settings.get(name)
    if isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return int(value)
    return 0


def _memory(network: Network) -> tuple[int, int, int]:
    """Returns the width, layers and span of a built-in memory."""
    if network.memory is None or network.memory.name not in ("lstm", "gru", "attention"):
        return 0, 0, 0
    own = network.memory.settings
    width = _whole(own, "size") or network.memory_size
    layers = _whole(own, "layers") or network.memory_layers
    return width, layers, _whole(own, "span")


def _input_size(spec: PolicySpec) -> int:
    """Returns how many numbers the actor sees, or 1 if a connector of the user's may shrink them."""
    names = {connector.name for connector in spec.connectors}
    if not names <= {"normalize", "frame_stack", *REWARD_SHAPERS}:
        return 1
    return sum(math.prod(space.shape or ()) for space in spec.actor_spaces.values())


def _dense(setting: str, spec: PolicySpec, widths: Sequence[int]) -> _Size:
    """Returns the size of hidden layers of these widths."""
    is_flat = all(len(space.shape or ()) < 2 for space in spec.actor_spaces.values())
    # An encoder may shrink the input.
    if is_flat and spec.network.encoder is None:
        inputs = _input_size(spec)
    else:
        inputs = 1
    weights = sum(before * after for before, after in pairwise([inputs, *widths]))
    return _Size(setting, weights, sum(widths))


def _sizes(algorithm: Algorithm, spec: PolicySpec) -> Iterator[_Size]:
    network = spec.network
    for connector in spec.connectors:
        if connector.name == "frame_stack":
            if connector.settings.get("keys"):
                stacked = 1
            else:
                stacked = _input_size(spec)
            # A pixel takes a quarter of a number's bytes.
            yield _Size("connectors.frames", activations=_whole(connector.settings, "frames") * stacked // 4)

    if spec.world_model:
        widths = Widths.of(spec.world_model)
        yield _Size("algorithm.size", widths.recurrent * 15 * widths.hidden, 4 * widths.state)
    hidden = _dense("network.hidden", spec, network.hidden or ())
    yield hidden
    if network.critic and network.critic.hidden:
        yield _dense("network.critic.hidden", spec, network.critic.hidden)
    width, layers, _ = _memory(network)
    yield _Size("network.memory_size and network.memory_layers", 3 * width**2 * layers, width * layers)

    last_hidden = network.hidden[-1] if network.hidden else 1
    last_width = width or last_hidden
    discrete = [choices(leaf.space) for leaf in spec.agent.action_leaves]
    outputs = sum(int(counts.sum()) for _, counts in filter(None, discrete))
    yield _Size("the action space", weights=last_width * outputs)

    # An algorithm of the user's may mean something else by these names.
    if not type(algorithm).__module__.startswith("reinforge."):
        return
    critics = _setting(algorithm, "critics") or 0
    yield _Size("algorithm.critics", critics * hidden.weights, critics * hidden.activations)
    quantiles = _setting(algorithm, "quantiles") or 0
    yield _Size("algorithm.quantiles", quantiles * last_width, quantiles**2)
    sampled = _setting(algorithm, "sampled_actions") or 0
    yield _Size("algorithm.sampled_actions", activations=sampled * hidden.activations)
    mixer = _setting(algorithm, "mixer_size") or 0
    yield _Size("algorithm.mixer_size", 3 * 64 * mixer, 3 * mixer)
    features = _setting(algorithm, "curiosity.features") or 0
    yield _Size("algorithm.curiosity.features", features, features)
    if not network.memory:
        n_step = _setting(algorithm, "n_step") or 0
        yield _Size("algorithm.n_step", activations=3 * n_step)


def _observation_bytes(spec: PolicySpec) -> int:
    total = 0
    for leaf in spec.agent.observation_leaves:
        if leaf.space.dtype is not None:
            total += math.prod(leaf.space.shape or ()) * min(leaf.space.dtype.itemsize, _NUMBER_BYTES)
    return total


def _check_weights(experiment: Experiment, sizes: Sequence[_Size], learns_here: bool) -> None:
    weight_bytes = _LEARNED_WEIGHT_BYTES if learns_here else _NUMBER_BYTES
    for size in sizes:
        machine.refuse_beyond_memory(size.setting, f"{size.weights:,} weights", size.weights * weight_bytes)
    pool = _setting(experiment, "self_play.pool_size")
    if pool:
        weights = max(size.weights for size in sizes if size.setting.startswith("network."))
        what = f"{pool:,} copies of the policy"
        machine.refuse_beyond_memory("self_play.pool_size", what, pool * weights * _NUMBER_BYTES)


def _check_minibatch(algorithm: Algorithm, spec: PolicySpec, num_envs: int, sizes: Sequence[_Size]) -> None:
    rows = algorithm.minibatch_size
    sized_by = "algorithm.minibatch_size"
    if not (isinstance(algorithm, ReplayAlgorithm) or algorithm.learns_from_replay):
        rows = min(rows, algorithm.rollout_length * num_envs)
    if spec.network.memory and spec.network.window > rows:
        rows = spec.network.window
        sized_by = "network.window"
    what = f"a minibatch of {rows:,} rows"
    machine.refuse_beyond_memory(sized_by, what, rows * (_INDEX_BYTES + _observation_bytes(spec)))
    for size in sizes:
        machine.refuse_beyond_memory(f"{sized_by} and {size.setting}", what, rows * size.activations * _NUMBER_BYTES)


def check_policy(experiment: Experiment, algorithm: Algorithm, spec: PolicySpec, num_envs: int) -> None:
    """Raises if a policy's weights, its rollout or its minibatch cannot fit into this machine's memory."""
    sizes = list(_sizes(algorithm, spec))
    learns_here = not experiment.learners and (experiment.device == "cpu" or not torch.cuda.is_available())
    _check_weights(experiment, sizes, learns_here)

    # With several agents, a policy may get only some of the steps.
    if len(spec.agents) < 2:
        row_bytes = _ROW_BYTES + _observation_bytes(spec)
        _check_rollout(experiment, algorithm, num_envs, row_bytes)
        width, layers, span = _memory(spec.network)
        state_bytes = _NUMBER_BYTES * width * layers * max(span, 1)
        setting = "network.memory.span" if span else "network.memory_size"
        _check_rollout(experiment, algorithm, num_envs, row_bytes + state_bytes, setting)

    if not experiment.learners or _is_local(experiment):
        _check_minibatch(algorithm, spec, num_envs, sizes if learns_here else ())
