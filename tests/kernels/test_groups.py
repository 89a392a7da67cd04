"""Work-groups: a kernel's own limit on their size, and the caller's choice of it."""

import copy

import numpy as np
import pytest

import hal
from hal import tiles
from hal.testing import Batch, check

SOURCE = """
#ifdef __OPENCL_VERSION__
__kernel void sizes(__global int* out) { out[get_global_id(0)] = get_local_size(0); }
#else
extern "C" __global__ void sizes(int* out) {
    out[blockIdx.x * blockDim.x + threadIdx.x] = blockDim.x;
}
#endif
"""


@pytest.mark.slow
def test_a_call_goes_on_in_smaller_groups_where_a_kernel_refuses(accelerator):
    built, real = [], accelerator.device

    def build(source, name, group_size):
        built.append((name, group_size))
        if name == "join_tiles" and group_size > 48:  # after others have run
            raise tiles.GroupSizeError(48)
        return real.build(source, name, group_size)

    refusing = copy.copy(real)
    tiles.Device.__init__(refusing, real.dialect, 256, real.local_bytes)
    refusing.build = build
    x = Batch(np.arange(20_000, dtype="f4") % 7, [[0, 3, 3, 20_000]])
    with hal.Context(accelerator) as context:
        context.device = refusing
        for _ in range(2):
            check(accelerator, "sequence_pool", x, "sum")
        check(accelerator, "sequence_reverse", x)
    context.close()
    assert [size for name, size in built if name == "join_tiles"] == [256, 32]
    assert ("map_tiles", 128) in built


@pytest.mark.slow
def test_a_product_does_not_overflow_in_a_small_group(accelerator):
    """Each factor has the largest mantissa, and the offsets keep no plan."""
    x = np.tile(np.float32([[1.4141], [1.4141 / 2]]), (3000, 1))
    offsets = hal.tensor([0, 0, 0, 0, len(x)], place=accelerator)
    out = hal.empty((4, 1), "float32", accelerator)
    with hal.Context(accelerator) as context:
        context.device = context.device.narrowed(1)
        args = hal.tensor(x, place=accelerator), offsets, "prod", np.float32(1), None, out
        hal.kernels.call(hal.plugin.signatures.sequence_pool, *args)
    np.testing.assert_allclose(out.numpy()[-1], x.astype(float).prod(0), rtol=1e-3)


def test_a_launch_takes_a_group_size(accelerator):
    kernel, out = (
        hal.kernels.compile(SOURCE, "sizes", accelerator),
        hal.zeros(8, "int32", accelerator),
    )
    kernel.launch(5, out, group_size=3)
    assert out.tolist() == [3] * 6 + [0] * 2
    for size, error in ((0, ValueError), (1 << 20, ValueError), (2.0, TypeError)):
        with pytest.raises(error, match="group_size"):
            kernel.launch(5, out, group_size=size)


def test_a_prepare_of_interface_1_0_refuses_a_group_size(accelerator, monkeypatch):
    monkeypatch.setattr(
        type(accelerator), "driver_compile", lambda *_: lambda n, args: lambda *_: None
    )
    kernel = hal.kernels.compile("", "old", accelerator)
    kernel.launch(1)
    with pytest.raises(hal.UnsupportedError, match="takes no group_size"):
        kernel.launch(1, group_size=1)
