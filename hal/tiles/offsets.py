"""Working out a result's offsets on the device: for slicing, expanding and erasing."""

from __future__ import annotations

from typing import Any

import numpy as np

from hal.plugin import Tensor, scratch
from hal.tiles.device import Device, Launch
from hal.tiles.elements import WORD, c_type

_COUNTS, _COPIED_ROWS, _SET_BITS = range(3)  # as in source/offsets.cl
_MOST_GROUPS = 2048  # of a running sum: each reads the totals of those before it


def slice_offsets(context: Any, cuts: Tensor, offsets: Tensor, starts: Tensor, out: Tensor) -> None:
    _running_sums(context, cuts, _COUNTS, None, out)
    sizes = (starts.size, cuts.dtype.itemsize)
    _each(context, "skip_rows", starts.size, (offsets, cuts, starts), sizes)


def expand_offsets(
    context: Any, repeats: Tensor, offsets: Tensor | None, starts: Tensor | None, out: Tensor
) -> None:
    if offsets is None:
        _running_sums(context, repeats, _COUNTS, None, out)
        return
    copies, bases = (scratch(context, offsets.shape, np.int64) for _ in range(2))
    _running_sums(context, repeats, _COUNTS, None, copies)
    _running_sums(context, repeats, _COPIED_ROWS, offsets, bases)
    tensors = (offsets, copies, bases, starts, out)
    _each(context, "place_copies", out.size, tensors, (repeats.size, out.size - 1))


def mark_kept(
    context: Any,
    x: Tensor,
    tokens: Tensor,
    offsets: Tensor,
    marks: Tensor,
    before: Tensor,
    lengths: Tensor | None,
    out: Tensor,
) -> None:
    device: Device = context.device
    if tokens.nbytes == 1 and not device.position(x) % WORD:
        _each(context, "mark_bytes", marks.size, (x, tokens, marks), (x.size,))
    else:
        mark = _kernel(device, "mark_rows", c_type(x.dtype))
        mark(context, x.size // _tile(device) + 1, (x, tokens, marks), (x.size, tokens.size))
    _running_sums(context, marks, _SET_BITS, None, before)
    sizes = (out.size - 1, 0 if lengths is None else lengths.dtype.itemsize)
    _each(context, "shrink_offsets", out.size - 1, (offsets, marks, before, lengths, out), sizes)


def keep_marked(context: Any, x: Tensor, marks: Tensor, before: Tensor, out: Tensor) -> None:
    keep = _kernel(context.device, "keep_rows", f"u{8 * x.dtype.itemsize}")
    keep(context, -(-x.size // _tile(context.device)), (x, marks, before, out), (x.size,))


def _running_sums(
    context: Any, counts: Tensor, kind: int, offsets: Tensor | None, out: Tensor
) -> None:
    group, launch = context.device.group_limit, _kernel(context.device, "sum_terms")
    terms = out.size - 1
    run = max(-(-terms // (group * _MOST_GROUPS)), 4)
    groups, sizes = -(-terms // (group * run)), (terms, counts.dtype.itemsize, kind, run)
    tensors = (counts, offsets, scratch(context, (groups,), np.int64), out)
    if groups > 1:
        launch(context, groups, tensors, (*sizes, 0))
    launch(context, groups, tensors, (*sizes, 1))


def _each(
    context: Any, name: str, count: int, tensors: tuple[Tensor | None, ...], sizes: tuple[int, ...]
) -> None:
    """Launch at least `count` work-items."""
    device: Device = context.device
    _kernel(device, name)(context, -(-count // device.group_limit), tensors, sizes)


def _tile(device: Device) -> int:
    return max(8 * device.group_limit, 32)


def _kernel(device: Device, name: str, id_type: str = "i64") -> Launch:
    launch: Launch | None = device.variants.get((name, id_type))
    if launch is None:
        erases = name in ("mark_rows", "mark_bytes", "shrink_offsets", "keep_rows")
        launch = device.variants[name, id_type] = device.kernel(
            name,
            ["erase"] if erases else ["scan", "offsets"],
            device.group_limit,
            ID=id_type,
            TILE=_tile(device),
        )
    return launch
