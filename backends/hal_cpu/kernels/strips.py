"""How vectors lie over rows, for the kernels that compute down columns.

Wide rows are walked in strips, one vector across. Narrow rows lie several to a vector, which is
folded to one row at the end. A *state* is a tuple of vectors, a lane for each column of a strip.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from hal_cpu.kernels import tiles
from hal_cpu.simd import Buffer, Fixed, Value, Variable, constant, loop, maximum, minimum, where

State = tuple[Value, ...]

BAND = 1024
"""The most columns of a tile."""

_NARROW = 8
_LEAST_LANES = 16


class Layout(NamedTuple):
    """A kernel's argument. A vector holds `rows` rows of `columns` columns."""

    width: Any
    rows: int
    columns: int
    block_rows: Any  # rows that are reduced in registers, and stay cached for a second look
    bands: Any  # tiles side by side
    prefetches: bool = True

    @classmethod
    def of(cls, width: int, size: int, itemsize: int, most_lanes: int, packed: bool) -> Layout:
        """For `size` elements. Only `packed` rows, which follow each other, can share a vector."""
        special = size >= tiles.SPECIAL_SIZE
        if special and packed and width <= _NARROW:
            rows = tiles.rows_per_vector(width)
            return cls(Fixed(width), Fixed(rows), Fixed(width), Fixed(128 * rows), Fixed(1))
        if special and width <= _NARROW:
            return cls(width, Fixed(1), Fixed(width), 128, 1)
        columns = most_lanes if special else _LEAST_LANES
        while columns > _LEAST_LANES and (columns > width or -width % columns > width // 3):
            columns //= 2
        block_rows = min(max((16 << 10) // (width * itemsize), 8), 128)
        return cls(width, Fixed(1), Fixed(columns), block_rows, tiles.count_tiles(width, BAND))

    @property
    def lanes(self) -> int:
        return self.rows * self.columns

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
        if self.rows > 1:
            return lambda: iter([(constant(0), constant(0))])
        left, right = (edge * self.width // self.bands for edge in (band, band + 1))
        last = maximum(right - self.columns, left)
        return lambda: (
            (slot, minimum(left + slot, last))
            for slot in loop(0, right - left, self.columns, once=True)
        )


class Spot:
    """One vector's place: from `row` and `column` on."""

    def __init__(self, layout: Layout, row: Value, column: Value, leads: bool = False) -> None:
        self.layout = layout
        self.row = row
        self.column = column
        self.leads = leads  # whether the data is met for the first time
        self._loaded: dict[Buffer, Value] = {}

    def read(self, x: Buffer) -> Value:
        if x not in self._loaded:
            layout = self.layout
            index = self.row * layout.width + self.column
            if self.leads and layout.prefetches:
                ahead = (
                    2048 // x.stored.itemsize
                    if layout.rows > 1
                    else layout.block_rows * layout.width
                )
                x.prefetch(index + ahead, layout.lanes)
            self._loaded[x] = x.load(index, layout.lanes)
        return self._loaded[x]

    def write(self, out: Buffer, value: Value) -> None:
        out.store(self.row * self.layout.width + self.column, value.repeat(self.layout.lanes))

    def rows_from(self, row: Value, dtype: Any = np.int32) -> Value:
        """For each lane, how far its row is past `row`."""
        layout = self.layout
        own = constant(
            [self._row_of(lane // layout.columns) for lane in range(layout.lanes)], dtype
        )
        return own + (self.row - row).to(dtype)

    def _row_of(self, place: int) -> int:
        return place


class Quartet(Spot):
    """Four short sequences of width 1, turned into the four columns of one.

    Alone, each would spend its time waiting for sums across lanes. `row` has a lane for each.
    """

    SIZE = 4

    def __init__(self, layout: Layout, tops: list[Value], row: Value) -> None:
        super().__init__(layout._replace(columns=self.SIZE), row, constant(0))
        self._spots = [Spot(layout, top, self.column, leads=i == 0) for i, top in enumerate(tops)]

    def read(self, x: Buffer) -> Value:
        first, *others = _transpose([spot.read(x) for spot in self._spots])
        return first.pick(range(self.layout.lanes), *others)

    def write(self, out: Buffer, value: Value) -> None:
        value, rows = value.repeat(self.layout.lanes), self.layout.rows
        parts = [value.pick(range(i, i + rows)) for i in range(0, value.lanes, rows)]
        for spot, part in zip(self._spots, _transpose(parts), strict=True):
            spot.write(out, part)

    def _row_of(self, place: int) -> int:
        return place % 4 * 4 + place // 4


def _transpose(vectors: list[Value]) -> list[Value]:
    """Transpose each 4 x 4 square of four vectors, in the two steps that processors have."""

    def mix(a: Value, b: Value, singly: bool) -> list[Value]:
        n = a.lanes
        pattern = (0, n, 1, n + 1) if singly else (0, 1, n, n + 1)
        return [a.pick([g + i for g in range(half, n, 4) for i in pattern], b) for half in (0, 2)]

    upper, lower = mix(vectors[0], vectors[1], True), mix(vectors[2], vectors[3], True)
    return [*mix(upper[0], lower[0], False), *mix(upper[1], lower[1], False)]


class Block:
    """Rows `top` to `bottom` of one strip. With `spot`, they fit into that one vector."""

    def __init__(
        self, layout: Layout, top: Value, bottom: Value, column: Value, spot: Spot | None = None
    ) -> None:
        self.layout = layout
        self.top = top
        self.bottom = bottom
        self.column = column
        self._spot = spot
        self._seen = False

    def fold(
        self, term: Callable[[Spot], Value], combine: Callable[[Value, Value], Value], unit: Value
    ) -> Value:
        """`combine` the term of every row, column by column; `unit` if there are none."""
        layout = self.layout
        if self._spot is not None:
            result = self._inside(self._spot, term(self._spot), unit)
        else:
            total = Variable(unit.repeat(layout.lanes))
            end = self.bottom - (self.bottom - self.top) % layout.rows
            for row in loop(self.top, end, layout.rows):
                spot = Spot(layout, row, self.column, leads=not self._seen)
                total.value = combine(term(spot), total.value)
            result, self._seen = total.value, True
            if layout.rows > 1:
                spot = Spot(layout, end, self.column)
                result = combine(self._inside(spot, term(spot), unit), result)
        while (half := result.lanes // 2) >= layout.columns:
            result = combine(result.pick(range(half, 2 * half)), result.pick(range(half)))
        return result

    def sum(self, term: Callable[[Spot], Value], dtype: Any) -> Value:
        return self.fold(term, Value.__add__, constant(0, dtype))

    def _inside(self, spot: Spot, value: Value, unit: Value) -> Value:
        dtype = f"i{value.dtype.itemsize}"
        left = (self.bottom - spot.row).to(dtype)
        return where(spot.rows_from(spot.row, dtype) < left, value, unit)
