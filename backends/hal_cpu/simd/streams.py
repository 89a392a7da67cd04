"""Writing a large output past the caches.

An ordinary store first reads its cache line from memory. A non-temporal one does not, and is twice
as fast, but only for whole, aligned lines. So stores gather on the stack, and leave from there.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from hal_cpu.simd.control import Variable, loop, when
from hal_cpu.simd.memory import BYTE, CACHE_LINE, Buffer, Index
from hal_cpu.simd.values import Target, Value, as_value, maximum, minimum

# Small enough for the processor to compute on while it drains.
_CHUNK = 1024


@contextmanager
def writing(out: Buffer, start: Value, stop: Value, lanes: int, streams: bool) -> Iterator[Buffer]:
    """`out`, for stores of up to `lanes` that fill it from `start` to `stop`, and spill nowhere.

    No store may begin before the last one's beginning, nor after its end.
    """
    if streams:
        stream = _Stream(out, start, stop, lanes)
        yield stream
        stream.close()
    else:
        yield out.until(stop)


class _Stream(Buffer):
    def __init__(self, out: Buffer, start: Value, stop: Value, lanes: int) -> None:
        super().__init__(out._pointer, stop, out.stored)
        self._itemsize = out.stored.itemsize
        self._target = out.view(BYTE, 0)
        self._start = start * self._itemsize
        self._reach = 1 << (lanes * self._itemsize - 1).bit_length()
        # Within one page: a store across two costs as much as a whole chunk of others.
        self._stage = Buffer.local(_CHUNK + self._reach, BYTE, alignment=2 * _CHUNK)
        # The byte of the output that the stage begins with. It begins a cache line, too.
        self._origin = Variable(self._start - self._target.address(self._start) % CACHE_LINE)

    def put(self, index: Index, value: Value) -> None:
        position = as_value(index) * self._itemsize
        following = self._origin.value + _CHUNK
        with when(position >= following, likely=False):
            self._send(following)
            self._stage.put(0, self._stage.get(_CHUNK, self._reach))
            self._origin.value = following
        self._stage.view(self.stored, position - self._origin.value).put(0, value)

    store = put

    def close(self) -> None:
        stop = self.size * self._itemsize
        sent = self._send(stop - self._target.address(stop) % CACHE_LINE)
        self._copy(sent, stop)
        Target.builder.fence("seq_cst")  # nothing else orders non-temporal stores

    def _send(self, stop: Value) -> Value:
        """Write the stage's lines before `stop`. Gives the first byte that is left."""
        origin = self._origin.value
        first = Variable(origin)
        with when(origin < self._start, likely=False):  # this line is partly another thread's
            first.value = origin + CACHE_LINE
            self._copy(self._start, minimum(first.value, self.size * self._itemsize))
        for i in loop(first.value, stop, CACHE_LINE):
            self._target.put_past_cache(i, self._stage.get(i - origin, CACHE_LINE))
        return maximum(first.value, stop)

    def _copy(self, start: Value, stop: Value) -> None:
        self._target.copy(start, self._stage, start - self._origin.value, stop - start)
