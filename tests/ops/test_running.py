"""Scans and recurrences, beyond what the kit's samples reach."""

import numpy as np
import pytest

import hal
from hal import LoDError, ops
from hal.testing import Batch, check
from hal.testing.samples import Samples

pytestmark = pytest.mark.many_kernels


def floats(lists, place):
    return hal.ragged(lists, place, "float32")


def test_a_large_sum_does_not_reach_the_next_sequence(place):
    x = floats([[1e8], [], [1, 2, 3]], place)
    assert ops.sequence_scan(x).tolist() == [[1e8], [], [1, 3, 6]]
    assert ops.sequence_scan(x, reverse=True, exclusive=True).tolist() == [[0], [], [5, 3, 0]]


def test_a_running_sum_of_ones_passes_what_float32_can_count(place):
    rows = 20_000_000
    sums = ops.sequence_scan(hal.full(rows, 1, "float32", place).with_lod([[0, rows]]))
    np.testing.assert_allclose(sums.numpy()[999::1000], np.arange(1000, rows + 1, 1000), 1e-6)


@pytest.mark.parametrize("reverse", [False, True])
def test_nan_and_infinity_stay_in_their_sequence(place, reverse):
    lengths = [3, 70_000, 2, 5000, 4]
    values = np.ones(sum(lengths), np.float32)
    values[[1, 40_000, 72_000]] = np.inf, np.nan, -np.inf
    x = Batch(values, hal.LoD.from_lengths([lengths]).tolist())
    check(place, "sequence_scan", x, "sum", reverse)
    check(place, "sequence_recur", 1.0, x, reverse)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_the_gradient_of_a_running_logsumexp_keeps_small_weights(place, dtype):
    x = hal.ragged([[-20, 0], [], [-np.inf, 985, 1000]], place, dtype)
    _, backward = hal.vjp(lambda x: ops.sequence_scan(x, "logsumexp"), x)
    (slopes,) = backward(hal.ragged([[0, 10_000], [], [0, 0, 10_000]], place, dtype))
    wanted = 10_000 * np.exp([-20, 0, -np.inf, -15, 0])
    np.testing.assert_allclose(slopes.numpy(), wanted, 2e-3)


@pytest.mark.slow
def test_the_gradient_of_a_running_logsumexp_does_not_drift(place):
    values = np.random.default_rng(0).normal(0, 10, 10**6).astype(np.float32)
    x = hal.tensor(values, [[0, len(values)]], place)
    _, backward = hal.vjp(lambda x: ops.sequence_pool(ops.sequence_scan(x, "logsumexp"), "last"), x)
    (slopes,) = backward(hal.tensor([1], place=place, dtype="float32"))
    weights = np.exp(values.astype(float))
    np.testing.assert_allclose(slopes.numpy(), weights / weights.sum(), 2e-4, 1e-30)


@pytest.mark.slow
def test_the_shares_of_a_row_and_of_those_before_it_add_up_to_one(place):
    x = floats([[-np.inf, -np.inf, 3, 3, -np.inf], [1, np.inf, 2], [np.nan, 1]], place)
    own, rest = (ops.sequence_scan(x, "softmax", exclusive=e).numpy() for e in (False, True))
    np.testing.assert_allclose(rest, [1, 1, 0, 0.5, 1, 0, *[np.nan] * 4], 1e-6)
    np.testing.assert_allclose(rest, 1 - own, 1e-6)


def test_a_product_of_factors_may_overflow_where_no_value_does(place):
    """The plain way to join two runs of rows would give infinity times 0."""
    b = np.zeros(200_000, np.float32)
    b[-3] = 1
    out = ops.sequence_recur(2, hal.tensor(b, [[0, len(b)]], place)).numpy()
    assert (out[:-3].any(), out[-3:].tolist()) == (False, [1, 2, 4])


@pytest.mark.slow
@pytest.mark.parametrize("groups", [1, 3, 7])
@pytest.mark.parametrize("row", [(), (16,)], ids=str)
def test_a_group_carries_its_state_from_tile_to_tile(accelerator, row, groups, monkeypatch):
    """As it does in batches of millions of rows."""
    monkeypatch.setattr("hal.tiles.scans._MOST_GROUPS", groups)
    x = Samples().batch([5, 9000, 0, 70_000, 3, 3840, 20_000, 1], row, "float32")
    for reverse in (False, True):
        check(accelerator, "sequence_scan", x, "sum", reverse)


@pytest.mark.most_kernels
@pytest.mark.parametrize("steps", [2**61, -(2**62)])
def test_a_shift_beyond_all_rows_leaves_only_padding(place, steps):
    check(place, "sequence_shift", Samples().batch([2, 3], (32,), "float32"), steps, 7)


def test_factors_with_other_sequences_are_refused(place):
    b = floats([[1, 2], [3]], place)
    with pytest.raises(LoDError, match="a must have the sequences of b"):
        ops.sequence_recur(b.with_lod([[0, 1, 3]]), b)
