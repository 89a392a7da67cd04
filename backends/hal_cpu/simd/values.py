"""Scalars and vectors whose operators emit LLVM instructions."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from llvmlite import ir

DType = np.dtype[Any]
INT64: DType = np.dtype(np.int64)
MASK: DType = np.dtype(np.bool_)


class Target:
    """The function being written. One thread compiles at a time."""

    builder: Any = None
    converts_float16 = False


def llvm_type(dtype: DType, lanes: int = 0) -> Any:
    if dtype.kind == "f":
        item = {2: ir.HalfType, 4: ir.FloatType, 8: ir.DoubleType}[dtype.itemsize]()
    else:
        item = ir.IntType(1 if dtype == MASK else 8 * dtype.itemsize)
    return ir.VectorType(item, lanes) if lanes else item


def call(name: str, result: Any, *args: Any) -> Any:
    module = Target.builder.module
    function = module.globals.get(name) or ir.Function(
        module, ir.FunctionType(result, [arg.type for arg in args]), name
    )
    return Target.builder.call(function, args)


def _arithmetic(floats: str, signed: str, unsigned: str = "") -> Callable[[Value, Any], Value]:
    def operate(self: Value, other: Any) -> Value:
        a, b = alike(self, other)
        name = {"f": floats, "u": unsigned or signed}.get(a.dtype.kind, signed)
        return a.like(getattr(Target.builder, name)(a.ir, b.ir))

    return operate


def _comparison(symbol: str) -> Callable[[Value, Any], Value]:
    def compare(self: Value, other: Any) -> Value:
        a, b = alike(self, other)
        floats = "fcmp_unordered" if symbol == "!=" else "fcmp_ordered"
        name = {"f": floats, "i": "icmp_signed"}.get(a.dtype.kind, "icmp_unsigned")
        return Value(getattr(Target.builder, name)(symbol, a.ir, b.ir), MASK, a.lanes)

    return compare


class Value:
    """A vector of `lanes` numbers, or with no lanes a scalar, which joins any vector."""

    __slots__ = ("dtype", "ir", "lanes")

    def __init__(self, instruction: Any, dtype: DType, lanes: int = 0) -> None:
        self.ir = instruction
        self.dtype = dtype
        self.lanes = lanes

    __add__ = __radd__ = _arithmetic("fadd", "add")
    __mul__ = __rmul__ = _arithmetic("fmul", "mul")
    __sub__ = _arithmetic("fsub", "sub")
    __truediv__ = _arithmetic("fdiv", "")
    __floordiv__ = _arithmetic("", "udiv")  # only counts are divided
    __mod__ = _arithmetic("", "urem")
    __and__ = _arithmetic("", "and_")
    __or__ = _arithmetic("", "or_")
    __lshift__ = _arithmetic("", "shl")
    __rshift__ = _arithmetic("", "ashr", "lshr")
    __lt__ = _comparison("<")
    __le__ = _comparison("<=")
    __gt__ = _comparison(">")
    __ge__ = _comparison(">=")
    equals = _comparison("==")
    differs = _comparison("!=")

    def __bool__(self) -> bool:
        raise TypeError("a Value is not known until the kernel runs; use when, choose or where")

    def __invert__(self) -> Value:
        return self.like(Target.builder.not_(self.ir))

    def like(self, instruction: Any) -> Value:
        return Value(instruction, self.dtype, self.lanes)

    def is_nan(self) -> Value:
        return self.differs(self)

    def sqrt(self) -> Value:
        return self._maths("sqrt")

    def multiply_add(self, factor: Any, term: Any) -> Value:
        """`self * factor + term`, fused where the processor can."""
        return self._maths("fmuladd", alike(self, factor)[1], alike(self, term)[1])

    def to(self, dtype: Any) -> Value:
        """The numbers in another dtype. Floats do not become integers."""
        old, new = self.dtype, np.dtype(dtype)
        wider = new.itemsize > old.itemsize or old == MASK
        if old.kind == "f":
            name = "fpext" if wider else "fptrunc"
        elif new.kind == "f":
            name = "sitofp"
        else:
            name = "trunc" if not wider else "sext" if old.kind == "i" else "zext"
        return self._cast(name, new)

    def view(self, dtype: Any) -> Value:
        return self._cast("bitcast", np.dtype(dtype))

    def pick(self, lanes: Iterable[int]) -> Value:
        """The vector of these lanes. A scalar has lane 0."""
        builder, vector, order = Target.builder, self.ir, list(lanes)
        if not self.lanes:
            vector = builder.insert_element(llvm_type(self.dtype, 1)(None), vector, _I32(0))
        picks = ir.VectorType(_I32, len(order))(order)
        return Value(builder.shuffle_vector(vector, vector, picks), self.dtype, len(order))

    def repeat(self, lanes: int) -> Value:
        """The value over and over, to fill `lanes`."""
        if lanes == self.lanes:
            return self
        return self.pick(lane % (self.lanes or 1) for lane in range(lanes))

    def _cast(self, name: str, dtype: DType) -> Value:
        cast = getattr(Target.builder, name)
        return Value(cast(self.ir, llvm_type(dtype, self.lanes)), dtype, self.lanes)

    def _maths(self, name: str, *others: Value) -> Value:
        suffix = f"{f'v{self.lanes}' if self.lanes else ''}f{8 * self.dtype.itemsize}"
        args = [value.ir for value in (self, *others)]
        return self.like(call(f"llvm.{name}.{suffix}", self.ir.type, *args))


_I32 = ir.IntType(32)


def constant(number: Any, dtype: Any = INT64) -> Value:
    """A scalar, or from a list a vector."""
    dtype = np.dtype(dtype)
    convert = float if dtype.kind == "f" else int
    if isinstance(number, list):
        lanes = len(number)
        return Value(llvm_type(dtype, lanes)([convert(n) for n in number]), dtype, lanes)
    return Value(llvm_type(dtype)(convert(number)), dtype)


def as_value(number: Value | float, dtype: DType = INT64) -> Value:
    return number if isinstance(number, Value) else constant(number, dtype)


def alike(a: Any, b: Any, lanes: int = 0) -> tuple[Value, Value]:
    """Both operands with one dtype and as many lanes."""
    dtype = next((each.dtype for each in (a, b) if isinstance(each, Value)), INT64)
    a, b = as_value(a, dtype), as_value(b, dtype)
    if a.dtype != b.dtype:
        raise TypeError(f"operands of {a.dtype} and {b.dtype}; convert one")
    lanes = max(a.lanes, b.lanes, lanes)
    return a.repeat(lanes), b.repeat(lanes)


def where(condition: Value, a: Any, b: Any) -> Value:
    a, b = alike(a, b, condition.lanes)
    mask = condition.repeat(a.lanes) if condition.lanes else condition
    return a.like(Target.builder.select(mask.ir, a.ir, b.ir))


def maximum(a: Value, b: Any) -> Value:
    """The greater, or `b` if either is NaN."""
    return where(a > b, a, b)


def minimum(a: Value, b: Any) -> Value:
    """The smaller, or `b` if either is NaN."""
    return where(a < b, a, b)
