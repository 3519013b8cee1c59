"""Replays a function on a GPU as a CUDA graph, and checks it against eager PyTorch as a tape is checked."""

import gc
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from reinforge.capture.checks import exceeds_rounding
from reinforge.capture.tracer import READS_VALUES, mutated_by, unvalidated

Function = Callable[..., Sequence[Tensor]]
_WARM_UP_RUNS = 2
aten = torch.ops.aten


class NotReplayable(Exception):
    """A function cannot run as a CUDA graph. The message is a fallback reason, worded to follow "because"."""


class EagerRun(TorchDispatchMode):
    """A record of one eager run: its operations with their Python arguments, and the old values of what it changed."""

    def __init__(self, function: Function, inputs: Sequence[Tensor], device: torch.device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.operations: list[str] = []
        self.changed: list[tuple[Tensor, Tensor]] = []
        self.fallback_reason: str | None = None
        self._device = device
        self._generators = [torch.default_generator, *torch.cuda.default_generators[device.index or 0 :][:1]]
        self._random = [generator.get_state() for generator in self._generators]
        # Holding each storage keeps its identity from being reused.
        self._own = {tensor.untyped_storage()._cdata: tensor for tensor in inputs}
        with unvalidated(), self:
            self.outputs = [output.detach().clone() for output in function(*inputs)]
        self._own.clear()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Returns False, since PyTorch would import Dynamo in order to skip it, and that takes seconds."""
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        flat = torch.utils._pytree.tree_leaves((args, kwargs))
        if any(isinstance(value, Tensor) and value.layout != torch.strided for value in flat):
            self.fallback_reason = self.fallback_reason or "it uses a sparse tensor"
            return func(*args, **kwargs)
        given = {value.untyped_storage()._cdata for value in flat if isinstance(value, Tensor)}
        shown = [self._shown(value) for value in flat]
        self.operations.append(f"{func}{shown}")
        for tensor in mutated_by(func, args, kwargs):
            if tensor.untyped_storage()._cdata not in self._own:
                self.changed.append((tensor.detach(), tensor.detach().clone()))
        result = func(*args, **kwargs)
        self.fallback_reason = self.fallback_reason or self._fallback_reason(func, args, flat, result)
        for tensor in torch.utils._pytree.tree_leaves(result):
            if isinstance(tensor, Tensor) and tensor.layout == torch.strided:
                key = tensor.untyped_storage()._cdata
                if key not in given:
                    self._own[key] = tensor
        return result

    def _shown(self, argument: Any) -> Any:
        """Returns the part of an argument that a CUDA graph holds as a constant."""
        if not isinstance(argument, Tensor):
            return argument
        if argument.device.type == self._device.type:
            return argument.shape
        # A tensor on the host goes into a graph as a constant, like a Python number.
        return argument.tolist()

    def _fallback_reason(self, func: Any, args: Any, flat: list[Any], result: Any) -> str | None:
        """Returns why this operation cannot be part of a CUDA graph, or None.

        A failed capture can leave CUDA unusable, so anything that would wait for the GPU must be found beforehand.
        """
        tensors = [value for value in (*flat, result) if isinstance(value, Tensor)]
        if not any(tensor.device.type == self._device.type for tensor in tensors):
            return None
        if torch.Tag.data_dependent_output in func.tags:
            return READS_VALUES
        is_indexing = func in (aten.index.Tensor, aten.index_put_.default, aten.index_put.default)
        if is_indexing and any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1]):
            return "it indexes with a boolean mask. `torch.where` can be captured"
        if torch.Tag.dynamic_output_shape in func.tags and not is_indexing:
            return f"the shape of the result of {func} depends on the data"
        # A 0-d tensor on the host is passed like a Python number, unless it is being copied.
        is_copy = func in (aten._to_copy.default, aten.copy_.default)
        places = {tensor.device.type for tensor in tensors if tensor.ndim or is_copy}
        if len(places) > 1 or (func is aten.lift_fresh.default and self._device.type != "cpu"):
            return "it copies between the host and the GPU, as torch.tensor() does. A buffer can be captured"
        return None

    def state(self) -> list[Tensor]:
        """Returns a copy of each tensor that the run changed, as it is now."""
        return [tensor.clone() for tensor, _ in self.changed]

    def undo(self) -> None:
        """Puts the tensors that the run changed, and the random generators, back as they were before it."""
        for tensor, before in reversed(self.changed):
            tensor.copy_(before)
        for generator, state in zip(self._generators, self._random, strict=True):
            generator.set_state(state)


class _GraphsOfStream(list[torch.cuda.CUDAGraph]):
    """The CUDA graphs that were captured on one stream.

    They share a cuBLAS workspace, which is freed when any of them is destroyed. PyTorch hands out the same 32 streams
    in turn, so each replay function keeps all graphs of its stream alive.
    """

    def replay(self, index: int) -> None:
        self[index].replay()


_graphs_by_stream: WeakValueDictionary[int, _GraphsOfStream] = WeakValueDictionary()


def _capture(function: Function, inputs: Sequence[Tensor]) -> tuple[Callable[[], None], Sequence[Tensor]]:
    """Captures a CUDA graph. It returns a function that replays the graph, and the tensors that get the outputs."""
    side = torch.cuda.Stream()  # type: ignore[no-untyped-call]
    main = torch.cuda.current_stream()
    collecting = gc.isenabled()
    graphs = _graphs_by_stream.setdefault(side.cuda_stream, _GraphsOfStream())
    graphs.append(torch.cuda.CUDAGraph())
    side.wait_stream(main)
    with torch.cuda.stream(side):
        for _ in range(_WARM_UP_RUNS):
            function(*inputs)
    main.wait_stream(side)
    # The garbage collector could free an older graph in the middle of the capture, which would corrupt it.
    gc.disable()
    try:
        with torch.cuda.graph(graphs[-1], stream=side):
            outputs = [output.detach() for output in function(*inputs)]
    finally:
        torch.cuda.set_stream(main)
        if collecting:
            gc.enable()
    return partial(graphs.replay, len(graphs) - 1), outputs


class Graph:
    """A function captured as a CUDA graph, which is checked against eager PyTorch at calls 2, 4, 8 and so on.

    Capturing and checking leave every tensor and random state as they were.
    """

    def __init__(self, function: Function, inputs: Sequence[Tensor], device: torch.device, first: EagerRun) -> None:
        """Captures the function. `first` is an eager run on the same inputs, whose effects are then undone."""
        self._function = function
        self._device = device
        self._inputs = [tensor.clone() for tensor in inputs]
        self._calls = 0
        self._next_check = 2
        self._mismatches = 0
        self._operations = first.operations
        try:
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

    def __call__(self, inputs: Sequence[Tensor], mismatches: int) -> list[Tensor]:
        """Replays the graph.

        Once `mismatches` checks in a row have failed, it raises and leaves the state unchanged.
        """
        self._calls += 1
        if self._calls < self._next_check:
            return self._run(inputs)
        eager = EagerRun(self._function, [tensor.clone() for tensor in inputs], self._device)
        expected = [*eager.outputs, *eager.state()]
        eager.undo()
        if eager.operations != self._operations:
            raise NotReplayable("it depends on a Python value that changed")
        outputs = self._run(inputs)
        pairs = zip([*outputs, *eager.state()], expected, strict=True)
        differs = any(
            exceeds_rounding(replayed.double().numpy(force=True), wanted.double().numpy(force=True))
            for replayed, wanted in pairs
        )
        if differs:
            self._mismatches += 1
            self._next_check = 0
        else:
            self._mismatches = 0
            self._next_check = 2 * self._calls
        if self._mismatches >= mismatches:
            eager.undo()
            raise NotReplayable("its results differ between the CUDA graph and eager PyTorch")
        return outputs
