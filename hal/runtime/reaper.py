"""Things that must outlive queued work: borrowed memory's owners, closed contexts' streams."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from typing import Any

from hal.memory.parking import Parking

Work = dict[Any, int]  # a ticket for each timeline
Action = Callable[[], object]

_incoming: deque[tuple[Work, Action]] = deque()
_waiting: Parking[tuple[Work, Action]] = Parking()
_lock = threading.RLock()


def after(work: Work, action: Action) -> None:
    """Run `action` once `work` is done: now, or in a sweep. Takes no lock, for finalizers."""
    if all(ticket <= line.done for line, ticket in work.items()):
        action()
    else:
        later(work, action)


def later(work: Work, action: Action) -> None:
    """`after`, for an action that must not run inside a finalizer."""
    _incoming.append((work, action))


def sweep() -> None:
    """Run the actions whose work is done."""
    while (_incoming or _waiting) and (due := _take_due()):
        for action in due:
            action()


def _take_due() -> list[Action]:
    due = []
    with _lock:
        _incoming.extend(_waiting.take_due())
        while _incoming:
            work, action = entry = _incoming.popleft()
            for line, ticket in work.items():
                if not line.passed(ticket):
                    _waiting.add(line, ticket, entry)
                    break
            else:
                due.append(action)
    return due


def abandon() -> object:
    """In a forked child: start afresh, and return what the parent was waiting for."""
    global _incoming, _waiting, _lock
    inherited = (_incoming, _waiting)
    _incoming, _waiting, _lock = deque(), Parking(), threading.RLock()
    return inherited
