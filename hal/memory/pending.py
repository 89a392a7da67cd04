"""Things that wait for queued work."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

from hal.memory.storage import Progress

T = TypeVar("T")


class Pending(Generic[T]):
    """A queue runs in order, so only its earliest item needs a look. The owner does the locking."""

    def __init__(self) -> None:
        self.heaps: dict[Progress, list[tuple[int, int, T]]] = {}
        self._serials = itertools.count()

    def __iter__(self) -> Iterator[T]:
        return (entry[2] for heap in self.heaps.values() for entry in heap)

    def add(self, queue: Progress, ticket: int, item: T) -> None:
        heapq.heappush(self.heaps.setdefault(queue, []), (ticket, next(self._serials), item))

    def earliest(self) -> list[tuple[int, Progress]]:
        """The first ticket that an item waits for, on each queue."""
        return [(heap[0][0], queue) for queue, heap in self.heaps.items() if heap]

    def hand_over(self, receive: Callable[[T], object]) -> None:
        """Pass on the items whose work is done. Ctrl-C can repeat one, but loses none."""
        for queue, heap in list(self.heaps.items()):
            while heap and queue.passed(heap[0][0]):
                receive(heap[0][2])
                heapq.heappop(heap)
            if not heap:
                del self.heaps[queue]
