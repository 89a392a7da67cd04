"""Tickets, gates, and the one lock under which work is put in order.

Every piece of work gets a ticket from one clock. A timeline is a line of such work that runs in
ticket order. A ticket is first *issued*, then *sent* (handed to the driver), then *done*. Nothing
that is sent waits for the program, so a wait for sent work always ends.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from typing import Any

from hal.runtime.faults import Fault


class Clock:
    def __init__(self) -> None:
        self.now = 0
        self.renew()

    def renew(self) -> None:
        # Re-entrant, because a dropped HostEvent signals from wherever it is collected.
        self.lock = threading.RLock()
        self.changed = threading.Condition(self.lock)
        self.sleepers = 0

    def sleep_until(self, condition: Callable[[], object], deadline: float | None = None) -> None:
        """Block, without the lock, until a change of tickets or gates makes `condition` true."""
        with self.lock:
            self.sleepers += 1
            try:
                timeout = None if deadline is None else deadline - time.monotonic()
                if not self.changed.wait_for(condition, timeout):
                    raise TimeoutError("the work was not done in time")
            finally:
                self.sleepers -= 1

    def wake(self) -> None:
        with self.lock:
            self.changed.notify_all()


clock = Clock()


class Gate:
    """One signal of a host event. It opens once, and stays open."""

    __slots__ = ("fault", "is_open")

    def __init__(self) -> None:
        self.is_open = False
        self.fault: Fault | None = None

    def open(self, error: BaseException | None = None) -> None:
        with clock.lock:
            if not self.is_open:
                if error is not None:
                    self.fault = Fault(error, until=clock.now)
                self.is_open = True
                clock.wake()


class Timeline:
    """Work that the host does itself, so that it is done when it is sent."""

    place: Any = None

    def __init__(self) -> None:
        self.issued = self.sent = self.done = 0
        self.gates: dict[Gate, int] = {}  # with the first ticket that needs each, even indirectly
        self.thread = 0  # which is sending work now

    def passed(self, ticket: int) -> bool:
        return ticket <= self.sent

    def gated(self, ticket: int) -> bool:
        return ticket > self.sent and any(
            first <= ticket and not gate.is_open for gate, first in list(self.gates.items())
        )

    def wait(self, ticket: int, deadline: float | None = None) -> None:
        self.wait_sent(ticket, deadline)

    def wait_sent(self, ticket: int, deadline: float | None = None) -> None:
        if ticket <= self.sent:
            return
        if self.sending_here():
            raise RuntimeError(
                "a queued kernel cannot wait for its own queue; "
                "reach its tensors through hal.plugin.host_view, address or device_view"
            )
        clock.sleep_until(lambda: ticket <= self.sent, deadline)

    def sending_here(self) -> bool:
        """Whether the caller is a kernel of this timeline."""
        return self.thread == threading.get_ident()

    def inherit_gates(self, needs: dict[Timeline, int], ticket: int) -> None:
        """Note the gates that hold up `needs` as holding up `ticket` too. Needs the lock."""
        for other, needed in needs.items():
            for gate, first in other.gates.items():
                if first <= needed and not gate.is_open:
                    self.gates.setdefault(gate, ticket)


def poll_until(condition: Callable[[], bool], deadline: float | None = None) -> None:
    """Wait for a driver by asking it: a blocking call would ignore Ctrl-C and the deadline."""
    start = time.monotonic()
    while not condition():
        now = time.monotonic()
        if deadline is not None and now >= deadline:
            raise TimeoutError("the work was not done in time")
        # Spin at first, as the shortest sleep is longer than most kernels. Then oversleep
        # by a small share of the time already waited.
        if now - start > 500e-6:
            time.sleep(min((now - start) / 256, 2e-3))
