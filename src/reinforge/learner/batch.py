"""A minibatch as a loss sees it. It is used the same way with and without memory."""

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from reinforge.capture.named import Tensors, masked_mean
from reinforge.core.errors import SettingsError
from reinforge.data.replay.sequences import BURN_IN
from reinforge.policy import NetworkPolicy
from reinforge.policy.networks.body import Body
from reinforge.policy.networks.joint import JointDistribution
from reinforge.policy.networks.team import PRESENT
from reinforge.policy.prepared import Prepared

NEXT = "next/"


class Batch:
    """The time steps of a minibatch, as [length, batch]. Without memory, the length is 1.

    A loss makes one as `Batch(minibatch, policy)` from what a replay buffer has sampled. `now` refers to a step's own
    row, and `bootstrap` to the later row whose value its n-step return adds.
    """

    # These are the columns, which `data/replay/sequences.py` gathers:
    # - The actions, `mask` and `valid` belong to each step, and `bootstrap_mask` to its bootstrap row.
    # - `reward` is the discounted sum of the up to n rewards that follow the action. In a table, it precedes the row.
    # - `discount` is gamma to the power of their number, or 0 after termination.
    # - `weight` has the importance weights of prioritised sampling.
    # - The inputs have more rows than there are steps, so read them through `now` and `bootstrap`. Without memory they
    #   are [2, batch]. With memory they run on for n rows, and `position` says which is each step's bootstrap row.
    # - `memory` is the stored state before the burn-in, whose inputs are `burn_in/...`. `burned` is false on padding.

    def __init__(self, columns: Tensors, policy: NetworkPolicy) -> None:
        self.columns = columns
        self._policy = policy
        self.valid = columns["valid"]
        """False for the steps that are padding."""
        self.mask = columns.get("mask")
        self.bootstrap_mask = columns.get("bootstrap_mask")
        self._length = len(self.valid)
        self._starts: dict[Body, Tensor] = {}

    @property
    def inputs(self) -> Tensors:
        """Each step's inputs by name, normalised as the policy's network gets them. The policy takes them as well."""
        stored = {name: column[: self._length] for name, column in self.columns.items()}
        return Prepared(self._policy.connectors.forward(stored), stored)

    @property
    def next_inputs(self) -> Tensors:
        """The same for the observation that followed, which with replay is `n_step` steps later."""
        inputs = {name: self.at_bootstrap(rows) for name, rows in self._policy.connectors(self.columns).items()}
        for_critic = self._policy.spec.critic_spaces.keys() & self.columns.keys()
        stored = {name: self.at_bootstrap(self.columns[name]) for name in sorted(for_critic)}
        if self.bootstrap_mask is not None:
            stored["mask"] = self.bootstrap_mask
        return Prepared(inputs, stored)

    @cached_property
    def _from_body(self) -> Tensor:
        return self._policy.with_team(self.now(self._policy.body), self.columns)

    @property
    def features(self) -> Tensor:
        """The features that the policy's output layer reads. A gradient through them trains the policy's network."""
        return self._policy.body.without_items(self._from_body)

    @property
    def distribution(self) -> JointDistribution:
        """The policy's present distribution, with `log_prob(batch.columns)` and `entropy(batch.columns)`."""
        return self._policy.distribution(self._from_body, self.columns)

    @property
    def next_distribution(self) -> JointDistribution:
        """The policy's present distribution at the observation that followed."""
        inputs = self.next_inputs
        return self._policy.distribution(self._policy.with_team(self.bootstrap(self._policy.body), inputs), inputs)

    @property
    def continues(self) -> Tensor:
        """False for the steps whose following observation does not count, as after a termination."""
        return self._discount > 0

    @property
    def action(self) -> Tensor:
        """The action as one vector: one-hot where it is discrete, and from -1 to 1 where it has bounds."""
        return self._policy.head.encode(self.columns)

    @property
    def reward(self) -> Tensor:
        """The reward that followed, after scaling. With `n_step`, it is the discounted sum of that many."""
        return self.columns["reward"]

    def target(self, bootstrap_value: Tensor) -> Tensor:
        """Returns the n-step return, given the values [length, batch, ...] of the bootstrap rows."""
        return _like(self.reward, bootstrap_value) + _like(self._discount, bootstrap_value) * bootstrap_value

    @property
    def _discount(self) -> Tensor:
        return self.columns["discount"]

    def mean(self, values: Tensor) -> Tensor:
        """Returns the mean over the steps that are not padding."""
        return masked_mean(values, self.valid)

    def weighted_mean(self, losses: Tensor) -> Tensor:
        """Returns the mean with the importance weights of prioritised sampling, if there are any."""
        if "weight" in self.columns:
            losses = losses * self.columns["weight"]
        return self.mean(losses)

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

    def both(self, body: Body, critic: bool = False) -> tuple[Tensor, Tensor]:
        """Returns the results of `now` and `bootstrap` from one pass, so that batch normalisation sees both."""
        features = self._run(body, critic, slice(None))
        return features[: self._length], self.at_bootstrap(features)

    def _preparer(self, critic: bool) -> Callable[[Tensors], Tensors]:
        """Returns the function that turns stored columns into the inputs of a critic's body, or else the actor's."""
        if critic:
            return self._policy.critic_inputs
        return self._policy.connectors

    def _run(self, body: Body, critic: bool, rows: slice) -> Tensor:
        prepare = self._preparer(critic)
        if body.memory is not None and body not in self._starts:
            self._starts[body] = self._start(body, prepare, None if critic else self.columns.get("memory"))
        inputs = prepare({name: column[rows] for name, column in self.columns.items()})
        features: Tensor = body(inputs, self._starts.get(body))[0]
        return features

    @torch.no_grad()
    def _start(self, body: Body, prepare: Callable[[Tensors], Tensors], stored: Tensor | None) -> Tensor:
        if stored is None:
            state = body.initial_state_for(self.valid)
        else:
            state = stored[0]
        if "burned" not in self.columns:
            return state
        lead = {name.removeprefix(BURN_IN): column for name, column in self.columns.items() if name.startswith(BURN_IN)}
        lead["valid"] = self.columns["burned"]
        assert body.memory is not None
        for features, real in zip(body.before_memory(prepare(lead)), self.columns["burned"], strict=True):
            state = torch.where(_like(real, state), body.memory(features, state)[1], state)
        return state


class RolloutBatch(Batch):
    """A minibatch from `Learner.epochs`. It holds what followed each step in the columns `next/...`."""

    @property
    def next_inputs(self) -> Tensors:
        present = {}
        if PRESENT in self.columns:
            present[PRESENT] = self.columns[PRESENT]
        return Prepared(self._policy.connectors.forward(self._following), present | self._following)

    @property
    def _following(self) -> Tensors:
        return {name.removeprefix(NEXT): column for name, column in self.columns.items() if name.startswith(NEXT)}

    @property
    def reward(self) -> Tensor:
        return self._following["reward"]

    @property
    def _discount(self) -> Tensor:
        return self._following["discount"]

    def now(self, body: Body, critic: bool = False) -> Tensor:
        prepare = self._preparer(critic)
        memory = None if critic else self.columns.get("memory")
        features: Tensor = body(prepare(self.columns), memory)[0]
        return features

    def bootstrap(self, body: Body, critic: bool = False) -> Tensor:
        if body.memory is not None:
            raise SettingsError("algorithm.losses: batch.bootstrap needs replay for a network with memory")
        prepare = self._preparer(critic)
        features: Tensor = body(prepare(self._following | {"valid": self.valid}))[0]
        return features

    def both(self, body: Body, critic: bool = False) -> tuple[Tensor, Tensor]:
        return self.now(body, critic), self.bootstrap(body, critic)


def _like(leading: Tensor, other: Tensor) -> Tensor:
    """Adds axes of size 1 at the end of `leading`, so that it broadcasts against `other`."""
    return leading.reshape(*leading.shape, *[1] * (other.ndim - leading.ndim))
