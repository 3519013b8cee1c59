"""Writes numbers, casts and capture's element-wise formulas as C expressions."""

import math
from typing import Any

import numpy as np

from reinforge.capture.kernels.formulas import FORMULAS
from reinforge.capture.kernels.language import Number, Value

C_TYPES = {
    "float32": "float",
    "int64": "int64_t",
    "int32": "int32_t",
    "int16": "int16_t",
    "int8": "int8_t",
    "uint8": "uint8_t",
    "bool": "uint8_t",
}
# These are by the name of LLVM's instruction, which is how a `Value` asks for them.
_OPERATORS = {"fadd": "+", "fsub": "-", "fmul": "*", "fdiv": "/", "sdiv": "/", "and_": "&", "or_": "|", "xor": "^"}
_WRAPPING_OPERATORS = {"add": "+", "sub": "-", "mul": "*"}


def literal(number: Any, dtype: str) -> str:
    """Returns a C constant that is exactly this number in this dtype."""
    if dtype == "bool":
        return str(int(bool(number)))
    if dtype != "float32":
        # C reads a negative constant as the negation of a positive one, which the lowest does not have.
        return "INT64_MIN" if number == -(2**63) else str(int(number))
    if math.isnan(number):
        return "NAN"
    if math.isinf(number):
        return "INFINITY" if number > 0 else "-INFINITY"
    return f"{np.float32(number)!s}f"


class Expression(Value):
    """A value whose operations write C where those of its base class emit LLVM, so the same formulas serve both."""

    def __init__(self, text: str, dtype: str) -> None:
        self.text = text
        self.dtype = dtype
        self.is_float = dtype == "float32"
        self.raw = self
        # Since this is not LLVM's float32, functions like `exp` call the C library and not their own series.
        self.element = self.type = None

    def _new(self, text: str) -> "Expression":
        return Expression(text, self.dtype)

    def like(self, number: Number) -> "Expression":
        if isinstance(number, Value):
            assert isinstance(number, Expression)
            return number
        return self._new(literal(number, self.dtype))

    def apply(self, instruction: str, *arguments: Any) -> "Expression":
        if instruction == "select":
            if_true, if_false = arguments
            return Expression(f"({self.text} ? {if_true.text} : {if_false.text})", if_true.dtype)
        if instruction == "fneg":
            return self._new(f"(-{self.text})")
        if instruction == "neg":
            return self.like(0).apply("sub", self)
        (other,) = arguments
        if instruction in _WRAPPING_OPERATORS:
            # A signed overflow is undefined in C, and an input could cause one.
            operator = _WRAPPING_OPERATORS[instruction]
            return self._new(f"(int64_t)((uint64_t){self.text} {operator} (uint64_t){other.text})")
        return self._new(f"({self.text} {_OPERATORS[instruction]} {other.text})")

    def _compare(self, operator: str, other: Number) -> "Expression":
        return Expression(f"({self.text} {operator} {self.like(other).text})", "bool")

    def is_nan(self) -> "Expression":
        if self.is_float:
            return self._compare("!=", self)
        return Expression("0", "bool")

    def muladd(self, factor: Number, term: Number) -> Value:
        return self * factor + term

    def intrinsic(self, name: str, *others: Number) -> "Expression":
        arguments = ", ".join(self.like(value).text for value in (self, *others))
        return self._new(f"{name}f({arguments})")

    def libm(self, name: str, *others: Value) -> "Expression":
        return self.intrinsic(name, *others)


def _cast(source: str, target: str) -> str:
    if target == "bool":
        return "x != 0"
    converted = f"({C_TYPES[target]})x"
    if source != "float32":
        return converted
    # Converting NaN, or a float beyond the type's range, is undefined in C.
    limits = np.iinfo(target)
    return f"x >= {literal(limits.min, source)} && x < {literal(limits.max + 1, source)} ? {converted} : 0"


def define_function(kernel: str) -> str:
    """Returns a C function that computes one element of an element-wise kernel, and has the kernel's name."""
    name, _, dtype = kernel.rpartition("_")
    result = dtype
    if name.startswith("copy_"):
        source = name.removeprefix("copy_")
        parameters = [Expression("x", source)]
        body = _cast(source, dtype)
    else:
        formula = FORMULAS[name]
        parameters = [Expression(it, "bool" if it == "mask" else dtype) for it in formula.parameters]
        body = formula.compute(*parameters).raw.text
        if formula.is_predicate:
            result = "bool"
    declared = ", ".join(f"{C_TYPES[parameter.dtype]} {parameter.text}" for parameter in parameters)
    return f"static inline {C_TYPES[result]} {kernel}({declared}) {{\n    return {body};\n}}"
