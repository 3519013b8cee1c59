"""The runnable pieces of a tape: native programs, and the PyTorch calls between them."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from reinforge.capture.encoding import encode
from reinforge.capture.operands import Call, Instruction, Operand, map_operands
from reinforge.capture.program import Program
from reinforge.core.errors import CaptureError


def program_of(instructions: Sequence[Instruction], addresses: Mapping[int, int]) -> Program:
    """Returns the program that runs the instructions on the calling thread, given each buffer's address."""
    return Program([word for instruction in instructions for word in encode(instruction, addresses)])


class TorchCall:
    """An operation with no kernel, run by PyTorch on views of the tape's memory."""

    def __init__(self, call: Call, tensor_of: Callable[[Operand], Tensor]) -> None:
        self._function = call.function
        self._args = map_operands(call.args, tensor_of)
        self._kwargs = map_operands(call.kwargs, tensor_of)
        arguments = {operand.buffer for operand in call.reads}
        self._targets = [
            (position, tensor_of(result))
            for position, result in enumerate(call.results)
            if result is not None and result.buffer not in arguments
        ]

    def run(self) -> None:
        """Runs the operation, and copies its results into the tape's memory."""
        returned = self._function(*self._args, **self._kwargs)
        for position, target in self._targets:
            if isinstance(returned, torch.Tensor):
                result = returned
            else:
                result = returned[position]
            if result.shape != target.shape:
                raise CaptureError(
                    f"{self._function} returned shape {tuple(result.shape)}, but {tuple(target.shape)} when it was "
                    "captured. Use `engine: eager` for operations whose shapes depend on the data."
                )
            target.copy_(result)
