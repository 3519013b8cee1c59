"""Gives a Dict observation to a network that learned from a table's columns as one vector."""

import numpy as np
import torch
from gymnasium.spaces import Box

from reinforge.capture.named import Tensors
from reinforge.policy.connectors import Connector, Spaces


class AsVector(Connector):
    def __init__(self, spaces: Spaces, places: tuple[int, ...]) -> None:
        super().__init__({"observation": Box(-np.inf, np.inf, (len(places),))})
        self._names = list(spaces)
        runs = np.split(np.array(places), np.flatnonzero(np.diff(places) != 1) + 1)
        self._slices = [slice(int(run[0]), int(run[-1]) + 1) for run in runs]

    def forward(self, inputs: Tensors, state: Tensors) -> tuple[Tensors, Tensors]:
        flat = torch.cat([inputs[name].reshape(inputs[name].shape[0], -1).float() for name in self._names], 1)
        return {"observation": torch.cat([flat[:, it] for it in self._slices], 1)}, state
