"""LoD: nested offsets that divide rows into sequences."""

from __future__ import annotations

import operator
import zlib
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any, SupportsIndex

import numpy as np

from hal.data import integers, snapshots
from hal.data.indices import Indices, Int64s, offsets_of, same_offsets
from hal.data.levels import checked_lengths, checked_offsets
from hal.errors import LoDError
from hal.memory.span import Span
from hal.runtime.inventory import as_place
from hal.runtime.place import Place

MAX_DEPTH = 64


class LoD:
    """Offsets, outermost level first. Each level indexes the next, and the last indexes rows.

    Immutable, and compared by value. With `defer_check`, offsets in a tensor or on a device are
    copied and checked there, without a wait; the last level must then end at `rows`. Bad ones
    raise LoDError when the LoD, or a result that has it or was computed with it, is read.

    >>> lod = hal.LoD([[0, 2, 3], [0, 2, 3, 5]])
    >>> lod.lengths().tolist(), lod.element(0, 1)
    ([2, 1, 2], (2, 3))
    """

    __slots__ = ("_count", "_levels", "_pooled", "_rows")

    def __init__(
        self,
        offsets: LoD | Iterable[Any] = (),
        *,
        rows: int | None = None,
        defer_check: bool = False,
    ) -> None:
        if isinstance(offsets, LoD):
            self._set(offsets._levels)
            if rows is not None:
                check_fits(self, (rows,))
        else:
            levels = _list_levels(offsets, "offsets", "[[0, 2, 5]]")
            self._set(_checked_levels(levels, rows, defer_check))

    def _set(self, levels: Sequence[Indices]) -> None:
        if len(levels) > MAX_DEPTH:
            raise LoDError(f"a LoD has at most {MAX_DEPTH} levels, not {len(levels)}")
        self._levels = tuple(levels)
        self._count, self._rows = levels[-1].extent() if levels else (0, 0)  # innermost sequences
        self._pooled: tuple[Indices, int, LoD] | None = None

    @classmethod
    def _of(cls, levels: Sequence[Indices]) -> LoD:
        lod = object.__new__(cls)
        lod._set(levels)
        return lod

    @classmethod
    def from_lengths(
        cls, lengths: Iterable[Any], *, rows: int | None = None, defer_check: bool = False
    ) -> LoD:
        """From each level's sequence lengths, outermost first."""
        levels = _list_levels(lengths, "lengths", "[[2, 3]]")
        return cls._of(_checked_levels(levels, rows, defer_check, as_lengths=True))

    @classmethod
    def from_row_ids(cls, sorted_ids: Any, count: int, *, defer_check: bool = False) -> LoD:
        """One level of `count` sequences, from each row's sequence number."""
        if (count := operator.index(count)) < 0:
            raise LoDError(f"count is {count}; it must not be negative")
        if defer_check and (queued := snapshots.queued_vector(sorted_ids, "row ids")) is not None:
            return cls._of([snapshots.of_row_ids(queued, count)])
        ids = integers.vector(sorted_ids, "row ids", LoDError)
        for bad in ((ids < 0) | (ids >= count), np.append(False, ids[1:] < ids[:-1])):
            if bad.any():
                position = int(bad.argmax())
                raise integers.bad_row_id(position, int(ids[position]), count)
        return cls._of([Indices(offsets_of(np.bincount(ids, minlength=count)))])

    def check(self) -> None:
        """Wait for the check that `defer_check` put off, and raise LoDError if it failed."""
        for level in self._levels:
            level.check()

    @property
    def rows(self) -> int:
        """The rows that it divides."""
        return self._rows

    def count(self, level: int = -1) -> int:
        """The sequences of a level."""
        return self._count if level == -1 and self._levels else self._level(level).extent()[0]

    def device(self, place: Place | str | None = None, level: int = -1) -> Any:
        """One level as a read-only int64 `hal.Tensor`, uploaded to `place` at most once."""
        return self._level(level).on(as_place(place))

    def lengths(self, level: int = -1) -> Int64s:
        return self._level(level).lengths()

    def absolute(self) -> list[Int64s]:
        """Every level with its offsets counted in rows."""
        levels = list(self)
        for i in reversed(range(len(levels) - 1)):
            levels[i] = levels[i + 1][levels[i]]
        return levels

    def element(self, level: int, i: int) -> tuple[int, int]:
        """The start and end of sequence `i`, counted in the next level's sequences or in rows."""
        offsets = self[level]
        count = len(offsets) - 1
        if not -count <= operator.index(i) < count:
            raise IndexError(f"sequence {i} is out of range: level {level} has {count}")
        return int(offsets[i % count]), int(offsets[i % count + 1])

    def tolist(self) -> list[list[int]]:
        return [level.tolist() for level in self]

    def _level(self, level: int) -> Indices:
        if not -len(self) <= operator.index(level) < len(self):
            raise IndexError(f"level {level} is out of range: this LoD has {len(self)} levels")
        return self._levels[level]

    def __len__(self) -> int:
        return len(self._levels)

    def __getitem__(self, level: int) -> Int64s:
        return self._level(level).values

    def __iter__(self) -> Iterator[Int64s]:
        return (level.values for level in self._levels)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, LoD):
            return len(self) == len(other) and all(map(same_offsets, self._levels, other._levels))
        if not isinstance(other, list):
            return NotImplemented
        return len(self) == len(other) and all(map(np.array_equal, self, other))

    def __hash__(self) -> int:
        return hash(
            tuple(x.derived("hash", partial(zlib.crc32, x.values.data)) for x in self._levels)
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return LoD, (list(self),)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        """`torch.save` writes protocol 2, and by default `torch.load` takes no arrays."""
        return (LoD, (self.tolist(),)) if int(protocol) <= 2 else self.__reduce__()

    def __repr__(self) -> str:
        def brief(level: Indices) -> str:
            if isinstance(level, snapshots.Snapshot) and not level.at_hand():
                count, end = level.extent()
                return f"<{count + 1} offsets up to {end} on {level.tensor.place}>"
            offsets = level.values
            shown = [*offsets[:4], "...", *offsets[-3:]] if len(offsets) > 12 else offsets
            return f"[{', '.join(map(str, shown))}]"

        return f"LoD([{', '.join(map(brief, self._levels))}])"


from_levels = LoD._of
"""From levels that are known to be valid. LoDs that share a level share its uploads."""
set_levels = LoD._set
"""For whoever stands in for `__init__`."""
NO_LOD = from_levels(())


def levels_of(lod: LoD) -> tuple[Indices, ...]:
    return lod._levels


def innermost(lod: LoD) -> Indices:
    return lod._levels[-1]


def pooled_form(lod: LoD) -> tuple[Indices, int, LoD] | None:
    """The innermost level, the count of its sequences, and the levels above it."""
    if lod._pooled is None and lod._levels:
        lod._pooled = lod._levels[-1], lod._count, from_levels(lod._levels[:-1])
    return lod._pooled


def outer_levels(lod: LoD) -> LoD:
    form = pooled_form(lod)
    return lod if form is None else form[2]


def with_innermost(lod: LoD, offsets: Indices) -> LoD:
    return from_levels((*lod._levels[:-1], offsets))


def check_fits(lod: LoD, shape: tuple[int, ...]) -> None:
    if lod._levels and not shape:
        raise LoDError("a tensor of shape () has no rows for a LoD to divide")
    if lod._levels and lod._rows != shape[0]:
        raise integers.wrong_end(len(lod) - 1, lod._count, lod._rows, shape[0], None)


def from_device_offsets(offsets: Span, rows: int) -> LoD:
    """`LoD([offsets], rows=rows, defer_check=True)`, for a flat tensor and one call."""
    return from_levels((snapshots.of_offsets(offsets, rows, lasting=False),))


def as_lod(lod: LoD | Iterable[Any] | None) -> LoD:
    return lod if isinstance(lod, LoD) else NO_LOD if lod is None else LoD(lod)


def _checked_levels(
    data: list[Any], rows: int | None, defer: bool, as_lengths: bool = False
) -> list[Indices]:
    sources: list[Span | Indices] = []
    counts = []
    for i, given in enumerate(data):
        what = f"the lengths of LoD level {i}" if as_lengths else f"LoD level {i}"
        if defer and (tensor := snapshots.queued_vector(given, what)) is not None:
            sources.append(tensor)
            counts.append(max(tensor.shape[0] - (not as_lengths), 0))
            continue
        level = checked_lengths(given, what) if as_lengths else checked_offsets(given, i)
        sources.append(level)
        counts.append(len(level.values) - 1)
    if rows is not None and not 0 <= (rows := operator.index(rows)) < 2**63:
        raise LoDError(f"rows is {rows}; it must be from 0 to 2**63 - 1")
    levels = []
    for i, source in enumerate(sources, 1):
        end, fact = rows, None
        if i < len(sources):
            end, fact = counts[i], f"level {i} has {counts[i]} sequences"
        if isinstance(source, Indices):
            if end is not None and source.values[-1] != end:
                raise integers.wrong_end(i - 1, *source.extent(), end, fact)
            levels.append(source)
        elif end is None:
            raise TypeError("defer_check needs rows=, as the last offset is not read")
        else:
            take = snapshots.of_lengths if as_lengths else snapshots.of_offsets
            levels.append(take(source, end, i - 1, fact))
    return levels


def _list_levels(data: Any, what: str, example: str) -> list[Any]:
    levels = []
    for level in data if type(data) is list or isinstance(data, Iterable) else [data]:
        shape = getattr(level, "shape", None)
        if np.isscalar(level) if shape is None else shape == ():
            raise LoDError(f"a LoD takes a list of {what} for each level, such as {example}")
        levels.append(level)
    return levels
