"""float16 and bfloat16, held as uint16, to and from float32. Ties round to even."""

from __future__ import annotations

import numpy as np

from hal_cpu.simd.values import DType, Target, Value, where

_F32, _U32, _U16 = np.float32, np.uint32, np.uint16


def is_half(dtype: DType) -> bool:
    return dtype.itemsize == 2 and dtype.kind not in "iu"


def widen(bits: Value, dtype: DType) -> Value:
    if dtype != np.float16:
        return (bits.to(_U32) << 16).view(_F32)
    if Target.converts_float16:
        return bits.view(np.float16).to(_F32)
    bits = bits.to(_U32)
    size = ((bits & 0x7FFF) << 13).view(_F32) * 2.0**112
    exponent = where(size >= 2.0**16, size.view(_U32) | 0x7F800000, size.view(_U32))
    return (exponent | (bits & 0x8000) << 16).view(_F32)


def narrow_inexact(number: Value, dtype: DType) -> Value:
    """What to store for a number that is not exact anyway: a bfloat16's ties may round up.

    That takes a third of the steps. A NaN must have come of bfloat16s, and so end in zeros.
    """
    if is_half(dtype) and dtype != np.float16:
        return (number.view(_U32) + 0x8000 >> 16).to(_U16)
    return number


def narrow(number: Value, dtype: DType) -> Value:
    bits = number.view(_U32)
    if dtype != np.float16:
        rounded = where(number.is_nan(), 0x7FC00000, bits + 0x7FFF + (bits >> 16 & 1))
        return (rounded >> 16).to(_U16)
    if Target.converts_float16:
        return number.to(np.float16).view(_U16)
    size = bits & 0x7FFFFFFF
    normal = (size - (112 << 23) + 0xFFF + (size >> 13 & 1)) >> 13
    subnormal = (size.view(_F32) + 0.5).view(_U32) - (126 << 23)  # the addition does the rounding
    half = where(size < 113 << 23, subnormal, where(size < 143 << 23, normal, 0x7C00))
    return (where(number.is_nan(), 0x7E00, half) | bits >> 16 & 0x8000).to(_U16)
