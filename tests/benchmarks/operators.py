"""The operators outside the grid, and the gradients, as shares of the copy rate."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import hal
from hal import ops
from hal.cli import output
from hal.cli.grid import expected, timing
from hal.cli.grid.workloads import Workload

WORKLOADS = (("short", 16), ("text", 128), ("skewed", 128))
TOKENS = ("text", 2)  # an int64 takes the room of two float32
_COMPARED = 1 << 13  # elements at the start of each sampled sequence


class Case(NamedTuple):
    call: Callable
    read: int  # bytes of input that any implementation must read
    want: Callable  # (sequence, its first row's number, its rows) -> (row of the result, rows)


def _pooled(reduce):
    return lambda i, start, rows: (i, reduce(rows)[None])


def _in_place(compute):
    return lambda i, start, rows: (start, compute(i, rows))


def _log_total(rows):
    return np.log(np.exp(rows).sum(0))


def pooling(work, place):
    x, pooled = work.ragged(place), work.dense(place, work.count)
    for mode, reduce in {
        "mean": lambda rows: rows.mean(0),
        "sqrt": lambda rows: rows.sum(0) / len(rows) ** 0.5,
        "min": lambda rows: rows.min(0),
        "logsumexp": _log_total,
        "var": lambda rows: rows.var(0),
        "prod": lambda rows: rows.prod(0),
        "first": lambda rows: rows[0],
        "last": lambda rows: rows[-1],
    }.items():
        read = pooled.nbytes if mode in ("first", "last") else x.nbytes
        yield f"pool {mode}", Case(lambda m=mode: ops.sequence_pool(x, m), read, _pooled(reduce))
    yield (
        "pool max with index",
        Case(
            lambda: ops.sequence_pool(x, "max", return_index=True)[1],
            x.nbytes + pooled.nbytes,
            lambda i, start, rows: (i, start + rows.argmax(0)[None]),
        ),
    )
    yield (
        "log softmax",
        Case(
            lambda: ops.sequence_softmax(x, log=True),
            x.nbytes,
            _in_place(lambda i, rows: rows - _log_total(rows)),
        ),
    )
    for mode, weigh in {
        "sum": np.ones_like,
        "mean": lambda rows: np.ones_like(rows) / len(rows),
        "max": lambda rows: np.arange(len(rows))[:, None] == rows.argmax(0),
        "logsumexp": lambda rows: np.exp(rows - _log_total(rows)),
    }.items():
        yield (
            f"pool {mode} grad",
            Case(
                lambda mode=mode: ops.sequence_pool_grad(x, pooled, mode),
                pooled.nbytes + (0 if mode in ("sum", "mean") else x.nbytes),
                _in_place(lambda i, rows, weigh=weigh: weigh(rows) * work.values[i]),
            ),
        )
    weights = ops.sequence_softmax(x)

    def softmax_grad(i, rows):
        out = np.exp(rows - _log_total(rows))
        return out * (rows - (out * rows).sum(0))

    yield (
        "softmax grad",
        Case(lambda: ops.sequence_softmax_grad(weights, x), 2 * x.nbytes, _in_place(softmax_grad)),
    )


def moving(work, place):
    x, same = work.ragged(place), _in_place(lambda i, rows: rows)
    yield (
        "reverse",
        Case(lambda: ops.sequence_reverse(x), x.nbytes, _in_place(lambda i, rows: rows[::-1])),
    )
    twice, copy = np.full(work.count, 2), x.copy()
    for name, call, read in (
        ("concat", lambda: ops.sequence_concat([x, copy]), 2 * x.nbytes),
        ("expand", lambda: ops.sequence_expand(x, twice), x.nbytes),
    ):
        yield name, Case(call, read, lambda i, start, rows: (2 * start, np.vstack([rows, rows])))
    skipped = work.lengths // 4
    kept = work.lengths - skipped
    starts = np.cumsum(kept) - kept
    there = [hal.tensor(counts, place=place) for counts in (skipped, kept)]
    for name, cuts in (("slice", there), ("slice by host counts", (skipped, kept))):
        yield (
            name,
            Case(
                lambda cuts=cuts: ops.sequence_slice(x, *cuts),
                int(kept.sum()) * work.row_bytes + skipped.nbytes + kept.nbytes,
                lambda i, start, rows: (starts[i], rows[skipped[i] :]),
            ),
        )
    rank = np.argsort(np.argsort(-work.lengths, kind="stable"))
    yield (
        "to batch",
        Case(
            lambda: ops.sequence_to_batch(x), x.nbytes, lambda i, start, rows: (rank[i], rows[:1])
        ),
    )
    batch = ops.sequence_to_batch(x)
    yield "from batch", Case(lambda: ops.batch_to_sequence(batch, work.lod), x.nbytes, same)
    yield "reshape", Case(lambda: ops.sequence_reshape(x, work.width), x.nbytes, same)
    if work.profile != "skewed":
        padded = ops.sequence_pad(x)
        yield "unpad", Case(lambda: ops.sequence_unpad(padded, work.lod), x.nbytes, same)


def arithmetic(work, place):
    x = work.ragged(place)
    y, flat = x.copy(), work.values.reshape(-1)
    factors = work.noise.on(place)[: work.rows]
    yield "add", Case(lambda: ops.add(x, y), 2 * x.nbytes, _in_place(lambda i, rows: 2 * rows))
    yield (
        "multiply by row",
        Case(
            lambda: ops.multiply(x, factors),
            x.nbytes + factors.nbytes,
            lambda i, start, rows: (start, rows * flat[start : start + len(rows), None]),
        ),
    )
    weights = work.values[: 3 * work.width] / (3 * work.width)
    kernel = hal.tensor(weights, place=place)

    def convolve(i, rows):
        padded = np.pad(rows[:_COMPARED], ((1, 1), (0, 0)))
        return np.hstack([padded[:-2], padded[1:-1], padded[2:]]) @ weights

    yield "conv", Case(lambda: ops.sequence_conv(x, kernel, 3), x.nbytes, _in_place(convolve))


def lookups(work, place):
    """Ids fall at random on a table that is as large as the rows."""
    numbers = np.random.default_rng(0).integers(0, work.rows, work.rows)
    ids, table = hal.tensor(numbers, work.lod, place), work.dense(place, work.rows)
    x, pooled = work.ragged(place), work.dense(place, work.count)
    yield (
        "gather",
        Case(
            lambda: ops.gather(table, ids),
            x.nbytes + ids.nbytes,
            lambda i, start, rows: (start, work.values[numbers[start : start + len(rows)]]),
        ),
    )

    ids.native()  # shared memory keeps no sort, so each call pays for its own, as on a fresh batch

    def summed(source):
        def want(i, start, rows):
            users = source(np.flatnonzero(numbers == numbers[start]))
            return numbers[start], work.values[users].sum(0, np.float64)[None]

        return want

    yield (
        "gather grad",
        Case(
            lambda: ops.gather_grad(table, ids, x), x.nbytes + ids.nbytes, summed(lambda rows: rows)
        ),
    )
    yield (
        "embedding_pool grad",
        Case(
            lambda: ops.embedding_pool_grad(table, ids, pooled, "sum")[0],
            pooled.nbytes + ids.nbytes,
            summed(lambda rows: np.searchsorted(work.offsets, rows, "right") - 1),
        ),
    )


def tokens(work, place):
    numbers = np.random.default_rng(0).integers(0, 256, work.rows)
    ids, erased = hal.tensor(numbers[:, None], work.lod, place), [0, 1, 2]

    def of(start, rows):
        return numbers[start : start + len(rows)]

    def pairs(i, start, rows):
        return start, np.stack([of(start, rows), np.append(of(start, rows)[1:], 0)], 1)

    def kept(i, start, rows):
        own = of(start, rows)
        return np.count_nonzero(numbers[:start] > erased[-1]), own[own > erased[-1], None]

    yield "enumerate", Case(lambda: ops.sequence_enumerate(ids, 2), ids.nbytes, pairs)
    yield "erase", Case(lambda: ops.sequence_erase(ids, erased), ids.nbytes, kept)
    there = hal.tensor(work.lengths, place=place)
    for name, lengths in (("mask", there), ("mask by host counts", work.lengths)):
        yield (
            name,
            Case(
                lambda lengths=lengths: ops.sequence_mask(lengths, work.longest, place=place),
                0,
                lambda i, start, rows: (i, np.arange(work.longest)[None] < len(rows)),
            ),
        )
    zeros = hal.zeros((work.count, 256), "float32", place)
    ones = hal.full((work.rows,), 1, "float32", place)
    yield (
        "scatter",
        Case(
            lambda: ops.sequence_scatter(zeros, ids, ones),
            zeros.nbytes + ids.nbytes + ones.nbytes,
            lambda i, start, rows: (i, np.bincount(of(start, rows), minlength=256)[None]),
        ),
    )


def run(session):
    plan = [(key, (pooling, moving, arithmetic, lookups)) for key in WORKLOADS]
    plan.append((TOKENS, (tokens,)))
    with output.Progress("operators", len(plan)) as progress:
        for (profile, width), families in plan:
            progress.step(f"{profile} x{width}")
            work, windows = Workload(session.noise, profile, width), {}
            for place in session.places:
                about = {"place": str(place), "profile": profile, "width": width}
                for family in families:
                    _run_family(session, family, work, place, about, windows)


def _run_family(session, family, work, place, about, windows):
    name = family.__name__
    try:
        for name, case in family(work, place):
            if name not in windows:
                windows[name] = list(windows_of(case, work))
            score = score_of(case, work, place, windows[name], session.rates[place])
            session.add("operators", about | {"op": name} | score)
    except Exception as error:  # in making a case's inputs, which ends its family
        session.add("operators", about | {"op": f"after {name}", "error": repr(error)})


def windows_of(case, work):
    for i in work.sample:
        start, stop = map(int, work.offsets[i : i + 2])
        if start < stop:
            first, rows = case.want(i, start, work.values[start:stop].astype(np.float64))
            rows = rows[: max(1, _COMPARED // rows.shape[1])]
            exact = rows.dtype.kind != "f"
            yield expected.Window(
                int(first), rows.astype(np.float64), *(() if exact else (1e-3, 1e-5))
            )


def score_of(case, work, place, windows, copy_rate):
    written = []

    def check(result):
        expected.verify(expected.reader(result), windows)
        written.append(result.nbytes)

    try:
        seconds = timing.median_seconds(timing.stopwatch(place), case.call, check, patience=0.2)
    except Exception as error:
        return {"error": f"{type(error).__name__}: {error}"}
    traffic = case.read + written[0] + work.offsets.nbytes
    return {"traffic": traffic, "seconds": seconds, "share": traffic / seconds / copy_rate}
