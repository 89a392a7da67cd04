"""Compiling a kernel for the arguments at hand, and running it on the thread pool."""

from __future__ import annotations

import array
import functools
import hashlib
import itertools
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from llvmlite import ir

from hal.plugin import Tensor, address, parallel_for
from hal_cpu.simd.control import Variable, loop_while
from hal_cpu.simd.forks import compiling
from hal_cpu.simd.memory import Buffer
from hal_cpu.simd.values import INT64, Target, Value, call, constant

Compiled = Callable[..., None]

_MOST_THREADS = 256


class Fixed(int):
    """An integer argument that is compiled in."""


def kernel(body: Callable[..., None]) -> Callable[..., None]:
    """Turn `body(tile, *args)` into `run(tiles, *args)`, which runs it for each tile's number.

    A tensor or array reaches the body as a Buffer; `(tensor, dtype)` as one of another dtype.
    An int or NumPy scalar becomes a Value. Named tuples are passed field by field. Anything
    else (a string, bool, None, class or `Fixed`) stays as it is, and selects a variant.
    """
    variants: dict[Any, Compiled] = {}

    def run(tiles: int, *args: Any) -> None:
        words = array.array("q", [0])  # the next tile to take, then the arguments
        kinds = _pack(args, words)
        if kinds not in variants:
            with compiling():
                if kinds not in variants:
                    variants[kinds] = _compile(body, kinds)
        compiled, packed = variants[kinds], words.buffer_info()[0]
        # A thread takes tiles until none is left, so it needs the GIL only once.
        parallel_for(
            min(tiles, _MOST_THREADS), lambda _: words[0] >= tiles or compiled(packed, tiles)
        )

    return functools.update_wrapper(run, body)


def _pack(args: tuple[Any, ...], words: array.array[int]) -> tuple[tuple[Any, ...], ...]:
    """Append what varies between calls to `words`, and return what does not."""
    kinds: list[tuple[Any, ...]] = []
    for arg in args:
        if type(arg) is int:
            words.append(arg)
            kinds.append(("scalar", INT64))
        elif isinstance(arg, Tensor) or type(arg) is tuple:
            tensor, dtype = (arg, arg.dtype) if isinstance(arg, Tensor) else arg
            words.extend((address(tensor), tensor.nbytes // dtype.itemsize))
            kinds.append(("buffer", dtype))
        elif isinstance(arg, np.ndarray):
            words.extend((arg.__array_interface__["data"][0], arg.size))
            kinds.append(("buffer", arg.dtype))
        elif isinstance(arg, np.generic):
            words.frombytes(np.asarray(arg).tobytes().ljust(8, b"\0"))
            kinds.append(("scalar", arg.dtype))
        elif isinstance(arg, tuple):
            kinds.append(("record", type(arg), _pack(arg, words)))
        else:
            kinds.append(("fixed", arg))
    return tuple(kinds)


def _unpack(kinds: tuple[tuple[Any, ...], ...], words: Iterator[Value]) -> Iterator[Any]:
    def read(dtype: Any) -> Value:
        return Buffer.at(next(words), constant(1), dtype)[0]

    for kind, detail, *fields in kinds:
        if kind == "scalar":
            yield read(detail)
        elif kind == "buffer":
            yield Buffer.at(read(INT64), read(INT64), detail)
        elif kind == "record":
            yield detail(*_unpack(fields[0], words))
        else:
            yield detail


def _entry(packed: int, tiles: int) -> None:
    run_tiles(packed, tiles)  # type: ignore[name-defined]  # noqa: F821 (see _compile)


def _compile(body: Callable[..., None], kinds: Any) -> Compiled:
    import numba
    from numba.extending import intrinsic

    signature = numba.void(numba.int64, numba.int64)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        triple, _, features = context.codegen().magic_tuple()
        Target.builder, Target.heap = builder, []
        Target.converts_float16 = "+f16c" in features or triple.startswith(("aarch64", "arm64"))
        packed, tiles = (Value([arg], INT64) for arg in args)
        values = list(_unpack(kinds, (packed + 8 * i for i in itertools.count(1))))
        counter = Buffer.at(packed, constant(1), INT64)
        tile = Variable(counter.increment(0))
        for _ in loop_while(lambda: tile.value < tiles):
            body(tile.value, *values)
            tile.value = counter.increment(0)
        for pointer in Target.heap:
            call("free", ir.VoidType(), pointer)
        return context.get_dummy_value()

    run_tiles = intrinsic(lambda typing, packed, tiles: (signature, emit))
    function = types.FunctionType(_entry.__code__, {"__name__": __name__, "run_tiles": run_tiles})
    # Numba names its cache files after the function. It watches only this source file, and
    # processes that add variants to one index at once can swap their code. A name for each
    # variant, processor and state of the sources avoids both.
    identity = repr((body.__module__, kinds, _environment())).encode()
    function.__qualname__ = f"{body.__name__}_{hashlib.sha256(identity).hexdigest()[:20]}"
    try:
        return _load(function, signature) or _build(function, signature, cache=True)
    except (RuntimeError, OSError):  # no folder is writable, or the disk is full
        return _build(function, signature, cache=False)


def _build(function: Any, signature: Any, cache: bool) -> Compiled:
    from numba.core.registry import CPUDispatcher

    # Not `njit`: under NUMBA_DISABLE_JIT that leaves a Python function, which this cannot be.
    options = {"nopython": True, "nogil": True, "no_cfunc_wrapper": True, "_nrt": False}
    dispatcher = CPUDispatcher(function, targetoptions=options)
    if cache:
        dispatcher.enable_caching()
    dispatcher.compile(signature)
    return dispatcher  # type: ignore[no-any-return]


def _load(function: Any, signature: Any) -> Compiled | None:
    """The function from Numba's disk cache, or None.

    Numba's own way there first imports its whole library, SciPy, and every extension that is
    installed. That takes up to a second, and these kernels use none of it.
    """
    from numba.core import caching, registry, runtime

    context, cache = registry.cpu_target.target_context, caching.FunctionCache(function)
    try:
        runtime.rtsys.initialize(context)
        found = cache._load_overload(signature, context)
    except Exception:  # damaged files, or a Numba with other internals: compile anew
        cache.flush()
        return None
    return None if found is None else lambda *args: found.entry_point(*args)


@functools.cache
def _environment() -> tuple[Any, ...]:
    from numba.core.registry import cpu_target

    sources = b"".join(p.read_bytes() for p in sorted(Path(__file__).parents[1].rglob("*.py")))
    return hashlib.sha256(sources).hexdigest(), cpu_target.target_context.codegen().magic_tuple()
