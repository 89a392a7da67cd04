"""Immutable int64 vectors that are uploaded to each place at most once."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from hal import settings
from hal.capturing import recorder
from hal.memory.span import Span, as_constant
from hal.queues.hazards import faults_of
from hal.runtime.allocating import note_longest
from hal.runtime.context import Context, queue_of
from hal.runtime.place import Place, worker_of
from hal.threads.pool import parallel_for
from hal.transfers import constants

T = TypeVar("T")
Int64s = NDArray[np.int64]
PIECE = 1 << 17
"""Threads go through long offsets in pieces of this many, which stay in the cache."""
_DERIVED_KEPT = 16


class Indices:
    """One level of offsets, or row numbers worked out from one. Takes over its array."""

    __slots__ = ("_derived", "_tensors", "key", "values")

    def __init__(
        self, values: Int64s, longest: int | None = None, narrow: NDArray[Any] | None = None
    ) -> None:
        """`narrow` has the lengths in few bytes, and is kept until the first upload."""
        values.setflags(write=False)
        self.values = values.view()  # a view's flag cannot be set back
        self.key = object()  # stands for it in another's cache, without keeping it alive
        self._tensors: dict[Place, Any] = {}
        self._derived: dict[Hashable, Any] = {} if longest is None else {"longest": longest}
        if narrow is not None:
            self._derived["narrow"] = narrow

    def on(self, place: Place) -> Any:
        """The values as a read-only tensor there."""
        tensor = self._tensors.get(place)
        return self._upload(place) if tensor is None else tensor

    def tensors(self) -> list[Any]:
        """Those that it has already."""
        return [*self._tensors.values()]

    def extent(self) -> tuple[int, int]:
        """Of offsets: how many sequences they divide how many rows into."""
        return len(self.values) - 1, self.values.item(-1)

    def at_hand(self) -> bool:
        """Whether reading `values` costs nothing."""
        return True

    def check(self) -> None:
        """Wait for any check that a device has still to make, and raise what it found."""

    def derived(self, key: Hashable, make: Callable[[], T]) -> T:
        """`make()`, kept for the next call with this key."""
        if (record := recorder.get()) is not None:  # what is made now may hold its stand-ins
            key = key, record.token
        found: T | None = self._derived.get(key)
        if found is None:
            if len(self._derived) >= _DERIVED_KEPT:
                self._derived = {}
            found = self._derived[key] = make()
        return found

    def queued(self, context: Context, key: Hashable, make: Callable[[], T]) -> T:
        """`derived` for a Snapshot that `make` queues. Gates of `context` concern no other."""
        key = (key, queue_of(context))
        kept = self._derived.get(key)
        if kept is not None and any(fault.error for fault in faults_of([kept.tensor])):
            self._derived.pop(key, None)
        return self.derived(key, make)

    def lengths(self) -> Int64s:
        return self.derived("lengths", lambda: Indices(np.diff(self.values))).values

    def longest(self) -> int:
        return self.derived("longest", self._find_longest)

    def _find_longest(self) -> int:
        ends, found = self.values[1:], [0]

        def look(part: slice) -> None:
            found.append(int((ends[part] - self.values[part]).max(initial=0)))

        in_pieces(len(ends), look)
        return max(found)

    def _upload(self, place: Place) -> Any:
        worker = worker_of(place)
        constants.upload_once(self._tensors, worker, self.values, self._derived.pop("narrow", None))
        tensor = self._tensors.setdefault(place, self._tensors[worker])
        if "longest" in (known := self._derived):
            note_longest(tensor, known["longest"])
        return tensor


class Deferred(Indices):
    """Offsets that the host works out, by `make()`, only when somebody reads them there.

    It takes over `tensor`, which has these values, and whose writing waits for no gate.
    """

    __slots__ = ("_extent", "_source")

    def __init__(
        self, count: int, rows: int, make: Callable[[], Int64s], tensor: Span | None = None
    ) -> None:
        self.key, self._tensors, self._derived = object(), {}, {}
        self._extent = count, rows
        self._source: Callable[[], Int64s] | Int64s = make
        if tensor is not None and not tensor.place.is_host:
            self._tensors[tensor.place] = as_constant(tensor)

    @property
    def values(self) -> Int64s:  # type: ignore[override]
        source = self._source
        if callable(source):
            source = self._source = Indices(source()).values
        return source

    def extent(self) -> tuple[int, int]:
        return self._extent

    def at_hand(self) -> bool:
        return not callable(self._source)


def same_offsets(a: Indices, b: Indices) -> bool:
    """Reads the values only if nothing else tells."""
    if a is b or a.extent() != b.extent():
        return a is b
    return a.derived(("equals", b.key), lambda: np.array_equal(a.values, b.values))


def in_pieces(count: int, function: Callable[[slice], object]) -> None:
    """Call `function` for slices that cover `count` integers, on several threads if they are many.

    Each NumPy call waits for the GIL when it ends. So the more threads, the larger the pieces.
    """
    pieces = count // PIECE
    if pieces < 2:
        function(slice(0, count))
        return
    threads = settings.thread_count()
    pieces = max(min(pieces, threads), 2 * pieces // max(threads, 2))
    parallel_for(pieces, lambda i: function(slice(i * count // pieces, (i + 1) * count // pieces)))


def offsets_of(lengths: NDArray[Any]) -> Int64s:
    """Running sums from 0."""
    offsets = np.empty(len(lengths) + 1, np.int64)
    offsets[0] = 0
    np.cumsum(lengths, dtype=np.int64, out=offsets[1:])
    return offsets
