"""The one way onto a queue. Ordering, lifetime and failures of all kernels and copies live here.

Work goes to the driver on the caller's thread when it can: the queue has caught up, and the
driver can do all the waiting. Otherwise it joins a backlog, and a helper thread waits for gates
and foreign work, sends the backlog in order, and ends. A host context's large kernels always
take that way, which is what makes it asynchronous.

Ctrl-C can come between any two calls. A ticket that is issued must still be sent, or all later
work would wait for ever.
"""

from __future__ import annotations

import traceback
from collections import deque
from collections.abc import Callable, Sequence
from threading import get_ident
from typing import Any

from hal.capturing import current_recorder, refuse
from hal.errors import DeviceError
from hal.memory.span import Span
from hal.queues import hazards
from hal.queues.fault_log import FaultLog
from hal.queues.faults import Fault
from hal.queues.hazards import note_at_home
from hal.queues.markers import DeviceTimeline
from hal.queues.observers import observers
from hal.queues.tasks import Job, Task, Thread, nothing
from hal.queues.throttle import Staged, Throttle
from hal.queues.timeline import Gate, all_queues, clock, fail_dropped_gates
from hal.threads.pool import start_thread

_CALLER, _HELPER = Thread.CALLER, Thread.HELPER  # an enum's attributes are slow to look up
_BARRIER = Task("barrier", nothing, bookkeeping=True)
_GATE = Task("gate", nothing)
_INLINE_BYTES = 256 << 10  # a host kernel on fewer takes less time than a hand-over to the helper


class Queue(DeviceTimeline):
    def __init__(self, context: Any, events: Any, driver_waits: bool, role: str) -> None:
        super().__init__(context, events)
        self.role = role  # what a trace calls it
        self.running = 0  # the ticket being sent
        self.inline_bytes = _INLINE_BYTES if self.on_host else None  # the most a caller runs
        self.backlog: deque[Job] = deque()
        self.has_helper = False
        self.throttle = Throttle(self)
        self.staged = Staged(self)
        self.log = FaultLog(self)
        self.checks: list[Callable[[], object]] = []  # left by the running kernel
        self.planning = False  # the running kernel's scratch will outlast it
        self.lent_scratch: list[Span] | None = None  # the running kernel's, if a lender gives it
        self._failed_gate: Fault | None = None
        self._driver_waits = driver_waits
        self._last = Task("close", self._mark_end, bookkeeping=True)
        all_queues.add(self)

    def submit(self, task: Task, args: Sequence[Any] = (), thread: Thread = Thread.ANY) -> int:
        """Queue `task` and return its ticket. Waits only if too much is queued already.

        With Thread.CALLER, returns 0 and queues nothing unless the task can be sent at once.
        """
        if (record := current_recorder()) is not None:
            return record.submit(self, task, args, thread)  # type: ignore[no-any-return]
        throttle = self.throttle
        if throttle.credit < 0 and not (task.bookkeeping or thread is _CALLER):
            throttle.pause()
        # The fast path: the queue has caught up, and all the memory has stayed on it. If it has
        # not, the ticket stays empty.
        ticket, nbytes = 0, None
        try:
            with clock.lock:
                if not (self.sent != self.issued or thread is _HELPER or self.refusal or observers):
                    ticket = self.running = self.issued = clock.now = clock.now + 1
                    nbytes = note_at_home(self, ticket, args, task.writes, self.inline_bytes)
            if nbytes is not None:
                throttle.credit -= nbytes + throttle.call_cost
                self.thread = get_ident()
                task.function(self.context, *args)
                if self.checks:
                    self._conclude(ticket, Job(task, args).writes, [])
                return ticket
        except BaseException as error:
            if nbytes is None or self._fail(Job(task, args), ticket, error, inline=True):
                raise
            return ticket
        finally:
            if ticket:  # `_advance_to`, without a call
                self.running = self.thread = 0
                if self.on_host:
                    self.done = ticket
                self.sent = ticket
                if clock.sleepers:
                    clock.wake()
        throttle.credit -= sum([a.nbytes for a in args if isinstance(a, Span)], throttle.call_cost)
        return self._submit_ordered(Job(task, args), thread)

    def wait_for_gate(self, gate: Gate) -> None:
        job = Job(_GATE, ())
        job.gate = None if gate.is_open else gate
        self._submit_ordered(job)

    def wait_for(self, other: Queue, ticket: int, faults: Callable[[], list[Fault]]) -> None:
        """Put later work behind that of `other`, and take over its `faults()` once it is sent."""

        def take_over(context: object) -> None:
            self.log.add(faults(), self.running)
            for fault in faults():
                self._fail_until(fault)

        job = Job(Task("wait", take_over, bookkeeping=True), ())
        if other is not self:
            job.needs[other] = ticket
            self.hold(other, ticket)
        self._submit_ordered(job)

    def barrier(self) -> int:
        """A ticket behind all queued work, and behind what others put on the stream themselves."""
        if current_recorder() is None:
            with clock.lock:
                if self.sent == self.issued and not (self.on_host or self.refusal or observers):
                    self.sent = self.issued = clock.now = clock.now + 1
                    return self.sent
        return self._submit_ordered(Job(_BARRIER, ()))

    def close(self, refusal: Callable[[], Exception]) -> bool:
        """Refuse all later work. Returns False if the queue did so already."""
        if current_recorder() is not None:
            refuse("closes a context")
        with clock.lock:
            if self.refusal:
                return False
            self.refusal = refusal
        self._submit_ordered(Job(self._last, ()))
        return True

    def cancel(self, error: BaseException) -> None:
        """Fail what is still in the backlog, instead of running it."""
        self._fail_until(Fault(error, until=self.issued))

    def faults_so_far(self) -> list[Fault]:
        """The failures that an event must report if it is the running task."""
        return [*self._gate_faults(self.running), *self.log.before(self.running)]

    def _submit_ordered(self, job: Job, thread: Thread = Thread.ANY) -> int:
        if current_recorder() is not None:
            refuse("waits for a context or an event")
        fail_dropped_gates()
        with clock.lock:
            needs = hazards.dependencies(self, job.reads, job.writes)
        for other, ticket in (needs | job.needs).items():
            other.passed(ticket)  # finished work is no reason to start the helper
        for observer in observers:
            job.entry = observer.queued(self, job)
        inline = noted = False
        try:
            with clock.lock:
                if self.refusal and job.task is not self._last:
                    if job.task is _BARRIER:
                        return self.issued
                    raise self.refusal()
                job.needs |= hazards.dependencies(self, job.reads, job.writes)
                job.consumers = hazards.consumers_of((*job.reads, *job.writes))
                inline = self._can_send(job, thread)
                if not inline:
                    if thread is _CALLER:
                        return 0
                    self._prepare_to_defer(job, clock.now + 1)
                job.previous = self.issued
                job.ticket = self.issued = clock.now = clock.now + 1
                if not inline:
                    self.backlog.append(job)
                job.awaited = hazards.note_uses(self, job.ticket, job.reads, job.writes)
                noted = True
            if inline:
                self._send(job, inline=True)
            else:
                self._start_helper()
        except BaseException as error:
            if job.ticket > self.sent:  # interrupted on the way
                if not noted:
                    with clock.lock:
                        hazards.note_uses(self, job.ticket, job.reads, job.writes)
                if inline:
                    self._fail(job, job.ticket, error, inline=True)
                    self._advance_to(job.ticket)
                else:
                    self._start_helper()
            raise
        return job.ticket

    def _can_send(self, job: Job, thread: Thread) -> bool:
        if thread is _HELPER or job.gate is not None or self.sent != self.issued:
            return False
        if (
            self.inline_bytes is not None
            and thread is not _CALLER
            and sum(span.nbytes for span in {*job.reads, *job.writes}) > self.inline_bytes
        ):
            return False
        for other, ticket in job.needs.items():
            if ticket > other.done and not (ticket <= other.sent and self._follows(other)):
                return False
        return not job.consumers or all(map(self._follows, job.consumers))

    def _follows(self, other: Any) -> bool:
        """Whether the driver can make this queue wait for a timeline or a consumer."""
        return self._driver_waits and other.place is self.place

    def _prepare_to_defer(self, job: Job, ticket: int) -> None:
        job.disown()
        self.inherit_gates(job.needs, ticket)
        if job.gate is not None:
            self.gates.setdefault(job.gate, ticket)

    def _start_helper(self) -> None:
        if not (self.has_helper or start_thread(self._help)):
            self._help()

    def _help(self) -> None:
        with clock.lock:
            if self.has_helper:
                return
            self.has_helper = True
        while True:
            with clock.lock:
                self.forget_open_gates()
                if not self.backlog:
                    self.has_helper = False
                    clock.wake()
                    return
                job = self.backlog.popleft()
            self.wait_sent(job.previous)  # a caller may still be sending that one
            self._send(job, inline=False)

    def _send(self, job: Job, inline: bool) -> None:
        task, ticket, entry = job.task, job.ticket, job.entry
        try:
            if job.needs or job.gate or job.consumers:
                if entry:
                    entry.note_wait(job)
                self._wait_for_dependencies(job)
            faults = []
            if not task.bookkeeping:
                faults = hazards.faults_of(job.reads) + self._gate_faults(ticket)
            failed = any(fault.error is not None for fault in faults)
            if entry:
                entry.note_start(failed)
            if not failed:
                self.running, self.thread = ticket, get_ident()
                task.function(self.context, *job.args)
            if entry:
                entry.note_end()
            if not task.bookkeeping:
                self._conclude(ticket, job.writes, faults)
            if job.awaited:
                self.leave_marker(ticket)
        except BaseException as error:
            if self._fail(job, ticket, error, inline):
                raise
        finally:
            job.finish()
            self._advance_to(ticket)

    def _wait_for_dependencies(self, job: Job) -> None:
        if (gate := job.gate) is not None:
            clock.sleep_until(lambda: gate.is_open)
            if gate.fault is not None:
                self._fail_until(gate.fault)
        needs = [*job.needs.items(), *((consumer.fence(), 1) for consumer in job.consumers)]
        for other, ticket in needs:
            if not self._follows(other):
                other.wait(ticket)
                continue
            other.wait_sent(ticket)
            if (marker := other.marker(ticket)) is not None:
                self.context.driver_wait(marker)

    def _fail_until(self, fault: Fault) -> None:
        """Fail the work that was queued before the gate of `fault` failed."""
        if fault.until > (self._failed_gate.until if self._failed_gate else 0):
            self._failed_gate = fault

    def _gate_faults(self, ticket: int) -> list[Fault]:
        failed = self._failed_gate
        if failed is None:
            return []
        if ticket > failed.until or ticket == self.issued:  # no later work is concerned
            self._failed_gate = None
        return [failed] if ticket <= failed.until else []

    def _fail(self, job: Job, ticket: int, error: BaseException, inline: bool) -> bool:
        """Mark the outputs of a task that raised; returns whether its caller gets the error.

        A host kernel's caller does not, so that size has no say in where an error shows.
        """
        raises = inline and not (self.on_host and isinstance(error, Exception))
        if raises:
            fault = Fault(DeviceError(f"the call that wrote this tensor raised {error!r}"))
            fault.read_at = ticket - 1
        else:
            traceback.clear_frames(error.__traceback__)  # they would keep tensors alive
            fault = Fault(error)
        self.checks = []
        if job.entry:
            job.entry.note_failure()
        self._conclude(ticket, [] if job.task.bookkeeping else job.writes, [fault])
        return raises

    def _conclude(self, ticket: int, writes: list[Span], faults: list[Fault]) -> None:
        if self.checks:
            suspects = [Fault.suspected(check, self, ticket) for check in self.checks]
            faults, self.checks = faults + suspects, []
            self.log.watch(suspects)
            self.leave_marker(ticket)
        with clock.lock:
            for span in writes:
                hazards.mark(span, faults)
            if faults:
                self.log.add(faults, ticket)

    def _advance_to(self, ticket: int) -> None:
        self.running = self.thread = 0
        if self.on_host:
            self.done = ticket
        self.sent = ticket
        if clock.sleepers:
            clock.wake()

    def _mark_end(self, context: object) -> None:
        """Leave a marker now, as a borrowed stream may be gone when somebody needs one."""
        self.leave_marker(self.running)
