"""Small inputs that other libraries have got wrong, and the rules that settle them."""

from math import inf, nan

import numpy as np
import pytest

import hal
from hal import ops
from hal.testing import Batch, check
from hal.transfers import constants

pytestmark = pytest.mark.many_kernels


def floats(data, place):
    return hal.ragged(data, place, "float32")


def test_empty_sequences_pool_to_the_pad_value_in_used_memory(place):
    x = floats([[], [1, 2], [], [3], []], place)
    for mode, pad, expected in (
        ("sum", None, [0, 3, 0, 3, 0]),
        ("mean", None, [0, 1.5, 0, 3, 0]),
        ("max", -7, [-7, 2, -7, 3, -7]),
    ):
        hal.full((5,), 99, "float32", place)
        assert ops.sequence_pool(x, mode, pad).tolist() == expected
    assert ops.sequence_pool(x, "logsumexp").tolist()[::2] == [-inf] * 3


def test_max_of_negative_values_is_negative(place):
    top, index = ops.sequence_pool(floats([[-3, -1, -1], []], place), "max", return_index=True)
    assert (top.tolist(), index.tolist()) == ([-1, 0], [1, -1])


def test_nan_wins_wherever_it_stands(place):
    top = ops.sequence_pool(floats([[nan, 1], [1, nan], [-inf], [inf, 2]], place), "max")
    np.testing.assert_array_equal(top.numpy(), [nan, nan, -inf, inf])


def test_the_weight_of_a_row_that_lost_has_no_gradient_whatever_the_row_holds(place):
    table, ids = Batch(np.array([-inf, 3, inf], "f4")), Batch(np.array([0, 1, 2, 0]), [[0, 3, 4]])
    grad, weights = Batch(np.array([2, 5], "f4")), Batch(np.array([1, 1, -1, 1], "f4"))
    _, d_weights = check(place, "embedding_pool_grad", table, ids, grad, "max", weights)
    assert d_weights.tolist() == [0, 6, 0, -inf]


def test_int64_does_not_pass_through_a_float(place):
    x = hal.ragged([[2**53, 2**53 + 1]], place)
    assert ops.sequence_pool(x, "max").tolist() == [2**53 + 1]
    assert ops.sequence_pool(x, "max", pad_value=2**53 + 1).tolist() == [2**53 + 1]
    assert ops.add(x, 2**53 + 1).tolist() == [[2**54 + 1, 2**54 + 2]]


def test_integer_sums_widen_and_wrap(place):
    assert ops.sequence_pool(hal.ragged([[255, 255]], place, "uint8"), "sum").tolist() == [510]
    assert ops.sequence_pool(hal.ragged([[2**63 - 1, 1]], place), "sum").tolist() == [-(2**63)]


def test_pad_value_is_not_rounded_to_float32(place):
    assert ops.sequence_pool(hal.ragged([[], [1.0]], place), "sum", 0.1).tolist() == [0.1, 1]


def test_softmax_of_extreme_values(place):
    x = floats([[-inf, 50], [1000, 1000], [-1000, -1000], [-inf, -inf]], place)
    assert ops.sequence_softmax(x).tolist() == [[0, 1], [0.5, 0.5], [0.5, 0.5], [0, 0]]


def test_half_floats_accumulate_in_float32(place):
    def constant(count, value, dtype):
        return hal.full((count,), value, dtype, place).with_lod([[0, count]])

    assert ops.sequence_pool(constant(4096, 1, "float16"), "sum").tolist() == [4096]
    assert ops.sequence_pool(constant(70_000, 1, "float16"), "mean").tolist() == [1]
    assert ops.sequence_softmax(constant(512, 0, "bfloat16")).tolist() == [[1 / 512] * 512]


def test_subnormals_are_kept(place):
    tiny = 2.0**-140
    assert ops.sequence_pool(floats([[tiny, tiny]], place), "sum").tolist() == [2 * tiny]
    assert ops.multiply(floats([[tiny]], place), 2).tolist() == [[2 * tiny]]


def test_sums_around_the_lane_widths(place):
    x = floats([range(1, n + 1) for n in (31, 32, 33, 63, 64, 65, 129)], place)
    assert ops.sequence_pool(x, "sum").tolist() == [496, 528, 561, 2016, 2080, 2145, 8385]


def test_pooling_twice_takes_one_level_each_time(place):
    once = ops.sequence_pool(hal.ragged([[[1, 2], [3]], [], [[4]]], place), "sum")
    assert once.tolist() == [[3, 3], [], [4]]
    assert ops.sequence_pool(once, "sum").tolist() == [6, 0, 4]


def test_padding_left_keeps_the_tail_and_only_if_asked(place):
    x = hal.ragged([[1, 2, 3], [], [4]], place)
    assert ops.sequence_pad(x, 2, -1, "left", truncate=True).tolist() == [[2, 3], [-1, -1], [-1, 4]]
    with pytest.raises(ValueError, match="truncate=True"):
        ops.sequence_pad(x, 2, -1, "left")


@pytest.mark.parametrize("pad", [[7, 8], (7, 8), np.array([7.0, 8.0]), np.array([7, 8], ">i2")])
def test_pad_value_may_be_a_host_row(place, pad):
    x = hal.tensor([[1, 2]], [[0, 1, 1]], place)
    assert ops.sequence_pad(x, pad_value=pad).tolist() == [[[1, 2]], [[7, 8]]]


@pytest.mark.parametrize("offsets", [[0, 0, 0], [0]])
def test_no_rows(place, offsets):
    total = ops.sequence_pool(hal.zeros((0, 6), "float32", place).with_lod([offsets]), "sum")
    np.testing.assert_array_equal(total.numpy(), np.zeros((len(offsets) - 1, 6), "f4"), strict=True)


def test_two_levels_keep_the_outer_one(place):
    x = hal.ragged([[[1, 2], [3]], [[]]], place)
    assert ops.sequence_concat([x, x]).tolist() == [[[1, 2, 1, 2], [3, 3]], [[]]]
    assert ops.sequence_pad(x).tolist() == [[[1, 2], [3, 0]], [[0, 0]]]
    assert ops.sequence_expand(x, [0, 2, 1]).tolist() == [[[3], [3]], [[]]]
    assert ops.sequence_expand(x, [0, 0, 0]).tolist() == [[], []]


@pytest.mark.parametrize("start", [-3, 5, -(2**40), 2**40])
def test_conv_window_may_lie_wholly_off_its_row(place, start):
    x = Batch(np.arange(16, dtype="f4").reshape(8, 2), [[0, 1, 8]])
    check(place, "sequence_conv", x, Batch(np.ones((4, 1), "f4")), 2, start)


def test_time_major_order_is_stable(place):
    batch = ops.sequence_to_batch(hal.ragged([[i, -i] for i in range(20)], place))
    assert batch.tolist() == [list(range(20)), list(range(0, -20, -1))]


def test_time_major_order_of_very_long_sequences(place):
    lengths = [65_535, 2, 65_537, 65_536, 65_537]
    lod = hal.LoD.from_lengths([lengths]).tolist()
    check(place, "sequence_to_batch", Batch(np.arange(sum(lengths)), lod))


@pytest.mark.parametrize(
    "tokens", [[2, 2, 999], {2}, {2: "two"}.keys(), np.array([2], "u8"), range(2, 3), iter([2]), 2]
)
def test_erase_takes_tokens_in_any_collection(tokens):
    x = hal.ragged([[1, 2], [2], [231]], "cpu", "uint8")
    assert ops.sequence_erase(x, tokens).tolist() == [[1], [], [231]]


def test_add_into_an_overlapping_view(place):
    x = hal.tensor(np.arange(5000), place=place)
    ops.add(x[:-1], x[:-1], out=x[1:])
    assert x.tolist() == [0, *range(0, 9998, 2)]


def test_results_of_pinned_inputs_are_pinned(place):
    x = floats([[1, 2], [3]], place.pinned)
    total = ops.add(ops.sequence_pool(x, "sum"), hal.tensor([1, 2], place="cpu", dtype="float32"))
    assert (total.place, total.tolist()) == (place.pinned, [4, 5])


def test_operators_do_not_wait_and_upload_offsets_once(place, monkeypatch):
    x, gate, uploads = floats([[1, 1], [], [3]], place), hal.HostEvent(), []
    upload = constants.allocate
    monkeypatch.setattr(
        constants, "allocate", lambda *args: (uploads.append(args), upload(*args))[1]
    )
    with hal.Context(place) as context:
        context.wait(gate)
        try:
            spread = ops.sequence_expand_as(ops.sequence_pool(x, "sum"), x.lod)
            padded = ops.sequence_pad(ops.sequence_softmax(spread))
            assert not context.record().query()
        finally:
            gate.set_finished()
    context.close()
    assert padded.tolist() == [[0.5, 0.5], [0, 0], [1, 0]]
    assert len(uploads) == (0 if place.is_host else 1)


def test_integer_maximum_of_very_long_sequences_in_wide_rows(place):
    # A whole work-group joins the pieces of such sequences, in vectors of 16 bytes.
    lod = hal.LoD.from_lengths([[1028, 40833, 4, 20833]])
    values = np.random.default_rng(0).integers(-1000, -1, (lod[0][-1], 16), np.int16)
    x, expected = hal.tensor(values, lod, place), np.maximum.reduceat(values, lod[0][:-1])
    for _ in range(6):
        assert np.array_equal(hal.ops.sequence_pool(x, "max").numpy(), expected)
