"""A context is one stream."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

from hal.plugin import Context, Tensor, address
from hal_cupy import driver, event
from hal_cupy.handles import Handles
from hal_cupy.kernels.device import Arguments

_NO_ORDERING, _VENDOR_DEFAULT = -1, -2


class _StreamNumber:
    """Lets CuPy wrap a stream, and keeps the stream's owner alive."""

    def __init__(self, number: int, owner: object) -> None:
        self._number, self._owner = number, owner

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._number


class GpuContext(Context):
    place: Any

    def driver_open(self, stream: Any) -> None:
        cuda = driver.cupy().cuda
        self.device = self.place.device
        self.arguments = Arguments()
        with self.place.guard:
            if stream is None:
                stream = cuda.Stream(non_blocking=True)
            elif not isinstance(stream, cuda.Stream):
                self._check_device(getattr(stream, "device_index", -1))
                stream = cuda.Stream.from_external(_StreamNumber(_number_of(stream), stream))
        self._check_device(stream.device_id)
        if stream.ptr == cuda.runtime.streamPerThread:
            raise ValueError(
                "the per-thread default stream cannot be borrowed: it is not one queue"
            )
        self.stream, self.stream_number = stream, stream.ptr
        self.handles = Handles(self.place, stream)

    def driver_close(self) -> None:
        self.handles.close()
        self.stream = None

    def driver_wait(self, marker: event.Marker) -> None:
        with self.place.guard as runtime:
            runtime.streamWaitEvent(self.stream_number, marker.event, 0)

    def driver_handle(self, kind: str) -> Any:
        if kind == "stream":
            return self.stream
        return self.handles.new_blas() if kind == "blas" else self.handles.new_dnn()

    @contextmanager
    def driver_activate(self) -> Iterator[None]:
        with self.place.guard, self.stream:
            yield

    def driver_native(self, tensor: Tensor, owner: object) -> Any:
        cupy = driver.cupy()
        with self.place.guard:
            if not tensor.nbytes:
                return cupy.empty(tensor.shape, tensor.dtype)
            return cupy.ndarray(tensor.shape, tensor.dtype, self.pointer_to(tensor, owner))

    def driver_hand_over(self, stream: int | None) -> tuple[Hashable, Callable[[], Any]]:
        place, vendor = self.place, self.place.vendor
        alive = None  # the stream's object: without one, the stream may be destroyed at any time
        if stream is None:
            with place.guard:
                alive = driver.cupy().cuda.get_current_stream()
            stream = alive.ptr
        elif stream == _VENDOR_DEFAULT:
            stream = vendor.default_stream
        elif stream < _NO_ORDERING or stream in vendor.forbidden_streams:
            raise ValueError(
                f"DLPack forbids stream {stream} on {vendor.title}; "
                f"its default stream is {vendor.default_stream}"
            )
        number = stream
        if number == self.stream_number:
            alive = self.stream
        elif number != _NO_ORDERING:
            marker = event.record(place, self.stream_number)
            with place.guard as runtime:
                runtime.streamWaitEvent(number, marker.event, 0)
        per_thread = number == driver.cupy().cuda.runtime.streamPerThread
        if number == vendor.default_stream or (alive is not None and not per_thread):
            return number, lambda: event.record(place, number if alive is None else alive.ptr)
        return "any stream", self._record_device

    def driver_dlpack_stream(self) -> int:
        return int(self.stream_number or self.place.vendor.default_stream)

    def pointer_to(self, tensor: Tensor, owner: object) -> Any:
        cuda = driver.cupy().cuda
        memory = cuda.UnownedMemory(address(tensor), tensor.nbytes, owner, self.place.index)
        return cuda.MemoryPointer(memory, 0)

    def _record_device(self) -> event.Marker:
        with self.place.guard:
            marker = event.Marker(self.place)
            self.place.vendor.record_device(marker.event)
        return marker

    def _check_device(self, index: int) -> None:
        if index not in (-1, self.place.index):
            raise ValueError(f"the stream belongs to device {index}, not to {self.place}")


def _number_of(stream: Any) -> int:
    number = stream.__cuda_stream__()[1] if hasattr(stream, "__cuda_stream__") else stream
    number = getattr(number, "cuda_stream", number)  # PyTorch's
    if type(number) is not int or number < 0:
        raise TypeError(f"stream must be a CuPy or PyTorch stream or a raw handle, not {stream!r}")
    return number
