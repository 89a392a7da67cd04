"""Taking a batch apart along its outermost sequences."""

from __future__ import annotations

import operator
from itertools import pairwise
from typing import TypeVar

import numpy as np

from hal.data.indices import Indices
from hal.data.lod import from_levels, levels_of
from hal.memory.span import Span, rows_of, view_of

S = TypeVar("S", bound=Span)


def length_of(tensor: Span) -> int:
    if not tensor.shape:
        raise TypeError("a tensor of shape () has no length")
    return int(tensor.lod.count(0)) if levels_of(tensor.lod) else tensor.shape[0]


def _cut(tensor: S, start: int, stop: int) -> S:
    if not levels_of(tensor.lod):
        return rows_of(tensor, start, stop)
    levels = []
    for offsets in tensor.lod:
        levels.append(Indices(offsets[start : stop + 1] - offsets[start]))
        start, stop = int(offsets[start]), int(offsets[stop])
    return rows_of(tensor, start, stop, from_levels(levels))


def select(tensor: S, key: int | slice) -> S:
    count = length_of(tensor)
    if isinstance(key, slice):
        start, stop, step = key.indices(count)
        if step != 1:
            raise ValueError(
                f"a slice is a view, so its step must be 1, not {step}; index it with ids"
            )
        return _cut(tensor, start, max(start, stop))
    try:
        i = operator.index(key)
    except TypeError:
        raise TypeError(
            f"a tensor takes one integer or slice as its index, or ids or a mask, not {key!r}"
        ) from None
    if not -count <= i < count:
        raise IndexError(f"index {i} is out of range for a tensor of length {count}")
    one = _cut(tensor, i % count, i % count + 1)
    if len(tensor.lod):
        return view_of(one, one.shape, from_levels(levels_of(one.lod)[1:]))
    return view_of(one, one.shape[1:])


def split(tensor: S, k: int) -> list[S]:
    if (k := operator.index(k)) < 1:
        raise ValueError(f"cannot split into {k} pieces; k must be at least 1")
    count, rows = length_of(tensor), tensor.shape[0]
    if not len(tensor.lod) or not rows:
        cuts = [-(-count * i // k) for i in range(1, k)]
    else:
        starts = tensor.lod.absolute()[0]
        goals = np.arange(1, k) * (rows / k)
        above = np.searchsorted(starts, goals)
        cuts = (above - (goals - starts[above - 1] < starts[above] - goals)).tolist()
    return [_cut(tensor, a, b) for a, b in pairwise([0, *cuts, count])]
