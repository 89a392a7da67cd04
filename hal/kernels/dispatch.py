"""Calling a registered kernel, and falling back to the CPU's."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from hal import settings
from hal.data import creation, transfer
from hal.data.tensor import Tensor
from hal.errors import FallbackWarning, KernelNotFoundError, UnsupportedError
from hal.kernels import signatures
from hal.runtime import table
from hal.runtime.context import Context, context_of
from hal.runtime.dtypes import DType
from hal.runtime.place import HOST, Place
from hal.runtime.queue import Task
from hal.runtime.table import Kernel

_warned: set[tuple[str, str]] = set()

observers: list[Callable[[str, Context], None]] = []
"""Each is told the name and context of every call that falls back."""


def call(name: str, *args: Any, context: Context | None = None) -> Any:
    """Run the kernel `name` on `context`, by default the current one of the first tensor's place.

    The first tensor's dtype and layout choose the kernel: the exact key, else one for any
    layout, else the CPU's.
    """
    tensors = tensors_in(args)
    first = tensors[0] if tensors else None
    if context is None:
        if first is None:
            raise ValueError(f"the call of {name!r} has no tensor, so it needs context=")
        # A copy belongs to the device side, whichever argument that is.
        copies = name in signatures.COPIES
        context = context_of(
            next((t for t in tensors if not (copies and t.place.is_host)), first).place
        )
    elif not isinstance(context, Context):
        raise TypeError(f"context must be a hal.Context, not {context!r}")
    for tensor in tensors:
        if not (tensor.place is context.place or tensor.place.is_host):
            raise ValueError(
                f"{name!r} runs on {context.place}, but a tensor is on {tensor.place}; "
                "move it with t.to(place)"
            )
    dtype, layout = (None, None) if first is None else (first._dtype, first._layout)
    kernel = _choose(name, context.place, dtype, layout)
    for position in kernel.task.writes:
        if position >= len(args) or not isinstance(args[position], Tensor | None):
            raise TypeError(f"{name!r} writes its argument {position}, so that must be a tensor")
        if args[position] is not None:
            args[position]._check_writable()
    if name in signatures.COPIES:
        _check_copy(name, context.place, args)
    return _invoke(kernel, context, args)


def run(context: Context, name: str, args: tuple[Any, ...]) -> None:
    """Unchecked `call` for the operators. Does nothing if the last argument, `out`, is empty."""
    if not args[-1]._nbytes:
        return
    first = args[0]
    key = (name, context.place, first._dtype, first._layout)
    kernel = table.chosen.get(key)
    if kernel is None:
        kernel = _choose(*key)
        if kernel.backend != context.place.backend or not kernel.queued:
            _invoke(kernel, context, args)
            return
        table.chosen[key] = kernel
    context._queue.submit(kernel.task, args)


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


def _choose(name: str, place: Place, dtype: DType | None, layout: str | None) -> Kernel:
    if dtype is not None and name in signatures.ARITHMETIC and dtype not in place.info.dtypes:
        raise UnsupportedError(
            f"{place} ({place.info.name}) cannot compute in {dtype}; "
            "use another dtype, such as float32, or another place"
        )
    if kernel := table.find(name, place.backend, dtype, layout):
        return kernel
    wanted = f"kernel {name!r} for dtype {dtype}{f' and layout {layout}' if layout else ''}"
    kernel = table.find(name, Place(HOST).backend, dtype, layout)
    if kernel is None:
        others = [
            f"{k.backend} ({', '.join(map(str, k.dtypes or ['any dtype']))}; "
            f"{k.layout or 'any'} layout)"
            for k in table.entries()
            if k.name == name
        ]
        raise KernelNotFoundError(
            f"backend {place.backend!r} has no {wanted}. Registered under that name: "
            f"{', '.join(others) or 'none'}. Add one with hal.kernels.register."
        )
    if not settings.fallback_allowed():
        raise KernelNotFoundError(
            f"backend {place.backend!r} has no {wanted}, and HAL_FALLBACK=error forbids the CPU's"
        )
    if (name, place.backend) not in _warned:
        message = f"backend {place.backend!r} has no {wanted}; it runs on the CPU, through copies"
        warnings.warn(message, FallbackWarning, stacklevel=_user_level())
        _warned.add((name, place.backend))
    return kernel


def _invoke(kernel: Kernel, context: Context, args: Sequence[Any]) -> Any:
    if kernel.backend != context.place.backend:
        return _fall_back(kernel, context, args)
    queue, task = context._queue, kernel.task
    if kernel.queued:
        queue.submit(task, args)
        return None
    # The function may put work on the stream itself. An empty task before it orders that work
    # after the arguments' earlier uses, and one behind it orders their later uses.
    tensors = tensors_in(args)
    written = [args[i] for i in task.writes if args[i] is not None]
    _bracket(context, task.name, tensors, written)
    result = None
    try:
        with context, context.driver_activate():
            result = task.function(context, *args)
    finally:
        given = {tensor._storage for tensor in tensors}
        made = [t for t in tensors_in(result) if t._storage not in given and not t._readonly]
        _bracket(
            context, task.name, tensors, written + [t for t in made if t.place is context.place]
        )
    return result


def _bracket(context: Context, name: str, reads: list[Tensor], writes: list[Tensor]) -> None:
    task = Task(name, lambda *args: None, tuple(range(len(writes))), updates=True)
    context._queue.submit(task, (*writes, *reads))


def _fall_back(kernel: Kernel, context: Context, args: Sequence[Any]) -> Any:
    for observer in observers:
        observer(kernel.name, context)
    host = context._host_twin()
    outputs = [args[i] for i in kernel.task.writes if args[i] is not None]
    inputs = [a for i, a in enumerate(args) if kernel.task.updates or i not in kernel.task.writes]
    twins: dict[int, Tensor] = {}
    for tensor in tensors_in(inputs):
        if id(tensor) not in twins:
            moved = (
                tensor if tensor.place.is_host else transfer.copy_to(tensor, host.place, context)
            )
            twins[id(tensor)] = moved
    for out in outputs:
        if id(out) not in twins:
            twins[id(out)] = creation.allocate(host, host.place, out.shape, out.dtype, out.lod)
    result = _invoke(kernel, host, _replace(args, lambda tensor: twins[id(tensor)]))
    for out in outputs:
        if twins[id(out)] is not out:
            transfer.copy(host if out.place.is_host else context, out, twins[id(out)])
    originals: dict[int, Tensor] = {id(twins[id(out)]): out for out in outputs}

    def bring_back(tensor: Tensor) -> Tensor:
        if id(tensor) in originals:
            return originals[id(tensor)]
        return transfer.copy_to(tensor, context.place, context)

    return _replace(result, bring_back)


def _replace(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(value, list | tuple) and tensors_in(value):
        items = [_replace(item, change) for item in value]
        return getattr(type(value), "_make", type(value))(items)
    return change(value) if isinstance(value, Tensor) else value


def _check_copy(name: str, place: Place, args: Sequence[Any]) -> None:
    if len(args) != 2 or len(tensors_in(args)) != 2:
        raise TypeError(f"{name} takes two tensors, dst and src")
    dst, src = args
    if dst.nbytes != src.nbytes or not dst.nbytes or dst._overlaps(src):
        raise ValueError(
            f"{name} needs separate tensors of one size above 0, not {dst.nbytes} and "
            f"{src.nbytes} bytes; t.copy_from takes any"
        )
    for side, letter, tensor in (("src", name[-3], src), ("dst", name[-1], dst)):
        if not place.is_host and tensor.place.is_host != (letter == "h"):
            wanted = "the host" if letter == "h" else place
            raise ValueError(f"{name} needs {side} on {wanted}, not on {tensor.place}")


def _user_level() -> int:
    """The stack level of the first caller outside this package."""
    level, frame = 1, sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("hal."):
        level, frame = level + 1, frame.f_back
    return level
