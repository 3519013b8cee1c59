"""The tracer, which runs a function on real tensors and records every operation, including backward passes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributions import Distribution
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from reinforge.capture.operands import Call, Operand

aten = torch.ops.aten
READS_VALUES = "it reads a tensor's value in Python, as .item(), float() or an `if` does"
_EXPORTS = {Tensor.numpy: ".numpy()", Tensor.__array__: ".numpy()", Tensor.tolist: ".tolist()"}
_BATCH_NORMS = (aten.native_batch_norm.default, aten.cudnn_batch_norm.default)
_RECURRENT_LAYERS = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)


def bytes_of(storage: torch.UntypedStorage) -> Tensor:
    """Returns a uint8 tensor that views the whole storage."""
    return torch.empty(0, dtype=torch.uint8).set_(storage)


@dataclass
class Snapshot:
    """Copies of tensor storages and random states, which can be restored later."""

    contents: dict[int, tuple[torch.UntypedStorage, Tensor]] = field(default_factory=dict)
    generators: list[tuple[torch.Generator, Tensor]] = field(default_factory=list)

    def add_storage(self, buffer: int, storage: torch.UntypedStorage) -> None:
        """Keeps a copy of a buffer's storage, unless it has one already."""
        if buffer not in self.contents:
            self.contents[buffer] = storage, bytes_of(storage).clone()

    def add_generator(self, generator: torch.Generator) -> None:
        self.generators.append((generator, generator.get_state()))

    def retake(self) -> "Snapshot":
        """Returns a new snapshot of the same storages and generators, as they are now."""
        return Snapshot(
            {buffer: (storage, bytes_of(storage).clone()) for buffer, (storage, _) in self.contents.items()},
            [(generator, generator.get_state()) for generator, _ in self.generators],
        )

    def restore(self) -> None:
        """Writes the copies back into the storages and generators."""
        for storage, content in self.contents.values():
            bytes_of(storage).copy_(content)
        for generator, state in reversed(self.generators):
            generator.set_state(state)


@dataclass
class Recording:
    """The operations of one run of a function. Buffers are numbered in order, so equal runs give equal recordings."""

    inputs: list[Operand] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    outputs: list[Operand] = field(default_factory=list)
    buffer_count: int = 0
    # Tensors that the function closes over, and the bytes of those it builds from Python numbers.
    shared: dict[int, torch.UntypedStorage] = field(default_factory=dict)
    literals: dict[int, bytes] = field(default_factory=dict)
    # Shared buffers that the function wrapped around NumPy arrays, perhaps anew on every run.
    borrowed: set[int] = field(default_factory=set)
    # The earlier values of everything that the run changed.
    before: Snapshot = field(default_factory=Snapshot)
    # Why the run cannot be replayed, if it cannot.
    fallback_reason: str | None = None


@contextmanager
def unvalidated() -> Iterator[None]:
    """Turns off the argument validation of PyTorch's distributions, which reads tensor values in Python."""
    validated = Distribution._validate_args
    Distribution._validate_args = False
    try:
        yield
    finally:
        Distribution._validate_args = validated


def record(function: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor]) -> tuple[Recording, list[Tensor]]:
    """Runs `function`, and returns its recording and outputs. Its effects stay until `recording.before` is restored."""
    tracer = _Tracer(inputs)
    # One thread is used because PyTorch's threads wait for each other on every small operation, which takes
    # milliseconds if a core is busy.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with unvalidated(), _Interceptor(tracer), tracer:
            outputs = [output.detach().clone(memory_format=torch.contiguous_format) for output in function(*inputs)]
    finally:
        torch.set_num_threads(threads)
    tracer.check_generator()
    tracer.recording.outputs = [tracer.describe(output) for output in outputs]
    tracer.release()
    return tracer.recording, outputs


class _Traits(NamedTuple):
    mutated: tuple[tuple[int, str], ...]
    only_views: bool
    is_pure: bool
    reads_values: bool


@cache
def _traits(function: Any) -> _Traits:
    # Batch normalisation updates its statistics without saying so in its schema.
    undeclared = ("running_mean", "running_var") if function in _BATCH_NORMS else ()
    mutated = tuple(
        (position, argument.name)
        for position, argument in enumerate(function._schema.arguments)
        if argument.name in undeclared or (argument.alias_info is not None and argument.alias_info.is_write)
    )
    tags = function.tags
    return _Traits(
        mutated,
        only_views=function.is_view or torch.Tag.inplace_view in tags or function.namespace == "profiler",
        is_pure=function.namespace == "aten" and torch.Tag.nondeterministic_seeded not in tags,
        reads_values=torch.Tag.data_dependent_output in tags or torch.Tag.dynamic_output_shape in tags,
    )


def _tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


def mutated_by(function: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """Returns the tensors among the arguments that this operation changes in place."""
    arguments = []
    for position, name in _traits(function).mutated:
        if position < len(args):
            arguments.append(args[position])
        else:
            arguments.append(kwargs.get(name))
    return _tensors_in(arguments)


class _Tracer(TorchDispatchMode):
    """A dispatch mode that adds each PyTorch operation to a recording as it runs."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.recording = Recording()
        self._random_state = torch.get_rng_state()
        # Other threads may use PyTorch's generator, so it is neither judged nor rewound unless this function does too.
        self._has_drawn = False
        # Holding every storage keeps its identity from being reused.
        self._buffers: dict[int, tuple[int, torch.UntypedStorage]] = {}
        self._constants: set[int] = set()
        self.recording.inputs = [self.describe(tensor, is_new=True) for tensor in inputs]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Returns False, since PyTorch would import Dynamo in order to skip it, and that takes seconds."""
        return False

    def release(self) -> None:
        """Lets go of every intermediate result at once, and not at the next garbage collection."""
        self._buffers.clear()

    def give_up(self, reason: str) -> None:
        """Notes why the run cannot be replayed. The first reason stays."""
        self.recording.fallback_reason = self.recording.fallback_reason or reason

    def check_generator(self) -> None:
        """Gives up if anything but a recorded operation changed PyTorch's generator, since a replay would miss that."""
        if self._has_drawn and not torch.equal(torch.get_rng_state(), self._random_state):
            self.give_up("it sets PyTorch's random state, as activation checkpointing with dropout does")

    def _next_buffer(self) -> int:
        self.recording.buffer_count += 1
        return self.recording.buffer_count - 1

    def describe(self, tensor: Tensor, is_new: bool = False) -> Operand:
        """Returns the operand for a tensor. A storage not seen before counts as shared, unless it `is_new`."""
        if tensor.layout != torch.strided or not tensor.is_cpu or tensor.is_conj() or tensor.is_neg():
            self.give_up("it uses a tensor that is not a plain dense CPU tensor")
            return Operand(-1, tensor.dtype, 0, (), ())
        storage = tensor.untyped_storage()
        item = tensor.itemsize
        known = self._buffers.get(storage._cdata)
        if known is None:
            known = (self._next_buffer(), storage)
            self._buffers[storage._cdata] = known
            if not is_new:
                self.recording.shared[known[0]] = storage
        strides = tuple([stride * item for stride in tensor.stride()])
        return Operand(known[0], tensor.dtype, int(tensor.storage_offset()) * item, tuple(tensor.shape), strides)

    def _describe_argument(self, value: Any, reads: list[Operand]) -> Any:
        if isinstance(value, Tensor):
            reads.append(self.describe(value))
            return reads[-1]
        if isinstance(value, list | tuple):
            return tuple([self._describe_argument(item, reads) for item in value])
        if isinstance(value, torch.Generator):
            self.recording.before.add_generator(value)
        return value

    def _adopt(self, tensor: Tensor) -> None:
        """Records a tensor that `torch.tensor` or `torch.from_numpy` filled without going through the dispatcher."""
        storage = tensor.untyped_storage()
        if not storage.resizable():
            self.recording.borrowed.add(self.describe(tensor).buffer)
        elif storage._cdata not in self._buffers:
            fresh = self.describe(tensor, is_new=True)
            literal = fresh._replace(buffer=self._next_buffer())
            self.recording.literals[literal.buffer] = bytes_of(storage).clone().numpy().tobytes()
            self.recording.calls.append(Call(aten.clone.default, (literal,), {}, (fresh,), (fresh,), (literal,)))
            self._constants.add(fresh.buffer)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.is_inference_mode_enabled():  # Autograd, which usually expands composite operations, is off.
            with self:
                result = func.decompose(*args, **kwargs)
            if result is not NotImplemented:
                return result
        with torch._C.DisableTorchFunction():
            if func is aten.lift_fresh.default:
                self._adopt(args[0])
            traits = _traits(func)
            if traits.only_views:
                return func(*args, **kwargs)
            return self._run_and_note(func, traits, args, kwargs)

    def _run_and_note(self, func: Any, traits: _Traits, args: Any, kwargs: dict[str, Any]) -> Any:
        reads: list[Operand] = []
        described = self._describe_argument(args, reads)
        named = {name: self._describe_argument(value, reads) for name, value in kwargs.items()}
        mutated = mutated_by(func, args, kwargs)
        for tensor in mutated:
            buffer = self.describe(tensor).buffer
            if buffer in self.recording.shared:
                self.recording.before.add_storage(buffer, self.recording.shared[buffer])

        may_draw = not traits.is_pure and func.namespace != "reinforge"
        if may_draw:
            if not self._has_drawn:
                self.recording.before.generators.append((torch.default_generator, self._random_state))
            self._has_drawn = True
            self.check_generator()
        result = func(*args, **kwargs)
        if may_draw:
            self._random_state = torch.get_rng_state()

        is_constant = traits.is_pure and all(operand.buffer in self._constants for operand in reads)
        if traits.reads_values and not is_constant:
            self._judge_value_dependence(func, reads)
        first_new = self.recording.buffer_count
        if isinstance(result, list | tuple):
            returned = result
        else:
            returned = (result,)
        results = tuple(self.describe(item, is_new=True) if isinstance(item, Tensor) else None for item in returned)
        fresh = (operand for operand in results if operand is not None and operand.buffer >= first_new)
        writes = (*map(self.describe, mutated), *fresh)
        if writes or result is None:  # Otherwise it made a view, or a Python number.
            # An `out=` tensor may have been resized.
            named |= {name: self._describe_argument(kwargs[name], []) for _, name in traits.mutated if name in kwargs}
            self.recording.calls.append(Call(func, described, named, results, writes, tuple(reads)))
            for operand in writes:
                if not is_constant:
                    self._constants.discard(operand.buffer)
                elif operand.buffer >= first_new:
                    self._constants.add(operand.buffer)
        return result

    def _judge_value_dependence(self, func: Any, reads: list[Operand]) -> None:
        if torch.Tag.data_dependent_output in func.tags:
            self.give_up(READS_VALUES)
        elif func is not aten.index.Tensor or any(
            index.dtype in (torch.bool, torch.uint8) and index.buffer not in self._constants for index in reads[1:]
        ):
            self.give_up(f"the shape of the result of {func} depends on the data")


class _Interceptor(TorchFunctionMode):
    """A function mode that catches calls which never reach the dispatcher, or reach it in an unreplayable form."""

    def __init__(self, tracer: _Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _EXPORTS:
            self._tracer.give_up(f"it passes a tensor through Python with {_EXPORTS[func]}")
        elif func is torch.nn.functional.one_hot:
            if len(args) > 1:
                classes = args[1]
            else:
                classes = kwargs.get("num_classes", -1)
            if args and args[0].dtype == torch.int64 and classes > 0:  # The original checks its range with .item().
                return args[0].new_zeros((*args[0].shape, classes)).scatter_(-1, args[0].unsqueeze(-1), 1)
        elif func in _RECURRENT_LAYERS:  # oneDNN would make the layer one opaque operation.
            enabled = torch._C._get_mkldnn_enabled()
            torch._C._set_mkldnn_enabled(False)
            try:
                return func(*args, **kwargs)
            finally:
                torch._C._set_mkldnn_enabled(enabled)
        return func(*args, **kwargs)
