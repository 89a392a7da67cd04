"""More than 2**31 elements, once for each family of kernels.

The data is made and checked on the device: every element through its sequence's extremes.
"""

import numpy as np
import pytest

import hal
from hal import ops

pytestmark = [pytest.mark.large, pytest.mark.cuda]

# Sequence 2 crosses element 2**31, and sequence 4 lies wholly beyond it.
LENGTHS = np.array([2**30, 3, 2**30 + 2**20, 0, 2**12])
MARKS = np.array([1, 2, 3, 4, 5])
FILLED = LENGTHS > 0


@pytest.fixture(autouse=True)
def _give_memory_back(place):
    yield
    place.allocator.release()


@pytest.fixture(params=[1, 64], ids="width{}".format)
def width(request):
    """Width 1 has more than 2**31 rows as well."""
    return request.param


def lengths_at(width):
    return -(-LENGTHS // width)


def marked(place, width, dtype):
    """Every element of sequence i is MARKS[i]."""
    rows = hal.tensor(MARKS[:, None].repeat(width, 1), place=place, dtype=dtype)
    x = ops.sequence_expand_as(rows, hal.LoD.from_lengths([lengths_at(width)]))
    assert x.size > 2**31
    return x


def assert_constant(x, values, tolerance=0):
    """Every element of sequence i is values[i]."""
    filled = x.lod.lengths() > 0
    for mode in ("min", "max"):
        found = ops.sequence_pool(x, mode).numpy().astype(float).reshape(len(filled), -1)[filled]
        wanted = np.broadcast_to(np.asarray(values)[filled, None], found.shape)
        np.testing.assert_allclose(found, wanted, tolerance)
    last = x.with_lod(None)[-1].numpy().astype(float)  # and without the help of a kernel
    np.testing.assert_allclose(last, np.asarray(values)[filled][-1], tolerance)


def set_row(x, row, value):
    x.with_lod(None)[row].copy_from(np.full(x.shape[1:], value, x.dtype))


def test_fill_and_memcpy(place):
    count = 2**32 + 5
    x = hal.full((count,), 7, "uint8", place)
    set_row(x, count - 1, 9)
    y = x.copy()
    assert y[count - 2 :].tolist() == [7, 9]
    assert ops.sequence_pool(y.with_lod([[0, count]]), "sum").tolist() == [7 * count + 2]


def test_upload_and_download(place):
    values = np.zeros(2**31 + 2**20, np.uint8)
    values[[0, 2**31 - 1, 2**31, -1]] = [1, 2, 3, 4]
    back = hal.tensor(values, place=place).numpy()
    assert np.count_nonzero(back) == 4
    assert back[[0, 2**31 - 1, 2**31, -1]].tolist() == [1, 2, 3, 4]


def test_pool(place, width):
    x = marked(place, width, "uint8")
    assert (MARKS * lengths_at(width) == ops.sequence_pool(x, "sum").numpy().T).all()
    row = 2**31 // width + 7
    set_row(x, row, 200)
    top, index = ops.sequence_pool(x, "max", return_index=True)
    assert (top.numpy().T == [1, 2, 200, 0, 5]).all()
    assert ([0, x.lod[0][1], row, -1, x.lod[0][4]] == index.numpy().T).all()


def test_copy_rows(place, width):
    x = marked(place, width, "uint8")
    assert_constant(x, MARKS)
    set_row(x, x.lod[0][2], 9)
    backwards = ops.sequence_reverse(x)
    assert (ops.sequence_pool(backwards, "last").numpy().T == [1, 2, 9, 0, 5]).all()
    set_row(backwards, x.lod[0][3] - 1, 3)
    assert_constant(backwards, MARKS)


def test_softmax_and_its_gradient(place, width):
    x, lengths = marked(place, width, "bfloat16"), lengths_at(width).clip(1)
    assert_constant(ops.sequence_softmax(x), 1 / lengths, 0.01)
    assert_constant(ops.sequence_softmax_grad(x, x), MARKS**2 * (1 - MARKS * lengths), 0.01)


def test_pool_grad(place, width):
    x = marked(place, width, "bfloat16")
    grad = ops.sequence_pool(x, "first")
    expected = MARKS / lengths_at(width).clip(1)
    assert_constant(ops.sequence_pool_grad(x, grad, "mean"), expected, 0.01)


def test_pad(place, width):
    x, lengths = marked(place, width, "uint8"), lengths_at(width)
    padded = ops.sequence_pad(x, pad_value=9, side="left").reshape((-1, width))
    pieces = np.stack([lengths.max() - lengths, lengths], 1).reshape(-1)
    values = np.stack([np.full(5, 9), MARKS], 1).reshape(-1)
    assert_constant(padded.with_lod(hal.LoD.from_lengths([pieces])), values)


def test_window(place, width):
    x = marked(place, width, "uint8")
    sums = ops.sequence_pool(ops.sequence_enumerate(x, 2, 9), "sum").numpy().reshape(5, 2, width)
    whole = MARKS * lengths_at(width)
    assert (whole == sums[:, 0].T).all()
    assert (whole + FILLED * (9 - MARKS) == sums[:, 1].T).all()


def test_gather_and_embedding_pool(place, width):
    ids = ops.sequence_expand_as(
        hal.tensor(MARKS, place=place, dtype="uint8"), hal.LoD.from_lengths([lengths_at(width)])
    )
    table = hal.tensor(10 * np.arange(6)[:, None].repeat(width, 1), place=place, dtype="uint8")
    assert_constant(ops.gather(table, ids), 10 * MARKS)
    sums = ops.embedding_pool(table, ids, "sum").numpy()
    assert (10 * MARKS * lengths_at(width) == sums.T).all()


def test_lookup_in_a_large_table(place, width):
    table = marked(place, width, "uint8").with_lod(None)
    ids = hal.ragged([[0, len(table) - 1], [2**31 // width]], place)
    assert (ops.gather(table, ids).numpy().T == [1, 5, 3]).all()
    assert (ops.embedding_pool(table, ids, "sum").numpy().T == [6, 3]).all()


def test_elementwise(place, width):
    x = marked(place, width, "uint8")
    assert_constant(ops.add(x, x, 2), 3 * MARKS)
    by_row = ops.sequence_expand_as(hal.tensor(MARKS, place=place, dtype="uint8"), x.lod)
    assert_constant(ops.multiply(x, by_row), MARKS**2)


def cut_at(x, *rows):
    return x.with_lod([np.sort([*x.lod[0], *rows])])


def test_scan(place, width):
    x, row = marked(place, width, "uint8"), 2**31 // width + 7
    set_row(x, row, 9)
    assert_constant(cut_at(ops.sequence_scan(x, "max"), row), [1, 2, 3, 9, 4, 5])
    assert_constant(cut_at(ops.sequence_scan(x, "max", True), row + 1), [1, 2, 9, 3, 4, 5])


def test_running_sum(place, width):
    lod, row = hal.LoD.from_lengths([lengths_at(width)]), 2**31 // width + 7
    x = hal.zeros((lod.rows, width), "bfloat16", place).with_lod(lod)
    for start, mark in [*zip(lod[0][:-1][FILLED], MARKS[FILLED], strict=True), (row, 6)]:
        set_row(x, start, mark)
    assert_constant(cut_at(ops.sequence_scan(x), row), [1, 2, 3, 9, 4, 5])


def test_recur(place, width):
    x = marked(place, width, "bfloat16")
    steady = ops.multiply(ops.sequence_pool(x, "first"), 2)
    assert_constant(ops.sequence_recur(0.5, x, True, steady), 2 * MARKS)


@pytest.mark.parametrize("longest", [1000, 2**31], ids=["short", "giant"])
def test_sort(place, width, longest):
    x, row = marked(place, width, "uint8"), 2**31 // width + 7
    set_row(x, row, 0)
    cuts = np.arange(0, x.shape[0], longest)
    pieces = cut_at(x, *cuts[cuts != row - 7])
    start = pieces.lod[0][pieces.lod[0] <= row][-1]
    ordered = ops.sequence_sort(pieces).with_lod(x.lod)
    assert not ordered.with_lod(None)[start].numpy().any()
    set_row(ordered, start, 3)
    assert_constant(ordered, MARKS)


def test_argsort(place, width):
    x, row = marked(place, width, "uint8"), 2**31 // width + 7
    set_row(x, row, 9)
    index, edges = ops.sequence_argsort(x, descending=True), x.lod[0]
    firsts = [0, edges[1], row, -1, edges[4]]
    assert (firsts == ops.sequence_pool(index, "first", -1).numpy().T).all()
    assert (np.where(FILLED, edges[1:] - 1, 0) == ops.sequence_pool(index, "last").numpy().T).all()
    around = index.with_lod(None)[row - 1 : row + 2].numpy().T
    assert (around == [row - 2, row - 1, row + 1]).all()


def test_topk(place, width):
    x, row = marked(place, width, "uint8"), 2**31 // width + 7
    set_row(x, row, 9)
    top, index = (np.moveaxis(t.numpy(), 2, 0) for t in ops.sequence_topk(x, 2))
    assert (top == [[1, 1], [2, 2 * (width == 1)], [9, 3], [0, 0], [5, 5]]).all()
    _, b, c, _, e, _ = x.lod[0]
    assert (
        index == [[0, 1], [b, b + 1 if width == 1 else -1], [row, c], [-1, -1], [e, e + 1]]
    ).all()


def test_filter(place, width):
    x, row = marked(place, width, "uint8"), 2**31 // width + 7
    mask = hal.full((x.shape[0],), True, "bool", place)
    for dropped in (5, row):
        set_row(x, dropped, 9)
        set_row(mask, dropped, False)
    kept = ops.sequence_filter(x, mask)
    assert kept.size > 2**31
    assert (kept.lod.lengths() == lengths_at(width) - [1, 0, 1, 0, 0]).all()
    assert_constant(kept, MARKS)
