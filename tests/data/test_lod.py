import copy
import pickle

import numpy as np
import pytest

import hal
from hal import LoD, LoDError, plugin
from hal.data import levels

NESTED = [[0, 2, 3], [0, 2, 3, 5]]


def test_levels_lengths_and_elements():
    lod = LoD(NESTED)
    assert (len(lod), lod.tolist(), lod[-1].tolist()) == (2, NESTED, NESTED[1])
    assert (lod.lengths(0).tolist(), lod.lengths().tolist()) == ([2, 1], [2, 1, 2])
    assert [level.tolist() for level in lod.absolute()] == [[0, 3, 5], NESTED[1]]
    assert (lod.element(0, 1), lod.element(-1, -1)) == ((2, 3), (3, 5))


@pytest.mark.parametrize("level, i", [(2, 0), (-3, 0), (0, 2), (0, -3)])
def test_element_out_of_range(level, i):
    with pytest.raises(IndexError, match="out of range"):
        LoD(NESTED).element(level, i)


def test_compared_by_value():
    lod = LoD(NESTED)
    same = [LoD.from_lengths([[2, 1], [2, 1, 2]]), pickle.loads(pickle.dumps(lod)), copy.copy(lod)]
    assert len({lod, *same}) == 1
    assert lod not in (LoD(NESTED[1:]), LoD([[0, 1, 3], NESTED[1]]), LoD(), None)


@pytest.mark.parametrize("pooled_from", [1, 100])
def test_immutable(pooled_from, monkeypatch):
    monkeypatch.setattr(levels, "_POOLED", pooled_from)
    source = np.array([0, 2, 4])
    lod = LoD([source])
    source[1] = 3
    assert lod.tolist() == [[0, 2, 4]]
    for array in (lod[0], lod.lengths(), lod.absolute()[-1]):
        with pytest.raises(ValueError, match="read-only"):
            array[1] = 1
        with pytest.raises(ValueError, match="WRITEABLE"):
            array.flags.writeable = True


@pytest.mark.parametrize(
    "level",
    [
        (0, 2, 4),
        range(0, 5, 2),
        iter([0, 2, 4]),
        [0.0, 2.0, 4.0],
        np.array([0, 2, 4], ">u8"),
        np.array([4, 2, 0], "i1")[::-1],
        np.array([[0], [2], [4]]),
        np.array([0, np.int32(2), 4], object),
    ],
    ids=lambda level: type(level).__name__,
)
def test_offsets_as_people_bring_them(level):
    lod = LoD([level])
    assert (lod.tolist(), lod[0].dtype) == ([[0, 2, 4]], np.int64)


@pytest.mark.parametrize(
    "lod, words",
    [
        ([[0, 3, 2, 4]], "level 0, position 2: offset 2 "),
        ([[0, 2, 5]], "level 0, position 2: the last offset is 5"),
        ([[0, 2, 3]], "level 0, position 2: the last offset is 3"),
        ([[-1, 4]], "level 0, position 0: the first offset is -1"),
        ([[0, 1.5, 4]], "level 0, position 1: 1.5"),
        ([[0, 1], [0, np.nan]], "level 1, position 1: nan"),
        ([[0, 2**63, 4]], f"level 0, position 1: {2**63}"),
        ([[0, 2**70]], f"level 0, position 1: {2**70}"),
        ([[0, None, 4]], "level 0, position 1: None"),
        ([["0", "4"]], "level 0, position 0: '0'"),
        ([[False, True]], "level 0, position 0: False"),
        ([np.ma.array([0, 2, 4], mask=[0, 1, 0])], "level 0.*masked"),
        ([[0, 1], [0, 2, 4]], "level 0, position 1: .* level 1 has 2 sequences"),
        ([[]], r"level 0 has no offsets.*\[0\]"),
        ([0, 2, 4], "for each level"),
        ([[[0, 2], [2, 4]]], "flat list"),
        ([[0, [2], 4]], "level 0 must be an array of integers"),
        ([[0, 1]] * 64 + [[0, 4]], "at most 64 levels"),
    ],
)
def test_bad_offsets_are_named(place, lod, words):
    with pytest.raises(LoDError, match=words):
        hal.tensor(np.zeros(4), lod, place)


@pytest.mark.parametrize("position", [2**17 - 1, 2**17, 2**17 + 1, 2**18])
def test_a_fall_is_found_between_the_pieces_that_are_checked_apart(position):
    offsets = np.arange(2**18 + 1)
    offsets[position] -= 2
    with pytest.raises(LoDError, match=f"position {position}:"):
        LoD([offsets])


def test_lengths_add_up_in_64_bits():
    assert LoD.from_lengths([np.array([2**30, 2**30, 1], np.int32)])[0][-1] == 2**31 + 1


@pytest.mark.parametrize(
    "lengths, words",
    [([[2, -1]], "position 1: -1"), ([[2**62] * 2], "add up"), ([[2], [1]], "level 1 has 1")],
)
def test_bad_lengths_are_named(lengths, words):
    with pytest.raises(LoDError, match=words):
        LoD.from_lengths(lengths)


def test_from_row_ids(place):
    ids = [1, 1, 3]
    for given in (ids, np.array(ids, "u8"), hal.tensor(ids, place=place, dtype="int32")):
        assert LoD.from_row_ids(given, 5).tolist() == [[0, 0, 2, 2, 3, 3]]
    assert LoD.from_row_ids([], 0).tolist() == [[0]]


@pytest.mark.cuda
@pytest.mark.parametrize("library", ["cupy", "torch"])
def test_from_another_librarys_device_array(library):
    module = __import__(library)
    ids = module.asarray([1, 1, 3], **({"device": "cuda"} if library == "torch" else {}))
    assert LoD.from_row_ids(ids, 4).tolist() == [[0, 0, 2, 2, 3]]


@pytest.mark.parametrize(
    "ids, count, words",
    [([0, 2, 1], 3, "position 2: 1 is below"), ([0, 3], 3, "position 1: 3"), ([], -1, "count")],
)
def test_bad_row_ids_are_named(ids, count, words):
    with pytest.raises(LoDError, match=words):
        LoD.from_row_ids(ids, count)


def test_device_offsets_are_cached_and_read_only(place):
    lod = LoD(NESTED)
    offsets = lod.device(place)
    assert offsets is lod.device(str(place), 1)
    assert (offsets.place, offsets.dtype, offsets.tolist()) == (place, np.int64, NESTED[1])
    with pytest.raises(ValueError, match="read-only"):
        offsets.copy_from([0, 0, 0, 5])


@pytest.fixture(params=["NumPy", "NumPy in pieces", "the kernel"])
def either_check(request, monkeypatch):
    monkeypatch.setattr(levels, "_FEW", 1000 if request.param == "NumPy" else 4)
    monkeypatch.setattr(levels, "_MANY", 1)
    monkeypatch.setattr(levels, "PIECE", 20)
    monkeypatch.setattr(levels, "_COMPILE_AFTER", 0 if request.param == "the kernel" else 2**63)
    monkeypatch.setattr("hal.data.indices.PIECE", 20)
    monkeypatch.setattr("hal_cpu.kernels.levels._PIECE", 65)


@pytest.mark.parametrize("dtype", ["i8", "i4", "u2", ">i8"])
def test_offsets_are_checked_and_measured_at_every_position(either_check, dtype):
    for count in (1, 32, 33, 34, 131):
        for position in range(1, count + 1):
            offsets = np.arange(count + 1).repeat(2).astype(dtype)[:: 1 + count % 2][: count + 1]
            offsets[position:] += 9
            lod = LoD([offsets])
            assert lod.tolist() == [offsets.tolist()]
            assert plugin.longest_of(lod.device("cpu")) == np.diff(offsets).max()
            if position < count:
                offsets[position] = offsets[position + 1] + 1
                with pytest.raises(LoDError, match=f"position {position + 1}: offset "):
                    LoD([offsets])
    assert plugin.longest_of(LoD([[0]]).device("cpu")) == 0


@pytest.mark.parametrize("before", [0, 11, 40])
def test_offsets_that_wrap_around_are_refused(either_check, before):
    start, after = [0] * (1 + before), [5] * 40
    assert LoD([[*start, 2**62, 2**63 - 1]]).rows == 2**63 - 1
    with pytest.raises(LoDError, match=f"position {before + 2}: offset {-(2**63)} is below"):
        LoD([[*start, 2**63 - 1, -(2**63), -(2**62), *after]])


def test_each_offset_is_read_once_however_they_are_divided(monkeypatch):
    """After each piece the source changes, as it might by another thread."""
    source, copy = np.arange(40) * 50, levels._copy

    def copy_and_change(*piece):
        longest = copy(*piece)
        source[:] = np.arange(40)
        return longest

    monkeypatch.setattr(levels, "_FEW", 4)
    monkeypatch.setattr(levels, "_copy", copy_and_change)
    with pytest.raises(LoDError, match="position 4: offset 4 is below the 150"):
        LoD([source])


def test_the_kernel_checks_its_copy_and_not_the_source():
    """The two overlap, so the source changes meanwhile, as it might by another thread."""
    from hal_cpu.kernels.levels import copy_offsets

    memory = np.arange(100) ** 2
    source, target = memory[:-1], memory[1:]
    assert copy_offsets(None, source, target, None) == np.diff(target).view(np.uint64).max()


def test_the_longest_sequence_is_known_only_if_the_host_has_seen_it(place):
    lengths = hal.tensor([2, 0, 7], place=place)
    assert plugin.longest_of(LoD.from_lengths([[2, 0, 7]]).device(place)) == 7
    unseen = LoD.from_lengths([lengths], rows=9, defer_check=True)
    assert plugin.longest_of(unseen.device(place)) is None


@pytest.mark.parametrize("count", [8_000, 9_000, 500_000, 1_000_000])
@pytest.mark.parametrize("busy", [False, True])
def test_offsets_of_any_size_reach_the_device(place, count, busy):
    offsets = np.random.default_rng(count).integers(0, 9, count).cumsum()
    lod = LoD([offsets - offsets[0]])
    place.context.synchronize()
    if busy:
        hal.full((1 << 24,), 1, "u1", place)
    assert np.array_equal(lod.device(place).numpy(), offsets - offsets[0])


def test_repr_is_short():
    assert repr(LoD(NESTED)) == f"LoD({NESTED})"
    assert repr(LoD([range(1001)])) == "LoD([[0, 1, 2, 3, ..., 998, 999, 1000]])"
