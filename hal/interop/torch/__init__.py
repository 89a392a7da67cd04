"""Differentiable sequence operators on PyTorch tensors. docs/exchange.md has the details."""

from hal.interop.torch.nested import from_nested, to_nested
from hal.interop.torch.operators import (
    embedding_pool,
    sequence_expand_as,
    sequence_pad,
    sequence_pool,
    sequence_softmax,
    sequence_unpad,
)
from hal.interop.torch.streams import check_ids

__all__ = [
    "check_ids",
    "embedding_pool",
    "from_nested",
    "sequence_expand_as",
    "sequence_pad",
    "sequence_pool",
    "sequence_softmax",
    "sequence_unpad",
    "to_nested",
]
