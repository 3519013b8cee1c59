"""A causal language model of Transformers, and the log-probabilities that it gives to tokens."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from reinforge.language.reading import Layers, Reading, shared_start
from reinforge.policy.networks.modes import in_precision

MOST_LOGITS = 7 * 2**20
"""The number of logits that are computed at once. From 32 MiB on, the allocator would map new pages each time."""
MOST_LOGITS_ON_GPU = 2**26


@contextmanager
def other_weights(values: Mapping[Any, Tensor]) -> Iterator[None]:
    """Inside `with`, these parameters have other values. Their own stay where the optimiser keeps them."""
    own = {parameter: parameter.data for parameter in values}
    try:
        for parameter, value in values.items():
            parameter.data = value
        yield
    finally:
        for parameter, value in own.items():
            parameter.data = value


def _in_nucleus(logits: Tensor, tokens: Tensor, sizes: Tensor) -> Tensor:
    """Rules out all but the likeliest `sizes` tokens of each row, and the one that was sampled from those."""
    least = logits.detach().topk(int(sizes.max())).values.gather(1, sizes[:, None] - 1)
    return logits.masked_fill((logits < least).scatter(1, tokens[:, None], False), -math.inf)


def _linearised(function: Callable[[Tensor], Tensor], rows: Tensor) -> Tensor:
    """Applies a function that gives a number for each row, and keeps only its gradient for the backward pass."""
    own = rows.detach().requires_grad_()
    values = function(own)
    (gradient,) = torch.autograd.grad(values.sum(), own)
    return values.detach() + ((rows - rows.detach()) * gradient).sum(1)


class CausalModel:
    """Calls the model's layers and its output layer apart, so that logits exist only for a few tokens at a time."""

    def __init__(self, model: Any) -> None:
        self.module = model
        self.layers = Layers(model)
        self._config = model.config.get_text_config()
        self._output = model.get_output_embeddings()
        self.vocabulary, self.hidden_size = self._output.weight.shape

    @property
    def device(self) -> torch.device:
        return torch.device(self._output.weight.device)

    def logits(self, hidden: Tensor, temperature: float) -> Tensor:
        config = self._config
        # This stays in float32: near -100, where GPT-2's logits lie, bfloat16 has steps of 0.5.
        with torch.autocast(self.device.type, enabled=False):
            logits: Tensor = self._output(hidden.float())
        factor = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        cap = getattr(config, "final_logit_softcapping", None)
        if cap:
            logits = (logits * (factor / cap)).tanh()
            factor = cap
        if factor == temperature:
            return logits
        return logits * (factor / temperature)

    @contextmanager
    def in_bfloat16(self) -> Iterator[None]:
        """Lends the layers a copy of their matrices in bfloat16. Autocast alone would convert them for each token."""
        kept = {*self._output.parameters(), *self.module.get_input_embeddings().parameters()}
        matrices = [own for own in self.module.parameters() if own.ndim > 1 and own not in kept]
        halved = {weights: weights.data.bfloat16() for weights in matrices}
        with other_weights(halved), torch.autocast(self.device.type, torch.bfloat16):
            yield

    def hidden(self, tokens: Tensor, is_wanted: Tensor) -> Tensor:
        """Returns the last hidden states [wanted, size] at some places of sequences [batch, length]."""
        return in_precision(lambda: self._hidden(tokens, is_wanted), self.device)

    def _hidden(self, tokens: Tensor, is_wanted: Tensor) -> Tensor:
        places = torch.arange(tokens.shape[1], device=self.device)
        first = is_wanted.int().argmax(1, keepdim=True)
        last = (is_wanted * places).amax(1, keepdim=True)
        prompts = [tuple(row[: end + 1]) for row, end in zip(tokens.tolist(), first[:, 0].tolist(), strict=True)]
        is_shared = len(set(prompts)) < len(prompts) or shared_start(prompts)
        if not (self.layers.continues and is_shared):
            length = int(last.max()) + 1
            return self.layers.whole(tokens[:, :length], (places <= last)[:, :length])[is_wanted[:, :length]]
        reading = Reading(self.layers, prompts)
        hidden = reading.hidden[:, None]
        onward = first + places[: int((last - first).max()) + 1]
        is_token = onward <= last
        onward = onward.minimum(last)
        if onward.shape[1] > 1:
            hidden = torch.cat([hidden, reading.add(tokens.gather(1, onward[:, 1:]), is_token[:, 1:])], 1)
        return hidden[is_wanted.gather(1, onward) & is_token]

    def log_probs(self, hidden: Tensor, tokens: Tensor, temperature: float, nucleus: Tensor | None = None) -> Tensor:
        """Returns the log-probability of each of the tokens [count], given the hidden state before it.

        `nucleus` has the number of tokens that each one was sampled from, if that was not all.
        """

        def of_chunk(hidden: Tensor, rows: slice) -> Tensor:
            logits = self.logits(hidden, temperature)
            if nucleus is not None:
                logits = _in_nucleus(logits, tokens[rows], nucleus[rows])
            return -torch.nn.functional.cross_entropy(logits, tokens[rows], reduction="none")

        most = MOST_LOGITS_ON_GPU if hidden.is_cuda else MOST_LOGITS
        size = max(most // self.vocabulary, 1)
        chunks = [slice(at, at + size) for at in range(0, len(tokens), size)]
        if not hidden.requires_grad:
            return torch.cat([of_chunk(hidden[rows], rows) for rows in chunks])
        if any(weights.requires_grad for weights in self._output.parameters()):
            # The backward pass computes the logits again.
            return torch.cat([checkpoint(of_chunk, hidden[rows], rows, use_reentrant=False) for rows in chunks])
        return torch.cat([_linearised(partial(of_chunk, rows=rows), hidden[rows]) for rows in chunks])
