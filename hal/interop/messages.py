"""Reading some fields of an Arrow file. Arrow's own reader selects only whole columns.

A batch's message lists a node for each field and then the fields' buffers, both depth first. With
the others struck from both lists, Arrow unpacks and checks just what is left. Messages and footers
are flatbuffers, as in Message.fbs and File.fbs of Arrow's format. Arrow verifies each one first.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hal.interop.fields import list_of, pyarrow

FILE_MAGIC = b"ARROW1"
_Path = tuple[str, ...]


class Selection:
    """The fields at some stored paths, with the lists and structs around them."""

    def __init__(self, schema: Any, paths: Collection[_Path]) -> None:
        self._paths = paths
        self._kept: list[bool] = []  # for each node
        self._buffers: list[int] = []
        self._views: list[int] = []  # nodes whose further buffers each batch counts for itself
        self._bare: list[int] = []  # nodes with a buffer for nulls only before version 5
        self.possible = True
        self._schema = pyarrow().schema(self._fields(schema, ()))

    def _fields(self, fields: Any, above: _Path) -> list[tuple[str, Any]]:
        pruned = [(field.name, self._pruned(field.type, (*above, field.name))) for field in fields]
        return [(name, kind) for name, kind in pruned if kind is not None]

    def _pruned(self, kind: Any, path: _Path) -> Any:
        """Notes the nodes of a type, and gives what is wanted of it, or None."""
        pa = pyarrow()
        while isinstance(kind, pa.BaseExtensionType):
            kind = kind.storage_type
        node = len(self._kept)
        self._kept.append(False)
        bare = isinstance(kind, pa.UnionType | pa.RunEndEncodedType)
        self._buffers.append(kind.num_buffers - (bare or kind == pa.null()))
        if kind in (pa.string_view(), pa.binary_view()):
            self._views.append(node)
        left = None
        if bare:  # no tensor comes of these
            self._bare.append(node)
            self._fields(map(kind.field, range(kind.num_fields)), path)
        elif isinstance(kind, pa.DictionaryType):  # its values come in messages of their own
            self.possible &= all(wanted[: len(path)] != path for wanted in self._paths)
        elif isinstance(kind, pa.StructType):
            left = pa.struct(fields) if (fields := self._fields(kind, path)) else None
        elif kind.num_fields:
            items = self._pruned(kind.field(0).type, path)
            left = None if items is None else list_of(items, kind)
        elif path in self._paths:
            left = kind
        self._kept[node] = left is not None
        return left

    def read(self, message: Any) -> Any:
        pa, metadata = pyarrow(), bytearray(message.metadata)
        header = _field(metadata, 0, 2)  # Message.header, a RecordBatch
        buffers = np.array(self._buffers)
        further = _vector(metadata, _field(metadata, header, 4), 1)[:, 0]
        if len(further) != len(self._views) or not np.all((further >= 0) & (further < 1 << 31)):
            raise pa.ArrowInvalid("a batch does not count the buffers of its views")
        buffers[self._views] += further
        buffers[self._bare] += message.metadata_version < pa.ipc.MetadataVersion.V5
        _keep(metadata, _field(metadata, header, 1), self._kept, np.ones_like(buffers))
        _keep(metadata, _field(metadata, header, 2), self._kept, buffers)
        framed = b"\xff" * 4 + len(metadata).to_bytes(4, "little") + metadata
        pieces = pa.PythonFile(_Pieces(pa.py_buffer(framed), message.body), "r")
        return pa.ipc.read_record_batch(pa.ipc.read_message(pieces), self._schema)


class _Pieces:
    """A file of several buffers, which gives out their memory without a copy."""

    closed = False

    def __init__(self, *buffers: Any) -> None:
        self._left = [buffer for buffer in buffers if buffer]

    def read(self, nbytes: int) -> Any:
        if not self._left:
            return b""
        first = self._left.pop(0)
        if nbytes < len(first):
            self._left.insert(0, first[nbytes:])
        return first[:nbytes]


def is_file(data: Any) -> bool:
    """Or else a stream, which has no footer."""
    return bytes(data[: len(FILE_MAGIC)]) == FILE_MAGIC


def batches(data: Any, stream: Any) -> Iterator[Any]:
    """The message of each batch in a buffer that Arrow has opened. `stream` reads that buffer."""
    pa = pyarrow()
    if not is_file(data):
        messages = (m for m in pa.ipc.MessageReader.open_stream(stream) if m.type != "dictionary")
        next(messages)  # the schema
    else:
        blocks = _vector(data, _field(data, _footer(data), 3), 3)  # Footer.recordBatches
        messages = (_message_at(data, int(start)) for start in blocks[:, 0])
    for message in messages:
        if message.type != "record batch" or not _field(message.metadata, 0, 2):
            raise pa.ArrowInvalid(f"it has a {message.type} where a batch must be")
        yield message


def _message_at(data: Any, start: int) -> Any:
    pa = pyarrow()
    try:
        if 0 <= start < len(data):
            return pa.ipc.read_message(data[start:])
    except EOFError:
        pass
    raise pa.ArrowInvalid(f"its footer names a batch at byte {start}, where there is none")


def _footer(data: Any) -> int:
    end = len(data) - len(FILE_MAGIC) - 4
    return end - _number(data, end)


def _number(data: Any, at: int, nbytes: int = 4) -> int:
    return int.from_bytes(data[at : at + nbytes], "little", signed=True)


def _field(data: Any, pointer: int, index: int) -> int:
    """Where a field lies of the table that `pointer` leads to, or 0 if it is left out."""
    table = pointer + _number(data, pointer)
    slots, slot = table - _number(data, table), 4 + 2 * index
    offset = _number(data, slots + slot, 2) if slot < _number(data, slots, 2) else 0
    return offset and table + offset


def _vector(data: Any, pointer: int, words: int) -> NDArray[np.int64]:
    """A view of the items that `pointer` leads to, each of so many 64-bit words."""
    if not pointer:
        return np.empty((0, words), np.int64)
    start = pointer + _number(data, pointer)
    return np.frombuffer(data, np.int64, _number(data, start) * words, start + 4).reshape(-1, words)


def _keep(data: bytearray, pointer: int, kept: list[bool], counts: NDArray[Any]) -> None:
    """Shorten a vector in which each node has so many items."""
    items = _vector(data, pointer, 2)
    if not pointer or len(items) != counts.sum():
        raise pyarrow().ArrowInvalid("a batch does not have the fields of its schema")
    left, start = items[np.repeat(kept, counts)], pointer + _number(data, pointer)
    items[: len(left)] = left
    data[start : start + 4] = len(left).to_bytes(4, "little")
