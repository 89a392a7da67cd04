"""Pooling: a pass over row tiles, then a small one that joins what they cut."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from hal.plugin import Tensor, ir, longest_of, scratch, workspace
from hal.tiles import formula_source, rendering
from hal.tiles.device import Device, GroupSizeError, Launch, start_over
from hal.tiles.elements import WORD, DType, alignment, bits_of, c_type
from hal.tiles.geometry import Geometry
from hal.tiles.plans import check_status, new_status, searches, tile_plan


class Pooling:
    def __init__(
        self,
        device: Device,
        dtype: DType,
        width: int,
        aligned: int,
        mode: str,
        result: DType | None,
        ids: DType | None,
        factors: str | None,
        indexed: bool,
        heads: int,
        skips: bool,
        formula: ir.Formula | None = None,
    ) -> None:
        """Without a `result` dtype, it leaves what the mode's gradient needs of each sequence."""
        source = "GATHERED" if ids is not None else "PRODUCT" if factors == "each" else "DENSE"
        if result is None:
            program = ir.gradient(mode, dtype)
            parts = rendering.saved(program)
            stored, self.result_bytes = "Result", rendering.size_of(parts)
        else:
            program = ir.pooling(mode, dtype, indexed)
            parts, stored, self.result_bytes = [*program.outputs], c_type(result), result.itemsize
        sliced = width * dtype.itemsize > device.tuning.slice_bytes
        self.geometry = geometry = Geometry(
            *(device, dtype, width, aligned, program),
            source=source if formula is None else "COMPUTED",
            scaled=factors is not None or formula is not None,
            flat=formula is not None and formula.flat,
            stretch=2 if sliced and formula and formula_source.is_scattered(formula) else 1,
        )
        before: list[str] = []
        computing: dict[str, Any] = {}
        if formula is not None:
            functions = {"compute": geometry.vector}
            functions |= {"compute_word": WORD // program.dtype.itemsize} if formula.flat else {}
            found = formula_source.lookups(formula, geometry.rows, geometry.columns, geometry.room)
            before = ["formula", formula_source.render(formula, aligned == WORD, functions, found)]
            computing = {"FORMULA_BATCH": formula_source.batch(formula)}
        self._parts = [rendering.result(program, parts), "result"]
        self.quota = 2 * geometry.rows
        self.last_pad: tuple[Any, int] = None, 0  # with its bits, which take a microsecond to find
        self._macros = {
            "MODE": mode,  # for whoever reads the source
            "INDEXED": indexed,
            "CORRECTED": program.corrected,
            "SAVING": result is None,
            "RESULT": stored,
            "CONVERT": "narrow" if result is not None and result == dtype else "(RESULT)",
        }
        id_type = "i64" if ids is None else c_type(ids)
        self._kernel = functools.partial(
            geometry.tile_kernel,
            "pool_tiles",
            [*self._parts, "pool"],
            before,
            **computing,
            ID=id_type,
            QUOTA=self.quota,
            RESULT_BYTES=self.result_bytes * geometry.vector,
            WIDE_FACTORS=factors == "wide",
            HEADS=heads,
            HEAD_WIDTH=geometry.width // heads if heads > 1 else 0,  # else widths share a kernel
            SKIPS=skips,
            **self._macros,
        )

        # Not `cached_property`, which would slow every attribute.
        self._tiles: Launch | None = None
        self._unjoined: Launch | None = None
        self._all_short: Launch | None = None
        self._join: Launch | None = None

    def _build_tiles(self) -> Launch:
        self._tiles = self._kernel()
        return self._tiles

    def _build_unjoined(self) -> Launch:
        self._unjoined = self._kernel(UNJOINED=True)
        return self._unjoined

    def _build_all_short(self) -> Launch:
        self._all_short = self._kernel(ALL_SHORT=True)
        return self._all_short

    def _build_join(self) -> Launch:
        nbytes = self.result_bytes * self.geometry.join_vector
        self._join = self.geometry.join_kernel(self._parts, RESULT_BYTES=nbytes, **self._macros)
        return self._join

    def run(
        self,
        context: Any,
        rows: int,
        x: Tensor | None,
        ids: Tensor | None,
        factors: Tensor | None,
        offsets: Tensor,
        status: Tensor | None,
        pad_bits: int,
        index: Tensor | None,
        out: Tensor,
        correction_bits: int = 0,
        skip: int = -1,
        more: tuple[tuple[Tensor, ...], tuple[int, ...]] = ((), ()),
    ) -> None:
        """`more` has a formula's tensors and scalars."""
        geometry, sequences = self.geometry, offsets.shape[0] - 1
        plan = found = partial = None
        if rows <= geometry.rows:
            tiles, launch, search = 1, self._tiles or self._build_tiles(), False
        elif longest := longest_of(offsets):  # then there is a LoD to keep the plan
            tiles, search = -(-rows // geometry.rows), False
            plan = tile_plan(context, offsets, tiles, geometry.rows)
            if longest <= geometry.short:
                launch = self._all_short or self._build_all_short()
            else:
                launch = self._tiles or self._build_tiles()
                partial = workspace(context, tiles * geometry.cut_bytes)
        else:
            tiles = -(-rows // geometry.rows)
            plan, found, partial = room_for_cuts(context, geometry, offsets, tiles, 128)
            if partial is None:
                launch, search = self._unjoined or self._build_unjoined(), True
            else:
                launch, search = self._tiles or self._build_tiles(), plan is None
        launch(
            context,
            (tiles + (sequences - 1) // self.quota) * geometry.slices,
            (x, ids, factors, offsets, plan, found, status, partial, index, out) + more[0],
            (
                rows,
                geometry.width,
                sequences,
                tiles,
                geometry.slices,
                0 if x is None else x.shape[0],
                skip,
                pad_bits,
                correction_bits,
                search,
            )
            + more[1],
        )
        if partial is not None:
            sizes = (geometry.join_width, tiles, geometry.join_slices, 0, pad_bits, correction_bits)
            tensors = (found if plan is None else plan, partial, index, out)
            (self._join or self._build_join())(context, geometry.join_groups(tiles), tensors, sizes)


def pool(
    context: Any,
    x: Tensor,
    ids: Tensor | None,
    factors: Tensor | None,
    offsets: Tensor,
    mode: str,
    pad_bits: int,
    index: Tensor | None,
    out: Tensor,
    trusted: bool = False,
    correction_bits: int = 0,
    skip: int = -1,
) -> None:
    """Pool the rows of `x`, or those that `ids` picks, which are in range if they are `trusted`.

    `factors` has one number for each head of each pooled row. The id `skip` gives zeros.
    """
    prepared = _pooling(context.device, x, ids, factors, mode, index, out, skip >= 0)
    status = None if ids is None or trusted else new_status(context)
    rows = (x if ids is None else ids).shape[0]
    prepared.run(
        context, rows, x, ids, factors, offsets, status, pad_bits, index, out, correction_bits, skip
    )
    if ids is not None and status is not None:
        check_status(context, status, ids.dtype)


def _pooling(
    device: Device,
    x: Tensor,
    ids: Tensor | None,
    factors: Tensor | None,
    mode: str,
    index: Tensor | None,
    out: Tensor | None,
    skips: bool = False,
) -> Pooling:
    rows, bits = x.shape[0], device.position(x)
    if out is not None and out.dtype == x.dtype:
        bits |= device.position(out)
    elif out is not None and alignment(device.position(out)) < WORD:
        bits |= x.dtype.itemsize  # a vector of other results may need more alignment
    scaling, heads = None, 1
    if factors is not None:
        scaling = "rows" if factors.dtype == x.dtype else "wide"
        heads = factors.size // (rows if ids is None else ids.shape[0])
        if ids is None and scaling == "rows" and factors.size == x.size and heads > 1:
            bits, scaling, heads = bits | device.position(factors), "each", 1
        bits |= x.nbytes // rows // heads  # a vector lies in one head
    id_dtype = None if ids is None else ids.dtype
    result = None if out is None else out.dtype
    key = (x.dtype, x.size // rows, alignment(bits), mode, result, id_dtype)
    variant = (*key, scaling, index is not None, heads, skips)
    prepared: Pooling | None = device.variants.get(variant)
    if prepared is None:
        prepared = device.variants[variant] = Pooling(device, *variant)
    return prepared


def sequence_pool(
    context: Any,
    x: Tensor,
    offsets: Tensor,
    mode: str,
    pad: Any,
    index: Tensor | None,
    out: Tensor,
    correction: Any = None,
) -> None:
    # Small calls are bound by Python, so the variant is also kept under a quicker key.
    device: Device = context.device
    position, shape = device.position, x.shape
    start, result = position(x) % WORD, position(out) % WORD
    key = (mode, x.dtype, shape[1:], start, out.dtype, result, index is None)
    prepared: Pooling | None = device.variants.get(key)
    if prepared is None:
        prepared = device.variants[key] = _pooling(device, x, None, None, mode, index, out)
    known, bits = prepared.last_pad
    if known is not pad:
        prepared.last_pad = pad, (bits := bits_of(pad))
    correction_bits = 0 if correction is None else bits_of(correction)
    try:  # `within_limits`, without its call
        prepared.run(
            context, shape[0], x, None, None, offsets, None, bits, index, out, correction_bits
        )
        return
    except GroupSizeError as refusal:
        limit = refusal.limit
    start_over(sequence_pool, limit, context, x, offsets, mode, pad, index, out, correction)


def save_for_gradient(
    context: Any, x: Tensor, offsets: Tensor, mode: str, correction_bits: int
) -> Tensor:
    """Scratch memory with a Result for each column of each sequence."""
    prepared = _pooling(context.device, x, None, None, mode, None, None)
    shape = (offsets.shape[0] - 1, x.size // x.shape[0] * prepared.result_bytes)
    saved = scratch(context, shape, np.uint8)
    prepared.run(context, x.shape[0], x, None, None, offsets, None, 0, None, saved, correction_bits)
    return saved


def embedding_pool(
    context: Any,
    table: Tensor,
    ids: Tensor,
    weights: Tensor | None,
    offsets: Tensor,
    mode: str,
    index: Tensor | None,
    out: Tensor,
) -> None:
    pool(context, table, ids, weights, offsets, mode, 0, index, out)


def embedding_pool_mixed(
    context: Any,
    table: Tensor,
    ids: Tensor,
    weights: Tensor,
    offsets: Tensor,
    mode: str,
    out: Tensor,
) -> None:
    pool(context, table, ids, weights, offsets, mode, 0, None, out)


def room_for_cuts(
    context: Any, geometry: Geometry, offsets: Tensor, tiles: int, few: int
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """The tile plan, or else room for the tiles to leave it; and room for the cut sequences.

    Up to `few` tiles that search need none of that.
    """
    search = searches(offsets, tiles, geometry.slices)
    if search and not geometry.needs_join(tiles, offsets.shape[0] - 1, few):
        return None, None, None
    partial = workspace(context, tiles * geometry.cut_bytes)
    if search:
        return None, scratch(context, (tiles + 1, 3), np.int64), partial
    return tile_plan(context, offsets, tiles, geometry.rows), None, partial
