"""Users' kernels: a Python function `(i, *arrays_and_scalars)`, called for each i in order.

Numba compiles the function if it can, with bounds checks, and then sees the globals and closure of
the first launch. Any other function runs as plain Python.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hal.plugin import CompileError, Context, Tensor, host_view
from hal_cpu.simd.forks import compiling


def compile_function(source: Any, name: str) -> Callable[[int, Sequence[Any]], Any]:
    """The `prepare(n, args)` of `Place.driver_compile`."""
    if not callable(source):
        raise CompileError(
            f"kernel {name!r} for the CPU must be a Python function (i, *arrays_and_scalars), "
            f"not {type(source).__name__}; source text is for CUDA, ROCm and OpenCL places"
        )
    return _UserKernel(source, name).prepare


class _UserKernel:
    def __init__(self, source: Callable[..., object], name: str) -> None:
        self.name = name
        self.function = getattr(source, "py_func", source)  # an @njit one may lack bounds checks
        try:
            self.signature = inspect.signature(self.function)
            self.signature.bind_partial(0)
        except (TypeError, ValueError) as error:
            raise CompileError(
                f"kernel {name!r} must take the work-item's number first: {error}"
            ) from None
        self.loops: dict[tuple[Any, ...], Callable[..., object]] = {}

    def prepare(self, n: int, args: Sequence[Any]) -> Callable[..., None]:
        try:
            self.signature.bind(0, *args)
        except TypeError as error:
            raise TypeError(
                f"kernel {self.name}{self.signature} cannot take i and {len(args)} more "
                f"arguments: {error}"
            ) from None

        def launch(context: Context, *args: Any) -> None:
            values = tuple(_flat(arg) if isinstance(arg, Tensor) else arg for arg in args)
            key = tuple((v.dtype, v.flags.writeable) if np.ndim(v) else type(v) for v in values)
            if key not in self.loops:
                self.loops[key] = self._compile(values) or self._interpret
            self.loops[key](n, values)

        return launch

    def _interpret(self, n: int, values: tuple[Any, ...]) -> None:
        for i in range(n):
            self.function(i, *values)

    def _compile(self, values: tuple[Any, ...]) -> Callable[..., object] | None:
        """The loop in machine code, or None if the function is beyond Numba."""
        with compiling():
            import numba

            try:
                item = numba.njit(boundscheck=True, error_model="numpy")(self.function)

                def loop(n: int, values: tuple[Any, ...]) -> None:
                    for i in range(n):
                        item(i, *values)

                compiled = numba.njit((numba.int64, numba.typeof(values)), nogil=True)(loop)
            except Exception:  # Numba has many ways to refuse; Python reports any real fault
                return None
        return compiled  # type: ignore[no-any-return]


def _flat(tensor: Tensor) -> Any:
    array = host_view(tensor).reshape(-1)
    array.flags.writeable = not tensor.readonly
    return array
