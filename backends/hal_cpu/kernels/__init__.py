"""The CPU's kernels. Numba is imported by the first one that needs it."""

from __future__ import annotations

from typing import Any

import numpy as np

from hal.plugin import Context, Tensor, host_view, implement, parallel_copy, signatures
from hal_cpu.kernels import plain


def memcpy(context: Context, dst: Tensor, src: Tensor) -> None:
    parallel_copy(*(host_view(t).reshape(-1).view(np.uint8) for t in (dst, src)))


def fill(context: Context, out: Tensor, value: Any) -> None:
    host_view(out)[...] = value


def register(backend: str) -> None:
    for name in signatures.COPIES:
        implement(name, memcpy, backend=backend)
    implement("fill", fill, backend=backend)
    for name in signatures.WRITES:
        if hasattr(plain, name):
            implement(name, np.errstate(all="ignore")(getattr(plain, name)), backend=backend)
