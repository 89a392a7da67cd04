"""Users' kernels in OpenCL C."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hal.plugin import CompileError, Tensor, device_view, scratch
from hal_opencl import driver
from hal_opencl.kernels import copies
from hal_opencl.kernels.device import OpenClDevice

_SCALARS = {
    **{name: np.dtype(f"i{2**i}") for i, name in enumerate(("char", "short", "int", "long"))},
    **{name: np.dtype(f"u{2**i}") for i, name in enumerate(("uchar", "ushort", "uint", "ulong"))},
    "float": np.dtype("f4"),
    "double": np.dtype("f8"),
}


def compile_source(
    device: OpenClDevice, source: Any, name: str
) -> Callable[[int, Sequence[Any]], Any]:
    if not isinstance(source, str):
        raise CompileError(f"an OpenCL kernel is a string of OpenCL C, not {source!r}")
    return _Kernel(device, source, name).prepare


class _Kernel:
    def __init__(self, device: OpenClDevice, source: str, name: str) -> None:
        cl = driver.binding()
        self._device, self._name = device, name
        self._kernel = kernel = device.compile(source, name, ["-cl-kernel-arg-info"])
        self._lock = threading.Lock()
        about = cl.kernel_work_group_info
        fixed = kernel.get_work_group_info(about.COMPILE_WORK_GROUP_SIZE, device.cl_device)[0]
        most = kernel.get_work_group_info(about.WORK_GROUP_SIZE, device.cl_device)
        self._group = fixed or min(most, device.group_limit)
        self._types = [
            kernel.get_arg_info(i, cl.kernel_arg_info.TYPE_NAME).replace("unsigned ", "u")
            for i in range(kernel.num_args)
        ]

    def prepare(self, n: int, args: Sequence[Any]) -> Callable[..., None]:
        if len(args) != len(self._types):
            raise TypeError(f"{self._name!r} takes {len(self._types)} arguments, not {len(args)}")
        for position, (arg, declared) in enumerate(zip(args, self._types, strict=True)):
            if not _fits(arg, declared):
                given = "a tensor" if isinstance(arg, Tensor) else arg.dtype
                raise TypeError(f"argument {position} of {self._name!r} is {declared}, not {given}")
        written = [(i, a) for i, a in enumerate(args) if isinstance(a, Tensor) and not a.readonly]
        for (i, a), (j, b) in itertools.combinations(written, 2):
            if _clash(a, b):
                raise ValueError(
                    f"arguments {i} and {j} of {self._name!r} overlap and both count as written, "
                    "so the copy of one would undo the other's writes; name the written one "
                    "in writes=, or pass a t.copy()"
                )
        return lambda context, *args: self._launch(context, n, args)

    def _launch(self, context: Any, n: int, args: Sequence[Any]) -> None:
        values, detours = [], {}
        for arg in args:
            if not isinstance(arg, Tensor):
                values.append(arg.tobytes())
            elif not (arg.byte_offset and arg.nbytes):
                values.append(device_view(arg) if arg.nbytes else None)
            else:
                # A kernel's pointer is a buffer's start, and sub-buffers do not nest.
                key = (device_view(arg).int_ptr, arg.byte_offset, arg.nbytes)
                if key not in detours:
                    detours[key] = (arg, scratch(context, arg.shape, arg.dtype))
                    copies.memcpy_d2d(context, detours[key][1], arg)
                elif not arg.readonly:
                    detours[key] = (arg, detours[key][1])
                values.append(device_view(detours[key][1]))
        size = -(-n // self._group) * self._group
        with self._lock, driver.translated(f"launch {self._name}"):
            for position, value in enumerate(values):
                if type(value) is bytes:
                    self._kernel._set_arg_buf(position, value)
                else:
                    self._kernel.set_arg(position, value)
            driver.binding().enqueue_nd_range_kernel(
                context.queue, self._kernel, (size,), (self._group,)
            )
            context.queue.flush()
        for view, temporary in detours.values():
            if not view.readonly:
                copies.memcpy_d2d(context, view, temporary)


def _clash(a: Tensor, b: Tensor) -> bool:
    """Whether two views share bytes, but would reach the kernel in different buffers."""
    start = max(a.byte_offset, b.byte_offset)
    return (
        a.allocation is b.allocation
        and (a.byte_offset, a.nbytes) != (b.byte_offset, b.nbytes)
        and 0 < start < min(a.byte_offset + a.nbytes, b.byte_offset + b.nbytes)
    )


def _fits(arg: Any, declared: str) -> bool:
    if isinstance(arg, Tensor) or declared.endswith("*"):
        return isinstance(arg, Tensor) and declared.endswith("*")
    wanted = _SCALARS.get(declared)
    return wanted is None or (
        wanted.itemsize == arg.dtype.itemsize and (wanted.kind == "f") == (arg.dtype.kind == "f")
    )
