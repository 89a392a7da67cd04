"""A Python function gives on a device what it gives on the CPU."""

import itertools
import math
import random

import ml_dtypes
import numba
import numpy as np
import pytest

import hal

pytestmark = pytest.mark.filterwarnings("error")  # so the CPU's side is Numba's, not Python's

WEIGHTS = (0.5, 0.25, 2.0)
INTEGERS = ("i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8")
KINDS = ("b1", *INTEGERS, "f4", "f8")
WHOLE = [0, 1, -1, 2, -3, 7, -128, 255, 40_000, -(2**31), 2**32 - 5, -(2**63), 2**63 - 1]
FLOATS = [0.0, -0.0, 1.0, -1.0, 0.1, -2.5, 3.5, 1e-40, -7e9, 3e38, math.inf, -math.inf, math.nan]


def run(function, place, n, *args):
    """The arrays among `args` after a launch."""
    args = [hal.tensor(a, place=place) if isinstance(a, np.ndarray) else a for a in args]
    hal.kernels.compile(function, "theirs", place).launch(n, *args)
    return [a.numpy() for a in args if isinstance(a, hal.Tensor)]


def assert_same(function, place, n, *args):
    for got, wanted in zip(*(run(function, p, n, *args) for p in (place, "cpu")), strict=True):
        np.testing.assert_array_equal(got, wanted)


def define(parameters, lines):
    space = {"math": math, "np": np}
    exec(f"def made(i, {', '.join(parameters)}):\n" + "".join(f" {s}\n" for s in lines), space)
    return space["made"]


def steps_to_one(v, limit=50):
    steps = 0
    while v > 1 and steps < limit:
        v = v // 2 if v % 2 == 0 else 3 * v + 1
        steps += 1
    return steps


@numba.njit
def ends(offsets, s):
    return offsets[s], offsets[s + 1]


def describe_sequence(i, offsets, x, ids, whole, real, scale, shift):
    start, stop = ends(offsets, i)
    total, narrow, best = 0, np.float32(0), -math.inf  # total becomes a float64
    for row in range(stop - 1, start - 1, -1):
        if ids[row] == 0:
            continue
        if not -9 < ids[row] < 9:
            break
        total += x[row] * WEIGHTS[row % 3]
        narrow += x[row] * scale
        best = max(best, x[row])
    else:
        total = -total
    real[3 * i], real[3 * i + 1], real[3 * i + 2] = total, narrow, best
    v = ids[-1 - i]
    whole[2 * i] = (v // 3, v % -4)[i & 1] + v * v * v * v * shift  # int8 widens
    whole[2 * i + 1] += steps_to_one(abs(v), limit=len(x)) + int(x[i] // 0.3)


@pytest.mark.smoke
def test_loops_helpers_and_mixed_types_match_to_the_bit(accelerator):
    draw = np.random.default_rng(0)
    offsets = np.append(0, draw.integers(0, 6, 300).cumsum())
    x, ids = draw.normal(size=offsets[-1]).astype("f4"), draw.integers(-10, 11, offsets[-1], "i1")
    outputs = np.ones(600, "i4"), np.ones(900)
    # The last three sequences' outputs stay, and the others' are added to once.
    assert_same(describe_sequence, accelerator, 297, offsets, x, ids, *outputs, np.float32(0.3), -7)


def copy_from(i, out, x, at):
    out[i] = x[at[i]]


@pytest.mark.smoke
def test_an_index_out_of_bounds_fails_the_outputs_and_names_the_line(accelerator):
    kernel = hal.kernels.compile(copy_from, "copy_from", accelerator)

    def pick(source, *at):
        out = hal.zeros(4, "int64", accelerator)
        kernel.launch(len(at), out[1:], source, hal.tensor(at, place=accelerator), writes=[0])
        return out.tolist()

    x = hal.tensor([5, 6, 7, 8], place=accelerator)
    for source, bad in ((x[1:], 3), (x[1:], -4), (x, -(2**63)), (x[:0], 0)):
        message = rf"(?s)index {bad} is out of bounds for size {source.size}.*x\[at\[i\]\]"
        with hal.Context(accelerator), pytest.raises(IndexError, match=message):
            pick(source, 0, bad)
    assert pick(x[1:], -3, 2) == [0, 6, 8, 0]


@pytest.mark.slow
def test_what_raises_on_the_cpu_raises_on_a_device(place):
    def item(i, x, step, exponent):
        for _ in range(0, 1, step):
            x[i] **= exponent

    kernel = hal.kernels.compile(item, "item", place)

    def launch(*numbers):
        x = hal.tensor([2.0, 0.0], place=place)
        kernel.launch(2, x, *numbers)
        return x.tolist()

    for error, numbers in ((ValueError, (0, 1)), (ZeroDivisionError, (1, -1))):
        with hal.Context(place), pytest.raises(error, match="zero"):
            launch(*numbers)
    assert launch(1, 3) == [8, 0]


@pytest.mark.slow
def test_names_and_constants_stay_out_of_the_source(accelerator, monkeypatch):
    sources, build = [], accelerator.device.build
    monkeypatch.setattr(accelerator.device, "build", lambda *a: sources.append(a[0]) or build(*a))
    lines = ["goto = __global[i] * 1e-320", "größe[i] = goto if i else -float('inf')"]
    function = define(["größe", "__global"], lines)
    function.__code__ = function.__code__.replace(co_name="*/ #error", co_filename='"\n#error')
    out, x = (hal.tensor([3.0, 4.0], place=accelerator) for _ in range(2))
    hal.kernels.compile(function, '"); #error', accelerator).launch(2, out, x)
    assert out.tolist() == [-math.inf, 4 * 1e-320]
    assert "größe" not in "".join(sources)
    assert "#error" not in sources[0]


@pytest.mark.slow
def test_16_bit_floats_are_computed_as_float32(accelerator):
    def mix(i, half, brain, factor):
        half[i], brain[i] = half[i] * factor + brain[i], brain[i] * factor - half[i]

    x, factor = np.random.default_rng(0).normal(size=(2, 500)), np.float16(0.3)
    half, brain = x[0].astype("f2"), x[1].astype(ml_dtypes.bfloat16)
    got = run(mix, accelerator, 500, half, brain, factor)
    a, b = half.astype("f4"), brain.astype("f4")
    np.testing.assert_array_equal(got[0], (a * factor + b).astype(half.dtype))
    np.testing.assert_array_equal(got[1], (b * factor - a).astype(brain.dtype))


def column(kind):
    if kind[0] == "f":
        return np.array(FLOATS, kind)
    return np.array(WHOLE).astype(kind)


def differences(place, expressions, tolerance=0):
    """Those expressions of `a_i4`, `b_f8` and so on that differ for some pair of edge values.

    A float64 shows a result's sign and precision, and an int64 its low bits.
    """
    size = len(WHOLE)
    lines = [f"a_{k}, b_{k} = {k}[i // {size}], {k}[i % {size}]" for k in KINDS]
    for j, text in enumerate(expressions):
        lines.append(f"keep(real, bits, i * {len(expressions)} + {j}, {text})")
    function = define(["real", "bits", *KINDS], lines)
    function.__globals__["keep"] = keep
    outputs = (np.zeros((size**2, len(expressions)), kind) for kind in ("f8", "i8"))
    args = size**2, *outputs, *map(column, KINDS)
    (real, bits, *_), (cpu_real, cpu_bits, *_) = (run(function, p, *args) for p in (place, "cpu"))
    with np.errstate(all="ignore"):
        same = np.isclose(real, cpu_real, tolerance, tolerance * 1e-30, equal_nan=True)
    if not tolerance:
        same &= (bits == cpu_bits) & (np.isnan(real) | (np.signbit(real) == np.signbit(cpu_real)))
    return {
        text: (divmod(int(row), size), real[row, j], cpu_real[row, j])
        for j, text in enumerate(expressions)
        for row in np.flatnonzero(~same[:, j])[:1]
    }


@numba.njit
def keep(real, bits, at, value):
    real[at] = value
    if -1e19 < value < 2e19 and value + 1 - value == 1:  # no float that is too large
        bits[at] = np.int64(value)


def exact_expressions():
    """For each operation, its cases of all dtypes."""
    pairs = list(itertools.product(KINDS, repeat=2))
    whole = [(a, b) for a, b in pairs if "f" not in a + b]
    for symbol in ("+", "-", "*", "/", "//", "%", "<", "==", ">="):
        yield [f"a_{a} {symbol} b_{b}" for a, b in pairs]
    for form in ("min({}, {})", "max({}, {})", "({} if i & 1 else {})", "({} and {})"):
        yield [form.format(f"a_{a}", f"b_{b}") for a, b in pairs]
    for symbol in "&|^":
        yield [f"a_{a} {symbol} b_{b}" for a, b in whole]
    for symbol in ("<<", ">>"):
        yield [f"a_{a} {symbol} np.{np.dtype(b)}(b_u1 & 63)" for a in INTEGERS for b in INTEGERS]
    for form in ("-{}", "abs({})", "(not {})", "{} ** 3", "np.float32({})", "{} * 0.1", "{} % -3"):
        yield [form.format(f"a_{a}") for a in KINDS[1:]]
    for form in ("~{}", "np.int8({})", "np.uint32({})", "int({})", "{} ** (b_u1 & 7)"):
        yield [form.format(f"a_{a}") for a in INTEGERS]
    yield [f"math.{name}(a_{a} // 3)" for name in ("floor", "ceil", "trunc") for a in INTEGERS]
    for name in ("int", "round", "math.floor", "math.ceil", "math.trunc", "np.int16"):
        yield [f"{name}(a_{a} if abs(a_{a}) < 9 else b_{a} * 0 == 0)" for a in ("f4", "f8")]


@pytest.mark.slow
def test_operators_have_numbas_types_and_results(accelerator):
    draw = random.Random(0)
    chosen = [text for cases in exact_expressions() for text in draw.sample(cases, 2)]
    assert differences(accelerator, chosen) == {}


@pytest.mark.large
@pytest.mark.parametrize("cases", [*exact_expressions()], ids=lambda cases: cases[0])
def test_operators_match_for_every_pair_of_dtypes(accelerator, cases):
    assert differences(accelerator, cases) == {}


ONE = "sqrt exp expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh asinh acosh"
ONE += " atanh erf erfc gamma lgamma fabs degrees radians isnan isinf isfinite"
TWO = "atan2 hypot pow copysign"


def library_expressions(kind):
    yield from (f"math.{name}(a_{kind})" for name in ONE.split())
    yield from (f"math.{name}(a_{kind}, b_{kind})" for name in TWO.split())
    yield from (f"math.frexp(a_{kind})[0]", f"math.ldexp(a_{kind}, np.int32(b_i1))")


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "tolerance"), [("f4", 1e-5), ("f8", 1e-13)])
def test_math_matches_to_rounding(accelerator, kind, tolerance):
    assert differences(accelerator, list(library_expressions(kind)), tolerance) == {}


def random_statements(draw, depth=0, looping=False):
    """Lines that change p, q and r, whose types widen as they go."""

    def value(depth=0):
        if depth > 1 or draw.random() < 0.3:
            return draw.choice(["p", "q", "r", "i", "3", "-2", "x[i]", "y[-i]", "np.float32(1.5)"])
        form = draw.choice(["({} + {})", "({} - {})", "({} * {})", "({} % {})", "min({}, {})"])
        return form.format(value(depth + 1), value(depth + 1))

    def test():
        return f"{value(1)} < {value(1)}" + draw.choice(["", " or i & 2", " and not i % 3"])

    for _ in range(draw.randint(1, 3) if depth else 5):
        kind = draw.randrange(8 if depth < 2 else 4)
        if kind < 3:
            yield f"{draw.choice('pqr')} {draw.choice(['=', '+=', '-='])} {value()}"
        elif kind == 3:
            yield f"if {test()}: {draw.choice(['break', 'continue']) if looping else 'p, q = q, p'}"
        else:
            counter, inner = f"k{depth}", looping or kind > 5
            if kind == 7:
                yield from (f"{counter} = 0", f"while {counter} < i % 4:", f" {counter} += 1")
            else:
                yield f"for {counter} in range(i % 5, -2, -2):" if kind == 6 else f"if {test()}:"
            yield from (f" {line}" for line in random_statements(draw, depth + 1, inner))
            if kind == 5:
                yield from ("else:", *(f" {s}" for s in random_statements(draw, 2, looping)))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_random_programs_match_to_the_bit(accelerator, seed):
    body = random_statements(random.Random(seed))
    lines = ["p, q, r = 1, x[i], y[i]", *body, "out[i], out[i + 64], out[i + 128] = p, q, r"]
    draw = np.random.default_rng(seed)
    x, y = draw.normal(size=64).astype("f4"), draw.integers(-99, 99, 64, "i2")
    assert_same(define(["out", "x", "y"], lines), accelerator, 64, np.zeros(192), x, y)
