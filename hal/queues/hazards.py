"""Who must wait for whom, and whose failure reaches whom: all that writes a Storage's record.

A read follows the allocation's last write. A write follows every earlier use. Unless a function
says otherwise, it needs the clock's lock.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from operator import itemgetter
from time import perf_counter
from typing import Any, TypeVar

from hal import capturing
from hal.errors import TraceError
from hal.memory.availability import check_usable
from hal.memory.span import Span, span_types
from hal.memory.storage import NO_MEMORY, Storage
from hal.queues import deferred
from hal.queues.faults import Fault, leading, raise_as_read
from hal.queues.observers import observers
from hal.queues.timeline import Timeline, clock

T = TypeVar("T")
# Memory that has changed queues is expected to do so again, until it has had this many uses on one.
_SHARED_USES = 1024
_start_of, _end_of = itemgetter(0), itemgetter(1)

host_accesses: set[Timeline] = set()
_in_use: set[Storage] = set()  # borrowed, and kept from its owner while a device may work on it


class Aliases:
    """The common record of tensors that share memory. They are ordered as views of one are."""

    def __init__(self) -> None:
        self.uses: dict[Timeline, int] = {}
        self.writes: dict[Timeline, int] = {}

    def adopt(self, storage: Storage) -> None:
        for line, ticket in storage.uses.items():
            self.uses[line] = max(ticket, self.uses.get(line, 0))
        if (line := storage.writer) is not None:
            self.writes[line] = max(storage.written, self.writes.get(line, 0))
        storage.aliases, storage.home = self, None

    def note(self, line: Timeline, ticket: int, writes: bool) -> None:
        self.uses = {other: last for other, last in self.uses.items() if last > other.done}
        self.uses[line] = ticket
        if writes:  # it follows all earlier ones
            self.writes = {line: ticket}


def note_at_home(
    line: Timeline, ticket: int, args: Sequence[Any], writes: Iterable[int], most: int | None
) -> int | None:
    """`note_uses` for memory that has all stayed on `line`, up to `most` bytes. Gives its bytes.

    For other memory it gives None, and may have noted reads. So the ticket must be sent anyway.
    `writes` has positions among `args`.
    """
    nbytes = 0
    for arg in args:
        if type(arg) in span_types:
            storage = arg.storage
            if storage.home is not line:
                return None
            storage.uses[line] = ticket
            nbytes += arg.nbytes
    if most is not None and nbytes > most:
        return None
    for position in writes:
        if (arg := args[position]) is not None:
            storage = arg.storage
            storage.writer = line
            storage.written = ticket
    return nbytes


def note_written(line: Timeline, ticket: int, storage: Storage) -> None:
    storage.writer, storage.written, storage.uses[line] = line, ticket, ticket


def note_scratch(line: Timeline, ticket: int, span: Span) -> None:
    """Memory that only the running kernel's queue knows. Needs no lock."""
    span.storage.uses[line] = ticket


def dependencies(
    line: Timeline, reads: Sequence[Span], writes: Sequence[Span]
) -> dict[Timeline, int]:
    """The unfinished work on other timelines that must come first."""
    for span in (*reads, *writes):
        check_usable(span.place)
        if span.storage.chunk is NO_MEMORY:
            raise TraceError("this tensor is of a captured function, and has no values; return it")
        _mark_if_abandoned(span.storage)
    earlier = [(span.storage.writer, span.storage.written) for span in reads]
    for span in reads:
        if span.storage.aliases:
            earlier += span.storage.aliases.writes.items()
    for span in writes:
        earlier += (span.storage.aliases or span.storage).uses.items()
    needs: dict[Timeline, int] = {}
    for other, ticket in earlier:
        if other is not None and other is not line and ticket > other.done:
            needs[other] = max(ticket, needs.get(other, 0))
    return needs


def is_ready(line: Timeline, span: Span) -> bool:
    """Whether work on `line` can read `span` with no wait for another. Takes the lock itself."""
    with clock.lock:
        needs = dependencies(line, [span], [])
    return all(other.passed(ticket) for other, ticket in needs.items())


def note_uses(queue: Any, ticket: int, reads: Sequence[Span], writes: Sequence[Span]) -> bool:
    """Record work on its memory; returns whether others are likely to wait for just this work."""
    awaited = False
    for span in (*reads, *writes):
        storage = span.storage
        storage.home, uses = None, storage.uses
        previous, uses[queue] = uses.get(queue, 0), ticket
        storage.shared = max(storage.shared - 1, 0)
        for other, last in uses.copy().items():
            if other is not queue:
                if last > previous and other.place is not None and not span.readonly:
                    storage.shared = _SHARED_USES
                if last <= other.done:
                    del uses[other]
        while storage.faults and all(fault.cleared for fault in storage.faults[-1][2]):
            del storage.faults[-1]
        if storage.aliases:
            storage.aliases.note(queue, ticket, writes=False)
        # A host queue is done with memory when it lets go of the job.
        if storage.borrowed and not queue.on_host and storage not in _in_use:
            deferred.after({queue: ticket}, partial(_release, storage))
            _in_use.add(storage)
            queue.throttle.hold(storage.nbytes)
        if storage.shared or storage.place is not queue.place:
            awaited = True
        elif len(uses) == 1 and not (storage.faults or storage.consumers or storage.aliases):
            storage.home = queue
    for span in writes:
        storage = span.storage
        storage.writer, storage.written = queue, ticket
        if storage.aliases:
            storage.aliases.note(queue, ticket, writes=True)
        # All later work follows this write, so it need not look at a finished export again.
        if storage.consumers:
            storage.consumers = {key: c for key, c in storage.consumers.items() if c.active} or None
    return awaited


def _release(storage: Storage) -> None:
    with clock.lock:
        if busy := {line: last for line, last in storage.uses.items() if last > line.done}:
            deferred.after(busy, partial(_release, storage))
        else:
            storage.home = None  # so that `note_uses` sees its next use
            _in_use.discard(storage)


def note_consumer(storage: Storage, key: object, consumer: Any) -> Any:
    """Have later work wait for an outside stream. Returns the one that was there, or this."""
    storage.consumers, storage.home = {key: consumer} | (storage.consumers or {}), None
    return storage.consumers[key]


def consumers_of(spans: Iterable[Span]) -> list[Any]:
    """The outside libraries that may have queued work on this memory."""
    return [*{c: None for span in spans for c in (span.storage.consumers or {}).values()}]


def faults_of(spans: Iterable[Span]) -> list[Fault]:
    """Those that mark any of their bytes. Takes the lock itself."""
    found: dict[Fault, None] = {}
    for span in spans:
        _mark_if_abandoned(span.storage)
        if span.storage.faults:
            with clock.lock:
                marks = span.storage.faults
                hit = (marks[i][2] for i in range(*_reach(span)))
                found |= dict.fromkeys(leading(f for each in hit for f in each if not f.cleared))
    return list(found)


def mark(span: Span, faults: list[Fault]) -> None:
    """`span` was overwritten by work with these faults, or none."""
    storage = span.storage
    if not (faults or storage.faults) or (storage.nbytes and not span.nbytes):
        return
    marks, (first, last) = storage.faults or [], _reach(span)
    low, high = span.byte_offset, span.byte_offset + span.nbytes
    new = [(low, high, tuple(dict.fromkeys(faults)))] if faults else []
    if first < last and marks[first][0] < low:
        new.insert(0, (marks[first][0], low, marks[first][2]))
    if first < last and marks[last - 1][1] > high:
        new.append((high, marks[last - 1][1], marks[last - 1][2]))
    marks[first:last] = new
    storage.faults, storage.home = marks, None


def _reach(span: Span) -> tuple[int, int]:
    """The range of its storage's marks that meet `span`."""
    marks, low = span.storage.faults, span.byte_offset
    if not span.storage.nbytes:  # it has no bytes to tell marks apart
        return 0, len(marks)
    first = bisect_right(marks, low, key=_end_of)
    return first, bisect_left(marks, low + span.nbytes, first, key=_start_of)


def _mark_if_abandoned(storage: Storage) -> None:
    """In a forked child, fail memory whose last write was pending at the fork."""
    if (writer := storage.writer) is not None and writer.abandoned is not None:
        done, fault = writer.abandoned
        if storage.written > done:
            storage.faults = [(0, storage.nbytes, (fault,))]
        storage.writer = None


def read_on_host(span: Span, function: Callable[[], T], exclusive: bool = False) -> T:
    """Call `function`, which reads `span`: after its writes, and before any that are queued later.

    With `exclusive`, also after its reads. Takes the lock itself, and raises the failure that marks
    `span`. `function` must not wait for unsent work, as an allocation may: that could wait for it.
    """
    if capturing.recorder.get() is not None:
        capturing.refuse(capturing.READS)
    storage, line, home = span.storage, Timeline(), None
    try:
        with clock.lock:
            host_accesses.add(line)
            needs = dependencies(line, [span], [span] if exclusive else [])
            line.issued = clock.now = clock.now + 1
            line.inherit_gates(needs, line.issued)
            consumers = consumers_of([span])
            home, storage.home, storage.uses[line] = storage.home, None, line.issued
            if storage.aliases:
                storage.aliases.note(line, line.issued, writes=False)
        if needs or consumers:
            start = perf_counter()
            for other, ticket in needs.items():
                other.wait(ticket)
            for consumer in consumers:
                consumer.fence().wait(1)
            for observer in observers:
                observer.host_waited(start, needs)
        deferred.sweep()
        if storage.faults:
            raise_as_read(faults_of([span]), clock.now)
        return function()
    finally:
        line.sent = line.done = line.issued  # before any call, where Ctrl-C could come
        with clock.lock:
            storage.uses.pop(line, None)
            plain = not (storage.faults or storage.consumers or storage.borrowed or storage.aliases)
            if home and plain and storage.uses.keys() <= {home}:
                storage.home = home
            host_accesses.discard(line)
        if clock.sleepers:
            clock.wake()
