"""How a batch is divided among threads. It depends on the data alone, so results repeat.

Sequence s stands at `offsets[s] + s` on one axis, where it takes its rows and one more place, so
that empty sequences count as work too. Tiles are equal stretches of that axis. A sequence longer
than a tile is cut where the tiles end; a shorter one goes whole to the tile in which it ends.
Each tile finds its own bounds by bisection, so a new LoD needs no plan.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from hal.plugin import Tensor, keeps_plans
from hal_cpu.simd import Buffer, Value, Variable, loop, loop_while, maximum, minimum, when, where

TILE_BYTES = 256 << 10

# A prefetch this far ahead carries reads over a missed branch. A farther one slows their stream.
NEAR_BYTES = 640
# Rows of several cache lines are used up too fast for that. They go to the second cache instead.
FAR_BYTES = 3072

# Below this many elements, compiling for a particular width can never pay.
SPECIAL_SIZE = 1 << 16

# Data of this size does not stay in the caches from one kernel to the next.
STREAM_BYTES = 32 << 20


def width_of(tensor: Tensor, axis: int = 1) -> int:
    return math.prod(tensor.shape[axis:])


def rows_per_vector(width: int) -> int:
    """How many narrow rows go into one vector: most sequences should fit, as branches miss."""
    return 16 if width <= 3 else 8 if width <= 7 else 4


def tile_bytes(nbytes: int) -> int:
    """Larger for much data: fewer sequences are cut, and streams start anew less often."""
    return min(max(nbytes // 128, TILE_BYTES), 4 * TILE_BYTES)


def step_tile_bytes(nbytes: int, offsets: Tensor | None) -> int:
    """Offsets that serve one call are a training step's, whose threads are awake and take less."""
    if offsets is None or keeps_plans(offsets) or nbytes >= 16 * TILE_BYTES:
        return tile_bytes(nbytes)
    return max(nbytes // 16, TILE_BYTES // 8)


def count_tiles(size: int, tile: int) -> int:
    return -(-size // tile)


class Tile(NamedTuple):
    """Sequences `first` to `last`, as far as they lie in rows `top` to `bottom`."""

    first: Value
    last: Value
    top: Value
    bottom: Value


class Batch(NamedTuple):
    """A kernel's argument. Inside the kernel its fields are a Buffer and a Value."""

    offsets: Any
    tile_rows: Any

    def count(self, rows: int) -> int:
        return count_tiles(rows + self.offsets.size - 1, self.tile_rows)

    def tile(self, number: Value) -> Tile:
        first, top = self._cut(number * self.tile_rows)
        last, bottom = self._cut((number + 1) * self.tile_rows)
        return Tile(first, last + (bottom > self.offsets[last]).to(last.dtype), top, bottom)

    def pieces(self, tile: Tile, ends_only: bool = False) -> Iterator[tuple[Value, Value, Value]]:
        """Loop over a tile's sequences: each one's number, and its rows within the tile."""
        step = maximum(tile.last - tile.first - 1, 1) if ends_only else 1
        for s in loop(tile.first, tile.last, step):
            yield s, maximum(self.offsets[s], tile.top), minimum(self.offsets[s + 1], tile.bottom)

    def length(self, s: Value) -> Value:
        offsets: Buffer = self.offsets
        return offsets[s + 1] - offsets[s]

    def is_cut(self, s: Value) -> Value:
        return self.length(s) > self.tile_rows  # type: ignore[no-any-return]

    def tiles_of(self, s: Value) -> tuple[Value, Value]:
        """The tiles that hold the pieces of a cut sequence."""
        start, end = self.offsets[s] + s, self.offsets[s + 1] + s
        return start // self.tile_rows, end // self.tile_rows + 1

    def _cut(self, position: Value) -> tuple[Value, Value]:
        offsets: Buffer = self.offsets
        s = last_where(offsets.size, lambda s: offsets[s] + s <= position)
        row = Variable(offsets[s])
        with when(s + 1 < offsets.size):
            row.value = where(self.is_cut(s), position - s, row.value)
        return s, row.value


def last_where(count: Value, holds: Any) -> Value:
    """The last index below `count` where `holds(index)`, or 0. Once false, it must stay so."""
    found, left = Variable(0), Variable(count)
    for _ in loop_while(lambda: left.value > 1):
        half = left.value >> 1
        found.value = where(holds(found.value + half), found.value + half, found.value)
        left.value -= half
    return found.value
