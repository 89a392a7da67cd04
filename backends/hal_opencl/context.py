"""A context is one in-order command queue."""

from __future__ import annotations

from typing import Any

from hal.plugin import Context, Tensor, UnsupportedError
from hal_opencl import driver


class OpenClContext(Context):
    place: Any

    def driver_open(self, stream: Any) -> None:
        cl = driver.binding()
        self.device = self.place.device
        properties = cl.command_queue_properties
        self._borrowed = stream is not None
        if stream is None:
            stream = self._own_queue()
        elif not isinstance(stream, cl.CommandQueue):
            raise TypeError(f"stream must be a pyopencl.CommandQueue, not {stream!r}")
        elif stream.context != self.device.cl_context:
            raise ValueError(
                "the queue belongs to another OpenCL context; make it in "
                "place.context.handle('stream').context"
            )
        elif stream.properties & properties.OUT_OF_ORDER_EXEC_MODE_ENABLE:
            raise ValueError("the queue runs out of order, and a context needs one in order")
        self.queue = driver.kept[id(stream)] = stream

    def _own_queue(self) -> Any:
        try:
            return self.device.idle_queues.pop()
        except IndexError:
            cl = driver.binding()
            timed = cl.command_queue_properties.PROFILING_ENABLE
            with driver.translated("make a queue"):
                return cl.CommandQueue(self.device.cl_context, properties=timed)

    def driver_close(self) -> None:
        if not self._borrowed:
            self.device.idle_queues.append(self.queue)
        self.queue = None

    def driver_wait(self, marker: Any) -> None:
        with driver.translated("wait for another queue"):
            driver.binding().enqueue_barrier(self.queue, wait_for=[marker])

    def driver_handle(self, kind: str) -> Any:
        if kind != "stream":
            raise UnsupportedError(f"OpenCL has no {kind} library of its own")
        return self.queue

    def driver_native(self, tensor: Tensor, owner: object) -> Any:
        from hal_opencl.native import array_over

        return array_over(self.queue, tensor, owner)
