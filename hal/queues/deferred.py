"""Actions that wait for queued work: releasing borrowed memory, closing a context's stream.

Ctrl-C loses none, so an action may run twice, and must bear that.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from hal.memory.pending import Pending

Work = dict[Any, int]  # a ticket for each timeline
Action = Callable[[], object]

_incoming: deque[tuple[Work, Action]] = deque()
_waiting: Pending[tuple[Work, Action]] = Pending()
_due: deque[Action] = deque()
_lock = threading.RLock()


def after(work: Work, action: Action) -> None:
    """Have a sweep run `action` once `work` is done."""
    _incoming.append((work, action))


def from_finalizer(action: Action, work: Work | None = None) -> Action:
    """For `hal.memory.finalizers`: a built-in that calls `after`, with `work` as it is by then."""
    return partial(_incoming.append, ({} if work is None else work, action))


def sweep() -> None:
    """Run the actions whose work is done."""
    while _incoming or _waiting.heaps or _due:
        _find_due()
        if not _due:
            return
        for action in list(_due):
            action()
            with suppress(ValueError):  # another thread ran it too
                _due.remove(action)


def _find_due() -> None:
    with _lock:
        _waiting.hand_over(_incoming.append)
        while _incoming:
            work, action = entry = _incoming[0]
            for line, ticket in work.items():
                if not line.passed(ticket):
                    _waiting.add(line, ticket, entry)
                    break
            else:
                _due.append(action)
            _incoming.popleft()


def abandon() -> object:
    """In a forked child: start afresh, and return what the parent was waiting for."""
    global _waiting, _lock
    inherited = (list(_incoming), _waiting, list(_due))
    _incoming.clear()
    _due.clear()
    _waiting, _lock = Pending(), threading.RLock()
    return inherited
