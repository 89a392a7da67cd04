"""The caching pool: which block serves a request, and when the driver is called.

Reuse is safe because a freed block remembers the queued work that may still use it, and its
next owner inherits that work as a dependency. The rest is policy, so that nobody inherits a wait:

- A block that only its own queue used is free at once for that queue, which runs in order, and
  for others when that work is done.
- Any other block is parked, unmerged, until its work is done. So is one whose work stands behind
  a gate: merged, it would hold up the free space around it.
- The pool waits for queued work only to give chunks back, never for gated work, and never
  with its lock held.

`running` is the ticket of the kernel that asks for scratch memory, or 0. Such a kernel comes
before everything that waits in the queues, so it can neither follow that work nor wait for it.
Nor can it follow itself: the program may have dropped its arguments already.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from contextlib import suppress

from hal.errors import DeviceError
from hal.memory.blocks import Block, FreeBlocks
from hal.memory.parking import Parking
from hal.memory.storage import Chunk, Progress, Storage

SMALL_CHUNK = 2 << 20
_HUGE_CHUNK = 256 << 20


class Pool:
    def __init__(
        self,
        allocate: Callable[[int], Chunk],
        free: Callable[[Chunk], None],
        *,
        alignment: int,
        capacity: int,
        cap: int,
        caching: bool,
    ) -> None:
        self._allocate, self._free = allocate, free
        self._alignment = alignment
        self.capacity = capacity  # of the device
        self.cap = cap  # on one chunk
        self.caching = caching
        self.limit: int | None = None
        self.lock = threading.RLock()
        self.dropped: list[Storage] = []  # by their owners, who append without the lock
        self.allocated = self.reserved = self.peak_allocated = self.peak_reserved = 0
        self.refused = False  # the driver's last answer was "out of memory"
        self._blocks = FreeBlocks()
        self._parked: Parking[Block] = Parking()
        # When tensors die in a reference cycle, Python finalizes all that only they refer to.
        # That must not be their chunks, or the streams that still work on them.
        self._taken: set[Block] = set()

    @property
    def largest(self) -> int:
        return self.cap if self.limit is None else min(self.cap, self.limit)

    def block_size(self, nbytes: int) -> int:
        return min(_round_up(nbytes, self._alignment), self.largest) if self.caching else nbytes

    def take(self, nbytes: int, queue: Progress | None, running: int) -> Block | None:
        """A block that `queue` (None: the host) may use at once, or None if memory is full."""
        size = max(self.block_size(nbytes), nbytes)
        small_chunk = SMALL_CHUNK if self.limit is None else min(SMALL_CHUNK, self.limit // 16)
        small = self.caching and size <= small_chunk // 2
        with self.lock:
            if block := self._reuse(size, small, queue, running):
                return block
            outgrown = [b for b in self._blocks if b.whole and not b.small and b.size < size]
        if outgrown and queue is not None and queue.held():
            outgrown = []  # freeing may wait for the device, and `ctx.wait` promises no such wait
        self._wait([block for block in outgrown if block.pending.keys() == {queue}], running)
        with self.lock:
            self._give_back(outgrown)
            if small:
                roomy = small_chunk
            else:
                exact = self._tight(size) or not self.caching
                roomy = size if exact else _round_up(size, SMALL_CHUNK)
            if block := self._grow(min(roomy, self.cap), size, small, queue):
                return block
        self._wait(self._unowned(), running)
        with self.lock:
            if block := self._reuse(size, small, queue, running):
                return block
            self._give_back(self._blocks)
            return (
                self._grow(size, size, small, queue)
                or self._reuse(size, False, queue, running, anywhere=True)
                or self._reuse(size, True, queue, running, anywhere=True)
            )

    def release(self, running: int = 0) -> int:
        """Give every idle chunk back to the driver; returns the bytes."""
        before = self.reserved
        self._wait(self._unowned(), running)
        with self.lock:
            self.collect()
            self._give_back(self._blocks)
            return max(before - self.reserved, 0)

    def gated_bytes(self) -> int:
        """Memory that its owners dropped, but that work behind a gate still needs."""
        return sum(
            block.size
            for block in self._unowned()
            if any(queue.gated(ticket) for queue, ticket in list(block.pending.items()))
        )

    def collect(self) -> None:
        """Take in dropped memory, and parked blocks whose work is done. Needs the lock."""
        while self.dropped:
            try:
                storage = self.dropped.pop()
            except IndexError:  # the allocator's fast path came between
                break
            block = storage.block
            assert block is not None
            block.pending = storage.uses.copy()
            storage.returned = True
            storage.drop_view()
            self._taken.remove(block)
            self.allocated -= block.size
            for consumer in (storage.consumers or {}).values():
                block.pending[consumer.fence()] = 1
            self._admit(block)
        if self._parked:
            for block in self._parked.take_due():
                self._admit(block)

    def _admit(self, block: Block) -> None:
        for queue, ticket in list(block.pending.items()):
            if self.caching and queue is block.queue and not queue.gated(ticket):
                continue
            if not queue.passed(ticket):
                self._parked.add(queue, ticket, block)
                return
            del block.pending[queue]
        block.queue = None
        self._blocks.add(block)
        if not self.caching:
            self._give_back([block])

    def _tight(self, size: int) -> bool:
        return self.limit is not None or self.refused or self.reserved + size > self.capacity // 2

    def _reuse(
        self, size: int, small: bool, queue: Progress | None, running: int, anywhere: bool = False
    ) -> Block | None:
        self.collect()
        # A request must not pin a far larger chunk: when memory is tight, one of twice its size.
        too_large = 2 * size if self._tight(size) else max(16 * size, _HUGE_CHUNK + 1)
        for block in self._blocks.fitting(size, small):
            if (small or anywhere or block.chunk_size < too_large) and _ready(
                block, queue, running
            ):
                self._blocks.remove(block)
                return self._hand_out(block, size, queue)
        return None

    def _grow(
        self, chunk_size: int, size: int, small: bool, queue: Progress | None
    ) -> Block | None:
        if self.limit is not None and self.reserved + chunk_size > self.limit:
            return None
        try:
            chunk = self._allocate(chunk_size)
        except MemoryError:
            self.refused = True
            return None
        if chunk_size > size:
            self.refused = False
        self.reserved += chunk_size
        self.peak_reserved = max(self.peak_reserved, self.reserved)
        return self._hand_out(Block(chunk, chunk_size, small), size, queue)

    def _hand_out(self, block: Block, size: int, queue: Progress | None) -> Block:
        self._blocks.trim(block, min(block.size, _round_up(size, self._alignment)))
        block.queue = queue
        self._taken.add(block)
        self.allocated += block.size
        self.peak_allocated = max(self.peak_allocated, self.allocated)
        return block

    def _give_back(self, blocks: Iterable[Block]) -> None:
        for block in blocks:
            # Asking every block lets it forget finished queues, which it would keep alive.
            if block.free and _ready(block, None, 0) and block.whole:
                self._blocks.remove(block)
                self.reserved -= block.size
                # Last, as the chunk must not serve again even if this is cut short. A lost
                # device says so to those who use it.
                with suppress(DeviceError):
                    self._free(block.chunk)

    def _unowned(self) -> list[Block]:
        with self.lock:
            self.collect()
            return [*self._blocks, *self._parked]

    def _wait(self, blocks: list[Block], running: int) -> None:
        with self.lock:
            work = [use for block in blocks for use in block.pending.copy().items()]
        for queue, ticket in work:
            if ticket <= queue.sent or not (running or queue.gated(ticket)):
                with suppress(DeviceError):  # a lost device uses no memory
                    queue.wait(ticket)


def _ready(block: Block, queue: Progress | None, running: int) -> bool:
    for user, ticket in list(block.pending.items()):
        if user is queue and (not running or ticket < running):
            continue
        if not user.passed(ticket):
            return False
        del block.pending[user]
    return True


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit
