"""A minibatch from replay or a dataset as a loss sees it. It is used the same way with and without memory."""

from collections.abc import Callable

import torch
from torch import Tensor

from reinforge.capture.named import Tensors, masked_mean
from reinforge.data.replay.sequences import BURN_IN
from reinforge.policy import Policy
from reinforge.policy.networks.body import Body


class Batch:
    """Sampled time steps, as [length, batch].

    `now` refers to a step's own row. `bootstrap` refers to the later row whose value its n-step return adds.
    These are the columns, which `data/replay/sequences.py` gathers:

    - The actions, `mask` and `valid` belong to each step, and `bootstrap_mask` to its bootstrap row.
    - `reward` is the discounted sum of the up to n rewards that follow the action. In a table, it precedes the row.
    - `discount` is gamma to the power of their number, or 0 after termination.
    - `weight` has the importance weights of prioritised sampling.
    - The inputs have more rows than there are steps, so read them through `now` and `bootstrap`. Without memory they
      are [2, batch]. With memory they run on for n rows, and `position` says which is each step's bootstrap row.
    - `memory` is the stored state before the burn-in, whose inputs are `burn_in/...`. `burned` is false on its padding.
    """

    def __init__(self, columns: Tensors, policy: Policy) -> None:
        self.columns, self._policy = columns, policy
        self.valid = columns["valid"]
        self.mask, self.bootstrap_mask = columns.get("mask"), columns.get("bootstrap_mask")
        self._length = len(self.valid)
        self._starts: dict[Body, Tensor] = {}

    def target(self, bootstrap_value: Tensor) -> Tensor:
        """Returns the n-step return, given the values [length, batch, ...] of the bootstrap rows."""
        reward, discount = (_like(self.columns[name], bootstrap_value) for name in ("reward", "discount"))
        return reward + discount * bootstrap_value

    def mean(self, values: Tensor) -> Tensor:
        """Returns the mean over the steps that are not padding."""
        return masked_mean(values, self.valid)

    def weighted_mean(self, losses: Tensor) -> Tensor:
        """Returns the mean with the importance weights of prioritised sampling, if there are any."""
        return self.mean(losses * self.columns["weight"] if "weight" in self.columns else losses)

    def at_bootstrap(self, values: Tensor) -> Tensor:
        """Takes values for all rows of the sequences, and returns the value at each step's bootstrap row."""
        if "position" not in self.columns:
            return values[1:]
        return values.gather(0, _like(self.columns["position"], values).expand(self._length, *values.shape[1:]))

    def now(self, body: Body, critic: bool = False) -> Tensor:
        """Returns a body's features at each step's own row.

        A critic's body also gets the critic-only inputs, and burns in from its initial state.
        """
        return self._run(body, critic, slice(self._length))

    def bootstrap(self, body: Body, critic: bool = False) -> Tensor:
        """Returns a body's features at each step's bootstrap row."""
        if "position" not in self.columns:
            return self._run(body, critic, slice(1, None))
        return self.at_bootstrap(self._run(body, critic, slice(None)))

    def _run(self, body: Body, critic: bool, rows: slice) -> Tensor:
        prepare = self._policy.critic_inputs if critic else self._policy.connectors
        if body.memory is not None and body not in self._starts:
            self._starts[body] = self._start(body, prepare, None if critic else self.columns.get("memory"))
        inputs = prepare({name: column[rows] for name, column in self.columns.items()})
        features: Tensor = body(inputs, self._starts.get(body))[0]
        return features

    @torch.no_grad()
    def _start(self, body: Body, prepare: Callable[[Tensors], Tensors], stored: Tensor | None) -> Tensor:
        state = body.initial_state(self.valid.shape[1]).to(self.valid.device) if stored is None else stored[0]
        if "burned" not in self.columns:
            return state
        lead = {name.removeprefix(BURN_IN): it for name, it in self.columns.items() if name.startswith(BURN_IN)}
        assert body.memory is not None
        for features, real in zip(body.before_memory(prepare(lead)), self.columns["burned"], strict=True):
            state = torch.where(_like(real, state), body.memory(features, state)[1], state)
        return state


def _like(leading: Tensor, other: Tensor) -> Tensor:
    """Adds axes of size 1 at the end of `leading`, so that it broadcasts against `other`."""
    return leading.reshape(*leading.shape, *[1] * (other.ndim - leading.ndim))
