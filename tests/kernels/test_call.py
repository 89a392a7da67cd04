"""A user's registered kernel takes part in ordering and failures as the built-in ones do."""

import numpy as np
import pytest

import hal
from hal.kernels import call, register


def floats(values, place):
    return hal.tensor(values, place=place, dtype="float32")


def test_a_kernel_runs_in_the_context_that_the_call_names(place):
    register("where", place.backend)(lambda context, *args: (context, hal.current_context(place)))
    x, context = floats([1], place), hal.Context(place)
    assert call("where", x) == (place.context, place.context)
    assert call("where", x, context=context) == call("where", context=context) == (context, context)
    with context:
        assert call("where", x) == (context, context)
    assert hal.current_context(place) is place.context


def test_a_write_comes_after_earlier_reads_and_before_later_ones_on_any_context(place):
    @register("double", place.backend, writes=(0,))
    def double(context, x):
        hal.ops.add(x, x, out=x)

    x, gate = floats([1, 2], place), hal.HostEvent()
    reader, writer = hal.Context(place), hal.Context(place)
    reader.wait(gate)
    with reader:
        before = x.copy()
    call("double", x, context=writer)
    after = x.copy()
    assert not writer.record().query()
    gate.set_finished()
    assert (before.tolist(), after.tolist()) == ([1, 2], [2, 4])


def test_a_kernel_may_compute_with_the_vendors_arrays(place):
    @register("scale", place.backend, ["float32"])
    def scale(context, x, factor):
        out = hal.empty(x.shape, x.dtype, context=context)
        out.native()[:] = x.native() * np.float32(factor)
        return out

    with hal.Context(place):
        x = hal.full(1 << 20, 3, "float32", place)
    out = call("scale", x, 2.0, context=hal.Context(place))
    x.copy_from(np.zeros(x.shape, x.dtype))
    assert (hal.ops.add(out, 1).numpy() == 7).all()


@pytest.mark.parametrize("writes", [(), (0,)])
def test_writes_decides_whether_a_reader_waits_for_the_kernel(place, writes):
    register("touch", place.backend, writes=writes)(lambda context, x: None)
    x, gate, held = floats([1], place), hal.HostEvent(), hal.Context(place)
    held.wait(gate)
    call("touch", x, context=held)
    x.copy()
    done = place.context.record()
    if writes:
        assert not done.query()
    else:
        done.synchronize(timeout=30)
    gate.set_finished()
    done.synchronize(timeout=30)


def test_a_kernels_error_reaches_the_caller_and_the_place_stays_usable(place):
    @register("fails", place.backend, writes=(0,))
    def fails(context, x):
        raise KeyError("mine")

    x, context = floats([1], place), hal.Context(place)
    with pytest.raises(KeyError, match="mine"):
        call("fails", x, context=context)
    assert hal.current_context(place) is place.context
    context.synchronize()
    assert x.tolist() == [1]


def test_results_of_a_failed_input_are_failed(place):
    register("fresh", place.backend)(lambda context, x: {"out": floats([5], place)})
    gate, held = hal.HostEvent(), hal.Context(place)
    held.wait(gate)
    with held:
        x = floats([1], place)
    gate.set_failed(OSError("no data"))
    with pytest.raises(OSError, match="no data"):
        call("fresh", x, context=hal.Context(place))["out"].numpy()


def test_an_empty_output_of_a_failed_input_is_failed(place):
    gate, held, out = hal.HostEvent(), hal.Context(place), floats([], place)
    held.wait(gate)
    with held:
        table = floats([1], place)
    gate.set_failed(OSError("no data"))
    call("gather", table, hal.empty(0, "int64", place), out)
    with pytest.raises(OSError, match="no data"):
        out.numpy()


def test_a_queued_kernels_error_marks_what_it_writes(place):
    @register("fails", place.backend, writes=(0,), queued=True)
    def fails(context, out):
        raise KeyError("mine")

    x, gate, held = floats([1], place), hal.HostEvent(), hal.Context(place)
    held.wait(gate)
    call("fails", x, context=held)
    gate.set_finished()
    with pytest.raises(KeyError, match="mine"):
        x.numpy()
    x.copy_from([3])
    assert x.tolist() == [3]


def test_the_memcpy_kernels_can_be_called_by_name(place):
    source, back = floats([1, 2, 3], "cpu"), hal.zeros(3, "float32", place.pinned)
    first, second = hal.empty(3, "float32", place), hal.empty(3, "float32", place)
    call("memcpy_h2d", first, source)
    call("memcpy_d2d", second, first)
    call("memcpy_d2h", back, second)
    call("memcpy_d2d", first[:0], second[:0])
    assert back.tolist() == [1, 2, 3]


def test_a_bad_call_is_refused_before_the_kernel_runs(place):
    register("writer", place.backend, writes=(1,))(pytest.fail)
    register("queued", place.backend, queued=True)(pytest.fail)
    x, offsets = floats([1, 2, 3], place), hal.LoD([[0, 3]]).device(place)
    for error, message, arguments in [
        (ValueError, "needs context=", ("writer", 1)),
        (TypeError, "argument 1, so that must be a tensor", ("writer", x)),
        (TypeError, "argument 1, so that must be a tensor", ("writer", x, np.ones(3))),
        (ValueError, "read-only", ("writer", x, offsets)),
        (TypeError, "an argument itself", ("queued", [x])),
        (TypeError, "takes x, y, out", ("multiply", x, 2)),
        (TypeError, "two tensors", ("memcpy_h2d", x, np.ones(3, "float32"))),
        (ValueError, "12 and 8 bytes", ("memcpy_d2d", x, floats([1, 2], place))),
        (ValueError, "do not overlap", ("memcpy_d2d", x[:2], x[1:])),
    ]:
        with pytest.raises(error, match=message):
            call(*arguments)
    with pytest.raises(TypeError, match=r"hal\.Context"):
        call("writer", x, x, context=place)
    assert x.tolist() == [1, 2, 3]
