"""Host memory, from NumPy: it asks the system for huge pages where they pay."""

from __future__ import annotations

import numpy as np

from hal.plugin import Allocator, Chunk


class CpuAllocator(Allocator):
    def driver_allocate(self, nbytes: int) -> Chunk:
        memory = np.empty(nbytes + self.alignment, np.uint8)
        start = memory.ctypes.data
        return Chunk(start + -start % self.alignment, memory)

    def driver_free(self, chunk: Chunk) -> None:
        chunk.handle = None
