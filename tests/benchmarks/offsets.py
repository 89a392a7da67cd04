"""Time and peak memory of work on offsets, at 1 and 10 million sequences.

    python tests/benchmarks/offsets.py [--sequences 1000000]

Each is timed on a fresh LoD, and again on the same one, which shows what is cached. Rows have
width 0, so no kernel runs. It fails if ten times the sequences cost far more than ten times.
"""

import argparse
import ctypes
import sys
import time
import tracemalloc
from types import SimpleNamespace

import numpy as np

import hal
from hal import ops

# Per sequence, from the small size to the large. Time gets room for leaving the caches.
MOST_TIME_GROWTH, MOST_MEMORY_GROWTH = 3.0, 1.2
NOISE_SECONDS, NOISE_BYTES = 1e-3, 1 << 20
M_MMAP_THRESHOLD = -3

WORK = {
    "LoD": lambda x, d: hal.LoD(d.offsets),
    "LoD.from_lengths": lambda x, d: hal.LoD.from_lengths([d.lengths]),
    "LoD.from_row_ids": lambda x, d: hal.LoD.from_row_ids(d.row_ids, len(d.lengths)),
    "lengths": lambda x, d: x.lod.lengths(),
    "hash": lambda x, d: hash(x.lod),
    "t[i:j]": lambda x, d: x[1:],
    "split, concatenate": lambda x, d: hal.concatenate(x.split(8)),
    "sequence_pad, unpad": lambda x, d: ops.sequence_unpad(ops.sequence_pad(x), x.lod),
    "sequence_expand": lambda x, d: ops.sequence_expand(x, d.ones),
    "sequence_slice": lambda x, d: ops.sequence_slice(x, d.zeros, d.lengths),
    "sequence_concat": lambda x, d: ops.sequence_concat([x, x]),
    "sequence_to_batch": lambda x, d: ops.sequence_to_batch(x),
}


def make_data(count):
    lengths = np.random.default_rng(0).integers(0, 5, count)
    return SimpleNamespace(
        lengths=lengths,
        offsets=[np.arange(0, count + 1, 10), np.append(0, lengths.cumsum())],
        row_ids=np.repeat(np.arange(count), lengths),
        ones=np.ones(count, np.int64),
        zeros=np.zeros(count, np.int64),
    )


def measure(work, data):
    """The best seconds on a fresh LoD and on a used one, and the peak bytes."""

    def fresh():
        return hal.empty((len(data.row_ids), 0), "float32", "cpu").with_lod(data.offsets)

    def seconds(x):
        start = time.perf_counter()
        work(x, data)
        return time.perf_counter() - start

    first, again = np.min([(seconds(x := fresh()), seconds(x)) for _ in range(3)], axis=0)
    x = fresh()
    hal.Place("cpu").allocator.release()  # or a long LoD would take cached memory, unseen
    tracemalloc.start()
    work(x, data)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return first, again, peak


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--sequences", type=int, default=1_000_000, help="the smaller size")
    count = max(parser.parse_args().sequences // 10, 1) * 10
    if sys.platform == "linux":
        # glibc recycles blocks up to 32 MiB, so only the large size would pay for fresh pages.
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 1 << 20)
    small, large, status = make_data(count), make_data(10 * count), 0
    print(f"{'':<20}{f'{count:,} sequences':>30}{f'{10 * count:,} sequences':>30}")
    print(f"{'':<20}" + f"{'ms':>10}{'again':>10}{'MiB':>10}" * 2)
    for name, work in WORK.items():
        a, b = measure(work, small), measure(work, large)
        linear = (
            b[0] <= 10 * MOST_TIME_GROWTH * (a[0] + NOISE_SECONDS)
            and b[2] <= 10 * MOST_MEMORY_GROWTH * a[2] + NOISE_BYTES
        )
        status |= not linear
        cells = (f"{t * 1e3:10.1f}{u * 1e3:10.1f}{peak / 2**20:10.1f}" for t, u, peak in (a, b))
        print(f"{name:<20}{''.join(cells)}{'' if linear else '  NOT LINEAR'}", flush=True)
    return status


if __name__ == "__main__":
    sys.exit(main())
