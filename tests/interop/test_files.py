"""Fields, fills, depths, formats and folders, in Arrow arrays and in files."""

import json
import random
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import hal

HITS = [[{"e": 1.5, "t": 7}, {"e": 2.5, "t": 8}], [], [{"e": 3.5, "t": 9}]]
E, T = [[1.5, 2.5], [], [3.5]], [[7, 8], [], [9]]
PAIRS = [[[1, 2], [3, 4]], [], [[5, 6]]]


def write(path, table, rows=None, **options):
    """In the layout that the suffix names, with batches or row groups of so many rows."""
    table = pa.table(table)
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix in (".arrow", ".arrows"):
        start = pa.ipc.new_file if path.suffix == ".arrow" else pa.ipc.new_stream
        with start(path, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
            writer.write_table(table, rows)
    else:
        pq.write_table(table, path, rows, **options)
    return path


def load(path, **options):
    return hal.load(path, "cpu", **options)


def read(array, **options):
    return hal.from_arrow(array, "cpu", **options)


@pytest.fixture(params=[".parquet", ".arrow", ".arrows"])
def suffix(request):
    return request.param


@pytest.fixture
def file(suffix, tmp_path):
    return lambda table, **options: write(tmp_path / f"t{suffix}", table, **options)


# Fields


def test_a_field_of_a_list_of_structs_has_the_lists_offsets(file, place):
    path = file({"id": [1, 2, 3], "hits": HITS}, rows=2)
    tensor = hal.load(path, place, "hits.e")
    assert (tensor.tolist(), tensor.lod, tensor.place) == (E, [[0, 2, 2, 3]], place)


@pytest.mark.parametrize("error", [TypeError, ValueError])
@pytest.mark.parametrize("column", [None, "hits"])
def test_without_a_field_the_error_lists_them(file, column, error):
    with pytest.raises(error, match=r"\['hits.e', 'hits.t'\].*column="):
        load(file({"hits": HITS}), column=column)


def test_from_arrow_takes_a_column_or_a_field():
    assert read(pa.table({"id": [1, 2, 3], "hits": HITS})[1:], column="hits.t").tolist() == T[1:]
    assert read(pa.array(HITS), column="e").tolist() == E
    with pytest.raises(TypeError, match=r"\['e', 't'\].*column="):
        read(pa.array(HITS))
    with pytest.raises(ValueError, match=r"no columns named 'x'.*\['e', 't'\]"):
        read(pa.array(HITS), column="x")


def test_a_map_has_a_key_and_a_value(file):
    kind = pa.map_(pa.field("k", pa.int8(), False), pa.field("v", pa.struct({"w": pa.float32()})))
    path = file({"m": pa.array([[(1, {"w": 0.5}), (2, {"w": 4})], []], kind)})
    assert load(path, column="m.key").tolist() == [[1, 2], []]
    assert load(path, column="m.value.w").tolist() == [[0.5, 4], []]


def test_an_exact_name_wins_over_a_path(file):
    path = file({"hits": HITS, "hits.e": [4, 5, 6], "a": [{"b.c": 1, "b": {"c": 2}}] * 3})
    found = load(path, columns=["hits.e", "hits.t", "a.b.c"])
    assert [t.tolist() for t in found.values()] == [[4, 5, 6], T, [1, 1, 1]]
    with pytest.raises(ValueError, match=r"a column and a field 'a\.b'"):
        load(file({"a": [[{"b": 1}]], "a.b": [2]}))


def test_a_name_that_stands_twice_is_refused(file):
    path = file(pa.table([[1], [2], [3]], names=["a", "a", "b"]))
    assert load(path, column="b").tolist() == [3]
    with pytest.raises(ValueError, match="2 columns named 'a'"):
        load(path, column="a")


def test_a_null_struct_hides_what_lies_under_it(file):
    children, mask = [pa.array([1, 2]), pa.array([[3], [4]])], pa.array([False, True])
    path = file({"s": pa.StructArray.from_arrays(children, ["n", "l"], mask=mask)})
    found = load(path, columns=["s.n", "s.l"], fill=-1, nulls="empty")
    assert (found["s.n"].tolist(), found["s.l"].tolist()) == ([1, -1], [[3], []])
    with pytest.raises(ValueError, match=r"column 's.l' of .*list at \[1\] is null"):
        load(path, column="s.l", fill=-1)


def test_a_field_is_found_in_a_dictionary_and_in_an_extension_type(file):
    coded = pa.DictionaryArray.from_arrays([2, None, 0], pa.array(HITS))
    assert read(coded, column="e", nulls="empty").tolist() == [E[2], [], E[0]]

    class Hit(pa.ExtensionType):
        def __arrow_ext_serialize__(self):
            return b""

        @classmethod
        def __arrow_ext_deserialize__(cls, storage, serialized):
            return cls(storage, "test.hit")

    plain = pa.array(HITS)
    kind = Hit(plain.values.type, "test.hit")
    path = file({"hits": pa.ListArray.from_arrays(plain.offsets, kind.wrap_array(plain.values))})
    pa.register_extension_type(kind)
    try:
        assert load(path, column="hits.t").tolist() == T
    finally:
        pa.unregister_extension_type("test.hit")


def test_other_columns_and_fields_are_not_read(file, suffix):
    hits = [[{"e": 1.5, "name": "damaged"}]]
    options = {"compression": "none", "write_page_checksum": True, "write_statistics": False}
    path = file({"s": ["damaged"], "hits": hits}, **options if suffix == ".parquet" else {})
    path.write_bytes(path.read_bytes().replace(b"damaged", b"\xff" * 7))
    with pytest.raises((OSError, pa.ArrowInvalid)):
        if suffix == ".parquet":
            pq.read_table(path, page_checksum_verification=True)
        start = pa.ipc.open_file if suffix == ".arrow" else pa.ipc.open_stream
        start(path).read_all().validate(full=True)
    assert load(path, column="hits.e").tolist() == [[1.5]]


@pytest.mark.parametrize("compression", [None, "lz4", "zstd"])
def test_an_arrow_files_other_columns_and_fields_take_no_memory(compression, tmp_path, monkeypatch):
    wide = np.random.default_rng(0).random(100_000)
    small = pa.array(np.zeros(len(wide), "int8"))
    table = {"wide": wide, "s": pa.StructArray.from_arrays([small, wide], ["small", "wide"])}
    path = write(tmp_path / "t.arrow", table, compression=compression)
    taken, held, before = hal.interop.tables._taken, [], pa.total_allocated_bytes()

    def watched(batch, wanted):
        held.append(pa.total_allocated_bytes() - before)
        return taken(batch, wanted)

    monkeypatch.setattr("hal.interop.tables._taken", watched)
    assert load(path, column="s.small").shape == wide.shape
    assert max(held) < wide.nbytes / 2


def test_a_column_of_many_batches_arrives_whole(file, monkeypatch):
    monkeypatch.setattr("hal.interop.tables._BATCH_VALUES", 100)
    monkeypatch.setattr("hal.interop.tables._PIECE", 256)
    items = [[*range(i, i + i % 7 * 50)] for i in range(40)]
    for rows in (1, 25):
        assert load(file({"x": items}, rows=rows)).tolist() == items
    with pytest.raises(ValueError, match=r"value at \[40\]\[1\]"):
        load(file({"x": [*items, [1, None]]}, rows=25))


@pytest.mark.parametrize("flips", [30, pytest.param(400, marks=pytest.mark.slow)])
def test_a_damaged_file_of_structs_raises_only_our_errors(file, flips):
    path, rng, refused = file({"id": [1, 2, 3], "hits": [*HITS[:2], [None]]}), random.Random(0), 0
    whole = path.read_bytes()
    for _ in range(flips):
        data = bytearray(whole)
        data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
        path.write_bytes(data)
        refused += 1
        with suppress(ValueError, TypeError):
            load(path, column="hits.t", fill=0)
            refused -= 1
    assert refused > flips / 20


def test_a_file_that_is_replaced_is_not_read_as_the_old_one(file, monkeypatch):
    path, read_schema = file({"x": T}), hal.interop.tables.read_schema
    monkeypatch.setattr(
        "hal.interop.tables.read_schema", lambda *args: (read_schema(*args), file({"x": E}))[0]
    )
    with pytest.raises(hal.FormatError, match="replaced"):
        load(path)


# The choice of a column, and several


def with_index(columns, *index):
    return pa.table(columns, metadata={"pandas": json.dumps({"index_columns": index})})


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        ({"words": [["a"], []], "x": [[1], [2, 3]], "id": [1, 2]}, [[1], [2, 3]]),
        (with_index({"x": [1.5], "__index_level_0__": [7]}, "__index_level_0__"), [1.5]),
        (with_index({"x": [1.5], "day": ["mo"], "n": [1]}, "day", "n"), [1.5]),
        (with_index({"n": [1]}, "n"), [1]),
        (with_index({"x": [1.5]}, {"kind": "range"}), [1.5]),
        ({"x": [[1]], "s": [{"y": [2]}]}, [[1]]),
        ({"s": [{"y": [2]}]}, [[2]]),
        ({"hits": [[{"e": 1, "name": "a"}]]}, [[1]]),
    ],
)
def test_a_column_that_leaves_no_doubt_needs_no_name(file, table, expected):
    assert load(file(table)).tolist() == expected


def test_an_id_is_not_taken_for_a_list_of_strings(file):
    with pytest.raises(TypeError, match=r"\['id', 'words'\].*column="):
        load(file({"id": [1], "words": [["a"]]}))
    with pytest.raises(TypeError, match=r"column 'words' of .*holds string"):
        load(file({"words": [["a"]]}))
    with pytest.raises(ValueError, match=r"\['x', 'hits.e', 'hits.t'\]"):
        load(file({"x": E, "hits": HITS}))


def test_columns_with_equal_offsets_share_one_lod(file, place):
    path = file({"hits": HITS, "x": T, "other": [[1], [2], [3]], "id": [1, 2, 3]}, rows=2)
    names = ["x", "other", "hits.e", "id"]
    found = hal.load(path, place, columns=iter(names))
    assert list(found) == names
    assert [t.tolist() for t in found.values()] == [T, [[1], [2], [3]], E, [1, 2, 3]]
    assert found["x"].lod is found["hits.e"].lod is not found["other"].lod


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"columns": "x"}, TypeError, "list of names"),
        ({"columns": [0]}, TypeError, "list of names"),
        ({"columns": []}, ValueError, "empty"),
        ({"columns": ["x"], "column": "x"}, ValueError, "not both"),
        ({"columns": ["x", "y"]}, ValueError, "no columns named 'y'"),
        ({"columns": ["x"], "fill": {"y": 0}}, ValueError, r"fill names \['y'\]"),
        ({"columns": ["x"], "depth": {"y": 0}}, ValueError, r"depth names \['y'\]"),
        ({"fill": "0"}, TypeError, "fill must be one number"),
        ({"depth": -1}, ValueError, "depth is -1"),
        ({"depth": 1.0}, TypeError, "depth must be"),
        ({"depth": 2}, ValueError, "column 'x' .*at most depth=1"),
        ({"format": "csv"}, ValueError, "'parquet', 'arrow' or 'paddle'"),
        ({"format": "arrow"}, hal.FormatError, "as Arrow.*pass format='parquet'"),
        ({"format": "paddle", "columns": ["x"]}, ValueError, "leave out columns="),
    ],
)
def test_bad_options_are_named(options, error, text, tmp_path):
    with pytest.raises(error, match=text):
        load(write(tmp_path / "t.parquet", {"x": T}), **options)


# Fills


def test_the_null_that_pandas_writes_for_nan_is_filled(file):
    path = file({"x": pa.array([[1.0, np.nan], [2.0]], from_pandas=True)})
    np.testing.assert_equal(load(path, fill=np.nan).tolist(), [[1.0, np.nan], [2.0]])
    with pytest.raises(ValueError, match=r"column 'x' of .*\[0\]\[1\] is null.*fill="):
        load(path)


@pytest.mark.parametrize(
    ("dtype", "fill"),
    [("int8", 128), ("uint8", -1), ("int64", np.nan), ("int32", 0.5), ("bool", 2), ("float", 1e39)],
)
def test_a_fill_must_fit_where_it_is_used(dtype, fill):
    array = pa.array([[1], [None]]).cast(pa.list_(pa.type_for_alias(dtype)))
    assert read(array[:1], fill=fill).tolist() == [[1]]
    with pytest.raises(ValueError, match=r"\[1\]\[0\] is null.*cannot hold fill="):
        read(array, fill=fill)


@pytest.mark.parametrize(
    ("dtype", "value", "fill"),
    [("u8", 2**64 - 1, 2**64 - 2), ("i8", 2**53 + 1, 0), ("?", True, False), ("f2", 0.5, -np.inf)],
)
def test_a_fill_keeps_the_dtype_and_every_bit(dtype, value, fill):
    array = pa.array(np.array([value] * 2, dtype), mask=np.array([False, True]))
    tensor = read(array, fill=fill)
    assert (tensor.dtype, tensor.tolist()) == (dtype, [value, fill])


def test_each_column_may_have_its_own_fill(file):
    found = load(
        file({"a": [1, None], "b": [None, 0.5]}), columns=["a", "b"], fill={"a": -1, "b": 9}
    )
    assert (found["a"].tolist(), found["b"].tolist()) == ([1, -1], [9, 0.5])


def test_a_null_row_is_filled_whole():
    fixed = pa.array([[[1, None], None], []], pa.list_(pa.list_(pa.int8(), 2)))
    assert read(fixed, fill=0).tolist() == [[[1, 0], [0, 0]], []]
    late = pa.chunked_array([[None], [[None, [1, 2]]]], pa.list_(pa.list_(pa.int8())))
    assert read(late, fill=0, depth=0).tolist() == [[[0, 0], [0, 0]], [[0, 0], [1, 2]]]


def test_a_column_that_is_all_null_has_the_depth_that_is_asked_for(file):
    path = file({"x": [None, None]})
    assert load(path, fill=3).tolist() == [3, 3]
    assert load(path, nulls="empty", depth=2).lod == [[0, 0, 0], [0]]


# Depth


def test_lists_below_the_depth_are_axes(file):
    metadata = {"ARROW:extension:name": "datasets.features.features.Array2DExtensionType"}
    schema = pa.schema([pa.field("x", pa.array(PAIRS).type, metadata=metadata)])
    for table in ({"x": PAIRS}, pa.table([PAIRS], schema=schema)):
        tensor = load(file(table, rows=1), depth=1)
        assert (tensor.lod, tensor.shape, tensor.tolist()) == ([[0, 2, 2, 3]], (3, 2), PAIRS)


def test_each_column_may_have_its_own_depth(file):
    table = {"id": [1, 2, 3], "points": PAIRS, "lists": PAIRS}
    found = load(file(table), columns=table, depth={"points": 1})
    assert [(len(t.lod), t.shape) for t in found.values()] == [(0, (3,)), (1, (3, 2)), (2, (6,))]


@pytest.fixture(params=["ragged", "arrow", "paddle"])
def nested(request, tmp_path):
    def make(items, depth):
        if request.param == "ragged":
            return hal.ragged(items, "cpu", depth=depth)
        if request.param == "arrow":
            return read(pa.array(items), depth=depth)
        hal.save(hal.ragged(items, "cpu"), tmp_path / "t.pdtensor")
        return load(tmp_path / "t.pdtensor", depth=depth)

    return make


def test_every_depth_holds_the_same_items(nested):
    items = np.arange(24).reshape(2, 3, 2, 2).tolist()
    for depth, shape in enumerate([(2, 3, 2, 2), (6, 2, 2), (12, 2), (24,)]):
        tensor = nested(items, depth)
        assert (len(tensor.lod), tensor.shape, tensor.tolist()) == (depth, shape, items)
    with pytest.raises(ValueError, match=r"depth is 4.*at most depth=3"):
        nested(items, 4)
    assert nested([[], []], 2).lod == [[0, 0, 0], [0]]
    assert nested([[[], []], []], 1).shape == (2, 0)


def test_lists_of_two_lengths_are_no_axis(nested):
    with pytest.raises(ValueError, match=r"\[2\]\[1\] has length 1.*\[1\]\[0\] has 2.*depth"):
        nested([[], [[1, 2]], [[3, 4], [5]]], 1)


def test_a_greater_depth_makes_levels_of_axes(place):
    fixed = pa.array(PAIRS, pa.list_(pa.list_(pa.int8(), 2)))
    arrays = [np.array(item, "int8").reshape(-1, 2) for item in PAIRS]
    for tensor in (hal.from_arrow(fixed, place, depth=2), hal.ragged(arrays, place, depth=2)):
        assert (tensor.lod, tensor.tolist()) == ([[0, 2, 2, 3], [0, 2, 4, 6]], PAIRS)
    with pytest.raises(ValueError, match="at most depth=0"):
        read(pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((2, 2, 2))), depth=1)


# Formats


@pytest.mark.parametrize(
    ("name", "format", "peer"),
    [
        *((f"t.{s}", None, pq.read_table) for s in ("pq", "PARQ", "parquet.gzip")),
        ("t.ipc", None, lambda path: pa.ipc.open_file(path).read_all()),
        ("t.arrows", None, lambda path: pa.ipc.open_stream(path).read_all()),
        ("t.arrow", "parquet", pq.read_table),
        ("t", "arrow", lambda path: pa.ipc.open_file(path).read_all()),
    ],
)
def test_the_suffix_or_format_names_what_others_read(name, format, peer, tmp_path):
    hal.save(hal.ragged(T, "cpu"), tmp_path / name, format=format)
    assert peer(tmp_path / name)["values"].to_pylist() == T
    assert load(tmp_path / name, format=format).tolist() == T


def test_an_arrow_file_holds_more_than_32_bits_of_rows(tmp_path):
    hal.save(hal.zeros((2**31 + 1, 0), "uint8", "cpu"), tmp_path / "t.arrow")
    assert pa.ipc.open_file(tmp_path / "t.arrow").get_batch(0).num_rows == 2**31 + 1


def test_a_paddle_file_may_have_any_name(tmp_path):
    tensor, path = hal.ragged(T, "cpu"), tmp_path / "fc_0.w_0"
    for call in (lambda: hal.save(tensor, path), lambda: load(path)):
        with pytest.raises(ValueError, match="format="):
            call()
    hal.save(tensor, path, format="paddle")
    assert load(path, format="paddle").tolist() == T
    assert load(path.rename(tmp_path / "t.pdtensor")).tolist() == T


# Folders


@pytest.mark.parametrize(
    "names",
    [
        [f"part-0000{i}-9f1c-c000.snappy.parquet" for i in range(3)],
        ["part.2.parquet", "part.9.pq", "part.10.parquet"],
        ["_m=2/z.parquet", "_m=10/day=9/a.parquet", "_m=10/day=11/a.parquet"],
        ["000000_0", "000001_0", "part-0.parquet"],
        [f"data-0000{i}-of-00003.arrow" for i in range(3)],
    ],
)
def test_a_folders_parts_come_in_natural_order(names, tmp_path):
    folder = tmp_path / "table.parquet"
    for i, name in reversed(list(enumerate(names))):
        write(folder / name, {"hits": pa.array(HITS)[i : i + 1]})
    for name in (".hidden.parquet", "_temporary/0/part-0.parquet", "_metadata"):
        write(folder / name, {"hits": HITS})
    for name in ("_SUCCESS", ".part-0.parquet.crc", "state.json", "README.md"):
        (folder / name).touch()
    assert load(folder, column="hits.e").tolist() == E


def test_a_folder_with_no_parts_says_so(tmp_path):
    (tmp_path / "_SUCCESS").touch()
    with pytest.raises(hal.FormatError, match="has no Parquet or Arrow parts"):
        load(tmp_path)


def test_a_misspelt_folder_is_said_to_be_missing(tmp_path):
    with pytest.raises(ValueError, match="does not exist"):
        load(tmp_path / "trian")


@pytest.mark.parametrize("target", ["2024", "."])
def test_a_link_does_not_make_rows_come_twice(target, tmp_path):
    write(tmp_path / "2024/0.parquet", {"x": T})
    (tmp_path / "latest").symlink_to(target)
    with pytest.raises(ValueError, match="latest' are one folder"):
        load(tmp_path)


def test_parts_may_be_empty_or_untyped_or_spell_a_type_otherwise(suffix, tmp_path):
    kind = pa.large_list(pa.field("other", pa.struct({"e": pa.float64()})))
    for i, hits in enumerate([[None], [[]], pa.array([], kind), HITS, pa.array([[None]], kind)]):
        write(
            tmp_path / f"{i}{suffix}",
            {"id": [0] * len(hits), "hits": hits} if i else {"hits": hits},
        )
    tensor = load(tmp_path, column="hits.e", nulls="empty", fill=0)
    assert tensor.tolist() == [[], [], *E, [0]]
    with pytest.raises(TypeError, match=r"has the fields \['hits.e'"):
        load(tmp_path, column="hits", nulls="empty", fill=0)
    with pytest.raises(ValueError, match=rf"4\{suffix}': the value at \[0\]\[0\] is null"):
        load(tmp_path, column="hits.e", nulls="empty")


def test_an_untyped_first_part_does_not_decide_the_column(tmp_path):
    write(tmp_path / "0.parquet", {"id": [1], "x": [None]})
    write(tmp_path / "1.parquet", {"id": [2], "x": [[5]]})
    tensor = load(tmp_path, nulls="empty")
    assert (tensor.tolist(), tensor.dtype) == ([[], [5]], np.int64)


@pytest.mark.parametrize(
    ("name", "table"),
    [
        ("b.parquet", {"x": [[[1.0, 2.0]]]}),
        ("b.parquet", {"x": [[["a", "b"]]]}),
        ("b.parquet", {"x": [[1]]}),
        ("b.parquet", {"x": [[[[]]]]}),
        ("b.parquet", {"x": [[{"a": 1}]]}),
        ("b.parquet", {"x": [[[1, 2, 3]]]}),
        ("b.parquet", {"y": PAIRS}),
        ("b.arrow", {"x": PAIRS}),
    ],
)
def test_parts_that_disagree_are_both_named(name, table, tmp_path):
    write(tmp_path / "a.parquet", {"x": PAIRS})
    write(tmp_path / name, table)
    with pytest.raises(ValueError) as caught:
        load(tmp_path, column="x", depth=1)
    assert "a.parquet" in str(caught.value) and name in str(caught.value)


def test_structs_of_one_field_must_agree_in_its_name(tmp_path):
    for name in "ab":
        write(tmp_path / f"{name}.parquet", {"x": [{name: 1}]})
    with pytest.raises(ValueError, match=r"a.parquet' has 'x.a' as int64.*b.parquet' has 'x.b'"):
        load(tmp_path, column="x")


@pytest.mark.parametrize("names", [("0.parquet", "1.parquet"), ("000000_0", "000001_0")])
def test_a_damaged_part_is_not_skipped(names, tmp_path):
    write(tmp_path / names[0], {"x": T})
    (tmp_path / names[1]).touch()
    with pytest.raises(hal.FormatError, match=names[1]):
        load(tmp_path)


def test_what_may_be_stale_is_not_read_in_silence(tmp_path):
    for name in ("0.parquet", "0.parquet.bak"):
        write(tmp_path / name, {"x": T})
    with pytest.raises(ValueError, match=r"0\.parquet\.bak.*format='parquet'"):
        load(tmp_path)
    assert load(tmp_path, format="parquet").tolist() == T + T


@pytest.mark.parametrize(
    ("log", "kind"), [("_delta_log/0.json", "Delta Lake"), ("metadata/v1.metadata.json", "Iceberg")]
)
def test_a_table_whose_log_says_which_parts_count_is_refused(log, kind, tmp_path):
    write(tmp_path / "data/0.parquet", {"x": T})
    (tmp_path / log).parent.mkdir()
    (tmp_path / log).touch()
    with pytest.raises(ValueError, match=kind):
        load(tmp_path, format="parquet")


def test_hugging_faces_caches_are_no_parts(tmp_path):
    for name in ("data-00000-of-00001.arrow", "cache-3fa9.arrow"):
        write(tmp_path / name, {"x": T})
    assert load(tmp_path).tolist() == T + T
    (tmp_path / "dataset_info.json").touch()
    assert load(tmp_path).tolist() == T


def test_only_the_parts_of_hugging_faces_last_save_count(tmp_path):
    def state(*names):
        files = [{"filename": name} for name in names]
        (tmp_path / "state.json").write_text(json.dumps({"_data_files": files}))

    (tmp_path / "dataset_info.json").touch()
    write(tmp_path / "data-00000-of-00002.arrow", {"x": [[0]]})
    state(write(tmp_path / "data-00000-of-00001.arrow", {"x": T}).name)
    assert load(tmp_path).tolist() == T
    state("data-00000-of-00002.arrow", "data-00001-of-00002.arrow")
    with pytest.raises(FileNotFoundError, match="00001-of-00002"):
        load(tmp_path)
    state()
    with pytest.raises(hal.FormatError, match="has no Parquet or Arrow parts"):
        load(tmp_path)


def test_hugging_faces_splits_are_not_joined(tmp_path):
    for split in ("train", "test"):
        write(tmp_path / split / "data-00000-of-00001.arrow", {"x": T})
    (tmp_path / "dataset_dict.json").touch()
    with pytest.raises(ValueError, match=r"splits \['test', 'train'\]"):
        load(tmp_path)
    assert load(tmp_path / "train").tolist() == T
