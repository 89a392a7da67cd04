"""Checking and grouping ids."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from hal.plugin import Context, Tensor, host_view, scratch
from hal_cpu.kernels import tiles
from hal_cpu.simd import (
    Buffer,
    Flag,
    Value,
    Variable,
    choose,
    constant,
    kernel,
    loop,
    minimum,
    when,
)

_TILE = 1 << 16
_MOST_PARTS = 16


class Ids(NamedTuple):
    """A kernel's argument, whose ids are checked as they are read."""

    values: Any
    limit: Any
    failed: Any

    @classmethod
    def below(cls, limit: int, ids: Tensor) -> Ids:
        # A few ids are widened sooner than a kernel is compiled for their dtype.
        widen = ids.dtype not in (np.int64, np.int32) and ids.size < tiles.SPECIAL_SIZE
        return cls(host_view(ids).astype(np.int64) if widen else ids, limit, Flag())

    def at(self, position: Value) -> Value:
        """The id, or 0 if it is out of range."""
        value = self.values[position].to(np.int64)

        def fail() -> Value:
            self.failed[0] = 1
            return constant(0)

        inside = value.view(np.uint64) < self.limit.view(np.uint64)
        return choose(inside, lambda: value, fail, likely=True)  # type: ignore[no-any-return]

    def peek(self, position: Value) -> Value:
        """An unchecked id to prefetch by, from any position from 0 up."""
        value: Value = self.values[minimum(position, self.values.size - 1)]
        return value.to(np.int64)

    def check(self, ids: Tensor) -> None:
        """Raise, after the kernel, for the first id that was out of range."""
        if self.failed.raised:
            values = host_view(ids)
            position = ((values < 0) | (values >= self.limit)).argmax()
            raise IndexError(
                f"id {values[position]} at position {position} is out of range: "
                f"ids must be from 0 to {self.limit - 1}"
            )


def group_ids(context: Context, ids: Tensor, offsets: Tensor, order: Tensor) -> None:
    """A counting sort. Each part of the ids has its own counts, if those are much fewer."""
    limit = offsets.size - 1
    parts = max(1, min(ids.size // max(_TILE, 2 * limit), _MOST_PARTS))
    stride = limit + 16  # no two parts share a cache line
    counts = scratch(context, (parts, stride), np.int64)
    checked = Ids.below(limit, ids)
    share = tiles.count_tiles(ids.size, parts)
    _count(parts, checked, share, counts, stride, None)
    accumulate(1, counts, stride, offsets)
    _count(parts, checked, share, counts, stride, order)
    checked.check(ids)


@kernel
def _count(
    part: Value, ids: Ids, share: Value, counts: Buffer, stride: Value, order: Buffer | None
) -> None:
    """Count from zero; or, with `order`, count on from each group's start and note positions."""
    base = part * stride
    if order is None:
        for i in loop(base, base + stride):
            counts[i] = 0
    for position in loop(part * share, minimum((part + 1) * share, ids.values.size)):
        with when(stride > _TILE):  # too many counts to stay cached
            counts.prefetch(base + ids.peek(position + 48))
            if order is not None:
                order.prefetch(counts[base + ids.at(minimum(position + 16, ids.values.size - 1))])
        group = base + ids.at(position)
        count = counts[group]
        counts[group] = count + 1
        if order is not None:
            order[count] = position


@kernel
def accumulate(_: Value, counts: Buffer, stride: Value, offsets: Buffer) -> None:
    """Turn each part's count of each group into the place where those begin."""
    total = Variable(0)
    offsets[0] = 0
    for group in loop(0, offsets.size - 1):
        for i in loop(group, counts.size, stride):
            count, counts[i] = counts[i], total.value
            total.value += count
        offsets[group + 1] = total.value
