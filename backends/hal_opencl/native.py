"""A tensor as a pyopencl array."""

from __future__ import annotations

from typing import Any

import pyopencl as cl
from pyopencl.array import Array

from hal.plugin import Tensor, device_view


def array_over(queue: Any, tensor: Tensor, owner: object) -> Any:
    if not tensor.nbytes:
        return Array(queue, tensor.shape, tensor.dtype)
    # Slices of the array share only its buffer object, so that must keep the memory alive.
    buffer = cl.Buffer.from_int_ptr(device_view(tensor).int_ptr)
    buffer.owner = owner
    return Array(queue, tensor.shape, tensor.dtype, data=buffer, offset=tensor.byte_offset)
