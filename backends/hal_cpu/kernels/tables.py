"""Adding rows or numbers up by id, in sums that stay in the cache.

Floats add in 64 bits, which is as accurate as adding in blocks.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from hal.plugin import Context, Tensor, host_view, scratch
from hal_cpu.kernels import tiles
from hal_cpu.kernels.ids import Ids, accumulate
from hal_cpu.kernels.tiles import Batch
from hal_cpu.simd import (
    Buffer,
    Fixed,
    Value,
    constant,
    kernel,
    loop,
    maximum,
    minimum,
    when,
    where,
    writing,
)

_LANES = 16
_SUMS = 1 << 15  # of a bucket
_BAND = 1024  # wider rows are cut into bands of columns
_LOW_BITS = 16  # of an entry hold its row in the bucket, and the others the row to add
_PART, _MOST_PARTS, _MOST_PIECES = 1 << 16, 16, 64
_CELLS = 2048  # of a scatter's row, at a time


class _Buckets(NamedTuple):
    """A kernel's argument: the table in buckets of `1 << shift` rows, and their entries.

    Entries are also cut every `piece`. A piece within one bucket is summed apart, into `partial`,
    so that a few common ids do not leave all the work to one thread.
    """

    offsets: Any
    entries: Any
    shift: Any
    width: Any
    bands: Any
    pitch: Any  # of a row of sums: whole vectors
    lanes: int
    piece: Any
    partial: Any


def sum_by_id(
    context: Context, rows: Tensor, ids: Tensor, bags: Tensor | None, mode: str, out: Tensor
) -> None:
    """Deal the ids into buckets of the table, in their order, and then add up each bucket."""
    if bags is not None and mode != "sum":
        rows = _divided_by_length(context, rows, bags, mode == "sqrt")
    limit, width = out.shape[0], tiles.width_of(out)
    narrow = width < _LANES and ids.size >= tiles.SPECIAL_SIZE
    lanes = 1 << (width - 1).bit_length() if narrow else _LANES
    pitch, bands = min(width + -width % lanes, _BAND), tiles.count_tiles(width, _BAND)
    shift = min((_SUMS // pitch).bit_length() - 1, (limit - 1).bit_length())
    count, checked = ((limit - 1) >> shift) + 1, Ids.below(limit, ids)

    places = ids.size + (0 if bags is None else bags.size - 1)
    parts = max(1, min(ids.size // max(_PART, 2 * count), _MOST_PARTS))
    batch, stride = Batch(bags, tiles.count_tiles(places, parts)), count + 16
    counts, offsets = (
        scratch(context, (parts, stride), np.int64),
        scratch(context, (count + 1,), np.int64),
    )
    entries = scratch(context, (ids.size,), np.int64)
    _deal(parts, checked, batch, shift, counts, stride, None)
    checked.check(ids)
    accumulate(1, counts, stride, offsets)
    _deal(parts, checked, batch, shift, counts, stride, entries)

    piece = max(ids.size // _MOST_PIECES, 8 << shift, _PART // pitch)
    crowded = ids.size >= piece and np.diff(host_view(offsets)).max() >= piece
    pieces = ids.size // piece * bands if crowded else 0
    partial = scratch(context, (max(pieces * pitch << shift, 1),), np.int64)
    buckets = _Buckets(offsets, entries, shift, width, bands, pitch, Fixed(lanes), piece, partial)
    if pieces:
        _sum_piece(pieces, buckets, rows)
    _sum_bucket(count * bands, buckets, rows, out.nbytes >= tiles.STREAM_BYTES, out)


def _divided_by_length(context: Context, x: Tensor, offsets: Tensor, root: bool) -> Tensor:
    dtype, shape = np.dtype(f"f{max(x.dtype.itemsize, 4)}"), (x.shape[0], tiles.width_of(x))
    lengths = np.diff(host_view(offsets)).clip(1).astype(dtype)[:, None]
    out, divisors = scratch(context, shape, x.dtype), np.sqrt(lengths) if root else lengths
    with np.errstate(all="ignore"):
        np.divide(host_view(x).reshape(shape), divisors, host_view(out), casting="unsafe")
    return out


@kernel
def _deal(
    part: Value,
    ids: Ids,
    batch: Batch,
    shift: Value,
    counts: Buffer,
    stride: Value,
    entries: Buffer | None,
) -> None:
    """Count from zero; or, with `entries`, count on from each bucket's start and write them."""
    base = part * stride
    if entries is None:
        for i in loop(base, base + stride):
            counts[i] = 0
    for position, source in _positions(part, ids, batch, entries is not None):
        own = ids.at(position)
        bucket = own >> shift
        count = counts[base + bucket]
        counts[base + bucket] = count + 1
        if entries is not None:
            entries.prefetch(count + 8)
            entries[count] = source << _LOW_BITS | own - (bucket << shift)


def _positions(part: Value, ids: Ids, batch: Batch, sourced: bool) -> Iterator[tuple[Value, Value]]:
    """Loop over a part of the ids: each one's position and, if `sourced`, the row that it adds."""
    if batch.offsets is None:
        top = part * batch.tile_rows
        bottom = minimum(top + batch.tile_rows, ids.values.size)
    elif sourced:
        for s, top, bottom in batch.pieces(batch.tile(part)):
            for position in loop(top, bottom):
                yield position, s
        return
    else:
        _, _, top, bottom = batch.tile(part)
    for position in loop(top, bottom):
        yield position, position


def _wide(x: Buffer) -> np.dtype[Any]:
    return np.dtype(f"{x.dtype.kind}8")


class _Sums:
    """One band of one bucket."""

    def __init__(self, number: Value, buckets: _Buckets, rows: Buffer) -> None:
        self.buckets, self.rows = buckets, rows
        self.number, self.band = number // buckets.bands, number % buckets.bands
        self.left = self.band * _BAND
        self.columns = minimum(buckets.width - self.left, _BAND)
        self.size = buckets.pitch << buckets.shift
        self.dtype = _wide(rows)
        self.values = Buffer.local(_SUMS + _LANES, self.dtype)
        for i in loop(0, self.size, _LANES):
            self.values.put(i, constant([0] * _LANES, self.dtype))

    def add(self, first: Value, stop: Value) -> None:
        entries, lanes, width = self.buckets.entries, self.buckets.lanes, self.buckets.width
        ahead = maximum(constant(768) // maximum(self.columns, _LANES), 2)
        for i in loop(first, stop):
            entry, later = entries[i], entries[minimum(i + ahead, entries.size - 1)]
            source, coming = ((e >> _LOW_BITS) * width + self.left for e in (entry, later))
            target = (entry & (1 << _LOW_BITS) - 1) * self.buckets.pitch
            self.rows.prefetch(coming + self.columns - 1)
            for c in loop(0, self.columns, lanes, once=True):
                self.rows.prefetch(coming + c, lanes)
                row = self.rows.load(source + c, lanes).to(self.dtype)
                self.values.put(target + c, self.values.get(target + c, lanes) + row)

    def partial(self, piece: Value) -> Buffer:
        start = (piece * self.buckets.bands + self.band) * self.size
        partial: Buffer = self.buckets.partial
        return partial.view(self.dtype, start).until(self.size)


@kernel
def _sum_piece(number: Value, buckets: _Buckets, rows: Buffer) -> None:
    offsets, first = buckets.offsets, number // buckets.bands * buckets.piece
    bucket = tiles.last_where(offsets.size, lambda b: offsets[b] <= first)
    with when(offsets[bucket + 1] >= first + buckets.piece):
        sums = _Sums(number, buckets, rows)
        sums.add(first, first + buckets.piece)
        for i in loop(0, sums.size, _LANES):
            sums.partial(sums.number).store(i, sums.values.get(i, _LANES))


@kernel
def _sum_bucket(number: Value, buckets: _Buckets, rows: Buffer, streams: bool, out: Buffer) -> None:
    sums, piece, width = _Sums(number, buckets, rows), buckets.piece, buckets.width
    first, stop = buckets.offsets[sums.number], buckets.offsets[sums.number + 1]
    low, high = (first + piece - 1) // piece, stop // piece  # the pieces that are summed already
    for k in loop(low, high):
        for i in loop(0, sums.size, _LANES):
            sums.values.put(i, sums.values.get(i, _LANES) + sums.partial(k).load(i, _LANES))
    cut = minimum(low * piece, stop)
    for side in loop(0, 2):
        after = side > 0
        sums.add(where(after, maximum(high * piece, cut), first), where(after, stop, cut))

    top = sums.number << buckets.shift
    height = minimum(constant(1) << buckets.shift, out.size // width - top)
    flat = buckets.pitch.equals(width)  # then the sums are one stretch of the output
    height, columns = where(flat, 1, height), where(flat, height * width, sums.columns)
    together = where(buckets.bands > 1, 1, height)  # rows that touch
    for upper in loop(0, height, together):
        start = (top + upper) * width + sums.left
        with writing(out, start, start + together * columns, _LANES, streams) as target:
            for row in loop(0, together):
                for c in loop(0, columns, _LANES):
                    values = sums.values.get((upper + row) * buckets.pitch + c, _LANES)
                    target.store(start + row * width + c, values)


def scatter_cells(
    context: Context, x: Tensor, ids: Tensor, updates: Tensor, offsets: Tensor, out: Tensor
) -> None:
    count, columns = x.shape[:2]
    checked, height = Ids.below(columns, ids), max(8 * _CELLS // columns, 1)
    args = x, checked, updates, offsets, out.nbytes >= tiles.STREAM_BYTES, out
    _scatter(tiles.count_tiles(count, height), height, columns, *args)
    checked.check(ids)


@kernel
def _scatter(
    number: Value,
    height: Value,
    columns: Value,
    x: Buffer,
    ids: Ids,
    updates: Buffer,
    offsets: Buffer,
    streams: bool,
    out: Buffer,
) -> None:
    dtype = _wide(x)
    sums, zeros = Buffer.local(_CELLS + _LANES, dtype), constant([0] * _LANES, dtype)
    for c in loop(0, minimum(columns, _CELLS), _LANES):
        sums.put(c, zeros)
    top = number * height
    bottom = minimum(top + height, offsets.size - 1)
    with writing(out, top * columns, bottom * columns, _LANES, streams) as target:
        for s in loop(top, bottom):
            for left in loop(0, columns, _CELLS):
                for row in loop(offsets[s], offsets[s + 1]):
                    # The ids of other slices meet in a spare cell.
                    cell = minimum((ids.at(row) - left).view(np.uint64), _CELLS).view(np.int64)
                    sums[cell] += updates[row].to(dtype)
                start = s * columns + left
                for c in loop(0, minimum(columns - left, _CELLS), _LANES):
                    x.prefetch(start + c + 512)
                    total = x.load(start + c, _LANES).to(dtype) + sums.get(c, _LANES)
                    target.store(start + c, total)
                    sums.put(c, zeros)
