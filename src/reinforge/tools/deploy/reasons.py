"""The further outputs that an exported file may have: the numbers behind its action."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from reinforge.capture.named import Tensors
from reinforge.core.errors import SettingsError
from reinforge.policy import NetworkPolicy
from reinforge.policy.decision import Decision, probabilities_of
from reinforge.policy.networks.distributions import Categorical
from reinforge.policy.networks.joint import JointDistribution
from reinforge.policy.values import ValueFunction, value_function
from reinforge.spaces.leaves import Arrays

PROBABILITIES = "probabilities"
VALUE = "value"


def _output_for(leaf: str) -> str:
    return PROBABILITIES + leaf.removeprefix("action")


def _critic_of(policy: NetworkPolicy) -> ValueFunction:
    critic = value_function(policy)
    if critic is None:
        raise SettingsError("outputs: this policy has no critic that tells a value from the actor's inputs")
    if critic.initial_state():
        raise SettingsError("outputs: this policy's critic has a memory of its own, which a file does not carry")
    return critic


def as_outputs(decision: Decision) -> Arrays:
    """Returns an actor's numbers under the names of the outputs."""
    probabilities = {_output_for(leaf): values for leaf, values in (decision.probabilities or {}).items()}
    return probabilities | {VALUE: decision.value}


class Reasons(nn.Module):
    """Computes the outputs that were asked for, as `Actor.decide` does."""

    def __init__(self, policy: NetworkPolicy, wanted: Sequence[str]) -> None:
        super().__init__()
        if wanted and (policy.team or any(target.is_ragged for target in policy.spec.pointers.values())):
            raise SettingsError("outputs: a team, or a pointer into any number of items, has no further outputs")
        self.names: list[str] = []
        self.critic = None
        self._reward_unit = policy.reward_unit
        if PROBABILITIES in wanted:
            leaves = [leaf for leaf, marginal in policy.head.by_leaf.items() if isinstance(marginal, Categorical)]
            if not leaves or policy.spec.network.head:
                raise SettingsError("outputs: this policy has no probabilities of discrete actions")
            self.names += map(_output_for, leaves)
        if VALUE in wanted:
            self.critic = _critic_of(policy)
            self.names.append(VALUE)

    def scale_of(self, name: str) -> float:
        """Returns the size against which an error in this output is measured, if the output is smaller."""
        return max(self._reward_unit, 1.0) if name == VALUE else 1.0

    @torch.no_grad()
    def forward(self, inputs: Tensors, acted: Tensors, features: Tensor, distribution: JointDistribution) -> Tensors:
        outputs: Tensors = {}
        if self.names and self.names != [VALUE]:
            probabilities = probabilities_of(distribution.given(acted))
            outputs |= {_output_for(leaf): values for leaf, values in probabilities.items()}
        if self.critic is not None:
            outputs[VALUE] = self.critic(inputs, acted, features, distribution)[0] * self._reward_unit
        return outputs
