"""Lets a model continue a batch of contexts, one token at a time."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from reinforge.capture import Noise
from reinforge.language.model import CausalModel
from reinforge.language.reading import Past, Reading, Tokens
from reinforge.language.trial import try_finished_mask
from reinforge.policy.networks.language_model import LanguageModel
from reinforge.spaces.leaves import Array

# Looking at a token makes the host wait for the GPU. In exchange for looking less often, a row may write a few in vain.
_TOKENS_PER_LOOK_ON_GPU = 8


class Completion(NamedTuple):
    """What the model wrote. Each array has an entry for each token."""

    tokens: Array
    log_probs: Array
    nucleus: Array
    """The number of tokens that each was sampled from."""
    past: Past | None
    """The keys and values of the context and of all but the last token, if they were asked for."""


def _is_gpu(device: torch.device) -> bool:
    return device.type == "cuda"


def _has_bfloat16(device: torch.device) -> bool:
    return _is_gpu(device) and torch.cuda.is_bf16_supported(including_emulation=False)


def choose(logits: Tensor, top_p: float, noise: Noise | None) -> tuple[Tensor, Tensor, Tensor]:
    """Returns for each row a token, its log-probability, and the number of tokens that it was chosen from."""
    sizes = logits.new_full(logits.shape[:1], logits.shape[1], dtype=torch.int64)
    if top_p < 1:
        ordered = logits.sort(descending=True).values
        sizes = ((ordered.softmax(-1).cumsum(-1) < top_p).sum(-1) + 1).minimum(sizes)
        logits = logits.masked_fill(logits < ordered.gather(1, sizes[:, None] - 1), -math.inf)
    log_probs = logits.log_softmax(-1)
    if noise is None:
        chosen = log_probs.argmax(-1, keepdim=True)
    else:
        cumulative = log_probs.exp().cumsum(-1)
        # A draw of 0 would pick the first token, even if that is ruled out.
        drawn = (noise.uniform((len(logits), 1)) * cumulative[:, -1:]).clamp(min=1e-30)
        # Weights that are not finite must end in the update's error, and not in an index that is out of range.
        chosen = torch.searchsorted(cumulative, drawn).clamp(max=logits.shape[1] - 1)
    return chosen[:, 0], log_probs.gather(1, chosen)[:, 0], sizes


class _Draft:
    """One row's completion so far."""

    def __init__(self, context: Tokens) -> None:
        self.context_length = len(context)
        self.tokens: list[int] = []
        self._log_probs: list[float] = []
        self._nucleus: list[int] = []
        self.past: Past | None = None

    def extend(self, chosen: list[list[float]], has_ended: Callable[[list[int]], bool]) -> bool:
        """Adds results of `choose` up to the end of the turn, and returns whether that has come."""
        for token, log_prob, size in chosen:
            self.tokens.append(int(token))
            self._log_probs.append(log_prob)
            self._nucleus.append(int(size))
            if has_ended(self.tokens):
                return True
        return False

    def completion(self) -> Completion:
        past = None
        if self.past:
            past = [part[:, : self.context_length + len(self.tokens) - 1] for part in self.past]
        tokens = np.array(self.tokens, np.int64)
        return Completion(tokens, np.array(self._log_probs, np.float32), np.array(self._nucleus, np.int64), past)


@torch.no_grad()
def generate(
    model: CausalModel,
    contexts: Sequence[Tokens],
    sampling: LanguageModel,
    has_ended: Callable[[list[int]], bool],
    noise: Noise | None,
    pasts: Sequence[Past] | None = None,
) -> list[Completion]:
    """Continues each context until what it wrote `has_ended`. Without `noise`, it is greedy.

    With `pasts`, which may be empty, each completion has its own for the next turn if the model can go on from one.
    """
    drafts = [_Draft(context) for context in contexts]
    writing = drafts
    unseen = []
    per_look = _TOKENS_PER_LOOK_ON_GPU if _is_gpu(model.device) else 1
    if _is_gpu(model.device) and model.layers.takes_finished_mask is None:
        try_finished_mask(model)
    # A greedy answer stays in float32, so that an evaluation is that of the deployed model.
    with model.in_bfloat16() if noise and _has_bfloat16(model.device) else nullcontext():
        reading = Reading(model.layers, contexts, pasts)
        for step in range(sampling.max_new_tokens):
            chosen = choose(model.logits(reading.hidden, sampling.temperature), sampling.top_p, noise)
            tokens = chosen[0]
            unseen.append(torch.stack([own.float() for own in chosen], 1))
            is_last = step + 1 == sampling.max_new_tokens
            if is_last or len(unseen) == per_look:
                seen = zip(writing, torch.stack(unseen, 1).tolist(), strict=True)
                is_done = [draft.extend(own, has_ended) or is_last for draft, own in seen]
                unseen = []
                done = np.flatnonzero(is_done).tolist()
                going = np.flatnonzero(np.logical_not(is_done)).tolist()
                if done and pasts is not None and model.layers.continues:
                    lengths = [writing[row].context_length + step for row in done]
                    for row, past in zip(done, reading.pasts(done, lengths), strict=True):
                        writing[row].past = past
                if not going:
                    break
                if done:
                    reading.keep(going)
                    tokens = tokens[going]
                    writing = [writing[row] for row in going]
            reading.add(tokens[:, None], torch.ones_like(tokens)[:, None])
    return [draft.completion() for draft in drafts]
