"""Copying and checking the offsets of a new LoD, in one pass."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hal.plugin import parallel_for
from hal_cpu.simd import Buffer, Value, Variable, constant, forks, loop, maximum
from hal_cpu.simd.standalone import standalone
from hal_cpu.simd.values import INT64, DType

_PIECE = 1 << 17  # offsets, which take longer than waking a thread
_MOST_PIECES = 16
_LANES = 32  # several registers, as each turn waits for the variables of the one before
_AHEAD = 256  # offsets; the processor's own prefetch stops at every page

_built: dict[tuple[DType, DType | None], Callable[..., None]] = {}


def copy_offsets(
    context: object, source: NDArray[Any], target: NDArray[Any], narrow: NDArray[Any] | None
) -> int | None:
    variant = source.dtype, None if narrow is None else narrow.dtype
    if (copy := _built.get(variant)) is None:
        if forks.is_child():  # a thread of the parent's may have held LLVM's lock
            return None
        copy = _built[variant] = _compile(*variant)
    count, item = len(source) - 1, source.itemsize
    pieces = min(max(count // _PIECE, 1), _MOST_PIECES)
    edges = [i * count // pieces for i in range(pieces + 1)]
    found = np.empty((pieces, _LANES), np.uint64)
    start, to, results = source.ctypes.data, target.ctypes.data, found.ctypes.data
    lengths, each = (0, 0) if narrow is None else (narrow.ctypes.data, narrow.itemsize)

    def copy_piece(i: int) -> None:
        first, last = edges[i : i + 2]
        copy(
            start + item * first,
            to + 8 * first,
            lengths + each * first,
            last - first,
            results + 8 * _LANES * i,
        )

    # Each offset is read once, so the copy is what is checked even if the source changes.
    for edge in edges:
        target[edge] = source[edge]
    parallel_for(pieces, copy_piece)
    return int(found.max())


def _compile(dtype: DType, narrow: DType | None) -> Callable[..., None]:
    def copy(start: Value, to: Value, cast_to: Value, count: Value, result: Value) -> None:
        """The offsets of `count` sequences, of which the first and the last are there already."""
        source, target = Buffer.at(start, count, dtype), Buffer.at(to, count + 1, INT64)
        greatest = Variable(constant([0] * _LANES, np.uint64))

        def note(i: Value, begins: Value, ends: Value) -> None:
            if narrow is not None:
                Buffer.at(cast_to, count, narrow).put(i, (ends - begins).to(narrow))
            # Seen as unsigned, a fall is above all lengths. Only a negative offset could wrap.
            lengths = (ends - begins | ends & -(1 << 63)).view(np.uint64)
            greatest.value = maximum(greatest.value, lengths.repeat(_LANES))

        earlier, whole = Variable(target[0].repeat(_LANES)), maximum(count - 1, 0) & -_LANES
        for i in loop(0, whole, _LANES):
            source.prefetch(i + _AHEAD, _LANES)
            target.put(i + 1, ends := source.get(i + 1, _LANES).to(INT64))
            note(i, earlier.value.pick(range(_LANES - 1, 2 * _LANES - 1), ends), ends)
            earlier.value = ends
        for i in loop(whole + 1, count):
            target[i] = source[i].to(INT64)
        for i in loop(whole, count):
            note(i, target[i], target[i + 1])
        Buffer.at(result, constant(_LANES), np.dtype(np.uint64)).put(0, greatest.value)

    return standalone(copy)
