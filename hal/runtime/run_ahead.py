"""Bounds on the host memory that uploads take while they wait for a slower queue."""

from __future__ import annotations

from collections import deque

from hal.runtime.timeline import Timeline, clock

_LIMIT = 1 << 30
_SMALLEST = 64 << 10


class RunAhead:
    def __init__(self, line: Timeline) -> None:
        self._line = line
        self._uploads: deque[tuple[int, int]] = deque()
        self._bytes = 0

    def add(self, ticket: int, nbytes: int) -> None:
        if nbytes >= _SMALLEST:
            with clock.lock:
                self._uploads.append((ticket, nbytes))
                self._bytes += nbytes

    def make_room(self) -> None:
        """Wait for the oldest uploads while too many are unfinished, but never for an event."""
        while self._bytes > _LIMIT and not self._line.held():
            with clock.lock:
                if not self._uploads or self._line.gated(self._uploads[0][0]):
                    return
                ticket, nbytes = self._uploads.popleft()
                self._bytes -= nbytes
            self._line.wait(ticket)


class Staged:
    """The pinned memory of the uploads that a queue's helper has sent. Only its tasks use this."""

    def __init__(self, line: Timeline) -> None:
        self._line = line
        self._uploads: deque[tuple[int, int]] = deque()
        self._bytes = 0

    def add(self, ticket: int, nbytes: int, room: int) -> None:
        """Wait for the oldest uploads until this one, too, fits into `room` bytes."""
        while self._uploads and self._bytes + nbytes > room:
            oldest, size = self._uploads.popleft()
            self._bytes -= size
            self._line.wait(oldest)
        self._uploads.append((ticket, nbytes))
        self._bytes += nbytes
