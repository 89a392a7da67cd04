"""Paddle's tensor files, and what `load` and `save` promise for any format."""

import json
import random
import struct
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import hal

FILES = Path(__file__).parent / "paddle"
EXPECTED = json.loads((FILES / "expected.json").read_text())


@pytest.fixture
def path(tmp_path):
    return tmp_path / "t.pdtensor"


def file_of(levels=(), description=b"\x08\x05\x10\x01", data=bytes(4)):
    lod = b"".join(struct.pack(f"<{len(x) + 1}Q", 8 * len(x), *x) for x in levels)
    tail = struct.pack("<Ii", 0, len(description)) + description + data
    return struct.pack("<IQ", 0, len(levels)) + lod + tail


@pytest.mark.parametrize("name", EXPECTED)
def test_paddles_files_are_read_and_written_byte_for_byte(name, place, path):
    case, original = EXPECTED[name], FILES / f"{name}.pdtensor"
    values = np.array(case["data"], case["dtype"]).reshape(case["shape"])
    tensor = hal.load(original, place)
    assert (tensor.place, tensor.lod) == (place, case["lod"])
    np.testing.assert_array_equal(tensor.numpy(), values, strict=True)
    hal.save(hal.tensor(values, case["lod"], place), path)
    assert path.read_bytes() == original.read_bytes()


def test_every_dtype_has_paddles_number(rows, path):
    names = ["bool", "int16", "int32", "int64", "float16", "float32", "float64"]
    codes = dict(zip(names, range(7), strict=True)) | {"uint8": 20, "int8": 21, "bfloat16": 22}
    codes |= {"complex64": 23, "complex128": 24, "uint16": 36, "uint32": 37, "uint64": 38}
    hal.save(hal.tensor(rows, place="cpu"), path)
    description = bytes([8, codes[rows.dtype.name], 16, 6, 16, 2])
    assert path.read_bytes() == file_of((), description, rows.tobytes())
    np.testing.assert_array_equal(hal.load(path, "cpu").numpy(), rows, strict=True)


@pytest.mark.parametrize(
    ("shape", "lod"),
    [((), []), ((0, 300), [[0, 0]]), ((0,), [[0]]), ((1,), [[0, 1]] * 64), ((4_200_000, 2), [])],
)
def test_scalar_empty_deep_and_long_tensors_come_back(shape, lod, path):
    values = np.arange(np.prod(shape, dtype=int), dtype=np.int32).reshape(shape)
    hal.save(hal.tensor(values, lod, "cpu"), path)
    back = hal.load(path, "cpu")
    assert back.lod == lod
    assert np.array_equal(back.numpy(), values)


HUGE = b"\x10" + b"\x80" * 8 + b"\x20"
DAMAGED = {
    "use_binary_format": b"\x80\x04\x95pickled",
    "65 levels, and the limit is 64": file_of([[0, 1]] * 65),
    "level 0 needs 1099511627776 bytes": struct.pack("<IQQ", 0, 1, 2**40),
    "no multiple of 8": struct.pack("<IQQ", 0, 1, 3) + bytes(40),
    "never decrease": file_of([[0, 2, 1]]),
    "there are 1 rows": file_of([[0, 2]]),
    "needs 1073741824 bytes, and 4": file_of((), b"\x08\x05\x10\x80\x80\x80\x80\x01"),
    "needs 4 bytes, and 5": file_of(data=bytes(5)),
    "negative": file_of((), b"\x08\x05\x10" + b"\xff" * 9 + b"\x01"),
    "too large": file_of((), b"\x08\x05\x10\x00" + HUGE * 2, b""),
    "65 axes": file_of((), b"\x08\x05" + b"\x10\x01" * 65),
    "number 32": file_of((), b"\x08\x20\x10\x04"),
    "does not end": file_of((), b"\x08\x85"),
    "not a dtype followed by sizes": file_of((), b"\x10\x01"),
    "at most": file_of((), bytes(1000)),
    "a bool is 2": file_of((), b"\x08\x00", b"\x02"),
}


@pytest.mark.parametrize("cause", DAMAGED)
def test_damage_is_named_before_anything_large_is_allocated(cause, path):
    path.write_bytes(DAMAGED[cause])
    allocator = hal.Place("cpu").allocator
    allocator.reset_peaks()
    before = allocator.stats().peak_allocated
    tracemalloc.start()
    try:
        with pytest.raises(hal.FormatError, match=f"t.pdtensor.*{cause}"):
            hal.load(path, "cpu")
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()
    assert allocator.stats().peak_allocated - before < 1 << 20


def test_a_file_cut_anywhere_is_a_format_error(path):
    whole = (FILES / "f64_lod3.pdtensor").read_bytes()
    for size in range(len(whole)):
        path.write_bytes(whole[:size])
        with pytest.raises(hal.FormatError):
            hal.load(path, "cpu")


def test_a_fuzzed_file_is_refused_or_read_faithfully(path):
    rng, refused = random.Random(7), 0
    originals = [(FILES / f"{name}.pdtensor").read_bytes() for name in EXPECTED]
    for _ in range(1000):
        data = bytearray(rng.choice(originals))
        for _ in range(rng.randint(1, 3)):
            start, size = rng.randrange(len(data)), rng.choice([1, 1, 4, 8])
            patch = rng.choice([rng.randbytes(size), b"\xff" * size, bytes(size), b""])
            data[start : start + rng.choice([size, size, 0])] = patch
        path.write_bytes(data)
        try:
            tensor = hal.load(path, "cpu")
        except hal.FormatError:
            refused += 1
        else:
            assert data.endswith(tensor.numpy().tobytes())
            assert all(level.tobytes() in data for level in tensor.lod)
    assert 500 < refused < 1000


@pytest.mark.parametrize("name", ["t.pdtensor", "t.parquet", "t.arrow"])
def test_a_failed_save_leaves_the_old_file_and_nothing_else(name, tmp_path):
    table, path = hal.tensor([1, 2], place="cpu"), tmp_path / name
    hal.save(table, path)
    with pytest.raises(IndexError):
        hal.save(hal.ops.gather(table, hal.tensor([5], place="cpu")), path)
    assert list(tmp_path.iterdir()) == [path]
    assert hal.load(path, "cpu").tolist() == [1, 2]


def test_save_keeps_a_link_and_the_permissions(path, tmp_path):
    path.touch(0o600)
    link = tmp_path / ("é" * 120 + ".PDTensor")
    link.symlink_to(path)
    hal.save(hal.tensor([3], place="cpu"), link)
    assert link.is_symlink()
    assert path.stat().st_mode & 0o777 == 0o600
    assert hal.load(path, "cpu").tolist() == [3]


def test_bad_paths_and_arguments_are_named(path, tmp_path):
    tensor = hal.tensor([1], place="cpu")
    with pytest.raises(ValueError, match=r"t\.npy.*\.pdtensor, \.parquet"):
        hal.save(tensor, tmp_path / "t.npy")
    with pytest.raises(TypeError, match="then a path"):
        hal.save(path, tensor)
    with pytest.raises(ValueError, match="no columns"):
        hal.load(path, "cpu", column="a")
    with pytest.raises(FileNotFoundError, match=r"nowhere.t\.arrow"):
        hal.save(tensor, tmp_path / "nowhere" / "t.arrow")
    for name in ("t.pdtensor", "t.parquet", "t.arrow"):
        with pytest.raises(FileNotFoundError):
            hal.load(tmp_path / name, "cpu")
