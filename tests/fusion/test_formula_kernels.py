"""Each path through the formulas' tile kernels, in few elements. CI runs them under Oclgrind."""

import numpy as np
import pytest

import hal
import hal.math as hm
from hal import ops
from hal.testing.comparison import upload
from hal.testing.samples import Samples

pytestmark = [pytest.mark.smoke, pytest.mark.large]
ALIGNMENTS = pytest.mark.parametrize("unaligned", [False, True], ids=["aligned", "unaligned"])


def check(place, function, *batches, unaligned=False):
    """`function(library, *arrays)` gives with hal.math what it gives with NumPy."""
    tensors = [upload(place, batch, unaligned) for batch in batches]
    fused = hal.fuse(lambda *args: function(hm, *args))
    assert not fused.explain(*tensors).startswith("The plain")
    wanted = function(np, *(batch.values for batch in batches))
    np.testing.assert_allclose(fused(*tensors).numpy(), wanted, 1e-4, 1e-4, strict=True)


@ALIGNMENTS
def test_flat_map_with_a_tail_and_mixed_dtypes(place, unaligned):
    x, mask, y = (Samples().dense((347, 3), dtype) for dtype in ("float16", "bool", "float64"))
    check(place, lambda m, x, mask, y: m.where(mask, x, y), x, mask, y, unaligned=unaligned)


@pytest.mark.parametrize("width", [3, 8])
def test_map_that_broadcasts_picks_and_joins_columns(place, width):
    x, y = (Samples().dense((67, 2, size), "float32") for size in (width, 1))
    check(place, lambda m, x, y: m.concat([x[..., 1:], y], axis=2) * y + x, x, y)


@pytest.mark.parametrize(
    ("shape", "unaligned"), [((37, 3, 16), False), ((5, 12), True), ((3, 1031), False)], ids=str
)
def test_fold(place, shape, unaligned):
    x = Samples().dense(shape, "float32")
    check(place, lambda m, x: m.sum(x * x, axis=-1), x, unaligned=unaligned)


@pytest.mark.parametrize(
    ("row", "long", "dtype", "unaligned"),
    [
        ((), 4500, "float32", False),
        ((3,), 1500, "float16", False),
        ((16,), 300, "int8", False),
        ((16,), 300, "float32", True),
    ],
    ids=str,
)
def test_pool_of_a_flat_formula(place, row, long, dtype, unaligned):
    x = Samples().batch([0, 3, long, 0, 1], row, dtype)
    fused = hal.fuse(lambda x: ops.sequence_pool(hm.where(x > 0, x, -x), "max", return_index=True))
    values, index = fused(upload(place, x, unaligned))
    for i in (1, 2, 4):
        rows = abs(x.sequences()[i])
        np.testing.assert_array_equal(values.numpy()[i], rows.max(0))
        np.testing.assert_array_equal(index.numpy()[i], rows.argmax(0) + x.lod[0][i])


@pytest.mark.parametrize("row", [(4, 8), (70, 1)], ids=str)
def test_pool_of_looked_up_rows_also_with_a_bad_id(place, row):
    samples = Samples()
    table, w = samples.dense((9, *row), "float32"), samples.batch([2, 0, 200], row[:1], "float32")
    ids = samples.ids(w, 9)

    @hal.fuse
    def weighted(table, ids, w):
        rows = ops.gather(table, ids) * w[..., None]
        return ops.sequence_pool(rows, "sum")

    rows = table.values[ids.values] * w.values[..., None]
    tensors = [upload(place, batch, False) for batch in (table, ids, w)]
    wanted = [rows[span].sum(0) for span in w.spans()]
    np.testing.assert_allclose(weighted(*tensors).numpy(), wanted, 1e-4, 1e-3)
    tensors[1].copy_from(np.resize([0, 9, -1, 2**40], ids.values.shape).astype(ids.values.dtype))
    with pytest.raises(IndexError):
        weighted(*tensors).numpy()


@pytest.mark.parametrize("offsets", [[0, 900, 2, 300], [-5, 2, 2, 2**40]])
def test_bad_offsets_on_the_device_fail_the_result(place, offsets):
    @hal.fuse
    def centred(x):
        means = ops.sequence_expand_as(ops.sequence_pool(x * x, "mean"), x.lod)
        return x - means

    lod = hal.LoD([hal.tensor(offsets, place=place)], rows=300, defer_check=True)
    with pytest.raises(hal.LoDError):
        centred(hal.zeros((300, 16), place=place).with_lod(lod)).with_lod(None).numpy()
