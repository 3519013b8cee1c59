"""Random numbers that are the same whether a function runs eagerly or is captured."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from reinforge.capture.operands import Instruction, Operand
from reinforge.capture.segments import program_of


def _draw(state: Tensor, shape: Sequence[int], distribution: str) -> Tensor:
    """Draws numbers in eager mode, by running the tape's own kernel as a program of one instruction."""
    if state.dtype != torch.int64 or state.shape != (2,) or not state.is_contiguous():
        raise ValueError("the state of Noise must be two int64 numbers, a seed and a counter")
    values = torch.empty(tuple(shape), dtype=torch.float32, device="cpu")
    depth = (values.numel(),)
    seed, counter = (Operand(1, torch.int64, offset, depth, (0,)) for offset in (0, 8))
    instruction = Instruction(f"noise_{distribution}", (Operand.dense(0, torch.float32, depth), counter), (seed,))
    program_of([instruction], {0: values.data_ptr(), 1: state.data_ptr()}).run()
    return values


def _scramble(bits: Tensor) -> Tensor:
    """Applies SplitMix64's output function to signed integers, but for its last step, which keeps the top 31 bits."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ (bits >> shift) & (2 ** (64 - shift) - 1)) * (factor - 2**64)
    return bits


def _draw_with_torch(state: Tensor, shape: Sequence[int], distribution: str) -> Tensor:
    """Draws numbers on a GPU, where the state must never leave the device. They differ from the CPU's numbers."""
    count = math.prod(shape)
    # Launching an operation takes longer than running it, so there are as few as can be.
    seed, counter = state.unbind()
    counters = counter + torch.arange(count, device=state.device).view(tuple(shape))
    counter.add_(count)
    bits = _scramble(seed.add(counters, alpha=0x9E3779B97F4A7C15 - 2**64))
    centred = ((bits >> 41) + 0.5).float()
    if distribution == "uniform":
        return centred * 2**-23 + 0.5
    normal: Tensor = (centred * 2**-22).erfinv() * 2**0.5
    return normal


_library = torch.library.Library("reinforge", "FRAGMENT")  # type: ignore[no-untyped-call]
_library.define("noise(Tensor(a!) state, int[] shape, str distribution) -> Tensor")  # type: ignore[no-untyped-call]
_library.impl("noise", _draw, "CPU")  # type: ignore[no-untyped-call]


class Noise(nn.Module):
    """A counter-based generator of float32 numbers. Its whole state is the buffer `state`: a seed and a counter."""

    state: Tensor

    def __init__(self, seed: int) -> None:
        super().__init__()
        self.register_buffer("state", torch.tensor([seed, 0], dtype=torch.int64))

    def uniform(self, shape: int | Sequence[int]) -> Tensor:
        """Returns numbers strictly between 0 and 1, so that their logarithms are finite."""
        return self._sample(shape, "uniform")

    def normal(self, shape: int | Sequence[int]) -> Tensor:
        """Returns numbers from the standard normal distribution."""
        return self._sample(shape, "normal")

    def _sample(self, shape: int | Sequence[int], distribution: str) -> Tensor:
        if isinstance(shape, int):
            shape = (shape,)
        if not self.state.is_cpu:
            return _draw_with_torch(self.state, shape, distribution)
        values: Tensor = torch.ops.reinforge.noise(self.state, shape, distribution)
        return values
