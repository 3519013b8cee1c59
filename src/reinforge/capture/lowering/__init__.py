"""Lowering, which turns recorded PyTorch operations into native instructions."""

from reinforge.capture.lowering import (
    convolution,
    elementwise,
    indexing,
    layers,
    movement,
    products,
    reductions,
    stateful,
)
from reinforge.capture.lowering.builder import RULES, Builder, lower

__all__ = [
    "RULES",
    "Builder",
    "convolution",
    "elementwise",
    "indexing",
    "layers",
    "lower",
    "movement",
    "products",
    "reductions",
    "stateful",
]
