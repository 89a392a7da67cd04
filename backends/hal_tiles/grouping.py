"""Grouping positions by id."""

from __future__ import annotations

from typing import Any

import numpy as np

from hal.plugin import Tensor, UnsupportedError, scratch
from hal_tiles.device import Device, Launch
from hal_tiles.elements import c_type
from hal_tiles.plans import check_status, new_status

_DIGIT_BITS = 4
_RUN = 16  # keys a work-item


def group_ids(context: Any, ids: Tensor, offsets: Tensor, order: Tensor) -> None:
    device: Device = context.device
    count, limit, group = ids.size, offsets.size - 1, device.group_limit
    shift, bits = (count - 1).bit_length(), (limit - 1).bit_length()
    if limit << shift >= 1 << 63:
        raise UnsupportedError(
            f"cannot group {count} ids for {limit} rows: their product must stay below 2**62"
        )
    keys, status = scratch(context, (count,), np.int64), new_status(context)
    sizes = (count, limit, shift)
    pack = _kernel(device, "pack_keys", "keys", c_type(ids.dtype))
    pack(context, -(-count // group), (ids, status, keys), sizes)
    # A library sorts all 64 bits, which loses to one or two passes of ours.
    if bits <= 2 * _DIGIT_BITS or not device.library_sort(context, keys):
        keys = _radix_sort(context, keys, range(shift, shift + bits, _DIGIT_BITS))
    unpack = _kernel(device, "unpack_keys", "keys")
    unpack(context, max(count, limit) // group + 1, (keys, offsets, order), sizes)
    check_status(context, status, ids, limit)


def _radix_sort(context: Any, keys: Tensor, shifts: range) -> Tensor:
    device: Device = context.device
    count, digits = keys.size, 1 << _DIGIT_BITS
    groups = -(-count // (device.group_limit * _RUN))
    spare = scratch(context, (count,), np.int64)
    counts = scratch(context, (digits * (groups + 1),), np.int64)
    for shift in shifts:
        sizes = (count, groups, shift)
        _kernel(device, "count_digits", "radix")(context, groups, (keys, counts), sizes)
        _kernel(device, "scan_counts", "radix")(context, digits, (counts,), (groups,))
        _kernel(device, "move_keys", "radix")(context, groups, (keys, counts, spare), sizes)
        keys, spare = spare, keys
    return keys


def _kernel(device: Device, name: str, part: str, id_type: str = "i64") -> Launch:
    if (name, id_type) not in device.recipes:
        device.recipes[name, id_type] = device.kernel(name, [part], device.group_limit, ID=id_type)
    launch: Launch = device.recipes[name, id_type]
    return launch
