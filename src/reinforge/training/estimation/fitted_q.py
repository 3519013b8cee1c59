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
_WEIGHT_OF_OTHER_CHOICES = 0.02
_SLACK = 0.25
"""How far a target may pass its bounds, in deviations of the return. Cutting noise on one side only adds a bias."""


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
    to_go = steps.reward.astype(np.float64)
    goes_on = ~steps.is_last
    for rows in reversed(np.split(np.argsort(steps.time, kind="stable"), np.bincount(steps.time).cumsum()[:-1])):
        to_go[rows[goes_on[rows]]] += gamma * to_go[rows[goes_on[rows]] + 1]
    return to_go


def value_bounds(steps: LoggedSteps, gamma: float) -> tuple[Array, Array]:
    """Returns the lowest and the highest value that the logged rewards allow within the longest logged episode.

    A reward that only ever ends an episode, such as a goal's, can be earned once.
    """
    discounts = gamma ** np.arange(steps.time.max() + 1)
    last = discounts[::-1][steps.time]
    before_last = discounts.cumsum()[::-1][steps.time] - last
    least = steps.reward.min()
    most = steps.reward.max()
    on_the_way = steps.reward[~steps.is_last]
    lowest = on_the_way.min(initial=most) * before_last + least * last
    highest = on_the_way.max(initial=least) * before_last + most * last
    return np.minimum(lowest, least), np.maximum(highest, most)


def _standardised(values: Array) -> Array:
    result: Array = ((values - values.mean(0)) / (values.std(0) + 1e-6)).clip(-10, 10).astype(np.float32)
    return result


def _ends_of_agreement(agrees: Array, is_last: Array) -> Array:
    """Returns for each step the last one, from it on, before the episode ends or the log departs from the policy.

    Up to there, the logged rewards are the policy's own (tree backup, Precup et al. 2000). Summing them keeps the
    network's error from adding up at every step.
    """
    ends = np.flatnonzero(is_last | ~np.roll(agrees, -1))
    return np.repeat(ends, np.diff(ends, prepend=-1))


def _relevance(steps: LoggedSteps, agrees: Array) -> Array:
    """Returns how much each step should count in the fit. A weight that ignores what followed adds no bias.

    Only the values of the policy's own choices reach the estimate. Fitting the others as well would pull those toward
    the logged return. A continuous action, though, is known only from its neighbours.
    """
    if np.isin(steps.action, (0, 1)).all() and np.isin(steps.proposed, (0, 1)).all():
        return np.asarray(agrees.mean(0) + _WEIGHT_OF_OTHER_CHOICES)
    return np.ones(len(steps.time))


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
    surplus = (to_go - base) / scale
    goes_on = ~steps.is_last
    agrees = (steps.proposed == steps.action[:, None]).all(-1).T
    ends = [_ends_of_agreement(of_draw, ~goes_on) for of_draw in agrees]
    state = _standardised(np.column_stack([steps.state, steps.time]))
    low, high = value_bounds(steps, gamma)
    limits = ((np.stack([low, high], -1) - base[:, None]) / scale + [-_SLACK, _SLACK]).astype(np.float32)
    counts = random.multinomial(episodes, np.full(episodes, 1 / episodes), MEMBERS)
    cumulative = (counts[:, steps.episode] * _relevance(steps, agrees)).cumsum(1)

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
    # Each copy to the target network carries the rewards at least one step further back.
    between_copies = math.ceil(updates / (3 * horizon + 10))
    for number in range(updates):
        rows = np.stack([sums.searchsorted(sums[-1] * random.random(_MINIBATCH), "right") for sums in cumulative])
        drawn = number % steps.proposed.shape[1]
        end = ends[drawn][rows]
        later = (end + 1) % count
        discount = gamma ** (end + 1 - rows) * goes_on[end]
        batch = {
            "now": np.concatenate([state[rows], steps.action[rows]], -1),
            "next": np.concatenate([state[later], steps.proposed[later, drawn]], -1),
            "reward": (surplus[rows] - discount * surplus[later]).astype(np.float32),
            "low": limits[later, 0],
            "high": limits[later, 1],
            "discount": discount.astype(np.float32),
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
