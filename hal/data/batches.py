"""Taking batches apart along their outermost sequences, and joining them."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np

from hal.data import creation, transfer
from hal.data import tensor as tensors_module
from hal.data.indices import Indices, offsets_of
from hal.data.lod import LoD
from hal.errors import LoDError
from hal.runtime.context import context_of

if TYPE_CHECKING:
    from hal.data.tensor import Tensor


def select(tensor: Tensor, key: int | slice) -> Tensor:
    count = len(tensor)
    if isinstance(key, slice):
        start, stop, step = key.indices(count)
        if step != 1:
            raise ValueError(
                f"a slice is a view, so its step must be 1, not {step}; use ops.gather"
            )
        lod, first, last = tensor._lod._slice(start, max(start, stop))
        return tensor._rows(first, last, lod)
    try:
        i = operator.index(key)
    except TypeError:
        raise TypeError(f"a tensor takes one integer or slice as its index, not {key!r}") from None
    if not -count <= i < count:
        raise IndexError(f"index {i} is out of range for a tensor of length {count}")
    one = select(tensor, slice(i % count, i % count + 1))
    if len(tensor._lod):
        return one._view(one._shape, LoD._of(one._lod._levels[1:]))
    return one._view(one._shape[1:])


def split(tensor: Tensor, k: int) -> list[Tensor]:
    if (k := operator.index(k)) < 1:
        raise ValueError(f"cannot split into {k} pieces; k must be at least 1")
    count, rows = len(tensor), tensor._shape[0]
    if not len(tensor._lod) or not rows:
        cuts = [-(-count * i // k) for i in range(1, k)]
    else:
        starts = tensor._lod.absolute()[0]
        goals = np.arange(1, k) * (rows / k)
        above = np.searchsorted(starts, goals)
        cuts = (above - (goals - starts[above - 1] < starts[above] - goals)).tolist()
    return [tensor[a:b] for a, b in pairwise([0, *cuts, count])]


def check_joinable(tensors: Iterable[Tensor], what: str) -> list[Tensor]:
    """The tensors as a list, if they agree in place, dtype, row shape and depth."""
    parts = [] if isinstance(tensors, tensors_module.Tensor) else list(tensors)
    if not parts:
        raise ValueError(f"{what} needs a list of at least one tensor")
    for i, part in enumerate(parts):
        if not isinstance(part, tensors_module.Tensor):
            raise TypeError(f"{what} needs hal tensors, and item {i} is {type(part).__name__}")
        if not part._shape:
            raise ValueError(f"{what} needs rows, and tensor {i} has shape ()")
        first = parts[0]
        for error, aspect, mine, theirs in (
            (TypeError, "dtype", part._dtype, first._dtype),
            (ValueError, "row shape", part._shape[1:], first._shape[1:]),
            (LoDError, "LoD depth", len(part._lod), len(first._lod)),
            (ValueError, "layout", part._layout, first._layout),
            (ValueError, "place", part.place, first.place),
        ):
            if mine != theirs:
                raise error(f"{what}: tensor {i} has {aspect} {mine}, and tensor 0 has {theirs}")
    return parts


def concatenate(tensors: Iterable[Tensor]) -> Tensor:
    """One tensor with the outermost sequences of all: the inverse of `Tensor.split`.

    >>> hal.concatenate(hal.ragged([[1, 2], [], [3]], place="cpu").split(2)).tolist()
    [[1, 2], [], [3]]
    """
    parts = check_joinable(tensors, "concatenate")
    first = parts[0]
    levels = [
        Indices(offsets_of(np.concatenate([part._lod.lengths(level) for part in parts])))
        for level in range(len(first._lod))
    ]
    return stack_rows(parts, LoD._of(levels))


def stack_rows(parts: list[Tensor], lod: LoD) -> Tensor:
    first, context = parts[0], context_of(parts[0].place)
    shape = (sum(part._shape[0] for part in parts), *first._shape[1:])
    out = creation.allocate(context, first.place, shape, first._dtype, lod, first._layout)
    start = 0
    for part in parts:
        transfer.copy(context, out._rows(start, start + part._shape[0]), part)
        start += part._shape[0]
    return out
