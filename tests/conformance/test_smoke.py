"""Every kernel across tile edges in few elements, for checkers that run 100s of times slower."""

import numpy as np
import pytest

import hal
from hal.data.lod import from_device_offsets
from hal.ops import counts
from hal.testing import Batch, check
from hal.testing.samples import Samples

pytestmark = [pytest.mark.smoke, pytest.mark.most_kernels]

# A row, and the lengths of its sequences: short ones, empty ones, and one that crosses tiles.
NARROW = (), [0, 3, 70, 0, 1, 4500, 2, 0]
VECTORS = (16,), [0, 3, 70, 0, 1, 182, 300, 2, 0]
SLICED = (70,), [2, 0, 140, 1]
GIANT = (32,), [1, 4400, 2]
EMPTIES = (4,), [2, *[0] * 4200, 3]
SHAPES = {"narrow": NARROW, "vectors": VECTORS, "sliced": SLICED}
RARE = {"giant": GIANT, "empties": EMPTIES}


def over(shapes):
    return pytest.mark.parametrize("shape", shapes.values(), ids=shapes)


@pytest.fixture
def samples():
    return Samples()


@pytest.fixture
def x(samples, shape):
    row, lengths = shape
    return samples.batch(lengths, row, "float32")


def pooled_like(samples, x):
    return samples.dense((len(x.lod[-1]) - 1, *x.values.shape[1:]), x.values.dtype)


@over(SHAPES | RARE)
def test_sum(place, x):
    check(place, "sequence_pool", x, "sum")


@over({"narrow": NARROW, "giant": GIANT})
def test_max_with_index(place, x):
    check(place, "sequence_pool", x, "max", return_index=True)


@over({"vectors": VECTORS})
def test_logsumexp_of_an_unaligned_view(place, x):
    check(place, "sequence_pool", x, "logsumexp", unaligned=True)


@over(SHAPES | RARE)
def test_softmax(place, x):
    check(place, "sequence_softmax", x)


@pytest.mark.parametrize("row, tile", [((), 4096), ((70,), 128)], ids=["narrow", "sliced"])
def test_softmax_by_groups_that_take_several_tiles(place, samples, row, tile, monkeypatch):
    """As in a large batch. The longest sequence is beyond a group's reach."""
    monkeypatch.setattr("hal.tiles.softmax.WAVE", 1)
    monkeypatch.setattr("hal.tiles.softmax._REACH", 2)
    monkeypatch.setattr(getattr(place, "device", place), "groups_at_once", 0, raising=False)
    lengths = [tile - 3, 2 * tile, 0, 5, 2 * tile + 1, 1]
    check(place, "sequence_softmax", samples.batch(lengths, row, "float32"))


@over({"narrow": NARROW, "vectors": VECTORS})
def test_softmax_grad(place, samples, x, monkeypatch):
    monkeypatch.setattr("hal.tiles.arithmetic._FEW_ELEMENTS", 0)
    check(place, "sequence_softmax_grad", x, samples.like(x))


@over({"narrow": NARROW, "odd": ((3,), [2, 0, 140, 1]), "sliced": SLICED})
@pytest.mark.parametrize("log", [False, True])
def test_softmax_grad_in_one_launch(place, samples, x, log):
    check(place, "sequence_softmax_grad", x, samples.like(x), log=log)


@over({"vectors": VECTORS})
@pytest.mark.parametrize("mode", ["mean", "max", "var"])
def test_pool_grad(place, samples, x, mode):
    check(place, "sequence_pool_grad", x, pooled_like(samples, x), mode)


@over(SHAPES | {"empties": EMPTIES})
def test_copy_rows(place, samples, x):
    check(place, "sequence_reverse", x)
    check(place, "sequence_expand_as", pooled_like(samples, x), x.lod)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_floats(place, samples, dtype):
    x = samples.batch([3, 0, 40], (3,), dtype)
    check(place, "sequence_pool", x, "mean")
    check(place, "sequence_softmax", x, log=True)


@pytest.mark.parametrize("row", [(3,), (16,)], ids=str)
def test_pad_and_windows(place, samples, row):
    x = samples.batch([3, 0, 90, 1], row, "int32")
    check(place, "sequence_pad", x)
    check(place, "sequence_pad", x, 5, samples.dense(row, "int32"), "left", True)
    check(place, "sequence_enumerate", x, 3)


@over({"vectors": VECTORS})
def test_gather_and_embedding_pool(place, samples, x):
    table, ids = samples.dense((40, 16), "float32"), samples.ids(x, 40)
    check(place, "gather", table, ids)
    check(place, "embedding_pool", table, ids, "mean", samples.dense(ids.values.shape, "float32"))
    check(place, "gather_grad", table, ids, x)


@pytest.mark.parametrize("bad", [4, -1, 2**40])
def test_id_out_of_range_touches_no_memory(place, bad):
    table, ids = hal.zeros((4, 16), "float32", place), hal.ragged([[0, bad], [3]], place)
    grad = hal.zeros((3, 16), "float32", place)
    for name, *rest in (("gather",), ("embedding_pool", "sum"), ("gather_grad", grad)):
        with pytest.raises(IndexError):
            getattr(hal.ops, name)(table, ids, *rest).numpy()
    for mode in ("sum", "mean"):
        with pytest.raises(IndexError):
            hal.ops.embedding_pool_grad(table, ids, grad[:2], mode, sparse=True)[0][1].numpy()
        with pytest.raises(IndexError):
            hal.ops.scatter_pool_grad(grad, ids, table, mode).numpy()


def test_fused_gradient_of_a_weighted_sum(place):
    """The GPU plugins' own kernel for `hal.interop.torch`; the CPU has none."""
    fused = any(k.name == "weighted_sum_grad" for k in hal.kernels.list(place.backend))
    assert fused != place.is_host
    if fused:
        x, weights = hal.full((70, 12), 2, "float32", place), hal.full(70, 3, "float32", place)
        grad, sequences = hal.full((2, 12), 5, "float32", place), hal.full(70, 1, "int64", place)
        d_weights, d_x = weights.copy(), x.copy()
        hal.kernels.call("weighted_sum_grad", x, weights, grad, sequences, d_weights, d_x)
        assert (d_weights.tolist(), d_x.tolist()) == ([120] * 70, [[15] * 12] * 70)


def test_erase(place, samples):
    ids = samples.ids(samples.batch([3, 0, 2500, 1], (0,), "int8"), 9, "int32")
    check(place, "sequence_erase", ids, [0, 5])


def test_offsets_worked_out_on_the_device(place, samples, monkeypatch):
    monkeypatch.setattr(counts, "MANY", 1)
    lengths = np.arange(1100) % 3
    x = samples.batch(lengths, (), "float32")
    check(place, "sequence_slice", x, lengths // 2, lengths % 2)
    check(place, "sequence_expand", x, lengths[::-1])
    check(place, "sequence_mask", lengths[:40], 16, "bool", place)


def test_running_sum_and_recurrence(place, samples, monkeypatch):
    monkeypatch.setattr("hal.tiles.scans._MOST_GROUPS", 2)  # so each walks two tiles
    check(place, "sequence_scan", samples.batch([2, 0, 490, 1], (16,), "float32"), "sum", True)
    x = samples.batch([3, 0, 20], (3,), "float32")
    check(place, "sequence_recur", Batch(np.sign(x.values)), x, False, pooled_like(samples, x))


def test_counts_and_tuples(place, samples):
    check(place, "sequence_tail", samples.batch([3, *[0] * 1800, 2], (), "float32"), 1)
    check(place, "sequence_combinations", samples.batch([3, 0, 9, 2], (), "float32"))


@pytest.mark.parametrize("sparse", [False, True])
def test_heads_and_padding(place, samples, sparse):
    x = samples.batch([3, 0, 140, 1], (2, 8), "float32")
    table, weights = samples.dense((5, 2, 8), "float32"), samples.dense((144, 2), "float32")
    lookup, grad = (table, samples.ids(x, 5)), pooled_like(samples, x)
    check(place, "embedding_pool", *lookup, "mean", weights, padding_idx=1)
    check(
        place, "embedding_pool_grad", *lookup, grad, "mean", weights, padding_idx=1, sparse=sparse
    )
    check(place, "sequence_pool_grad", x, grad, "sum", weights=weights)


def test_gradient_of_weights_for_single_numbers(place, samples):
    x = samples.batch([3, 0, 300], (), "float32")
    grad, lookup = pooled_like(samples, x), (samples.dense((5,), "float32"), samples.ids(x, 5))
    check(place, "sequence_pool_grad", x, grad, "sum", weights=samples.like(x))
    check(place, "embedding_pool_grad", *lookup, grad, "sum", x, for_table=False)


def test_filter_and_select(place, samples):
    x = samples.batch([3, 0, 70, 1], (), "float32")
    check(place, "sequence_filter", x, Batch(x.values > 0, x.lod))
    check(place, "sequence_select", x, Batch(np.array([2, 1, 2, 0])))


def test_fused_lookups_of_wide_rows_and_their_gradients(place, samples):
    def layer(table, y, ids):
        rows = hal.ops.gather(table, ids) * hal.ops.sequence_expand_as(y, ids.lod)
        return hal.ops.sequence_pool(rows * hal.math.sum(rows, 1)[:, None], "sum")

    table, y = (samples.values((count, 64), "float32") for count in (5, 3))
    ids, lengths = np.arange(140) % 5, [3, 0, 137]
    given = [hal.tensor(each, place=place) for each in (table, y)]
    out, backward = hal.vjp(hal.fuse(layer), *given, hal.tensor(ids, [[0, 3, 3, 140]], place))
    spread = y.repeat(lengths, 0).astype(float)
    rows, wanted, slopes = table[ids] * spread, np.zeros(y.shape), np.zeros(table.shape)
    np.add.at(wanted, np.arange(3).repeat(lengths), rows * rows.sum(1, keepdims=True))
    np.add.at(slopes, ids, 2 * rows.sum(1, keepdims=True) * spread)
    found = out, backward(hal.full(y.shape, 1, "float32", place))[0]
    for got, right in zip(found, (wanted, slopes), strict=True):
        np.testing.assert_allclose(got.numpy(), right, atol=1e-5 * np.abs(right).max())


def test_pooling_by_id(place, samples):
    x, grad = samples.dense((600, 4), "float32"), samples.dense((7, 4), "float32")
    ids = samples.ids(x, 7)
    check(place, "scatter_pool", x, ids, 7, "max", return_index=True)
    for mode in ("max", "mean"):
        check(place, "scatter_pool_grad", x, ids, grad, mode)


def test_sort_of_several_tiles_and_digits(place, samples, monkeypatch):
    monkeypatch.setattr("hal.tiles.grouping._FEW_IDS", 0)
    ids = samples.ids(samples.batch([3, 0, 6200], (0,), "int8"), 300)
    table, grad = samples.dense((300,), "float32"), samples.dense((3,), "float32")
    check(place, "embedding_pool_grad", table, ids, grad, "sum")


@pytest.mark.parametrize("columns", [7, 300])
def test_scatter(place, samples, columns):
    updates = samples.batch([3, 0, 300, 1], (), "float32")
    x = samples.dense((4, columns), "float32")
    check(place, "sequence_scatter", x, samples.ids(updates, columns), updates)


def test_conv_of_long_windows(place, samples):
    x = samples.batch([3, 0, 4, 1], (180,), "float32")
    check(place, "sequence_conv", x, samples.dense((540, 4), "float32"), 3)


@pytest.mark.parametrize("unaligned", [False, True])
def test_elementwise_and_matmul(place, samples, unaligned):
    a, b = samples.dense((67, 19), "float32"), samples.dense((19, 35), "float32")
    check(place, "add", a, samples.like(a), 2, unaligned=unaligned)
    check(place, "multiply", a, samples.dense((67,), "float32"), unaligned=unaligned)
    check(place, "matmul", a, b, unaligned=unaligned)


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_fill(place, dtype):
    np.testing.assert_array_equal(hal.full((1027,), 3, dtype, place).numpy(), np.full(1027, 3))


@pytest.mark.parametrize("row", [(), (16,), (70,)], ids=str)
@pytest.mark.parametrize("joined", [False, True])
def test_tiles_that_find_their_own_cuts(place, samples, row, joined):
    """As for PyTorch's bare offsets. More tiles than sequences need the join."""
    long = 2300 if row == () else 150
    x = samples.batch([5 * long, 2] if joined else [0, 3, 2 * long, 0, 1, long, 2, 0], row, "f4")
    offsets = hal.tensor(x.lod[-1], place=place)
    found = hal.tensor(x.values, place=place).with_lod(from_device_offsets(offsets, len(x.values)))
    expected = hal.tensor(x.values, place="cpu").with_lod(x.lod)
    for call in (
        lambda x: hal.ops.sequence_pool(x, "max", return_index=True)[1],
        lambda x: hal.ops.sequence_softmax(x),
        lambda x: hal.ops.sequence_reverse(x),
    ):
        np.testing.assert_allclose(call(found).numpy(), call(expected).numpy(), 1e-4)


@over({"merged": ((), [0, 3, 70, 2300, 0]), "counted": ((2,), [2, 0, 31, 1])})
def test_sorts_of_narrow_items(place, x):
    check(place, "sequence_sort", x)


def test_unique(place, samples):
    check(place, "sequence_unique", samples.batch([3, 0, 40], (), "float32"))


def test_sorts_of_wide_items(place, samples):
    check(place, "sequence_topk", samples.batch([3, 0, 2300, 1], (), "int64"), 3)
