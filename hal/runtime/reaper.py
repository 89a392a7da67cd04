"""Things that must outlive queued work: borrowed memory's owners, closed contexts' streams."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Any

waiting: deque[tuple[dict[Any, int], Callable[[], object]]] = deque()


def after(work: dict[Any, int], action: Callable[[], object]) -> None:
    """Run `action` once `work` (a ticket for each timeline) is done. Takes no lock."""
    if all(ticket <= line.done for line, ticket in work.items()):
        action()
    else:
        waiting.append((work, action))


def sweep() -> None:
    """Run the actions whose work is done."""
    for _ in range(len(waiting)):
        try:
            work, action = entry = waiting.popleft()
        except IndexError:  # another thread sweeps too
            return
        if all(line.passed(ticket) for line, ticket in work.items()):
            action()
        else:
            waiting.append(entry)
