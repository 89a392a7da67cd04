"""Memory from a context's allocators: for results, for a running kernel, and for arrays."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from threading import get_ident
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from hal.capturing import current_recorder
from hal.dtypes import BYTE, DType, as_dtype, known
from hal.errors import OutOfMemoryError
from hal.memory.allocation import derived_from
from hal.memory.allocator import cache_of
from hal.memory.cache import SPARE
from hal.memory.span import Span, new_span, tensor_class
from hal.memory.views import owned_view
from hal.queues.hazards import note_scratch
from hal.runtime.context import Context
from hal.runtime.place import HOST, PinnedPlace, Place
from hal.symbols import is_recording, recording

S = TypeVar("S", bound=Span)
_LONGEST = object()  # its key among a tensor's plans


def allocate(
    context: Context,
    place: Place,
    shape: tuple[int, ...],
    dtype: DType,
    lod: Any = None,
    layout: str | None = None,
) -> Any:
    """Unchecked: a tensor on `place`, from whichever allocator of `context` fits."""
    if (record := current_recorder()) is not None and context._lender is None:
        nbytes = math.prod(shape) * dtype.itemsize
        if nbytes <= place.allocator.max_alloc_size:  # or else the allocator says why not
            memory = record.allocate(place, nbytes, context.place)
            return new_span(memory, shape, dtype, nbytes, lod, layout)
    if place is context.place:
        source = context._results
        if source is None:
            if context._lender is not None:
                return context._lender.new(shape, dtype, lod, layout)
            source = context._results = cache_of(context.allocator)
        if nbytes := math.prod(shape) * dtype.itemsize:
            return new_span(source.take(nbytes, context._queue), shape, dtype, nbytes, lod, layout)
    nbytes = math.prod(shape) * dtype.itemsize
    if place is context.place:
        allocator = context.zero_allocator
    elif isinstance(place, PinnedPlace):
        pinned = context.pinned_allocator if place.device is context.place else place.allocator
        allocator = pinned if nbytes else place.zero_allocator
    elif place.is_host:
        allocator = context.host_allocator if nbytes else context.host_zero_allocator
    else:
        raise ValueError(f"a context on {context.place} cannot allocate on {place}")
    return new_span(cache_of(allocator).take(nbytes, None), shape, dtype, nbytes, lod, layout)


def out_of_memory(context: Context) -> tuple[type[Exception], ...]:
    """What the context's results and scratch may raise when there is no room."""
    lender = context._lender
    return (OutOfMemoryError,) if lender is None else (OutOfMemoryError, lender.out_of_memory)


def pooled_array(shape: tuple[int, ...], dtype: DType) -> NDArray[Any]:
    """`np.empty` from the CPU's cache, whose pages are mapped already, unless it has a limit."""
    allocator = Place(HOST).allocator
    if allocator.limit is not None:
        return np.empty(shape, dtype)
    allocation = cache_of(allocator).take(nbytes := math.prod(shape) * dtype.itemsize, None)
    return owned_view(new_span(allocation, shape, dtype, nbytes), allocation)


def scratch(context: Context, shape: tuple[int, ...], dtype: Any, pinned: bool = False) -> Any:
    """A temporary tensor for the running kernel, not reused until that kernel's work is done.

    With `pinned`, host memory that the kernel may fill at once.
    """
    queue = context._queue
    dtype = known[dtype] if dtype in known else as_dtype(dtype)
    if queue.lent_scratch is not None and context._lender is not None and not pinned:
        queue.lent_scratch.append(tensor := context._lender.new(shape, dtype))
        return tensor
    nbytes = math.prod(shape) * dtype.itemsize
    if pinned:
        allocation = cache_of(context.pinned_allocator).take(nbytes, None, queue.running)
    else:
        cache = context._results or cache_of(context.allocator)
        take = cache.take if queue.planning else cache.take_briefly
        allocation = take(nbytes, queue, queue.running)
    tensor = new_span(allocation, shape, dtype, nbytes)
    if (noting := recording.get()) is not None:
        noting.note_scratch(tensor)
    if queue.sending_here():
        note_scratch(queue, queue.running, tensor)
    return tensor


def workspace(context: Context, nbytes: int) -> Any:
    """At least so many bytes of `scratch`, quicker, as the next kernel may get the same tensor.

    So the running kernel must not keep it, or read it in `check_later`.
    """
    queue, cache = context._queue, context._results
    if is_recording() or cache is None or queue.thread != get_ident():
        return scratch(context, (nbytes,), BYTE)
    pool, ticket = cache.pool, queue.running
    if (last := pool.workspace) is not None and nbytes <= last.nbytes:
        storage = last.storage
        if storage.home is queue and storage.uses.get(queue, 0) < ticket:
            note_scratch(queue, ticket, last)
            return last
    last = pool.workspace = None  # so that its memory may serve
    # One that is kept may be larger than a later kernel needs, and may split a free chunk.
    if not (pool.caching and 0 < nbytes <= SPARE) or pool.tight(nbytes):
        return scratch(context, (nbytes,), BYTE)
    tensor = new_span(cache.take(nbytes, queue, ticket), (nbytes,), BYTE, nbytes)
    note_scratch(queue, ticket, tensor)
    pool.workspace = tensor
    return tensor


def with_pitch(x: S) -> tuple[S, int]:
    """For a kernel that only reads `x`: what to read instead, and the bytes from row to row.

    That spares a recorded call the copy of strided rows. They are as aligned as the copy's.
    """
    noting = recording.get()
    return (noting and noting.lender.strided(x)) or (x, x.nbytes // x.shape[0])


def keeps_plans(offsets: Span) -> bool:
    """Whether `cached_plan` keeps anything with these offsets."""
    return offsets.plans is not None


def longest_of(offsets: Span) -> int | None:
    """The rows of the longest sequence, if the host knows that at no cost."""
    return None if offsets.plans is None else offsets.plans.get(_LONGEST)


def note_longest(offsets: Any, longest: int) -> None:
    offsets.plans[_LONGEST] = longest


def cached_plan(context: Context, offsets: Span, key: Hashable, make: Callable[[], S]) -> S:
    """The scratch tensor that `make()` fills from `offsets`, kept with their LoD if they have one.

    A plan serves only the context that made it, so nobody waits for another queue's.
    """
    plans, queue = offsets.plans, context._queue
    if plans is None:
        return make()
    entry = plans.get(key)
    if entry is None or entry[0] is not queue:
        planning, queue.planning = queue.planning, True
        try:
            made = make()
        finally:
            queue.planning = planning
        entry = plans[key] = queue, made, type(made) is tensor_class()
    plan: S = entry[1]
    if entry[2]:  # a lent one needs no record
        note_scratch(queue, queue.running, plan)
    return plan


def kept_with(context: Context, ids: Span) -> dict[Any, Any] | None:
    """Where what follows from `ids` may stay while they are unchanged, if anybody can tell that."""
    if (record := current_recorder()) is not None:
        return record.kept_with(ids)  # type: ignore[no-any-return]
    if type(ids) is tensor_class():
        return derived_from(ids.allocation)
    return None if context._lender is None else context._lender.kept_with(ids.owner)
