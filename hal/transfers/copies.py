"""Copies: which queue and which route each one takes."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from hal.capturing import recorder
from hal.dtypes import BYTE
from hal.memory import views
from hal.memory.allocator import cache_of
from hal.memory.availability import check_usable
from hal.memory.span import Span, bytes_of, new_span, overlap
from hal.queues.hazards import note_uses, read_on_host
from hal.queues.tasks import EMPTY, Task, Thread, nothing
from hal.queues.timeline import clock
from hal.runtime.allocating import allocate, pooled_array, scratch
from hal.runtime.context import (
    Context,
    context_of,
    has_later_hooks,
    queue_of,
    side_context,
)
from hal.runtime.place import Place
from hal.threads.pool import parallel_copy
from hal.transfers import staging
from hal.transfers.aligning import copy_task, memcpy
from hal.transfers.constants import upload_once

S = TypeVar("S", bound=Span)
# From this size, a download's result comes from the pool: fresh pages cost more than the copy.
_POOLED_RESULT = 4 << 20


def from_array(context: Context, dst: Span, source: NDArray[np.uint8]) -> None:
    if context.place.is_host:
        parallel_copy(views.host_bytes(dst), source)
    else:
        staging.upload(context, dst, source)


def _from_pageable(context: Context, dst: Span, src: Span) -> None:
    staging.make_room(context, dst.nbytes)
    from_array(context, dst, views.host_bytes(src))


def _to_pageable(context: Context, dst: Span, src: Span) -> None:
    staging.download(context, views.host_bytes(dst), src)


def _between_devices(context: Context, dst: Span, src: Span) -> None:
    alike = src.place.backend == dst.place.backend
    if alike and has_later_hooks(context) and context.driver_copy_from(dst, src):
        return
    staging.make_room(context, dst.nbytes)
    staging.upload_from(
        context, dst, lambda piece, at: _read_now(piece, bytes_of(src, at, len(piece)))
    )


_FROM_ARRAY = Task("memcpy_h2d", from_array, writes=(0,))
_FROM_PAGEABLE = Task("memcpy_h2d", _from_pageable, writes=(0,))
_TO_PAGEABLE = Task("memcpy_d2h", _to_pageable, writes=(0,))
_BETWEEN_DEVICES = Task("memcpy_peer", _between_devices, writes=(0,))


def context_between(target: Place, source: Place) -> Context:
    """The device side's current context; between devices, the target's."""
    return context_of(source if target.is_host else target)


def copy(context: Context, dst: Span, src: Span) -> None:
    """Queue a copy between tensors of equal size that do not overlap."""
    if not dst.nbytes:
        queue_of(context).submit(EMPTY, (dst, src))
        return
    target, source, device = dst.place, src.place, context.place
    check_usable(target)
    check_usable(source)
    thread = Thread.ANY
    if target is source or device.is_host:
        task = copy_task("memcpy_d2d", device)
    elif source.is_host and source is device.pinned:
        task = copy_task("memcpy_h2d", device)
    elif target.is_host and target is device.pinned:
        task = copy_task("memcpy_d2h", device)
    elif source.is_host:
        task = _FROM_PAGEABLE
        thread = Thread.ANY if src.nbytes <= staging.PIECE else Thread.HELPER
    else:
        task, thread = _TO_PAGEABLE if target.is_host else _BETWEEN_DEVICES, Thread.HELPER
    queue_of(context).submit(task, (dst, src), thread)


def copy_to(src: S, place: Place, context: Context | None = None) -> S:
    context = context or context_between(place, src.place)
    dst: S = allocate(context, place, src.shape, src.dtype, src.lod, src.layout)
    copy(context, dst, src)
    return dst


def upload(context: Context, dst: Span, array: NDArray[Any]) -> None:
    """Queue a copy of a C-contiguous array, which the caller may change afterwards."""
    if not dst.nbytes:
        queue_of(context).submit(EMPTY, (dst,))
        return
    queue, source = queue_of(context), array.reshape(-1).view(np.uint8)
    if recorder.get() is not None:  # each replay copies the values that it has now
        kept: dict[Place, Span] = {}
        upload_once(kept, context.place, source.copy())
        copy(context, dst, kept[context.place])
        return
    queue.throttle.pause()
    would_block = queue.held() and not staging.goes_ahead(context, len(source))
    if would_block or not queue.submit(_FROM_ARRAY, (dst, source), Thread.CALLER):
        allocation = cache_of(context.host_allocator).take(len(source), None)
        aside = new_span(allocation, source.shape, BYTE, len(source))
        parallel_copy(views.host_view(aside), source)
        queue.submit(_FROM_PAGEABLE, (dst, aside), Thread.HELPER)
    elif not context.place.is_host:
        queue.throttle.hold(len(source))  # of pinned memory


def overwrite(dst: Span, source: Span | NDArray[Any]) -> None:
    _check_alike(dst, source, "the source")
    if isinstance(source, Span):
        source = copy_to(source, source.place) if overlap(source, dst) else source
        copy(context_between(dst.place, source.place), dst, source)
    else:
        at_hand = dst.place.is_host and recorder.get() is None  # a record keeps a copy
        aliased = at_hand and np.may_share_memory(source, views.host_view(dst))
        upload(context_of(dst.place), dst, source.copy() if aliased else source)


def read(src: Span, out: NDArray[Any] | None) -> NDArray[Any]:
    if out is not None:
        if not isinstance(out, np.ndarray):
            raise TypeError(f"out must be a NumPy array, not {type(out).__name__}")
        _check_alike(src, out, "out")
        if not out.flags.writeable:
            raise ValueError("out is read-only; pass a writable array")
        if not out.flags.c_contiguous or (
            src.place.is_host and np.may_share_memory(out, views.host_view(src))
        ):
            out[...] = read(src, None)
            return out
    result = _result_array(src) if out is None else out
    read_on_host(src, partial(_read_now, np.asarray(result).reshape(-1).view(np.uint8), src))
    return result


def read_next(src: Span, meanwhile: Callable[[], object] = nothing) -> NDArray[Any]:
    """`read` for a few bytes that the current context has just been given to write.

    Their download is queued behind that work, so the host waits once. `meanwhile` may be called
    to queue more, which keeps the device busy through that wait.
    """
    place, found = src.place, []
    if not (place.is_host or src.storage.faults or recorder.get() is not None):

        def fetch(context: Context, src: Span) -> None:
            memcpy(context, buffer := scratch(context, src.shape, src.dtype, pinned=True), src)
            found.append((buffer, views.host_view(buffer)))

        queue = queue_of(context_of(place))
        if ticket := queue.submit(Task("memcpy_d2h", fetch), (src,), Thread.CALLER):
            queue.passed(ticket)  # leaves a marker at this very point
            meanwhile()
            queue.wait(ticket)
    return found[0][1].copy() if found and not src.storage.faults else read(src, None)


def _result_array(src: Span) -> NDArray[Any]:
    if src.nbytes < _POOLED_RESULT or src.place.is_host:
        return np.empty(src.shape, src.dtype)
    return pooled_array(src.shape, src.dtype)


def _read_now(target: NDArray[np.uint8], src: Span) -> None:
    """Copy `src`, whose writes are done, past whatever waits on its place's contexts."""
    if not src.nbytes:
        return
    if src.place.is_host:
        parallel_copy(target, views.host_bytes(src))
        return
    # The caller has ordered this read, so the task does not show its tensor to the queue.
    task = Task("memcpy_d2h", lambda context: staging.download(context, target, src))
    with side_context(src.place) as side:
        queue = queue_of(side)
        try:
            while not queue.submit(task, (), Thread.CALLER):
                queue.wait_sent(queue.issued)
        except BaseException:  # the device may still be reading
            with clock.lock:
                note_uses(queue, queue.issued, [src], [])
            raise


def _check_alike(tensor: Span, other: Any, what: str) -> None:
    if other.shape != tensor.shape:
        raise ValueError(f"{what} has shape {other.shape}, and the tensor {tensor.shape}")
    if other.dtype != tensor.dtype:
        raise TypeError(f"{what} has dtype {other.dtype}, and the tensor {tensor.dtype}")
