"""What the operators that take ids share: checking them, sorting them, and adding rows by them."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np

from hal.data.indices import Indices
from hal.data.lod import LoD, innermost
from hal.data.tensor import Tensor
from hal.discovery import table
from hal.dtypes import INT64, DType
from hal.errors import LoDError
from hal.memory.span import view_of
from hal.ops import unseen
from hal.ops.call import INTEGERS, Call
from hal.queues.hazards import faults_of
from hal.queues.tasks import Task, nothing
from hal.runtime.allocating import kept_with
from hal.runtime.context import queue_of

_KEPT_SORTS = 8  # with one allocation: of its views, or for other limits
_WIDE = 16  # elements
_REUSE = Task("kept sort", nothing)


def shaped(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    """For a kernel. A view of a lent tensor costs more than a launch."""
    return x if x.shape == shape else view_of(x, shape)


def flat_ids(call: Call, ids: Tensor, limit: int, ragged: bool = False) -> Tensor:
    call.other(ids, "ids")
    size = ids.size
    if size:  # an empty list has no dtype to speak of
        call.needs(ids, INTEGERS, "ids")
    if ragged:
        call.innermost(ids.lod, "ids")
        if size != ids.shape[0]:
            raise ValueError(f"{call.name}: ids has shape {ids.shape}, and needs one id a row")
    if size and not limit:
        raise IndexError(f"{call.name}: every id is out of range, as there is nothing to index")
    flat = shaped(ids, (size,))
    # No kernel runs for rows of width 0, but the result inherits a failure of the ids.
    return checked_ids(call, flat, limit) if size and not call.x.nbytes else flat


def take(call: Call, x: Tensor, ids: Tensor) -> Tensor:
    """`x[ids]` for flat ids, with no LoD."""
    return call.run("gather", x, ids, call.new((ids.shape[0], *x.shape[1:]), dtype=x.dtype))


def filled(call: Call, shape: tuple[int, ...], dtype: DType, value: Any) -> Tensor:
    out = call.new(shape, dtype=dtype)
    call.fill(out, value)
    return out


def checked_ids(call: Call, ids: Tensor, limit: int) -> Tensor:
    """Looking the ids up in 0, 1, 2, ... widens them and checks their range."""
    call.must_fit(8 * limit)
    return take(call, unseen.arange(limit, call.place), ids)


def paired(call: Call, lod: LoD, x: Tensor, other: Tensor, role: str, of: str = "ids") -> Tensor:
    """`x`, if `other` has no LoD or the sequences of `lod`; or a copy that fails unless so."""
    if other.lod is lod or not other.lod:
        return x
    error = partial(LoDError, f"{call.name}: {role} must have the sequences of {of}, or no LoD")
    if check := unseen.compare(call, innermost(other.lod), innermost(lod), error):
        call.level = check
        return call.vouch(x.copy())
    return x


def sequence_numbers(call: Call, lod: LoD) -> Tensor:
    """For each row, the number of its innermost sequence."""
    level = innermost(lod)
    numbers = level.derived("numbers", lambda: Indices(np.arange(lod.count()))).on(call.place)
    out = call.new((lod.rows,), dtype=INT64)
    return call.run("copy_rows", numbers, level.on(call.place), None, 0, out)


def sort(call: Call, ids: Tensor, limit: int) -> tuple[Tensor, Tensor]:
    """The positions of some flat ids in the order of their values, and each value's offset."""
    groups = call.new((limit + 1,), dtype=INT64)
    return call.run("group_ids", ids, groups, call.new(ids.shape, dtype=INT64)), groups


def shared_sort(call: Call, ids: Tensor, limit: int) -> tuple[Tensor, Tensor]:
    """`sort`, kept with the ids until they are written. Nobody may write to the results.

    It serves only the queue that made it, whose gates must not concern others.
    """
    kept = kept_with(call.context, ids)
    if kept is None:
        return sort(call, ids, limit)
    queue = queue_of(call.context)
    kernel = table.find("group_ids", call.context.place.backend, ids.dtype, ids.layout)
    key = (queue, ids.byte_offset, ids.nbytes, ids.dtype, limit, kernel and kernel.task.function)
    found: tuple[Tensor, Tensor] | None = kept.get(key)
    if found is None or (type(found[0]) is Tensor and any(f.error for f in faults_of(found))):
        if len(kept) >= _KEPT_SORTS:
            kept.clear()
        found = kept[key] = sort(call, ids, limit)
    elif type(ids) is Tensor:
        queue.submit(_REUSE, (ids,))  # which a graph's capture refuses, as it would the sort
    return found


def sums_without_sorting(call: Call, rows: Tensor) -> bool:
    """Whether to run the kernel `sum_by_id`. Wide rows pay for a sort, which may serve again."""
    return math.prod(rows.shape[1:]) < _WIDE and call.offers("sum_by_id")


def sum_by_id(
    call: Call,
    ids: Tensor,
    rows: Tensor,
    out: Tensor,
    bags: LoD | None = None,
    weights: Tensor | None = None,
) -> Tensor:
    """`out[ids[r]] += rows[r] * weights[r]` from zero. With `bags`, `rows` has one a sequence.

    Sorting by id turns this into pooling, which needs no atomics and adds in a fixed order.
    """
    if not ids.size:
        call.fill(out, 0)
        return out
    if weights is None and sums_without_sorting(call, rows):
        edges = None if bags is None else innermost(bags).on(call.place)
        return call.run("sum_by_id", rows, ids, edges, "sum", out)
    order, groups = shared_sort(call, ids, out.shape[0])
    if weights is None and bags is None and call.offers("pool_groups"):
        pad = out.dtype.type(0)
        return call.run("pool_groups", rows, order, groups, "sum", pad, None, None, out)
    weights = None if weights is None else take(call, shaped(weights, ids.shape), order)
    picks = order if bags is None else take(call, sequence_numbers(call, bags), order)
    return call.run("embedding_pool", rows, picks, weights, groups, "sum", None, out)


def sent_back(ops: Any, x: Any, index: Any, grad: Any, padded: bool = False) -> Any:
    """Each element of `grad`, in the row `index` of its column. With `padded`, -1 drops it."""
    place, width = grad.place, math.prod(x.shape[1:])
    count, size = math.prod(index.shape[: 1 + padded]), x.shape[0] * width
    cells = index.reshape((count * width,)).with_lod(None)
    if len(x.shape) > 1:
        columns = ops.arange(width, place).reshape((1, width))
        columns = ops.gather(columns, ops.full((count,), 0, INT64, place))
        cells = ops.add(columns.reshape(cells.shape), cells, width)
    if padded:  # into a spare first row
        cells = ops.add(cells, width)
    table = ops.full((size + width if padded else size,), 0, grad.dtype, place)
    sums = ops.gather_grad(table, cells, grad.reshape(cells.shape))
    return ops.gather(sums, ops.add(ops.arange(size, place), width)) if padded else sums
