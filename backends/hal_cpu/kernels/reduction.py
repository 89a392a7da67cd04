"""The walk that pooling, softmax and their gradients share.

Each sequence is reduced to a state, which then gives the sequence's row of the output, or all its
rows. Most sequences go through both steps at once, while they are cached. A sequence that tiles
cut leaves a state for each piece; a second pass merges those in order, in 64 bits, and a third
writes the output. Sums thus add in blocks, of blocks, of pieces.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np

from hal.plugin import Context, Tensor, scratch
from hal_cpu.kernels import tiles
from hal_cpu.kernels.strips import BAND, Block, Layout, Quartet, Spot, State
from hal_cpu.kernels.tiles import Batch, Tile
from hal_cpu.simd import (
    Buffer,
    Value,
    Variable,
    choose,
    constant,
    kernel,
    loop,
    loop_while,
    maximum,
    minimum,
    when,
    where,
)

# The states of pieces take at most 64 bytes a column for each tile: 5% of this many halves.
LEAST_TILE_ROWS = 640

# A sequence that is n tiles long, rounded down, has at most n + 2 pieces.
_PIECES_PER_TILE = 3


class Reduction:
    """What to compute. It is made inside the kernel, from the arguments given to `run`."""

    most_lanes: ClassVar[int] = 32
    writes_rows: ClassVar[bool] = True
    """Whether the output has a row for each row, or else for each sequence."""

    out: Buffer

    @property
    def state_dtypes(self) -> tuple[Any, ...]:
        return ()

    def reduce(self, block: Block) -> State:
        return ()

    def merge(self, earlier: State, later: State) -> State:
        return tuple(a + b for a, b in zip(earlier, later, strict=True))

    def conclude(self, state: State, own: Spot, start: Value, length: Value) -> State:
        """What `row` needs of a sequence's state. `own` is its row where each has one."""
        return state

    def row(self, concluded: State, spot: Spot) -> Value:
        raise NotImplementedError

    def restrict(self, size: Value) -> None:
        """Keep stores from spilling past `size` elements, into another thread's."""
        self.out = self.out.until(size)


def run(
    context: Context,
    reduction: type[Reduction],
    args: tuple[Any, ...],
    offsets: Tensor,
    rows: int,
    like: Tensor,
    packed: bool = True,
) -> None:
    """Compute `reduction(args)`, a named tuple, over `rows` rows like those of `like`."""
    width, itemsize = tiles.width_of(like), like.dtype.itemsize
    layout = Layout.of(width, rows * width, itemsize, reduction.most_lanes, packed)
    if layout.columns * itemsize >= 256:  # such strips are streams that the processor follows
        layout = layout._replace(prefetches=reduction.writes_rows)
    batch = Batch(offsets, max(tiles.TILE_BYTES // (width * itemsize), LEAST_TILE_ROWS))
    count = batch.count(rows) * layout.bands
    slots = _PIECES_PER_TILE * (rows // batch.tile_rows) * layout.bands * layout.slot_lanes
    states = scratch(context, (2, slots), np.int64) if slots else np.empty(0, np.int64)
    any_cut = np.zeros(1, np.int64)
    _reduce(count, reduction, args, batch, layout, states, any_cut)
    if any_cut[0]:
        _finish_cut(count, reduction, args, batch, layout, states, 1)
        if reduction.writes_rows:
            _finish_cut(count, reduction, args, batch, layout, states, 0)


class _States:
    """A state for each strip, in memory."""

    def __init__(self, parts: list[Buffer], columns: int, base: Value | int = 0) -> None:
        self.parts, self.columns, self.base = parts, columns, base

    @classmethod
    def local(cls, dtypes: Any, layout: Layout) -> _States:
        size = layout.columns if layout.rows > 1 else BAND
        return cls([Buffer.local(size, dtype) for dtype in dtypes], layout.columns)

    def __getitem__(self, slot: Value) -> State:
        return tuple(part.get(slot + self.base, self.columns) for part in self.parts)

    def __setitem__(self, slot: Value, state: State) -> None:
        for part, value in zip(self.parts, state, strict=True):
            part.put(slot + self.base, value)


class _Walk:
    """One tile's part of a reduction."""

    def __init__(
        self, number: Value, op: Reduction, batch: Batch, layout: Layout, states: Buffer
    ) -> None:
        self.op, self.batch, self.layout = op, batch, layout
        self.number, self.band = number // layout.bands, number % layout.bands
        self.tile: Tile = batch.tile(self.number)
        self.strips = layout.strips(self.band)
        self.states = _States.local(op.state_dtypes, layout)
        self._shared = [
            states.view(np.dtype(f"{dtype.kind}8"), (states.size >> 1) * i)
            for i, dtype in enumerate(op.state_dtypes)
        ]

    def piece(self, s: Value, number: Value) -> _States:
        """The shared state of the piece of sequence `s` in tile `number`, in this band."""
        batch, layout = self.batch, self.layout
        first = batch.offsets[s] // batch.tile_rows * _PIECES_PER_TILE
        slot = (first + number - batch.tiles_of(s)[0]) * layout.bands + self.band
        return _States(self._shared, layout.columns, slot * layout.slot_lanes)

    def restrict(self, last: Value, bottom: Value) -> None:
        self.op.restrict((bottom if self.op.writes_rows else last) * self.layout.width)

    def short(self, s: Value, spot: Spot, bottom: Value) -> None:
        """Whole sequences in one vector, without a branch."""
        op, top = self.op, spot.row
        state = op.reduce(Block(spot.layout, top, bottom, spot.column, spot))
        own = Spot(spot.layout._replace(rows=1), s, spot.column)
        concluded = op.conclude(state, own, top, bottom - top)
        if op.writes_rows:
            spot.write(op.out, op.row(concluded, spot))

    def reduce(self, top: Value, bottom: Value) -> None:
        op, layout = self.op, self.layout
        for first in loop(top, bottom, layout.block_rows, once=True):
            last = minimum(first + layout.block_rows, bottom)
            for slot, column in self.strips():
                self._add(slot, op.reduce(Block(layout, first, last, column)), first > top)

    def finish(self, s: Value, top: Value, bottom: Value) -> None:
        op, layout, kept = self.op, self.layout, None
        start, length = self.batch.offsets[s], self.batch.length(s)
        for slot, column in self.strips():
            own = Spot(layout._replace(rows=1), s, column)
            concluded = op.conclude(self.states[slot], own, start, length)
            kept = _States.local([value.dtype for value in concluded], layout)
            kept[slot] = concluded
        if op.writes_rows and kept is not None:
            for row in loop(top, bottom, layout.rows):
                for slot, column in self.strips():
                    spot = Spot(layout, row, column)
                    op.out.prefetch(row * layout.width + column + 512, layout.lanes)
                    spot.write(op.out, op.row(kept[slot], spot))

    def cut_sequences(self) -> Iterator[tuple[Value, Value, Value]]:
        """Loop over the tile's pieces of cut sequences: only its first and last can be such."""
        for s, top, bottom in self.batch.pieces(self.tile, ends_only=True):
            with when(self.batch.is_cut(s)):
                yield s, top, bottom

    def _add(self, slot: Value, state: State, continues: Value) -> None:
        def merge() -> None:
            self.states[slot] = self.op.merge(self.states[slot], state)

        choose(continues, merge, lambda: self.states.__setitem__(slot, state))


@kernel
def _reduce(
    number: Value,
    reduction: Any,
    args: Any,
    batch: Batch,
    layout: Layout,
    states: Buffer,
    any_cut: Buffer,
) -> None:
    walk = _Walk(number, reduction(args), batch, layout, states)
    tile = walk.tile
    walk.restrict(tile.last, tile.bottom)

    def general(s: Value, start: Value, end: Value) -> None:
        top, bottom = maximum(start, tile.top), minimum(end, tile.bottom)

        def leave_state() -> None:
            any_cut[0] = 1
            piece = walk.piece(s, walk.number)
            for slot, _ in walk.strips():
                piece[slot] = walk.states[slot]

        walk.reduce(top, bottom)
        choose(~batch.is_cut(s), lambda: walk.finish(s, top, bottom), leave_state, likely=True)

    def single(s: Value) -> Value:
        start, end = batch.offsets[s], batch.offsets[s + 1]
        if layout.rows == 1:
            with when(end > start if walk.op.writes_rows else constant(True, bool)):
                general(s, start, end)
        else:
            spot = Spot(layout, start, constant(0), leads=True)
            fits = end - start <= layout.rows
            choose(fits, lambda: walk.short(s, spot, end), lambda: general(s, start, end))
        return s + 1

    def several(s: Value) -> Value:
        size = Quartet.SIZE
        starts, ends = (batch.offsets.load(s + i, size) for i in (0, 1))

        def together() -> Value:
            spot = Quartet(layout, [batch.offsets[s + i] for i in range(size)], starts)
            walk.short(s, spot, ends)
            return s + size

        fit = (s + size <= tile.last) & (ends - starts <= layout.rows).all()
        return choose(fit, together, lambda: single(s))  # type: ignore[no-any-return]

    step = several if layout.rows > 1 and layout.columns == 1 else single
    current = Variable(tile.first)
    for _ in loop_while(lambda: current.value < tile.last):
        current.value = step(current.value)


@kernel
def _finish_cut(
    number: Value,
    reduction: Any,
    args: Any,
    batch: Batch,
    layout: Layout,
    states: Buffer,
    beginnings: Value,
) -> None:
    """Finish the pieces that begin a sequence, which also merge its states; or else the others."""
    walk = _Walk(number, reduction(args), batch, layout, states)
    for s, top, bottom in walk.cut_sequences():
        first, last = batch.tiles_of(s)
        with when(walk.number.equals(first).to(np.int64).equals(beginnings)):
            whole = walk.piece(s, first)
            for later in loop(first + 1, where(beginnings > 0, last, 0)):
                piece = walk.piece(s, later)
                for slot, _ in walk.strips():
                    whole[slot] = walk.op.merge(whole[slot], piece[slot])
            for slot, _ in walk.strips():
                walk.states[slot] = whole[slot]
            walk.restrict(s + 1, bottom)
            walk.finish(s, top, bottom)
