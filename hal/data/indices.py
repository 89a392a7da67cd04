"""Immutable int64 vectors that are uploaded to each place at most once."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from hal.runtime.dtypes import INT64
from hal.runtime.place import Place, worker_of
from hal.runtime.threads import parallel_for

if TYPE_CHECKING:
    from hal.data.tensor import Tensor

T = TypeVar("T")
Int64s = NDArray[np.int64]
PIECE = 1 << 17
"""Threads go through long offsets in pieces of this many, which stay in the cache."""
_DERIVED_KEPT = 16


class Indices:
    """One level of offsets, or row numbers worked out from one. Takes over its array."""

    __slots__ = ("_derived", "_tensors", "key", "values")

    def __init__(self, values: Int64s) -> None:
        values.flags.writeable = False
        self.values = values.view()  # a view's flag cannot be set back
        self.key = object()  # stands for it in another's cache, without keeping it alive
        self._tensors: dict[Place, Tensor] = {}
        self._derived: dict[Hashable, Any] = {}

    def on(self, place: Place) -> Tensor:
        tensor = self._tensors.get(place)
        return self._upload(place) if tensor is None else tensor

    def derived(self, key: Hashable, make: Callable[[], T]) -> T:
        """`make()`, kept for the next call with this key."""
        found: T | None = self._derived.get(key)
        if found is None:
            if len(self._derived) >= _DERIVED_KEPT:
                self._derived = {}
            found = self._derived[key] = make()
        return found

    def lengths(self) -> Int64s:
        return self.derived("lengths", lambda: Indices(np.diff(self.values))).values

    def longest(self) -> int:
        return self.derived("longest", self._find_longest)

    def _find_longest(self) -> int:
        found = [0]

        def look(piece: int) -> None:
            part = self.values[piece * PIECE : (piece + 1) * PIECE + 1]
            found.append(int((part[1:] - part[:-1]).max(initial=0)))

        parallel_for(-(-len(self.values) // PIECE), look)
        return max(found)

    def _upload(self, place: Place) -> Tensor:
        from hal.data import access, creation, transfer

        worker = worker_of(place)
        if worker.is_host:
            tensor = access.borrow_array(self.values)
            tensor._memo = {}
            self._tensors.setdefault(worker, tensor)
        else:
            with worker._side_context() as side:
                # Outside the lock: an allocation may wait for kernels that need it.
                tensor = creation.allocate(side, worker, self.values.shape, INT64)
                tensor._readonly, tensor._memo = True, {}
                with worker._lock:
                    if worker not in self._tensors:
                        transfer.upload(side, tensor, self.values)
                        self._tensors[worker] = tensor
        return self._tensors.setdefault(place, self._tensors[worker])


def offsets_of(lengths: NDArray[Any]) -> Int64s:
    """Running sums from 0."""
    offsets = np.empty(len(lengths) + 1, np.int64)
    offsets[0] = 0
    np.cumsum(lengths, dtype=np.int64, out=offsets[1:])
    return offsets
