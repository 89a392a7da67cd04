"""pyopencl: importing it, finding its devices, its errors, and every use of its private parts."""

from __future__ import annotations

import ctypes
import platform
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

from hal.plugin import BackendUnavailableError, CachedCode, CompileError, DeviceError

_GET_A_DRIVER = (
    "Install your GPU's OpenCL driver, or the extra 'pocl' for a CPU device. In a container, "
    "OCL_ICD_VENDORS may have to name a folder with the driver's .icd file."
)


@cache
def binding() -> Any:
    try:
        import pyopencl
    except ImportError as error:
        raise BackendUnavailableError(
            f"pyopencl cannot be imported ({error})",
            missing="binding",
            remedy="Install the extra 'opencl' (pip install pyopencl), or 'pocl' for a CPU device.",
        ) from error
    return pyopencl


def find_devices() -> list[Any]:
    """Every platform's devices, GPUs first."""
    cl = binding()
    try:
        platforms = cl.get_platforms()
    except cl.Error as error:
        raise BackendUnavailableError(
            f"no OpenCL driver was found ({error})", missing="driver", remedy=_GET_A_DRIVER
        ) from error
    devices = []
    for each in platforms:
        try:
            devices += [device for device in each.get_devices() if device.available]
        except cl.Error:  # a driver without its hardware must not hide the others
            continue
    if not devices:
        raise BackendUnavailableError(
            "its drivers have no device", missing="device", remedy=_GET_A_DRIVER
        )
    # Two .icd files may name one driver.
    return sorted(dict.fromkeys(devices), key=lambda device: not device.type & cl.device_type.GPU)


def _program_of(context: Any, source: str | bytes) -> tuple[Any, ...]:
    return (context, source) if isinstance(source, str) else (context, context.devices, [source])


class PublicCalls:
    """The calls that matter for speed, through pyopencl's documented interface."""

    def __init__(self, cl: Any) -> None:
        self._cl = cl
        self.marker: Callable[..., Any] = cl.enqueue_marker  # (queue, wait_for)
        self.barrier: Callable[..., Any] = cl.enqueue_barrier
        self.set_bytes: Callable[..., None] = cl.Kernel.set_arg  # (kernel, position, bytes)
        # (queue, buffer, host memory, offset in the buffer, wait_for, is_blocking)
        self.write: Callable[..., Any] = lambda queue, buffer, host, at, after, blocks: (
            cl.enqueue_copy(queue, buffer, host, dst_offset=at, wait_for=after, is_blocking=blocks)
        )
        self.read: Callable[..., Any] = lambda queue, buffer, host, at, after, blocks: (
            cl.enqueue_copy(queue, host, buffer, src_offset=at, wait_for=after, is_blocking=blocks)
        )
        # The arguments and status of clEnqueueNDRangeKernel, with `handle`s and `pointer`s.
        self.launch: Callable[..., int] = self._launch

    def handle(self, wrapper: Any) -> Any:
        return wrapper

    def pointer(self, sizes: Any) -> Any:
        return sizes

    def build(self, context: Any, source: str | bytes, options: Sequence[str]) -> Any:
        """A program for the context's device, of text or a binary. A CompileError holds the log."""
        try:
            return self._cl.Program(*_program_of(context, source)).build(list(options))
        except self._cl.Error as error:
            raise CompileError(str(error)) from None

    def _launch(
        self, queue: Any, kernel: Any, rank: int, start: None, items: Any, group: Any, *events: Any
    ) -> int:
        try:
            self._cl.enqueue_nd_range_kernel(queue, kernel, tuple(items), tuple(group))
        except self._cl.Error as error:
            return int(error.code)
        return 0


class PrivateCalls(PublicCalls):
    """The same, without pyopencl's wrappers. Making it fails if pyopencl lacks any part."""

    def __init__(self, cl: Any) -> None:
        self._cl, inner = cl, cl._cl
        self.marker = inner._enqueue_marker_with_wait_list
        self.barrier = inner._enqueue_barrier_with_wait_list
        self.set_bytes = cl.Kernel._set_arg_buf  # set_arg first spends 20 µs on failed casts
        self.write, self.read = inner._enqueue_write_buffer, inner._enqueue_read_buffer
        # From the loader that pyopencl is linked to. pyopencl's launch asks for an event, which
        # on a queue that keeps time costs half as much again as the launch.
        self.launch = ctypes.CDLL(inner.__file__).clEnqueueNDRangeKernel
        # The public program warns of any compiler output, and has a cache beside the driver's.
        self._program, self._build = inner._Program, inner._Program._build

    def handle(self, wrapper: Any) -> Any:
        return ctypes.c_void_p.from_param(wrapper.int_ptr)  # which ctypes need not convert again

    def pointer(self, sizes: Any) -> Any:
        return ctypes.byref(sizes)

    def build(self, context: Any, source: str | bytes, options: Sequence[str]) -> Any:
        program = self._program(*_program_of(context, source))
        try:
            self._build(program, " ".join(options).encode(), context.devices)
        except self._cl.Error as error:
            log = program.get_build_info(context.devices[0], self._cl.program_build_info.LOG)
            raise CompileError(log.strip() or str(error)) from None
        return program


@cache
def calls() -> PublicCalls:
    try:
        return PrivateCalls(binding())
    except (AttributeError, OSError):
        return PublicCalls(binding())


def model_of(device: Any) -> tuple[tuple[str, ...], ...]:
    """The driver, device and CPU. PoCL's device version holds LLVM's name for the CPU."""
    software = device.platform.name, device.platform.version, device.driver_version
    return software, (device.name, device.version, platform.machine())


def build_cached(context: Any, source: str, options: Sequence[str]) -> Any:
    """As `calls().build`, and kept on disk unless the driver does that.

    It suits no source with headers, and a binary need not describe its kernels' parameters.
    pyopencl's cache will not do: it trusts damaged binaries, and a crash leaves it locked.
    """
    from pyopencl.characterize import has_src_build_cache

    cl, (device,) = binding(), context.devices
    if has_src_build_cache(device):
        return calls().build(context, source, options)
    entry = CachedCode(source, tuple(options), model_of(device), device.extensions)
    if binary := entry.read():
        with suppress(CompileError, cl.Error):  # a driver may refuse any binary
            return calls().build(context, binary, options)
    program = calls().build(context, source, options)
    with suppress(cl.Error):
        entry.write(bytes(program.get_info(cl.program_info.BINARIES)[0]))
    return program


class translated:
    """A `with` block whose OpenCL errors become DeviceError."""

    def __init__(self, action: str) -> None:
        self._action = action

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None and isinstance(error, binding().Error):
            raise DeviceError(f"OpenCL failed to {self._action}: {error}") from error
