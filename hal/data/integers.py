"""Reading offsets, lengths and ids as users bring them, with errors that say where."""

from __future__ import annotations

from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hal.data.arrays import host_array
from hal.errors import LoDError

NEGATIVE = "{}, position {}: {} is negative"
OVERFLOW = "{} add up to more than 2**63 - 1"


def whole_numbers(data: Any, what: str, error: type[ValueError] = ValueError) -> NDArray[Any]:
    """An array of integers that all fit int64; it may share memory with `data`."""
    try:
        array = host_array(data)
    except ValueError as cause:
        raise error(f"{what} must be an array of integers: {cause}") from None
    if array.dtype.kind == "i" or (array.dtype.kind == "u" and array.itemsize < 8):
        return array
    flat = array.reshape(-1)
    if array.dtype.kind in "uf":
        with np.errstate(invalid="ignore"):
            size = flat if array.dtype.kind == "u" else np.abs(flat.astype(np.float64))
            good = (flat == np.floor(flat)) & (size < 2**63)
    else:
        good = np.array([_is_int64(value) for value in flat.tolist()], bool)
    if not good.all():
        position = int(good.argmin())
        value = flat[position : position + 1].tolist()[0]
        raise error(f"{what}, position {position}: {value!r} is not a 64-bit integer")
    return array.astype(np.int64)


def _is_int64(value: Any) -> bool:
    return type(value) is not bool and isinstance(value, Integral) and abs(int(value)) < 2**63


def vector(data: Any, what: str, error: type[ValueError] = ValueError) -> NDArray[Any]:
    """`whole_numbers` of shape (n,) or (n, 1), as (n,)."""
    array = whole_numbers(data, what, error)
    check_flat(array.shape, what, error)
    return array.reshape(-1)


def check_flat(shape: tuple[int, ...], what: str, error: type[ValueError]) -> None:
    if not shape or shape[1:] not in ((), (1,)):
        raise error(f"{what} must be a flat list of integers, not of shape {shape}")


def counts(data: Any, what: str, error: type[ValueError] = ValueError) -> NDArray[Any]:
    """A `vector` with no negative entry, and a sum that fits int64."""
    greatest_count(array := vector(data, what, error), what, error)
    return array


def greatest_count(array: NDArray[Any], what: str, error: type[ValueError]) -> int:
    """Of a `vector`, which it checks as `counts` does."""
    if array.min(initial=0) < 0:
        position = int((array < 0).argmax())
        raise error(NEGATIVE.format(what, position, array[position]))
    greatest = int(array.max(initial=0))
    if greatest * len(array) >= 2**63 and sum(array.tolist()) >= 2**63:
        raise error(OVERFLOW.format(what))
    return greatest


def bad_offset(level: int, position: int, value: int, before: int) -> LoDError:
    where = f"LoD level {level}, position {position}"
    if not position:
        return LoDError(f"{where}: the first offset is {value}, and must be 0")
    return LoDError(
        f"{where}: offset {value} is below the {before} before it; "
        "offsets never decrease (for lengths, use LoD.from_lengths)"
    )


def wrong_end(level: int, position: int, value: int, end: int, fact: str | None) -> LoDError:
    return LoDError(
        f"LoD level {level}, position {position}: the last offset is {value}, "
        f"but {fact or f'there are {end} rows'}; it must be {end}"
    )


def bad_row_id(position: int, value: int, count: int) -> LoDError:
    inside = 0 <= value < count
    problem = "is below the one before it; sort the rows" if inside else f"is not in [0, {count})"
    return LoDError(f"row ids, position {position}: {value} {problem}")
