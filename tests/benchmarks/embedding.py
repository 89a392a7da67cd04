"""embedding_pool beside PyTorch's embedding_bag, on a table of a million rows."""

import functools

import numpy as np
from session import with_peers

import hal
from hal.cli.grid import expected, timing
from hal.cli.grid.workloads import Noise, Workload

TABLE_ROWS = 1_000_000
PROFILES, WIDTHS = ("short", "skewed"), (64, 128)


def run(session):
    table_rows = min(TABLE_ROWS, session.nbytes // 32)  # smaller only in a trial with --mib
    needed = table_rows * max(WIDTHS) * 4
    noise = session.noise if session.nbytes >= needed else Noise(needed)
    for width in WIDTHS:
        values = noise.values[: table_rows * width].reshape(table_rows, width)
        for profile in PROFILES:
            work = Workload(session.noise, profile, width)  # as many ids as the grid has rows
            ids = np.random.default_rng(0).integers(0, table_rows, work.rows)
            windows = [
                _window(i, values[ids[slice(*work.offsets[i : i + 2])]]) for i in work.sample
            ]
            traffic = (work.rows + work.count) * work.row_bytes + ids.nbytes + work.offsets.nbytes
            peers = {}
            if rivals := session.rivals:
                prepare = functools.partial(_bag, rivals.device, values, ids, work.offsets)
                peers["torch embedding_bag"] = rivals.time(prepare, windows)
            for place in session.places:
                table = noise.on(place)[: values.size].reshape(values.shape)
                seconds = _time(table, hal.tensor(ids, work.lod, place), windows)
                score = {"place": str(place), "op": "sum", "profile": profile, "width": width}
                score |= {"seconds": seconds, "share": traffic / seconds / session.rates[place]}
                session.add("embedding", with_peers(score, peers))


def _window(i, rows):
    if len(rows):
        return expected.sum_window(i, rows)
    return expected.Window(i, np.zeros((1, rows.shape[1])))


def _time(table, ids, windows):
    return timing.median_seconds(
        timing.stopwatch(table.place),
        lambda: hal.ops.embedding_pool(table, ids, "sum"),
        lambda result: expected.verify(expected.reader(result), windows),
    )


def _bag(device, *arrays):
    import torch

    table, ids, offsets = (torch.from_numpy(array).to(device) for array in arrays)
    bag = torch.nn.functional.embedding_bag
    return lambda: bag(ids, table, offsets, mode="sum", include_last_offset=True)
