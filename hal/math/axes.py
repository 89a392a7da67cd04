"""Reducing, joining and picking along axes. A result keeps the LoD unless axis 0 is one of them."""

from __future__ import annotations

import builtins
import operator
from collections.abc import Iterable
from typing import Any, Protocol

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from hal.data import operands
from hal.data.tensor import Tensor
from hal.dtypes import REAL, as_dtype
from hal.math import primitives
from hal.math.elementwise import checked
from hal.runtime.inventory import as_place
from hal.runtime.place import Place

__all__ = ["all", "any", "arange", "concat", "max", "mean", "min", "stack", "sum"]

Axes = int | tuple[int, ...] | None


class _Reduction(Protocol):
    def __call__(self, x: Tensor, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor: ...


def _reduction(mode: str, doc: str) -> _Reduction:
    def function(x: Any, /, axis: Axes = None, *, keepdims: bool = False) -> Any:
        (x,) = checked(mode, x)
        axes = range(x.ndim) if axis is None else normalize_axis_tuple(axis, x.ndim)
        return primitives.reduce(x, mode=mode, axes=tuple(sorted(axes)), keepdims=bool(keepdims))

    function.__name__ = function.__qualname__ = mode
    function.__module__, function.__doc__ = "hal.math", f"{doc} By default, over every axis."
    return function


sum = _reduction("sum", "The sum; of bools and integers, in 64 bits.")
mean = _reduction("mean", "The mean; of bools and integers, as float64.")
max = _reduction("max", "The greatest element, or any NaN.")
min = _reduction("min", "The least element, or any NaN.")
any = _reduction("any", "Whether any element is not 0.")
all = _reduction("all", "Whether no element is 0.")


def _parts(name: str, arrays: Iterable[Tensor]) -> list[Tensor]:
    parts = [] if isinstance(arrays, Tensor) else [checked(name, x)[0] for x in arrays]
    if not parts:
        raise ValueError(f"{name} needs a list of at least one tensor")
    return parts


def concat(arrays: Iterable[Tensor], /, axis: int | None = 0) -> Tensor:
    """The tensors joined along an axis that they have. With None, all their elements in a row."""
    parts = _parts("concat", arrays)
    if axis is None:
        parts, axis = [x.reshape(-1) for x in parts], 0
    return primitives.join(*parts, axis=normalize_axis_index(axis, parts[0].ndim))  # type: ignore[no-any-return]


def stack(arrays: Iterable[Tensor], /, axis: int = 0) -> Tensor:
    """Tensors of one shape, joined along a new axis.

    >>> x = hal.ragged([[1, 2], [3]])
    >>> hal.math.stack([x, -x], axis=1).tolist()
    [[[1, -1], [2, -2]], [[3, -3]]]
    """
    parts = _parts("stack", arrays)
    at = normalize_axis_index(axis, parts[0].ndim + 1)
    return concat([x.reshape((*x.shape[:at], 1, *x.shape[at:])) for x in parts], at)


def arange(
    start: float,
    /,
    stop: float | None = None,
    step: float = 1,
    *,
    dtype: Any = None,
    place: Place | str | None = None,
) -> Tensor:
    """From `start` up to `stop`, or from 0 up to the one number given. int64 or float64."""
    given = (0, start, step) if stop is None else (start, stop, step)
    numbers = [x.item() if isinstance(x, np.generic) else x for x in given]
    if not {*map(type, numbers)} <= operands.numbers:
        raise TypeError(f"arange takes real numbers, not {given}")
    if dtype is not None and (dtype := as_dtype(dtype)) not in REAL:
        raise TypeError(f"arange gives integers and floats, not {dtype}")
    if builtins.any(isinstance(getattr(x, "hint", x), float) for x in numbers):
        numbers = [x * 1.0 for x in numbers]
    return primitives.arange(*numbers, dtype=dtype, place=place and as_place(place))  # type: ignore[no-any-return]


def index(x: Tensor, key: Any) -> Tensor:
    """`x[key]` for all rows. It is a view if it only adds axes."""
    items = list(key if type(key) is tuple else (key,))
    used = builtins.sum(item is not None and item is not ... for item in items)
    dots = [i for i, item in enumerate(items) if item is ...] or [len(items)]
    if used > x.ndim or len(dots) > 1:
        picks_rows = hasattr(items[0], "__index__")
        error = TypeError if picks_rows else IndexError
        within = "; within sequences, use ops.sequence_head, sequence_tail or sequence_pool"
        raise error(f"{key!r} is no index for a tensor of {x.ndim} axes{within * bool(x.lod)}")
    items[dots[0] : dots[0] + 1] = [slice(None)] * (x.ndim - used)
    shape, starts, sizes, rest = [], [], [], iter(enumerate(x.shape))
    for item in items:
        axis, size = (None, 1) if item is None else next(rest)
        if axis == 0 and not (type(item) is slice and item == slice(None)):
            raise TypeError(
                f"a tensor takes one integer or slice as its index, or `:` and then those of a "
                f"row's axes, not {key!r}"
            )
        if axis:
            start, size = _picked(item, size, axis)
            starts.append(start)
            sizes.append(size)
        shape += [size] * (item is None or type(item) is slice)
    if builtins.any(item is not None and item != slice(None) for item in items):
        x = primitives.window(x, starts=tuple(starts), sizes=tuple(sizes))
    return x.reshape(shape)


def _picked(item: Any, size: int, axis: int) -> tuple[int, int]:
    if type(item) is slice:
        start, stop, step = item.indices(size)
        if step != 1:
            raise ValueError(f"a slice's step must be 1, not {step}")
        return start, builtins.max(stop - start, 0)
    if isinstance(item, bool) or not hasattr(item, "__index__"):
        raise TypeError(f"a row's axes take integers and slices, not {type(item).__name__}")
    if not -size <= (number := operator.index(item)) < size:
        raise IndexError(f"index {number} is out of range for axis {axis}, of size {size}")
    return number % size, 1


operands.functions["index"] = index
