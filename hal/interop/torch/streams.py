"""Running operators as if they were PyTorch's own: on its current stream, in its memory.

Inputs and results are PyTorch's allocations, and all the work is on its stream before a call
returns. So its own rules of order and lifetime cover them, and no event or export is needed.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from hal.data import dlpack
from hal.data.lod import NO_LOD, LoD
from hal.data.tensor import Tensor
from hal.errors import UnsupportedError
from hal.memory.allocation import Allocation
from hal.memory.allocator import Allocator, Form
from hal.memory.storage import Chunk, Progress, Storage
from hal.runtime import dtypes
from hal.runtime.context import Context, entered
from hal.runtime.faults import Fault, faults_of, raise_as_read
from hal.runtime.place import Place
from hal.runtime.timeline import clock

_TO_TORCH = {dtype: getattr(torch, dtype.name) for dtype in dtypes.ALL}
_FROM_TORCH = {theirs: ours for ours, theirs in _TO_TORCH.items()}

_streams: dict[tuple[Any, int | None], Stream] = {}
_unchecked: deque[Fault] = deque()


def _allocation(place: Place, memory: Any, nbytes: int, queue: Progress | None) -> Allocation:
    # Work that waits for the helper thread holds the storage, and so PyTorch's memory.
    storage = Storage(place, Chunk(memory.data_ptr(), memory), 0, nbytes)
    storage.home = queue
    return Allocation(storage, None)


class _TorchAllocator(Allocator):
    """Takes results from PyTorch's cache, and leaves kernels' scratch to the place's own."""

    def __init__(self, place: Place, device: Any) -> None:
        super().__init__(place)
        self._device = device
        self._own = place.allocator

    def driver_allocate(self, nbytes: int) -> Chunk:
        raise AssertionError("PyTorch has its own pool")

    def driver_free(self, chunk: Chunk) -> None:
        raise AssertionError("PyTorch has its own pool")

    def _take(
        self, nbytes: int, queue: Progress | None, running: int = 0, form: Form | None = None
    ) -> Allocation:
        if running:  # a kernel may be on the helper thread, where another stream is current
            return self._own._take(nbytes, queue, running)
        shape, dtype = form or ((nbytes,), dtypes.BYTE)
        memory = torch.empty(shape, dtype=_TO_TORCH[dtype], device=self._device)
        return _allocation(self.place, memory, nbytes, queue)

    def _take_briefly(self, nbytes: int, queue: Progress, running: int) -> Allocation:
        return self._own._take_briefly(nbytes, queue, running)


class Stream:
    """One of PyTorch's streams, or its CPU, as a context."""

    def __init__(self, x: Any, number: int | None) -> None:
        if not (x.is_cpu or x.is_cuda):
            raise UnsupportedError(f"hal has no backend for PyTorch's device {x.device}")
        self.device = x.device
        self.place = dlpack.place_of(x.__dlpack_device__())
        self.context = Context(self.place, stream=number)
        self.context.allocator = _TorchAllocator(self.place, self.device)
        self._queue = self.context._queue

    @staticmethod
    def of(x: Any, role: str = "x") -> Stream:
        """The current stream of the device of `x`."""
        _check_plain(x, role)
        device = x.device
        # torch.cuda.current_stream takes longer than a launch.
        number = torch._C._cuda_getCurrentRawStream(device.index) if x.is_cuda else None
        key = (device, number)
        return _streams.get(key) or _streams.setdefault(key, Stream(x, number))

    def lend(self, x: Any, lod: LoD = NO_LOD, role: str = "x") -> Tensor:
        """`x` as a hal tensor for one call. Only a strided or lazily negated one is copied."""
        _check_plain(x, role)
        if x.device != self.device:
            raise ValueError(f"{role} is on {x.device}, and the first tensor on {self.device}")
        dtype = _FROM_TORCH.get(x.dtype)
        if dtype is None:
            raise TypeError(f"{role} has dtype {x.dtype}, which hal does not support")
        shape = tuple(x.shape)
        lod._check_fits(shape)
        if not x.is_contiguous() or x.is_neg() or x.is_conj():
            x = x.resolve_conj().resolve_neg().contiguous()
        nbytes = x.nbytes
        allocation = _allocation(self.place, x, nbytes, self._queue)
        if nbytes and not allocation._storage.ptr:
            raise TypeError(f"{role} is a {type(x).__name__} with no memory of its own")
        return Tensor(allocation, shape, dtype, nbytes, lod)

    def run(self, operator: Callable[..., Any], *args: Any) -> Any:
        """Call `operator`, and see that its work is on the stream; on the CPU, that it is done."""
        outside = entered.set((self.context, *entered.get()))  # `with`, less its checks
        try:
            result = operator(*args)
        finally:
            entered.reset(outside)
        self._queue.wait_sent(self._queue.issued)
        return result

    def call(self, operator: Callable[..., Tensor], *args: Any) -> Any:
        return self.give(self.run(operator, *args))

    def give(self, result: Tensor) -> Any:
        """A result as PyTorch's tensor. Raises a known failure, but waits for no check."""
        storage, dtype = result._storage, _TO_TORCH[result._dtype]
        if storage.faults:
            raise_as_read([f for f in faults_of([result]) if f.error is not None], clock.now)
        if not result._nbytes:
            return torch.empty(result._shape, dtype=dtype, device=self.device)
        memory = storage.chunk.handle
        if memory.dtype is dtype and memory.shape == result._shape:
            return memory
        # Autograd would forbid writing to a result that it knows as a view.
        return memory.view(-1).view(dtype).view(result._shape).detach()


def watch_ids(result: Tensor, defer: bool) -> None:
    """Raise for a bad id behind `result`; with `defer`, only for earlier ones already found."""
    faults = faults_of([result])
    if not defer:
        raise_as_read(faults, clock.now)
    _unchecked.extend(fault for fault in faults if fault.error is None)
    _settle(wait=False)


def check_ids() -> None:
    """Wait for the checks that `defer_check=True` put off, and raise IndexError for a bad id."""
    _settle(wait=True)


def _settle(wait: bool) -> None:
    while _unchecked:
        fault = None
        with suppress(IndexError):  # another thread took the last one
            fault = _unchecked.popleft()
        if fault is not None and not fault.settle(wait):
            _unchecked.appendleft(fault)
            return
        raise_as_read([fault] if fault else [], clock.now)


def _check_plain(x: Any, role: str) -> None:
    if not isinstance(x, torch.Tensor):
        raise TypeError(f"{role} must be a torch.Tensor, not {type(x).__name__}")
    if x.layout is not torch.strided or x.is_nested:
        raise TypeError(f"{role} must be dense; from_nested gives a nested tensor's rows and LoD")
