"""Counting the rows that each sequence gives, and numbering tuples of rows."""

from __future__ import annotations

import itertools
import math
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from hal.plugin import Context, Tensor, scratch, signatures
from hal_cpu.kernels import tiles
from hal_cpu.kernels.tiles import Batch
from hal_cpu.simd import (
    Buffer,
    Round,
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
    writing,
)

_MOST = signatures.MOST_COUNTED
_MOST_TILES = 256  # each adds up the totals of those before it
_LEAST_RUN = 1 << 16
_LANES = 8
_MOST_LISTED = 4096  # combinations, whose table stays in the first cache


class _Counts(NamedTuple):
    kind: str
    n: Any
    run: Any  # sequences in a tile
    starts: Any
    ends: Any
    other: Any
    totals: Any
    firsts: Any
    out: Any
    again: Any


def count_offsets(
    context: Context,
    ends: Tensor,
    starts: Tensor | None,
    other: Tensor | None,
    kind: str,
    n: int,
    firsts: Tensor | None,
    out: Tensor,
) -> None:
    run = max(ends.size // _MOST_TILES, _LEAST_RUN)
    count = tiles.count_tiles(max(ends.size, 1), run)
    totals = scratch(context, (count,), out.dtype)
    args = _Counts(kind, n, run, starts, ends, other, totals, firsts, out, Round)
    _count(count, args, then=(_add_bases,))


@kernel
def _count(tile: Value, a: _Counts) -> None:
    total = Variable(0)
    for i in loop(tile * a.run, minimum((tile + 1) * a.run, a.ends.size)):
        count, valid, first = _counted(a, i)
        if a.firsts is not None:
            a.firsts[i] = first
        a.out[i + 1] = total.value = minimum(total.value + where(valid, count, _MOST), _MOST)
    a.totals[tile] = total.value
    choose(tile > 0, lambda: a.again.put(0, constant(1)), lambda: a.out.put(0, constant(0)))


def _counted(a: _Counts, i: Value) -> tuple[Value, Value, Value]:
    """A count, whether it is valid, and its first row."""
    start, end = constant(0) if a.starts is None else a.starts[i], a.ends[i]
    if a.kind == "slices":
        first = a.other[i] + start
        return end, ((start | end) >= 0) & (end <= a.other[i + 1] - first), first
    if a.kind == "picked":
        picked = minimum(maximum(end, 0), a.n - 1)
        return a.other[picked + 1] - a.other[picked], (end >= 0) & (end < a.n), a.other[picked]
    length = maximum(end - start, 0)
    if a.kind == "product":
        count = _times(length, a.other[i + 1] - a.other[i])
    else:
        count = minimum(length, a.n) if a.kind == "clipped" else _ways(length, a.n)
    return count, end >= start, end - count


@kernel
def _add_bases(tile: Value, a: _Counts) -> None:
    base, out = Variable(0), a.out.until(minimum((tile + 1) * a.run + 1, a.out.size))
    for before in loop(0, tile):
        base.value += a.totals[before]
    for i in loop(tile * a.run + 1, out.size, _LANES):
        out.store(i, minimum(out.load(i, _LANES) + base.value, _MOST))


def _times(a: Value, b: Value) -> Value:
    """For factors that are not negative. It stops at 2**62."""
    product, most = Variable(a * b), constant(1 << 62)
    with when((a | b) >> 31 > 0, likely=False):
        product.value = where(a > most // maximum(b, 1), most * minimum(b, 1), product.value)
    return product.value


def _ways(length: Value, n: Value) -> Value:
    """To choose `n` of so many."""

    def any_size() -> Value:
        count, i = Variable((length >= n).to(length.dtype)), Variable(0)
        for _ in loop_while(lambda: (i.value < minimum(n, length - n)) & (count.value < _MOST)):
            count.value = _times(count.value, length - i.value) // (i.value + 1)
            i.value += 1
        return count.value

    ways = choose(n.equals(2), lambda: _times(length, maximum(length - 1, 0)) >> 1, any_size)
    return minimum(ways, _MOST)


def number_tuples(
    context: Context,
    offsets: Tensor,
    other: Tensor | None,
    edges: Tensor,
    n: int,
    slot: int,
    out: Tensor,
) -> None:
    batch = Batch(edges, tiles.tile_bytes(out.nbytes) // 8)
    table, streams = _table(n)[slot] if other is None else None, out.nbytes >= tiles.STREAM_BYTES
    _number(batch.count(out.size), batch, offsets, other, table, n, slot, bool(streams), out)


@cache
def _table(n: int) -> Any:
    """Each member of a sequence's last combinations, as far from its end. All lengths share them.

    A vector's room follows.
    """
    length = max(length for length in range(n, 256) if math.comb(length, n) <= _MOST_LISTED)
    listed = [*itertools.combinations(range(length, 0, -1), n), *[[0] * n] * _LANES]
    return np.array(listed, np.uint8).T.copy()


@kernel
def _number(
    number: Value,
    batch: Batch,
    offsets: Buffer,
    other: Buffer | None,
    table: Buffer | None,
    n: Value,
    slot: Value,
    streams: bool,
    out: Buffer,
) -> None:
    tile, slope = batch.tile(number), slot.equals(n - 1).to(n.dtype)
    members = Buffer.local(signatures.MOST_MEMBERS, n.dtype)
    rise = constant(list(range(_LANES))) * slope

    def in_runs(s: Value, top: Value, bottom: Value) -> None:
        """Within a run, only the last member changes."""
        with when(top < bottom):
            begin, rank, row = offsets[s], top - batch.offsets[s], Variable(top)
            end = (offsets if other is None else other)[s + 1]
            if other is None:
                _combination(members, n, begin, end, rank)
            else:
                members[0] = begin + rank // (end - other[s])
                members[1] = other[s] + rank % (end - other[s])
            for _ in loop_while(lambda: row.value < bottom):
                run, first = minimum(end - members[n - 1], bottom - row.value), members[slot]
                for i in loop(0, run, _LANES, once=True):
                    out.store(row.value + i, rise + (first + i * slope))
                row.value += run
                if other is None:
                    _advance(members, n, end)
                else:
                    members[0], members[1] = members[0] + 1, other[s]

    def listed(table: Buffer, s: Value, top: Value, bottom: Value) -> None:
        shift, end = table.size - _LANES - batch.offsets[s + 1], offsets[s + 1]
        for row in loop(top, bottom, _LANES, once=True):
            out.store(row, end - table.get(row + shift, _LANES).to(end.dtype))

    with writing(out, tile.top, tile.bottom, _LANES, streams) as out:
        for piece in batch.pieces(tile):
            if table is None:
                in_runs(*piece)
            else:
                few = batch.length(piece[0]) <= table.size - _LANES
                choose(few, partial(listed, table, *piece), partial(in_runs, *piece), likely=True)


def _combination(members: Buffer, n: Value, begin: Value, end: Value, rank: Value) -> None:
    """Counted from the end, each member is the greatest that the later combinations allow."""
    for k in loop(0, n, once=True):
        members[k] = begin + k
    with when(rank > 0, likely=False):
        later = Variable(_ways(end - begin, n) - 1 - rank)
        for k in loop(0, n):
            found = tiles.last_where(end - begin, lambda c: _ways(c, n - k) <= later.value)  # noqa: B023
            members[k] = end - 1 - found
            later.value -= _ways(found, n - k)


def _advance(members: Buffer, n: Value, end: Value) -> None:
    """To the first combination of the next run: the last member that can rise does so."""
    k = Variable(maximum(n - 2, 0))
    for _ in loop_while(lambda: (k.value > 0) & (members[k.value] >= end - n + k.value)):
        k.value -= 1
    first = members[k.value] + 1 - k.value
    for j in loop(k.value, n, once=True):
        members[j] = first + j
