"""Fitted Q evaluation (Le et al. 2019), by an ensemble whose members each learn from a bootstrap sample of episodes."""

import copy
import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from reinforge.capture import Adam
from reinforge.capture.named import CapturedDictFunction, Tensors
from reinforge.spaces.leaves import Array
from reinforge.training.estimation.steps import LoggedSteps

MEMBERS = 10
_WIDTH = 48
_MINIBATCH = 64
_RATE = 5e-3
_EVALUATED = 2048
_FEWEST_UPDATES = 1000
_UPDATES_PER_STEP = 30


class _Ensemble(nn.Module):
    """Maps [members, rows, inputs] to [members, rows]."""

    def __init__(self, inputs: int, random: np.random.Generator) -> None:
        super().__init__()
        shapes = [(MEMBERS, inputs, _WIDTH), (MEMBERS, _WIDTH, _WIDTH), (MEMBERS, _WIDTH, 1)]
        self.weights = nn.ParameterList(
            torch.tensor(random.normal(0, shape[1] ** -0.5, shape)).float() for shape in shapes
        )
        self.biases = nn.ParameterList(torch.zeros(MEMBERS, 1, shape[2]) for shape in shapes)
        self.weights[-1].data.zero_()

    def forward(self, rows: Tensor) -> Tensor:
        for index, (weights, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            if index:
                rows = rows.relu()
            rows = torch.bmm(rows, weights) + bias
        return rows[..., 0]


class Fitted(NamedTuple):
    """Each member's values, as [members, steps], and whether it has seen each episode, as [members, episodes]."""

    q_value: Array
    value: Array
    has_seen: Array

    def held_out(self, episode: Array) -> tuple[Array, Array]:
        """Returns each step's two values by the members that have not seen its episode, or else by all."""
        judges = (~self.has_seen | self.has_seen.all(0))[:, episode]
        return (self.q_value * judges).sum(0) / judges.sum(0), (self.value * judges).sum(0) / judges.sum(0)


def _returns_to_go(steps: LoggedSteps, gamma: float) -> Array:
    to_go = steps.reward.copy()
    goes_on = ~steps.is_last
    for rows in reversed(np.split(np.argsort(steps.time, kind="stable"), np.bincount(steps.time).cumsum()[:-1])):
        to_go[rows[goes_on[rows]]] += gamma * to_go[rows[goes_on[rows]] + 1]
    return to_go


def value_bounds(steps: LoggedSteps, gamma: float) -> tuple[Array, Array]:
    """Returns the lowest and the highest value that the logged rewards allow within the longest logged episode."""
    left = np.cumsum(gamma ** np.arange(steps.time.max() + 1))[::-1][steps.time]
    least = steps.reward.min()
    most = steps.reward.max()
    return np.minimum(least * left, least), np.maximum(most * left, most)


def _standardised(values: Array) -> Array:
    result: Array = ((values - values.mean(0)) / (values.std(0) + 1e-6)).clip(-10, 10).astype(np.float32)
    return result


def fitted_q(steps: LoggedSteps, gamma: float, horizon: int, random: np.random.Generator) -> Fitted:
    """Fits the ensemble to the policy's values, and returns them for each logged step.

    The networks see the time too, since the steps that are left decide the value of an episode with a time limit.
    """
    to_go = _returns_to_go(steps, gamma)
    count = len(steps.time)
    episodes = steps.episode[-1] + 1
    # The networks learn only what the logged returns' mean at each time leaves over.
    base = (np.bincount(steps.time, to_go) / np.bincount(steps.time))[steps.time]
    scale = float((to_go - base).std()) or 1.0
    discount = gamma * ~steps.is_last
    following = (np.arange(count) + 1) % count
    state = _standardised(np.column_stack([steps.state, steps.time]))
    reward = ((steps.reward + discount * base[following] - base) / scale).astype(np.float32)
    low, high = value_bounds(steps, gamma)
    limits = ((np.stack([low, high], -1) - base[:, None]) / scale).astype(np.float32)
    counts = random.multinomial(episodes, np.full(episodes, 1 / episodes), MEMBERS)
    samples = [np.repeat(np.arange(count), copies[steps.episode]) for copies in counts]

    network = _Ensemble(state.shape[1] + steps.action.shape[1], random)
    target = copy.deepcopy(network).requires_grad_(False)
    optimizer = Adam(network.parameters(), max_grad_norm=None)

    def update(batch: Tensors) -> Tensors:
        future = torch.minimum(torch.maximum(target(batch["next"]), batch["low"]), batch["high"])
        loss = (network(batch["now"]) - batch["reward"] - batch["discount"] * future).square().mean()
        optimizer.backward(loss)
        optimizer.step(batch["rate"])
        return {"loss": loss.detach()}

    step = CapturedDictFunction(update, "fitted Q evaluation", "auto", torch.device("cpu"), lambda: ())
    updates = max(_FEWEST_UPDATES, _UPDATES_PER_STEP * horizon)
    # Each copy to the target network carries the rewards one step further back.
    between_copies = math.ceil(updates / (3 * horizon + 10))
    for number in range(updates):
        rows = np.stack([sample[random.integers(len(sample), size=_MINIBATCH)] for sample in samples])
        later = following[rows]
        drawn = number % steps.proposed.shape[1]
        batch = {
            "now": np.concatenate([state[rows], steps.action[rows]], -1),
            "next": np.concatenate([state[later], steps.proposed[later, drawn]], -1),
            "reward": reward[rows],
            "low": limits[later, 0],
            "high": limits[later, 1],
            "discount": discount[rows].astype(np.float32),
            "rate": np.array(_RATE * (1 - number / updates), np.float32),
        }
        with torch.enable_grad():
            step(batch)
        if (number + 1) % between_copies == 0:
            target.load_state_dict(network.state_dict())

    @torch.no_grad()
    def value_of(action: Array) -> Array:
        parts = torch.from_numpy(np.concatenate([state, action], -1)).split(_EVALUATED)  # type: ignore[no-untyped-call]
        outputs = [network(part.expand(MEMBERS, -1, -1)) for part in parts]
        values: Array = base + scale * torch.cat(outputs, 1).numpy()
        return values.clip(low, high)

    value = np.mean([value_of(action) for action in steps.proposed.swapaxes(0, 1)], 0)
    return Fitted(value_of(steps.action), value, counts > 0)
