"""Launching source/counting.cl."""

from __future__ import annotations

from typing import Any

import numpy as np

from hal.plugin import Tensor, scratch, signatures
from hal.tiles.device import Device, Launch

_KINDS = ("clipped", "combinations", "product", "slices", "picked")  # these two as in the source
_TURNS = 7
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
    count = max(ends.size, 1)
    run = -(-count // (tile * _MOST_GROUPS)) * tile
    groups = -(-count // run)
    totals = scratch(context, (groups,), np.int64)

    def count_into(to: Tensor, groups: int, firsts: Tensor | None, finishes: int) -> None:
        given = int(starts is not None), int(firsts is not None)
        sizes = (ends.size, _KINDS.index(kind), n, *given, run, finishes)
        launch(context, groups, (starts, ends, other, totals, firsts, to), sizes)

    if kind == "picked":
        count_into(counts := scratch(context, ends.shape, np.int64), groups, firsts, 0)
        ends, kind, n, firsts = counts, "clipped", signatures.MOST_COUNTED, None
    elif groups > 1:
        count_into(out, groups - 1, None, 0)
    count_into(out, groups, firsts, 1)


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
