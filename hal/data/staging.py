"""Copies between a device and pageable memory, at close to the speed of the bus.

Several threads each move a piece at a time through a pinned buffer, while the device moves the
others' pieces. They stay busy for the whole copy: waking them for each piece costs more than the
piece. These functions run as queued kernels, and are done with the pageable memory on return.
"""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from hal import settings
from hal.data import access
from hal.runtime import table
from hal.runtime.context import Context
from hal.runtime.dtypes import BYTE
from hal.runtime.threads import spread
from hal.runtime.timeline import poll_until

if TYPE_CHECKING:
    from hal.data.tensor import Tensor

SMALLEST_PIECE = 2 << 20
# Smaller pieces leave the threads waiting for the GIL, and larger ones fall out of the cache.
_UPLOAD_PIECE, _DOWNLOAD_PIECE = 4 << 20, 6 << 20
_THREADS = 12
_SPARE = 4  # buffers for an upload's pieces in flight
_NAP = 150e-6  # seconds
UNWAITED_BYTES = _SPARE * _UPLOAD_PIECE
"""An upload of up to this size has a buffer for each piece, so it does not wait for its queue."""


class _Pieces:
    """One copy's pieces, and its pinned buffers with the markers of their last transfers."""

    def __init__(
        self, context: Context, kernel: str, nbytes: int, largest: int, spare: int
    ) -> None:
        self._context, self._nbytes = context, nbytes
        self._copy = table.copy_task(kernel, context.place).function
        self._lock = threading.Lock()  # a plugin gets one call at a time
        self._threads = min(settings.thread_count(), _THREADS) if nbytes > SMALLEST_PIECE else 1
        buffers = self._threads + spare
        self._step = min(max(-(-nbytes // buffers), SMALLEST_PIECE), largest, nbytes)
        if (limit := context.pinned_allocator.limit) is not None:
            self._step = min(self._step, max(limit // (4 * buffers), 1 << 10))
        self._count = -(-nbytes // self._step)
        self._idle: deque[tuple[Tensor, Any]] = deque(
            (access.scratch(context, (self._step,), BYTE, pinned=True), None)
            for _ in range(min(buffers, self._count))
        )

    def each(self, move: Callable[[Tensor, int], Any]) -> None:
        """`move(buffer, start)` moves one piece, and returns the marker that frees its buffer."""

        def one(i: int) -> None:
            buffer, marker = self._idle.popleft()
            if marker is not None:
                self.wait(marker)
            start = i * self._step
            piece = buffer._bytes(0, min(self._step, self._nbytes - start))
            self._idle.append((buffer, move(piece, start)))

        spread(self._count, one, self._threads)

    def transfer(self, dst: Tensor, src: Tensor) -> Any:
        with self._lock:
            self._copy(self._context, dst, src)
            return self._context._queue.events.driver_record(self._context)

    def wait(self, marker: Any) -> None:
        events = self._context._queue.events
        if self._count == 1:
            poll_until(lambda: events.driver_query(marker))
            return
        while not events.driver_query(marker):
            time.sleep(_NAP)  # a thread that spins would keep the GIL from the others


def bytes_of(tensor: Tensor) -> NDArray[np.uint8]:
    return access.host_view(tensor).reshape(-1).view(np.uint8)


def upload(context: Context, dst: Tensor, source: NDArray[np.uint8]) -> None:
    upload_from(context, dst, lambda piece, at: np.copyto(piece, source[at : at + len(piece)]))


def upload_from(
    context: Context, dst: Tensor, fill: Callable[[NDArray[np.uint8], int], None]
) -> None:
    """`fill(piece, start)` writes the bytes that go to `dst` from `start` on, on any thread."""
    pieces = _Pieces(context, "memcpy_h2d", dst._nbytes, _UPLOAD_PIECE, spare=_SPARE)

    def move(buffer: Tensor, start: int) -> Any:
        fill(access.host_view(buffer), start)
        return pieces.transfer(dst._bytes(start, buffer._nbytes), buffer)

    pieces.each(move)


def download(context: Context, target: NDArray[np.uint8], src: Tensor) -> None:
    pieces = _Pieces(context, "memcpy_d2h", len(target), _DOWNLOAD_PIECE, spare=0)

    def move(buffer: Tensor, start: int) -> None:
        pieces.wait(pieces.transfer(buffer, src._bytes(start, buffer._nbytes)))
        target[start : start + buffer._nbytes] = access.host_view(buffer)

    pieces.each(move)
