"""The programs of `hal.plugin.ir` as vector code."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np

from hal.plugin import ir
from hal_cpu import simd
from hal_cpu.kernels.strips import Block, Cursor, State
from hal_cpu.kernels.walk import Reduction
from hal_cpu.simd import Buffer, Value, constant, maximum, minimum, where

Known = dict[Any, Value]


def _or_nan(choose: Callable[[Value, Value], Value], new: Value, old: Value) -> Value:
    """`choose` keeps an old NaN. A comparison's all-ones is a NaN, so a new one costs one `or`."""
    value = choose(new, old)
    if value.dtype.kind != "f":
        return value
    return where(new.is_nan(), -1, value.view(f"i{value.dtype.itemsize}")).view(value.dtype)


def _log(x: Value) -> Value:
    return where(x.equals(np.inf), x, where(x.equals(0), -np.inf, simd.log(x)))


OPERATIONS: dict[str, Callable[..., Value]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "xor", "lt", "le")},
    "quotient": Value.quotient,
    "div": operator.truediv,
    "and": operator.and_,
    "or": operator.or_,
    "shl": operator.lshift,
    "shr": operator.rshift,
    "eq": Value.equals,
    "ne": Value.differs,
    "where": where,
    "max": partial(_or_nan, maximum),
    "min": partial(_or_nan, minimum),
    "quick_max": maximum,
    "quick_min": minimum,
    "quick_div": operator.truediv,
    "quick_inverse": lambda x: constant(1, x.dtype) / x,
    "sqrt": Value.sqrt,
    "log": _log,
}


def parts(prefix: str, state: State) -> Known:
    return {f"{prefix}{i}": part for i, part in enumerate(state)}


def value_of(expr: ir.Expr, known: Known, stored: Any = None, overflows: bool = True) -> Value:
    """`exp` is only as exact as the dtype `stored` needs."""

    def step(expr: ir.Expr, *args: Value) -> Value:
        if expr.op == "constant":
            return constant(expr.detail, expr.dtype)
        if expr.op in ("astype", "view"):
            return (args[0].to if expr.op == "astype" else args[0].view)(expr.dtype)
        if expr.op == "exp":
            return simd.exp(args[0], stored, overflows)
        return OPERATIONS[expr.op](*args)

    return ir.evaluate(expr, known, step)


class Folding(Reduction):
    """Reduces the rows of `x` as a program says."""

    overflows = True
    """Whether `exp` of +inf must be that, and not NaN."""

    def __init__(self, program: ir.Program, x: Buffer, out: Buffer) -> None:
        self.program, self.x, self.out = program, x, out
        self.state_dtypes, self.folds_once = program.state_dtypes, program.simple
        self.upcoming: Buffer | None = x  # what is prefetched, a block ahead

    def read(self, cursor: Cursor) -> Value:
        return cursor.read(self.x)

    def value(self, expr: ir.Expr, known: Known, stored: Any = None) -> Value:
        return value_of(expr, known, stored, self.overflows)

    def per_row(
        self, expr: ir.Expr, fixed: Iterable[tuple[ir.Expr, Value]], cursor: Cursor, **inputs: Value
    ) -> Value:
        """`expr` at a cursor, given the values of its invariants for each column."""
        known = {e.key: cursor.spread(value) for e, value in fixed}
        if "x" in expr.inputs:
            known["x"] = self.read(cursor)
        return self.value(expr, known | inputs, self.x.stored).repeat(cursor.layout.lanes)

    def reduce(self, block: Block) -> State:
        known: Known = {"top": block.top, "size": (block.bottom - block.top).to(np.int32)}
        if any("some" in part.inputs for part in self.program.lift):
            known["some"] = block.first(self.read)
        for folds in self.program.looks:
            known |= zip(folds, self._look(folds, block, known), strict=True)
        return tuple(self.value(e, known).repeat(block.layout.columns) for e in self.program.lift)

    def _look(self, folds: list[ir.Expr], block: Block, known: Known) -> State:
        exprs, last = [fold.args[0] for fold in folds], folds is self.program.looks[-1]
        fixed = [(part, self.value(part, known)) for part in ir.invariants(exprs)]

        def terms(cursor: Cursor) -> State:
            position = cursor.rows_from(block.top)
            values = [self.per_row(expr, fixed, cursor, position=position) for expr in exprs]
            if last:
                cursor.keep(values[-1])
            return tuple(values)

        units = tuple(self.value(fold.args[1], known) for fold in folds)
        ahead = None if self.program.simple else self.upcoming
        return block.fold(terms, [OPERATIONS[fold.detail] for fold in folds], units, ahead)

    def merge(self, earlier: State, later: State) -> State:
        known = parts("a", earlier) | parts("b", later)
        return tuple(self.value(e, known) for e in self.program.combine(p.dtype for p in earlier))
