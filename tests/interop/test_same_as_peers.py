"""Scans, selections and tuples give what Awkward and Polars give, on seeded random batches."""

import numpy as np
import pytest

import hal
from hal import ops

ak, pl = map(pytest.importorskip, ("awkward", "polars"))
pytestmark = [pytest.mark.most_kernels, pytest.mark.parametrize("seed", range(3))]


def draw(random, count):
    """Lists of small whole numbers, whose sums are exact. Some are empty, and some long."""
    lengths = random.geometric(0.3, count) - 1 + 40 * (random.random(count) < 0.05)
    return ak.unflatten(random.integers(-9, 10, lengths.sum()).astype("float32"), lengths)


def ours(array, place):
    lengths = [ak.ravel(ak.num(array, axis)).to_numpy() for axis in range(1, array.ndim)]
    return hal.tensor(ak.ravel(array).to_numpy(), hal.LoD.from_lengths(lengths), place)


def test_awkward(place, seed):
    random = np.random.default_rng(seed)
    outer = np.diff([0, *np.sort(random.integers(0, 61, 14)), 60])
    a, b = (ak.unflatten(draw(random, 60), outer) for _ in range(2))
    x, y, n = ours(a, place), ours(b, place), seed + 1
    assert ops.sequence_head(x, n).tolist() == a[..., :n].tolist()
    assert ops.sequence_tail(x, n).tolist() == a[..., -n:].tolist()
    assert ops.sequence_filter(x, ours(a > 0, place)).tolist() == a[a > 0].tolist()
    for key in (random.integers(0, 15, 20), random.random(15) < 0.5):
        assert ops.sequence_select(x, hal.tensor(key, place=place)).tolist() == a[key].tolist()
    for tensors, tuples, wanted in (
        ([x] * n, ops.sequence_combinations(x, n), ak.combinations(a, n, axis=2)),
        ([x, y], ops.sequence_product(x, y), ak.cartesian([a, b], axis=2)),
    ):
        for rows, index, members in zip(tensors, tuples, ak.unzip(wanted), strict=True):
            assert ops.gather(rows, index).tolist() == members.tolist()


def test_polars(place, seed):
    random = np.random.default_rng(seed)
    a = draw(random, 200)
    x, series, n = ours(a, place), pl.Series(a.tolist(), dtype=pl.List(pl.Float32)), seed + 1
    ids, element = random.integers(0, 200, 300), pl.element()
    for found, wanted in [
        (ops.sequence_scan(x), series.list.eval(element.cum_sum())),
        (ops.sequence_scan(x, reverse=True), series.list.eval(element.cum_sum(reverse=True))),
        (ops.sequence_recur(1, x), series.list.eval(element.cum_sum())),
        (ops.sequence_scan(x, "max"), series.list.eval(element.cum_max())),
        (ops.sequence_shift(x, n), series.list.eval(element.shift(n, fill_value=0))),
        (ops.sequence_head(x, n), series.list.head(n)),
        (ops.sequence_tail(x, n), series.list.tail(n)),
        (ops.sequence_filter(x, ours(a > 0, place)), series.list.filter(element > 0)),
        (ops.sequence_select(x, hal.tensor(ids, place=place)), series.gather(ids)),
    ]:
        assert found.tolist() == wanted.to_list()
