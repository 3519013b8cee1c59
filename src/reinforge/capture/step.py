"""A function of fixed-shape tensors, called with arrays."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from numpy.typing import NDArray
from torch import Tensor

Engine = Literal["auto", "eager", "captured"]
CPU = torch.device("cpu")


class Step:
    def __init__(
        self,
        function: Callable[..., Sequence[Tensor]],
        *,
        name: str,
        engine: Engine = "auto",
        device: torch.device = CPU,
    ) -> None:
        self.name = name
        self.engine: Literal["captured", "eager"] = "eager"
        self._function = function
        self._device = device

    def __call__(self, *arrays: NDArray[Any]) -> tuple[NDArray[Any], ...]:
        outputs = self._function(*(torch.from_numpy(array.copy()).to(self._device) for array in arrays))
        return tuple(output.detach().cpu().numpy().copy() for output in outputs)
