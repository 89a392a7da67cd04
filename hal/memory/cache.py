"""An allocator's inside: the fast path in front of its pool, and the last resorts behind it."""

from __future__ import annotations

import gc
from collections.abc import Callable

from hal.errors import OutOfMemoryError
from hal.memory.allocation import Allocation
from hal.memory.availability import check_usable, unusable
from hal.memory.live_set import LiveSet
from hal.memory.pool import UNKNOWN, Pool
from hal.memory.storage import Chunk, Progress, Storage

everyone: LiveSet[Cache] = LiveSet()
watchers: list[Callable[[], None]] = []  # called when a pool's figures have changed

_SEARCHED = 16  # so many dropped allocations are searched for one of the right size
SPARE = 16 << 20  # an idle allocation of up to this size serves any scratch that fits


class Cache:
    def __init__(self, pool: Pool) -> None:
        self.pool, self.place = pool, pool.place
        self.recent = pool.dropped if pool.caching else []
        everyone.add(self)

    def take(
        self, nbytes: int, queue: Progress | None, running: int = 0, spare: Storage | None = None
    ) -> Allocation:
        """Memory for work on `queue`, which may follow its last owner's work there.

        `spare` is a dropped allocation that would do.
        """
        recent = self.recent
        if recent and queue is not None:
            # The fast path: a size that this queue has just dropped is asked for again.
            try:
                position, storage = -1, recent[-1]
                if spare is not None:
                    position, storage = -1 if storage is spare else recent.index(spare), spare
                elif storage.capacity != nbytes and len(recent) <= _SEARCHED:
                    position = [each.capacity for each in recent].index(nbytes)
                    storage = recent[position]
                uses, allocation = storage.uses, Allocation(storage)
                # No call until it has its owner, so no Ctrl-C or other thread can come between.
                if (
                    recent[position] is storage
                    and storage.home is queue
                    and (storage.capacity == nbytes or storage is spare)
                    and not (queue in uses and uses[queue] >= (running or queue.sent + 1))
                ):
                    del recent[position]
                    allocation._on_drop = storage.give_back
                    if storage.nbytes != nbytes:  # a plugin may take a view's size for the tensor's
                        storage.drop_view()
                        storage.nbytes = nbytes
                    return allocation
            except (IndexError, ValueError):  # there is none, or another thread came between
                pass
        check_usable(self.place)
        if not nbytes:
            return Allocation(Storage(self.place, Chunk(0), 0, 0))
        if nbytes > self.pool.largest:
            raise self._out_of_memory(nbytes)
        allocation = self.pool.take(nbytes, queue, running) or self._retry(nbytes, queue, running)
        for watcher in watchers:
            watcher()
        return allocation

    def take_briefly(self, nbytes: int, queue: Progress, running: int) -> Allocation:
        """`take` for the time of one kernel, which may borrow a larger dropped allocation.

        Kernels take turns with scratch of several sizes, and each would miss the fast path.
        """
        recent, best, size = self.recent, None, SPARE + 1
        if nbytes and self.pool.limit is None and len(recent) <= _SEARCHED:
            for storage in reversed(recent):
                if (
                    nbytes <= storage.capacity < size
                    and storage.home is queue
                    and storage.uses.get(queue, 0) < running
                ):
                    best, size = storage, storage.capacity
                    if size == nbytes:
                        break
        return self.take(nbytes, queue, running, best)

    def _retry(self, nbytes: int, queue: Progress | None, running: int) -> Allocation:
        gc.collect()  # tensors in reference cycles
        if self.pool.refused:  # other allocators may cache memory of the same device
            for other in everyone:
                alike = other.place.is_host == self.place.is_host
                if alike and not (unusable and other.place in unusable):
                    other.pool.release(running)
        if found := self.pool.take(nbytes, queue, running):
            return found
        raise self._out_of_memory(nbytes)

    def _out_of_memory(self, nbytes: int) -> OutOfMemoryError:
        pool = self.pool
        pool.collect()
        gated, needed = pool.gated_bytes(), pool.block_size(nbytes)
        if nbytes > pool.cap and pool.cap < pool.capacity:
            cause = f"one buffer is capped at {describe(pool.cap)}, however much is free"
            remedy = "Split the data over several tensors"
        elif pool.limit is not None and pool.reserved + needed > pool.limit:
            cause = "that would pass the allocator's limit"
            remedy = "Drop tensors, use smaller batches or raise allocator.limit (HAL_MEMORY_LIMIT)"
        elif nbytes > pool.capacity:
            cause = f"the device holds only {describe(pool.capacity)} when it is full"
            remedy = "Check the shape, or use smaller batches"
        else:
            known = f", which has {describe(pool.capacity)} in all," * (pool.capacity != UNKNOWN)
            cause = f"the device{known} is full"
            remedy = "Drop tensors, use smaller batches or free what other programs hold"
        if gated:
            remedy += f"; work behind a gate holds {describe(gated)}, so signal its HostEvent"
        limit = "none" if pool.limit is None else describe(pool.limit)
        return OutOfMemoryError(
            f"out of memory on {self.place}: requested {describe(nbytes)}, but {cause}. "
            f"Live: {describe(pool.allocated)}; "
            f"cached: {describe(pool.reserved - pool.allocated - gated)}; "
            f"limit: {limit}. {remedy}."
        )


def describe(nbytes: int) -> str:
    """A size for messages, such as "2 MiB (2097152 bytes)"."""
    for unit, power in (("TiB", 40), ("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if nbytes >= 1 << power:
            return f"{nbytes / (1 << power):.4g} {unit} ({nbytes} bytes)"
    return f"{nbytes} bytes"
