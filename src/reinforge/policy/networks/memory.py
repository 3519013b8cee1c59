"""Recurrent and attention layers, whose whole state is one vector for each agent."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from reinforge.core.errors import SettingsError
from reinforge.core.registry import register
from reinforge.core.settings import Count


class Memory(nn.Module):
    """The base class of memories. A subclass defines `initial_state` and `forward`, and gets its input size."""

    _captured_methods = ("initial_state", "unroll")

    def initial_state(self) -> Tensor:
        """Returns one agent's state at the start of its episode, as a float32 tensor of any shape."""
        raise NotImplementedError

    def forward(self, features: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """Takes one step from features [batch, size] and a state. Returns the output and the next state."""
        raise NotImplementedError

    def unroll(self, features: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """Runs over features [length, batch, size]. Override it if whole sequences can be done faster than step by
        step.
        """
        outputs = []
        for step in features.unbind():
            output, state = self(step, state)
            outputs.append(output)
        return torch.stack(outputs), state


class _Stack(Memory):
    """Stacked layers. Each runs over the whole sequence before the next does, and owns one slice of the state."""

    def __init__(self, layers: list[nn.Module], state_shape: tuple[int, ...]) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)
        self._state_shape = (len(layers), *state_shape)

    def initial_state(self) -> Tensor:
        return torch.zeros(self._state_shape)

    def forward(self, features: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        output, state = self.unroll(features[None], state)
        return output[0], state

    def unroll(self, features: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        states = []
        for layer, own in zip(self.layers, state.unbind(1), strict=True):
            features, own = layer(features, own)
            states.append(own)
        return features, torch.stack(states, 1)


def _gates(inputs: int, size: int, count: int, bias: bool) -> nn.Linear:
    layer = nn.Linear(inputs, count * size, bias)
    for gate in layer.weight.data.chunk(count):
        nn.init.orthogonal_(gate)
    if bias:
        nn.init.zeros_(layer.bias)
    return layer


class _LSTMLayer(nn.Module):
    def __init__(self, inputs: int, size: int) -> None:
        super().__init__()
        self.input = _gates(inputs, size, 4, bias=True)
        self.recurrent = _gates(size, size, 4, bias=False)
        # An open forget gate lets gradients reach far back from the start (Jozefowicz et al. 2015).
        self.input.bias.data[size : 2 * size] = 1

    def forward(self, features: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        hidden, cell = state.unbind(1)
        outputs = []
        for projected in self.input(features).unbind():
            admit, forget, candidate, emit = (projected + self.recurrent(hidden)).chunk(4, -1)
            cell = forget.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
            hidden = emit.sigmoid() * cell.tanh()
            outputs.append(hidden)
        return torch.stack(outputs), torch.stack([hidden, cell], 1)


class _GRULayer(nn.Module):
    def __init__(self, inputs: int, size: int) -> None:
        super().__init__()
        self.input = _gates(inputs, size, 3, bias=True)
        self.recurrent = _gates(size, size, 3, bias=True)
        self.input.bias.data[size : 2 * size] = 1

    def forward(self, features: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        outputs = []
        for projected in self.input(features).unbind():
            reset, keep, candidate = projected.chunk(3, -1)
            own_reset, own_keep, own_candidate = self.recurrent(hidden).chunk(3, -1)
            candidate = (candidate + (reset + own_reset).sigmoid() * own_candidate).tanh()
            hidden = candidate + (keep + own_keep).sigmoid() * (hidden - candidate)
            outputs.append(hidden)
        return torch.stack(outputs), hidden


class _AttentionLayer(nn.Module):
    """A pre-norm transformer block. Its state is its last `span` inputs, each with a flag that it is not padding."""

    def __init__(self, inputs: int, size: int, span: int, heads: int) -> None:
        super().__init__()
        self.embed: nn.Module
        if inputs != size:
            self.embed = nn.Linear(inputs, size)
        else:
            self.embed = nn.Identity()
        self.norm = nn.LayerNorm(size)
        self.query = nn.Linear(size, size)
        self.key_value = nn.Linear(size, 2 * size)
        self.mix = nn.Linear(size, size)
        self.distance_bias = nn.Parameter(torch.zeros(span + 1, heads))
        self.feed = nn.Sequential(nn.LayerNorm(size), nn.Linear(size, 2 * size), nn.ReLU(), nn.Linear(2 * size, size))
        self.span = span
        self.heads = heads

    def _by_head(self, values: Tensor) -> Tensor:
        return torch.unflatten(values, -1, (self.heads, -1)).transpose(1, 2)

    def forward(self, features: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        now = self.embed(features).transpose(0, 1)
        history = torch.cat([state, functional.pad(now, (0, 1), value=1.0)], 1)
        normed = self.norm(history[..., :-1])
        query = self._by_head(self.query(normed[:, self.span :]))
        key, value = map(self._by_head, self.key_value(normed).chunk(2, -1))

        position = torch.arange(history.shape[1], device=features.device)
        distance = position[self.span :, None] - position
        visible = (distance >= 0) & (distance <= self.span) & (history[:, None, None, :, -1] > 0)
        bias = functional.embedding(distance.clamp(0, self.span), self.distance_bias).permute(2, 0, 1)
        scores = query @ key.transpose(2, 3) * query.shape[-1] ** -0.5 + bias
        recalled = torch.where(visible, scores, -1e30).softmax(-1) @ value

        now = now + self.mix(recalled.transpose(1, 2).flatten(2))
        return (now + self.feed(now)).transpose(0, 1), history[:, -self.span :]


@register("memory", "lstm")
class LSTM(_Stack):
    """Long short-term memory."""

    def __init__(self, inputs: int, size: Count, layers: Count) -> None:
        super().__init__([_LSTMLayer(size if depth else inputs, size) for depth in range(layers)], (2, size))


@register("memory", "gru")
class GRU(_Stack):
    """Gated recurrent units."""

    def __init__(self, inputs: int, size: Count, layers: Count) -> None:
        super().__init__([_GRULayer(size if depth else inputs, size) for depth in range(layers)], (size,))


@register("memory", "attention")
class Attention(_Stack):
    """Each layer attends to the present step and the `span` steps before it."""

    def __init__(self, inputs: int, size: Count, layers: Count, span: Count = 16, heads: Count = 4) -> None:
        if size % heads:
            raise SettingsError(f"network.memory_size ({size}) should be a multiple of the attention heads ({heads})")
        blocks: list[nn.Module] = [
            _AttentionLayer(size if depth else inputs, size, span, heads) for depth in range(layers)
        ]
        super().__init__(blocks, (span, size + 1))

    def unroll(self, features: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        # The output is bounded like a recurrent cell's. With the bare residual stream, one update can undo a solved
        # task.
        features, state = super().unroll(features, state)
        return features.tanh(), state
