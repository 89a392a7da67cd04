"""The kernels that only move bytes, in the widest units that rows and alignment allow."""

from __future__ import annotations

from typing import Any

from hal.plugin import Tensor
from hal.tiles.elements import alignment, c_type, pattern_of
from hal.tiles.mapping import map_tiles, positions
from hal.tiles.plans import check_status, new_status


def fill(context: Any, out: Tensor, value: Any) -> None:
    unit = alignment(out.nbytes | positions(context, out))
    map_tiles(context, "moves", (("FILL", 1),), out, 1, unit, scalars=(*pattern_of(value), 0))


def copy_rows(
    context: Any, x: Tensor, offsets: Tensor, starts: Tensor | None, step: int, out: Tensor
) -> None:
    _copy(context, x, offsets, starts, out, ("STEP", f"({step})"))


def try_copy_rows(context: Any, x: Tensor, offsets: Tensor, starts: Tensor, out: Tensor) -> None:
    _copy(context, x, offsets, starts, out, ("STEP", 1), ("GUESSED", 1))


def _copy(
    context: Any, x: Tensor, offsets: Tensor, starts: Tensor | None, out: Tensor, *more: Any
) -> None:
    rows = out.shape[0]
    unit = alignment(out.nbytes // rows | positions(context, x, out))
    macros = (("COPY_ROWS", 1), ("STARTS", starts is not None), *more)
    map_tiles(
        context, "moves", macros, out, rows, unit, tensors=(x, starts), offsets=offsets, ragged=True
    )


def join_rows(
    context: Any, x: Tensor, x_offsets: Tensor, y: Tensor, offsets: Tensor, out: Tensor
) -> None:
    rows, tensors, macros = out.shape[0], (x, y, x_offsets), (("JOIN_ROWS", 1),)
    unit = alignment(out.nbytes // rows | positions(context, x, y, out))
    map_tiles(
        context, "moves", macros, out, rows, unit, tensors=tensors, offsets=offsets, ragged=True
    )


def pad_rows(context: Any, x: Tensor, offsets: Tensor, pad: Any, left: bool, out: Tensor) -> None:
    row = pad if isinstance(pad, Tensor) else None
    row_bytes = out.nbytes // (out.shape[0] * out.shape[1])
    piece = alignment(row_bytes | positions(context, x, row, out))
    unit = min(alignment(out.nbytes // out.shape[0] | positions(context, out)), 4 * piece)
    map_tiles(
        context,
        "moves",
        (("PAD_ROWS", 1), ("LEFT", left), ("PAD_ROW", row is not None), ("PIECE_BYTES", piece)),
        out,
        out.shape[0],
        unit,
        tensors=(x, row),
        scalars=(*(pattern_of(pad) if row is None else (0, 0)), row_bytes // piece),
        offsets=offsets,
    )


def mask_rows(context: Any, lengths: Tensor, one: Any, out: Tensor) -> None:
    rows, macros = lengths.size, (("MASK_ROWS", 1), ("ID", c_type(lengths.dtype)))
    unit = alignment(out.nbytes // rows | positions(context, out))
    scalars = (*pattern_of(one), out.dtype.itemsize)
    map_tiles(context, "moves", macros, out, rows, unit, tensors=(lengths,), scalars=scalars)


def window_rows(
    context: Any, x: Tensor, offsets: Tensor, start: int, pad: Any, out: Tensor
) -> None:
    rows, window = out.shape[:2]
    unit = alignment(x.nbytes // rows | positions(context, x, out))
    start = max(min(start, rows), -rows - window)  # further out is all padding, and could overflow
    map_tiles(
        context,
        "moves",
        (("WINDOW_ROWS", 1), ("WINDOW", window)),
        out,
        rows,
        unit,
        tensors=(x,),
        scalars=(*pattern_of(pad), start),
        offsets=offsets,
        ragged=True,
    )


def gather(context: Any, table: Tensor, ids: Tensor, out: Tensor) -> None:
    rows, limit, status = out.shape[0], table.shape[0], new_status(context)
    map_tiles(
        context,
        "moves",
        (("GATHER", 1), ("ID", c_type(ids.dtype))),
        out,
        rows,
        alignment(out.nbytes // rows | positions(context, table, out)),
        tensors=(table, ids),
        scalars=(0, 0, limit),
        status=status,
    )
    check_status(context, status, ids.dtype)


def find_tokens(context: Any, x: Tensor, tokens: Tensor, out: Tensor) -> None:
    if not tokens.size:
        fill(context, out, out.dtype.type(0))
        return
    macros = (("FIND_TOKENS", 1), ("ID", c_type(x.dtype)))
    map_tiles(context, "moves", macros, out, 1, 1, tensors=(x, tokens), scalars=(0, 0, tokens.size))
