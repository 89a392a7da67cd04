"""The elementwise functions as scalar expressions, with NumPy's answers for special values.

Each takes operands in the dtype that NumPy's loop has, but for 16-bit floats, which are float32.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from hal.dtypes import BOOL, BYTE, FLOAT32, FLOATS, INT64, UINT64, DType
from hal.ir.scalars import Expr, constant, maximum, minimum, variable, where


class Function(NamedTuple):
    """A node's detail. Its inputs are named by their positions."""

    name: str
    expr: Expr


def computed(dtype: DType) -> DType:
    return FLOAT32 if dtype in FLOATS and dtype.itemsize == 2 else dtype


def held(dtype: DType) -> DType:
    return BYTE if dtype == BOOL else np.dtype(np.uint16) if computed(dtype) != dtype else dtype


def _rounded(x: Expr, dtype: DType) -> Expr:
    """After every step, so that a value is the same whether or not it passes through memory."""
    if computed(dtype) == dtype:
        return x
    return Expr("widen", FLOAT32, (Expr("narrow", held(dtype), (x,), dtype),), dtype)


def _c(name: str) -> Callable[..., Expr]:
    return lambda *args: Expr("call", args[0].dtype, args, name)


def _is_float(x: Expr) -> bool:
    return x.dtype.kind == "f"


def _xor(x: Expr, y: Expr | int) -> Expr:
    return Expr("xor", x.dtype, (x, y if isinstance(y, Expr) else constant(y, x.dtype)))


def _bits(x: Expr) -> Expr:
    return x.view(f"i{x.dtype.itemsize}")


def _sign_bit(x: Expr) -> int:
    return -(1 << 8 * x.dtype.itemsize - 1)


def _negative(x: Expr) -> Expr:
    return _xor(_bits(x), _sign_bit(x)).view(x.dtype) if _is_float(x) else 0 - x


def _abs(x: Expr) -> Expr:
    if _is_float(x):
        return (_bits(x) & ~_sign_bit(x)).view(x.dtype)
    return where(x < 0, 0 - x, x) if x.dtype.kind == "i" else x


def _copysign(x: Expr, y: Expr) -> Expr:
    return (_bits(_abs(x)) | _bits(y) & _sign_bit(x)).view(x.dtype)


def _sign(x: Expr) -> Expr:
    zero = constant(0, x.dtype)
    rest = where(x.is_nan(), x, zero) if _is_float(x) else zero
    return where(x > 0, 1, rest if x.dtype.kind == "u" else where(x < 0, -1, rest))


def _invert(x: Expr) -> Expr:
    return _xor(x, True if x.dtype == BOOL else np.array(-1).astype(x.dtype).item())


def _divmod(x: Expr, y: Expr) -> tuple[Expr, Expr]:
    if _is_float(x):
        rest = _c("fmod")(x, y)
        wraps = rest.differs(0) & _xor(y < 0, rest < 0)
        whole = (x - rest) / y - wraps.astype(x.dtype)
        floor, zero = _c("floor")(whole), constant(0, x.dtype)
        floor = where(whole - floor > 0.5, floor + 1, floor)
        floor = where(y.equals(0), x / y, where(whole.equals(0), _copysign(zero, x / y), floor))
        return floor, where(rest.equals(0), _copysign(zero, y), where(wraps, rest + y, rest))
    signed = x.dtype.kind == "i"
    divisor = where(y.equals(0) | y.equals(-1) if signed else y.equals(0), 1, y)
    whole = Expr("quotient", x.dtype, (x, divisor))
    rest = x - whole * divisor
    if signed:
        wraps = rest.differs(0) & _xor(y < 0, rest < 0)
        whole = where(y.equals(-1), 0 - x, whole - wraps.astype(x.dtype))
        rest = where(wraps, rest + y, rest)
    return where(y.equals(0), 0, whole), rest


def _pow(x: Expr, y: Expr) -> Expr:
    if _is_float(x):
        return _c("pow")(x, y)
    # An odd number's power repeats, and an even one's vanishes, within the bits of `y`.
    total, square = constant(1, x.dtype), x
    for bit in range(8 * x.dtype.itemsize):
        total, square = where((y >> bit & 1).equals(0), total, total * square), square * square
    return where((y < 0) & _abs(x).differs(1), 0, total) if x.dtype.kind == "i" else total


def _shift(x: Expr, y: Expr, left: bool) -> Expr:
    bits = 8 * x.dtype.itemsize
    inside = y.astype(f"u{x.dtype.itemsize}") < bits
    if not left and x.dtype.kind == "i":
        return x >> where(inside, y, bits - 1)
    return where(inside, x << (y & bits - 1) if left else x >> (y & bits - 1), 0)


def _logaddexp(x: Expr, y: Expr) -> Expr:
    rest = _c("log1p")(_c("exp")(_negative(_abs(x - y))))
    return where(x.equals(y), x + math.log(2), maximum(x, y) + rest)


def _sigmoid(x: Expr) -> Expr:
    small = _c("exp")(_negative(_abs(x)))
    return where(x < 0, small, 1) / (small + 1)


def _nextafter(x: Expr, y: Expr, dtype: DType) -> Expr:
    def bits_of(x: Expr) -> Expr:
        return _bits(x if dtype == x.dtype else Expr("narrow", held(dtype), (x,), dtype))

    bits = bits_of(x)
    bits = where(_xor(x < y, x < 0), bits + 1, bits - 1)
    bits = where(x.equals(0), bits_of(y) & _sign_bit(bits) | 1, bits)
    near = bits.view(held(dtype))
    near = near if dtype == x.dtype else Expr("widen", FLOAT32, (near,), dtype)
    return where(x.is_nan() | y.is_nan(), x + y, where(x.equals(y), y, near))


def _compared(compare: Callable[[Expr, Expr], Expr]) -> Callable[[Expr, Expr], Expr]:
    """Exact also for an int64 and a uint64."""

    def apply(x: Expr, y: Expr) -> Expr:
        if x.dtype == y.dtype:
            return compare(x, y)
        zero = constant(0, INT64)
        signed, unsigned = (
            (x if x.dtype == INT64 else y),
            compare(x.astype(UINT64), y.astype(UINT64)),
        )
        return where(signed < 0, compare(x, zero) if x is signed else compare(zero, y), unsigned)

    return apply


def _hypot(x: Expr, y: Expr) -> Expr:
    """It never exceeds the sum, though CUDA's rounds the largest float up to infinity."""
    found, most = _c("hypot")(x, y), _abs(x) + _abs(y)
    return where(most < found, most, found)


def _truths(apply: Callable[..., Expr]) -> Callable[..., Expr]:
    return lambda *args: apply(*(x if x.dtype == BOOL else x.differs(0) for x in args))


def _or_of_bools(apply: Callable[..., Expr], of_bools: Callable[..., Expr]) -> Callable[..., Expr]:
    return lambda x, y: (of_bools if x.dtype == BOOL else apply)(x, y)


def _whole(name: str) -> Callable[[Expr], Expr]:
    return lambda x: _c(name)(x) if _is_float(x) else x


def _test(holds: Callable[[Expr], Expr], of_integers: bool) -> Callable[[Expr], Expr]:
    return lambda x: holds(x) if _is_float(x) else constant(of_integers, BOOL)


_MAXIMUM, _MINIMUM = _or_of_bools(maximum, operator.or_), _or_of_bools(minimum, operator.and_)
_OF_C = "sqrt exp expm1 log log1p log2 log10 sin cos tan asin acos atan atan2 sinh cosh tanh"
COSTLY = frozenset(f"{_OF_C} asinh acosh atanh hypot erf".split())

DEFINITIONS: dict[str, Callable[..., Expr]] = {
    **{name: _c(name) for name in COSTLY},
    "hypot": _hypot,
    "add": _or_of_bools(Expr.__add__, operator.or_),
    "subtract": Expr.__sub__,
    "multiply": _or_of_bools(Expr.__mul__, operator.and_),
    "divide": Expr.__truediv__,
    "floor_divide": lambda x, y: _divmod(x, y)[0],
    "remainder": lambda x, y: _divmod(x, y)[1],
    "pow": _pow,
    "pow -1": lambda x, y: 1 / x,
    "pow 0.5": lambda x, y: _c("sqrt")(x),
    "pow 2": lambda x, y: x * x,
    "pow 3": lambda x, y: x * x * x,
    "negative": _negative,
    "positive": lambda x: x,
    "abs": _abs,
    "sign": _sign,
    "square": lambda x: x * x,
    "reciprocal": lambda x: (
        1 / x if _is_float(x) else where(_abs(x).equals(1), x, constant(0, x.dtype))
    ),
    "rsqrt": lambda x: 1 / _c("sqrt")(x),
    "sigmoid": _sigmoid,
    "logaddexp": _logaddexp,
    "copysign": _copysign,
    **{name: _whole(name) for name in ("floor", "ceil", "trunc")},
    "round": _whole("rint"),
    "maximum": _MAXIMUM,
    "minimum": _MINIMUM,
    "clip": lambda x, low, high: _MINIMUM(_MAXIMUM(x, low), high),
    "where": where,
    "chain": lambda grad, slope: where(grad.equals(0), 0, grad * slope),
    "equal": _compared(Expr.equals),
    "not_equal": _compared(Expr.differs),
    "less": _compared(Expr.__lt__),
    "less_equal": _compared(Expr.__le__),
    "greater": _compared(Expr.__gt__),
    "greater_equal": _compared(Expr.__ge__),
    "isnan": _test(Expr.is_nan, False),
    "isinf": _test(lambda x: _abs(x).equals(np.inf), False),
    "isfinite": _test(lambda x: _abs(x) < np.inf, True),
    "signbit": lambda x: _bits(x) < 0,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": _xor,
    "bitwise_invert": _invert,
    "bitwise_left_shift": lambda x, y: _shift(x, y, left=True),
    "bitwise_right_shift": lambda x, y: _shift(x, y, left=False),
    "logical_and": _truths(operator.and_),
    "logical_or": _truths(operator.or_),
    "logical_xor": _truths(_xor),
    "logical_not": _truths(_invert),
}
# Their result is one that the operands' dtype holds.
_EXACT = ("negative", "positive", "abs", "sign", "copysign", "maximum", "minimum", "clip", "where")


@cache
def function(name: str, operands: tuple[DType, ...], result: DType) -> Function:
    inputs = [variable(str(i), computed(dtype)) for i, dtype in enumerate(operands)]
    if name == "nextafter":
        return Function(name, _nextafter(inputs[0], inputs[1], result))
    expr = DEFINITIONS[name](*inputs)
    return Function(name, expr if name in _EXACT else _rounded(expr, result))


@cache
def conversion(source: DType, target: DType, rounds: bool = True) -> Function:
    x: Any = variable("0", computed(source))
    if target == BOOL:
        x = x if source == BOOL else x.differs(0)
    elif _is_float(x) and target.kind in "iu":
        low, high = np.iinfo(target).min, np.iinfo(target).max
        inside = (x > low) & (x < high + 1)  # a float holds both bounds exactly
        ends = where(x > 0, high, where(x < 0, low, constant(0, target)))
        x = where(inside, where(inside, x, 0).astype(target), ends)
    elif source == np.float64 and computed(target) != target:
        x = _towards_odd(x)
    else:
        x = x.astype(computed(target))
    return Function("astype", _rounded(x, target) if rounds else x)


def _towards_odd(x: Expr) -> Expr:
    """A float32 that rounds to 16 bits as `x` does."""
    near = x.astype(FLOAT32)
    back, bits = near.astype(x.dtype), _bits(near)
    odd = where(_abs(back) > _abs(x), bits - 1, bits) | 1
    return where(back.equals(x) | x.is_nan(), near, odd.view(FLOAT32))
