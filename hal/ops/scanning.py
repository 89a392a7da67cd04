"""Operators that carry something along each sequence, from row to row."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from hal import dtypes
from hal.data.tensor import Tensor
from hal.dtypes import INT64
from hal.ir import REDUCERS, SCANS
from hal.ops.batch import Array, Batch, rounded, wide
from hal.ops.call import FLOATS, REAL, Call
from hal.ops.ids import paired, sent_back, shaped
from hal.ops.record import Operator, Result, like

__all__ = ["sequence_recur", "sequence_scan", "sequence_shift"]

_FLOAT32 = np.dtype(np.float32)


def sequence_scan(
    x: Tensor,
    mode: str = "sum",
    reverse: bool = False,
    exclusive: bool = False,
    return_index: bool = False,
) -> Any:
    """The running sum, or other `mode`, down each column of each sequence.

    >>> hal.ops.sequence_scan(hal.ragged([[1, 2, 3], [], [4, 5]])).tolist()
    [[1, 3, 6], [], [4, 9]]
    """
    call = Call("sequence_scan", x)
    level = call.innermost(x.lod)
    call.choice(mode, SCANS, "mode")
    reverse, exclusive = call.flag(reverse, "reverse"), call.flag(exclusive, "exclusive")
    reducer = REDUCERS[SCANS[mode]]
    call.needs(x, REAL if INT64 in reducer.takes else FLOATS, f"for {mode!r}, x")
    if call.flag(return_index, "return_index") and reducer.indexed is None:
        raise ValueError(f"sequence_scan: return_index is for 'max' and 'min', not {mode!r}")
    how = "rest" if exclusive and mode == "softmax" else mode, reverse, exclusive
    index = call.new(x.shape, x.lod, INT64) if return_index else None
    out = call.new(x.shape, x.lod, reducer.gives(x.dtype))
    call.run("scan_rows", x, level.on(call.place), *how, None, None, index, out)
    if index is None:
        return out
    return out, index if index.nbytes else call.vouch(index)


def _scan_result(a: Any) -> Any:
    gives = REDUCERS[SCANS.get(a.mode, "max")].gives
    out = Result(a.x.shape, gives(a.x.dtype), a.x.lod)
    return (out, out._replace(dtype=INT64)) if a.return_index else out


_RUNNING: dict[str, Any] = {"sum": np.add, "prod": np.multiply, "max": np.maximum}
_RUNNING |= {"min": np.minimum, "logsumexp": np.logaddexp, "softmax": np.logaddexp}


def _identity(mode: str, dtype: Any) -> Any:
    if mode in ("sum", "prod"):
        return int(mode == "prod")
    if dtype.kind == "b":
        return mode == "min"
    if dtype.kind in "iu":
        return np.iinfo(dtype).max if mode == "min" else np.iinfo(dtype).min
    return np.inf if mode == "min" else -np.inf


def _scan_loop(a: Any) -> Any:
    dtype, out = a.x.values.dtype, wide(a.x)
    index, way = np.empty(out.shape, np.int64), -1 if a.reverse else 1
    for span in a.x.spans():
        rows, winners = out[span][::way], index[span][::way]
        if not len(rows):
            continue
        found = _RUNNING[a.mode].accumulate(rows, 0)
        if a.mode == "softmax":
            held = np.insert(found[:-1], 0, -np.inf, 0) if a.exclusive else rows
            shares = np.where(found == np.inf, np.nan, np.exp(held - found))
            rows[:] = np.where(found == -np.inf, a.exclusive, shares)
            continue
        if a.return_index:
            winners[:] = _winners(rows, found, np.arange(span.start, span.stop)[::way], a.reverse)
        rows[:] = found
        if a.exclusive:
            rows[1:], winners[1:] = found[:-1], winners[:-1].copy()
            rows[0], winners[0] = _identity(a.mode, dtype), -1
    values = Batch(out.astype(REDUCERS[SCANS[a.mode]].gives(dtype)), a.x.lod)
    return (values, Batch(index, a.x.lod)) if a.return_index else values


def _winners(rows: Array, best: Array, numbers: Array, reverse: bool) -> Array:
    """Ties go to the lowest row: backwards that is the last to be met, and else the first."""
    numbers = numbers.reshape(-1, *[1] * (rows.ndim - 1))
    if reverse:
        wins = (rows == best) | (rows != rows)
        return np.minimum.accumulate(np.where(wins, numbers, numbers[0]), 0)
    before = np.concatenate([best[:1], best[:-1]])
    wins = (best != before) & (before == before)
    return np.maximum.accumulate(np.where(wins, numbers, numbers[0]), 0)


def _carried_back(ops: Any, factors: Any, grad: Any, reverse: bool) -> Any:
    """The gradient of `sequence_recur(factors, b, reverse)` for `b`."""
    if hasattr(factors, "lod"):
        factors = ops.sequence_shift(factors.with_lod(grad.lod), 1 if reverse else -1)
    return ops.sequence_recur(factors, grad, not reverse)


def _scan_gradient(ops: Any, a: Any, grad: Any) -> Any:
    x, mode, grad = a.x, a.mode, grad[0] if a.return_index else grad
    if mode == "sum":
        return ops.sequence_scan(grad, mode, not a.reverse, a.exclusive)
    if a.exclusive and mode == "softmax":
        grad = ops.multiply(grad, -1)
    elif a.exclusive:
        grad = ops.sequence_shift(grad, 1 if a.reverse else -1)
    if mode in ("max", "min"):
        return sent_back(ops, x, ops.sequence_scan(x, mode, a.reverse, False, True)[1], grad)
    dtype = x.dtype
    if dtype.itemsize == 2:  # rounded factors would add up to a large error
        x, grad = ops.astype(x, _FLOAT32), ops.astype(grad, _FLOAT32)
    if mode == "prod":
        before = ops.sequence_scan(x, mode, a.reverse, True)
        return ops.astype(ops.multiply(before, _carried_back(ops, x, grad, a.reverse)), dtype)
    shares, rest = (ops.sequence_scan(x, "softmax", a.reverse, them) for them in (False, True))
    grad = grad if mode == "logsumexp" else ops.multiply(shares, grad)
    found = ops.multiply(shares, _carried_back(ops, rest, grad, a.reverse))
    return ops.astype(found if mode == "logsumexp" else ops.add(grad, found, -1), dtype)


def _scans(t: Any, x: Batch, mode: str) -> Iterator[tuple[Any, ...]]:
    if not t.smooth:
        x = rounded(x, REDUCERS[SCANS[mode]].sample(x.values))
    indexed = {"return_index": mode == "max"}
    yield x, mode, False, t.turn % 2 == 1, indexed
    yield x, mode, True, t.turn % 2 == 0, indexed


Operator(
    sequence_scan,
    tensors="x",
    ragged="x",
    result=_scan_result,
    gradients={"x": _scan_gradient},
    linear=lambda a: ["x"] * (a.mode == "sum"),
    keeps=lambda a: "" if a.mode == "sum" else "x",
    columns="x",
    reference=_scan_loop,
    slack=lambda a: {"max": None, "min": None, "logsumexp": 4}.get(a.mode, 0),
    samples=_scans,
    cases="""sum float32-vector, sum float32-row16, sum int8-row3-depth2-unaligned,
        sum float32-row0, prod float32-row3, max float32-row3, min bool-row50,
        logsumexp float32-row3, softmax bfloat16-row3""",
)


def sequence_recur(
    a: Any, b: Tensor, reverse: bool = False, initial: Tensor | None = None
) -> Tensor:
    """`h[t] = a[t] * h[t - 1] + b[t]` along each sequence of `b`, from 0 or its row of `initial`.

    >>> hal.ops.sequence_recur(0.5, hal.ragged([[1.0, 1.0, 4.0], [2.0]]), reverse=True).tolist()
    [[2.5, 3.0, 4.0], [2.0]]
    """
    call = Call("sequence_recur", b, "b")
    level = call.innermost(b.lod, "b")
    call.needs(b, FLOATS, "b")
    if initial is not None:
        call.other(initial, "initial", (b.lod.count(), *b.shape[1:]))
    if isinstance(a, Tensor):
        call.other(a, "a", b.shape)
        a = paired(call, b.lod, a, a, "a", "b")
    else:
        role = "sequence_recur: a, unless it is a hal.Tensor,"
        a = dtypes.as_scalar(a, b.dtype if b.dtype.itemsize > 2 else _FLOAT32, role)
    how = "recur", call.flag(reverse, "reverse"), False, a, initial, None
    return call.run("scan_rows", b, level.on(call.place), *how, call.new(b.shape, b.lod))


def _recur_loop(a: Any) -> Batch:
    out = wide(a.b)
    factors = wide(a.a) if isinstance(a.a, Batch) else np.full(len(out), a.a, float)
    starts = np.zeros(len(a.b.lod[-1])) if a.initial is None else wide(a.initial)
    for span, value in zip(a.b.spans(), starts, strict=False):
        for row in range(span.start, span.stop)[:: -1 if a.reverse else 1]:
            out[row] = value = factors[row] * value + out[row]
    return rounded(a.b, out)


def _recur_gradients(ops: Any, a: Any, grad: Any) -> tuple[Any, Any, Any]:
    d_b, d_a, d_initial = _carried_back(ops, a.a, grad, a.reverse), None, None
    head = "last" if a.reverse else "first"
    if hasattr(a.a, "lod"):
        before = ops.sequence_shift(a.result, -1 if a.reverse else 1)
        if a.initial is not None:
            before = ops.add(before, ops.sequence_pool_grad(before, a.initial, head))
        d_a = ops.multiply(d_b, before)
    if a.initial is not None:
        d_initial = ops.sequence_pool(ops.multiply(d_b, a.a), head)
    return d_a, d_b, d_initial


def _recurrences(t: Any, x: Batch, factor: str) -> list[tuple[Any, ...]]:
    """Most factors are 1 or -1, so that a value is carried through many tiles."""
    signs = np.where(t.random.random(x.values.shape) < 0.5, -1, 1)
    halved = t.random.random(x.values.shape) < 8 / (len(x.values) + 16)
    a = rounded(x, np.where(halved, signs / 2, signs)) if factor == "tensor" else -1.0
    if t.smooth:
        a = t.like(x) if factor == "tensor" else 0.75
    return [(a, x, t.turn % 2 == 1, None if t.turn % 3 == 2 else t.pooled(x))]


Operator(
    sequence_recur,
    tensors="a b initial",
    ragged="b",
    result=lambda a: like(a.b),
    gradients={"a b initial": _recur_gradients},
    linear=["b initial"],
    keeps=lambda a: "a initial result" if hasattr(a.a, "lod") else "",
    columns=lambda a: " ".join(n for n in ("b", "a", "initial") if getattr(vars(a)[n], "ndim", 0)),
    reference=_recur_loop,
    slack=lambda a: 4 + np.nan_to_num(np.abs(wide(a.result)), posinf=0).max(initial=0) / 16,
    samples=_recurrences,
    cases="tensor float32-row3-depth2, number float32-vector-unaligned, tensor float16-row50",
)


def sequence_shift(x: Tensor, steps: int = 1, pad_value: Any = 0) -> Tensor:
    """Each sequence's rows, `steps` places later in it, or earlier for a negative number.

    >>> hal.ops.sequence_shift(hal.ragged([[1, 2, 3], [4]]), -1).tolist()
    [[2, 3, 0], [0]]
    """
    call = Call("sequence_shift", x)
    offsets, steps = call.innermost(x.lod).on(call.place), call.integer(steps, "steps", -(2**62))
    pad = dtypes.as_scalar(pad_value, x.dtype, "sequence_shift: pad_value")
    out = call.new(x.shape, x.lod)
    steps = max(min(steps, x.shape[0]), -x.shape[0])  # so that no kernel's product overflows
    call.run("window_rows", x, offsets, -steps, pad, shaped(out, (x.shape[0], 1, *x.shape[1:])))
    return out


def _shift_loop(a: Any) -> Batch:
    out = np.full_like(a.x.values, a.pad_value)
    for span in a.x.spans():
        rows, kept = a.x.values[span], span.stop - span.start - abs(a.steps)
        if kept > 0 and a.steps > 0:
            out[span][-kept:] = rows[:kept]
        elif kept > 0:
            out[span][:kept] = rows[-kept:]
    return Batch(out, a.x.lod)


Operator(
    sequence_shift,
    tensors="x",
    ragged="x",
    result=lambda a: like(a.x),
    gradients={"x": lambda ops, a, grad: ops.sequence_shift(grad, -a.steps)},
    linear=lambda a: ["x"] * (a.pad_value == 0),
    keeps="",
    columns="x",
    reference=_shift_loop,
    samples=lambda t, x: [(x, -2, 3) if t.turn % 2 else (x, 1)],
    cases="float32-row3-depth2-unaligned",
)
