"""NVIDIA GPUs, through CuPy's CUDA build."""

from __future__ import annotations

import ctypes
import sys
from functools import cached_property
from typing import Any

from hal.plugin import DeviceError
from hal_cupy.backend import GpuBackend, GpuPlace
from hal_cupy.driver import cupy
from hal_cupy.vendor import Vendor

_EXTRA = "Install the extra 'cuda12' or 'cuda13', as the CUDA version in nvidia-smi says."


class Nvidia(Vendor):
    is_hip = False
    title = "CUDA"
    get_binding = get_compiler = _EXTRA
    get_driver = "Install an NVIDIA driver for the CUDA version of your CuPy."
    get_dnn = "Install nvidia-cudnn-cu12 or nvidia-cudnn-cu13."
    dnn_prefix = "cudnn"
    dlpack_type = 2
    default_stream = 1
    forbidden_streams = (0,)

    def compile(
        self, source: str, name: str, properties: dict[str, Any], headers: bool
    ) -> tuple[bytes, str]:
        options = cupy()._core.core.assemble_cupy_compiler_options(()) if headers else ()
        binary, symbols = cupy().cuda.compiler.compile_using_nvrtc(
            source,
            options,
            f"{properties['major']}{properties['minor']}",
            name_expressions=[name],
            cache_in_memory=True,
        )
        return binary, symbols[name]

    def dnn_library(self) -> ctypes.CDLL:
        from cuda import pathfinder

        try:
            return ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("cudnn").abs_path)
        except pathfinder.DynamicLibNotFoundError as error:
            raise OSError(str(error).splitlines()[0]) from error

    def describe_version(self, number: int) -> str:
        return f"CUDA {number // 1000}.{number % 1000 // 10}"

    def record_device(self, event: int) -> None:
        cuda = cupy().cuda
        if not hasattr(self._library, "cuCtxRecordEvent"):  # before CUDA 12.5
            cuda.runtime.deviceSynchronize()
            return
        context = ctypes.c_void_p(cuda.driver.ctxGetCurrent())
        if status := self._library.cuCtxRecordEvent(context, ctypes.c_void_p(event)):
            raise DeviceError(f"cuCtxRecordEvent failed with status {status}")

    def parameter_sizes(self, function: int) -> list[int] | None:
        if not hasattr(self._library, "cuFuncGetParamInfo"):  # before CUDA 12.4
            return None
        sizes: list[int] = []
        offset, size = ctypes.c_size_t(), ctypes.c_size_t()
        while not self._library.cuFuncGetParamInfo(
            ctypes.c_void_p(function),
            ctypes.c_size_t(len(sizes)),
            ctypes.byref(offset),
            ctypes.byref(size),
        ):
            sizes.append(size.value)
        return sizes

    @cached_property
    def _library(self) -> ctypes.CDLL:
        """The driver itself, for calls that CuPy lacks."""
        return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


class CudaPlace(GpuPlace):
    vendor = Nvidia()


class CudaBackend(GpuBackend):
    api_version = (1, 0)
    place_class = CudaPlace
