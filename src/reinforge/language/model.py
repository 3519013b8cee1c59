"""Runs a causal language model of Transformers: it generates, and gives the log-probabilities of given tokens."""

import inspect
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from reinforge.capture import Noise
from reinforge.core.errors import SettingsError
from reinforge.policy.networks.modes import in_precision
from reinforge.spaces.leaves import Array

MOST_LOGITS = 2**25
"""The number of logits that are computed at once, which take 128 MiB."""


class Completion(NamedTuple):
    """The tokens [length] that the model wrote, and their log-probabilities [length]."""

    tokens: Array
    log_probs: Array


class CausalModel:
    """Calls the model's layers and its output layer apart, so that logits exist only for a few tokens at a time."""

    def __init__(self, model: Any, temperature: float) -> None:
        self._model = model
        self._config = model.config.get_text_config()
        self._temperature = temperature
        self._layers = model.base_model
        self._output = model.get_output_embeddings()
        # Models that bring their own code may still use the argument's earlier name.
        self._arguments = inspect.signature(self._layers.forward).parameters.keys()
        if "cache" in self._arguments:
            self._cache = "cache"
        else:
            self._cache = "past_key_values"
        self.vocabulary, self.hidden_size = self._output.weight.shape

    @property
    def device(self) -> torch.device:
        return torch.device(self._output.weight.device)

    def _logits(self, hidden: Tensor) -> Tensor:
        config = self._config
        # This stays in float32: near -100, where GPT-2's logits lie, bfloat16 has steps of 0.5.
        logits: Tensor = self._output(hidden)
        factor = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        cap = getattr(config, "final_logit_softcapping", None)
        if cap:
            logits = (logits * (factor / cap)).tanh()
            factor = cap
        if factor == self._temperature:
            return logits
        return logits * (factor / self._temperature)

    @torch.no_grad()
    def check(self) -> None:
        """Raises unless generation in a padded batch gives the model's own probabilities. Some models change their
        logits in further ways, or have a cache of another kind.
        """
        refusal = f"network.language_model: a {type(self._model).__name__} cannot be trained here, as"
        advice = "Choose a model with attention and a key-value cache."
        # A forward with **kwargs would take the cache and ignore it, and so forget the prompt after one token.
        if self._cache not in self._arguments:
            raise SettingsError(f"{refusal} it keeps its state in another way. {advice}")
        contexts = [[1], [3, 1, 2, 3, 2]]
        steps: list[Tensor] = []
        try:
            completions = self.generate(contexts, 3, (), Noise(0).to(self.device), steps.append)
        except (TypeError, AttributeError, IndexError, RuntimeError) as error:
            raise SettingsError(f"{refusal} generating raised {type(error).__name__}: {error}. {advice}") from error
        for context, (tokens, _), found in zip(contexts, completions, torch.stack(steps, 1), strict=True):
            whole = torch.tensor([[*context, *tokens]], device=self.device)
            logits = self._model(input_ids=whole, attention_mask=torch.ones_like(whole)).logits
            wanted = (logits[0, len(context) - 1 : -1] / self._temperature).log_softmax(1)
            # All tokens are compared, since the likeliest has a log-probability near 0 in any case.
            gap = float((found.log_softmax(1) - wanted).abs().max()) * self._temperature
            if not gap <= 1e-2:
                raise SettingsError(f"{refusal} sampling and the loss would be {gap:.2g} nats apart. {advice}")

    def hidden(self, tokens: Tensor, is_token: Tensor) -> Tensor:
        """Returns the last hidden states of sequences [batch, length] that are padded at their ends."""
        return in_precision(
            lambda: self._layers(input_ids=tokens, attention_mask=is_token, use_cache=False)[0], self.device
        )

    def log_probs(self, hidden: Tensor, tokens: Tensor) -> Tensor:
        """Returns the log-probability of each of the tokens [count], given the hidden state before it."""

        def of_chunk(hidden: Tensor, tokens: Tensor) -> Tensor:
            return -torch.nn.functional.cross_entropy(self._logits(hidden), tokens, reduction="none")

        size = max(MOST_LOGITS // self.vocabulary, 1)
        chunks = [(hidden[at : at + size], tokens[at : at + size]) for at in range(0, len(tokens), size)]
        # The backward pass computes the logits again, but for the last chunk's, which it needs first.
        found = [checkpoint(of_chunk, *chunk, use_reentrant=False) for chunk in chunks[:-1]]
        return torch.cat([*found, of_chunk(*chunks[-1])])

    @torch.no_grad()
    def generate(
        self,
        contexts: Sequence[Sequence[int]],
        most: int,
        end_tokens: Collection[int],
        noise: Noise | None,
        on_logits: Callable[[Tensor], None] = lambda logits: None,
    ) -> list[Completion]:
        """Continues each context up to an end token, which is included. Without `noise`, it is greedy."""
        # Equal contexts, such as those of a group, share their first pass.
        places = {context: place for place, context in enumerate(dict.fromkeys(map(tuple, contexts)))}
        tokens, is_token = _padded_in_front(list(places))
        tokens = tokens.to(self.device)
        is_token = is_token.to(self.device)
        kept = torch.tensor([places[tuple(context)] for context in contexts], device=self.device)
        ends = torch.tensor(list(end_tokens), dtype=torch.int64, device=self.device)
        written: list[list[tuple[int, float]]] = [[] for _ in contexts]
        rows = np.arange(len(contexts))
        cache = None
        for step in range(most):
            positions = (is_token.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
            inputs = {"input_ids": tokens, "attention_mask": is_token, "position_ids": positions, self._cache: cache}
            output = self._layers(**inputs, use_cache=True)
            hidden = output[0][:, -1]
            cache = output[1]
            if step == 0:
                hidden = hidden[kept]
            logits = self._logits(hidden)
            on_logits(logits)
            chosen, log_probs = _choose(logits, noise)
            for row, token, log_prob in zip(rows, chosen.tolist(), log_probs.tolist(), strict=True):
                written[row].append((token, log_prob))
            going = (~torch.isin(chosen, ends)).nonzero()[:, 0]
            if not len(going):
                break
            if step == 0 or len(going) < len(rows):
                kept = kept[going] if step == 0 else going
                cache.reorder_cache(kept)
                is_token = is_token[kept]
                rows = rows[going.cpu().numpy()]
            tokens = chosen[going, None]
            is_token = torch.nn.functional.pad(is_token, (0, 1), value=1)
        completions = []
        for pairs in written:
            own_tokens, own_log_probs = zip(*pairs, strict=True)
            completions.append(Completion(np.array(own_tokens, np.int64), np.array(own_log_probs, np.float32)))
        return completions


def _padded_in_front(sequences: Sequence[Sequence[int]]) -> tuple[Tensor, Tensor]:
    """Returns the tokens and their mask, both [batch, length]."""
    # The mask hides the padding, so any token can serve as that, and the tokenizer needs none of its own.
    length = max(map(len, sequences))
    tokens = torch.tensor([[0] * (length - len(sequence)) + list(sequence) for sequence in sequences])
    return tokens, torch.tensor([[0] * (length - len(sequence)) + [1] * len(sequence) for sequence in sequences])


def _choose(logits: Tensor, noise: Noise | None) -> tuple[Tensor, Tensor]:
    """Returns a token for each row, and its log-probability."""
    log_probs = logits.log_softmax(-1)
    if noise is None:
        chosen = log_probs.argmax(-1, keepdim=True)
    else:
        cumulative = log_probs.exp().cumsum(-1)
        chosen = torch.searchsorted(cumulative, noise.uniform((len(logits), 1)) * cumulative[:, -1:])
        # Weights that are not finite must end in the update's error, and not in an index that is out of range.
        chosen = chosen.clamp(max=logits.shape[1] - 1)
    return chosen[:, 0], log_probs.gather(1, chosen)[:, 0]
