"""A small language for writing kernels, in which running Python code emits LLVM instructions.

Vectors are explicit and no fast-math flag is set. So NaN and infinity behave as in PyTorch, and every sum is taken in
the order written here, whatever the alignment of the data.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

from llvmlite import ir

BIT, BYTE, INT32, INT64 = (ir.IntType(bits) for bits in (1, 8, 32, 64))
FLOAT32 = ir.FloatType()
FLOAT64 = ir.DoubleType()
POINTER = BYTE.as_pointer()
ELEMENTS = {
    "float32": FLOAT32,
    "float64": FLOAT64,
    "int64": INT64,
    "int32": INT32,
    "int16": ir.IntType(16),
    "int8": BYTE,
    "uint8": BYTE,
    "bool": BYTE,
}
C_FUNCTIONS = "atanh", "cos", "erf", "exp", "expm1", "log", "log1p", "pow", "sin", "tanh"
SIZES = {"float32": 4, "float64": 8, "int64": 8, "int32": 4, "int16": 2, "int8": 1, "uint8": 1, "bool": 1}

Number: TypeAlias = "Value | float"


def lanes_of(element: Any, width: int) -> Any:
    """Returns the LLVM type of `width` elements: a vector, or the element's own type if there is one."""
    if width == 1:
        return element
    return ir.VectorType(element, width)


class Value:
    """A number, a vector of numbers or a byte address inside a kernel."""

    def __init__(self, builder: Any, raw: Any) -> None:
        self.builder = builder
        self.raw = raw
        is_vector = isinstance(raw.type, ir.VectorType)
        self.width: int = raw.type.count if is_vector else 1
        self.element = raw.type.element if is_vector else raw.type
        self.is_float = self.element in (FLOAT32, FLOAT64)

    def apply(self, instruction: str, *arguments: Any) -> "Value":
        """Emits the LLVM instruction of this name, with this value as its first operand."""
        return Value(self.builder, getattr(self.builder, instruction)(self.raw, *arguments))

    def like(self, number: Number) -> "Value":
        """Returns a Python number as a constant of this value's type and width. A `Value` stays as it is."""
        if isinstance(number, Value):
            return number
        scalar = ir.Constant(self.element, float(number) if self.is_float else int(number))
        if self.width == 1:
            return Value(self.builder, scalar)
        return Value(self.builder, ir.Constant(self.raw.type, [scalar] * self.width))

    def _binary(self, for_floats: str, for_integers: str, other: Number) -> "Value":
        return self.apply(for_floats if self.is_float else for_integers, self.like(other).raw)

    def _compare(self, operator: str, other: Number) -> "Value":
        if not self.is_float:
            compare = self.builder.icmp_signed
        elif operator == "!=":
            compare = self.builder.fcmp_unordered
        else:
            compare = self.builder.fcmp_ordered
        return Value(self.builder, compare(operator, self.raw, self.like(other).raw))

    def __add__(self, other: Number) -> "Value":
        if self.raw.type == POINTER:
            return self.apply("gep", [other.raw if isinstance(other, Value) else INT64(other)])
        return self._binary("fadd", "add", other)

    def __sub__(self, other: Number) -> "Value":
        return self._binary("fsub", "sub", other)

    def __mul__(self, other: Number) -> "Value":
        return self._binary("fmul", "mul", other)

    def __truediv__(self, other: Number) -> "Value":
        """Divides, rounding towards zero for integers."""
        return self._binary("fdiv", "sdiv", other)

    def __radd__(self, other: float) -> "Value":
        return self + other

    def __rsub__(self, other: float) -> "Value":
        return self.like(other) - self

    def __rmul__(self, other: float) -> "Value":
        return self * other

    def __rtruediv__(self, other: float) -> "Value":
        return self.like(other) / self

    def __neg__(self) -> "Value":
        return self.apply("fneg" if self.is_float else "neg")

    def __abs__(self) -> "Value":
        if self.is_float:
            return self.intrinsic("fabs")
        return where(self < 0, -self, self)

    def __and__(self, other: Number) -> "Value":
        return self.apply("and_", self.like(other).raw)

    def __or__(self, other: Number) -> "Value":
        return self.apply("or_", self.like(other).raw)

    def __xor__(self, other: Number) -> "Value":
        return self.apply("xor", self.like(other).raw)

    def __invert__(self) -> "Value":
        return self ^ -1

    def __lshift__(self, bits: int) -> "Value":
        return self.apply("shl", self.like(bits).raw)

    def __rshift__(self, bits: int) -> "Value":
        """Shifts right and fills with zeros, whatever the sign."""
        return self.apply("lshr", self.like(bits).raw)

    def __lt__(self, other: Number) -> "Value":
        return self._compare("<", other)

    def __le__(self, other: Number) -> "Value":
        return self._compare("<=", other)

    def __gt__(self, other: Number) -> "Value":
        return self._compare(">", other)

    def __ge__(self, other: Number) -> "Value":
        return self._compare(">=", other)

    def equals(self, other: Number) -> "Value":
        return self._compare("==", other)

    def differs(self, other: Number) -> "Value":
        return self._compare("!=", other)

    def is_nan(self) -> "Value":
        return self.differs(self)

    def convert(self, instruction: str, element: Any) -> "Value":
        """Converts each lane to the type `element`, with the LLVM cast of this name."""
        return self.apply(instruction, lanes_of(element, self.width))

    def splat(self, width: int) -> "Value":
        """Returns a vector of `width` copies of this number."""
        if width == 1:
            return self
        first = self.builder.insert_element(ir.VectorType(self.element, width)(ir.Undefined), self.raw, INT32(0))
        return Value(self.builder, first).shuffle([0] * width)

    def shuffle(self, lanes: Sequence[int], other: "Value | None" = None) -> "Value":
        """Returns the chosen SIMD lanes of this vector, where the lanes of `other` are numbered after its own."""
        if len(lanes) == 1:
            return self.apply("extract_element", INT32(lanes[0]))
        return self.apply("shuffle_vector", (other or self).raw, ir.VectorType(INT32, len(lanes))(list(lanes)))

    def intrinsic(self, name: str, *others: Number) -> "Value":
        """Calls the LLVM intrinsic of this name, in its form for this value's type and width."""
        suffix = self.element.intrinsic_name
        if self.width > 1:
            suffix = f"v{self.width}{suffix}"
        return call(f"llvm.{name}.{suffix}", self.raw.type, self, *map(self.like, others))

    def libm(self, name: str, *others: "Value") -> "Value":
        """Calls a function of the C library, which takes one number at a time."""
        assert name in C_FUNCTIONS
        if self.width > 1:
            results = self
            for lane in range(self.width):
                result = self.shuffle([lane]).libm(name, *(other.shuffle([lane]) for other in others))
                results = results.apply("insert_element", result.raw, INT32(lane))
            return results
        if self.element == FLOAT32:
            name += "f"
        return call(name, self.element, self, *others)

    def muladd(self, factor: Number, term: Number) -> "Value":
        """Returns `self * factor + term`, which the processor may compute with one rounding."""
        if self.is_float:
            return self.intrinsic("fmuladd", factor, term)
        return self * factor + term

    def at_most(self, limit: Number) -> "Value":
        return where(self > limit, limit, self)

    def at_least(self, limit: Number) -> "Value":
        return where(self < limit, limit, self)

    def load(self, dtype: str, width: int = 1) -> "Value":
        """Loads `width` adjacent elements from this address, which need not be aligned."""
        pointer = self.builder.bitcast(self.raw, lanes_of(ELEMENTS[dtype], width).as_pointer())
        value = Value(self.builder, self.builder.load(pointer, align=1))
        if dtype == "bool":
            return value.differs(0)
        return value

    def store(self, value: "Value") -> None:
        """Stores a number or a vector at this address. A truth value takes one byte."""
        if value.element == BIT:
            value = value.convert("zext", BYTE)
        raw = value.raw
        self.builder.store(raw, self.builder.bitcast(self.raw, raw.type.as_pointer()), align=1)


def where(condition: Value, if_true: Number, if_false: Number) -> Value:
    """Chooses between two values in each lane. At least one must be a `Value`, which gives the type."""
    model = if_true if isinstance(if_true, Value) else if_false
    assert isinstance(model, Value)
    return condition.apply("select", model.like(if_true).raw, model.like(if_false).raw)


def call(name: str, result: Any, *arguments: Value) -> Value:
    """Calls a function by name, and declares it first if the module does not know it. `result` is an LLVM type."""
    builder = arguments[0].builder
    raws = [argument.raw for argument in arguments]
    callee = builder.module.globals.get(name)
    if callee is None:
        callee = ir.Function(builder.module, ir.FunctionType(result, [raw.type for raw in raws]), name)
    return Value(builder, builder.call(callee, raws))


class Variable:
    """A value that can change from one iteration of a loop to the next."""

    def __init__(self, initial: Value) -> None:
        self._builder = initial.builder
        with self._builder.goto_entry_block():
            self._cell = self._builder.alloca(initial.raw.type)
        self.set(initial)

    def get(self) -> Value:
        return Value(self._builder, self._builder.load(self._cell))

    def set(self, value: Value) -> None:
        self._builder.store(value.raw, self._cell)


class Function:
    """A native function under construction. It ends with its `with` block, where a `result` is zero."""

    def __init__(self, module: Any, name: str, parameters: Sequence[Any], result: Any = None) -> None:
        self._result = result
        function = ir.Function(module, ir.FunctionType(result or ir.VoidType(), parameters), name)
        # The loops are shaped by hand; "optsize" keeps LLVM from unrolling and duplicating them.
        for attribute in ("noinline", "nounwind", "optsize"):
            function.attributes.add(attribute)
        self.builder = ir.IRBuilder(function.append_basic_block())
        body = function.append_basic_block()
        self.builder.branch(body)
        self.builder.position_at_end(body)
        self.arguments = [Value(self.builder, argument) for argument in function.args]

    def __enter__(self) -> "Function":
        return self

    def __exit__(self, *exception: object) -> None:
        if self._result is None:
            self.builder.ret_void()
        else:
            self.builder.ret(self._result(0))

    def constant(self, number: float, dtype: str = "int64", width: int = 1) -> Value:
        return Value(self.builder, lanes_of(ELEMENTS[dtype], width)(None)).like(number)

    def scratch(self, size: int) -> Value:
        """Returns the address of `size` bytes on the stack, aligned to a cache line."""
        with self.builder.goto_entry_block():
            block = self.builder.alloca(BYTE, size)
            block.align = 64
        return Value(self.builder, block)

    def call(self, name: str, *arguments: Value) -> None:
        call(name, ir.VoidType(), *arguments)

    def call_address(self, address: Value, result: Any, *arguments: Value) -> Value:
        raws = [argument.raw for argument in arguments]
        signature = ir.FunctionType(result, [raw.type for raw in raws])
        return Value(self.builder, self.builder.call(self.builder.inttoptr(address.raw, signature.as_pointer()), raws))

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        """Runs the body only if the condition holds when the kernel runs."""
        with self.builder.if_then(condition.raw):
            yield

    def return_if(self, condition: Value) -> None:
        with self.when(condition):
            self.builder.ret_void()

    @contextmanager
    def forever(self) -> Iterator[Any]:
        """Repeats the body. It yields the block after the loop, for `leave_if`."""
        head = self.builder.append_basic_block()
        after = self.builder.append_basic_block()
        self.builder.branch(head)
        self.builder.position_at_end(head)
        yield after
        self.builder.branch(head)
        self.builder.position_at_end(after)

    def leave_if(self, condition: Value, after: Any) -> None:
        with self.when(condition):
            self.builder.branch(after)

    @contextmanager
    def loop(self, stop: Value, start: Number = 0, step: int = 1) -> Iterator[Value]:
        """Runs the body for each index in `range(start, stop, step)`."""
        counter = Variable(stop.like(start))
        with self.forever() as after:
            index = counter.get()
            self.leave_if(index >= stop, after)
            yield index
            counter.set(index + step)

    def cascade(
        self, stop: Value, widths: Sequence[int], vectorise: Value | None = None
    ) -> Iterator[tuple[Value, int]]:
        """Covers `range(stop)` with a loop for each vector width, widest first.

        It yields each loop's index and width.
        """
        start: Number = 0
        for width in widths:
            end = stop & -width
            if width > 1 and vectorise is not None:
                end = where(vectorise, end, 0)
            with self.loop(end, start, width) as index:
                yield index, width
            start = end
