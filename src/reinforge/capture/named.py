"""Captured functions whose inputs and outputs have names, and helpers for their padded batches."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from reinforge.capture import CapturedFunction, Engine
from reinforge.capture.tape import Tape
from reinforge.spaces.leaves import Array, Arrays
from reinforge.spaces.ragged import all_padded, is_ragged

Tensors = dict[str, Tensor]


class NamedTape:
    """Replays a tape on named arrays. It looks at neither their shapes nor any guard, which halves a small call."""

    def __init__(self, tape: Tape, inputs: list[str], outputs: list[str]) -> None:
        self._tape = tape
        self._inputs = list(zip(inputs, tape.inputs, strict=True))
        self._outputs = list(zip(outputs, tape.outputs, strict=True))

    def run(self, arrays: Mapping[str, Array]) -> Arrays:
        for name, target in self._inputs:
            target[...] = arrays[name]
        self._tape.replay()
        results = {}
        for name, source in self._outputs:
            results[name] = source.copy()
        return results


class CapturedDictFunction:
    """Captures a function from named tensors to named tensors. Each call passes arrays under the same names.

    It pads the arrays that are ragged.
    """

    def __init__(
        self,
        function: Callable[[Tensors], Tensors],
        name: str,
        engine: Engine,
        device: torch.device,
        reads: Callable[[], Iterable[Any]],
        vigilant: bool = False,
        real_time: bool = False,
    ) -> None:
        self._function = function
        self.inputs: list[str] = []
        self.outputs: list[str] = []
        self._pads = False
        self.positional = CapturedFunction(
            self._positional,
            name=name,
            engine=engine,
            device=device,
            reads=reads,
            vigilant=vigilant,
            real_time=real_time,
        )

    def _positional(self, *tensors: Tensor) -> list[Tensor]:
        outputs = self._function(dict(zip(self.inputs, tensors, strict=True)))
        self.outputs = list(outputs)
        return list(outputs.values())

    def _name_inputs(self, inputs: Mapping[str, Any]) -> None:
        self.inputs = list(inputs)
        self._pads = any(map(is_ragged, inputs.values()))

    def __call__(self, arrays: Mapping[str, Array]) -> Arrays:
        if not self.inputs:
            self._name_inputs(arrays)
        if self._pads:
            arrays = all_padded({name: arrays[name] for name in self.inputs})
        results = self.positional(*map(arrays.__getitem__, self.inputs))
        return dict(zip(self.outputs, results))  # noqa: B905 - a keyword makes zip three times as slow.

    def scan(self, stacks: Mapping[str, Array]) -> Arrays:
        """Calls the function on each entry of the arrays [times, ...], and returns its results as [times, ...]."""
        if not self.inputs:
            self._name_inputs(stacks)
        if self._pads:
            # Each entry is padded to its own longest collection.
            entries = zip(*(stacks[name] for name in self.inputs), strict=True)
            results = [self(dict(zip(self.inputs, entry, strict=True))) for entry in entries]
            return {name: np.stack([result[name] for result in results]) for name in self.outputs}
        outputs = self.positional.scan(*map(stacks.__getitem__, self.inputs))
        return dict(zip(self.outputs, outputs, strict=True))

    def trusted_tape(self, arrays: Mapping[str, Array]) -> NamedTape | None:
        """Returns the tape for arrays of these shapes if it needs no further check. Ragged arrays have none."""
        tape = self.positional.trusted_tape(arrays[name] for name in self.inputs)
        return NamedTape(tape, self.inputs, self.outputs) if tape else None

    def on_device(self, inputs: Mapping[str, Array | Tensor]) -> Tensors:
        """Calls the function and leaves its results on the device, so that nothing waits for a GPU."""
        if not self.inputs:
            self._name_inputs(inputs)
        results = self.positional.on_device(*all_padded({name: inputs[name] for name in self.inputs}).values())
        return dict(zip(self.outputs, results, strict=False))

    def forget(self) -> None:
        """Drops all recordings."""
        self.positional.forget()

    @property
    def engine(self) -> str:
        return self.positional.engine


class Engined(Protocol):
    """Anything that tells whether it runs "captured" or "eager"."""

    @property
    def engine(self) -> str: ...


def engine_of(parts: Iterable[Engined]) -> str:
    """Returns "captured" if every part is, and otherwise "eager"."""
    if all(part.engine == "captured" for part in parts):
        return "captured"
    return "eager"


def to_arrays(tensors: Tensors) -> Arrays:
    """Returns copies of the tensors as arrays."""
    return {name: tensor.numpy(force=True).copy() for name, tensor in tensors.items()}


def power_of_two(count: int) -> int:
    """Returns the size to which a batch of varying size is padded, so that few shapes need capturing."""
    return 1 << max(count - 1, 0).bit_length()


def masked_mean(values: Tensor, valid: Tensor) -> Tensor:
    """Returns the mean over the entries that are not padding."""
    return torch.where(valid, values, 0.0).sum() / valid.float().sum().clamp(min=1)
