"""Device buffers, and page-locked host memory."""

from __future__ import annotations

from typing import Any

import numpy as np

from hal.plugin import Allocator, Chunk, DeviceError
from hal_opencl import driver


class OpenClAllocator(Allocator):
    addressable = False

    def __init__(self, place: Any) -> None:
        self._device = place.device
        self.alignment = max(self.alignment, self._device.buffer_alignment)
        super().__init__(place)
        self._held = 0

    def driver_allocate(self, nbytes: int) -> Chunk:
        cl, queue = driver.binding(), self._device.service_queue
        # Some drivers promise more than they have, and fail in a later kernel.
        if self._held + nbytes > self.place.info.total_memory:
            raise MemoryError
        try:
            buffer = cl.Buffer(self._device.cl_context, cl.mem_flags.READ_WRITE, nbytes)
            # A buffer gets its memory at first use, so use it while failing is still harmless.
            cl.enqueue_copy(queue, buffer, bytes(1), is_blocking=True)
        except cl.Error as error:
            raise _allocation_error(error) from error
        self._held += nbytes
        self._device.chunks[buffer.int_ptr] = buffer
        return Chunk(buffer.int_ptr, buffer)

    def driver_free(self, chunk: Chunk) -> None:
        self._held -= chunk.handle.size
        self._device.chunks.pop(chunk.base_ptr).release()

    def driver_view(self, chunk: Chunk, offset: int, nbytes: int) -> Any:
        with driver.translated("make a sub-buffer"):
            return chunk.handle.get_sub_region(offset, nbytes)


class OpenClPinnedAllocator(Allocator):
    """Mapped ALLOC_HOST_PTR buffers, which is how drivers give out page-locked memory."""

    def __init__(self, place: Any) -> None:
        super().__init__(place)
        self._device = place.device.device

    def driver_allocate(self, nbytes: int) -> Chunk:
        cl = driver.binding()
        flags = cl.mem_flags.READ_WRITE | cl.mem_flags.ALLOC_HOST_PTR
        access = cl.map_flags.READ | cl.map_flags.WRITE
        try:
            buffer = cl.Buffer(self._device.cl_context, flags, nbytes)
            mapped, _ = cl.enqueue_map_buffer(
                self._device.service_queue, buffer, access, 0, (nbytes,), np.uint8
            )
        except cl.Error as error:
            raise _allocation_error(error) from error
        return Chunk(mapped.ctypes.data, (buffer, mapped))

    def driver_free(self, chunk: Chunk) -> None:
        buffer, mapped = chunk.handle
        with driver.translated("free pinned memory"):
            mapped.base.release(self._device.service_queue).wait()
            buffer.release()


def _allocation_error(error: Any) -> Exception:
    codes = driver.binding().status_code
    if error.code in (
        codes.MEM_OBJECT_ALLOCATION_FAILURE,
        codes.OUT_OF_RESOURCES,
        codes.OUT_OF_HOST_MEMORY,
        codes.INVALID_BUFFER_SIZE,
    ):
        return MemoryError(str(error))
    return DeviceError(f"OpenCL failed to allocate: {error}")
