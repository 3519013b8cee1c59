"""Runs a policy along logged episodes, to see what it would have done at each of their steps."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from reinforge.capture import Noise
from reinforge.capture.named import Tensors
from reinforge.data.datasets.disk import earned_rewards
from reinforge.data.table import Table
from reinforge.policy import NetworkPolicy
from reinforge.policy.decision import log_prob_of
from reinforge.policy.networks.continuous import Continuous
from reinforge.policy.networks.distributions import Choice
from reinforge.policy.networks.head import Head
from reinforge.spaces.leaves import Array
from reinforge.spaces.ragged import all_padded

_EPISODES_TOGETHER = 1024
_SAMPLED_ACTIONS = 8


class LoggedSteps(NamedTuple):
    """The steps whose reward is known. Each episode's are together and in order."""

    row: Array
    """Each step's row in the dataset's table."""
    episode: Array
    time: Array
    reward: Array
    state: Array
    """The encoded observation, followed by the features of the policy's memory if it has one."""
    action: Array
    """The logged action, encoded as a network's input."""
    proposed: Array
    """The policy's own actions in the same form, as [steps, samples, size]. A greedy policy has one."""
    log_prob: Array
    """The log-probability that the policy gives the logged action. It is NaN for a greedy continuous action."""

    @property
    def is_last(self) -> Array:
        return np.append(self.time[1:] == 0, True)


def _as_logged(action: Tensors, head: Head) -> Tensors:
    """Rounds and clips the action as it is for the env, since a log holds only such actions."""
    delivered = dict(action)
    for name, marginal in head.by_leaf.items():
        if isinstance(marginal, Continuous):
            delivered[name] = marginal.from_env(marginal.to_env(action[name]))
    return delivered


def _consider(policy: NetworkPolicy, inputs: Tensors, memory: Tensors, noise: Noise | None) -> tuple[Tensors, Tensors]:
    """Takes one step of several episodes. With `noise`, the policy samples its actions."""
    sequence = {name: values[None] for name, values in inputs.items()}
    body = policy.body
    head = policy.head
    features, memory = policy.features(sequence, memory)
    features = features[0]
    seen = policy.connectors(sequence)
    encoded = body.encoder({name: seen[name][0] for name in body.encoder.names})
    distribution = policy.distribution(features, inputs)
    if noise:
        chosen = [distribution.sample(noise) for _ in range(_SAMPLED_ACTIONS)]
    else:
        chosen = [distribution.mode()]
    proposed = [_as_logged(action, head) for action in chosen]
    if noise:
        log_prob = log_prob_of(distribution.given(inputs), head, inputs, explore=True)
    elif all(isinstance(marginal, Choice) for marginal in head.by_leaf.values()):
        log_prob = torch.cat([proposed[0][name] == inputs[name] for name in head.by_leaf], -1).all(-1).float().log()
    else:
        log_prob = torch.full_like(features[:, 0], torch.nan)
    state = [encoded]
    if memory:
        state.append(body.without_items(features))
    found: dict[str, Tensor] = {
        "state": torch.cat(state, -1),
        "action": head.describe(inputs, features, body.size),
        "proposed": torch.stack([head.describe(action, features, body.size) for action in proposed], 1),
        "log_prob": log_prob,
    }
    return found, memory


@torch.no_grad()
def follow(policy: NetworkPolicy, table: Table, firsts: Array, noise: Noise | None) -> LoggedSteps:
    """Follows the episodes that begin at these rows. The policy's memory sees the logged observations and actions."""
    parts: dict[str, list[Array]] = defaultdict(list)
    earned = earned_rewards(table)
    names = [*policy.input_names, *policy.head.by_leaf]
    for start in range(0, len(firsts), _EPISODES_TOGETHER):
        rows = firsts[start : start + _EPISODES_TOGETHER]
        time = 0
        episodes = start + np.arange(len(rows))
        memory = {name: initial.expand(len(rows), *initial.shape) for name, initial in policy.initial_memory().items()}
        while len(rows):
            stored = all_padded(table.gather(names, rows))
            inputs = {name: torch.tensor(column, device=policy.device) for name, column in stored.items()}
            found, memory = _consider(policy, inputs, memory, noise)
            following = table["next"][rows]
            own = {"row": rows, "episode": episodes, "time": np.full(len(rows), time), "reward": earned[rows]}
            own |= {name: tensor.numpy(force=True) for name, tensor in found.items()}
            for name, values in own.items():
                parts[name].append(values)
            going = np.flatnonzero((following >= 0) & ~np.isnan(earned[following]))
            rows = following[going]
            episodes = episodes[going]
            time += 1
            memory = {name: tensor[going] for name, tensor in memory.items()}
    order = np.argsort(np.concatenate(parts["episode"]), kind="stable")
    return LoggedSteps(**{name: np.concatenate(pieces)[order] for name, pieces in parts.items()})
