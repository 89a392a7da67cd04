"""Parquet and Arrow files: reading some fields of one in small batches, and writing a column."""

from __future__ import annotations

import mmap
import os
import re
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import Any, BinaryIO

from hal.data.tensor import Tensor
from hal.errors import FormatError
from hal.interop import messages
from hal.interop.arrow import to_arrow
from hal.interop.fields import Leaf, leaves_of, project, pyarrow
from hal.interop.messages import FILE_MAGIC

Batches = Generator[list[Any], None, None]
"""For each batch of a file's rows, a validated array for each leaf that was asked for."""

DEFAULT_COLUMN = "values"
_MAGIC = {b"PAR1": "parquet", FILE_MAGIC: "arrow", b"\xff\xff\xff\xff": "arrow"}
_CODECS = {b"\x28\xb5\x2f\xfd": "zstd", b"\x04\x22\x4d\x18": "lz4"}  # by how a frame begins
_PIECE = 1 << 20
# Parquet's reader takes up to 30 bytes for a value of any size, so it gets few at a time.
_BATCH_VALUES = 1 << 17
_MAX_NESTING = {"Parquet": 49, "Arrow": 63}  # pyarrow writes deeper Parquet, but cannot read it


def format_by_content(path: str) -> str | None:
    with open(path, "rb") as file:
        start = file.read(len(FILE_MAGIC))
    return next((format for magic, format in _MAGIC.items() if start.startswith(magic)), None)


def read_schema(path: str, format: str) -> tuple[Any, list[Leaf]]:
    with _opened(path, format) as source:
        parquet = format == "parquet"
        schema = _parquet_file(source).schema_arrow if parquet else _arrow_schema(source)
        return schema, leaves_of(schema)


def read_batches(path: str, format: str, leaves: Sequence[Leaf], wanted: Sequence[Leaf]) -> Batches:
    """`wanted` are some of `leaves`, which are all that the file has."""
    with _opened(path, format) as source:
        if format == "parquet":
            yield from _parquet_batches(source, leaves, wanted)
        else:
            yield from _arrow_batches(source, _mapped(path), leaves, wanted)


def _check_unchanged(schema: Any, leaves: Sequence[Leaf]) -> None:
    """All parts' schemas are read before any rows, and no file stays open in between."""
    if leaves_of(schema) != leaves:
        raise pyarrow().ArrowInvalid("it was replaced during the load")


def _parquet_file(source: Any) -> Any:
    import pyarrow.parquet as pq

    # Without these, all of a row group's column is held while its pages are decoded.
    return pq.ParquetFile(
        source, buffer_size=_PIECE, pre_buffer=False, page_checksum_verification=True
    )


def _parquet_batches(source: Any, leaves: Sequence[Leaf], wanted: Sequence[Leaf]) -> Batches:
    pa, file = pyarrow(), _parquet_file(source)
    _check_unchanged(file.schema_arrow, leaves)
    groups = [file.metadata.row_group(i) for i in range(file.num_row_groups)]
    # Some writers leave the total at 0.
    if file.metadata.num_rows not in (0, sum(group.num_rows for group in groups)):
        raise pa.ArrowInvalid("its row groups do not add up to its rows")
    if any(group.num_columns != len(leaves) for group in groups):
        raise pa.ArrowInvalid("a row group does not have the columns of its schema")
    needed = {leaf.names[: leaf.whole] for leaf in wanted}
    numbers = [i for i, leaf in enumerate(leaves) if leaf.names[: leaf.whole] in needed]
    paths = [file.schema.column(i).path for i in numbers]
    for number, group in enumerate(groups):
        read = partial(file.iter_batches, row_groups=[number], columns=paths, use_threads=False)
        left = group.num_rows
        # A damaged column's metadata makes a read raise, but `group.column` end the process.
        batches = list(islice(read(1), 1))
        if batches and left != 1:  # or it has all, and a giant row is not decoded twice
            values = max(group.column(i).num_values for i in numbers)
            batches = read(max(left * _BATCH_VALUES // max(values, left, 1), 1))
        for batch in batches:
            left -= len(batch)
            yield _taken(batch, wanted)
        if left:
            raise pa.ArrowInvalid(f"row group {number} does not have the rows that it states")


def _mapped(path: str) -> mmap.mmap:
    with open(path, "rb") as file:  # pyarrow 18 does not give out its descriptor
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def _arrow_schema(source: Any, native: bool = True) -> Any:
    ipc = pyarrow().ipc
    is_file = source.read_at(len(FILE_MAGIC), 0) == FILE_MAGIC
    source.seek(0)
    options = ipc.IpcReadOptions(ensure_native_endian=native)
    return (ipc.open_file if is_file else ipc.open_stream)(source, options=options).schema


def _arrow_batches(
    source: Any, data: mmap.mmap, leaves: Sequence[Leaf], wanted: Sequence[Leaf]
) -> Batches:
    """In a mapping, other fields are not touched."""
    pa = pyarrow()
    stream = pa.BufferReader(mapped := pa.py_buffer(data))
    _check_unchanged(schema := _arrow_schema(pa.BufferReader(mapped)), leaves)
    selection = messages.Selection(schema, {leaf.path for leaf in wanted})
    some = pa.ipc.IpcReadOptions(included_fields=sorted({leaf.column for leaf in wanted}))
    # Only Arrow's own readers swap bytes. Schemas of two byte orders differ.
    if selection.possible and schema == _arrow_schema(pa.BufferReader(mapped), native=False):
        batches = map(selection.read, messages.batches(mapped, stream))
    elif messages.is_file(mapped):
        first = islice(messages.batches(mapped, stream), 1)
        old = any(message.metadata_version < pa.ipc.MetadataVersion.V5 for message in first)
        # Told to select in an old file, this reader misplaces the buffers behind a union.
        file = pa.ipc.open_file(mapped) if old else pa.ipc.open_file(source, options=some)
        batches = map(file.get_batch, range(file.num_record_batches))
    else:
        batches = pa.ipc.open_stream(stream, options=some)
    for arrays in map(partial(_taken, wanted=wanted), batches):
        count, nbytes = len(arrays[0]), max(array.get_total_buffer_size() for array in arrays)
        step = max(count * 4 * _PIECE // max(nbytes, 1), 1)
        if step < count:
            pa.default_memory_pool().release_unused()
        for start in range(0, count, step):
            data.madvise(mmap.MADV_DONTNEED)  # or all that was read would count as ours
            yield [array.slice(start, step) for array in arrays]
    if not messages.is_file(mapped) and re.compile(b"[^\0]").search(data, stream.tell()):
        raise pa.ArrowInvalid(f"its stream ends at byte {stream.tell()}, but more data follows")


def _taken(batch: Any, wanted: Sequence[Leaf]) -> list[Any]:
    arrays = []
    for leaf in wanted:
        column = batch.column(leaf.path[0])
        column.validate()  # the buffers' sizes
        arrays.append(_validated(project(column, leaf.path[1:])))
    return arrays


def _validated(array: Any) -> Any:
    array.validate(full=True)  # Arrow trusts a file's offsets unless it is asked
    return array


def write_parquet(tensor: Tensor, file: BinaryIO, column: str, gzip: bool) -> None:
    table = _table(tensor, column, "Parquet")
    if 0 in tensor.shape[1:]:
        raise ValueError(f"Parquet cannot hold the empty rows of shape {tensor.shape}; use .arrow")
    import pyarrow.parquet as pq

    pq.write_table(table, file, compression="gzip" if gzip else "snappy", write_page_checksum=True)


def write_arrow(tensor: Tensor, file: BinaryIO, column: str, stream: bool) -> None:
    table, ipc = _table(tensor, column, "Arrow"), pyarrow().ipc
    start = ipc.new_stream if stream else ipc.new_file
    with start(file, table.schema, options=ipc.IpcWriteOptions(allow_64bit=True)) as writer:
        writer.write_table(table)


def _table(tensor: Tensor, column: str, what: str) -> Any:
    depth = len(tensor.lod) + tensor.ndim - 1
    if depth > _MAX_NESTING[what]:
        raise ValueError(
            f"the tensor's LoD levels and row axes nest {depth} deep, and {what} files hold "
            f"{_MAX_NESTING[what]}; use .pdtensor"
        )
    return pyarrow().table({column: to_arrow(tensor)})


@contextmanager
def _opened(path: str, format: str) -> Iterator[Any]:
    pa = pyarrow()
    # Whether the file's data bears out an allocation that failed.
    needs = _parquet_needs if format == "parquet" else _arrow_needs
    open(path, "rb").close()  # Python's errors tell a missing file from a forbidden one
    with pa.OSFile(os.fsencode(path)) as source:
        try:
            try:
                yield source
            except pa.ArrowMemoryError as error:
                asked = re.search(r"alloc of size (\d+)", str(error))
                if asked and (
                    int(asked[1]) <= source.size() + _PIECE or needs(path, int(asked[1]))
                ):
                    raise
                raise pa.ArrowInvalid(f"it states a size that its data lacks ({error})") from None
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            if isinstance(error, MemoryError) or getattr(error, "errno", None):
                raise
            other, why = format_by_content(path), str(error)
            if other not in (None, format):
                why = f"it begins as another format does; pass format={other!r}"
            raise FormatError(f"cannot read {path!r} as {format.title()}: {why}") from None


def _arrow_needs(path: str, nbytes: int) -> bool:
    """Arrow allocates the size that stands before a compressed frame, rounded up to 64 bytes."""
    pa = pyarrow()
    data = _mapped(path)
    for frame in re.finditer(b"|".join(map(re.escape, _CODECS)), data):
        left = int.from_bytes(data[frame.start() - 8 : frame.start()], "little")
        if nbytes - 64 < left <= nbytes:
            stream = pa.input_stream(pa.py_buffer(data)[frame.start() :], _CODECS[frame[0]])
            while left and (piece := stream.read_buffer(min(left, _PIECE))):
                left -= len(piece)
            return not left
    return False


def _parquet_needs(path: str, nbytes: int) -> bool:
    """Counts what the pages decode to. While it is read, a bit can take 8 bytes."""
    import pyarrow.parquet as pq

    file, found = pq.ParquetFile(pyarrow().OSFile(os.fsencode(path))), 0
    try:
        return any(
            (found := found + 64 * batch.nbytes) >= nbytes for batch in file.iter_batches(1024)
        )
    except MemoryError:  # for one page or batch, which the footer bounds
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        chunks = [group.column(i) for group in groups for i in range(group.num_columns)]
        return nbytes <= sum(2 * c.total_uncompressed_size + 32 * c.num_values for c in chunks)
