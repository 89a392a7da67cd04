"""Single calls of hal.interop.torch beside PyTorch's, on fresh batches. training.py runs this."""

import time
from functools import partial
from statistics import median

import numpy as np
import torch
import torch.nn.functional as F
from steps import DEVICE, GPU, offsets, randn, rng, row_ids, wait


def measure(batch, variants, turns, repeats=1):
    """Milliseconds for each variant, and whether the tensors that they return agree."""
    first = batch()
    answers = [run(*first) for name, run in variants.items() if not name.startswith("floor")]
    agree = all(
        (a - b).norm() <= 1e-4 * b.norm()
        for got in answers
        for a, b in zip(got, answers[0], strict=True)
    )
    del answers, first
    times = {name: [] for name in variants}
    for _ in range(3 + turns):
        batches = [batch() for _ in range(repeats)]
        for name, run in variants.items():
            wait()
            start = time.perf_counter()
            for data in batches:
                run(*data)
            wait()
            times[name].append((time.perf_counter() - start) / repeats)
    return {name: 1e3 * median(t[3:]) for name, t in times.items()}, agree


class Nothing(torch.autograd.Function):
    """Allocates a result and the gradients: the least that an operator in Python costs."""

    @staticmethod
    def forward(ctx, shape, *inputs):
        ctx.save_for_backward(*inputs)
        return inputs[0].new_empty(shape)

    @staticmethod
    def backward(ctx, grad):
        return None, *map(torch.empty_like, ctx.saved_tensors)


def attention(ht, in_a_row=1, count=256, width=64):
    """Softmax and weighted sum, forward and backward. The best peer is given its row numbers."""

    def batch():
        n = rng.integers(1, 60, count)
        x, scores = randn(n.sum(), width).requires_grad_(), randn(n.sum()).requires_grad_()
        return x, scores, offsets(n), row_ids(n), randn(count, width)

    def plain(x, scores, off, owner):
        tops = scores.new_full((count,), -torch.inf)
        tops.scatter_reduce_(0, owner, scores.detach(), "amax")
        powers = (scores - tops.index_select(0, owner)).exp()
        totals = scores.new_zeros(count).index_add_(0, owner, powers)
        weights = powers / totals.index_select(0, owner)
        return x.new_zeros(count, width).index_add_(0, owner, x * weights[:, None])

    def from_offsets(x, scores, off, owner):
        return plain(x, scores, off, torch.repeat_interleave(off.diff(), output_size=len(x)))

    def ours(x, scores, off, owner):
        return ht.sequence_pool(x, off, "sum", weights=ht.sequence_softmax(scores, off))

    def floor(x, scores, off, owner):
        return Nothing.apply((count, width), x, Nothing.apply(scores.shape, scores))

    def step(forward, x, scores, off, owner, grad):
        out = forward(x, scores, off, owner)
        return out, *torch.autograd.grad(out, (x, scores), grad)

    # No variant follows its like, which would leave it the caches warm.
    variants = {"PyTorch": plain, "hal": ours, "PyTorch from offsets": from_offsets, "floor": floor}
    steps = {name: partial(step, f) for name, f in variants.items()}
    return measure(batch, steps, 300 // in_a_row, in_a_row)


def bags(ht, count=65_536, length=20, rows=10_000_000, width=128):
    """A lookup in a large table, its sparse gradient, and a step of SGD."""
    table, off = randn(rows, width).requires_grad_(), offsets(np.full(count, length))
    optimiser, grad = torch.optim.SGD([table], 0, foreach=False), randn(count, width)
    spread = torch.empty(count * length, width, device=DEVICE)

    def step(forward, ids):
        optimiser.zero_grad()
        (out := forward(ids)).backward(grad)
        optimiser.step()
        return out, table.grad._values()

    def floor(ids):
        table.grad = torch.sparse_coo_tensor(ids[None], spread, table.shape, check_invariants=False)
        optimiser.step()

    def plain(ids):
        return F.embedding_bag(ids, table, off[:-1], mode="sum", sparse=True)

    def ours(ids):
        return ht.embedding_pool(table, ids, off, "sum", defer_check=True, sparse=True)

    variants = {"EmbeddingBag": partial(step, plain), "hal": partial(step, ours)}
    variants["floor (SGD alone)"] = floor
    return measure(lambda: [torch.randint(rows, (count * length,), device=DEVICE)], variants, 10)


def unsorted(ht, mode, rows=16_000_000, count=600_000, width=64):
    x = randn(rows, width)

    def plain(ids):
        out = x.new_zeros(count, width)
        if mode == "sum":
            return [out.index_add_(0, ids, x)]
        return [out.scatter_reduce_(0, ids[:, None].expand_as(x), x, "amax", include_self=False)]

    variants = {"index_add_" if mode == "sum" else "scatter_reduce_": plain}
    variants["hal"] = lambda ids: [ht.scatter_pool(x, ids, count, mode)]
    variants["floor (one pass)"] = lambda ids: x.sum()
    return measure(lambda: [torch.randint(count, (rows,), device=DEVICE)], variants, 7)


def tiny_pool(ht, count=8, width=8):
    """Forward and backward."""

    def batch():
        n = rng.integers(1, 8, count)
        return randn(n.sum(), width).requires_grad_(), offsets(n), randn(count, width)

    def step(forward, x, off, grad):
        out = forward(x, off)
        return out, *torch.autograd.grad(out, x, grad)

    variants = {
        "segment_reduce": lambda x, off: torch.segment_reduce(x, "sum", offsets=off),
        "hal": lambda x, off: ht.sequence_pool(x, off, "sum"),
        "floor": lambda x, off: Nothing.apply((count, width), x),
    }
    return measure(batch, {name: partial(step, f) for name, f in variants.items()}, 50, 20)


JOBS = {"tiny pool": (tiny_pool, 0.5)}
if GPU:
    JOBS = {
        "softmax and weighted sum": (attention, 1.7),
        "the same, ten in a row": (partial(attention, in_a_row=10), 1.7),
        "bags in a large table": (bags, 1.1),
        "unsorted sum": (partial(unsorted, mode="sum"), 2.5),
        "unsorted max": (partial(unsorted, mode="max"), 2.5),
    }


def scores(ht, chosen):
    for label, (job, goal) in JOBS.items():
        if chosen(label):
            yield label, *job(ht), goal
