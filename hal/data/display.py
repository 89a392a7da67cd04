"""A tensor as text."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from hal.runtime.faults import faults_of

if TYPE_CHECKING:
    from hal.data.tensor import Tensor

_SHOWN = 3  # items at each end of a list
_ROW_ELEMENTS = 1 << 16


def describe(tensor: Tensor) -> str:
    """Shows values only if that cannot block on a gate: a debugger calls this at any moment."""
    facts = f"shape={tensor.shape}, dtype={tensor.dtype}, place={tensor.place}"
    if tensor.layout is not None:
        facts += f", layout={tensor.layout!r}"
    if len(tensor.lod):
        facts += f", lod={tensor.lod!r}"
    storage = tensor._storage
    if tensor.place._refusal or (storage.writer and storage.written > storage.writer.sent):
        return f"Tensor(<pending>, {facts})"
    for fault in faults_of([tensor]):
        fault.settle(wait=True)
        if fault.error is not None:
            return f"Tensor(<failed: {fault.error}>, {facts})"
    return f"Tensor({_values(tensor, 4 * _SHOWN**2)}, {facts})"


def _values(tensor: Tensor, budget: int) -> str:
    if not len(tensor.lod) and tensor.size <= _ROW_ELEMENTS:
        text = np.array2string(
            tensor.numpy(), separator=", ", precision=4, threshold=4 * _SHOWN, edgeitems=_SHOWN
        )
        return " ".join(text.split()).replace("[ ", "[").replace(" ]", "]").replace(" ,", ",")
    count = len(tensor)
    if count and not budget:
        return "[...]"
    picks = range(count) if count <= 2 * _SHOWN else [*range(_SHOWN), None, count - 1]
    share = budget if count == 1 else budget // max(len(picks), 1)
    return f"[{', '.join('...' if i is None else _values(tensor[i], share) for i in picks)}]"
