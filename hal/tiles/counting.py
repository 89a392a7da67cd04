"""Launching source/counting.cl."""

from __future__ import annotations

from typing import Any

import numpy as np

from hal.plugin import Tensor, scratch, signatures
from hal.tiles.device import Device, Launch
from hal.tiles.mapping import map_tiles

_KINDS = ("clipped", "combinations", "product", "slices", "picked")  # these two as in the source
_TURNS = 7
_CACHED = 2 << 20  # offsets
_MOST_GROUPS = 2048  # each reads the totals of those before it


def count_offsets(
    context: Any,
    ends: Tensor,
    starts: Tensor | None,
    other: Tensor | None,
    kind: str,
    n: int,
    firsts: Tensor | None,
    out: Tensor,
) -> None:
    launch, tile = _kernel(context.device, "count_tiles")
    sequences = max(ends.size, 1)
    run = -(-sequences // (tile * _MOST_GROUPS)) * tile
    groups = -(-sequences // run)
    totals = scratch(context, (groups,), np.int64)

    def count(groups: int, finishes: int, kind: str, n: int, *tensors: Tensor | None) -> None:
        starts, ends, firsts, to = tensors
        given = int(starts is not None), int(firsts is not None)
        sizes = (out.size - 1, _KINDS.index(kind), n, *given, run, finishes)
        launch(context, groups, (starts, ends, other, totals, firsts, to), sizes)

    if kind == "picked" and other is not None:
        counts = scratch(context, ends.shape, np.int64)
        count(groups, 0, kind, n, _lower_halves(context, other, ends.size), ends, firsts, counts)
        count(groups, 1, "clipped", signatures.MOST_COUNTED, None, counts, None, out)
        return
    if groups > 1:
        count(groups - 1, 0, kind, n, starts, ends, None, out)
    count(groups, 1, kind, n, starts, ends, firsts, out)


def _lower_halves(context: Any, offsets: Tensor, picks: int) -> Tensor | None:
    """For many picks at random among very many offsets, as twice as many stay in the cache."""
    if offsets.size < _CACHED or 4 * picks < offsets.size:
        return None
    halves = scratch(context, offsets.shape, np.uint32)
    map_tiles(context, "moves", (("LOWER_HALVES", 1),), halves, 1, 4, tensors=(offsets,))
    return halves


def number_tuples(
    context: Any,
    offsets: Tensor,
    other: Tensor | None,
    edges: Tensor,
    n: int,
    slot: int,
    out: Tensor,
) -> None:
    launch, tile = _kernel(context.device, "number_tuples")
    kind = _KINDS.index("combinations" if other is None else "product")
    sizes = (offsets.size - 1, out.size, kind, n, slot)
    launch(context, -(-out.size // tile), (offsets, other, edges, out), sizes)


def _kernel(device: Device, name: str) -> tuple[Launch, int]:
    """With the size of its tiles."""
    group = min(device.group_limit, 1 << (device.local_bytes // 128).bit_length() - 1)
    if name not in device.variants:
        device.variants[name] = device.kernel(name, ["scan", "counting"], group)
    return device.variants[name], _TURNS * group
