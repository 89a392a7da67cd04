"""What `hal.fuse` promises besides values: when it traces, what it writes, and what it refuses."""

import dataclasses
import enum
import pickle
import re
import subprocess
import sys
import threading
from collections import namedtuple
from numbers import Integral

import numpy as np
import pytest

import hal
import hal.math as hm
from hal import ops
from hal.discovery import table


def rows(*lengths, place="cpu"):
    values = np.arange(1, sum(lengths) + 1, dtype="f4")
    return hal.tensor(values, hal.LoD.from_lengths([lengths]), place)


def counted(function):
    calls = []

    @hal.fuse
    def fused(*args, **options):
        calls.append(1)
        return function(*args, **options)

    return fused, calls


@hal.fuse
def scaled_sums(x, scale):
    return ops.sequence_pool(x * scale / x.shape[0], "sum")


def attend(x, left, right, neighbours):
    s = ops.gather(left, neighbours) + ops.sequence_expand_as(right, neighbours.lod)
    w = ops.sequence_softmax(hm.where(s > 0, s, 0.2 * s))
    return ops.sequence_pool(w[..., None] * ops.gather(x, neighbours), "sum")


def graph(place, nodes=20, degree=200):
    draw = np.random.default_rng(0)
    lod = hal.LoD.from_lengths([[degree] * nodes])
    shapes = (nodes, 4, 32), (nodes, 4), (nodes, 4)
    floats = [hal.tensor(draw.normal(size=shape), None, place, "float32") for shape in shapes]
    return *floats, hal.tensor(draw.integers(0, nodes, lod.rows), lod, place)


def test_it_traces_once_for_all_lengths_and_floats(place):
    fused, calls = counted(scaled_sums)
    for lengths, scale in [((2, 0, 2), 4.0), ((1,), 0.5), ((0, 0), 1.0), ((5000, 3), -2.0)]:
        x = rows(*lengths, place=place)
        wanted = [sum(part) * scale / max(x.shape[0], 1) for part in x.tolist()]
        np.testing.assert_allclose(fused(x, scale).numpy(), wanted, 1e-5)
    assert len(calls) == 1


def test_other_arguments_choose_a_trace():
    class Mode(enum.Enum):
        SUM, MAX = "sum", "max"

    fused, calls = counted(lambda x, mode, *, act=abs: ops.sequence_pool(act(x), mode.value))
    for _ in range(2):
        assert fused(rows(2, 1), Mode.SUM).tolist() == [3, 3]
        assert fused(rows(2, 1), Mode.MAX).tolist() == [2, 3]
        assert fused(rows(2, 1), Mode.MAX, act=lambda x: -x).tolist() == [-1, -3]
    assert len(calls) == 3


@pytest.mark.many_kernels
def test_attention_writes_nothing_as_large_as_its_rows_forward_or_backward(place):
    args = graph(place)
    with hal.Context(place) as context:
        grad, wide = hal.full(args[0].shape, 1, "float32", place), args[3].size * 4 * 32 * 4
        context.synchronize()
        context.allocator.reset_peaks()
        before = context.allocator.stats().allocated
        out, backward = hal.vjp(hal.fuse(attend), *args)
        found = [x.numpy() for x in (out, *backward(grad)[:3])]
        assert 0 < context.allocator.stats().peak_allocated - before < wide / 3
    x, left, right, ids = (x.numpy() for x in args)
    s = (left[ids] + right.repeat(200, 0)).reshape(20, 200, 4)
    w = np.exp(np.where(s > 0, s, 0.2 * s))
    w = (w / w.sum(1, keepdims=True))[..., None]
    np.testing.assert_allclose(found[0], (w * x[ids].reshape(20, 200, 4, 32)).sum(1), atol=1e-5)
    np.testing.assert_allclose(found[1].sum(0), np.full((4, 32), 20), 1e-5)


def test_explain_lists_kernels_intermediates_and_lines():
    text = hal.fuse(attend).explain(*graph("cpu"))
    assert text.startswith("4 steps, 160,000 bytes between them")
    assert re.search(r"t4 = pool sum of .*float32\[20, 4, 32\], 10,240 bytes, a result", text)
    assert f'File "{__file__}", line {attend.__code__.co_firstlineno + 2}: w = ops' in text


def test_another_operator_is_a_boundary_also_if_its_size_depends_on_values():
    @hal.fuse
    def kept(x, y):
        ids = ops.sequence_erase(x, [2])
        return ops.sequence_pool(ops.gather(y, ids) * 2, "sum"), ids.shape[0]

    assert "sequence_erase" in kept.explain(hal.ragged([[1]], "cpu"), rows(4))
    for ids, sums, count in [([[1, 2], [2], [0]], [4, 0, 2], 2), ([[2]], [0], 0)]:
        out, n = kept(hal.ragged(ids, "cpu"), rows(4))
        assert (out.tolist(), n) == (sums, count)


def test_sizes_that_depend_on_values_are_broadcast_or_refused_as_in_the_plain_function():
    fused = hal.fuse(lambda x, y: ops.sequence_erase(x, [0]).with_lod(None) + y)
    y = hal.tensor([10, 20], place="cpu")
    assert fused(hal.ragged([[1, 0, 2]], "cpu"), y).tolist() == [11, 22]
    assert fused(hal.ragged([[1, 0, 0]], "cpu"), y).tolist() == [11, 21]
    with pytest.raises(ValueError, match="cannot be broadcast"):
        fused(hal.ragged([[1, 2, 3]], "cpu"), y)


def test_arguments_and_results_may_nest():
    Pair = namedtuple("Pair", "x name")

    @hal.fuse
    def nested(pair, more):
        return {"pair": Pair(pair.x + more["y"][0], pair.name), "lod": pair.x.lod, "none": []}

    x = rows(2, 1)
    for _ in range(2):
        out = nested(Pair(x, "'\n{a}"), more={"y": [x]})
        assert (out["pair"].x.tolist(), out["pair"].name) == ([[2, 4], [6]], "'\n{a}")
        assert (out["lod"], out["none"]) == (x.lod, [])
        out["none"].append(1)


def test_results_share_memory_only_where_the_plain_ones_do():
    x, zeros = rows(2), np.zeros(2, "f4")
    fused = hal.fuse(lambda x: (x + 1, x + 1, x.copy(), hal.tensor(zeros + 5, place="cpu"), x))
    for _ in range(2):
        outs = fused(x)
        assert outs[4] is x
        for out, wanted in zip(outs, ([2, 3], [2, 3], [1, 2], [5, 5]), strict=False):
            assert out.numpy().tolist() == wanted
            out.copy_from(zeros)
    assert x.tolist() == [[1, 2]]


SHIFT = 1.0


@dataclasses.dataclass
class Layer:
    weights: list
    rate: float = 2.0

    @property
    def first(self):
        return self.weights[0]

    @hal.fuse
    def forward(self, x):
        return x * self.first * self.rate + SHIFT


def test_what_it_closes_over_is_read_at_each_call(monkeypatch):
    x, layer = rows(2), Layer([hal.full(2, 3, place="cpu")])
    assert not Layer.forward.explain(layer, x).startswith("The plain")
    assert layer.forward(x).tolist() == [[7, 13]]
    layer.first.copy_from([1, 1])
    assert layer.forward(x).tolist() == [[3, 5]]
    layer.weights[0] = hal.full(2, 5, place="cpu")
    assert layer.forward(x).tolist() == [[11, 21]]
    layer.rate = 1.0
    assert layer.forward(x).tolist() == [[6, 11]]
    monkeypatch.setitem(globals(), "SHIFT", 0.0)
    assert layer.forward(x).tolist() == [[5, 10]]


def test_a_name_that_gets_a_new_tensor_needs_no_new_trace():
    w = hal.full(2, 1, place="cpu")
    fused, calls = counted(lambda x: x + w)
    for wanted in (2, 3, 5):
        assert fused(rows(2)).tolist()[0][0] == wanted
        w += w
    assert len(calls) == 1


def test_one_tensor_under_two_names_may_become_two():
    a = b = hal.full(2, 1, place="cpu")
    fused = hal.fuse(lambda x: x + a + b)
    assert fused(rows(2)).tolist() == [[3, 4]]
    b = hal.full(2, 5, place="cpu")
    assert fused(rows(2)).tolist() == [[7, 8]]


def test_an_array_that_changes_is_noticed():
    repeats = np.array([1, 2])
    fused = hal.fuse(lambda x: ops.sequence_expand(x, repeats))
    assert fused(rows(1, 1)).tolist() == [[1], [2], [2]]
    repeats[:] = 2, 0
    assert fused(rows(1, 1)).tolist() == [[1], [1]]


def test_what_cannot_be_traced_has_the_plain_function_run():
    tensors = iter([hal.full(2, n, place="cpu") for n in range(1, 9)])
    fused = hal.fuse(lambda x: x + next(tensors))
    first, second = (fused(rows(2)).numpy() for _ in range(2))
    assert (second - first).tolist() == [1, 1]
    sliced = hal.fuse(lambda x: x[1] + 1)
    assert sliced(rows(1, 2)).tolist() == [3, 4]
    assert sliced.explain(rows(1, 2)).startswith("The plain function runs, because")


def test_a_replaced_kernel_is_honoured(monkeypatch):
    x, seen = rows(2, 2), []
    assert scaled_sums(x, 4.0).tolist() == [3, 7]
    monkeypatch.setattr(table, "_kernels", dict(table._kernels))

    def pool(context, x, offsets, mode, pad, index, out):
        seen.append(x.numpy().tolist())
        out.copy_from([8, 9])

    try:
        hal.kernels.register("sequence_pool", "cpu", ["float32"], replace=True)(pool)
        assert (scaled_sums(x, 4.0).tolist(), seen) == ([8, 9], [[1, 2, 3, 4]])
    finally:
        table.chosen.clear()


OUTSIDE = hal.zeros(3, place="cpu")
REFUSED = {
    "reads a tensor's values": lambda x, s: x.numpy(),
    "reads a tensor's": lambda x, s: x * OUTSIDE.tolist()[0],
    "branches on a tensor": lambda x, s: x if hm.any(x > 0) else -x,
    "branches on a row count": lambda x, s: x if x.shape[0] > 2 else -x,
    "a float argument": lambda x, s: x if s > 0 else -x,
    "needs the value": lambda x, s: x if s in {1.0, 2.0} else -x,
    "Python's operators take them": lambda x, s: x * np.sqrt(s),
    r"write x\.shape\[0\]": lambda x, s: x / len(x),
    "reads offsets": lambda x, s: x * x.lod.lengths()[0].item(),
    "writes to an argument": lambda x, s: ops.add(x, 1, out=x),
    "writes to an": lambda x, s: x.reshape((3, 1)).copy_from([[0]] * 3),
    "closes over": lambda x, s: ops.add(x, 1, out=OUTSIDE),
    r"hal\.tensor\(a": lambda x, s: x * np.float32(2),
    r"float\(a\)": lambda x, s: np.ones(3) + x,
}


@pytest.mark.parametrize("words", REFUSED)
def test_what_a_trace_could_not_repeat_raises_and_names_the_line(words):
    with pytest.raises(hal.TraceError, match=words) as caught:
        hal.fuse(REFUSED[words])(rows(2, 1), 1.0)
    assert f"line {REFUSED[words].__code__.co_firstlineno}: " in str(caught.value)


def test_a_float_and_a_row_count_are_of_their_own_kinds():
    def kinds(x, s):
        return x, isinstance(+s, float), isinstance(x.shape[0], Integral), isinstance(s, int)

    assert hal.fuse(kinds)(rows(2), 1.0)[1:] == (True, True, False)


def test_a_tensor_that_escapes_its_trace_cannot_be_used():
    kept = []
    hal.fuse(lambda x: kept.append(x + 1) or x)(rows(2))
    for use in (kept[0].numpy, lambda: kept[0] + 1, lambda: ops.sequence_pool(kept[0], "sum")):
        with pytest.raises(hal.TraceError):
            use()


def test_an_error_at_a_later_call_names_the_line():
    def pad(x, y):
        total = x + y
        return ops.sequence_pad(total, 2)

    fused, line = hal.fuse(pad), pad.__code__.co_firstlineno
    assert fused(rows(2, 1), rows(2, 1)).tolist() == [[2, 4], [6, 0]]
    for error, args, at in [
        (hal.LoDError, (rows(2, 1), rows(1, 2)), 1),
        (ValueError, [rows(3)] * 2, 2),
    ]:
        with pytest.raises(error) as caught:
            fused(*args)
        assert f"line {line + at}: " in caught.value.__notes__[0]


@pytest.mark.many_kernels
@pytest.mark.parametrize("pools", [False, True])
def test_a_bad_id_fails_that_result_alone(place, pools):
    @hal.fuse
    def lookup(table, ids):
        found = ops.gather(table, ids) * 2
        return ops.sequence_pool(found, "sum") if pools else found

    table = rows(3, place=place)
    with pytest.raises(IndexError, match=r"id -1 is out of range: it must be in \[0, 3\)"):
        lookup(table, hal.ragged([[0], [-1]], place)).numpy()
    assert lookup(table, hal.ragged([[0], [2]], place)).numpy().tolist() == [2, 6]
    with pytest.raises(IndexError, match="nothing to index"):
        lookup(rows(0, place=place), hal.ragged([[0]], place))


def test_it_waits_for_nothing_with_offsets_on_the_device(place):
    offsets, x = hal.tensor([0, 3, 4], place=place), rows(4, place=place)
    with hal.Context(place) as context:
        context.wait(gate := hal.HostEvent())
        out = scaled_sums(x.with_lod(hal.LoD([offsets], rows=4, defer_check=True)), 4.0)
        gate.set_finished()
        assert out.tolist() == [6, 4]


def test_a_long_chain_becomes_several_kernels_and_a_longer_is_refused():
    def chain(x, steps):
        for _ in range(steps):
            x = x + x
        return x

    fused, x = hal.fuse(chain), hal.tensor([1.0, 0.0], place="cpu")
    assert fused.explain(x, 3000).startswith("32 steps")
    assert fused(x, 200).tolist() == [2.0**200, 0]
    with pytest.raises(hal.UnsupportedError, match=r"10,000 steps(.|\n)*x = x \+ x"):
        fused(x, 10**9)


def test_one_threads_trace_does_not_see_anothers_calls():
    inside, done, found = threading.Event(), threading.Event(), []

    def waits(x):
        inside.set()
        done.wait()
        return x + 1

    thread = threading.Thread(target=lambda: found.append(hal.fuse(waits)(rows(2)).tolist()))
    thread.start()
    inside.wait()
    try:
        assert (rows(2) + 1).tolist() == [[2, 3]]
    finally:
        done.set()
        thread.join()
    assert found == [[[2, 3]]]


def test_it_pickles_and_keeps_its_name():
    assert pickle.loads(pickle.dumps(scaled_sums)) is scaled_sums
    assert pickle.loads(pickle.dumps(hal.fuse(attend))).__name__ == "attend"
    assert pickle.loads(pickle.dumps(hm.exp)) is hm.exp


SECOND = """
import sys, numba.core.dispatcher, hal
compile = numba.core.dispatcher.Dispatcher.compile
numba.core.dispatcher.Dispatcher.compile = lambda *args: print("compiles") or compile(*args)
f = hal.fuse(lambda x, s: hal.ops.sequence_pool(hal.math.exp(x) * s + 0.37, "sum"))
print(f(hal.ragged([[0.0]], "cpu"), float(sys.argv[1])).tolist())
"""


@pytest.mark.slow
def test_processes_may_race_and_a_later_one_compiles_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    command = [sys.executable, "-c", SECOND]
    racing = [subprocess.Popen([*command, "1"], stdout=subprocess.PIPE, text=True) for _ in "ab"]
    said = [each.communicate()[0].split() for each in racing]
    assert [words[-1] for words in said] == ["[1.37]"] * 2
    assert "compiles" in said[0] + said[1]
    assert subprocess.check_output([*command, "2"], text=True).split() == ["[2.37]"]
