"""Loading and saving tensors, in the format that a file's suffix or the caller names."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import Any, overload

from hal.data.creation import with_depth
from hal.data.tensor import Tensor
from hal.interop import paddle, parts, tables
from hal.interop.columns import Options, check_name, options_by_name
from hal.replacing import replacing
from hal.runtime.inventory import as_place
from hal.runtime.place import Place

_PADDLE = ".pdtensor"
_FORMATS = ("parquet", "arrow", "paddle")


@overload
def load(
    path: str | os.PathLike[str],
    place: Place | str | None = None,
    column: str | None = None,
    nulls: str = "error",
    *,
    columns: None = None,
    fill: Any = None,
    depth: int | None = None,
    format: str | None = None,
) -> Tensor: ...


@overload
def load(
    path: str | os.PathLike[str],
    place: Place | str | None = None,
    column: None = None,
    nulls: str = "error",
    *,
    columns: Iterable[str],
    fill: Any = None,
    depth: int | Mapping[str, int] | None = None,
    format: str | None = None,
) -> dict[str, Tensor]: ...


def load(
    path: str | os.PathLike[str],
    place: Place | str | None = None,
    column: str | None = None,
    nulls: str = "error",
    *,
    columns: Iterable[str] | None = None,
    fill: Any = None,
    depth: Any = None,
    format: str | None = None,
) -> Tensor | dict[str, Tensor]:
    """The tensor in a Paddle file, or a column of a Parquet or Arrow file or folder of parts.

    `column` is a column's name or a path of fields, such as "hits.e". It may be left out if there
    is one list column of numbers, or only one column. `columns` gives a dict instead, in which
    equal offsets share one LoD; `fill` and `depth` may then be dicts too. They and `nulls` are as
    for `from_arrow`. `format` is "parquet", "arrow" or "paddle"; by default the suffix names it.
    A cut or damaged file raises FormatError.
    """
    name, where = os.fsdecode(path), as_place(place)
    names = None if columns is None else _names(columns, column)
    options = options_by_name(names, nulls, fill, depth) if names else [Options(nulls, fill, depth)]
    _check_format(format)
    if os.path.isdir(name) and format != "paddle":
        paths, format = parts.in_folder(name, format)
    else:
        absent = "" if os.path.lexists(name) else ", but it does not exist"
        paths, format = [name], format or _format(name, f", or be a folder of parts{absent}")
    if format == "paddle":
        _check_no_column(name, column, columns)
        return with_depth(paddle.read(name, where), options[0].depth, f"{name!r}: ")
    check_name(column)
    wanted = names if column is None else [column]
    tensors = parts.read(name, paths, format, wanted, options, where)
    return dict(zip(names, tensors, strict=True)) if names else tensors[0]


def save(
    tensor: Tensor,
    path: str | os.PathLike[str],
    column: str | None = None,
    *,
    format: str | None = None,
) -> None:
    """Write values and LoD to a file that `load` reads. It is replaced whole or not at all.

    A table gets one column, by default named "values". No format keeps the layout tag.
    """
    if not isinstance(tensor, Tensor):
        raise TypeError(f"save takes a hal.Tensor and then a path, not {type(tensor).__name__}")
    name = os.fsdecode(path)
    _check_format(format)
    format = format or _format(name)
    if format == "paddle":
        _check_no_column(name, column)
    check_name(column)
    column = tables.DEFAULT_COLUMN if column is None else column
    with replacing(name) as file:
        if format == "paddle":
            paddle.write(tensor, file)
        elif format == "parquet":
            tables.write_parquet(tensor, file, column, gzip=name.lower().endswith(".gzip"))
        else:
            tables.write_arrow(tensor, file, column, stream=name.lower().endswith(".arrows"))


def _names(columns: Any, column: str | None) -> list[str]:
    if column is not None:
        raise ValueError("pass column= for one tensor or columns= for a dict, not both")
    listed = isinstance(columns, Iterable) and not isinstance(columns, str)
    names = list(columns) if listed else []
    if not listed or not all(isinstance(name, str) for name in names):
        raise TypeError(f"columns must be a list of names, not {columns!r}; column= takes one")
    if not names:
        raise ValueError("columns is empty; name at least one")
    return list(dict.fromkeys(map(str, names)))


def _check_format(format: str | None) -> None:
    if format is not None and format not in _FORMATS:
        raise ValueError(f"format is {format!r}, and must be 'parquet', 'arrow' or 'paddle'")


def _format(path: str, otherwise: str = "") -> str:
    format = "paddle" if path.lower().endswith(_PADDLE) else parts.format_by_suffix(path)
    if format is None:
        known = ", ".join((_PADDLE, *parts.SUFFIXES))
        raise ValueError(f"{path!r} must end in one of {known}{otherwise}; or pass format=")
    return format


def _check_no_column(path: str, column: Any, columns: Any = None) -> None:
    if column is not None or columns is not None:
        given = "columns" if column is None else "column"
        raise ValueError(f"{path!r} holds one tensor and has no columns; leave out {given}=")
