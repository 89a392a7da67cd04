"""`sequence_conv`. A BLAS is slow on small filters, and needs the windows written out first."""

from __future__ import annotations

import numpy as np

from hal.plugin import Context, Tensor, host_view, scratch
from hal_cpu.kernels import arithmetic, moves, tiles
from hal_cpu.kernels.tiles import Batch
from hal_cpu.simd import (
    Buffer,
    Value,
    Variable,
    constant,
    kernel,
    loop,
    maximum,
    minimum,
    where,
)

# A filter that stays in a core's own cache. For larger ones the BLAS is as fast.
_MOST_FILTER_BYTES = 256 << 10
_MOST_DEPTH = 1024  # terms that are added one after another

# The sums of so many rows, by a strip of so many bytes, fit into the registers of AVX2.
_ROWS, _STRIP_BYTES = 6, 64
_TILE_ROWS = 512


def convolve(
    context: Context, x: Tensor, offsets: Tensor, start: int, filter: Tensor, out: Tensor
) -> None:
    rows, width, (depth, outputs) = x.shape[0], tiles.width_of(x), filter.shape
    dtype = np.dtype(np.float64 if x.dtype == np.float64 else np.float32)
    small = depth <= _MOST_DEPTH and filter.size * dtype.itemsize <= _MOST_FILTER_BYTES
    if x.size < tiles.SPECIAL_SIZE or not small:
        windows = scratch(context, (rows, depth // width, width), x.dtype)
        moves.window_rows(context, x, offsets, start, x.dtype.type(0), windows)
        arithmetic.matmul(context, windows.reshape((rows, depth)), filter, False, False, out)
        return
    # Strip after strip. The last overlaps its neighbour; only a row narrower than one spills.
    lanes = _STRIP_BYTES // dtype.itemsize
    lefts = np.arange(0, outputs, lanes).clip(0, max(outputs - lanes, 0))
    columns = (lefts[:, None] + np.arange(lanes)).clip(0, outputs - 1)
    strips = np.ascontiguousarray(host_view(filter)[:, columns].swapaxes(0, 1), dtype)
    batch = Batch(offsets, min(max(tiles.TILE_BYTES // depth, _ROWS), _TILE_ROWS))
    zeros = np.zeros(width, x.dtype)
    _convolve(batch.count(rows), batch, x, zeros, start, depth // width, strips, outputs, out)


@kernel
def _convolve(
    number: Value,
    batch: Batch,
    x: Buffer,
    zeros: Buffer,
    start: Value,
    window: Value,
    strips: Buffer,
    outputs: Value,
    out: Buffer,
) -> None:
    tile, width, lanes = batch.tile(number), zeros.size, _STRIP_BYTES // strips.dtype.itemsize
    out = out.until(tile.bottom * outputs)
    owners = Buffer.local(2 * _TILE_ROWS, np.dtype(np.int64))  # the sequence of each row
    for s, top, bottom in batch.pieces(tile):
        for row in loop(top, bottom):
            owners[row - tile.top] = s

    def source(row: Value, k: Value) -> Buffer:
        """Row k of this row's window."""
        s, wanted = owners[row - tile.top], row + start + k
        inside = (wanted - batch.offsets[s]).view(np.uint64) < batch.length(s).view(np.uint64)
        address = where(inside, x.address(wanted * width), zeros.address(0))
        return Buffer.at(address, width, x.stored)

    for top in loop(tile.top, tile.bottom, _ROWS):
        rows = [minimum(top + i, tile.bottom - 1) for i in range(_ROWS)]
        for left in loop(0, outputs, lanes, once=True):
            sums = [Variable(constant([0] * lanes, strips.dtype)) for _ in rows]
            for k in loop(0, window, once=True):
                sources = [source(row, k) for row in rows]
                first = (left * window + k * lanes) * width
                for c in loop(0, width, once=True):
                    weights = strips.get(first + c * lanes, lanes)
                    for total, values in zip(sums, sources, strict=True):
                        total.value = weights.multiply_add(values[c], total.value)
            column = minimum(left, maximum(outputs - lanes, 0))
            for row, total in zip(rows, sums, strict=True):
                out.store(row * outputs + column, total.value)
