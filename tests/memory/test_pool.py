"""Limits, reuse, and what running out of memory says."""

import gc
import random
import sys
import weakref
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import simulated
from harness import Background, gated, own_allocator, run_program

import hal
from hal import plugin
from hal.capturing import run_with
from hal.queues.tasks import Task
from hal.runtime.context import queue_of
from hal.symbols import recording

KIB, MIB = 1 << 10, 1 << 20


@pytest.fixture
def context(place):
    with hal.Context(place) as context:
        allocator = own_allocator(context)
        yield context
    context.close()
    allocator.release()


def test_an_idle_chunk_makes_way_under_a_limit(context):
    allocator = context.allocator
    allocator.limit = 1024 * KIB
    allocator.allocate(512 * KIB)
    kept = allocator.allocate(768 * KIB)
    with pytest.raises(hal.OutOfMemoryError) as caught:
        allocator.allocate(2048 * KIB)
    for fact in ("requested 2 MiB", "Live: 768 KiB", "cached: 0", "limit: 1 MiB", "Drop tensors"):
        assert fact in str(caught.value)
    assert allocator.allocate(100).nbytes == 100 and kept.nbytes == 768 * KIB


def test_small_blocks_do_not_pin_a_large_chunk_under_a_limit(context):
    allocator = context.allocator
    allocator.limit = 8 * MIB
    kept = [allocator.allocate(MIB)]
    allocator.allocate(4 * MIB)
    kept += [allocator.allocate(MIB), allocator.allocate(MIB), allocator.allocate(4 * MIB)]
    assert allocator.stats().peak_reserved <= 8 * MIB


def test_small_blocks_do_not_pin_a_large_chunk_on_a_full_device(sim):
    sim.room = 100 * MIB
    with pytest.raises(hal.OutOfMemoryError):
        [sim.allocator.allocate(60 * MIB) for _ in range(2)]
    kept = sim.allocator.allocate(2 * MIB)
    assert sim.allocator.allocate(90 * MIB).base_ptr != kept.base_ptr


def test_a_small_block_never_pins_a_huge_chunk():
    allocator = own_allocator(hal.Context("cpu"))
    allocator.allocate(300 * MIB)
    kept = allocator.allocate(2 * MIB)
    assert allocator.release() == 300 * MIB and kept.nbytes


def test_the_whole_limit_can_be_used_despite_rounding(context):
    context.allocator.limit = 1000
    assert context.allocator.allocate(context.allocator.max_alloc_size).nbytes == 1000


def test_the_cap_on_one_buffer_is_told_from_a_full_device(sim):
    assert sim.allocator.allocate(99 * MIB).nbytes == 99 * MIB
    with pytest.raises(hal.OutOfMemoryError, match=r"101 MiB.*one buffer is capped at 100 MiB"):
        sim.allocator.allocate(101 * MIB)
    sim.room = 50 * MIB
    sim.allocator.release()
    with pytest.raises(hal.OutOfMemoryError, match=r"60 MiB.*device.*is full.*limit: none"):
        sim.allocator.allocate(60 * MIB)
    assert hal.full((2,), 1, "int64", sim).tolist() == [1, 1]


def test_a_request_beyond_the_whole_device_and_a_bad_limit_are_named_as_such():
    allocator = own_allocator(hal.Context("cpu"))
    with pytest.raises(hal.OutOfMemoryError, match=r"holds only.*Check the shape"):
        allocator.allocate(1 << 60)
    with pytest.raises(TypeError, match="'2GiB'; give a whole number of bytes"):
        allocator.limit = "2GiB"


def test_idle_chunks_of_another_allocator_cause_no_error(sim):
    sim.room = 100 * MIB
    other = own_allocator(hal.Context(sim))
    other.allocate(80 * MIB)
    assert sim.allocator.allocate(80 * MIB).nbytes and other.stats().reserved == 0


def test_tensors_in_a_dead_cycle_cause_no_error(context):
    context.allocator.limit = 4 * MIB
    gc.disable()
    try:
        cycle = [context.allocator.allocate(3 * MIB)]
        cycle.append(cycle)
        del cycle
        assert context.allocator.allocate(3 * MIB).nbytes == 3 * MIB
    finally:
        gc.enable()


def test_allocation_waits_for_pending_frees(sim):
    sim.allocator.limit = 4 * MIB
    for value in range(4):
        with hal.Context(sim):
            last = hal.full((3 * MIB,), value, "u1", sim)[:1].copy()
    assert last.tolist() == [3]


def test_allocation_never_waits_for_gated_work_and_names_its_bytes(place):
    context, gate = gated(place)
    allocator = own_allocator(context, limit=4 * MIB)
    with context:
        hal.zeros((3 * MIB,), "u1", place)
        with pytest.raises(hal.OutOfMemoryError, match="behind a gate holds 3 MiB"):
            hal.zeros((3 * MIB,), "u1", place)
        assert allocator.release() == 0
        gate.set_finished()
        assert not hal.zeros((3 * MIB,), "u1", place).numpy().any()


def test_an_array_behind_a_gate_counts_against_the_host_allocators_limit(place):
    context, gate = gated(place)
    context.host_allocator = own_allocator(hal.Context("cpu"), limit=4 * MIB)
    x = hal.empty((3 * MIB,), "u1", place)
    with context:
        x.copy_from(np.ones(3 * MIB, "u1"))
        with pytest.raises(hal.OutOfMemoryError, match=r"on cpu.*behind a gate holds 3 MiB"):
            x.copy_from(np.zeros(3 * MIB, "u1"))
    gate.set_finished()
    assert x.numpy().all()


def test_direct_mode_gives_each_allocation_its_own_exact_chunk(place, monkeypatch):
    monkeypatch.setenv("HAL_ALLOCATOR", "direct")
    context, gate = gated(place)
    allocator = own_allocator(context)
    with context:
        x = hal.full((101,), 1, "u1", place)
        y = x.copy()
    assert x.allocation.offset == y.allocation.offset == 0
    del x
    assert allocator.stats().reserved == 202
    gate.set_finished()
    assert y.numpy().all() and allocator.stats().reserved == 101


def test_settings_come_from_the_environment():
    program = """
        allocator = hal.Place("cpu").allocator
        kept = allocator.allocate(3)
        print(allocator.limit, allocator.stats().reserved)
    """
    assert run_program(program, HAL_MEMORY_LIMIT="2GiB", HAL_ALLOCATOR="direct") == [f"{2 << 30} 3"]


def run_batches(context, work):
    """The driver's calls, and peak reserved over peak allocated, for 10,000 batches."""
    pool, calls, sizes = context.allocator._pool, [], random.Random(0)
    allocate, free = pool._allocate, pool._free
    pool._allocate = lambda nbytes: calls.append(nbytes) or allocate(nbytes)
    pool._free = lambda chunk: calls.append(None) or free(chunk)
    # Growth is the hard case, so some batches come in rising order.
    first = [n * MIB for n in (1, 20, 50, 60, 63)]
    for nbytes in first + [sizes.randint(MIB, 64 * MIB) for _ in range(10_000 - len(first))]:
        work(hal.empty((nbytes,), "u1", context=context))
    context.synchronize()
    stats = context.allocator.stats()
    return len(calls), stats.peak_reserved / stats.peak_allocated


@pytest.mark.parametrize("busy", [False, True], ids=["idle", "with queued work"])
def test_ten_thousand_batches_reserve_little_and_seldom_call_the_driver(context, busy):
    seed = hal.zeros((160 * KIB,), "u1", context.place)
    calls, ratio = run_batches(context, lambda x: busy and x[: len(seed)].copy_from(seed))
    assert calls < 100 and ratio <= 1.5


def test_ten_thousand_batches_on_a_device_that_lags():
    context = simulated.new_place().context
    calls, ratio = run_batches(context, lambda x: hal.kernels.call("fill", x[:1], np.uint8(1)))
    assert calls < 100 and ratio <= 1.5


def test_threads_never_share_a_block(context):
    def churn(value):
        sizes = random.Random(value)
        with context:
            for _ in range(100):
                x = hal.full((sizes.choice([8, 8, 5000, 2 * MIB]),), value, "u1", context.place)
                assert (x[-8:].copy().numpy() == value).all()

    for thread in [Background(lambda value=value: churn(value)) for value in range(4)]:
        thread.result()
    context.synchronize()
    assert context.allocator.stats().allocated == 0


def test_no_view_of_the_driver_outlives_its_allocation(monkeypatch):
    place, views = simulated.new_place("full"), []
    make_view, free = simulated.Allocator.driver_view, place.allocator._pool._free

    def noted_view(*args):
        views.append(weakref.ref(view := make_view(*args)))
        return view

    def checked_free(chunk):
        assert not any(view() is not None for view in views)
        free(chunk)

    monkeypatch.setattr(simulated.Allocator, "driver_view", noted_view)
    monkeypatch.setattr(place.allocator._pool, "_free", checked_free)
    place.context.wait(gate := hal.HostEvent())
    # The fill runs after its tensor is dropped, and a traceback might hold on to the storage.
    storage = hal.zeros(100, "int64", place).storage
    assert place.allocator.stats().allocated == 0
    gate.set_finished()
    assert place.allocator.release() > 0
    assert views and storage.nbytes


def in_a_kernel(context, function):
    queue_of(context).submit(Task("test", lambda context: function()))


def test_scratch_of_several_sizes_takes_turns_in_one_block(monkeypatch):
    context = simulated.new_place().context
    in_a_kernel(context, lambda: plugin.scratch(context, (9000,), "u1"))
    monkeypatch.setattr(context.allocator._cache.pool, "take", None)
    for size in (10, 5000, 9000, 700):
        in_a_kernel(context, lambda size=size: plugin.scratch(context, (size,), "u1"))
    assert context.allocator.stats().peak_allocated < 10_000


def test_scratch_in_a_larger_block_is_viewed_at_its_own_size():
    context, sizes = simulated.new_place().context, []

    def look(size):
        sizes.append(len(plugin.device_view(plugin.scratch(context, (size,), "u1"))))

    for size in (9001, 40, 9001):
        in_a_kernel(context, partial(look, size))
    assert sizes == [9001, 40, 9001]


def test_small_scratch_asks_a_full_device_for_no_more_than_it_needs():
    context = simulated.new_place().context
    context.place.room = 16 * MIB
    sizes = (12 * MIB, 10)
    in_a_kernel(context, lambda: [plugin.scratch(context, (n,), "u1").nbytes for n in sizes])
    assert context.allocator.stats().peak_reserved <= 14 * MIB


def workspaces(context, *sizes):
    """The addresses and sizes that one kernel gets. It keeps them all to its end."""
    found = []
    in_a_kernel(context, lambda: found.extend(plugin.workspace(context, n) for n in sizes))
    return [(tensor.pointer, tensor.nbytes) for tensor in found]


@pytest.fixture
def working():
    context = simulated.new_place().context
    hal.empty((1,), "u1", context.place)
    return context


def test_the_next_kernel_gets_the_same_workspace_if_that_is_large_enough(working, monkeypatch):
    [(start, _)] = workspaces(working, 9001)
    with monkeypatch.context() as patch:
        patch.setattr(working.allocator._cache, "take", None)
        for size in (9001, 40, 9001):
            assert working.allocator.stats().allocated == 0
            assert workspaces(working, size) == [(start, 9001)]
    assert workspaces(working, 9002)[0][1] == 9002


def test_the_workspaces_of_one_kernel_lie_apart(working):
    for _ in range(2):
        starts = sorted(start for start, _ in workspaces(working, KIB, KIB, KIB))
        assert min(np.diff(starts)) >= KIB


def test_a_workspace_in_use_serves_no_other_context(working):
    other = hal.Context(working.place)
    with other:
        hal.empty((1,), "u1", other.place)
    working.stream.paused = True
    first, second = workspaces(working, KIB), workspaces(other, KIB)
    working.stream.paused = False
    assert first != second


def test_no_workspace_is_kept_if_memory_is_scarce(working):
    workspaces(working, 8 * MIB)
    working.allocator.limit = 12 * MIB
    assert [workspaces(working, size)[0][1] for size in (7 * MIB, KIB)] == [7 * MIB, KIB]


def test_no_workspace_is_kept_if_it_is_large_or_caching_is_off(working, monkeypatch):
    assert [workspaces(working, size)[0][1] for size in (17 * MIB, KIB)] == [17 * MIB, KIB]
    monkeypatch.setattr(working.allocator._pool, "caching", False)
    assert [workspaces(working, size)[0][1] for size in (MIB, KIB)] == [MIB, KIB]


def test_a_workspace_from_outside_a_kernel_goes_to_no_kernel(working):
    own = plugin.workspace(working, KIB)
    assert workspaces(working, KIB)[0][0] != own.pointer


def test_a_recorded_kernel_gets_a_workspace_of_its_own(working):
    noted, record = [], SimpleNamespace()
    record.note_scratch = noted.append
    plain = workspaces(working, KIB)
    recorded = run_with(recording, record, workspaces, working, KIB)
    assert recorded == [(noted[0].pointer, KIB)] != plain


def test_an_idle_workspace_counts_as_free(working):
    allocator = working.allocator
    allocator.release()
    workspaces(working, 8 * MIB)
    hal.empty((8 * MIB,), "u1", working.place)
    assert allocator.stats().peak_reserved == 8 * MIB
    workspaces(working, KIB)
    allocator.reset_peaks()
    hal.empty((KIB,), "u1", working.place)
    assert allocator.stats().peak_allocated == KIB
    workspaces(working, KIB)
    allocator.release()
    assert allocator.stats().reserved == 0


def test_a_plan_keeps_no_more_memory_than_it_asked_for():
    context = simulated.new_place().context
    offsets = hal.LoD([[0, 1]]).device(context.place)
    in_a_kernel(context, lambda: plugin.scratch(context, (MIB,), "u1"))
    make = partial(plugin.scratch, context, (10,), "u1")
    in_a_kernel(context, lambda: plugin.cached_plan(context, offsets, "plan", make))
    assert context.allocator.stats().allocated <= KIB


def test_memory_that_is_reused_and_exported_while_the_pool_takes_it_in_awaits_its_consumer(sim):
    consumer, other, seen = hal.Context(sim), hal.Context(sim), []
    allocator = other.allocator = own_allocator(consumer)
    with consumer:
        hal.empty((64,), "int64", sim)

    def come_between(frame, event, function):
        """What another thread may do at any call, as reuse takes no lock."""
        if event == "c_return" and frame.f_code.co_name == "_collect":
            sys.setprofile(None)
            with consumer:
                array, _owner = hal.full((64,), 1, "int64", sim).native()
            consumer.synchronize()
            consumer.stream.put((lambda: seen.append(array.sum()), ()))

    sys.setprofile(come_between)
    allocator.stats()
    with other:
        assert hal.full((64,), 9, "int64", sim).tolist() == [9] * 64
    consumer.synchronize()
    assert seen == [64]
