"""Other ways to scan, select and pair. Ids and starts that follow from the offsets are free.

A peer takes the operator's name, a `scanning.Job` and its values in PyTorch. It gives a call, and
`read(result, i)`: the rows of the result's sequence i.
"""

import ctypes
import functools
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import torch

from hal.data.indices import offsets_of


def _listed(result, i):
    return result[i].to_numpy()


def _flat(result, i):
    values, offsets = result
    rows = values[offsets[i] : offsets[i + 1]]
    return rows.cpu().numpy() if torch.is_tensor(rows) else rows


def awkward(op, job, data):
    import awkward as ak

    work = job.work
    if op == "pairs":
        lists = ak.unflatten(work.values[: job.paired.sum(), 0], job.paired)
        return lambda: ak.argcombinations(lists, 2)["1"], _listed
    lists, mask = (ak.unflatten(flat, work.lengths) for flat in (work.values[:, 0], job.mask))
    key = {"filter": mask, "head": np.s_[:, : job.n], "tail": np.s_[:, -job.n :], "select": job.ids}
    return lambda: ak.to_packed(lists[key[op]]), _listed  # or the rows would not be copied


def polars(op, job, data):
    import polars as pl
    import pyarrow as pa

    work = job.work
    lists = pl.from_arrow(pa.LargeListArray.from_arrays(work.offsets, work.values[:, 0]))
    if op == "select":
        ids = pl.Series(job.ids, dtype=pl.get_index_type())
        return lambda: lists.gather(ids), _listed
    column = pl.col("x").list
    query = {
        "scan": column.eval(pl.element().cum_sum()),
        "filter": column.filter(pl.element() > 0),
        "head": column.head(job.n),
        "tail": column.tail(job.n),
    }[op]
    # Its list functions use one thread for a column.
    cuts = work.offsets.searchsorted(np.linspace(0, work.rows, 4 * pl.thread_pool_size() + 1))
    pieces = [lists[a:b] for a, b in zip(cuts[:-1], [*cuts[1:-1], work.count], strict=True)]
    plan = pl.concat([piece.to_frame("x").lazy().select(query) for piece in pieces])
    return lambda: plan.collect()["x"], _listed


def polars_flat(op, job, data):
    """A filter of the flat column by a mask of bits, and NumPy's count of what stays."""
    import polars as pl

    values, mask = pl.Series(job.work.values[:, 0]), pl.Series(job.mask)
    return lambda: (values.filter(mask).to_numpy(), _kept_offsets(job)), _flat


def _kept_offsets(job):
    counts = np.add.reduceat(job.mask.view(np.uint8), job.work.offsets[:-1], dtype=np.int32)
    return offsets_of(counts * (job.work.lengths > 0))


def numpy(op, job, data):
    work = job.work
    values, starts, lengths = work.values[:, 0], work.offsets[:-1], work.lengths

    def scan():
        """Of all rows, less that before each sequence. In float32 this loses digits."""
        sums = values.cumsum()
        sums -= np.where(starts > 0, sums[starts - 1], 0).repeat(lengths)
        return sums, work.offsets

    def ranges(firsts, counts):
        edges = offsets_of(counts)
        return values[(firsts - edges[:-1]).repeat(counts) + np.arange(edges[-1])], edges

    def pairs():
        """From a table of the pairs of each length."""
        tables = [np.triu_indices(n, 1) for n in range(job.paired.max() + 1)]
        sizes = np.array([len(first) for first, _ in tables])
        counts = sizes[job.paired]
        edges = offsets_of(counts)
        picks = (offsets_of(sizes)[job.paired] - edges[:-1]).repeat(counts) + np.arange(edges[-1])
        members = [np.concatenate(side)[picks] for side in zip(*tables, strict=True)]
        return members[1], edges

    calls = {
        "scan": scan,
        "filter": lambda: (values.compress(job.mask), _kept_offsets(job)),
        "head": lambda: ranges(starts, lengths.clip(max=job.n)),
        "tail": lambda: ranges(starts + (lengths - job.n).clip(0), lengths.clip(max=job.n)),
        "select": lambda: ranges(starts[job.ids], lengths[job.ids]),
        "pairs": pairs,
    }
    return calls[op], _flat


def pytorch(op, job, data):
    work = job.work
    offsets = torch.from_numpy(work.offsets).to(data.device)
    mask, ids = data > 0, torch.repeat_interleave(offsets.diff()).int()

    def scan():
        sums = data.cumsum(0)
        before = torch.where(offsets > 0, sums[offsets - 1], 0)
        return sums.sub_(before.index_select(0, ids)), work.offsets

    def keep():
        counts = mask.cumsum(0, dtype=torch.int32)
        return data[mask], torch.where(offsets > 0, counts[offsets - 1], 0)

    return scan if op == "scan" else keep, _flat


def selection_floor(job, data):
    """Less than any selection does: find each sequence, read one row of it, and fill the result."""
    starts = torch.from_numpy(job.work.offsets.clip(max=len(data) - 1)).to(data.device).int()
    ids = torch.from_numpy(job.ids).to(data.device)
    return lambda: (data.index_select(0, starts.index_select(0, ids)), torch.zeros_like(data))


@functools.cache
def cub_library(architecture):
    source = Path(__file__).with_name("scan_by_key.cu")
    with tempfile.TemporaryDirectory() as folder:
        options = ["-O3", f"-arch={architecture}", "-shared", "-Xcompiler", "-fPIC"]
        subprocess.run(["nvcc", *options, source, "-o", f"{folder}/scan.so"], check=True)
        function = ctypes.CDLL(f"{folder}/scan.so").sum_by_key
    function.argtypes = [*[ctypes.c_void_p] * 5, ctypes.c_int, ctypes.c_void_p]
    return function


def cub(op, job, data):
    work, size = job.work, ctypes.c_size_t()
    function = cub_library("sm_{}{}".format(*torch.cuda.get_device_capability()))
    ids = torch.repeat_interleave(torch.from_numpy(work.lengths).to(data.device)).int()

    def call(scratch):
        out, stream = torch.empty_like(data), torch.cuda.current_stream().cuda_stream
        pointers = [tensor.data_ptr() for tensor in (ids, data, out)]
        if error := function(scratch, ctypes.byref(size), *pointers, work.rows, stream):
            raise RuntimeError(f"CUDA error {error}")
        return out, work.offsets

    call(None)
    scratch = torch.empty(size.value, dtype=torch.uint8, device=data.device)
    return lambda: call(scratch.data_ptr()), _flat


_MOVING = {"Awkward": awkward, "Polars": polars, "NumPy": numpy}
PEERS = {
    "cpu": {
        "scan": {"Polars": polars, "NumPy": numpy, "PyTorch": pytorch},
        "filter": {**_MOVING, "Polars, flat": polars_flat, "PyTorch": pytorch},
        **dict.fromkeys(["head", "tail", "select"], _MOVING),
        "pairs": {"Awkward": awkward, "NumPy": numpy},
    },
    "cuda": {"scan": {"CUB scan by key": cub, "PyTorch": pytorch}, "filter": {"PyTorch": pytorch}},
}
