"""Replays a function on a GPU as a CUDA graph, and checks it against eager PyTorch as a tape is checked."""

from collections.abc import Sequence
from time import perf_counter
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from reinforge.capture.checks import CHANGED, REPLACED, exceeds_rounding
from reinforge.capture.cuda import TOO_LARGE, Function, NotReplayable, capture_graph
from reinforge.capture.spot_checks import SpotChecked
from reinforge.capture.tracer import READS_VALUES, mutated_by, unvalidated
from reinforge.capture.watch import watch

aten = torch.ops.aten


def _key(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


class EagerRun(TorchDispatchMode):
    """A record of one eager run: its operations with their Python arguments, and the old values of what it changed."""

    def __init__(self, function: Function, inputs: Sequence[Tensor], device: torch.device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.operations: list[str] = []
        self._changed: dict[tuple[Any, ...], tuple[Tensor, Tensor]] = {}
        self.shared: dict[int, torch.UntypedStorage] = {}
        """The memory of the tensors that the function closes over."""
        self.fallback_reason: str | None = None
        self._device = device
        self._generators = [torch.default_generator, *torch.cuda.default_generators[device.index or 0 :][:1]]
        self._random = [generator.get_state() for generator in self._generators]
        self._has_drawn = False
        self._own: dict[int, StorageWeakRef] = {}
        for tensor in inputs:
            self._adopt(tensor)
        # What an operation on the GPU leaves on the host, such as the seed of attention's dropout, is no constant.
        self._from_device: set[int] = set()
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
        if func is aten.lift_fresh.default:
            self._adopt(args[0])
        storages = [value.untyped_storage() for value in flat if isinstance(value, Tensor)]
        # cuDNN points a new tensor at the storage of a recurrent layer's weights, which does not make them its own.
        storages += [value for value in flat if isinstance(value, torch.UntypedStorage)]
        given = {storage._cdata: storage for storage in storages}
        self.shared |= {key: storage for key, storage in given.items() if key not in self._own}
        self._has_drawn |= torch.Tag.nondeterministic_seeded in func.tags or func.namespace != "aten"
        if any(map(self._is_kept_on_host, flat)):
            self.fallback_reason = self.fallback_reason or "it uses a tensor on the host. A buffer can be captured"
        shown = [self._shown(value) for value in flat]
        self.operations.append(f"{func}{shown}")
        for tensor in mutated_by(func, args, kwargs):
            if _key(tensor) not in self._own:
                self._note_change(tensor.detach())
        result = func(*args, **kwargs)
        self.fallback_reason = self.fallback_reason or self._fallback_reason(func, args, flat, result)
        is_on_device = any(isinstance(value, Tensor) and value.device.type == self._device.type for value in flat)
        for tensor in torch.utils._pytree.tree_leaves(result):
            if isinstance(tensor, Tensor) and tensor.layout == torch.strided and _key(tensor) not in given:
                self._adopt(tensor)
                if is_on_device:
                    self._from_device.add(_key(tensor))
        return result

    def _adopt(self, tensor: Tensor) -> None:
        # A weak reference keeps the storage's identity from being reused, but lets its memory go.
        self._own[_key(tensor)] = StorageWeakRef(tensor.untyped_storage())  # type: ignore[no-untyped-call]

    def _is_kept_on_host(self, value: Any) -> bool:
        """A graph would hold such a tensor's value as a constant, and miss a change in place."""
        return isinstance(value, Tensor) and value.device.type != self._device.type and _key(value) not in self._own

    def _note_change(self, tensor: Tensor) -> None:
        place = tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
        if place not in self._changed:
            self._changed[place] = tensor, tensor.clone()

    def _shown(self, argument: Any) -> Any:
        """Returns the part of an argument that a CUDA graph holds as a constant."""
        if isinstance(argument, torch.UntypedStorage):
            return argument.nbytes()
        if not isinstance(argument, Tensor):
            return argument
        if argument.device.type == self._device.type or _key(argument) in self._from_device:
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

    @property
    def changed(self) -> list[Tensor]:
        """The tensors that the run changed in place, other than its own."""
        return [tensor for tensor, _ in self._changed.values()]

    def undo(self) -> None:
        """Puts the tensors that the run changed, and the random generators, back as they were before it."""
        for tensor, before in reversed(self._changed.values()):
            tensor.copy_(before)
        # Other threads may use the generators, so they are rewound only if this function does too.
        if self._has_drawn:
            for generator, state in zip(self._generators, self._random, strict=True):
                generator.set_state(state)


def _differs(replayed: Tensor, eager: Tensor) -> bool:
    # Nearly all tensors agree so closely that they need not be fetched from the GPU.
    if torch.allclose(replayed, eager, rtol=1e-3, atol=1e-5):
        return False
    return bool(exceeds_rounding(replayed.double().numpy(force=True), eager.double().numpy(force=True)))


class Graph(SpotChecked):
    """A function captured as a CUDA graph. Capturing and checking leave every tensor and random state as they were."""

    def __init__(self, function: Function, inputs: Sequence[Tensor], device: torch.device, first: EagerRun) -> None:
        """Captures the function. `first` is an eager run on the same inputs, whose effects are then undone."""
        super().__init__()
        self._function = function
        self._device = device
        self._inputs = [tensor.clone() for tensor in inputs]
        self._operations = first.operations
        # The graph has only their addresses, so it must keep them from being freed.
        self._shared = first.shared
        self.has_moved = watch(self._shared.values())
        try:
            # A check will hold such a copy, so it must count when the capture asks whether memory suffices.
            _copy = [tensor.clone() for tensor in first.changed]
            with unvalidated():
                self._replay, self._outputs = capture_graph(function, self._inputs, device)
        except torch.OutOfMemoryError:
            raise NotReplayable(TOO_LARGE) from None
        finally:
            first.undo()

    def run(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Replays the graph on inputs from any device."""
        for target, tensor in zip(self._inputs, inputs, strict=True):
            target.copy_(tensor, non_blocking=True)
        self._replay()
        return [output.clone() for output in self._outputs]

    def check(self, inputs: Sequence[Tensor], growth: int, most_mismatches: int) -> list[Tensor]:
        """Replays the graph, and compares that with an eager run. If it raises, the state is unchanged."""
        started = perf_counter()
        copies = [torch.empty_like(own).copy_(tensor) for own, tensor in zip(self._inputs, inputs, strict=True)]
        eager = EagerRun(self._function, copies, self._device)
        expected = [*eager.outputs, *(tensor.clone() for tensor in eager.changed)]
        eager.undo()
        if eager.operations != self._operations:
            raise NotReplayable(CHANGED)
        if eager.shared.keys() != self._shared.keys():
            raise NotReplayable(REPLACED)
        outputs = self.run(inputs)
        self.note_check(differs=any(map(_differs, [*outputs, *eager.changed], expected)))
        if not self.mismatches:
            self.plan_next(started, growth)
        if self.mismatches >= most_mismatches:
            eager.undo()
            raise NotReplayable("its results differ between the CUDA graph and eager PyTorch")
        return outputs
