"""Offsets that a device works out, of which only the total comes to the host."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from hal.data.creation import tensor
from hal.data.indices import Indices, in_pieces
from hal.data.lod import NO_LOD
from hal.data.snapshots import Snapshot
from hal.data.tensor import Tensor
from hal.dtypes import INT64, INTEGERS, UINT64
from hal.errors import OutOfMemoryError
from hal.kernels.dispatch import run_anywhere
from hal.kernels.signatures import MOST_COUNTED
from hal.memory.span import rows_of, view_of
from hal.ops import unseen
from hal.ops.call import Call
from hal.queues.tasks import nothing
from hal.transfers import copies


def bounds(call: Call, level: Indices) -> tuple[Tensor, Tensor]:
    """Where each sequence starts, and where it ends."""
    offsets, count = level.on(call.place), level.extent()[0]
    return rows_of(offsets, 0, count), rows_of(offsets, 1, count + 1)


def offsets(
    call: Call,
    starts: Tensor | None,
    ends: Tensor,
    kind: str = "clipped",
    n: int = MOST_COUNTED,
    *,
    other: Tensor | None = None,
    firsts: Tensor | None = None,
) -> Tensor:
    """The kernel `count_offsets`; by default, the offsets of those ranges."""
    out = unseen.new(call, ends.size + 1)
    call.run("count_offsets", ends, starts, other, kind, n, firsts, out)
    return out if ends.size else call.vouch(out)


def total(offsets: Tensor, meanwhile: Callable[[], object] = nothing) -> int:
    """Waits."""
    return int(copies.read_next(rows_of(offsets, offsets.size - 1, offsets.size), meanwhile)[0])


def awaited(call: Call, offsets: Tensor) -> Snapshot:
    """A level that takes over the offsets, once their end is known."""
    if (rows := total(offsets)) >= MOST_COUNTED:
        raise OutOfMemoryError(f"{call.name}: no memory holds a result of 2**50 rows or more")
    return Snapshot(offsets, rows)


class Clipped(Snapshot):
    __slots__ = ("firsts",)
    firsts: Tensor  # the row that each sequence starts with


def clipped(call: Call, level: Indices, n: int, tail: bool = False) -> Clipped:
    """At most `n` rows of each sequence. It waits only for offsets that the host has not seen.

    The level keeps it, so that all columns of a batch get the same offsets.
    """

    def make() -> Clipped:
        starts, ends = bounds(call, level)
        firsts = unseen.new(call, ends.size) if tail else None
        edges = offsets(call, starts, ends, n=n, firsts=firsts)
        kept = Clipped(edges, _clipped_rows(level, n) if level.at_hand() else total(edges))
        kept.firsts = starts if firsts is None else firsts
        return kept

    return level.queued(call.context, ("clipped", n, tail), make)


def _clipped_rows(level: Indices, n: int) -> int:
    starts, ends, sums = level.values[:-1], level.values[1:], []
    in_pieces(len(ends), lambda part: sums.append(np.minimum(ends[part] - starts[part], n).sum()))
    return int(sum(sums))


def can_stay(call: Call, values: Any, count: int) -> bool:
    """Whether these are an integer for each sequence, on a device that can count with them."""
    return (
        isinstance(values, Tensor)
        and values.place is call.place
        and not call.place.is_host
        and values.dtype in INTEGERS
        and values.shape in ((count,), (count, 1))
        and count > 0
        and call.offers("count_offsets", INT64)
    )


def widened(call: Call, values: Any) -> Tensor:
    """Integers as an int64 vector on the place. Those from 2**63 on become negative."""
    if not isinstance(values, Tensor):
        return tensor(values, None, call.place, INT64)
    flat = view_of(values, (values.size,))
    if values.dtype.itemsize < 8:  # a sum of one row is that row, in 64 bits
        out = call.new(flat.shape, dtype=INT64 if values.dtype.kind == "i" else UINT64)
        singles, pad = unseen.arange(values.size + 1, call.place), out.dtype.type(0)
        run_anywhere(call.context, "sequence_pool", (flat, singles, "sum", pad, None, out))
        flat = out
    return view_of(flat, flat.shape, NO_LOD, 0, INT64)


def sliced(call: Call, level: Indices, starts: Any, lengths: Any) -> tuple[Indices, Tensor] | None:
    """The offsets of `sequence_slice`, and each slice's first row. None if one is bad."""
    ranges = widened(call, starts), widened(call, lengths)
    firsts = unseen.new(call, level.extent()[0])
    edges = offsets(call, *ranges, "slices", other=level.on(call.place), firsts=firsts)
    return (Snapshot(edges, rows), firsts) if (rows := total(edges)) < MOST_COUNTED else None


def picked(call: Call, level: Indices, ids: Tensor) -> tuple[Tensor, Tensor]:
    """The offsets of the sequences with these int64 numbers, and their first rows.

    They end at `MOST_COUNTED` if there is no such sequence, or the sum is beyond all memory.
    """
    firsts, count = unseen.new(call, ids.size), level.extent()[0]
    edges = offsets(call, None, ids, "picked", count, other=level.on(call.place), firsts=firsts)
    return edges, firsts


def expanded(
    call: Call, level: Indices | None, repeats: Tensor
) -> tuple[Indices, Indices | None, Tensor | None] | None:
    """For `sequence_expand`: the offsets of `repeats`, the result's, and each copy's first row.

    The last two need a `level`. None if a count is negative, or the sum beyond all memory.
    """
    edges = offsets(call, None, times := widened(call, repeats))
    if (count := total(edges)) >= MOST_COUNTED:
        return None
    if level is None:
        return Snapshot(edges, count), None, None
    rows = awaited(call, offsets(call, None, times, "product", other=level.on(call.place)))
    call.copies_must_fit(rows.extent()[1], count)
    starts, ends = (
        call.run("copy_rows", side, edges, None, 0, unseen.new(call, count))
        for side in bounds(call, level)
    )
    return Snapshot(edges, count), Snapshot(offsets(call, starts, ends), rows.extent()[1]), starts
