"""Who must wait for whom: the rules behind the ordering promise.

A read follows the allocation's last write. A write follows every earlier use.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from hal.memory.allocation import Span
from hal.runtime import reaper
from hal.runtime.faults import faults_of, raise_as_read
from hal.runtime.timeline import Timeline, clock


def dependencies(
    line: Timeline, reads: Sequence[Span], writes: Sequence[Span]
) -> dict[Timeline, int]:
    """The unfinished work on other timelines that must come first. Needs the clock's lock."""
    earlier = [(span._storage.writer, span._storage.written) for span in reads]
    for span in writes:
        earlier += span._storage.uses.items()
    needs: dict[Timeline, int] = {}
    for other, ticket in earlier:
        if (
            other is not None
            and other is not line
            and ticket > max(other.done, needs.get(other, 0))
        ):
            needs[other] = ticket
    return needs


def note_uses(line: Timeline, ticket: int, reads: Sequence[Span], writes: Sequence[Span]) -> bool:
    """Record work on its memory; returns whether others are likely to wait for just this work.

    Needs the clock's lock.
    """
    awaited = False
    for span in (*reads, *writes):
        storage = span._storage
        if line.place is not None and not span._readonly:
            storage.shared |= any(o is not line and o.place is not None for o in storage.uses)
        uses = {other: last for other, last in storage.uses.items() if last > other.done}
        uses[line] = ticket
        storage.uses = uses
        crosses = storage.shared or storage.place is not line.place
        awaited |= crosses
        alone = len(uses) == 1 and not (crosses or storage.faults or storage.consumers)
        storage.home = line if alone else None
    for span in writes:
        span._storage.writer, span._storage.written = line, ticket
    return awaited


def consumers_of(reads: Sequence[Span], writes: Sequence[Span]) -> list[Any]:
    """The outside libraries that may have queued work on this memory. Needs the clock's lock."""
    found = [c for span in (*reads, *writes) for c in (span._storage.consumers or {}).values()]
    for span in writes:
        # All later work follows this write, so it need not look at a finished export again.
        if consumers := span._storage.consumers:
            span._storage.consumers = {key: c for key, c in consumers.items() if c.active} or None
    return found


host_accesses: set[Timeline] = set()


@contextmanager
def host_access(span: Span, exclusive: bool = False) -> Iterator[None]:
    """Let the calling thread read `span`: after its writes, and before any that are queued later.

    With `exclusive`, also after its reads. Raises the failure that marks `span`, if any.
    """
    storage = span._storage
    storage.place._check_usable()
    line = Timeline()
    try:
        with clock.lock:
            host_accesses.add(line)
            needs = dependencies(line, [span], [span] if exclusive else [])
            line.issued = clock.now = clock.now + 1
            line.inherit_gates(needs, line.issued)
            consumers = consumers_of([span], [])
            storage.uses = {**storage.uses, line: line.issued}
            home, storage.home = storage.home, None
        for other, ticket in needs.items():
            other.wait(ticket)
        for consumer in consumers:
            consumer.fence().wait(1)
        reaper.sweep()
        raise_as_read(faults_of([span]), clock.now)
        yield
        with clock.lock:
            if storage.uses.keys() <= {home, line} and not (storage.faults or storage.consumers):
                storage.home = home
    finally:
        with clock.lock:
            storage.uses.pop(line, None)
            line.sent = line.done = line.issued
            host_accesses.discard(line)
            clock.wake()
