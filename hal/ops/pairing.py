"""Operators that number tuples of rows."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np

from hal.data.lod import LoD, levels_of, with_innermost
from hal.data.snapshots import inherit
from hal.data.tensor import Tensor
from hal.dtypes import INT64
from hal.errors import LoDError
from hal.kernels.signatures import MOST_MEMBERS
from hal.ops import counting, unseen
from hal.ops.batch import Batch, offsets
from hal.ops.call import Call
from hal.ops.record import Operator, Result

__all__ = ["sequence_combinations", "sequence_product"]


def sequence_combinations(x: Tensor, n: int = 2) -> tuple[Tensor, ...]:
    """Every choice of `n` rows of one sequence, as `n` tensors of row numbers. Waits.

    >>> [t.tolist() for t in hal.ops.sequence_combinations(hal.ragged([[7, 7, 7], [7]]))]
    [[[0, 0, 1], []], [[1, 2, 2], []]]
    """
    call = Call("sequence_combinations", x)
    level, n = call.innermost(x.lod), _members(call.integer(n, "n", -(2**62)))
    edges = counting.offsets(call, *counting.bounds(call, level), "combinations", n)
    return _tuples(call, level.on(call.place), None, edges, n)


def _members(n: int) -> int:
    if not 1 <= n <= MOST_MEMBERS:
        raise ValueError(f"sequence_combinations: n is {n}, and must be from 1 to {MOST_MEMBERS}")
    return n


def sequence_product(x: Tensor, y: Tensor) -> tuple[Tensor, ...]:
    """Every pair of a row of `x` and one of the same sequence of `y`, as row numbers. Waits.

    >>> x, y = hal.ragged([[7, 7], [7]]), hal.ragged([[7, 7], []])
    >>> [t.tolist() for t in hal.ops.sequence_product(x, y)]
    [[[0, 0, 1, 1], []], [[0, 1, 0, 1], []]]
    """
    call = Call("sequence_product", x)
    call.other(y, "y")
    its, level = call.innermost(y.lod, "y"), call.innermost(x.lod)
    if len(x.lod) != len(y.lod):
        raise LoDError(
            f"sequence_product: x has {len(x.lod)} LoD levels and y has {len(y.lod)}, and they "
            "must have the same outer levels"
        )
    error = partial(
        LoDError,
        f"sequence_product: x ({x.lod.count()} sequences) and y ({y.lod.count()}) must have as "
        "many sequences, and the same outer levels",
    )
    if x.lod.count() != y.lod.count():
        raise error()
    other = its.on(call.place)
    edges = counting.offsets(call, *counting.bounds(call, level), "product", other=other)
    for a, b in zip(levels_of(x.lod)[:-1], levels_of(y.lod), strict=False):
        if check := unseen.compare(call, a, b, error):
            inherit(call.context, edges, check.tensor)
    return _tuples(call, level.on(call.place), other, edges, 2)


def _tuples(
    call: Call, sequences: Tensor, other: Tensor | None, edges: Tensor, n: int
) -> tuple[Tensor, ...]:
    level = counting.awaited(call, edges)
    lod: LoD = with_innermost(call.x.lod, level)
    call.must_fit(8 * n * lod.rows)
    results = [call.new((lod.rows,), lod, INT64) for _ in range(n)]
    for slot, out in enumerate(results):
        call.run("number_tuples", sequences, other, level.on(call.place), n, slot, out)
    return tuple(results)


def _numbers(x: Any, n: int) -> tuple[Result, ...]:
    return (Result((None,), INT64, x.lod, "new", x.lod.count()),) * n


def _ranges(x: Batch) -> list[range]:
    return [range(span.start, span.stop) for span in x.spans()]


def _columns(x: Batch, sequences: Iterable[Iterable[Any]], n: int) -> tuple[Batch, ...]:
    lists = [list(tuples) for tuples in sequences]
    table = np.array([*itertools.chain(*lists)], np.int64).reshape(-1, n)
    return tuple(
        Batch(column.copy(), [*x.lod[:-1], offsets(map(len, lists))]) for column in table.T
    )


def _shortened(x: Batch, lengths: Any) -> Batch:
    lod = [*x.lod[:-1], offsets(lengths)]
    return Batch(x.values[: lod[-1][-1]], lod)


def _choices(t: Any, x: Batch) -> list[tuple[Any, ...]]:
    """With lengths so limited that the tuples are about as many as the rows were."""
    n, lengths = (2, 3, 2, 1, 4)[t.turn % 5], np.diff(x.lod[-1])
    return [(_shortened(x, np.minimum(lengths, np.ceil((n * lengths) ** (1 / n)))), n)]


def _factors(t: Any, x: Batch) -> list[tuple[Any, ...]]:
    lengths = np.diff(x.lod[-1])
    roots = np.ceil(lengths**0.5).astype(np.int64)
    return [(_shortened(x, roots), _shortened(x, t.random.integers(roots // 2, roots + 1)))]


Operator(
    sequence_combinations,
    tensors="x",
    ragged="x",
    unread="x",
    counts_results="n",
    result=lambda a: _numbers(a.x, _members(a.n)),
    reference=lambda a: _columns(a.x, (itertools.combinations(r, a.n) for r in _ranges(a.x)), a.n),
    samples=_choices,
    cases="float32-vector-depth2",
)
Operator(
    sequence_product,
    tensors="x y",
    ragged="x",
    unread="x y",
    apart="x y",
    result=lambda a: _numbers(a.x, 2),
    reference=lambda a: _columns(a.x, map(itertools.product, _ranges(a.x), _ranges(a.y)), 2),
    samples=_factors,
    cases="float32-vector-depth2",
)
