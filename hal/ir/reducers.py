"""The pooling modes. Every backend, the kit and the bindings read these records."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from hal.dtypes import BOOL, FLOATS, INT64, REAL, UINT64, DType
from hal.ir.records import Fold, Gradient, Reducer, Rows, Sequence, State
from hal.ir.scalars import (
    Expr,
    clip,
    constant,
    exp,
    fold,
    identity,
    log,
    quick_div,
    quick_inverse,
    quick_max,
    quick_min,
    sqrt,
    where,
)

REDUCERS: dict[str, Reducer] = {}

SPREADS: dict[str, Callable[[Sequence], Expr]] = {
    "first": lambda s: where(s.row.equals(s.first_row), s.grad, 0),
    "last": lambda s: where(s.row.equals(s.last_row), s.grad, 0),
    "index": lambda s: where(s.row.equals(s.winner), s.grad, 0),
    "scale": lambda s: s.grad * s.x,
}
"""The modes of the kernel `sequence_pool_grad` that are no reducer's."""


def sum_dtype(dtype: DType) -> DType:
    return {"b": INT64, "i": INT64, "u": UINT64}.get(dtype.kind, dtype)


def _widened(x: Expr) -> Expr:
    return x.astype(sum_dtype(x.dtype))


def _number(s: Sequence) -> Expr:
    return s.state[0]


# Sums

_SUM = Fold.of("add", _widened)

REDUCERS["sum"] = Reducer(
    takes=REAL,
    gives=sum_dtype,
    fold=_SUM,
    finish=_number,
    empty=0,
    reference=lambda rows: rows.sum(0),
    gradient=Gradient(lambda s: s.grad, lambda rows: 1),
)
REDUCERS["mean"] = Reducer(
    takes=FLOATS,
    fold=_SUM,
    finish=lambda s: s.state[0] / s.length,
    empty=0,
    reference=lambda rows: rows.mean(0),
    gradient=Gradient(lambda s: quick_div(s.grad, s.length), lambda rows: 1 / len(rows)),
)
REDUCERS["sqrt"] = Reducer(
    takes=FLOATS,
    fold=_SUM,
    finish=lambda s: s.state[0] / sqrt(s.length),
    empty=0,
    reference=lambda rows: rows.sum(0) / len(rows) ** 0.5,
    gradient=Gradient(lambda s: quick_div(s.grad, sqrt(s.length)), lambda rows: len(rows) ** -0.5),
)


# Extremes


def _extreme(op: str, beats: Callable[[Expr, Expr], Expr]) -> Reducer:
    def lift(rows: Rows) -> State:
        best = fold(op, rows.x)
        wins = rows.x.equals(best) | rows.x.is_nan()
        return best, rows.top + fold("min", where(wins, rows.position, 2**31 - 1)).astype(INT64)

    def combine(a: State, b: State) -> State:
        (old, old_row), (new, new_row) = a, b
        tie = old.equals(new) | (old.is_nan() & new.is_nan())
        wins = where(tie, new_row < old_row, beats(new, old) | new.is_nan())
        return where(wins, new, old), where(wins, new_row, old_row)

    return Reducer(
        takes=REAL,
        fold=Fold.of(op),
        indexed=Fold(lambda dtype: (identity(op, dtype), 2**63 - 1), lift, combine),
        finish=_number,
        empty=0,
        reference=lambda rows: getattr(rows, op)(0),
    )


REDUCERS["max"] = _extreme("max", lambda new, old: new > old)
REDUCERS["min"] = _extreme("min", lambda new, old: new < old)


# Exponentials. The state is a peak, and the sum of exp(x - peak). The peak is the maximum, kept
# finite: then a column of -inf has the sum 0, and one with +inf the sum +inf, with no branch.


def _lift_exponentials(rows: Rows) -> State:
    largest = float(np.finfo(rows.x.dtype).max)
    peak = clip(fold("quick_max", rows.x), -largest, largest)
    return peak, fold("add", exp(rows.x - peak))


def _combine_exponentials(a: State, b: State) -> State:
    rises, gap = b[0] > a[0], b[0] - a[0]
    lower = where(rises, a[1], b[1]) * exp(where(rises, gap * -1, gap))
    return where(rises, b[0], a[0]), where(rises, b[1], a[1]) + lower


def _softmax_rule(s: Sequence) -> Expr:
    peak, total = s.state
    inverse = where(total.equals(0), 0, where(total.equals(np.inf), np.nan, 1 / total))
    return exp(s.x - peak) * inverse * s.grad


def _log_sum_exp(rows: Any) -> Any:
    top = rows.max(0)
    return np.where(np.isfinite(top), top + np.log(np.exp(rows - top).sum(0)), top)


def _softmax(rows: Any) -> Any:
    top = rows.max(0)
    return np.where(top == -np.inf, 0, np.exp(rows - top) / np.exp(rows - top).sum(0))


_EXPONENTIALS = Fold(lambda d: (np.finfo(d).min, 0), _lift_exponentials, _combine_exponentials)

REDUCERS["logsumexp"] = Reducer(
    takes=FLOATS,
    fold=_EXPONENTIALS,
    finish=lambda s: s.state[0] + log(s.state[1]),
    empty=-np.inf,
    reference=_log_sum_exp,
    gradient=Gradient(_softmax_rule, _softmax, _EXPONENTIALS),
    slack=4,
)


# Products. That of floats is kept as a mantissa and a power of two. A plain one would overflow
# or not by how a device groups the rows, and on its way to 0 crawl through subnormals.

_MOST_POWER = 2**29  # so that two can be added
_MOST_FACTORS = 192  # the product of so many mantissas is within 2**96 of 1


def split(x: Expr) -> State:
    """`x` as m * 2**e, with m within the root of 2 of 1.

    Subnormals give less, and the largest numbers up to 4. 0, inf and NaN stay as they are.
    """
    info, bits = np.finfo(x.dtype), x.view(f"i{x.dtype.itemsize}")
    unit, bias = 1 << info.nmant, info.maxexp - 1
    rounded = (bits + int((2 - 2**0.5) * unit)) & (2 * bias + 1) * unit
    biased = quick_min(rounded, (2 * bias - 1) * unit)
    return x * (2 * bias * unit - biased).view(x.dtype), (biased >> info.nmant) - bias


def scaled(mantissa: Expr, power: Expr) -> Expr:
    """mantissa * 2**power, in two steps, each of which a float can hold."""
    info = np.finfo(mantissa.dtype)
    power = clip(power, -3 * info.maxexp // 2, 3 * info.maxexp // 2)
    for step in (power >> 1, power - (power >> 1)):
        mantissa = mantissa * (step + (info.maxexp - 1) << info.nmant).view(mantissa.dtype)
    return mantissa


def _product_of(x: Expr) -> State:
    factor, power = split(x)
    mantissa, carry = split(fold("mul", factor))
    return mantissa, fold("add", power) + carry


def multiplied(a: State, b: State) -> State:
    if a[0].dtype.kind != "f":
        return (a[0] * b[0],)
    mantissa, carry = split(a[0] * b[0])
    return mantissa, clip(a[1] + b[1] + carry, -_MOST_POWER, _MOST_POWER)


def _factor(x: Expr) -> State:
    """A number that can be divided out, and the zeros and infinities left out of it.

    NaN counts as one of each.
    """
    infinite = (x - x).is_nan()
    zero, sign = x.equals(0) | x.is_nan(), where(x < 0, constant(-1, x.dtype), 1)
    return where(zero | infinite, sign, x), zero.astype(x.dtype), infinite.astype(x.dtype)


def _lift_factors(rows: Rows) -> State:
    factor, zero, infinite = _factor(rows.x)
    return *_product_of(factor), fold("add", zero), fold("add", infinite)


def _product_rule(s: Sequence) -> Expr:
    """`grad` times the product of the other rows, which overflows only if the result does."""
    mantissa, power, zeros, infinities = s.state
    factor, zero, infinite = _factor(s.x)
    (own, own_power), (grad, grad_power) = split(factor), split(s.grad)
    others = quick_div(mantissa, own) * grad
    others = where(zeros > zero, others * 0, others)
    others = where(infinities > infinite, others * np.inf, others)
    return scaled(others, power + grad_power - own_power)


def _other_rows(rows: Any) -> Any:
    def before(rows: Any) -> Any:
        return np.cumprod(np.concatenate([np.ones_like(rows[:1]), rows[:-1]]), 0)

    return before(rows) * before(rows[::-1])[::-1]


def _bounded_products(values: Any) -> Any:
    """Factors whose running product stays in range, and for integers off 0."""
    if values.dtype not in FLOATS:
        return values if values.dtype == BOOL else values | 1
    wide = values.astype(float)
    running = np.copysign(np.exp2(np.round(wide / 2)), wide)
    return running / np.roll(running, 1, 0)


REDUCERS["prod"] = Reducer(
    takes=REAL,
    gives=sum_dtype,
    fold=Fold(
        lambda dtype: (1, 0) if dtype.kind == "f" else (1,),
        lambda rows: (
            _product_of(rows.x) if rows.x.dtype.kind == "f" else (fold("mul", _widened(rows.x)),)
        ),
        multiplied,
        _MOST_FACTORS,
    ),
    finish=lambda s: scaled(*s.state) if len(s.state) == 2 else s.state[0],
    empty=1,
    reference=lambda rows: rows.prod(0),
    gradient=Gradient(
        _product_rule,
        _other_rows,
        Fold(
            lambda dtype: (1, 0, 0, 0),
            _lift_factors,
            lambda a, b: (*multiplied(a, b), a[2] + b[2], a[3] + b[3]),
            _MOST_FACTORS,
        ),
    ),
    sample=_bounded_products,
)


# Variance. The state is the count, the mean, and the sum of squared distances from it. The mean
# is kept as one of the rows and an offset from that, so a large mean is never rounded.


def _lift_moments(rows: Rows) -> State:
    count, pivot = rows.size.astype(rows.x.dtype), where(rows.size > 0, rows.some, 0)
    offset = fold("add", rows.x - pivot) * quick_inverse(quick_max(count, 1))
    distance = rows.x - pivot - offset
    return count, pivot, offset, fold("add", distance * distance)


def _combine_moments(a: State, b: State) -> State:
    count, pivot = a[0] + b[0], where(a[0] > 0, a[1], b[1])
    gap = (b[1] - pivot) + (b[2] - a[2])
    shift = gap * (b[0] * quick_inverse(quick_max(count, 1)))
    # In this order, a side without rows adds 0 however large the gap is.
    return count, pivot, a[2] + shift, a[3] + b[3] + shift * a[0] * gap


def _variance(s: Sequence) -> Expr:
    return quick_div(s.state[3], s.length - s.correction)


def _deviation(s: Sequence) -> Expr:
    """A GPU branches for the root of 0 or NaN, which short sequences often have."""
    variance = _variance(s)
    return where(variance > 0, sqrt(where(variance > 0, variance, 1)), variance)


def _deviation_rule(s: Sequence, divisor: Expr) -> Expr:
    """Where nothing varies, that of `std` is 0, as in PyTorch."""
    scale = where((s.length <= s.correction) | divisor.equals(0), 0, 1 / divisor)
    return where(scale.equals(0), 0, (s.x - s.state[1] - s.state[2]) * scale * s.grad)


def _distances(rows: Any, correction: float) -> Any:
    mean = np.where(np.isfinite(rows).all(0), rows.mean(0), np.nan)
    return (rows - mean) / (len(rows) - correction)


def _std_reference(rows: Any, correction: float) -> Any:
    std = rows.std(0, ddof=correction)
    return np.where(std == 0, 0, _distances(rows, correction) / std)


_MOMENTS = Fold(lambda dtype: (0, 0, 0, 0), _lift_moments, _combine_moments)

REDUCERS["var"] = Reducer(
    takes=FLOATS,
    fold=_MOMENTS,
    finish=_variance,
    empty=0,
    corrected=True,
    reference=lambda rows, correction: rows.var(0, ddof=correction),
    gradient=Gradient(
        lambda s: _deviation_rule(
            s, where(s.state[3].is_nan(), np.nan, (s.length - s.correction) / 2)
        ),
        lambda rows, correction: 2 * _distances(rows, correction),
        _MOMENTS,
        cancels=True,
    ),
)
REDUCERS["std"] = Reducer(
    takes=FLOATS,
    fold=_MOMENTS,
    finish=_deviation,
    empty=0,
    corrected=True,
    reference=lambda rows, correction: rows.std(0, ddof=correction),
    gradient=Gradient(
        lambda s: _deviation_rule(s, (s.length - s.correction) * _deviation(s)),
        _std_reference,
        _MOMENTS,
        cancels=True,
    ),
)


# Truth


def _seen(holds: Callable[[Expr], Expr]) -> Fold:
    """Whether any row is such, in lanes as wide as the rows', which then need no packing."""
    return Fold.of("or", lambda x: holds(x).astype(f"u{x.dtype.itemsize}"))


def _rarely(values: Any) -> Any:
    return np.random.default_rng(0).random(values.shape) < 0.01


REDUCERS["any"] = Reducer(
    takes=REAL,
    gives=lambda dtype: BOOL,
    fold=_seen(lambda x: x.differs(0)),
    finish=lambda s: s.state[0].differs(0),
    empty=False,
    reference=lambda rows: rows.any(0),
    sample=lambda values: values * _rarely(values),
)
REDUCERS["all"] = Reducer(
    takes=REAL,
    gives=lambda dtype: BOOL,
    fold=_seen(lambda x: x.equals(0)),
    finish=lambda s: s.state[0].equals(0),
    empty=True,
    reference=lambda rows: rows.all(0),
    sample=lambda values: np.where(values == 0, np.ones_like(values), values) * ~_rarely(values),
)
