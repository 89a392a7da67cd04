"""Reducing each sequence to one row."""

from __future__ import annotations

import numbers
from typing import Any, Literal, overload

import numpy as np

from hal.data.lod import pooled_form
from hal.data.tensor import Tensor
from hal.dtypes import INT64, DType, as_scalar
from hal.errors import UnsupportedError
from hal.ir import REDUCERS, gradient
from hal.kernels.dispatch import precedence, run
from hal.memory.span import view_of
from hal.ops import weighting
from hal.ops.batch import Array, Batch, rounded, wide
from hal.ops.call import FLOATS, INTEGERS, NUMBERS, REAL, Call
from hal.ops.record import Operator, Result, like, loops
from hal.ops.weighting import spread

__all__ = ["sequence_pool", "sequence_pool_grad"]

_ENDS = ("first", "last")  # they only move a row, so they are no reducers, and take every dtype
_NONE = 0  # the default correction, which is quickest to tell by identity
_KINDS = {dtypes: name for name, dtypes in (FLOATS, INTEGERS, NUMBERS, REAL)}

# For a mode and a dtype: the default pad, the kernel's further arguments without a correction,
# and the dtype of the pad and the result.
_defaults: dict[tuple[str, Any], tuple[Any, tuple[Any, ...], DType]] = {}


@overload
def sequence_pool(
    x: Tensor,
    mode: str,
    pad_value: Any = None,
    return_index: Literal[False] = False,
    *,
    weights: Tensor | None = None,
    correction: float = 0,
) -> Tensor: ...
@overload
def sequence_pool(
    x: Tensor,
    mode: str,
    pad_value: Any = None,
    *,
    return_index: Literal[True],
    correction: float = 0,
) -> tuple[Tensor, Tensor]: ...
def sequence_pool(
    x: Tensor,
    mode: str,
    pad_value: Any = None,
    return_index: bool = False,
    *,
    weights: Tensor | None = None,
    correction: float = 0,
) -> Tensor | tuple[Tensor, Tensor]:
    """One row for each sequence: its sum, mean, max, var, or another mode of docs/operators.md.

    An empty sequence gives `pad_value`, for which each mode has a default. With `return_index`,
    max and min also give the int64 rows of `x` that won, or -1. var and std divide by the length
    less `correction`, and give `pad_value` unless that is above 0. For sum, mean and sqrt, rows
    may first be multiplied by `weights`, whose shape begins that of `x`.

    >>> hal.ops.sequence_pool(hal.ragged([[1, 2], [], [3]]), "sum").tolist()
    [3, 0, 3]
    """
    call = Call("sequence_pool", x)
    lod = x.lod
    if (form := pooled_form(lod)) is None:
        raise call.no_lod("x")
    level, count, outer = form
    call.level, known = level, None
    if pad_value is None and correction is _NONE and not return_index and type(mode) is str:
        known = _defaults.get((mode, x.dtype))
    if known is None:
        pad, more = pool_options(call, mode, pad_value, correction, return_index)
        known = pad, more, pad.dtype
    pad, more, dtype = known
    if weights is not None:
        weights = weighting.checked(call, weights, lod.rows, lod, mode)
    out = call.new((count, *x.shape[1:]), outer, dtype)
    index = call.new(out.shape, out.lod, INT64) if return_index else None
    if not x.nbytes:
        call.fill(out, pad)
        if index is not None:
            call.fill(index, -1)
    elif weights is not None:
        weighting.pool(call, None, weights, level.on(call.place), mode, pad, out)
    elif mode in _ENDS:
        one_row = view_of(out, (lod.count(), 1, *x.shape[1:]))
        call.run("pad_rows", x, level.on(call.place), pad, mode == "last", one_row)
    else:
        run(call.context, "sequence_pool", (x, level.on(call.place), mode, pad, index, out), more)
    return out if index is None else (out, index)


def pool_options(
    call: Call, mode: str, pad_value: Any, correction: float, return_index: bool
) -> tuple[Any, tuple[Any, ...]]:
    """Check them. Gives the pad, in the result's dtype, and the kernel's further arguments."""
    known = type(mode) is str and _defaults.get((mode, call.x.dtype))
    pad, more, dtype = known or _checked(call, mode)
    if pad_value is not None:
        pad = as_scalar(pad_value, dtype, "pad_value")
    if correction is not _NONE:
        more = _options(call, mode, correction)
    if return_index:
        _needs_mode(call, "return_index", mode, "indexed")
    return pad, more


def _pool_gradients(ops: Any, a: Any, grad: Any) -> Any:
    if a.weights is not None:
        return ops.sequence_pool_grad(a.x, grad, a.mode, weights=a.weights)
    grad, index = (grad[0], a.result[1]) if a.return_index else (grad, None)
    return ops.sequence_pool_grad(a.x, grad, a.mode, correction=a.correction, index=index), None


def pooled_dtype(mode: str, dtype: DType) -> DType:
    return REDUCERS[mode].gives(dtype) if mode in REDUCERS else dtype


def _pool_result(a: Any) -> Any:
    shape = (a.x.lod.count(), *a.x.shape[1:])
    out = Result(shape, pooled_dtype(a.mode, a.x.dtype), a.x.lod, "outer")
    return (out, Result(shape, INT64, a.x.lod, "outer")) if a.return_index else out


def is_linear(mode: str) -> bool:
    """Whether the gradient does not depend on the rows."""
    return gradient_needs(mode, np.dtype(np.float32)) is None


def _kept(a: Any) -> str:
    if getattr(a, "weights", None) is not None:
        return "x weights"
    known = isinstance(a.mode, str) and a.mode in REDUCERS and a.x.dtype in FLOATS[1]
    needed = gradient_needs(a.mode, a.x.dtype) if known else None
    return "return_index" if needed == "index" else needed or ""


def _reduce(rows: Array, mode: str, correction: float = 0) -> Any:
    if reducer := REDUCERS.get(mode):
        return reducer.reference(rows, *[correction] * reducer.corrected)
    return rows[_winner(rows, mode)]


def _winner(rows: Array, mode: str) -> Any:
    """The first row that is the result: the first NaN, or else the first of equal values."""
    if mode in _ENDS:
        return 0 if mode == "first" else len(rows) - 1
    return ((rows == _reduce(rows, mode)) | (rows != rows)).argmax(0)


def _pool_loop(a: Any) -> Any:
    values, spans, pad = wide(a.x), a.x.spans(), a.pad_value
    if a.weights is not None:
        values = loops.multiply(Batch(values), a.weights).values
    if pad is None:
        pad = 0 if a.mode in _ENDS else REDUCERS[a.mode].empty
    out = np.full((len(spans), *values.shape[1:]), pad, pooled_dtype(a.mode, a.x.values.dtype))
    index = np.full(out.shape, -1, np.int64)
    for i, span in enumerate(spans):
        if len(rows := values[span]) > a.correction:
            out[i] = _reduce(rows, a.mode, a.correction)
            if a.return_index:
                index[i] = span.start + _winner(rows, a.mode)
    result = Batch(out, a.x.lod[:-1])
    return (result, Batch(index, result.lod)) if a.return_index else result


def _rounds(mode: str) -> bool:
    """If not, the result is one of the rows."""
    return mode in REDUCERS and not REDUCERS[mode].indexed


def _suited(x: Batch, mode: str) -> Batch:
    return x if mode in _ENDS else rounded(x, REDUCERS[mode].sample(x.values))


def _keywords(t: Any, x: Batch, mode: str, axes: int) -> dict[str, Any]:
    """With `axes`, weights that have so many."""
    if axes:
        return {"weights": t.dense(x.values.shape[:axes], x.values.dtype)}
    return {"correction": t.turn % 3} if mode in REDUCERS and REDUCERS[mode].corrected else {}


def _every_mode(with_gradient: bool) -> str:
    """A case for each reducer, so that a new one is tested as it is."""
    return "".join(
        f", {mode} {'float32' if np.dtype('f4') in reducer.takes else reducer.takes[0]}-row16"
        for mode, reducer in REDUCERS.items()
        if reducer.gradient or not with_gradient
    )


Operator(
    sequence_pool,
    tensors="x weights",
    ragged="x",
    result=_pool_result,
    gradients={"x weights": _pool_gradients},
    linear=lambda a: ["x", "weights"] if is_linear(a.mode) and not a.pad_value else [],
    keeps=_kept,
    columns="x",
    reference=_pool_loop,
    slack=lambda a: REDUCERS[a.mode].slack if _rounds(a.mode) else None,
    samples=lambda t, x, mode, axes=0: [
        (_suited(x, mode), mode, None if t.turn % 2 else 1, _keywords(t, x, mode, axes))
    ],
    cases="""sum float32-vector, sum float32-row3-depth2, sum float32-row4x4-depth3,
        sum float32-row16-unaligned, sum float32-row50, sum float32-row300, sum float32-row0,
        sum float16-row16, sum bool-vector, sum int8-row16, sum uint32-row3, sum int64-row2,
        mean float32-row1-unaligned, mean bfloat16-row50, sqrt float64-row16, max uint64-vector,
        max bool-row3, min float16-row3, min int16-row300, first float32-row3-depth2,
        last complex128-row2, logsumexp float32-vector, logsumexp float32-row300,
        logsumexp float64-row3, prod float64-vector, prod int8-row3, var bfloat16-row50,
        std float64-row3, any bool-vector, all int64-row3, sum 1 float32-row16,
        mean 2 float32-row4x4"""
    + _every_mode(with_gradient=False),
)


@overload
def sequence_pool_grad(
    x: Tensor, grad: Tensor, mode: str, *, correction: float = 0, index: Tensor | None = None
) -> Tensor: ...
@overload
def sequence_pool_grad(
    x: Tensor, grad: Tensor, mode: str, *, weights: Tensor
) -> tuple[Tensor, Tensor]: ...
def sequence_pool_grad(
    x: Tensor,
    grad: Tensor,
    mode: str,
    *,
    weights: Tensor | None = None,
    correction: float = 0,
    index: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """The gradient of `sequence_pool(x, mode)` for `x`. Ties give it all to the first row.

    With the `index` that max or min returned, the winners are not sought again.
    With `weights`, it gives their gradient too.
    """
    call = Call("sequence_pool_grad", x)
    level = call.innermost(x.lod)
    more = gradient_options(call, grad, x.lod.count(), mode, correction, index)
    offsets = level.on(call.place)
    if weights is not None:
        weights = weighting.checked(call, weights, x.shape[0], x.lod, mode)
        return weighting.gradients(call, grad, offsets, None, mode, weights)
    if x.dtype.kind == "c":  # the kernel takes floats
        out, half = call.new(x.shape, x.lod), np.dtype(f"f{x.dtype.itemsize // 2}")
        grad, pairs = (view_of(each, (*each.shape, 2), dtype=half) for each in (grad, out))
        spread(call, grad, offsets, mode, None, pairs)
        return out
    saved, needed = None, gradient_needs(mode, x.dtype)
    if index is not None:
        mode, saved = "index", index
    elif needed == "index":
        mode, saved = "index", sequence_pool(x, mode, return_index=True)[1]
    elif mode == "logsumexp" and _softmax_comes_first(call, grad):
        mode, saved = "scale", call.run("sequence_softmax", x, offsets, False, call.new(x.shape))
    elif needed == "x":
        saved = x
    return spread(call, grad, offsets, mode, saved, call.new(x.shape, x.lod), more)


def gradient_options(
    call: Call, grad: Tensor, count: int, mode: str, correction: float, index: Tensor | None
) -> tuple[Any, ...]:
    """Check the arguments of a gradient of pooling. Gives the kernel's further ones."""
    x, more = call.x, pool_options(call, mode, None, correction, False)[1]
    if mode in REDUCERS and not (REDUCERS[mode].gradient or REDUCERS[mode].indexed):
        raise ValueError(f"{call.name}: mode {mode!r} has no gradient")
    if x.dtype.kind != "c":  # first and last take those
        call.needs(x, FLOATS, "x")
    call.other(grad, "grad", (count, *x.shape[1:]))
    if index is not None:
        _needs_mode(call, "index", mode, "indexed")
        call.other(index, "index")
        if index.shape != grad.shape or index.dtype != INT64:
            raise ValueError(f"{call.name}: index must be int64 of shape {grad.shape}")
    return more


def _pool_grad_loop(a: Any) -> Any:
    if a.weights is not None:
        plain = loops.sequence_pool_grad(Batch(wide(a.x), a.x.lod), a.grad, a.mode)
        d_x = rounded(a.x, loops.multiply(plain, a.weights).values)
        return d_x, weighting.dots_loop(a.weights, wide(a.x) * plain.values)
    values, out, reducer = wide(a.x), np.zeros(a.x.values.shape), REDUCERS.get(a.mode)
    for span, g in zip(a.x.spans(), wide(a.grad), strict=True):
        if len(rows := values[span]) <= a.correction:
            continue
        if reducer and reducer.gradient:
            out[span] = g * reducer.gradient.reference(rows, *[a.correction] * reducer.corrected)
        else:
            numbers = np.arange(len(rows)).reshape(-1, *[1] * (rows.ndim - 1))
            out[span] = np.where(numbers == _winner(rows, a.mode), g, 0)
    return rounded(a.x, out)


def _pool_grad_slack(a: Any) -> Any:
    if a.weights is not None:
        return 4
    if not _rounds(a.mode):
        return None
    slack = np.zeros(a.result.values.shape)
    if getattr(REDUCERS[a.mode].gradient, "cancels", False):
        sizes = np.nan_to_num(np.abs(wide(a.result)), posinf=0)
        for span in a.result.spans():
            slack[span] = sizes[span].max(0, initial=0)
    return slack


def pool_along(ops: Any, x: Any, tangent: Any, mode: str, **options: Any) -> Any:
    """The derivative of pooling `x`, along a `tangent` with its LoD."""
    if is_linear(mode):
        return ops.sequence_pool(tangent, mode, 0)
    ones = ops.full((x.lod.count(), *x.shape[1:]), 1, x.dtype, x.place)
    slopes = ops.sequence_pool_grad(x, ones, mode, **options)
    return ops.sequence_pool(ops.multiply(slopes, tangent), "sum")


def _by_x(ops: Any, a: Any, h: Any) -> Any:
    if is_linear(a.mode) or not _rounds(a.mode):
        return None
    if a.mode == "var":
        return ops.sequence_pool_grad(h, a.grad, a.mode, correction=a.correction)
    if a.mode == "logsumexp":
        scaled = ops.multiply(h, ops.sequence_expand_as(a.grad, h.lod))
        return ops.sequence_softmax_grad(ops.sequence_softmax(a.x), scaled)
    if a.mode == "std":
        less = {"correction": a.correction}
        scaled = ops.multiply(a.grad, ops.reciprocal(ops.sequence_pool(a.x, "std", **less)))
        along = ops.multiply(scaled, pool_along(ops, a.x, h, "std", **less))
        spreading = ops.sequence_pool_grad(h, ops.multiply(scaled, 0.5), "var", **less)
        return ops.add(spreading, ops.sequence_pool_grad(a.x, along, "std", **less), -1)
    if a.mode == "prod":
        flip = ops.sequence_reverse
        after, d_after = _later_products(ops, a.x, h)
        before, d_before = map(flip, _later_products(ops, flip(a.x), flip(h)))
        others = ops.add(ops.multiply(before, d_after), ops.multiply(d_before, after))
        return ops.multiply(others, ops.sequence_expand_as(a.grad, h.lod))
    raise UnsupportedError(f"sequence_pool: mode {a.mode!r} has no second derivative")


def _weighted_by_grad(ops: Any, a: Any, h: Any) -> Any:
    by_x = ops.sequence_pool(h[0], a.mode, weights=a.weights)
    return ops.add(by_x, ops.sequence_pool(a.x, a.mode, weights=h[1]))


def _unless_weighted(plain: Any, weighted: Any) -> Any:
    return lambda ops, a, h: (plain if a.weights is None else weighted)(ops, a, h)


def _later_products(ops: Any, x: Any, h: Any) -> tuple[Any, Any]:
    """For each row, the product of the later ones of its sequence, and its derivative along `h`.

    Dividing the whole product would fail at and near zeros. So each row follows a link to the next,
    and the links double in length. They end in a spare row of ones, which comes first.
    """
    rows, place = x.shape[0], x.place
    own = ops.add(ops.arange(rows, place), 1).with_lod(x.lod)

    def spared(values: Any, ids: Any = own) -> Any:
        zeros = ops.full((rows + 1, *values.shape[1:]), 0, values.dtype, place)
        return ops.gather_grad(zeros, ids, values)

    pairs = ops.sequence_enumerate(own, 2, 0).reshape((2 * rows,))
    links = spared(ops.gather(pairs, ops.add(ops.multiply(own, 2), -1)))
    one = spared(ops.full((1,), 1, x.dtype, place), ops.arange(1, place))
    product, slope = ops.gather(ops.add(spared(x), one), links), ops.gather(spared(h), links)
    reach = 1
    while reach < rows:
        further, its_slope = ops.gather(product, links), ops.gather(slope, links)
        slope = ops.add(ops.multiply(slope, further), ops.multiply(product, its_slope))
        product, links, reach = ops.multiply(product, further), ops.gather(links, links), 2 * reach
    return ops.gather(product, own), ops.gather(slope, own)


Operator(
    sequence_pool_grad,
    tensors="x grad weights index",
    ragged="x",
    result=lambda a: like(a.x) if a.weights is None else (like(a.x), like(a.weights)),
    gradients={
        "x": _unless_weighted(
            _by_x, lambda ops, a, h: ops.sequence_pool_grad(a.x, a.grad, a.mode, weights=h[1])[0]
        ),
        "grad": _unless_weighted(
            lambda ops, a, h: pool_along(
                ops, a.x, h, a.mode, correction=a.correction, index=a.index
            ),
            _weighted_by_grad,
        ),
        "weights": lambda ops, a, h: ops.sequence_pool_grad(
            h[0], a.grad, a.mode, weights=a.weights
        )[1],
    },
    linear=["grad"],
    unread=lambda a: "x" if a.index is not None or not _kept(a) else "",
    columns=lambda a: "" if a.weights is not None else "x grad" + " index" * (a.index is not None),
    reference=_pool_grad_loop,
    slack=_pool_grad_slack,
    samples=lambda t, x, mode, axes=0: [
        (_suited(x, mode), t.pooled(x), mode, _keywords(t, x, mode, axes))
    ],
    cases="""sum float32-row3-depth2, mean float32-vector, mean float16-row16, sqrt float32-row300,
        max float32-row16, min float32-row0, first bfloat16-row3, last float32-row16-unaligned,
        logsumexp float64-row3, sum 1 float32-row16, mean 2 float32-row4x4"""
    + _every_mode(with_gradient=True),
)


def gradient_needs(mode: str, dtype: DType) -> Literal["x", "index"] | None:
    """What must outlive the forward pass. Unless it is `x`, `spread` gives the gradient."""
    if mode in _ENDS:
        return None
    reducer = REDUCERS[mode]
    if reducer.indexed:
        return "index"
    if reducer.gradient is None or reducer.gradient.fold or reducer.corrected:
        return "x"
    return "x" if "x" in gradient(mode, dtype).inputs else None


def _softmax_comes_first(call: Call, grad: Tensor) -> bool:
    """Whether to compose the gradient of logsumexp, of kernels that somebody has brought for it."""
    place = call.context.place
    return precedence("sequence_pool_grad", place, grad, "logsumexp") < max(
        precedence("sequence_pool_grad", place, grad, "scale"),
        precedence("sequence_softmax", place, call.x),
    )


def _checked(call: Call, mode: str) -> tuple[Any, tuple[Any, ...], DType]:
    """The entry of `_defaults`, if there is such a mode and it takes `x`."""
    dtype = call.x.dtype
    call.choice(mode, (*REDUCERS, *_ENDS), "mode")
    pad = dtype.type(0)
    if reducer := REDUCERS.get(mode):
        takes = frozenset(reducer.takes)
        kind = _KINDS.get(takes) or " or ".join(map(str, reducer.takes))
        call.needs(call.x, (kind, takes), f"for mode {mode!r}, x")
        pad = reducer.gives(dtype).type(reducer.empty)
    return _defaults.setdefault((mode, dtype), (pad, _options(call, mode, 0), pad.dtype))


def _options(call: Call, mode: str, correction: Any) -> tuple[Any, ...]:
    if not isinstance(correction, numbers.Real):
        raise TypeError(f"{call.name}: correction must be a number, not {correction!r}")
    if not 0 <= float(correction) < 2**62:
        raise ValueError(f"{call.name}: correction is {correction}, and must be from 0 to 2**62")
    if correction:
        _needs_mode(call, "correction", mode, "corrected")
    if mode in _ENDS or not REDUCERS[mode].corrected:
        return ()
    return ((np.float64 if call.x.dtype == np.float64 else np.float32)(float(correction)),)


def _needs_mode(call: Call, option: str, mode: str, feature: str) -> None:
    if not getattr(REDUCERS.get(mode), feature, None):
        listed = " or ".join(repr(name) for name, r in REDUCERS.items() if getattr(r, feature))
        raise ValueError(f"{call.name}: {option} needs mode {listed}, not {mode!r}")
