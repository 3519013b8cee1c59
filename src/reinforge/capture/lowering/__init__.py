"""Lowering, which turns recorded PyTorch operations into native instructions."""

from reinforge.capture.lowering import (
    attention,
    convolution,
    elementwise,
    indexing,
    layers,
    movement,
    pooling,
    products,
    reductions,
    stateful,
)
from reinforge.capture.lowering.builder import RULES, Builder, lower

__all__ = [
    "RULES",
    "Builder",
    "attention",
    "convolution",
    "elementwise",
    "indexing",
    "layers",
    "lower",
    "movement",
    "pooling",
    "products",
    "reductions",
    "stateful",
]
