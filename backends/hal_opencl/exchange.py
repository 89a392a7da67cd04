"""Sharing the memory of a pyopencl array."""

from __future__ import annotations

from typing import Any

from hal.plugin import ForeignArray
from hal_opencl import driver


def import_array(place: Any, array: Any) -> ForeignArray | None:
    """See `Place.driver_import`."""
    from pyopencl.array import Array

    cl = driver.binding()
    if not isinstance(array, Array) or place.cl_device not in array.context.devices:
        return None
    if array.context != place.device.cl_context:
        raise BufferError(
            "the array belongs to another OpenCL context, and memory cannot pass between two; "
            f"make it on the queue hal.Place('{place}').context.handle('stream'), or copy it with "
            f"hal.tensor(array.get(), place='{place}')"
        )
    buffer = array.base_data
    if not array.size:
        return ForeignArray(shape=array.shape, dtype=array.dtype, owner=None, base_ptr=0)
    if not hasattr(buffer, "int_ptr"):
        raise BufferError("the array lies in shared virtual memory; allocate it as a cl.Buffer")
    with driver.translated("follow an array's queue"):
        # The array's events may be of other queues. Its own queue may hold work without any.
        queue = array.queue or cl.CommandQueue(array.context)
        for event in array.events:
            if event.command_queue is not None:
                event.command_queue.flush()
        if array.events:
            cl.enqueue_marker(queue, wait_for=array.events)
        marker = cl.enqueue_marker(queue)
        queue.flush()
    return ForeignArray(
        shape=array.shape,
        dtype=array.dtype,
        owner=array,
        base_ptr=buffer.int_ptr,
        offset=array.offset,
        strides=array.strides,
        readonly=bool(buffer.flags & cl.mem_flags.READ_ONLY),
        view=buffer,
        marker=marker,
    )
