"""The memcpy kernels."""

from __future__ import annotations

import threading
from typing import Any

import numpy as np

from hal.plugin import Tensor, device_view, host_view, implement
from hal_opencl import driver

# Dropping the event of an unfinished host copy blocks while it holds the GIL, so they wait here.
_unfinished: dict[int, list[Any]] = {}  # by queue, oldest first
_lock = threading.RLock()
driver.kept[id(_unfinished)] = _unfinished  # a forked child would wait for them for ever


def memcpy_h2d(context: Any, dst: Tensor, src: Tensor) -> None:
    _host_copy(context, device_view(dst), _bytes(src), dst_offset=dst.byte_offset)


def memcpy_d2h(context: Any, dst: Tensor, src: Tensor) -> None:
    _host_copy(context, _bytes(dst), device_view(src), src_offset=src.byte_offset)


def memcpy_d2d(context: Any, dst: Tensor, src: Tensor) -> None:
    copy_bytes(
        context, device_view(dst), dst.byte_offset, device_view(src), src.byte_offset, dst.nbytes
    )


def copy_bytes(context: Any, dst: Any, dst_offset: int, src: Any, src_offset: int, n: int) -> None:
    with driver.translated("copy"):
        driver.binding().enqueue_copy(
            context.queue, dst, src, byte_count=n, src_offset=src_offset, dst_offset=dst_offset
        )
        context.queue.flush()


def forget_finished() -> None:
    with _lock:
        for queue, events in list(_unfinished.items()):
            while events and events[0].command_execution_status <= 0:
                del events[0]
            if not events:
                _unfinished.pop(queue, None)


def register(backend: str) -> None:
    for kernel in (memcpy_h2d, memcpy_d2h, memcpy_d2d):
        implement(kernel.__name__, kernel, backend=backend)


def _bytes(tensor: Tensor) -> Any:
    return host_view(tensor).reshape(-1).view(np.uint8)


def _host_copy(context: Any, dst: Any, src: Any, **offset: int) -> None:
    with driver.translated("copy"):
        event = driver.binding().enqueue_copy(context.queue, dst, src, is_blocking=False, **offset)
        with _lock:
            _unfinished.setdefault(context.queue.int_ptr, []).append(event)
        context.queue.flush()
