"""Turning a dry run of a call into a function that only allocates and launches.

The operator's checks, its choice of kernels and their geometry become guards and a little
arithmetic on the row counts (`hal.symbols`). What cannot be repeated so fails the dry run, which
has no effects, and such a call keeps the ordinary way.
"""

from __future__ import annotations

import math
import re
import threading
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import torch

from hal.data.indices import Indices
from hal.data.lent import lent
from hal.data.lod import NO_LOD, LoD, from_levels, levels_of
from hal.data.tensor import Tensor
from hal.discovery import table
from hal.dtypes import DType
from hal.interop.torch import internals, sorts
from hal.interop.torch.alarms import WORDS, alarms
from hal.interop.torch.streams import TO_TORCH, Stream
from hal.interop.torch.threads import TEAM
from hal.kernels import catalog
from hal.runtime.current import entered
from hal.symbols import WORD, Address, Recording, Size, UnrecordableError, recording
from hal.threads.pool import team

_ALIGNMENT = 256  # of each piece of scratch
_MOST_SCRATCH = 1 << 30  # all of a call's is held at once, which must not cost much memory
_MOST_ROWS = 1 << 18  # of a hal.LoD; beyond these, the plans that it keeps are worth more

_lock = threading.Lock()
_recorders: dict[torch.device, _Recorder] = {}


class StandIn:
    """A tensor of PyTorch's in a dry run. To ask it for anything else ends that."""

    __class__ = torch.Tensor
    layout, is_nested = torch.strided, False

    def __init__(self, name: str, shape: Any, dtype: Any, device: Any, low: Any = 0) -> None:
        self.name, self.dtype, self.device, self.low = name, dtype, device, low
        self.is_cpu, self.is_cuda = device.type == "cpu", device.type == "cuda"
        self.shape, self.ndim, self.nbytes = shape, len(shape), math.prod(shape) * dtype.itemsize
        self.is_given = False

    def data_ptr(self) -> Address:
        return Address(self, self.low)

    def is_contiguous(self) -> bool:
        return True

    def is_neg(self) -> bool:
        return False

    is_conj = is_neg


class _Level(Indices):
    """Of a hal.LoD that the host knows. It has no values, so nothing is derived from them."""

    __slots__ = ("_extent", "_tensor")

    def __init__(self, tensor: Tensor, rows: Any) -> None:
        object.__setattr__(tensor, "plans", {})  # as its own have: kernels then round alike
        self._tensor, self._extent = tensor, (tensor.shape[0] - 1, rows)

    def on(self, place: Any) -> Tensor:
        return self._tensor

    def extent(self) -> tuple[int, int]:
        return self._extent

    def at_hand(self) -> bool:
        return False


class Script:
    """The source of one replay. Only names and integers are spelled out in it."""

    def __init__(self, stream: _Recorder, name: str) -> None:
        self.stream, self.name, self.notes = stream, name, Recording()
        self.notes.lender = stream
        self.scope: dict[str, Any] = {}
        self.inputs: list[StandIn] = []
        self.given: dict[str, torch.Tensor] = {}  # by their stand-ins' names
        self.made: list[StandIn] = []
        self.lods: dict[int, str] = {}  # by id, the argument that each stands for
        self.reading: list[str] = []
        self.comparing: list[str] = []  # what `internals.like` makes needless
        self.ending: list[str] = []
        self.wanted: list[Any] = []

    def constant(self, value: Any) -> str:
        self.scope[name := f"c{len(self.scope)}"] = value
        return name

    def spell(self, value: Any) -> str:
        if type(value) is StandIn:
            return value.name
        if type(value) is Size:
            self.wanted.append(value)
            return self.notes.spell(value)
        if type(value) is tuple:
            return f"({''.join(f'{self.spell(part)}, ' for part in value)})"
        if type(value) is LoD and id(value) in self.lods:
            return self.lods[id(value)]
        if value is None or type(value) is int:
            return repr(value)
        raise UnrecordableError(f"a result is a {type(value).__name__}")

    def stand_in(self, name: str, value: Any, varies: bool, known: bool) -> Any:
        """For the argument `name`, with the guards that others must pass."""
        kind, misses = type(value), self.miss_if
        if isinstance(value, torch.Tensor):
            return self._tensor(name, value, known)
        if kind is LoD:
            stream = self.stream
            self.reading.append(f"{name}_ = {self.constant(stream.offsets_of)}({name}, stream)")
            offsets = self._tensor(f"{name}_", stream.offsets_of(value, stream.current()), True)
            rows = self.notes.size(f"{name}.rows", value.rows)
            self.lods[id(lod := from_levels([_Level(stream.lend(offsets), rows)]))] = name
            return lod
        if value is None or kind is bool:
            misses(f"{name} is not {value}")
        elif kind is int and varies:
            if not known:
                misses(f"type({name}) is not int")
            return self.notes.size(name, value)
        elif kind in (str, int, float, torch.dtype):
            misses(f"type({name}) is not {self.constant(kind)} or {name} != {self.constant(value)}")
            if kind is float and not value:  # 0 equals -0
                misses(f"str({name}) != {self.constant(str(value))}")
        else:
            raise UnrecordableError(f"an argument is a {kind.__name__}")
        return value

    def miss_if(self, condition: str) -> None:
        self.reading.append(f"if {condition}: return")

    def _tensor(self, name: str, x: Any, known: bool) -> StandIn:
        if x is None or not x.numel():
            raise UnrecordableError("a tensor is empty")
        low, sizes = x.data_ptr() % WORD if x.is_contiguous() else 0, range(x.ndim)
        past = self.notes.size(f"{name}_at % {WORD}", low)
        self.reading.append(f"[{', '.join(f'{name}_{i}' for i in sizes)}] = {name}.shape")
        differences = [
            f"{name}.dtype is not {self.constant(x.dtype)}",
            f"{name}.device != {self.constant(x.device)}",
            *(f"{name}_{i} != {x.shape[i]:d}" for i in sizes[1:]),
        ]
        self.given[name] = x
        if not known:
            self.comparing.append(f"if {' or '.join(differences)}: return")
        rows = [self.notes.size(f"{name}_0", size) for size in x.shape[:1]]
        self.inputs.append(StandIn(name, (*rows, *x.shape[1:]), x.dtype, x.device, past))
        return self.inputs[-1]

    def strided(self, x: StandIn) -> tuple[StandIn, Size] | None:
        """An argument's own memory and its pitch, if only whole, aligned rows are apart."""
        real, name, size = self.given.get(x.name), x.name, x.dtype.itemsize
        if real is None or real.ndim < 2 or real.is_contiguous() or not real[0].is_contiguous():
            return None
        if (real.data_ptr() | real.stride(0) * size) % WORD:
            return None
        self.reading.append(f"{name}_raw_at, {name}_steps = {name}.data_ptr(), {name}.stride()")
        self.miss_if(f"({name}_raw_at | {name}_steps[0] * {size}) % {WORD} or not {name}_raw_at")
        self.miss_if(f"{name}_steps[1:] != {self.spell(real.stride()[1:])} or {_lazy(name, real)}")
        self.inputs.append(StandIn(f"{name}_raw", x.shape, x.dtype, x.device))
        return self.inputs[-1], self.notes.size(f"{name}_steps[0]", real.stride(0)) * size

    def function(self, parameters: Sequence[str], result: Any) -> Callable[..., Any]:
        """It returns None if a guard fails, or a kernel on the host finds its input bad."""
        stream, last = self.stream, f"return {self.spell(result)}"
        work = self._allocations()
        for start, words in self.notes.launches:
            launch = f"{self.constant(start)}(stream, {', '.join(map(self._word, words))})"
            work.append(f"if {launch}: return")
        if stream.place.is_host:
            self.scope |= {"team": team, "TEAM": TEAM}
            body = [f"    {line}" for line in [*work, "pass"]]
            work = ["token = team.set(TEAM)", "try:", *body, "finally: team.reset(token)"]
        work = [*self.notes.lines(self.wanted), *work]
        self._read_addresses(set(re.findall(r"(\w+)_at\b", "\n".join(work))))
        lines = [
            "try:",
            f"    stream = {self.constant(stream.current)}()",
            *(f"    {line}" for line in self.reading),
            "except Exception: return",  # the ordinary way has the right words for it
            *work,
            *self.ending,
            last,
        ]
        source = "\n    ".join([f"def replay(ctx, {', '.join(parameters)}):", *lines])
        exec(compile(source, f"<replay of {self.name}>", "exec"), self.scope)
        self.scope["replay"].source = source
        return self.scope["replay"]  # type: ignore[no-any-return]

    def _read_addresses(self, used: set[str]) -> None:
        names, tensors = [name for name in self.given if name in used], [*self.given.values()]
        for name in names:
            self.comparing += [
                f"{name}_at = ({name}_dense := {name}.contiguous()).data_ptr()",
                f"if {_lazy(f'{name}_dense', self.given[name])}: return",
            ]
        alike, witness = "False", internals.lazy_witness()
        if witness is not None and not any(x.is_neg() or x.is_conj() for x in tensors):
            check = self.constant(internals.like([*tensors, witness]))
            alike = f"{check}({', '.join([*self.given, self.constant(witness)])})"
        self.reading += [
            f"if {alike}:",
            "    " + "; ".join([*(f"{name}_at = {name}.data_ptr()" for name in names), "pass"]),
            "else:",
            *(f"    {line}" for line in [*self.comparing, "pass"]),
        ]
        self.miss_if(" or ".join(f"not {name}_at" for name in names) or "False")

    def _word(self, word: Any) -> str:
        if type(word) is not Address:
            return self.spell(word if type(word) is Size else int(word))
        if word.memory not in self.inputs and word.memory not in self.made:
            raise UnrecordableError("memory was kept from another call")
        start = f"{word.memory.name}_at"
        if type(word.offset) is int and not word.offset:
            return start
        return f"{start} + {self.spell(word.offset)}"

    def _allocations(self) -> list[str]:
        """Each result, and one for all the scratch."""

        def allocate(x: StandIn) -> list[str]:
            strides = tuple(math.prod(x.shape[i + 1 :]) for i in range(x.ndim))
            form = f"{self.spell(x.shape)}, {self.spell(strides)}, {self.constant(x.dtype)}"
            return [f"{x.name} = empty({form})", f"{x.name}_at = {x.name}.data_ptr()"]

        self.scope["empty"] = internals.empty_strided(self.stream.device)
        lines, pieces, total = [], [], 0
        for x in self.made:
            if x.is_given:
                lines += allocate(x)
            else:
                total = total + _ALIGNMENT - 1 & -_ALIGNMENT
                pieces.append(f"{x.name}_at = scratch_at + {self.spell(total)}")
                total += x.nbytes
        if len(pieces) > 1 and total > _MOST_SCRATCH:
            raise UnrecordableError("the scratch is large")
        if pieces:
            lines += allocate(StandIn("scratch", (total,), torch.uint8, self.stream.device))
        return lines + pieces


def _lazy(name: str, x: Any) -> str:
    """Whether a tensor's values are not those in its memory."""
    return f"{name}.is_neg()" + f" or {name}.is_conj()" * bool(x.is_complex())


class _Recorder(Stream):
    """The stream of a device's dry runs."""

    script: Script

    def __init__(self, x: Any, number: int | None) -> None:
        super().__init__(x, number)
        self.current = internals.stream_finder(self.device)

    def offsets_of(self, lod: LoD, stream: int | None) -> torch.Tensor | None:
        """A small LoD's one level, in memory that PyTorch keeps in order with `stream`."""
        [level] = levels_of(lod)
        if type(level) is not Indices or lod.rows > _MOST_ROWS or self.is_capturing():
            return None
        return level.derived((self, stream), partial(self._upload, level))

    def _upload(self, level: Indices) -> torch.Tensor:
        host = torch.from_numpy(level.values.copy())
        return host if self.place.is_host else host.pin_memory().to(self.device, non_blocking=True)

    def new(
        self, shape: tuple[int, ...], dtype: DType, lod: Any = None, layout: str | None = None
    ) -> Tensor:
        made, lod = self.script.made, NO_LOD if lod is None else lod
        made.append(x := StandIn(f"t{len(made)}", shape, TO_TORCH[dtype], self.device))
        return lent(self.context, x, x.data_ptr(), shape, dtype, x.nbytes, lod, layout)  # type: ignore[arg-type]

    def run(self, operator: Callable[..., Any], *args: Any) -> Any:
        outside = entered.set((self.context, *entered.get()))
        try:
            return operator(*args)
        finally:
            entered.reset(outside)

    def give(self, result: Tensor) -> Any:
        """The allocation takes the result's form, which saves a view."""
        start: Any = result.pointer
        x = start.memory
        if x not in self.script.made or x.is_given or start.offset or x.nbytes != result.nbytes:
            return self.give(self.run(result.copy))
        x.shape, x.ndim, x.dtype = result.shape, result.ndim, TO_TORCH[result.dtype]
        x.is_given = True
        return x

    def strided(self, x: Tensor) -> tuple[Tensor, Size] | None:
        start: Any = x.pointer
        if type(start) is not Address or start.offset or x.shape != start.memory.shape:
            return None
        found = self.script.strided(start.memory)
        return found and (self.lend(found[0]), found[1])

    def apply(self, function: Callable[..., Any], *args: Any) -> Any:
        script = self.script
        name = f"r{len(script.ending)}"
        script.ending.append(f"{name} = {script.constant(function)}(*{script.spell(args)})")
        return StandIn(name, (), torch.uint8, self.device)

    def alarm(self, explain: Callable[..., Exception]) -> Tensor:
        """On the host nobody writes to it: a kernel's start returns true instead."""
        script, on_host = self.script, self.place.is_host
        slot = StandIn(f"alarm{len(script.inputs)}", (WORDS,), torch.int64, self.device)
        script.inputs.append(slot)
        address = 0 if on_host else alarms.address(self.device, script.name, explain)
        script.scope[f"{slot.name}_at"] = address
        return self.lend(slot)

    def kept_with(self, ids: Any) -> None:
        if ids.shape[0] > sorts.FEW_IDS and internals.backward_pass() >= 0:
            raise UnrecordableError("the sort may be shared")

    def check(self) -> None:
        if not self.place.is_host:
            self.apply(lambda x: Stream.of(x).check(), self.script.inputs[0])

    def check_not_capturing(self, what: str) -> None:
        if recording.get() is not None:
            raise UnrecordableError(f"{what} cannot be recorded")


def record(
    name: str,
    x: torch.Tensor,
    args: Sequence[Any],
    varying: Collection[int],
    known: Collection[int],
    call: Callable[..., Any],
) -> Callable[..., Any] | None:
    """A replay of `call(script, *args)` on the device of `x`, if there can be one.

    The integers at the positions `varying` are sizes, as the tensors' row counts are. Of the
    arguments at `known`, the caller has checked the type, dtype, device and row shape.
    """
    if not _lock.acquire(blocking=False):
        return None
    try:
        return _record(name, x, args, varying, known, call)
    except Exception:  # whatever a stand-in lacks
        return None
    finally:
        _lock.release()


def _record(
    name: str,
    x: Any,
    args: Sequence[Any],
    varying: Collection[int],
    known: Collection[int],
    call: Callable[..., Any],
) -> Callable[..., Any]:
    if x.device not in _recorders:
        _recorders[x.device] = _Recorder(x, internals.stream_finder(x.device)())
    stream = _recorders[x.device]
    if any(
        kernel.backend == stream.place.backend != kernel.owner and kernel.key in catalog.BY_KEY
        for kernel in table.entries()
    ):
        raise UnrecordableError("a kernel has been replaced, and must be called as it expects")
    script = Script(stream, name)
    parameters = [f"a{i}" for i in range(len(args))]
    stand_ins = [
        script.stand_in(parameters[i], arg, i in varying, i in known) for i, arg in enumerate(args)
    ]
    stream.script, outside = script, recording.set(script.notes)
    try:
        result = call(script, *stand_ins)
        if script.notes.spoiled:
            raise UnrecordableError("a kernel uses memory that is not the call's own")
        return script.function(parameters, result)
    finally:
        recording.reset(outside)
        script.notes.closed = True
        script.given.clear()  # a cycle would keep the arguments until the next collection
        del stream.script
