"""Element-wise kernels: one for each formula and dtype, and a copy between every two dtypes."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

from reinforge.capture.kernels.formulas import FORMULAS
from reinforge.capture.kernels.frame import kernel
from reinforge.capture.kernels.language import BYTE, ELEMENTS, INT64, SIZES, Value, where


class Map(NamedTuple):
    """An element-wise kernel."""

    compute: Callable[..., Value]
    dtypes: list[str]
    """That of the result, and then those of the inputs."""
    widths: Sequence[int]


@cache
def all_maps() -> dict[str, Map]:
    """Returns every element-wise kernel and copy, by name."""
    maps = {}
    for name, formula in FORMULAS.items():
        for dtype in formula.dtypes:
            inputs = ["bool" if parameter == "mask" else dtype for parameter in formula.parameters]
            if formula.effort == "scalar" or (formula.effort == "series" and dtype == "float64"):
                widths: Sequence[int] = (1,)
            elif dtype == "float32":
                widths = (16, 8, 1)
            else:
                widths = (8, 1)
            output = "bool" if formula.is_predicate else dtype
            maps[f"{name}_{dtype}"] = Map(formula.compute, [output, *inputs], widths)
    for source in ELEMENTS:
        for target in ELEMENTS:
            if source == target == "float32":
                widths = (32, 8, 1)
            else:
                widths = (8, 1)
            maps[f"copy_{source}_{target}"] = Map(partial(convert, source, target), [target, source], widths)
    return maps


def define(module: Any) -> None:
    """Adds the element-wise kernels and the copies to an LLVM module."""
    for name, definition in all_maps().items():
        _define_map(module, name, *definition)


def convert(source: str, target: str, x: Value) -> Value:
    """Converts a value from one dtype to another, as PyTorch does."""
    if source == target:
        return x
    if target == "bool":
        return x.differs(0)
    element = ELEMENTS[target]
    grows = SIZES[target] > SIZES[source]
    unsigned = source in ("uint8", "bool")
    if target.startswith("float"):
        if x.is_float:
            return x.convert("fpext" if grows else "fptrunc", element)
        return x.convert("uitofp" if unsigned else "sitofp", element)
    if x.is_float:
        # LLVM leaves the conversion of NaN and huge numbers undefined.
        return where(abs(x) < 2.0**63, x, -(2.0**63)).convert("fptosi", INT64).convert("trunc", element)
    if source == "bool":
        x = x.convert("zext", BYTE)
    if not grows:
        return x.convert("trunc", element)
    return x.convert("zext" if unsigned else "sext", element)


def _define_map(
    module: Any, name: str, compute: Callable[..., Value], dtypes: list[str], widths: Sequence[int]
) -> None:
    with kernel(module, name, len(dtypes)) as frame:
        code = frame.code
        out, *arrays = frame.arrays
        inputs = list(zip(arrays, dtypes[1:], strict=True))
        vectorise = out.column_stride.equals(SIZES[dtypes[0]]) & (frame.columns >= 8)
        for array, dtype in inputs:
            vectorise &= array.column_stride.equals(SIZES[dtype]) | array.column_stride.equals(0)

        def sweep(row: Value, starts: list[Value], widths: Sequence[int]) -> None:
            for column, width in code.cascade(frame.columns, widths):
                values = (
                    (start + array.column_stride * column).load(dtype, width)
                    for start, (array, dtype) in zip(starts, inputs, strict=True)
                )
                out.at(row, column).store(compute(*values))

        scalar_rows = frame.rows
        if len(widths) > 1:
            with code.when(vectorise), code.loop(frame.rows) as row:
                starts = []
                for array, dtype in inputs:
                    # A broadcast input is read from a vector of copies, so that one loop serves broadcast and ordinary
                    # inputs.
                    copies = code.scratch(widths[0] * SIZES[dtype])
                    is_broadcast = array.column_stride.equals(0)
                    with code.when(is_broadcast):
                        copies.store(array.at(row).load(dtype).splat(widths[0]))
                    starts.append(where(is_broadcast, copies, array.at(row)))
                sweep(row, starts, widths)
            scalar_rows = where(vectorise, 0, frame.rows)
        with code.loop(scalar_rows) as row:
            sweep(row, [array.at(row) for array in arrays], (1,))
