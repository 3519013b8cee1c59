"""Translates the syntax tree of a Python loop into the kernels' language."""

import ast
import inspect
import operator
import textwrap
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from reinforge.capture.kernels.arrays import NativeArray
from reinforge.capture.kernels.formulas import floor_divide
from reinforge.capture.kernels.language import BIT, FLOAT64, INT64, POINTER, Function, Value, Variable, where
from reinforge.capture.kernels.maps import convert

Kind = type | tuple[np.dtype[Any], int]
"""The type of a number, or an array's dtype and number of axes."""

OUT_OF_RANGE = -(2**63)
"""What a native loop returns if it met a bad index."""

_SCALARS = {int: INT64, bool: INT64, float: FLOAT64}


_OPERATORS: dict[type, Callable[[Value, Value], Value]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: lambda a, b: _as_float(a) / _as_float(b),
    ast.FloorDiv: floor_divide,
    ast.Mod: lambda a, b: a - floor_divide(a, b) * b,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: Value.equals,
    ast.NotEq: Value.differs,
}
_FUNCTIONS: dict[str, Callable[..., Value]] = {
    "min": lambda a, b: where(b < a, b, a),
    "max": lambda a, b: where(b > a, b, a),
    "abs": abs,
    "exp": lambda x: _as_float(x).libm("exp"),
    "float": lambda x: _as_float(x),
    "int": lambda x: convert(_dtype_of(x), "int64", x),
}


def _dtype_of(x: Value) -> str:
    if x.element == BIT:
        return "bool"
    return "float64" if x.is_float else "int64"


def _as_float(x: Value) -> Value:
    return convert(_dtype_of(x), "float64", x)


def _promoted(*values: Value) -> list[Value]:
    dtype = "float64" if any(value.is_float for value in values) else "int64"
    return [convert(_dtype_of(value), dtype, value) for value in values]


def constants_of(function: Any) -> dict[str, float]:
    """Returns the numbers of its module that a function names."""
    found = {name: function.__globals__.get(name) for name in function.__code__.co_names}
    return {name: value for name, value in found.items() if isinstance(value, int | float)}


def translate(function: Any, kinds: Sequence[Kind]) -> Any:
    """Returns an LLVM module with the function, under the name "loop", for arguments of these kinds."""
    (definition,) = ast.parse(textwrap.dedent(inspect.getsource(function))).body
    assert isinstance(definition, ast.FunctionDef)
    module = ir.Module("loop")
    parameters = [POINTER if isinstance(kind, tuple) else _SCALARS[kind] for kind in kinds]
    with Function(module, "loop", parameters, INT64) as code:
        translator = _Translator(code, constants_of(function))
        for parameter, kind, argument in zip(definition.args.args, kinds, code.arguments, strict=True):
            if isinstance(kind, tuple):
                translator.arrays[parameter.arg] = NativeArray(argument, *kind)
            else:
                translator.variables[parameter.arg] = Variable(argument)
        translator.run(definition.body)
    return module


class _Translator:
    def __init__(self, code: Function, constants: dict[str, float]) -> None:
        self._code = code
        self._constants = constants
        self.arrays: dict[str, NativeArray] = {}
        self.variables: dict[str, Variable] = {}
        # The blocks to which `continue` and `break` jump, for each loop that is open.
        self._loops: list[tuple[Any, Any]] = []

    def run(self, statements: Sequence[ast.stmt]) -> None:
        for statement in statements:
            self._execute(statement)

    def _execute(self, statement: ast.stmt) -> None:
        builder = self._code.builder
        match statement:
            case ast.Expr(ast.Constant()):
                pass  # The docstring.
            case ast.Assign([target], value):
                self._assign(target, self._value(value))
            case ast.AugAssign(target, op, value):
                self._assign(target, self._value(ast.BinOp(target, op, value)))
            case ast.If(test, body, otherwise):
                self._branch(test, lambda: self.run(body), lambda: self.run(otherwise))
            case ast.While(test, body, []):
                self._repeat(lambda: self._truth(test), lambda: self.run(body))
            case ast.For(target, ast.Call(ast.Name("range"), bounds), body, []):
                self._count(target, [self._value(bound) for bound in bounds], body)
            case ast.Continue():
                builder.branch(self._loops[-1][0])
            case ast.Break():
                builder.branch(self._loops[-1][1])
            case ast.Return(None):
                builder.ret(INT64(0))
            case ast.Return(ast.expr() as value):
                builder.ret(_promoted(self._value(value))[0].raw)
            case _:
                raise SyntaxError(f"a compiled loop cannot have `{ast.unparse(statement)}`")
        if builder.block.is_terminated:
            # Whatever follows a jump is never reached, but needs a block to stand in.
            builder.position_at_end(builder.append_basic_block())

    def _branch(self, test: ast.expr, if_true: Callable[[], None], if_false: Callable[[], None]) -> None:
        with self._code.builder.if_else(self._truth(test).raw) as (then, otherwise):
            with then:
                if_true()
            with otherwise:
                if_false()

    def _repeat(self, goes_on: Callable[[], Value], body: Callable[[], None]) -> None:
        with self._code.forever() as after:
            self._loops.append((self._code.builder.block, after))
            self._code.leave_if(~goes_on(), after)
            body()
            self._loops.pop()

    def _count(self, target: ast.expr, bounds: list[Value], statements: Sequence[ast.stmt]) -> None:
        if len(bounds) == 1:
            bounds = [self._code.constant(0), *bounds]
        start, stop, step, *_ = [*bounds, self._code.constant(1)]
        counter = Variable(start)

        def body() -> None:
            self._assign(target, counter.get())
            counter.set(counter.get() + step)
            self.run(statements)

        self._repeat(lambda: where(step > 0, counter.get() < stop, counter.get() > stop), body)

    def _assign(self, target: ast.expr, value: Value) -> None:
        match target:
            case ast.Name(name) if name not in self.variables:
                self.variables[name] = Variable(value)
            case ast.Name(name):
                wanted = _dtype_of(self.variables[name].get())
                if value.is_float and wanted != "float64":
                    raise TypeError(f"{name} began as an integer, and cannot become a float")
                self.variables[name].set(convert(_dtype_of(value), wanted, value))
            case ast.Subscript(ast.Name(name), index):
                array = self.arrays[name]
                self._locate(array, index).store(convert(_dtype_of(value), array.dtype, value))
            case _:
                raise SyntaxError(f"a compiled loop cannot assign to `{ast.unparse(target)}`")

    def _locate(self, array: NativeArray, index: ast.expr) -> Value:
        indices = index.elts if isinstance(index, ast.Tuple) else [index]
        address = array.address
        for along, size, stride in zip(indices, array.shape, array.strides, strict=True):
            place = self._value(along)
            place = where(place < 0, place + size, place)
            with self._code.when((place < 0) | (place >= size)):
                self._code.builder.ret(INT64(OUT_OF_RANGE))
            address = address + place * stride
        return address

    def _truth(self, expression: ast.expr) -> Value:
        value = self._value(expression)
        return convert(_dtype_of(value), "bool", value)

    def _number(self, number: float) -> Value:
        return self._code.constant(number, "float64" if isinstance(number, float) else "int64")

    def _value(self, expression: ast.expr) -> Value:
        match expression:
            case ast.Constant(int() | float() as number):
                return self._number(number)
            case ast.Name(name) if name in self.variables:
                return self.variables[name].get()
            case ast.Name(name):
                return self._number(self._constants[name])
            case ast.Call(ast.Name("len"), [ast.Name(name)]):
                return self.arrays[name].shape[0]
            case ast.Subscript(ast.Attribute(ast.Name(name), "shape"), ast.Constant(int(axis))):
                return self.arrays[name].shape[axis]
            case ast.Subscript(ast.Name(name), index):
                return self._element(self.arrays[name], index)
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](*_promoted(self._value(left), self._value(right)))
            case ast.UnaryOp(ast.USub(), operand):
                return -_promoted(self._value(operand))[0]
            case ast.UnaryOp(ast.Not(), operand):
                return ~self._truth(operand)
            case ast.BoolOp(op, operands):
                return self._short_circuit(operands, goes_on_if=isinstance(op, ast.And))
            case ast.Call(ast.Name(name), arguments) if name in _FUNCTIONS:
                return _FUNCTIONS[name](*_promoted(*map(self._value, arguments)))
        raise SyntaxError(f"a compiled loop cannot have `{ast.unparse(expression)}`")

    def _element(self, array: NativeArray, index: ast.expr) -> Value:
        stored = self._locate(array, index).load(array.dtype)
        if array.dtype == "bool":
            return stored
        return convert(array.dtype, "float64" if stored.is_float else "int64", stored)

    def _short_circuit(self, operands: Sequence[ast.expr], goes_on_if: bool) -> Value:
        result = Variable(self._truth(operands[0]))
        for operand in operands[1:]:
            with self._code.when(result.get() if goes_on_if else ~result.get()):
                result.set(self._truth(operand))
        return result.get()
