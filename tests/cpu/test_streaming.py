"""The copy that passes the caches."""

import itertools

import numpy as np

from hal_cpu.kernels.streaming import streaming_copy


def test_a_streaming_copy_writes_its_bytes_and_no_others():
    copy, source = streaming_copy(None), np.random.default_rng(0).integers(1, 256, 500, "u1")
    for start, size in itertools.product(range(65), (0, 1, 63, 64, 65, 128, 300)):
        target, expected = np.zeros((2, 500), "u1")
        expected[start : start + size] = source[3 : 3 + size]
        copy(target[start : start + size], source[3 : 3 + size])
        assert np.array_equal(target, expected), (start, size)
