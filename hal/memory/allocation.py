"""Ownership of memory, and ranges within it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn, Self

from hal.errors import UnsupportedError
from hal.memory.storage import Chunk, Storage


class Allocation:
    """Bytes on one place, freed with the last reference or by `free()`.

    >>> a = hal.Place("cpu").allocator.allocate(100)
    >>> a.ptr == a.base_ptr + a.offset
    True
    """

    __slots__ = ("_give_back", "_raw", "_storage")

    def __init__(self, storage: Storage, give_back: Callable[[Storage], object] | None) -> None:
        self._storage = storage
        self._give_back = give_back
        self._raw = False  # made by Allocator.allocate, so no tensor depends on it

    def __del__(self) -> None:
        # Runs wherever the garbage collector does, so `give_back` must take no lock.
        try:
            give_back = self._give_back
        except AttributeError:  # Ctrl-C came before __init__
            return
        if give_back is not None:
            give_back(self._storage)

    def free(self) -> None:
        """Give the memory back now, leaving an allocation of zero bytes."""
        if not self._raw:
            raise ValueError("this allocation belongs to a tensor; drop the tensor to free it")
        give_back, self._give_back = self._give_back, None
        storage, self._storage = self._storage, Storage(self.place, Chunk(0), 0, 0)
        if give_back is not None:
            give_back(storage)

    @property
    def place(self) -> Any:
        return self._storage.place

    @property
    def nbytes(self) -> int:
        return self._storage.nbytes

    @property
    def base_ptr(self) -> int:
        """What the driver returned for the whole chunk."""
        return self._storage.chunk.base_ptr

    @property
    def offset(self) -> int:
        """Where in its chunk the allocation starts, in bytes."""
        return self._storage.offset

    @property
    def ptr(self) -> int:
        if self.nbytes and not self.place.allocator.addressable:
            raise UnsupportedError(
                f"memory on {self.place} has no addresses; use base_ptr and offset"
            )
        return self._storage.ptr

    def __reduce__(self) -> NoReturn:
        raise TypeError("an Allocation cannot be copied or pickled; copy a Tensor")

    def __repr__(self) -> str:
        return f"Allocation({self.nbytes} bytes on {self.place})"


class Span:
    """A range of an allocation: all that the runtime knows of a tensor."""

    __slots__ = ("_allocation", "_nbytes", "_offset", "_readonly", "_storage")

    _allocation: Allocation
    _storage: Storage
    _offset: int
    _nbytes: int
    _readonly: bool

    def _unowned(self) -> Self:
        """The same range without its claim on the memory, for work that waits in a queue."""
        raise NotImplementedError

    def _overlaps(self, other: Span) -> bool:
        return (
            self._storage is other._storage
            and self._offset < other._offset + other._nbytes
            and other._offset < self._offset + self._nbytes
        )
