"""`hal.math` and the operators of tensors, against NumPy."""

import itertools
import math
import operator

import ml_dtypes
import numpy as np
import pytest

import hal
import hal.math as hm
from hal import dtypes

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
OTHERS = {"all", "any", "arange", "astype", "clip", "concat", "max", "mean", "min", "stack"}
OTHERS |= {"sum", "where"}
ELEMENTWISE = sorted(set(hm.__all__) - OTHERS)
OURS = {
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "erf": lambda x: np.vectorize(math.erf)(x.astype(float)).astype(np.sqrt(x[:0]).dtype),
    "sigmoid": lambda x: np.exp(-np.logaddexp(0, -x.astype(float))).astype(np.sqrt(x[:0]).dtype),
    **{
        name: lambda x, name=name: getattr(np, name)(x) if x.dtype.kind == "f" else x
        for name in ("floor", "ceil", "trunc", "round")
    },
}
EXACT = {"add", "subtract", "multiply", "negative", "positive", "abs", "copysign", "nextafter"}
EXACT |= {"floor", "ceil", "trunc", "round", "sign", "square"}


def arity(name):
    return getattr(hm, name).__code__.co_argcount


def numpys(name, *args):
    with np.errstate(all="ignore"):
        return (OURS.get(name) or getattr(np, name))(*args)


def specials(dtype):
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind in "iu":
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        some = [0, 1, 2, 3, 7, 8 * dtype.itemsize, 100, high - 1, high, low, low + 1, -1, -2, -7]
        return np.array([n for n in some if n >= low], dtype)
    info = ml_dtypes.finfo(dtype)
    sizes = [0, info.smallest_subnormal, info.tiny, 1e-4, 0.3, 0.5, 1, 1.5, 2, 2.5, 3, 7.25, 20]
    sizes += [88.5, 100, 709.5, 740, info.max, np.inf]
    return np.array([*map(float, sizes), *(-float(n) for n in sizes), np.nan]).astype(dtype)


def assert_same(got, wanted, name, ulps=8):
    assert got.dtype == wanted.dtype, name
    if wanted.dtype not in dtypes.FLOATS:
        np.testing.assert_array_equal(got, wanted, name)
        return
    info, got, wanted = ml_dtypes.finfo(wanted.dtype), got.astype(float), wanted.astype(float)
    ulps = 0 if name in EXACT else ulps if info.bits > 16 else 1
    tolerances = ulps * float(info.eps), ulps * float(info.smallest_subnormal)
    np.testing.assert_allclose(got, wanted, *tolerances, err_msg=name)
    if name not in ("maximum", "minimum", "nextafter"):  # NumPy's own choice of a zero varies
        zeros = (wanted == 0) & (got == 0)
        np.testing.assert_array_equal(np.signbit(got[zeros]), np.signbit(wanted[zeros]), name)


def expected(name, *args):
    if args[0].dtype == BFLOAT16 and name != "nextafter":
        found = expected(name, *(x.astype("f4") for x in args))
        return found if found.dtype == bool else found.astype(BFLOAT16)
    if args[0].dtype.kind == "i" and name == "pow":  # NumPy refuses negative powers
        x, y = args
        return np.where((y < 0) & (x != 1) & (x != -1), 0, x ** np.where(y < 0, y & 1, y))
    if args[0].dtype.kind in "biu" and name == "reciprocal":  # NumPy's of 0 is undefined
        return np.where((args[0] == 1) | (args[0] == -1), args[0], 0).astype(
            numpys(name, *args).dtype
        )
    return numpys(name, *args)


def results_by_dtype(dtype):
    """The functions that take it, in groups that one kernel can compute side by side."""
    x, y = (grid.ravel() for grid in np.meshgrid(specials(dtype), specials(dtype)))
    groups = {}
    for name in ELEMENTWISE:
        try:
            wanted = expected(name, *(x, y)[: arity(name)])
        except TypeError:
            continue
        groups.setdefault(wanted.dtype, {})[name] = wanted
    return x, y, groups.values()


def quick(*names):
    """On OpenCL's CPU drivers, one dtype of each kind will do."""
    marks = dict.fromkeys(("float16", "int8", "uint64"), pytest.mark.slow)
    marks |= dict.fromkeys(names, ())
    others = pytest.mark.slow, pytest.mark.most_kernels
    return [
        pytest.param(dtype, id=dtype.name, marks=marks.get(dtype.name, others))
        for dtype in dtypes.REAL
        if dtype.name not in ("int16", "uint16", "uint32")
    ]


@pytest.mark.many_kernels
@pytest.mark.parametrize("dtype", quick("float32"))
def test_every_function_gives_numpys_special_values(place, dtype):
    x, y, groups = results_by_dtype(dtype)
    for wanted in groups:
        if dtype.kind in "biu" and next(iter(wanted.values())).dtype.kind == "f":
            wanted = {name: wanted[name] for name in ("sqrt", "divide") if name in wanted}
        if not wanted:
            continue

        def side_by_side(x, y, names=tuple(wanted)):
            return hm.stack([getattr(hm, n)(*(x, y)[: arity(n)]) for n in names], axis=1)

        fused = hal.fuse(side_by_side)
        operands = [hal.tensor(each, place=place) for each in (x, y)]
        assert not fused.explain(*operands).startswith("The plain")
        for got, name in zip(fused(*operands).numpy().T, wanted, strict=True):
            assert_same(got, wanted[name], name, 32 if name in ("pow", "logaddexp") else 8)


@pytest.mark.parametrize("dtype", ["float32", pytest.param("float64", marks=pytest.mark.slow)])
def test_the_cpus_own_functions_are_close_over_their_whole_range(dtype):
    info, draw = np.finfo(dtype), np.random.default_rng(0).uniform
    sizes = np.exp2(draw(info.minexp - info.nmant, info.maxexp - 1, 20_000))
    zeros = np.arange(0, 400_000, 7) * (np.pi / 2)  # of sin and cos
    usual = draw(-2, 2, 20_000), draw(-750, 750, 20_000)
    x = np.concatenate([sizes, -sizes, zeros, *usual]).astype(dtype)
    names = ("exp", "expm1", "log", "log1p", "tanh", "sinh", "cosh", "sin", "cos")
    found = hal.fuse(lambda x: hm.stack([getattr(hm, name)(x) for name in names], 1))
    for got, name in zip(found(hal.tensor(x, place="cpu")).numpy().T, names, strict=True):
        with np.errstate(all="ignore"):
            assert_same(got, getattr(np, name)(x.astype(np.longdouble)).astype(dtype), name, 4)


def nothing(dtype):
    return hal.empty((0,), dtype, "cpu")


@pytest.mark.parametrize(
    "name", ["add", "subtract", "divide", "pow", "less", "atan2", "bitwise_or"]
)
def test_promotion_is_numpys(name):
    kinds = [np.zeros(0, each) for each in ("?", "i1", "u1", "i4", "u8", "f2", "f4", "f8")]
    for x, y in itertools.product(kinds, [*kinds, 2, 2.5, np.float32(2), np.int64(2)]):
        ours = [nothing(each.dtype) if isinstance(each, np.ndarray) else each for each in (x, y)]
        try:
            wanted = getattr(np, name)(x, y).dtype
        except TypeError:
            with pytest.raises(TypeError, match=f"{name} does not take"):
                getattr(hm, name)(*ours)
        else:
            assert getattr(hm, name)(*ours).dtype == wanted, (x.dtype, y)


def test_bfloat16_promotes_as_float16_does_and_the_two_give_float32():
    x = nothing(BFLOAT16)
    others = {"int8": BFLOAT16, "int16": "f4", "int32": "f8", "float16": "f4", "float32": "f4"}
    assert {name: (x * nothing(name)).dtype for name in others} == others
    assert (x * 0.1).dtype == hm.exp(x).dtype == hm.where(x > 0, x, 1.0).dtype == BFLOAT16


def test_operators_are_the_functions_either_way_round():
    x, names = nothing("int32"), "add sub mul truediv floordiv mod pow lt le gt ge and_ or_ xor"
    for name in (*names.split(), "lshift", "rshift"):
        apply = getattr(operator, name)
        assert apply(x, 2).dtype == apply(2, x).dtype == apply(np.zeros(0, "i4"), 2).dtype
    a = np.array([7, -7, 3], "i4")

    def mixed(x):
        return (
            (20 - x) // 3 + 9 % x - (-x) ** 2 + (~x ^ 5 | 64) * (x > 2) + abs(+x) - (1 << (x & 3))
        )

    assert hal.fuse(mixed)(hal.tensor(a, place="cpu")).tolist() == mixed(a).tolist()


def test_the_result_has_the_lod_and_plus_equals_rebinds(place):
    x = before = hal.ragged([[1, 2], [], [3]], place, "float32")
    x += 1
    assert (x.tolist(), before.tolist()) == ([[2, 3], [], [4]], [[1, 2], [], [3]])
    assert x.lod is before.lod
    assert (x == before, x != before, x == x) == (False, True, True)


SHAPES = [
    ((5, 3), (3,)),
    ((5, 4, 32), (5, 4, 1)),
    *(
        pytest.param(*pair, marks=pytest.mark.slow)
        for pair in [
            ((70, 1), (1, 50)),
            ((1, 3, 1), (9, 1, 7)),
            ((), (40, 2)),
            ((6, 3, 50), (3, 1)),
            ((3, 0), (1,)),
            ((0, 3), (1, 3)),
        ]
    ),
]


@pytest.mark.parametrize(("first", "second"), SHAPES)
def test_broadcasting_is_numpys(place, first, second):
    x, y = (np.random.default_rng(0).normal(size=shape).astype("f4") for shape in (first, second))
    found = hal.tensor(x, place=place) - hal.tensor(y, place=place)
    np.testing.assert_array_equal(found.numpy(), x - y, strict=True)


def test_a_row_count_of_one_is_broadcast_whichever_call_came_first():
    for rows, others in [(1, 1), (1, 4), (4, 4), (4, 1), (1, 1), (0, 1)]:
        x, y = np.arange(rows, dtype="f4"), np.arange(others, dtype="f4") + 5
        found = hal.tensor(x, place="cpu") - hal.tensor(y, place="cpu")
        np.testing.assert_array_equal(found.numpy(), x - y)
    with pytest.raises(ValueError, match=r"shapes \(4,\) and \(3,\) cannot be broadcast"):
        hal.zeros(4, place="cpu") - hal.zeros(3, place="cpu")


def test_a_first_call_with_one_row_does_not_fix_how_later_ones_are_broadcast():
    bias = np.arange(1, 8, dtype="f4")  # no other test has this width, so none came first
    for function in (operator.add, hal.fuse(operator.add)):
        for rows in (1, 3):
            x = np.ones((rows, 7), "f4")
            args = hal.tensor(x, place="cpu"), hal.tensor(bias, place="cpu")
            out, backward = hal.vjp(function, *args)
            np.testing.assert_array_equal(out.numpy(), x + bias)
            assert backward(1.0)[1].tolist() == [rows] * 7


def test_one_kernel_serves_every_size_of_an_outer_axis(monkeypatch):
    from hal.graphs import running

    formulas, run = set(), running.run
    monkeypatch.setattr(running, "run", lambda *args: (formulas.add(args[3][0]), run(*args)))
    for steps in (2, 6, 11):
        x = np.arange(3 * steps, dtype="f4").reshape(1, steps, 3)
        found = hal.tensor(x.repeat(2, 0), place="cpu") - hal.tensor(x[0, 0], place="cpu")
        np.testing.assert_array_equal(found.numpy()[1], x[0] - x[0, 0])
    assert len(formulas) == 1


REDUCTIONS = [
    ("sum", (40, 4, 32), -1, "f4"),
    ("max", (40, 3), None, "f4"),
    *(
        pytest.param(*case, marks=pytest.mark.slow)
        for case in [
            ("sum", (3000, 5), 0, "i1"),
            ("sum", (2, 40_000), 1, "f4"),
            ("sum", (7, 0), 1, "f4"),
            ("mean", (9, 20, 6), 1, "f2"),
            ("mean", (9, 10, 3, 4), (1, 3), "i4"),
            ("min", (9, 50), 1, "u1"),
            ("max", (9, 37), 1, "f8"),
            ("any", (30, 11), 1, "f4"),
            ("all", (30, 3, 2), (0, 2), "?"),
            ("all", (0, 2), 0, "?"),
        ]
    ),
]


@pytest.mark.many_kernels
@pytest.mark.parametrize(("name", "shape", "axis", "dtype"), REDUCTIONS)
def test_reductions_are_numpys(place, name, shape, axis, dtype):
    values = np.random.default_rng(0).integers(0, 20, shape)
    values = (values == 0 if name == "any" else values).astype(dtype)
    if dtype == "f8":
        values[3, 5] = np.nan
    lod = [[0, 1, shape[0]]] if shape[0] else None
    for keepdims in (False, True):
        found = getattr(hm, name)(hal.tensor(values, lod, place), axis, keepdims=keepdims)
        wanted = getattr(np, name)(values, axis, keepdims=keepdims)
        np.testing.assert_allclose(found.numpy(), wanted, 1e-3, strict=True)
        reduces_rows = axis is None or 0 in np.atleast_1d(axis)
        assert found.lod == ([] if reduces_rows else lod)


def test_no_element_has_no_maximum():
    for shape, axis in (((0, 3), 0), ((3, 0), 1)):
        with pytest.raises(ValueError, match="max needs at least one element"):
            hm.max(hal.empty(shape, place="cpu"), axis)


@pytest.mark.many_kernels
def test_columns_are_copied_and_new_axes_are_views(place):
    values = np.arange(60, dtype="f4").reshape(5, 3, 4)
    x = hal.tensor(values, [[0, 2, 5]], place)
    for key in (
        np.s_[:, -1],
        np.s_[..., 1:3, None],
        np.s_[..., None],
        np.s_[:, None],
        np.s_[:, :0],
    ):
        np.testing.assert_array_equal(x[key].numpy(), values[key], strict=True)
        assert x[key].lod is x.lod
    assert (x[None].shape, len(x[None].lod)) == ((1, 5, 3, 4), 0)
    column, view = x[:, 0], x[..., None]
    x.copy_from(-values)
    assert (column.numpy()[1, 0], view.numpy()[1, 0, 0, 0]) == (12, -12)


@pytest.mark.parametrize(
    ("key", "error", "words"),
    [
        (np.s_[:, 3], IndexError, "index 3 is out of range for axis 1"),
        (np.s_[:, 0, 0], IndexError, "no index for a tensor of 2 axes"),
        (np.s_[0, 1], TypeError, "one integer or slice"),
        (np.s_[:, ::2], ValueError, "step must be 1"),
        (np.s_[:, [0]], TypeError, "integers and slices, not list"),
    ],
)
def test_other_indices_are_refused(key, error, words):
    with pytest.raises(error, match=words):
        hal.zeros((2, 3), place="cpu")[key]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("axis", "shapes"),
    [
        (0, [(2, 3), (0, 3), (4, 3)]),
        (1, [(50, 3), (50, 0), (50, 1), (50, 40)]),
        (1, [(5, 2, 3), (5, 1, 3)]),
        (-1, [(5, 2, 3), (5, 2, 16)]),
        (1, [(3, 2)] * 30),
    ],
)
def test_concat_is_numpys(place, axis, shapes):
    draw = np.random.default_rng(0).integers
    parts = [draw(9, size=shape).astype("f4" if i else "i1") for i, shape in enumerate(shapes)]
    found = hm.concat([hal.tensor(part, place=place) for part in parts], axis=axis)
    np.testing.assert_array_equal(found.numpy(), np.concatenate(parts, axis), strict=True)


def test_stack_keeps_the_lod_unless_rows_are_joined():
    x = hal.ragged([[1, 2], [3]], "cpu", "float32")
    assert hm.stack([x, x], axis=-1).tolist() == [[[1, 1], [2, 2]], [[3, 3]]]
    assert hm.stack(iter([x, x])).tolist() == [[1, 2, 3], [1, 2, 3]]
    assert hm.concat([x, x]).tolist() == [1, 2, 3, 1, 2, 3]
    with pytest.raises(ValueError, match="cannot be joined"):
        hm.stack([x.with_lod(None), x[0]], axis=1)


@pytest.mark.many_kernels
def test_arange_is_numpys(place):
    for numbers in [(5,), (0,), (9, 2, -3), (3, 1), (0.5, 2, 0.25)]:
        found = hm.arange(*numbers, place=place)
        np.testing.assert_array_equal(found.numpy(), np.arange(*numbers), strict=True)


@pytest.mark.slow
def test_floats_become_the_nearest_integer_that_fits(place):
    values = [np.nan, -np.inf, -1e30, -2.9, -0.5, 2.9, 255.5, 1e30, np.inf]
    x = hal.tensor(values, None, place, "float32")
    for dtype in ("uint8", "int64", "uint64"):
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        assert x.astype(dtype).tolist() == [0, low, low, max(-2, low), 0, 2, 255, high, high]
    halfway = 1 + 2.0**-11  # a float32 on the way would make these ties
    wide = np.array([halfway + 2.0**-40, halfway - 2.0**-40, 1e300, np.nan])
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(
            hal.tensor(wide, None, place).astype("f2").numpy(), wide.astype("f2")
        )


@pytest.mark.slow
def test_integers_compare_exactly(place):
    x = hal.tensor([0, 255], None, place, "uint8")
    assert [(x < n).tolist() for n in (-1, 1, 256, 2**70)] == [
        [False] * 2,
        [True, False],
        *[[True] * 2] * 2,
    ]
    signed, unsigned = hal.tensor([-1, 2**63 - 1], None, place), np.array([2**64 - 1, 2**63], "u8")
    assert (signed < hal.tensor(unsigned, None, place)).tolist() == [True, True]


def test_what_would_be_silently_wrong_is_refused():
    x = hal.ragged([[1, 2], [3]], "cpu", "uint8")
    mask, square = nothing(bool), hal.zeros((3, 3), place="cpu")
    for call in (lambda: hm.where(x == 1, x, 0), lambda: mask & (x != 1), lambda: (x == 1) | mask):
        with pytest.raises(TypeError, match=r"no Python bool.*hm\.equal"):
            call()
    with pytest.raises(hal.LoDError, match=r"has shape \(3,\), and the result has 2 axes"):
        x * square
    for other in ([[0, 1, 3]], [[0, 2], [0, 2, 3]]):
        with pytest.raises(hal.LoDError, match="different LoDs"):
            x + x.with_lod(other)
    with pytest.raises(hal.LoDError, match="does not fit"):
        hal.ragged([[1]], "cpu") + x.with_lod(None)
    with pytest.raises(OverflowError, match="256 is out of bounds for uint8"):
        x + 256
    with pytest.raises(ValueError, match="no negative integer powers"):
        x**-1
    with pytest.raises(TypeError, match="not complex64"):
        nothing("complex64") + 1
    with pytest.raises(TypeError, match=r"needs a hal\.Tensor"):
        hm.exp(1.0)


def test_lods_on_a_device_are_compared_there_and_fail_the_result(place):
    def rows(offsets):
        lod = hal.LoD([hal.tensor(offsets, place=place)], rows=3, defer_check=True)
        return hal.full(3, 2, "float32", place).with_lod(lod)

    x, same, other = rows([0, 1, 3]), rows([0, 1, 3]), rows([0, 2, 3])
    with hal.Context(place) as context:
        gate = hal.HostEvent()
        context.wait(gate)
        good, bad = x - same, x - other
        gate.set_finished()
        assert good.tolist() == [[0], [0, 0]]
        with pytest.raises(hal.LoDError, match="different LoDs"):
            bad.numpy()


def test_numpy_answers_for_its_own_arrays_and_scalars(place):
    x = hal.tensor([1.0, 2.0], place=place)
    for other in (np.ones(2), np.float64(1), np.float32(1)):
        for call in (lambda y: x + y, lambda y: y + x):
            if place.is_host:
                np.testing.assert_array_equal(call(other), np.array([2.0, 3.0]), strict=True)
            else:
                with pytest.raises(TypeError, match=r"hal\.tensor\(a, place=t\.place\)"):
                    call(other)


def test_a_star_import_leaves_pythons_math_alone():
    names = {"math": math}
    exec("from hal import *", names)
    assert (names["math"], names["fuse"]) == (math, hal.fuse)


def test_tensors_on_two_places_are_refused(accelerator):
    with pytest.raises(ValueError, match=r"move one with t\.to"):
        hal.zeros(2, place="cpu") + hal.zeros(2, place=accelerator)
