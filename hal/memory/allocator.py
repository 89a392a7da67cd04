"""The abstract Allocator: checks, limits and statistics around two driver hooks."""

from __future__ import annotations

import gc
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, SupportsIndex

from hal import settings
from hal.errors import DeviceError, OutOfMemoryError
from hal.memory.allocation import Allocation
from hal.memory.blocks import Block
from hal.memory.census import Census
from hal.memory.pool import Pool
from hal.memory.storage import Chunk, Progress, Storage

Form = tuple[tuple[int, ...], Any]

everyone: Census[Allocator] = Census()
watchers: list[Callable[[], None]] = []  # called when an allocator's figures have changed

_SEARCHED = 16  # so many dropped allocations are searched for one of the right size
_SPARE = 16 << 20  # a dropped allocation of up to this size serves any scratch that fits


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
        self._pool = Pool(
            self.driver_allocate,
            self.driver_free,
            alignment=self.alignment,
            capacity=place.info.total_memory,
            cap=place.info.max_alloc_size,
            caching=settings.pooling(),
        )
        self._recent = self._pool.dropped if self._pool.caching else []
        self._drop = self._pool.dropped.append
        self._refusal: str | None = None
        everyone.add(self)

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
        allocation = self._take(nbytes, None)
        allocation._raw = True
        return allocation

    def stats(self) -> MemoryStats:
        self._check_usable()
        pool = self._pool
        with pool.lock:
            pool.collect()
            return MemoryStats(
                pool.allocated, pool.reserved, pool.peak_allocated, pool.peak_reserved
            )

    def reset_peaks(self) -> None:
        """Start the peak figures again from the present ones."""
        with self._pool.lock:
            now = self.stats()
            self._pool.peak_allocated, self._pool.peak_reserved = now.allocated, now.reserved

    def release(self) -> int:
        """Give idle chunks back to the driver, and return their bytes.

        Waits for work that still uses dropped memory, unless it stands behind a gate.
        """
        self._check_usable()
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
        self._pool.limit = nbytes
        if nbytes is not None and self.stats().reserved > nbytes:
            self.release()

    @property
    def max_alloc_size(self) -> int:
        """The largest single allocation that the device and the limit allow."""
        return self._pool.largest

    def _take(
        self, nbytes: int, queue: Progress | None, running: int = 0, form: Form | None = None
    ) -> Allocation:
        """Memory for work on `queue`, which may follow its last owner's work there.

        `form` is the shape and dtype that it will have, for an allocator with typed memory.
        """
        recent = self._recent
        if recent and queue is not None:
            # The fast path: a size that this queue has just dropped is asked for again.
            try:
                position = -1
                if recent[-1].nbytes != nbytes and len(recent) <= _SEARCHED:
                    position = [storage.nbytes for storage in recent].index(nbytes)
                storage = recent.pop(position)
            except (IndexError, ValueError):  # there is none, or another thread came between
                pass
            else:
                if (
                    storage.nbytes == nbytes
                    and storage.home is queue
                    and storage.uses.get(queue, 0) < (running or queue.sent + 1)
                ):
                    return Allocation(storage, self._drop)
                recent.append(storage)
        self._check_usable()
        if not nbytes:
            return Allocation(Storage(self.place, Chunk(0), 0, 0), None)
        block = self._find_block(nbytes, queue, running)
        storage = Storage(self.place, block.chunk, block.offset, nbytes)
        storage.block, storage.home, storage.uses = block, queue, block.pending
        allocation = Allocation(storage, self._drop)
        for watcher in watchers:
            watcher()
        return allocation

    def _take_briefly(self, nbytes: int, queue: Progress, running: int) -> Allocation:
        """`_take` for the time of one kernel, which may borrow a larger dropped allocation.

        Kernels take turns with scratch of several sizes, and each would miss the fast path.
        """
        recent, best, size = self._recent, None, _SPARE + 1
        if nbytes and self._pool.limit is None and len(recent) <= _SEARCHED:
            for storage in recent:
                if (
                    nbytes <= storage.nbytes < size
                    and storage.home is queue
                    and storage.uses.get(queue, 0) < running
                ):
                    best, size = storage, storage.nbytes
        if best is None:
            return self._take(nbytes, queue, running)
        try:
            recent.remove(best)
        except ValueError:  # another thread has taken it
            return self._take(nbytes, queue, running)
        if best.home is not queue or best.uses.get(queue, 0) >= running:  # or used it meanwhile
            recent.append(best)
            return self._take(nbytes, queue, running)
        if size == nbytes:
            return Allocation(best, self._drop)
        # A plugin may take the view of its scratch for the tensor itself.
        give_back = partial(self._restore, size, best.view)
        best.resize(nbytes, best.view)
        return Allocation(best, give_back)

    def _restore(self, nbytes: int, view: Any, storage: Storage) -> None:
        storage.resize(nbytes, view)
        self._drop(storage)

    def _find_block(self, nbytes: int, queue: Progress | None, running: int) -> Block:
        pool = self._pool
        if nbytes <= pool.largest:
            if block := pool.take(nbytes, queue, running):
                return block
            gc.collect()  # tensors in reference cycles
            if pool.refused:  # other allocators may cache memory of the same device
                for other in everyone:
                    if other.place.is_host == self.place.is_host and not other._refusal:
                        other._pool.release(running)
            if block := pool.take(nbytes, queue, running):
                return block
        raise self._out_of_memory(nbytes)

    def _check_usable(self) -> None:
        if self._refusal:
            raise DeviceError(self._refusal)

    def _refuse(self, reason: str) -> None:
        self._refusal, self._recent = reason, []

    def _out_of_memory(self, nbytes: int) -> OutOfMemoryError:
        pool, stats = self._pool, self.stats()
        gated, needed = pool.gated_bytes(), max(pool.block_size(nbytes), nbytes)
        if nbytes > pool.cap and pool.cap < pool.capacity:
            cause = f"one buffer is capped at {describe(pool.cap)}, however much is free"
            remedy = "Split the data over several tensors"
        elif self.limit is not None and stats.reserved + needed > self.limit:
            cause = "that would pass the allocator's limit"
            remedy = "Drop tensors, use smaller batches or raise allocator.limit (HAL_MEMORY_LIMIT)"
        elif nbytes > pool.capacity:
            cause = f"the device holds only {describe(pool.capacity)} when it is full"
            remedy = "Check the shape, or use smaller batches"
        else:
            cause = f"the device, which has {describe(pool.capacity)} in all, is full"
            remedy = "Drop tensors, use smaller batches or free what other programs hold"
        if gated:
            remedy += f"; work behind a gate holds {describe(gated)}, so signal its HostEvent"
        limit = "none" if self.limit is None else describe(self.limit)
        return OutOfMemoryError(
            f"out of memory on {self.place}: requested {describe(nbytes)}, but {cause}. "
            f"Live: {describe(stats.allocated)}; "
            f"cached: {describe(stats.reserved - stats.allocated - gated)}; "
            f"limit: {limit}. {remedy}."
        )

    def __repr__(self) -> str:
        return f"<{type(self).__name__} for {self.place}>"


class ZeroAllocator(Allocator):
    """Serves tensors that have no elements, and never calls a driver."""

    def driver_allocate(self, nbytes: int) -> Chunk:
        raise ValueError("a zero allocator serves only requests of 0 bytes; use place.allocator")

    def driver_free(self, chunk: Chunk) -> None:
        raise AssertionError("a zero allocator has no chunks")


def describe(nbytes: int) -> str:
    """A size for messages, such as "2 MiB (2097152 bytes)"."""
    for unit, power in (("TiB", 40), ("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if nbytes >= 1 << power:
            return f"{nbytes / (1 << power):.4g} {unit} ({nbytes} bytes)"
    return f"{nbytes} bytes"
