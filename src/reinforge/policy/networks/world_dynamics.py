"""The recurrent state-space model of DreamerV3."""

import torch
from torch import Tensor, nn

from reinforge.policy.networks.distributions import draw_softmax
from reinforge.policy.networks.memory import Memory
from reinforge.policy.networks.modes import WEIGHT_NOISE
from reinforge.policy.networks.world_layers import BLOCKS, LATENTS, Activation, Widths, dense, initial_weights, layers

_UNIFORM_SHARE = 0.01


def probabilities_of(logits: Tensor) -> Tensor:
    """Returns each latent's probabilities [..., latents, classes]. None is near 0, so the KL divergence is bounded."""
    probabilities = torch.unflatten(logits, -1, (LATENTS, -1)).softmax(-1)
    return (1 - _UNIFORM_SHARE) * probabilities + _UNIFORM_SHARE / probabilities.shape[-1]


def latents_from(probabilities: Tensor) -> Tensor:
    """Returns flat one-hot latents, with straight-through gradients. Outside training they are the likeliest."""
    noise = WEIGHT_NOISE.get()
    fixed = probabilities.detach()
    chosen = fixed.argmax(-1) if noise is None else draw_softmax(fixed.log(), noise)
    one_hot = (chosen[..., None] == torch.arange(fixed.shape[-1], device=fixed.device)).float()
    if probabilities.requires_grad:
        one_hot = one_hot + (probabilities - fixed)
    return one_hot.flatten(-2)


class RecurrentModel(Memory):
    """Its state, which is also its output, is the recurrent state followed by the latents."""

    def __init__(self, widths: Widths, embedding_size: int, action_size: int) -> None:
        super().__init__()
        recurrent, hidden, classes = self.widths = widths
        self._inputs = [embedding_size, action_size]
        block = recurrent // BLOCKS
        self.of_recurrent = layers(recurrent, hidden, 1)
        self.of_latents = layers(LATENTS * classes, hidden, 1)
        self.of_action = layers(action_size, hidden, 1)
        # Every block sees the same three layers and its own part of the state, so its map is the sum of these two.
        self.shared = dense(3 * hidden, recurrent, fan_in=block + 3 * hidden)
        self.own = initial_weights(BLOCKS, block, block, fan_in=block + 3 * hidden)
        self.mixed = Activation(recurrent)
        self.gates = initial_weights(BLOCKS, block, 3 * block, fan_in=block)
        self.gate_bias = nn.Parameter(torch.zeros(BLOCKS, 3 * block))
        self.posterior_of_state = dense(recurrent, hidden, fan_in=recurrent + embedding_size, bias=False)
        self.posterior_of_embedding = dense(embedding_size, hidden, fan_in=recurrent + embedding_size)
        self.posterior = nn.Sequential(Activation(hidden), dense(hidden, LATENTS * classes))
        self.prior = layers(recurrent, hidden, 2).append(dense(hidden, LATENTS * classes))

    def initial_state(self) -> Tensor:
        return torch.zeros(self.widths.state)

    def parts_of(self, state: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the recurrent state and the latents."""
        return state[..., : self.widths.recurrent], state[..., self.widths.recurrent :]

    def _advance(self, state: Tensor, acted: Tensor) -> Tensor:
        """Returns the next recurrent state [batch, size], given the action's features."""

        def by_block(values: Tensor, weights: Tensor) -> Tensor:
            return torch.bmm(torch.unflatten(values, 1, (BLOCKS, -1)).transpose(0, 1), weights).transpose(0, 1)

        recurrent, latents = self.parts_of(state)
        shared = self.shared(torch.cat([self.of_recurrent(recurrent), self.of_latents(latents), acted], 1))
        mixed = self.mixed((torch.unflatten(shared, 1, (BLOCKS, -1)) + by_block(recurrent, self.own)).flatten(1))
        reset, candidate, update = (by_block(mixed, self.gates) + self.gate_bias).chunk(3, -1)
        before = torch.unflatten(recurrent, 1, (BLOCKS, -1))
        return (before + (update - 1).sigmoid() * ((reset.sigmoid() * candidate).tanh() - before)).flatten(1)

    def _split(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the parts of a step that need no state: what the embedding and the previous action add."""
        embedding, action = features.split(self._inputs, -1)  # type: ignore[no-untyped-call]
        return self.posterior_of_embedding(embedding), self.of_action(action)

    def _observe(self, state: Tensor, seen: Tensor, acted: Tensor) -> tuple[Tensor, Tensor]:
        recurrent = self._advance(state, acted)
        posterior = probabilities_of(self.posterior(self.posterior_of_state(recurrent) + seen))
        return torch.cat([recurrent, latents_from(posterior)], 1), posterior

    def forward(self, features: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        state = self._observe(state, *self._split(features))[0]
        return state, state

    def observe(self, features: Tensor, stored: Tensor, restarts: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the states and the posteriors of sequences [length, batch].

        Where a sequence `restarts`, the step goes on from the `stored` state.
        """
        state = stored[0]
        states = []
        posteriors = []
        steps = [column.unbind() for column in (*self._split(features), stored, restarts)]
        for seen, acted, own, is_new in zip(*steps, strict=True):
            state, posterior = self._observe(torch.where(is_new[:, None], own, state), seen, acted)
            states.append(state)
            posteriors.append(posterior)
        return torch.stack(states), torch.stack(posteriors)

    def prior_at(self, states: Tensor) -> Tensor:
        """Returns the latents' probabilities as they were expected before each observation."""
        return probabilities_of(self.prior(self.parts_of(states)[0]))

    def imagine(self, state: Tensor, action: Tensor) -> Tensor:
        """Returns the state after an encoded action, without an observation."""
        recurrent = self._advance(state, self.of_action(action))
        return torch.cat([recurrent, latents_from(probabilities_of(self.prior(recurrent)))], 1)
