"""Keeps what the model has lately imagined beside what then happened, for the report."""

from typing import Any

import numpy as np
import torch
from torch import nn

from reinforge.algorithms.world_model.decoder import Decoder
from reinforge.algorithms.world_model.streams import Streams
from reinforge.capture.named import Tensors
from reinforge.data.replay.sequences import follow
from reinforge.data.table import Table
from reinforge.learner import Learner
from reinforge.policy.networks.world_dynamics import RecurrentModel
from reinforge.policy.networks.world_encoder import PREVIOUS_ACTION, WorldEncoder
from reinforge.spaces.leaves import Array

_STEPS = 20
_SEEN = 3


class Preview(nn.Module):
    """The model sees a few of the latest real steps, and imagines the others from their actions alone."""

    def __init__(self, learner: Learner, encoder: WorldEncoder, model: RecurrentModel, decoder: Decoder) -> None:
        super().__init__()
        # The tuple keeps them from being registered as submodules.
        self._parts = learner.policy, encoder, model, decoder
        self._captured = learner.capture(self._imagine, "preview")
        self._latest: dict[str, Any] = {}

    def _imagine(self, columns: Tensors) -> Tensors:
        policy, encoder, model, decoder = self._parts
        inputs = {name: column[:, 0] for name, column in policy.body_inputs(columns).items()}
        features = encoder(inputs)
        state = columns["memory"][0]
        states = []
        for step in range(_STEPS):
            if step < _SEEN:
                state = model(features[step, None], state)[0]
            else:
                state = model.imagine(state, inputs[PREVIOUS_ACTION][step, None, :-1])
            states.append(state)
        return decoder.beside(torch.cat(states), inputs)

    def update(self, streams: Streams, buffer: Table, newest: Array) -> None:
        """Takes the longest stretch that ends with one of the `newest` rows."""
        earlier = follow(buffer["previous"], newest, _STEPS - 1)
        lengths = 1 + (earlier[1:] != earlier[:-1]).sum(0)
        longest = lengths.argmax()
        rows = follow(buffer["next"], earlier[-1, longest, None], _STEPS - 1)
        pairs = self._captured(streams.columns_at(buffer, rows))
        self._latest = {
            "seen": _SEEN,
            "images": list(self._parts[1].pictures),
            "leaves": {name: np.array(pair[:, : lengths[longest]]) for name, pair in pairs.items()},
        }

    def get_extra_state(self) -> dict[str, Any]:
        return self._latest

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self._latest = state
