"""Kernels that move rows, whatever their dtype.

They write whole vectors in rising order. What spills past the end of a span is overwritten by the
next span, and the stores stop at the end of the tile, so no span needs a tail.
"""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from contextlib import AbstractContextManager
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from hal.plugin import Context, Tensor, address, host_view, issue, parallel_copy, parallel_for
from hal_cpu.kernels import tiles
from hal_cpu.kernels.ids import Ids
from hal_cpu.kernels.tiles import Batch
from hal_cpu.simd import (
    Buffer,
    Fixed,
    Value,
    Variable,
    constant,
    kernel,
    loop,
    maximum,
    minimum,
    when,
    where,
    writing,
)

_PIECE_BYTES = 1 << 20
_VECTOR_BYTES = 64
_NARROW_WORDS = 7
_BLENDED = 4  # vectors; their rows are counted in lanes as narrow as int8
_PREFETCH_BYTES = 4096
_WORDS = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}


class Rows(NamedTuple):
    """A kernel's argument: rows of `width` words. With a Fixed width, a vector holds several."""

    width: Any
    lanes: int
    streams: bool

    def writing(self, out: Buffer, top: Value, bottom: Value) -> AbstractContextManager[Buffer]:
        return writing(out, top * self.width, bottom * self.width, self.lanes, self.streams)

    def copy(
        self, out: Buffer, row: Value, x: Buffer, source: Value, count: Value, ahead: Any = None
    ) -> None:
        target, start = row * self.width, source * self.width
        for i in self._vectors(target, count * self.width):
            if ahead is not None:
                x.prefetch(start + i + ahead, self.lanes)
            out.store(target + i, x.load(start + i, self.lanes))

    def _vectors(self, target: Value, size: Value) -> Iterator[Value]:
        """Loop over a span. Vectors after the first are aligned: a store across lines is slow."""
        if isinstance(self.width, Fixed):  # most spans end here, with no branch
            yield constant(0)
            with when(size > self.lanes):
                yield from loop(constant(self.lanes) - target % self.lanes, size, self.lanes, True)
        else:
            skew = where(size > 2 * self.lanes, target % self.lanes, 0)
            yield from (maximum(i, 0) for i in loop(skew * -1, size, self.lanes))

    def fill(self, out: Buffer, row: Value, pad: Buffer, count: Value) -> None:
        """Repeat the row that `_pad_row` gave."""
        if isinstance(self.width, Fixed):
            return self.repeat(out, row, pad, constant(0), count)
        target, period, passed = row * self.width, pad.size - self.lanes, Variable(0)
        for i in self._vectors(target, count * self.width):
            passed.value += where(i - passed.value >= period, period, 0)
            out.store(target + i, pad.get(i - passed.value, self.lanes))

    def repeated(self, x: Buffer, row: Value) -> Value:
        """A vector full of one narrow row."""
        # Shuffles from a whole register are cheap; from an odd-sized vector they are not.
        whole = x.load(row * self.width, 1 << (self.width - 1).bit_length())
        return whole.pick(lane % self.width for lane in range(self.lanes))

    def copy_one(self, out: Buffer, row: Value, x: Buffer, source: Value) -> None:
        if isinstance(self.width, Fixed):
            out.put(row * self.width, x.get(source * self.width, self.width))
        else:  # the last vector overlaps the one before, as a load past the end of `x` is slow
            last = maximum(self.width - self.lanes, 0)
            for i in loop(0, self.width, self.lanes):
                i = minimum(i, last)
                out.store(row * self.width + i, x.load(source * self.width + i, self.lanes))

    def repeat(self, out: Buffer, row: Value, x: Buffer, source: Value, count: Value) -> None:
        if isinstance(self.width, Fixed):
            vector = self.repeated(x, source)
            for i in self._vectors(row * self.width, count * self.width):
                out.store(row * self.width + i, vector)
        else:
            for target in loop(row, row + count):
                self.copy_one(out, target, x, source)

    def reverse(self, out: Buffer, row: Value, x: Buffer, end: Value, count: Value) -> None:
        width = self.width
        # The processor cannot follow reads that run backwards in short spans, and then jump ahead.
        ahead = constant(_PREFETCH_BYTES // x.stored.itemsize) // width + 1
        short = count < 4 * ahead

        def upcoming(j: Value) -> Value:
            return where(short, end + j + ahead, end - j - ahead)

        if isinstance(width, Fixed):
            rows = self.lanes // width
            order = [r * width + c for r in reversed(range(rows)) for c in range(width)]
            for j in loop(0, count, rows, once=True):
                x.prefetch(upcoming(j) * width, len(order))
                out.store(
                    (row + j) * width, x.load((end - j - rows) * width, len(order)).pick(order)
                )
        else:
            for j in loop(0, count):
                self.prefetch(x, upcoming(j))
                self.copy_one(out, row + j, x, end - j - 1)

    def prefetch(self, x: Buffer, row: Value) -> None:
        start = row * self.width
        if isinstance(self.width, Fixed):
            x.prefetch(start)
        else:
            for i in loop(start, start + minimum(self.width, _PREFETCH_BYTES), _VECTOR_BYTES):
                x.prefetch(i)


def _layout(x: Tensor, out: Tensor, longest: int = 1 << 62) -> tuple[Rows, np.dtype[Any], int]:
    """The rows of `x`, the dtype of their words, and how many of them make a tile.

    No span has more than `longest` rows.
    """
    nbytes = tiles.width_of(x) * x.dtype.itemsize
    word, tile_rows = min(nbytes & -nbytes, 8), max(1, tiles.tile_bytes(out.nbytes) // nbytes)
    streams = out.nbytes >= tiles.STREAM_BYTES
    if (
        nbytes < _VECTOR_BYTES
        and nbytes // word <= _NARROW_WORDS
        and out.size >= tiles.SPECIAL_SIZE
    ):
        width = nbytes // word
        rows = min(tiles.rows_per_vector(width), 1 << (longest - 1).bit_length())
        return Rows(Fixed(width), Fixed(rows * width), streams), _WORDS[word], tile_rows
    return Rows(nbytes, Fixed(_VECTOR_BYTES), streams), _WORDS[1], tile_rows


def _pad_row(pad: Any, x: Tensor, word: np.dtype[Any]) -> Any:
    """The row as often as fills a vector, and then one more vector of its repetitions."""
    width, lanes = tiles.width_of(x), _VECTOR_BYTES // x.dtype.itemsize
    count = tiles.count_tiles(lanes, width)
    rows = np.empty((2 * count, width), x.dtype)
    rows[:] = host_view(pad).reshape(-1) if isinstance(pad, Tensor) else pad
    return rows.reshape(-1)[: count * width + lanes].view(word)


def memcpy(context: Context, dst: Tensor, src: Tensor) -> None:
    ends = address(dst), address(src)
    issue(_copy, None, (*ends, dst.nbytes), ends)


def _copy(stream: None, target: int, source: int, nbytes: int) -> None:
    if nbytes < _PIECE_BYTES:
        ctypes.memmove(target, source, nbytes)
    else:
        parallel_copy(_bytes_at(target, nbytes), _bytes_at(source, nbytes))


def fill(context: Context, out: Tensor, value: Any) -> None:
    start = address(out)
    issue(partial(_fill, out.dtype, value), None, (start, out.nbytes), [start])


def _fill(dtype: Any, value: Any, stream: None, start: int, nbytes: int) -> None:
    flat, step = _bytes_at(start, nbytes).view(dtype), 4 * _PIECE_BYTES // dtype.itemsize
    parallel_for(
        tiles.count_tiles(flat.size, step), lambda i: flat[i * step : (i + 1) * step].fill(value)
    )


def _bytes_at(start: int, nbytes: int) -> Any:
    layout = {"version": 3, "typestr": "|u1", "shape": (nbytes,), "data": (start, False)}
    return np.asarray(SimpleNamespace(__array_interface__=layout))


def copy_rows(
    context: Context, x: Tensor, offsets: Tensor, starts: Tensor | None, step: int, out: Tensor
) -> None:
    rows, word, tile_rows = _layout(x, out)
    batch = Batch(offsets, tile_rows)
    _copy_rows(batch.count(out.shape[0]), batch, rows, (x, word), starts, Fixed(step), (out, word))


@kernel
def _copy_rows(
    number: Value,
    batch: Batch,
    rows: Rows,
    x: Buffer,
    starts: Buffer | None,
    step: int,
    out: Buffer,
) -> None:
    tile = batch.tile(number)
    with rows.writing(out, tile.top, tile.bottom) as out:
        move = {1: rows.copy, 0: rows.repeat, -1: rows.reverse}[step]
        for s, top, bottom in batch.pieces(tile):
            source = (s if starts is None else starts[s]) + (top - batch.offsets[s]) * step
            move(out, top, x, source, bottom - top)


def join_rows(
    context: Context, x: Tensor, x_offsets: Tensor, y: Tensor, offsets: Tensor, out: Tensor
) -> None:
    rows, word, tile_rows = _layout(x, out)
    batch = Batch(offsets, tile_rows)
    _join_rows(batch.count(out.shape[0]), batch, rows, (x, word), x_offsets, (y, word), (out, word))


@kernel
def _join_rows(
    number: Value, batch: Batch, rows: Rows, x: Buffer, x_offsets: Buffer, y: Buffer, out: Buffer
) -> None:
    tile = batch.tile(number)
    with rows.writing(out, tile.top, tile.bottom) as out:
        for s, top, bottom in batch.pieces(tile):
            own, end = x_offsets[s] + top - batch.offsets[s], x_offsets[s + 1]
            middle = minimum(top + maximum(end - own, 0), bottom)
            rows.copy(out, top, x, minimum(own, end), middle - top)
            rows.copy(out, middle, y, maximum(middle - end, 0), bottom - middle)


def pad_rows(
    context: Context, x: Tensor, offsets: Tensor, pad: Any, left: bool, out: Tensor
) -> None:
    count, length = out.shape[:2]
    rows, word, tile_rows = _layout(x, out, length)
    args = (x, word), offsets, _pad_row(pad, x, word), bool(left), length, (out, word)
    if isinstance(rows.width, Fixed) and length * rows.width <= _BLENDED * rows.lanes:
        share = max(tile_rows // length, 1)
        vectors = Fixed(tiles.count_tiles(length * rows.width, rows.lanes))
        _blend_rows(tiles.count_tiles(count, share), share, vectors, rows, *args)
    else:
        _pad_rows(tiles.count_tiles(count * length, tile_rows), tile_rows, rows, *args)


@kernel
def _blend_rows(
    number: Value,
    share: Value,
    vectors: int,
    rows: Rows,
    x: Buffer,
    offsets: Buffer,
    pad: Buffer,
    left: bool,
    length: Value,
    out: Buffer,
) -> None:
    """Pad narrow rows to a few vectors. Each lane chooses, so no branch depends on a sequence."""
    first, last = number * share, minimum((number + 1) * share, offsets.size - 1)
    width, padding = rows.width, rows.repeated(pad, constant(0))
    own = constant([lane // width for lane in range(rows.lanes)], f"i{x.dtype.itemsize}")
    with rows.writing(out, first * length, last * length) as out:
        for s in loop(first, last):
            count = minimum(offsets[s + 1] - offsets[s], length)
            source = offsets[s + 1] - length if left else offsets[s]
            later = minimum(s + 16, offsets.size - 2)
            x.prefetch(
                (offsets[later + 1] - length if left else offsets[later]) * width, rows.lanes
            )
            offsets.prefetch(s + 128)
            for row in range(0, vectors * rows.lanes // width, rows.lanes // width):
                values = x.load((source + row) * width, rows.lanes)
                before = own < ((length - count if left else count) - row).to(own.dtype)
                choices = (padding, values) if left else (values, padding)
                out.store((s * length + row) * width, where(before, *choices))


@kernel
def _pad_rows(
    number: Value,
    tile_rows: Value,
    rows: Rows,
    x: Buffer,
    offsets: Buffer,
    pad: Buffer,
    left: bool,
    length: Value,
    out: Buffer,
) -> None:
    top = number * tile_rows
    bottom = minimum(top + tile_rows, (offsets.size - 1) * length)
    with rows.writing(out, top, bottom) as out:
        for s in loop(top // length, (bottom - 1) // length + 1):
            base, count = s * length, offsets[s + 1] - offsets[s]
            with when(length < 4):  # so few rows of each sequence make no stream
                later = minimum(s + 8, offsets.size - 2)
                rows.prefetch(x, offsets[later + 1] - length if left else offsets[later])
            first, last = maximum(base, top), minimum(base + length, bottom)
            start = base + length - count if left else base  # where row 0 belongs, even if cut off
            edge = minimum(maximum(start if left else start + count, first), last)
            ahead = where(count <= length, tiles.NEAR_BYTES // x.stored.itemsize, 0)
            if left:
                rows.fill(out, first, pad, edge - first)
                rows.copy(out, edge, x, offsets[s] + edge - start, last - edge, ahead)
            else:
                rows.copy(out, first, x, offsets[s] + first - start, edge - first, ahead)
                rows.fill(out, edge, pad, last - edge)


def window_rows(
    context: Context, x: Tensor, offsets: Tensor, start: int, pad: Any, out: Tensor
) -> None:
    window = out.shape[1]
    rows, word, tile_rows = _layout(x, out, window)
    batch = Batch(offsets, max(1, tile_rows // window))
    args = (x, word), int(start), window, _pad_row(pad, x, word), (out, word)
    _window_rows(batch.count(x.shape[0]), batch, rows, *args)


@kernel
def _window_rows(
    number: Value,
    batch: Batch,
    rows: Rows,
    x: Buffer,
    start: Value,
    window: Value,
    pad: Buffer,
    out: Buffer,
) -> None:
    tile = batch.tile(number)
    with rows.writing(out, tile.top * window, tile.bottom * window) as out:
        for s, top, bottom in batch.pieces(tile):
            ends = batch.offsets[s], batch.offsets[s + 1]
            for row in loop(top, bottom):
                base, source = row * window, row + start
                inside = (source >= ends[0]) & (source + window <= ends[1])
                with when(inside, likely=True):
                    rows.copy(out, base, x, source, window)
                with when(~inside, likely=False):
                    first, last = (minimum(maximum(end - source, 0), window) for end in ends)
                    with when(first > 0):
                        rows.fill(out, base, pad, first)
                    rows.copy(out, base + first, x, source + first, last - first)
                    with when(last < window):
                        rows.fill(out, base + last, pad, window - last)


def gather(context: Context, table: Tensor, ids: Tensor, out: Tensor) -> None:
    rows, word, tile_rows = _layout(table, out)
    checked = Ids.below(table.shape[0], ids)
    ahead = max(2, _PREFETCH_BYTES // max(rows.width * word.itemsize, _VECTOR_BYTES))
    args = rows, (table, word), checked, ahead, (out, word)
    _gather(tiles.count_tiles(ids.size, tile_rows), tile_rows, *args)
    checked.check(ids)


@kernel
def _gather(
    number: Value, tile_rows: Value, rows: Rows, table: Buffer, ids: Ids, ahead: Value, out: Buffer
) -> None:
    top = number * tile_rows
    bottom = minimum(top + tile_rows, ids.values.size)
    with rows.writing(out, top, bottom) as out:
        for row in loop(top, bottom):
            rows.prefetch(table, ids.peek(row + ahead))
            rows.copy_one(out, row, table, ids.at(row))
