"""The runnable pieces of a tape: native programs, and the PyTorch calls between them."""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from reinforge.capture.encoding import encode
from reinforge.capture.kernels.library import program_repeater, program_runner
from reinforge.capture.operands import Call, Instruction, Operand, map_operands
from reinforge.core.errors import CaptureError, IndexOutOfRange


class Program:
    """A list of encoded instructions that runs on the calling thread."""

    def __init__(self, instructions: Sequence[Instruction], addresses: Mapping[int, int]) -> None:
        words = [word for instruction in instructions for word in encode(instruction, addresses)]
        self._words = np.array([0, *words, 0], np.int64)
        self._failed = self._words.data
        self._run = partial(program_runner(), ctypes.c_void_p(self._words.ctypes.data))

    def run(self) -> None:
        """Runs the instructions once. It raises `IndexOutOfRange` if a kernel met a bad index."""
        self._run()
        if self._failed[0]:
            self._failed[0] = 0
            raise IndexOutOfRange

    def repeat(self, times: int) -> None:
        """Runs the instructions this many times, in a native loop."""
        # After a failure, the native loop skips every instruction, so the last run still reports it.
        program_repeater()(ctypes.c_void_p(self._words.ctypes.data), times - 1)
        self.run()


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
