"""Forward and backward passes that repeat recorded launches, where the guards of one hold.

A small step is bound by the host, and an operator's ordinary way takes several times as long as
its launches. So a kind of call that comes again is recorded, for any number of rows.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch

from hal.data.lod import LoD, from_levels, innermost
from hal.data.snapshots import Snapshot
from hal.data.tensor import Tensor
from hal.discovery.table import replays
from hal.interop.torch import recorder
from hal.interop.torch.alarms import alarms, quiet
from hal.interop.torch.bindings import PARTS, TENSOR, Binding
from hal.interop.torch.internals import untraced
from hal.interop.torch.streams import Stream, calling, poll, unchecked
from hal.memory.span import outline
from hal.queues.observers import observers
from hal.runtime.place import Place
from hal.symbols import Size, UnrecordableError

_MOST_KEYS, _MOST_VARIANTS = 4096, 8

_FORWARD = """
def forward(ctx, {names}):
    try:
        known_ = replays.get(key_ := (name, ctx is None, {key}), ())
    except Exception:
        return ordinary(ctx, {names})
    if unchecked or not quiet(alarms.used):
        poll()
    if not observers:
        for replay_ in known_:
            out_ = replay_(ctx, {names})
            if out_ is not None:
                return out_
    return missed(key_, ctx, {names})
"""


class _Variants(list[Callable[..., Any]]):
    misses = 0


def _missed(
    name: str, key: Any, ordinary: Callable[[], Any], record: Callable[[], Any], patience: int
) -> Any:
    """Call `ordinary`, and perhaps `record`: ever more rarely, if that does not seem to help."""
    token = calling.set(name)
    try:
        out = ordinary()
    finally:
        calling.reset(token)
    if observers:
        return out
    if len(replays) > _MOST_KEYS:
        replays.clear()
    known = replays.setdefault(key, _Variants())
    count = known.misses = known.misses + 1
    if count > patience and (count < _MOST_VARIANTS or count.bit_count() == 1):
        if replay := record():
            known[:] = replay, *known[: _MOST_VARIANTS - 1]
        else:
            known.misses = max(count, _MOST_VARIANTS)
    return out


def forward_of(binding: Binding, ordinary: Callable[..., Any]) -> Callable[..., Any]:
    """What does the work of `ordinary(ctx, *arguments)`, where `ctx` may be None."""
    name, kinds, first = binding.name, binding.kinds, binding.first
    if kinds[first] == PARTS:
        return ordinary
    position = list(kinds).index(first)
    varying = [i for i, kind in enumerate(kinds.values()) if kind.startswith("SymInt")]

    def missed(key: Any, ctx: Any, *args: Any) -> Any:
        def dry_run(script: recorder.Script, *stand_ins: Any) -> Any:
            noted = None if ctx is None else _Noted()
            out = ordinary(noted, *stand_ins)
            if noted is not None:
                _remember(script, noted)
            return out

        return _missed(
            name,
            key,
            lambda: ordinary(ctx, *args),
            lambda: recorder.record(name, args[position], args, varying, [], dry_run),
            patience=1,
        )

    # The guards decide: the key only keeps apart what would crowd a list.
    key = [f"{first}.get_device(), {first}.dtype, {first}.stride(0)"]
    key += [n if k in ("str", "bool") else f"type({n})" for n, k in kinds.items() if k != TENSOR]
    scope: dict[str, Any] = {**_SCOPE, "name": name, "ordinary": ordinary, "missed": missed}
    source = _FORWARD.format(names=", ".join(kinds), key=", ".join(key))
    exec(compile(source, f"<replays of {name}>", "exec"), scope)
    return untraced(scope["forward"])  # type: ignore[no-any-return]


def backward_of(
    name: str, direct: Callable[..., Any], is_watched: Callable[[Any], Any], seen: Any
) -> Any:
    """What calls `seen(ctx, *grads)` if `is_watched(grad)`, and else does the work of `direct`."""

    def backward(ctx: Any, *grads: Any) -> Any:
        watched, replayed = is_watched(grads[0]), getattr(ctx, "replayed", None)
        if replayed is None:
            token = calling.set(name)
            try:
                return (seen if watched else direct)(ctx, *grads)
            finally:
                calling.reset(token)
        memory, needs = replayed[0], ctx.needs_input_grad
        args = (*replayed[1], *(ctx.saved_tensors if memory.saved else ()), *grads)
        if watched:
            return memory.call(seen, needs, args)
        if unchecked or not quiet(alarms.used):
            poll()
        if not observers:
            for replay in replays.get((memory, needs), ()):
                out = replay(None, *args)
                if out is not None:
                    return out
        return missed(memory, needs, grads[0], args)

    def missed(memory: _Memory, needs: Any, grad: Any, args: Any) -> Any:
        def dry_run(script: recorder.Script, *stand_ins: Any) -> Any:
            return memory.call(direct, needs, stand_ins)

        gaps = range(len(memory.gaps))
        return _missed(
            name,
            (memory, needs),
            lambda: memory.call(direct, needs, args),
            lambda: recorder.record(name, grad, args, gaps, gaps, dry_run),
            patience=0,
        )

    return untraced(backward)


class _Noted(SimpleNamespace):
    """The `ctx` of a dry run."""

    saved_tensors: Sequence[Any] = ()

    def save_for_backward(self, *tensors: Any) -> None:
        self.saved_tensors = tensors


class _Memory:
    """What a forward pass leaves in `ctx`, with gaps for its sizes and offsets."""

    def __init__(self, fields: dict[str, Any], gaps: list[Any], saved: int) -> None:
        self.fields, self.gaps, self.saved = fields, gaps, saved

    def call(self, backward: Callable[..., Any], needs: Any, args: Sequence[Any]) -> Any:
        """`args` are the gaps' values, the saved tensors, and the gradients."""
        start = len(self.gaps)
        values = dict(zip(map(id, self.gaps), args, strict=False))

        def fill(gap: Any) -> Any:
            value = values[id(gap)]
            if isinstance(value, torch.Tensor):  # a snapshot
                rows, offsets = _mapped(gap.rows, fill), Stream.of(value).lend(value)
                value = values[id(gap)] = from_levels([Snapshot(offsets, rows, lasting=False)])
            return value

        ctx = SimpleNamespace(**_mapped(self.fields, fill), needs_input_grad=needs)
        ctx.saved_tensors = args[start : start + self.saved]
        return backward(ctx, *args[start + self.saved :])


def _remember(script: recorder.Script, ctx: _Noted) -> None:
    """End the replay with what its backward pass needs."""
    saved, fields = ctx.saved_tensors, vars(ctx)
    fields.pop("saved_tensors", None)
    gaps: dict[int, tuple[Any, Any]] = {}

    def note(gap: Any) -> Any:
        if id(gap) not in gaps:
            gaps[id(gap)] = gap, gap
            if type(gap) is LoD and id(gap) not in script.lods:
                if len(gap) > 1:
                    raise UnrecordableError("a LoD has several levels")
                _mapped(gap.rows, note)
                gaps[id(gap)] = gap, script.stream.give(innermost(gap).tensor)  # type: ignore[attr-defined]
        return gap

    _mapped(fields, note)
    memory = script.constant(_Memory(fields, [gap for gap, _ in gaps.values()], len(saved)))
    values = script.spell(tuple(value for _, value in gaps.values()))
    script.ending.append(f"ctx.replayed = {memory}, {values}")
    if saved:
        script.ending.append(f"ctx.save_for_backward{script.spell(saved)}")


def _mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    """A copy, with `change` applied to each size and LoD."""
    kind = type(value)
    if kind is Size or (kind is LoD and value):
        return change(value)
    if kind in (tuple, list):
        return kind(_mapped(part, change) for part in value)
    if kind is dict:
        return {name: _mapped(part, change) for name, part in value.items()}
    if kind is Tensor and not hasattr(value, "pointer"):
        return outline(value, *_mapped((value.shape, value.lod), change))
    if value is None or isinstance(value, LoD | Place | bool | int | float | str | torch.dtype):
        return value
    raise UnrecordableError(f"the backward pass needs a {kind.__name__}")


_SCOPE = {
    "replays": replays,
    "observers": observers,
    "unchecked": unchecked,
    "alarms": alarms,
    "quiet": quiet,
    "poll": poll,
}
