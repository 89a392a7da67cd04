"""Every operator's kernels, for a plugin that can compile and launch C-like source.

The plugin subclasses `Device`, sets one as `context.device`, and calls `register`. The names in
`__all__` and the dialect's keywords (docs/tiles.md) are part of plugin interface 1.1.
"""

from __future__ import annotations

from collections.abc import Callable as _Callable

from hal.plugin import implement
from hal.tiles import (
    arithmetic,
    checks,
    counting,
    formulas,
    grouping,
    moves,
    offsets,
    products,
    reductions,
    scans,
    softmax,
    sorting,
    weighted,
)
from hal.tiles.device import Device, GroupSizeError, Launch, within_limits
from hal.tiles.python.kernels import compile_function as _compile_function

__all__ = ["Device", "GroupSizeError", "Launch", "register"]

_KERNELS = (
    moves.fill,
    moves.copy_rows,
    moves.try_copy_rows,
    moves.join_rows,
    moves.pad_rows,
    moves.window_rows,
    moves.gather,
    moves.find_tokens,
    reductions.sequence_pool,
    reductions.embedding_pool,
    reductions.embedding_pool_mixed,
    softmax.sequence_softmax,
    arithmetic.sequence_softmax_grad,
    arithmetic.sequence_pool_grad,
    arithmetic.add,
    arithmetic.multiply,
    arithmetic.convert,
    formulas.map_formula,
    formulas.pool_formula,
    products.matmul,
    grouping.group_ids,
    grouping.pool_groups,
    grouping.route_rows,
    grouping.scatter_cells,
    sorting.sort_rows,
    sorting.top_rows,
    sorting.find_runs,
    checks.check_offsets,
    checks.number_rows,
    offsets.slice_offsets,
    offsets.expand_offsets,
    offsets.mark_kept,
    offsets.keep_marked,
    scans.scan_rows,
    counting.count_offsets,
    counting.number_tuples,
    moves.mask_rows,
    products.convolve,
    weighted.weighted_pool,
    weighted.count_kept,
    weighted.spread_rows,
    weighted.spread_groups,
    weighted.weighted_sum,
    weighted.weighted_sum_grad,
)
_POOLING = (reductions.sequence_pool, arithmetic.sequence_pool_grad)


def register(
    backend: str,
    *,
    memcpy_h2d: _Callable[..., object],
    memcpy_d2h: _Callable[..., object],
    memcpy_d2d: _Callable[..., object],
) -> None:
    """Register the plugin's copies and the kit's kernels. Call it in `Backend.register_kernels`."""
    implement("memcpy_h2d", memcpy_h2d, backend=backend)
    implement("memcpy_d2h", memcpy_d2h, backend=backend)
    implement("memcpy_d2d", memcpy_d2d, backend=backend)
    implement("compile_function", _compile_function, backend=backend)
    for kernel in _KERNELS:
        modes = "*" if kernel in _POOLING else None
        guarded = kernel if kernel is reductions.sequence_pool else within_limits(kernel)
        implement(kernel.__name__, guarded, backend=backend, modes=modes)
