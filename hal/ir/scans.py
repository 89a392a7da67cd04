"""The modes of a scan: the pooling modes' folds, taken row by row, and a linear recurrence."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from hal.dtypes import BOOL, BYTE, FLOATS, INT64, DType
from hal.ir.records import Rows, Sequence, State
from hal.ir.reducers import REDUCERS, multiplied, split
from hal.ir.scalars import Expr, clip, constant, evaluate, variable, where

SCANS = {mode: mode for mode in ("sum", "prod", "max", "min", "logsumexp")}
SCANS["softmax"] = "logsumexp"
"""Each mode of `sequence_scan`, and the pooling mode whose state it keeps."""


class Scan(NamedTuple):
    """A state's parts are the inputs s0, s1... and a row's are `x`, `factor` and `row`."""

    dtype: DType
    """What `x`, `factor` and `initial` are given in, and the first output comes in."""
    start: State
    """The state before a sequence's first row. Only a recurrence's depends on `initial`."""
    step: State
    """The state after one more row."""
    advance: State
    """`step` for a state that reaches back to its sequence's first row, which may need less."""
    combine: State
    """The state of two runs of rows: a0, a1... and then b0, b1..."""
    outputs: State
    """A row's result and any index, of a state and `x`."""


@cache
def scanning(mode: str, dtype: DType, indexed: bool = False) -> Scan:
    """A mode of the kernel `scan_rows`, for `x` of that dtype."""
    real = np.dtype(np.float64 if dtype == np.float64 else np.float32)
    if mode == "recur":
        return _recurrence(real)
    if mode == "rest":
        return _rest(scanning("softmax", dtype))
    reducer = REDUCERS[SCANS[mode]]
    fold, gives = reducer.indexed if indexed else reducer.fold, reducer.gives(dtype)
    if fold is None or dtype not in reducer.takes:
        raise TypeError(f"the mode {mode!r} does not take {dtype}, or gives no index")
    dtype = real if dtype in FLOATS else BYTE if gives == BOOL else gives
    x, zero, one = variable("x", dtype), constant(0, np.int32), constant(1, np.int32)
    lifted = _of_one_row(fold.lift(Rows(x, zero, x, one, variable("row", INT64))))
    numbers = [*fold.start(dtype)]
    if gives == BOOL:
        numbers[0] = min(numbers[0], 1)
    start = tuple(constant(n, part.dtype) for n, part in zip(numbers, lifted, strict=True))
    state, unit = _state("s", start), constant(1, dtype)
    finish: Callable[[Sequence], Expr] = reducer.finish
    if mode == "softmax" and reducer.gradient:  # that is the gradient of logsumexp
        finish = reducer.gradient.rule
    outputs = [finish(Sequence(state, unit, unit, unit, x, *[variable("row", INT64)] * 4))]
    if indexed:
        outputs.append(where(state[-1].equals(start[-1]), -1, state[-1]))
    combine = fold.combine(_state("a", start), _state("b", start))
    step = fold.combine(state, lifted)
    return Scan(dtype, start, step, step, combine, tuple(outputs))


def _rest(softmax: Scan) -> Scan:
    """1 less a row's share, of the state before the row.

    Subtracting would lose a small result. Dividing would miss 1, and a gradient multiplies many.
    """
    peak, total = _state("s", softmax.start)
    after: dict[object, Expr] = {"s0": softmax.step[0], "s1": softmax.step[1]}
    own, of_peak = (evaluate(softmax.outputs[0], after | x, _rebuilt) for x in ({}, {"x": peak}))
    return softmax._replace(outputs=(where(own < 0.5, 1 - own, of_peak * total),))


def _recurrence(real: DType) -> Scan:
    """The state is the factors' product and the value.

    The product keeps its power of two apart: it may well overflow where no value does.
    """
    x, factor, initial = (variable(name, real) for name in ("x", "factor", "initial"))
    start = constant(1, real), constant(0, f"i{real.itemsize}"), initial
    s, a, b = (_state(prefix, start) for prefix in "sab")
    step = *multiplied(s, split(factor)), factor * s[2] + x
    combine = *multiplied(a, b), _times(a[2], b[0], b[1]) + b[2]
    return Scan(real, start, step, (*start[:2], step[2]), combine, s[2:])


def _times(value: Expr, mantissa: Expr, power: Expr) -> Expr:
    """value * mantissa * 2**power, by three factors that a float can hold.

    They do not depend on `value`, so a chain of merges waits only for the products.
    """
    info = np.finfo(value.dtype)
    for first in (True, False, False):
        step = clip(power, 8 - info.maxexp, info.maxexp - 8)
        factor = (step + (info.maxexp - 1) << info.nmant).view(value.dtype)
        value, power = value * (factor * mantissa if first else factor), power - step
    return value


def _state(prefix: str, like: State) -> State:
    return tuple(variable(f"{prefix}{i}", part.dtype) for i, part in enumerate(like))


def _of_one_row(lifted: State) -> State:
    known: dict[object, Expr] = {}
    return tuple(evaluate(part, known, _rebuilt) for part in lifted)


def _rebuilt(expr: Expr, *args: Expr) -> Expr:
    """Of other arguments. A fold is over one row here, and so is its term."""
    return args[0] if expr.op == "fold" else Expr(expr.op, expr.dtype, args, expr.detail)
