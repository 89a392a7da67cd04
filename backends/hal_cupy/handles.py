"""A stream's BLAS and DNN handles."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from functools import cached_property
from typing import Any

from hal.plugin import DeviceError, UnsupportedError


def blas() -> Any:
    """CuPy's binding of cuBLAS, or of hipBLAS under the same names."""
    try:
        from cupy_backends.cuda.libs import cublas
    except ImportError as error:
        raise UnsupportedError(
            f"the BLAS library cannot be loaded ({str(error).splitlines()[0]}); "
            "install the extra for your GPU"
        ) from error
    return cublas


class Handles:
    def __init__(self, place: Any, stream: Any) -> None:
        self._place = place
        self._stream = stream
        self._destructors: list[Callable[[], object]] = []

    @cached_property
    def matmul_blas(self) -> int:
        """Apart from the user's handle, whose modes the user may change."""
        handle = self.new_blas()
        if not self._place.vendor.is_hip:
            blas().setMathMode(handle, 16)  # never add partial results in 16 bits
        return handle

    def new_blas(self) -> int:
        library = blas()
        with self._place.guard:
            handle: int = library.create()
            self._destructors.append(lambda: library.destroy(handle))
            library.setStream(handle, self._stream.ptr)
        return handle

    def new_dnn(self) -> int:
        # CuPy has no binding of cuDNN or of MIOpen.
        vendor = self._place.vendor
        try:
            library = vendor.dnn_library()
        except OSError as error:
            raise UnsupportedError(
                f"the DNN library cannot be loaded ({error}). {vendor.get_dnn}"
            ) from error

        def call(name: str, *args: object) -> None:
            if status := getattr(library, vendor.dnn_prefix + name)(*args):
                raise DeviceError(f"{vendor.dnn_prefix}{name} failed with status {status}")

        handle = ctypes.c_void_p()
        with self._place.guard:
            call("Create", ctypes.byref(handle))
            self._destructors.append(lambda: call("Destroy", handle))
            call("SetStream", handle, ctypes.c_void_p(self._stream.ptr))
        return handle.value or 0

    def close(self) -> None:
        while self._destructors:
            with self._place.guard:
                self._destructors.pop()()
        self._stream = None
