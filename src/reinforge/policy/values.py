"""Computes a trained policy's state values, from its Q-values or from the critic that its algorithm trained."""

import torch
from torch import Tensor, nn

from reinforge.capture.named import Tensors
from reinforge.policy.critics import Critics
from reinforge.policy.decision import q_values_of
from reinforge.policy.network import PolicyNetwork
from reinforge.policy.networks.joint import JointDistribution, total
from reinforge.policy.networks.modes import evaluating
from reinforge.policy.networks.q_values import QValues
from reinforge.policy.networks.seat_values import SeatValues
from reinforge.policy.policy import DeployedCritic
from reinforge.policy.statistics import RunningMeanStd

CRITIC_MEMORY = "critic_memory"


def state_critic(value: nn.Linear, targets: RunningMeanStd) -> DeployedCritic:
    """Declares a layer on the policy's critic body, or else on its own body, whose outputs `targets` has scaled."""
    return DeployedCritic("state", dict(value.state_dict(prefix="value.") | targets.state_dict(prefix="targets.")))


def seat_critic(values: SeatValues) -> DeployedCritic:
    """Declares the mover's own among a policy's values for all players."""
    own = {name: weights[:1] for name, weights in values.standardized.state_dict(prefix="value.").items()}
    return DeployedCritic("state", own | values.targets.state_dict(prefix="targets."))


def action_critic(critics: Critics) -> DeployedCritic:
    """Declares an ensemble, whose lowest value of the chosen action counts."""
    return DeployedCritic("action", dict(critics.state_dict(prefix="critics.")))


class ValueFunction(nn.Module):
    """Tells values beside an actor, in the units of the rewards that were learned from. This one reads Q-values."""

    def initial_state(self) -> Tensors:
        """Returns one agent's critic memory at the start of its episode, if there is one."""
        return {}

    def forward(
        self, inputs: Tensors, acted: Tensors, features: Tensor, distribution: JointDistribution
    ) -> tuple[Tensor, Tensors]:
        """Takes the inputs and the results of `Acting.step`. Returns the values [batch] and the next state."""
        best = [values.amax(-1)[..., None].flatten(1).sum(1) for values in q_values_of(distribution).values()]
        return total(best), {}


class _Critic(ValueFunction):
    def __init__(self, policy: PolicyNetwork) -> None:
        super().__init__()
        # The tuple keeps the policy from being registered as a submodule.
        self._policy = (policy,)
        assert policy.deployed_critic is not None
        kind, weights = policy.deployed_critic
        self._of_action = kind == "action"
        with torch.random.fork_rng(devices=[]):
            if self._of_action:
                of_networks = [name for name in weights if name.startswith("critics.networks.")]
                count = len({name.split(".")[2] for name in of_networks})
                # The last of these is the bias of an output layer.
                outputs = len(weights[of_networks[-1]])
                self.critics = Critics(policy, count, outputs, trust_code=policy.trusts_code)
                self.critics.support = weights.get("critics.support")
            else:
                self.value = nn.Linear(weights["value.weight"].shape[1], 1)
                self.targets = RunningMeanStd()
        # The tensors are shared and not copied, so that the values of a policy in training stay up to date.
        self.load_state_dict({name: tensor.to(policy.device) for name, tensor in weights.items()}, assign=True)
        self.to(policy.device).requires_grad_(False).eval()

    def initial_state(self) -> Tensors:
        body = self.critics.body if self._of_action else self._policy[0].critic
        if body is None or body.memory is None:
            return {}
        return {CRITIC_MEMORY: body.initial_state(1)[0]}

    @torch.no_grad()
    def forward(
        self, inputs: Tensors, acted: Tensors, features: Tensor, distribution: JointDistribution
    ) -> tuple[Tensor, Tensors]:
        policy = self._policy[0]
        memory = None
        features = policy.body.without_items(features)
        body = self.critics.body if self._of_action else policy.critic
        if body is not None:
            sequence = {name: tensor[None] for name, tensor in (inputs | acted).items()}
            with evaluating(policy):
                features, memory = body(policy.critic_inputs(sequence), inputs.get(CRITIC_MEMORY))
            features = features[0]
        following = {} if memory is None else {CRITIC_MEMORY: memory}
        if self._of_action:
            return self.critics.mean_of(self.critics(features, acted)).amin(0), following
        return self.targets.restore(self.value(features)[:, 0]), following


def value_function(policy: PolicyNetwork, with_critic: bool = True) -> ValueFunction | None:
    """Returns what tells a value from the actor's inputs, if the policy has Q-values or a critic that can."""
    has_q_values = any(isinstance(marginal, QValues) for marginal in policy.head.by_leaf.values())
    if has_q_values and not policy.spec.network.head:
        return ValueFunction()
    if with_critic and policy.deployed_critic is not None and not policy.spec.critic_spaces:
        return _Critic(policy)
    return None
