"""Launching the kernels of source/map.cl."""

from __future__ import annotations

from typing import Any

from hal.plugin import Tensor
from hal.tiles.device import Device
from hal.tiles.elements import DType, element_macros
from hal.tiles.plans import searches, tile_plan

_MOST_UNITS = 8192


def map_tiles(
    context: Any,
    part: str,
    macros: tuple[tuple[str, object], ...],
    out: Tensor,
    rows: int,
    unit: int,
    *,
    tensors: tuple[Tensor | None, ...] = (),
    scalars: tuple[int, int, int] = (0, 0, 0),
    offsets: Tensor | None = None,
    ragged: bool = False,
    status: Tensor | None = None,
    computes: tuple[DType, DType] | None = None,
    rendered: str = "",
) -> None:
    """Write `out` as `rows` rows of units of `unit` bytes, with the `produce` that `macros` pick.

    `computes` has the stored and the computing dtype, for a kernel that needs them. `rendered` is
    source that `part` needs, and must follow from `macros` and `computes`.
    """
    device: Device = context.device
    width = out.nbytes // unit // rows
    units = min(device.tuning.map_bytes // unit, _MOST_UNITS)
    narrow = width == 1 and rows > 1
    slices = -(-width // units)
    tile_rows, tile_columns = (units // width, width) if slices == 1 else (1, units)
    tiles = -(-rows // tile_rows)
    search = ragged and offsets is not None and searches(offsets, tiles, slices)
    key = (macros, unit, narrow, computes, search)
    launch = device.variants.get(key)
    if launch is None:
        defines: dict[str, object] = {"VECTOR_BYTES": unit}
        if computes is not None:
            defines = element_macros(*computes, unit // computes[0].itemsize)
        # Where each unit needs a lookup for its sequence, more and smaller groups hide that wait.
        looks_up = ragged and narrow and tensors[1:2] not in ((), (None,))
        launch = device.variants[key] = device.kernel(
            "map_tiles",
            ["map", *filter(None, (rendered, part)), "map_kernel"],
            min(device.tuning.map_group >> looks_up, device.group_limit),
            RAGGED=ragged,
            NARROW=narrow,
            SEARCHES=search,
            MOST_ROWS=units,
            **defines,
            **dict(macros),
        )
    plan, sequences = None, 0
    if ragged and offsets is not None:
        sequences = offsets.shape[0] - 1
        plan = None if search else tile_plan(context, offsets, tiles, tile_rows)
    inverse = -(-(1 << 31) // tile_columns)
    launch(
        context,
        tiles * slices,
        (*(*tensors, None, None, None)[:3], offsets, plan, status, out),
        (rows, width, sequences, tiles, tile_rows, slices, tile_columns, inverse, *scalars),
    )


def positions(context: Any, *tensors: Tensor | None) -> int:
    """The tensors' positions or-ed together, for `alignment`."""
    bits = 0
    for tensor in tensors:
        if tensor is not None:
            bits |= context.device.position(tensor)
    return bits
