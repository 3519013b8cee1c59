"""Losses that a user adds to an algorithm's own."""

import re
from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor, nn

from reinforge.capture.named import Tensors
from reinforge.core.errors import SettingsError
from reinforge.core.parts import Part
from reinforge.core.settings import under
from reinforge.data.table import Table
from reinforge.learner.batch import NEXT, Batch
from reinforge.learner.minimizer import LossFunction
from reinforge.policy import NetworkPolicy, Policy
from reinforge.policy.prepared import added_loss
from reinforge.spaces.leaves import Array, Arrays


class Loss(nn.Module):
    """The base class of a loss that `algorithm.losses` adds to the one that trains the policy.

    If its constructor has a required first argument, that gets the policy. Its own modules are trained and saved too.
    """

    def forward(self, batch: Batch) -> Tensor | tuple[Tensor, Tensors]:
        """Returns the loss as a single number, alone or with a dict of further numbers to log."""
        raise NotImplementedError


def build_loss(part: Part, policy: Policy, learner: object) -> Loss:
    """Builds one entry of `algorithm.losses`, and raises unless it is a `Loss`."""
    with under("algorithm"):
        loss = part.build(policy, learner=learner)
    if not isinstance(loss, Loss):
        raise SettingsError(f"algorithm.losses: {part.name} should be a subclass of reinforge.Loss")
    return loss


def what_followed(
    table: Table, policy: NetworkPolicy, rewards: Callable[[Table, Array], Array], gamma: float
) -> Arrays:
    """Returns the columns from which a `RolloutBatch` reads each step's next inputs, reward and discount."""
    following = table.gather([*policy.input_names, *policy.spec.critic_spaces], table["next"])
    following["reward"] = np.zeros(len(table), np.float32)
    following["reward"][table.trainable] = rewards(table, np.flatnonzero(table.trainable))
    following["discount"] = np.where(table["terminated"][table["next"]], 0, gamma).astype(np.float32)
    return {NEXT + name: column for name, column in following.items()}


def _metric_name(loss: nn.Module) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", type(loss).__name__).lower().removesuffix("_loss") + "_loss"


def with_added(loss: LossFunction, added: Sequence[nn.Module], batch_of: Callable[[Tensors], Batch]) -> LossFunction:
    """Returns the sum of the losses. Each added one is logged under the name of its class."""

    def total(minibatch: Tensors) -> tuple[Tensor, Tensors]:
        value, results = loss(minibatch)
        batch = batch_of(minibatch)
        for number, module in enumerate(added, 1):
            with added_loss():
                returned = module(batch)
            if not isinstance(returned, tuple):
                returned = (returned, {})
            own, more = returned
            if not isinstance(own, Tensor) or own.ndim:
                if isinstance(own, Tensor):
                    found = f"the shape {tuple(own.shape)}"
                else:
                    found = f"a {type(own).__name__}"
                raise SettingsError(
                    f"algorithm.losses: {type(module).__name__} should return one number as a tensor, but gave "
                    f"{found}. Average over the steps with batch.mean."
                )
            logged = {_metric_name(module): own, **more}
            renamed = {f"{name}_{number}" if name in results else name: metric for name, metric in logged.items()}
            results = results | renamed
            value = value + own
        return value, results

    return total
