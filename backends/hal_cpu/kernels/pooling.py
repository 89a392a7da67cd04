"""One row for each sequence, and the gradient of that."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from hal.plugin import Context, Tensor
from hal_cpu.kernels import reduction
from hal_cpu.kernels.ids import Ids
from hal_cpu.kernels.softmax import merge_exponentials, sum_exponentials
from hal_cpu.kernels.strips import Block, Spot, State
from hal_cpu.kernels.walk import Reduction
from hal_cpu.simd import Buffer, Value, choose, constant, log, maximum, minimum, where

# Sums are divided by the length to this power, in halves.
_DIVISORS = {"sum": 0, "sqrt": 1, "mean": 2}
_AHEAD_BYTES = 4096  # of a table's rows, that are prefetched


class _Args(NamedTuple):
    x: Any
    ids: Ids | None
    weights: Any
    option: Any  # of a sum, its divisor; of an extreme, whether it is the greatest
    pad: Any
    index: Any
    out: Any


def sequence_pool(
    context: Context,
    x: Tensor,
    offsets: Tensor,
    mode: str,
    pad: Any,
    index: Tensor | None,
    out: Tensor,
) -> None:
    args = _Args(x, None, None, _DIVISORS.get(mode, mode == "max"), pad, index, out)
    reduction.run(context, _POOLS[mode], args, offsets, x.shape[0], x)


def embedding_pool(
    context: Context,
    table: Tensor,
    ids: Tensor,
    weights: Tensor | None,
    offsets: Tensor,
    mode: str,
    index: Tensor | None,
    out: Tensor,
) -> None:
    checked, option = Ids.below(table.shape[0], ids), _DIVISORS.get(mode, True)
    args = _Args(table, checked, weights, option, out.dtype.type(0), index, out)
    reduction.run(context, _POOLS[mode], args, offsets, ids.size, table, packed=False)
    checked.check(ids)


class _Pool(Reduction):
    writes_rows = False

    def __init__(self, args: _Args) -> None:
        self.args = args
        self.out = args.out
        self.dtype = args.out.dtype
        # Rows from all over a table are best read side by side, in blocks.
        self.folds_once = len(self.state_dtypes) == 1 and args.ids is None

    def result(self, state: State, length: Value) -> Value:
        return state[0]

    def read(self, spot: Spot) -> Value:
        x: Buffer = self.args.x
        ids, weights = self.args.ids, self.args.weights
        if ids is None:
            return spot.read(x).to(self.dtype)
        layout = spot.layout
        ahead = constant(min(_AHEAD_BYTES // (layout.lanes * x.stored.itemsize), 32))
        later = ids.peek(spot.row + minimum(ahead, layout.block_rows))
        x.prefetch(later * layout.width + spot.column, layout.lanes)
        values = x.load(ids.at(spot.row) * layout.width + spot.column, layout.lanes)
        if weights is not None:
            values *= weights[spot.row]
        return values.to(self.dtype)

    def conclude(self, state: State, own: Spot, start: Value, length: Value) -> State:
        own.write(self.out, where(length > 0, self.result(state, length), self.args.pad))
        return ()


class _Sum(_Pool):
    most_lanes = 64

    @property
    def state_dtypes(self) -> tuple[Any, ...]:
        return (self.dtype,)

    def reduce(self, block: Block) -> State:
        return (block.sum(self.read, self.dtype),)

    def result(self, state: State, length: Value) -> Value:
        return _divide(state[0], length, self.args.option) if self.dtype.kind == "f" else state[0]


def _divide(total: Value, length: Value, divisor: Value) -> Value:
    def divided() -> Value:
        count = length.to(total.dtype)
        scale: Value = choose(divisor.equals(_DIVISORS["mean"]), lambda: count, count.sqrt)
        return total / scale

    return choose(divisor > 0, divided, lambda: total)  # type: ignore[no-any-return]


class _Extreme(_Pool):
    """The maximum or minimum. For the index, a second look finds the first row that has it."""

    def __init__(self, args: _Args) -> None:
        self.index = args.index
        super().__init__(args)

    @property
    def state_dtypes(self) -> tuple[Any, ...]:
        return (self.dtype,) if self.index is None else (self.dtype, np.dtype(np.int64))

    def reduce(self, block: Block) -> State:
        if self.dtype.kind == "f":
            low, high = -np.inf, np.inf
        else:
            low, high = np.iinfo(self.dtype).min, np.iinfo(self.dtype).max
        unit = constant(low if self.args.option else high, self.dtype)
        best = block.fold(self.read, self._better, unit)
        if self.index is None:
            return (best,)
        nowhere = constant(np.iinfo(np.int32).max, np.int32)

        def winners(spot: Spot) -> Value:
            values = self.read(spot)
            wins = values.equals(spot.spread(best)) | values.is_nan()
            return where(wins, spot.rows_from(block.top), nowhere)

        later = self.args.x if self.args.ids is None else None
        return best, block.fold(winners, minimum, nowhere, later).to(np.int64) + block.top

    def merge(self, earlier: State, later: State) -> State:
        old, new = earlier[0], later[0]
        holds = (old >= new if self.args.option else old <= new) | old.is_nan()
        return tuple(where(holds, a, b) for a, b in zip(earlier, later, strict=True))

    def conclude(self, state: State, own: Spot, start: Value, length: Value) -> State:
        if self.index is not None:
            own.write(self.index, where(length > 0, state[1], -1))
        return super().conclude(state, own, start, length)

    def restrict(self, size: Value) -> None:
        self.index = self.index and self.index.until(size)

    def _better(self, new: Value, old: Value) -> Value:
        return _or_nan((maximum if self.args.option else minimum)(new, old), new)


def _or_nan(value: Value, other: Value) -> Value:
    """`value`, or NaN where `other` is. A comparison's all-ones is a NaN, so this is one `or`."""
    if value.dtype.kind != "f":
        return value
    bits = value.view(f"i{value.dtype.itemsize}")
    return where(other.is_nan(), -1, bits).view(value.dtype)


class _LogSumExp(_Pool):
    @property
    def state_dtypes(self) -> tuple[Any, ...]:
        return self.dtype, self.dtype

    def reduce(self, block: Block) -> State:
        return sum_exponentials(block, self.args.x, lambda a, b: _or_nan(maximum(a, b), a))

    def merge(self, earlier: State, later: State) -> State:
        return merge_exponentials(earlier, later)

    def result(self, state: State, length: Value) -> Value:
        peak, total = state
        return where(peak.equals(np.inf), peak, where(total.equals(0), -np.inf, peak + log(total)))


_POOLS: dict[str, type[_Pool]] = {
    **dict.fromkeys(_DIVISORS, _Sum),
    "max": _Extreme,
    "min": _Extreme,
    "logsumexp": _LogSumExp,
}


class _GradArgs(NamedTuple):
    grad: Any
    mode: str
    option: Any  # the divisor; or for one end, whether it is the last
    saved: Any
    out: Any


def sequence_pool_grad(
    context: Context, grad: Tensor, offsets: Tensor, mode: str, saved: Tensor | None, out: Tensor
) -> None:
    option = _DIVISORS.get(mode, int(mode == "last"))
    mode = "divide" if mode in _DIVISORS else "end" if mode in ("first", "last") else mode
    args = _GradArgs(grad, mode, option, saved, out)
    reduction.run(context, _Spread, args, offsets, out.shape[0], out)


class _Spread(Reduction):
    def __init__(self, args: _GradArgs) -> None:
        self.args = args
        self.out = args.out

    def conclude(self, state: State, own: Spot, start: Value, length: Value) -> State:
        _, mode, option, saved, _ = self.args
        grad = own.read(self.args.grad)
        if mode == "divide":
            return (_divide(grad, length, option),)
        if mode == "end":
            return grad, (start + (length - 1) * option).repeat(grad.lanes)
        return (grad, own.read(saved)) if mode == "index" else (grad,)

    def row(self, concluded: State, spot: Spot) -> Value:
        grad, *chosen = map(spot.spread, concluded)
        if chosen:
            return where(spot.rows_from(constant(0), np.int64).equals(chosen[0]), grad, 0)
        return spot.read(self.args.saved) * grad if self.args.mode == "scale" else grad
