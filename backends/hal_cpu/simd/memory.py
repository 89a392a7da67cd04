"""Loads and stores."""

from __future__ import annotations

from typing import Any

import numpy as np
from llvmlite import ir

from hal_cpu.simd import halves
from hal_cpu.simd.control import choose, on_stack
from hal_cpu.simd.values import (
    DType,
    Target,
    Value,
    as_value,
    call,
    constant,
    llvm_type,
    maximum,
    minimum,
    part_lanes,
)

CACHE_LINE = 64
_BYTES = ir.IntType(8).as_pointer()

Index = Value | int


def held_as(dtype: DType) -> DType:
    """The dtype of the bits in memory."""
    return np.dtype(f"u{dtype.itemsize}") if halves.is_half(dtype) or dtype.kind == "b" else dtype


def computed_as(dtype: DType) -> DType:
    return np.dtype(np.float32) if halves.is_half(dtype) else held_as(dtype)


def decode(bits: Value, dtype: DType) -> Value:
    return halves.widen(bits, dtype) if halves.is_half(dtype) else bits


class Buffer:
    """Flat memory of `size` elements. Halves are read and written as float32, bools as uint8.

    Indexing, `get` and `put` trust their index. `load` and `store` skip the lanes outside the
    buffer, so a kernel may always take a whole vector and never needs a scalar tail.
    """

    def __init__(self, pointer: Any, size: Value, dtype: DType) -> None:
        self.size = size
        self.stored = dtype
        self.dtype = computed_as(dtype)
        self._bits = held_as(dtype)
        self._pointer = Target.builder.bitcast(pointer, llvm_type(self._bits).as_pointer())

    @classmethod
    def at(cls, address: Value, size: Value, dtype: DType) -> Buffer:
        return cls(Target.builder.inttoptr(address.ir, _BYTES), size, dtype)

    @classmethod
    def local(cls, size: int, dtype: DType) -> Buffer:
        """Uninitialised memory on the thread's stack."""
        pointer = on_stack(ir.ArrayType(llvm_type(held_as(dtype)), size))
        pointer.align = CACHE_LINE
        return cls(pointer, constant(size), dtype)

    def until(self, size: Value) -> Buffer:
        return Buffer(self._pointer, size, self.stored)

    def view(self, dtype: DType, start: Value) -> Buffer:
        """The elements from `start` on, as another dtype of the same size."""
        return Buffer(self._address(start, _BYTES), self.size - start, dtype)

    def __getitem__(self, index: Index) -> Value:
        return self.get(index, 0)

    def __setitem__(self, index: Index, value: Value | int) -> None:
        self.put(index, as_value(value, self.dtype))

    def get(self, index: Index, lanes: int) -> Value:
        return decode(self._get_bits(index, lanes), self.stored)

    def put(self, index: Index, value: Value) -> None:
        self._put_bits(index, self._encode(value))

    def load(self, index: Value, lanes: int) -> Value:
        """A vector from `index` on. Lanes outside the buffer hold anything."""

        def at_edge() -> Value:
            spare = Buffer.local(lanes, self._bits)
            spare.put(0, constant([0] * lanes, self._bits))
            first, count = self._inside(index, lanes)
            spare._copy(first - index, self, first, count)
            return spare.get(0, lanes)

        bits = choose(
            self._holds(index, lanes), lambda: self._get_bits(index, lanes), at_edge, True
        )
        return decode(bits, self.stored)

    def store(self, index: Value, value: Value) -> None:
        bits = self._encode(value)

        def at_edge() -> None:
            spare = Buffer.local(bits.lanes, self._bits)
            spare.put(0, bits)
            first, count = self._inside(index, bits.lanes)
            self._copy(first, spare, first - index, count)

        choose(self._holds(index, bits.lanes), lambda: self._put_bits(index, bits), at_edge, True)

    def increment(self, index: Index) -> Value:
        """Add 1 atomically, and give the integer as it was."""
        (address,) = self._parts(index, 0)
        one = constant(1, self.dtype)
        return one.each(lambda part: Target.builder.atomic_rmw("add", address, part, "monotonic"))

    def prefetch(self, index: Value, lanes: int = 1) -> None:
        """Ask for these elements early. Any index is safe."""
        read, keep, data = (constant(flag, np.int32).ir for flag in (0, 3, 1))
        for ahead in range(0, lanes, CACHE_LINE // self._bits.itemsize):
            line = self._address(index + ahead, _BYTES)
            call("llvm.prefetch.p0", ir.VoidType(), line, read, keep, data)

    def _encode(self, value: Value) -> Value:
        value = value.to(self.dtype)
        return halves.narrow(value, self.stored) if halves.is_half(self.stored) else value

    def _address(self, index: Index, pointer_type: Any) -> Any:
        builder = Target.builder
        return builder.bitcast(builder.gep(self._pointer, [as_value(index).ir]), pointer_type)

    def _get_bits(self, index: Index, lanes: int) -> Value:
        parts = (Target.builder.load(part, align=1) for part in self._parts(index, lanes))
        return Value(parts, self._bits, lanes)

    def _put_bits(self, index: Index, bits: Value) -> None:
        for part, address in zip(bits.parts, self._parts(index, bits.lanes), strict=True):
            Target.builder.store(part, address, align=1)

    def _parts(self, index: Index, lanes: int) -> list[Any]:
        size = part_lanes(lanes)
        pointer = llvm_type(self._bits, size).as_pointer()
        return [self._address(index + i, pointer) for i in range(0, lanes or 1, size or 1)]

    def _holds(self, index: Value, lanes: int) -> Value:
        # Unsigned, so that one comparison also refuses a negative index.
        return index.view(np.uint64) < maximum(self.size - (lanes - 1), 0).view(np.uint64)

    def _inside(self, index: Value, lanes: int) -> tuple[Value, Value]:
        first = maximum(index, 0)
        return first, maximum(minimum(index + lanes, self.size) - first, 0)

    def _copy(self, index: Value, source: Buffer, start: Value, count: Value) -> None:
        ends = self._address(index, _BYTES), source._address(start, _BYTES)
        nbytes, volatile = count * self._bits.itemsize, constant(0, bool)
        call("llvm.memcpy.p0.p0.i64", ir.VoidType(), *ends, nbytes.ir, volatile.ir)
