"""Writes each of capture's instructions as a nest of C loops.

An instruction's operands all have one shape. Its last axis is the depth, along which a kernel sums, sorts or indexes.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from reinforge.capture.lowering.builder import DTYPE_NAMES, is_elementwise
from reinforge.capture.operands import Instruction, Operand, coalesce
from reinforge.tools.deploy.c.expressions import C_TYPES, literal
from reinforge.tools.deploy.c.listing import NotInC

Lines = list[str]
_Axis = tuple[int, tuple[int, ...]]
"""A size, and the stride of each operand in bytes."""


class Place(NamedTuple):
    """Where a buffer lies: in which C array, and from which element on."""

    array: str
    start: int = 0


def block(opening: str, body: Lines) -> Lines:
    """Returns the lines in braces, after an opening such as `if (...)`."""
    return [f"{opening} {{".lstrip(), *(f"    {line}" for line in body), "}"]


def _loop(counter: str, stop: int, body: Lines, start: int = 0) -> Lines:
    # An `int` has only 16 bits on some microcontrollers.
    return block(f"for (int32_t {counter} = {start}; {counter} < {stop}; {counter}++)", body)


def _times(counter: str, stride: int) -> str:
    if stride == 1:
        return counter
    return f"{stride} * {counter}"


class _Element(NamedTuple):
    """An operand inside the loops: its array, and the terms that add up to its index there."""

    array: str
    terms: list[str]
    depth_stride: int
    dtype: str

    def at(self, depth: str | None = None) -> str:
        """Returns the C for the present element, or for the one at another depth."""
        terms = self.terms
        if depth and self.depth_stride:
            terms = [*terms, _times(depth, self.depth_stride)]
        return f"{self.array}[{' + '.join(terms) or 0}]"


class _Nest:
    """The loops of one instruction. Each pass of the outer loops gives a result, to which the inner ones add."""

    def __init__(self, instruction: Instruction, places: Mapping[int, Place], sums: bool) -> None:
        operands = (*instruction.writes, *instruction.reads)
        out = operands[0]
        self.depth = out.shape[-1]
        axes = range(out.ndim)
        inner: list[_Axis] = []
        if sums:
            outer = coalesce(operands, [axis for axis in axes if out.strides[axis]])
            inner = coalesce(operands, [axis for axis in axes if not out.strides[axis]])
        elif is_elementwise(instruction):
            outer = coalesce(operands, axes)
        else:
            # The axes keep their order, so that the last of a scatter's writes to one place wins.
            longer = [axis for axis in reversed(axes[:-1]) if out.shape[axis] > 1]
            outer = [(out.shape[axis], tuple(operand.strides[axis] for operand in operands)) for axis in longer]
        self._outer = {f"i{number}": axis for number, axis in enumerate(reversed(outer))}
        self._inner = {f"k{number}": axis for number, axis in enumerate(reversed(inner))}
        self.elements = [self._element(operand, index, places) for index, operand in enumerate(operands)]

    def _element(self, operand: Operand, index: int, places: Mapping[int, Place]) -> _Element:
        place = places[operand.buffer]
        item = operand.dtype.itemsize
        start = place.start + operand.offset // item
        terms = [str(start)] if start else []
        for counter, (_, strides) in (self._outer | self._inner).items():
            if strides[index]:
                terms.append(_times(counter, strides[index] // item))
        return _Element(place.array, terms, operand.strides[-1] // item, DTYPE_NAMES[operand.dtype])

    def outer(self, body: Lines) -> Lines:
        if not self._outer and len(body) > 1:
            return block("", body)
        return self._around(self._outer, body)

    def inner(self, body: Lines) -> Lines:
        return self._around(self._inner, body)

    @staticmethod
    def _around(axes: Mapping[str, _Axis], body: Lines) -> Lines:
        for counter, (size, _) in reversed(list(axes.items())):
            body = _loop(counter, size, body)
        return body


def _beats(a: str, operator: str, b: str, dtype: str) -> str:
    """Returns a comparison in which NaN beats every number, as it does when PyTorch searches or sorts."""
    if dtype != "float32":
        return f"{a} {operator} {b}"
    return f"{a} {operator} {b} || ({a} != {a} && {b} == {b})"


class LoopWriter:
    """Writes instructions on buffers at these places, and notes which element-wise `functions` they call."""

    def __init__(self, places: Mapping[int, Place]) -> None:
        self._places = places
        self.functions: set[str] = set()

    def write(self, instruction: Instruction) -> Lines:
        """Returns the statements that carry out an instruction."""
        name = instruction.kernel.rpartition("_")[0]
        sums = name in ("sum", "dot", "amax", "amin", "matmul", "convolve")
        nest = _Nest(instruction, self._places, sums)
        if is_elementwise(instruction):
            body = self._map(instruction.kernel, *nest.elements)
        elif sums:
            body = self._reduce(name, nest, *nest.elements)
        elif name in ("argmax", "argmin"):
            body = _search(name, nest.depth, *nest.elements)
        elif name in ("gather", "scatter", "scatter_add"):
            body = self._index(name, nest.depth, *nest.elements)
        elif name in ("sort", "sort_descending"):
            body = _sort(name, nest.depth, *nest.elements)
        elif name == "cumsum":
            body = self._cumsum(nest.depth, *nest.elements)
        else:
            raise NotInC(f"it uses {name}, for which no C is generated.")
        return nest.outer(body)

    def _call(self, kernel: str, arguments: Sequence[str]) -> str:
        self.functions.add(kernel)
        return f"{kernel}({', '.join(arguments)})"

    def _map(self, kernel: str, out: _Element, *sources: _Element) -> Lines:
        if kernel == f"copy_{out.dtype}_{out.dtype}":
            return [f"{out.at()} = {sources[0].at()};"]
        return [f"{out.at()} = {self._call(kernel, [source.at() for source in sources])};"]

    def _reduce(self, name: str, nest: _Nest, out: _Element, *sources: _Element) -> Lines:
        dtype = out.dtype
        values = [source.at() for source in sources]
        highest = math.inf if dtype == "float32" else 2**63 - 1
        lowest = -math.inf if dtype == "float32" else -(2**63)
        if name in ("matmul", "convolve"):
            initial = values.pop(0)
        else:
            initial = literal({"amax": lowest, "amin": highest}.get(name, 0), dtype)
        if len(values) == 2:
            combined = self._call(f"muladd_{dtype}", [*values, "total"])
        else:
            formula = {"sum": "add", "amax": "maximum", "amin": "minimum"}[name]
            combined = self._call(f"{formula}_{dtype}", ["total", *values])
        return [
            f"{C_TYPES[dtype]} total = {initial};",
            *nest.inner([f"total = {combined};"]),
            f"{out.at()} = total;",
        ]

    def _cumsum(self, depth: int, out: _Element, source: _Element) -> Lines:
        step = [
            f"total = {self._call(f'add_{out.dtype}', ['total', source.at('k')])};",
            f"{out.at('k')} = total;",
        ]
        return [f"{C_TYPES[out.dtype]} total = 0;", *_loop("k", depth, step)]

    def _index(self, name: str, depth: int, out: _Element, source: _Element, indices: _Element) -> Lines:
        if name == "gather":
            statement = f"{out.at()} = {source.at('k')};"
        elif name == "scatter":
            statement = f"{out.at('k')} = {source.at()};"
        else:
            statement = f"{out.at('k')} = {self._call(f'add_{out.dtype}', [out.at('k'), source.at()])};"
        if not (source if name == "gather" else out).depth_stride:
            return [statement]
        # The function cannot fail, but no input may make it reach outside its arrays.
        index = self._call("clamp_int64", [indices.at(), "0", str(depth - 1)])
        return [f"const int32_t k = (int32_t){index};", statement]


def _search(name: str, depth: int, out: _Element, source: _Element) -> Lines:
    beats = _beats("value", ">" if name == "argmax" else "<", "best", source.dtype)
    kind = C_TYPES[source.dtype]
    step = [
        f"const {kind} value = {source.at('k')};",
        *block(f"if ({beats})", ["best = value;", "position = k;"]),
    ]
    return [
        f"{kind} best = {source.at()};",
        "int32_t position = 0;",
        *_loop("k", depth, step, start=1),
        f"{out.at()} = position;",
    ]


def _sort(name: str, depth: int, values: _Element, indices: _Element, source: _Element) -> Lines:
    """Writes a stable insertion sort."""
    previous = values.at("(gap - 1)")
    if name == "sort":
        follows = _beats(previous, ">", "value", source.dtype)
    else:
        follows = _beats("value", ">", previous, source.dtype)
    shift = [f"{element.at('gap')} = {element.at('(gap - 1)')};" for element in (values, indices)]
    step = [
        f"const {C_TYPES[source.dtype]} value = {source.at('k')};",
        "int32_t gap = k;",
        *block(f"for (; gap > 0 && ({follows}); gap--)", shift),
        f"{values.at('gap')} = value;",
        f"{indices.at('gap')} = k;",
    ]
    return _loop("k", depth, step)
