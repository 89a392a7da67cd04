"""Other libraries' ways to compute the grid's cells.

A peer takes a cell's `Inputs` and returns the call to time, so its index arrays are free.
"""

import functools
import os
import warnings
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch.nn.functional import embedding_bag

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # JAX would take most of the GPU
warnings.filterwarnings("ignore", "Sparse ")  # PyTorch calls its CSR tensors beta


class Inputs:
    """A workload on a PyTorch device. Each index array is made when a peer first asks for it."""

    def __init__(self, work, data):
        self.work, self.count, self.rows, self.width = work, work.count, work.rows, work.width
        self.device = data.device
        self.x = data[: work.rows * work.width].view(work.rows, work.width)
        self.pooled = self.x[: work.count]

    @cached_property
    def offsets(self):
        return torch.from_numpy(self.work.offsets).to(self.device)

    @cached_property
    def lengths(self):
        return self.offsets.diff()

    @cached_property
    def ids(self):
        """Each row's sequence."""
        return torch.repeat_interleave(self.lengths, output_size=self.rows)

    @cached_property
    def ids32(self):
        return self.ids.int()

    @cached_property
    def row_numbers(self):
        return torch.arange(self.rows, dtype=torch.int32, device=self.device)

    @cached_property
    def padded_rows(self):
        """Each row's position among the padded rows."""
        return self.row_numbers + (self.ids * self.work.longest - self.offsets[self.ids])

    def full(self, rows, value):
        return torch.full((rows, self.width), value, dtype=self.x.dtype, device=self.device)


class Peer(NamedTuple):
    name: str
    prepare: Callable
    devices: tuple = ("cpu", "cuda")
    serial: bool = False  # on a GPU, one thread walks a whole sequence
    compiles: bool = False
    width: int | None = None  # the only one that it takes


def segment_reduce(mode):
    def prepare(v):
        offsets = v.offsets
        return lambda: torch.segment_reduce(v.x, mode, offsets=offsets, unsafe=True)

    return Peer("torch.segment_reduce", prepare, serial=True)


def cub(mode):
    """PyTorch hands one-dimensional data to cub::DeviceSegmentedReduce."""

    def prepare(v):
        flat, offsets = v.x.view(-1), v.offsets
        return lambda: torch.segment_reduce(flat, mode, offsets=offsets, unsafe=True)

    return Peer("CUB segmented reduce", prepare, ("cuda",), width=1)


def bag(mode):
    def prepare(v):
        numbers, offsets = v.row_numbers, v.offsets.int()
        return lambda: embedding_bag(numbers, v.x, offsets, mode=mode, include_last_offset=True)

    return Peer("torch embedding_bag", prepare, serial=True)


def index_add(v):
    ids = v.ids
    return lambda: v.full(v.count, 0).index_add_(0, ids, v.x)


def scatter_max(v):
    ids = v.ids[:, None].expand_as(v.x)
    return lambda: v.full(v.count, -np.inf).scatter_reduce_(0, ids, v.x, "amax")


def torch_csr(v):
    ones = torch.ones(v.rows, device=v.device)
    matrix = torch.sparse_csr_tensor(
        v.offsets.int(), v.row_numbers, ones, (v.count, v.rows), check_invariants=False
    )
    x = v.x.view(-1) if v.width == 1 else v.x
    return lambda: matrix @ x


def scipy_csr(v):
    from scipy.sparse import csr_array

    parts = np.ones(v.rows, np.float32), v.row_numbers.numpy(), v.offsets.int().numpy()
    matrix = csr_array(parts, shape=(v.count, v.rows))
    return lambda: matrix @ v.work.values


def reduceat(ufunc):
    def prepare(v):
        starts, empty = v.work.offsets[:-1], (v.lengths == 0).numpy()

        def call():
            out = ufunc.reduceat(v.work.values, starts)
            out[empty] = 0
            return out

        return call

    return Peer("numpy reduceat", prepare, ("cpu",))


def softmax_by_scatter(x, ids, count):
    top = x.new_full((count, x.shape[1]), -np.inf)
    top.scatter_reduce_(0, ids[:, None].expand_as(x), x, "amax")
    weights = (x - top.index_select(0, ids)).exp_()
    return weights.div_(torch.zeros_like(top).index_add_(0, ids, weights).index_select(0, ids))


def softmax_by_segments(flat):
    def prepare(v):
        x, ids = v.x.view(-1) if flat else v.x, v.ids32
        reduce = functools.partial(torch.segment_reduce, offsets=v.offsets, unsafe=True)

        def call():
            weights = (x - reduce(x, "max").index_select(0, ids)).exp_()
            return weights.div_(reduce(weights, "sum").index_select(0, ids))

        return call

    return prepare


def numpy_softmax(v):
    x, starts, lengths = v.work.values, v.work.offsets[:-1], v.lengths.numpy()

    def call():
        weights = x - np.maximum.reduceat(x, starts).repeat(lengths, 0)
        np.exp(weights, out=weights)
        weights /= np.add.reduceat(weights, starts).repeat(lengths, 0)
        return weights

    return call


def repeat_interleave(v):
    return functools.partial(v.pooled.repeat_interleave, v.lengths, 0, output_size=v.rows)


def select_rows(x, ids):
    return x.index_select(0, ids)


def jagged_to_padded(v):
    pad = torch.ops.aten._jagged_to_padded_dense_forward
    return functools.partial(pad, v.x, [v.offsets], [v.work.longest], 0.0)


def index_copy(v):
    positions = v.padded_rows
    return lambda: v.full(v.count * v.work.longest, 0).index_copy_(0, positions, v.x)


def numpy_pad(v):
    positions = v.padded_rows.numpy()

    def call():
        out = np.zeros((v.count * v.work.longest, v.width), np.float32)
        out[positions] = v.work.values
        return out

    return call


def pad_by_gather(x, offsets, steps):
    rows = offsets[:-1, None] + steps
    return torch.where((rows < offsets[1:, None])[..., None], x[rows.clamp(max=len(x) - 1)], 0)


def inductor(function, arguments):
    """Compiled for any size, as it would be for training; compiling each cell takes minutes."""
    compiled = functools.cache(lambda: torch.compile(function, dynamic=True))

    def prepare(v):
        # Detached, or the compiler would also guard on the buffer that each view comes from.
        given = [a.detach() if torch.is_tensor(a) else a for a in arguments(v)]
        return functools.partial(compiled(), *given)

    return Peer("torch.compile", prepare, ("cuda",), compiles=True)


@functools.cache
def _jitted(op):
    import jax
    from jax import numpy as jnp

    def cell(x, index, size):
        if op == "expand_as":
            return x.at[index].get(indices_are_sorted=True, mode="promise_in_bounds")
        if op == "pad":
            rows = index[:-1, None] + jnp.arange(size)
            return jnp.where((rows < index[1:, None])[..., None], x.at[rows].get(mode="clip"), 0)
        segments = {"segment_ids": index, "num_segments": size, "indices_are_sorted": True}
        if op != "softmax":
            return getattr(jax.ops, f"segment_{op}")(x, **segments)
        weights = jnp.exp(x - jax.ops.segment_max(x, **segments)[index])
        return weights / jax.ops.segment_sum(weights, **segments)[index]

    return jax.jit(cell, static_argnums=2)


def jax_jit(op):
    def prepare(v):
        from jax.dlpack import from_dlpack

        x = v.pooled if op == "expand_as" else v.x
        index, size = (v.offsets.int(), v.work.longest) if op == "pad" else (v.ids32, v.count)
        return functools.partial(_jitted(op), from_dlpack(x), from_dlpack(index), size)

    return Peer("jax.jit", prepare, ("cuda",), compiles=True)


def _eager(function, arguments):
    return lambda v: functools.partial(function, *arguments(v))


PEERS = {
    "sum": [
        segment_reduce("sum"),
        cub("sum"),
        bag("sum"),
        Peer("torch index_add_", index_add),
        Peer("torch CSR product", torch_csr),  # cuSPARSE, on a GPU
        Peer("scipy CSR product", scipy_csr, ("cpu",)),
        reduceat(np.add),
        jax_jit("sum"),
    ],
    "max": [
        segment_reduce("max"),
        cub("max"),
        bag("max"),
        Peer("torch scatter_reduce_", scatter_max),
        reduceat(np.maximum),
        jax_jit("max"),
    ],
    "softmax": [
        Peer("torch.segment_reduce", softmax_by_segments(flat=False), serial=True),
        Peer("CUB segmented reduce", softmax_by_segments(flat=True), ("cuda",), width=1),
        Peer("torch scatter_reduce_", _eager(softmax_by_scatter, lambda v: (v.x, v.ids, v.count))),
        Peer("numpy reduceat", numpy_softmax, ("cpu",)),
        jax_jit("softmax"),
        inductor(softmax_by_scatter, lambda v: (v.x, v.ids, v.count)),
    ],
    "expand_as": [
        Peer("torch repeat_interleave", repeat_interleave),
        Peer("torch index_select", _eager(select_rows, lambda v: (v.pooled, v.ids32))),
        Peer(
            "numpy repeat",
            _eager(np.repeat, lambda v: (v.pooled.numpy(), v.lengths.numpy(), 0)),
            ("cpu",),
        ),
        jax_jit("expand_as"),
        inductor(select_rows, lambda v: (v.pooled, v.ids32)),
    ],
    "pad": [
        Peer("torch jagged_to_padded", jagged_to_padded),
        Peer("torch index_copy_", index_copy),
        Peer("numpy assignment", numpy_pad, ("cpu",)),
        jax_jit("pad"),
        inductor(
            pad_by_gather, lambda v: (v.x, v.offsets, torch.arange(v.work.longest, device=v.device))
        ),
    ],
}
