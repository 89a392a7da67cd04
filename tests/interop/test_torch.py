"""hal.interop.torch on PyTorch's CPU, and on its GPU."""

import gc
import weakref
from itertools import pairwise

import numpy as np
import pytest
import torch

import hal

ht = hal.interop.torch
OFFSETS = [0, 0, 3, 4, 4, 9]
LOD = hal.LoD([[0, 2, 5], OFFSETS])
IDS = [3, 0, 3, 1, 2, 2, 5, 0, 3]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def leaf(request):
    """Makes seeded float64 tensors that need a gradient."""
    generator = torch.Generator().manual_seed(0)

    def make(*shape):
        values = torch.randn(shape, dtype=torch.float64, generator=generator)
        return values.to(request.param).requires_grad_()

    return make


def pieces(x):
    return [x[a:b] for a, b in pairwise(OFFSETS)]


POOLS = {
    "sum": lambda x: x.sum(0),
    "mean": lambda x: x.mean(0),
    "sqrt": lambda x: x.sum(0) / len(x) ** 0.5,
    "max": lambda x: x.amax(0),
    "min": lambda x: x.amin(0),
    "first": lambda x: x[0],
    "last": lambda x: x[-1],
    "logsumexp": lambda x: x.logsumexp(0),
    "prod": lambda x: x.prod(0),
    "var": lambda x: x.var(0, correction=0),
    "std": lambda x: x.std(0, correction=0),
}


def pooled(x, mode, pad=0.0):
    return torch.stack(
        [POOLS[mode](p) if len(p) else torch.full_like(x[0], pad) for p in pieces(x)]
    )


def check(function, expected, *inputs):
    torch.testing.assert_close(function(*inputs), expected)
    assert torch.autograd.gradcheck(function, inputs)


@pytest.mark.parametrize("mode", POOLS)
def test_pool_and_its_gradient(mode, leaf):
    x = leaf(9, 2)
    check(lambda x: ht.sequence_pool(x, LOD, mode, -7), pooled(x, mode, -7), x)


@pytest.mark.parametrize("mode", ["first", "last"])
def test_the_ends_of_complex_sequences_have_gradients(mode, leaf):
    x = torch.view_as_complex(leaf(9, 2))
    check(lambda x: ht.sequence_pool(x, LOD, mode), pooled(x, mode), x)


def test_a_row_of_padding_may_be_a_hal_tensor(leaf):
    x = leaf(1, 2)
    pad = hal.tensor([7.0, 8.0], place=x.device.type)
    assert ht.sequence_pad(x, [[0, 1]], 2, pad)[0, 1].tolist() == [7, 8]


@pytest.mark.slow
def test_correction_reaches_the_gradient_and_bools_have_none(leaf):
    x = leaf(9, 2)
    expected = torch.stack([p.std(0) if len(p) > 1 else x.new_full((2,), -7) for p in pieces(x)])
    check(lambda x: ht.sequence_pool(x, LOD, "std", -7, correction=1), expected, x)
    found = ht.sequence_pool(x, LOD, "any")
    assert found.tolist() == [[len(p) > 0] * 2 for p in pieces(x)]
    assert (found.dtype, found.requires_grad) == (torch.bool, False)


@pytest.mark.parametrize(("row", "column"), [((), ()), ((2,), (1,)), ((2, 3), ())])
def test_weighted_sum_and_its_gradients(row, column, leaf):
    x, weights = leaf(9, *row), leaf(9, *column)
    expected = pooled(x * weights.reshape(9, *[1] * len(row)), "sum")
    check(lambda x, w: ht.sequence_pool(x, LOD, "sum", weights=w), expected, x, weights)


@pytest.mark.cuda
def test_what_a_weighted_sum_keeps_with_its_lod_serves_each_stream_and_goes_with_the_lod():
    lod, before = hal.LoD([OFFSETS]), torch.cuda.memory_allocated()
    for stream in (torch.cuda.current_stream(), torch.cuda.Stream()) * 2:
        with torch.cuda.stream(stream):
            x = torch.ones(9, device="cuda", requires_grad=True)
            out = ht.sequence_pool(x, lod, "sum", weights=torch.ones_like(x))
            out.backward(torch.arange(5.0, device="cuda"))
            assert x.grad.tolist() == [1, 1, 1, 2, 4, 4, 4, 4, 4]
    del x, out, lod
    gc.collect()  # a process's first backward pass leaves a cycle of frames
    assert torch.cuda.memory_allocated() <= before


@pytest.mark.parametrize("log", [False, True])
def test_softmax_and_its_gradient(log, leaf):
    x = leaf(9, 2)
    expected = torch.cat([p.log_softmax(0) if log else p.softmax(0) for p in pieces(x)])
    check(lambda x: ht.sequence_softmax(x, LOD, log), expected, x)


def test_expand_as_and_its_gradient(leaf):
    x = leaf(5, 2)
    check(lambda x: ht.sequence_expand_as(x, LOD), x[[1, 1, 1, 2, 4, 4, 4, 4, 4]], x)


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("length", [2, 5, 6])
def test_pad_and_its_gradient(length, side, leaf):
    x, pad = leaf(9, 2), torch.tensor([8.0, 9.0])
    filler = pad.to(x).expand(length, 2)
    expected = [
        torch.cat([p, filler])[:length] if side == "right" else torch.cat([filler, p])[-length:]
        for p in pieces(x)
    ]
    check(lambda x: ht.sequence_pad(x, LOD, length, pad, side, True), torch.stack(expected), x)


@pytest.mark.parametrize("side", ["right", "left"])
def test_unpad_and_its_gradient(side, leaf):
    x = leaf(5, 6, 2)
    rows = [x[i, :n] if side == "right" else x[i, 6 - n :] for i, n in enumerate(LOD.lengths())]
    check(lambda x: ht.sequence_unpad(x, LOD, side), torch.cat(rows), x)


@pytest.mark.parametrize("mode", ["sum", "mean", "sqrt", "max"])
def test_embedding_pool_and_its_gradients(mode, leaf):
    table, weights = leaf(6, 2), leaf(9)
    ids = torch.tensor(IDS, device=table.device)
    check(lambda t: ht.embedding_pool(t, ids, LOD, mode), pooled(table[ids], mode), table)
    expected = pooled(table[ids] * weights[:, None], mode)
    check(lambda t, w: ht.embedding_pool(t, ids, LOD, mode, w), expected, table, weights)


@pytest.mark.parametrize("defer", [False, True])
def test_a_bad_id_raises_once_and_later_calls_work(defer, leaf):
    table = leaf(6, 2)
    ids = torch.tensor([1, 6], device=table.device)
    with pytest.raises(IndexError, match="6"):
        ht.embedding_pool(table, ids, [[0, 2]], "sum", defer_check=defer)
        if defer:
            ht.check_ids()
    out = ht.embedding_pool(table, ids - 1, [[0, 2]], "sum", defer_check=defer)
    ht.check_ids()
    torch.testing.assert_close(out[0], table[0] + table[5])


def test_a_large_result_is_ready_for_torch_and_may_be_changed_in_place(leaf):
    x = leaf(3, 2)
    out = ht.sequence_expand_as(x, [[0, 1, 1, 200_001]]).mul_(2)
    torch.testing.assert_close(out[-1], 2 * x[2])
    out.sum().backward()
    assert x.grad[:, 0].tolist() == [2, 0, 400_000]


def test_strided_and_lazily_negated_inputs_are_read_as_torch_shows_them(leaf):
    x = leaf(2, 9).T
    torch.testing.assert_close(ht.sequence_pool(x, LOD, "sum"), pooled(x, "sum"))
    negated = torch.tensor([2j], dtype=torch.complex128, device=x.device).conj().imag
    assert ht.sequence_pool(negated, [[0, 1]], "sum").tolist() == [-2]


@pytest.mark.parametrize("lod", [[[0]], [[0, 0, 0]]])
def test_a_batch_of_no_rows_has_a_gradient(lod, leaf):
    x, weights = leaf(0, 2), leaf(0)
    out = ht.sequence_pool(x, lod, "sum", weights=ht.sequence_softmax(weights, lod))
    assert out.tolist() == [[0, 0]] * (len(lod[0]) - 1)
    (out + ht.sequence_pool(x, lod, "max")).sum().backward()
    assert (x.grad.shape, weights.grad.shape) == ((0, 2), (0,))


def test_dtypes_follow_the_operators(leaf):
    ones = torch.ones(9, device=leaf(1).device)
    for given, result in [(torch.bfloat16, torch.bfloat16), (torch.int32, torch.int64)]:
        out = ht.sequence_pool(ones.to(given), LOD, "sum")
        assert (out.dtype, out.tolist()) == (result, [0, 3, 1, 0, 5])


def test_a_sum_does_not_keep_its_input_for_the_gradient(leaf):
    x = leaf(9, 2) + 1
    kept, out = weakref.ref(x), ht.sequence_pool(x, LOD, "sum")
    del x
    assert kept() is None
    out.sum().backward()


def test_create_graph_alone_gives_the_gradient(leaf):
    x = leaf(9)
    (grad,) = torch.autograd.grad(ht.sequence_pool(x, LOD, "sum").sum(), x, create_graph=True)
    assert grad.tolist() == [1] * 9


def test_a_write_to_nested_offsets_reaches_no_later_tensor():
    lod = hal.LoD([[0, 2, 3]])
    first = ht.to_nested(torch.ones(3), lod)
    rows, read = ht.from_nested(first)
    assert (ht.to_nested(rows, read) + ht.to_nested(rows, lod)).values().tolist() == [2, 2, 2]
    first.offsets().numpy()[1] = 0
    assert [ht.to_nested(rows, each).offsets().tolist() for each in (lod, read)] == [[0, 2, 3]] * 2


def test_dataloader_workers_compute_after_their_parent_has(python):
    program = """
        import torch, hal
        lod = hal.LoD([range(0, 12801, 200)])

        def pool(*_):
            return hal.interop.torch.sequence_pool(torch.ones(12800, 64), lod, "sum").unique()

        pool()
        loader = torch.utils.data.DataLoader(range(40), num_workers=2, collate_fn=pool)
        print(torch.cat(list(loader)).unique().tolist())
    """
    assert python(program) == "[200.0]"


def test_bad_arguments_are_named():
    x = torch.ones(9, 2)
    with pytest.raises(hal.LoDError, match="there are 8 rows"):
        ht.sequence_pool(x[1:], LOD, "sum")
    with pytest.raises(TypeError, match=r"torch\.Tensor, not ndarray"):
        ht.sequence_softmax(x.numpy(), LOD)
    with pytest.raises(TypeError, match="from_nested"):
        ht.sequence_softmax(ht.to_nested(x, [OFFSETS]), LOD)
    with pytest.raises(hal.UnsupportedError, match="meta"):
        ht.sequence_softmax(x.to("meta"), LOD)
    with pytest.raises(ValueError, match="weights is on meta"):
        ht.sequence_pool(x, LOD, "sum", weights=torch.ones(9, device="meta"))
    with pytest.raises(ValueError, match=r"weights has shape \(8,\)"):
        ht.sequence_pool(x, LOD, "sum", weights=torch.ones(8))
    with pytest.raises(ValueError, match="weights need mode 'sum'"):
        ht.sequence_pool(x, LOD, "max", weights=torch.ones(9))
    with pytest.raises(ValueError, match="pad_value gets no gradient"):
        ht.sequence_pad(x, LOD, pad_value=torch.ones(2, requires_grad=True))


def test_jagged_tensors_share_rows_gradients_and_their_jagged_size(leaf):
    x, lod = leaf(9, 2), hal.LoD([OFFSETS])
    nested = ht.to_nested(x, lod)
    assert [p.tolist() for p in nested.unbind()] == [p.tolist() for p in pieces(x)]
    assert nested.values().data_ptr() == x.data_ptr()
    rows, found = ht.from_nested(nested + ht.to_nested(x, lod))
    assert found == lod
    (ht.to_nested(rows, found) + nested).values().sum().backward()
    assert x.grad.unique().tolist() == [3]


def test_a_hal_tensor_becomes_a_jagged_one():
    tensor = hal.ragged([[1.0, 2.0], [], [3.0]], "cpu")
    assert [p.tolist() for p in ht.to_nested(tensor).unbind()] == tensor.tolist()
    with pytest.raises(hal.LoDError, match="has 2"):
        ht.to_nested(torch.ones(9), LOD)


@pytest.mark.parametrize(
    ("lengths", "items"), [(None, [[1, 2], [3, 4, 5]]), ([1, 2], [[1], [3, 4]])]
)
def test_a_jagged_tensor_with_gaps_gives_only_its_own_rows(lengths, items):
    lengths = lengths and torch.tensor(lengths)
    nested = torch.nested.nested_tensor_from_jagged(
        torch.arange(8.0), torch.tensor([1, 3, 6]), lengths
    )
    rows, lod = ht.from_nested(nested)
    assert hal.from_dlpack(rows, lod).tolist() == items


def test_a_transposed_jagged_tensor_is_refused():
    with pytest.raises(ValueError, match="jagged axis"):
        ht.from_nested(ht.to_nested(torch.ones(9, 2), [OFFSETS]).transpose(1, 2))


def test_a_compiled_function_may_call_the_operators():
    x = torch.ones(9, requires_grad=True)
    step = torch.compile(lambda x: ht.sequence_pool(2 * x, LOD, "sum") + 1, backend="eager")
    assert step(x).tolist() == [1, 7, 3, 1, 11]


@pytest.mark.parametrize(("width", "dtype"), [(1, "float32"), (132, "float32"), (24, "float16")])
@pytest.mark.parametrize("backend", ["opencl", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_the_fused_gradient_of_a_weighted_sum(width, dtype, backend):
    place, rng = hal.Place(backend), np.random.default_rng(0)
    x, weights, grad = (
        rng.integers(-4, 5, s).astype(dtype) for s in [(601, width), 601, (7, width)]
    )
    sequences = np.sort(rng.integers(0, 7, 601))
    inputs = [hal.tensor(array, place=place) for array in (x, weights, grad, sequences)]
    d_weights, d_x = hal.empty(601, dtype, place), hal.empty(x.shape, dtype, place)
    hal.kernels.call("weighted_sum_grad", *inputs, d_weights, d_x)
    np.testing.assert_array_equal(d_x.numpy(), grad[sequences] * weights[:, None])
    np.testing.assert_array_equal(d_weights.numpy(), (grad[sequences] * x).sum(1))
