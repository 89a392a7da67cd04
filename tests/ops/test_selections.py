"""Keeping rows and sequences, tuples of rows, and counts that a device works out."""

import math

import numpy as np
import pytest

import hal
from hal import LoD, LoDError, ops
from hal.ops.call import Call
from hal.plugin import signatures
from hal.testing import Batch, check, reference
from hal.testing.samples import Samples
from hal.transfers import copies

pytestmark = pytest.mark.many_kernels


def hollow(place, lengths):
    """Rows that take no memory."""
    lod = LoD.from_lengths([lengths])
    return hal.empty((lod.rows, 0), "float32", place).with_lod(lod)


def test_a_filter_keeps_empty_sequences(place):
    x = hal.ragged([[0.5, -1, 2], [], [-3]], place, "float32")
    assert x[x > 0].tolist() == [[0.5, 2], [], []]
    with pytest.raises(LoDError, match="mask must have the sequences of x"):
        x[(x > 0).with_lod([[0, 1, 1, 4]])]


def test_ids_and_plain_masks_copy_outermost_sequences(place):
    lists = [[[1], [2, 3]], [], [[], [4]]]
    x = hal.ragged(lists, place, "float32")
    for key, wanted in (([2, 0, 2], [2, 0, 2]), ([True, False, True], [0, 2]), ([], [])):
        for given in (key, np.array(key), hal.tensor(key, place=place)):
            assert x[given].tolist() == [lists[i] for i in wanted]
    assert x.with_lod(None)[[3, 0]].tolist() == [4, 1]
    assert x[np.array(2)].tolist() == x[np.int64(2)].tolist() == lists[2]
    x[[0]].copy_from([0, 0, 0])
    assert x.tolist() == lists


@pytest.mark.most_kernels
def test_a_plugin_without_the_optional_kernels_filters_alike(place, monkeypatch):
    monkeypatch.setattr(Call, "offers", lambda *args: False)
    x = Samples().batch([3, 0, 70, 1], (), "float32", depth=2)
    check(place, "sequence_filter", x, Batch(x.values > 0))
    check(place, "sequence_select", x, Batch(np.arange(len(x.lod[0]) - 1) != 1))


@pytest.mark.parametrize("bad", [2, -1, 2**40])
@pytest.mark.parametrize("lists", [[[1], [2, 3]], [[[1]], [[2], [3]]]], ids=["flat", "nested"])
def test_selecting_a_sequence_that_does_not_exist_raises(place, lists, bad):
    with hal.Context(place) as context, pytest.raises(IndexError):
        ops.sequence_select(hal.ragged(lists, place), hal.tensor([0, bad], place=place))
    context.synchronize()  # it has been raised, and so is not again


@pytest.mark.parametrize(("lengths", "n"), [([2, 400, 0, 91, 92], 2), ([31, 60], 3), ([66, 3], 64)])
def test_combinations_of_long_sequences(place, lengths, n):
    check(place, "sequence_combinations", Samples().batch(lengths, (0,), "float32"), n)


TOO_MANY = {
    "pairs": lambda p: ops.sequence_combinations(hollow(p, [2, 10**7])),
    "pairs beyond int64": lambda p: ops.sequence_combinations(hollow(p, [2**33])),
    "a sum that wraps to 0": lambda p: ops.sequence_product(*[hollow(p, [2**24] * 2**16)] * 2),
    "a product that wraps to 0": lambda p: ops.sequence_product(*[hollow(p, [2**32])] * 2),
    "halves of 128": lambda p: ops.sequence_combinations(hollow(p, [128]), 64),
    "repeated ids": lambda p: ops.sequence_select(
        hal.empty(10**5, "int8", p).with_lod([[0, 10**5], range(10**5 + 1)]),
        hal.zeros(10**4, "int64", p),
    ),
    "repeats": lambda p: ops.sequence_expand(
        hal.empty(10**5, "int8", p).with_lod([[0, 10**5]]), hal.full(1, 10**6, "int64", p)
    ),
}


@pytest.mark.parametrize("call", TOO_MANY.values(), ids=TOO_MANY)
def test_a_result_that_cannot_fit_is_refused_before_it_is_allocated(place, call):
    with hal.Context(place) as context:
        context.allocator = allocator = type(place.allocator)(place)
        allocator.limit = 64 << 20
        with pytest.raises(hal.OutOfMemoryError):
            call(place)
        assert allocator.stats().peak_allocated < 4 << 20
    context.close()


def test_columns_that_are_clipped_alike_share_their_offsets(place):
    x = hal.ragged([[1, 2, 3], [], [4]], place)
    y = hal.tensor([5.0, 6, 7, 8], x.lod, place, "float32")
    a, b, other = ops.sequence_tail(x, 2), ops.sequence_tail(y, 2), ops.sequence_head(y, 2)
    assert a.lod.device(place) is b.lod.device(place)
    assert (b.tolist(), other.tolist()) == ([[6, 7], [], [8]], [[5, 6], [], [8]])


def test_offsets_that_a_failed_gate_spoiled_are_clipped_anew(place):
    x, gate = hal.ragged([[1, 2, 3], [], [4]], place), hal.HostEvent()
    with hal.Context(place) as context:
        context.wait(gate)
        spoiled = ops.sequence_tail(x, 2)
        gate.set_failed(KeyError("no batch"))
        with pytest.raises(KeyError):
            spoiled.numpy()
        assert ops.sequence_tail(x, 2).tolist() == [[2, 3], [], [4]]
    context.close()


def counted(place, ends, starts, other, kind, n=0):
    tensors = [v and hal.tensor(v, None, place, "int64") for v in (ends, starts, other)]
    out = hal.empty(len(ends) + 1, "int64", place)
    hal.kernels.call(signatures.count_offsets, *tensors, kind, n, None, out)
    return out.tolist()


@pytest.mark.parametrize("n", [1, 2, 3, 7, 26, 64])
def test_combinations_are_counted_exactly_up_to_the_limit(place, n):
    for length in (0, n - 1, n, n + 1, n + 9, 53, 477, 189_000, 47_453_133, 2**32 + 1, 2**49):
        most = min(math.comb(length, n), signatures.MOST_COUNTED)
        assert counted(place, [length], None, None, "combinations", n) == [0, most]


@pytest.mark.parametrize("bad", [-1, 3, 2**62])
def test_a_sequence_that_is_picked_must_be_there(place, bad):
    found = counted(place, [2, 0, 1, bad, 0], None, [0, 4, 4, 9], "picked", 3)
    assert found == [0, 5, 9, 9, *[signatures.MOST_COUNTED] * 2]


def test_offsets_of_many_tiles_add_up(place, monkeypatch):
    monkeypatch.setattr("hal.tiles.counting._MOST_GROUPS", 5)
    lengths = np.arange(140_000) % 7
    found = counted(place, lengths.tolist(), None, None, "clipped", 4)
    np.testing.assert_array_equal(np.diff(found), lengths.clip(max=4))
    found = counted(place, lengths.tolist(), None, [n * n for n in range(8)], "picked", 7)
    np.testing.assert_array_equal(np.diff(found), 2 * lengths + 1)


@pytest.mark.parametrize("bad", [(-1, 1), (1, -1), (2, 2), (2**63 - 1, 2), (-(2**63), 1)])
def test_a_slice_that_leaves_its_sequence_counts_as_too_much(place, bad):
    found = counted(place, [2, bad[1]], [0, bad[0]], [0, 2, 5], "slices")
    assert found == [0, 2, signatures.MOST_COUNTED]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["int32", pytest.param("uint64", marks=pytest.mark.large)])
def test_of_integers_on_a_device_only_totals_leave_it(accelerator, dtype, monkeypatch):
    def there(values, dtype=dtype):
        return hal.tensor(values, None, accelerator, dtype)

    lengths = np.arange(40) % 5
    x = Samples().batch(lengths, (), "float32", depth=2)
    lod = LoD([there(level, "int64") for level in x.lod], rows=len(x.values), defer_check=True)
    rows, skips, kept = there(x.values, "float32").with_lod(lod), lengths // 3, lengths // 2
    sizes, read = [], copies.read
    with monkeypatch.context() as patch:
        patch.setattr(copies, "read", lambda *args: sizes.append(args[0].size) or read(*args))
        found = [
            ops.sequence_slice(rows, there(skips), there(kept)),
            ops.sequence_slice(rows, skips, there(kept[:, None])),
            ops.sequence_expand(rows, there(kept)),
            ops.sequence_expand(rows.with_lod(None)[:40], there(kept)),
            ops.sequence_unpad(ops.sequence_pad(rows, 2, 0, "left", True), lod, "left", True),
            ops.sequence_mask(there(lengths, "int64")),
        ]
    assert set(sizes) == {1}
    wanted = [
        *[reference.sequence_slice(x, skips, kept)] * 2,
        reference.sequence_expand(x, kept),
        reference.sequence_expand(Batch(x.values[:40]), kept),
        reference.sequence_tail(x, 2),
        reference.sequence_mask(lengths),
    ]
    for got, right in zip(found, wanted, strict=True):
        assert (got.numpy().tolist(), got.lod.tolist()) == (right.values.tolist(), [*right.lod])


def test_bad_integers_on_a_device_raise_at_the_call(place):
    def there(*values, dtype="int64"):
        return hal.tensor(values, None, place, dtype)

    x = hal.ragged([[1, 2, 3], [4]], place, "float32")
    for arguments, error, words in [
        ((there(0, 1), there(3, 1)), ValueError, "sequence 1 has 1 rows, too few"),
        ((there(0, -1), [1, 1]), ValueError, "starts, position 1: -1 is negative"),
        (([0, 0], there(1, 2**63, dtype="uint64")), ValueError, "not a 64-bit integer"),
        ((there(0), there(1, 1)), ValueError, "1 entries for 2 sequences"),
        ((there(1, -2, dtype="int32"),), ValueError, "repeats, position 1: -2 is negative"),
        ((there(2**62, 2**62),), ValueError, "add up to more"),
        ((there(2**49, 0),), MemoryError, None),
    ]:
        with pytest.raises(error, match=words):
            (ops.sequence_slice if arguments[1:] else ops.sequence_expand)(x, *arguments)
