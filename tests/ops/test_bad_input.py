"""Bad input gets a clear error before anything is queued, and the place stays usable."""

import dataclasses
from types import SimpleNamespace

import numpy as np
import pytest

import hal
from hal import LoDError, ops
from hal.discovery import table
from hal.runtime.context import queue_of


@pytest.fixture
def t(place):
    lod = hal.LoD([[0, 3, 3, 4]])
    return SimpleNamespace(
        x=hal.tensor(np.ones((4, 2), "f4"), lod, place),
        flat=hal.tensor(np.ones((4, 2), "f4"), None, place),
        pooled=hal.tensor(np.ones((3, 2), "f4"), None, place),
        doubles=hal.tensor(np.ones((3, 2)), None, place),
        ids=hal.tensor([0, 1, 1, 0], lod, place),
        weights=hal.tensor(np.ones(4, "f4"), lod, place),
        flags=hal.tensor([True] * 4, lod, place),
        complex=hal.tensor([1j] * 4, lod, place),
        scalar=hal.tensor(np.float32(1), None, place),
        offsets=lod.device(place),
    )


# The call, its error, and words of the message.
CASES = [
    (lambda t: ops.sequence_pool(np.ones(3), "sum"), TypeError, "hal.Tensor, not ndarray"),
    (lambda t: ops.sequence_pool(t.flat, "sum"), LoDError, "x has no LoD"),
    (lambda t: ops.sequence_pool(t.scalar, "sum"), ValueError, "needs rows"),
    (lambda t: ops.sequence_pool(t.x, "average"), ValueError, "'average'.*'mean'"),
    (lambda t: ops.sequence_pool(t.x, ["sum"]), ValueError, "must be one of"),
    (lambda t: ops.sequence_pool(t.ids, "mean"), TypeError, "floats, not int64"),
    (lambda t: ops.sequence_pool(t.complex, "sum"), TypeError, "not complex128"),
    (lambda t: ops.sequence_pool(t.ids, "max", 0.5), ValueError, "int64 cannot hold"),
    (lambda t: ops.sequence_pool(t.ids, "max", -np.inf), ValueError, "int64 cannot hold"),
    (lambda t: ops.sequence_pool(t.x, "max", "0"), TypeError, "pad_value must be one number"),
    (lambda t: ops.sequence_pool(t.x, "sum", return_index=True), ValueError, "'max' or 'min'"),
    (lambda t: ops.sequence_pool_grad(t.x, t.flat, "max"), ValueError, r"\(4, 2\).*\(3, 2\)"),
    (lambda t: ops.sequence_pool_grad(t.x, t.doubles, "max"), TypeError, "float64.*float32"),
    (lambda t: ops.sequence_softmax(t.ids), TypeError, "floats, not int64"),
    (lambda t: ops.sequence_softmax(t.flat), LoDError, "no LoD"),
    (lambda t: ops.sequence_softmax_grad(t.x, t.pooled), ValueError, "grad has shape"),
    (lambda t: ops.sequence_expand_as(t.flat, t.x.lod), LoDError, "4 rows.*3 innermost"),
    (lambda t: ops.sequence_expand_as(t.pooled, t.x), TypeError, r"pass t\.lod"),
    (lambda t: ops.sequence_expand_as(t.pooled, [0, 1, 2, 3]), LoDError, "for each level"),
    (lambda t: ops.sequence_expand_as(t.pooled, []), LoDError, "no levels"),
    (lambda t: ops.sequence_expand_as(t.pooled, [[0, 0, 0, 2**60]]), MemoryError, "requested"),
    (lambda t: ops.sequence_expand(t.x, [1, 2]), ValueError, "2 entries for 3 sequences"),
    (lambda t: ops.sequence_expand(t.x, [1, -2, 1]), ValueError, "position 1: -2"),
    (lambda t: ops.sequence_expand(t.x, [1, 2.5, 1]), ValueError, "position 1: 2.5"),
    (lambda t: ops.sequence_expand(t.x, [2**61, 0, 0]), MemoryError, "sequence_expand: .*copies"),
    (lambda t: ops.sequence_scan(t.x, "mean"), ValueError, "'mean'.*'sum', 'prod'"),
    (lambda t: ops.sequence_scan(t.ids, "logsumexp"), TypeError, "floats, not int64"),
    (lambda t: ops.sequence_scan(t.x, return_index=True), ValueError, "'max' and 'min'"),
    (lambda t: ops.sequence_scan(t.x, "max", return_index="no"), TypeError, "True or False"),
    (lambda t: ops.sequence_scan(t.x, "sum", -1), TypeError, "reverse must be True or False"),
    (lambda t: ops.sequence_recur(0.5, t.ids), TypeError, "b must hold floats"),
    (lambda t: ops.sequence_recur(t.weights, t.x), ValueError, r"a has shape \(4,\)"),
    (lambda t: ops.sequence_recur(np.ones(4), t.weights), TypeError, "hal.Tensor.*one number"),
    (lambda t: ops.sequence_recur(1, t.x, initial=t.flat), ValueError, r"needs \(3, 2\)"),
    (lambda t: ops.sequence_head(t.x, -1), ValueError, "n is -1"),
    (lambda t: ops.sequence_tail(t.flat, 1), LoDError, "x has no LoD"),
    (lambda t: ops.sequence_filter(t.x, t.ids), TypeError, "mask must hold bools"),
    (lambda t: ops.sequence_filter(t.x, t.ids == 1), TypeError, "hal.math.equal"),
    (lambda t: ops.sequence_filter(t.x, t.flags[:1]), ValueError, "one bool for each row"),
    (lambda t: ops.sequence_select(t.x, t.ids), LoDError, "ops.gather"),
    (lambda t: ops.sequence_select(t.x, t.flags.with_lod(None)), ValueError, "there are 3"),
    (lambda t: ops.sequence_select(t.x, t.weights.with_lod(None)), TypeError, "integers or bools"),
    (lambda t: t.x[t.flags.with_lod([[0, 3], [0, 3, 3, 4]])], LoDError, "mask of 2 LoD levels"),
    (lambda t: t.flat[t.flags], LoDError, "cannot index a tensor of 0"),
    (lambda t: ops.sequence_combinations(t.x, 0), ValueError, "n is 0"),
    (lambda t: ops.sequence_combinations(t.x, 65), ValueError, "from 1 to 64"),
    (lambda t: ops.sequence_product(t.x, t.x.with_lod([[0, 3], *t.x.lod])), LoDError, "y has 2,"),
    (lambda t: t.ids[:, :2], IndexError, "within sequences, use ops.sequence_head"),
    (lambda t: ops.sequence_product(t.x, t.x[:2]), LoDError, r"3 sequences\) and y \(2\)"),
    (lambda t: ops.sequence_pad(t.x, 2), ValueError, "sequence 0 has 3 rows"),
    (lambda t: ops.sequence_pad(t.x, -1), ValueError, "length is -1"),
    (lambda t: ops.sequence_pad(t.x, 3.5), TypeError, "length must be an integer"),
    (lambda t: ops.sequence_pad(t.x, 2**50), MemoryError, "requested"),
    (lambda t: ops.sequence_pad(t.x, 2**50, [1, 2]), MemoryError, "requested"),
    (lambda t: ops.sequence_pad(t.x, side="top"), ValueError, "'right', 'left'"),
    (lambda t: ops.sequence_pad(t.x, pad_value=[1, 2, 3]), ValueError, r"a row has \(2,\)"),
    (lambda t: ops.sequence_pad(t.x, pad_value=["1", "2"]), TypeError, "pad_value"),
    (lambda t: ops.sequence_pad(t.x, pad_value=[1j, 2]), TypeError, "number for dtype float32"),
    (lambda t: ops.sequence_pad(t.x, pad_value=t.pooled), ValueError, "pad_value has shape"),
    (lambda t: ops.sequence_unpad(t.pooled, t.x.lod), ValueError, "only 2 long"),
    (lambda t: ops.sequence_unpad(t.weights, t.x.lod), ValueError, "sequences, length"),
    (lambda t: ops.sequence_concat([]), ValueError, "at least one"),
    (lambda t: ops.sequence_concat([t.x, t.weights]), ValueError, "row shape"),
    (lambda t: ops.sequence_concat([t.ids, t.weights]), TypeError, "dtype"),
    (lambda t: ops.sequence_concat([t.x, t.x[:1]]), LoDError, "as many sequences"),
    (lambda t: ops.sequence_slice(t.x, [0, 0, 1], [1, 0, 1]), ValueError, "sequence 2 has 1 rows"),
    (lambda t: ops.sequence_slice(t.x, [0, 1, 0], [0, 0, 0]), ValueError, "sequence 1 has 0 rows"),
    (lambda t: ops.sequence_slice(t.x, [-1, 0, 0], [1, 0, 1]), ValueError, "-1 is negative"),
    (lambda t: ops.sequence_reshape(t.x, 3), ValueError, "sequence 2 has 2 elements"),
    (lambda t: ops.sequence_reshape(t.x, 0), ValueError, "width is 0"),
    (lambda t: ops.sequence_mask([1.5], place=t.x.place), ValueError, "1.5"),
    (lambda t: ops.sequence_mask([2**61], place=t.x.place), MemoryError, "requested"),
    (lambda t: ops.sequence_mask([1], dtype="U1", place=t.x.place), TypeError, "not supported"),
    (lambda t: ops.sequence_enumerate(t.weights, 2), TypeError, "integers, not float32"),
    (lambda t: ops.sequence_enumerate(t.ids, 0), ValueError, "window is 0"),
    (lambda t: ops.sequence_erase(t.weights, [1]), TypeError, "integers, not float32"),
    (lambda t: ops.sequence_erase(t.ids, ["a"]), ValueError, "tokens, position 0"),
    (lambda t: ops.sequence_scatter(t.flat, t.ids, t.weights), LoDError, "4 rows.*3 innermost"),
    (lambda t: ops.sequence_scatter(t.pooled, t.ids, t.x), ValueError, "updates has shape"),
    (
        lambda t: ops.sequence_scatter(t.pooled, t.ids, t.weights.with_lod([[0, 1, 2, 4]])),
        LoDError,
        "sequences of ids",
    ),
    (lambda t: ops.sequence_conv(t.x, t.flat, 3), ValueError, r"filter has shape.*\(6, 2\)"),
    (lambda t: ops.batch_to_sequence(t.pooled, t.x.lod), LoDError, "there are 3 rows"),
    (lambda t: ops.gather(t.flat, t.weights), TypeError, "ids must hold integers"),
    (lambda t: ops.gather(t.flat, t.flags), TypeError, "not bool"),
    (lambda t: ops.gather(t.flat, [0]), TypeError, "ids must be a hal.Tensor"),
    (lambda t: ops.gather(t.flat[:0], t.ids), IndexError, "nothing to index"),
    (lambda t: ops.gather_grad(t.flat, t.ids, t.pooled), ValueError, "grad has shape"),
    (lambda t: ops.embedding_pool(t.flat, t.ids, "min"), ValueError, "'min'"),
    (lambda t: ops.embedding_pool(t.flat, t.ids.with_lod(None), "sum"), LoDError, "ids has no LoD"),
    (lambda t: ops.embedding_pool(t.flat, t.ids, "sum", t.pooled), ValueError, "weights has shape"),
    (lambda t: ops.embedding_pool(t.flat, t.ids, "sum", t.ids), TypeError, "weights must hold f"),
    (
        lambda t: ops.embedding_pool(t.flat, t.ids, "sum", t.weights.with_lod([[0, 1, 2, 4]])),
        LoDError,
        "sequences of ids",
    ),
    (lambda t: ops.embedding_pool_grad(t.flat, t.ids, t.x, "max"), ValueError, "grad has shape"),
    (lambda t: ops.multiply(t.x, t.pooled), ValueError, "must begin"),
    (lambda t: ops.multiply(t.x, t.ids), TypeError, "y has dtype int64"),
    (lambda t: ops.multiply(t.x, np.ones(4)), TypeError, "hal.Tensor"),
    (lambda t: ops.multiply(t.ids, 0.5), ValueError, "int64 cannot hold"),
    (lambda t: ops.add(t.flags, t.flags), TypeError, "not bool"),
    (lambda t: ops.add(t.x, 1, out=t.pooled), ValueError, "out has shape"),
    (lambda t: ops.add(t.ids, 1, out=t.offsets), ValueError, "read-only"),
    (lambda t: ops.matmul(t.x, t.x), ValueError, "inner sizes"),
    (lambda t: ops.matmul(t.x, t.weights), ValueError, "two matrices"),
    (lambda t: ops.matmul(t.x, t.doubles, transpose_b=True), TypeError, "b has dtype"),
]


@pytest.mark.parametrize("call, error, words", CASES, ids=[case[2] for case in CASES])
def test_bad_argument_is_refused_before_anything_is_queued(place, t, call, error, words):
    queue = queue_of(place.context)
    issued = queue.issued
    with pytest.raises(error, match=words):
        call(t)
    assert queue.issued == issued
    assert ops.sequence_pool(t.weights, "sum").tolist() == [3, 0, 1]


@pytest.mark.many_kernels
def test_id_out_of_range_is_reported_for_rows_of_width_0(place, t):
    table, rows, pooled = (hal.empty((n, 0), "f4", place) for n in (2, 4, 3))
    cells = hal.empty((3, 2, 0), "f4", place)

    def results(ids):
        return [
            ops.gather(table, ids),
            ops.gather_grad(table, ids, rows),
            ops.embedding_pool(table, ids, "sum"),
            ops.embedding_pool_grad(table, ids, pooled, "sum")[0],
            *ops.embedding_pool_grad(table, ids, pooled, "max", t.weights),
            ops.sequence_scatter(cells, ids, rows),
        ]

    for result in results(hal.tensor([0, 1, 2, 0], t.ids.lod, place)):
        with pytest.raises(IndexError, match="id 2"):
            result.numpy()
    assert not any(result.numpy().any() for result in results(t.ids))


def test_empty_lists_count_as_tokens(place):
    x = hal.ragged([[], []], place)
    assert ops.sequence_erase(x, [1]).tolist() == ops.sequence_enumerate(x, 2).tolist() == [[], []]


def test_tensors_on_two_places_are_refused(place, t):
    if place.is_host:  # there may be no second place, but all host memory counts as one
        assert ops.add(t.x, t.x.to(place.pinned)).place is place
        return
    with pytest.raises(ValueError, match=f"y is on cpu, and the first tensor on {place}"):
        ops.add(t.x, t.x.to("cpu"))


@pytest.mark.many_kernels
def test_device_without_fp64_refuses_float64_and_runs_the_rest(place, t, monkeypatch):
    others = tuple(dtype for dtype in place.info.dtypes if dtype not in ("float64", "complex128"))
    monkeypatch.setattr(place, "info", dataclasses.replace(place.info, dtypes=others))
    monkeypatch.setattr(table, "chosen", {})
    x, ids = hal.ragged([[1.0, 2.0], [3.0]], place), hal.ragged([[0, 0], [0]], place)
    for compute in (
        lambda: ops.sequence_pool(x, "sum"),
        lambda: ops.sequence_softmax(x),
        lambda: ops.add(x, 1),
        lambda: ops.matmul(t.doubles, t.doubles, transpose_a=True),
        lambda: ops.embedding_pool(t.doubles, t.ids, "sum"),
        lambda: ops.gather_grad(x, ids, x),
        lambda: ops.sequence_scatter(x[0].reshape((2, 1)), ids, x),
        lambda: ops.sequence_conv(x, x.reshape((3, 1)), 3),
    ):
        with pytest.raises(hal.UnsupportedError, match=r"cannot compute in float64.*float32"):
            compute()
    assert ops.sequence_pad(ops.sequence_reverse(x)).tolist() == [[2, 1], [3, 0]]
    assert ops.sequence_pool(t.weights, "sum").tolist() == [3, 0, 1]
