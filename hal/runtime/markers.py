"""How far a device has come on one queue, learnt from the driver's events."""

from __future__ import annotations

import threading
from bisect import bisect_left
from typing import TYPE_CHECKING, Any

from hal.errors import DeviceError
from hal.runtime.timeline import Timeline, poll_until

if TYPE_CHECKING:
    from hal.runtime.context import Context

_SWEEP_AT = 64


class DeviceTimeline(Timeline):
    """A timeline whose sent work may still run.

    Markers are recorded only where somebody needs one. A late marker covers later work as well,
    but never gated work, as that is not sent.
    """

    def __init__(self, context: Context) -> None:
        super().__init__()
        self.context = context
        self.place = context.place
        self.on_host = context.runs_on_host
        self.events = context.place._plugin.event_class(context.place)
        self.lost: DeviceError | None = None  # the driver's answer after a device fault
        self._markers: list[tuple[int, Any]] = []
        self._markers_lock = threading.RLock()

    def add_marker(self, ticket: int, marker: Any = None) -> Any:
        """Note that `marker`, by default a new one, covers the work up to `ticket`."""
        with self._markers_lock:
            if marker is None:
                marker = self.events.driver_record(self.context)
            if not self._markers or ticket > self._markers[-1][0]:
                self._markers.append((ticket, marker))
            if len(self._markers) > _SWEEP_AT:
                self._advance(ticket)
            return marker

    def marker(self, ticket: int) -> Any:
        """The earliest marker that covers a sent ticket, or None if it is done."""
        with self._markers_lock:
            if ticket <= self.done:
                return None
            position = bisect_left(self._markers, ticket, key=lambda entry: entry[0])
            if position < len(self._markers):
                return self._markers[position][1]
            return self.add_marker(self.sent)

    def passed(self, ticket: int) -> bool:
        if ticket <= self.done:
            return True
        if ticket > self.sent:
            return False
        with self._markers_lock:
            try:
                self.marker(ticket)
                self._advance(ticket)
            except DeviceError as error:
                # Nothing runs on a lost device. Only those who wait for it are told.
                self.lost = error.with_traceback(None)
                return True
            return ticket <= self.done

    def wait(self, ticket: int, deadline: float | None = None) -> None:
        self.wait_sent(ticket, deadline)
        poll_until(lambda: self.passed(ticket), deadline)
        if self.lost is not None and ticket > self.done:
            raise DeviceError(str(self.lost))

    def _advance(self, ticket: int) -> None:
        markers = self._markers
        while markers and self.done < ticket and self.events.driver_query(markers[0][1]):
            self.done = markers.pop(0)[0]
