"""Operators on the innermost sequences of a tensor. docs/operators.md has an example of each.

They keep the outer LoD levels, return new tensors on the input's place, run on that place's
current context, and do not wait for the device (except `sequence_erase`).
"""

from hal.ops.arithmetic import add, matmul, multiply
from hal.ops.embedding import (
    embedding_pool,
    embedding_pool_grad,
    gather,
    gather_grad,
    sequence_scatter,
)
from hal.ops.padding import sequence_mask, sequence_pad, sequence_unpad
from hal.ops.pooling import sequence_pool, sequence_pool_grad
from hal.ops.rearranging import (
    sequence_concat,
    sequence_erase,
    sequence_expand,
    sequence_expand_as,
    sequence_reshape,
    sequence_reverse,
    sequence_slice,
)
from hal.ops.softmax import sequence_softmax, sequence_softmax_grad
from hal.ops.time_major import batch_to_sequence, sequence_to_batch
from hal.ops.windows import sequence_conv, sequence_enumerate

__all__ = [
    "add",
    "batch_to_sequence",
    "embedding_pool",
    "embedding_pool_grad",
    "gather",
    "gather_grad",
    "matmul",
    "multiply",
    "sequence_concat",
    "sequence_conv",
    "sequence_enumerate",
    "sequence_erase",
    "sequence_expand",
    "sequence_expand_as",
    "sequence_mask",
    "sequence_pad",
    "sequence_pool",
    "sequence_pool_grad",
    "sequence_reshape",
    "sequence_reverse",
    "sequence_scatter",
    "sequence_slice",
    "sequence_softmax",
    "sequence_softmax_grad",
    "sequence_to_batch",
    "sequence_unpad",
]
