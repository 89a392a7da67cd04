"""Putting kernels into the table, and listing them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from hal.kernels import signatures
from hal.runtime import discovery, table
from hal.runtime.dtypes import as_dtype
from hal.runtime.queue import Task
from hal.runtime.table import Kernel

F = TypeVar("F", bound=Callable[..., Any])


def register(
    name: str,
    backend: str,
    dtypes: Iterable[Any] | None = None,
    layout: str | None = None,
    writes: Iterable[int] = (),
    replace: bool = False,
    *,
    queued: bool = False,
) -> Callable[[F], F]:
    """A decorator that registers `function(context, *args)`; None means any dtype or layout.

    The function only reads its tensors, except those at the positions in `writes` (counted
    without the context). It runs on the caller's thread, uses the public API, and returns its
    results.

    A `queued` kernel instead runs when its turn in the queue has come, perhaps on another
    thread. It only calls the driver, wholly overwrites `writes`, and returns nothing.

    >>> @hal.kernels.register("square", backend="cpu", dtypes=["int64"])
    ... def square(context, x):
    ...     return hal.ops.multiply(x, x)
    >>> hal.kernels.call("square", hal.tensor([2, 3], place="cpu")).tolist()
    [4, 9]
    """
    if not (isinstance(name, str) and isinstance(backend, str)):
        raise TypeError(f"a kernel's name and backend are strings, not {name!r} and {backend!r}")
    backend = backend.strip().lower()
    if not discovery.NAME.fullmatch(backend):
        raise ValueError(f"{backend!r} is not a backend's name, such as 'cuda'")
    served = None
    if dtypes is not None:
        many = isinstance(dtypes, Iterable) and not isinstance(dtypes, str)
        served = tuple(dict.fromkeys(map(as_dtype, dtypes if many else [dtypes])))
        if not served:
            raise ValueError("dtypes is empty; name some, or pass None for all")
    positions = tuple(map(operator.index, writes))
    if min(positions, default=0) < 0:
        raise ValueError(f"writes is {positions}; positions count from 0, after the context")

    def add(function: F) -> F:
        if not callable(function):
            raise TypeError(f"a kernel is a function, not {function!r}")
        _load(backend)  # so that a key of the plugin's own counts as taken
        task = Task(name, function, positions, updates=not queued)
        table.add(Kernel(name, backend, served, layout, queued, task), replace)
        return function

    return add


def implement(
    name: str,
    function: Callable[..., object],
    *,
    backend: str,
    dtypes: Iterable[Any] | None = None,
    replace: bool = False,
) -> None:
    """Register `function` as one of the queued kernels in `hal.plugin.signatures`."""
    if name not in signatures.WRITES:
        raise ValueError(f"{name!r} is none of the kernels {', '.join(signatures.WRITES)}")
    register(name, backend, dtypes, None, signatures.WRITES[name], replace, queued=True)(function)


def list_kernels(backend: str | None = None) -> list[Kernel]:
    """The registered kernels of one backend, or of all. Starts no driver."""
    backend = backend and backend.strip().lower()
    _load(backend)
    found = [kernel for kernel in table.entries() if backend in (None, kernel.backend)]
    return sorted(found, key=lambda kernel: (kernel.backend, kernel.name))


def _load(backend: str | None) -> None:
    for plugin in discovery.plugins():
        if backend in (None, plugin.name):
            discovery.load_if_usable(plugin)
