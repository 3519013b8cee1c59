"""Describes a chain's loop without its addresses and sizes, and writes the code for such a description."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from reinforge.capture.kernels.frame import kernel
from reinforge.capture.kernels.language import BYTE, INT32, SIZES, Function, Value
from reinforge.capture.kernels.maps import all_maps
from reinforge.capture.kernels.reductions import reduced_in_order


class Step(NamedTuple):
    """One instruction of a chain."""

    kernel: str
    arguments: tuple[tuple[int, ...], ...]
    """For each input, the number of its value at each position along the depth. The values are the recipe's inputs,
    and then the results of its steps.
    """


class Recipe(NamedTuple):
    """A loop over rows and columns. Each operand is given by its dtype and its stride along the columns."""

    outputs: tuple[tuple[str, int], ...]
    inputs: tuple[tuple[str, int], ...]
    steps: tuple[Step, ...]
    stored: tuple[int, ...]
    """The number of the value that each output gets."""
    widths: tuple[int, ...]


def _load(address: Value, dtype: str, stride: int, width: int) -> Value:
    if stride == SIZES[dtype] or width == 1:
        return address.load(dtype, width)
    lanes = address.load(dtype).splat(width)
    for lane in range(1, width if stride else 1):
        lanes = lanes.apply("insert_element", (address + lane * stride).load(dtype).raw, INT32(lane))
    return lanes


def _store(address: Value, value: Value, dtype: str, stride: int) -> None:
    if stride == SIZES[dtype] or value.width == 1:
        address.store(value)
        return
    if dtype == "bool":
        value = value.convert("zext", BYTE)
    for lane in range(value.width):
        (address + lane * stride).store(value.shuffle([lane]))


def _result(code: Function, step: Step, values: Sequence[Value]) -> Value:
    arguments = [[values[number] for number in along_depth] for along_depth in step.arguments]
    if step.kernel in all_maps():
        return all_maps()[step.kernel].compute(*(value for (value,) in arguments))
    return reduced_in_order(code, step.kernel, arguments)


def define_loop(module: Any, name: str, recipe: Recipe) -> None:
    """Adds a recipe's kernel to an LLVM module. It loads all inputs of an element before it stores any output."""
    count = len(recipe.outputs)
    with kernel(module, name, count + len(recipe.inputs)) as frame, frame.code.loop(frame.rows) as row:
        starts = [array.address + array.row_stride * row for array in frame.arrays]
        for column, width in frame.code.cascade(frame.columns, recipe.widths):
            values = [
                _load(start + column * stride, dtype, stride, width)
                for start, (dtype, stride) in zip(starts[count:], recipe.inputs, strict=True)
            ]
            for step in recipe.steps:
                values.append(_result(frame.code, step, values))
            for start, (dtype, stride), number in zip(starts, recipe.outputs, recipe.stored, strict=False):
                _store(start + column * stride, values[number], dtype, stride)
