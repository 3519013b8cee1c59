"""Replay on a GPU, as a CUDA graph, with checks against eager PyTorch like a tape's."""

import gc
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from reinforge.capture.checks import exceeds_rounding
from reinforge.capture.recorder import mutated_by, unvalidated

Function = Callable[..., Sequence[Tensor]]
_WARM_UP_RUNS = 2


class NotReplayable(Exception):
    """The message completes "because ..."."""


class _Watched(TorchDispatchMode):
    """One eager run: its operations with their Python arguments, and what it changed, as that was before."""

    def __init__(self, function: Function, inputs: Sequence[Tensor], device: torch.device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.operations: list[str] = []
        self.changed: list[tuple[Tensor, Tensor]] = []
        self.obstacle: str | None = None
        self._device = device
        self._generators = [torch.default_generator, *torch.cuda.default_generators[device.index or 0 :][:1]]
        self._random = [generator.get_state() for generator in self._generators]
        # Holding each storage keeps its identity from being reused.
        self._own = {it.untyped_storage()._cdata: it for it in inputs}
        with unvalidated(), self:
            self.outputs = [output.detach().clone() for output in function(*inputs)]
        self._own.clear()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        flat = torch.utils._pytree.tree_leaves((args, kwargs))
        given = {it.untyped_storage()._cdata for it in flat if isinstance(it, Tensor)}
        # A tensor on the host goes into a graph as a constant, like a Python number.
        shown = [
            (it.shape if it.device.type == self._device.type else it.tolist()) if isinstance(it, Tensor) else it
            for it in flat
        ]
        self.operations.append(f"{func}{shown}")
        for tensor in mutated_by(func, args, kwargs):
            if tensor.untyped_storage()._cdata not in self._own:
                self.changed.append((tensor.detach(), tensor.detach().clone()))
        result = func(*args, **kwargs)
        places = {it.device.type for it in (*flat, result) if isinstance(it, Tensor) and it.ndim}
        if torch.Tag.data_dependent_output in func.tags and self._device.type in {it.device.type for it in flat[:1]}:
            self.obstacle = "it reads a tensor's value in Python, as .item(), float() or an `if` does"
        elif len(places) > 1:
            self.obstacle = "it copies between the host and the GPU"
        for tensor in torch.utils._pytree.tree_leaves(result):
            if isinstance(tensor, Tensor) and (key := tensor.untyped_storage()._cdata) not in given:
                self._own[key] = tensor
        return result

    def state(self) -> list[Tensor]:
        return [tensor.clone() for tensor, _ in self.changed]

    def undo(self) -> None:
        for tensor, before in reversed(self.changed):
            tensor.copy_(before)
        for generator, state in zip(self._generators, self._random, strict=True):
            generator.set_state(state)


def _capture(function: Function, inputs: Sequence[Tensor]) -> tuple[Callable[[], None], Sequence[Tensor]]:
    """A function that replays it, and the tensors in which each replay leaves the outputs."""
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()  # type: ignore[no-untyped-call]
    main, collecting = torch.cuda.current_stream(), gc.isenabled()
    side.wait_stream(main)
    with torch.cuda.stream(side):
        for _ in range(_WARM_UP_RUNS):
            function(*inputs)
    main.wait_stream(side)
    # Freeing an older graph in the middle of a capture would spoil it.
    gc.disable()
    try:
        with torch.cuda.graph(graph):
            outputs = [output.detach() for output in function(*inputs)]
    finally:
        torch.cuda.set_stream(main)
        if collecting:
            gc.enable()
    return graph.replay, outputs


class Graph:
    """Capturing and checking leave every tensor and random state as they were. Calls 2, 4, 8, ... are checked."""

    def __init__(self, function: Function, inputs: Sequence[Tensor], device: torch.device) -> None:
        self._function, self._device = function, device
        self._inputs = [tensor.clone() for tensor in inputs]
        self._calls, self._next_check, self._strikes = 0, 2, 0
        first = _Watched(function, inputs, device)
        self._operations = first.operations
        try:
            if first.obstacle:
                raise NotReplayable(first.obstacle)
            with unvalidated():
                self._replay, self._outputs = _capture(function, self._inputs)
        except RuntimeError as error:
            raise NotReplayable(f"it cannot be a CUDA graph: {str(error).splitlines()[0]}") from None
        finally:
            first.undo()

    def _run(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        for target, tensor in zip(self._inputs, inputs, strict=True):
            target.copy_(tensor)
        self._replay()
        return [output.clone() for output in self._outputs]

    def __call__(self, inputs: Sequence[Tensor], strikes: int) -> list[Tensor]:
        """Raises, with nothing changed, once `strikes` checks in a row have failed."""
        self._calls += 1
        if self._calls < self._next_check:
            return self._run(inputs)
        eager = _Watched(self._function, [tensor.clone() for tensor in inputs], self._device)
        expected = [*eager.outputs, *eager.state()]
        eager.undo()
        if eager.operations != self._operations:
            raise NotReplayable("it depends on a Python value that changed")
        outputs = self._run(inputs)
        pairs = zip([*outputs, *eager.state()], expected, strict=True)
        differs = any(exceeds_rounding(*(it.double().numpy(force=True) for it in pair)) for pair in pairs)
        self._strikes, self._next_check = (self._strikes + 1, 0) if differs else (0, 2 * self._calls)
        if self._strikes >= strikes:
            eager.undo()
            raise NotReplayable("its results differ between the CUDA graph and eager PyTorch")
        return outputs
