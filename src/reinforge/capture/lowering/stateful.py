"""Rules for the operations of `Adam` and `Noise`."""

from collections.abc import Sequence

import torch

from reinforge.capture.lowering.builder import Builder, lowers, require
from reinforge.capture.operands import Operand


@lowers("reinforge.adam")
def adam(b: Builder, weights: Operand, mean: Operand, square: Operand, gradient: Operand, rates: Operand) -> None:
    operands = (weights, mean, square, gradient, rates)
    require(all(x.ndim == 1 and x.dtype == torch.float32 and x.is_contiguous_along(0) for x in operands))
    b.emit("adam_float32", [x.unsqueeze(-1) for x in operands[:3]], [gradient.unsqueeze(-1), rates])


@lowers("reinforge.noise")
def noise(b: Builder, state: Operand, shape: Sequence[int], distribution: str) -> None:
    b.emit(f"noise_{distribution}", [b.out.view([b.out.size], [4]), state.select(0, 1)], [state.select(0, 0)])
