"""Who must wait for whom: the rules behind the ordering promise.

A read follows the allocation's last write. A write follows every earlier use.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from hal.memory.allocation import Span
from hal.runtime import reaper, trace
from hal.runtime.faults import faults_of, mark_if_abandoned, raise_as_read
from hal.runtime.timeline import Timeline, clock

# Memory that has changed queues is expected to do so again, until it has had this many uses on one.
_SHARED_USES = 1024


def dependencies(
    line: Timeline, reads: Sequence[Span], writes: Sequence[Span]
) -> dict[Timeline, int]:
    """The unfinished work on other timelines that must come first. Needs the clock's lock."""
    for span in (*reads, *writes):
        span._storage.place._check_usable()
        mark_if_abandoned(span._storage)
    earlier = [(span._storage.writer, span._storage.written) for span in reads]
    for span in writes:
        earlier += span._storage.uses.items()
    needs: dict[Timeline, int] = {}
    for other, ticket in earlier:
        if other is not None and other is not line and ticket > other.done:
            needs[other] = max(ticket, needs.get(other, 0))
    return needs


def note_uses(line: Timeline, ticket: int, reads: Sequence[Span], writes: Sequence[Span]) -> bool:
    """Record work on its memory; returns whether others are likely to wait for just this work.

    Needs the clock's lock.
    """
    awaited = False
    for span in (*reads, *writes):
        storage = span._storage
        storage.home, uses = None, storage.uses
        previous, uses[line] = uses.get(line, 0), ticket
        storage.shared = max(storage.shared - 1, 0)
        for other, last in uses.copy().items():
            if other is not line:
                if last > previous and other.place is not None and not span._readonly:
                    storage.shared = _SHARED_USES
                if last <= other.done:
                    del uses[other]
        if storage.faults and all(fault.cleared for _, _, fault in storage.faults):
            storage.faults = ()
        if storage.shared or storage.place is not line.place:
            awaited = True
        elif len(uses) == 1 and not (storage.faults or storage.consumers):
            storage.home = line
    for span in writes:
        storage = span._storage
        storage.writer, storage.written = line, ticket
        # All later work follows this write, so it need not look at a finished export again.
        if storage.consumers:
            storage.consumers = {key: c for key, c in storage.consumers.items() if c.active} or None
    return awaited


def consumers_of(spans: Iterable[Span]) -> list[Any]:
    """The outside libraries that may have queued work on this memory. Needs the clock's lock."""
    return [*{c: None for span in spans for c in (span._storage.consumers or {}).values()}]


host_accesses: set[Timeline] = set()


@contextmanager
def host_access(span: Span, exclusive: bool = False) -> Iterator[None]:
    """Let the calling thread read `span`: after its writes, and before any that are queued later.

    With `exclusive`, also after its reads. Raises the failure that marks `span`, if any. The
    block must not wait for unsent work, as an allocation may: that work could be waiting for it.
    """
    storage, line, home = span._storage, Timeline(), None
    try:
        with clock.lock:
            host_accesses.add(line)
            needs = dependencies(line, [span], [span] if exclusive else [])
            line.issued = clock.now = clock.now + 1
            line.inherit_gates(needs, line.issued)
            consumers = consumers_of([span])
            home, storage.home, storage.uses[line] = storage.home, None, line.issued
        if needs or consumers:
            with trace.host_wait(needs):
                for other, ticket in needs.items():
                    other.wait(ticket)
                for consumer in consumers:
                    consumer.fence().wait(1)
        reaper.sweep()
        if storage.faults:
            raise_as_read(faults_of([span]), clock.now)
        yield
    finally:
        line.sent = line.done = line.issued
        with clock.lock:
            storage.uses.pop(line, None)
            if home and storage.uses.keys() <= {home} and not (storage.faults or storage.consumers):
                storage.home = home
            host_accesses.discard(line)
        if clock.sleepers:
            clock.wake()
