"""Each optional kernel, called directly. Small calls of the operators would not reach them all."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import pytest
from numpy.typing import NDArray

import hal
from hal import ir
from hal.discovery import table
from hal.kernels import catalog, dispatch
from hal.testing.suite.base import Base

Array = NDArray[Any]


class Out:
    """Among a sample's arguments, one that the kernel must fill with `values`."""

    def __init__(self, values: Any, dtype: Any = np.int64, pinned: bool = False) -> None:
        self.values, self.pinned = np.asarray(values, dtype), pinned


def _offsets(lengths: Any) -> Array:
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


def samples() -> dict[str, list[tuple[Any, ...]]]:
    """The arguments of some calls of each kernel. Floats are whole, so every order is exact."""
    draw = np.random.default_rng(0).integers
    lengths = np.array([0, 3, 0, 1, 700, *draw(0, 9, 300), 0])
    offsets, count, rows = _offsets(lengths), len(lengths), int(lengths.sum())
    owner, ids = np.arange(count).repeat(lengths), draw(0, 7, rows, np.int32)
    shapes = ((rows, 3), (rows,), (count, 3), (count, 7), (6, 2))
    x, weights, grad, cells, taps = (draw(-4, 5, shape).astype("f4") for shape in shapes)

    def added(start: Array, where: Any, values: Array) -> Out:
        np.add.at(total := start.copy(), where, values)
        return Out(total, "f4")

    previous = np.roll(x, 1, axis=0) * (np.arange(rows) > offsets[owner])[:, None]
    skips = draw(0, lengths + 1)
    cuts = np.stack([draw(0, lengths - skips + 1), skips]).astype("u2")
    repeats = draw(0, 4, count).astype("u1")
    firsts, repeated = offsets[:-1].repeat(repeats), _offsets(lengths.repeat(repeats))
    kept = (ids != 1) & (ids != 5)
    bits = np.append(kept, np.zeros(32 - rows % 32, bool)).reshape(-1, 32)
    marks = np.packbits(bits, axis=1, bitorder="little").view("<u4")[:, 0]
    before, left = _offsets(bits.sum(1)), np.bincount(owner[kept], minlength=count)
    marking = (ids, np.array([1, 5], ids.dtype), offsets, Out(marks, "u4"), Out(before))
    gradients = Out((x * grad[owner]).sum(1), "f4"), Out(weights[:, None] * grad[owner], "f4")
    pooled = added(0 * grad, owner, x[ids] * weights[:, None]).values
    order, groups = ids.argsort(kind="stable"), _offsets(np.bincount(ids))
    heads, counts = draw(-4, 5, x.shape).astype("f4"), np.bincount(owner[ids != 5], None, count)
    scale = ((ids != 5) / np.maximum(counts, 1)[owner])[:, None]  # of a mean without the id 5
    mean, d_rows = (offsets, counts, heads, "mean"), grad[owner] * heads * scale
    by_id = Out(ids), Out(grad[owner] * x[ids] * scale, "f4"), Out(d_rows, "f4")
    winners = np.array([[(ids == i).argmax()] * 3 for i in range(7)])
    means = added(0 * grad, owner, x[ids] * heads * scale)
    maxima = Out(winners), Out(np.zeros((7, 3)), "f4")
    backwards = x[np.argsort(-owner, kind="stable")]
    with_last = np.insert(x, offsets[1:], grad, axis=0)
    steps = (
        ir.Step("row", np.dtype(np.int64)),
        ir.Step("load", x.dtype, (0,), ir.Load(0, 3, ir.Columns.all(3))),
        ir.Step("mul", x.dtype, (1, 1)),
    )
    square = ir.Formula(3, steps, x.dtype, (x.dtype,), 0), (), x
    squares = added(0 * grad, owner, x * x)
    return {
        "weighted_pool": [(x, ids, heads, offsets, counts, "mean", 5, np.float32(0), means)],
        "pool_formula": [(squares, None, offsets, rows, "sum", np.float32(0), None, *square)],
        "count_kept": [(ids, offsets, 5, Out(counts))],
        "spread_rows": [
            (grad, *mean, x, ids, rows, 5, *by_id),
            (grad, None, None, weights, "sum", x, owner, None, -1, None, *gradients),
        ],
        "spread_groups": [(grad, *mean, 5, order, groups, added(0 * x[:7], ids, d_rows))],
        "pool_groups": [(0 * x, order, groups, "max", np.float32(0), None, *maxima)],
        "route_rows": [(x[:7], winners, added(0 * x, winners[:, 0], x[:7]))],
        "embedding_pool_mixed": [(x.astype("f2"), ids, weights, offsets, "sum", Out(pooled, "f2"))],
        "check_offsets": [
            (
                np.array([0, 3, 2, 4]),
                "offsets",
                4,
                4,
                1,
                Out([2, 2, 3], pinned=True),
                Out([0, 4, 4, 4]),
            ),
        ],
        "sum_by_id": [
            (x, ids, None, "sum", added(0 * x[:7], ids, x)),
            (grad, ids, offsets, "sum", added(0 * x[:7], ids, grad[owner])),
            (
                (grad * lengths[:, None]).astype("f4"),
                ids,
                offsets,
                "mean",
                added(0 * x[:7], ids, grad[owner]),
            ),
        ],
        "scatter_cells": [(cells, ids, weights, offsets, added(cells, (owner, ids), weights))],
        "convolve": [(x, offsets, -1, taps, Out(np.hstack([previous, x]) @ taps, "f4"))],
        "weighted_sum": [(x, weights, offsets, added(0 * grad, owner, x * weights[:, None]))],
        "weighted_sum_grad": [(x, weights, grad, owner, *gradients)],
        "try_copy_rows": [
            (x, _offsets(lengths[::-1]), offsets[-2::-1].copy(), Out(backwards, "f4"))
        ],
        "join_rows": [(x, offsets, grad, offsets + np.arange(count + 1), Out(with_last, "f4"))],
        "mask_rows": [(cuts[0], np.int16(1), Out(np.arange(6) < cuts[0, :, None], "i2"))],
        "slice_offsets": [(cuts, offsets, Out(offsets[:-1] + skips), Out(_offsets(cuts[0])))],
        "expand_offsets": [
            (repeats[None], None, None, Out(_offsets(repeats))),
            (repeats[None], offsets, Out(firsts), Out(repeated)),
        ],
        "mark_kept": [
            (*marking, t and Out(left, t), Out(_offsets(left))) for t in ("u2", "i8", None)
        ],
        "keep_marked": [(ids, marks, before, Out(ids[kept], ids.dtype))],
    }


class OptionalKernels(Base):
    def _implementation(self, place: hal.Place, name: str, dtype: Any = None) -> Callable[..., Any]:
        if kernel := table.find(catalog.BY_NAME[name].key, place.backend, dtype, None):
            return kernel.task.function
        raise hal.UnsupportedError(f"{place} does without it")

    @pytest.mark.parametrize("name", samples())
    def test_optional_kernel_follows_its_signature(self, place: hal.Place, name: str) -> None:
        def upload(arg: Any) -> Any:
            if isinstance(arg, Out):
                return hal.full(
                    arg.values.shape, 77, arg.values.dtype, place.pinned if arg.pinned else place
                )
            return hal.tensor(arg, place=place) if isinstance(arg, np.ndarray) else arg

        with self.optional(place, f"the kernel {name}"):
            for args in samples()[name]:
                dtype = getattr(args[0], "values", args[0]).dtype
                self._implementation(place, name, dtype)
                if catalog.BY_NAME[name].arithmetic and dtype not in place.info.dtypes:
                    raise hal.UnsupportedError(f"{place} does not compute in {dtype}")
                there = [upload(arg) for arg in args]
                dispatch.run(place.context, name, tuple(there))
                for arg, got in zip(args, there, strict=True):
                    if isinstance(arg, Out):
                        np.testing.assert_allclose(got.numpy(), arg.values, 0, 1e-3)

    def test_python_kernel_runs_once_for_each_item(self, place: hal.Place) -> None:
        def item(i: int, x: Any, y: Any, by: int) -> None:
            x[i] += (i - 150) // by + math.floor(math.sqrt(y[-1 - i]))

        with self.optional(place, "the kernel compile_function"):
            if not place.is_host:
                self._implementation(place, "compile_function")
            expected, y = np.ones(400, "i4"), np.arange(400, dtype="f4") + 0.5
            x = hal.tensor(expected, place=place)
            kernel = hal.kernels.compile(item, "item", place)
            kernel.launch(301, x[3:], hal.tensor(y, place=place), -7)
            for i in range(301):
                item(i, expected[3:], y, -7)
            np.testing.assert_array_equal(x.numpy(), expected)

    def test_the_hosts_helpers_follow_their_signatures(self) -> None:
        """Any place uses the CPU's, which a plugin may have replaced."""
        host, counts, skips = hal.Place("cpu"), np.array([2, 0, 9]), np.array([1, 1, 0])
        narrow, kept = np.empty((2, 3), "u1"), np.empty(3, "u1")
        narrow_counts = self._implementation(host, "narrow_counts")
        facts = narrow_counts(host.context, counts, skips, _offsets([3, 0, 8]), narrow, kept)
        assert tuple(facts) == (9, 11, 2)
        assert (narrow.tolist(), kept.tolist()) == ([[2, 0, 9], [1, 1, 0]], [2, 0, 9])
        copy_offsets, copied = self._implementation(host, "copy_offsets"), np.ones(4, "i8")
        assert copy_offsets(host.context, np.array([0, 3, 3, 11], "i4"), copied, kept) == 8
        assert (copied.tolist(), kept.tolist()) == ([0, 3, 3, 11], [3, 0, 8])
        assert copy_offsets(host.context, np.array([0, 3, 2, 11]), copied, None) >= 2**63
        source, target = np.arange(1000).astype("u1"), np.zeros(1000, "u1")
        self._implementation(host, "streaming_copy")(host.context)(target[3:-2], source[5:])
        assert target.tolist() == [0, 0, 0, *source[5:], 0, 0]
