"""One device's OpenCL context, and the compiler of its kernels."""

from __future__ import annotations

import ctypes
import struct
import threading
from collections.abc import Sequence
from importlib.resources import files
from operator import attrgetter
from typing import Any

from hal.plugin import CompileError, DeviceError, Tensor, address, device_view, is_recording, issue
from hal.tiles import Device, GroupSizeError, Launch
from hal_opencl import driver

# Their native_exp is the hardware's, good to two units in the last place. Others promise nothing.
_NVIDIA, _AMD = 0x10DE, 0x1002
_UNKNOWN = object()
_Size = ctypes.c_size_t * 1
_pack = struct.Struct("q").pack


class OpenClDevice(Device):
    def __init__(self, cl_device: Any, gpu: bool) -> None:
        cl = driver.binding()
        fast_exp = gpu and cl_device.vendor_id in (_NVIDIA, _AMD)
        nvidia = gpu and "cl_nv_device_attribute_query" in cl_device.extensions.split()
        ptx = 100 * cl_device.compute_capability_major_nv if nvidia else 0
        macros = {"ON_GPU": gpu, "EXACT_NATIVE_EXP": fast_exp, "PTX": ptx}
        dialect = files(__package__).joinpath("dialect.cl").read_text(encoding="utf-8")
        super().__init__(
            "".join(f"#define {key} {int(value)}\n" for key, value in macros.items()) + dialect,
            min(cl_device.max_work_group_size, cl_device.max_work_item_sizes[0]),
            min(cl_device.local_mem_size, 48 << 10),
        )
        self.groups_at_once = 2 * cl_device.max_compute_units if ptx >= 800 else 0
        self.cl_device = cl_device
        self.chunks: dict[int, Any] = {}  # by base_ptr
        # Two queues that write one cl_mem at once are undefined, so each allocation gets a
        # sub-buffer. NVIDIA's driver allows that, but crashes on releasing sub-buffers that have
        # overlapped. There, only users' kernels and arrays get them.
        self._avoids_sub_buffers = nvidia
        self._starts_unflushed = nvidia  # others may hold a kernel back until a flush
        self.buffer_alignment = cl_device.mem_base_addr_align // 8
        exact = cl_device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
        self._options = ["-cl-fp32-correctly-rounded-divide-sqrt"] if exact else []
        with driver.translated(f"open {cl_device.name}"):
            self.cl_context = cl.Context([cl_device])
            self.service_queue = cl.CommandQueue(self.cl_context)  # the allocators'

    def locate(self, tensor: Tensor) -> tuple[Any, int]:
        """The buffer through which our kernels and copies reach a tensor, and its offset there."""
        if self._avoids_sub_buffers and (base := tensor.allocation.base_ptr) in self.chunks:
            return self.chunks[base], address(tensor) - base
        return device_view(tensor), tensor.byte_offset

    def compile(
        self, source: str, name: str, options: Sequence[str] = (), cached: bool = False
    ) -> Any:
        return driver.binding().Kernel(self._program(source, name, options, cached), name)

    def _program(self, source: str, name: str, options: Sequence[str], cached: bool) -> Any:
        cl, build = driver.binding(), driver.build_cached if cached else driver.calls().build
        try:
            program = build(self.cl_context, source, [*self._options, *options])
        except CompileError as log:
            raise CompileError(f"kernel {name!r} does not compile:\n{log}") from None
        names = program.get_info(cl.program_info.KERNEL_NAMES).split(";")
        if name not in names:
            raise CompileError(
                f"the source has no __kernel named {name!r}; it has {', '.join(names) or 'none'}"
            )
        return program

    def build(self, source: str, name: str, group_size: int) -> Launch:
        # Not `kernel.program`: making a kernel of that wrapper can swallow Ctrl-C.
        cl, program = driver.binding(), self._program(source, name, ["-w"], cached=True)
        kernel = cl.Kernel(program, name)
        most = kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, self.cl_device)
        if most < group_size:
            raise GroupSizeError(most)
        calls = driver.calls()
        set_buffer, set_bytes = kernel.set_arg, calls.set_bytes
        chunks = self.chunks if self._avoids_sub_buffers else {}  # `locate`, without a call
        enqueue, handle, flush = calls.launch, calls.handle(kernel), not self._starts_unflushed
        items = calls.pointer(total := _Size())
        group = calls.pointer(_Size(group_size))
        lock = threading.Lock()  # a kernel's arguments are shared by all threads
        # What they are now. Chunks are released by hand; any other buffer would stay alive here.
        last: list[Any] = [_UNKNOWN] * kernel.num_args

        def place(i: int, buffer: Any, offset: int, remembered: object) -> None:
            changed, last[i] = last[i] is not buffer, _UNKNOWN
            if changed:
                set_buffer(i, buffer)
            set_bytes(kernel, i + 1, _pack(offset))
            last[i + 1], last[i] = offset, remembered

        def conclude(context: Any, status: int) -> None:
            if status:
                cause = cl.status_code.to_string(status, "status %d")
                raise DeviceError(f"OpenCL failed to launch {name}: {cause}")
            if flush:
                with driver.translated(f"launch {name}"):
                    context.queue.flush()

        def prepared(groups: int, tensors: Sequence[Any], integers: Sequence[int]) -> Any:
            """A kernel of its own keeps its arguments. Only views may not last till the next."""
            own, viewed = cl.Kernel(program, name), []
            for i, tensor in enumerate(tensors):
                if tensor is None or tensor.allocation.base_ptr in chunks:
                    buffer, offset = (None, 0) if tensor is None else self.locate(tensor)
                    own.set_arg(2 * i, buffer)
                else:
                    viewed.append((2 * i, tensor))
                    offset = tensor.byte_offset
                set_bytes(own, 2 * i + 1, _pack(offset))
            for position, value in enumerate(integers, 2 * len(tensors)):
                set_bytes(own, position, _pack(value))
            its_handle, count = calls.handle(own), calls.pointer(_Size(groups * group_size))

            def start(context: Any) -> None:
                held = []
                for position, tensor in viewed:
                    held.append(view := device_view(tensor))
                    own.set_arg(position, view)
                queue = context.queue_handle
                conclude(context, enqueue(queue, its_handle, 1, None, count, group, 0, None, None))

            return start

        def launch(
            context: Any, groups: int, tensors: Sequence[Tensor | None], integers: Sequence[int]
        ) -> None:
            if is_recording():
                issue(prepared(groups, tensors, integers), context, (), ())
                return
            held = []  # a kernel does not hold its arguments, and the core may drop a view now
            with lock:
                try:
                    i = 0
                    for tensor in tensors:
                        if tensor is None:
                            if last[i] is not None:
                                place(i, None, 0, None)
                        elif (chunk := chunks.get(base := tensor.allocation.base_ptr)) is None:
                            held.append(view := device_view(tensor))
                            place(i, view, tensor.byte_offset, _UNKNOWN)
                        elif last[i + 1] != tensor.pointer - base or last[i] is not chunk:
                            place(i, chunk, tensor.pointer - base, chunk)
                        i += 2
                    if integers and last[i] != integers:
                        last[i] = _UNKNOWN
                        for position, value in enumerate(integers, i):
                            set_bytes(kernel, position, _pack(value))
                        last[i] = tuple(integers)
                except cl.Error as error:
                    raise DeviceError(f"OpenCL failed to launch {name}: {error}") from error
                total[0] = groups * group_size
                status = enqueue(context.queue_handle, handle, 1, None, items, group, 0, None, None)
            if status or flush:
                conclude(context, status)

        return launch

    position = staticmethod(attrgetter("byte_offset"))  # type: ignore[assignment]
