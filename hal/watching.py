"""How `hal.fuse` and `hal.vjp` see a function's calls: all that takes a tensor is `watched`."""

from __future__ import annotations

import linecache
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from types import FrameType
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])


class Watcher:
    def call(self, function: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        """What the watched `function` gives."""
        raise NotImplementedError

    def adopt(self, value: Any) -> Any:
        """Another library's array as a tensor, if a binding is at work; else `value`."""
        return value


current: ContextVar[Watcher | None] = ContextVar("watcher", default=None)


def watched(function: F) -> F:
    """If its first parameter is `tensors`, a watcher gets that as a list."""
    watcher_now, lists = current.get, function.__code__.co_varnames[0] == "tensors"

    @wraps(function)
    def call(*args: Any, **options: Any) -> Any:
        if (watcher := watcher_now()) is None:
            return function(*args, **options) if options else function(*args)
        if lists and (args or "tensors" in options):
            first = args[0] if args else options.pop("tensors")
            args = (first if hasattr(first, "shape") else list(first), *args[1:])
        return watcher.call(call, args, options)

    return cast(F, call)


@contextmanager
def watching(watcher: Watcher | None) -> Iterator[None]:
    outside = current.set(watcher)
    try:
        yield
    finally:
        current.reset(outside)


def _users_frame() -> tuple[FrameType, int]:
    level, frame = 1, sys._getframe(2)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("hal.", "numpy.")):
        level, frame = level + 1, frame.f_back
    return frame, level


def users_level() -> int:
    """For a warning: the stack level of the first caller outside this package."""
    return _users_frame()[1]


def users_line() -> str:
    """Where that caller is, as a traceback says it."""
    frame = _users_frame()[0]
    file, number = frame.f_code.co_filename, frame.f_lineno
    text = linecache.getline(file, number).strip()
    return f'File "{file}", line {number}{": " * bool(text)}{text}'
