"""Tickets, gates, and the one lock under which work is put in order.

Every piece of work gets a ticket from one clock. A timeline is a line of such work that runs in
ticket order. A ticket is first *issued*, then *sent* (handed to the driver), then *done*. Nothing
that is sent waits for the program, so a wait for sent work always ends.
"""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from hal.errors import DeviceError
from hal.memory.live_set import LiveSet
from hal.queues.faults import Fault

# Sleepers look again: Ctrl-C can come between a change and `wake`, and a finalizer wakes nobody.
_LONGEST_SLEEP = 0.25
_PATIENCE = 2.0  # seconds, after which a stream that others can reach is taken to be held by them


class Clock:
    def __init__(self) -> None:
        self.now = 0
        self.shares_streams = False  # with another library, whose gates we cannot see
        self.renew()

    def renew(self) -> None:
        self.lock = threading.RLock()
        self.sleepers: dict[threading.Lock, Callable[[], object]] = {}

    def sleep_until(self, condition: Callable[[], object], deadline: float | None = None) -> None:
        """Block until a change of tickets or gates makes `condition` true."""
        while not condition():
            fail_dropped_gates()
            left = _LONGEST_SLEEP if deadline is None else _time_left(deadline)
            alarm = threading.Lock()
            alarm.acquire()
            try:
                self.sleepers[alarm] = condition
                if not condition():
                    alarm.acquire(timeout=min(left, _LONGEST_SLEEP))
            finally:
                self.sleepers.pop(alarm, None)

    def wake(self) -> None:
        for alarm, condition in self.sleepers.copy().items():
            if condition() and self.sleepers.pop(alarm, None):
                alarm.release()


clock = Clock()
all_queues: LiveSet[Any] = LiveSet()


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


dropped_gates: deque[Gate] = deque()  # whose HostEvent is gone, so that nobody can open them


def fail_dropped_gates() -> None:
    if dropped_gates:
        with clock.lock:
            while dropped_gates:
                dropped_gates[0].open(
                    DeviceError("a HostEvent was dropped before it was signalled")
                )
                dropped_gates.popleft()


class Timeline:
    """Work that the host does itself, so that it is done when it is sent."""

    place: Any = None
    abandoned: tuple[int, Fault] | None = None  # in a forked child: the last ticket that was done

    def __init__(self) -> None:
        self.issued = self.sent = self.done = 0
        self.gates: dict[Gate, int] = {}  # with the first ticket that needs each, even indirectly
        self.thread = 0  # which is sending work now
        self._stall = 0, 0  # `done` when a wait last ran out, and the waits asked for since
        self._holders: dict[Timeline, int] = {}  # the work that the program made it wait for

    def passed(self, ticket: int) -> bool:
        return ticket <= self.sent

    def marker(self, ticket: int) -> Any:
        """The driver's marker for a sent ticket, or None if it is done."""
        return None

    def gated(self, ticket: int) -> bool:
        fail_dropped_gates()
        return ticket > self.sent and any(
            first <= ticket and not gate.is_open for gate, first in self.gates.copy().items()
        )

    def may_wait(self, ticket: int) -> bool:
        """Whether a wait that the program did not ask for is sure to end.

        Unsent work may stand behind a gate that the caller would open, or behind the caller
        itself if that is a running kernel.
        """
        return ticket <= self.sent or not (
            self.gated(ticket) or any(queue.sending_here() for queue in all_queues)
        )

    def catch_up(self, ticket: int) -> bool:
        """Wait in order to bound memory; returns whether the work is done.

        The caller may hold the stream up itself, as by an OpenCL user event. So a wait can run out,
        and until the stream moves, only ever rarer ones are tried.
        """
        if not clock.shares_streams:
            self.wait(ticket)
        elif not self.passed(ticket):
            done, asked = self._stall if self._stall[0] == self.done else (self.done, 0)
            self._stall = done, asked + 1
            if asked.bit_count() > 1 or asked.bit_length() % 3:  # all but the 1st, 5th, 33rd...
                return False
            try:
                self.wait(ticket, time.monotonic() + _PATIENCE)
            except TimeoutError:
                return False
        return True

    def hold(self, other: Timeline, ticket: int) -> None:
        self.held()  # forgets the waits that are over
        with clock.lock:
            self._holders[other] = max(ticket, self._holders.get(other, 0))

    def held(self) -> bool:
        """Whether it stands behind an event. Calls there must then not wait for the device."""
        for other, ticket in self._holders.copy().items():
            if other.passed(ticket):
                with clock.lock:
                    if self._holders.get(other) == ticket:
                        del self._holders[other]
        return bool(self._holders)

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

    def forget_open_gates(self) -> None:
        """Needs the lock. Gates are in the order of their tickets, so the first ones will do."""
        while self.gates and (gate := next(iter(self.gates))).is_open:
            del self.gates[gate]


def poll_until(condition: Callable[[], bool], deadline: float | None = None) -> None:
    """Wait for a driver by asking it: a blocking call would ignore Ctrl-C and the deadline."""
    start = time.monotonic()
    while not condition():
        if deadline is not None:
            _time_left(deadline)
        # Spin at first, as the shortest sleep is longer than most kernels. Then oversleep
        # by a small share of the time already waited.
        if (waited := time.monotonic() - start) > 2e-3:
            time.sleep(min(waited / 256, 2e-3))


def _time_left(deadline: float) -> float:
    if (left := deadline - time.monotonic()) <= 0:
        raise TimeoutError("the work was not done in time")
    return left
