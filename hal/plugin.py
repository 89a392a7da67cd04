"""All that a plugin imports. docs/plugins.md walks through writing one."""

from collections.abc import Callable as _Callable

from hal import ir
from hal.code_cache import CachedCode
from hal.data.capsules import ForeignArray
from hal.data.tensor import Tensor
from hal.discovery.backend import API_VERSION, Backend
from hal.dtypes import ALL as DTYPES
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
from hal.memory.views import address, device_view, host_view
from hal.runtime import allocating as _allocating
from hal.runtime.allocating import cached_plan, keeps_plans, longest_of, with_pitch
from hal.runtime.context import Context, alarm, check_later
from hal.runtime.event import Event
from hal.runtime.place import Place, PlaceInfo
from hal.symbols import is_recording, issue
from hal.threads.pool import parallel_call, parallel_copy, parallel_for
from hal.transfers.aligning import memcpy

# Their own layer does not know that class.
scratch: _Callable[..., Tensor] = _allocating.scratch
workspace: _Callable[[Context, int], Tensor] = _allocating.workspace

__all__ = [
    "API_VERSION",
    "DTYPES",
    "Allocator",
    "Backend",
    "BackendUnavailableError",
    "CachedCode",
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
    "alarm",
    "cached_plan",
    "check_later",
    "device_view",
    "host_view",
    "implement",
    "ir",
    "is_recording",
    "issue",
    "keeps_plans",
    "longest_of",
    "memcpy",
    "parallel_call",
    "parallel_copy",
    "parallel_for",
    "register",
    "scratch",
    "signatures",
    "with_pitch",
    "workspace",
]
