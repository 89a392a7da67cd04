"""Host arrays as people bring them give what a clean copy gives."""

import numpy as np
import pytest

import hal

CLEAN = np.arange(24, dtype=np.float32).reshape(6, 4)


def read_only(folder):
    array = CLEAN.copy()
    array.flags.writeable = False
    return array


def memory_mapped(folder):
    np.save(folder / "rows.npy", CLEAN)
    return np.load(folder / "rows.npy", mmap_mode="r")


SOURCES = {
    "fortran": lambda folder: np.asfortranarray(CLEAN),
    "negative strides": lambda folder: CLEAN[::-1, ::-1],
    "gaps": lambda folder: CLEAN[::2, 1::2],
    "broadcast": lambda folder: np.broadcast_to(CLEAN[1], (6, 4)),
    "big-endian": lambda folder: CLEAN.astype(">f4"),
    "odd address": lambda folder: np.frombuffer(b"." + CLEAN.tobytes(), "f4", offset=1),
    "record field": lambda folder: np.rec.fromarrays([np.ones(6, "i1"), CLEAN[:, 0]])["f1"],
    "nothing masked": lambda folder: np.ma.array(CLEAN),
    "read-only": read_only,
    "memory-mapped": memory_mapped,
}


@pytest.mark.parametrize("make", SOURCES.values(), ids=SOURCES)
def test_source_gives_what_a_clean_copy_gives(place, tmp_path, make):
    source = make(tmp_path)
    clean, before = np.array(source, np.float32, order="C"), source.tobytes()
    overwritten = hal.zeros(clean.shape, "float32", place)
    overwritten.copy_from(source)
    for tensor in (hal.tensor(source, place=place), hal.ragged([source], place), overwritten):
        np.testing.assert_array_equal(tensor.numpy(), clean, strict=True)
        tensor.copy_from(np.zeros_like(clean))
    assert source.tobytes() == before


@pytest.mark.parametrize(
    "pick", [lambda a: a[:6], lambda a: a[::2], lambda a: a[:5:-1], lambda a: a.reshape(8, 6)[:4].T]
)
def test_out_is_filled_and_nothing_around_it(place, pick):
    memory, expected = np.full((2, 12, 4), -1, np.float32)
    out = pick(memory)
    assert hal.tensor(CLEAN, place=place).numpy(out=out) is out
    pick(expected)[...] = CLEAN
    np.testing.assert_array_equal(memory, expected)


@pytest.mark.parametrize(
    "out, error, words",
    [
        (np.broadcast_to(np.float32(0), (6, 4)), ValueError, "read-only"),
        (np.zeros((4, 6), "f4"), ValueError, "shape"),
        (np.zeros((6, 4), "f8"), TypeError, "dtype"),
        (np.zeros((6, 4), ">f4"), TypeError, "dtype"),
    ],
)
def test_unfit_out_is_refused_untouched(place, out, error, words):
    with pytest.raises(error, match=words):
        hal.tensor(CLEAN, place=place).numpy(out=out)
    assert not out.any()


@pytest.mark.parametrize("count", [4, 100, 10**6])
def test_changing_the_source_or_the_offsets_changes_no_tensor(place, count):
    values, offsets = np.ones(count, np.float32), np.array([0, 1, count])
    x = hal.tensor(values, [offsets], place)
    values[:], offsets[1] = 5, 2
    assert hal.ops.sequence_pool(x, "sum").tolist() == [1, count - 1]


def test_64_bit_hashes_in_lists_stay_exact(place):
    hashes = hal.ragged([[2**64 - 1, 5], [2**63 + 1]], place)
    assert (hashes.dtype, hashes.tolist()) == (np.uint64, [[2**64 - 1, 5], [2**63 + 1]])
    assert hal.ops.sequence_erase(hashes, [5, 2**63 + 1]).tolist() == [[2**64 - 1], []]


def test_numpy_gives_the_callers_own_copy(place):
    x = hal.tensor(CLEAN, place=place)
    x.numpy()[:] = 0
    np.testing.assert_array_equal(x.numpy(), CLEAN)


@pytest.mark.parametrize(
    "data, dtype, error, words",
    [
        ([[1, 2], [3]], None, ValueError, "use hal.ragged"),
        (["a"], None, TypeError, "not supported"),
        ([None], None, TypeError, "not supported"),
        ([None], "float32", TypeError, "numbers"),
        (["1.5"], "float32", TypeError, "numbers"),
        ([1], "float128x", TypeError, "float128x"),
        ([300], "uint8", ValueError, "300"),
        ([-1, 2**63], None, ValueError, "no integer dtype"),
        (np.array(["2020"], "M8[Y]"), None, TypeError, "not supported"),
        (np.ma.array([1, 2], mask=[0, 1]), None, ValueError, "masked"),
    ],
)
def test_data_that_is_no_array_of_numbers_is_refused(place, data, dtype, error, words):
    with pytest.raises(error, match=words):
        hal.tensor(data, place=place, dtype=dtype)
