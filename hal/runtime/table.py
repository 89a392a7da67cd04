"""The kernel table: (name, backend, dtype, layout) to a function."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hal.runtime.queue import Task
from hal.runtime.timeline import clock

Key = tuple[str, str, np.dtype[Any] | None, str | None]


@dataclass(frozen=True, eq=False)
class Kernel:
    """A registered kernel. None for `dtypes` or `layout` means any."""

    name: str
    backend: str
    dtypes: tuple[np.dtype[Any], ...] | None
    layout: str | None
    queued: bool = field(repr=False)
    task: Task = field(repr=False)

    def _keys(self) -> list[Key]:
        return [(self.name, self.backend, d, self.layout) for d in self.dtypes or [None]]


_kernels: dict[Key, Kernel] = {}
_local = threading.local()

chosen: dict[tuple[Any, ...], Kernel] = {}
"""Callers' memory of what they looked up. Emptied whenever the table changes."""


def add(kernel: Kernel, replace: bool) -> None:
    with clock.lock:
        for key in kernel._keys():
            if key in _kernels and not replace:
                dtype = "any dtype" if key[2] is None else key[2]
                raise ValueError(
                    f"kernel {kernel.name!r} is already registered for backend "
                    f"{kernel.backend!r}, {dtype} and {kernel.layout or 'any'} layout; "
                    "pass replace=True to take its place"
                )
        for key in kernel._keys():
            if (undo := getattr(_local, "undo", None)) is not None:
                undo.append((key, _kernels.get(key)))
            _kernels[key] = kernel
        chosen.clear()


@contextmanager
def all_or_nothing() -> Iterator[None]:
    """Take back this thread's registrations if the block raises."""
    outer = getattr(_local, "undo", None)
    undo: list[tuple[Key, Kernel | None]] = []
    _local.undo = undo
    try:
        yield
    except BaseException:
        with clock.lock:
            for key, previous in reversed(undo):
                if previous is None:
                    del _kernels[key]
                else:
                    _kernels[key] = previous
            chosen.clear()
        raise
    finally:
        _local.undo = outer


def find(name: str, backend: str, dtype: np.dtype[Any] | None, layout: str | None) -> Kernel | None:
    """The kernel with the exact key, else one for any layout, else for any dtype."""
    for key in ((dtype, layout), (dtype, None), (None, layout), (None, None)):
        if kernel := _kernels.get((name, backend, *key)):
            return kernel
    return None


def copy_task(name: str, place: Any) -> Task:
    """One of the memcpy kernels, which every loaded backend has for any dtype."""
    return _kernels[name, place.backend, None, None].task


def entries() -> list[Kernel]:
    """Every kernel, with the dtypes that it has not lost to a replacement."""
    served: dict[Kernel, list[Any]] = {}
    with clock.lock:
        for key, kernel in _kernels.items():
            served.setdefault(kernel, []).append(key[2])
    return [
        Kernel(k.name, k.backend, k.dtypes and tuple(dtypes), k.layout, k.queued, k.task)
        for k, dtypes in served.items()
    ]
