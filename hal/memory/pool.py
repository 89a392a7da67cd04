"""The caching pool: which block serves a request, and when the driver is called.

Reuse is safe because a freed block remembers the queued work that may still use it, and its
next owner inherits that work as a dependency. The rest is policy, so that nobody inherits a wait:

- A block that only its own queue used is free at once for that queue, which runs in order, and
  for others when that work is done.
- Any other block is set aside as busy, unmerged, until its work is done. So is one whose work
  stands behind a gate: merged, it would hold up the free space around it.
- The pool waits for queued work to give chunks back, and rather than grow while much is busy.
  It never waits for gated work, nor with its lock held.

`running` is the ticket of the kernel that asks for scratch memory, or 0. Such a kernel comes
before everything that waits in the queues, so it can neither follow that work nor wait for it.
Nor can it follow itself: the program may have dropped its arguments already.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from hal.errors import DeviceError
from hal.memory.allocation import Allocation
from hal.memory.blocks import Block, FreeBlocks
from hal.memory.pending import Pending
from hal.memory.storage import Chunk, Progress, Storage

T = TypeVar("T")
SMALL_CHUNK = 2 << 20  # requests of up to half this share such chunks, and so pin no large one
_HUGE_CHUNK = 256 << 20  # a larger chunk serves no request of under a sixteenth of it
_MOST_BUSY = 32 << 20  # so much may be busy even if little is live

UNKNOWN = 1 << 63
"""The capacity of a device that does not tell its memory."""


class Pool:
    def __init__(
        self,
        place: Any,
        allocate: Callable[[int], Chunk],
        free: Callable[[Chunk], None],
        *,
        alignment: int,
        capacity: int,
        cap: int,
        caching: bool,
    ) -> None:
        self.place = place
        self._allocate, self._free = allocate, free
        self._alignment = alignment
        self.capacity = capacity  # of the device
        self.cap = cap  # on one chunk
        self.caching = caching
        self.limit: int | None = None
        self.largest, self._small_chunk = cap, SMALL_CHUNK  # under that limit
        self.lock = threading.RLock()
        self.dropped: list[Storage] = []  # by their owners, who append without the lock
        self.workspace: Any = None  # the last kernel's, until somebody needs the memory
        self.allocated = self.reserved = self.peak_allocated = self.peak_reserved = 0
        self.refused = False  # the driver's last answer was "out of memory"
        self._blocks = FreeBlocks()
        self._busy: Pending[Block] = Pending()
        self._busy_bytes = 0
        # Each chunk's first block. When tensors die in a reference cycle, Python finalizes all that
        # only they refer to. That must not be their chunks, or the streams that work on them.
        self._chunks: set[Block] = set()
        self._torn = False  # an exception has cut a change short

    def set_limit(self, limit: int | None) -> None:
        largest = self.cap if limit is None else min(self.cap, limit)
        small_chunk = SMALL_CHUNK if limit is None else min(SMALL_CHUNK, limit // 16)
        self.limit, self.largest, self._small_chunk = limit, largest, small_chunk
        self.workspace = None

    def block_size(self, nbytes: int) -> int:
        size = nbytes + -nbytes % self._alignment if self.caching else nbytes
        return size if size <= self.largest else max(self.largest, nbytes)

    def take(self, nbytes: int, queue: Progress | None, running: int) -> Allocation | None:
        """Memory that `queue` (None: the host) may use at once, or None if all is full."""
        size, small_chunk = self.block_size(nbytes), self._small_chunk
        small = self.caching and 2 * size <= small_chunk
        # Each batch has other sizes, so most of a job's results come this way.
        if found := self._locked(self._reuse, nbytes, size, small, queue, running):
            return found
        reuse = partial(self._locked, self._reuse, nbytes, size, small, queue, running)
        grow = partial(self._locked, self._grow, nbytes, size, small, queue)
        while not running and self._let_work_catch_up(size):
            if found := reuse():
                return found
        if self.workspace is not None:
            self.workspace = None
            if found := reuse():
                return found
        outgrown = self._locked(
            lambda: [b for b in self._blocks if b.whole and not b.small and b.size < size]
        )
        # Freeing may wait for the device, and `ctx.wait` promises no such wait.
        if outgrown and not (queue is not None and queue.held()):
            self._wait([block for block in outgrown if block.pending.keys() == {queue}], running)
            self._locked(self._give_back, outgrown)
        if small:
            roomy = small_chunk
        else:
            roomy = size if self.tight(size) or not self.caching else size + -size % SMALL_CHUNK
        if found := grow(min(roomy, self.cap)):
            return found
        self._wait(self._unowned(), running)
        if found := reuse():
            return found
        self._locked(lambda: self._give_back(self._blocks))
        anywhere = partial(self._locked, self._reuse, nbytes, size)
        return (
            grow(size)
            or anywhere(False, queue, running, True)
            or anywhere(True, queue, running, True)
        )

    def release(self, running: int = 0) -> int:
        """Give every idle chunk back to the driver; returns the bytes."""
        before = self.reserved
        self._wait(self._unowned(), running)
        self.collect()
        self._locked(lambda: self._give_back(self._blocks))
        return max(before - self.reserved, 0)

    def gated_bytes(self) -> int:
        """Memory that its owners dropped, but that work behind a gate still needs."""
        return sum(
            block.size
            for block in self._unowned()
            if any(queue.gated(ticket) for queue, ticket in list(block.pending.items()))
        )

    def live_bytes(self) -> int:
        """Leaves the workspace where it is, so that asking at every step slows no kernel."""
        with self.lock:
            idle = self.workspace  # which stays allocated while it is held here
            self._locked(self._collect)
            return self.allocated - (0 if idle is None else idle.storage.block.size)

    def collect(self) -> None:
        """Take in dropped memory, the workspace, and busy blocks whose work is done."""
        self.workspace = None
        self._locked(self._collect)

    def _locked(self, change: Callable[..., T], *args: Any) -> T:
        with self.lock:
            try:
                if self._torn:
                    self._rebuild()
                return change(*args)
            except BaseException:
                self._torn = True
                raise

    def _rebuild(self) -> None:
        """Work out all lists and sums again from the chunks' blocks."""
        self._blocks, self._busy, self._busy_bytes = FreeBlocks(), Pending(), 0
        blocks = list(self._chunks)
        for block in blocks:
            block.free = False
            if block.next is not None:
                blocks.append(block.next)
        self.reserved = sum(block.size for block in blocks)
        self.allocated = sum(block.size for block in blocks if block.owned)
        for block in blocks:
            if not block.owned:
                self._admit(block)
        self._torn = False

    def _collect(self) -> None:
        dropped = self.dropped
        while last := dropped[-1:]:
            (storage,) = last
            block: Block = storage.block
            consumers = storage.consumers
            fences = {consumer.fence(): 1 for consumer in (consumers or {}).values()}
            # No call until the block is ours: neither Ctrl-C nor the fast path can come between.
            # Before this line, another thread may have reused, exported and dropped it again.
            if dropped[-1:] == last and storage.consumers is consumers:
                del dropped[-1]
                block.owned, storage.returned, block.pending = False, True, storage.uses | fences
                storage.give_back = None
                storage.drop_view()
                self.allocated -= block.size
                self._admit(block)
        if self._busy_bytes:
            due: list[Block] = []
            self._busy.hand_over(due.append)
            for block in due:
                self._busy_bytes -= block.size
                self._admit(block)

    def _let_work_catch_up(self, size: int) -> bool:
        """Wait for the oldest busy block if too much is busy; returns whether it did."""
        if self._busy_bytes <= max(_MOST_BUSY, self.allocated, 2 * size):
            return False
        earliest = self._locked(lambda: self._busy.earliest())
        for ticket, queue in sorted(earliest, key=lambda use: use[0]):
            if queue.may_wait(ticket):
                with suppress(DeviceError):
                    return queue.catch_up(ticket)
                return True
        return False

    def _admit(self, block: Block) -> None:
        for queue, ticket in block.pending.copy().items():
            own = self.caching and queue is block.queue
            if own and (ticket <= queue.sent or not queue.gated(ticket)):
                continue
            if not queue.passed(ticket):
                self._busy.add(queue, ticket, block)
                self._busy_bytes += block.size
                return
            del block.pending[queue]
        block.queue = None
        self._blocks.add(block)
        if not self.caching:
            self._give_back([block])

    def tight(self, size: int) -> bool:
        """Whether memory would be scarce with `size` bytes more."""
        return self.limit is not None or self.refused or self.reserved + size > self.capacity // 2

    def _reuse(
        self,
        nbytes: int,
        size: int,
        small: bool,
        queue: Progress | None,
        running: int,
        anywhere: bool = False,
    ) -> Allocation | None:
        if self.dropped or self._busy_bytes:
            self._collect()
        for _, _, block in self._blocks.fitting(size, small):
            if (
                small or anywhere or block.chunk_size < 2 * size or self._may_pin(block, size)
            ) and _ready(block, queue, running):
                self._blocks.remove(block)
                return self._hand_out(block, nbytes, size, queue)
        return None

    def _may_pin(self, block: Block, size: int) -> bool:
        """Whether a request may keep a chunk of twice its size or more from being given back."""
        return not self.tight(size) and block.chunk_size < max(16 * size, _HUGE_CHUNK + 1)

    def _grow(
        self, nbytes: int, size: int, small: bool, queue: Progress | None, chunk_size: int
    ) -> Allocation | None:
        if self.limit is not None and self.reserved + chunk_size > self.limit:
            return None
        try:
            block = Block(self._allocate(chunk_size), chunk_size, small)
        except MemoryError:
            self.refused = True
            return None
        self._chunks.add(block)
        if chunk_size > size:
            self.refused = False
        self.reserved += chunk_size
        self.peak_reserved = max(self.peak_reserved, self.reserved)
        return self._hand_out(block, nbytes, size, queue)

    def _hand_out(self, block: Block, nbytes: int, size: int, queue: Progress | None) -> Allocation:
        size += -size % self._alignment
        if size < block.size:
            self._blocks.trim(block, size)
        storage = Storage(self.place, block.chunk, block.offset, nbytes, queue)
        storage.block, storage.uses, block.queue = block, block.pending, queue
        allocation = Allocation(storage)
        storage.give_back = partial(self.dropped.append, storage)
        allocation._on_drop, block.owned = storage.give_back, True
        self.allocated += block.size
        if self.allocated > self.peak_allocated:
            self.peak_allocated = self.allocated
        return allocation

    def _give_back(self, blocks: Iterable[Block]) -> None:
        for block in blocks:
            # Asking every block lets it forget finished queues, which it would keep alive.
            if block.free and _ready(block, None, 0) and block.whole:
                self._blocks.remove(block)
                self._chunks.remove(block)
                self.reserved -= block.size
                # Last, as the chunk must not serve again even if this is cut short. A lost
                # device says so to those who use it.
                with suppress(DeviceError):
                    self._free(block.chunk)

    def _unowned(self) -> list[Block]:
        self.collect()
        return self._locked(lambda: [*self._blocks, *self._busy])

    def _wait(self, blocks: list[Block], running: int) -> None:
        with self.lock:
            work = [use for block in blocks for use in block.pending.copy().items()]
        for queue, ticket in work:
            if ticket <= queue.sent or (not running and queue.may_wait(ticket)):
                with suppress(DeviceError):  # a lost device uses no memory
                    queue.wait(ticket)


def _ready(block: Block, queue: Progress | None, running: int) -> bool:
    for user, ticket in block.pending.copy().items():
        if user is queue and (not running or ticket < running):
            continue
        if not user.passed(ticket):
            return False
        del block.pending[user]
    return True
