"""Recording what queues do. `perfetto` turns the record into a file."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from time import perf_counter
from typing import TYPE_CHECKING, Any

from hal.errors import DeviceError, UnsupportedError
from hal.memory import allocator
from hal.runtime.timeline import Timeline, clock

if TYPE_CHECKING:
    from hal.runtime.context import Context
    from hal.runtime.queue import Queue
    from hal.runtime.tasks import Job

recorders: list[Recorder] = []
"""The running trace, if any. Testing this is all that tracing costs when it is off."""

_MARKERS_KEPT = 256  # for each queue; beyond it, finished ones are turned into times


@contextmanager
def trace(path: str | os.PathLike[str]) -> Iterator[None]:
    """Record all threads' kernels, copies, waits and memory use, for ui.perfetto.dev.

    Leaving the block waits for the work that was queued in it, unless that stands behind a gate
    or the block raised. Work that is then unfinished shows as a mark, without a duration.

    >>> import os, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     with hal.trace(os.path.join(folder, "run.json")):
    ...         ones = hal.full((3,), 1, "int32", "cpu")
    """
    from hal.runtime import perfetto

    recorder, process = Recorder(), os.getpid()
    with clock.lock:
        if recorders:
            raise RuntimeError("a trace is running already, and records every thread; end it first")
        recorders.append(recorder)
    try:
        with open(os.fspath(path), "w", encoding="utf-8") as file:  # a bad path fails at once
            try:
                allocator.watchers.append(recorder.sample_memory)
                recorder.sample_memory()
                yield
                recorder.stop()
                if os.getpid() == process:
                    recorder.drain()
            finally:
                recorder.stop()
                if os.getpid() == process:  # the file is not a forked child's to write
                    perfetto.write(recorder, file)
    finally:
        recorder.stop()


def note_fallback(name: str, context: Context) -> None:
    for recorder in recorders:
        recorder.fallbacks.append((perf_counter(), recorder.row(context._queue), name))


@contextmanager
def host_wait(needs: Iterable[Timeline]) -> Iterator[None]:
    """Around a wait that a host read needs."""
    start = perf_counter()
    yield
    for recorder in recorders:
        thread = threading.current_thread().name
        recorder.host_waits.append((max(start, recorder.start), perf_counter(), thread, [*needs]))


class Recorder:
    def __init__(self) -> None:
        self.start = perf_counter()
        self.rows: dict[Timeline, Row] = {}
        self.origins: dict[Any, Any] = {}  # for each place, the marker that its times count from
        self.fallbacks: list[tuple[float, Row, str]] = []
        self.host_waits: list[tuple[float, float, str, list[Timeline]]] = []
        self.memory: dict[allocator.Allocator, list[tuple[float, int, int]]] = {}

    def row(self, queue: Queue) -> Row:
        return self.rows.get(queue) or self.rows.setdefault(queue, Row(queue, self.origins))

    def entry(self, queue: Queue, job: Job) -> Entry:
        self.sample_memory()
        entry = Entry(self.row(queue), job)
        entry.row.entries.append(entry)
        return entry

    def sample_memory(self) -> None:
        for each in allocator.everyone:
            if not each._refusal:
                with suppress(DeviceError):
                    now, samples = each.stats(), self.memory.setdefault(each, [])
                    if (now.allocated, now.reserved) != (samples[-1][1:] if samples else (0, 0)):
                        samples.append((perf_counter(), now.allocated, now.reserved))

    def stop(self) -> None:
        if self in recorders:
            recorders.remove(self)
            allocator.watchers.clear()
            self.sample_memory()

    def drain(self) -> None:
        for row in list(self.rows.values()):
            tickets = sorted((entry.job.ticket for entry in row.entries), reverse=True)
            with suppress(DeviceError):
                row.queue.wait(next((t for t in tickets if not row.queue.gated(t)), 0))


class Row:
    """The work of one queue."""

    def __init__(self, queue: Queue, origins: dict[Any, Any]) -> None:
        self.queue = queue
        self.entries: list[Entry] = []
        self._origins = origins
        self._events = type(queue.events)(queue.place, timing=True)
        self._keeps_time = not queue.on_host and queue.events._implements("driver_elapsed_ms")
        self._unread: deque[Stamp] = deque()
        self._last_read: Stamp | None = None
        self._lock = threading.Lock()

    def stamp(self) -> Stamp:
        stamp = Stamp()
        if self._keeps_time:
            stamp.marker = self._events.driver_record(self.queue.context)
            self._origins.setdefault(self.queue.place, stamp.marker)
            self._unread.append(stamp)
            if len(self._unread) > _MARKERS_KEPT:
                self.read_markers()
        return stamp

    def read_markers(self) -> None:
        """Turn the markers that are done into device times."""
        events, origin = self._events, self._origins.get(self.queue.place)
        with self._lock, suppress(DeviceError, UnsupportedError):
            while self._unread and events.driver_query(self._unread[0].marker):
                stamp, last = self._unread[0], self._last_read
                # Step by step, as drivers give milliseconds in few digits.
                if last is not None and last.device is not None:
                    elapsed = events.driver_elapsed_ms(last.marker, stamp.marker)
                    stamp.device, last.marker = last.device + elapsed / 1e3, None
                elif events.driver_query(origin):
                    stamp.device = events.driver_elapsed_ms(origin, stamp.marker) / 1e3
                else:
                    return
                self._last_read = self._unread.popleft()


class Stamp:
    """A point in a queue: when the host sent it, and when the device reached it, in seconds."""

    __slots__ = ("device", "host", "marker")

    def __init__(self) -> None:
        self.host = perf_counter()
        self.device: float | None = None
        self.marker: Any = None


class Entry:
    """One job. Whichever thread sends it takes the notes."""

    def __init__(self, row: Row, job: Job) -> None:
        self.row, self.job = row, job
        self.queued = perf_counter()
        self.nbytes = sum(span._nbytes for span in job.writes)
        self.needs: dict[Timeline, int] = {}
        self.waits_for: list[str] = []  # besides `needs`
        self.failed = False
        self.waiting: Stamp | None = None
        self.start: Stamp | None = None
        self.end: Stamp | None = None

    def note_wait(self, job: Job) -> None:
        self.needs = job.needs
        self.waits_for = ["HostEvent"] * bool(job.gate) + ["export"] * bool(job.consumers)
        self.waiting = self.row.stamp()

    def note_start(self, failed: bool) -> None:
        self.failed = failed
        self.start = self.row.stamp()

    def note_end(self) -> None:
        self.end = self.row.stamp()

    def note_failure(self) -> None:
        self.failed = True
