"""The output layer with which a policy values a position for every player of a game."""

from torch import Tensor, nn

from reinforge.policy.networks.layers import linear
from reinforge.policy.networks.spec import PolicySpec
from reinforge.policy.statistics import RunningMeanStd


class SeatValues(nn.Module):
    """Maps features to values [..., seats]. The first is the mover's, and the others follow in the env's order."""

    def __init__(self, spec: PolicySpec, features: int) -> None:
        super().__init__()
        self.standardized = linear(features, spec.seats, spec.network, gain=0.01)
        self.targets = RunningMeanStd()

    def forward(self, features: Tensor) -> Tensor:
        return self.targets.restore(self.standardized(features))
