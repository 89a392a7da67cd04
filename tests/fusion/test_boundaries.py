"""Scans, selections and tuples between fused parts."""

import numpy as np
import pytest

import hal
from hal import ops

IN_CI = ("a float for a factor", "rows", "pairs")


def pairs(x, scale):
    first, second = ops.sequence_combinations(x)
    own, other = ops.sequence_product(x, ops.sequence_head(x, 2))
    gaps = ops.gather(x, first) - ops.gather(x, second)
    products = ops.gather(x, own) * ops.gather(x, other)
    return ops.sequence_pool(gaps, "sum") + ops.sequence_pool(products * scale, "sum")


def resumed(x, scale):
    return ops.sequence_recur(x / 4, x, initial=ops.sequence_pool(x, "sum") * scale)


CASES = {
    "a float for a factor": lambda x, s: ops.sequence_recur(s * s, ops.sequence_shift(x) - x, True),
    "initial": resumed,
    "product": lambda x, s: ops.sequence_scan(x * s, "prod", exclusive=True) + x,
    "maximum": lambda x, s: ops.sequence_scan(x * s, "max", True, return_index=True)[0] + x,
    "rows": lambda x, s: ops.sequence_pool(x[x[:, 0] > s - 1] * s, "sum"),
    "sequences": lambda x, s: ops.sequence_tail(x[ops.sequence_lengths(x) > 1], 2) * s,
    "ids": lambda x, s: x[[1, 0, 1]] * s,
    "pairs": pairs,
}
MARKS = dict.fromkeys(CASES, pytest.mark.large) | dict.fromkeys(IN_CI, pytest.mark.slow)


@pytest.mark.parametrize("name", [pytest.param(name, marks=MARKS[name]) for name in CASES])
def test_one_trace_gives_the_plain_values_and_gradients_for_any_lengths(name):
    function = CASES[name]
    traces, random = [], np.random.default_rng(0)
    fused = hal.fuse(lambda x, scale, note=traces.append: note(x) or function(x, scale))
    for lengths, scale in (([2, 0, 3], 0.5), ([4, 1, 0, 9, 2], 0.75)):
        lod = hal.LoD.from_lengths([lengths])
        x = hal.tensor(random.standard_normal((lod.rows, 3)), lod, "cpu")
        (found, backward), (wanted, plain) = (hal.vjp(f, x, scale) for f in (fused, function))
        grad = hal.tensor(random.standard_normal(wanted.shape), place="cpu")
        for got, right in ((found, wanted), (backward(grad)[0], plain(grad)[0])):
            assert got.lod == right.lod
            np.testing.assert_allclose(got.numpy(), right.numpy(), 1e-10, 1e-12)
    assert len(traces) == 1
    assert not fused.explain(x, scale).startswith("The plain")
