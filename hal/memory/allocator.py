"""The abstract Allocator: checks, limits and statistics around two driver hooks."""

from __future__ import annotations

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, SupportsIndex

from hal import settings
from hal.memory.allocation import Allocation
from hal.memory.availability import check_usable
from hal.memory.cache import Cache
from hal.memory.pool import UNKNOWN, Pool
from hal.memory.storage import Chunk


@dataclass(frozen=True)
class MemoryStats:
    """Bytes that live allocations take, and bytes held from the driver."""

    allocated: int
    reserved: int
    peak_allocated: int
    peak_reserved: int


class Allocator(ABC):
    """A caching allocator for one place. Any thread may call it.

    >>> allocator = hal.Place("cpu").allocator
    >>> allocator.allocate(1 << 20).nbytes
    1048576
    """

    alignment: int = 256
    """Allocations start at a multiple of this many bytes into their chunk."""

    addressable: ClassVar[bool] = True
    """Whether `base_ptr + offset` is an address on the device."""

    def __init__(self, place: Any) -> None:
        self.place = place
        word = place.info.copy_alignment
        self._pool = Pool(
            place,
            self.driver_allocate if word == 1 else lambda n: self.driver_allocate(n + -n % word),
            self.driver_free,
            alignment=self.alignment,
            capacity=place.info.total_memory or UNKNOWN,
            cap=place.info.max_alloc_size // word * word,
            caching=settings.pooling(),
        )
        self._cache = Cache(self._pool)

    @abstractmethod
    def driver_allocate(self, nbytes: int) -> Chunk:
        """Get `nbytes` (never 0) from the driver, or raise MemoryError.

        The core owns the chunk until `driver_free`. Any thread calls it, one at a time.
        """

    @abstractmethod
    def driver_free(self, chunk: Chunk) -> None:
        """Return a chunk that no work uses any more. Any thread calls it, one at a time."""

    def driver_view(self, chunk: Chunk, offset: int, nbytes: int) -> Any:
        """The driver's object for part of a chunk, which `hal.plugin.device_view` gives kernels.

        The core drops it before those bytes serve again. Any thread calls it.
        """
        return chunk.handle[offset : offset + nbytes]

    def allocate(self, nbytes: int) -> Allocation:
        """Memory that no queued work uses."""
        nbytes = operator.index(nbytes)
        if nbytes < 0:
            raise ValueError(f"cannot allocate {nbytes} bytes; the size must not be negative")
        allocation = self._cache.take(nbytes, None)
        allocation._raw = True
        return allocation

    def stats(self) -> MemoryStats:
        check_usable(self.place)
        pool = self._pool
        with pool.lock:
            live = pool.live_bytes()
            return MemoryStats(live, pool.reserved, pool.peak_allocated, pool.peak_reserved)

    def reset_peaks(self) -> None:
        """Start the peak figures again from the present ones."""
        with self._pool.lock:
            self._pool.collect()
            now = self.stats()
            self._pool.peak_allocated, self._pool.peak_reserved = now.allocated, now.reserved

    def release(self) -> int:
        """Give idle chunks back to the driver, and return their bytes.

        Waits for work that still uses dropped memory, unless it stands behind a gate.
        """
        check_usable(self.place)
        return self._pool.release()

    @property
    def limit(self) -> int | None:
        """The cap on reserved bytes, or None."""
        return self._pool.limit

    @limit.setter
    def limit(self, nbytes: int | None) -> None:
        advice = f"the limit is {nbytes!r}; give a whole number of bytes, or None for no limit"
        if not (nbytes is None or isinstance(nbytes, SupportsIndex)):
            raise TypeError(advice)
        if nbytes is not None and (nbytes := operator.index(nbytes)) < 0:
            raise ValueError(advice)
        self._pool.set_limit(nbytes)
        if nbytes is not None and self.stats().reserved > nbytes:
            self.release()

    @property
    def max_alloc_size(self) -> int:
        """The largest single allocation that the device and the limit allow."""
        return self._pool.largest

    def __repr__(self) -> str:
        return f"<{type(self).__name__} for {self.place}>"


class ZeroAllocator(Allocator):
    """Serves tensors that have no elements, and never calls a driver."""

    def driver_allocate(self, nbytes: int) -> Chunk:
        raise ValueError("a zero allocator serves only requests of 0 bytes; use place.allocator")

    def driver_free(self, chunk: Chunk) -> None:
        raise AssertionError("a zero allocator has no chunks")


cache_of: Callable[[Allocator], Cache] = operator.attrgetter("_cache")
