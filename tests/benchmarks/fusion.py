"""Arithmetic and fused functions on hal's own tensors. layers.py has them beside PyG."""

import os
import subprocess
import sys
import tempfile
import time
from functools import partial

import graph_layers
import numpy as np
from operators import Case, score_of, windows_of

import hal
import hal.math as hm
from hal import ops
from hal.cli.grid import timing
from hal.cli.grid.workloads import PROFILES, WIDTHS, Workload

FIRST_CALL = """
import sys, time, hal
x = hal.ragged([[1.0, 2.0], [3.0]], sys.argv[1], "float32")
hal.ops.sequence_pool(x, "max").numpy()  # starts the driver and its compiler
start = time.perf_counter()
hal.fuse(lambda x, y: hal.ops.sequence_pool(hal.math.exp(x) * y, "sum"))(x, x).numpy()
print(time.perf_counter() - start)
"""


@hal.fuse
def chain(x, y):
    return ops.sequence_pool(hm.exp(x) * y, "sum")


def cases(work, place):
    x = work.ragged(place)
    y = x.copy()

    def total(i, start, rows):
        return i, (np.exp(rows) * rows).sum(0)[None]

    yield "chain", Case(partial(chain, x, y), 2 * x.nbytes, total)
    if work.profile == "text":
        for name, call, tensors, rule in (
            ("x * y", lambda: x * y, 2, np.square),
            ("2 * x", lambda: 2 * x, 1, lambda rows: 2 * rows),
            ("exp", lambda: hm.exp(x), 1, np.exp),
            ("x > 0", lambda: x > 0, 1, lambda rows: rows > 0),
        ):
            yield name, Case(call, tensors * x.nbytes, lambda i, at, rows, f=rule: (at, f(rows)))


def host_cost(place):
    """Of a small fused call, over a small `sequence_pool`'s. They take turns."""
    x = hal.tensor(np.ones((64, 16), "float32"), [np.arange(0, 65, 8)], place)
    context, ratios = hal.current_context(place), []

    def seconds(call):
        start = time.perf_counter()
        for _ in range(100):
            call()
        spent = time.perf_counter() - start
        context.synchronize()
        return spent

    for _ in range(31):
        ratios.append(seconds(partial(chain, x, x)) / seconds(partial(ops.sequence_pool, x, "sum")))
    return float(np.median(ratios))


def first_call(place):
    with tempfile.TemporaryDirectory() as empty:
        caches = ("XDG_CACHE_HOME", "NUMBA_CACHE_DIR", "POCL_CACHE_DIR", "CUDA_CACHE_PATH")
        command = [sys.executable, "-c", FIRST_CALL, str(place)]
        return float(
            subprocess.check_output(command, env=os.environ | dict.fromkeys(caches, empty))
        )


def layer_steps(place, nodes, count):
    """Forward and backward, with the sort of the ids kept."""
    sources, _, offsets = graph_layers.edges(nodes, count)
    neighbours, rng = hal.tensor(sources, [offsets], place), np.random.default_rng(0)
    median = partial(timing.median_seconds, timing.stopwatch(place), check=lambda result: None)
    for layer in (graph_layers.gat, graph_layers.gatv2):
        floats = [
            hal.tensor(rng.standard_normal(shape, np.float32), place=place)
            for shape in graph_layers.shapes(layer, nodes)
        ]
        seconds = median(lambda: hal.vjp(layer, *floats, neighbours)[1](floats[0]))  # noqa: B023
        table = floats[0].reshape((nodes, -1))
        one_pass = median(partial(ops.embedding_pool, table, neighbours, "sum"))
        yield {"layer": f"{layer.__name__} {count}", "seconds": seconds, "pass": one_pass}


def run(session):
    for place in session.places:
        about = {"place": str(place)}
        for profile in PROFILES:
            for width in WIDTHS:
                work = Workload(session.noise, profile, width)
                for op, case in cases(work, place):
                    windows = list(windows_of(case, work))
                    score = score_of(case, work, place, windows, session.rates[place])
                    cell = {"op": op, "profile": profile, "width": width}
                    session.add("fusion", about | cell | score)
        session.add("fusion", about | {"host": host_cost(place), "first": first_call(place)})
        on_gpu = place.info.kind == "gpu"
        for size in graph_layers.GPU_GRAPHS if on_gpu else graph_layers.CPU_GRAPHS:
            for score in layer_steps(place, *size):
                session.add("fusion", about | score)
