"""A host integer for each of very many sequences, on its way to a device.

The host only checks them, and copies them into the fewest bytes that hold them. The device works
out the result's offsets, and the host does so too only if somebody asks for them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hal.data import creation, transfer
from hal.data.indices import PIECE, Deferred, Indices, Int64s, offsets_of
from hal.data.tensor import Tensor
from hal.kernels.dispatch import run
from hal.ops.call import Call
from hal.ops.shortcuts import offered
from hal.runtime.context import Context
from hal.runtime.dtypes import BYTE, INT64, DType
from hal.runtime.threads import parallel_for

MANY = 2048
"""For fewer sequences, NumPy is done before a device has started."""

Counts = NDArray[Any]


class Narrowed(NamedTuple):
    counts: Counts  # unsigned, with a row for each vector
    greatest: int
    measures: list[Any]


def narrowed(
    vectors: Sequence[Counts],
    dtype: DType,
    measure: Callable[[Counts, slice], Any] = lambda counts, part: None,
) -> Narrowed | None:
    """A copy of equally long vectors in `dtype`, or wider if need be. None if one is negative.

    Each piece of the copy is measured while it is cached.
    """
    size, ceiling = len(vectors[0]), (1 << 8 * dtype.itemsize) - 1
    counts, tops, measures = np.empty((len(vectors), size), dtype), [0], []
    # Seen as unsigned, a negative number is above all others, so one pass finds both.
    unsigned = [vector.view(vector.dtype.str.replace("i", "u")) for vector in vectors]

    def narrow(piece: int) -> None:
        part = slice(piece * PIECE, (piece + 1) * PIECE)
        for row, vector, bits in zip(counts, vectors, unsigned, strict=True):
            top = int(bits[part].max())
            tops.append(
                1 << 63 if vector.dtype.kind == "i" and top >> 8 * bits.itemsize - 1 else top
            )
            row[part] = bits[part]
        measures.append(measure(counts[:, part], part))

    parallel_for(-(-size // PIECE), narrow)
    if (greatest := max(tops)) <= ceiling and greatest < 1 << 63:
        return Narrowed(counts, greatest, measures)
    return None if greatest >> 63 else narrowed(vectors, np.min_scalar_type(greatest), measure)


def upload(context: Context, counts: Counts) -> Tensor:
    tensor = creation.allocate(context, context.place, counts.shape, counts.dtype)
    transfer.upload(context, tensor, counts)
    return tensor


def sliced(
    call: Call, level: Indices, starts: Counts, lengths: Counts
) -> tuple[Indices, Tensor] | None:
    """The offsets of `sequence_slice`, and the first row of each slice.

    None if the host should work them out, or else say what is wrong.
    """
    count = len(starts)
    if count < MANY or not offered(call, "_slice_offsets"):
        return None
    whole = _narrow_lengths(level)

    def measure(counts: Counts, part: slice) -> int:
        skips, kept = counts
        fits = not ((skips > whole[part]) | (kept > whole[part] - skips)).any()
        return int(kept.sum(dtype=_holding(level.longest() * PIECE))) if fits else -1

    found = narrowed([starts, lengths], whole.dtype, measure)
    if found is None or min(found.measures) < 0:
        return None
    counts, place, offsets = found.counts, call.context.place, level.on(call.place)
    with place._side_context() as side:
        both, firsts, out = upload(side, counts), _new(side, count), _new(side, count + 1)
        run(side, "_slice_offsets", (offsets, both._rows(0, 1), both._rows(1, 2), firsts, out))
    return Deferred(count, sum(found.measures), lambda: offsets_of(counts[1]), out), firsts


def expanded(
    call: Call, level: Indices | None, repeats: Counts
) -> tuple[Indices, Indices | None, Tensor | None] | None:
    """For `sequence_expand`: the offsets of `repeats`, the result's, and each copy's first row.

    The last two need a `level`. None if the host should work them out, or say what is wrong.
    """
    count = len(repeats)
    if count < MANY or not offered(call, "_expand_offsets"):
        return None
    lengths = None if level is None else _narrow_lengths(level)
    longest = 1 if level is None else max(level.longest(), 1)

    def measure(counts: Counts, part: slice) -> tuple[int, int]:
        most = int(counts.max()) * PIECE
        copies = int(counts.sum(dtype=_holding(most)))
        if lengths is None:
            return copies, copies
        dtype = _holding(most * longest)
        return copies, int(np.multiply(counts[0], lengths[part], dtype=dtype).sum(dtype=dtype))

    found = narrowed([repeats], BYTE, measure)
    if found is None or found.greatest * max(count, call.x._shape[0]) >= 2**58:
        return None
    times, (copies, rows) = found.counts[0], map(sum, zip(*found.measures, strict=True))
    offsets = None if level is None else level.on(call.place)
    with call.context.place._side_context() as side:
        firsts = None if level is None else _new(side, copies)
        out = _new(side, 1 + (count if level is None else copies))
        run(side, "_expand_offsets", (upload(side, times), offsets, firsts, out))
    if lengths is None:
        return Deferred(count, copies, lambda: offsets_of(times), out), None, None

    def repeat_lengths() -> Int64s:
        return offsets_of(np.repeat(lengths, times.astype(np.int64)))

    by_input = Deferred(count, copies, lambda: offsets_of(times))
    return by_input, Deferred(copies, rows, repeat_lengths, out), firsts


def _holding(number: int) -> DType:
    return np.min_scalar_type(min(number, 2**63))


def _narrow_lengths(level: Indices) -> Counts:
    def find() -> Counts:
        offsets, lengths = level.values, np.empty(level.extent()[0], _holding(level.longest()))

        def subtract(piece: int) -> None:
            part = offsets[piece * PIECE : (piece + 1) * PIECE + 1]
            lengths[piece * PIECE : (piece + 1) * PIECE] = part[1:] - part[:-1]

        parallel_for(-(-len(lengths) // PIECE), subtract)
        return lengths

    return level.derived("narrow lengths", find)


def _new(context: Context, size: int) -> Tensor:
    return creation.allocate(context, context.place, (size,), INT64)
