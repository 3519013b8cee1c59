"""Random numbers that are the same in every engine."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from reinforge.capture.operands import Instruction, Operand
from reinforge.capture.segments import Program


def _draw(state: Tensor, shape: Sequence[int], distribution: str) -> Tensor:
    """Run the tape's own kernel, as a program of one instruction."""
    if state.dtype != torch.int64 or state.shape != (2,) or not state.is_contiguous():
        raise ValueError("the state of Noise must be two int64 numbers, a seed and a counter")
    values = torch.empty(tuple(shape), dtype=torch.float32, device="cpu")
    depth = (values.numel(),)
    seed, counter = (Operand(1, torch.int64, offset, depth, (0,)) for offset in (0, 8))
    instruction = Instruction(f"noise_{distribution}", (Operand.dense(0, torch.float32, depth), counter), (seed,))
    Program([instruction], {0: values.data_ptr(), 1: state.data_ptr()}).run()
    return values


_library = torch.library.Library("reinforge", "FRAGMENT")  # type: ignore[no-untyped-call]
_library.define("noise(Tensor(a!) state, int[] shape, str distribution) -> Tensor")  # type: ignore[no-untyped-call]
_library.impl("noise", _draw, "CPU")  # type: ignore[no-untyped-call]


class Noise(nn.Module):
    """A counter-based generator of float32 numbers. Its whole state is the buffer `state`: a seed and a counter."""

    state: Tensor

    def __init__(self, seed: int) -> None:
        super().__init__()
        self.register_buffer("state", torch.tensor([seed, 0], dtype=torch.int64))

    def uniform(self, shape: Sequence[int]) -> Tensor:
        """Numbers strictly between 0 and 1, so that their logarithms are finite."""
        return self._sample(shape, "uniform")

    def normal(self, shape: Sequence[int]) -> Tensor:
        return self._sample(shape, "normal")

    def _sample(self, shape: Sequence[int], distribution: str) -> Tensor:
        state = self.state.cpu()
        values: Tensor = torch.ops.reinforge.noise(state, shape, distribution)
        if not self.state.is_cpu:
            self.state.copy_(state)
        return values.to(self.state.device)
