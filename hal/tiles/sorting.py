"""Sorting within sequences; source/merging.cl has the method."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from hal.plugin import Tensor, scratch
from hal.tiles.device import Device, Launch
from hal.tiles.elements import DType, bits_of, is_float
from hal.tiles.moves import fill
from hal.tiles.plans import tile_plan

_RUN = 9  # items for each work-item: an odd number spreads them over the banks of local memory
_NARROW_ROWS = (1 << 32) - 1  # so many rows' numbers fit in a word beside a key of 32 bits
_MERGING_GROUPS = 4096  # a few times as many as a GPU runs at once
_PARTS = {  # a file for each, as a compiler works through all kernels that it is given
    "sort_tiles": ("merging", "sort"),
    "plan_merges": ("merging", "merge_plan"),
    "merge_pieces": ("merging", "merge"),
    "find_runs": ("runs",),
}


class _Variant(NamedTuple):
    size: int  # of a value
    wide: bool  # whether an item takes two words
    group: int

    @classmethod
    def of(cls, device: Device, x: Tensor) -> _Variant:
        wide = x.dtype.itemsize == 8 or x.shape[0] > _NARROW_ROWS
        fitting = max(device.local_bytes // (_RUN * (19 if wide else 11)), 1)  # with its Layout
        return cls(x.dtype.itemsize, wide, min(1 << fitting.bit_length() - 1, device.group_limit))

    @property
    def least_whole(self) -> int:
        return self.group // 4 + 1

    def whole(self, longest: int) -> int:
        """No tile's edge cuts a sequence of so many rows. Tiles leave that much room.

        Where no sequence fills a tile, that costs less than many small merges.
        """
        tile = self.group * _RUN
        return max(self.least_whole, tile // 8 * (self.least_whole < longest < tile))

    def kernel(self, device: Device, name: str) -> Launch:
        launch: Launch | None = device.variants.get((name, self))
        if launch is None:
            parts = ["items", *_PARTS[name]]
            macros = {
                "BYTES": self.size,
                "WIDE": self.wide,
                "RUN": _RUN,
                "LEAST_WHOLE": self.least_whole,
            }
            launch = device.variants[name, self] = device.kernel(name, parts, self.group, **macros)
        return launch


def _order(dtype: DType) -> tuple[int, int]:
    """`sign` and `infinity` of source/items.cl."""
    sign = 0 if dtype.kind in "bu" else 1 << 8 * dtype.itemsize - 1
    return bits_of(np.uint64(sign)), bits_of(np.array(np.inf, dtype)) if is_float(dtype) else 0


def sort_rows(
    context: Any,
    x: Tensor,
    offsets: Tensor,
    longest: int,
    descending: bool,
    numbers: bool,
    out: Tensor,
) -> None:
    outputs = (out, None) if numbers else (None, out)
    _sort(context, x, offsets, longest, descending, 0, *outputs)


def top_rows(
    context: Any,
    x: Tensor,
    offsets: Tensor,
    longest: int,
    descending: bool,
    pad: Any,
    index: Tensor,
    out: Tensor,
) -> None:
    fill(context, index, np.int64(-1))
    fill(context, out, pad)
    _sort(context, x, offsets, longest, descending, out.shape[1], index, out)


def _sort(
    context: Any,
    x: Tensor,
    offsets: Tensor,
    longest: int,
    descending: bool,
    k: int,
    index: Tensor | None,
    out: Tensor | None,
) -> None:
    device: Device = context.device
    variant, rows, width = _Variant.of(device, x), x.shape[0], math.prod(x.shape[1:])
    whole = variant.whole(longest)
    stride = variant.group * _RUN - whole
    tiles = -(-rows // stride)
    plan, outputs = tile_plan(context, offsets, tiles, stride), (x, index, out)
    wanted = (index is not None) + 2 * (out is not None)
    options = (width, k, *_order(x.dtype), -descending, wanted)
    most_pieces = min((longest - 2) // stride + 2, tiles) if longest > whole else 1
    passes = ((most_pieces - 1).bit_length() + 1) // 2
    pieces = merged = counts = None
    if passes:
        shape = (x.size, 1 + variant.wide)
        pieces, counts = scratch(context, shape, np.int64), scratch(context, (passes,), np.int32)
        merged = scratch(context, shape, np.int64) if passes > 1 else None
    sizes = (rows, offsets.shape[0] - 1, tiles, whole, passes)
    variant.kernel(device, "sort_tiles")(
        context, tiles * width, (*outputs, offsets, plan, pieces, counts), (*options, *sizes)
    )
    if not passes:
        return
    most = 2 * tiles * width
    merges, groups = scratch(context, (most, 10), np.int64), min(most, _MERGING_GROUPS)
    listed = scratch(context, (most,), np.int64)
    for turn in range(passes):
        variant.kernel(device, "plan_merges")(
            context,
            -(-most // variant.group),
            (plan, pieces, counts, listed, merges),
            (width, k, rows, tiles, whole, turn),
        )
        variant.kernel(device, "merge_pieces")(
            context,
            groups,
            (*outputs, counts, listed, merges, pieces, merged),
            (*options, turn, groups),
        )
        pieces, merged = merged, pieces


def find_runs(context: Any, x: Tensor, offsets: Tensor, out: Tensor) -> None:
    variant, sequences = _Variant.of(context.device, x), offsets.shape[0] - 1
    launch = variant.kernel(context.device, "find_runs")
    for count, starts in ((x.size, 0), (sequences, sequences)):
        groups = -(-count // variant.group)
        launch(context, groups, (x, offsets, out), (x.size, starts, *_order(x.dtype)))
