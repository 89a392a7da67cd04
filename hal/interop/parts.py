"""A table that lies in one file or in a folder of parts: finding them, and reading them as one."""

from __future__ import annotations

import glob
import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass

from hal.data.tensor import Tensor
from hal.errors import FormatError
from hal.interop import columns, fields, tables
from hal.interop.fields import Leaf
from hal.runtime.place import Place

SUFFIXES = {
    ".parquet": "parquet", ".pq": "parquet", ".parq": "parquet", ".parquet.gzip": "parquet",
    ".arrow": "arrow", ".feather": "arrow", ".ipc": "arrow", ".arrows": "arrow",
}  # fmt: skip
# These tables keep the parts of earlier versions, and only their log says which count.
_LOGS = {"_delta_log": "Delta Lake", ".hoodie": "Hudi", "metadata/*.metadata.json": "Iceberg"}


def format_by_suffix(path: str) -> str | None:
    return next((f for suffix, f in SUFFIXES.items() if path.lower().endswith(suffix)), None)


def in_folder(folder: str, format: str | None) -> tuple[list[str], str]:
    """The parts in natural order, and their format."""
    files = list(_visible_files(folder, {}))
    found = {f: kind for f in files if (kind := format_by_suffix(f) or tables.format_by_content(f))}
    if not found:
        raise FormatError(f"the folder {folder!r} has no Parquet or Arrow parts")
    # Hive's parts have no suffix. A file that is named like a part is one, though it be damaged.
    endings = {_ending(path) for path in found if not format_by_suffix(path)}
    parts = [path for path in files if path in found or _ending(path) in endings]
    if format is not None:
        return parts, format
    first, format = next(iter(found.items()))
    for path, kind in found.items():
        if _ending(path) and not format_by_suffix(path):  # it may be a backup
            raise ValueError(
                f"{path!r} looks like a part, but has no known suffix; "
                f"pass format={kind!r} to read it as one, or move it away"
            )
        if kind != format:
            raise ValueError(
                f"the parts disagree: {first!r} is {format.title()}, and {path!r} is "
                f"{kind.title()}; keep one format in a folder"
            )
    return parts, format


def _ending(path: str) -> str:
    return os.path.splitext(path)[1]


def _visible_files(folder: str, seen: dict[str, str]) -> Iterator[str]:
    """`seen` has the folders so far, by their real paths."""
    if (first := seen.setdefault(os.path.realpath(folder), folder)) != folder:
        raise ValueError(
            f"{first!r} and {folder!r} are one folder, whose rows would come twice; "
            "load it alone, or remove the link"
        )
    names = sorted(os.listdir(folder), key=_natural)
    if "dataset_dict.json" in names:
        splits = [name for name in names if os.path.isdir(os.path.join(folder, name))]
        raise ValueError(f"{folder!r} holds the splits {splits}; load the folder of one")
    for pattern, kind in _LOGS.items():
        if glob.glob(pattern, root_dir=folder):
            raise ValueError(
                f"{folder!r} is a table of {kind}, whose parts may hold deleted rows; "
                "read it with its own library, and pass the result to hal.from_arrow"
            )
    if "dataset_info.json" in names:  # Hugging Face keeps what `map` made beside the parts
        if (listed := _listed_parts(folder)) is not None:
            yield from listed
            return
        names = [name for name in names if not name.startswith("cache-")]
    for name in names:
        path = os.path.join(folder, name)
        if name.startswith(".") or (name.startswith("_") and "=" not in name):
            continue  # but _key=value is a partition
        if os.path.isdir(path):
            yield from _visible_files(path, seen)
        elif os.path.isfile(path) or os.path.islink(path):  # a broken link is a missing part
            yield path


def _listed_parts(folder: str) -> list[str] | None:
    """Those of Hugging Face's last `save_to_disk`, which leaves the parts of earlier ones."""
    try:
        with open(os.path.join(folder, "state.json"), "rb") as file:
            names = [part["filename"] for part in json.load(file)["_data_files"]]
        return [os.path.join(folder, os.path.basename(name)) for name in names]
    except (FileNotFoundError, KeyError, TypeError, ValueError):
        return None


def _natural(name: str) -> tuple[list[str | int], str]:
    return [int(s) if i % 2 else s for i, s in enumerate(re.split("([0-9]+)", name))], name


@dataclass(frozen=True)
class _Part:
    path: str
    leaves: list[Leaf]


def read(
    whole: str,
    paths: Sequence[str],
    format: str,
    names: Sequence[str] | None,
    options: Sequence[columns.Options],
    place: Place,
) -> list[Tensor]:
    """The named columns, or the one that needs no name. `whole` is the file or the folder."""
    parts: list[_Part] = []
    index: list[str] = []
    every: dict[Leaf, None] = {}
    for path in paths:
        schema, leaves = tables.read_schema(path, format)
        if parts and leaves == parts[-1].leaves:
            leaves = parts[-1].leaves
        else:
            every |= dict.fromkeys(leaves)
        index += [name for name in fields.index_of(schema) if name not in index]
        parts.append(_Part(path, leaves))
    wanted, gathered = [], []
    names = names or [fields.choose(list(every), index, repr(whole))]
    for name, option in zip(names, options, strict=True):
        model, found = _agreed(parts, name, whole)
        for leaf in dict.fromkeys([model, *found]):
            columns.check_values(leaf, repr(whole), stacklevel=4)
        wanted.append(found)
        gathered.append(columns.Column(model, option, copy=True, source=repr(whole)))
    for part, *leaves in zip(parts, *wanted, strict=True):
        _gather(part, format, leaves, gathered)
    fields.pyarrow().default_memory_pool().release_unused()
    return columns.tensors(gathered, place)


def _gather(part: _Part, format: str, leaves: list[Leaf], into: list[columns.Column]) -> None:
    with closing(tables.read_batches(part.path, format, part.leaves, leaves)) as batches:
        for arrays in batches:
            for column, array in zip(into, arrays, strict=True):
                column.add(array, repr(part.path))


def _agreed(parts: Sequence[_Part], name: str, whole: str) -> tuple[Leaf, list[Leaf]]:
    """The leaf that says most of what all parts hold under `name`, and each part's own."""
    found: list[Leaf | None] = []
    unclear = None
    for part in parts:
        try:
            found.append(fields.find(part.leaves, name, repr(part.path)))
        except fields.ChoiceError as error:
            found.append(None)
            unclear = unclear or error
    known = [(leaf, part.path) for leaf, part in zip(found, parts, strict=True) if leaf]
    if unclear and all(leaf.untyped for leaf, _ in known):
        raise unclear
    if not known:
        raise fields.missing([leaf for part in parts for leaf in part.leaves], name, repr(whole))
    model, path = max(known, key=lambda k: len(k[0].lists) if k[0].untyped else float("inf"))
    leaves = []
    for leaf, part in zip(found, parts, strict=True):
        # A struct that is always null is stored without its fields.
        above = (x for x in part.leaves if x.untyped and x.names == model.names[: len(x.names)])
        leaf = leaf or next(above, None)
        if leaf is None or not _fits(leaf, model):
            others = [leaf] if leaf else [x for x in part.leaves if x.names[0] == model.names[0]]
            raise ValueError(
                f"the parts disagree: {path!r} has {model.describe()}, and {part.path!r} has "
                f"{', '.join(x.describe() for x in others) or 'no such column'}; "
                "load them separately, or write them with one schema"
            )
        leaves.append(leaf)
    return model, leaves


def _fits(leaf: Leaf, model: Leaf) -> bool:
    if leaf.untyped:
        axes = zip(leaf.lists[model.depth :], model.lists[model.depth :], strict=False)
        return len(leaf.lists) <= len(model.lists) and all(a == b for a, b in axes)
    forms = [(x.name, x.depth, x.lists[x.depth :], str(x.dtype)) for x in (leaf, model)]
    return forms[0] == forms[1]
