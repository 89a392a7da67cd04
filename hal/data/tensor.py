"""Tensor: contiguous rows on a place, with a dtype, a layout tag and a LoD."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hal.data import access, batches, display, dlpack, pickling, transfer
from hal.data.lod import NO_LOD, LoD, as_lod
from hal.memory.allocation import Allocation, Span
from hal.runtime.context import context_of
from hal.runtime.dtypes import BYTE, DType
from hal.runtime.exports import export
from hal.runtime.inventory import as_place
from hal.runtime.place import Place


class Tensor(Span):
    """Made by `hal.tensor`, `hal.ragged`, `hal.empty` and the operators. Any thread may use it.

    >>> t = hal.ragged([[1, 2], [], [3]], place="cpu")
    >>> t.shape, t.lod, t[0].tolist()
    ((3,), LoD([[0, 2, 2, 3]]), [1, 2])
    """

    __slots__ = ("__weakref__", "_dtype", "_export", "_layout", "_lod", "_memo", "_shape")

    _export: object  # set by __cuda_array_interface__

    def __init__(
        self,
        allocation: Allocation,
        shape: tuple[int, ...],
        dtype: DType,
        nbytes: int,
        lod: LoD = NO_LOD,
        layout: str | None = None,
    ) -> None:
        self._allocation = allocation
        self._storage = allocation._storage
        self._offset = 0
        self._nbytes = nbytes
        self._readonly = False
        self._shape = shape
        self._dtype = dtype
        self._lod = lod
        self._layout = layout
        self._memo: dict[Any, Any] | None = None  # kernels' plans, if the values never change

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def dtype(self) -> DType:
        return self._dtype

    @property
    def layout(self) -> str | None:
        return self._layout

    @property
    def lod(self) -> LoD:
        return self._lod

    @property
    def place(self) -> Place:
        return self._storage.place  # type: ignore[no-any-return]

    @property
    def ndim(self) -> int:
        return len(self._shape)

    @property
    def size(self) -> int:
        return self._nbytes // self._dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self._nbytes

    @property
    def readonly(self) -> bool:
        return self._readonly

    @property
    def allocation(self) -> Allocation:
        return self._allocation

    @property
    def byte_offset(self) -> int:
        """Where in its allocation the tensor starts."""
        return self._offset

    def to(self, place: Place | str | None) -> Tensor:
        """A queued copy on `place`, or the tensor itself if it is there."""
        place = as_place(place)
        return self if place is self.place else transfer.copy_to(self, place)

    def copy(self) -> Tensor:
        return transfer.copy_to(self, self.place)

    def copy_from(self, source: Any) -> None:
        """Overwrite the values from a tensor or array of equal shape and dtype."""
        transfer.overwrite(self, source)

    def numpy(self, out: NDArray[Any] | None = None) -> NDArray[Any]:
        """The caller's own copy of the rows. Waits for this tensor's writes."""
        return transfer.read(self, out)

    def tolist(self) -> Any:
        """The values as lists, nested by the LoD."""
        items = self.numpy().tolist()
        for offsets in reversed(self._lod.tolist()):
            items = [items[a:b] for a, b in zip(offsets, offsets[1:], strict=False)]  # noqa: RUF007
        return items

    def native(self) -> Any:
        """A NumPy, CuPy or pyopencl array over the same memory, after all queued work on it."""
        owner = export(self)
        if self.place.is_host:
            return access.owned_view(self, owner)
        return context_of(self.place).driver_native(self, owner)

    def with_lod(self, lod: LoD | Iterable[Any] | None) -> Tensor:
        """A view with another LoD, or with none."""
        lod = as_lod(lod)
        lod._check_fits(self._shape)
        return self._view(self._shape, lod)

    def reshape(self, shape: int | Iterable[int]) -> Tensor:
        """A view; one size may be -1. It keeps the LoD if the number of rows stays."""
        sizes = [operator.index(n) for n in (shape if isinstance(shape, Iterable) else [shape])]
        if sizes.count(-1) == 1 and (rest := -math.prod(sizes)) > 0:
            sizes[sizes.index(-1)] = self.size // rest
        if min(sizes, default=0) < 0 or math.prod(sizes) != self.size:
            raise ValueError(f"cannot reshape {self._shape} to {shape}: the sizes must agree")
        new = tuple(sizes)
        return self._view(new, self._lod if new[:1] == self._shape[:1] else NO_LOD)

    def split(self, k: int) -> list[Tensor]:
        """`k` views of whole outermost sequences, with about as many rows each."""
        return batches.split(self, k)

    def __len__(self) -> int:
        if not self._shape:
            raise TypeError("a tensor of shape () has no length")
        return len(self._lod[0]) - 1 if self._lod._levels else self._shape[0]

    def __getitem__(self, key: int | slice) -> Tensor:
        return batches.select(self, key)

    def __iter__(self) -> Iterator[Tensor]:
        return (self[i] for i in range(len(self)))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        if not self.place.is_host:
            raise TypeError(f"this tensor is on {self.place}; t.numpy() copies it to the host")
        return np.array(self.native(), dtype, copy=copy)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """A DLPack capsule over the same memory. `stream` waits for all queued work on it."""
        return dlpack.to_capsule(self, stream, max_version, dl_device, copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.device_of(self.place)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return dlpack.cuda_array_interface(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return pickling.reduce(self)

    def __copy__(self) -> Tensor:
        return self.copy()

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.copy()

    def __repr__(self) -> str:
        return display.describe(self)

    def _view(
        self, shape: tuple[int, ...], lod: LoD = NO_LOD, start: int = 0, dtype: DType | None = None
    ) -> Tensor:
        """Unchecked: `shape` elements from byte `start`."""
        dtype = self._dtype if dtype is None else dtype
        nbytes = math.prod(shape) * dtype.itemsize
        view = Tensor(self._allocation, shape, dtype, nbytes, lod, self._layout)
        view._storage = self._storage
        view._offset, view._readonly = self._offset + start, self._readonly
        return view

    def _rows(self, start: int, stop: int, lod: LoD = NO_LOD) -> Tensor:
        row_bytes = math.prod(self._shape[1:]) * self._dtype.itemsize
        return self._view((stop - start, *self._shape[1:]), lod, start * row_bytes)

    def _bytes(self, start: int, count: int) -> Tensor:
        return self._view((count,), NO_LOD, start, BYTE)

    def _unowned(self) -> Tensor:
        view = self._view(self._shape, self._lod)
        view._allocation, view._memo = Allocation(self._storage, None), self._memo
        return view

    def _check_writable(self) -> None:
        if self._readonly:
            raise ValueError("this tensor is read-only; write to a t.copy()")
