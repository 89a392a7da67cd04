"""Things that wait for queued work."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Iterator
from typing import Generic, TypeVar

from hal.memory.storage import Progress

T = TypeVar("T")


class Parking(Generic[T]):
    """A queue runs in order, so only its earliest item needs a look. The owner does the locking."""

    def __init__(self) -> None:
        self._heaps: dict[Progress, list[tuple[int, int, T]]] = {}
        self._serials = itertools.count()

    def __bool__(self) -> bool:
        return bool(self._heaps)

    def __iter__(self) -> Iterator[T]:
        return (entry[2] for heap in self._heaps.values() for entry in heap)

    def add(self, queue: Progress, ticket: int, item: T) -> None:
        heapq.heappush(self._heaps.setdefault(queue, []), (ticket, next(self._serials), item))

    def take_due(self) -> list[T]:
        """Remove and return the items whose work is done."""
        due = []
        for queue, heap in list(self._heaps.items()):
            while heap and queue.passed(heap[0][0]):
                due.append(heapq.heappop(heap)[2])
            if not heap:
                del self._heaps[queue]
        return due
