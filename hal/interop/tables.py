"""One column of a Parquet or Arrow file."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

from hal.data.tensor import Tensor
from hal.errors import FormatError
from hal.interop.arrow import is_list, pyarrow, to_arrow

DEFAULT_COLUMN = "values"
_FILE_MAGIC = b"ARROW1"
_MAX_NESTING = {"Parquet": 49, "Arrow": 63}  # pyarrow writes deeper Parquet, but cannot read it


def read_parquet(path: str, column: str | None) -> Any:
    with _opened(path, "Parquet") as source:
        import pyarrow.parquet as pq

        file = pq.ParquetFile(source, page_checksum_verification=True)
        schema = file.schema_arrow
        name = schema.names[_choose(schema, column, path)]
        return _validated(file.read([name]).column(name))


def read_arrow(path: str, column: str | None) -> Any:
    ipc = pyarrow().ipc
    with _opened(path, "Arrow") as source:
        # Both of Arrow's layouts go by this suffix.
        start = ipc.open_file if source.read_at(6, 0) == _FILE_MAGIC else ipc.open_stream
        source.seek(0)
        options = ipc.IpcReadOptions(included_fields=[_choose(start(source).schema, column, path)])
        source.seek(0)
        return _validated(start(source, options=options).read_all().column(0))


def write_parquet(tensor: Tensor, file: BinaryIO, column: str) -> None:
    table = _table(tensor, column, "Parquet")
    if 0 in tensor.shape[1:]:
        raise ValueError(f"Parquet cannot hold the empty rows of shape {tensor.shape}; use .arrow")
    import pyarrow.parquet as pq

    pq.write_table(table, file, write_page_checksum=True)


def write_arrow(tensor: Tensor, file: BinaryIO, column: str) -> None:
    table = _table(tensor, column, "Arrow")
    with pyarrow().ipc.new_file(file, table.schema) as writer:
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
def _opened(path: str, what: str) -> Iterator[Any]:
    pa = pyarrow()
    open(path, "rb").close()  # Python's errors tell a missing file from a forbidden one
    with pa.OSFile(os.fsencode(path)) as source:
        try:
            yield source
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            if isinstance(error, MemoryError) or getattr(error, "errno", None):
                raise
            raise FormatError(f"cannot read {path!r} as {what}: {error}") from None


def _choose(schema: Any, column: str | None, path: str) -> int:
    names = schema.names
    if column is None:
        fits = [i for i, field in enumerate(schema) if is_list(field.type)]
        what, fits = ("list columns", fits) if fits else ("columns", [*range(len(names))])
        if len(fits) != 1:
            listed = [names[i] for i in fits]
            raise ValueError(f"{path!r} has the {what} {listed}; name one with column=")
        column = names[fits[0]]
    if names.count(column) != 1:
        raise ValueError(
            f"{path!r} has {names.count(column) or 'no'} columns named {column!r}; it has {names}"
        )
    return int(names.index(column))


def _validated(column: Any) -> Any:
    column.validate(full=True)  # Arrow trusts a file's offsets unless it is asked
    return column
