"""The variants that large inputs get, and cuts between tiles, on inputs small enough to check."""

import ml_dtypes
import numpy as np
import pytest

import hal
from hal.testing.batch import Batch, offsets
from hal.testing.comparison import check
from hal_cpu.kernels import reduction, tiles

pytestmark = pytest.mark.slow

# Around one vector, one block and one tile, with runs of empty sequences longer than a tile.
LENGTHS = [0, 1, 15, 16, 17, 0, 3, 39, 40, 41, *[0] * 90, 333, 81, 2, 4, 5, 8, 9, 120, 7, 0]
LOD = [offsets(LENGTHS)]
ROWS = LOD[0][-1]

QUICK = [("float32", 1), ("bfloat16", 3), ("float32", 50), ("float16", 1100)]
THOROUGH = [
    pytest.param(dtype, width, marks=pytest.mark.large)
    for dtype in ("float16", "bfloat16", "float32", "float64")
    for width in (1, 2, 3, 5, 7, 8, 9, 16, 64, 300, 1100)
    if (dtype, width) not in QUICK
]
variants = pytest.mark.parametrize(("dtype", "width"), QUICK + THOROUGH)


@pytest.fixture(autouse=True)
def small_is_large(monkeypatch):
    monkeypatch.setattr(tiles, "SPECIAL_SIZE", 0)
    monkeypatch.setattr(tiles, "TILE_BYTES", 512)
    monkeypatch.setattr(tiles, "STREAM_BYTES", 4000)  # all but the narrowest
    monkeypatch.setattr(reduction, "LEAST_TILE_ROWS", 40)


def sample(dtype, width, rows=ROWS, lod=LOD, seed=0, special=False):
    rng = np.random.default_rng(seed)
    values = rng.integers(-20, 20, (rows, width)) / 4  # many ties, and sums are exact
    if special:
        for value in (np.nan, np.inf, -np.inf):
            values.flat[rng.integers(0, values.size, 2 * width)] = value
        values[LOD[0][-3] - 120 : LOD[0][-3]] = -np.inf
    return Batch(values.astype(getattr(ml_dtypes, dtype, dtype)), lod)


@variants
def test_pooling_matches_reference(dtype, width):
    for x in (sample(dtype, width), sample(dtype, width, special=True)):
        check("cpu", "sequence_pool", x, "sum", unaligned=True)
        check("cpu", "sequence_pool", x, "mean", pad_value=-7)
        check("cpu", "sequence_pool", x, "min")
        check("cpu", "sequence_pool", x, "max", return_index=True)
        check("cpu", "sequence_pool", x, "logsumexp")
        check("cpu", "sequence_pool", x, "prod")
        check("cpu", "sequence_pool", x, "var")


NARROW = [
    ("bfloat16", 1),
    ("float32", 3),
    *(
        pytest.param(dtype, width, marks=pytest.mark.large)
        for dtype, width in [("float32", 1), ("float64", 1), ("float16", 2), ("float64", 3)]
        + [("float32", width) for width in range(4, 9)]
    ),
]


@pytest.mark.parametrize(("dtype", "width"), NARROW)
def test_runs_of_short_sequences_match_reference(dtype, width, monkeypatch):
    monkeypatch.setattr(reduction, "LEAST_TILE_ROWS", 640)
    most = tiles.rows_per_vector(width)
    lengths = np.random.default_rng(0).integers(0, most + 1, 700)
    lengths[[70, 300, 301]] = most + 1, 3000, 40
    lod = [offsets(lengths)]
    x, grad = sample(dtype, width, lod[0][-1], lod), sample(dtype, width, len(lengths), [], seed=1)
    x.values.flat[[5, 200, 500]] = np.nan, np.inf, -np.inf
    for mode in ("sum", "logsumexp", "prod", "var", "all"):
        check("cpu", "sequence_pool", x, mode, unaligned=True)
    check("cpu", "sequence_pool", x, "max", return_index=True)
    check("cpu", "sequence_softmax", x, unaligned=True)
    for mode in ("last", "max", "std"):
        check("cpu", "sequence_pool_grad", x, grad, mode)


@variants
def test_softmax_matches_reference(dtype, width):
    for x in (sample(dtype, width), sample(dtype, width, special=True)):
        check("cpu", "sequence_softmax", x, unaligned=True)
    check("cpu", "sequence_softmax", x, log=True)


HALVES = [("bfloat16", 1), ("bfloat16", 3), ("bfloat16", 130), ("float16", 1100)]


@pytest.mark.parametrize(("dtype", "width"), HALVES)
def test_softmax_of_halves_is_right_far_from_zero(dtype, width):
    x, rng = sample(dtype, width), np.random.default_rng(1)
    levels = np.array([-1000, -120, -60, -28, -24, 0, 36, 40, 44, 62, 66, 100, 1000])
    by_column = rng.choice(levels, (len(LENGTHS), width)).repeat(LENGTHS, 0)
    by_stretch = rng.choice(levels, (ROWS, width)).repeat(50, 0)[:ROWS]
    for shift in (*levels, by_column, by_stretch):
        check("cpu", "sequence_softmax", Batch((x.values + shift).astype(x.values.dtype), LOD))


@pytest.mark.parametrize(("dtype", "width"), HALVES[:2])
def test_softmax_of_halves_is_right_wherever_tiles_end(dtype, width):
    x = sample(dtype, width).values
    for rows in range(300, 600):
        low = (x[:rows] - 100).astype(x.dtype)
        check("cpu", "sequence_softmax", Batch(low, [[0, rows]]))


@pytest.mark.parametrize(("dtype", "width"), HALVES)
def test_softmax_bits_do_not_depend_on_neighbours(dtype, width):
    x = sample(dtype, width, 8000, []).values
    lod, spoiled = [np.arange(0, len(x) + 1, 8)], x.copy()
    spoiled[::32, ::2] = np.nan
    clean, got = (hal.ops.sequence_softmax(hal.tensor(v, lod, "cpu")).numpy() for v in (x, spoiled))
    others = ~np.isnan(spoiled[::8]).repeat(8, 0)
    assert (got[others] == clean[others]).all()
    assert np.isnan(got[~others]).all()


@pytest.mark.parametrize(("dtype", "width"), [("float32", 3), ("float64", 33), *THOROUGH])
def test_gradients_match_reference(dtype, width):
    x, grad = sample(dtype, width), sample(dtype, width, len(LENGTHS), [], seed=1)
    for mode in ("sqrt", "last", "max"):
        check("cpu", "sequence_pool_grad", x, grad, mode)
    check("cpu", "sequence_softmax_grad", x, sample(dtype, width, seed=2))


@variants
def test_moves_match_reference(dtype, width):
    x = sample(dtype, width)
    check("cpu", "sequence_reverse", x, unaligned=True)
    check("cpu", "sequence_expand_as", sample(dtype, width, len(LENGTHS), []), LOD)
    check("cpu", "sequence_pad", x, 21, -1, "left", True)
    check("cpu", "sequence_pad", x, 45, -1, "right", True)
    check("cpu", "sequence_concat", [x, sample(dtype, width, seed=1)])


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize(
    ("dtype", "width"), [("int8", 1), ("int8", 11), ("float32", 3), ("float32", 50), *THOROUGH]
)
def test_padding_repeats_a_row_at_any_length(dtype, width, side):
    x, row = sample(dtype, width), sample(dtype, width, 1, [], seed=1).values[0]
    for length in (1, 3, 16, 17, 64, 65, 131):
        check("cpu", "sequence_pad", x, length, row, side, True, unaligned=True)


@pytest.mark.parametrize(("dtype", "width"), [("float32", 2), ("float32", 64), *THOROUGH])
def test_lookups_match_reference(dtype, width):
    table, weights = sample(dtype, width, 50, []), sample(dtype, 1, seed=1)
    ids = Batch(np.random.default_rng(0).integers(0, 50, ROWS, np.int16), LOD)
    check("cpu", "gather", table, ids)
    check("cpu", "gather_grad", table, ids, sample(dtype, width))
    check("cpu", "embedding_pool", table, ids, "sum", weights)


@pytest.mark.parametrize(("dtype", "width"), [("float32", 3), ("float32", 400), *THOROUGH])
def test_conv_matches_reference(dtype, width):
    x = sample(dtype, width, special=width < 9)
    for window, start, outputs in ((3, None, 1), (1, 0, 16), (2, -5, 37), (4, 2**40, 5)):
        weights = sample(dtype, outputs, window * width, [], seed=1)
        check("cpu", "sequence_conv", x, weights, window, start, unaligned=True)


@pytest.mark.parametrize("dtype", ["int8", "uint64"])
def test_integers_match_reference(dtype):
    x = Batch(sample("int64", 1).values.astype(dtype), LOD)
    check("cpu", "sequence_pool", x, "sum")
    check("cpu", "sequence_pool", x, "min", return_index=True)
    check("cpu", "sequence_enumerate", x, 19, 9)
    check("cpu", "sequence_erase", x, [1, 3])
    check("cpu", "sequence_erase", x, range(2, 100))


@pytest.mark.parametrize("width", [1, 3, 15, 16, 17, 200])
def test_each_row_gets_its_own_factor(width):
    check("cpu", "add", sample("float32", width), sample("float32", 1, seed=1), 3)
