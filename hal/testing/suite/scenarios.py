"""The five founding scenarios, which come from PaddlePaddle's platform tests."""

from __future__ import annotations

from typing import Any

import numpy as np
import pytest

import hal
from hal.memory.storage import Chunk
from hal.testing.suite.base import TIMEOUT, Base, NewContext, cases


def watched_allocator(place: hal.Place) -> tuple[hal.Allocator, dict[int, int]]:
    """A new allocator, and the size of each chunk that it has from the driver, by base pointer."""
    chunks: dict[int, int] = {}

    class Watched(type(place.allocator)):  # type: ignore[misc]
        def driver_allocate(self, nbytes: int) -> Chunk:
            chunk: Chunk = super().driver_allocate(nbytes)
            assert chunk.base_ptr not in chunks, "the driver gave two live chunks one base pointer"
            chunks[chunk.base_ptr] = nbytes
            return chunk

        def driver_free(self, chunk: Chunk) -> None:
            del chunks[chunk.base_ptr]
            super().driver_free(chunk)

    return Watched(place), chunks


class Scenarios(Base):
    def test_event_follows_a_pending_upload(
        self, place: hal.Place, new_context: NewContext, gate: hal.HostEvent
    ) -> None:
        context, other, event = new_context(), new_context(), hal.Event(place)
        assert event.query()
        event.record(context)
        event.synchronize(TIMEOUT)
        assert event.query()

        values = np.arange(1_000_000, dtype=np.float32)
        source = hal.tensor(values, place=place.pinned)
        with context:
            target = hal.empty(values.shape, "float32", place)
            context.wait(gate)
            target.copy_from(source)
        event.record(context)
        assert not event.query()
        other.wait(event)
        assert not event.query()
        gate.set_finished()
        event.synchronize(TIMEOUT)
        assert event.query()
        np.testing.assert_array_equal(target.numpy(), values)

    def test_host_event_is_recorded_finished_and_reset(self, place: hal.Place) -> None:
        event = hal.HostEvent()
        event.record(place.context)
        event.set_finished()
        assert event.query()
        event.record(place.context)
        assert not event.query()
        event.reset()
        assert not event.query()

    def test_context_takes_its_five_allocators(
        self, place: hal.Place, new_context: NewContext
    ) -> None:
        context, cpu = new_context(), hal.Place("cpu")
        context.allocator, chunks = watched_allocator(place)
        context.host_allocator = cpu.allocator
        context.zero_allocator = place.zero_allocator
        context.host_zero_allocator = cpu.zero_allocator
        context.pinned_allocator = place.pinned.allocator
        for where in (cpu, place.pinned, place):
            for count in (0, 5):
                made = hal.empty((count,), "int32", where, context)
                assert (made.place, made.nbytes) == (where, 4 * count)
        assert made.allocation.base_ptr in chunks

    def test_context_runs_the_vendors_arithmetic(
        self, place: hal.Place, new_context: NewContext
    ) -> None:
        with self.optional(place, "native arrays"), new_context():
            array: Any = hal.tensor(np.arange(6, dtype=np.float32), place=place)[1:].native()
            total = array + array
            assert (total.get() if hasattr(total, "get") else total).tolist() == [2, 4, 6, 8, 10]

    def test_empty_host_tensor_from_a_device_context(self, new_context: NewContext) -> None:
        context = new_context()
        for allocator in (context.host_zero_allocator, new_context().host_zero_allocator):
            context.host_zero_allocator = allocator
            made = hal.empty((0,), "float32", "cpu", context)
            assert (made.dtype.name, made.size, str(made.place)) == ("float32", 0, "cpu")

    def test_pool_returns_the_same_context(self, place: hal.Place) -> None:
        assert place.context is hal.Place(str(place)).context is hal.current_context(place)

    @cases("batch", 1, 10, 100)
    def test_base_pointer_is_the_drivers(
        self, place: hal.Place, new_context: NewContext, batch: int
    ) -> None:
        context = new_context()
        context.allocator, chunks = watched_allocator(place)
        largest = place.allocator.max_alloc_size // 100
        for sizes in np.random.default_rng(batch).integers(1, largest, (100 // batch, batch)):
            live = [hal.empty((size,), "uint8", place, context) for size in sizes.tolist()]
            while live:
                self._assert_base_pointer(live.pop(), chunks)
            context.allocator.release()
            assert not chunks

    def test_base_pointer_of_small_allocations_is_their_chunks(
        self, place: hal.Place, new_context: NewContext
    ) -> None:
        context = new_context()
        context.allocator, chunks = watched_allocator(place)
        for tensor in [hal.empty((size,), "uint8", place, context) for size in range(1, 9000, 500)]:
            self._assert_base_pointer(tensor, chunks)

    def _assert_base_pointer(self, tensor: hal.Tensor, chunks: dict[int, int]) -> None:
        allocation = tensor.allocation
        assert allocation.offset + allocation.nbytes <= chunks[allocation.base_ptr]
        assert self.driver_base_ptr(tensor) in (None, allocation.base_ptr)

    def test_base_pointer_of_zero_bytes_is_null(self, place: hal.Place) -> None:
        for allocator in (place.allocator, place.zero_allocator):
            made = allocator.allocate(0)
            assert (made.place, made.nbytes, made.ptr, made.base_ptr) == (place, 0, 0, 0)

    def test_compiled_kernel_doubles_offsets_on_the_device(self, place: hal.Place) -> None:
        rows = hal.zeros((14, 16), "float32", place).with_lod([range(0, 15, 2)])
        assert (rows.lod.element(0, 2)[0], rows.lod.element(0, 4)[0]) == (4, 8)
        offsets = hal.MixVector(rows.lod[0])
        with self.optional(place, "compiling"):
            kernel = hal.kernels.compile(self.doubling_source(place), "twice", place)
            kernel.launch(len(offsets), offsets.device(place, mutable=True), np.int64(len(offsets)))
            assert offsets.host().tolist() == list(range(0, 29, 4))

    def test_lod_of_three_levels_reaches_the_device(self, place: hal.Place) -> None:
        inner = [[0, 2, 4, 5], [0, 1, 6, 8, 10, 11]]
        with pytest.raises(hal.LoDError, match="level 0"):
            hal.LoD([[0, 1, 2], *inner])
        lod = hal.LoD([[0, 1, 3], *inner])
        assert [lod.device(place, level).tolist() for level in range(3)] == [[0, 1, 3], *inner]

    @cases("pinned", True, False)
    def test_memcpy_keeps_values_shape_dtype_and_layout(
        self, place: hal.Place, pinned: bool
    ) -> None:
        values = np.arange(36, dtype=np.float32).reshape(3, 2, 2, 3)
        host = place.pinned if pinned else hal.Place("cpu")
        there = hal.tensor(values, place="cpu", layout="NCHW").to(place)
        back = there.to(host)
        assert (there.place, back.place) == (place, host)
        assert (back.shape, back.dtype, back.layout) == (values.shape, values.dtype, "NCHW")
        np.testing.assert_array_equal(np.asarray(back), values)
