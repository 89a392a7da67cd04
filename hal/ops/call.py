"""What every operator does: check its arguments, make outputs, and run kernels."""

from __future__ import annotations

import math
import operator
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from hal import dtypes
from hal.data import creation
from hal.data.indices import Indices
from hal.data.lod import NO_LOD, LoD, as_lod, levels_of
from hal.data.snapshots import Snapshot, inherit
from hal.data.tensor import Tensor
from hal.dtypes import DType
from hal.errors import LoDError, UnsupportedError
from hal.kernels.catalog import offered
from hal.kernels.dispatch import run
from hal.runtime.allocating import allocate
from hal.runtime.context import context_of
from hal.runtime.place import worker_of
from hal.symbols import Size

FLOATS = ("floats", frozenset(dtypes.FLOATS))
INTEGERS = ("integers", frozenset(dtypes.INTEGERS))
NUMBERS = ("integers or floats", frozenset(dtypes.INTEGERS + dtypes.FLOATS))
REAL = ("bools, integers or floats", frozenset(dtypes.REAL))

LoDLike = LoD | Iterable[Any]


class Call:
    """One call of an operator, on the place of its first tensor `x`."""

    __slots__ = ("context", "level", "name", "place", "x")

    def __init__(self, name: str, x: Tensor, role: str = "x", rows: bool = True) -> None:
        self.name = name
        if not isinstance(x, Tensor):
            raise self._not_a_tensor(x, role)
        if rows and not x.shape:
            raise ValueError(f"{name}: {role} has shape (), and needs rows")
        self.x = x
        self.level: Indices | None = None  # what `vouch` answers for
        self.place = x.place
        self.context = context_of(self.place)

    def other(self, tensor: Tensor, role: str, shape: tuple[int, ...] | None = None) -> None:
        """Check a further tensor. With `shape`, it must also have the dtype of the first."""
        if not isinstance(tensor, Tensor):
            raise self._not_a_tensor(tensor, role)
        if tensor.place is not self.place and worker_of(tensor.place) is not self.context.place:
            raise ValueError(
                f"{self.name}: {role} is on {tensor.place}, and the first tensor on {self.place}; "
                "move one with t.to(place)"
            )
        if shape is not None and tensor.shape != shape:
            raise ValueError(f"{self.name}: {role} has shape {tensor.shape}, and needs {shape}")
        if shape is not None and tensor.dtype != self.x.dtype:
            raise TypeError(
                f"{self.name}: {role} has dtype {tensor.dtype}, and needs {self.x.dtype}"
            )

    def needs(self, tensor: Tensor, kind: tuple[str, frozenset[DType]], role: str) -> None:
        if tensor.dtype not in kind[1]:
            raise TypeError(f"{self.name}: {role} must hold {kind[0]}, not {tensor.dtype}")

    def choice(self, value: Any, choices: Collection[str], role: str) -> None:
        if not isinstance(value, str) or value not in choices:
            listed = ", ".join(map(repr, choices))
            raise ValueError(f"{self.name}: {role} is {value!r}, and must be one of {listed}")

    def flag(self, value: Any, role: str) -> bool:
        """Other libraries have an axis in such a position, which must not pass for true."""
        if not isinstance(value, bool | np.bool_):
            raise TypeError(f"{self.name}: {role} must be True or False, not {value!r}")
        return bool(value)

    def integer(self, value: Any, role: str, least: int) -> int:
        try:
            number: Any = value if type(value) is Size else operator.index(value)
        except TypeError:
            raise TypeError(f"{self.name}: {role} must be an integer, not {value!r}") from None
        if not least <= number < 2**62:
            raise ValueError(f"{self.name}: {role} is {number}, and must be from {least} to 2**62")
        return number  # type: ignore[no-any-return]

    def innermost(self, lod: LoD, role: str = "x") -> Indices:
        if not (levels := levels_of(lod)):
            raise self.no_lod(role)
        self.level = level = levels[-1]
        return level

    def no_lod(self, role: str) -> LoDError:
        return LoDError(
            f"{self.name}: {role} has no LoD; "
            "give it one with t.with_lod(offsets), or make it with hal.ragged"
        )

    def given_lod(self, lod: LoDLike, sequences: int | None = None) -> LoD:
        """A `lod` argument, which must have that many innermost sequences."""
        if isinstance(lod, Tensor):
            raise TypeError(f"{self.name}: lod must be a LoD, not a tensor; pass t.lod")
        lod = as_lod(lod)
        if not levels_of(lod):
            raise LoDError(f"{self.name}: lod has no levels")
        if sequences is not None and sequences != lod.count():
            raise LoDError(
                f"{self.name}: x has {sequences} rows, and needs one for each of the LoD's "
                f"{lod.count()} innermost sequences"
            )
        return lod

    def new(self, shape: tuple[int, ...], lod: LoD = NO_LOD, dtype: DType | None = None) -> Tensor:
        """An output, by default with the dtype of `x`; with its layout if it has its rank."""
        x = self.x
        layout = x.layout and (x.layout if len(shape) == len(x.shape) else None)
        dtype = x.dtype if dtype is None else dtype
        out: Tensor = allocate(self.context, self.place, shape, dtype, lod, layout)
        return out

    def must_fit(self, *sizes: int) -> None:
        """Refuse so many bytes now if they can never be had, before the host works for them."""
        if (nbytes := max(sizes)) > self.context.allocator.max_alloc_size:
            self.new((nbytes,), dtype=dtypes.BYTE)  # for the allocator's own explanation

    def copies_must_fit(self, rows: int, sequences: int) -> None:
        """`must_fit` for rows like those of `x`, and for offsets."""
        self.must_fit(rows * math.prod(self.x.shape[1:]) * self.x.dtype.itemsize, 8 * sequences)

    def converted(self, x: Tensor, dtype: DType) -> Tensor:
        """Floats in another float dtype, or `x` itself if it has that one."""
        if x.dtype == dtype:
            return x
        if dtype not in self.context.place.info.dtypes:
            raise UnsupportedError(f"{self.name}: {self.place} cannot compute in {dtype}")
        return self.run("convert", x, self.new(x.shape, x.lod, dtype))

    def fill(self, out: Tensor, value: Any) -> None:
        creation.fill(self.context, out, out.dtype.type(value))
        self.vouch(out)

    def vouch(self, out: Tensor) -> Tensor:
        """For a result that needed no kernel: have it fail all the same if the offsets do."""
        if isinstance(self.level, Snapshot):
            inherit(self.context, out, self.level.on(self.place))
        return out

    def offers(self, kernel: str, dtype: DType | None = None) -> bool:
        return offered(kernel, self.context.place, self.x.dtype if dtype is None else dtype)

    def run(self, kernel: str, *args: Any) -> Tensor:
        """Queue a kernel of `hal.plugin.signatures`, and return its last argument."""
        run(self.context, kernel, args)
        return args[-1]  # type: ignore[no-any-return]

    def _not_a_tensor(self, value: Any, role: str) -> TypeError:
        return TypeError(
            f"{self.name}: {role} must be a hal.Tensor, not {type(value).__name__}; "
            "make one with hal.tensor or hal.from_dlpack"
        )
