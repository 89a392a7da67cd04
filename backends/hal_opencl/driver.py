"""Importing pyopencl, finding its devices, and putting its errors into hal's terms."""

from __future__ import annotations

import ctypes
from functools import cache
from typing import Any

from hal.plugin import BackendUnavailableError, DeviceError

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
    for platform in platforms:
        try:
            devices += [device for device in platform.get_devices() if device.available]
        except cl.Error:  # a driver without its hardware must not hide the others
            continue
    if not devices:
        raise BackendUnavailableError(
            "its drivers have no device", missing="device", remedy=_GET_A_DRIVER
        )
    # Two .icd files may name one driver.
    return sorted(dict.fromkeys(devices), key=lambda device: not device.type & cl.device_type.GPU)


@cache
def library() -> ctypes.CDLL:
    """The C functions of the loader that pyopencl is linked to."""
    return ctypes.CDLL(binding()._cl.__file__)


class translated:
    """A `with` block whose OpenCL errors become DeviceError."""

    def __init__(self, action: str) -> None:
        self._action = action

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None and isinstance(error, binding().Error):
            raise DeviceError(f"OpenCL failed to {self._action}: {error}") from error
