"""A copy that passes the caches, for the core's transfers between arrays and devices."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray

from hal_cpu.simd import Buffer, Value, constant, loop, minimum
from hal_cpu.simd.memory import BYTE, CACHE_LINE
from hal_cpu.simd.standalone import standalone
from hal_cpu.simd.values import Target

_AHEAD = 2048  # bytes; the processor's own prefetch stops at every page

Copy = Callable[[NDArray[Any], NDArray[Any]], None]


def streaming_copy(context: Any) -> Copy:
    """Gives `copy(target, source)` for contiguous bytes of one length, on any thread."""
    compiled = _compiled()
    return lambda target, source: compiled(target.ctypes.data, source.ctypes.data, len(target))


@functools.cache
def _compiled() -> Callable[..., None]:
    return standalone(_copy)


def _copy(to: Value, start: Value, size: Value) -> None:
    target, source = Buffer.at(to, size, BYTE), Buffer.at(start, size, BYTE)
    first = minimum((to * -1) & (CACHE_LINE - 1), size)
    last = size - (size - first) % CACHE_LINE
    target.copy(constant(0), source, constant(0), first)
    for i in loop(first, last, CACHE_LINE):
        source.prefetch(i + _AHEAD)
        target.put_past_cache(i, source.get(i, CACHE_LINE))
    target.copy(last, source, last, size - last)
    Target.builder.fence("seq_cst")  # nothing else orders non-temporal stores
