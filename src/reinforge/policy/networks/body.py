"""The body of an actor or a critic, which turns inputs into features."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from reinforge.capture import default_device
from reinforge.capture.named import Tensors
from reinforge.core.errors import SettingsError
from reinforge.policy.networks.cnn import CNN, Dense
from reinforge.policy.networks.encoders import Encoder
from reinforge.policy.networks.hidden import hidden_layers
from reinforge.policy.networks.memory import Memory
from reinforge.policy.networks.modes import evaluating, in_precision
from reinforge.policy.networks.pointers import packed
from reinforge.policy.networks.spec import Network, PolicySpec
from reinforge.policy.networks.world_dynamics import RecurrentModel
from reinforge.policy.networks.world_encoder import WorldEncoder
from reinforge.spaces.leaves import Space

_DEFAULT_WIDTH = 256


def _build_memory(network: Network, inputs: int, trust_code: bool) -> Memory | None:
    part = network.memory
    if part is None:
        return None
    memory = part.build(inputs, trust_code=trust_code, size=network.memory_size, layers=network.memory_layers)
    if not isinstance(memory, Memory):
        raise SettingsError(f"network.memory: {part.name} should be a subclass of reinforge.Memory")
    for argument in ("size", "layers"):
        if not part.takes(argument) or argument in part.settings:
            network.refuse_changed([f"memory_{argument}"], f"is not passed on to {part.name} as `{argument}`")
    return memory


class Body(nn.Module):
    """An encoder, hidden layers and a memory. Inputs [length, batch, ...] give features [length, batch, size].

    With pointers, the features of the items to pick from follow those `size`.
    """

    def __init__(self, spec: PolicySpec, inputs: Mapping[str, Space], trust_code: bool = True) -> None:
        super().__init__()
        network = spec.network
        widths = spec.network.hidden or ()
        # Dueling streams take the place of the last dense layer, unless something else follows it.
        lends_last = spec.streams and network.memory is None and network.body.name == "mlp"
        dense: Dense
        if lends_last and not widths:
            dense = "none"
        elif spec.noisy_cnn:
            dense = "noisy"
        else:
            dense = "plain"
        self.encoder: Encoder | WorldEncoder
        if spec.world_model:
            self.encoder = WorldEncoder(spec, inputs)
        else:
            self.encoder = Encoder(spec, inputs, trust_code, dense)
        self._pointed_at = spec.pointed_at
        cnn_widths = [encoder.width for encoder in self.encoder.modules() if isinstance(encoder, CNN)]
        self.last_width = [_DEFAULT_WIDTH, *cnn_widths, *widths][-1]
        """The width of the last dense layer, which dueling streams have too."""
        if lends_last:
            kept = network.model_copy(update={"hidden": widths[:-1]})
        else:
            kept = network
        self.hidden, self.size = hidden_layers(kept, self.encoder.size, trust_code, spec.noisy)
        if isinstance(self.encoder, WorldEncoder):
            self.memory: Memory | None = RecurrentModel(self.encoder.widths, *self.encoder.output_sizes)
        else:
            self.memory = _build_memory(network, self.size, trust_code)
        if self.memory is not None:
            with torch.no_grad(), evaluating(self.memory):
                self.size = self.memory(torch.zeros(2, self.size), self.initial_state(2))[0].shape[1]

    def initial_state(self, rows: int) -> Tensor:
        """Returns the memory's state at the start of an episode, as [rows, ...]."""
        assert self.memory is not None
        state = self.memory.initial_state().detach()
        return state.expand(rows, *state.shape)

    def initial_state_for(self, sequences: Tensor) -> Tensor:
        """Returns it for sequences [length, batch, ...]. It is made on their device, as a CUDA graph cannot copy it."""
        with default_device(sequences.device):
            return self.initial_state(sequences.shape[1]).to(sequences.device)

    def _encode(self, inputs: Tensors) -> tuple[Tensor, list[Tensor]]:
        first = inputs[self.encoder.names[0]]
        rows = {name: inputs[name].flatten(0, 1) for name in self.encoder.names}
        candidates: list[Tensor] = []

        def layers() -> Tensor:
            if self._pointed_at:
                assert isinstance(self.encoder, Encoder)
                features, items = self.encoder.with_items(rows)
                items_in_order = [items[name] for name in self._pointed_at]
                candidates.append(torch.unflatten(packed(items_in_order), 0, first.shape[:2]))
            else:
                features = self.encoder(rows)
            hidden: Tensor = self.hidden(features)
            return hidden

        return torch.unflatten(in_precision(layers, first.device), 0, first.shape[:2]), candidates

    def before_memory(self, inputs: Tensors) -> Tensor:
        """Returns the features [length, batch, width] that go into the memory."""
        return self._encode(inputs)[0]

    def forward(self, inputs: Tensors, state: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        """Returns the features and the next memory state. Without a state, the memory starts from its initial one."""
        features, candidates = self._encode(inputs)
        following = None
        if self.memory is not None:
            if state is None:
                state = self.initial_state_for(features)
            features, following = self.memory.unroll(features, state)
        if candidates:
            features = torch.cat([features, *candidates], -1)
        return features, following

    def without_items(self, features: Tensor) -> Tensor:
        """Returns the body's own features [..., size], without those of the items that pointers pick from."""
        if self._pointed_at:
            return features[..., : self.size]
        return features
