"""The kit on the built-in plugins, which may neither fall back nor skip."""

from contextlib import nullcontext

import pytest

import hal.plugin
from hal.testing.conformance import Conformance

FOR_GPUS = ["weighted_sum", "weighted_sum_grad", "mask_rows", "slice_offsets", "expand_offsets"]
FOR_GPUS += ["try_copy_rows"]
# What a backend has no notion of. It must refuse these, and do all the rest.
ABSENT = {
    "cpu": {"stream handle", "blas handle", "dnn handle", *(f"the kernel {k}" for k in FOR_GPUS)},
    "opencl": {"blas handle", "dnn handle", "the kernel sum_by_id"},
    "cuda": {"the kernel sum_by_id"},
    "rocm": {"the kernel sum_by_id"},
}


class TestBuiltIn(Conformance):
    @pytest.fixture(autouse=True)
    def _forbid_fallback(self, monkeypatch):
        monkeypatch.setenv("HAL_FALLBACK", "error")

    def optional(self, place, feature):
        absent = feature in ABSENT.get(place.backend, ())
        return pytest.raises(hal.UnsupportedError) if absent else nullcontext()

    def driver_base_ptr(self, tensor):
        if tensor.place.backend == "cuda":
            return cuda_base_ptr(tensor)
        if tensor.place.backend == "opencl":
            view = hal.plugin.device_view(tensor)
            return (view.associated_memobject or view).int_ptr
        return None


def cuda_base_ptr(tensor):
    """Through ctypes, as cuda.bindings is no dependency."""
    import ctypes

    import cupy

    base, size = ctypes.c_uint64(), ctypes.c_size_t()
    with cupy.cuda.Device(tensor.place.index):
        status = ctypes.CDLL("libcuda.so.1").cuMemGetAddressRange_v2(
            ctypes.byref(base), ctypes.byref(size), ctypes.c_uint64(tensor.allocation.ptr)
        )
    assert status == 0
    return base.value
