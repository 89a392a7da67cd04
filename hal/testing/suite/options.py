"""What a backend may leave out. If it is there it must work; if not, say UnsupportedError."""

from __future__ import annotations

import numpy as np
import pytest

import hal
from hal.testing.suite.base import Base, NewContext, cases
from hal.testing.suite.events import long_copy


class Options(Base):
    def test_pinned_memory_is_host_memory(self, place: hal.Place) -> None:
        with self.optional(place, "pinned memory"):
            if place.pinned is hal.Place("cpu") and not place.is_host:
                raise hal.UnsupportedError(f"{place} has no pinned allocator")
            pinned = hal.zeros((3,), "int32", place.pinned)
            np.asarray(pinned)[:] = [1, 2, 3]
            assert pinned.to(place).tolist() == [1, 2, 3]

    def test_timing_events_measure_the_work_between_them(
        self, place: hal.Place, new_context: NewContext
    ) -> None:
        with self.optional(place, "timing"), new_context() as context:
            x, start = hal.zeros((1 << 20,), "int32", place), context.record(timing=True)
            long_copy(x)
            middle = context.record(timing=True)
            long_copy(x)
            assert 0 < middle.elapsed_ms(start) < context.record(timing=True).elapsed_ms(start)

    @cases("kind", "stream", "blas", "dnn")
    def test_handle_is_made_once(
        self, place: hal.Place, new_context: NewContext, kind: str
    ) -> None:
        context = new_context()
        with self.optional(place, f"{kind} handle"):
            handle = context.handle(kind)
            assert handle is not None
            assert context.handle(kind) == handle != new_context().handle(kind)

    def test_context_borrows_a_stream(self, place: hal.Place, new_context: NewContext) -> None:
        lender = new_context()
        with self.optional(place, "stream handle"):
            with hal.Context(place, stream=lender.handle("stream")) as borrower:
                first = hal.tensor([1, 2], place=place).copy()
            borrower.close()
            with lender:
                assert first.copy().tolist() == [1, 2]

    def test_compiled_kernel_gets_a_view_as_one_pointer(self, place: hal.Place) -> None:
        expected = np.arange(3000)
        tensor = hal.tensor(expected, place=place)
        with self.optional(place, "compiling"):
            kernel = hal.kernels.compile(self.doubling_source(place), "twice", place)
            kernel.launch(2001, tensor[3:2004], np.int64(2001))
            expected[3:2004] *= 2
            np.testing.assert_array_equal(tensor.numpy(), expected)

    def test_source_that_does_not_compile_leaves_the_place_usable(self, place: hal.Place) -> None:
        tensor = hal.tensor([1, 2], place=place)
        with self.optional(place, "compiling"):
            with pytest.raises(hal.CompileError):
                hal.kernels.compile("this is no program", "mistaken", place)
            assert tensor.copy().tolist() == [1, 2]
