"""The branches, loops and variables of a compiled kernel."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from llvmlite import ir

from hal_cpu.simd.values import Target, Value, as_value


def on_stack(item: Any) -> Any:
    builder = Target.builder
    with builder.goto_entry_block():
        return builder.alloca(item)


class Variable:
    def __init__(self, first: Value | int) -> None:
        first = as_value(first)
        self._slots = first.each(lambda part: on_stack(part.type))
        self.value = first

    @property
    def value(self) -> Value:
        return self._slots.each(Target.builder.load)

    @value.setter
    def value(self, value: Value) -> None:
        value.each(Target.builder.store, self._slots)


def when(condition: Value, likely: bool | None = None) -> AbstractContextManager[Any]:
    return Target.builder.if_then(condition.ir, likely)  # type: ignore[no-any-return]


def choose(
    condition: Value, then: Callable[[], Any], otherwise: Callable[[], Any], likely: bool = False
) -> Any:
    """Run one of two branches. Both give a Value, which is the result, or both nothing."""
    builder, results = Target.builder, []
    with builder.if_else(condition.ir, likely or None) as branches:
        for branch, body in zip(branches, (then, otherwise), strict=True):
            with branch:
                results.append((body(), builder.block))
    (first, second), blocks = zip(*results, strict=True)

    def join(*parts: Any) -> Any:
        joined = builder.phi(parts[0].type)
        for part, block in zip(parts, blocks, strict=True):
            joined.add_incoming(part, block)
        return joined

    return None if first is None else first.each(join, second)


def loop(
    start: Value | int, stop: Value | int, step: Value | int = 1, once: bool = False
) -> Iterator[Value]:
    """`range` for a positive step.

    With `once` the body runs at least once, which spares the branch on an empty range.
    """
    builder = Target.builder
    start = as_value(start)
    body, after = builder.append_basic_block(), builder.append_basic_block()
    before = builder.block
    if once:
        builder.branch(body)
    else:
        builder.cbranch((start < stop).ir, body, after)
    builder.position_at_end(body)
    counter = start.each(lambda part: builder.phi(part.type))
    counter.ir.add_incoming(start.ir, before)
    yield counter
    following = counter + step
    counter.ir.add_incoming(following.ir, builder.block)
    builder.cbranch((following < stop).ir, body, after).set_metadata("llvm.loop", _as_written())
    builder.position_at_end(after)


def loop_while(condition: Callable[[], Value]) -> Iterator[None]:
    builder = Target.builder
    test, body, after = (builder.append_basic_block() for _ in range(3))
    builder.branch(test)
    builder.position_at_end(test)
    builder.cbranch(condition().ir, body, after)
    builder.position_at_end(body)
    yield
    builder.branch(test)
    builder.position_at_end(after)


def _as_written() -> Any:
    """A note that keeps LLVM from unrolling a loop: that costs compile time and branch misses."""
    module = Target.builder.module
    hints = [
        module.add_metadata([f"llvm.loop.{h}"]) for h in ("disable_nonforced", "unroll.disable")
    ]
    note = ir.MDValue(module, hints, str(len(module.metadata)))
    note.operands = (note, *hints)  # LLVM wants it to name itself first
    return note
