"""Calling the driver on the right device, with errors in hal's terms."""

from __future__ import annotations

import threading
from functools import cache
from typing import Any

from hal.plugin import DeviceError

# Bad addresses, bad instructions, failed assertions and the like. CUDA and HIP number them alike.
_FAULTS = range(700, 720)
_thread = threading.local()


@cache
def cupy() -> Any:
    """Imported late: loading the plugin must start no driver."""
    import cupy

    return cupy


def device_error(error: Any) -> DeviceError:
    if error.status in _FAULTS:
        return DeviceError(
            f"a device fault ({error}) has made the GPU unusable until this process exits"
        )
    return DeviceError(str(error))


class Guard:
    """`with guard:` makes one device current, and leaves the thread's as it was found."""

    def __init__(self, index: int) -> None:
        self._index = index
        self._runtime = runtime = cupy().cuda.runtime
        self.errors = (runtime.CUDARuntimeError, cupy().cuda.driver.CUDADriverError)

    def enter(self) -> int | None:
        """Returns the device to go back to, if it was another."""
        previous: int = self._runtime.getDevice()
        if previous != self._index or not hasattr(_thread, "stack"):
            # A new thread reports device 0, but has no context until it sets one.
            self._runtime.setDevice(self._index)
            _thread.__dict__.setdefault("stack", [])
        return None if previous == self._index else previous

    def __enter__(self) -> Any:
        try:
            previous = self.enter()
        except self.errors as error:
            raise device_error(error) from error
        _thread.stack.append(previous)
        return self._runtime

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if (previous := _thread.stack.pop()) is not None:
            self._runtime.setDevice(previous)
        if isinstance(error, self.errors):
            raise device_error(error) from error
