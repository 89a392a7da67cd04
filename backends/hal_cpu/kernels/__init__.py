"""The CPU's kernels. Numba is imported by the first one that needs it."""

from __future__ import annotations

from hal.plugin import implement, signatures
from hal_cpu.kernels import arithmetic, ids, moves, pooling, softmax

_KERNELS = (
    moves.fill,
    moves.copy_rows,
    moves.pad_rows,
    moves.window_rows,
    moves.gather,
    pooling.sequence_pool,
    pooling.embedding_pool,
    pooling.sequence_pool_grad,
    softmax.sequence_softmax,
    softmax.sequence_softmax_grad,
    arithmetic.add,
    arithmetic.multiply,
    arithmetic.matmul,
    ids.group_ids,
    ids.find_tokens,
)


def register(backend: str) -> None:
    for name in signatures.COPIES:
        implement(name, moves.memcpy, backend=backend)
    for function in _KERNELS:
        implement(function.__name__, function, backend=backend)
