"""AMD GPUs, through CuPy's HIP build."""

from __future__ import annotations

import ctypes
import re
from typing import Any

from hal_cupy.backend import GpuBackend, GpuPlace
from hal_cupy.driver import cupy
from hal_cupy.vendor import Vendor

# HIP cannot describe a loaded kernel, but the mangled name of `hal_probe` spells the sizes out.
_PROBE = """
template <int...> struct hal_sizes {};
template <class... T> __device__ hal_sizes<sizeof(T)...> hal_sizes_of(void (*)(T...));
template <class> __global__ void hal_probe() {}
"""


class Amd(Vendor):
    is_hip = True
    title = "ROCm"
    get_binding = "Install the extra 'rocm'."
    get_driver = "Install ROCm 7, with its libraries on the library path."
    get_compiler = "Install ROCm 7 with hipRTC."
    get_dnn = "Install ROCm's MIOpen."
    dnn_prefix = "miopen"
    dlpack_type = 10
    default_stream = 0
    forbidden_streams = (1, 2)

    def compile(
        self, source: str, name: str, properties: dict[str, Any], headers: bool
    ) -> tuple[bytes, str]:
        binary, symbols = cupy().cuda.compiler.compile_using_nvrtc(
            source,
            (f"--offload-arch={properties['gcnArchName'].decode()}", "-std=c++17"),
            name_expressions=[name],
        )
        return binary, symbols[name]

    def declared_sizes(self, source: str, name: str, properties: dict[str, Any]) -> list[int]:
        probe = f"hal_probe<decltype(hal_sizes_of(&{name}))>"
        _, symbol = self.compile(source + _PROBE, probe, properties, headers=True)
        return [int(size) for size in re.findall(r"Li(\d+)E", symbol)]

    def dnn_library(self) -> ctypes.CDLL:
        return ctypes.CDLL("libMIOpen.so.1")

    def describe_version(self, number: int) -> str:
        return f"HIP {number // 10_000_000}.{number // 100_000 % 100}"

    def record_device(self, event: int) -> None:
        # HIP has no such event. After this wait, one that was recorded earlier or never will do.
        cupy().cuda.runtime.deviceSynchronize()


class RocmPlace(GpuPlace):
    vendor = Amd()


class RocmBackend(GpuBackend):
    api_version = (1, 0)
    place_class = RocmPlace
