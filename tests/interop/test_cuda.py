"""Hand-overs on an NVIDIA GPU. A long kernel holds one side's stream while the other takes over."""

import gc

import numpy as np
import pytest
import torch

import hal

pytestmark = pytest.mark.cuda
SIZE = 1 << 16


@pytest.fixture
def cupy():
    import cupy

    return cupy


def with_and_without_delay(scenario):
    """The first run loads kernels and fills the pools, either of which may wait for the device."""
    for cycles in (0, 0, 600_000_000):

        def hold(stream, cycles=cycles):
            with torch.cuda.stream(stream):
                torch.cuda._sleep(cycles)

        torch.cuda.synchronize()
        scenario(hold, delayed=cycles > 0)
    torch.cuda.synchronize()


def values(array):
    torch.cuda.synchronize()
    return set(array.tolist())


@pytest.mark.parametrize("consumer", ["torch", "torch default", "cupy", "native", "interface"])
def test_a_consumer_on_another_stream_sees_the_pending_write(consumer, cupy):
    ours, theirs, cupys = (
        torch.cuda.Stream(),
        torch.cuda.Stream(),
        cupy.cuda.Stream(non_blocking=True),
    )
    context = hal.Context("cuda", stream=ours)

    def read(tensor):
        if consumer == "torch":
            with torch.cuda.stream(theirs):
                return torch.from_dlpack(tensor).clone()
        if consumer == "torch default":
            return torch.from_dlpack(tensor).clone()
        if consumer == "interface":
            return torch.as_tensor(tensor, device="cuda").clone()
        with cupys:
            return (cupy.from_dlpack(tensor) if consumer == "cupy" else tensor.native()).copy()

    def scenario(hold, delayed):
        tensor = hal.zeros(SIZE, "int32", "cuda")
        torch.cuda.synchronize()
        hold(ours)
        with context:
            hal.ops.add(tensor, 7, out=tensor)
        seen = read(tensor)
        if delayed and consumer != "interface":  # whose consumers may wait on the host
            assert not ours.query(), "the host waited"
        assert values(seen) == {7}

    with_and_without_delay(scenario)


@pytest.mark.parametrize("producer", ["torch", "cupy"])
def test_every_context_sees_a_producers_pending_write(producer, cupy):
    cupys = cupy.cuda.Stream(non_blocking=True)
    theirs, other = torch.cuda.ExternalStream(cupys.ptr), hal.Context("cuda")

    def scenario(hold, delayed):
        with cupys, torch.cuda.stream(theirs):
            zeros = torch.zeros(SIZE, device="cuda") if producer == "torch" else cupy.zeros(SIZE)
            hold(theirs)
            zeros += 7
            tensor = hal.from_dlpack(zeros)
        with other:
            seen = tensor.copy()
        assert not (delayed and theirs.query()), "the host waited"
        assert set(seen.tolist()) == {7}

    with_and_without_delay(scenario)
    cupys.synchronize()


@pytest.mark.parametrize("how", ["written", "reused"])
@pytest.mark.parametrize("default", [True, False])
def test_memory_is_not_changed_under_a_consumers_queued_read(how, default):
    theirs = torch.cuda.default_stream() if default else torch.cuda.Stream()

    def scenario(hold, delayed):
        tensor = hal.full(SIZE, 7, "int32", "cuda")
        with torch.cuda.stream(theirs):
            shared = torch.from_dlpack(tensor)
            hold(theirs)
            seen = shared.clone()
        if how == "written":
            hal.ops.add(tensor, 2, out=tensor)
        del tensor, shared
        nines = [hal.full(SIZE, 9, "int32", "cuda") for _ in range(4)]
        assert values(seen) == {7}
        assert set(nines[0].tolist()) == {9}

    with_and_without_delay(scenario)


def test_an_owner_lives_until_queued_work_is_done(gate):
    gc.collect()
    source = torch.full((SIZE,), 7, device="cuda")
    tensor = hal.from_dlpack(source)
    taken = torch.cuda.memory_allocated()
    with hal.Context("cuda") as context:
        held = gate(context)
        seen = tensor.copy()
    del source, tensor
    torch.full((SIZE,), 9, device="cuda")
    assert torch.cuda.memory_allocated() == taken
    held.set_finished()
    assert set(seen.tolist()) == {7}
    context.synchronize()
    assert torch.cuda.memory_allocated() == taken - 8 * SIZE


def test_torch_and_cupy_share_every_dtype_both_ways(rows, cupy):
    ours = hal.tensor(rows, place="cuda")[1:]
    start = ours.allocation.ptr + ours.byte_offset
    theirs = torch.from_dlpack(ours)
    assert (theirs.data_ptr(), theirs.cpu().tolist()) == (start, rows[1:].tolist())
    for source in (theirs, cupy.from_dlpack(ours)):
        back = hal.from_dlpack(source)
        assert (back.place, back.allocation.ptr) == (ours.place, start)
        np.testing.assert_array_equal(back.numpy(), rows[1:], strict=True)


def test_the_array_interface_shares_memory(cupy):
    tensor = hal.tensor([[1, 2], [3, 4]], place="cuda", dtype="int32")
    array = cupy.asarray(tensor[1])
    assert (array.data.ptr, array.tolist()) == (tensor.allocation.ptr + 8, [3, 4])
    array += 1
    assert tensor.tolist() == [[1, 2], [4, 5]]
    assert hal.LoD([[0, 1]]).device("cuda").__cuda_array_interface__["data"][1] is True


def test_empty_strided_and_pinned_arrays(cupy):
    assert torch.from_dlpack(hal.empty((0, 3), "float32", "cuda")).shape == (0, 3)
    assert hal.from_dlpack(cupy.empty((0, 3))).place is hal.Place("cuda")
    assert hal.from_dlpack(torch.ones(2).pin_memory()).place.is_host
    for array in (torch.arange(6, device="cuda").view(2, 3).T, cupy.arange(6)[::-2]):
        with pytest.raises(BufferError, match="copy=True"):
            hal.from_dlpack(array)
        assert hal.from_dlpack(array, copy=True).tolist() == array.tolist()


def test_cudas_stream_rules():
    tensor = hal.tensor([1], place="cuda")
    assert tensor.__dlpack_device__() == (2, 0)
    for stream in (None, -1, 1, 2):
        assert torch.from_dlpack(tensor.__dlpack__(stream=stream)).tolist() == [1]
    for stream in (0, -2):
        with pytest.raises(ValueError, match="stream"):
            tensor.__dlpack__(stream=stream)


def test_a_host_tensor_is_copied_to_the_device_that_is_asked_for():
    capsule = hal.tensor([1, 2], place="cpu").__dlpack__(dl_device=(2, 0))
    array = torch.from_dlpack(capsule)
    assert (array.is_cuda, array.tolist()) == (True, [1, 2])


def test_jax_shares_both_ways(python):
    script = """
        import hal, jax.numpy as jnp, numpy as np
        for dtype in ("float32", "bfloat16"):
            ours = hal.full(4096, 7, dtype, "cuda")
            theirs = jnp.from_dlpack(ours)
            assert theirs.unsafe_buffer_pointer() == ours.allocation.ptr
            back = hal.from_dlpack(theirs + 1)
            print(back.place, back.dtype, set(back.tolist()))
    """
    assert python(script).splitlines()[-2:] == ["cuda:0 float32 {8.0}", "cuda:0 bfloat16 {8.0}"]


def test_autograd_runs_on_torchs_current_stream_and_never_waits():
    ht, stream = hal.interop.torch, torch.cuda.Stream()
    lod = hal.LoD([torch.tensor([0, SIZE // 4, SIZE], device="cuda")])

    def scenario(hold, delayed):
        with torch.cuda.stream(stream):
            x, scores = torch.zeros(SIZE, 4, device="cuda"), torch.zeros(SIZE, device="cuda")
            ids = torch.zeros(SIZE, dtype=torch.int64, device="cuda")
            hold(stream)
            x.add_(7).requires_grad_()
            out = ht.sequence_pool(x, lod, "sum", weights=ht.sequence_softmax(scores, lod))
            looked_up = ht.embedding_pool(x, ids, lod, "mean", defer_check=True)
            out.sum().backward()
            assert not (delayed and stream.query()), "the host waited"
            for result in (out, looked_up):
                torch.testing.assert_close(result, torch.full_like(result, 7), rtol=1e-3, atol=0)
            assert x.grad[0].tolist() == pytest.approx([4 / SIZE] * 4)
        ht.check_ids()

    with_and_without_delay(scenario)
