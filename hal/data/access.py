"""How a queued kernel reaches its tensors' memory.

Nothing here orders anything: a queued kernel runs when its turn has come. Everywhere else, use
`Tensor.native`.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from hal.data import tensor as tensors
from hal.memory.allocation import Allocation
from hal.memory.storage import Chunk, Storage
from hal.runtime import reaper
from hal.runtime.context import Context
from hal.runtime.dtypes import DType, as_dtype, known
from hal.runtime.place import HOST, Place

if TYPE_CHECKING:
    from hal.data.tensor import Tensor


# The owners of borrowed memory, and the queues that use it. They are held here, as a tensor that
# dies in a reference cycle would have them finalized at once.
_lenders: dict[int, tuple[object, dict[Any, int]]] = {}


class _HostBytes:
    def __init__(self, start: int, nbytes: int, readonly: bool, owner: object) -> None:
        self.owner = owner
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (nbytes,),
            "data": (start, readonly),
        }


def owned_view(tensor: Tensor, owner: object) -> NDArray[Any]:
    """An array over a host tensor that keeps `owner` alive, and is read-only if the tensor is."""
    if not tensor._nbytes:
        return np.empty(tensor._shape, tensor._dtype)
    data = np.asarray(_HostBytes(address(tensor), tensor._nbytes, tensor._readonly, owner))
    return np.ndarray(tensor._shape, tensor._dtype, data)


def pooled_array(shape: tuple[int, ...], dtype: DType) -> NDArray[Any]:
    """`np.empty` from the CPU's cache, whose pages are mapped already, unless it has a limit."""
    allocator = Place(HOST).allocator
    if allocator.limit is not None:
        return np.empty(shape, dtype)
    allocation = allocator._take(nbytes := math.prod(shape) * dtype.itemsize, None)
    return owned_view(tensors.Tensor(allocation, shape, dtype, nbytes), allocation)


def host_view(tensor: Tensor) -> NDArray[Any]:
    """An array over a tensor in host memory, valid until the kernel's work is done."""
    storage = tensor._storage
    if not storage.place.is_host:
        raise TypeError(f"host_view needs host memory, and this tensor is on {storage.place}")
    if not tensor._nbytes:
        return np.empty(tensor._shape, tensor._dtype)
    if storage.view is None:
        storage.view = np.asarray(_HostBytes(storage.ptr, storage.nbytes, False, None))
    return np.ndarray(tensor._shape, tensor._dtype, storage.view, tensor._offset)


def address(tensor: Tensor) -> int:
    """The address of the first element, where memory has addresses."""
    return tensor._storage.ptr + tensor._offset


def device_view(tensor: Tensor) -> Any:
    """`Allocator.driver_view` of the tensor's whole allocation, or None for zero bytes.

    The tensor starts `tensor.byte_offset` bytes into it.
    """
    storage = tensor._storage
    views, key = storage.chunk._views, (storage.offset, storage.nbytes)
    view = views.get(key)
    if view is None and storage.nbytes:
        view = views[key] = storage.place.allocator.driver_view(storage.chunk, *key)
    return view


def scratch(context: Context, shape: tuple[int, ...], dtype: Any, pinned: bool = False) -> Tensor:
    """Temporary memory for the running kernel, not reused until that kernel's work is done.

    With `pinned`, host memory that the kernel may fill at once.
    """
    queue = context._queue
    dtype = known[dtype] if dtype in known else as_dtype(dtype)
    nbytes = math.prod(shape) * dtype.itemsize
    if pinned:
        allocation = context.pinned_allocator._take(nbytes, None, queue.running)
    elif queue.planning:
        allocation = context.allocator._take(nbytes, queue, queue.running)
    else:
        allocation = context.allocator._take_briefly(nbytes, queue, queue.running)
    if queue.sending_here():
        allocation._storage.uses[queue] = queue.running
    return tensors.Tensor(allocation, shape, dtype, nbytes)


def cached_plan(
    context: Context, offsets: Tensor, key: Hashable, make: Callable[[], Tensor]
) -> Tensor:
    """The scratch tensor that `make()` fills from `offsets`, kept with their LoD if they have one.

    A plan serves only the context that made it, so nobody waits for another queue's.
    """
    memo, queue = offsets._memo, context._queue
    if memo is None:
        return make()
    entry = memo.get(key)
    if entry is None or entry[0] is not queue:
        planning, queue.planning = queue.planning, True
        try:
            entry = memo[key] = (queue, make())
        finally:
            queue.planning = planning
    plan: Tensor = entry[1]
    plan._storage.uses[queue] = queue.running
    return plan


def check_later(context: Context, check: Callable[[], object]) -> None:
    """Have `check()` called once the running kernel's work is done.

    If it raises, the kernel's outputs and all that was computed from them have failed with
    that error. Any thread may call it, and more than once.
    """
    context._queue.checks.append(check)


def borrow(
    place: Place,
    start: int,
    shape: tuple[int, ...],
    dtype: DType,
    owner: object,
    *,
    readonly: bool = False,
    view: Any = None,
) -> Tensor:
    """A tensor over somebody else's memory. `owner` lives until no queued work needs it."""
    nbytes = math.prod(shape) * dtype.itemsize
    storage = Storage(place, Chunk(start), 0, nbytes)
    storage.chunk._views[0, nbytes] = view

    _lenders[id(storage)] = (owner, storage.uses)
    tensor = tensors.Tensor(Allocation(storage, _return), shape, dtype, nbytes)
    tensor._readonly = readonly
    return tensor


def _return(storage: Storage, exiting: Callable[[], bool] = sys.is_finalizing) -> None:
    if exiting():
        return
    owner, uses = _lenders.pop(id(storage))
    if consumers := storage.consumers:
        reaper.later(
            uses.copy(),
            lambda: reaper.later({c.fence(): 1 for c in consumers.values()}, lambda: owner),
        )
    else:
        reaper.after(uses.copy(), lambda: owner)


def borrow_array(array: NDArray[Any]) -> Tensor:
    """`borrow` for a C-contiguous NumPy array."""
    start = array.__array_interface__["data"][0]
    readonly = not array.flags.writeable
    return borrow(Place(HOST), start, array.shape, as_dtype(array.dtype), array, readonly=readonly)
