"""A typed range of an allocation: all that queues, copies and kernels know of a tensor.

Every span is a `hal.Tensor`, whose methods need the layers above this one. So that class names
itself here, and `new_span` makes its instances. It fills the slots of a plain Span first, since a
Tensor's cannot be set; reading them is then as quick as Python can be.
"""

from __future__ import annotations

import math
from typing import Any, TypeVar

from hal.dtypes import BYTE, DType
from hal.memory.allocation import Allocation
from hal.memory.storage import Storage

_tensor_class: Any = None
_no_lod: Any = None
span_types: set[type] = set()  # a look in here is quicker than an isinstance that fails


class Span:
    __slots__ = (
        "__weakref__", "allocation", "byte_offset", "dtype", "export", "layout", "lod", "nbytes",
        "owner", "place", "plans", "pointer", "readonly", "shape", "storage",
    )  # fmt: skip

    allocation: Allocation
    byte_offset: int  # where in its allocation it starts
    dtype: DType
    layout: str | None
    lod: Any
    nbytes: int
    place: Any
    readonly: bool
    shape: tuple[int, ...]
    # The core's own.
    storage: Storage
    pointer: int  # of the first element
    owner: Any  # of a lent tensor: the array of another library
    plans: dict[Any, Any] | None  # of kernels, if the values never change
    export: object  # what a consumer that holds only the tensor needs

    def __init_subclass__(cls) -> None:
        span_types.add(cls)


S = TypeVar("S", bound=Span)


def make_spans_as(tensor_class: type[Span], no_lod: object) -> None:
    global _tensor_class, _no_lod
    _tensor_class, _no_lod = tensor_class, no_lod


def tensor_class() -> Any:
    return _tensor_class


def new_span(
    allocation: Allocation,
    shape: tuple[int, ...],
    dtype: DType,
    nbytes: int,
    lod: Any = None,
    layout: str | None = None,
    start: int = 0,
    readonly: bool = False,
    plans: dict[Any, Any] | None = None,
) -> Any:
    span = Span()
    span.allocation = allocation
    span.storage = storage = allocation._storage
    span.place = storage.place
    span.shape = shape
    span.dtype = dtype
    span.nbytes = nbytes
    span.lod = _no_lod if lod is None else lod
    span.layout = layout
    span.byte_offset = start
    span.pointer = storage.ptr + start
    span.readonly = readonly
    span.plans = plans
    span.__class__ = _tensor_class
    return span


def view_of(
    span: S, shape: tuple[int, ...], lod: Any = None, start: int = 0, dtype: DType | None = None
) -> S:
    """Unchecked: `shape` elements from byte `start`."""
    dtype = span.dtype if dtype is None else dtype
    nbytes, start = math.prod(shape) * dtype.itemsize, span.byte_offset + start
    view: S = new_span(
        span.allocation, shape, dtype, nbytes, lod, span.layout, start, span.readonly
    )
    return view


def rows_of(span: S, start: int, stop: int, lod: Any = None) -> S:
    row_bytes = math.prod(span.shape[1:]) * span.dtype.itemsize
    return view_of(span, (stop - start, *span.shape[1:]), lod, start * row_bytes)


def bytes_of(span: S, start: int, count: int) -> S:
    return view_of(span, (count,), None, start, BYTE)


def changed(span: S, **fields: Any) -> S:
    """A view of all of `span`, with these fields."""
    view = view_of(span, span.shape, span.lod)
    for name, value in fields.items():
        object.__setattr__(view, name, value)
    return view


def as_constant(span: S) -> S:
    """For values that never change again, so that kernels may keep plans with them."""
    form = span.shape, span.dtype, span.nbytes, span.lod, span.layout, span.byte_offset
    constant: S = new_span(span.allocation, *form, True, {})
    return constant


def unowned(span: S) -> S:
    """The same range without its claim on the memory, for work that waits in a queue."""
    return changed(span, allocation=Allocation(span.storage), plans=span.plans)


def outline(span: S, shape: tuple[int, ...], lod: Any) -> S:
    """Its dtype and place, with no memory. To read it is an AttributeError."""
    new: Any = Span()
    new.shape, new.dtype, new.nbytes = shape, span.dtype, math.prod(shape) * span.dtype.itemsize
    new.lod, new.place, new.layout, new.__class__ = lod, span.place, None, _tensor_class
    return new  # type: ignore[no-any-return]


def overlap(a: Span, b: Span) -> bool:
    first, second = a.storage, b.storage
    if first is not second and (first.aliases is None or first.aliases is not second.aliases):
        return False
    gap = second.ptr + b.byte_offset - first.ptr - a.byte_offset
    return -b.nbytes < gap < a.nbytes


def check_writable(span: Span) -> None:
    if span.readonly:
        raise ValueError("this tensor is read-only; write to a t.copy()")
