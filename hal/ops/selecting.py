"""Operators that keep some rows, or some sequences."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import pairwise
from typing import Any

import numpy as np

from hal.data import creation, operands
from hal.data.indices import Indices
from hal.data.lod import NO_LOD, LoD, from_levels, levels_of, with_innermost
from hal.data.snapshots import Snapshot
from hal.data.tensor import Tensor
from hal.dtypes import BOOL, BYTE, INT64, UINT64
from hal.errors import LoDError
from hal.kernels.dispatch import run_anywhere
from hal.kernels.signatures import MOST_COUNTED
from hal.memory.span import rows_of, view_of
from hal.ops import counting, unseen
from hal.ops.batch import Batch, joined, offsets
from hal.ops.call import INTEGERS, Call
from hal.ops.ids import flat_ids, paired, sort, take
from hal.ops.rearranging import moved_back
from hal.ops.record import Operator, Result, regrouped
from hal.queues.hazards import is_ready, read_on_host
from hal.queues.tasks import nothing
from hal.runtime.allocating import out_of_memory
from hal.runtime.context import queue_of

__all__ = ["sequence_filter", "sequence_head", "sequence_select", "sequence_tail"]

_WORTH_A_GUESS = 8 << 20  # bytes; a smaller copy is over before the host has its size


def sequence_head(x: Tensor, n: int) -> Tensor:
    """The first `n` rows of each sequence, or all of a shorter one.

    >>> hal.ops.sequence_head(hal.ragged([[1, 2, 3], [], [4]]), 2).tolist()
    [[1, 2], [], [4]]
    """
    return _clipped(Call("sequence_head", x), n, tail=False)


def sequence_tail(x: Tensor, n: int) -> Tensor:
    """The last `n` rows of each sequence, or all of a shorter one.

    >>> hal.ops.sequence_tail(hal.ragged([[1, 2, 3], [], [4]]), 2).tolist()
    [[2, 3], [], [4]]
    """
    return _clipped(Call("sequence_tail", x), n, tail=True)


def _clipped(call: Call, n: int, tail: bool) -> Tensor:
    x, level, n = call.x, call.innermost(call.x.lod), call.integer(n, "n", 0)
    kept = counting.clipped(call, level, n, tail)
    return _copy(call, kept.firsts, kept, with_innermost(x.lod, kept))


def _copy(call: Call, starts: Tensor, kept: Indices, lod: LoD) -> Tensor:
    out = call.new((lod.rows, *call.x.shape[1:]), lod)
    return call.run("copy_rows", call.x, kept.on(call.place), starts, 1, out)


def _moving(name: str, role: str) -> dict[str, Any]:
    """The part of a record that is the same for all these, given their second argument."""

    def gradient(ops: Any, a: Any, grad: Any) -> Any:
        return moved_back(ops, a.x, grad, lambda x: getattr(ops, name)(x, getattr(a, role)))

    return {"ragged": "x", "gradients": {"x": gradient}, "linear": ["x"], "columns": "x"}


def _record_of_an_end(function: Callable[..., Any], cut: Callable[[Any, int], Any]) -> None:
    Operator(
        function,
        tensors="x",
        result=lambda a: regrouped(a.x),
        keeps="",
        reference=lambda a: joined(a.x, [cut(rows, a.n) for rows in a.x.sequences()]),
        samples=lambda t, x: [(x, (2, 3, 0, 2 * t.tile + 1)[t.turn % 4])],
        cases="float32-vector-depth2",
        **_moving(function.__name__, "n"),
    )


_record_of_an_end(sequence_head, lambda rows, n: rows[:n])
_record_of_an_end(sequence_tail, lambda rows, n: rows[max(len(rows) - n, 0) :])


def sequence_filter(x: Tensor, mask: Tensor) -> Tensor:
    """The rows whose bool in `mask` is true. Waits, as the LoD depends on them.

    >>> x = hal.ragged([[1, 2, 3], [4]])
    >>> hal.ops.sequence_filter(x, hal.tensor([True, False, True, False])).tolist()
    [[1, 3], []]
    """
    call = Call("sequence_filter", x)
    level = call.innermost(x.lod)
    flags = paired(call, x.lod, _flags(call, mask, "mask", x.shape[0], "row"), mask, "mask", "x")
    if not x.shape[0]:
        return call.vouch(x.copy())
    rows, kept = _filtered(call, x, flags, level.on(call.place))
    return view_of(rows, rows.shape, with_innermost(x.lod, kept))


def _flags(call: Call, mask: Tensor, role: str, count: int, each: str) -> Tensor:
    """A mask as flat bytes."""
    if isinstance(mask, bool | np.bool_):
        raise TypeError(
            f"{call.name}: {role} is one bool. For tensors, == is identity; use hal.math.equal"
        )
    call.other(mask, role)
    if mask.size:  # an empty list has no dtype to speak of
        call.needs(mask, ("bools", frozenset([BOOL])), role)
    if mask.shape[:1] != (count,) or mask.size != count:
        raise ValueError(
            f"{call.name}: {role} has shape {mask.shape}, and needs one bool for each {each}, "
            f"of which there are {count}"
        )
    return view_of(mask, (count,), NO_LOD, 0, BYTE)


def _filtered(call: Call, x: Tensor | None, flags: Tensor, edges: Tensor) -> tuple[Tensor, Indices]:
    """The rows of `x` whose flag is set, or else their numbers, and what becomes of `edges`."""
    rows = flags.size
    if not (call.offers("mark_kept", BYTE) and call.offers("keep_marked", INT64)):
        sums = call.new((edges.size - 1,), dtype=UINT64)
        run_anywhere(call.context, "sequence_pool", (flags, edges, "sum", np.uint64(0), None, sums))
        lengths, order = view_of(sums, sums.shape, NO_LOD, 0, INT64), sort(call, flags, 2)[0]
        kept = counting.awaited(call, counting.offsets(call, None, lengths))
        numbers = rows_of(order, rows - kept.extent()[1], rows)
        return numbers if x is None else take(call, x, numbers), kept
    words = rows // 32 + 1
    marks, before = call.new((words,), dtype=np.dtype("u4")), unseen.new(call, words + 1)
    zero = view_of(edges, (1,), NO_LOD, 0, BYTE)  # as offsets start
    marking = flags, zero, edges, marks, before, None
    kept = counting.awaited(call, call.run("mark_kept", *marking, unseen.new(call, edges.size)))

    def keep(source: Tensor) -> Tensor:
        out = call.new((kept.extent()[1], *source.shape[1:]), dtype=source.dtype)
        return call.run("keep_marked", source, marks, before, out)

    if x is not None and x.size == rows and x.dtype.itemsize <= 8 and call.offers("keep_marked"):
        return keep(x), kept
    numbers = keep(unseen.arange(rows, call.place))
    return numbers if x is None else take(call, x, numbers), kept


def _filter_loop(a: Any) -> Batch:
    flags = a.mask.values.reshape(-1)
    return joined(a.x, [a.x.values[span][flags[span]] for span in a.x.spans()])


def _masks(t: Any, x: Batch) -> list[tuple[Any, ...]]:
    share = (0.5, 0.7, 1, 0, 0.02)[t.turn % 5]
    return [(x, Batch(t.random.random(len(x.values)) < share, x.lod))]


Operator(
    sequence_filter,
    tensors="x mask",
    result=lambda a: regrouped(a.x),
    shares="mask",
    keeps="mask",
    reference=_filter_loop,
    samples=_masks,
    cases="float32-vector, int8-row3-depth2-unaligned, float32-row0",
    **_moving("sequence_filter", "mask"),
)


def sequence_select(x: Tensor, ids: Tensor) -> Tensor:
    """`x[ids]`: the outermost sequences with these numbers, or those whose bool is true. Waits.

    >>> hal.ops.sequence_select(hal.ragged([[1, 2], [], [3]]), hal.tensor([2, 0, 2])).tolist()
    [[3], [1, 2], [3]]
    """
    call = Call("sequence_select", x)
    levels = levels_of(x.lod)
    picks = _picks(call, ids, len(x), "outermost sequence" if levels else "row")
    if not levels:
        return take(call, x, flat_ids(call, picks, len(x)))
    call.level = levels[0]
    plain = len(levels) == 1 and picks.size and picks.dtype == INT64
    if plain and (out := _picked(call, levels[0], picks)) is not None:
        return out
    starts, ends = (take(call, side, picks) for side in counting.bounds(call, levels[0]))
    try:
        if levels[1:]:
            _deep_copies_must_fit(call, starts, ends, levels[1:])
        kept = [counting.awaited(call, counting.offsets(call, starts, ends))]
    except IndexError:
        for side in (starts, ends):  # both have failed, and `synchronize` would raise the other's
            with suppress(IndexError):
                read_on_host(side, nothing)
        raise
    for call.level in levels[1:]:
        edges, count = kept[-1].on(call.place), kept[-1].extent()[1]
        starts, ends = [
            call.run("copy_rows", side, edges, starts, 1, unseen.new(call, count))
            for side in counting.bounds(call, call.level)
        ]
        kept.append(counting.awaited(call, counting.offsets(call, starts, ends)))
    return _copy(call, starts, kept[-1], from_levels(kept))


def _picked(call: Call, level: Indices, ids: Tensor) -> Tensor | None:
    """None if an id is bad, or the result beyond all memory."""
    x, guessed = call.x, []
    edges, firsts = counting.picked(call, level, ids)

    def guess() -> None:
        """As many ids as sequences most likely reorder them, which leaves the size as it is."""
        if (
            ids.size == x.lod.count()
            and x.nbytes >= _WORTH_A_GUESS
            and call.offers("try_copy_rows")
            and is_ready(queue_of(call.context), x)  # or a later wait might be for its gate
        ):
            with suppress(*out_of_memory(call.context)):
                guessed.append(call.run("try_copy_rows", x, edges, firsts, call.new(x.shape)))

    if (rows := counting.total(edges, guess)) >= MOST_COUNTED:
        return None
    lod = from_levels([kept := Snapshot(edges, rows)])
    if guessed and rows == x.shape[0]:
        return view_of(guessed[0], x.shape, lod)
    guessed.clear()
    return _copy(call, firsts, kept, lod)


def _picks(call: Call, ids: Tensor, count: int, each: str) -> Tensor:
    if isinstance(ids, Tensor) and (ids.lod or ids.ndim != 1):
        raise (LoDError if ids.lod else ValueError)(
            f"sequence_select: ids has {'a LoD' if ids.lod else f'shape {ids.shape}'}, and must be "
            "a plain vector; ops.gather picks rows by ids of any form"
        )
    if not isinstance(ids, bool | np.bool_) and getattr(ids, "dtype", None) != BOOL:
        call.other(ids, "ids")
        if ids.size:
            call.needs(ids, ("integers or bools", INTEGERS[1]), "ids")
        if ids.size and not count:
            raise IndexError("sequence_select: every id is out of range, as x has length 0")
        return ids
    flags = _flags(call, ids, "the mask", count, each)
    if not count:
        return ids
    return _filtered(call, None, flags, Indices(np.array([0, count])).on(call.place))[0]


def _deep_copies_must_fit(
    call: Call, starts: Tensor, ends: Tensor, levels: tuple[Indices, ...]
) -> None:
    """Count what lies below the ranges, before any level is made for it."""
    totals = []
    for level in levels:
        totals.append(counting.offsets(call, starts, ends))
        starts, ends = (take(call, level.on(call.place), side) for side in (starts, ends))
    totals.append(counting.offsets(call, starts, ends))
    *sequences, rows = (counting.awaited(call, each).extent()[1] for each in totals)
    call.copies_must_fit(rows, max(sequences))


def _select_result(a: Any) -> Result:
    count, row = None if a.ids.dtype == BOOL else a.ids.shape[0], a.x.shape[1:]
    if not len(a.x.lod):
        return Result((count, *row), a.x.dtype)
    return Result((None, *row), a.x.dtype, a.x.lod, "new", (count, *[None] * (len(a.x.lod) - 1)))


def _select_loop(a: Any) -> Batch:
    ids = a.ids.values
    picks, lod = (np.flatnonzero(ids) if ids.dtype == BOOL else ids).tolist(), []
    for level in a.x.lod:
        ranges = [*pairwise(level)]
        lod.append(offsets(ranges[i][1] - ranges[i][0] for i in picks))
        picks = [below for i in picks for below in range(*ranges[i])]
    return Batch(a.x.values[picks], lod)


def _selections(t: Any, x: Batch) -> Iterator[tuple[Any, ...]]:
    count = len(x.lod[0]) - 1
    yield x, Batch(t.random.integers(0, max(count, 1), count + count // 4))
    yield x, Batch(t.random.random(count) < 0.7)


Operator(
    sequence_select,
    tensors="x ids",
    result=_select_result,
    keeps="ids",
    reference=_select_loop,
    samples=_selections,
    cases="float32-vector, float16-row3-depth3-unaligned",
    **_moving("sequence_select", "ids"),
)


def _pick(x: Tensor, key: Any) -> Tensor:
    """`x[key]`, for ids or a mask."""
    if isinstance(key, list | np.ndarray):
        key = creation.tensor(key, None, x.place)
    if not isinstance(key, Tensor) or not key.lod or key.dtype != BOOL:
        return sequence_select(x, key)
    if len(key.lod) != len(x.lod):
        raise LoDError(
            f"a mask of {len(key.lod)} LoD levels cannot index a tensor of {len(x.lod)}: one with "
            "the tensor's LoD keeps rows, and one with no LoD keeps outermost sequences"
        )
    return sequence_filter(x, key)


operands.functions["pick"] = _pick
