"""How vectors lie over rows, for the kernels that compute down columns.

Wide rows are walked in strips, one vector across. Narrow rows lie several to a vector, which is
folded to one row at the end. A *state* is a tuple of vectors, a lane for each column of a strip.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from hal_cpu.kernels import tiles
from hal_cpu.simd import (
    Buffer,
    Fixed,
    Value,
    Variable,
    constant,
    loop,
    maximum,
    minimum,
    where,
)
from hal_cpu.simd.memory import CACHE_LINE
from hal_cpu.simd.values import Target

State = tuple[Value, ...]
Combine = Callable[[Value, Value], Value]

BAND = 1024
"""The most columns of a tile."""

BLOCK = 128
"""The most vectors that are added one after another."""

_GROUP_AHEAD = 2048  # bytes
_NARROW = 8
_LEAST_LANES = 16


class Layout(NamedTuple):
    """A kernel's argument. A vector holds `rows` rows of `columns` columns."""

    width: Any
    rows: int
    columns: int
    block_rows: Any  # rows that are reduced in registers, and stay cached for a second look
    bands: Any  # tiles side by side
    one_strip: bool

    @classmethod
    def of(cls, width: int, size: int, itemsize: int, most_lanes: int, packed: bool) -> Layout:
        """For `size` elements. Only `packed` rows, which follow each other, can share a vector."""
        special, one = size >= tiles.SPECIAL_SIZE, Fixed(1)
        # The loads of a vector come in any order, which must not hide that of packed rows.
        if packed:
            if width > most_lanes or itemsize > 4:
                most_lanes = min(most_lanes, 128 // itemsize)
        elif width <= min(2 * most_lanes, 512 // itemsize):
            most_lanes *= 2
        if special and packed and width <= _NARROW:
            rows = tiles.rows_per_vector(width)
            return cls(Fixed(width), Fixed(rows), Fixed(width), Fixed(BLOCK * rows), one, True)
        if special and width <= most_lanes:
            columns = width if width <= _NARROW else 1 << (width - 1).bit_length()
            return cls(width, one, Fixed(columns), Fixed(BLOCK), one, True)
        columns = most_lanes if special else _LEAST_LANES
        while columns > _LEAST_LANES and -width % columns > width // 3:
            columns //= 2
        block_rows = min(max((16 << 10) // (width * itemsize), 16 if packed else 8), BLOCK)
        return cls(width, one, Fixed(columns), block_rows, tiles.count_tiles(width, BAND), False)

    @property
    def lanes(self) -> int:
        return self.rows * self.columns

    def group_size(self, dtype: np.dtype[Any]) -> int:
        """How many sequences of narrow rows make a Group: their vectors fill half the registers."""
        lanes = Target.register_bytes // 2 // max(dtype.itemsize, 4)
        return max(lanes // tiles.rows_per_vector(1) >> (self.columns - 1).bit_length(), 2)

    @property
    def slot_lanes(self) -> Any:
        """The lanes of all strips of a band."""
        band = (self.width + self.bands - 1) // self.bands
        return (band + self.columns - 1) // self.columns * self.columns

    def strips(self, band: Value) -> Callable[[], Iterator[tuple[Value, Value]]]:
        """A loop over a band's strips: where each one's state is kept, and its first column.

        The last strip overlaps its neighbour rather than the next row. Only rows narrower than a
        strip spill, and as they are written in rising order, the next row mends that.
        """
        if self.one_strip:
            return lambda: iter([(constant(0), constant(0))])
        left, right = (edge * self.width // self.bands for edge in (band, band + 1))
        last = maximum(right - self.columns, left)
        return lambda: (
            (slot, minimum(left + slot, last))
            for slot in loop(0, right - left, self.columns, once=True)
        )


class Cache(NamedTuple):
    """Room for a strip's vectors. They are aligned, and do not overlap as the strips may."""

    rows: Buffer
    pitch: Value

    def of_strip(self, slot: Value) -> Cache:
        return self._replace(rows=self.rows.view(self.rows.stored, slot))


class Cursor:
    """One vector's place: from `row` and `column` on."""

    def __init__(
        self,
        layout: Layout,
        row: Value,
        column: Value,
        cache: Cache | None = None,
        leads: bool | Value = False,
    ) -> None:
        self.layout = layout
        self.row = row
        self.column = column
        self._cache = cache
        self._leads = leads  # whether it is at the front of the only stream of reads
        self._loaded: dict[Buffer, Value] = {}
        self._kept: Variable | None = None

    @property
    def index(self) -> Value:
        index: Value = self.row * self.layout.width + self.column
        return index

    def read(self, x: Buffer) -> Value:
        if x not in self._loaded:
            if self._leads is not False:
                size, lanes = x.stored.itemsize, self.layout.lanes
                far = self.layout.rows == 1 and lanes * size > CACHE_LINE
                ahead = tiles.FAR_BYTES if far else tiles.NEAR_BYTES
                leads = constant(True, bool) if self._leads is True else self._leads
                x.prefetch(self.index + where(leads, ahead // size, 0), lanes, far)
            self._loaded[x] = x.load(self.index, self.layout.lanes)
        return self._loaded[x]

    def write(self, out: Buffer, value: Value) -> None:
        out.store(self.index, value.repeat(self.layout.lanes))

    def keep(self, value: Value) -> Value:
        """Save a dear value for `recall`: in the cache if there is one, or else in this cursor."""
        if self._cache is not None:
            self._cache.rows.put(self.row * self._cache.pitch, value)
        elif self._kept is None:
            self._kept = Variable(value)
        else:
            self._kept.value = value
        return value

    def recall(self, compute: Callable[[], Value]) -> Value:
        if self._cache is None:
            return compute() if self._kept is None else self._kept.value
        return self._cache.rows.get(self.row * self._cache.pitch, self.layout.lanes)

    def spread(self, value: Value) -> Value:
        """Give each lane its column's value."""
        return value.repeat(self.layout.lanes)

    def collapse(self, value: Value, combine: Combine) -> Value:
        """Combine the lanes of each column."""
        return halve(value, combine, self.layout.columns)

    def top_row(self, value: Value) -> Value:
        return value.pick(range(self.layout.columns))

    def rows_from(self, row: Value, dtype: Any = np.int32) -> Value:
        """For each lane, how far its row is past `row`."""
        layout = self.layout
        own = constant([lane // self._stride % layout.rows for lane in range(layout.lanes)], dtype)
        return own + self.spread((self.row - row).to(dtype))

    def above(self, bottom: Value, value: Value, unit: Value) -> Value:
        """`value` in the rows above `bottom`, and `unit` in the others."""
        dtype = f"i{value.dtype.itemsize}"
        if self._stride > 1:  # a count is dear to spread over such rows
            rows = [lane // self._stride for lane in range(self.layout.rows * self._stride)]
            masks = [constant(rows, dtype) < count.to(dtype) for count in self._counts(bottom)]
            return where(Value.join(masks), value, unit)
        left = self.spread((bottom - self.row).to(dtype))
        return where(self.rows_from(self.row, dtype) < left, value, unit)

    def _counts(self, bottom: Value) -> list[Value]:
        return [bottom - self.row]

    @property
    def _stride(self) -> int:
        return self.layout.columns


class Group(Cursor):
    """Short sequences of narrow rows, a vector each, taken as the columns of one wider sequence.

    Alone, each would spend its time waiting for sums across lanes. All the vectors must lie within
    the rows. `row`, like a state, has a lane for each column of each sequence.
    """

    def __init__(self, layout: Layout, edges: list[Value], row: Value) -> None:
        super().__init__(layout._replace(columns=len(edges[1:]) * layout.columns), row, constant(0))
        self._edges, self._tops, self._each = edges, edges[:-1], layout

    def read(self, x: Buffer) -> Value:
        if x not in self._loaded:
            width, lanes = self._each.width, self._each.lanes
            later = self._tops[0] * width + _GROUP_AHEAD // x.stored.itemsize
            x.prefetch(later, self.layout.lanes * 5 // 8)  # few groups are fuller
            self._loaded[x] = Value.join([x.get(top * width, lanes) for top in self._tops])
        return self._loaded[x]

    def write(self, out: Buffer, value: Value) -> None:
        parts = value.repeat(self.layout.lanes).split(len(self._tops))
        for top, part in zip(self._tops, parts, strict=True):
            out.store(top * self._each.width, part)

    def spread(self, value: Value) -> Value:
        if value.lanes != self.layout.columns:
            return super().spread(value)
        width, lanes = self._each.columns, self._each.lanes
        return value.pick(i // lanes * width + i % width for i in range(self.layout.lanes))

    def top_row(self, value: Value) -> Value:
        return value.pick(i for i in range(value.lanes) if i % self._each.lanes < self._stride)

    def collapse(self, value: Value, combine: Combine) -> Value:
        while value.lanes > self.layout.columns:
            half = value.lanes // len(self._tops) // 2
            low = [i for i in range(value.lanes) if i // half % 2 == 0]
            value = combine(value.pick(i + half for i in low), value.pick(low))
        return value

    def _counts(self, bottom: Value) -> list[Value]:
        return [end - start for start, end in pairwise(self._edges)]

    @property
    def _stride(self) -> int:
        return self._each.columns


def halve(value: Value, combine: Combine, lanes: int) -> Value:
    while (half := value.lanes // 2) >= lanes:
        value = combine(value.pick(range(half, 2 * half)), value.pick(range(half)))
    return value


class Block(NamedTuple):
    """Rows `top` to `bottom` of one strip."""

    layout: Layout
    top: Value
    bottom: Value
    column: Value
    cursor: Cursor | None = None  # if they fit into this one vector
    echoes: tuple[Value, ...] = ()  # it also has as many rows, in whole vectors, so far below
    carried: State = ()  # what a fold starts from
    cache: Cache | None = None
    leads: bool | Value = False  # whether it prefetches, as the only look at these rows
    ahead: tuple[Value, Value] | None = None  # where row 0 would prefetch, and the step for a row

    def fold(
        self,
        terms: Callable[[Cursor], State],
        combines: list[Combine],
        units: State,
        prefetch: Any = None,
    ) -> State:
        """Combine each term of every row, column by column; its unit if there are no rows.

        It can meanwhile `prefetch` a later block of a Buffer.
        """
        layout, cursor = self.layout, self.cursor

        def join(new: Iterable[Value], old: Iterable[Value]) -> State:
            return tuple(f(a, b) for f, a, b in zip(combines, new, old, strict=True))

        def last(cursor: Cursor) -> State:
            return tuple(map(partial(cursor.above, self.bottom), terms(cursor), units))

        if cursor is not None:
            return tuple(map(cursor.collapse, last(cursor), combines))
        totals = [Variable(start.repeat(layout.lanes)) for start in self.carried or units]
        end = self.bottom - (self.bottom - self.top) % layout.rows
        for row in loop(self.top, end, layout.rows):
            if prefetch is not None and self.ahead is not None:
                prefetch.prefetch(self.ahead[0] + row * self.ahead[1], layout.lanes, far=True)
            values = terms(self._at(row))
            for distance in self.echoes:
                values = join(terms(self._at(row + distance)), values)
            for total, value in zip(totals, join(values, (t.value for t in totals)), strict=True):
                total.value = value
        results, cursor = tuple(total.value for total in totals), self._at(end)
        if layout.rows > 1 and not self.echoes:
            results = join(last(cursor), results)
        return tuple(map(cursor.collapse, results, combines))

    def first(self, read: Callable[[Cursor], Value]) -> Value:
        """The top row, or without one any that exists."""
        cursor = self.cursor or self._at(maximum(minimum(self.top, self.bottom - 1), 0))
        return cursor.top_row(read(cursor))

    def _at(self, row: Value) -> Cursor:
        return Cursor(
            self.layout, row, self.column, self.cache, False if self.echoes else self.leads
        )
