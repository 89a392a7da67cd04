"""Polars and Awkward, through Arrow."""

import numpy as np
import pytest

import hal

ITEMS = [[[1.0, 2.0], []], [], [[3.0]]]


def test_polars_series_pass_both_ways():
    pl = pytest.importorskip("polars")
    series = pl.concat([pl.Series(ITEMS), pl.Series([None, [[4.0]]])], rechunk=False)[1:]
    tensor = hal.from_arrow(series, "cpu", nulls="empty")
    assert tensor.tolist() == [[], [[3.0]], [], [[4.0]]]
    assert pl.Series(hal.to_arrow(tensor)).to_list() == tensor.tolist()
    assert hal.from_arrow(pl.Series(np.ones((3, 2))), "cpu").shape == (3, 2)


@pytest.mark.parametrize("suffix", ["parquet", "ipc"])
def test_polars_files_pass_both_ways(suffix, tmp_path):
    pl = pytest.importorskip("polars")
    path = tmp_path / f"t.{suffix}".replace("ipc", "arrow")
    getattr(pl.DataFrame({"name": ["a", "b", "c"], "x": ITEMS}), f"write_{suffix}")(path)
    hal.save(hal.load(path, "cpu"), path)
    assert getattr(pl, f"read_{suffix}")(path)["values"].to_list() == ITEMS


def test_awkward_arrays_pass_both_ways():
    ak = pytest.importorskip("awkward")
    array = ak.Array(ITEMS)[::-1]
    for source in (array, ak.to_arrow(array)):
        assert hal.from_arrow(source, "cpu").tolist() == ITEMS[::-1]
    assert ak.from_arrow(hal.to_arrow(hal.ragged(ITEMS, "cpu"))).tolist() == ITEMS
