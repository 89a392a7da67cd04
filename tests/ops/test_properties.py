"""Every operator against its reference, on small batches of any depth and row shape."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hal import ops
from hal.testing import Batch, check, reference
from hal.testing.samples import Samples


def arguments(name, s, x):
    """Valid arguments for an operator, around the float batch `x`."""
    lengths, row, dtype = np.diff(x.lod[-1]), x.values.shape[1:], x.values.dtype
    pooled, table = s.dense((len(lengths), *row), dtype), s.dense((5, *row), dtype)
    ids, weights = s.ids(x, 5), s.dense(x.values.shape[:1], dtype)
    starts = s.random.integers(0, lengths + 1)
    flag = bool(s.random.integers(2))
    side = "left" if flag else "right"
    mode = str(s.random.choice(["sum", "mean", "sqrt", "max", "min", "first", "last", "logsumexp"]))
    bag = (str(s.random.choice(["sum", "mean", "sqrt", "max"])), weights if flag else None)
    matrix = Batch(x.values.reshape(len(x.values), int(np.prod(row))), x.lod)
    return {
        "add": (x, weights, -2),
        "batch_to_sequence": (x, x.lod, flag),
        "embedding_pool": (table, ids, *bag),
        "embedding_pool_grad": (table, ids, pooled, *bag),
        "gather": (table, ids),
        "gather_grad": (table, ids, x),
        "matmul": (matrix, s.like(matrix), flag, not flag),
        "multiply": (x, s.like(x)),
        "sequence_concat": ([x, s.like(x)],),
        "sequence_conv": (
            x,
            s.dense((3 * int(np.prod(row)), 2), dtype),
            3,
            s.random.integers(-4, 3),
        ),
        "sequence_enumerate": (ids, 3, -1),
        "sequence_erase": (ids, [0, 3]),
        "sequence_expand": (x, s.random.integers(0, 3, len(lengths))),
        "sequence_expand_as": (pooled, x.lod),
        "sequence_mask": (lengths, 3 if flag else None, dtype),
        "sequence_pad": (x, 2 if flag else None, s.dense(row, dtype), side, True),
        "sequence_pool": (x, mode),
        "sequence_pool_grad": (x, pooled, mode),
        "sequence_reshape": (x, 1),
        "sequence_reverse": (x,),
        "sequence_scatter": (s.dense((len(lengths), 5, *row), dtype), ids, x),
        "sequence_slice": (x, starts, s.random.integers(0, lengths - starts + 1)),
        "sequence_softmax": (x, flag),
        "sequence_softmax_grad": (x, s.like(x), flag),
        "sequence_to_batch": (x, flag),
        "sequence_unpad": (reference.sequence_pad(x, 9, 1, side), x.lod, side),
    }[name]


@settings(derandomize=True, database=None, deadline=None, max_examples=25)
@given(
    lengths=st.lists(st.integers(0, 9), max_size=6),
    row=st.sampled_from([(), (1,), (0,), (3,), (1, 3), (2, 0)]),
    depth=st.integers(1, 4),
    seed=st.integers(0, 1000),
)
def assert_matches_reference(place, name, lengths, row, depth, seed):
    samples = Samples(seed)
    args = arguments(name, samples, samples.batch(lengths, row, "float32", depth))
    options = {"place": place} if name == "sequence_mask" else {}
    check(place, name, *args, unaligned=True, **options)


@pytest.mark.parametrize("name", ops.__all__)
def test_operator_matches_reference_on_the_cpu(name):
    assert_matches_reference("cpu", name)


@pytest.mark.large  # a device compiles a kernel for each mode and width
@pytest.mark.parametrize("name", ops.__all__)
def test_operator_matches_reference(place, name):
    assert_matches_reference(place, name)
