"""Handing memory to other libraries, and following the work that they queue on it."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from hal.errors import DeviceError
from hal.memory.allocation import Span
from hal.runtime.context import Context, context_of
from hal.runtime.faults import faults_of, raise_as_read
from hal.runtime.ordering import host_access
from hal.runtime.tasks import Task, nothing
from hal.runtime.timeline import Timeline, clock, poll_until

DEFAULT_STREAM = -2
"""For `Context.driver_hand_over`: the vendor's default stream, whatever its number."""


class Export:
    """Keeps exported memory alive. The consumer's array holds it."""

    def __init__(self, span: Span) -> None:
        self.allocation = span._allocation


class Fence(Timeline):
    """All that a consumer has queued so far, as a timeline with the one ticket 1."""

    def __init__(self, consumer: Consumer) -> None:
        super().__init__()
        self.issued = self.sent = 1
        self.place = consumer.place
        self._events = consumer.context._queue.events
        self._marker = None
        with suppress(DeviceError):  # nothing runs on a lost device
            self._marker = consumer.record()

    def marker(self, ticket: int) -> Any:
        return self._marker

    def passed(self, ticket: int) -> bool:
        with suppress(DeviceError):
            if self._marker is not None and not self._events.driver_query(self._marker):
                return False
        self.done = 1
        return True

    def wait(self, ticket: int, deadline: float | None = None) -> None:
        if self._marker is not None:
            poll_until(lambda: self._events.driver_query(self._marker), deadline)


class Consumer:
    """An outside stream that works on an allocation. Later work, and reuse, wait for it."""

    def __init__(self, context: Context, record: Callable[[], Any]) -> None:
        self.context = context
        self.place = context.place
        self.record = record
        self.exports: weakref.WeakSet[Export] = weakref.WeakSet()

    @property
    def active(self) -> bool:
        return bool(self.exports)

    def fence(self) -> Fence:
        return Fence(self)


_EXPORT = Task("export", nothing, writes=(0,), bookkeeping=True)
_EXPORT_READONLY = Task("export", nothing, bookkeeping=True)


def export(span: Span, stream: int | None = None) -> Export:
    """Order an outside stream (see `Context.driver_hand_over`) after all queued work on `span`.

    Blocks for host memory, behind a gate, and for a pending check of ids.
    """
    storage = span._storage
    owner = Export(span)
    if storage.place.is_host:
        with host_access(span, exclusive=True):
            return owner
    context = context_of(storage.place)
    queue = context._queue
    queue.wait_sent(queue.submit(_EXPORT_READONLY if span._readonly else _EXPORT, (span,)))
    raise_as_read(faults_of([span]), clock.now)
    key, record = context.driver_hand_over(stream)
    with clock.lock:
        consumers = dict(storage.consumers or {})
        consumers.setdefault(key, Consumer(context, record)).exports.add(owner)
        storage.consumers, storage.home = consumers, None
    return owner
