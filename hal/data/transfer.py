"""Copies: which queue and which route each one takes."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from hal.data import access, creation, staging
from hal.data import tensor as tensors
from hal.runtime import table
from hal.runtime.context import Context, context_of
from hal.runtime.dtypes import BYTE
from hal.runtime.ordering import host_access
from hal.runtime.place import Place
from hal.runtime.tasks import EMPTY, Task, Thread
from hal.runtime.threads import parallel_copy

if TYPE_CHECKING:
    from hal.data.tensor import Tensor

# From this size, a download's result comes from the pool: fresh pages cost more than the copy.
_POOLED_RESULT = 4 << 20


def _from_array(context: Context, dst: Tensor, source: NDArray[np.uint8]) -> None:
    if context.place.is_host:
        parallel_copy(staging.bytes_of(dst), source)
    else:
        staging.upload(context, dst, source)


def _from_pageable(context: Context, dst: Tensor, src: Tensor) -> None:
    staging.make_room(context, dst._nbytes)
    _from_array(context, dst, staging.bytes_of(src))


def _to_pageable(context: Context, dst: Tensor, src: Tensor) -> None:
    staging.download(context, staging.bytes_of(dst), src)


def _between_devices(context: Context, dst: Tensor, src: Tensor) -> None:
    staging.make_room(context, dst._nbytes)
    staging.upload_from(
        context, dst, lambda piece, at: _read_now(piece, src._bytes(at, len(piece)))
    )


_FROM_ARRAY = Task("memcpy_h2d", _from_array, writes=(0,))
_FROM_PAGEABLE = Task("memcpy_h2d", _from_pageable, writes=(0,))
_TO_PAGEABLE = Task("memcpy_d2h", _to_pageable, writes=(0,))
_BETWEEN_DEVICES = Task("memcpy_peer", _between_devices, writes=(0,))


def context_between(target: Place, source: Place) -> Context:
    """The device side's current context; between devices, the target's."""
    return context_of(source if target.is_host else target)


def copy(context: Context, dst: Tensor, src: Tensor) -> None:
    """Queue a copy between tensors of equal size that do not overlap."""
    if not dst._nbytes:
        context._queue.submit(EMPTY, (dst, src))
        return
    target, source, device = dst.place, src.place, context.place
    target._check_usable()
    source._check_usable()
    thread = Thread.ANY
    if target is source or device.is_host:
        task = table.copy_task("memcpy_d2d", device)
    elif source.is_host and source is device.pinned:
        task = table.copy_task("memcpy_h2d", device)
    elif target.is_host and target is device.pinned:
        task = table.copy_task("memcpy_d2h", device)
    elif source.is_host:
        task = _FROM_PAGEABLE
        thread = Thread.ANY if src._nbytes <= staging.PIECE else Thread.HELPER
    else:
        task, thread = _TO_PAGEABLE if target.is_host else _BETWEEN_DEVICES, Thread.HELPER
    context._queue.submit(task, (dst, src), thread)


def copy_to(src: Tensor, place: Place, context: Context | None = None) -> Tensor:
    context = context or context_between(place, src.place)
    dst = creation.allocate(context, place, src._shape, src._dtype, src._lod, src._layout)
    copy(context, dst, src)
    return dst


def upload(context: Context, dst: Tensor, array: NDArray[Any]) -> None:
    """Queue a copy of a C-contiguous array, which the caller may change afterwards."""
    if not dst._nbytes:
        context._queue.submit(EMPTY, (dst,))
        return
    queue, source = context._queue, array.reshape(-1).view(np.uint8)
    queue.run_ahead.make_room()
    would_block = queue.held() and not staging.goes_ahead(context, len(source))
    ticket = 0 if would_block else queue.submit(_FROM_ARRAY, (dst, source), Thread.CALLER)
    if not ticket:
        allocation = context.host_allocator._take(len(source), None)
        aside = tensors.Tensor(allocation, source.shape, BYTE, len(source))
        parallel_copy(access.host_view(aside), source)
        ticket = queue.submit(_FROM_PAGEABLE, (dst, aside), Thread.HELPER)
    queue.run_ahead.add(ticket, len(source))


def upload_once(copies: dict[Place, Tensor], place: Place, values: NDArray[Any]) -> None:
    """See that `copies[place]` holds `values`, which never change. No gate holds that up."""
    if place.is_host:
        tensor = access.borrow_array(values)
        tensor._memo = {}
        copies.setdefault(place, tensor)
        return
    # A queue of its own costs more than a small upload, and helps only other contexts.
    small = values.nbytes <= staging.PIECE and not place._has_other_contexts
    if small and _upload_once_on(place.context, copies, values):
        return
    with place._side_context() as side:
        while not _upload_once_on(side, copies, values):
            side._queue.wait_sent(side._queue.issued)


def _upload_once_on(context: Context, copies: dict[Place, Tensor], values: NDArray[Any]) -> bool:
    """Does nothing, and says so, if the upload cannot be sent at once."""
    place, queue = context.place, context._queue
    if queue.sent != queue.issued:
        return False
    # Outside the lock: an allocation may wait for kernels that need it.
    tensor = creation.allocate(context, place, values.shape, values.dtype)
    tensor._readonly, tensor._memo = True, {}
    args = (tensor, values.view(np.uint8))
    with place._lock:
        if place not in copies and (
            not values.size or queue.submit(_FROM_ARRAY, args, Thread.CALLER)
        ):
            copies[place] = tensor
        return place in copies


def overwrite(dst: Tensor, source: Any) -> None:
    dst._check_writable()
    if not isinstance(source, tensors.Tensor):
        # Lists have no dtype of their own.
        source = creation.as_array(source, dst._dtype if isinstance(source, list | tuple) else None)
    _check_alike(dst, source, "the source")
    if isinstance(source, tensors.Tensor):
        source = source.copy() if source._overlaps(dst) else source
        copy(context_between(dst.place, source.place), dst, source)
    else:
        aliased = dst.place.is_host and np.may_share_memory(source, access.host_view(dst))
        upload(context_of(dst.place), dst, source.copy() if aliased else source)


def read(src: Tensor, out: NDArray[Any] | None) -> NDArray[Any]:
    if out is not None:
        if not isinstance(out, np.ndarray):
            raise TypeError(f"out must be a NumPy array, not {type(out).__name__}")
        _check_alike(src, out, "out")
        if not out.flags.writeable:
            raise ValueError("out is read-only; pass a writable array")
        if not out.flags.c_contiguous or (
            src.place.is_host and np.may_share_memory(out, access.host_view(src))
        ):
            out[...] = read(src, None)
            return out
    result = _result_array(src) if out is None else out
    with host_access(src):
        if src._nbytes:
            _read_now(np.asarray(result).reshape(-1).view(np.uint8), src)
    return result


def _result_array(src: Tensor) -> NDArray[Any]:
    if src._nbytes < _POOLED_RESULT or src.place.is_host:
        return np.empty(src._shape, src._dtype)
    return access.pooled_array(src._shape, src._dtype)


def _read_now(target: NDArray[np.uint8], src: Tensor) -> None:
    """Copy `src`, whose writes are done, past whatever waits on its place's contexts."""
    if src.place.is_host:
        parallel_copy(target, staging.bytes_of(src))
        return
    # The caller has ordered this read, so the task does not show its tensor to the queue.
    task = Task("memcpy_d2h", lambda context: staging.download(context, target, src))
    with src.place._side_context() as side:
        queue = side._queue
        while not queue.submit(task, (), Thread.CALLER):
            queue.wait_sent(queue.issued)


def _check_alike(tensor: Tensor, other: Any, what: str) -> None:
    if other.shape != tensor._shape:
        raise ValueError(f"{what} has shape {other.shape}, and the tensor {tensor._shape}")
    if other.dtype != tensor._dtype:
        raise TypeError(f"{what} has dtype {other.dtype}, and the tensor {tensor._dtype}")
