"""The failures of one queue's work, kept for `synchronize` and for events."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable

from hal.runtime.faults import Fault
from hal.runtime.timeline import Timeline, clock

_FIRST_PRUNE = 16


class FaultLog:
    def __init__(self, line: Timeline) -> None:
        self._line = line
        self._first_hit: dict[Fault, int] = {}  # the ticket
        self._suspects: deque[Fault] = deque()
        self._prune_at = _FIRST_PRUNE

    def add(self, faults: Iterable[Fault], ticket: int) -> None:
        with clock.lock:
            for fault in faults:
                if fault not in self._first_hit and fault.is_news(ticket):
                    self._first_hit[fault] = ticket
                    fault.logs.append(self)
            if len(self._first_hit) > self._prune_at:
                self.prune()

    def watch(self, suspects: list[Fault]) -> None:
        """Take on new checks, and run the earlier ones that are due. For the sending thread."""
        while self._suspects and self._suspects[0].settle(wait=False):
            self._suspects.popleft()
        self._suspects += suspects

    def prune(self) -> None:
        """Forget what is over. An error that was raised holds its reader's variables."""
        line = self._line
        with clock.lock:
            upcoming = line.sent + 1 if line.sent < line.issued else clock.now + 1
            self._first_hit = {f: t for f, t in self._first_hit.items() if f.is_news(upcoming)}
            self._prune_at = 2 * len(self._first_hit) + _FIRST_PRUNE

    def before(self, ticket: int) -> list[Fault]:
        """What an event with this ticket, which is being sent, must report."""
        with clock.lock:
            return [fault for fault in self._first_hit if fault.is_news(ticket)]

    def take(self, ticket: int) -> list[Fault]:
        """Remove the faults of the work up to `ticket`, and return those that nobody has read."""
        if not self._first_hit:
            return []
        with clock.lock:
            log = self._first_hit
            self._first_hit = {fault: first for fault, first in log.items() if first > ticket}
            return [f for f, first in log.items() if first <= ticket and f.read_at is None]
