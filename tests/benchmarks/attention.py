"""An attention-pooling step in hal.interop.torch, beside the best way to write it in plain PyTorch.

A step is the softmax of one score a row within each sequence, the sum of the rows under those
weights, and the gradients for scores and rows. Every result is checked against float64.
Peers get their row numbers for free, as hal gets its LoD.
"""

import argparse
import json
import math
import statistics
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.nn import functional

import hal
from hal.cli.grid import workloads

TARGET = 3
SECONDS_EACH = 0.15
ht = hal.interop.torch


@dataclass
class Batch:
    lod: hal.LoD
    offsets: torch.Tensor
    sequences: torch.Tensor  # each row's
    rows: torch.Tensor  # 0, 1, 2, ...
    count: int


def with_hal(batch, x, scores):
    return ht.sequence_pool(x, batch.lod, "sum", weights=ht.sequence_softmax(scores, batch.lod))


def with_hal_unfused(batch, x, scores):
    return ht.sequence_pool(x * ht.sequence_softmax(scores, batch.lod)[:, None], batch.lod, "sum")


# A peer is one way to the weights and one way to the sum. The maximum needs no gradient.
def _softmax(batch, scores, tops):
    powers = (scores - tops.index_select(0, batch.sequences)).exp()
    return powers / index_add(batch, powers).index_select(0, batch.sequences)


def scatter_max(batch, scores):
    tops = scores.new_full((batch.count,), -math.inf)
    return _softmax(
        batch, scores, tops.scatter_reduce_(0, batch.sequences, scores.detach(), "amax")
    )


def segment_max(batch, scores):
    tops = torch.segment_reduce(scores.detach(), "max", offsets=batch.offsets, unsafe=True)
    return _softmax(batch, scores, tops)


def index_add(batch, x):
    return x.new_zeros(batch.count, *x.shape[1:]).index_add_(0, batch.sequences, x)


def scatter_add(batch, x):
    index = batch.sequences[:, None].expand_as(x)
    return x.new_zeros(batch.count, x.shape[1]).scatter_add_(0, index, x)


SUMS = {
    "index_add": lambda batch, x, w: index_add(batch, x * w[:, None]),
    "scatter_add": lambda batch, x, w: scatter_add(batch, x * w[:, None]),
    "segment_reduce": lambda batch, x, w: torch.segment_reduce(
        x * w[:, None], "sum", offsets=batch.offsets, unsafe=True
    ),
    "embedding_bag": lambda batch, x, w: functional.embedding_bag(
        batch.rows, x, batch.offsets, mode="sum", per_sample_weights=w, include_last_offset=True
    ),
}


def peer(softmax, total):
    return lambda batch, x, scores: total(batch, x, softmax(batch, scores))


OURS = {"hal": with_hal, "hal, multiplying in PyTorch": with_hal_unfused}
PEERS = {
    f"{softmax.__name__} + {name}": peer(softmax, total)
    for softmax in (scatter_max, segment_max)
    for name, total in SUMS.items()
}


def step(forward, batch, x, scores, slope):
    out = forward(batch, x, scores)
    return out.detach(), *torch.autograd.grad(out, (x, scores), slope)


def time_ms(run, device):
    """The median time of a step by the wall clock, in runs of several as a training loop has."""

    def lap(steps):
        if device.type == "cuda":
            torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(steps):
            run()
        if device.type == "cuda":
            torch.cuda.synchronize()
        return (time.perf_counter() - start) / steps

    once = lap(1)
    steps = min(int(SECONDS_EACH / 3 / once), 20)
    return 1e3 * (statistics.median(lap(steps) for _ in range(3)) if steps else once)


def measure(device, rows, width):
    lod = hal.LoD([workloads.offsets("skewed", rows)])
    lengths, offsets = (torch.tensor(a, device=device) for a in (lod.lengths(), lod[0]))
    sequences, count = torch.repeat_interleave(lengths), len(lengths)
    batch = Batch(lod, offsets, sequences, torch.arange(rows, device=device), count)
    torch.manual_seed(0)
    x, scores, slope = (
        torch.randn(s, device=device) for s in [(rows, width), rows, (count, width)]
    )
    exact = (x.double().requires_grad_(), scores.double().requires_grad_(), slope.double())
    expected = [t.float() for t in step(PEERS["segment_max + index_add"], batch, *exact)]
    del exact
    inputs = (batch, x.requires_grad_(), scores.requires_grad_(), slope)
    print(f"{rows} rows of {width} float32 in {count} sequences, the longest {lengths.max()}")
    times, failed = {}, []
    for name, forward in (OURS | PEERS).items():
        try:
            results = step(forward, *inputs)
            times[name] = time_ms(lambda forward=forward: step(forward, *inputs), device)
            print(f"  {name:32}{times[name]:10.3f} ms")
            # Last, so that a peer with more rounding error still competes.
            torch.testing.assert_close(results, expected, rtol=1e-3, atol=1e-4)
        except Exception as error:  # the others still count
            failed.append(name)
            print(f"  {name:32}failed: {error!r:.300}")
    best = min((times[name] for name in PEERS if name in times), default=math.nan)
    speedup = best / times.get("hal", math.nan)
    verdict = f" (the target is {TARGET})" if device.type == "cuda" else ""
    print(f"  hal is {speedup:.2f} times as fast as the best plain version{verdict}", flush=True)
    return {"rows": rows, "width": width, "ms": times, "failed": failed, "speedup": speedup}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--elements", type=int, help="default: 2**27 on a GPU, else 2**20")
    parser.add_argument("--widths", type=int, nargs="+", default=[16, 64, 256])
    parser.add_argument("--out", type=Path, help="a JSON file for the results")
    args = parser.parse_args()
    device = torch.device(args.device)
    elements = args.elements or (1 << 27 if device.type == "cuda" else 1 << 20)
    results = [measure(device, elements // width, width) for width in args.widths]
    if args.out:
        args.out.write_text(json.dumps(results, indent=1))
    return int(any(name in result["failed"] for result in results for name in OURS))


if __name__ == "__main__":
    sys.exit(main())
