"""Tile plans, and the check of ids: the small launches around the main ones."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from hal.plugin import Tensor, alarm, cached_plan, check_later, host_view, keeps_plans, scratch
from hal.tiles.device import Device

WAVE = 2048  # a GPU runs about so many groups at once


def searches(offsets: Tensor, tiles: int, slices: int) -> bool:
    """Whether each tile should find its own cuts, as a plan would serve only this call.

    The searches of one wave overlap.
    """
    return tiles > 1 and tiles * slices <= WAVE and not keeps_plans(offsets)


def tile_plan(context: Any, offsets: Tensor, tiles: int, tile_rows: int) -> Tensor | None:
    """The cuts of source/cuts.cl, made on the device and kept with the LoD."""
    if tiles == 1:
        return None
    return cached_plan(
        context,
        offsets,
        ("cuts", tile_rows),
        lambda: _make_plan(context, offsets, tiles, tile_rows),
    )


def _make_plan(context: Any, offsets: Tensor, tiles: int, tile_rows: int) -> Tensor:
    device: Device = context.device
    group = min(device.group_limit, 64)
    if "plan" not in device.variants:
        device.variants["plan"] = device.kernel("plan_tiles", ["plan"], group)
    plan = scratch(context, (tiles + 1, 3), np.int64)
    sizes = (offsets.shape[0] - 1, tiles, tile_rows)
    device.variants["plan"](context, tiles // group + 1, (offsets, plan), sizes)
    return plan


def new_status(context: Any, explain: Callable[..., Exception] | None = None) -> Tensor:
    """Zeroed memory for `report_id`. `explain` makes the error of its three integers."""
    if (shared := alarm(context, explain or _bad_id)) is not None:
        return shared  # type: ignore[no-any-return]
    device: Device = context.device
    if "clear" not in device.variants:
        device.variants["clear"] = device.kernel("clear_status", ["status"], 1)
    status = scratch(context, (3,), np.int64)
    device.variants["clear"](context, 1, (status,), ())
    return status


def check_status(context: Any, status: Tensor, dtype: Any = np.int64) -> None:
    """Fail the running kernel's results, without a wait, if it reported an id of `dtype`."""
    watch_status(context, status, lambda flag, bits, end: _bad_id(flag, bits.astype(dtype), end))


def watch_status(context: Any, status: Tensor, explain: Callable[..., Exception]) -> None:
    if status.shape[0] > 3:  # an alarm
        return
    answer = scratch(context, (3,), np.int64, pinned=True)
    context.device.download(context, answer, status)

    def check() -> None:
        if (report := host_view(answer))[0]:
            raise explain(*report)

    check_later(context, check)


def _bad_id(reported: int, value: int, limit: int, *_: int) -> IndexError:
    return IndexError(f"id {value} is out of range: it must be in [0, {limit})")
