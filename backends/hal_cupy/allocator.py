"""Device memory and page-locked host memory, straight from the driver and not from CuPy's pool."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from hal.plugin import Allocator, Chunk

_OUT_OF_MEMORY = 2  # in CUDA and in HIP
_PORTABLE = 1  # page-locked for every device


class GpuAllocator(Allocator):
    def driver_allocate(self, nbytes: int) -> Chunk:
        return _allocate(self.place, lambda runtime: runtime.malloc(nbytes))

    def driver_free(self, chunk: Chunk) -> None:
        with self.place.guard as runtime:
            runtime.free(chunk.base_ptr)


class PinnedAllocator(Allocator):
    def driver_allocate(self, nbytes: int) -> Chunk:
        return _allocate(self.place.device, lambda runtime: runtime.hostAlloc(nbytes, _PORTABLE))

    def driver_free(self, chunk: Chunk) -> None:
        with self.place.device.guard as runtime:
            runtime.freeHost(chunk.base_ptr)


def _allocate(place: Any, call: Callable[[Any], int]) -> Chunk:
    with place.guard as runtime:
        try:
            return Chunk(call(runtime))
        except runtime.CUDARuntimeError as error:
            if error.status == _OUT_OF_MEMORY:
                raise MemoryError(str(error)) from None
            raise
