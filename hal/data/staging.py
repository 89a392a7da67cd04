"""Copies between a device and pageable memory, at close to the speed of the bus.

Threads move one piece to or from a pinned buffer while the device moves the pieces next to it.
Both functions run as queued kernels, and are done with the pageable memory when they return.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from hal.data import access
from hal.runtime import table
from hal.runtime.context import Context
from hal.runtime.dtypes import BYTE
from hal.runtime.threads import parallel_copy
from hal.runtime.timeline import poll_until

if TYPE_CHECKING:
    from hal.data.tensor import Tensor

SMALLEST_PIECE = 4 << 20
LARGEST_PIECE = 32 << 20
_BUFFERS = 3
UNWAITED_BYTES = _BUFFERS * SMALLEST_PIECE
"""An upload of up to this size does not wait for its queue."""


def bytes_of(tensor: Tensor) -> NDArray[np.uint8]:
    return access.host_view(tensor).reshape(-1).view(np.uint8)


def upload(context: Context, dst: Tensor, source: NDArray[np.uint8]) -> None:
    upload_from(context, dst, lambda piece, at: parallel_copy(piece, source[at : at + len(piece)]))


def upload_from(
    context: Context, dst: Tensor, fill: Callable[[NDArray[np.uint8], int], None]
) -> None:
    """`fill(piece, start)` writes the bytes that go to `dst` from `start` on."""
    copy = table.copy_task("memcpy_h2d", context.place).function
    nbytes = dst._nbytes
    step = _piece_size(context, nbytes)
    busy: deque[tuple[Tensor, Any]] = deque()
    for start in range(0, nbytes, step):
        if len(busy) < _BUFFERS:
            buffer = access.scratch(context, (min(step, nbytes),), BYTE, pinned=True)
        else:
            buffer, marker = busy.popleft()
            _wait(context, marker)
        piece = buffer._bytes(0, min(step, nbytes - start))
        fill(access.host_view(piece), start)
        copy(context, dst._bytes(start, piece._nbytes), piece)
        if start + step < nbytes:
            busy.append((buffer, context._queue.events.driver_record(context)))


def download(context: Context, target: NDArray[np.uint8], src: Tensor) -> None:
    copy = table.copy_task("memcpy_d2h", context.place).function
    step = _piece_size(context, len(target))
    busy: deque[tuple[Tensor, Any, NDArray[np.uint8]]] = deque()

    def finish_oldest() -> Tensor:
        buffer, marker, part = busy.popleft()
        _wait(context, marker)
        parallel_copy(part, access.host_view(buffer)[: len(part)])
        return buffer

    for start in range(0, len(target), step):
        part = target[start : start + step]
        if len(busy) < _BUFFERS:
            buffer = access.scratch(context, (min(step, len(target)),), BYTE, pinned=True)
        else:
            buffer = finish_oldest()
        copy(context, buffer._bytes(0, len(part)), src._bytes(start, len(part)))
        busy.append((buffer, context._queue.events.driver_record(context), part))
    while busy:
        finish_oldest()


def _piece_size(context: Context, nbytes: int) -> int:
    """Many pieces hide the first and the last, which overlap nothing; large ones cost less."""
    size = min(max(1 << (nbytes // 32).bit_length(), SMALLEST_PIECE), LARGEST_PIECE)
    limit = context.pinned_allocator.limit
    return size if limit is None else min(size, max(limit // 16, 1 << 10))


def _wait(context: Context, marker: Any) -> None:
    poll_until(lambda: context._queue.events.driver_query(marker))
