"""Rules for PyTorch's fused attention, as matrix products and a softmax. Operands are [batch, heads, items, size]."""

import math

import torch

from reinforge.capture.lowering.builder import Builder, lowers, require
from reinforge.capture.lowering.products import product
from reinforge.capture.operands import Operand

# These rules hold the scores of all pairs in memory, which PyTorch's kernel avoids for long sequences.
_MOST_KEYS = 128


def _scale_of(query: Operand, scale: float | None) -> float:
    return 1 / math.sqrt(query.shape[-1]) if scale is None else scale


def _scores(b: Builder, query: Operand, key: Operand, is_causal: bool, mask: Operand | None, scale: float) -> Operand:
    require(query.dtype == torch.float32 and query.shape[:2] == key.shape[:2] and key.shape[2] <= _MOST_KEYS)
    scores = b.map("mul", product(b, query, key.move_last(-2)), scale)
    if mask is not None:
        scores = b.map("add", scores, mask)
    if is_causal:
        is_seen = b.literal(torch.ones(scores.shape[2:], dtype=torch.bool).tril())
        scores = b.map("where", is_seen, scores, -math.inf)
    return scores


@lowers("_scaled_dot_product_flash_attention_for_cpu")
def attend(
    b: Builder,
    query: Operand,
    key: Operand,
    value: Operand,
    dropout: float = 0,
    is_causal: bool = False,
    attn_mask: Operand | None = None,
    scale: float | None = None,
) -> list[Operand]:
    require(not dropout)
    scores = _scores(b, query, key, is_causal, attn_mask, _scale_of(query, scale))
    # A query that sees no key gets zeros.
    highest = b.reduce("amax", [scores], [3])
    highest = b.map("where", b.map("eq", highest, -math.inf), 0, highest)
    weights = b.map("exp", b.map("sub", scores, highest))
    total = b.reduce("sum", [weights], [3])
    total = b.map("where", b.map("eq", total, 0), 1, total)
    log_total = b.map("add", highest, b.map("log", total))
    return [b.map("div", product(b, weights, value), total), log_total.select(3, 0)]


@lowers("_scaled_dot_product_flash_attention_for_cpu_backward")
def attend_backward(
    b: Builder,
    grad: Operand,
    query: Operand,
    key: Operand,
    value: Operand,
    result: Operand,
    log_total: Operand,
    dropout: float,
    is_causal: bool,
    attn_mask: Operand | None = None,
    scale: float | None = None,
) -> list[Operand]:
    require(not dropout)
    scale = _scale_of(query, scale)
    scores = _scores(b, query, key, is_causal, attn_mask, scale)
    weights = b.map("exp", b.map("sub", scores, log_total.unsqueeze(-1)))
    surplus = b.map("sub", product(b, grad, value.move_last(-2)), b.reduce("dot", [grad, result], [3]))
    of_scores = b.map("mul", b.map("mul", weights, surplus), scale)
    return [
        product(b, of_scores, key),
        product(b, of_scores.move_last(-2), query),
        product(b, weights.move_last(-2), grad),
    ]
