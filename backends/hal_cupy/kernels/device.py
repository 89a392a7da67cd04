"""Compiling and launching the shared kernels, and the library calls that replace some."""

from __future__ import annotations

import ctypes
import struct
import threading
from collections.abc import Callable, Sequence
from functools import partial
from importlib.resources import files
from operator import attrgetter
from typing import Any

import numpy as np

from hal.plugin import Tensor, UnsupportedError, address, is_recording, issue
from hal.tiles import Device, Launch
from hal_cupy import binding
from hal_cupy.driver import Guard, Vendor

_SLOTS = 96
# Up to these terms of a sum, and sums, the kit's product is done before Python has called BLAS.
_SHORT, _FEW = 256, 1 << 18
_PACKERS = [struct.Struct(f"{count}q").pack_into for count in range(_SLOTS + 1)]


class _Arguments(threading.local):
    """A thread's room for one launch's arguments. Packing them is faster than CuPy's way."""

    def __init__(self) -> None:
        values = (ctypes.c_int64 * _SLOTS)()
        start = ctypes.addressof(values)
        self._pointers = (ctypes.c_void_p * _SLOTS)(*range(start, start + 8 * _SLOTS, 8))
        packers = [partial(pack, values, 0) for pack in _PACKERS]  # by the number of arguments
        self.room = packers, ctypes.addressof(self._pointers)


_arguments = _Arguments()


class GpuDevice(Device):
    reaches_pinned = True  # under unified addressing, at the same address

    def __init__(self, vendor: Vendor, guard: Guard, properties: dict[str, Any]) -> None:
        super().__init__(
            files(__package__).joinpath("dialect.cu").read_text(encoding="utf-8"),
            properties["maxThreadsPerBlock"],
            min(properties["sharedMemPerBlock"], 48 << 10),
        )
        self.vendor = vendor
        self.guard = guard
        self.properties = properties
        self._functions: dict[tuple[str, str], int] = {}

    def compile(self, source: str, name: str, headers: bool = False) -> int:
        """The driver's function. It stays loaded, as unloading waits for the whole device."""
        if (source, name) not in self._functions:
            api, run = binding.api(), self.guard.run
            binary, symbol = run(self.vendor.compile, source, name, self.properties, headers)
            module = run(api.moduleLoadData, binary)
            self._functions[source, name] = run(api.moduleGetFunction, module, symbol)
        return self._functions[source, name]

    def build(self, source: str, name: str, group_size: int) -> Launch:
        function, guard = self.compile(source, name), self.guard
        kernel, current_device = binding.api().launchKernel, guard.runtime.getDevice
        is_alone = guard.is_alone

        def start(stream: int, groups: int, *words: int) -> None:
            packers, pointers = _arguments.room
            packers[len(words)](*words)
            try:  # the guard costs a Python call, and a slower question to the driver
                if (is_alone or current_device() == guard.index) and not guard.lost:
                    kernel(function, groups, 1, 1, group_size, 1, 1, 0, stream, pointers, 0)
                    return
            except guard.errors:
                pass  # nothing was launched, perhaps as the thread has no context yet
            guard.run(kernel, function, groups, 1, 1, group_size, 1, 1, 0, stream, pointers, 0)

        def launch(
            context: Any, groups: int, tensors: Sequence[Tensor | None], integers: Sequence[int]
        ) -> None:
            words = [0 if tensor is None else tensor.pointer for tensor in tensors]
            if is_recording():
                issue(start, context.stream_number, (groups, *words, *integers), words)
                return
            words += integers
            packers, pointers = _arguments.room
            packers[len(words)](*words)
            stream = context.stream_number
            try:  # `start`, without its call
                if (is_alone or current_device() == guard.index) and not guard.lost:
                    kernel(function, groups, 1, 1, group_size, 1, 1, 0, stream, pointers, 0)
                    return
            except guard.errors:
                pass
            start(stream, groups, *words)

        return launch

    position = staticmethod(attrgetter("pointer"))  # type: ignore[assignment]

    def library_matmul(
        self, context: Any, a: Tensor, b: Tensor, transpose_a: bool, transpose_b: bool, out: Tensor
    ) -> bool:
        halves = a.dtype.itemsize == 2
        # CuPy passes 32-bit sizes, and on HIP no 32-bit accumulator for 16-bit floats.
        if max(*a.shape, *b.shape) >= 1 << 31 or (halves and self.vendor.is_hip):
            return False
        if is_recording():  # CuPy's BLAS calls cannot be part of a graph
            if type(a.pointer) is int and a.size // out.shape[0] <= _SHORT and out.size <= _FEW:
                return False
            raise UnsupportedError("a call of BLAS cannot be recorded")
        blas, (rows, columns) = binding.blas(), out.shape
        scalars = np.array([1, 0], np.float32 if halves else a.dtype)
        one = scalars.ctypes.data
        zero = one + scalars.itemsize
        runtime = self.guard.runtime

        def multiply() -> None:
            # BLAS is column-major, so compute the transpose: b' times a'.
            handle = context.handles.matmul_blas
            head = (handle, int(transpose_b), int(transpose_a), columns, rows, a.size // rows, one)
            if halves:
                kind = runtime.CUDA_R_16F if a.dtype == np.float16 else runtime.CUDA_R_16BF
                left, right, result = ((address(t), kind, t.shape[1]) for t in (b, a, out))
                modes = (blas.CUBLAS_COMPUTE_32F, blas.CUBLAS_GEMM_DEFAULT)
                blas.gemmEx(*head, *left, *right, zero, *result, *modes)
            else:
                gemm = blas.sgemm if a.dtype == np.float32 else blas.dgemm
                inputs = (address(b), b.shape[1], address(a), a.shape[1])
                gemm(*head, *inputs, zero, address(out), columns)

        self.guard.run(_on_stream, context.stream, multiply)
        return True


def _on_stream(stream: Any, function: Callable[[], None]) -> None:
    with stream:  # each of CuPy's BLAS calls binds the handle to CuPy's current stream
        function()
