"""One device's OpenCL context, and the compiler of its kernels."""

from __future__ import annotations

import struct
import threading
from collections.abc import Sequence
from importlib.resources import files
from typing import Any

from hal.plugin import CompileError, DeviceError, Tensor, device_view
from hal_opencl import driver
from hal_opencl.kernels import copies
from hal_tiles import Device, Launch

# Their native_exp is the hardware's, good to two units in the last place. Others promise nothing.
_NVIDIA, _AMD = 0x10DE, 0x1002
_UNKNOWN = object()
_pack = struct.Struct("q").pack


def set_value(kernel: Any, position: int, value: Any) -> None:
    """Set an argument to a buffer, None, or a scalar's bytes."""
    if type(value) is bytes:
        kernel._set_arg_buf(position, value)  # set_arg gets here after 20 µs of failed casts
    else:
        kernel.set_arg(position, value)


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
        self.cl_device = cl_device
        self.chunks: dict[int, Any] = {}  # by base_ptr
        # Two queues that write one cl_mem at once are undefined, so each allocation gets a
        # sub-buffer. NVIDIA's driver allows that, but crashes on releasing sub-buffers that have
        # overlapped. There, only users' kernels and arrays get them.
        self._avoids_sub_buffers = nvidia
        self.buffer_alignment = cl_device.mem_base_addr_align // 8
        exact = cl_device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
        self._options = ["-cl-fp32-correctly-rounded-divide-sqrt"] if exact else []
        with driver.translated(f"open {cl_device.name}"):
            self.cl_context = cl.Context([cl_device])
            self.service_queue = cl.CommandQueue(self.cl_context)  # the allocators'

    def locate(self, tensor: Tensor) -> tuple[Any, int]:
        """The buffer through which our kernels and copies reach a tensor, and its offset there."""
        allocation = tensor.allocation
        if self._avoids_sub_buffers and (chunk := self.chunks.get(allocation.base_ptr)):
            return chunk, allocation.offset + tensor.byte_offset
        return device_view(tensor), tensor.byte_offset

    def compile(self, source: str, name: str, options: Sequence[str] = ()) -> Any:
        cl = driver.binding()
        # The plain program class: pyopencl's wrapper warns of any compiler output, and writes
        # a cache of its own beside the driver's.
        program = cl._Program(self.cl_context, source)
        try:
            program._build(" ".join([*self._options, *options]).encode(), [self.cl_device])
        except cl.Error as error:
            log = program.get_build_info(self.cl_device, cl.program_build_info.LOG).strip()
            raise CompileError(f"kernel {name!r} does not compile:\n{log or error}") from None
        names = program.get_info(cl.program_info.KERNEL_NAMES).split(";")
        if name not in names:
            raise CompileError(
                f"the source has no __kernel named {name!r}; it has {', '.join(names) or 'none'}"
            )
        return cl.Kernel(program, name)

    def build(self, source: str, name: str, group_size: int) -> Launch:
        cl, kernel = driver.binding(), self.compile(source, name, ["-w"])
        lock = threading.Lock()  # a kernel's arguments are shared by all threads
        last: list[Any] = [_UNKNOWN] * kernel.num_args

        def launch(
            context: Any, groups: int, tensors: Sequence[Tensor | None], integers: Sequence[int]
        ) -> None:
            values: list[Any] = []
            for tensor in tensors:
                values += (None, 0) if tensor is None else self.locate(tensor)
            values += integers
            try:
                with lock:
                    for i, value in enumerate(values):
                        if value is not None and type(value) is not int:
                            last[i] = _UNKNOWN  # to remember a buffer would keep it alive
                            kernel.set_arg(i, value)
                        elif last[i] != value:
                            last[i] = value
                            set_value(kernel, i, None if value is None else _pack(value))
                    cl.enqueue_nd_range_kernel(
                        context.queue, kernel, (groups * group_size,), (group_size,)
                    )
                context.queue.flush()
            except cl.Error as error:
                raise DeviceError(f"OpenCL failed to launch {name}: {error}") from error

        return launch

    def position(self, tensor: Tensor) -> int:
        return tensor.byte_offset

    def download(self, context: Any, dst: Tensor, src: Tensor) -> None:
        copies.memcpy_d2h(context, dst, src)
