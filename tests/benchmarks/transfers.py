"""Copies, overlap and the cost of a call, beside PyTorch, CuPy and pyopencl in the same run.

    python tests/benchmarks/transfers.py [--places cuda:0,opencl:0] [--mib 512]

The targets hold for GPUs. Without one, it runs small on the places that there are.
"""

import argparse
import importlib.util
import sys
import time
import traceback
from dataclasses import dataclass, field
from functools import partial

import numpy as np

import hal
from hal import settings

ROUNDS = 7
OVERLAP_STEPS = 40


def seconds(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def best_times(calls, rounds=ROUNDS):
    """The least time of each call. They take turns, so that a slow spell hits all alike."""
    times = [{name: seconds(call) for name, call in calls.items()} for _ in range(rounds)]
    return {name: min(each[name] for each in times) for name in calls}


@dataclass
class Report:
    judged: bool
    missed: list = field(default_factory=list)

    def row(self, name, value, unit, peers=None, ratio=None, least=None, most=None):
        """One line. `ratio` is (what it is a ratio to, its value)."""
        line = f"  {name:<30}{value:>8.2f} {unit:<5}"
        line += f"{', '.join(f'{k} {v:.2f}' for k, v in (peers or {}).items()):<34}"
        if ratio is not None:
            line += f"{ratio[1]:>6.2f} x {ratio[0]:<14}"
        if self.judged and ratio is not None and (least or most):
            met = ratio[1] >= least if least else ratio[1] <= most
            line += f"{'>=' if least else '<='} {least or most:<5}{'met' if met else 'MISSED'}"
            self.missed += [] if met else [name]
        print(line.rstrip(), flush=True)


def hal_copies(place, source):
    device = hal.tensor(source, place=place)
    pinned = hal.tensor(source, place=place.pinned)
    existing = source.copy()
    pinned.numpy(out=existing)

    def copy(target, values):
        target.copy_from(values)
        place.context.synchronize()

    return {
        "pinned up": partial(copy, device, pinned),
        "pinned down": partial(copy, pinned, device),
        "array up": partial(copy, device, source),
        "array down": device.numpy,
        "existing down": partial(device.numpy, out=existing),
    }


def torch_copies(place, source):
    import torch

    array = torch.from_numpy(source)
    device, pinned, existing = array.to(f"cuda:{place.index}"), array.pin_memory(), array.clone()

    def copy(target, values):
        target.copy_(values, non_blocking=True)
        torch.cuda.synchronize(device.device)

    return {
        "pinned up": partial(copy, device, pinned),
        "pinned down": partial(copy, pinned, device),
        "array up": partial(copy, device, array),
        "array down": device.cpu,
        "existing down": partial(copy, existing, device),
    }


def cupy_copies(place, source):
    import cupy
    import cupyx

    cupy.cuda.Device(place.index).use()
    device, existing = cupy.asarray(source), source.copy()
    pinned = cupyx.empty_like_pinned(source)
    pinned[...] = source

    def upload(values):
        device.set(values)
        cupy.cuda.get_current_stream().synchronize()

    return {
        "pinned up": partial(upload, pinned),
        "pinned down": partial(device.get, out=pinned),
        "array up": partial(upload, source),
        "array down": device.get,
        "existing down": partial(device.get, out=existing),
    }


def pyopencl_copies(place, source):
    import pyopencl as cl
    import pyopencl.array

    context = cl.Context(hal.empty(1, "uint8", place).native().context.devices[:1])
    queue = cl.CommandQueue(context)
    device, existing = pyopencl.array.to_device(queue, source), source.copy()
    staging = cl.Buffer(context, cl.mem_flags.ALLOC_HOST_PTR, source.nbytes)
    access = cl.map_flags.READ | cl.map_flags.WRITE
    pinned, _ = cl.enqueue_map_buffer(queue, staging, access, 0, source.shape, source.dtype)
    pinned[...] = source
    return {
        "pinned up": partial(device.set, pinned),
        "pinned down": partial(device.get, ary=pinned),
        "array up": partial(device.set, source),
        "array down": device.get,
        "existing down": partial(device.get, ary=existing),
    }


PEERS = {
    "cuda": {"torch": torch_copies, "cupy": cupy_copies},
    "rocm": {"torch": torch_copies, "cupy": cupy_copies},
    "opencl": {"pyopencl": pyopencl_copies},
}


def copies(report, place, nbytes):
    source = np.arange(nbytes // 4, dtype=np.uint32)
    ours = hal_copies(place, source)
    place.context.synchronize()
    hal.Place("cpu").allocator.release()
    first = nbytes / seconds(ours["array down"]) / 1e9
    peers = {
        name: make(place, source)
        for name, make in PEERS.get(place.backend, {}).items()
        if importlib.util.find_spec(name)
    }

    def rates(kind, peer_rounds):
        theirs = {name: calls[kind] for name, calls in peers.items()}
        if peer_rounds == ROUNDS:
            times = best_times({"hal": ours[kind], **theirs})
        else:
            times = best_times({"hal": ours[kind]}) | best_times(theirs, peer_rounds)
        found = {name: nbytes / each / 1e9 for name, each in times.items()}
        return found.pop("hal"), found

    pinned = {}
    for way in ("up", "down"):
        pinned[way], theirs = rates(f"pinned {way}", ROUNDS)
        ratio = ("best peer", pinned[way] / max(theirs.values())) if theirs else None
        report.row(f"pinned {way}load", pinned[way], "GB/s", theirs, ratio, least=0.97)
    # An ordinary array passes through one copy on the host, which a busy host makes the limit.
    target, parts = source.copy(), settings.thread_count()
    pairs = list(zip(np.array_split(target, parts), np.array_split(source, parts), strict=True))
    on_host = partial(hal.plugin.parallel_for, parts, lambda i: np.copyto(*pairs[i]))
    rate = nbytes / best_times({"host": on_host})["host"] / 1e9
    report.row("a host copy on all threads", rate, "GB/s", None, ("pinned", rate / pinned["up"]))
    rate, theirs = rates("array up", 2)
    if "pyopencl" in theirs:
        ratio, least = ("pyopencl", rate / theirs["pyopencl"]), 3
    else:
        ratio, least = ("pinned", rate / pinned["up"]), 0.7
    report.row("upload from an array", rate, "GB/s", theirs, ratio, least=least)
    rate, theirs = rates("array down", 2)
    report.row("t.numpy()", rate, "GB/s", theirs, ("pinned", rate / pinned["down"]), least=0.6)
    report.row("t.numpy(), first call", first, "GB/s", None, ("pinned", first / pinned["down"]))
    rate, theirs = rates("existing down", 2)
    report.row("t.numpy(out=existing)", rate, "GB/s", theirs, ("pinned", rate / pinned["down"]))
    assert np.array_equal(ours["array down"](), source), "the copies changed the values"


def microseconds(calls, count):
    """The time of one call, from loops of `count` that each end with their `finish()`."""

    def loop(call, finish):
        for _ in range(count):
            call()
        finish()

    times = best_times({name: partial(loop, *pair) for name, pair in calls.items()})
    return {name: each / count * 1e6 for name, each in times.items()}


def small_calls(report, place, nbytes):
    rows, offsets = np.ones((256, 16), np.float32), np.arange(0, 257, 8)
    x = hal.tensor(rows, [offsets], place)
    finish = place.context.synchronize
    empty = {"hal": (lambda: hal.empty((256, 16), "float32", place), finish)}
    pool = {"hal": (lambda: hal.ops.sequence_pool(x, "sum"), finish)}
    if importlib.util.find_spec("torch"):
        import torch

        on_gpu = place.info.kind == "gpu" and torch.cuda.is_available()
        where, float32 = torch.device("cuda:0" if on_gpu else "cpu"), torch.float32
        finish = torch.cuda.synchronize if on_gpu else torch.cpu.synchronize
        values, bounds = torch.from_numpy(rows).to(where), torch.from_numpy(offsets).to(where)
        empty["torch"] = (lambda: torch.empty((256, 16), dtype=float32, device=where), finish)
        pool["torch"] = (lambda: torch.segment_reduce(values, "sum", offsets=bounds), finish)
    for name, calls, count, most in (
        ("hal.empty and its release", empty, 10_000, 1.5),
        ("sequence_pool, 256 x 16", pool, 2_000, 1),
    ):
        theirs = microseconds(calls, count if report.judged else count // 10)
        ours = theirs.pop("hal")
        ratio = ("torch", ours / theirs["torch"]) if theirs else None
        report.row(name, ours, "us", theirs, ratio, most=most)


def overlap(report, place, nbytes):
    """A double-buffered loop as a user writes it: two contexts, and no events."""
    shape = (nbytes // 16,)
    batch = hal.full(shape, 1, "float32", place.pinned)
    buffers = [batch.to(place).copy() for _ in range(2)]
    total = hal.zeros(shape, "float32", place)
    copier, worker = hal.Context(place), hal.Context(place)

    def loop(uploads, additions, fresh=False, steps=OVERLAP_STEPS):
        for step in range(steps):
            buffer = buffers[step % 2]
            with copier:
                if fresh:
                    buffer = batch.to(place)
                elif uploads:
                    buffer.copy_from(batch)
            with worker:
                for _ in range(additions):
                    hal.ops.add(total, buffer, out=total)
        copier.synchronize()
        worker.synchronize()

    # Halves of one length are the hardest case: without overlap the ratio is 2.
    trial = {"up": partial(loop, True, 0, steps=4), "add": partial(loop, False, 8, steps=4)}
    times = best_times(trial, 2)
    additions = max(round(8 * times["up"] / times["add"]), 1)
    loops = {
        "uploads": partial(loop, True, 0),
        "compute": partial(loop, False, additions),
        "two buffers": partial(loop, True, additions),
        "new tensors": partial(loop, True, additions, fresh=True),
    }
    times = {name: each * 1e3 for name, each in best_times(loops, 3).items()}
    halves = {name: times.pop(name) for name in ("uploads", "compute")}
    for name, both in times.items():
        ratio = ("longer half", both / max(halves.values()))
        report.row(f"overlap, {name}", both, "ms", halves, ratio, most=1.15)
    copier.close()
    worker.close()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--places", help="comma-separated; by default every GPU")
    parser.add_argument("--mib", type=int, help="the size of a copy: 512 on a GPU, else 16")
    options = parser.parse_args()
    if options.places:
        places = [hal.Place(name) for name in options.places.split(",")]
    else:
        places = [p for p in hal.places() if p.info.kind == "gpu"] or hal.places()
    problems = []
    for place in places:
        report = Report(judged=place.info.kind == "gpu")
        mib = options.mib or (512 if report.judged else 16)
        print(f"{place} ({place.info.name}), {mib} MiB")
        for part in (copies, small_calls, overlap):
            try:
                part(report, place, mib << 20)
            except Exception:  # the other parts still tell something
                traceback.print_exc()
                report.missed.append(f"{part.__name__} failed")
            place.allocator.release()
        problems += [f"{place}: {name}" for name in report.missed]
    if problems:
        sys.exit("Missed: " + "; ".join(problems))


if __name__ == "__main__":
    main()
