"""Operators that look at each row's neighbours within its sequence."""

from __future__ import annotations

import math
from typing import Any

from hal.data.tensor import Tensor
from hal.ops.arithmetic import matmul
from hal.ops.call import FLOATS, INTEGERS, Call
from hal.runtime.dtypes import as_scalar


def sequence_enumerate(x: Tensor, window: int, pad_value: Any = 0) -> Tensor:
    """The `window` tokens from each row on, with `pad_value` past the sequence's end.

    The result is `[rows, window]`, or `[rows, window, ...]` for rows of several tokens.

    >>> hal.ops.sequence_enumerate(hal.ragged([[1, 2], [3]]), 2).tolist()
    [[[1, 2], [2, 0]], [[3, 0]]]
    """
    call = Call("sequence_enumerate", x)
    level = call.innermost(x._lod)
    if x.size:  # empty lists have no dtype to speak of
        call.needs(x, INTEGERS, "x")
    window, pad = call.integer(window, "window", 1), as_scalar(pad_value, x._dtype, "pad_value")
    row = () if x._shape[1:] == (1,) else x._shape[1:]
    out = call.new((x._shape[0], window, *row), x._lod)
    return call.run("window_rows", x, level.on(call.place), 0, pad, out)


def sequence_conv(
    x: Tensor, filter: Tensor, context_length: int, context_start: int | None = None
) -> Tensor:
    """Row r joins `context_length` rows from `r + context_start`, times `filter`.

    Rows outside the sequence are 0. `context_start` is by default `-(context_length // 2)`.
    `filter` is `[context_length * row size, outputs]`.
    """
    call = Call("sequence_conv", x)
    level = call.innermost(x._lod)
    call.needs(x, FLOATS, "x")
    length = call.integer(context_length, "context_length", 1)
    start = -(length // 2) if context_start is None else context_start
    start = call.integer(start, "context_start", -(2**62))
    rows, width = x._shape[0], math.prod(x._shape[1:])
    call.other(filter, "filter")
    call.other(filter, "filter", (length * width, *(filter._shape[1:2] or (1,))))
    if x.size and call.offers("_convolve"):
        # Of the windows' rank, so that both ways give one layout.
        out = call.new((rows, 1, filter._shape[1]))._view((rows, filter._shape[1]), x._lod)
        return call.run("_convolve", x, level.on(call.place), start, filter, out)
    windows = call.new((rows, length, width))
    call.run("window_rows", x, level.on(call.place), start, x._dtype.type(0), windows)
    return matmul(windows._view((rows, length * width), x._lod), filter)
