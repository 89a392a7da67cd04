"""matmul and sequence_conv, which arithmetic limits, beside PyTorch's float32 matrix product.

For a convolution the peer multiplies matrices of the same sizes: it gets its windows for free.
"""

import math

import numpy as np
from operators import WORKLOADS

import hal
from hal.cli.grid import expected, timing
from hal.cli.grid.workloads import Workload

WINDOW = 3


def run(session):
    side = 1 << int(math.log2(session.nbytes / 32) / 2)  # 4,096 on a GPU, 2,048 on a CPU
    long = session.nbytes // 1024
    for name, left, right, transposes in (
        ("square", (side, side), (side, side), (False, False)),
        ("transposed", (side, side), (side, side), (True, True)),
        ("layer", (long, 256), (256, 64), (False, False)),
        ("weight gradient", (long, 256), (long, 64), (True, False)),
    ):
        _matmul(session, name, left, right, transposes)
    for profile, width in WORKLOADS:
        _conv(session, Workload(session.noise, profile, width))


def _matrix(flat, shape):
    return flat[: math.prod(shape)].reshape(shape)


def _matmul(session, name, left, right, transposes):
    def operands(flat):
        matrices = zip((left, right), transposes, strict=True)
        return [
            _matrix(flat, shape).T if turned else _matrix(flat, shape) for shape, turned in matrices
        ]

    def call(place):
        a, b = (_matrix(session.noise.on(place), shape) for shape in (left, right))
        return lambda: hal.ops.matmul(a, b, *transposes)

    a, b = operands(session.noise.values)
    windows = [_window(row, a[row : row + 1], b) for row in (0, len(a) - 1)]
    about = {"op": "matmul", "profile": name, "width": b.shape[1]}
    _race(session, about, a.size * b.shape[1], call, windows, operands)


def _conv(session, work):
    shape = (WINDOW * work.width, work.width)

    def call(place):
        x, weights = work.ragged(place), _matrix(session.noise.on(place), shape)
        return lambda: hal.ops.sequence_conv(x, weights, WINDOW)

    def operands(flat):
        return _matrix(flat, work.values.shape).repeat(1, WINDOW), _matrix(flat, shape)

    windows = []
    for start, stop in (work.offsets[i : i + 2] for i in work.sample if work.lengths[i]):
        rows = np.pad(work.values[start:stop][:66], ((1, 1), (0, 0)))
        joined = np.hstack([rows[:-2], rows[1:-1], rows[2:]])[:64]
        windows.append(_window(start, joined, _matrix(session.noise.values, shape)))
    about = {"op": "conv", "profile": work.profile, "width": work.width}
    _race(session, about, work.rows * math.prod(shape), call, windows, operands, checks_peer=False)


def _window(first, rows, b):
    return expected.Window(int(first), rows.astype(np.float64) @ b, 1e-4, 1e-4 * len(b) ** 0.5)


def _race(session, about, products, call, windows, operands, checks_peer=True):
    peers = {}
    if rivals := session.rivals:

        def prepare():
            a, b = operands(rivals.data)
            return lambda: a @ b

        peers["torch matmul"] = rivals.time(prepare, windows if checks_peer else [])
    for place in session.places:
        seconds = timing.median_seconds(
            timing.stopwatch(place),
            call(place),
            lambda result: expected.verify(expected.reader(result), windows),
            patience=0.2,
        )
        score = {"place": str(place), "seconds": seconds, "flops": 2 * products / seconds}
        if "seconds" in peers.get("torch matmul", ()):
            score["speedup"] = peers["torch matmul"]["seconds"] / seconds
        session.add("products", about | score | {"peers": peers})
