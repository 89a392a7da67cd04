"""Loads and stores."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from llvmlite import ir

from hal_cpu.simd import halves
from hal_cpu.simd.control import Variable, choose, loop, on_stack, when
from hal_cpu.simd.values import (
    INT64,
    MASK,
    DType,
    Target,
    Value,
    as_value,
    call,
    constant,
    llvm_type,
    maximum,
    part_lanes,
)

CACHE_LINE = 64
BYTE: DType = np.dtype(np.uint8)
_BYTES = ir.IntType(8).as_pointer()
_STACK_BYTES = 32 << 10  # a program may give its threads small stacks

Index = Value | int


def held_as(dtype: DType) -> DType:
    """The dtype of the bits in memory."""
    return np.dtype(f"u{dtype.itemsize}") if halves.is_half(dtype) or dtype.kind == "b" else dtype


def computed_as(dtype: DType) -> DType:
    return np.dtype(np.float32) if halves.is_half(dtype) else held_as(dtype)


def decode(bits: Value, dtype: DType) -> Value:
    return halves.widen(bits, dtype) if halves.is_half(dtype) else bits


@contextmanager
def heap() -> Iterator[Variable]:
    """Code that may take large local buffers. If one is refused, it is skipped, and this is set."""
    builder, Target.heap = Target.builder, []
    failed = Variable(constant(False, MASK))
    check, work, done = (builder.append_basic_block() for _ in range(3))
    builder.branch(check)
    builder.position_at_end(work)
    yield failed
    builder.branch(done)
    builder.position_at_end(check)  # only now are the buffers known
    for pointer in Target.heap:
        failed.value |= Value([builder.icmp_unsigned("==", pointer, _BYTES(None))], MASK)
    builder.cbranch(failed.value.ir, done, work)
    builder.position_at_end(done)
    for pointer in Target.heap:
        call("free", ir.VoidType(), pointer)


def _on_heap(nbytes: int) -> Any:
    builder = Target.builder
    with builder.goto_entry_block():
        pointer = call("malloc", _BYTES, constant(nbytes + CACHE_LINE).ir)
        Target.heap.append(pointer)
        start = Value([builder.ptrtoint(pointer, llvm_type(INT64))], INT64)
        return builder.gep(pointer, [(start * -1 & CACHE_LINE - 1).ir])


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
    def local(cls, size: int, dtype: DType, alignment: int = CACHE_LINE) -> Buffer:
        """Uninitialised memory of this thread's own, until the kernel ends."""
        if (nbytes := size * dtype.itemsize) > _STACK_BYTES:
            return cls(_on_heap(nbytes), constant(size), dtype)
        pointer = on_stack(ir.ArrayType(llvm_type(held_as(dtype)), size))
        pointer.align = alignment
        return cls(pointer, constant(size), dtype)

    def until(self, size: Value) -> Buffer:
        return Buffer(self._pointer, size, self.stored)

    def view(self, dtype: DType, start: Index) -> Buffer:
        """The memory from element `start` on, as another dtype."""
        size = (self.size - start) * self.stored.itemsize // dtype.itemsize
        return Buffer(self._address(start, _BYTES), size, dtype)

    def address(self, index: Index) -> Value:
        pointer = self._address(index, _BYTES)
        return Value([Target.builder.ptrtoint(pointer, llvm_type(INT64))], INT64)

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
            for i in self._inside(index, lanes):
                spare.copy(i, self, index + i, 1)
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
            for i in self._inside(index, bits.lanes):
                self.copy(index + i, spare, i, 1)

        choose(self._holds(index, bits.lanes), lambda: self._put_bits(index, bits), at_edge, True)

    def put_past_cache(self, index: Index, line: Value) -> None:
        """Store a whole cache line, non-temporally."""
        builder, (address,) = Target.builder, self._parts(index, line.lanes)
        hint = builder.module.add_metadata([constant(1, np.int32).ir])
        builder.store(line.ir, address, align=CACHE_LINE).set_metadata("nontemporal", hint)

    def copy(self, index: Value, source: Buffer, start: Value, count: Index) -> None:
        """Copy a few elements, byte by byte.

        A call of memcpy, however rare, would cost the loop around it its vector registers. The
        atomic store is a plain one that LLVM does not turn into such a call.
        """
        target, source = self.view(BYTE, index), source.view(BYTE, start)
        for i in loop(0, count * self._bits.itemsize):
            Target.builder.store_atomic(source[i].ir, target._address(i, _BYTES), "monotonic", 1)

    def increment(self, index: Index) -> Value:
        """Add 1 atomically, and give the integer as it was."""
        (address,) = self._parts(index, 0)
        one = constant(1, self.dtype)
        return one.each(lambda part: Target.builder.atomic_rmw("add", address, part, "monotonic"))

    def prefetch(self, index: Value, lanes: int = 1, far: bool = False) -> None:
        """Ask for these elements early. Any index is safe.

        Those needed `far` later stop at the second cache, which can wait for more lines at once.
        """
        read, keep, data = (constant(flag, np.int32).ir for flag in (0, 2 if far else 3, 1))
        for ahead in range(0, lanes, CACHE_LINE // self._bits.itemsize):
            line = self._address(index + ahead, _BYTES)
            call("llvm.prefetch.p0", ir.VoidType(), line, read, keep, data)

    def _encode(self, value: Value) -> Value:
        if value.dtype == self._bits:  # also a half that is already narrowed
            return value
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

    def _inside(self, index: Value, lanes: int) -> Iterator[Value]:
        """Loop over the lanes that lie in the buffer."""
        for i in loop(0, lanes):
            with when(self._holds(index + i, 1)):
                yield i
