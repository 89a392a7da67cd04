"""A host integer for each of very many sequences, on its way to a device.

The host only checks them, and copies them into the fewest bytes that hold them. The device works
out the result's offsets, and the host does so too only if somebody asks for them.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hal.data import access, creation, transfer
from hal.data.indices import Deferred, Indices, Int64s, offsets_of
from hal.data.tensor import Tensor
from hal.kernels.dispatch import run
from hal.ops.call import Call
from hal.ops.shortcuts import offered
from hal.runtime import table
from hal.runtime.context import Context
from hal.runtime.dtypes import INT64, DType
from hal.runtime.place import HOST, Place

MANY = 2048
"""For fewer sequences, NumPy is done before a device has started."""

VERY_MANY = 1 << 17
"""So many repay the CPU's kernel, which takes one pass where NumPy takes several."""

Counts = NDArray[Any]


class Survey(NamedTuple):
    narrow: Counts  # unsigned: a row of the counts, and one of the skips if there are any
    pinned: Tensor | None  # whose memory that is
    greatest: int
    total: int  # of the counts
    measure: int  # see `_survey_counts` in hal.ops.shortcuts

    def upload(self, context: Context) -> Tensor:
        tensor = creation.allocate(context, context.place, self.narrow.shape, self.narrow.dtype)
        if self.pinned is None:
            transfer.upload(context, tensor, self.narrow)
        else:
            transfer.copy(context, tensor, self.pinned)
        return tensor

    def counts(self) -> Counts:
        """A copy to keep: pinned memory is scarce, and a forked child cannot read it."""
        return self.narrow[0].copy()  # type: ignore[no-any-return]


def holding(number: int) -> DType:
    return np.min_scalar_type(number)


def survey(
    context: Context,
    counts: Counts,
    likely: int,
    skips: Counts | None = None,
    level: Indices | None = None,
) -> Survey | None:
    """Read counts that are `likely` to be at most that. None if a count or skip is negative."""
    vectors = [counts] if skips is None else [counts, skips]
    kernel = len(counts) >= VERY_MANY and table.find(
        "_survey_counts", Place(HOST).backend, None, None
    )
    if not kernel:
        return _survey_with_numpy(np.array(vectors, np.int64), likely, level)
    plain = [np.ascontiguousarray(v, np.int32 if v.dtype == np.int32 else INT64) for v in vectors]
    shape, dtype, pinned = (len(vectors), len(counts)), holding(likely), None
    if context.pinned_allocator.limit is None:
        pinned = creation.allocate(context, context.place.pinned, shape, dtype)
    narrow = np.empty(shape, dtype) if pinned is None else access.host_view(pinned)
    offsets = None if level is None else level.values
    facts: Any = kernel.task.function(context, *[*plain, None][:2], offsets, narrow)
    if (greatest := facts[0]) >> 63:
        return None
    if greatest >> 8 * dtype.itemsize:
        return survey(context, counts, greatest, skips, level)
    return Survey(narrow, pinned, *facts)


def _survey_with_numpy(vectors: Int64s, likely: int, level: Indices | None) -> Survey | None:
    if (greatest := int(vectors.view(np.uint64).max())) >> 63:
        return None
    counts, measure = vectors[0], 0
    if level is not None and len(vectors) > 1:
        measure = int(np.count_nonzero(counts > level.lengths() - vectors[1]))
    elif level is not None:
        measure = int(counts @ level.lengths())
    narrow = vectors.astype(holding(max(greatest, likely)))
    return Survey(narrow, None, greatest, int(counts.sum()), measure)


def sliced(
    call: Call, level: Indices, starts: Counts, lengths: Counts
) -> tuple[Indices, Tensor] | None:
    """The offsets of `sequence_slice`, and the first row of each slice.

    None if the host should work them out, or else say what is wrong.
    """
    count, rows = level.extent()
    if count < MANY or not offered(call, "_slice_offsets"):
        return None
    found = survey(call.context, lengths, 8 * rows // count, starts, level)
    if found is None or found.measure:
        return None
    offsets = level.on(call.place)
    with call.context.place._side_context() as side:
        firsts, out = _new(side, count), _new(side, count + 1)
        run(side, "_slice_offsets", (found.upload(side), offsets, firsts, out))
    kept = found.counts()
    return Deferred(count, found.total, lambda: offsets_of(kept), out), firsts


def expanded(
    call: Call, level: Indices | None, repeats: Counts
) -> tuple[Indices, Indices | None, Tensor | None] | None:
    """For `sequence_expand`: the offsets of `repeats`, the result's, and each copy's first row.

    The last two need a `level`. None if the host should work them out, or say what is wrong.
    """
    count = len(repeats)
    if count < MANY or not offered(call, "_expand_offsets"):
        return None
    found = survey(call.context, repeats, 1, level=level)
    if found is None or found.greatest * max(count, call.x._shape[0]) >= 2**58:
        return None
    offsets, copies = None if level is None else level.on(call.place), found.total
    with call.context.place._side_context() as side:
        firsts = None if level is None else _new(side, copies)
        out = _new(side, 1 + (count if level is None else copies))
        run(side, "_expand_offsets", (found.upload(side), offsets, firsts, out))
    times = found.counts()
    if level is None:
        return Deferred(count, copies, lambda: offsets_of(times), out), None, None
    edges = level.values  # and not the level, which would keep its uploads alive

    def repeat_lengths() -> Int64s:
        return offsets_of(np.repeat(np.diff(edges), times.astype(np.int64)))

    by_input = Deferred(count, copies, lambda: offsets_of(times))
    return by_input, Deferred(copies, found.measure, repeat_lengths, out), firsts


def _new(context: Context, size: int) -> Tensor:
    return creation.allocate(context, context.place, (size,), INT64)
