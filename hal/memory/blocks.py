"""Chunks cut into blocks: best fit, splitting and merging. Knows no driver and no policy.

A chunk's links and sizes change with no call in between, so Ctrl-C never finds them half changed.
"""

from __future__ import annotations

import itertools
from bisect import bisect_left, insort
from collections.abc import Iterator

from hal.memory.storage import Chunk, Progress

_serials = itertools.count()


class Block:
    """A range of a chunk, linked to its neighbours in that chunk."""

    __slots__ = (
        "chunk", "chunk_size", "free", "next", "offset", "owned", "pending", "previous", "queue",
        "serial", "size", "small",
    )  # fmt: skip

    def __init__(self, chunk: Chunk, chunk_size: int, small: bool) -> None:
        self.chunk = chunk
        self.chunk_size = self.size = chunk_size
        self.small = small  # of a chunk that small requests share
        self.offset = 0
        self.serial = next(_serials)
        self.free = self.owned = False  # neither, while it waits for its last owner's work
        self.previous: Block | None = None
        self.next: Block | None = None
        self.queue: Progress | None = None  # which it was last taken for
        self.pending: dict[Progress, int] = {}  # work of its owners that may still run

    @property
    def whole(self) -> bool:
        return self.size == self.chunk_size


class FreeBlocks:
    """The free blocks in order of size, those of small and of large chunks apart."""

    def __init__(self) -> None:
        self._sorted: dict[bool, list[tuple[int, int, Block]]] = {True: [], False: []}

    def __iter__(self) -> Iterator[Block]:
        return iter([entry[2] for entries in self._sorted.values() for entry in entries])

    def fitting(self, size: int, small: bool) -> Iterator[tuple[int, int, Block]]:
        """The entries of at least `size`, the best fit first. A generator would take longer."""
        entries = self._sorted[small]
        return map(entries.__getitem__, range(bisect_left(entries, (size,)), len(entries)))

    def remove(self, block: Block) -> None:
        entries = self._sorted[block.small]
        del entries[bisect_left(entries, (block.size, block.serial))]
        block.free = False

    def add(self, block: Block) -> None:
        """Make `block` free, merged with its free neighbours."""
        if block.next is not None and block.next.free:
            self.remove(block.next)
            _absorb(block, block.next)
        if (previous := block.previous) is not None and previous.free:
            self.remove(previous)
            _absorb(previous, block)
            block = previous
        block.free = True
        insort(self._sorted[block.small], (block.size, block.serial, block))

    def trim(self, block: Block, size: int) -> None:
        """Cut a taken `block` down to `size`, and make the rest free."""
        rest = Block(block.chunk, block.chunk_size, block.small)
        rest.offset, rest.size = block.offset + size, block.size - size
        rest.pending = block.pending.copy()
        rest.previous, rest.next = block, block.next
        if block.next is not None:
            block.next.previous = rest
        block.next, block.size = rest, size
        self.add(rest)


def _absorb(block: Block, following: Block) -> None:
    for queue, ticket in following.pending.items():
        if ticket > block.pending.get(queue, 0):
            block.pending[queue] = ticket
    block.size += following.size
    block.next = following.next
    if following.next is not None:
        following.next.previous = block
