"""Gathering the chunks of Arrow columns into tensors."""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hal.data import creation
from hal.data.indices import Indices, offsets_of, same_offsets
from hal.data.lod import LoD, from_levels
from hal.data.tensor import Tensor
from hal.dtypes import as_dtype, as_scalar
from hal.errors import printable
from hal.interop.fields import BOOL8, Leaf, pyarrow, storage
from hal.memory.span import rows_of
from hal.runtime.place import Place

# Extension types, by how their names begin. The first store their plain numbers; the others, codes.
_PLAIN = (BOOL8, "arrow.fixed_shape_tensor", "awkward", "datasets.features.", "ray.data.arrow_")
_CODED = ("arrow.opaque", "pandas.period")


class Options:
    """The checked arguments that say how a column is read."""

    def __init__(self, nulls: str, fill: Any, depth: int | None) -> None:
        if nulls not in ("error", "empty"):
            raise ValueError(f"nulls is {nulls!r}, and must be 'error' or 'empty'")
        if fill is not None:
            as_scalar(fill, as_dtype("float64"), "fill")
        self.nulls, self.fill, self.depth = nulls, fill, creation.as_depth(depth)


def options_by_name(names: Sequence[str], nulls: str, fill: Any, depth: Any) -> list[Options]:
    """`fill` and `depth` are each one for all, or a mapping with one for some of `names`."""
    fills, depths = _for_each(names, fill, "fill"), _for_each(names, depth, "depth")
    return [Options(nulls, *own) for own in zip(fills, depths, strict=True)]


def _for_each(names: Sequence[str], option: Any, role: str) -> list[Any]:
    if not isinstance(option, Mapping):
        return [option] * len(names)
    if others := [name for name in option if name not in names]:
        raise ValueError(f"{role} names {others}, which are not among the columns {list(names)}")
    return [option.get(name) for name in names]


def check_name(column: Any) -> None:
    if not isinstance(column, str | None):
        raise TypeError(f"column must be a column's name, not {column!r}")


def label(leaf: Leaf, source: str) -> str:
    """How an error about its values begins."""
    parts = filter(None, [leaf.name and f"column {leaf.name!r}", source])
    return (text := " of ".join(parts)) and f"{text}: "


def check_values(leaf: Leaf, source: str, stacklevel: int = 3) -> None:
    """Raise if a tensor cannot hold them, and warn if they may not mean what they are."""
    start = label(leaf, source)
    if leaf.permuted:
        raise TypeError(f"{start}the tensors are not in C order; store them without a permutation")
    if leaf.dtype is None:
        raise TypeError(
            f"{start}a tensor holds numbers or bools, and this holds {printable(leaf.kind)}; "
            "cast the column"
        )
    remedy = "to read those as they are, cast the column to its storage type"
    for name in dict.fromkeys(leaf.extensions):
        what = f"{start}the extension type {name!r}"
        if name.startswith(_CODED):
            raise TypeError(f"{what} stores codes as numbers; {remedy}")
        if not name.startswith(_PLAIN):
            message = f"{what} may not mean the numbers it stores; {remedy}"
            warnings.warn(message, stacklevel=stacklevel)


class Column:
    """Takes one leaf's chunks in order, and keeps only what the tensor needs of them.

    With `copy` it keeps no chunk's memory, which may be a file's, or far larger than its values.
    """

    def __init__(self, leaf: Leaf, options: Options, copy: bool, source: str = "") -> None:
        self._leaf, self._options, self._copy = leaf, options, copy
        self._dtype = as_dtype(leaf.dtype)
        self._depth = depth = leaf.depth if options.depth is None else options.depth
        shapes = leaf.lists + (None,) * (depth - len(leaf.lists) if leaf.untyped else 0)
        most = len(shapes)
        if most > leaf.depth and len(shapes[-1] or "1") != 1:
            most -= 1  # a tensor of several axes is stored as one list
        if depth > most:
            raise ValueError(label(leaf, source) + creation.too_deep(depth, most))
        self._axes = shapes[depth:]
        # For each axis, its first list: the source, the path and the length.
        self._firsts: dict[int, tuple[str, str, int]] = {}
        self._lengths: list[list[NDArray[Any]]] = [[] for _ in range(depth)]
        # For each chunk: its values, and for each axis the count of lists and which are not null.
        self._chunks: list[tuple[NDArray[Any], list[tuple[int, NDArray[Any] | None]]]] = []
        self._source, self._start = source, 0

    def add(self, array: Any, source: str) -> None:
        """`array` holds only the leaf. Errors count its items from the start of `source`."""
        if source != self._source:
            self._source, self._start = source, 0
        if not (count := len(array)):
            return
        above: list[NDArray[Any]] = []
        axes = []
        for level in range(self._depth + len(self._axes)):
            array = storage(array)
            sizes, valid = _sizes(array), _valid(array)
            if level >= self._depth:
                if valid is not None:
                    self._check_fill(valid, above)
                self._check_sizes(level - self._depth, sizes, valid, above)
                axes.append((len(array), valid))
            elif valid is not None and self._options.nulls == "error":
                raise self._error(
                    f"the list at {self._path(int(valid.argmin()), above)} is null; "
                    "pass nulls='empty' to read it as an empty one"
                )
            else:
                self._lengths[level].append(sizes.astype(np.min_scalar_type(sizes.max(initial=0))))
            above.append(sizes)
            # This honours a slice, and skips what lies under a null.
            array = array.flatten() if sizes.any() else pyarrow().nulls(0)
        self._chunks.append((self._values(storage(array), above), axes))
        self._start += count

    def _values(self, array: Any, above: list[NDArray[Any]]) -> NDArray[Any]:
        if (valid := _valid(array)) is not None:
            self._check_fill(valid, above)
            array = array.drop_null()
        values = array.to_numpy(zero_copy_only=False) if len(array) else np.empty(0, self._dtype)
        return self._filled(values.astype(self._dtype, copy=self._copy and valid is None), valid)

    def _filled(self, items: NDArray[Any], valid: NDArray[Any] | None) -> NDArray[Any]:
        if valid is None:
            return items
        full = np.full((len(valid), *items.shape[1:]), self._fill, self._dtype)
        full[valid] = items
        return full

    def _check_fill(self, valid: NDArray[Any], above: list[NDArray[Any]]) -> None:
        """A fill has to fit only where it is used, so one NaN serves floats beside whole ids."""
        fill, dtype = self._options.fill, self._dtype
        problem = "a tensor has no nulls; pass fill= with a value for them"
        if fill is not None:
            try:
                self._fill = as_scalar(fill, dtype, "fill")
                if np.isfinite(self._fill) or not math.isfinite(fill):
                    return
            except ValueError:
                pass
            problem = f"{dtype} cannot hold fill={fill!r}; pass another, or cast the column"
        path = self._path(int(valid.argmin()), above)
        raise self._error(f"the value at {path} is null, and {problem}")

    def _check_sizes(
        self, axis: int, sizes: NDArray[Any], valid: NDArray[Any] | None, above: list[NDArray[Any]]
    ) -> None:
        if not len(sizes) or (valid is not None and not valid.any()):
            return
        if axis not in self._firsts:
            i = 0 if valid is None else int(valid.argmax())
            self._firsts[axis] = self._source, self._path(i, above), int(sizes[i])
        source, path, size = self._firsts[axis]
        odd = sizes != size if valid is None else (sizes != size) & valid
        if odd.any():
            i, path = int(odd.argmax()), path if source == self._source else f"{path} of {source}"
            mine = self._path(i, above), int(sizes[i])
            raise self._error(creation.uneven(mine, (path, size), self._depth))

    def _path(self, position: int, above: list[NDArray[Any]]) -> str:
        return creation.path_to(position, [offsets_of(sizes) for sizes in above], self._start)

    def _error(self, message: str) -> ValueError:
        return ValueError(label(self._leaf, self._source) + message)

    def take_levels(self) -> list[Indices]:
        levels = []
        while self._lengths:
            pieces, start = self._lengths.pop(0), 0
            offsets = np.zeros(sum(map(len, pieces)) + 1, np.int64)
            for piece in pieces:
                part = offsets[start + 1 : start + 1 + len(piece)]
                np.cumsum(piece, dtype=np.int64, out=part)
                part += offsets[start]
                start += len(piece)
            levels.append(Indices(offsets))
        return levels

    def take_rows(self, place: Place) -> Tensor:
        # An axis with no list to tell its size is empty.
        shapes = [
            (self._firsts[axis][2] if axis in self._firsts else 0,) if shape is None else shape
            for axis, shape in enumerate(self._axes)
        ]
        end = sum(axes[0][0] if axes else len(values) for values, axes in self._chunks)
        tensor = creation.empty((end, *(n for shape in shapes for n in shape)), self._dtype, place)
        while self._chunks:  # from the last, as the heap shrinks at its end
            rows, axes = self._chunks.pop()
            for shape, (count, valid) in zip(reversed(shapes), reversed(axes), strict=True):
                count = count if valid is None else int(valid.sum())
                rows = self._filled(rows.reshape(count, *shape, *rows.shape[1:]), valid)
            rows_of(tensor, end - len(rows), end).copy_from(rows)
            end -= len(rows)
        return tensor


def _sizes(lists: Any) -> NDArray[Any]:
    if lists.null_count == len(lists):  # these may have no type
        return np.zeros(len(lists), np.int8)
    sizes = lists.value_lengths()
    return np.asarray((sizes.fill_null(0) if sizes.null_count else sizes).to_numpy())


def _valid(array: Any) -> NDArray[Any] | None:
    return array.is_valid().to_numpy(zero_copy_only=False) if array.null_count else None


def tensors(columns: Sequence[Column], place: Place) -> list[Tensor]:
    """Those with equal offsets share one LoD. Equal levels are shared too, with their uploads."""
    known: list[Indices] = []
    lods: dict[tuple[Indices, ...], LoD] = {}
    results = []
    for column in columns:
        levels = tuple(
            next((other for other in known if same_offsets(level, other)), level)
            for level in column.take_levels()
        )
        known += [level for level in levels if level not in known]
        lod = lods.setdefault(levels, from_levels(levels))
        results.append(column.take_rows(place).with_lod(lod))
    return results
