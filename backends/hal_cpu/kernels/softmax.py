"""Softmax and its gradient."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from hal.plugin import Context, Tensor
from hal_cpu import simd
from hal_cpu.kernels import reduction
from hal_cpu.kernels.strips import Block, Spot, State
from hal_cpu.kernels.walk import Reduction
from hal_cpu.simd import Buffer, Value, constant, exp, maximum, where


class _Args(NamedTuple):
    x: Any
    grad: Any
    log: bool
    out: Any


def sequence_softmax(context: Context, x: Tensor, offsets: Tensor, log: bool, out: Tensor) -> None:
    reduction.run(context, _Softmax, _Args(x, None, bool(log), out), offsets, x.shape[0], x)


def sequence_softmax_grad(
    context: Context, y: Tensor, grad: Tensor, offsets: Tensor, log: bool, out: Tensor
) -> None:
    reduction.run(context, _Gradient, _Args(y, grad, bool(log), out), offsets, y.shape[0], y)


def sum_exponentials(
    block: Block, x: Buffer, greater: Callable[[Value, Value], Value] = maximum
) -> State:
    """The peak, and the sum of `exp(x - peak)`. A peak is never -inf, so all -inf sums to 0."""
    peak = block.fold(lambda spot: spot.read(x), greater, constant(np.finfo(x.dtype).min, x.dtype))
    return peak, block.sum(lambda spot: spot.keep(_exponential(x, spot, peak)), x.dtype, prefetch=x)


def _exponential(x: Buffer, spot: Spot, peak: Value) -> Value:
    return exp(spot.read(x) - spot.spread(peak), x.stored)


def merge_exponentials(earlier: State, later: State) -> State:
    rises = (later[0] > earlier[0]) | later[0].is_nan()
    (peak, total), (lower, rest) = (
        [where(rises, a, b) for a, b in zip(*pair, strict=True)]
        for pair in ((later, earlier), (earlier, later))
    )
    return peak, rest.multiply_add(exp(lower - peak), total)


class _Softmax(Reduction):
    def __init__(self, args: _Args) -> None:
        self.x, _, self.log, self.out = args
        self.keeps = not self.log

    @property
    def state_dtypes(self) -> tuple[Any, ...]:
        return self.x.dtype, self.x.dtype

    def reduce(self, block: Block) -> State:
        return sum_exponentials(block, self.x)

    def merge(self, earlier: State, later: State) -> State:
        return merge_exponentials(earlier, later)

    def conclude(self, state: State, own: Spot, start: Value, length: Value) -> State:
        one = constant(1, self.x.dtype)
        total = maximum(one, state[1])  # the peak adds 1, unless all is -inf
        return state[0], simd.log(total) if self.log else one / total

    def row(self, concluded: State, spot: Spot) -> Value:
        peak, scale = map(spot.spread, concluded)
        if self.log:
            return spot.read(self.x) - peak - scale
        result = spot.recall(lambda: _exponential(self.x, spot, peak)) * scale
        return simd.narrow_inexact(result, self.out.stored)


class _Gradient(Reduction):
    folds_once = True

    def __init__(self, args: _Args) -> None:
        self.y, self.grad, self.log, self.out = args

    @property
    def state_dtypes(self) -> tuple[Any, ...]:
        return (self.y.dtype,)

    def reduce(self, block: Block) -> State:
        def term(spot: Spot) -> Value:
            grad = spot.read(self.grad)
            return grad if self.log else grad * spot.read(self.y)

        return (block.sum(term, self.y.dtype),)

    def row(self, concluded: State, spot: Spot) -> Value:
        y, grad, total = spot.read(self.y), spot.read(self.grad), spot.spread(concluded[0])
        if self.log:
            return grad - exp(y, may_overflow=True) * total
        return y * (grad - total)
