"""A field of an Arrow file is found among the buffers of any others, or the file is refused."""

import struct

import numpy as np
import pyarrow as pa
import pytest

import hal

LAYOUTS = pytest.mark.parametrize("start", [pa.ipc.new_file, pa.ipc.new_stream])
NUMBERS = pa.array([1, None, 3, 4])
TEXTS = ["too long to lie within its view", None, "", "as is this other text"]


def neighbours():
    """Four rows of each way in which Arrow lays out buffers."""
    views = pa.concat_arrays([pa.array([text], pa.string_view()) for text in TEXTS])
    kinds, texts = pa.array([0, 1, 1, 0], pa.int8()), pa.array(TEXTS)
    codes, edges = pa.array([0, 3, 3, 1], pa.int32()), [0, 2, 2, 3, 4]
    yield from (NUMBERS, texts, views, pa.nulls(4), pa.array([True] * 4))
    yield from (pa.array(TEXTS, kind) for kind in (pa.large_binary(), pa.binary_view()))
    yield pa.array([b"ab"] * 4, pa.binary(2))
    yield pa.array([1] * 4, pa.decimal128(5))
    yield pa.array([{}] * 4, pa.struct([]))
    yield from (pa.ListArray.from_arrays(edges, items) for items in (views, pa.nulls(4)))
    yield pa.array([[1], None, [], [2]], pa.list_view(pa.int8()))
    yield pa.MapArray.from_arrays(edges, list("abcd"), views)
    yield pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((4, 2, 3)))
    for values in (texts, views, pa.StructArray.from_arrays([NUMBERS, views], "ab")):
        yield pa.DictionaryArray.from_arrays(codes, values)
    yield pa.UnionArray.from_sparse(kinds, [NUMBERS, views])
    yield pa.UnionArray.from_dense(kinds, pa.array([0, 0, 1, 1], pa.int32()), [texts, NUMBERS])
    yield pa.RunEndEncodedArray.from_arrays([3, 4], ["a", "b"])


def between(other, wanted=NUMBERS):
    hits = pa.StructArray.from_arrays([other, wanted, other], ["before", "t", "after"])
    return pa.table({"a": other, "hits": pa.ListArray.from_arrays([0, 1, 1, 3, 4], hits)})


def written(table, start, **options):
    sink = pa.BufferOutputStream()
    with start(sink, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table)
    return sink.getvalue().to_pybytes()


@pytest.fixture
def load(tmp_path):
    def load(data, column="hits.t"):
        (tmp_path / "t.arrow").write_bytes(data)
        return hal.load(tmp_path / "t.arrow", "cpu", column, fill=0).tolist()

    return load


WANTED = [[1], [], [0, 3], [4]]
OLD = {"metadata_version": pa.ipc.MetadataVersion.V4}


@LAYOUTS
@pytest.mark.parametrize(
    "options",
    [{}, {"compression": "lz4"}, OLD | {"use_legacy_format": True}, {"compression": "zstd"}],
    ids=["plain", "lz4", "legacy", "zstd"],
)
@pytest.mark.parametrize("wanted", [NUMBERS, NUMBERS.dictionary_encode()], ids=["plain", "coded"])
def test_a_field_may_lie_between_any_others(start, options, wanted, load):
    for other in neighbours():
        assert load(written(between(other, wanted), start, **options)) == WANTED, other.type


def test_a_neighbours_dictionary_may_change_between_batches(load):
    table = pa.concat_tables(
        between(pa.array(list(s)).dictionary_encode()) for s in ("aaaa", "abab")
    )
    for deltas in (False, True):
        assert load(written(table, pa.ipc.new_stream, emit_dictionary_deltas=deltas)) == WANTED * 2


def test_a_big_endian_stream_has_its_bytes_swapped(load):
    """pyarrow writes none. So the schema gets a table of slots in which `endianness` is set."""
    data = written(pa.table({"x": np.array([1, 2], "<i4").byteswap()}), pa.ipc.new_stream)
    end = 8 + struct.unpack_from("<i", data, 4)[0]
    head = bytearray(data[8:end])
    pointer = hal.interop.messages._field(head, 0, 2)
    schema = pointer + struct.unpack_from("<i", head, pointer)[0]
    fields = hal.interop.messages._field(head, pointer, 1) - schema
    struct.pack_into("<i", head, schema, schema - len(head))
    head += struct.pack("<4hq", 8, 8, len(head) + 8 - schema, fields, 1)
    assert load(data[:4] + struct.pack("<i", len(head)) + head + data[end:], "x") == [1, 2]


@pytest.mark.parametrize("wanted", [NUMBERS, NUMBERS.dictionary_encode()], ids=["plain", "coded"])
def test_a_second_stream_is_not_dropped_in_silence(wanted, load):
    data = written(between(NUMBERS, wanted), pa.ipc.new_stream)
    assert load(data + bytes(64)) == load(data[:-8]) == WANTED
    with pytest.raises(hal.FormatError, match=f"ends at byte {len(data)}"):
        load(data + data)


@pytest.mark.slow
@LAYOUTS
@pytest.mark.parametrize("compression", [None, "lz4"])
def test_damage_changes_a_result_only_as_it_does_for_pyarrow(start, compression, load):
    coded = pa.DictionaryArray.from_arrays([0, 1, 1, 0], ["a", "b"])
    other = pa.StructArray.from_arrays([coded, pa.array(TEXTS, pa.string_view())], "ab")
    whole, changed = written(between(other), start, compression=compression), 0
    reader = pa.ipc.open_file if start is pa.ipc.new_file else pa.ipc.open_stream
    for at in range(len(whole)):
        data = bytearray(whole)
        data[at] ^= 1 << at * 3 // 2 % 8
        try:
            found = load(data)
        except (ValueError, TypeError) as error:  # it may now have other names or types
            assert "t.arrow" in str(error), at
            continue
        if found != WANTED:
            changed += 1
            lists = reader(data).read_all()["hits"].to_pylist()
            assert found == [[(hit and hit["t"]) or 0 for hit in hits] for hits in lists], at
    assert changed
