"""Launching source/running.cl."""

from __future__ import annotations

from typing import Any

import numpy as np

from hal.plugin import Tensor, ir, scratch
from hal.tiles import rendering
from hal.tiles.device import Device, Launch
from hal.tiles.elements import DType, bits_of, c_type, element_macros
from hal.tiles.plans import tile_plan

_MOST_GROUPS = 4096  # a few waves of a GPU's; each may read the totals of all before it
_MOST_COLUMNS = 128  # of a slice. Groups drift apart, so narrower ones would read at random
_NARROW = 4  # columns
_LOCAL_BYTES = 24 << 10  # so that this never limits the groups of a multiprocessor


def scan_rows(
    context: Any,
    x: Tensor,
    offsets: Tensor,
    mode: str,
    reverse: bool,
    exclusive: bool,
    factor: Any,
    initial: Tensor | None,
    index: Tensor | None,
    out: Tensor,
) -> None:
    device: Device = context.device
    rows, width = x.shape[0], x.size // x.shape[0]
    columns = min(1 << (int(width) - 1).bit_length(), _MOST_COLUMNS, device.group_limit)
    varies = isinstance(factor, Tensor)
    given = varies, initial is not None, index is not None
    key = (mode, x.dtype, out.dtype, columns, bool(width == columns), *given)
    if ("scan", key) not in device.variants:
        device.variants["scan", key] = _variant(device, *key)
    launch, tile_rows, state_bytes = device.variants["scan", key]
    tiles, slices = -(-rows // tile_rows), -(-width // columns)
    groups = _MOST_GROUPS // (1 if columns <= _NARROW else 2)
    stripe_tiles = -(-tiles // max(groups // slices, 1))
    stripes = -(-tiles // stripe_tiles)
    plan = tile_plan(context, offsets, tiles, tile_rows)
    totals = scratch(context, (stripes * width * state_bytes,), np.uint8) if stripes > 1 else None
    tensors = (x, factor if varies else None, initial, offsets, plan, totals, index, out)
    sizes = (rows, width, offsets.shape[0] - 1, tiles, stripe_tiles, slices)
    bits = 0 if varies or factor is None else bits_of(factor)
    options = (int(reverse), int(exclusive), bits)
    if stripes > 1:
        launch(context, (stripes - 1) * slices, tensors, (*sizes, *options, 0))
    launch(context, stripes * slices, tensors, (*sizes, *options, 1))


def _variant(
    device: Device,
    mode: str,
    dtype: DType,
    gives: DType,
    columns: int,
    exact_width: bool,
    varies: bool,
    resumes: bool,
    indexed: bool,
) -> tuple[Launch, int, int]:
    """The kernel, and its rows in a tile and bytes in a state."""
    program, group = ir.scanning(mode, dtype, indexed), device.group_limit
    if columns <= _NARROW:  # many lanes would wait long for each other's merges
        group = min(group, 64 if mode == "recur" else 128)
    lanes, state_bytes = group // columns, rendering.size_of(program.start)
    line = 1 << lanes.bit_length() // 2
    states = (group + group // line + columns) * (state_bytes + 1) + 4 * lanes
    room = min(device.local_bytes, _LOCAL_BYTES) - states
    # A recurrence's merges are dear, and with one factor there are registers for longer runs.
    longest = 32 if mode == "recur" and columns <= _NARROW and not varies else 16
    run = max(min(room // (group * program.dtype.itemsize * (1 + varies)), longest) - 1 | 1, 1)
    launch = device.kernel(
        "scan_tiles",
        [rendering.scan(program), "running"],
        group,
        **element_macros(dtype, program.dtype, 1),
        OUTPUT=c_type(gives),
        COLUMNS=columns,
        LINE=line,
        RUN=run,
        EXACT_WIDTH=exact_width,
        ADVANCES=program.advance is not program.step,
        RESUMES=resumes,
        VARIES=varies,
        INDEXED=indexed,
    )
    return launch, lanes * run, state_bytes
