"""A queue on a stream that another library keeps in order, and the tensors that it lends.

Such a library runs its own work on that stream, and reuses memory only in the stream's order. So
a kernel whose tensors are all lent needs no record of hazards, and is simply called. Anything
else takes the ordinary way: a trace, a fallback, or a tensor of hal's that is busy elsewhere.
"""

from __future__ import annotations

from collections.abc import Sequence
from threading import get_ident
from typing import Any

from hal.memory.lender import Lender
from hal.memory.span import Span, tensor_class
from hal.memory.storage import Chunk, Storage
from hal.queues import hazards
from hal.queues.observers import observers
from hal.queues.queue import Queue
from hal.queues.tasks import Job, Task, Thread
from hal.queues.timeline import clock

_ANY = Thread.ANY


class DirectQueue(Queue):
    def __init__(
        self, context: Any, events: Any, driver_waits: bool, role: str, lender: Lender
    ) -> None:
        super().__init__(context, events, driver_waits, role)
        self.inline_bytes = None
        self._lender = lender
        self._recorded = tensor_class()  # the type of a tensor that is not, or no longer, lent

    def submit(self, task: Task, args: Sequence[Any] = (), thread: Thread = _ANY) -> int:
        ticket, at_home = 0, False
        recorded = self._recorded in map(type, args)
        if recorded and not self.on_host:
            self._check_not_own(args)
        try:
            with clock.lock:
                if not (
                    self.sent != self.issued
                    or thread is not _ANY
                    or task.bookkeeping
                    or self.refusal
                    or observers
                ):
                    ticket = self.running = self.issued = clock.now = clock.now + 1
                    at_home = not recorded or self._note_at_home(ticket, task, args)
            if at_home:
                self.thread, self.lent_scratch = get_ident(), []
                task.function(self.context, *args)
                if self.checks:
                    self._lender.check_not_capturing(f"the kernel {task.name!r}, with its check,")
                    self._conclude(ticket, Job(task, args).writes, [])
                return ticket
        finally:
            if ticket:  # with no call, where Ctrl-C could come
                self.running = self.thread = 0
                self.lent_scratch = None
                if self.checks:
                    self.checks = []
                if self.on_host:
                    self.done = ticket
                self.sent = ticket
                if clock.sleepers:
                    clock.wake()
        if self.sent != self.issued and thread is _ANY and not self.sending_here():
            self.wait_sent(self.issued)  # another thread's kernel; the caller would wait anyway
            return self.submit(task, args)
        self._lender.check_not_capturing("hal.trace" if observers else f"the task {task.name!r}")
        return super().submit(task, args, thread)

    def wait(self, ticket: int, deadline: float | None = None) -> None:
        self._lender.check_not_capturing("a call that reads offsets or values on the host")
        super().wait(ticket, deadline)

    def _check_not_own(self, args: Sequence[Any]) -> None:
        """A replay would use hal's own memory long after it has gone to another tensor."""
        for arg in args:
            if type(arg) is self._recorded and not isinstance(arg.storage.chunk, _LentChunk):
                self._lender.check_not_capturing("a hal.LoD or hal.Tensor")

    def _note_at_home(self, ticket: int, task: Task, args: Sequence[Any]) -> bool:
        """Note the ticket on the tensors that have a record, unless one needs more care."""
        recorded = [arg if type(arg) is self._recorded else None for arg in args]
        return hazards.note_at_home(self, ticket, recorded, task.writes, None) is not None

    def record_of(self, span: Span) -> Storage:
        """A record for lent memory, which all that is on the stream may have written."""
        storage = Storage(self.place, _LentChunk(span.pointer, span.owner), 0, span.nbytes, self)
        with clock.lock:
            if self.sent == self.issued:  # a marker of the last ticket would come too early
                self.sent = self.issued = clock.now = clock.now + 1
                if self.on_host:
                    self.done = self.sent
            hazards.note_written(self, self.issued, storage)
        return storage


class _LentChunk(Chunk):
    """Its handle is the library's array."""
