"""The layers of the multi-agent transformer (Wen et al. 2022), through which the agents of a team act together.

A batch holds whole teams: each has one row for each member, in order. `present` marks the members that act.
"""

import torch
from torch import Tensor, nn

from reinforge.capture.named import Tensors
from reinforge.policy.networks.head import Head
from reinforge.policy.networks.item_layers import Attention
from reinforge.policy.networks.joint import Choose, InTurn, JointDistribution

PRESENT = "present"


class TeamLayers(nn.Module):
    """The encoder lets each member see all observations. The decoder lets it see the earlier members' actions too."""

    earlier: Tensor

    def __init__(self, members: int, width: int, action_size: int, layers: int) -> None:
        super().__init__()
        self.members = members
        self.width = width
        self.identity = nn.Parameter(0.1 * torch.randn(members, width))
        self.encoder = nn.ModuleList(Attention(width) for _ in range(layers))
        self.decoder = nn.ModuleList(Attention(width) for _ in range(layers))
        self.encoded = nn.LayerNorm(width)
        self.decoded = nn.LayerNorm(width)
        self.embed = nn.Linear(action_size, width)
        self.register_buffer("earlier", torch.ones(members, members, dtype=torch.bool).tril(-1), persistent=False)

    def _by_team(self, rows: Tensor) -> Tensor:
        return rows.reshape(-1, self.members, rows.shape[-1])

    def _in_place_of(self, features: Tensor, own: Tensor) -> Tensor:
        """Returns the features with `own` in their place. The items that pointers pick from stay behind them."""
        own = own.reshape(*features.shape[:-1], self.width)
        if features.shape[-1] == self.width:
            return own
        return torch.cat([own, features[..., self.width :]], -1)

    def encode(self, features: Tensor, present: Tensor) -> Tensor:
        """Returns features [..., rows, width] after each member has attended to the members that are present."""
        own = self._by_team(features[..., : self.width]) + self.identity
        for layer in self.encoder:
            own = layer(own, present.reshape(-1, 1, self.members))
        return self._in_place_of(features, self.encoded(own))

    def decode(self, features: Tensor, present: Tensor, actions: Tensor) -> Tensor:
        """Returns the features [..., rows, width] from which each member chooses, given the earlier members' actions.

        Each member has two tokens: one before it acts, which gives its distribution, and one with its action.
        """
        own = self._by_team(features[..., : self.width])
        tokens = torch.cat([own, own + self.embed(self._by_team(actions))], 1)
        acted = (self.earlier & present.reshape(-1, 1, self.members)).repeat(1, 2, 1)
        itself = torch.eye(2 * self.members, device=own.device) > 0
        visible = torch.cat([torch.zeros_like(acted), acted], -1) | itself
        for layer in self.decoder:
            tokens = layer(tokens, visible)
        return self._in_place_of(features, self.decoded(tokens[:, : self.members]))


class TeamDistribution(InTurn):
    """The members choose in turn. `log_prob` and `entropy` are each member's, given the earlier members' actions."""

    def __init__(self, layers: TeamLayers, head: Head, features: Tensor, inputs: Tensors) -> None:
        super().__init__(head.by_leaf)
        self._layers = layers
        self._head = head
        self._features = features
        self._present = inputs[PRESENT]
        self._mask = inputs.get("mask")

    def _described(self, action: Tensors) -> Tensor:
        return self._head.describe(action, self._features, self._layers.width)

    def _after(self, encoded_actions: Tensor) -> JointDistribution:
        decoded = self._layers.decode(self._features, self._present, encoded_actions)
        distribution: JointDistribution = self._head(decoded, self._mask)
        return distribution

    def _in_turn(self, choose: Choose) -> Tensors:
        leading = self._features.shape[:-1]
        members = self._layers.members
        member = (torch.arange(leading[-1], device=self._features.device) % members)[:, None]
        action = choose(self._after(self._features.new_zeros(*leading, self._head.described_size)))
        for turn in range(1, members):
            chosen = choose(self._after(self._described(action)))
            action = {name: torch.where(member == turn, chosen[name], earlier) for name, earlier in action.items()}
        return action

    def _given(self, action: Tensors) -> JointDistribution:
        return self._after(self._described(action)).given(action)
