"""Softmax: a pass over row tiles, and a second one over the sequences that are too long for it."""

from __future__ import annotations

from functools import cached_property
from typing import Any

from hal.plugin import Tensor, ir, longest_of
from hal.tiles.device import Device, Launch
from hal.tiles.elements import DType, alignment
from hal.tiles.geometry import Geometry
from hal.tiles.plans import WAVE
from hal.tiles.reductions import room_for_cuts

_REACH = 4  # tiles of one sequence that a group takes alone, while the cache holds them
_SPAN = 4  # tiles for a group of softmax_edges
_PATIENCE = 64  # looks at a state that another group has yet to write
_UNWRITTEN = "(-1)"  # a state is one word, whose top is no NaN
_WORDS_EACH = 16  # that a work-item of softmax_start clears


class _Softmax:
    def __init__(self, device: Device, dtype: DType, width: int, aligned: int, log: bool) -> None:
        self.geometry = Geometry(device, dtype, width, aligned, ir.pooling("logsumexp", dtype))
        self._log = log

    @cached_property
    def tiles(self) -> Launch:
        return self._kernel("softmax_tiles", "softmax", "softmax_tiles", HOLDS=False)

    @cached_property
    def start(self) -> Launch:
        geometry = self.geometry
        macros = {"ROWS": geometry.rows, "WORDS_EACH": _WORDS_EACH, "UNWRITTEN": _UNWRITTEN}
        return geometry.device.kernel("softmax_start", ["softmax_start"], geometry.group, **macros)

    @cached_property
    def holding(self) -> Launch:
        macros = {"HOLDS": True, "PATIENCE": _PATIENCE, "UNWRITTEN": _UNWRITTEN}
        return self._kernel("softmax_tiles", "softmax", "softmax_tiles", **macros)

    @cached_property
    def join(self) -> Launch:
        return self.geometry.join_kernel([], LOGARITHM=self._log)

    @cached_property
    def edges(self) -> Launch:
        return self._kernel("softmax_edges", "softmax_edges", MOST_SPAN=_SPAN)

    def _kernel(self, name: str, *parts: str, **macros: object) -> Launch:
        return self.geometry.tile_kernel(name, ["normalise", *parts], LOGARITHM=self._log, **macros)


def sequence_softmax(context: Any, x: Tensor, offsets: Tensor, log: bool, out: Tensor) -> None:
    device: Device = context.device
    rows = x.shape[0]
    variant = (x.dtype, x.size // rows, alignment(device.position(x) | device.position(out)), log)
    prepared: _Softmax | None = device.variants.get(("softmax", variant))
    if prepared is None:
        prepared = device.variants["softmax", variant] = _Softmax(device, *variant)
    geometry = prepared.geometry
    width, slices, tiles = geometry.width, geometry.slices, -(-rows // geometry.rows)
    plan = found = partial = None
    if tiles > 1:
        plan, found, partial = room_for_cuts(context, geometry, offsets, tiles, 16)
    sizes, waves = (rows, width, offsets.shape[0] - 1, tiles, slices), tiles * slices // WAVE + 1
    tensors = (x, offsets, plan, found, partial, out)
    if partial is None:
        prepared.tiles(context, tiles * slices, tensors, (*sizes, rows, tiles > 1))
        return
    # Most groups may wait, while the others keep memory busy.
    held = device.groups_at_once * 3 // 4 // slices if x.dtype.itemsize < 8 else 0
    if geometry.room < 0:
        launch, reach = prepared.tiles, 0
    elif held > 1 and waves > 1 and plan is not None:
        launch, reach = prepared.holding, held * geometry.rows
        words = tiles * geometry.cut_bytes // 8
        groups = -(-words // (geometry.group * _WORDS_EACH))
        prepared.start(context, groups, (plan, partial), (words, tiles, held))
    else:  # so many rounds of groups hide one that takes longer
        launch, reach = prepared.tiles, min(waves, _REACH) * geometry.rows
    launch(context, tiles * slices, tensors, (*sizes, reach, plan is None))
    if reach < (longest_of(offsets) or rows):
        plan, span = found if plan is None else plan, min(waves // 2 + 1, _SPAN)
        joining = (geometry.join_width, tiles, geometry.join_slices, reach, 0, 0)
        prepared.join(context, geometry.join_groups(tiles), (plan, partial, None, None), joining)
        apart = -(-tiles // span)
        edges = (rows, width, tiles, slices, reach, span, apart)
        prepared.edges(context, apart * slices, (x, plan, partial, out), edges)
