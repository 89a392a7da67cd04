"""The fields of Arrow's nested types: their names, which one is meant, and taking it out."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from hal.dtypes import DType, as_dtype
from hal.errors import printable

BOOL8 = "arrow.bool8"


class ChoiceError(ValueError, TypeError):
    """No one field is named. Callers catch several columns as the first, a struct as the second."""


def pyarrow() -> Any:
    try:
        import pyarrow
    except ModuleNotFoundError as error:
        error.add_note("Arrow and Parquet need pyarrow: pip install 'lodhal[arrow]'")
        raise
    return pyarrow


@dataclass(frozen=True)
class Leaf:
    """A column or a field that has no fields itself, with the lists around its values."""

    column: int
    names: tuple[str, ...] = ()  # from the column down, as users write them
    path: tuple[str, ...] = ()  # the same as they are stored: a map's may be any
    lists: tuple[tuple[int, ...] | None, ...] = ()  # outermost first; the shape, if it is fixed
    listed: bool = False  # whether the column itself is a list
    kind: Any = None  # of the values
    extensions: tuple[str, ...] = ()
    permuted: bool = False
    whole: int | None = None  # so many of `names` lead to an extension type, which cannot be split

    @property
    def name(self) -> str:
        # Awkward writes a list of records as a column with no name.
        return ".".join(self.names if self.names[0] else self.names[1:])

    @property
    def depth(self) -> int:
        """The lists that can only be levels: fixed-size ones above another kind are, too."""
        return max((i + 1 for i, shape in enumerate(self.lists) if shape is None), default=0)

    @property
    def untyped(self) -> bool:
        """Writers give no type to what is all null, or lies in lists that are all empty."""
        return bool(pyarrow().types.is_null(self.kind))

    @property
    def dtype(self) -> DType | None:
        types = pyarrow().types
        if BOOL8 in self.extensions or types.is_boolean(self.kind):
            return as_dtype("bool")
        if types.is_integer(self.kind):
            return as_dtype(str(self.kind))
        if types.is_floating(self.kind):
            return as_dtype(f"float{self.kind.bit_width}")
        return as_dtype("float64") if self.untyped else None

    def describe(self) -> str:
        lists = ("lists" if s is None else f"lists[{', '.join(map(str, s))}]" for s in self.lists)
        kind = self.kind if self.untyped or self.dtype is None else self.dtype
        return f"{self.name!r} as {' of '.join([*lists, printable(kind)])}"


def leaves_of(fields: Iterable[Any]) -> list[Leaf]:
    """In the order of Parquet's columns."""
    return [leaf for i, f in enumerate(fields) for leaf in _leaves(f, f.name, Leaf(i))]


def _leaves(field: Any, name: str, above: Leaf) -> Iterator[Leaf]:
    pa = pyarrow()
    leaf = replace(above, names=(*above.names, name), path=(*above.path, field.name))
    lists, extensions, permuted, whole = list(leaf.lists), [], leaf.permuted, leaf.whole
    while True:
        if unregistered := (field.metadata or {}).get(b"ARROW:extension:name"):
            extensions.append(unregistered.decode(errors="replace"))
        kind, shape = field.type, None
        while isinstance(kind, pa.BaseExtensionType | pa.DictionaryType):
            if isinstance(kind, pa.DictionaryType):
                kind = kind.value_type
                continue
            if isinstance(kind, pa.FixedShapeTensorType):
                shape, order = tuple(kind.shape), list(kind.permutation or ())
                permuted |= order != sorted(order)
            extensions.append(kind.extension_name)
            kind, whole = kind.storage_type, whole or len(leaf.names)
        if not isinstance(kind, (*_list_makers(), pa.FixedSizeListType)):
            break
        if shape is None and isinstance(kind, pa.FixedSizeListType):
            shape = (kind.list_size,)
        lists.append(shape)
        if isinstance(kind, pa.MapType):
            break
        field = kind.value_field
    listed = above.listed if above.names else bool(lists)
    leaf = replace(leaf, lists=tuple(lists), listed=listed, permuted=permuted, whole=whole)
    if isinstance(kind, pa.MapType):
        yield from _leaves(kind.key_field, "key", leaf)
        yield from _leaves(kind.item_field, "value", leaf)
    elif isinstance(kind, pa.StructType) and kind.num_fields:
        for inner in kind:
            yield from _leaves(inner, inner.name, leaf)
    else:
        yield replace(leaf, kind=kind, extensions=tuple(extensions))


def _list_makers() -> dict[type, Any]:
    pa = pyarrow()
    return {
        pa.ListType: pa.list_,
        pa.MapType: pa.list_,
        pa.LargeListType: pa.large_list,
        pa.ListViewType: pa.list_view,
        pa.LargeListViewType: pa.large_list_view,
    }


def list_of(items: Any, like: Any) -> Any:
    """The type of lists that are stored as those of `like`, with other items."""
    if isinstance(like, pyarrow().FixedSizeListType):
        return pyarrow().list_(items, like.list_size)
    return _list_makers()[type(like)](items)


def find(leaves: Sequence[Leaf], name: str, source: str) -> Leaf | None:
    """The column of that name, or else the field at that path. `source` is for errors."""
    if found := [leaf for leaf in leaves if leaf.names[0] == name]:
        count = len({leaf.column for leaf in found})
        if count == 1 and len(found[0].names) > 1 and not _is_wrapped(found):
            raise _has_fields(found, name, source)
    elif found := [leaf for leaf in leaves if name in (leaf.name, ".".join(leaf.names))]:
        shortest = min(len(leaf.names) for leaf in found)
        found = [leaf for leaf in found if len(leaf.names) == shortest]
        count = len(found)
    elif inner := [leaf for leaf in leaves if leaf.name.startswith(f"{name}.")]:
        raise _has_fields(inner, name, source)
    else:
        return None
    if count > 1:
        raise ValueError(f"{source} has {count} columns named {name!r}; rename all but one")
    return found[0]


def _is_wrapped(leaves: Sequence[Leaf]) -> bool:
    """Whether a column is a struct of one field, as a table of one column is."""
    return len(leaves) == 1 and len(leaves[0].names) == 2 and not leaves[0].listed


def _has_fields(leaves: Sequence[Leaf], name: str, source: str) -> ChoiceError:
    what = f"column {name!r} of {source}" if name else source
    return ChoiceError(f"{what} has the fields {_names(leaves)}; name one with column=")


def missing(leaves: Sequence[Leaf], name: str, source: str) -> ValueError:
    return ValueError(f"{source} has no columns named {name!r}; it has {_names(leaves)}")


def _names(leaves: Iterable[Leaf]) -> list[str]:
    return list(dict.fromkeys(leaf.name for leaf in leaves))


def choose(leaves: Sequence[Leaf], index: Sequence[str], source: str) -> str:
    """The name of what `leaves`, of all parts, leave no doubt about. `index` is pandas'."""
    typed = {
        leaf.names[:n] for leaf in leaves if not leaf.untyped for n in range(1, len(leaf.names) + 1)
    }
    leaves = [leaf for leaf in leaves if not (leaf.untyped and leaf.names in typed)]
    leaves = [leaf for leaf in leaves if leaf.lists or leaf.names[0] not in index] or leaves
    outermost = [leaf for leaf in leaves if leaf.listed]
    numeric = [leaf for leaf in leaves if leaf.dtype is not None]
    lists = [leaf for leaf in numeric if leaf.lists]
    # The one list column comes before lists that lie in a struct.
    for fits in ([] if set(outermost) - set(numeric) else outermost, lists, leaves):
        if len(names := _names(fits)) == 1:
            exact = {leaf for leaf in leaves if leaf.names == (names[0],)}
            if exact and exact.isdisjoint(fits):
                raise ChoiceError(f"{source} has a column and a field {names[0]!r}; rename one")
            return names[0]
    what, listed = ("list columns", lists) if lists else ("columns", leaves)
    raise ChoiceError(f"{source} has the {what} {_names(listed)}; name one with column=")


def index_of(schema: Any) -> list[str]:
    """The columns in which pandas or Dask keeps a frame's index."""
    try:
        return [
            n for n in json.loads(schema.metadata[b"pandas"])["index_columns"] if type(n) is str
        ]
    except (KeyError, TypeError, ValueError):
        return []


def storage(array: Any) -> Any:
    pa = pyarrow()
    while isinstance(array, pa.ExtensionArray | pa.DictionaryArray):
        array = array.storage if isinstance(array, pa.ExtensionArray) else array.dictionary_decode()
    return array


def project(array: Any, path: Sequence[str]) -> Any:
    """The field at `path`, in the lists around it. It is null where a struct above it is.

    This reads neither offsets nor other fields, so only the result needs a full validation.
    """
    if not path:
        return array
    pa = pyarrow()
    if isinstance(array, pa.ExtensionArray):
        return project(array.storage, path)
    if isinstance(array, pa.DictionaryArray):
        values = project(array.dictionary, path)
        return pa.DictionaryArray.from_arrays(array.indices, values, safe=False)
    if isinstance(array, pa.StructArray):
        import pyarrow.compute as pc

        return project(pc.struct_field(array, [array.type.get_field_index(path[0])]), path[1:])
    values = project(array.values, path)
    kind = list_of(values.type, array.type)
    own = array.buffers()[: kind.num_buffers]
    return pa.Array.from_buffers(kind, len(array), own, offset=array.offset, children=[values])
