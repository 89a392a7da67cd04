"""The one way onto a queue. Ordering, lifetime and failures of all kernels and copies live here.

Work goes to the driver on the caller's thread when it can: the queue has caught up, and the
driver can do all the waiting. Otherwise it joins a backlog, and a helper thread waits for gates
and foreign work, sends the backlog in order, and ends. A host context's large kernels always
take that way, which is what makes it asynchronous.
"""

from __future__ import annotations

import threading
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum
from threading import get_ident
from typing import TYPE_CHECKING, Any

from hal.errors import DeviceError
from hal.memory.allocation import Span
from hal.runtime import ordering
from hal.runtime.faults import Fault, faults_of, mark
from hal.runtime.markers import DeviceTimeline
from hal.runtime.run_ahead import RunAhead
from hal.runtime.timeline import Gate, Timeline, clock

if TYPE_CHECKING:
    from hal.runtime.context import Context

# Below this many bytes, a host kernel takes less time than a hand-over to the helper thread.
_INLINE_BYTES = 256 << 10

everyone: weakref.WeakSet[Queue] = weakref.WeakSet()


@dataclass(frozen=True, slots=True)
class Task:
    """A function `(context, *args)` that calls the driver, and what it does to its tensors."""

    name: str
    function: Callable[..., object]
    writes: tuple[int, ...] = ()  # positions; every other tensor is read
    updates: bool = False  # written tensors are read too
    always: bool = False  # bookkeeping, which runs even among failed work


class Thread(Enum):
    """Which thread may send a task."""

    ANY = 0
    CALLER = 1  # it reads the caller's own memory
    HELPER = 2  # it may block


@dataclass(slots=True)
class Job:
    task: Task
    args: Sequence[Any]
    reads: list[Span]
    writes: list[Span]
    needs: dict[Timeline, int] = field(default_factory=dict)
    gate: Gate | None = None
    consumers: Sequence[Any] = ()
    previous: int = 0
    ticket: int = 0
    awaited: bool = False

    @classmethod
    def of(cls, task: Task, args: Sequence[Any]) -> Job:
        spans = [(i in task.writes, a) for i, a in enumerate(args) if isinstance(a, Span)]
        reads = [span for written, span in spans if task.updates or not written]
        return cls(task, args, reads, [span for written, span in spans if written])

    def disown(self) -> None:
        """Stop keeping the tensors' memory from the pool, which knows of this job."""
        unowned = Job.of(self.task, [a._unowned() if isinstance(a, Span) else a for a in self.args])
        self.args, self.reads, self.writes = unowned.args, unowned.reads, unowned.writes


class Queue(DeviceTimeline):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.refusal: Callable[[], Exception] | None = None  # set when closed or forked
        self.disposed = False
        self.abandoned: tuple[int, int, Fault] | None = None  # tickets lost to a fork
        self.running = 0  # the ticket being sent
        self.backlog: deque[Job] = deque()
        self.current: Job | None = None
        self.has_helper = False
        self.run_ahead = RunAhead(self)
        self.faults: dict[Fault, int] = {}  # for `synchronize`, with the first ticket hit
        self.failed_gate: Fault | None = None
        self.checks: list[Callable[[], object]] = []  # left by the running kernel
        self._driver_waits = context._implements("driver_wait")
        everyone.add(self)

    def submit(
        self,
        task: Task,
        args: Sequence[Any] = (),
        thread: Thread = Thread.ANY,
        after: Gate | tuple[Timeline, int] | None = None,
    ) -> int:
        """Queue `task` and return its ticket. Never waits for other work.

        With Thread.CALLER, returns 0 and queues nothing unless the task can be sent at once.
        """
        if self.refusal is not None:
            raise self.refusal()
        if self.on_host or after is not None or thread is _HELPER:
            return self._submit_ordered(task, args, thread, after)
        # The fast path: the queue has caught up, and all the memory has stayed on it.
        ticket = 0
        try:
            with clock.lock:
                if self.sent == self.issued:
                    storages = [a._storage for a in args if isinstance(a, Span)]
                    for storage in storages:
                        if storage.home is not self:
                            break
                    else:
                        ticket = self.running = self.issued = clock.now = clock.now + 1
                        for storage in storages:
                            storage.uses[self] = ticket
                        for position in task.writes:
                            if (span := args[position]) is not None:
                                span._storage.writer, span._storage.written = self, ticket
            if ticket:
                self.thread = get_ident()
                task.function(self.context, *args)
                if self.checks:
                    self._conclude(ticket, Job.of(task, args).writes, [])
                return ticket
        except BaseException as error:
            if ticket:
                self._conclude(ticket, Job.of(task, args).writes, [_raised(error, ticket)])
            raise
        finally:
            if ticket:
                self.running = self.thread = 0
                self.sent = ticket
                if clock.sleepers:
                    clock.wake()
        return self._submit_ordered(task, args, thread, after)

    def barrier(self) -> int:
        """A ticket behind all queued work, and behind what others put on the stream themselves."""
        return self.issued if self.refusal else self.submit(_BARRIER)

    def restart(self, fault: Fault) -> None:
        """In a forked child: treat all earlier work as over, and what was pending as failed."""
        self.abandoned = (self.sent, self.issued, fault)
        self.backlog, self.has_helper, self.gates, self.faults = deque(), False, {}, {}
        self._markers_lock = threading.RLock()
        self.done = self.issued
        self._advance_to(self.issued)

    def _submit_ordered(self, task: Task, args: Sequence[Any], thread: Thread, after: Any) -> int:
        job = Job.of(task, args)
        with clock.lock:
            needs = ordering.dependencies(self, job.reads, job.writes)
        for other, ticket in needs.items():
            other.passed(ticket)  # finished work is no reason to start the helper
        inline = False
        try:
            with clock.lock:
                job.needs = ordering.dependencies(self, job.reads, job.writes)
                if isinstance(after, Gate):
                    job.gate = None if after.is_open else after
                elif after is not None and after[0] is not self:
                    job.needs[after[0]] = after[1]
                inline = self._can_send(job, thread)
                if not inline and thread is Thread.CALLER:
                    return 0
                job.previous = self.issued
                job.ticket = self.issued = clock.now = clock.now + 1
                job.awaited = ordering.note_uses(self, job.ticket, job.reads, job.writes)
                job.consumers = ordering.consumers_of(job.reads, job.writes)
                if not inline:
                    self._defer(job)
            if inline:
                self._send(job, raises=not self.on_host)
            else:
                self._start_helper()
        finally:
            if inline and job.ticket > self.sent:  # interrupted on the way
                self._advance_to(job.ticket)
        return job.ticket

    def _can_send(self, job: Job, thread: Thread) -> bool:
        if thread is _HELPER or job.gate is not None or self.sent != self.issued:
            return False
        if (
            self.on_host
            and thread is Thread.ANY
            and sum(span._nbytes for span in (*job.reads, *job.writes)) > _INLINE_BYTES
        ):
            return False
        return all(
            ticket <= other.done or (ticket <= other.sent and self._follows(other))
            for other, ticket in job.needs.items()
        )

    def _follows(self, other: Timeline) -> bool:
        """Whether the driver can make this queue wait for `other`."""
        return self._driver_waits and other.place is self.place

    def _defer(self, job: Job) -> None:
        job.disown()
        self.backlog.append(job)
        self.inherit_gates(job.needs, job.ticket)
        if job.gate is not None:
            self.gates.setdefault(job.gate, job.ticket)

    def _start_helper(self) -> None:
        with clock.lock:
            if self.has_helper:
                return
            self.has_helper = True
        try:
            threading.Thread(target=self._help, name=f"hal {self.place}", daemon=True).start()
        except RuntimeError:  # Python starts no thread while it shuts down
            self._help()

    def _help(self) -> None:
        while True:
            with clock.lock:
                if self.gates:
                    self.gates = {g: t for g, t in self.gates.items() if not g.is_open}
                if not self.backlog:
                    self.has_helper = False
                    return
                job = self.backlog[0]
            self.wait_sent(job.previous)  # a caller may still be sending that one
            self._send(job, raises=False)
            self.backlog.popleft()

    def _send(self, job: Job, raises: bool) -> None:
        self.current = job
        faults: list[Fault] = []
        try:
            self._wait_for_dependencies(job)
            faults = faults_of(job.reads)
            if (failed := self.failed_gate) is not None and job.ticket <= failed.until:
                faults.append(failed)
            if job.task.always or not any(fault.error is not None for fault in faults):
                self.running, self.thread = job.ticket, get_ident()
                job.task.function(self.context, *job.args)
                if job.awaited and not self.on_host:
                    self.add_marker(job.ticket)
        except BaseException as error:
            if raises or (not isinstance(error, Exception) and not self.has_helper):
                faults.append(_raised(error, job.ticket))
                raise
            traceback.clear_frames(error.__traceback__)  # they would keep tensors alive
            faults.append(Fault(error))
        finally:
            self._conclude(job.ticket, job.writes, faults)
            job.args = job.consumers = ()
            job.reads, job.writes = [], []
            self._advance_to(job.ticket)

    def _wait_for_dependencies(self, job: Job) -> None:
        if (gate := job.gate) is not None:
            clock.sleep_until(lambda: gate.is_open)
            if gate.fault is not None:
                self.fail_until(gate.fault)
        for other, ticket in job.needs.items():
            if isinstance(other, Queue) and self._follows(other):
                other.wait_sent(ticket)
                if (marker := other.marker(ticket)) is not None:
                    self.context.driver_wait(marker)
            else:
                other.wait(ticket)
        for consumer in job.consumers:
            fence = consumer.fence()
            if self._follows(fence):
                self.context.driver_wait(fence.marker())
            else:
                fence.wait(1)

    def fail_until(self, fault: Fault) -> None:
        """Fail the work that was queued before the gate of `fault` failed."""
        if self.failed_gate is None or fault.until > self.failed_gate.until:
            self.failed_gate = fault

    def _conclude(self, ticket: int, writes: list[Span], faults: list[Fault]) -> None:
        if self.checks:
            faults = faults + [Fault.suspected(check, self, ticket) for check in self.checks]
            self.checks = []
            for earlier in list(self.faults):
                if not earlier.settle(wait=False):
                    break
            self.add_marker(ticket)
        with clock.lock:
            for span in writes:
                mark(span, faults)
            if faults:
                self.note_faults(faults, ticket)

    def note_faults(self, faults: Sequence[Fault], ticket: int) -> None:
        """Keep `faults` for `synchronize` and events, and forget those that are over."""
        with clock.lock:
            known = dict.fromkeys(faults, ticket) | self.faults
            self.faults = {
                fault: known[fault]
                for fault in (*self.faults, *faults)
                if not fault.cleared and (fault.read_at is None or fault.read_at >= ticket)
            }

    def _advance_to(self, ticket: int) -> None:
        self.current = None
        self.running = self.thread = 0
        if self.on_host:
            self.done = ticket
        self.sent = ticket
        if clock.sleepers:
            clock.wake()


_BARRIER = Task("barrier", lambda context: None, always=True)
_HELPER = Thread.HELPER  # an enum's attributes are slow to look up


def _raised(error: BaseException, ticket: int) -> Fault:
    """The fault of an error that the caller gets at once."""
    fault = Fault(DeviceError(f"the call that wrote this tensor raised {error!r}"))
    fault.read_at = ticket - 1
    return fault
