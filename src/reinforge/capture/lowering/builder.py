"""The table of lowering rules, and the builder with which they emit instructions.

A rule takes the builder and the operation's arguments, with operands in place of tensors. It returns the result, which
the builder moves to where PyTorch put it, or None if it wrote `builder.out` itself. One rule serves all of an
operation's overloads and its in-place form.
"""

import inspect
import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, TypeVar

import torch

from reinforge.capture.kernels.formulas import FORMULAS
from reinforge.capture.kernels.language import SIZES
from reinforge.capture.operands import Call, Entry, Instruction, Operand, broadcast, coalesce
from reinforge.capture.tracer import Recording

Source = Operand | float
Rule = TypeVar("Rule", bound=Callable[..., Any])

RULES: dict[str, Callable[..., Any]] = {}
DTYPE_NAMES: dict[torch.dtype, str] = {getattr(torch, name): name for name in SIZES}
# Longer float32 sums are taken in blocks, which bounds their rounding error.
_LONGEST_SUM = 4096
_SUM_BLOCK = 1024
_TAKE_EMPTY = "cat", "native_batch_norm", "native_batch_norm_backward"


class Unsupported(Exception):
    """No kernel fits these arguments, so the operation stays a PyTorch call."""


def lowers(*names: str) -> Callable[[Rule], Rule]:
    """Returns a decorator that registers a rule for the operations with these names."""

    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def require(condition: object) -> None:
    """Raises `Unsupported` unless the condition holds, so that the operation stays a PyTorch call."""
    if not condition:
        raise Unsupported


def widened(dtype: torch.dtype) -> torch.dtype:
    """Returns the dtype in which arithmetic on `dtype` is done."""
    if dtype.is_floating_point:
        return dtype
    return torch.int64


@cache
def rule_name(function: Any) -> str:
    """Returns an operation's key in `RULES`, which all its overloads and its in-place form share."""
    name: str = function.overloadpacket.__name__.removesuffix("_")
    if function.namespace == "aten":
        return name
    return f"{function.namespace}.{name}"


_signature_of = cache(inspect.signature)


def _bind(rule: Callable[..., Any], *args: Any, **kwargs: Any) -> inspect.BoundArguments:
    """Binds a rule's arguments. A rare overload may have arguments that the rule does not take, and is unsupported.

    Binding before the call tells that case from a TypeError inside the rule, which is a bug and must not be hidden.
    """
    try:
        return _signature_of(rule).bind(*args, **kwargs)
    except TypeError:
        raise Unsupported from None


def lower(recording: Recording) -> "Builder":
    """Returns a builder that holds the entries and the literals of a recording's tape."""
    builder = Builder(recording)
    for call in recording.calls:
        builder.add(call)
    return builder


class Builder:
    """Collects a tape's entries.

    While a rule runs, `out` is its result's operand and `dtype` the dtype to compute in.
    """

    out: Operand
    dtype: torch.dtype

    def __init__(self, recording: Recording) -> None:
        self.entries: list[Entry] = []
        self.literals = dict(recording.literals)
        self._buffer_count = recording.buffer_count
        self._numbers: dict[tuple[str, torch.dtype], Operand] = {}

    def add(self, call: Call) -> None:
        """Adds the instructions that a call's rule emits, or the call itself if no rule fits."""
        start = len(self.entries)
        first_temporary: float = self._buffer_count
        try:
            rule = RULES.get(rule_name(call.function))
            if rule is None or any(operand.dtype not in DTYPE_NAMES for operand in (*call.reads, *call.writes)):
                raise Unsupported
            targets = [result for result in call.results if result is not None] or list(call.writes[:1])
            if not any(target.size for target in targets):
                return
            require(all(operand.size for operand in (*call.reads, *targets)) or rule_name(call.function) in _TAKE_EMPTY)
            self.out = targets[0]
            self.dtype = widened(targets[0].dtype)
            options = {name: value for name, value in call.kwargs.items() if name != "out"}
            bound = _bind(rule, self, *call.args, **options)
            results = rule(*bound.args, **bound.kwargs)
            if results is None:
                return
            if not isinstance(results, list):
                results = [results]
            if len(targets) > 1:
                # The last instruction may serve several results, so none of them takes over its output.
                first_temporary = math.inf
            for target, result in zip(targets, results, strict=False):
                self._move(target, result, first_temporary)
        except Unsupported:
            self.entries[start:] = [call]

    def _move(self, target: Operand, result: Source, first_temporary: float) -> None:
        """Copies `result` to `target` or, where possible, makes the instruction that computed it write
        there directly.
        """
        last = self.entries[-1] if self.entries else None
        if isinstance(result, Operand) and result.buffer >= first_temporary and isinstance(last, Instruction):
            written = last.writes[0]
            is_map = is_elementwise(last) and written == result.unsqueeze(-1)
            if is_map and (result.shape, result.dtype) == (target.shape, target.dtype):
                self.entries[-1] = last._replace(writes=(target.unsqueeze(-1),))
                return
            is_whole = written.buffer == result.buffer and written.offset == result.offset and written.end == result.end
            if is_whole and result.has_layout_of(target) and all(read.buffer != target.buffer for read in last.reads):
                moved = written._replace(buffer=target.buffer, offset=target.offset)
                self.entries[-1] = last._replace(writes=(moved,))
                return
        self.copy(target, result)

    def new(self, shape: Sequence[int], dtype: torch.dtype) -> Operand:
        """Returns a dense operand in a new temporary buffer."""
        self._buffer_count += 1
        return Operand.dense(self._buffer_count - 1, dtype, shape)

    def literal(self, values: torch.Tensor) -> Operand:
        """Returns an operand that holds these constant values."""
        operand = self.new(values.shape, values.dtype)
        self.literals[operand.buffer] = values.numpy().tobytes()
        return operand

    def cast(self, source: Source, dtype: torch.dtype) -> Operand:
        """Returns an operand or a Python number as an operand of this dtype. It copies only if it must."""
        require(dtype in DTYPE_NAMES and not isinstance(source, complex))
        if not isinstance(source, Operand):
            key = repr(source), dtype
            if key not in self._numbers:
                if isinstance(source, float):
                    exact = torch.float64
                else:
                    exact = torch.int64
                self._numbers[key] = self.literal(torch.tensor(source, dtype=exact).to(dtype))
            return self._numbers[key]
        if source.dtype == dtype:
            return source
        return self.dense(source, dtype)

    def dense(self, source: Operand, dtype: torch.dtype | None = None) -> Operand:
        """Returns a contiguous copy of `source`."""
        copy = self.new(source.shape, dtype or source.dtype)
        self.copy(copy, source)
        return copy

    def emit(self, kernel: str, writes: Sequence[Operand], reads: Sequence[Operand]) -> None:
        """Adds an instruction whose operands broadcast against each other, with depth as their last axis."""
        shape = broadcast([operand.shape for operand in (*writes, *reads)])
        if 0 not in shape:
            expanded = [tuple([operand.expand(shape) for operand in operands]) for operands in (writes, reads)]
            self.entries.append(Instruction(kernel, expanded[0], expanded[1]))

    def copy(self, target: Operand, source: Source) -> None:
        """Emits a copy, which broadcasts `source` and converts it to the target's dtype."""
        if not isinstance(source, Operand):
            source = self.cast(source, target.dtype)
        if source != target:
            kernel = f"copy_{DTYPE_NAMES[source.dtype]}_{DTYPE_NAMES[target.dtype]}"
            self.emit(kernel, [target.unsqueeze(-1)], [source.unsqueeze(-1)])

    def map(self, name: str, *sources: Source, dtype: torch.dtype | None = None) -> Operand:
        """Applies an element-wise formula in `dtype`, which by default is that of the operation's result."""
        formula = FORMULAS[name]
        dtype = dtype or self.dtype
        require(DTYPE_NAMES[dtype] in formula.dtypes)
        reads = [
            self.cast(source, torch.bool if parameter == "mask" else dtype)
            for source, parameter in zip(sources, formula.parameters, strict=True)
        ]
        result = self.new(broadcast([read.shape for read in reads]), torch.bool if formula.is_predicate else dtype)
        self.emit(f"{name}_{DTYPE_NAMES[dtype]}", [result.unsqueeze(-1)], [read.unsqueeze(-1) for read in reads])
        return result

    def reduce(self, name: str, sources: Sequence[Operand], axes: Sequence[int]) -> Operand:
        """Applies "sum", "amax" or "amin" to one source, or "dot" to two. The reduced axes stay, with size 1."""
        shape = broadcast([source.shape for source in sources])
        kept = [axis for axis in range(len(shape)) if axis not in axes]
        sources = [source.expand(shape) for source in sources]
        reduced = coalesce(sources, axes) or [(1, (0,) * len(sources))]
        sizes = [*(shape[axis] for axis in kept), *(size for size, _ in reversed(reduced))]
        views = [
            source.view(sizes, [*source.permute(kept).strides, *(strides[index] for _, strides in reversed(reduced))])
            for index, source in enumerate(sources)
        ]
        for _ in reduced:
            views = [self._reduce_last(name, views)]
            if name == "dot":
                name = "sum"
        result = views[0]
        for axis in sorted(axes):
            result = result.unsqueeze(axis)
        return result

    def _reduce_last(self, name: str, sources: Sequence[Operand]) -> Operand:
        *shape, depth = sources[0].shape
        dtype = sources[0].dtype
        if depth == 1 and len(sources) == 1:
            return sources[0].select(-1, 0)
        if depth > _LONGEST_SUM and dtype == torch.float32:
            blocks, rest = divmod(depth, _SUM_BLOCK)
            partial = self.new((blocks + (rest > 0), *shape), dtype).move_last(0)
            for first, count, length in ((0, blocks, _SUM_BLOCK), (blocks, 1, rest)):
                parts = []
                for source in sources:
                    *outer, stride = source.strides
                    block = stride * _SUM_BLOCK
                    parts.append(source.view((*shape, count, length), (*outer, block, stride), first * block))
                self.emit(f"{name}_float32", [partial.narrow(-1, first, count).unsqueeze(-1)], parts)
            return self._reduce_last("sum" if name == "dot" else name, [partial])
        result = self.new(shape, dtype)
        self.emit(f"{name}_{DTYPE_NAMES[dtype]}", [result.unsqueeze(-1)], sources)
        return result


def is_elementwise(instruction: Instruction) -> bool:
    """Returns whether each element of the result depends only on the same element of the operands."""
    return instruction.kernel.startswith("copy_") or instruction.kernel.rpartition("_")[0] in FORMULAS
