"""A call that comes again repeats recorded launches. Nothing but speed may tell."""

import gc
import weakref

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import hal
from hal.discovery import table
from hal.interop.torch.streams import Stream
from hal.symbols import Recording

ht = hal.interop.torch


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    table.replays.clear()
    return request.param


def batch(device, lengths=(3, 0, 4), width=2):
    offsets = torch.tensor(np.r_[0, np.cumsum(lengths)], device=device)
    return torch.randn(sum(lengths), width, device=device, requires_grad=True), offsets


def attend(x, lod):
    out = ht.sequence_pool(x, lod, "sum", weights=ht.sequence_softmax(x[:, 0], lod))
    return out, *torch.autograd.grad(out.square().sum(), x)


def test_symbols_give_what_integers_give_wherever_their_guards_hold():
    def work(rows, count):
        width, tiles = rows * 12 // rows, -(-rows // 128)
        unit = {4: 1, 8: 2, 16: 3}[(bits := rows * 4 | 16) & -bits]
        return width, max(tiles, count % 7) * unit, (count - 1).bit_length(), 5 - tiles << 2

    random, hits = np.random.default_rng(0), 0
    for first in random.integers(1, 600, (20, 2)).tolist():
        notes = Recording()
        results = work(notes.size("rows", first[0]), notes.size("count", first[1]))
        last = f"return {', '.join(map(notes.spell, results))}"
        exec("\n ".join(["def again(rows, count):", *notes.lines(results), last]), scope := {})
        assert scope["again"](*first) == work(*first)
        for other in random.integers(1, 600, (50, 2)).tolist():
            hits += (found := scope["again"](*other)) is not None
            assert found in (None, work(*other))
    assert hits > 20


def test_a_size_that_a_cache_kept_freezes_no_size_of_a_later_call():
    earlier, notes = Recording(), Recording()
    width, earlier.closed = earlier.size("width", 4), True
    result = width * notes.size("rows", 3)
    last = f"return {notes.spell(result)}"
    exec("\n ".join(["def again(rows):", *notes.lines([result]), last]), scope := {})
    assert scope["again"](5) == 20


@pytest.mark.parametrize("as_lod", [lambda x: x, lambda x: hal.LoD([x.cpu()])])
def test_new_lengths_need_no_operator(device, as_lod, monkeypatch, ordinarily):
    for _ in range(3):
        x, offsets = batch(device)
        attend(x, as_lod(offsets))
    x, offsets = batch(device, (1, 9, 0, 0, 2))
    expected = ordinarily(attend, x, offsets)
    monkeypatch.delattr(Stream, "run")
    assert all(map(torch.equal, attend(x, as_lod(offsets)), expected))


def test_a_replay_refuses_what_the_operator_refuses(device):
    (x, offsets), ids = batch(device), torch.arange(7, device=device)

    def call(x=x, ids=ids, offsets=offsets):
        ht.embedding_pool(x, ids, offsets, "sum", defer_check=True)
        ht.check_ids()

    for error, bad in [
        (IndexError, {"ids": ids + 1}),
        (IndexError, {"ids": ids - 1}),
        (hal.LoDError, {"ids": ids[:6]}),
        (hal.LoDError, {"offsets": offsets.flip(0)}),
        (hal.LoDError, {"offsets": offsets.float()}),
        (TypeError, {"ids": ids.double()}),
        (TypeError, {"x": x.detach().to_sparse().requires_grad_()}),
        (ValueError, {"ids": ids.to("meta")}),
    ]:
        for _ in range(3):
            call()
        with pytest.raises(error, match="embedding_pool"):
            call(**bad)


def test_a_replay_takes_strides_views_and_other_numbers_as_they_are(device, ordinarily):
    x, offsets = batch(device)
    x, shifted = x.detach(), torch.randn(15, device=device)[1:].view(7, 2)
    inputs = [x, x.T.contiguous().T, torch._neg_view(x), shifted, x[:1].expand(7, 2)]
    for values, pad in [(v, pad) for v in inputs for pad in (0.0, -0.0, 1, 2.5)]:
        for _ in range(3):
            ht.sequence_pool(x, offsets, "sum", 0.0)
        args = values, offsets, "sum", pad
        found, expected = ht.sequence_pool(*args), ordinarily(ht.sequence_pool, *args)
        assert torch.equal(found.view(torch.int32), expected.view(torch.int32))


@pytest.mark.parametrize("lazy", [torch._neg_view, torch.conj])
@pytest.mark.parametrize("recorded_inside", [False, True])
def test_a_replay_sees_lazy_values_where_pytorch_hides_their_keys(device, lazy, recorded_inside):
    """It does in `__torch_dispatch__`, where a tensor has the keys of one of inference mode."""

    class Inside(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            repeat(3 * recorded_inside)
            return ht.sequence_reverse(view, offsets)

    def repeat(times):
        for _ in range(times):
            ht.sequence_reverse(x, offsets)

    with torch.inference_mode():
        x = torch.tensor([1 + 2j, 3 + 4j], device=device)
        view, offsets = lazy(x), torch.tensor([0, 2], device=device)
        repeat(3 * (not recorded_inside))
    with Inside():
        found = torch.empty(0)
    assert found.tolist() == view.flip(0).tolist()


def test_a_replayed_pass_has_second_derivatives_and_checkpoints(device):
    def second(x, offsets):
        out = torch.utils.checkpoint.checkpoint(
            ht.sequence_softmax, x, offsets, use_reentrant=False
        )
        [first] = torch.autograd.grad(out.square().sum(), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), x)

    data = batch(device)
    expected = second(*data)
    for _ in range(3):
        torch.testing.assert_close(second(*data), expected)


@pytest.mark.slow
def test_a_trace_and_a_replaced_kernel_see_every_call(python, tmp_path):
    assert python(f"""
        import torch, hal, hal.interop.torch as ht
        call = lambda: ht.sequence_pool(torch.ones(3), torch.tensor([0, 3]), "sum").item()
        print([call() for _ in range(4)])
        with hal.trace({str(tmp_path / "trace.json")!r}):
            call()
        print("sequence_pool" in open({str(tmp_path / "trace.json")!r}).read())
        calls = []
        @hal.kernels.register("sequence_pool", "cpu", replace=True)
        def pool(context, *args):
            calls.append(hal.plugin.host_view(args[-1]).fill(7))
        print([call() for _ in range(4)], len(calls))
    """).splitlines() == [str([3.0] * 4), "True", f"{[7.0] * 4} 4"]


@pytest.mark.slow
def test_large_kernels_start_no_threads_beside_pytorchs_and_survive_a_fork(python):
    assert python("""
        import os, torch, hal.interop.torch as ht
        from hal.threads.pool import pool
        torch.set_num_threads(min(2, len(os.sched_getaffinity(0))))
        x, offsets = torch.ones(1 << 20), torch.arange(5) << 18
        call = lambda: ht.sequence_pool(x, offsets, "sum").tolist() == [1 << 18] * 4
        print(all(call() for _ in range(4)), pool.size, flush=True)
        if not os.fork():
            os._exit(not call())
        print(os.wait()[1])
    """).split() == ["True", "0", "0"]


@pytest.mark.parametrize("as_lod", [lambda x: x, lambda x: hal.LoD([x.cpu()])])
def test_each_repetition_gives_the_first_calls_bits(device, as_lod):
    x, offsets = batch(device, (3, 5000, 0, 700, *[9] * 20))
    first = attend(x, lod := as_lod(offsets))
    for _ in range(4):
        assert all(map(torch.equal, attend(x, lod), first))


def test_a_replay_reads_a_gradient_that_is_a_slice_of_another(device, ordinarily):
    def gradients(grad):
        out = ht.sequence_pool(x, offsets, "sum", weights=weights)
        return torch.autograd.grad(out, (x, weights), grad)

    (x, offsets), wide = batch(device, width=4), torch.randn(3, 24, device=device)
    weights = x.detach()[:, 0].clone().requires_grad_()
    others = [wide[:, 1:5], wide[:, :8:2], wide[:1, :4].expand(3, 4), wide[:, 8:12].clone()]
    for grad in [wide[:, 4:8]] * 4 + others + [torch._neg_view(wide)[:, 4:8], wide[:, 12:16]]:
        assert all(map(torch.equal, gradients(grad), ordinarily(gradients, grad)))


def test_check_ids_refuses_a_capture_even_before_any_call(monkeypatch):
    for name in ("is_initialized", "is_current_stream_capturing"):
        monkeypatch.setattr(torch.cuda, name, lambda: True)
    with pytest.raises(hal.UnsupportedError, match="cannot be captured"):
        ht.check_ids()


def test_recording_keeps_no_argument_until_a_collection():
    lod = hal.LoD([[0, 1, 3]])
    gc.disable()
    try:
        for _ in range(4):
            x = torch.ones(3, 7, requires_grad=True)
            ht.sequence_pool(x, lod, "sqrt").sum().backward()
            argument = weakref.ref(x)
            del x
            assert argument() is None
    finally:
        gc.enable()
