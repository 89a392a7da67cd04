"""The failures of one queue's work, kept for `synchronize` and for events."""

from __future__ import annotations

from collections import OrderedDict, deque
from collections.abc import Iterable

from hal.queues.faults import Fault, leading
from hal.queues.timeline import Timeline, clock

_FIRST_PRUNE = 16


class FaultLog:
    def __init__(self, line: Timeline) -> None:
        self._line = line
        self.first_hit: OrderedDict[Fault, int] = OrderedDict()  # the ticket
        self._read: list[Fault] = []  # but still news to an event in the backlog
        self._suspects: deque[Fault] = deque()
        self._prune_at = _FIRST_PRUNE

    def add(self, faults: Iterable[Fault], ticket: int) -> None:
        with clock.lock:
            for fault in faults:
                if fault not in self.first_hit and fault.is_news(ticket):
                    self.first_hit[fault] = ticket
                    fault.logs.append(self)
            if len(self.first_hit) > self._prune_at:
                self._drop(list(self.first_hit))
                self._prune_at = 2 * len(self.first_hit) + _FIRST_PRUNE

    def watch(self, suspects: list[Fault]) -> None:
        """Take on new checks, and run the earlier ones that are due. For the sending thread."""
        while self._suspects and self._suspects[0].settle(wait=False):
            self._suspects.popleft()
        self._suspects += suspects

    def forget(self, fault: Fault) -> None:
        """`fault` was read. An error that was raised holds its reader's variables."""
        with clock.lock:
            self._read = self._drop([*self._read[-_FIRST_PRUNE:], fault])

    def _drop(self, faults: list[Fault]) -> list[Fault]:
        """Remove those that are over, and return the others."""
        line = self._line
        upcoming = line.sent + 1 if line.sent < line.issued else clock.now + 1
        for fault in faults:
            if not fault.is_news(upcoming):
                self.first_hit.pop(fault, None)
        return [fault for fault in faults if fault in self.first_hit]

    def before(self, ticket: int) -> list[Fault]:
        """What an event with this ticket, which is being sent, must report."""
        with clock.lock:
            return leading(fault for fault in self.first_hit if fault.is_news(ticket))

    def take(self, ticket: int) -> list[Fault]:
        """Remove the faults of the work up to `ticket`, and return those that nobody has read."""
        with clock.lock:
            log = self.first_hit
            self.first_hit = OrderedDict((f, first) for f, first in log.items() if first > ticket)
            self._read = []
            return [f for f, first in log.items() if first <= ticket and f.read_at is None]
