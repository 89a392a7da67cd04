"""How far a device has come on one queue, learnt from the driver's events."""

from __future__ import annotations

import threading
from bisect import bisect_left
from collections.abc import Callable
from functools import partial
from operator import itemgetter
from typing import Any

from hal.errors import DeviceError
from hal.queues.faults import Fault
from hal.queues.timeline import Timeline, poll_until

_SWEEP_AT = 64
_QUICK_LOOKS = 512
_ticket_of = itemgetter(0)


class DeviceTimeline(Timeline):
    """A timeline whose sent work may still run.

    Markers are recorded only where somebody needs one. A late marker covers later work as well,
    but never gated work, as that is not sent.
    """

    def __init__(self, context: Any, events: Any) -> None:
        super().__init__()
        self.context = context
        self.place = context.place
        self.on_host = context.runs_on_host
        self.events = events  # an Event, for its hooks
        self.refusal: Callable[[], Exception] | None = None  # why it takes no more work
        self.lost: str | None = None  # what to say after a device fault
        self._markers: list[tuple[int, Any]] = []
        self._markers_lock = threading.RLock()

    def leave_marker(self, ticket: int, marker: Any = None) -> None:
        """From the task with this ticket: have `marker`, by default a new one, stand for it."""
        if not self.on_host:
            with self._markers_lock:
                if not self._markers or ticket > self._markers[-1][0]:
                    marker = self.events.driver_record(self.context) if marker is None else marker
                    self._markers.append((ticket, marker))
                if len(self._markers) > _SWEEP_AT:
                    self.passed(self.sent)

    def marker(self, ticket: int) -> Any:
        """The earliest marker that covers a sent ticket, or None if it is done."""
        with self._markers_lock:
            markers = self._markers
            while markers and markers[0][0] <= self.done:
                del markers[0]
            if ticket <= self.done:
                return None
            if markers and ticket <= markers[-1][0]:
                return markers[bisect_left(markers, ticket, key=_ticket_of)][1]
            markers.append(new := (self.sent, self.events.driver_record(self.context)))
            return new[1]

    def passed(self, ticket: int) -> bool:
        if ticket > self.sent:
            return False
        if ticket <= self.done or self.lost:  # nothing runs on a lost device
            return True
        with self._markers_lock:
            markers = self._markers
            try:
                self.marker(ticket)
                # Work is not done before it is sent: its failures are marked in between.
                while self.done < ticket and markers[0][0] <= self.sent:
                    if not self.events.driver_query(markers[0][1]):
                        break
                    if markers[0][0] > self.done:  # a wait may have come further meanwhile
                        self.done = markers[0][0]
                    del markers[0]
            except DeviceError as error:
                self._lose(error)
                return True
            return ticket <= self.done

    def wait(self, ticket: int, deadline: float | None = None) -> None:
        """Each Python call in here adds a third of a microsecond to a short wait."""
        if ticket <= self.done:
            return
        if ticket > self.sent:
            self.wait_sent(ticket, deadline)
        try:
            marker = self.marker(ticket) if deadline is None and not self.lost else None
            first, query = self._markers[:1], self.events.driver_query
            if first and first[0][1] is marker:  # an earlier one may alone report a fault
                for _ in range(_QUICK_LOOKS):
                    if query(marker):
                        if ticket > self.done:
                            self.done = ticket  # `marker` lets go of those up to here
                        return
        except DeviceError as error:
            self._lose(error)
        poll_until(partial(self.passed, ticket), deadline)
        if ticket > self.done:
            raise DeviceError(self.lost)

    def abandon(self, fault: Fault) -> None:
        """In a forked child: all work here is over, and what was pending has failed."""
        self.abandoned = (self.done, fault)
        self.sent = self.done = self.issued
        self.gates = {}

    def _lose(self, error: DeviceError) -> None:
        self.lost = message = (
            f"a device fault has stopped all work on {self.place}: {str(error).rstrip('.')}. "
            "Restart the process to use the device again."
        )
        self.refusal = lambda: DeviceError(message)
