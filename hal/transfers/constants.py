"""Uploading values that never change, such as a LoD's, past any gate."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hal.capturing import recorder, unrecorded
from hal.discovery import table
from hal.memory.span import Span, as_constant
from hal.queues.tasks import Task, Thread
from hal.runtime.allocating import allocate, scratch
from hal.runtime.context import Context, has_later_hooks, has_other_contexts, queue_of, side_context
from hal.runtime.place import Place, lock_of
from hal.symbols import is_recording
from hal.transfers import staging
from hal.transfers.borrowing import borrow_array

_SMALL = 8 << 20  # bytes; one thread moves them before several have woken up
_ADD_UP = table.Builtin("expand_offsets")


def prefers_lengths(place: Place) -> bool:
    """A CPU copies offsets sooner than it adds up their lengths."""
    return place.info.kind != "cpu"


def upload_once(
    copies: dict[Place, Any],
    place: Place,
    values: NDArray[Any],
    lengths: NDArray[Any] | None = None,
) -> None:
    """See that `copies[place]` holds `values`.

    If they are the offsets of the unsigned `lengths`, those may be sent in their place.
    """
    if recorder.get() is not None:
        return unrecorded(upload_once, copies, place, values, lengths)
    if place.is_host:
        copies.setdefault(place, as_constant(borrow_array(values, private=True)))
        return
    task = _COPY
    args: tuple[Any, ...] = (values,)
    if lengths is not None and (add_up := _adding_kernel(place, lengths)):
        task, args = _FROM_LENGTHS, (lengths, add_up)
    # A queue of its own costs more than a small upload, and helps only other contexts.
    small = args[0].nbytes <= _SMALL and not has_other_contexts(place)
    if small and _upload_on(place.context, copies, values, task, args):
        return
    with side_context(place) as side:
        while not _upload_on(side, copies, values, task, args):
            queue_of(side).wait_sent(queue_of(side).issued)


def _adding_kernel(place: Place, lengths: NDArray[Any]) -> Any:
    """None if the offsets should be sent as they are."""
    if (
        not prefers_lengths(place)
        or is_recording()  # its launches would be among those of the record
        or place.allocator.limit is not None  # the lengths need room beside the offsets
        or lengths.nbytes % place.info.copy_alignment  # such a copy waits for the queue
    ):
        return None
    kernel = table.find(_ADD_UP, place.backend, lengths.dtype, None)
    return kernel.task.function if kernel and kernel.queued else None


def _upload_on(
    context: Context,
    copies: dict[Place, Any],
    values: NDArray[Any],
    task: Task,
    args: Sequence[Any],
) -> bool:
    """Does nothing, and says so, if the upload cannot be sent at once."""
    place, queue = context.place, queue_of(context)
    if queue.sent != queue.issued:
        return False
    # Outside the lock: an allocation may wait for kernels that need it.
    tensor = as_constant(allocate(context, place, values.shape, values.dtype))
    with lock_of(place):
        if place not in copies and (
            not values.size or queue.submit(task, (tensor, *args), Thread.CALLER)
        ):
            copies[place] = tensor
        return place in copies


def _copy(context: Context, dst: Span, values: NDArray[Any]) -> None:
    source, direct = values.view(np.uint8), dst.nbytes <= _SMALL and has_later_hooks(context)
    if not (direct and context.driver_upload(dst, source)):
        staging.upload(context, dst, source)


def _from_lengths(context: Context, dst: Span, lengths: NDArray[Any], add_up: Any) -> None:
    _copy(context, there := scratch(context, (1, len(lengths)), lengths.dtype), lengths)
    add_up(context, there, None, None, dst)


_COPY = Task("memcpy_h2d", _copy, writes=(0,))
_FROM_LENGTHS = Task("memcpy_h2d", _from_lengths, writes=(0,))
