"""Encoders and a callback as a user would write them. Ray's actors import them too."""

import copy

import torch
from gymnasium.spaces import flatdim
from torch import nn

import reinforge as rf


class Scaled(nn.Module):
    scale = 1.0

    def forward(self, observation):
        return observation * self.scale


class TwoLayers(Scaled):
    """Its first layer starts frozen."""

    def __init__(self, space):
        super().__init__()
        self.first, self.second = nn.Linear(flatdim(space), 8).requires_grad_(False), nn.Linear(8, 8)

    def forward(self, observation):
        return self.second(self.first(super().forward(observation)).tanh())


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, observation):
        self.calls += 1
        return observation * (self.calls > 50)


class OwnLSTM(nn.Module):
    """It flattens its weights on every call, and makes a tensor without naming a device."""

    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(1, 4)

    def forward(self, observation):
        self.lstm.flatten_parameters()
        return self.lstm((observation + torch.arange(4)).T[..., None])[0][-1]


class Thaw(rf.Callback):
    """After `at` steps, it unfreezes and rescales each policy's `TwoLayers`."""

    def __init__(self, at: int):
        self.at = at

    def on_iteration(self, trainer, metrics):
        if metrics["steps"] == self.at:
            for policy in trainer.policies.values():
                policy.body.encoder.custom.requires_grad_(True).scale = 0.5


class WithCopies(rf.Loss):
    """Holds copies of the policy as a submodule and in a list, as target networks are held."""

    def __init__(self, policy):
        super().__init__()
        self.target = copy.deepcopy(policy).requires_grad_(False)
        self.others = [copy.deepcopy(policy).requires_grad_(False)]

    def forward(self, batch):
        return batch.mean(batch.features.square().mean(-1))
