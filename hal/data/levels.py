"""Making a level of a LoD from the host's offsets or lengths: its copy, and its check."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from hal.data.indices import PIECE, Indices, Int64s, in_pieces, offsets_of
from hal.data.integers import bad_offset, greatest_count, vector
from hal.discovery import table
from hal.dtypes import INT64, UINT64
from hal.errors import LoDError
from hal.queues.timeline import all_queues
from hal.runtime.allocating import pooled_array
from hal.runtime.place import HOST, Place
from hal.transfers.constants import prefers_lengths

# From 32 MiB on, malloc maps fresh pages every time, which takes longer than filling them.
_POOLED = 4 << 20
_FEW = 1 << 13  # malloc keeps the pages of so many lengths, and may give more back at each call
_MANY = 1 << 15  # for fewer offsets, NumPy is done before the CPU's kernel has been called
_NARROWED = 1 << 18  # from so many lengths, a device adds them up sooner than it gets the offsets
_COMPILE_AFTER = 1 << 26  # offsets in such LoDs
_COPY = table.Builtin("copy_offsets")

_copied = 0  # by this process


def checked_lengths(data: Any, what: str) -> Indices:
    """The level of these `counts`."""
    lengths = vector(data, what, LoDError)
    longest = greatest_count(lengths, what, LoDError)
    return Indices(offsets_of(lengths), longest)


def checked_offsets(data: Any, level: int) -> Indices:
    """A copy of one level, which starts at 0 and never decreases."""
    what = f"LoD level {level}"
    source = vector(data, what, LoDError)
    if not len(source):
        raise LoDError(f"{what} has no offsets; a level of no sequences is [0]")
    offsets = _room_for(len(source))
    if len(source) >= _MANY and (found := _copy_by_kernel(source, offsets)):
        longest, narrow = found
    else:
        longest, narrow = (_copy if len(source) <= _FEW else _copy_many)(source, offsets), None
    if offsets.item(0):
        raise bad_offset(level, 0, offsets[0], 0)
    # Great lengths may also have wrapped around.
    if longest * len(offsets) >= 2**63 and (falls := offsets[1:] < offsets[:-1]).any():
        position = int(falls.argmax()) + 1
        raise bad_offset(level, position, offsets[position], offsets[position - 1])
    if offsets.base is not None:
        offsets.base.flags.writeable = False  # or a view could be made writable again
    return Indices(offsets, longest, narrow)


def _copy(source: NDArray[Any], offsets: Int64s) -> int:
    """Gives the greatest length. They are seen as unsigned, so a fall is above all others."""
    offsets[:] = source
    lengths = (offsets[1:] - offsets[:-1]).view(UINT64)
    return lengths.item(lengths.argmax()) if len(lengths) else 0  # `max` takes 1 µs more


def _copy_many(source: NDArray[Any], offsets: Int64s) -> int:
    count, found, starts = len(source), [], []

    # Pieces do not overlap: an offset that was copied again could differ from the checked one.
    def copy_piece(piece: slice) -> None:
        found.append(_copy(source[piece], offsets[piece]))
        starts.append(piece.start)

    if count < 2 * PIECE:  # too few for threads
        for start in range(0, count, _FEW):
            copy_piece(slice(start, start + _FEW))
    else:
        in_pieces(count, copy_piece)
    seams = ((offsets.item(i) - offsets.item(i - 1)) % 2**64 for i in starts if i)
    return max([*found, *seams])


def _copy_by_kernel(source: NDArray[Any], offsets: Int64s) -> tuple[int, Any] | None:
    """The greatest length, and all of them in few bytes if a device may want them so.

    The CPU's kernel takes one pass where NumPy takes three, but each variant 0.2 s to compile.
    """
    global _copied
    _copied += len(source)
    kernel = _copied > _COMPILE_AFTER and table.find(_COPY, Place(HOST).backend, None, None)
    if not kernel:
        return None
    source = np.ascontiguousarray(source, np.int32 if source.dtype == np.int32 else INT64)
    narrow = _room_for_lengths(source)
    longest: Any = kernel.task.function(Place(HOST).context, source, offsets, narrow)
    if longest is None:
        return None
    return longest, None if narrow is None or longest >> 8 * narrow.itemsize else narrow


def _room_for_lengths(source: NDArray[Any]) -> NDArray[Any] | None:
    """The longest is not known yet. It is seldom eight times the mean."""
    count = len(source) - 1
    if count < _NARROWED or not any(prefers_lengths(queue.place) for queue in all_queues):
        return None
    likely = 8 * source.item(-1) // count
    return np.empty(count, np.min_scalar_type(likely)) if 0 <= likely < 1 << 16 else None


def _room_for(count: int) -> Int64s:
    if count < _POOLED:
        return np.empty(count, np.int64)
    return pooled_array((count,), INT64)
