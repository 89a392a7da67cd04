"""A fused function follows its state as the plain one does, however its code comes by that."""

import functools
import itertools
import sys
import threading
import weakref
from collections import deque
from contextvars import ContextVar
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest

import hal

CASES = {}
"""Each gives a function of a tensor, and one that changes what that reads to a new number."""


def case(make):
    CASES[make.__name__] = make


def setter(owner, name):
    return functools.partial(setattr, owner, name)


def one():
    return hal.tensor([1.0], place="cpu")


@case
def base_class():
    class Base:
        def forward(self, x):
            return x * self.rate

    class Layer(Base):
        rate = 1.0

        def forward(self, x):
            return super().forward(x)

    return (layer := Layer()).forward, setter(layer, "rate")


@case
def special_method():
    class Options:
        rate = 1.0

        def __getitem__(self, name):
            return self.rate

    options = Options()
    return lambda x: x * options["any"], setter(options, "rate")


@case
def constructor():
    options = SimpleNamespace(rate=1.0)

    class Scale:
        def __init__(self):
            self.factor = options.rate

    return lambda x: x * Scale().factor, setter(options, "rate")


@case
def computed_name():
    options, i = SimpleNamespace(rate0=1.0), 0
    return lambda x: x * getattr(options, f"rate{i}"), setter(options, "rate0")


@case
def attribute_that_comes_later():
    options = SimpleNamespace()
    return lambda x: x * getattr(options, "rate", 1.0), setter(options, "rate")


@case
def cached_property():
    class Options:
        rate = functools.cached_property(lambda self: 1.0)

    options = Options()
    return lambda x: x * options.rate, setter(options, "rate")


@case
def attribute_of_a_function():
    def scaled(x):
        return x * scaled.rate

    scaled.rate = 1.0
    return scaled, setter(scaled, "rate")


@case
def local_import():
    def scaled(x):
        from options_of_a_test import rate

        return x * rate

    return scaled, setter(sys.modules["options_of_a_test"], "rate")


@case
def descriptor():
    class Field:
        def __get__(self, instance, owner):
            return instance.hidden

    class Options:
        rate, hidden = Field(), 1.0

    options = Options()
    return lambda x: x * options.rate, setter(options, "hidden")


@case
def thread_local():
    state = threading.local()
    state.rate = 1.0
    return lambda x: x * state.rate, setter(state, "rate")


@case
def context_variable():
    rate = ContextVar("rate", default=1.0)
    return lambda x: x * rate.get(), rate.set


@case
def weak_reference():
    class Parent:
        rate = 1.0

    reference = weakref.ref(parent := Parent())
    return lambda x: x * reference().rate, setter(parent, "rate")


@case
def queue():
    rates = deque([1.0])
    return lambda x: x * rates[-1], rates.append


@case
def long_list():
    rates = [1.0] * 2000
    return lambda x: x * rates[-1], rates.append


@case
def module_list():
    torch = pytest.importorskip("torch")

    class Scale(torch.nn.Module):
        def __init__(self, rate):
            super().__init__()
            self.rate = rate

    layers = torch.nn.ModuleList([Scale(1.0)])
    return lambda x: x * layers[-1].rate, lambda rate: layers.append(Scale(rate))


@case
def number_in_a_torch_tensor():
    rate = pytest.importorskip("torch").ones(())
    return lambda x: x * rate.item(), rate.fill_


@case
def copy_of_a_torch_tensor():
    rates = pytest.importorskip("torch").ones(2).double()
    return lambda x: x * hal.tensor(rates[:1], place="cpu"), rates.fill_


@case
def copy_of_part_of_a_large_array():
    rates = np.ones(10_000)
    return lambda x: x * hal.tensor(rates[:1], place="cpu"), rates.fill


@case
def copy_through_the_host():
    rate = one()
    return lambda x: x * hal.ragged([rate], "cpu"), lambda value: rate.copy_from([value])


@pytest.mark.parametrize("name", CASES)
def test_a_change_is_noticed(name, monkeypatch):
    monkeypatch.setitem(sys.modules, "options_of_a_test", module := ModuleType("options_of_a_test"))
    module.rate = 1.0
    function, change = CASES[name]()
    fused = hal.fuse(function)
    assert [fused(one()).numpy().item() for _ in range(2)] == [1, 1]
    assert fused.explain(one()).startswith("The plain") == name.startswith("copy")
    change(2.0)
    assert fused(one()).numpy().item() == 2


def attribute(state, x):
    state.steps += 1
    return x * state.steps


def item(state, x):
    counts = state.counts
    counts["steps"] += 1
    return x * counts["steps"]


def array(state, x):
    state.array[0] += 1
    return x * float(state.array[0])


def length(state, x):
    state.seen.append(x)
    return x * len(state.seen)


def tensor(state, x):
    state.total = state.total + x
    return state.total


def iterator(state, x):
    return x * next(state.numbers)


def then_something_that_is_not_traced(state, x):
    state.steps += 1
    return x[:1] * state.steps


@pytest.mark.parametrize(
    "step", [attribute, item, array, length, tensor, iterator, then_something_that_is_not_traced]
)
def test_state_that_it_changes_and_reads_moves_once_at_each_call(step):
    state = SimpleNamespace(steps=0.0, counts={"steps": 0.0}, array=np.zeros(1), seen=[])
    state.total, state.numbers = hal.tensor([0.0], place="cpu"), itertools.count(1.0)
    fused = hal.fuse(functools.partial(step, state))
    assert fused.explain(one()).startswith("The plain function runs")
    assert [fused(one()).numpy().item() for _ in range(5)] == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("step", [attribute, item, array, iterator])
def test_a_captured_function_moves_its_state_too(step):
    state = SimpleNamespace(steps=0.0, counts={"steps": 0.0}, array=np.zeros(1))
    state.numbers = itertools.count(1.0)
    captured = hal.capture(functools.partial(step, state))
    assert [captured(one()).numpy().item() for _ in range(3)] == [1, 2, 3]


def test_counts_and_logs_need_no_new_trace():
    state, log, counts, first, second = SimpleNamespace(n=0, rate=1.0), [], {"n": 0}, 0, 0

    @hal.fuse
    def counted(x):
        nonlocal first, second
        first += 1
        second = second + 1
        state.n += 1
        counts["n"] += 1
        log.append(x.dtype)
        return x * state.rate

    assert [counted(one()).tolist() for _ in range(3)] == [[1]] * 3
    assert (first, second, state.n, counts["n"], len(log)) == (1,) * 5


def test_a_list_or_dict_that_it_is_given_may_be_changed():
    @hal.fuse
    def step(weights, seen):
        weights["w"] = weights["w"] * 2.0
        seen.append(weights["w"])

    weights, seen = {"w": one()}, []
    for _ in range(2):
        step(weights, seen)
    assert [x.tolist() for x in (*seen, weights["w"])] == [[2], [4], [4]]
