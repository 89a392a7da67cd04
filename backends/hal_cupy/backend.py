"""A CuPy build as a backend, and its GPUs as places."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar

from hal import tiles
from hal.plugin import Backend, Place, PlaceInfo
from hal_cupy import binding
from hal_cupy.allocator import GpuAllocator, PinnedAllocator
from hal_cupy.context import GpuContext
from hal_cupy.driver import Vendor
from hal_cupy.event import GpuEvent
from hal_cupy.kernels import copies, user
from hal_cupy.kernels.device import GpuDevice


class GpuPlace(Place):
    priority = 300
    vendor: ClassVar[Vendor]

    def driver_open(self) -> PlaceInfo:
        runtime = binding.cupy().cuda.runtime
        properties = runtime.getDeviceProperties(self.index)
        self.guard = self.vendor.guard_class(self.index)
        self.device = GpuDevice(self.vendor, self.guard, properties)
        if not self.vendor.is_hip:  # where groups that wait have not been tried
            each = properties["sharedMemPerMultiprocessor"] // (48 << 10)
            self.device.groups_at_once = properties["multiProcessorCount"] * each
        self.spare_events: dict[bool, list[int]] = {False: [], True: []}  # by timing
        self.capturing = threading.Lock()  # CUDA refuses to wait for a whole device meanwhile
        self.peers: dict[int, bool] = {}  # whether it reaches each other device
        # Destroying a stream or graph would start the current device, so that waits for the guard.
        self.dropped_streams: list[Any] = []
        return PlaceInfo(
            name=properties["name"].decode(),
            kind="gpu",
            total_memory=properties["totalGlobalMem"],
            max_alloc_size=properties["totalGlobalMem"],
            driver_version=self.vendor.describe_version(runtime.driverGetVersion()),
        )

    def driver_compile(self, source: Any, name: str) -> Callable[[int, Sequence[Any]], Any]:
        return user.compile_source(self.device, source, name)

    def driver_dlpack_device(self) -> tuple[int, int]:
        return self.vendor.dlpack_type, self.index

    def driver_dlpack_capsule(self, array: Any, **options: Any) -> Any:
        torch = sys.modules.get("torch")
        if torch is not None and isinstance(array, torch.Tensor):
            # PyTorch may report a device that the driver does not, and only it can restore that.
            with torch.cuda.device(self.index):
                return array.__dlpack__(**options)
        return self.guard.run(partial(array.__dlpack__, **options))


class GpuBackend(Backend):
    place_class: ClassVar[type[GpuPlace]]
    context_class = GpuContext
    event_class = GpuEvent
    allocator_class = GpuAllocator
    pinned_allocator_class = PinnedAllocator

    def device_count(self) -> int:
        return self.place_class.vendor.count_devices()

    def register_kernels(self) -> None:
        tiles.register(
            self.name,
            memcpy_h2d=copies.memcpy_h2d,
            memcpy_d2h=copies.memcpy_d2h,
            memcpy_d2d=copies.memcpy_d2d,
        )
