"""Every operator on LoDs whose offsets lie on a device: right, without a wait, and safe if bad."""

import threading
from contextlib import contextmanager, nullcontext, suppress
from types import SimpleNamespace

import numpy as np
import pytest

import hal
from hal import LoD, LoDError, ops
from hal.data import snapshots
from hal.data.lod import from_levels, levels_of
from hal.ops.record import OPERATORS, eager
from hal.testing.comparison import as_tuple, assert_same, expect, map_batches
from hal.testing.trials import Trial, Variant, cases_of
from hal.transfers import copies

RAGGED = [name for name, record in OPERATORS.items() if record.ragged]
LENGTHS = [3, 0, 1, 70, 0, 2, 4]


def deferred(place, levels, rows=None):
    tensors = [hal.tensor(level, place=place, dtype="int64") for level in levels]
    return LoD(tensors, rows=levels[-1][-1] if rows is None else rows, defer_check=True)


def calls(place, name, lengths):
    """The samples of an operator's first case, with two levels."""
    case = next(cases_of(name))
    trial = Trial(place, Variant(case.variant.dtype, case.variant.row, depth=2))
    for args, options in trial.samples(name, trial.ragged(lengths), *case.options):
        yield OPERATORS[name].bind(*args, **options)


def on_device(place, record, a, lod_of):
    """Each tensor gets a LoD of its own, so that operators must compare them."""

    def upload(batch):
        return hal.tensor(batch.values, lod_of(batch.lod) if batch.lod else None, place)

    there = {role: map_batches(upload, value) for role, value in vars(a).items()}
    if record.takes_lod:
        there[record.ragged] = lod_of(there[record.ragged])
    return SimpleNamespace(**there)


@contextmanager
def behind_a_gate(place):
    gate = hal.HostEvent()
    rescue = threading.Timer(60, gate.set_finished)
    with hal.Context(place) as context:
        context.wait(gate)
        rescue.start()
        try:
            yield
            assert not gate.query(), "a call waited for the gate"
        finally:
            rescue.cancel()
            gate.set_finished()


@pytest.mark.many_kernels
@pytest.mark.parametrize("lengths", [LENGTHS, [0, 0], []], ids=["some", "no rows", "none"])
@pytest.mark.parametrize("name", RAGGED)
def test_result_is_right_and_waits_only_if_its_shape_must(place, name, lengths):
    record = OPERATORS[name]
    for a in calls(place, name, lengths):
        there = on_device(place, record, a, lambda lod: deferred(place, lod))
        foretold = [r for r in as_tuple(record.result(there)) if r is not None]
        waits = name == "sequence_to_batch" or any(None in r.shape for r in foretold)
        with nullcontext() if waits else behind_a_gate(place):
            there = on_device(place, record, a, lambda lod: deferred(place, lod))
            result = there.result = record.function(**vars(there))
            texts = [repr(t) + repr(t.lod) + str(len(t)) for t in as_tuple(result) if t is not None]
            if all(t is not None for t in as_tuple(result)):
                roles = [role for key in record.gradients for role in key.split()]
                floats = [r for r in roles if holds_floats(getattr(there, r))]
                record.backward(eager, there, result, floats)
        assert waits or all("<pending>" in text for text in texts)
        expected, slack = expect(record, a)
        for got, wanted in zip(as_tuple(result), as_tuple(expected), strict=True):
            if wanted is not None:
                assert_same(got, wanted, name, slack)


def holds_floats(value):
    first = value[0] if isinstance(value, list) else value
    return isinstance(first, hal.Tensor) and first.dtype.kind == "f"


FORMS = [(form, dtype) for form in ("offsets", "lengths", "row_ids") for dtype in ("i4", "i8")]


def bad_level(place, random, offsets, form, dtype):
    """A LoD with the counts of `offsets`, from values that are negative, falling or too large."""
    count, rows, limits = len(offsets) - 1, int(offsets[-1]), np.iinfo(dtype)
    lengths = np.diff(offsets)
    good = {"lengths": lengths, "row_ids": np.arange(count).repeat(lengths)}.get(form, offsets)
    if not len(good):
        form, good = "offsets", offsets
    bad, top = np.array(good, dtype), max(rows, count)
    if random.integers(2):
        bad[:] = random.integers(-2 * random.integers(2), 2 * top + 2, len(bad))
    wild = [-1, top + 1, top + 5000, limits.max // 2, limits.max, limits.min]
    bad[random.choice([0, -1, random.integers(len(bad))])] = random.choice(wild)
    tensor = hal.tensor(bad, place=place)
    if form == "row_ids":
        return LoD.from_row_ids(tensor, count, defer_check=True)
    return (LoD if form == "offsets" else LoD.from_lengths)([tensor], rows=rows, defer_check=True)


def with_level(lod, i, level):
    levels = list(levels_of(LoD(lod)))
    levels[i] = levels_of(level)[0]
    return from_levels(levels)


@pytest.mark.smoke
@pytest.mark.many_kernels
@pytest.mark.parametrize("name", RAGGED)
def test_bad_offsets_fail_every_result_and_touch_no_other_memory(place, name, monkeypatch):
    record, random = OPERATORS[name], np.random.default_rng(list(name.encode()))

    def bad_lod(lod):
        form = FORMS[random.integers(len(FORMS))]
        return with_level(lod, -1, bad_level(place, random, lod[-1], *form))

    def results(a):
        there = on_device(place, record, a, bad_lod)
        if "repeats" not in vars(a) or a.x.lod:
            yield from (t for t in as_tuple(record.function(**vars(there))) if t is not None)

    with hal.Context(place):  # which takes the unread failures with it
        for lengths in (LENGTHS, LENGTHS, [0, 0], []):
            for a in calls(place, name, lengths):
                with suppress(LoDError):  # a call that reads the offsets raises itself
                    for result in results(a):
                        with pytest.raises(LoDError, match=r"LoD level 0|row ids"):
                            result.numpy()
        # A failure that is known skips later kernels. So that all run, the check now stays mute.
        monkeypatch.setattr(snapshots, "check_later", lambda *args: None)
        for a in [] if place.is_host else calls(place, name, LENGTHS):
            with suppress(ValueError):  # slices may not fit the offsets that stand in
                for result in results(a):
                    assert LoD(list(result.lod)[-1:], rows=result.lod.rows) is not None
                    result.numpy()


@pytest.mark.smoke
@pytest.mark.many_kernels
@pytest.mark.parametrize("form, dtype", FORMS)
def test_what_stands_in_for_bad_values_is_valid(place, form, dtype, monkeypatch):
    """So no kernel needs guards of its own. The last count takes several groups."""
    random, taken = np.random.default_rng(13), []
    monkeypatch.setattr(snapshots, "check_later", lambda *args: None)
    for count in (1, 2, 255, 256, 257, 300, 17_000):
        offsets = np.append(0, random.integers(0, 3, count).cumsum()) + (np.arange(count + 1) > 0)
        with hal.Context(place), suppress(LoDError):  # the CPU's check is never put off
            lod = bad_level(place, random, offsets, form, dtype)
            taken.append(LoD(list(lod), rows=offsets[-1]).count() == count)
    assert taken == ([] if place.is_host else [True] * 7)


@pytest.mark.smoke
@pytest.mark.many_kernels
@pytest.mark.parametrize("form, dtype", FORMS)
def test_a_bad_level_at_any_depth_fails_the_last_result(place, form, dtype):
    random = np.random.default_rng(5)
    good = LoD.from_lengths([[2, 0, 3], [1, 4, 0, 2, 3], random.integers(1, 90, 10)])
    x = hal.full(good.rows, 1, "float32", place)
    with behind_a_gate(place):
        results = []
        for i in range(3):
            t = x.with_lod(with_level(good, i, bad_level(place, random, good[i], form, dtype)))
            for _ in range(3):
                t = ops.sequence_pool(ops.sequence_reverse(t), "sum")
            results.append(t)
    for result in results:
        with pytest.raises(LoDError):
            result.numpy()


def test_lengths_whose_sum_wraps_are_refused(place):
    lengths = hal.tensor([2**62] * 4 + [3], place=place)
    with pytest.raises(LoDError, match="add up to more"):
        LoD.from_lengths([lengths], rows=3, defer_check=True).check()


@pytest.mark.smoke
@pytest.mark.many_kernels
@pytest.mark.parametrize("side", ["right", "left"])
def test_padding_and_joining_upload_nothing(place, side, monkeypatch):
    """So a graph can replay them."""
    x = hal.tensor([1, 2, 3], deferred(place, [[0, 2, 2, 3]]), place, "float32")
    if not place.is_host:
        monkeypatch.setattr(copies, "upload", None)
        monkeypatch.setattr("hal.transfers.constants._upload_on", None)
    again = ops.sequence_unpad(ops.sequence_pad(x, 2, 0, side), x.lod, side)
    assert ops.sequence_concat([x, again]).tolist() == [[1, 2, 1, 2], [], [3, 3]]


def test_values_are_downloaded_once(place, monkeypatch):
    lod, reads, read = deferred(place, [[0, 2, 3], [0, 1, 1, 4]]), [], copies.read
    x = hal.zeros(4, "float32", place).with_lod(lod)
    monkeypatch.setattr(copies, "read", lambda *args: reads.append(args[0].shape) or read(*args))
    ops.sequence_pad(x, 3)
    assert (len(x), lod.rows, lod.count(), lod.count(0), reads) == (2, 4, 3, 2, [])
    for _ in range(2):
        assert (ops.sequence_pad(x).shape, x[1].shape, lod.absolute()[0][1]) == ((3, 3), (3,), 1)
    assert reads == [(4,), (3,)]


@pytest.mark.smoke
@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_lengths_on_a_device_make_a_mask_there(place, dtype):
    lengths = np.array([[2, -1], [np.iinfo(dtype).min, np.iinfo(dtype).max]], dtype)
    there = hal.tensor(lengths, place=place)
    with nullcontext() if place.is_host else behind_a_gate(place):
        mask = ops.sequence_mask(there, 3, "float32")
    assert mask.tolist() == (np.arange(3) < lengths[..., None]).tolist()


@pytest.mark.smoke
@pytest.mark.many_kernels
def test_checks_that_need_the_values_fail_the_result(place):
    def ragged(*levels):
        return hal.zeros((6, 1), "float32", place).with_lod(deferred(place, levels))

    def ids(*levels):
        return hal.zeros(6, "int64", place).with_lod(deferred(place, levels))

    dense = hal.zeros((3, 2, 1), "float32", place)
    with behind_a_gate(place):
        x, y = ragged([0, 1, 1, 6]), ragged([0, 2, 4, 6])
        failures = [
            (ops.sequence_pad(x, 4), "sequence 2 has 5 rows, more than length 4"),
            (ops.sequence_unpad(dense, x.lod, "left"), "sequence 2 has 5 rows, but x is only 2"),
            (ops.sequence_reshape(x, 2), "sequence 0 has 1 elements, which width 2"),
            (ops.embedding_pool(dense, ids([0, 2, 3, 6]), "sum", y), "sequences of ids"),
            (ops.sequence_scatter(dense, ids([0, 2, 3, 6]), y), "sequences of ids"),
            (
                ops.sequence_concat([ragged([0, 1, 2], [0, 1, 6]), ragged([0, 2, 2], [0, 1, 6])]),
                "the same outer levels",
            ),
        ]
        with pytest.raises(ValueError, match="a sequence has at least 2 rows"):
            ops.sequence_pad(x, 1)
        wide, narrow = ops.sequence_reshape(y, 2), ops.sequence_pad(y, 2)
        again = ops.sequence_reshape(wide, 1)
    for result, message in failures:
        with pytest.raises(ValueError, match=message):
            result.numpy()
    assert (wide.lod, again.lod, narrow.numpy().shape) == ([[0, 1, 2, 3]], y.lod, (3, 2, 1))
    assert ops.sequence_pad(x).shape == (3, 5, 1)


@pytest.mark.many_kernels
@pytest.mark.parametrize("reverse", [False, True])
def test_time_major_order_is_undone_on_the_device(place, reverse):
    lengths = np.random.default_rng(0).integers(0, 9, 300)
    x = hal.tensor(np.arange(lengths.sum()), LoD.from_lengths([lengths]), place)
    batch = ops.sequence_to_batch(x, reverse)
    assert ops.batch_to_sequence(batch, deferred(place, x.lod), reverse).tolist() == x.tolist()
