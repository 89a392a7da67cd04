"""Levels of offsets that a device copies and checks in its queue, unseen by the host.

The copy always holds valid offsets, so kernels behind it stay in their memory. If the source was
bad, the copy is marked as failed, and all that is computed from it inherits that.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from hal.data import capsules, integers, levels
from hal.data.indices import Indices
from hal.discovery import table
from hal.dtypes import INT64
from hal.errors import LoDError
from hal.memory.span import Span, as_constant, view_of
from hal.memory.views import host_view
from hal.queues.hazards import read_on_host
from hal.queues.tasks import Task, nothing
from hal.runtime.allocating import allocate, scratch
from hal.runtime.context import Context, alarm, check_later, context_of, host_twin, queue_of
from hal.runtime.place import Place, worker_of
from hal.transfers import copies

Explain = Callable[..., Exception]
"""The error for a report of `check_offsets`: a position, its value, the one before, the source's
size, and the end that it should come to."""

_KERNEL = table.Builtin("check_offsets")
_import: Callable[[Any], Span]


def import_with(function: Callable[[Any], Span]) -> None:
    """Name what makes a tensor of another library's array. That needs the layers above."""
    global _import
    _import = function


class Snapshot(Indices):
    """The offsets in `tensor`, which it takes over. Its writing may wait behind a gate."""

    __slots__ = ("_extent", "_passed", "_values", "tensor")

    def __init__(self, tensor: Span, rows: int, lasting: bool = True) -> None:
        """Unless it is `lasting`, nobody else sees `tensor`, and no plans are kept with it."""
        self.tensor = tensor = as_constant(tensor) if lasting else tensor
        self.key, self._tensors, self._derived = object(), {tensor.place: tensor}, {}
        self._extent = tensor.shape[0] - 1, rows
        self._values: Any = None
        self._passed = False

    @property
    def values(self) -> Any:  # type: ignore[override]
        if self._values is None:
            self._values = Indices(copies.read(self.tensor, None)).values
            self._passed = True
        return self._values

    def extent(self) -> tuple[int, int]:
        return self._extent

    def at_hand(self) -> bool:
        return self._values is not None

    def check(self) -> None:
        if not self._passed:
            read_on_host(self.tensor, nothing)
            self._passed = True

    def _upload(self, place: Place) -> Any:
        worker, source = worker_of(place), self.tensor
        if worker is source.place:
            return source
        if self._values is not None:
            return super()._upload(place)
        context = copies.context_between(worker, source.place)
        return self.queued(
            context,
            worker,
            lambda: Snapshot(copies.copy_to(source, worker, context), self._extent[1]),
        ).tensor


def queued_vector(data: Any, what: str) -> Span | None:
    """`data` as a flat tensor of integers, or None if the host can read it without a wait."""
    if not isinstance(data, Span):
        if hasattr(data, "__dlpack_device__"):
            if capsules.on_host(data):
                return None
        elif hasattr(data, "__array__") or not hasattr(data, "strides"):
            return None
        data = _import(data)
    integers.check_flat(data.shape, what, LoDError)
    if data.nbytes and data.dtype.kind not in "iu":
        raise LoDError(f"{what} must hold integers to be checked on a device, not {data.dtype}")
    return view_of(data, data.shape[:1]) if len(data.shape) > 1 else data  # type: ignore[no-any-return]


def of_offsets(
    offsets: Any, rows: int, level: int = 0, fact: str | None = None, lasting: bool = True
) -> Snapshot:
    """From a flat tensor of integers. `fact` says why they must end at `rows`, if not for rows."""
    size = offsets.shape[0]
    if size < 2:
        if not size:
            levels.checked_offsets([], level)
        _needs_no_rows(level, rows, fact)

    def explain(position: int, value: int, before: int, size: int, rows: int) -> Exception:
        if position == size:
            return integers.wrong_end(level, size - 1, value, rows, fact)
        return integers.bad_offset(level, position, value, before)

    return take(
        context_of(offsets.place), offsets, "offsets", size - 1, rows, explain, lasting=lasting
    )


def of_lengths(lengths: Any, rows: int, level: int = 0, fact: str | None = None) -> Indices:
    count, what = lengths.shape[0], f"the lengths of LoD level {level}"
    if not count:
        _needs_no_rows(level, rows, fact)
        return Indices(np.zeros(1, np.int64))

    def explain(position: int, value: int, before: int, count: int, rows: int) -> Exception:
        if position < count:
            return LoDError(integers.NEGATIVE.format(what, position, value))
        if value < 0:
            return LoDError(integers.OVERFLOW.format(what))
        return integers.wrong_end(level, count, value, rows, fact)

    return take(context_of(lengths.place), lengths, "lengths", count, rows, explain)


def of_row_ids(ids: Any, count: int) -> Indices:
    rows = ids.shape[0]
    if not rows:
        return Indices(np.zeros(count + 1, np.int64))
    if not count:
        raise LoDError(f"row ids: count is 0, so none of the {rows} is in range")

    def explain(position: int, value: int, *_: int) -> Exception:
        return integers.bad_row_id(position, value, count)

    return take(context_of(ids.place), ids, "row_ids", count, rows, explain)


def _needs_no_rows(level: int, rows: int, fact: str | None) -> None:
    if rows:  # no valid offsets could stand in for these
        raise LoDError(
            f"LoD level {level} has no sequences, but {fact or f'there are {rows} rows'}"
        )


def take(
    context: Context,
    source: Span,
    form: str,
    count: int,
    end: int,
    explain: Explain,
    longest: int | None = None,
    unit: int = 1,
    lasting: bool = True,
) -> Snapshot:
    """Queue the kernel `check_offsets`. A plugin that lacks it gets the CPU's checked result."""
    kernel = table.find(_KERNEL, context.place.backend, None, None)
    if kernel is None:
        host = host_twin(context)
        context, source = host, copies.copy_to(source, host.place, context)
        kernel = table.find(_KERNEL, host.place.backend, None, None)
        assert kernel is not None
    out = allocate(context, context.place, (count + 1,), INT64)
    limits = (form, end, end if longest is None else longest, unit)
    queue_of(context).submit(CHECK, (out, source, kernel, limits, explain))
    return Snapshot(out, end // unit, lasting)


def _check(
    context: Context,
    out: Span,
    source: Span,
    kernel: table.Kernel,
    limits: tuple[Any, ...],
    explain: Explain,
) -> None:
    if kernel.owner == kernel.backend and (report := alarm(context, explain)) is not None:
        kernel.task.function(context, source, *limits, report, out)
        return
    report = scratch(context, (3,), INT64, pinned=not context.place.is_host)
    kernel.task.function(context, source, *limits, report, out)
    size = source.shape[0]

    def judge() -> None:
        position, value, before = host_view(report).tolist()
        if position >= 0:
            raise explain(position, value, before, size, limits[1])

    if context.place.is_host:
        judge()
    else:
        check_later(context, judge)


CHECK = Task("check_offsets", _check, writes=(0,))
_INHERIT = Task("inherit", nothing, writes=(0,), updates=True)


def inherit(context: Context, out: Span, source: Span) -> None:
    """Fail `out`, which is written, if `source` fails: for results that no kernel reads it for."""
    queue_of(context).submit(_INHERIT, (out, source))
