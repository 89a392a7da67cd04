"""All that a plugin imports. docs/plugins.md walks through writing one."""

from hal.data.access import address, cached_plan, check_later, device_view, host_view, scratch
from hal.data.capsules import ForeignArray
from hal.data.tensor import Tensor
from hal.errors import (
    BackendUnavailableError,
    CompileError,
    DeviceError,
    OutOfMemoryError,
    UnsupportedError,
)
from hal.kernels import signatures
from hal.kernels.registry import implement, register
from hal.memory.allocator import Allocator
from hal.memory.storage import Chunk
from hal.runtime.backend import API_VERSION, Backend
from hal.runtime.context import Context
from hal.runtime.dtypes import ALL as DTYPES
from hal.runtime.event import Event
from hal.runtime.place import Place, PlaceInfo
from hal.runtime.threads import parallel_copy, parallel_for

__all__ = [
    "API_VERSION",
    "DTYPES",
    "Allocator",
    "Backend",
    "BackendUnavailableError",
    "Chunk",
    "CompileError",
    "Context",
    "DeviceError",
    "Event",
    "ForeignArray",
    "OutOfMemoryError",
    "Place",
    "PlaceInfo",
    "Tensor",
    "UnsupportedError",
    "address",
    "cached_plan",
    "check_later",
    "device_view",
    "host_view",
    "implement",
    "parallel_copy",
    "parallel_for",
    "register",
    "scratch",
    "signatures",
]
