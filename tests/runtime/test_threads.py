"""Threads that Python switches between as often as it can, on shared contexts and tensors."""

import random
import sys

import pytest
import simulated
from harness import Background

import hal

THREADS, STEPS = 4, 100
SIZES = [4, 4, 40_000, 300_000]


@pytest.fixture(autouse=True)
def restless_threads():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(interval)


def test_any_thread_may_use_anything(place):
    places = [simulated.new_place("full"), simulated.new_place("bare"), place]
    contexts = {p: [p.context, hal.Context(p), hal.Context(p)] for p in places}
    totals = {p: hal.zeros((40_000,), "int64", p) for p in places}

    def step(choose, value):
        here, there = choose(places), choose(places)
        context, gate = choose([*contexts[here], hal.Context(here)]), hal.HostEvent()
        if value % 4 == 0:
            context.wait(gate)
        with choose(contexts[there]), context:
            x = hal.ops.add(hal.full((choose(SIZES),), value, "int64", here), 1)
            hal.ops.add(totals[here], 1, out=totals[here])
            x = hal.ops.add(x.to(there.pinned).to(there), 1)
        if value % 5 == 0:
            choose(contexts[there]).wait(context.record())
        gate.set_finished()
        if value % 3 == 0:
            total = totals[here].numpy()
            assert (total == total[0]).all(), "a read saw half a write"
            choose([here.allocator.release, context.synchronize])()
        else:
            assert (x.numpy() == value + 2).all()

    def run(seed):
        choose = random.Random(seed).choice
        for value in range(seed * STEPS, (seed + 1) * STEPS):
            step(choose, value)

    for thread in [Background(lambda seed=seed: run(seed)) for seed in range(THREADS)]:
        thread.result()
    assert sum(total.numpy()[-1] for total in totals.values()) == THREADS * STEPS
